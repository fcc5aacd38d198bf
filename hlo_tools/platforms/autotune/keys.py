"""What an entry of autotuning results is found by. The keys are stored, so they are the same in every process."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hlo_tools.analysis.devices import grid_of
from hlo_tools.ir import ops
from hlo_tools.ir.attribute_text import attribute_texts, shape_text
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.passes.pipelines import PIPELINE

if TYPE_CHECKING:
    from hlo_tools.backend.schedules import Schedule
    from hlo_tools.backend.target import Target


def processor_of(target: Target) -> str:
    return target.cpu if target.is_gpu else f"{target.cpu}, {target.vector_bits} bits, {target.cores} cores"


def module_key(module: Module) -> str:
    """Of a module as it was read. Other shardings give other kernels, so they count."""
    key = structure_key(module.entry)
    if (grid := grid_of(module)).size == 1:
        return key
    return _digest([key, grid, sorted(str(x.sharding) for x in module.instructions() if x.sharding)])


def structure_key(computation: Computation) -> str:
    """Of a fusion's body or a module's entry. Names, metadata, layouts and the values of constants do not count."""
    keys: dict[Computation, str] = {}
    for body in post_order([computation], Computation.callees):
        unused = (instr for instr in body if not instr.users)  # such as an outfeed
        order = post_order([*body.parameters, body.root, *unused], lambda instr: instr.operands)
        position = {instr: n for n, instr in enumerate(order)}
        keys[body] = _digest([[*_operation(x, keys), [position[y] for y in x.operands]] for x in order])
    return keys[computation]


def schedule_key(schedule: Schedule) -> str:
    from hlo_tools.backend.schedules import schedule_data

    return _digest(schedule_data(schedule))


def edits_key(edits: Sequence[str], *, reorders: bool) -> str:
    """A compilation cannot tell what edits do to rounding. This shows that a search has checked just these."""
    return _digest([PIPELINE, edits, reorders])


def _operation(instr: Instruction, keys: dict[Computation, str]) -> list[object]:
    op = instr.op
    texts = {} if isinstance(op, ops.Constant) else attribute_texts(op)
    attributes = {name: text for name, text in texts.items() if name not in op.callee_fields}
    number = op.number if isinstance(op, ops.Parameter) else None
    shape, callees = shape_text(instr.shape, layouts=False), [keys[callee] for callee in op.callees]
    return [op.opcode, number, attributes, shape, callees, instr.backend_config]


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:24]
