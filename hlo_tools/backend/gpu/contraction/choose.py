"""The default schedule of a GEMM: of some tilings, the one that a model of a multiprocessor finds quickest."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from hlo_tools.analysis.accesses import Access, Trace
from hlo_tools.analysis.affine import Point, Var, flattened
from hlo_tools.analysis.contractions import Contraction, GemmOperand, Loops, contraction_of, loops_in, trip_count
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.backend.gpu.contraction import operands
from hlo_tools.backend.gpu.contraction.costs import Estimator
from hlo_tools.backend.gpu.contraction.layouts import shared_bytes
from hlo_tools.backend.gpu.contraction.operands import ACCESS_BYTES, is_aligned_run, point_in_run, run_widths
from hlo_tools.backend.gpu.contraction.schedule import (
    MAX_UNROLLED_RUNS,
    WORKER_THREADS,
    GemmSchedule,
    GemmTiling,
    TileAxis,
    TileCopy,
    Unit,
    has_warpgroups,
    least_k,
    result_dims,
)
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above

# The candidates for the M and for the N of a tile, for the bytes along its K, and for the stages.
_THREAD_AXES = [TileAxis(*x) for x in ((16, 8), (16, 4), (8, 8), (8, 4), (8, 2), (8, 1), (4, 1))]
_WARP_AXES = [TileAxis(*x) for x in ((2, 64), (4, 32), (2, 32), (2, 16), (4, 16), (1, 16))]
_AXES: dict[Unit, list[tuple[TileAxis, TileAxis]]] = {
    "fma": [(m, n) for n in _THREAD_AXES for m in _THREAD_AXES],  # a tie goes to the wider tile, which is quicker
    "wmma": [(m, n) for m in _WARP_AXES for n in _WARP_AXES if m.workers * n.workers <= 8],
    "wgmma": [(TileAxis(m, 64), TileAxis(1, n)) for m in (2, 1) for n in (256, 128, 64)],
}
_K_BYTES: dict[Unit, tuple[int, ...]] = {"fma": (64, 128, 32), "wmma": (128, 256, 64, 32), "wgmma": (128, 256)}
_STAGES: dict[Unit, tuple[int, ...]] = {"fma": (3, 2), "wmma": (3, 4, 2), "wgmma": (4, 3, 5, 6, 2)}
_FINALISTS, _RUNNERS_UP = 6, 60
_MIN_K_PER_SPLIT = 256  # a shorter partial sum does not repay its trip through the workspace
_SUM_BYTES = {"fma": 256, "wmma": 512, "wgmma": 512}  # at most, in the registers of a thread
_GUARD_WORK = 6  # operations, with the clamp of its index
_PREFETCHED_REGISTERS = 32  # at most, for each operand
_UNROLLED_NODES = 512  # at most so many values are computed for the runs of a thread that are not in a loop


class Source(NamedTuple):
    """How an operand lies in memory, whatever the tiling."""

    copy: TileCopy  # the best, if the tile allows it
    nodes: int  # the values that are computed for an element
    work: float  # the operations that they take
    registers: int  # that a prefetched run takes


class _Outline(NamedTuple):
    """A tiling without its K and its stages."""

    unit: Unit
    m: TileAxis
    n: TileAxis
    split_k: int


def choose_gemm(body: Computation, hero: Instruction, device: GpuModel) -> GemmSchedule:
    """To save time, outlines are ranked by one of their schedules, and only the best get all of theirs estimated."""
    candidates = Candidates(body, hero, device)
    estimator = Estimator(candidates.c, device, (candidates.lhs.work, candidates.rhs.work))
    firsts = {x: first for x in candidates.outlines() if (first := next(candidates.schedules(x), None))}
    best = sorted(firsts, key=lambda outline: estimator.cycles(firsts[outline]))[:_FINALISTS]
    return min((schedule for outline in best for schedule in candidates.schedules(outline)), key=estimator.cycles)


def likely_gemms(body: Computation, hero: Instruction, device: GpuModel) -> list[GemmSchedule]:
    """The runners-up, for an autotuner."""
    candidates = Candidates(body, hero, device)
    estimator = Estimator(candidates.c, device, (candidates.lhs.work, candidates.rhs.work))
    return sorted(candidates, key=estimator.cycles)[:_RUNNERS_UP]


class Candidates:
    """The schedules that are worth considering. Tensor cores are used wherever they may be."""

    def __init__(self, body: Computation, hero: Instruction, device: GpuModel) -> None:
        c, self._device = contraction_of(hero), device
        # Adjacent threads store adjacent indices of N, so N should have the shorter stride in the result.
        self._swap = [loop for loop in loops_in(c.result) if loop not in c.batch][-1] in c.m
        self._element = operands.matrix_element(hero, device) if device.uses_tensor_cores else None
        self.c = c = operands.gemm_of(hero, self._element, swapped=self._swap)
        self.lhs, self.rhs = _source(c, c.lhs, device), _source(c, c.rhs, device)
        self._store_width = _store_width(body, hero, c)

    def __iter__(self) -> Iterator[GemmSchedule]:
        return (schedule for outline in self.outlines() for schedule in self.schedules(outline))

    def outlines(self) -> Iterator[_Outline]:
        units: list[Unit] = ["wmma" if self._element else "fma"]
        units += ["wgmma"] if has_warpgroups(self._element, self._device) else []
        (batch, rows, columns), cores = result_dims(self.c), self._device.core_count
        most_splits = trip_count(self.c.k) // _MIN_K_PER_SPLIT
        for unit in units:
            for m, n in _AXES[unit]:
                threads, sum_bytes = (
                    m.workers * n.workers * WORKER_THREADS[unit],
                    m.size * n.size * self.c.accumulator.itemsize,
                )
                if threads >= WARP and sum_bytes <= threads * _SUM_BYTES[unit]:
                    tiles = batch * ceil_div(rows, m.size) * ceil_div(columns, n.size)
                    splits = {max(1, min(most_splits, blocks // tiles)) for blocks in (0, cores, 2 * cores)}
                    yield from (_Outline(unit, m, n, split) for split in sorted(splits))

    def schedules(self, outline: _Outline) -> Iterator[GemmSchedule]:
        """Those that fit in shared memory, the likeliest first."""
        c, (unit, m, n, split_k) = self.c, outline
        least, most = least_k(unit, self._element), power_above(trip_count(c.k))
        for k in dict.fromkeys(max(least, min(x // c.lhs.instr.array.type.itemsize, most)) for x in _K_BYTES[unit]):
            tiling = GemmTiling(unit, m, n, k, 1, split_k)
            lhs, rhs = _fitted(self.lhs, tiling, m), _fitted(self.rhs, tiling, n)
            # A copy through registers must end within its step, so more stages would not help it.
            choices = _STAGES[unit] if lhs.method == rhs.method == "async" else (2,)
            for stages in dict.fromkeys(min(x, tiling.steps(c)) for x in choices):
                staged, width = GemmTiling(unit, m, n, k, stages, split_k), min(self._store_width, n.size)
                schedule = GemmSchedule(self._swap, staged, lhs, rhs, width, BLOCK_SIZE)
                if shared_bytes(c, schedule) <= self._device.max_shared_bytes:
                    yield schedule


def _trace(operand: GemmOperand, point: Point) -> tuple[Trace, Access | None]:
    """With the access to the largest array that the operand reads."""
    trace = Trace([(operand.instr, point)], lambda instr, point: False)
    return trace, max(trace.accesses, key=lambda access: access.instr.array.size, default=None)


def _source(c: Contraction, operand: GemmOperand, device: GpuModel) -> Source:
    """Threads go the way of the shorter stride in the largest array, so that loads coalesce."""
    trace, access = _trace(operand, operand.point)

    def stride(loops: Loops) -> tuple[float, int]:
        """Of two equal strides, that of the longer loop is better: a row of an image rather than of a window."""
        step = access.offset.stride(loops[-1]) if access and loops else None
        return (math.inf, 0) if step is None else (abs(step), -loops[-1].size)

    def is_aligned(width: int) -> bool:
        lane = Var(width)
        _, run = _trace(operand, point_in_run(operand.point, loops, lane))
        return run is None or is_aligned_run(run.offset, lane)

    along_k, type = stride(c.k) <= stride(operand.free), operand.instr.array.type
    loops, itemsize = c.k if along_k else operand.free, (access.instr.array.type if access else type).itemsize
    width = next(filter(is_aligned, run_widths(loops, ACCESS_BYTES // max(itemsize, type.itemsize))))
    copy = TileCopy("async" if operands.can_copy_async(operand, loops, width, device) else "prefetch", along_k, width)
    work = sum(trace.work.values()) + _GUARD_WORK * len(trace.positions) / width
    registers = sum(bool(x.point) for x in trace.accesses) * ceil_div(width * itemsize, 4) + bool(trace.positions)
    return Source(copy, len(trace.nodes), work, max(1, registers))


def _fitted(source: Source, tiling: GemmTiling, axis: TileAxis) -> TileCopy:
    copy = source.copy
    width = min(copy.width, tiling.k if copy.along_k else axis.size)
    runs = tiling.runs_per_thread(axis, width)
    if copy.method == "async" and width == copy.width and runs <= MAX_UNROLLED_RUNS:
        return copy
    fits = runs * source.registers <= _PREFETCHED_REGISTERS and runs * width * source.nodes <= _UNROLLED_NODES
    return TileCopy("prefetch" if fits else "loop", copy.along_k, width)


def _store_width(body: Computation, hero: Instruction, c: Contraction) -> int:
    """As wide as one aligned store of the widest output."""
    itemsize = max(c.accumulator.itemsize // 2, *(x.array.type.itemsize for x in outputs_of(body)))

    def suits(width: int) -> bool:
        lane = Var(width)
        offset = flattened(point_in_run(c.result, c.n, lane), hero.array.dims)
        return width == 1 or (width * len(body) <= _UNROLLED_NODES and is_aligned_run(offset, lane))

    return next(filter(suits, run_widths(c.n, ACCESS_BYTES // itemsize)))
