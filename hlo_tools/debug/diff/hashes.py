"""Structural hashes: numbers that are equal for equal structure, whatever the names, order and metadata."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator

from hlo_tools.analysis.mesh_axes import ShardyNames, anonymized_text
from hlo_tools.ir import ops
from hlo_tools.ir.attribute_text import attribute_texts
from hlo_tools.ir.entries import frontend_entries
from hlo_tools.ir.graph import Computation, Instruction, post_order, predecessors
from hlo_tools.ir.module import Module

CONTROL = -1  # the position of a control edge
Edge = tuple[int, Instruction]  # an operand position, and the instruction at the other end


class Interner:
    """Gives each distinct value a small number (hash consing), so that structural hashes never collide."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, *parts: Hashable) -> int:
        return self._numbers.setdefault(parts, len(self._numbers))


class StructuralHashes:
    """The structural hashes of one module's instructions. Two modules can be compared if they share an interner.

    An edit changes `down` only for what follows it and `up` only for what precedes it. So after a single edit, every
    other instruction has kept one of the two.
    """

    def __init__(self, module: Module, interner: Interner, *, ignore_shape: bool = False) -> None:
        self.module, self.interner, self.ignore_shape = module, interner, ignore_shape
        self._shardy = ShardyNames(module)
        self.order: dict[Computation, list[Instruction]] = {}
        self.uses: dict[Instruction, list[Edge]] = {}
        self.label: dict[Instruction, int] = {}  # the instruction alone
        self.down: dict[Instruction, int] = {}  # with its callees and all that it is computed from
        self.up: dict[Instruction, int] = {}  # with all that is computed from it
        self.full: dict[Instruction, int] = {}  # with its place in the whole computation
        self.of_computation: dict[Computation, int] = {}
        for computation in module.computations():
            self._hash(computation)

    def facts(self, instr: Instruction) -> dict[str, Hashable]:
        """All that counts about an instruction, apart from its operands and what its callees hold."""
        op = instr.op
        facts: dict[str, Hashable] = {"opcode": op.opcode, "shape": None if self.ignore_shape else instr.shape}
        if isinstance(known := ops.known_part(op), ops.Constant):
            facts["value"] = known.literal.data
        if vars(op) and not isinstance(op, ops.Constant):
            facts |= {name: text for name, text in attribute_texts(op).items() if name not in op.callee_fields}
            facts |= {name: anonymized_text(str(facts[name])) for name in ("replica_groups", "domain") if name in facts}
        if op.callee_fields:
            facts["callees"] = len(op.callees)
        if instr.sharding:
            facts["sharding"] = str(instr.sharding.anonymized())
        if instr.frontend_attributes:
            facts |= self.frontend_facts(instr.frontend_attributes)
        if instr.backend_config:
            facts["backend_config"] = _plain_config(instr.backend_config)
        return facts | {name: text for name, text in instr.extras if name not in ("origin", "statistics")}

    def frontend_facts(self, text: str) -> dict[str, str]:
        return {
            f"frontend attribute {key}": self._shardy.plain(value) if key.startswith("xla.sdy.") else value
            for key, value in frontend_entries(text)
        }

    def _hash(self, computation: Computation) -> None:
        intern, root = self.interner, computation.root
        label, down, up, full, uses = self.label, self.down, self.up, self.full, self.uses
        order = self.order[computation] = post_order([root, *computation.parameters, *computation], predecessors)
        for instr in order:
            uses[instr] = []
            for position, before in inputs(instr):
                uses[before].append((position, instr))
            facts = self.facts(instr)
            number = facts.pop("number", None)  # so that one more parameter does not change the labels of later ones
            label[instr] = intern(*facts.items())
            callees = [self.of_computation[callee] for callee in instr.op.callees]
            down[instr] = intern(label[instr], number, *callees, *sorted([(i, down[x]) for i, x in inputs(instr)]))
        for instr in reversed(order):
            up[instr] = intern(label[instr], instr is root, *sorted([(i, up[x]) for i, x in uses[instr]]))
            full[instr] = intern(down[instr], instr is root, *sorted([(i, full[x]) for i, x in uses[instr]]))
        rows = sorted((full[instr], *sorted([(i, full[x]) for i, x in inputs(instr)])) for instr in order)
        self.of_computation[computation] = intern(computation.execution_thread, computation.extras, *rows)


def inputs(instr: Instruction) -> Iterator[Edge]:
    yield from enumerate(instr.operands)
    for before in instr.control_predecessors:
        yield CONTROL, before


def _plain_config(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True, separators=(",", ":"))
    except (ValueError, RecursionError):
        return text
