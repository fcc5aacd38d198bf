"""Operations that take sizes as operands. HLO has them only where the result's type or constants fix those sizes."""

from __future__ import annotations

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.formats.stablehlo.rules.contractions import convolved
from hlo_tools.formats.stablehlo.rules.plain import gathering, stretched, zipped
from hlo_tools.formats.stablehlo.site import Site, reads
from hlo_tools.formats.stablehlo.size_arithmetic import known_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Distribution, PadDim, SliceDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, commas
from hlo_tools.ir.types import S32


class UnknownSizes(UnsupportedError):
    """An operand that gives sizes depends on data."""


def constant_sizes(site: Site, x: Instruction, what: str) -> list[int]:
    if (values := known_sizes(x)) is None:
        hint = "they may follow from constants and from the sizes of arguments, but not from their values"
        raise site.context.sizes_needed or UnknownSizes(f"HLO needs {what} to be constant", hint=hint)
    return values


def sized(site: Site, shape: ArrayShape, sizes: Instruction) -> ArrayShape:
    """The written shape of a result, with the sizes that an operand gives it."""
    if not shape.dynamic:
        return shape
    dims = constant_sizes(site, sizes, "the result's sizes")
    if len(dims) != shape.rank or min(dims) < 0:
        raise HloError(f"the result is written as {shape}, but its sizes come out as [{commas(dims)}]")
    return shape.with_dims(dims)


def scalars(site: Site, vector: Instruction, count: int) -> list[Instruction]:
    if vector.array.dims != (count,):
        raise HloError(f"expected a vector of {count}, but found {vector.shape}")
    return [site.reshape(site.slice(vector, 0, n, n + 1), ()) for n in range(count)]


@reads("dynamic_broadcast_in_dim")
def dynamic_broadcast_in_dim(site: Site) -> Instruction:
    x, sizes = site.arrays(2)
    return stretched(site, x, sized(site, site.array, sizes), site.attributes.integers("broadcast_dimensions"))


@reads("dynamic_iota")
def dynamic_iota(site: Site) -> Instruction:
    return site.iota(sized(site, site.array, site.arrays(1)[0]), site.attributes.integer("iota_dimension"))


@reads("dynamic_reshape")
def dynamic_reshape(site: Site) -> Instruction:
    (x, sizes), shape = site.arrays(2), site.array
    if shape.dynamic and UNBOUNDED not in shape.dims:
        return site.become(ops.DynamicReshape(), [x, *scalars(site, site.convert(sizes, S32), shape.rank)])
    return site.emit(ops.Reshape(), x, shape=sized(site, shape, sizes))


@reads("rng", "mhlo.rng_uniform", "mhlo.rng_normal")
def rng(site: Site) -> Instruction:
    *parameters, sizes = site.arrays(3)
    in_name = site.operation.name.partition("rng_")[2].upper()  # until 2022
    op = ops.Rng(site.attributes.keyword("rng_distribution", Distribution, in_name or None))
    is_fixed = UNBOUNDED in site.array.dims and known_sizes(sizes) is not None
    return site.emit(op, *parameters, shape=sized(site, site.array, sizes) if is_fixed else site.array)


@reads("dynamic_pad")
def dynamic_pad(site: Site) -> Instruction:
    x, value, *amounts = site.arrays(5)
    low, high, interior = (constant_sizes(site, amount, "the padding") for amount in amounts)
    return site.emit(ops.Pad(tuple(map(PadDim._make, zipped(low=low, high=high, interior=interior)))), x, value)


@reads("dynamic_gather")
def dynamic_gather(site: Site) -> Instruction:
    x, indices, sizes = site.arrays(3)
    return site.emit(gathering(site.attributes, tuple(constant_sizes(site, sizes, "the slice's sizes"))), x, indices)


def constant_padding(site: Site, padding: Instruction) -> list[list[int]]:
    amounts = constant_sizes(site, padding, "the padding")
    return [amounts[n : n + 2] for n in range(0, len(amounts), 2)]


@reads("dynamic_conv")
def dynamic_conv(site: Site) -> Instruction:
    x, kernel, padding = site.arrays(3)
    return convolved(site, x, kernel, constant_padding(site, padding))


@reads("real_dynamic_slice")
def real_dynamic_slice(site: Site) -> Instruction:
    x, start, limit, stride = site.arrays(4)
    starts, limits, strides = known_sizes(start), known_sizes(limit), constant_sizes(site, stride, "the strides")
    if starts is not None and limits is not None:
        return site.emit(ops.Slice(tuple(map(SliceDim._make, zipped(start=starts, limit=limits, stride=strides)))), x)
    spans = _spans(site, start, limit, strides)
    block = site.emit(ops.DynamicSlice(tuple(spans)), x, *scalars(site, start, x.array.rank))
    return site.emit(ops.Slice(tuple(SliceDim(0, *pair) for pair in zipped(spans=spans, strides=strides))), block)


def _spans(site: Site, start: Instruction, limit: Instruction, strides: list[int]) -> list[int]:
    """From the start to the limit of a slice whose start is data. JAX writes that limit as the start plus sizes."""
    if not site.array.dynamic:
        return [max((size - 1) * step + 1, 0) for size, step in zipped(result=site.array.dims, strides=strides)]
    added = [x for x in limit.operands if x is not start] if isinstance(limit.op, ops.Add) else []
    if len(added) != 1:
        raise site.context.sizes_needed or UnsupportedError("HLO needs the slice's sizes to be constant")
    return constant_sizes(site, added[0], "the slice's sizes")
