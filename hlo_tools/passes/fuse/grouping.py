"""Deciding which instructions share a kernel.

Users are placed before their operands, and tell them at which points they are read. So each instruction knows how
often it would be computed if it were fused, and is stored in memory only if that costs more.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from hlo_tools.analysis.affine import Index, Point, evaluations, fresh_point, inner_point
from hlo_tools.analysis.attention import Attention, attention_to_fuse
from hlo_tools.analysis.fusions import SMALL_UPDATE, is_fusible, is_wide_concatenate, takes_epilogue, updated_operands
from hlo_tools.analysis.index_maps import REDUCTIONS, Read, dims_of, operand_reads, reduction_sizes, slice_starts
from hlo_tools.analysis.lapack_calls import calls_library
from hlo_tools.analysis.lookups import scatter_operands
from hlo_tools.analysis.small_linalg import is_generated
from hlo_tools.analysis.thin_dots import is_streamed
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.types import BF16
from hlo_tools.passes.fuse.estimates import (
    MachineModel,
    estimates,
    is_repeatable,
    is_scalar_constant,
    is_worth_repeating,
)
from hlo_tools.passes.fuse.gemm_operands import value_to_store
from hlo_tools.passes.fuse.groups import FusionGroup, Points, is_long_reduction
from hlo_tools.passes.loops.state import slot_read

_GATHER_REPEATS = 16
_HERO_REPEATS = 4  # a hero may read an element of its operand several times
_LONG_ROW = 64  # elements of a scatter's window; it is then vectorised, and shared among threads
_SEARCHED = 100  # instructions
_LEAST_COPIED = 1024  # elements; to copy fewer costs less than another kernel
_NESTING = (*REDUCTIONS, ops.Gather, ops.DynamicSlice, ops.DynamicUpdateSlice)

Reads = dict[FusionGroup, Points]


def group_instructions(computation: Computation, machine: MachineModel) -> list[FusionGroup]:
    """The groups, each after those that it needs."""
    return _Grouping(computation, machine).run()


class _Grouping:
    def __init__(self, computation: Computation, machine: MachineModel) -> None:
        self.order = computation.post_order()
        self.positions = {instr: position for position, instr in enumerate(self.order)}
        self.machine = machine
        self.estimates = estimates(self.order, machine)
        self.groups: list[FusionGroup] = []
        self.reads: dict[Instruction, Reads] = {}
        self.points: dict[tuple[int, ...], Point] = {}  # groups of one shape share theirs, so that they can merge
        # For what must be in memory: the position of the first instruction that needs it there.
        self.needed: dict[Instruction, int] = {computation.root: len(self.order)}
        self.attentions = _attentions(self.positions, machine)

    def run(self) -> list[FusionGroup]:
        for instr in reversed(self.order):
            reads = _current(self.reads.pop(instr, {}))
            if is_scalar_constant(instr):
                for group in reads:
                    group.members[instr] = self.positions[instr]
            elif instr not in self.estimates and (not is_fusible(instr) or self._is_left_to_host(instr)):
                self._need(instr.operands, self.positions[instr])
            elif attention := self.attentions.get(instr):
                self._place_in_attention(instr, attention, reads)
            elif instr not in self.estimates:  # a hero
                self._place_hero(instr, reads)
            elif self.machine.copies_operands and is_wide_concatenate(instr) and self._are_mostly_stored(instr):
                group = self._new_group(instr, reads)
                group.members[instr] = self.positions[instr]
                self._need(instr.operands, group.position)
            else:
                self._place(instr, _merged(reads) if self.estimates[instr].code else reads)
        for group in self.groups:
            if group.fill and group.fill not in group.members:  # another reader wanted it in memory
                group.updated = (group.fill,)
        return [group for group in reversed(self.groups) if not group.absorbed_by]

    def _is_left_to_host(self, instr: Instruction) -> bool:
        if isinstance(instr.op, ops.Fft):
            return not self.machine.generates_ffts
        return is_generated(instr) and not self.machine.factorises

    def _are_mostly_stored(self, concatenate: Instruction) -> bool:
        """Each operand that is computed would need a kernel of its own."""
        sources = (x.operands[0] if isinstance(x.op, ops.Reshape) else x for x in concatenate.operands)
        return 8 * sum(x in self.estimates for x in sources) <= len(concatenate.operands)

    def _need(self, operands: Iterable[Instruction], position: int) -> None:
        for operand in operands:
            self.needed[operand] = min(position, self.needed.get(operand, position))

    def _place(self, instr: Instruction, reads: Reads) -> None:
        is_needed = instr in self.needed or not reads
        allowed = all(group.accepts(instr, points) for group, points in reads.items())
        allowed = allowed and not _is_read_after_update(instr, reads) and not _is_transposed_filter(instr)
        if (
            allowed
            and (not is_needed or self.estimates[instr].is_free(self.machine))
            and self._is_worth_fusing(instr, reads)
        ):
            for group, points in reads.items():
                self._join(instr, group, points)
            if is_needed:
                self._start(instr, {})
        elif allowed and not is_needed and not any(group.hero for group in reads) and self._stage(instr, reads):
            return
        elif allowed and (owner := self._reader_to_store(instr, reads)):
            self._add_output(instr, owner, reads)
            self._join(instr, owner, reads[owner])
        else:
            self._start(instr, reads)

    def _is_worth_fusing(self, instr: Instruction, reads: Reads) -> bool:
        if isinstance(instr.op, ops.Concatenate) and not all(g.accepts_concatenate(instr, p) for g, p in reads.items()):
            return False
        if isinstance(instr.op, ops.Broadcast) and instr.operands[0].array.size < instr.array.size:
            return True  # if anything is worth storing, it is the smaller operand
        points = [point for group_points in reads.values() for point in group_points]
        size, count = math.prod(dims_of(instr)), sum(map(evaluations, points))
        if len(points) <= 1 and count <= size:
            return True
        if isinstance(instr.op, ops.Gather) and count >= max(_GATHER_REPEATS * size, self.machine.serial_work):
            return False  # once stored, it is read by whole vectors
        if self._is_rounded_again(instr, reads):
            return False
        estimate = self.estimates[instr].cached() if len(reads) == 1 else self.estimates[instr]
        return is_repeatable(instr) and is_worth_repeating(estimate, size, count, len(points), self.machine)

    def _is_rounded_again(self, instr: Instruction, reads: Reads) -> bool:
        """Whether passes over its row would each round it to bf16, which costs more than to stage the row."""
        if self.machine.rounds_to_bf16 or not isinstance(instr.op, ops.Add | ops.Subtract | ops.Multiply | ops.Divide):
            return False
        if instr.array.type is not BF16 or instr.array.size < self.machine.serial_work or len(reads) > 1:
            return False
        ((group, points),) = reads.items()
        return instr not in self.needed and not group.hero and group.row_dims(instr, points) is not None

    def _stage(self, instr: Instruction, reads: Reads) -> bool:
        """Have its only reader keep one row of it at a time, if it can."""
        (group, points), *others = reads.items()
        if others or (row_dims := group.row_dims(instr, points)) is None:
            return False
        row, group.rows[instr] = next(iter(points))[:row_dims], row_dims
        self._join(instr, group, {row + inner_point(instr.array.dims[row_dims:], row)[0]: max(points.values())})
        return True

    def _reader_to_store(self, instr: Instruction, reads: Reads) -> FusionGroup | None:
        """The first group to read it, if nothing needs it sooner and that group can store it."""
        group = min(reads, key=lambda group: group.position, default=None)
        if group is None or self._deadline(instr, []) <= group.position:
            return None
        return group if group.can_store(instr, reads[group]) else None

    def _group_for_hero(self, instr: Instruction, reads: Reads, *, with_epilogue: bool) -> FusionGroup:
        group = self._reader_to_store(instr, reads) if with_epilogue else None
        if group is None or not group.can_be_epilogue():
            group = self._new_group(instr, reads)
        elif len(reads) > 1 or instr in self.needed:
            self._add_output(instr, group, reads)
        return group

    def _place_in_attention(self, instr: Instruction, attention: Attention, reads: Reads) -> None:
        """Its result starts the group, which all its other instructions must join."""
        if instr is attention.result:
            # An epilogue might need the statistics, so with those the result is stored as it is.
            self._start_attention(attention, self._group_for_hero(instr, reads, with_epilogue=not attention.statistics))
        elif instr in attention.row_work:
            for group, points in reads.items():
                if group.hero is attention.product and (
                    self._is_worth_fusing(instr, {group: points}) or not self._stage(instr, {group: points})
                ):
                    self._join(instr, group, points)

    def _start_attention(self, attention: Attention, group: FusionGroup) -> None:
        sizes, position = attention.sizes, self.positions[attention.result]
        (matrix, row, term), _ = fresh_point([sizes.batch, sizes.rows, sizes.terms])
        group.hero, group.row_vars = attention.product, matrix.vars | row.vars
        group.members |= {x: self.positions[x] for x in (attention.scores, attention.product, *attention.views)}
        self._note(group, Read(*attention.weight(matrix, row, term)), 1)
        for statistic, own in attention.statistics_of(matrix, row):
            group.outputs.append(statistic)
            self._join(statistic, group, {own: 1})
        visited = (x for x in attention.row_work if self.positions[x] > position)  # before there was a group
        for instr in sorted(visited, key=self.positions.__getitem__, reverse=True):
            self._place_in_attention(instr, attention, self.reads.pop(instr, {}))
        for operand in attention.inputs:
            point, variables = fresh_point(operand.array.dims)
            for var in variables:
                var.runs = operand.array.size * _HERO_REPEATS
            self._note(group, Read(operand, point), 1)

    def _place_hero(self, instr: Instruction, reads: Reads) -> None:
        group = self._group_for_hero(instr, reads, with_epilogue=takes_epilogue(instr))
        group.hero, group.members[instr] = instr, self.positions[instr]
        group.fill = self._fill_of(instr)
        updated = group.updated = () if group.fill else updated_operands(instr)
        self._need(updated, group.position)
        for operand in instr.operands[len(updated) :]:
            if isinstance(instr.op, ops.Fft) or calls_library(instr) or self._is_stencil(operand, updated):
                self._need([operand], group.position)
                continue
            if self.machine.copies_tiles and takes_epilogue(instr) and (stored := value_to_store(instr, operand)):
                self._need([stored], group.position)
            point, variables = fresh_point(operand.array.dims)
            if not isinstance(instr.op, ops.DynamicUpdateSlice):
                for var in variables:
                    var.runs = operand.array.size * (1 if self._is_read_once(instr, operand) else _HERO_REPEATS)
            elif operand is instr.operands[1]:
                starts = slice_starts(instr.operands[2:], instr.array.dims, operand.array.dims)
                group.written = tuple(map(Index.__add__, point, starts))
            self._note(group, Read(operand, point), 1)

    def _is_read_once(self, hero: Instruction, operand: Instruction) -> bool:
        """Whether the hero visits each element of the operand once, and in whole vectors."""
        if not isinstance(hero.op, ops.Scatter) or self.machine.fills_scatters:  # a GPU may sort the updates first
            return is_streamed(hero, operand)
        has_rows = operand.array.rank - 1 in hero.op.update_window_dims and operand.array.dims[-1] >= _LONG_ROW
        return has_rows and operand in scatter_operands(hero.operands)[2]

    def _fill_of(self, hero: Instruction) -> Instruction | None:
        """The zeros of a gather's gradient, or the like. A small array is left to share a launch with others."""
        if not (self.machine.fills_scatters and isinstance(hero.op, ops.Scatter) and len(hero.operands) == 3):
            return None
        x = hero.operands[0]
        is_constant = isinstance(x.op, ops.Broadcast) and is_fusible(x) and is_scalar_constant(x.operands[0])
        return x if is_constant and x.array.size > self.machine.serial_work else None

    def _is_stencil(self, update: Instruction, updated: Sequence[Instruction]) -> bool:
        """Whether it reads more of the updated arrays than its own size, so that storing it beats copying those."""
        if not updated:
            return False
        seen, work = {update}, [update]
        while work and len(seen) < _SEARCHED:
            fresh = [x for x in work.pop().operands if x not in seen and x in self.estimates and x not in updated]
            seen.update(fresh)
            work += fresh
        readers = [x for x in seen if any(operand in updated for operand in x.operands)]
        return sum(math.prod(dims_of(x)) for x in readers) > update.array.size

    def _deadline(self, instr: Instruction, readers: Iterable[FusionGroup]) -> int:
        return min([self.needed.get(instr, len(self.order)), *(group.position for group in readers)])

    def _add_output(self, instr: Instruction, owner: FusionGroup, reads: Reads) -> None:
        owner.outputs.append(instr)
        owner.deadline = min(owner.deadline, self._deadline(instr, (group for group in reads if group is not owner)))

    def _new_group(self, root: Instruction, reads: Reads) -> FusionGroup:
        if (dims := dims_of(root)) not in self.points:
            self.points[dims] = fresh_point(dims)[0]
        deadline = self._deadline(root, reads)
        self.groups.append(FusionGroup(self.machine, self.positions[root], self.points[dims], [root], deadline))
        return self.groups[-1]

    def _start(self, instr: Instruction, reads: Reads) -> None:
        group = self._new_group(instr, reads)
        self._join(instr, group, {group.point: 0})

    def _join(self, instr: Instruction, group: FusionGroup, points: Points) -> None:
        group.members[instr] = self.positions[instr]
        if isinstance(instr.op, REDUCTIONS):
            group.has_reductions = True
            group.long_reductions += is_long_reduction(instr)
        nests = isinstance(instr.op, _NESTING)
        unread = set(instr.operands)
        for point, nesting in points.items():
            inner = inner_point(dims, point)[0] if (dims := reduction_sizes(instr)) else ()
            for read in operand_reads(instr, point, inner):
                self._note(group, read, nesting + nests)
                unread.discard(read.operand)
        self._need(unread, group.position)

    def _note(self, group: FusionGroup, read: Read, nesting: int) -> None:
        points = self.reads.setdefault(read.operand, {}).setdefault(group, {})
        points[read.point] = max(nesting, points.get(read.point, 0))


