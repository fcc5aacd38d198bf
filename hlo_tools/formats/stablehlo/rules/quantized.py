"""Quantized tensors, which HLO holds as their stored integers.

The specification defines an operation on them as: dequantize the operands, operate, and quantize the results.
"""

from __future__ import annotations

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.site import Rule, Site, Value, reads
from hlo_tools.formats.stablehlo.types import Quantization
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ElementType

# These, and all that have regions, only pass stored integers on.
_ON_STORAGE = """
    bitcast_convert broadcast_in_dim call composite constant custom_call dynamic_slice gather get_tuple_element
    optimization_barrier reshape reverse slice transpose tuple
"""
_ON_STORAGE_NAMES = frozenset(_ON_STORAGE.split())


def apply(rule: Rule, site: Site) -> Instruction | list[Instruction]:
    quantized = any(value.quantization for value in site.values) or any(type.quantization for type in site.types)
    if not quantized or site.operation.regions or site.operation.name.partition(".")[2] in _ON_STORAGE_NAMES:
        return rule(site)
    stored = site.shapes
    site.operands = [_dequantized(site, value) for value in site.values]
    site.shapes = [
        shape.with_type(quantization.expressed) if quantization and isinstance(shape, ArrayShape) else shape
        for shape, quantization in site.types
    ]
    given = rule(site)
    if isinstance(given, Instruction):
        given = [given] if len(stored) == 1 else site.elements(given)
    site.shapes = stored
    return [
        _quantized(site, x, quantization, shape) if quantization and isinstance(shape, ArrayShape) else x
        for x, (shape, quantization) in zip(given, site.types, strict=False)
    ]


@reads("uniform_quantize", "uniform_dequantize")
def requantize(site: Site) -> Instruction:
    """The operation between dequantizing and quantizing is none."""
    return site.convert(site.arrays(1)[0], site.array.type)


def _parameter(
    site: Site, type: ElementType, values: tuple[float, ...], axis: int | None, x: ArrayShape
) -> Instruction:
    if axis is None:
        return site.full(x.with_type(type), values[0])
    return site.broadcast(site.constant(type, values), x.dims, [axis])


def _dequantized(site: Site, value: Value) -> Instruction:
    x, quantization = value
    if quantization is None:
        return x
    type, _, axis, scales, zeros = quantization
    x = site.emit(ops.Subtract(), site.convert(x, type), _parameter(site, type, zeros, axis, x.array))
    return site.emit(ops.Multiply(), x, _parameter(site, type, scales, axis, x.array))


def _quantized(site: Site, x: Instruction, quantization: Quantization, stored: ArrayShape) -> Instruction:
    type, (low, high), axis, scales, zeros = quantization
    if not isinstance(x.shape, ArrayShape):
        raise HloError(f"the result is written as {stored}, but the operands give {x.shape}")
    x = site.emit(ops.Divide(), x, _parameter(site, type, scales, axis, x.array))
    x = site.emit(ops.Add(), x, _parameter(site, type, zeros, axis, x.array))
    x = site.emit(ops.Clamp(), site.full(x.array, low), x, site.full(x.array, high))
    return site.convert(site.emit(ops.RoundNearestEven(), x), stored.type)
