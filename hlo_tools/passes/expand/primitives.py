"""Ops that our own backends have kernels for, spelled out for a backend that has few. They trade memory for that."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.call_graph import unfused_computations
from hlo_tools.analysis.dimensions import dot_dimensions, inverse
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import maximum, minimum
from hlo_tools.ir.attributes import PadDim, WindowDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import PRED, S32
from hlo_tools.passes.expand.contraction_types import sum_before_narrowing
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules, rule_pass
from hlo_tools.passes.shorthands import blank, counted_loop, joined, picked, put, take, total

CLAMP_RULES = rule_pass("clamp-expander", "Rewrite each `clamp` as `maximum` and `minimum`.", forced=True)
CONVOLUTION_RULES = rule_pass(
    "convolution-expander",
    "Rewrite each `convolution` without groups as a `dot` of gathered patches, of up to 2^26 elements.",
    forced=True,
)
DOT_RULES = Rules(forced=True)
REVERSE_RULES = rule_pass("reverse-expander", "Rewrite each `reverse` as gathers.", forced=True)
WINDOW_RULES = rule_pass(
    "reduce-window-expander",
    "Rewrite each `reduce-window` as a `reduce` of gathered patches, of up to 2^26 elements.",
    forced=True,
)

_MOST_PRODUCTS = 1 << 22  # that a dot holds at once, if a loop can help it
_MOST_PATCH_ELEMENTS = 1 << 26


@module_pass("dot-expander")
def expand_dots(module: Module, *, permit: Permit) -> None:
    """Rewrite each `dot` as `multiply` and `reduce`; a large one inside a loop."""
    for computation in unfused_computations(module):
        DOT_RULES.apply(computation, permit)


@CLAMP_RULES.rule(ops.Clamp, static_only=True)
def expand_clamp(instr: Instruction[ops.Clamp], b: Builder) -> Instruction | None:
    """clamp(low, x, high) -> minimum(maximum(low, x), high)"""
    low, x, high = instr.operands
    return minimum(maximum(low, x), high)


@REVERSE_RULES.rule(ops.Reverse, static_only=True)
def expand_reverse(instr: Instruction[ops.Reverse], b: Builder) -> Instruction | None:
    return _reversed(b, instr.operands[0], instr.op.dimensions)


def _reversed(b: Builder, x: Instruction, dimensions: Sequence[int]) -> Instruction:
    for d in dimensions:
        if (size := x.array.dims[d]) > 1:
            x = picked(b, x, d, size - 1 - b.iota(ArrayShape(S32, [size]), 0))
    return x


def _patches(
    b: Builder, x: Instruction, value: Instruction, window: Sequence[WindowDim], places: Sequence[int]
) -> Instruction:
    """What is under the window at each place. Dimension d becomes 2d, the place, and 2d + 1, the window's element."""
    dims = [size for count, w in zip(places, window, strict=True) for size in (count, w.size)]
    if not math.prod(dims):
        return b.broadcast(value, dims)
    x = b.pad(x, value, [PadDim(w.low, w.high, w.lhs_dilate - 1) for w in window])
    for d, (count, w) in enumerate(zip(places, window, strict=True)):
        if (w.size, count) != (1, x.array.dims[d]):
            grid = ArrayShape(S32, [count, w.size])
            starts = b.iota(grid, 0) * (w.stride if count > 1 else 0)
            offsets = b.iota(grid, 1) * (w.rhs_dilate if w.size > 1 else 0)
            x = picked(b, x, d, b.reshape(starts + offsets, [grid.size]))
    return b.reshape(x, dims)


def _fits(instr: Instruction, window: Sequence[WindowDim], places: Sequence[int]) -> bool:
    padded = (n * w.lhs_dilate + w.low + w.high for n, w in zip(instr.operands[0].array.dims, window, strict=True))
    largest = math.prod(max(n, count * w.size) for n, count, w in zip(padded, places, window, strict=True))
    return has_static_shapes(instr) and largest <= _MOST_PATCH_ELEMENTS


