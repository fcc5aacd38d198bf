"""Elementwise operations, data movement and the like, most of which are one instruction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.attributes import MAY_BE_NEWER, Attributes
from hlo_tools.formats.stablehlo.constants import read_elements
from hlo_tools.formats.stablehlo.site import Site, reads
from hlo_tools.formats.stablehlo.syntax import Elements
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import (
    Direction,
    FftType,
    Ordering,
    PadDim,
    RngAlgorithm,
    SliceDim,
    Transposition,
    Verbatim,
)
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import OPCODES, Op
from hlo_tools.ir.ops.elementwise import MathFunction
from hlo_tools.ir.shapes import TOKEN, ArrayShape

# These have the same name in HLO, with dashes, and no attribute but perhaps an accuracy.
_NAMESAKES = """
    abs add and atan2 cbrt ceil complex copy cosine count_leading_zeros divide dynamic_update_slice erf exp2 exponential
    exponential_minus_one floor fma imag is_finite log log2 log_plus_one logistic maximum minimum multiply negate not or
    partition_id popcnt power real remainder replica_id reshape round_nearest_afz round_nearest_even rsqrt shift_left
    shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh tuple xor chlo.acos chlo.acosh chlo.asin
    chlo.asinh chlo.atanh chlo.cosh chlo.erf chlo.mulhi chlo.sinh chlo.tan mhlo.add_dependency mhlo.stochastic_convert
"""


def _namesake(op_class: type[Op], site: Site) -> Instruction:
    if issubclass(op_class, MathFunction):
        return site.become(op_class(_accuracy(site.attributes.struct("result_accuracy"))))
    return site.become(op_class())


def _accuracy(accuracy: Attributes) -> Verbatim | None:
    mode = accuracy.string("mode", "DEFAULT")
    if mode not in ("DEFAULT", "HIGHEST", "TOLERANCE"):
        raise HloError(f"the accuracy's mode must be DEFAULT, HIGHEST or TOLERANCE, not {mode}", hint=MAY_BE_NEWER)
    if mode != "TOLERANCE":
        return Verbatim("{mode=highest}") if mode == "HIGHEST" else None
    atol, rtol, ulps = accuracy.number("atol", 0), accuracy.number("rtol", 0), accuracy.integer("ulps", 0)
    return Verbatim(f"{{tolerance={{atol={atol:g},rtol={rtol:g},ulps={ulps}}}}}")


for _name in _NAMESAKES.split():
    reads(_name)(partial(_namesake, OPCODES[_name.rpartition(".")[2].replace("_", "-")]))


def zipped(**lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    if len({len(values) for values in lists.values()}) > 1:
        raise HloError(f"these lengths must agree: {', '.join(f'{k} has {len(v)}' for k, v in lists.items())}")
    return list(zip(*lists.values(), strict=True))


def _columns(a: Attributes, *names: str) -> list[tuple[int, ...]]:
    return zipped(**{name: a.integers(name) for name in names})


def comparison(a: Attributes) -> Op:
    """HLO names an ordering only where the operands' type does not imply it."""
    stated = a.keyword("compare_type", Ordering) if a.string("compare_type", "NOTYPE") != "NOTYPE" else None
    ordering = stated if stated in (Ordering.TOTALORDER, Ordering.WEAKORDER) else None
    return ops.Compare(a.keyword("comparison_direction", Direction), ordering)


def _batch_norm(op_class: Callable[[float, int], Op], a: Attributes) -> Op:
    return op_class(a.number("epsilon"), a.integer("feature_index"))


def _top_k(a: Attributes) -> Op:
    return ops.TopK(a.integer("k"), a.flag("largest", True), a.flag("is_stable", True))


def _triangular_solve(a: Attributes) -> Op:
    transposition = a.keyword("transpose_a", Transposition)
    return ops.TriangularSolve(a.flag("left_side"), a.flag("lower"), a.flag("unit_diagonal"), transposition)


