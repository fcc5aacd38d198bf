"""The kernel for dots and convolutions.

The result is cut into blocks (`blocking`, `boxes`). For each block, pieces of both factors are brought into the cache
(`packing`) and multiplied in registers (`tiles`); then the fusion's other instructions run on the sums (`kernel`).
Narrow integers are multiplied two at a time (`pairs`).
"""

from hlo_tools.backend.cpu.contraction.kernel import emit_contraction

__all__ = ["emit_contraction"]
