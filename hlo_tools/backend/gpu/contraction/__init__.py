"""The grid kernel for dots and convolutions.

Each block of threads sums one tile of the result (`tiling`). It brings a slab of both factors into shared memory
(`slabs`), and each thread multiplies them into its own few sums, in registers. Then the fusion's other instructions run
on the finished tile (`kernel`).
"""

from hlo_tools.backend.gpu.contraction.kernel import emit_contraction

__all__ = ["emit_contraction"]
