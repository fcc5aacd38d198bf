"""Choosing which factor runs along the lanes, and the sizes of the blocks: a few are tried against a model of cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Index
from hlo_tools.analysis.contractions import PANEL_BYTES, Contraction, GemmOperand, Loops, trip_count
from hlo_tools.backend.cpu.contraction.boxes import Box, box_within, in_whole_vectors
from hlo_tools.backend.cpu.contraction.packing import FEW_ROWS, viewed_parameter
from hlo_tools.backend.cpu.contraction.tiles import regions, tile_vectors
from hlo_tools.backend.target import Target
from hlo_tools.ir.sizes import ceil_div

_ROW_LIMITS = (512, 256, 128, 48)
_MOST_VIEWED_ROWS = 1024  # rows that are read in place take no scratch memory
_VECTOR_LIMITS = (32, 16, 8, 4)
_DEPTH_LIMITS = (600, 64)
_MOST_SPLIT_TASKS = 16
_MOST_TASKS = 256
_MACHINES = {2: 0.55, 4: 0.2, 16: 0.25}  # the split may not depend on the number of cores, so it is a compromise

_FIRST_LEVEL_BYTES = 32 * 1024
_RIGHT_BYTES = 160 * 1024  # of the right factor, which is read again and again from the second cache level
_SUMS_BYTES = 256 * 1024
_SPLIT_BYTES = 512 * 1024  # of all the partial sums

# In cycles
_VECTOR_COPY = 2.5
_TURNED_ELEMENT = 0.8
_GATHERED_ELEMENT = 2
_JUMP = 30  # to memory that is not being prefetched
_TILE_ENDS = 20
_BLOCK_ENDS = 100
_STRIDED_STEP = 1.5  # for a tile whose left factor brings a new line from the second level at each step
_TASK = 12_000  # less than this is done sooner than another thread can be handed it


class Blocking(NamedTuple):
    """A block is `rows` by `columns` of one matrix of the batch. It is summed over one box of `depth` at a time."""

    contraction: Contraction
    rows: Box
    columns: Box
    depth: Box
    splits: int  # tasks that share the boxes of depth of one block
    tasks: int
    cycles: float

    @property
    def blocks(self) -> int:
        return trip_count(self.contraction.batch) * self.rows.count * self.columns.count


def choose_blocking(target: Target, contraction: Contraction, written: Sequence[Index]) -> Blocking:
    """`written` has the offsets of the epilogue's stores."""
    left, right = _source(contraction.lhs), _source(contraction.rhs)
    models = (
        _Model(target, contraction, left, right, written),
        _Model(target, contraction.swapped(), right, left, written),
    )
    choices = ((model, choice) for model in models for choice in model.choices())
    model, best = min(choices, key=lambda pair: pair[1].cycles)
    return model.without_copy(best)


class _Source(NamedTuple):
    """What reading an element of a factor takes."""

    offsets: list[Index]
    operations: float
    is_view: bool


def _source(factor: GemmOperand) -> _Source:
    trace = Trace([factor[:2]], lambda instr, point: False)
    offsets = [access.offset for access in trace.accesses]
    return _Source(offsets, sum(trace.work.values()), viewed_parameter(factor.instr) is not None)


def _run(offsets: Sequence[Index], loops: Loops) -> int:
    """For how many steps of the innermost loops all these offsets move to the next element, or stay."""
    run = 1
    for loop in reversed(loops):
        if any(offset.stride(loop) not in (0, run) for offset in offsets):
            break
        run *= loop.size
    return run


