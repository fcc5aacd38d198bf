"""Padding the rows of a large dot's operands, for a machine whose asynchronous copies need aligned addresses."""

from __future__ import annotations

import math

from hlo_tools.analysis.dimensions import dot_dimensions
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim, SliceDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import round_up
from hlo_tools.ir.types import BF16, F16, S8, U8
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.rewriting import rule_pass

_TYPES = (F16, BF16, S8, U8)  # which tensor cores take as they lie in memory
_NARROWEST_COPY, _WIDEST_COPY = 4, 16  # bytes
# Each pad, and the slice, is one more kernel. That pays only if M, N and K are all long, and there are many products.
_LONG, _MANY_PRODUCTS = 256, 2**28

RULES = rule_pass("gemm-row-padder", "Pad the operands of a large `dot` with zeros, so that a GPU can copy their rows.")


def is_row_padding(gemm: Instruction, operand: Instruction) -> bool:
    """Whether the operand is padded to align its rows. That helps only if it is stored."""
    is_pad = isinstance(gemm.op, ops.Dot) and isinstance(operand.op, ops.Pad)
    return is_pad and _has_unaligned_rows(operand.operands[0]) and not _has_unaligned_rows(operand) and _is_large(gemm)


def _has_unaligned_rows(x: Instruction) -> bool:
    return (
        x.array.type in _TYPES and x.array.rank > 1 and x.array.dims[-1] * x.array.type.itemsize % _NARROWEST_COPY > 0
    )


@RULES.rule(ops.Dot)
def pad_rows(dot: Instruction[ops.Dot], b: Builder) -> Instruction | None:
    """dot(x, y) -> slice(dot(pad(x), pad(y)))"""
    if not has_static_shapes(dot) or not any(map(_has_unaligned_rows, dot.operands)) or not _is_large(dot):
        return None
    lhs, rhs = dot.operands
    if lhs.array.type is not rhs.array.type:
        return None
    sides = [dot_dimensions(dot, side) for side in (0, 1)]
    sizes = [list(x.array.dims) for x in dot.operands]
    for side, x in enumerate(dot.operands):
        if _has_unaligned_rows(x):
            last, (_, free, summed) = x.array.rank - 1, sides[side]
            aligned = round_up(x.array.dims[last], _WIDEST_COPY // x.array.type.itemsize)
            if last in summed:
                sizes[1 - side][sides[1 - side].summed[summed.index(last)]] = aligned
            if last in summed or last in free:
                sizes[side][last] = aligned
    padded = [_padded(b, x, dims) for x, dims in zip(dot.operands, sizes, strict=True)]
    if padded == [lhs, rhs]:
        return None
    shape = dot.op.infer(*(x.array for x in padded)).with_type(dot.array.type)
    product = b.emit(dot.op, *padded, shape=shape)
    if shape.dims == dot.array.dims:
        return product
    return b.emit(ops.Slice(tuple(SliceDim(0, size) for size in dot.array.dims)), product)


def _is_large(dot: Instruction[ops.Dot]) -> bool:
    k = math.prod(reduction_sizes(dot))
    m, n = (math.prod(x.array.dims[d] for d in dot_dimensions(dot, i).free) for i, x in enumerate(dot.operands))
    return min(m, n, k) >= _LONG and dot.array.size * k >= _MANY_PRODUCTS


def _padded(b: Builder, x: Instruction, dims: list[int]) -> Instruction:
    padding = [PadDim(0, new - old, 0) for new, old in zip(dims, x.array.dims, strict=True)]
    return b.pad(x, b.constant(x.array.type, 0), padding)
