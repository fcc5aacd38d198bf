"""The flops of LAPACK's routines: the textbook leading terms, with the usual estimates for those that iterate."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape


def _triangularisation(m: int, n: int) -> float:
    """Gaussian elimination. Householder reflections take twice as much."""
    return min(m, n) ** 2 * (max(m, n) - min(m, n) / 3)


def _svd(m: int, n: int) -> float:
    return 14 * max(m, n) * min(m, n) ** 2 + 8 * min(m, n) ** 3


# From the sizes m and n of the last matrix among the operands, and the first operand's last size.
_FORMULAS: dict[str, Callable[[int, int, int], float]] = {
    "potrf": lambda m, n, k: n**3 / 3,
    "getrf": lambda m, n, k: _triangularisation(m, n),
    **dict.fromkeys(("geqrf", "geqp3", "orgqr"), lambda m, n, k: 2 * _triangularisation(m, n)),
    "ormqr": lambda m, n, k: 4 * m * n * k,
    "trsm": lambda m, n, k: m * n * k,
    "sytrd": lambda m, n, k: 4 * n**3 / 3,
    "gehrd": lambda m, n, k: 10 * n**3 / 3,
    "syevd": lambda m, n, k: 9 * n**3,
    **dict.fromkeys(("geev", "gees"), lambda m, n, k: 25 * n**3),
    **dict.fromkeys(("gesdd", "gesvd"), lambda m, n, k: _svd(m, n)),
    **dict.fromkeys(("gtsv", "gbtrf"), lambda m, n, k: 3 * m + 5 * m * n),
}


def lapack_flops(instr: Instruction) -> int | None:
    """None for anything but a LAPACK call. An eigenvalue or SVD routine counts as if it also gave the vectors."""
    from hlo_tools.runtime.host.lapack import TARGETS

    if not isinstance(instr.op, ops.CustomCall) or instr.op.custom_call_target not in TARGETS:
        return None
    arrays = [x.shape for x in instr.operands if isinstance(x.shape, ArrayShape) and x.shape.rank]
    if not arrays or (matrix := max(reversed(arrays), key=lambda array: array.rank)).rank < 2:
        return None
    *batch, m, n = map(abs, matrix.dims)
    formula = _FORMULAS[TARGETS[instr.op.custom_call_target][0].name.partition("|")[0]]
    return math.prod(batch) * int(formula(m, n, abs(arrays[0].dims[-1])))
