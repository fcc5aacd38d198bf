"""The GEMM kernel, for dots and convolutions.

Each block computes one tile of the result. For each step along K it copies a tile of both operands into shared memory
(`copies`, `layouts`), a few steps ahead of multiplying them into accumulators in registers, by scalar arithmetic or on
tensor cores (`multipliers`). Then the fusion's other instructions run on the finished tile (`epilogue`). `kernel` puts
these together, as a schedule says (`schedule`, `choose`).

A convolution is an implicit GEMM. Where there are few tiles, blocks share the sums of one (split-K), and a second
launch adds them in a fixed order. A block may use 64 KB of shared memory before 8.0, 227 KB on `sm_90a`, and otherwise
99 KB: what every GPU has that can run that PTX.
"""

from hlo_tools.backend.gpu.contraction.choose import choose_gemm
from hlo_tools.backend.gpu.contraction.kernel import emit_gemm
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule

__all__ = ["GemmSchedule", "choose_gemm", "emit_gemm"]