def random_algorithm(a: Attributes) -> RngAlgorithm:
    """MHLO once numbered them."""
    numbered = {0: RngAlgorithm.DEFAULT, 1: RngAlgorithm.THREE_FRY, 2: RngAlgorithm.PHILOX}
    value = a.raw("rng_algorithm")
    return numbered[value] if isinstance(value, int) and value in numbered else a.keyword("rng_algorithm", RngAlgorithm)


def _pad(a: Attributes) -> Op:
    columns = _columns(a, "edge_padding_low", "edge_padding_high", "interior_padding")
    return ops.Pad(tuple(map(PadDim._make, columns)))


# Those that differ from their instruction in how attributes are spelled.
_BY_ATTRIBUTES: dict[str, Callable[[Attributes], Op]] = {
    "batch_norm_grad": partial(_batch_norm, ops.BatchNormGrad),
    "batch_norm_inference": partial(_batch_norm, ops.BatchNormInference),
    "batch_norm_training": partial(_batch_norm, ops.BatchNormTraining),
    "cholesky": lambda a: ops.Cholesky(a.flag("lower")),
    "compare": comparison,
    "concatenate": lambda a: ops.Concatenate((a.integer("dimension"),)),
    "dynamic_slice": lambda a: ops.DynamicSlice(a.integers("slice_sizes")),
    "fft": lambda a: ops.Fft(a.keyword("fft_type", FftType), a.integers("fft_length")),
    "get_dimension_size": lambda a: ops.GetDimensionSize((a.integer("dimension"),)),
    "get_tuple_element": lambda a: ops.GetTupleElement(a.integer("index")),
    "iota": lambda a: ops.Iota(a.integer("iota_dimension")),
    "pad": _pad,
    "reduce_precision": lambda a: ops.ReducePrecision(a.integer("exponent_bits"), a.integer("mantissa_bits")),
    "reverse": lambda a: ops.Reverse(a.integers("dimensions")),
    "rng_bit_generator": lambda a: ops.RngBitGenerator(random_algorithm(a)),
    "set_dimension_size": lambda a: ops.SetDimensionSize((a.integer("dimension"),)),
    "slice": lambda a: ops.Slice(tuple(map(SliceDim._make, _columns(a, "start_indices", "limit_indices", "strides")))),
    "transpose": lambda a: ops.Transpose(a.integers("permutation")),
    "triangular_solve": _triangular_solve,
    "chlo.top_k": _top_k,
    "mhlo.topk": _top_k,
    "mhlo.xla.rng_get_and_update_state": lambda a: ops.RngGetAndUpdateState(a.integer("delta")),
}


def _by_attributes(make: Callable[[Attributes], Op], site: Site) -> Instruction:
    return site.become(make(site.attributes))


for _name, _make in _BY_ATTRIBUTES.items():
    reads(_name)(partial(_by_attributes, _make))


@reads("constant", "arith.constant", "chlo.constant", "sdy.constant")
def constant(site: Site) -> Instruction:
    value = site.attributes.raw("value")
    if site.operation.name == "arith.constant" and isinstance(value, int | float):
        return site.constant(site.array.type, value)
    return constant_of(site, site.attributes.of_kind("value", Elements, "like dense<1.0> : tensor<f32>"))


def constant_of(site: Site, elements: Elements) -> Instruction:
    literal, shape = read_elements(elements)
    return site.literal(literal) if literal.shape is shape else site.broadcast(site.literal(literal), shape.dims)


@reads("broadcast")
def broadcast(site: Site) -> Instruction:
    added, x = site.attributes.integers("broadcast_sizes"), site.arrays(1)[0].array
    site.take_sizes(ArrayShape(x.type, (*added, *x.dims), None, x.dynamic and (False,) * len(added) + x.dynamic))
    return site.emit(ops.Broadcast(tuple(range(len(added), site.array.rank))), *site.operands, shape=site.array)


@reads("convert")
def convert(site: Site) -> Instruction:
    site.take_sizes(site.arrays(1)[0].shape)
    return site.emit(ops.Convert(), *site.operands, shape=site.shape)