@WINDOW_RULES.rule(ops.ReduceWindow)
def expand_reduce_window(instr: Instruction[ops.ReduceWindow], b: Builder) -> Instruction | None:
    window, places, count = instr.op.window, instr.shape.arrays()[0].dims, len(instr.operands) // 2
    if not _fits(instr, window, places):
        return None
    inputs, initial = instr.operands[:count], instr.operands[count:]
    patches = [_patches(b, x, value, window, places) for x, value in zip(inputs, initial, strict=True)]
    return b.emit(ops.Reduce(tuple(range(1, 2 * len(window), 2)), instr.op.to_apply), *patches, *initial)


@CONVOLUTION_RULES.rule(ops.Convolution)
def expand_convolution(instr: Instruction[ops.Convolution], b: Builder) -> Instruction | None:
    op, labels, (x, kernel, *_) = instr.op, instr.op.dim_labels, instr.operands
    window, places = [WindowDim(1)] * x.array.rank, list(x.array.dims)
    for w, source, to in zip(op.window, labels.input_spatial, labels.output_spatial, strict=True):
        window[source], places[source] = w, instr.array.dims[to]
    if op.feature_group_count * op.batch_group_count > 1 or op.is_compressed or not _fits(instr, window, places):
        return None
    patches = _patches(b, x, blank(b, x.array.with_dims(())), window, places)
    kernel = _reversed(b, kernel, [d for w, d in zip(op.window, labels.kernel_spatial, strict=True) if w.reversal])
    summed = (2 * labels.input_feature, *(2 * d + 1 for d in labels.input_spatial))
    dot = ops.Dot(
        lhs_contracting_dims=summed,
        rhs_contracting_dims=(labels.kernel_input, *labels.kernel_spatial),
        operand_precision=op.operand_precision,
    )
    product = b.emit(dot, patches, kernel, shape=dot.infer(patches.array, kernel.array).with_type(instr.array.type))
    # But for dimensions of size 1, the product has those of the input in their order, and then the new features.
    homes = dict(zip(labels.input_spatial, labels.output_spatial, strict=True))
    homes[labels.input_batch] = labels.output_batch
    order = [*(homes[d] for d in sorted(homes)), labels.output_feature]
    return b.transpose(b.reshape(product, [instr.array.dims[d] for d in order]), inverse(order))


DOT_RULES.rule(ops.Dot)(sum_before_narrowing)


@DOT_RULES.rule(ops.Dot, static_only=True)
def expand_dot(instr: Instruction[ops.Dot], b: Builder) -> Instruction | None:
    type = instr.array.type
    sums = S32 if type is PRED else accumulator_type(type)
    lhs, rhs = (joined(b, b.convert(x, sums), dot_dimensions(instr, side)) for side, x in enumerate(instr.operands))
    (batch, rows, k), columns = lhs.array.dims, rhs.array.dims[1]

    def step(b: Builder, i: Instruction, changing: list[Instruction], fixed: list[Instruction]) -> list[Instruction]:
        row = b.broadcast(take(b, fixed[0], 1, i), (batch, columns, k), (0, 2))
        return [put(b, changing[0], 1, i, total(b, b.emit(ops.Multiply(), row, fixed[1]), [2]))]

    if math.prod(dims := (batch, rows, columns, k)) > _MOST_PRODUCTS and rows > 1:
        (result,) = counted_loop(b, "rows", rows, [b.zeros(ArrayShape(sums, dims[:3]))], [lhs, rhs], step)
    else:
        products = b.emit(ops.Multiply(), b.broadcast(lhs, dims, (0, 1, 3)), b.broadcast(rhs, dims, (0, 2, 3)))
        result = total(b, products, [3])
    return b.convert(b.reshape(result, instr.array.dims), type)
