"""A model of how long a GEMM's schedule takes."""

from __future__ import annotations

import math

from hlo_tools.analysis.contractions import Contraction
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.ir.sizes import ceil_div


def cycles(c: Contraction, schedule: GemmSchedule, device: GpuModel) -> float:
    t, size = schedule.tiling, c.lhs.instr.array.type.itemsize
    m, n, k = t.m.size, t.n.size, t.k
    compute = m * n * k / {"fma": 128, "wmma": 1200, "wgmma": 2048}[t.unit]
    shared = (m * t.n.workers + n * t.m.workers) * k * size / (256 if t.unit == "fma" else 128)
    step = (max(compute, shared) + 0.3 * min(compute, shared)) * max(1, 128 / t.block_size)
    step = max(step, (m + n) * k * size / 40, 600 / max(1, t.stages - 1)) + 60
    step += sum(
        t.runs_per_thread(a, x.width) * (400 if x.method == "loop" else 4 if x.method == "async" else 30)
        for a, x in ((t.m, schedule.lhs), (t.n, schedule.rhs))
    )
    grid = t.grid(c)
    return ceil_div(math.prod(grid), device.core_count) * (t.steps(c) * step + m * n / 8 + 500) + 5000 * (grid[0] > 1)
