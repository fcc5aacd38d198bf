"""Data movement, linear algebra and the like, most of which are one operation with no region."""

from __future__ import annotations

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer.constants import float_text
from hlo_tools.formats.stablehlo_writer.site import Site, Value, names, types, writes
from hlo_tools.formats.stablehlo_writer.syntax import (
    array,
    boolean,
    bracketed,
    fields,
    function_type,
    i64,
    if_set,
    type_text,
)
from hlo_tools.ir import ops
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.ops.numerical import BatchNorm
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, TupleShape
from hlo_tools.ir.types import F32, S32, S64


def _check_sizes_follow(result: ArrayShape) -> None:
    if sum(result.dynamic) > 1 or UNBOUNDED in result.dims:
        raise UnsupportedError(f"its result may have only one dynamic size there, with a bound, but is {result}")


@writes(ops.Broadcast)
def broadcast(op: ops.Broadcast, site: Site) -> list[Value]:
    _check_sizes_follow(site.instr.array)
    return site.pretty("broadcast_in_dim", f"dims = {bracketed(op.dimensions)}")


@writes(ops.Reshape)
def reshape(op: ops.Reshape, site: Site) -> list[Value]:
    _check_sizes_follow(site.instr.array)
    return site.pretty("reshape")


@writes(ops.Transpose)
def transpose(op: ops.Transpose, site: Site) -> list[Value]:
    return site.pretty("transpose", f"dims = {bracketed(op.dimensions)}")


@writes(ops.Reverse)
def reverse(op: ops.Reverse, site: Site) -> list[Value]:
    operands = site.cast(site.operands, site.shapes)
    return site.typed(f"stablehlo.reverse {names(operands)}, dims = {bracketed(op.dimensions)}", types(operands))


@writes(ops.Concatenate, ops.GetDimensionSize, ops.SetDimensionSize)
def along_dimension(op: ops.Concatenate | ops.GetDimensionSize | ops.SetDimensionSize, site: Site) -> list[Value]:
    return site.pretty(op.opcode.replace("-", "_"), f"dim = {op.dimensions[0]}")


@writes(ops.Slice)
def slice(op: ops.Slice, site: Site) -> list[Value]:
    ranges = (f"{start}:{limit}" + f":{stride}" * (stride != 1) for start, limit, stride in op.slice)
    return site.custom(f"stablehlo.slice {names(site.operands)} {bracketed(ranges)}", site.operands)


@writes(ops.Pad)
def pad(op: ops.Pad, site: Site) -> list[Value]:
    amounts = {name: [getattr(each, name) for each in op.padding] for name in ("low", "high", "interior")}
    return site.pretty("pad", *(f"{name} = {bracketed(values)}" for name, values in amounts.items()))


@writes(ops.DynamicSlice)
def dynamic_slice(op: ops.DynamicSlice, site: Site) -> list[Value]:
    if not op.dynamic_slice_sizes:
        return site.inputs[0]
    return site.pretty("dynamic_slice", f"sizes = {bracketed(op.dynamic_slice_sizes)}")


@writes(ops.DynamicUpdateSlice)
def dynamic_update_slice(op: ops.DynamicUpdateSlice, site: Site) -> list[Value]:
    return site.pretty("dynamic_update_slice") if site.instr.array.rank else site.inputs[1]


@writes(ops.DynamicReshape)
def dynamic_reshape(op: ops.DynamicReshape, site: Site) -> list[Value]:
    """StableHLO takes the sizes as one vector."""
    x, *sizes = site.operands
    if not sizes:
        return site.pretty("reshape")
    parts = [site.step(f"stablehlo.reshape {size.name}", [size], ArrayShape(S32, [1])) for size in sizes]
    vector = site.step(f"stablehlo.concatenate {names(parts)}, dim = 0", parts, ArrayShape(S32, [len(parts)]))
    return site.pretty("dynamic_reshape", operands=[x, vector])


@writes(ops.Gather)
def gather(op: ops.Gather, site: Site) -> list[Value]:
    numbers = fields(
        offset_dims=op.offset_dims,
        collapsed_slice_dims=op.collapsed_slice_dims,
        operand_batching_dims=op.operand_batching_dims,
        start_indices_batching_dims=op.start_indices_batching_dims,
        start_index_map=op.start_index_map,
        index_vector_dim=op.index_vector_dim,
    )
    properties = {
        "dimension_numbers": f"#stablehlo.gather<{numbers}>",
        "indices_are_sorted": if_set(op.indices_are_sorted),
        "slice_sizes": array(op.slice_sizes),
    }
    return site.generic("gather", properties)


@writes(ops.TopK)
def top_k(op: ops.TopK, site: Site) -> list[Value]:
    if not op.largest:
        raise UnsupportedError("chlo.top_k finds only the largest elements")
    type = f"{types(site.operands)} -> ({', '.join(map(type_text, site.shapes))})"
    return site.typed(f"chlo.top_k({names(site.operands)}, k = {op.k})", type)


@writes(ops.Fft)
def fft(op: ops.Fft, site: Site) -> list[Value]:
    return site.pretty("fft", f"type = {op.fft_type.name}", f"length = {bracketed(op.fft_length)}")


@writes(ops.Cholesky)
def cholesky(op: ops.Cholesky, site: Site) -> list[Value]:
    return site.pretty("cholesky", f"lower = {boolean(op.lower)}")


@writes(ops.TriangularSolve)
def triangular_solve(op: ops.TriangularSolve, site: Site) -> list[Value]:
    flags = {name: boolean(getattr(op, name)) for name in ("left_side", "lower", "unit_diagonal")}
    return site.generic("triangular_solve", flags | {"transpose_a": f"#stablehlo<transpose {op.transpose_a.name}>"})


@writes(ops.BatchNormTraining, ops.BatchNormInference, ops.BatchNormGrad)
def batch_norm(op: BatchNorm, site: Site) -> list[Value]:
    properties = {"epsilon": f"{float_text(F32, op.epsilon)} : f32", "feature_index": i64(op.feature_index)}
    return site.generic(op.opcode.replace("-", "_"), properties)


@writes(ops.Rng)
def rng(op: ops.Rng, site: Site) -> list[Value]:
    sizes = site.constant(Literal.of(S64, site.instr.array.dims))
    return site.pretty("rng", f"distribution = {op.distribution.name}", operands=[*site.operands, sizes])


@writes(ops.RngBitGenerator)
def rng_bit_generator(op: ops.RngBitGenerator, site: Site) -> list[Value]:
    (state,) = site.operands
    head = f"stablehlo.rng_bit_generator {state.name}, algorithm = {op.algorithm.name}"
    if isinstance(site.instr.shape, TupleShape):
        return site.custom(head, [state])
    shapes = [state.shape, *site.shapes]  # StableHLO always gives the next state too
    return site.define(head, ":", function_type([state.shape], shapes), shapes=shapes)[1:]
