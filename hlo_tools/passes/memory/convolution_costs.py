"""Estimates of a convolution's cycles on a CPU, with its vectors along the pixels or along the features."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div

_LANES = 16  # the same for every processor, so that they all sum in one layout
_LEAST_PRODUCTS = 1 << 17  # fewer do not repay the time to compile a direct kernel
_MOST_PLANES, _MOST_TERMS = 8192, 1 << 16  # of a direct kernel's patch, and of its table of offsets
_LEAST_USES = 10  # of each element of the image; fewer do not repay its copy
_GEMM_BLOCK = 1024  # pixels, for each block of which a GEMM packs its weights again
_TAIL_PIXEL = 0.1  # of a vector: a pixel that the direct kernel computes as a dot product
_WIDE_ROW = 64  # pixels; the taps of such a row share one copy of it

# In cycles
TRANSPOSED_ELEMENT = 0.8
_FMA = 0.5
_LOADED_FMA = 1.3  # if it needs a load of its own
_NEST_FMA = 3.5  # in a loop nest, which also tests for padding
_VECTOR_COPY = 2.5
_GATHERED_ELEMENT = 1.5
_PLANAR_ELEMENT = 0.4  # more for a channels-first result, of which a block is many short runs of memory
_STREAMED_WEIGHT = 0.2  # more for a GEMM, which fetches whole vectors of them

_VIEWS = (ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse)


class ConvolutionWork(NamedTuple):
    """The channels and the features are those of one group. The pixels are those of the whole batch of results."""

    instr: Instruction[ops.Convolution]
    groups: int
    channels: int
    features: int
    pixels: int
    taps: int
    row: int  # the pixels along the innermost dimension

    @staticmethod
    def of(instr: Instruction[ops.Convolution]) -> ConvolutionWork:
        op, dims = instr.op, instr.array.dims
        labels, groups = op.dim_labels, op.feature_group_count * op.batch_group_count
        return ConvolutionWork(
            instr,
            groups,
            channels=instr.operands[1].array.dims[labels.kernel_input],
            features=dims[labels.output_feature] // groups,
            pixels=instr.array.size // dims[labels.output_feature],
            taps=math.prod(window.size for window in op.window),
            row=next((dims[d] for d in sorted(labels.output_spatial, reverse=True) if dims[d] > 1), 1),
        )

    @property
    def is_large(self) -> bool:
        return self.instr.array.size * self.channels * self.taps >= _LEAST_PRODUCTS

    @property
    def is_like_weight_gradient(self) -> bool:
        """Its window is an image and its result is a filter, so its batch and its features have changed parts."""
        positions = self._positions
        return (
            self.instr.op.batch_group_count > 1 or (self.taps > 4 * positions and self.row < _LANES) or positions == 1
        )

    @property
    def suits_direct_kernel(self) -> bool:
        """Otherwise only a loop nest runs along its pixels."""
        terms = self.channels * self.taps
        planes = terms // max((window.size for window in self.instr.op.window), default=1)
        return self.features * self.taps >= _LEAST_USES and terms <= _MOST_TERMS and planes <= _MOST_PLANES

    def along_pixels(self) -> float:
        terms = self.groups * self.channels * self.taps
        if not self.suits_direct_kernel:
            return terms * self.features * self.pixels / self.row * ceil_div(self.row, _LANES) * _NEST_FMA
        vectors, rest = divmod(self.pixels, _LANES)
        products = terms * (vectors + min(rest * _TAIL_PIXEL, 1)) * max(self.features * _FMA, _LOADED_FMA)
        is_in_rows = all(size == 1 for size in self._weights.array.dims[: self.instr.op.dim_labels.kernel_output])
        packing = 0 if is_in_rows else self._weights.array.size * TRANSPOSED_ELEMENT
        storing = self.instr.array.size * max(_PLANAR_ELEMENT, _VECTOR_COPY / self._positions)
        return products + packing + self._patches() + storing

    def along_features(self) -> float:
        terms = self.groups * self.channels * self.taps
        if self.features == 1:  # a loop nest, whose vectors run along the groups or the channels
            return terms * self.pixels / min(max(self.groups, self.channels), _LANES) * _NEST_FMA
        products = terms * self.pixels * max(ceil_div(self.features, _LANES) * _FMA, _LOADED_FMA)
        if _is_constant(self._weights):  # they are packed when compiling, and prefetching hides their traffic
            return products
        packing = self._gemm_packing() * ceil_div(self.pixels, _GEMM_BLOCK)
        return products + self._weights.array.size * (_STREAMED_WEIGHT + packing)

    def _gemm_packing(self) -> float:
        """Of one weight."""
        if all(size == 1 for size in self._weights.array.dims[self.instr.op.dim_labels.kernel_output + 1 :]):
            return _VECTOR_COPY / _LANES
        return TRANSPOSED_ELEMENT if self.taps == 1 else _GATHERED_ELEMENT

    @property
    def _positions(self) -> int:
        return math.prod(self.instr.array.dims[d] for d in self.instr.op.dim_labels.output_spatial)

    @property
    def _weights(self) -> Instruction:
        return self.instr.operands[1]

    def _patches(self) -> float:
        *outer, inner = self.instr.op.window
        if self.taps == 1 and inner.stride == 1:
            return self.instr.operands[0].array.size * _VECTOR_COPY / min(self._positions, _LANES)
        rows = self.groups * self.channels * self.pixels / self.row * math.prod(min(w.size, w.stride) for w in outer)
        copies = min(inner.size, inner.stride) if self.row >= _WIDE_ROW else inner.size
        return rows * copies * ceil_div(self.row, _LANES) * _VECTOR_COPY * min(inner.stride, _LANES // 2)


def _is_constant(x: Instruction) -> bool:
    while isinstance(x.op, _VIEWS):
        x = x.operands[0]
    return isinstance(x.op, ops.Constant)
