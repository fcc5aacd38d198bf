"""Estimates of the cycles that a blocked GEMM takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Index
from hlo_tools.analysis.contractions import PANEL_BYTES, Contraction, GemmOperand, Loops, trip_count
from hlo_tools.backend.cpu.contraction.blocks import BlockedGemm
from hlo_tools.backend.cpu.contraction.layouts import viewed_parameter
from hlo_tools.backend.cpu.contraction.microkernel import tiled_regions
from hlo_tools.backend.cpu.contraction.schedule import KeptOperand, RegisterTile
from hlo_tools.backend.target import Target
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import ElementType

# In cycles, of one core
_VECTOR_COPY = 2.5
_TRANSPOSED_ELEMENT = 0.8
_GATHERED_ELEMENT = 2
_PREFETCH_MISS = 30  # for a jump to memory that is not being prefetched
_STREAMED_BYTE = 0.05  # from beyond the L2 cache: the part of the time that prefetching does not hide
_TILE_OVERHEAD = 20
_BLOCK_OVERHEAD = 100
_STRIDED_LHS = 1.5  # for each iteration of a microkernel whose lhs then needs a new line from the L2 cache
FMA_LATENCY = 4
_LEAST_TASK = 12_000  # less than this is done sooner than another thread can be handed it
_SECOND_PHASE = 3_000  # to wait for every task of split-K

_IMBALANCE = 0.25  # of a task: cores are never quite in step
_MAX_TASKS = 256
MOST_BLOCK_BYTES = 320 * 1024  # a larger one saves little, and crowds out the next, which is being prefetched


def operand_budget(target: Target) -> int:
    """The bytes of the L2 cache for a block of one operand. The other operand and the sums need the rest."""
    return min(target.l2_bytes * 5 // 16, MOST_BLOCK_BYTES)


class OperandReads(NamedTuple):
    """What it takes to read an element of an operand."""

    offsets: list[Index]  # of the loads
    operations: float
    type: ElementType  # before it is widened to the accumulator's
    is_view: bool

    @staticmethod
    def of(operand: GemmOperand) -> OperandReads:
        trace = Trace([(operand.instr, operand.point)], lambda instr, point: False)
        offsets, is_view = [access.offset for access in trace.accesses], viewed_parameter(operand) is not None
        return OperandReads(offsets, sum(trace.work.values()), operand.source_type, is_view)


class GemmWork(NamedTuple):
    """The cycles of a blocked GEMM, before they are divided among tasks."""

    output_blocks: int
    k_blocks: int
    block_product: float  # to pack and multiply one block of each operand
    epilogue: float  # for the whole result

    def divided(self, split_k: int, core_counts: tuple[int, ...]) -> tuple[float, int]:
        """The elapsed cycles, as the mean over processors with these numbers of cores; and the number of tasks."""
        parts = self.output_blocks * split_k
        cycles = parts * ceil_div(self.k_blocks, split_k) * self.block_product + self.epilogue
        tasks = max(1, min(parts, _MAX_TASKS, int(cycles // _LEAST_TASK)))
        second_phase = _SECOND_PHASE + split_k * self.epilogue if split_k > 1 else 0
        return cycles * _busiest_share(tasks, core_counts) + second_phase, tasks


class GemmCostModel:
    """For one order of the operands. A `run` is a number of iterations over which memory is contiguous."""

    def __init__(self, c: Contraction, lhs: OperandReads, rhs: OperandReads, result: Index, lanes: int) -> None:
        """`result` is the offset of the element that the epilogue stores."""
        self.contraction, self.lhs, self.rhs = c, lhs, rhs
        self.itemsize, self.lanes = c.accumulator.itemsize, lanes
        self.lhs_m_run, self.lhs_k_run = _contiguous_run(lhs.offsets, c.m), _contiguous_run(lhs.offsets, c.k)
        self.rhs_n_run, self.rhs_k_run = _contiguous_run(rhs.offsets, c.n), _contiguous_run(rhs.offsets, c.k)
        self.result_run = _contiguous_run([result], c.n)
        self.has_windows = any(len(index.terms) > 1 for index in c.lhs.point)
        self.is_prepacked = (
            rhs.is_view
            and self.rhs_n_run * rhs.type.itemsize == PANEL_BYTES
            and _contiguous_run(rhs.offsets, (*c.k, *c.n[-1:])) > self.rhs_n_run
        )

    def work(
        self, gemm: BlockedGemm, tiles: tuple[RegisterTile, ...], target: Target, keep: KeptOperand = "neither"
    ) -> GemmWork:
        m, n, k, blocks = gemm.m.size, gemm.n.size, gemm.k.size, gemm.output_blocks
        tile_count, iteration = _microkernel_cycles(tiles, m, ceil_div(n, self.lanes))
        if self.lhs_k_run == 1 and k * (m + n) * self.itemsize > 4 * target.l1_bytes:
            iteration += tile_count * _STRIDED_LHS
        lhs = m * (self._lhs_element(m, k, target) + self.lhs.operations / self.lanes / 2)
        rhs = n * (self._rhs_element(n, target) + self.rhs.operations / self.lanes / 2)
        if keep != "neither":  # it is packed once in each sweep, and again where another core joins in
            share = min(1 / (gemm.m if keep == "rhs" else gemm.n).count + (target.cores - 1) / blocks, 1)
            lhs, rhs = (lhs, rhs * share) if keep == "rhs" else (lhs * share, rhs)
        per_k = iteration + lhs + rhs
        epilogue = blocks * m * n * _copy_cycles(self.result_run, n, self.lanes)
        return GemmWork(blocks, gemm.k.count, k * per_k + tile_count * _TILE_OVERHEAD + _BLOCK_OVERHEAD, epilogue)

    def _lhs_element(self, m: int, k: int, target: Target) -> float:
        if self.lhs_k_run == 1:
            return _copy_cycles(self.lhs_m_run, m, self.lanes)
        cycles = _copy_cycles(self.lhs_k_run, k, self.lanes)
        if self.lhs.is_view:
            # It is read in place, while the microkernel computes. Its rows serve one block of columns after another.
            is_cached = m * trip_count(self.contraction.k) * self.itemsize <= target.l2_bytes // 4
            return cycles / 10 + (0 if is_cached else _STREAMED_BYTE * self.itemsize / 2)
        if self.has_windows:
            return cycles / 2  # windows that overlap are packed once
        return cycles * 2 if m * k * self.itemsize > operand_budget(target) else cycles

    def _rhs_element(self, n: int, target: Target) -> float:
        is_cached = self.contraction.rhs.instr.array.nbytes <= target.l2_bytes // 4
        strided = _TRANSPOSED_ELEMENT if min(self.rhs_k_run, n) >= self.lanes else _GATHERED_ELEMENT
        copy = _copy_cycles(self.rhs_n_run, n, self.lanes, strided) / (4 if self.is_prepacked else 1)
        return copy if is_cached else copy + _STREAMED_BYTE * self.rhs.type.itemsize


@lru_cache(maxsize=1024)
def _copy_cycles(run: int, extent: int, lanes: int, strided: float = _GATHERED_ELEMENT) -> float:
    """For each element, when `extent` of a run are wanted. At most `strided`, the cost without contiguous loads."""
    piece = min(run, extent)
    cycles = _VECTOR_COPY * ceil_div(piece, lanes) + _PREFETCH_MISS * (piece < run)
    return min(strided, cycles / piece)


def _contiguous_run(offsets: Sequence[Index], loops: Loops) -> int:
    """For how many iterations of the innermost loops each of these offsets advances by one element, or stays."""
    run = 1
    for loop in reversed(loops):
        if any(offset.stride(loop) not in (0, run) for offset in offsets):
            break
        run *= loop.size
    return run


@lru_cache(maxsize=1024)
def _microkernel_cycles(tiles: tuple[RegisterTile, ...], rows: int, vectors: int) -> tuple[int, float]:
    """The number of tiles in an output block, and the cycles that they all take for one iteration along K."""
    count, cycles = 0, 0.0
    for down, across in tiled_regions(tiles, rows, vectors):
        fmas, loads = down.step * across.step, down.step + across.step + 1
        count += len(down) * len(across)
        cycles += len(down) * len(across) * max(fmas / 2, loads / 2, FMA_LATENCY)  # a core starts two of each a cycle
    return count, cycles


@lru_cache(maxsize=1024)
def _busiest_share(tasks: int, core_counts: tuple[int, ...]) -> float:
    """The part of the work that the busiest core does."""
    return sum((ceil_div(tasks, cores) + _IMBALANCE * (cores > 1)) / tasks for cores in core_counts) / len(core_counts)
