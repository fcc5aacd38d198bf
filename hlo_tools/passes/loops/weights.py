"""Packing a loop's weights once, before it.

A dot of a few rows with a large matrix spends as long fetching the matrix as multiplying by it. If the matrix is the
same in each iteration, it can be stored as panels of a few columns, which the kernel then reads as one stream.
"""

from __future__ import annotations

import math

from hlo_tools.analysis.contractions import PANEL_BYTES, is_worth_tiling
from hlo_tools.analysis.dimensions import DotDimensions, dot_dimensions
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.passes.loops import state
from hlo_tools.passes.loops.callers import Claim, parent_of, visit
from hlo_tools.passes.loops.hoisting import carry
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import Permit, module_pass

_LEAST_TRIPS = 4
_MOST_ROWS = 48  # with more, packing in each iteration is a small part of the work
_LEAST_COLUMNS = 64
_LEAST_BYTES = 1 << 16  # a smaller matrix stays in the cache in any form
_MOST_BYTES = 1 << 24
_VIEWS = (ops.Reshape, ops.Transpose, ops.Slice, ops.Convert)


@module_pass("while-loop-weight-packing")
def pack_weights(module: Module, *, permit: Permit) -> None:
    """Store as panels, before a loop, each large matrix by which its iterations multiply a few rows."""
    visit(module, ops.While, permit, _pack)


def _pack(loop: Loop, claim: Claim) -> None:
    if not state.has_slots(loop) or not _weighted_dots(loop):
        return
    trips = trip_count(loop)
    if (trips is not None and trips < _LEAST_TRIPS) or not claim("pack_weights"):
        return
    packed: dict[tuple[Instruction, DotDimensions], Instruction] = {}
    for dot, side in _weighted_dots(loop):
        key = dot.operands[side], dot_dimensions(dot, side)
        if key not in packed:
            packed[key] = _panels(Builder(loop.op.body, dot), *key)
        _use_panels(dot, side, packed[key])
    carry(loop, list(packed.values()))


def _weighted_dots(loop: Loop) -> list[tuple[Instruction[ops.Dot], int]]:
    """Each with the number of the operand that is worth packing."""
    slots = state.invariant_slots(loop)
    dots = [x for x in loop.op.body if isinstance(x.op, ops.Dot) and _may_rewrite(x)]
    return [(x, side) for x in dots for side in (0, 1) if _is_fixed(x.operands[side], slots) and _pays(x, side)]


def _may_rewrite(dot: Instruction[ops.Dot]) -> bool:
    is_plain = not (dot.op.lhs_batch_dims or dot.has_control_edges or dot.sharding) and len(dot.operands) == 2
    return is_plain and has_static_shapes(dot) and dot.array.type.is_float and is_worth_tiling(dot)


def _is_fixed(x: Instruction, slots: set[int]) -> bool:
    while isinstance(x.op, _VIEWS) and not x.has_control_edges:
        x = x.operands[0]
    return state.slot_read(x) in slots


def _pays(dot: Instruction[ops.Dot], side: int) -> bool:
    weights = dot.operands[side]
    columns = math.prod(weights.array.dims[d] for d in dot_dimensions(dot, side).free)
    is_thin = dot.array.size // columns <= _MOST_ROWS and columns >= _LEAST_COLUMNS
    # The kernel reads in place only what has the type of its sums, and widening would take yet more memory.
    is_wide = weights.array.type is accumulator_type(dot.array.type)
    return is_thin and is_wide and _LEAST_BYTES <= weights.array.nbytes <= _MOST_BYTES


def _panels(b: Builder, weights: Instruction, dims: DotDimensions) -> Instruction:
    """As [panel, summed dimensions..., column of the panel]. Zeros fill the last panel."""
    type, k_dims = weights.array.type, [weights.array.dims[d] for d in dims.summed]
    width, columns = PANEL_BYTES // type.itemsize, weights.array.size // math.prod(k_dims)
    matrix = b.reshape(b.transpose(weights, dims.summed + dims.free), [*k_dims, columns])
    if columns % width:
        padding = [*(PadDim(0, 0, 0) for _ in k_dims), PadDim(0, -columns % width, 0)]
        matrix = b.pad(matrix, b.constant(type, 0), padding)
    cut = b.reshape(matrix, [*k_dims, ceil_div(columns, width), width])
    return b.transpose(cut, [len(k_dims), *range(len(k_dims)), len(k_dims) + 1])


def _use_panels(dot: Instruction[ops.Dot], side: int, panels: Instruction) -> None:
    b, other, dims = Builder(parent_of(dot), dot), dot.operands[1 - side], dot_dimensions(dot, 1 - side)
    count, *k_dims, width = panels.array.dims
    op = dot.op.replace(lhs_contracting_dims=dims.summed, rhs_contracting_dims=tuple(range(1, len(k_dims) + 1)))
    rows = [other.array.dims[d] for d in dims.free]
    product = b.emit(op, other, panels, shape=dot.array.with_dims([*rows, count, width]))
    product = b.slice(b.reshape(product, [*rows, count * width]), len(rows), 0, dot.array.size // math.prod(rows))
    if side == 0:
        product = b.transpose(product, [len(rows), *range(len(rows))])
    parent_of(dot).replace(dot, b.reshape(product, dot.array.dims))
