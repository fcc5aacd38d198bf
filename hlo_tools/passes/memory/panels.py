"""Weights as panels: [batch..., panel, summed dimensions..., column], with a cache line of columns in each.

A GEMM reads a panel where it lies, as one stream. Zeros fill the last one.
"""

from __future__ import annotations

import math

from hlo_tools.analysis.contractions import PANEL_BYTES, is_worth_tiling
from hlo_tools.analysis.dimensions import DotDimensions, dot_dimensions
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.passes.loops.callers import parent_of
from hlo_tools.passes.patterns import has_static_shapes


def may_pack(gemm: Instruction, side: int) -> bool:
    """Whether the kernel of a dot or a convolution could read that operand in place, if it were panels."""
    return may_rearrange(gemm, side) and is_worth_tiling(gemm)


def may_rearrange(gemm: Instruction, side: int) -> bool:
    is_plain = not (gemm.has_control_edges or gemm.sharding) and len(gemm.operands) == 2
    if not (is_plain and has_static_shapes(gemm) and gemm.array.type.is_float):
        return False
    # The kernel reads in place only what has the type of its sums, and widening would take yet more memory.
    return gemm.operands[side].array.type is accumulator_type(gemm.array.type)


def free_size(dot: Instruction[ops.Dot], side: int) -> int:
    """The columns of the weights, or the rows of the other operand."""
    return math.prod(dot.operands[side].array.dims[d] for d in dot_dimensions(dot, side).free)


def panel_width(weights: Instruction) -> int:
    return PANEL_BYTES // weights.array.type.itemsize


def as_panels(b: Builder, weights: Instruction, dims: DotDimensions) -> Instruction:
    outer = [weights.array.dims[d] for d in dims.batch + dims.summed]
    width, columns = panel_width(weights), weights.array.size // math.prod(outer)
    matrix = b.reshape(b.transpose(weights, dims.batch + dims.summed + dims.free), [*outer, columns])
    if columns % width:
        padding = [*(PadDim(0, 0, 0) for _ in outer), PadDim(0, -columns % width, 0)]
        matrix = b.pad(matrix, b.constant(weights.array.type, 0), padding)
    cut, batch = b.reshape(matrix, [*outer, ceil_div(columns, width), width]), len(dims.batch)
    return b.transpose(cut, [*range(batch), len(outer), *range(batch, len(outer)), len(outer) + 1])


def multiply_by_panels(dot: Instruction[ops.Dot], side: int, panels: Instruction) -> None:
    """Replace the dot by one that reads `panels` for its operand of that number."""
    b, other, dims = Builder(parent_of(dot), dot), dot.operands[1 - side], dot_dimensions(dot, 1 - side)
    batch = len(dims.batch)
    count, width = panels.array.dims[batch], panels.array.dims[-1]
    op = dot.op.replace(
        lhs_batch_dims=dims.batch,
        lhs_contracting_dims=dims.summed,
        rhs_batch_dims=tuple(range(batch)),
        rhs_contracting_dims=tuple(range(batch + 1, panels.array.rank - 1)),
    )
    rows = [other.array.dims[d] for d in dims.batch + dims.free]
    product = b.emit(op, other, panels, shape=dot.array.with_dims([*rows, count, width]))
    product = b.slice(b.reshape(product, [*rows, count * width]), len(rows), 0, free_size(dot, side))
    if side == 0:
        product = b.transpose(product, [*range(batch), len(rows), *range(batch, len(rows))])
    parent_of(dot).replace(dot, b.reshape(product, dot.array.dims))