class _Model:
    """The cost of each way to cut a contraction whose right factor runs along the lanes."""

    def __init__(self, target: Target, c: Contraction, left: _Source, right: _Source, written: Sequence[Index]) -> None:
        self.target, self.contraction, self.left, self.right = target, c, left, right
        self.itemsize = c.lhs.instr.array.type.itemsize
        self.lanes = target.lanes(self.itemsize)
        self.left_runs = _run(left.offsets, c.m), _run(left.offsets, c.k)
        self.right_runs = _run(right.offsets, c.n), _run(right.offsets, c.k)
        self.is_windowed = any(len(index.terms) > 1 for index in c.lhs.point)
        # Panels that lie ready in memory: see `while-loop-weight-packing`.
        is_panel = self.right_runs[0] * self.itemsize == PANEL_BYTES
        self.is_packed = right.is_view and is_panel and _run(right.offsets, (*c.k, *c.n[-1:])) > self.right_runs[0]
        self.result_run = _run(written, c.n)

    def choices(self) -> Iterator[Blocking]:
        c, width = self.contraction, tile_vectors(self.target) * self.lanes
        row_boxes = _boxes(c.m, (_MOST_VIEWED_ROWS, *_ROW_LIMITS) if self.left.is_view else _ROW_LIMITS, 6)
        for columns in _boxes(c.n, [n * self.lanes for n in _VECTOR_LIMITS], width):
            row_bytes = columns.size * self.itemsize
            for depth in _boxes(c.k, [min(n, _RIGHT_BYTES // row_bytes) for n in _DEPTH_LIMITS], 1):
                for rows in row_boxes:
                    if rows.size * row_bytes <= _SUMS_BYTES:
                        yield self._best_split(Blocking(c, rows, columns, depth, 1, 1, 0))

    def without_copy(self, plan: Blocking) -> Blocking:
        """With few rows, packing the right factor takes as long as the products. Whole vectors are read in place."""
        if plan.rows.size > FEW_ROWS or not self.right.is_view or self.right_runs[0] <= self.lanes:
            return plan
        plan = plan._replace(columns=in_whole_vectors(plan.columns, self.lanes))
        return plan._replace(tasks=min(plan.tasks, plan.blocks * plan.splits))

    def _best_split(self, plan: Blocking) -> Blocking:
        rows, columns, depth, blocks = plan.rows.size, plan.columns.size, plan.depth, plan.blocks
        box = self._box_cycles(rows, columns, depth.size)
        epilogue = blocks * rows * columns * self._copy(self.result_run, columns, _GATHERED_ELEMENT)
        choices, splits = [], 1
        most = min(depth.count, _MOST_SPLIT_TASKS // blocks, _SPLIT_BYTES // (blocks * rows * columns * self.itemsize))
        while splits == 1 or splits <= most:
            cycles = blocks * splits * ceil_div(depth.count, splits) * box + epilogue
            tasks = max(1, min(blocks * splits, _MOST_TASKS, int(cycles // _TASK)))
            joining = _TASK / 4 + splits * epilogue if splits > 1 else 0
            choices.append((cycles * _elapsed_share(tasks) + joining, splits, tasks))
            splits *= 2
        cycles, splits, tasks = min(choices)
        return Blocking(self.contraction, plan.rows, plan.columns, depth, splits, tasks, cycles)

    def _box_cycles(self, rows: int, columns: int, depth: int) -> float:
        tiles, step = _tiling(self.target, rows, ceil_div(columns, self.lanes))
        (left_down, left_along), (right_across, right_along) = self.left_runs, self.right_runs
        if left_along > 1:
            left = self._copy(left_along, depth, _GATHERED_ELEMENT)
            if self.left.is_view:
                left /= 4  # the tile computes while it is fetched
            elif self.is_windowed:
                left /= 2  # windows that overlap are packed once
            elif rows * depth * self.itemsize > _RIGHT_BYTES:
                left *= 2
        else:
            left = self._copy(left_down, rows, _GATHERED_ELEMENT)
            step += tiles * _STRIDED_STEP * (depth * (rows + columns) * self.itemsize > 4 * _FIRST_LEVEL_BYTES)
        turned = _TURNED_ELEMENT if min(right_along, columns) >= self.lanes else _GATHERED_ELEMENT
        right = self._copy(right_across, columns, turned)
        if self.is_packed:
            right /= 4
        computing = (rows * self.left.operations + columns * self.right.operations) / self.lanes / 2
        return depth * (step + rows * left + columns * right + computing) + tiles * _TILE_ENDS + _BLOCK_ENDS

    def _copy(self, run: int, extent: int, otherwise: float) -> float:
        """For each element, where memory holds `run` of them in a row, and `extent` of those are wanted."""
        piece = min(run, extent)
        cycles = _VECTOR_COPY * ceil_div(piece, self.lanes) + _JUMP * (piece < run)
        return min(otherwise, cycles / piece)


def _boxes(loops: Loops, limits: Sequence[int], multiple: int) -> list[Box]:
    boxes: list[Box] = []
    for limit in limits:
        if not boxes or boxes[-1].size > limit:
            boxes.append(box_within(loops, limit, multiple))
    return boxes


@lru_cache(maxsize=1024)
def _tiling(target: Target, rows: int, vectors: int) -> tuple[int, float]:
    """The number of tiles in a block, and the cycles that they all take for one step."""
    counts = [(len(down) * len(across), tile) for tile, down, across in regions(rows, vectors, tile_vectors(target))]
    return sum(count for count, _ in counts), sum(count * tile.cycles for count, tile in counts)


@lru_cache(maxsize=_MOST_TASKS)
def _elapsed_share(tasks: int) -> float:
    """The part of the work that the busiest core does. Cores are never quite in step, which costs part of a task."""
    return sum(weight * (ceil_div(tasks, cores) + 0.1) / tasks for cores, weight in _MACHINES.items())