def _attentions(positions: dict[Instruction, int], machine: MachineModel) -> dict[Instruction, Attention]:
    """Those that get a kernel, by each of their instructions."""
    found: dict[Instruction, Attention] = {}
    for instr in positions if machine.fuses_attention else ():
        x = None if instr in found else attention_to_fuse(instr, machine.row_bytes)
        if x and found.keys().isdisjoint((x.product, *x.row_work)) and _can_wait_for_result(x, positions):
            found |= dict.fromkeys((x.scores, *x.row_work, x.product, *x.views), x)
    return found


def _is_transposed_filter(instr: Instruction) -> bool:
    """Fused into the loop nest of a depthwise convolution, it would be gathered again for every pixel."""
    if not isinstance(instr.op, ops.Transpose):
        return False
    users = (x for x in instr.users if isinstance(x.op, ops.Convolution) and x.operands[1] is instr)
    return any(x.op.feature_group_count == x.array.dims[x.op.dim_labels.output_feature] > 1 for x in users)


def _can_wait_for_result(attention: Attention, positions: dict[Instruction, int]) -> bool:
    """Whether the statistics can be computed when the result is: nothing uses them sooner, or feeds them later."""
    work, last = attention.row_work, positions[attention.result]
    users = (x for statistic in attention.statistics for x in statistic.users if x not in work)
    late = [x for x in work if positions[x] > last]
    is_ready = all(x in work or positions[x] < last or is_scalar_constant(x) for y in late for x in y.operands)
    return is_ready and all(positions.get(x, 0) > last for x in users)