@reads("bitcast_convert")
def bitcast_convert(site: Site) -> Instruction:
    """Where the widths differ, the narrower side has a last dimension more."""
    x, shape = site.arrays(1)[0].array, site.array
    if not x.dynamic:
        site.take_sizes(x.with_dims((*x.dims, x.type.bits // shape.type.bits)[: shape.rank]))
    return site.emit(ops.BitcastConvert(), *site.operands, shape=site.shape)


@reads("broadcast_in_dim")
def broadcast_in_dim(site: Site) -> Instruction:
    return stretched(site, site.arrays(1)[0], site.array, site.attributes.integers("broadcast_dimensions"))


def stretched(site: Site, x: Instruction, shape: ArrayShape, dimensions: Sequence[int]) -> Instruction:
    """HLO's broadcast neither stretches a dimension of size 1 nor reorders, so a reshape and a transpose do."""
    if not len(set(dimensions)) == len(dimensions) == x.array.rank or not set(dimensions) <= set(range(shape.rank)):
        raise HloError(f"the dimensions {list(dimensions)} do not place those of {x.shape} in {shape}")
    kept = [(d, size) for d, size in zip(dimensions, x.array.dims, strict=True) if size != 1 or shape.dims[d] == 1]
    x = site.reshape(x, (size for _, size in kept))
    x = site.transpose(x, sorted(range(len(kept)), key=kept.__getitem__))
    op, shape = ops.Broadcast(tuple(sorted(d for d, _ in kept))), shape.with_type(x.array.type)
    return x if x.shape is shape else site.emit(op, x, shape=shape)


@reads("select")
def select(site: Site) -> Instruction:
    condition, *choices = site.arrays(3)
    return site.become(ops.Select(), [_spread(site, condition), *choices])


@reads("clamp")
def clamp(site: Site) -> Instruction:
    return site.become(ops.Clamp(), [_spread(site, x) for x in site.arrays(3)])


def _spread(site: Site, x: Instruction) -> Instruction:
    site.take_sizes(*(operand.shape for operand in site.operands))
    return x if x.array.rank else stretched(site, x, site.array, ())


@reads("gather")
def gather(site: Site) -> Instruction:
    return site.become(gathering(site.attributes, site.attributes.integers("slice_sizes")))


def gathering(attributes: Attributes, slice_sizes: tuple[int, ...]) -> Op:
    numbers = attributes.struct("dimension_numbers")
    return ops.Gather(
        offset_dims=numbers.integers("offset_dims", ()),
        collapsed_slice_dims=numbers.integers("collapsed_slice_dims", ()),
        start_index_map=numbers.integers("start_index_map", ()),
        operand_batching_dims=numbers.integers("operand_batching_dims", ()),
        start_indices_batching_dims=numbers.integers("start_indices_batching_dims", ()),
        index_vector_dim=numbers.integer("index_vector_dim", 0),
        slice_sizes=slice_sizes,
        indices_are_sorted=attributes.flag("indices_are_sorted"),
    )


@reads("torch_index_select")
def torch_index_select(site: Site) -> Instruction:
    x, index = (operand.array for operand in site.arrays(2))
    along, batches = site.attributes.integer("dim"), site.attributes.integer("batch_dims")
    along, batches = along + x.rank * (along < 0), batches + index.rank * (batches < 0)
    if not 0 <= batches <= along < x.rank:
        raise HloError(f"dim = {along} and batch_dims = {batches} do not suit {x}")
    op = ops.Gather(
        offset_dims=(*range(batches, along), *range(along + index.rank - batches, site.array.rank)),
        collapsed_slice_dims=(along,),
        start_index_map=(along,),
        operand_batching_dims=tuple(range(batches)),
        start_indices_batching_dims=tuple(range(batches)),
        index_vector_dim=index.rank,
        slice_sizes=tuple(1 if d < batches or d == along else size for d, size in enumerate(x.dims)),
    )
    return site.become(op)


@reads("after_all", "create_token")
def after_all(site: Site) -> Instruction:
    return site.emit(ops.AfterAll(), *site.operands, shape=TOKEN)


@reads("optimization_barrier")
def optimization_barrier(site: Site) -> Instruction:
    return site.become(ops.OptBarrier(), [site.one_or_tuple(site.operands)])
