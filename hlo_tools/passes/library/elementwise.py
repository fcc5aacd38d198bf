"""Elementwise functions that travel as custom calls: JAX's own kernels, and operations that StableHLO lacks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo.rules.special import digamma, lgamma
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import (
    clamp,
    equal,
    select,
)
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.types import F32, F64, U32, ElementType
from hlo_tools.passes.expand.random_bits import three_fry_rounds
from hlo_tools.passes.library.forms import Call, Settings, gpu_targets, operands, result_shape, results
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import at_least_f32

_EXTENSIONS = ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "mulhi", "sinh", "tan")


@library_call(*(f"{dialect}.{name}" for dialect in ("mhlo", "chlo") for name in _EXTENSIONS))
def extension(instr: Call, b: Builder) -> Instruction:
    """`mhlo.asinh` is the opcode `asinh`."""
    op = OPCODES[instr.op.custom_call_target.partition(".")[2]]()
    return results(instr, b, [b.emit(op, *operands(instr, 2 if isinstance(op, ops.Mulhi) else 1))])


def _gamma_function(function: Callable[[Instruction], Instruction], instr: Call, b: Builder) -> Instruction:
    """It is computed in a wider type, as terms cancel near the function's roots."""
    (x,) = operands(instr, 1)
    if not (type := x.array.type).is_float:
        raise UnsupportedError(f"the operand must be real floats, not {type}")
    wide = b.convert(x, F64 if type.bits >= 32 else F32)
    return results(instr, b, [b.convert(function(wide), type)])


def _digamma_with_limits(x: Instruction) -> Instruction:
    """JAX's kernel gives the limit from each side of 0, where CHLO's digamma gives NaN."""
    value = digamma(x)
    return select(equal(x, 0), -1 / x, value)


library_call("cpu_lgamma_ffi", *gpu_targets("_lgamma_ffi"))(partial(_gamma_function, lgamma))
library_call("cpu_digamma_ffi", *gpu_targets("_digamma_ffi"))(partial(_gamma_function, _digamma_with_limits))


@library_call("cuda_threefry2x32", *gpu_targets("_threefry2x32", "_threefry2x32_ffi"))
def three_fry(instr: Call, b: Builder) -> Instruction:
    """Two words of key and two of counter. A fifth operand only repeats the number of elements."""
    words = list(operands(instr, 4, 5)[:4])
    if any(x.array.type is not U32 or x.array.dims != words[0].array.dims for x in words):
        raise UnsupportedError("the keys and the counters must be u32 arrays of one shape")
    return results(instr, b, three_fry_rounds(b, words[:2], words[2:]))


@library_call("mhlo.uniform_quantize")
def quantize(instr: Call, b: Builder) -> Instruction:
    """clamp(round(x / scale + zero_point))"""
    x, settings, stored = operands(instr, 1)[0], Settings(instr), result_shape(instr, 0).type
    if not x.array.type.is_float or not stored.is_integer:
        raise UnsupportedError(f"it turns floats into integers, not {x.array.type} into {stored}")
    x = at_least_f32(b, x)
    scale, zero_point = (_parameter(b, settings, name, x, x.array.type) for name in ("scale", "zero_point"))
    rounded = b.emit(ops.RoundNearestEven(), x / scale + zero_point)
    low, high = settings.integer("storage_min"), settings.integer("storage_max")
    return b.convert(clamp(low, rounded, high), stored)


@library_call("mhlo.uniform_dequantize")
def dequantize(instr: Call, b: Builder) -> Instruction:
    """(x - zero_point) * scale"""
    x, settings, expressed = operands(instr, 1)[0], Settings(instr), result_shape(instr, 0).type
    if not x.array.type.is_integer or not expressed.is_float:
        raise UnsupportedError(f"it turns integers into floats, not {x.array.type} into {expressed}")
    wide = F64 if expressed is F64 else F32
    scale, zero_point = (_parameter(b, settings, name, x, wide) for name in ("scale", "zero_point"))
    return b.convert(b.emit(ops.Multiply(), b.emit(ops.Subtract(), b.convert(x, wide), zero_point), scale), expressed)


def _parameter(b: Builder, settings: Settings, name: str, x: Instruction, type: ElementType) -> Instruction:
    """One value for the whole array, or one for each slice along `quantization_dimension`."""
    values = settings.numbers(name)
    if len(values) == 1:
        return b.full(x.array.with_type(type), values[0])
    return b.broadcast(b.constant(type, values), x.array.dims, [settings.integer("quantization_dimension")])
