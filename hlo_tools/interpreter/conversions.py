"""Changes of element type, precision and layout."""

from __future__ import annotations

import math

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter.numbers import bits_of, convert, element_type, from_bits, widen, widest
from hlo_tools.interpreter.rules import PreparedRule, Run, evaluates, executes, prepares
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Array, ElementType


@executes(ops.Convert)
def convert_elements(instr: Instruction[ops.Convert], run: Run, x: Array) -> Array:
    return convert(x, instr.array.type)


@prepares(ops.StochasticConvert)
def prepare_stochastic_convert(instr: Instruction[ops.StochasticConvert]) -> PreparedRule:
    type = instr.array.type
    if not type.is_integer:
        raise UnsupportedError(f"it is defined only for integer results, not for {type}")

    def round_at_random(run: Run, x: Array, random: Array) -> Array:
        """The size rounds up if the random bits, as a fraction, are less than its own fraction."""
        fraction, whole = np.modf(np.abs(widest(x)))
        threshold = np.ldexp(np.nan_to_num(fraction), element_type(random).bits).astype(np.uint64)
        return convert(np.copysign(whole + (widen(random) < threshold), widest(x)), type)

    return round_at_random


@evaluates(ops.ReducePrecision)
def reduce_precision(op: ops.ReducePrecision, x: Array) -> Array:
    """Round the mantissa to nearest even, then send what the narrower exponent cannot hold to infinity or zero."""
    type = element_type(x)
    format = type.format
    assert format is not None
    value = widest(x)
    if (dropped := format.mantissa_bits - op.mantissa_bits) > 0:
        # Ties look at the last bit kept, which with no mantissa at all belongs to the exponent.
        unit = np.ldexp(1.0, np.maximum(np.frexp(value)[1] - 1, 1 - format.bias) - op.mantissa_bits)
        whole, fraction = np.divmod(np.abs(value) / unit, 1)
        up = (fraction > 0.5) | ((fraction == 0.5) & ((bits_of(x) >> dropped) & 1 == 1))
        value = np.where(np.isfinite(value), np.copysign((whole + up) * unit, value), value)
    if op.exponent_bits < format.exponent_bits:
        bias = (1 << (op.exponent_bits - 1)) - 1
        value = np.where(np.abs(value) >= 2.0 ** (bias + 1), np.copysign(np.inf, value), value)
        value = np.where(np.abs(value) < 2.0 ** (1 - bias), np.copysign(0.0, value), value)
    return np.where(np.isnan(value), x, convert(value, type))


@executes(ops.BitcastConvert)
def bitcast_convert(instr: Instruction[ops.BitcastConvert], run: Run, x: Array) -> Array:
    source, target = element_type(x), instr.array.type
    pieces = source.bits // target.bits
    if not pieces and x.shape[-1] * source.bits != target.bits:
        raise UnsupportedError(f"the dynamic last dimension of its operand does not hold a whole {target}")
    dims = x.shape if source.bits == target.bits else (*x.shape, pieces) if pieces else x.shape[:-1]
    return _reinterpret(x, source.bits, target, target.bits)[: math.prod(dims)].reshape(dims)


@prepares(ops.Bitcast)
def prepare_bitcast(instr: Instruction[ops.Bitcast]) -> PreparedRule:
    operand, result = instr.operands[0].array, instr.array
    source_bits, target_bits = operand.stored_bits, result.stored_bits
    if (operand.size * source_bits + 7) // 8 != (result.size * target_bits + 7) // 8:
        raise UnsupportedError(f"it reads the padding that the tiles of {operand} or {result} have on their device")
    order = result.minor_to_major[::-1]

    def bitcast(run: Run, x: Array) -> Array:
        """Lay the operand out by its layout, and read that memory by the result's."""
        if x.shape != operand.dims:
            raise UnsupportedError(f"the operand, {operand}, does not fill its bounds")
        memory = _reinterpret(x.transpose(operand.minor_to_major[::-1]), source_bits, result.type, target_bits)
        return memory[: result.size].reshape([result.dims[d] for d in order]).transpose(np.argsort(order))

    return bitcast


def _reinterpret(x: Array, source_bits: int, target: ElementType, target_bits: int) -> Array:
    """The elements as one stream of bits, low bits first, cut anew. The result is flat."""
    flat = np.ascontiguousarray(x).reshape(-1)
    if x.dtype == target.dtype and source_bits == target_bits:
        return flat
    stream = (bits_of(flat) if flat.itemsize == 1 else flat).view(np.uint8)
    if source_bits < 8:
        stream = np.packbits(np.unpackbits(stream[:, None], 1, source_bits, "little"), bitorder="little")
    if target_bits < 8:
        bits = np.unpackbits(stream, bitorder="little")
        count = (flat.size * source_bits if source_bits == target_bits else len(bits)) // target_bits
        stream = np.packbits(bits[: count * target_bits].reshape(count, target_bits), 1, "little").reshape(-1)
    return from_bits(stream, target) if target.itemsize == 1 else stream.view(target.dtype)
