"""The GEMM kernel, for dots and convolutions.

Each block computes one tile of the result. For each step along K it copies a tile of both operands into shared memory
(`copies`, `layouts`), a few steps ahead of multiplying them into accumulators in registers, by scalar arithmetic or on
tensor cores (`multipliers`). Then the fusion's other instructions run on the finished tile (`epilogue`). `kernel` puts
these together, as a schedule says (`schedule`, `choose`).
"""

from hlo_tools.backend.gpu.contraction.choose import choose_gemm
from hlo_tools.backend.gpu.contraction.kernel import emit_gemm
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule

__all__ = ["GemmSchedule", "choose_gemm", "emit_gemm"]
