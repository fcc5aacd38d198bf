"""A dot or a convolution as a batched GEMM: `result[batch, m, n] += lhs[batch, m, k] * rhs[batch, k, n]`.

Each of the batch, M, N and K is a list of loops, and each index into an array is an affine function of the loops. A
convolution is then an implicit GEMM: a spatial index of the padded image is the sum of a loop of M and a loop of K, so
no im2col matrix is built.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from hlo_tools.analysis.affine import Index, Point, Var, fresh_point, index_of, vars_of, weighted_sum
from hlo_tools.analysis.convolutions import is_direct
from hlo_tools.analysis.index_maps import operand_reads, reduction_sizes
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import BF16, F32, S8, S16, U8, U32, ElementType

Loops = tuple[Var, ...]

PANEL_BYTES = 64  # in a row of a prepacked panel of weights: a cache line, and whole vectors on any processor

_LEAST_PRODUCTS = 32768  # in all; fewer do not repay the time to compile a tiled kernel
_LEAST_MATRIX_PRODUCTS = 2048  # in each GEMM of a batch

VIEWS = (ops.Reshape, ops.Transpose, ops.Slice, ops.DynamicSlice, ops.Reverse, ops.Broadcast)  # of their first operand
_CONVERTS_OR_MOVES = (ops.Convert, ops.Pad, *VIEWS)


class GemmOperand(NamedTuple):
    """An operand, padded and converted to the type that is multiplied, and the point at which the loops read it."""

    instr: Instruction
    point: Point
    free: Loops  # the loops that the other operand does not have: M or N

    @property
    def source_type(self) -> ElementType:
        """The type that its elements have before they are converted, such as bf16 for a sum in f32."""
        x = self.instr
        while isinstance(x.op, _CONVERTS_OR_MOVES):
            x = x.operands[0]
        return x.array.type


class Contraction(NamedTuple):
    """Loops of one iteration are left out."""

    lhs: GemmOperand
    rhs: GemmOperand
    batch: Loops
    k: Loops  # the loops that are summed over
    result: Point
    accumulator: ElementType

    @property
    def m(self) -> Loops:
        return self.lhs.free

    @property
    def n(self) -> Loops:
        return self.rhs.free

    def swapped(self) -> Contraction:
        """The transposed GEMM, in which M and N change places."""
        return self._replace(lhs=self.rhs, rhs=self.lhs)


def trip_count(loops: Iterable[Var]) -> int:
    return math.prod(loop.size for loop in loops)


def loops_in(point: Point) -> Loops:
    """In the order of a row-major array: the loop with the shortest stride comes last."""
    terms = (term for index in point for term in sorted(index.terms.items(), key=lambda term: -abs(term[1])))
    return tuple(loop for loop, _ in terms if isinstance(loop, Var))


def is_worth_tiling(instr: Instruction) -> bool:
    type = instr.array.type
    return (type.is_float or (type.is_integer and type.bits >= 32)) and reuses_operands(instr)


def reuses_operands(instr: Instruction) -> bool:
    """Tiling pays by using each value of both operands several times. Otherwise a reduction is as quick."""
    products = instr.array.size * math.prod(reduction_sizes(instr))
    if products < _LEAST_PRODUCTS or any(x.array.size == 0 for x in instr.operands):
        return False
    m, n, k = gemm_sizes(instr)
    return min(m, n, k) > 1 and m * n * k >= _LEAST_MATRIX_PRODUCTS


def gemm_sizes(instr: Instruction) -> tuple[int, int, int]:
    """M, N and K, without the cost of finding the loops."""
    op, dims, k = instr.op, instr.array.dims, math.prod(reduction_sizes(instr))
    if isinstance(op, ops.Convolution):
        features = dims[op.dim_labels.output_feature]
        return instr.array.size // features, features // (op.feature_group_count * op.batch_group_count), k
    batch = math.prod(dims[: len(op.lhs_batch_dims)])
    m, n = (x.array.size // (batch * k) for x in instr.operands)
    return m, n, k


def contraction_of(instr: Instruction, operand_type: ElementType | None = None) -> Contraction:
    """The operands may be drafts, which belong to no computation. By default they have the accumulator's type."""
    accumulator = accumulator_type(instr.array.type)
    lhs, rhs = (DraftBuilder().convert(x, operand_type or accumulator) for x in instr.operands)
    result, inner = fresh_point(instr.array.dims)[0], fresh_point(reduction_sizes(instr))[0]
    if isinstance(instr.op, ops.Convolution):
        result, lhs_point, rhs_point = _convolution_points(instr, result, inner)
        lhs = _padded_image(instr, lhs)
    else:
        lhs_point, rhs_point = (read.point for read in operand_reads(instr, result, inner))
    in_lhs, in_rhs, kept = vars_of(lhs_point), vars_of(rhs_point), loops_in(result)
    return Contraction(
        GemmOperand(lhs, lhs_point, tuple(loop for loop in kept if loop not in in_rhs)),
        GemmOperand(rhs, rhs_point, tuple(loop for loop in kept if loop not in in_lhs)),
        batch=tuple(loop for loop in kept if loop in in_lhs and loop in in_rhs),
        k=tuple(loop for loop in loops_in(lhs_point) if loop not in kept),
        result=result,
        accumulator=accumulator,
    )


