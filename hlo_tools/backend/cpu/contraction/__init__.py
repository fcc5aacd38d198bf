"""The GEMM kernel, which computes dots and, as implicit GEMMs, convolutions. It is structured like GotoBLAS and BLIS.

M, N and K are cut into cache blocks (`blocks`). For each block the operands are packed (`packing`) and multiplied, one
register tile at a time, by a microkernel (`microkernel`). The fusion's other instructions then run on the finished
sums, as an epilogue (`kernel`). On x86, narrow integers are multiplied several at a time (`narrow_integers`).

`schedule` lists the choices. `choose` makes them all, tile and block sizes included, with estimates from `cost_model`.
"""

from hlo_tools.backend.cpu.contraction.choose import choose_contraction
from hlo_tools.backend.cpu.contraction.kernel import emit_contraction
from hlo_tools.backend.cpu.contraction.schedule import GemmSchedule

__all__ = ["GemmSchedule", "choose_contraction", "emit_contraction"]
