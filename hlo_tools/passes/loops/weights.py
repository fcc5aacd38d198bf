"""Packing a loop's weights once, before it.

A dot of a few rows with a large matrix spends as long fetching the matrix as multiplying by it. If the matrix is the
same in each iteration, it can be stored as panels of a few columns, which the kernel then reads as one stream.
"""

from __future__ import annotations

from hlo_tools.analysis.dimensions import DotDimensions, dot_dimensions
from hlo_tools.analysis.thin_dots import streamed_operand
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.loops import state
from hlo_tools.passes.loops.callers import Claim, visit
from hlo_tools.passes.loops.hoisting import carry
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.memory.panels import as_panels, free_size, may_pack, multiply_by_panels
from hlo_tools.passes.registry import Permit, module_pass

_LEAST_TRIPS = 4
_MOST_ROWS = 48  # with more, packing in each iteration is a small part of the work
_LEAST_COLUMNS = 64
_LEAST_BYTES = 1 << 16  # a smaller matrix stays in the cache in any form
_CACHED_BYTES = 1 << 21  # so much stays in the cores' L2 caches from one iteration to the next
_MOST_STREAMED_ROWS = 16  # up to so many, the kernel for thin dots fetches other weights faster than a GEMM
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
            packed[key] = as_panels(Builder(loop.op.body, dot), *key)
        multiply_by_panels(dot, side, packed[key])
    carry(loop, list(packed.values()))


def _weighted_dots(loop: Loop) -> list[tuple[Instruction[ops.Dot], int]]:
    """Each with the number of the operand that is worth packing."""
    slots = state.invariant_slots(loop)
    dots = [x for x in loop.op.body if isinstance(x.op, ops.Dot) and not x.op.lhs_batch_dims]
    fixed = [(x, side) for x in dots for side in (0, 1) if _is_fixed(x.operands[side], slots)]
    return [(x, side) for x, side in fixed if may_pack(x, side) and _pays(x, side)]


def _is_fixed(x: Instruction, slots: set[int]) -> bool:
    while isinstance(x.op, _VIEWS) and not x.has_control_edges:
        x = x.operands[0]
    return state.slot_read(x) in slots


def _is_converted(x: Instruction) -> bool:
    """Panels of narrow weights would be a wider copy of them."""
    while isinstance(x.op, _VIEWS) and not isinstance(x.op, ops.Convert):
        x = x.operands[0]
    return isinstance(x.op, ops.Convert)


def _pays(dot: Instruction[ops.Dot], side: int) -> bool:
    weights = dot.operands[side]
    is_cold = weights.array.nbytes > _CACHED_BYTES and free_size(dot, 1 - side) <= _MOST_STREAMED_ROWS
    if (is_cold or _is_converted(weights)) and streamed_operand(dot) == side:
        return False
    is_thin = free_size(dot, 1 - side) <= _MOST_ROWS and free_size(dot, side) >= _LEAST_COLUMNS
    return is_thin and _LEAST_BYTES <= dot.operands[side].array.nbytes <= _MOST_BYTES
