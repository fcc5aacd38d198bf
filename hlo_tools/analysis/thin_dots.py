"""Thin dots: a few rows times a large matrix of weights, which is best read just once, from where it lies."""

from __future__ import annotations

import json
import math

from hlo_tools.analysis.accesses import element_cost
from hlo_tools.analysis.contractions import VIEWS, gemm_sizes, is_worth_tiling
from hlo_tools.analysis.index_maps import REDUCTIONS
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape

MOST_ROWS = 64
_MOST_INTEGER_ROWS = 4  # with more, the GEMM's instructions for narrow integers gain more than packing costs
_FEW_ROWS, _EXTENT_PER_ROW = 16, 6  # with more rows a GEMM is quicker, unless N and K are both far longer than M
_LEAST_EXTENT = 32  # of N and of K
_LEAST_MATRIX, _LEAST_WEIGHTS = 1 << 13, 1 << 16  # elements, in each matrix of a batch and in all
_MOST_K_PER_COLUMN = 64  # a longer sum has too few results for threads to share
_MOST_PACKED = 8  # weights in one element of the array that holds them
_MOST_DECODING = 32  # simple operations for each weight
_MOVES = (*VIEWS, ops.Concatenate, ops.Gather, ops.Pad)
_MARK = json.dumps({"thin": True})


def streamed_operand(instr: Instruction) -> int | None:
    """The number of the operand that holds the weights, if this is a thin dot."""
    if not isinstance(instr.op, ops.Dot) or len(instr.operands) != 2 or any(x.array.dynamic for x in instr.operands):
        return None
    side = int(instr.operands[1].array.size >= instr.operands[0].array.size)
    weights, type = instr.operands[side], instr.array.type
    if weights.array.size < _LEAST_WEIGHTS or not (type.is_float or (type.is_integer and type.bits >= 32)):
        return None
    *free, k = gemm_sizes(instr)
    m, n = sorted(free)
    is_thin = 0 < m <= min(MOST_ROWS if type.is_float else _MOST_INTEGER_ROWS, n // 4)
    is_thin = is_thin and (m <= _FEW_ROWS or m * _EXTENT_PER_ROW <= min(n, k))
    is_large = min(n, k) >= _LEAST_EXTENT and n * k >= _LEAST_MATRIX
    is_wide = k <= _MOST_K_PER_COLUMN * weights.array.size // k
    return side if is_thin and is_large and is_wide and _is_decoded_from_memory(weights) else None


def mark_thin(instr: Instruction, is_thin: bool) -> None:
    """A marked dot is a hero even if it has just one row. Without the mark, that one is a reduction in a loop nest."""
    instr.backend_config = _MARK if is_thin else ""


def is_marked_thin(instr: Instruction) -> bool:
    return instr.backend_config == _MARK and isinstance(instr.op, ops.Dot)


def is_streamed(instr: Instruction, operand: Instruction) -> bool:
    """Whether the operand holds the weights of a marked dot."""
    return is_marked_thin(instr) and operand.array.size == max(x.array.size for x in instr.operands)


def _is_decoded_from_memory(weights: Instruction) -> bool:
    """Whether it is an array in memory, rearranged, converted or scaled. A loop nest fuses other matrices better."""

    def is_large(x: Instruction) -> bool:
        return isinstance(x.shape, ArrayShape) and x.array.size * _MOST_PACKED >= weights.array.size

    def is_decoding(x: Instruction) -> bool:
        return isinstance(x.op, _MOVES) or bool(x.op.traits & Trait.ELEMENTWISE)

    costs: list[float] = []

    def large_operands(x: Instruction) -> list[Instruction]:
        if is_decoding(x):
            costs.append(math.inf if x.op.traits & Trait.TRANSCENDENTAL else element_cost(x))
        # The walk ends early in a long formula.
        return list(filter(is_large, x.operands)) if is_decoding(x) and sum(costs) <= _MOST_DECODING else []

    sources = [
        x for x in post_order([weights], large_operands) if not is_decoding(x) and not isinstance(x.op, ops.Iota)
    ]
    return sum(costs) <= _MOST_DECODING and bool(sources) and all(map(_is_stored, sources))


def _is_stored(x: Instruction) -> bool:
    if isinstance(x.op, ops.Dot | ops.Convolution):
        return is_worth_tiling(x)
    return not isinstance(x.op, REDUCTIONS)
