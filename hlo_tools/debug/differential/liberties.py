"""Which instructions round, and what a platform may do to floats beyond rounding them in an order of its own.

- Every platform may break ties between computed values, and choose the signs of eigenvectors and singular vectors.
- `xla`, snapshots and saved results may flush subnormals, keep excess precision in narrow floats, round each partial
  sum, and multiply by a reciprocal.
- `xla:DEVICE` may multiply f32 as TF32 on a GPU, or as bf16 on a TPU, unless the precision is `highest`.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Precision
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import F32, F64, ElementType

_ARITHMETIC = (ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Power, ops.Sqrt)
_PRODUCTS = (ops.Dot, ops.RaggedDot, ops.Convolution)
_SOLVERS = (ops.Fft, ops.Cholesky, ops.TriangularSolve)
_REDUCTIONS = (ops.Reduce, ops.ReduceWindow, ops.Scatter)
_DECOMPOSITION = re.compile(r"lapack_[sdcz](syevd|heevd|gesdd|gesvd|geev)_ffi")
_TF32, _BF16 = 2.0**-10, 2.0**-7


class Liberties(NamedTuple):
    """The default is a platform that is exact, as ours are."""

    is_xla: bool = False  # it may flush subnormals, keep excess precision, and multiply by a reciprocal
    product_error: float = 0.0  # of each f32 operand of a dot or a convolution, unless the precision is `highest`

    @staticmethod
    def of(*platforms: str) -> Liberties:
        """All that any of the named platforms may do."""
        devices = {name.partition(":")[2] or "cpu" for name in platforms if name.partition(":")[0] == "xla"}
        return Liberties(bool(devices), _BF16 if "tpu" in devices else _TF32 if devices - {"cpu"} else 0.0)

    def term_error(self, instr: Instruction) -> float:
        """The relative error of each term of a sum. It grows as the root of their number."""
        results, operands = instr.shape.arrays(), [leaf for x in instr.operands for leaf in x.shape.arrays()]
        terms = max(max((*x.dims, x.size // max(results[0].size, 1))) for x in operands)
        step = min(epsilon(x.type) for x in results if x.type.is_inexact)
        if not (self.is_xla and isinstance(instr.op, _REDUCTIONS)):  # XLA may round each partial sum of narrow floats
            step = min(step, epsilon(F32))
        return step * max(1.0, math.sqrt(terms) / 4)

    def approximates(self, instr: Instruction) -> bool:
        """Whether it may miss even a result that its type can hold."""
        return _is_solver(instr) or (
            self.is_xla and isinstance(instr.op, ops.Divide | ops.Power | ops.Rsqrt | ops.Cbrt)
        )

    def operand_error(self, instr: Instruction) -> float:
        """What is lost of each operand before a matrix unit multiplies it."""
        if not isinstance(instr.op, _PRODUCTS) or instr.operands[0].array.type.real is not F32:
            return 0.0
        algorithm = str(getattr(instr.op, "algorithm", None) or "")
        if algorithm.endswith(("bf16_f32", "bf16_bf16", "f16_f32", "f16_f16", "tf32_f32")):
            return _BF16 if "bf16" in algorithm else _TF32
        return 0.0 if set(instr.op.operand_precision) == {Precision.HIGHEST} else self.product_error


EXACT = Liberties()


def epsilon(type: ElementType) -> float:
    assert type.real.format is not None
    return 2.0**-type.real.format.mantissa_bits


def working_type(type: ElementType) -> ElementType:
    """The real type in which hardware computes it."""
    return F64 if type.real is F64 else F32


def least_normal(type: ElementType) -> float:
    return 2.0**-1022 if working_type(type) is F64 else 2.0**-126


def is_arithmetic(instr: Instruction) -> bool:
    may_round = isinstance(instr.op, _ARITHMETIC) or bool(instr.op.traits & Trait.TRANSCENDENTAL)
    return may_round and instr.array.type.is_inexact


def _is_solver(instr: Instruction) -> bool:
    """Whether it is an algorithm of many steps, which is inexact even on whole numbers."""
    op = instr.op
    return isinstance(op, _SOLVERS) or (isinstance(op, ops.CustomCall) and op.custom_call_target.startswith("lapack_"))


def sums(instr: Instruction) -> bool:
    """Whether it adds up floats in an order that is left to the platform."""
    op = instr.op
    if not any(leaf.type.is_inexact for leaf in instr.shape.arrays()):
        return False
    if isinstance(op, _REDUCTIONS):
        return any(map(is_arithmetic, op.to_apply))
    return isinstance(op, (*_PRODUCTS, ops.BatchNormTraining, ops.BatchNormGrad)) or _is_solver(instr)


def decomposition(instr: Instruction) -> str | None:
    """The name of its LAPACK routine, if that gives eigenvectors or singular vectors, whose signs are left open."""
    found = _DECOMPOSITION.fullmatch(instr.op.custom_call_target) if isinstance(instr.op, ops.CustomCall) else None
    return found[1] if found else None