def _is_read_after_update(instr: Instruction, reads: Reads) -> bool:
    """Whether it is a small part of an array, for a kernel that has to wait until that array is updated in place.

    Fused there, it would keep the old array alive, so the update would need a copy.
    """
    if not isinstance(instr.op, ops.Slice | ops.DynamicSlice | ops.Gather):
        return False
    whole = instr.operands[0]
    least = SMALL_UPDATE + 1 if instr.array.size == 1 else max(_LEAST_COPIED, 4 * instr.array.size)
    if whole.array.size < least or len(whole.users) > _SEARCHED:
        return False
    work = [x for x in whole.users if _leads_to_update(whole, x)]
    later: set[Instruction] = set()
    while work and len(later) < _SEARCHED:
        fresh = [x for x in work.pop(0).users if x not in later]
        later.update(fresh)
        work += fresh
    return any(x in group.members for group in reads for x in later)


def _leads_to_update(array: Instruction, user: Instruction) -> bool:
    """Whether the user changes it in place, or hands it to a branch or to a loop that does not leave it as it is."""
    if not isinstance(user.op, ops.Tuple):
        return array in updated_operands(user) or isinstance(user.op, ops.While | ops.Conditional)
    slot = user.operands.index(array)
    roots = (x.op.body.root for x in user.users if isinstance(x.op, ops.While))
    is_changed = any(not isinstance(x.op, ops.Tuple) or slot_read(x.operands[slot]) != slot for x in roots)
    return is_changed or any(isinstance(x.op, ops.Conditional) for x in user.users)


def _current(reads: Reads) -> Reads:
    """With the reads of each absorbed group handed to the one that took it in."""
    found: Reads = {}
    for group, points in reads.items():
        while group.absorbed_by:
            group = group.absorbed_by
        found[group] = found[group] | points if group in found else points
    return found


def _merged(reads: Reads) -> Reads:
    """Let groups that read a value at the same points become one, which computes it once."""
    if not 1 < len(reads) <= 16:
        return reads
    survivors: list[FusionGroup] = []
    for group in sorted(reads, key=lambda group: -group.position):
        fitting = (x for x in reversed(survivors) if reads[x].keys() == reads[group].keys() and x.can_absorb(group))
        if later := next(fitting, None):
            later.absorb(group)
        else:
            survivors.append(group)
    return _current(reads)
