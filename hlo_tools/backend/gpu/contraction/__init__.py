"""The GEMM kernel, for dots and convolutions.

Each block computes one tile of the result, whose size `schedule` chooses. For each step along K it copies a tile of
both operands into shared memory (`shared_tiles`), and each thread multiplies them into its own accumulators, in
registers. Then the epilogue, the fusion's other instructions, runs on the finished tile (`kernel`).
"""

from hlo_tools.backend.gpu.contraction.kernel import emit_gemm
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule, choose_gemm

__all__ = ["GemmSchedule", "choose_gemm", "emit_gemm"]
