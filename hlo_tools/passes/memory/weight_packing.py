"""Packing constant weights when compiling, so that no run has to.

The new constants are views of the old ones. Their elements move only once, when the program is loaded.
"""

from __future__ import annotations

import numpy as np

from hlo_tools.analysis.convolutions import is_direct
from hlo_tools.analysis.dimensions import DotDimensions, dot_dimensions, inverse
from hlo_tools.analysis.thin_dots import streamed_operand
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder, DraftBuilder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.types import Array
from hlo_tools.passes.memory.panels import (
    as_panels,
    free_size,
    may_pack,
    may_rearrange,
    multiply_by_panels,
    panel_width,
)
from hlo_tools.passes.registry import Permit, computation_pass

_LEAST_BYTES = 1 << 14  # a smaller matrix stays in the L1 cache in any form
_CACHED_BYTES = 1 << 19  # a larger one is seldom still in the L2 cache from the run before
_MOST_STREAMED_ROWS = 32  # with more, a GEMM on panels is quicker than the kernel for thin dots
_FEW_ROWS = 64
_LEAST_PADDED_PANELS = 4
_VIEWS = (ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse)

_Packed = dict[tuple[Instruction, DotDimensions], Instruction]


@computation_pass("constant-weight-packing")
def pack_constant_weights(computation: Computation, *, permit: Permit) -> None:
    """Store as panels each large constant by which a dot or a convolution multiplies.

    The weights of a thin dot are stored as [N, K] instead, which its kernel streams fastest.
    """
    packed: _Packed = {}
    transposed: _Packed = {}
    for instr in list(computation):
        if (side := streamed_operand(instr)) is not None and _is_better_streamed(instr, side):
            if permit("pack_weights", instr):
                _put_terms_innermost(computation, instr, side, transposed)
        elif isinstance(instr.op, ops.Dot):
            side = next((side for side in (1, 0) if _is_weights(instr, side) and _dot_gains(instr, side)), None)
            if side is not None and permit("pack_weights", instr):
                panels = _panels(Builder(computation, instr), instr.operands[side], dot_dimensions(instr, side), packed)
                multiply_by_panels(instr, side, panels)
        elif isinstance(instr.op, ops.Convolution) and _convolution_gains(instr) and permit("pack_weights", instr):
            _convolve_by_panels(computation, instr, packed)


def _is_weights(gemm: Instruction, side: int) -> bool:
    return _is_large_constant(gemm.operands[side]) and may_pack(gemm, side)


def _is_large_constant(operand: Instruction) -> bool:
    x = operand
    while isinstance(x.op, _VIEWS) and not x.has_control_edges:
        x = x.operands[0]
    is_known = isinstance(x.op, ops.Constant) and x.op.literal.is_known and not x.has_control_edges
    return is_known and operand.array.nbytes >= _LEAST_BYTES


def _is_better_streamed(dot: Instruction, side: int) -> bool:
    is_large = dot.operands[side].array.nbytes > _CACHED_BYTES and _is_large_constant(dot.operands[side])
    return is_large and free_size(dot, 1 - side) <= _MOST_STREAMED_ROWS and may_rearrange(dot, side)


def _put_terms_innermost(computation: Computation, dot: Instruction[ops.Dot], side: int, transposed: _Packed) -> None:
    b, operands, dims = Builder(computation, dot), list(dot.operands), dot_dimensions(dot, side)
    weights, order = operands[side], dims.batch + dims.free + dims.summed
    if (weights, dims) not in transposed:
        transposed[weights, dims] = b.literal(Literal.viewing(_elements(weights).transpose(order), weights.array.type))
    operands[side] = b.transpose(transposed[weights, dims], inverse(order))
    computation.replace(dot, b.emit(dot.op, *operands, shape=dot.shape))


def _dot_gains(dot: Instruction[ops.Dot], side: int) -> bool:
    """With many rows, weights on the left are read in place anyway, and padded panels would cost the epilogue."""
    panels, rest = divmod(free_size(dot, side), panel_width(dot.operands[side]))
    if free_size(dot, 1 - side) > _FEW_ROWS:
        return side == 1 and rest == 0
    return panels >= (_LEAST_PADDED_PANELS if rest or side == 0 else 1)


def _convolution_gains(convolution: Instruction[ops.Convolution]) -> bool:
    """Vectors must run along the features, and each group must have whole panels."""
    if is_direct(convolution) or not _is_weights(convolution, 1):
        return False
    op, result = convolution.op, convolution.array
    features = result.dims[op.dim_labels.output_feature] // (op.feature_group_count * op.batch_group_count)
    is_innermost = all(size == 1 for size in result.dims[op.dim_labels.output_feature + 1 :])
    return is_innermost and features % panel_width(convolution.operands[1]) == 0


def _convolve_by_panels(computation: Computation, convolution: Instruction[ops.Convolution], packed: _Packed) -> None:
    """A convolution has one dimension of features, so its kernel becomes a view that undoes the packing."""
    b, (image, kernel), labels = Builder(computation, convolution), convolution.operands, convolution.op.dim_labels
    summed = (*labels.kernel_spatial, labels.kernel_input)
    order = (*summed, labels.kernel_output)
    panels = _panels(b, kernel, DotDimensions((), order[-1:], summed), packed)
    cut = b.transpose(panels, [*range(1, len(order)), 0, len(order)])
    view = b.transpose(b.reshape(cut, kernel.array.permuted(order).dims), inverse(order))
    computation.replace(convolution, b.emit(convolution.op, image, view, shape=convolution.shape))


def _panels(b: Builder, weights: Instruction, dims: DotDimensions, packed: _Packed) -> Instruction:
    if (weights, dims) not in packed:
        elements = _elements(as_panels(DraftBuilder(), weights, dims))
        packed[weights, dims] = b.literal(Literal.viewing(elements, weights.array.type))
    return packed[weights, dims]


def _elements(x: Instruction) -> Array:
    """Of a constant that has been rearranged, and perhaps padded with zeros. It is a view wherever one will do."""
    chain = []
    while not isinstance(x.op, ops.Constant):
        chain.append(x)
        x = x.operands[0]
    elements = x.op.literal.elements()
    for instr in reversed(chain):
        match instr.op:
            case ops.Transpose(order):
                elements = elements.transpose(order)
            case ops.Reverse(dimensions):
                elements = np.flip(elements, dimensions)
            case ops.Slice(ranges):
                elements = elements[tuple(slice(*bounds) for bounds in ranges)]
            case ops.Pad(padding):
                elements = np.pad(elements, [(dim.low, dim.high) for dim in padding])
            case _:
                elements = elements.reshape(instr.array.dims)
    return elements
