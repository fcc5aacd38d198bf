"""A fusion in the making: its instructions so far, and which others may join it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from hlo_tools.analysis.accesses import element_cost
from hlo_tools.analysis.affine import Index, Point, Var, evaluations, flattened, vars_of
from hlo_tools.analysis.fusions import is_hero, takes_epilogue
from hlo_tools.analysis.index_maps import REDUCTIONS, dims_of, operand_reads, reduction_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.passes.fuse.estimates import MachineModel

# Where a group reads an instruction, and how many reductions and gathers lie around each read.
Points = dict[Point, int]

_MAX_MEMBERS = 1500  # LLVM's time grows faster than the size of a block
_MAX_OUTPUTS = 12
_MAX_LONG_REDUCTIONS = 32  # each has loops to compile, while in kernels of their own the equal ones share their code
_LONG_REDUCTION = 16  # terms
_MAX_NESTING = 12  # each reduction or gather takes a few frames of Python's stack to emit
_MAX_INDEX_LENGTH = 100  # each reshape of a transposed array can multiply it
_SLICING = (ops.Slice, ops.DynamicSlice, ops.Gather, ops.Reshape, ops.Transpose)


def is_long_reduction(instr: Instruction) -> bool:
    return math.prod(reduction_sizes(instr)) >= _LONG_REDUCTION


@dataclass(eq=False)
class FusionGroup:
    """Positions count instructions in the order of their computation. A group runs at that of its root."""

    machine: MachineModel
    position: int
    point: Point  # where the root is computed
    outputs: list[Instruction]  # the root first
    deadline: int  # the position of the first reader of any output
    members: dict[Instruction, int] = field(default_factory=dict)  # with their positions
    rows: dict[Instruction, int] = field(default_factory=dict)  # staged members, with their number of row dimensions
    hero: Instruction | None = None
    updated: tuple[Instruction, ...] = ()  # the arrays that the hero changes in place
    fill: Instruction | None = None  # the constant array that a scatter starts from instead, if that is fused
    has_reductions: bool = False
    long_reductions: int = 0
    written: Point | None = None  # where a dynamic-update-slice writes
    row_vars: frozenset[Var] | None = None  # in attention, those of the loops over the rows of the scores
    absorbed_by: FusionGroup | None = None

    @property
    def root(self) -> Instruction:
        return self.outputs[0]

    @property
    def size(self) -> int:
        return math.prod(dims_of(self.root))

    def accepts(self, instr: Instruction, points: Points) -> bool:
        if len(self.members) > _MAX_MEMBERS + 8 * len(self.root.operands) or max(points.values()) > _MAX_NESTING:
            return False
        if [index for point in points for index in point if index.length > _MAX_INDEX_LENGTH]:
            return False
        if isinstance(instr.op, REDUCTIONS) and not self._accepts_reduction(instr, points):
            return False
        return not self._reads_what_is_written(instr, points)

    def _accepts_reduction(self, instr: Instruction, points: Points) -> bool:
        steps = math.prod(reduction_sizes(instr))
        if self.hero is not None and not isinstance(self.hero.op, ops.DynamicUpdateSlice):
            return False
        if self.long_reductions >= _MAX_LONG_REDUCTIONS and is_long_reduction(instr):
            return False
        if any(points.values()) and steps > 1 and instr.operands[0].array.size > self.machine.serial_work:
            # Inside another reduction it would run on as few threads as that one has results.
            return all(vars_of(point) <= vars_of(self.point) for point in points) and self._has_rows(points)
        return self.size <= self.machine.serial_work or steps <= 64 or self._has_rows(points)

    def _has_rows(self, points: Iterable[Point]) -> bool:
        """Whether there are enough rows for the cores, since only the loops outside a reduction run in parallel."""
        return all(evaluations(point) >= self.machine.parallel_rows for point in points)

    def _reads_what_is_written(self, instr: Instruction, points: Points) -> bool:
        """A kernel that works in place may read, of that array, only the element that it is about to replace."""
        updated = self.updated
        if not updated:
            return False
        if isinstance(instr.op, ops.DynamicSlice) and instr.operands[0] in updated:
            return any(operand_reads(instr, point)[0].point != self.written for point in points)
        if any(operand in updated for operand in instr.operands):
            return True
        # Refuse the outermost data movement, which is usually a small slice, rather than a reshape of the whole.
        source = instr
        while isinstance(source.op, _SLICING):
            if isinstance(source.op, ops.DynamicSlice) and source.operands[0] in updated:
                return False  # decided when that one is visited
            source = source.operands[0]
        return source in updated

    def accepts_concatenate(self, instr: Instruction[ops.Concatenate], points: Points) -> bool:
        """Unless the loops can be split between its operands, a concatenate computes them all for each element."""
        (d,) = instr.op.dimensions
        if len(instr.operands) <= 2 or all(not point[d].terms for point in points):
            return True
        return len(self.members) <= 4 and not self.hero and not self.has_reductions

    def can_store(self, instr: Instruction, points: Points) -> bool:
        """Whether it visits each element of `instr` once, in order, and can write it out on the way."""
        if not isinstance(instr.shape, ArrayShape) or len(points) > 1 or any(points.values()):
            return False
        if len(self.outputs) >= _MAX_OUTPUTS or not (self.hero is None or takes_epilogue(self.hero)):
            return False
        if not is_hero(instr) and self._is_alias():
            return False
        (point,) = points
        own = flattened(self.point, dims_of(self.root))
        return instr.shape.size == self.size and flattened(point, instr.shape.dims) == own

    def _is_alias(self) -> bool:
        return all(isinstance(member.op, ops.Reshape | ops.Copy) for member in self.members)

    def can_be_epilogue(self) -> bool:
        """An epilogue runs on short pieces of rows, where concatenates and reductions would be costly."""
        if self.hero or self.has_reductions:
            return False
        return all(element_cost(member) == 0 or member.op.traits & Trait.ELEMENTWISE for member in self.members)

    def row_dims(self, instr: Instruction, points: Points) -> int | None:
        """How many leading indices all the points share, if the rest makes a row that scratch memory can hold."""
        shape = instr.shape
        has_row_loop = self.row_vars is not None if self.hero else self.has_reductions
        if not has_row_loop or not isinstance(shape, ArrayShape) or isinstance(instr.op, REDUCTIONS):
            return None
        first, outer, count = next(iter(points)), self.row_vars or vars_of(self.point), 0
        while count < shape.rank and first[count].vars <= outer and all(p[count] == first[count] for p in points):
            count += 1
        row, row_size = first[:count], math.prod(shape.dims[count:])
        if self.row_vars and not any(_spans_row(p[count:], shape.dims[count:], self.row_vars) for p in points):
            return None  # the kernel has the scores of only the current row
        is_once = evaluations(row) * row_size <= shape.size and all(map(Index.within, row, shape.dims))
        has_threads = self._has_rows([row]) or shape.size <= self.machine.serial_work
        fits = 8 <= row_size <= self.machine.row_bytes // shape.type.itemsize
        return count if is_once and has_threads and fits else None

    def can_absorb(self, other: FusionGroup) -> bool:
        """Whether an earlier group over the same points can wait, and run in this one's loops."""
        if other.point is not self.point or other.deadline <= self.position:
            return False
        if any(g.hero or g.rows or g._is_alias() or not isinstance(g.root.shape, ArrayShape) for g in (self, other)):
            return False
        few_members = len(self.members) + len(other.members) <= _MAX_MEMBERS
        return few_members and len(self.outputs) + len(other.outputs) <= _MAX_OUTPUTS

    def absorb(self, other: FusionGroup) -> None:
        self.outputs += other.outputs
        self.members |= other.members
        self.has_reductions |= other.has_reductions
        self.long_reductions += other.long_reductions
        self.deadline = min(self.deadline, other.deadline)
        other.absorbed_by = self


def _spans_row(point: Point, dims: tuple[int, ...], outer: frozenset[Var]) -> bool:
    """Whether it visits all of these dimensions while the outer loops stand still."""
    return outer.isdisjoint(vars_of(point)) and [(x.low, x.high) for x in point] == [(0, size - 1) for size in dims]
