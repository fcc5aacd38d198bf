"""A model of how many cycles a GEMM's schedule takes. It only has to rank schedules, and its figures fit an H100.

A multiprocessor takes at least as long as its busiest resource needs for all its blocks (throughput), and at least as
long as its blocks need one after another, of which a few are resident at a time (latency).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo_tools.analysis.contractions import Contraction
from hlo_tools.backend.gpu.contraction.layouts import shared_bytes
from hlo_tools.backend.gpu.contraction.schedule import BLOCK_REGISTERS, GemmSchedule, TileAxis, TileCopy, result_dims
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.ir.sizes import ceil_div

# In a cycle of one multiprocessor
_SCHEDULERS = 4  # each issues one instruction of a warp
_PRODUCT_BYTES = {"fma": 512, "wmma": 1400, "wgmma": 4096}  # multiply-adds, times the size of an operand's element
_SHARED_BYTES = 128
_L2_BYTES = 40

# In cycles
_MEMORY_LATENCY = 500
_STEP_LATENCY = {"fma": 100, "wmma": 150, "wgmma": 500}  # from a barrier until the unit is busy again
_LAUNCH = 4500

_LEAST_SPLIT_GAIN = 1.25  # split-K also costs memory

_OTHER_REGISTERS = {"fma": 96, "wmma": 80, "wgmma": 40}  # that a thread needs besides its sums
_SHARED_KILOBYTES = {70: 96, 80: 164, 90: 228, 100: 228}  # of a multiprocessor, where it has more than one block can


class Estimator(NamedTuple):
    c: Contraction
    device: GpuModel
    work: tuple[float, float]  # the operations that compute an element of each operand

    def cycles(self, schedule: GemmSchedule) -> float:
        tiling, grid = schedule.tiling, schedule.tiling.grid(self.c)
        blocks, steps = ceil_div(math.prod(grid), self.device.core_count), tiling.steps(self.c)
        busy, epilogue = self._step_throughput(schedule), tiling.m.size * tiling.n.size / 2 / schedule.store_width
        throughput = blocks * (steps * busy + epilogue)
        alone = steps * self._step_latency(schedule, busy) + epilogue + 2 * _MEMORY_LATENCY
        total = _overlapped(throughput, ceil_div(blocks, self._resident_blocks(schedule)) * alone)
        if grid[0] == 1:
            return total
        partial_bytes = grid[0] * math.prod(result_dims(self.c)) * self.c.accumulator.itemsize
        combine = 2 * partial_bytes / _L2_BYTES / self.device.core_count + grid[0] * _MEMORY_LATENCY / 8
        return (total + _LAUNCH + combine) * _LEAST_SPLIT_GAIN

    def _step_throughput(self, schedule: GemmSchedule) -> float:
        tiling, itemsize = schedule.tiling, self.c.lhs.instr.array.type.itemsize
        m, n, k = tiling.m, tiling.n, tiling.k
        products, copied = (
            m.size * n.size * k * itemsize / _PRODUCT_BYTES[tiling.unit],
            (m.size + n.size) * k * itemsize,
        )
        loaded: float = (m.size * n.workers + n.size * m.workers) * k * itemsize
        issued = sum(map(self._copy_instructions, (m, n), (schedule.lhs, schedule.rhs), self.work)) * k / WARP
        if tiling.unit == "fma":  # threads load in pairs, and their arithmetic competes with all other instructions
            loaded, products = loaded / 2, products + (issued + loaded / 16 / WARP) / _SCHEDULERS
        return _overlapped(products, (loaded + copied) / _SHARED_BYTES, copied / _L2_BYTES, issued / _SCHEDULERS)

    @staticmethod
    def _copy_instructions(axis: TileAxis, copy: TileCopy, work: float) -> float:
        """Of all threads, for one index of K."""
        return axis.size * (8 / copy.width if copy.method == "async" else 12 / copy.width + work)

    def _step_latency(self, schedule: GemmSchedule, busy: float) -> float:
        """Of a block that has the multiprocessor to itself. A scheduler with one warp waits for each of its results."""
        tiling = schedule.tiling
        warps = tiling.block_size / WARP / _SCHEDULERS
        cycles = busy * (1 if tiling.unit == "wgmma" else max(1, 1 / warps) + 0.25 / max(1, warps))
        cycles += _STEP_LATENCY[tiling.unit] * (0.3 if tiling.overlaps_steps else 1)
        for axis, copy in ((tiling.m, schedule.lhs), (tiling.n, schedule.rhs)):
            if copy.method == "loop":  # `ptxas` unrolls it a little
                cycles += _MEMORY_LATENCY * ceil_div(tiling.runs_per_thread(axis, copy.width), 2)
        ahead = tiling.steps_ahead(self.c)
        return cycles if ahead == tiling.steps(self.c) else _overlapped(cycles, (_MEMORY_LATENCY + busy) / ahead)

    def _resident_blocks(self, schedule: GemmSchedule) -> int:
        tiling, device = schedule.tiling, self.device
        sums = tiling.m.size * tiling.n.size * self.c.accumulator.itemsize // 4
        registers = sums + tiling.block_size * _OTHER_REGISTERS[tiling.unit]
        shared = shared_bytes(self.c, schedule) + 1024  # the driver takes some for each block
        capacity = 1024 * _SHARED_KILOBYTES.get(device.capability, 0) or device.max_shared_bytes + 1024
        return max(1, min(BLOCK_REGISTERS // registers, capacity // shared))


def _overlapped(*cycles: float) -> float:
    """A little more than the longest, as things never overlap fully."""
    return math.pow(sum(x**3 for x in cycles), 1 / 3)
