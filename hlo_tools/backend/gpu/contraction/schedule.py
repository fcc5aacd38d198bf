"""How a GEMM is tiled among blocks and threads, and which schedules suit it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hlo_tools.analysis.contractions import Contraction, GemmOperand, trip_count
from hlo_tools.backend.gpu.contraction.operands import ACCESS_BYTES, can_copy_async, run_widths
from hlo_tools.backend.gpu.device import WARP, WARPGROUP, GpuModel
from hlo_tools.backend.loop_ir.nodes import MATRIX_FORMATS, MATRIX_SIZE, SWIZZLE_BYTES, WARPGROUP_M, MatrixElement
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two, require_range
from hlo_tools.ir.sizes import ceil_div

# What multiplies the tiles. The workers of a block are its threads, its warps or its warpgroups.
Unit = Literal["fma", "wmma", "wgmma"]
WORKER_THREADS: dict[Unit, int] = {"fma": 1, "wmma": WARP, "wgmma": WARPGROUP}

# What any schedule may ask for. These bound the size of the code; the launch checks the shared memory.
_PER_WORKER: dict[Unit, tuple[tuple[int, int], tuple[int, int]]] = {  # the least and the most, of M and of N
    "fma": ((1, 16), (1, 16)),
    "wmma": ((MATRIX_SIZE, 128), (MATRIX_SIZE, 128)),
    "wgmma": ((WARPGROUP_M, WARPGROUP_M), (64, 256)),
}
_MAX_K = 256
_MAX_STAGES = 8
MAX_UNROLLED_RUNS = 64
BLOCK_REGISTERS = 2**16

_OVERLAPPING_STAGES = 4  # with fewer, none can be spared for a multiplication that is still in flight


@dataclass(frozen=True)
class TileAxis:
    """The M or the N of a block's tile: `workers` lie along it, and each has `per_worker` of its indices."""

    workers: int
    per_worker: int  # a thread has up to 16, a warp 16 to 128, and a warpgroup 64 of M and 64 to 256 of N

    @property
    def size(self) -> int:
        return self.workers * self.per_worker


