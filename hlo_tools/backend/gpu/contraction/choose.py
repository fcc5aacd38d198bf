"""The default schedule of a GEMM: of some tilings, the one that a model of a multiprocessor finds quickest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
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
    GemmSchedule,
    GemmTiling,
    TileAxis,
    TileCopy,
    Unit,
    has_warpgroups,
    least_k,
    pads_with_minus_zero,
)
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE
from hlo_tools.backend.loop_ir.nodes import MatrixElement
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above

# The candidates for the M and for the N of a tile, as workers and indices for each.
_THREAD_AXES = ((16, 8), (16, 4), (8, 8), (8, 4), (8, 2), (8, 1), (4, 1))
_WARP_AXES = ((2, 64), (4, 32), (2, 32), (2, 16), (4, 16), (1, 16))
_AXES: dict[Unit, list[tuple[tuple[int, int], ...]]] = {
    "fma": list(itertools.product(_THREAD_AXES, repeat=2)),
    "wmma": [(m, n) for m, n in itertools.product(_WARP_AXES, repeat=2) if m[0] * n[0] <= 8],
    "wgmma": list(itertools.product(((2, 64), (1, 64)), ((1, 256), (1, 128), (1, 64)))),
}
_K_BYTES: dict[Unit, tuple[int, ...]] = {"fma": (128, 64, 32), "wmma": (256, 128, 64, 32), "wgmma": (256, 128)}
_STAGES: dict[Unit, tuple[int, ...]] = {"fma": (2, 3), "wmma": (2, 3, 4), "wgmma": (2, 3, 4, 5, 6)}
_MIN_K_PER_SPLIT = 256  # a shorter partial sum does not repay its trip through the workspace
_SUM_BYTES = {"fma": 256, "wmma": 512, "wgmma": 512}  # at most, in the registers of a thread
_PREFETCHED_REGISTERS = 32  # at most, for each operand
_UNROLLED_NODES = 512  # at most so many values are computed for the runs of a thread that are not in a loop


class Source(NamedTuple):
    """How an operand lies in memory, whatever the tiling."""

    copy: TileCopy  # the best, if the tile allows it
    nodes: int  # the values that are computed for an element
    loads: int  # of an element
    itemsize: int  # of its largest array


def choose_gemm(body: Computation, hero: Instruction, device: GpuModel) -> GemmSchedule:
    c, schedules = candidate_schedules(body, hero, device)
    lhs, rhs = (sum(_trace(x, x.point)[0].work.values()) for x in (c.lhs, c.rhs))
    return min(schedules, key=Estimator(c, device, (lhs, rhs)).cycles)


def candidate_schedules(
    body: Computation, hero: Instruction, device: GpuModel
) -> tuple[Contraction, list[GemmSchedule]]:
    """The GEMM that they compute, and those that fit a block. Tensor cores are used wherever they may be."""
    c = contraction_of(hero)
    # Adjacent threads store adjacent indices of N, so N should have the shorter stride in the result.
    swap = [loop for loop in loops_in(c.result) if loop not in c.batch][-1] in c.m
    element = operands.matrix_element(hero, device) if device.uses_tensor_cores else None
    c = operands.gemm_of(hero, element, swapped=swap)
    lhs, rhs = _source(c, c.lhs, device), _source(c, c.rhs, device)
    width, schedules = _store_width(body, hero, c), list[GemmSchedule]()
    for tiling in _tilings(c, element, device):
        left = _fitted(lhs, tiling, tiling.m, may_be_async=not pads_with_minus_zero(c, tiling))
        right = _fitted(rhs, tiling, tiling.n, may_be_async=True)
        schedule = GemmSchedule(swap, tiling, left, right, min(width, tiling.n.size), BLOCK_SIZE)
        schedules += _with_stages(c, schedule, device)
    return c, schedules


def _tilings(c: Contraction, element: MatrixElement | None, device: GpuModel) -> Iterator[GemmTiling]:
    units: list[Unit] = ["wgmma", "wmma"] if has_warpgroups(element, device) else ["wmma" if element else "fma"]
    terms, itemsize = trip_count(c.k), c.lhs.instr.array.type.itemsize
    for unit in units:
        depths = {max(least_k(unit, element), min(x // itemsize, power_above(terms))) for x in _K_BYTES[unit]}
        for (m, n), k in itertools.product(_AXES[unit], sorted(depths, reverse=True)):
            tiling = GemmTiling(unit, TileAxis(*m), TileAxis(*n), k, stages=1, split_k=1)
            if _suits(c, tiling):
                yield tiling
                tiles, most = math.prod(tiling.grid(c)), min(terms // _MIN_K_PER_SPLIT, tiling.k_tiles(c))
                splits = {min(most, blocks // tiles) for blocks in (device.core_count, 2 * device.core_count)}
                yield from (replace(tiling, split_k=x) for x in sorted(splits) if x > 1)


def _suits(c: Contraction, tiling: GemmTiling) -> bool:
    sum_bytes = tiling.m.size * tiling.n.size * c.accumulator.itemsize
    return tiling.block_size >= WARP and sum_bytes <= tiling.block_size * _SUM_BYTES[tiling.unit]


def _with_stages(c: Contraction, schedule: GemmSchedule, device: GpuModel) -> Iterator[GemmSchedule]:
    """Copies through registers are one step ahead, however many stages there are."""
    tiling = schedule.tiling
    choices = _STAGES[tiling.unit] if schedule.lhs.method == schedule.rhs.method == "async" else (2,)
    for stages in sorted({min(x, tiling.steps(c)) for x in choices}):
        staged = replace(schedule, tiling=replace(tiling, stages=stages))
        if shared_bytes(c, staged) <= device.max_shared_bytes:
            yield staged


def _trace(operand: GemmOperand, point: Point) -> tuple[Trace, Access | None]:
    """With the access to the largest array that the operand reads."""
    trace = Trace([(operand.instr, point)], lambda instr, point: False)
    return trace, max(trace.accesses, key=lambda access: access.instr.array.size, default=None)


def _source(c: Contraction, operand: GemmOperand, device: GpuModel) -> Source:
    """Threads go the way of the shorter stride in the largest array, so that loads coalesce."""
    trace, access = _trace(operand, operand.point)

    def stride(loops: Loops) -> float:
        step = access.offset.stride(loops[-1]) if access and loops else None
        return math.inf if step is None else abs(step)

    def is_aligned(width: int) -> bool:
        lane = Var(width)
        _, run = _trace(operand, point_in_run(operand.point, loops, lane))
        return run is None or is_aligned_run(run.offset, lane)

    along_k, type = stride(c.k) <= stride(operand.free), operand.instr.array.type
    loops, itemsize = c.k if along_k else operand.free, (access.instr.array.type if access else type).itemsize
    width = next(filter(is_aligned, run_widths(loops, ACCESS_BYTES // max(itemsize, type.itemsize))))
    copy = TileCopy("async" if operands.can_copy_async(operand, loops, width, device) else "prefetch", along_k, width)
    return Source(copy, len(trace.nodes), sum(bool(x.point) for x in trace.accesses), itemsize)


def _fitted(source: Source, tiling: GemmTiling, axis: TileAxis, *, may_be_async: bool) -> TileCopy:
    copy = source.copy
    width = min(copy.width, tiling.k if copy.along_k else axis.size)
    runs = tiling.runs_per_thread(axis, width)
    if copy.method == "async" and may_be_async and width == copy.width and runs <= MAX_UNROLLED_RUNS:
        return copy
    registers = runs * source.loads * ceil_div(width * source.itemsize, 4)
    fits = runs <= MAX_UNROLLED_RUNS and registers <= _PREFETCHED_REGISTERS
    return TileCopy(
        "prefetch" if fits and runs * width * source.nodes <= _UNROLLED_NODES else "loop", copy.along_k, width
    )


def _store_width(body: Computation, hero: Instruction, c: Contraction) -> int:
    """As wide as one aligned store of the widest output."""
    itemsize = max(c.accumulator.itemsize // 2, *(x.array.type.itemsize for x in outputs_of(body)))

    def suits(width: int) -> bool:
        lane = Var(width)
        offset = flattened(point_in_run(c.result, c.n, lane), hero.array.dims)
        return width == 1 or (width * len(body) <= _UNROLLED_NODES and is_aligned_run(offset, lane))

    return next(filter(suits, run_widths(c.n, ACCESS_BYTES // itemsize)))
