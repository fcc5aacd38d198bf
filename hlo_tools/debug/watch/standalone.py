"""Cutting a module's ties to the program that made it, so that running it again has no effect on anything."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module, StackFrames
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape
from hlo_tools.ir.sources import source_line
from hlo_tools.ir.types import Array
from hlo_tools.runtime.host.callbacks import is_callback
from hlo_tools.sharding.sharding import Sharding

_INDEX = re.compile(r"\bindex\s*=\s*(\d+)")


def make_standalone(module: Module, returned: Sequence[Sequence[Array] | None]) -> Module:
    """Each host callback becomes what it `returned`, or zeros if it was not reached. The module is used up."""
    for instr in list(filter(is_callback, module.instructions())):
        assert instr.parent is not None
        if not (index := _INDEX.search(instr.backend_config)) or int(index[1]) >= len(returned):
            raise UnsupportedError(f"what the host callback %{instr.name} returned is not known")
        values = returned[int(index[1])]
        stand_in = _constant(Builder(instr.parent, instr), instr.shape, iter(values or ()))
        instr.parent.replace(instr, stand_in)
    for instr in module.instructions():
        instr.place = None  # in a text that the user never sees
        if isinstance(instr.op, ops.CustomCall) and instr.op.has_side_effect and _is_foreign(instr):
            raise UnsupportedError(f"the custom call {instr.op.custom_call_target} has a side effect")
    return _without_tokens(module)


def without_caller(module: Module) -> Module:
    """For one of JAX's own functions. If it names only one line, that is where it was first called, and not now."""
    examples = {x.metadata: x for x in module.instructions()}.values()
    lines = {source_line(module, x) for x in examples} - {None}
    return dataclasses.replace(module, stack_frames=StackFrames()) if len(lines) == 1 else module


def _is_foreign(instr: Instruction[ops.CustomCall]) -> bool:
    """Annotations of sharding have a side effect only so that they are kept."""
    return not instr.op.custom_call_target.startswith(("xla.sdy.", "Sharding", "SPMD", "annotate_"))


def _constant(builder: Builder, shape: Shape, values: Iterator[Array]) -> Instruction:
    if shape is TOKEN:
        return builder.emit(ops.AfterAll())
    if not isinstance(shape, ArrayShape):
        return builder.tuple_of([_constant(builder, x, values) for x in shape.elements])
    value = next(values, None)
    return builder.zeros(shape) if value is None else builder.constant(shape.type, value)


def _without_tokens(module: Module) -> Module:
    entry = module.entry
    tokens = [x for x in entry.parameters if x.shape is TOKEN]
    if not tokens and all(leaf is not TOKEN for _, leaf in entry.root.shape.leaves()):
        return module
    builder = Builder(entry)
    for token in tokens:
        entry.replace_uses(token, builder.emit(ops.AfterAll()))
        entry.remove(token)
    for number, parameter in enumerate(entry.parameters):
        entry.update(parameter, op=ops.Parameter(number))
    root = entry.root
    kept = [i for i, x in enumerate(root.shape.elements) if x is not TOKEN] if root.shape.is_tuple else []
    if root.shape is TOKEN or root.shape.is_tuple:
        entry.root = builder.tuple_of([builder.element(root, i) for i in kept])
        if kept and root.sharding and root.sharding.elements:
            entry.root.sharding = Sharding.tuple_of(root.sharding.elements[i] for i in kept)
    extras = tuple(x for x in module.extras if not x[0].startswith("allow_spmd_sharding_propagation"))
    return dataclasses.replace(module, entry_layout=None, aliases=(), donors=(), memory_kinds=(), extras=extras)
