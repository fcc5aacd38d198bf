"""Arithmetic on complex numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlo_tools.backend.emit.arithmetic import floats
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.math import complex_functions as functions
from hlo_tools.backend.emit.math.complex_functions import Complex
from hlo_tools.backend.emit.math.primitives import equal, is_nan
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import DOUBLE, Value
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.op import Op

_IN_OWN_PRECISION: dict[type[Op], Callable[..., Element]] = {
    ops.Add: functions.add,
    ops.Subtract: functions.subtract,
    ops.Multiply: functions.multiply,
    ops.Negate: functions.negate,
    ops.Abs: lambda z: (functions.absolute(z),),
    ops.Real: lambda z: (z.re,),
    ops.Imag: lambda z: (z.im,),
}
# One part of a result may be far smaller than the terms that make it, so c64 is worked out as c128.
_IN_F64: dict[type[Op], Callable[..., Complex]] = {
    ops.Divide: functions.divide,
    ops.Sign: functions.sign,
    ops.Sqrt: functions.sqrt,
    ops.Rsqrt: functions.rsqrt,
    ops.Cbrt: functions.cbrt,
    ops.Power: functions.power,
    ops.Exponential: functions.exp,
    ops.Exp2: functions.exp2,
    ops.ExponentialMinusOne: functions.expm1,
    ops.Logistic: functions.logistic,
    ops.Log: functions.log,
    ops.Log2: functions.log2,
    ops.LogPlusOne: functions.log1p,
    ops.Sine: functions.sin,
    ops.Cosine: functions.cos,
    ops.Tan: functions.tan,
    ops.Sinh: functions.sinh,
    ops.Cosh: functions.cosh,
    ops.Tanh: functions.tanh,
    ops.Asin: functions.asin,
    ops.Acos: functions.acos,
    ops.Atan2: functions.atan2,
    ops.Asinh: functions.asinh,
    ops.Acosh: functions.acosh,
    ops.Atanh: functions.atanh,
}


def apply(b: LoopBuilder, op: Op, operands: Sequence[Element]) -> Element | None:
    numbers = [Complex(*z) for z in operands]
    if function := _IN_OWN_PRECISION.get(op.__class__):
        return tuple(function(*numbers))
    if function := _IN_F64.get(op.__class__):
        result = function(*(Complex(*(b.cast("fpext", part, DOUBLE) for part in z)) for z in numbers))
        return tuple(b.cast("fptrunc", part, numbers[0].re.type) for part in result)
    match op:
        case ops.Compare():
            return (_compare(b, op.direction, *numbers),)
        case ops.Maximum() | ops.Minimum():
            z, w = numbers
            wins = _compare(b, Direction.GE if isinstance(op, ops.Maximum) else Direction.LE, z, w)
            return tuple(functions.choose(_has_nan(z) | (wins & ~_has_nan(w)), z, w))
    return None


def _has_nan(z: Complex) -> Value:
    return is_nan(z.re) | is_nan(z.im)


def _compare(b: LoopBuilder, direction: Direction, z: Complex, w: Complex) -> Value:
    """By the real parts, and where those are equal by the imaginary ones."""
    by_real, by_imaginary = (floats.compare(b, direction, *parts) for parts in zip(z, w, strict=True))
    return b.select(equal(z.re, w.re), by_imaginary, by_real)
