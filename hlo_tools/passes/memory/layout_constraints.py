"""Which arrays of a module must have which layout, and which must have the same one.

Each array that an instruction gives has a *slot*, which stands for a layout yet to be chosen. Each use of an array
wants the layout of some slot, and costs a copy if it does not get it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from hlo_tools.analysis.call_graph import reached
from hlo_tools.analysis.leaves import arrays_taken
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape, Layout, Shape
from hlo_tools.passes.patterns import result_layout_matters

# These compute an index for each element anyway, so they read any layout and write any other.
_REARRANGING = (
    ops.Broadcast,
    ops.Constant,
    ops.Convolution,
    ops.Copy,
    ops.DotLike,
    ops.Gather,
    ops.GetDimensionSize,
    ops.Reduce,
    ops.Reshape,
    ops.Transpose,
)
_CONTROL_FLOW = (ops.Call, ops.Conditional, ops.While)


class Use(NamedTuple):
    """The slots that a user wants for the arrays of one operand."""

    slots: Sequence[int]
    exact: bool = True  # False where only the order of dimensions counts, and not tiles or the memory space


class Slots:
    """Layouts to be chosen, as numbers. Slots that are joined get the same layout."""

    def __init__(self) -> None:
        self.fixed: dict[int, Layout] = {}  # by leader
        self._leaders: list[int] = []

    def __len__(self) -> int:
        return len(self._leaders)

    def new(self) -> int:
        self._leaders.append(len(self._leaders))
        return self._leaders[-1]

    def free(self, shape: Shape) -> list[int]:
        return [self.new() for _ in shape.arrays()]

    def as_in(self, shape: Shape) -> list[int]:
        slots = self.free(shape)
        self.fixed.update(zip(slots, map(layout_of, shape.arrays()), strict=True))
        return slots

    def leader(self, slot: int) -> int:
        while (above := self._leaders[slot]) != slot:
            self._leaders[slot], slot = self._leaders[above], above
        return slot

    def join(self, first: int, second: int) -> None:
        """Two fixed slots stay apart."""
        first, second = sorted((self.leader(first), self.leader(second)), key=lambda slot: slot not in self.fixed)
        if second not in self.fixed:
            self._leaders[second] = first


def layout_of(shape: ArrayShape) -> Layout:
    return shape.layout or Layout(shape.minor_to_major)


class Constraints:
    """The slots of the entry and of its calls, loops and branches. Fusions and other callees keep their layouts."""

    def __init__(self, module: Module, row_major: Collection[str]) -> None:
        self.slots = Slots()
        self.given: dict[Instruction, Sequence[int]] = {}
        self.wanted: dict[Instruction, dict[int, Use]] = {}  # by operand number; any layout will do for the others
        self.results: dict[Computation, Use] = {}
        self._row_major = row_major
        signature = module.entry_layout or module.entry.signature
        for computation in _open_computations(module):
            ends = signature if computation is module.entry else computation.signature
            slots_for = self.slots.as_in if computation is module.entry else self.slots.free
            self.given.update(zip(computation.parameters, map(slots_for, ends.parameters), strict=True))
            self.results[computation] = Use(slots_for(ends.result))
            for instr in computation.post_order():
                if instr not in self.given:
                    self.given[instr], uses = self._constrain(instr)
                    self.wanted[instr] = {number: use for number, use in enumerate(uses) if use}

    def uses(self) -> list[tuple[int, int, bool]]:
        """For each use of an array: its slot, the slot that is wanted, and whether exactly."""
        pairs = [(instr.operands[n], use) for instr, uses in self.wanted.items() for n, use in uses.items()]
        pairs += [(computation.root, use) for computation, use in self.results.items()]
        return [(*pair, use.exact) for x, use in pairs for pair in zip(self.given[x], use.slots, strict=True)]

    def _constrain(self, instr: Instruction) -> tuple[Sequence[int], Sequence[Use | None]]:
        op, shapes = instr.op, [x.shape for x in instr.operands]
        if isinstance(op, ops.GetTupleElement):
            return self.given[instr.operands[0]][arrays_taken(instr)], []
        if isinstance(op, ops.Tuple | ops.OptBarrier | ops.AddDependency | ops.Domain):
            parts = [self.slots.free(shape) for shape in shapes]
            return [slot for part in parts for slot in part], [Use(part) for part in parts]
        if isinstance(op, _CONTROL_FLOW) and all(callee in self.results for callee in op.callees):
            return self._control_flow(instr)
        if isinstance(op, ops.CustomCall) and op.operand_layout_constraints is not None:
            return self._fixed(instr.shape, op.operand_layout_constraints)
        if result_layout_matters(instr):
            return self._fixed(instr.shape, shapes)
        if isinstance(op, ops.CustomCall) or op.opcode in self._row_major:
            return self._fixed(instr.shape.without_layout(), [shape.without_layout() for shape in shapes])
        if _keeps_layouts(instr):
            return self._fixed(instr.shape, shapes)
        return (self.slots.free(instr.shape), []) if isinstance(op, _REARRANGING) else self._alike(instr)

    def _control_flow(self, instr: Instruction) -> tuple[Sequence[int], Sequence[Use | None]]:
        callees = instr.op.callees
        parameters = [self.given[x] for callee in callees for x in callee.parameters]
        if isinstance(instr.op, ops.While):
            alike, uses = [*parameters, self.results[instr.op.body].slots], parameters[:1]
        else:
            alike, uses = [self.results[callee].slots for callee in callees], parameters
        for other in alike[1:]:
            for first, second in zip(alike[0], other, strict=True):
                self.slots.join(first, second)
        selector = [None] if isinstance(instr.op, ops.Conditional) else []
        return alike[0], [*selector, *map(Use, uses)]

    def _fixed(self, result: Shape, operands: Sequence[Shape]) -> tuple[Sequence[int], Sequence[Use]]:
        return self.slots.as_in(result), [Use(self.slots.as_in(shape)) for shape in operands]

    def _alike(self, instr: Instruction) -> tuple[Sequence[int], Sequence[Use | None]]:
        """Most ops walk their operands and results together, so those of one rank must be in one order."""
        by_rank = {array.rank: self.slots.new() for array in instr.shape.arrays()}
        ranks = [x.shape.rank if isinstance(x.shape, ArrayShape) else None for x in instr.operands]
        uses = [Use([by_rank[rank]], exact=False) if rank in by_rank else None for rank in ranks]
        return [by_rank[array.rank] for array in instr.shape.arrays()], uses


def _keeps_layouts(instr: Instruction) -> bool:
    """Whether its layouts mean something to a kernel, to the host, or to the other half of an asynchronous pair."""
    op = instr.op
    if isinstance(op, (ops.Bitcast, ops.Fusion, *_CONTROL_FLOW)) or getattr(op, "constrain_layout", False):
        return True
    return bool(op.traits & Trait.SIDE_EFFECT) or op.opcode.endswith(("-start", "-update", "-done"))


def _open_computations(module: Module) -> list[Computation]:
    """Those that only control flow leads to, callees first."""
    callers = [instr for instr in module.instructions() if instr.op.callee_fields]
    others = [callee for instr in callers if not isinstance(instr.op, _CONTROL_FLOW) for callee in instr.op.callees]
    closed = set(reached(others))
    return [c for c in reached([module.entry]) if c not in closed]
