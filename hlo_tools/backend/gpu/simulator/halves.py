"""A GPU's conversions of f16, as functions: not every host has such instructions, and none gives the GPU's NaN."""

from __future__ import annotations

from hlo_tools.backend.emit.arithmetic.narrow_floats import narrow, widen
from hlo_tools.backend.emit.math.primitives import from_bits, is_nan, to_bits
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import FLOAT, I16, I32, Function
from hlo_tools.backend.target import Target
from hlo_tools.ir.types import F16


def widen_half(target: Target) -> Function:
    b = LoopBuilder(target, (I16,))
    wide = widen(b, F16, b.parameters[0])
    return b.finish(from_bits(b.select(is_nan(wide), b.constant(I32, 0x7FFFFFFF), to_bits(wide))))


def narrow_half(target: Target) -> Function:
    b = LoopBuilder(target, (FLOAT,))
    (x,) = b.parameters
    return b.finish(b.select(is_nan(x), 0x7FFF, narrow(b, F16, x)))