def _convolution_points(instr: Instruction[ops.Convolution], result: Point, inner: Point) -> tuple[Point, Point, Point]:
    """In the result, the padded image and the kernel. Loops for the group and the panel spare divisions."""
    op, d = instr.op, instr.op.dim_labels.output_feature
    groups = op.feature_group_count * op.batch_group_count
    features = instr.array.dims[d] // groups
    width = math.gcd(features, 0 if is_direct(instr) else _panel_width(instr.operands[1], op.dim_labels.kernel_output))
    loops = [index_of(Var(size)) for size in (groups, features // width, width)]
    result = (*result[:d], weighted_sum(loops, (features, width, 1)), *result[d + 1 :])
    image, kernel = (list(read.point) for read in operand_reads(instr, result, inner))
    spatial = zip(op.window, op.dim_labels.input_spatial, op.dim_labels.output_spatial, inner, strict=False)
    for window, source, target, tap in spatial:
        image[source] = weighted_sum((result[target], tap), (window.stride, window.rhs_dilate))
    return result, tuple(image), tuple(kernel)


def _panel_width(kernel: Instruction, d: int) -> int:
    """If dimension `d` joins the panels that `constant-weight-packing` stores, their width. Otherwise its size."""
    if isinstance(kernel.op, ops.Transpose):
        kernel, d = kernel.operands[0], kernel.op.dimensions[d]
    *outer, _ = dims = kernel.array.dims
    is_joined = isinstance(kernel.op, ops.Reshape) and list(kernel.operands[0].array.dims[:-2]) == outer
    return kernel.operands[0].array.dims[-1] if is_joined and d == len(outer) > 0 else dims[d]


def _padded_image(instr: Instruction[ops.Convolution], image: Instruction) -> Instruction:
    padding = [PadDim(0, 0, 0)] * image.array.rank
    for d, window in zip(instr.op.dim_labels.input_spatial, instr.op.window, strict=True):
        padding[d] = PadDim(window.low, window.high, window.lhs_dilate - 1)
    b = DraftBuilder()
    return b.pad(image, b.constant(image.array.type, 0), padding)


def narrow_type(x: Instruction) -> ElementType | None:
    """The first of s8, u8, s16 and bf16 that is known to hold every value of an operand, however it was widened."""
    while isinstance(x.op, _CONVERTS_OR_MOVES) and _keeps_values(x):
        x = x.operands[0]
    type = x.array.type
    return next((narrow for narrow in (S8, U8, S16, BF16) if _holds(narrow, type)), None)


def _keeps_values(x: Instruction) -> bool:
    if isinstance(x.op, ops.Pad):
        fill = x.operands[1].op
        return isinstance(fill, ops.Constant) and fill.literal.is_known and not fill.literal.values().any()
    return _holds(x.array.type, x.operands[0].array.type)


def _holds(wide: ElementType, narrow: ElementType) -> bool:
    """It does not look for integers among floats."""
    if wide.is_integer and narrow.is_integer:
        return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]
    return wide is narrow or (wide is F32 and narrow is BF16)


def with_words(x: Instruction, d: int, bits: int) -> Instruction:
    """A draft in which each element joins the low `bits` of neighbours along dimension `d`, the first one lowest.

    The operand holds integers. The words have its type if that has 32 bits, and zeros fill the last one.
    """
    b, count = DraftBuilder(), U32.bits // bits
    x = b.convert(x, x.array.type if x.array.type.bits == U32.bits else U32)
    padding = [PadDim(0, -size % count * (n == d), 0) for n, size in enumerate(x.array.dims)]
    x = b.pad(x, b.constant(x.array.type, 0), padding)
    *others, words = (b.slice(x, d, first, x.array.dims[d], count) for first in range(count))
    for part in reversed(others):
        low = b.emit(ops.And(), part, b.full(part.array, (1 << bits) - 1))
        words = b.emit(ops.Or(), b.emit(ops.ShiftLeft(), words, b.full(words.array, bits)), low)
    return words


def substituted(point: Point, values: dict[Var, Index]) -> Point:
    """The point whose indices are affine in the loops, with a value in place of each loop."""
    return tuple(
        weighted_sum((values[loop] for loop in index.terms if isinstance(loop, Var)), index.terms.values())
        + index.constant
        for index in point
    )
