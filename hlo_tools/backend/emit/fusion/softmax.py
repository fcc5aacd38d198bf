"""Shorter code for the exponential and the division of a softmax. It gives the same bits as the general code."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.softmax import is_bounded_exponential
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.math.exponentials import exp_of_nonpositive
from hlo_tools.backend.emit.math.primitives import exponent_bias, less, mantissa_bits, to_bits
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import F32, F64

_SLOW_DIVIDER_BITS = 512  # vectors this wide take the divider as long as twenty other operations
# Binary exponents within which a quotient is normal, and its remainder is a multiple of the least subnormal.
_DIVISOR_RANGE, _DIVIDEND_RANGE = 30, 90


def softmax_step(b: LoopBuilder, instr: Instruction, operands: Sequence[Element]) -> Element | None:
    """The value of an elementwise instruction, if it is one of those two."""
    if b.target.is_gpu or instr.array.type not in (F32, F64):
        return None
    if is_bounded_exponential(instr):
        return (exp_of_nonpositive(operands[0][0]),)
    if isinstance(instr.op, ops.Divide) and instr.array.type is F32 and b.target.vector_bits >= _SLOW_DIVIDER_BITS:
        (x,), (y,) = operands
        if (
            y.lanes == 1
            and x.lanes >= b.target.lanes(4)
            and b.target.has_fma
            and is_bounded_exponential(instr.operands[0])
        ):
            return (_quotient_by_reciprocal(b, x, y),)
    return None


def _quotient_by_reciprocal(b: LoopBuilder, x: Value, y: Value) -> Value:
    """x / y for x from +0 to 1. Markstein's correction makes x * (1 / y) correctly rounded, unless it underflows."""
    reciprocal = 1 / y
    least = exponent_bias(x.type) - _DIVIDEND_RANGE << mantissa_bits(x.type)
    is_usual = less(2.0**-_DIVISOR_RANGE, y) & less(y, 2.0**_DIVISOR_RANGE)
    # Less one, the bits of +0 come last, so that masked elements take the quick branch.
    is_doubtful = b.compare("ule", to_bits(x) - 1, b.select(is_usual, b.constant(I32, least), -1))
    reciprocals, divisors = b.splat(reciprocal, x.lanes), b.splat(y, x.lanes)

    def corrected() -> list[Value]:
        estimate = x * reciprocals
        return [b.fma(b.fma(-estimate, divisors, x), reciprocals, estimate)]

    return b.choose(b.any_lane(is_doubtful), lambda: [x / divisors], corrected)[0]