@dataclass(frozen=True)
class GemmTiling:
    """All sizes of tiles are powers of two. They need not divide the sizes of the matrices."""

    unit: Unit  # the workers are threads, warps or warpgroups. `fma` suits any types
    m: TileAxis
    n: TileAxis
    k: int  # of a shared-memory tile, up to 256
    # Of the software pipeline: how many tiles of each operand shared memory holds. From 2 to 8, or 1 for a single step.
    # With 4 or more, a `wgmma` stays in flight across the barrier.
    stages: int
    split_k: int  # at most so many blocks share the sums of one tile of the result

    @property
    def block_size(self) -> int:
        return self.m.workers * self.n.workers * WORKER_THREADS[self.unit]

    def k_tiles(self, c: Contraction) -> int:
        return ceil_div(trip_count(c.k), self.k)

    def steps(self, c: Contraction) -> int:
        """How many tiles along K each block takes."""
        return ceil_div(self.k_tiles(c), self.split_k)

    @property
    def overlaps_steps(self) -> bool:
        """Whether one step's multiplication may go on during the next."""
        return self.unit == "wgmma" and self.stages >= _OVERLAPPING_STAGES

    def steps_ahead(self, c: Contraction) -> int:
        """How many steps before its multiplication a stage is filled."""
        return self.steps(c) if self.steps(c) <= self.stages else self.stages - 1 - self.overlaps_steps

    def grid(self, c: Contraction) -> tuple[int, int, int, int]:
        """There is a block for each split, each matrix of the batch, each tile along M and each along N."""
        batch, m, n = result_dims(c)
        return ceil_div(self.k_tiles(c), self.steps(c)), batch, ceil_div(m, self.m.size), ceil_div(n, self.n.size)

    def runs_per_thread(self, axis: TileAxis, width: int) -> int:
        """Of copies into the shared-memory tile of the operand that has this axis."""
        return ceil_div(axis.size * self.k // width, self.block_size)


@dataclass(frozen=True)
class TileCopy:
    """How a block copies a tile of one operand into shared memory.

    `async` uses no registers. `prefetch` loads into registers before a step's multiplication, and computes and stores
    after it. `loop` does it all afterwards, in a loop, which keeps the code short.
    """

    method: Literal["async", "prefetch", "loop"]
    along_k: bool  # whether the rows of the tile, and adjacent threads, go along K rather than along M or N
    width: int  # of the runs of adjacent elements that a thread takes


@dataclass(frozen=True)
class GemmSchedule(Schedule):
    kind = "gemm"
    ordering = ("tiling.unit", "tiling.k", "tiling.split_k")

    swap_operands: bool  # compute the transposed GEMM; the other fields describe the one that is computed
    tiling: GemmTiling
    lhs: TileCopy
    rhs: TileCopy
    store_width: int  # of the runs along N that a thread takes in the epilogue
    combine_block_size: int  # of the launch that adds the partial sums of split-K


def result_dims(c: Contraction) -> tuple[int, int, int]:
    return trip_count(c.batch), trip_count(c.m), trip_count(c.n)


def has_warpgroups(element: MatrixElement | None, device: GpuModel) -> bool:
    return device.arch == "sm_90a" and element in ("f16", "bf16")


def least_k(unit: Unit, element: MatrixElement | None) -> int:
    if unit == "fma" or element is None:
        return 1
    format = MATRIX_FORMATS[element]
    return format.k if unit == "wmma" else SWIZZLE_BYTES // format.itemsize


def check_gemm(c: Contraction, element: MatrixElement | None, schedule: GemmSchedule, device: GpuModel) -> None:
    tiling = schedule.tiling
    _check_tiling(c, element, tiling, device)
    _check_copy("lhs", c, c.lhs, tiling, tiling.m, schedule.lhs, device)
    _check_copy("rhs", c, c.rhs, tiling, tiling.n, schedule.rhs, device)
    widths = run_widths(c.n, min(tiling.n.size, 2 * ACCESS_BYTES // c.accumulator.itemsize))
    require(schedule.store_width in widths, f"store_width must be one of {widths}, but is {schedule.store_width}")


def _check_tiling(c: Contraction, element: MatrixElement | None, tiling: GemmTiling, device: GpuModel) -> None:
    problem = f"the unit cannot be {tiling.unit}, for these types and this precision on {device.arch}"
    require({"fma": True, "wmma": element, "wgmma": has_warpgroups(element, device)}[tiling.unit], problem)
    for name, axis, (least, most) in zip("mn", (tiling.m, tiling.n), _PER_WORKER[tiling.unit], strict=True):
        require_power_of_two(f"{name}.workers", axis.workers, device.threads_per_block)
        require_range(f"{name}.per_worker", axis.per_worker, least, most)
        require_power_of_two(f"{name}.per_worker", axis.per_worker, most)
    require_range("the number of threads", tiling.block_size, WARP, device.threads_per_block)
    problem = "the sums of a tile must leave half of a block's registers free"  # wgmma cannot spill them
    require(tiling.m.size * tiling.n.size <= BLOCK_REGISTERS // 2, problem)
    require_range("k", tiling.k, least_k(tiling.unit, element), _MAX_K)
    require_power_of_two("k", tiling.k, _MAX_K)
    require_range("split_k", tiling.split_k, 1, tiling.k_tiles(c))
    require_range("stages", tiling.stages, min(2, tiling.steps(c)), _MAX_STAGES)


def _check_copy(
    name: str, c: Contraction, operand: GemmOperand, tiling: GemmTiling, axis: TileAxis, copy: TileCopy, gpu: GpuModel
) -> None:
    loops, row = (c.k, tiling.k) if copy.along_k else (operand.free, axis.size)
    widths = run_widths(loops, min(row, ACCESS_BYTES // operand.instr.array.type.itemsize))
    require(copy.width in widths, f"{name}.width must be one of {widths}, but is {copy.width}")
    problem = f"{name} must be copied in a loop, as a thread has more than {MAX_UNROLLED_RUNS} runs"
    require(copy.method == "loop" or tiling.runs_per_thread(axis, copy.width) <= MAX_UNROLLED_RUNS, problem)
    problem = f"{name} cannot be async, which needs sm_80 and aligned runs of at least 4 bytes that are only moved"
    require(copy.method != "async" or can_copy_async(operand, loops, copy.width, gpu), problem)
