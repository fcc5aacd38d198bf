"""The arrangements of cuDNN's int8 convolutions: features in vectors of 4 or 32, and reordered filters."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import DimLabels
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.passes.library.arithmetic import reshaped
from hlo_tools.passes.library.forms import Operands, rounded_results
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import joined

# Tensor cores read a filter and a bias in another order: that of these transposes of `_filter_tiles` and `_bias_tiles`.
_FILTER_ORDER = (3, 4, 5, 0, 2, 6, 1, 7)
_BIAS_ORDER = (0, 2, 1, 3)


class FeatureVectors:
    """The dimension that `dim_labels` marks with `?` is the minor part of the features (NCHW_VECT_C)."""

    def __init__(self, b: Builder, labels: DimLabels, output: ArrayShape) -> None:
        self._b, self._output = b, output
        self._input = labels.input_feature, labels.input_batch, *labels.input_spatial
        self._kernel = labels.kernel_input, labels.kernel_output, *labels.kernel_spatial
        self._result = labels.output_feature, labels.output_batch, *labels.output_spatial
        (feature, batch, *i), (inner, outer, *k), (out_feature, out_batch, *o) = (
            [sorted(named).index(d) for d in named] for named in (self._input, self._kernel, self._result)
        )
        self.labels = DimLabels(batch, feature, (*i,), inner, outer, (*k,), out_batch, out_feature, (*o,))

    def input(self, x: Instruction) -> Instruction:
        return joined(self._b, x, _groups(x.array, self._input))

    def kernel(self, x: Instruction) -> Instruction:
        return joined(self._b, x, _groups(x.array, self._kernel))

    def side_input(self, x: Instruction) -> Instruction:
        return joined(self._b, x, _groups(x.array, self._result))

    def split(self, y: Instruction) -> Instruction:
        """The output in the call's arrangement."""
        order = [d for group in _groups(self._output, self._result) for d in group]
        if len(order) == y.array.rank:
            return y
        return self._b.transpose(reshaped(self._b, y, self._output.permuted(order).dims), _inverse(order))


def _groups(array: ArrayShape, named: Sequence[int]) -> list[list[int]]:
    """Each named dimension in a group of its own. The first, the features, also takes the one without a name."""
    unnamed = [d for d in range(array.rank) if d not in named]
    if len(unnamed) > 1 or len(unnamed) + len(named) != array.rank:
        raise UnsupportedError(f"its dim_labels do not fit {array}")
    return [[d, *unnamed] if d == named[0] else [d] for d in sorted(named)]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(d) for d in range(len(order))]


def _filter_tiles(array: ArrayShape) -> tuple[int, ...]:
    if array.rank != 5 or array.dims[0] % 8 or array.dims[4] != 32:
        raise UnsupportedError(f"a reordered filter is [8n, I/32, H, W, 32], but this one is {array}")
    return array.dims[0] // 8, 4, 2, *array.dims[1:4], 8, 4


def _bias_tiles(array: ArrayShape) -> tuple[int, ...]:
    if array.size % 32:
        raise UnsupportedError(f"a reordered bias has a multiple of 32 elements, but this one is {array}")
    return array.size // 32, 4, 2, 4


def _reordered(b: Builder, x: Instruction, tiles: Sequence[int], order: Sequence[int]) -> Instruction:
    return b.reshape(b.transpose(b.reshape(x, tiles), order), x.array.dims)


def _restored(b: Builder, x: Instruction, tiles: Sequence[int], order: Sequence[int]) -> Instruction:
    return _reordered(b, x, [tiles[d] for d in order], _inverse(order))


def restored_filter(b: Builder, x: Instruction) -> Instruction:
    return _restored(b, x, _filter_tiles(x.array), _FILTER_ORDER)


def restored_bias(b: Builder, x: Instruction) -> Instruction:
    return _restored(b, x, _bias_tiles(x.array), _BIAS_ORDER)


@library_call("__cudnn$convReorderFilter", "__cudnn$convReorderFilterAndBias")
def reorder(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    operands = Operands(instr)
    kernel = operands.take("the filter")
    values = [_reordered(b, kernel, _filter_tiles(kernel.array), _FILTER_ORDER)]
    if instr.op.custom_call_target.endswith("Bias"):
        bias = operands.take("the bias")
        values.append(_reordered(b, bias, _bias_tiles(bias.array), _BIAS_ORDER))
    operands.finish()
    return rounded_results(instr, b, *values)
