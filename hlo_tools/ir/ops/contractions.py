"""Sums of products: the dots and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY

from hlo_tools.errors import ShapeError, UnsupportedError
from hlo_tools.ir.attributes import DimLabels, Precision, Verbatim, WindowDim
from hlo_tools.ir.compression import Compression, compressions
from hlo_tools.ir.op import Op, always_printed, attributes, opcode
from hlo_tools.ir.ops.checks import (
    check_dimensions,
    check_kind,
    check_rank,
    check_result,
    check_same,
    check_size,
    shape_from,
    size_of,
    windowed_sizes,
)
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, braces, sizes_agree
from hlo_tools.ir.types import PRED, ElementType, Kind


@attributes
class DotLike(Op):
    """The result has the batch dimensions, then the left operand's free ones, then the right's."""

    _: KW_ONLY
    lhs_batch_dims: tuple[int, ...] = ()
    lhs_contracting_dims: tuple[int, ...] = always_printed(default=(), kw_only=True)
    rhs_batch_dims: tuple[int, ...] = ()
    rhs_contracting_dims: tuple[int, ...] = always_printed(default=(), kw_only=True)

    def _result_sizes(
        self, lhs: ArrayShape, rhs: ArrayShape, rhs_group_dims: tuple[int, ...] = ()
    ) -> list[tuple[int, bool]]:
        check_dimensions(
            lhs, lhs.rank, lhs_batch_dims=self.lhs_batch_dims, lhs_contracting_dims=self.lhs_contracting_dims
        )
        check_dimensions(
            rhs,
            rhs.rank,
            rhs_batch_dims=self.rhs_batch_dims,
            rhs_contracting_dims=self.rhs_contracting_dims,
            rhs_group_dims=rhs_group_dims,
        )
        _check_pairs("batch", lhs, self.lhs_batch_dims, rhs, self.rhs_batch_dims)
        _check_pairs("contracting", lhs, self.lhs_contracting_dims, rhs, self.rhs_contracting_dims)
        lhs_used = self.lhs_batch_dims + self.lhs_contracting_dims
        rhs_used = self.rhs_batch_dims + self.rhs_contracting_dims + rhs_group_dims
        return [
            *(size_of(lhs, d) for d in self.lhs_batch_dims),
            *(size_of(lhs, d) for d in range(lhs.rank) if d not in lhs_used),
            *(size_of(rhs, d) for d in range(rhs.rank) if d not in rhs_used),
        ]

    def check(self, result: ArrayShape, *operands: ArrayShape) -> None:
        _check_product(result, self.infer(*operands))


@opcode("dot")
class Dot(DotLike):
    _: KW_ONLY
    operand_precision: tuple[Precision, ...] = ()
    algorithm: Verbatim | None = None

    def infer(self, lhs: ArrayShape, rhs: ArrayShape) -> ArrayShape:
        _check_precision(self.operand_precision, 2)
        if str(self.algorithm or "unset") != "unset" and set(self.operand_precision) - {Precision.DEFAULT}:
            precisions = braces(precision.value for precision in self.operand_precision)
            problem = f"algorithm={self.algorithm} decides the precision, but operand_precision={precisions}"
            raise ShapeError(problem, attribute="operand_precision")
        return shape_from(_wider_type(lhs, rhs), self._result_sizes(lhs, rhs))


@opcode("dot-general")
class DotGeneral(DotLike):
    """A dot of compressed operands. Those after the first two hold sparsity indices, block scales and zero points."""

    _: KW_ONLY
    operand_precision: tuple[Precision, ...] = ()
    algorithm: Verbatim | None = None
    sparsity_config: Verbatim | None = None
    block_scaling_config: Verbatim | None = None

    def compressions(self, operands: Sequence[ArrayShape]) -> list[Compression]:
        """The forms of the first two operands. Raises UnsupportedError if one has no known meaning."""
        return compressions(self.block_scaling_config, self.sparsity_config, operands)

    def infer(self, lhs: ArrayShape, rhs: ArrayShape, *extra: ArrayShape) -> ArrayShape:
        if (sizes := self._dense_result_sizes(lhs, rhs, *extra)) is None:
            raise ShapeError("the sizes of its sparse operand are not known, so the result shape must be written")
        return shape_from(_wider_type(lhs, rhs), sizes)

    def check(self, result: ArrayShape, *operands: ArrayShape) -> None:
        if len(operands) < 2:
            raise ShapeError(f"it takes 2 or more operands, but has {len(operands)}")
        if (sizes := self._dense_result_sizes(*operands)) is not None:
            _check_product(result, shape_from(result.type, sizes))

    def _dense_result_sizes(
        self, lhs: ArrayShape, rhs: ArrayShape, *extra: ArrayShape
    ) -> list[tuple[int, bool]] | None:
        _check_precision(self.operand_precision, 2 + len(extra))
        try:
            left, right = self.compressions([lhs, rhs, *extra])
        except UnsupportedError:  # it may be valid, so only a run refuses it
            return self._result_sizes(lhs, rhs) if self.sparsity_config is None else None
        return self._result_sizes(left.dense(lhs), right.dense(rhs))


class CompressedDot(DotGeneral):
    """The same under the opcode `dot`. It is no `Dot`, since all that takes one expects two dense operands."""

    opcode = "dot"


@opcode("ragged-dot")
class RaggedDot(DotLike):
    """A dot in which one dimension of the left operand is cut into groups, whose sizes the third operand gives."""

    _: KW_ONLY
    lhs_ragged_dims: tuple[int, ...] = always_printed(default=(), kw_only=True)
    rhs_group_dims: tuple[int, ...] = ()
    operand_precision: tuple[Precision, ...] = ()

    def infer(self, lhs: ArrayShape, rhs: ArrayShape, groups: ArrayShape) -> ArrayShape:
        _check_precision(self.operand_precision, 2)
        sizes = self._result_sizes(lhs, rhs, self.rhs_group_dims)
        check_kind("the group sizes", groups, Kind.INTEGER)
        check_rank("the group sizes", groups, least=1)
        check_dimensions(lhs, lhs.rank, lhs_ragged_dims=self.lhs_ragged_dims)
        if len(self.lhs_ragged_dims) != 1:
            problem = f"lhs_ragged_dims={braces(self.lhs_ragged_dims)} must name exactly one dimension"
            raise ShapeError(problem, attribute="lhs_ragged_dims")
        (ragged,) = self.lhs_ragged_dims
        is_free = ragged not in self.lhs_batch_dims + self.lhs_contracting_dims
        if len(self.rhs_group_dims) != is_free:
            need = "one group dimension" if is_free else "no group dimension"
            problem = f"ragged dimension {ragged} needs {need}, but rhs_group_dims={braces(self.rhs_group_dims)}"
            raise ShapeError(problem, attribute="rhs_group_dims")
        if is_free:
            check_size("the groups", rhs, self.rhs_group_dims[0], groups, groups.rank - 1, "rhs_group_dims")
        elif ragged in self.lhs_contracting_dims:
            sizes.insert(0, size_of(groups, groups.rank - 1))
        if groups.rank > 1:
            outer = [lhs.dims[d] for d in self._outside(ragged, lhs.rank)]
            check_same("the group sizes", groups, groups.with_dims([*outer, groups.dims[-1]]))
        return shape_from(_wider_type(lhs, rhs), sizes)

    def _outside(self, ragged: int, rank: int) -> tuple[int, ...]:
        """The left dimensions along which the group sizes may vary: batches, and those of its own kind before it."""
        order = self.lhs_batch_dims + self.lhs_contracting_dims
        if ragged not in order:
            order = self.lhs_batch_dims + tuple(d for d in range(rank) if d not in order)
        return order[: order.index(ragged)]


@opcode("scaled-dot")
class ScaledDot(DotLike):
    """A dot whose operands are first multiplied by scales, one for each block of elements."""

    _: KW_ONLY
    operand_precision: tuple[Precision, ...] = ()
    algorithm: Verbatim | None = None

    def infer(self, lhs: ArrayShape, rhs: ArrayShape, lhs_scale: ArrayShape, rhs_scale: ArrayShape) -> ArrayShape:
        for x, scale in ((lhs, lhs_scale), (rhs, rhs_scale)):
            blocks = zip(x.dims, scale.dims, strict=False)
            if scale.rank and (scale.rank != x.rank or any(size % count if count else size for size, count in blocks)):
                raise ShapeError(f"the scales, {scale}, do not cut {x} into equal blocks")
        return shape_from(_wider_type(lhs, rhs), self._result_sizes(lhs, rhs))


@opcode("convolution")
class Convolution(Op):
    """Operands after the input and the kernel hold sparsity indices, block scales and zero points."""

    _: KW_ONLY
    window: tuple[WindowDim, ...] = ()
    dim_labels: DimLabels
    feature_group_count: int = 1
    batch_group_count: int = 1
    convolution_kind: Verbatim | None = None
    operand_precision: tuple[Precision, ...] = ()
    algorithm: Verbatim | None = None
    sparsity_config: Verbatim | None = None
    block_scaling_config: Verbatim | None = None

    @property
    def is_compressed(self) -> bool:
        return self.sparsity_config is not None or self.block_scaling_config is not None

    def infer(self, x: ArrayShape, kernel: ArrayShape, *sparsity: Shape) -> ArrayShape:
        if sparsity and not self.is_compressed:
            raise ShapeError(f"without sparsity_config it takes 2 operands, but has {2 + len(sparsity)}")
        labels = self.dim_labels
        _check_precision(self.operand_precision, 2 + len(sparsity))
        self._check_labels(x, kernel)
        self._check_groups(x, kernel)
        for w, d in zip(self.window, labels.kernel_spatial, strict=True):
            if not sizes_agree(w.size, kernel.dims[d]):
                raise ShapeError(
                    f"the window's size {w.size} is not that of dimension {d} of {kernel}", attribute="window"
                )
        places = windowed_sizes(self.window, (size_of(x, d) for d in labels.input_spatial))
        sizes = dict(zip(labels.output_spatial, places, strict=True))
        batch, dynamic = size_of(x, labels.input_batch)
        sizes[labels.output_batch] = batch // self.batch_group_count, dynamic  # floors, so an unbounded size stays so
        sizes[labels.output_feature] = size_of(kernel, labels.kernel_output)
        return shape_from(_wider_type(x, kernel), (sizes[d] for d in range(x.rank)))

    def check(self, result: ArrayShape, x: ArrayShape, kernel: ArrayShape, *sparsity: Shape) -> None:
        _check_product(result, self.infer(x, kernel, *sparsity))

    def _check_labels(self, x: ArrayShape, kernel: ArrayShape) -> None:
        labels, rank = self.dim_labels, len(self.window) + 2
        for what, shape in (("input", x), ("kernel", kernel)):
            if shape.rank != rank:
                raise ShapeError(
                    f"a window of {rank - 2} dimensions needs rank {rank}, but the {what} is {shape}",
                    attribute="window",
                )
        for what, dimensions in (
            ("input", (labels.input_batch, labels.input_feature, *labels.input_spatial)),
            ("kernel", (labels.kernel_input, labels.kernel_output, *labels.kernel_spatial)),
            ("output", (labels.output_batch, labels.output_feature, *labels.output_spatial)),
        ):
            if sorted(dimensions) != list(range(rank)):
                problem = f"the labels name dimensions {braces(dimensions)} of the {what}, which has rank {rank}"
                raise ShapeError(problem, attribute="dim_labels")

    def _check_groups(self, x: ArrayShape, kernel: ArrayShape) -> None:
        labels, feature_groups, batch_groups = self.dim_labels, self.feature_group_count, self.batch_group_count
        features, outputs = x.dims[labels.input_feature], kernel.dims[labels.kernel_output]
        for name, count, what, size in (
            ("feature_group_count", feature_groups, "input features", features),
            ("feature_group_count", feature_groups, "output features", outputs),
            ("batch_group_count", batch_groups, "batches", x.dims[labels.input_batch]),
            ("batch_group_count", batch_groups, "output features", outputs),
        ):
            if count < 1 or (size % count and size != UNBOUNDED):
                raise ShapeError(f"{name}={count} does not divide the {size} {what}", attribute=name)
        if feature_groups > 1 and batch_groups > 1:
            counts = f"feature_group_count={feature_groups} and batch_group_count={batch_groups}"
            raise ShapeError(f"{counts} cannot both exceed 1", attribute="batch_group_count")
        taken = kernel.dims[labels.kernel_input]
        if self.sparsity_config is None and not sizes_agree(features // feature_groups, taken):
            problem = (
                f"{x} has {features // feature_groups} features in each group, but the kernel, {kernel}, takes {taken}"
            )
            raise ShapeError(problem, attribute="dim_labels")


def _check_pairs(role: str, lhs: ArrayShape, left: Sequence[int], rhs: ArrayShape, right: Sequence[int]) -> None:
    if len(left) != len(right):
        lists = f"lhs_{role}_dims={braces(left)} and rhs_{role}_dims={braces(right)}"
        raise ShapeError(f"{lists} differ in length", attribute=f"lhs_{role}_dims")
    for i, j in zip(left, right, strict=True):
        check_size(f"the {role} dimensions", lhs, i, rhs, j, f"lhs_{role}_dims")


def _check_precision(precisions: Sequence[Precision], operands: int) -> None:
    if len(precisions) not in (0, 2, operands):
        problem = f"operand_precision needs {operands} entries, but has {len(precisions)}"
        raise ShapeError(problem, attribute="operand_precision")


def _check_product(result: ArrayShape, inferred: Shape) -> None:
    """The written result chooses the element type."""
    assert isinstance(inferred, ArrayShape)
    check_result(result, inferred.with_type(result.type))


def _wider_type(lhs: ArrayShape, rhs: ArrayShape) -> ElementType:
    """The operands' types may differ. The result then has, unless it says otherwise, the one of greater range."""

    def reach(type: ElementType) -> tuple[int, ...]:
        format = type.real.format
        return type.is_complex, format.exponent_bits if format else 0, type is not PRED, type.bits, type.is_signed

    return max(lhs.type, rhs.type, key=reach)
