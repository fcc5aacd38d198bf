"""Dots and convolutions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer.site import Site, Value, names, writes
from hlo_tools.formats.stablehlo_writer.syntax import boolean, bracketed, dictionary, fields, i64
from hlo_tools.ir import compression, ops
from hlo_tools.ir.attributes import Precision

_TYPE = r"(any_f8|bf16|tf32|f16|f32|f64)"
_ALGORITHM = re.compile(rf"dot_{_TYPE}_{_TYPE}_{_TYPE}(?:_x(\d))?(_fast_accum)?")


def _stated(precisions: Sequence[Precision]) -> list[str]:
    return [precision.name for precision in precisions] if set(precisions) - {Precision.DEFAULT} else []


def _precision_config(dialect: str, precisions: Sequence[Precision]) -> str | None:
    listed = [f"#{dialect}<precision {name}>" for name in _stated(precisions)]
    return bracketed(listed) if listed else None


def _algorithm(name: str) -> str:
    if not (found := _ALGORITHM.fullmatch(name)):
        raise UnsupportedError(f"algorithm={name} is unknown")
    lhs, rhs, sums = (type.replace("any_f8", "f8E5M2") for type in found.groups()[:3])  # the one that XLA picks
    inside = fields(
        lhs_precision_type=lhs,
        rhs_precision_type=rhs,
        accumulation_type=sums,
        lhs_component_count=1,
        rhs_component_count=1,
        num_primitive_operations=found[4] or 1,
        allow_imprecise_accumulation=boolean(bool(found[5])),
    )
    return f"<{inside}>"


@writes(ops.Dot, ops.DotGeneral, ops.CompressedDot)
def dot(op: ops.Dot | ops.DotGeneral, site: Site) -> list[Value]:
    clauses = [f"contracting_dims = {bracketed(op.lhs_contracting_dims)} x {bracketed(op.rhs_contracting_dims)}"]
    if op.lhs_batch_dims:
        clauses.insert(0, f"batching_dims = {bracketed(op.lhs_batch_dims)} x {bracketed(op.rhs_batch_dims)}")
    if precisions := _stated(op.operand_precision[:2]):
        clauses.append(f"precision = {bracketed(precisions)}")
    if op.algorithm and op.algorithm != "unset":
        clauses.append(f"algorithm = {_algorithm(op.algorithm)}")
    if isinstance(op, ops.Dot):
        return site.pretty("dot_general", *clauses)
    scaled = compression.read_config(op.block_scaling_config, compression.SCALING_FIELDS)
    sparse = compression.read_config(op.sparsity_config, compression.SPARSITY_FIELDS)
    if any("scale_subdimensions" in side for side in scaled.values()):
        raise UnsupportedError("StableHLO's block scales have no scale_subdimensions")
    if any(side.get("num_non_zero") != 1 or "idx" not in side for side in sparse.values()):
        raise UnsupportedError("StableHLO has sparse operands only with sparsity=1xN and an idx")
    configs = {"block_scaling_config": scaled, "sparsity_config": sparse}
    attributes = {name: f"#stablehlo.{name}<{_sides(config)}>" for name, config in configs.items() if config}
    extra = [f"[{names(site.operands[2:])}]"] if site.operands[2:] else []
    head = f"stablehlo.dot_general {', '.join([names(site.operands[:2]), *extra, *clauses])}"
    return site.custom(head, site.operands, attributes)


def _sides(config: compression.Config) -> str:
    def side_text(side: dict[str, Any]) -> str:
        return fields(**{name: x if isinstance(x, int) else tuple(x) for name, x in side.items()})

    return fields(**{name: f"<{side_text(side)}>" for name, side in config.items()})


@writes(ops.RaggedDot)
def ragged_dot(op: ops.RaggedDot, site: Site) -> list[Value]:
    lhs, _, groups = (x.array for x in site.instr.operands)
    if groups.rank > 1 and (lhs.dynamic or groups.dynamic):
        raise UnsupportedError("chlo.ragged_dot takes batches of groups only with static shapes")
    numbers = fields(
        lhs_batching_dimensions=op.lhs_batch_dims,
        rhs_batching_dimensions=op.rhs_batch_dims,
        lhs_contracting_dimensions=op.lhs_contracting_dims,
        rhs_contracting_dimensions=op.rhs_contracting_dims,
        lhs_ragged_dimensions=op.lhs_ragged_dims,
        rhs_group_dimensions=op.rhs_group_dims,
    )
    properties = {
        "ragged_dot_dimension_numbers": f"#chlo.ragged_dot<{numbers}>",
        "precision_config": _precision_config("chlo", op.operand_precision),
    }
    return site.custom(f'"chlo.ragged_dot"({names(site.operands)}) <{dictionary(properties)}>', site.operands)


@writes(ops.Convolution)
def convolution(op: ops.Convolution, site: Site) -> list[Value]:
    if op.is_compressed:
        raise UnsupportedError("StableHLO's convolution has no sparse or block-scaled operands")
    if op.convolution_kind is not None or (op.algorithm or "unset") != "unset":
        site.lose("the kind and algorithm of convolutions")
    labels = op.dim_labels
    x = _labels(labels.input_spatial, b=labels.input_batch, f=labels.input_feature)
    kernel = _labels(labels.kernel_spatial, i=labels.kernel_input, o=labels.kernel_output)
    result = _labels(labels.output_spatial, b=labels.output_batch, f=labels.output_feature)
    window = fields(
        stride=tuple(w.stride for w in op.window),
        pad=tuple(bracketed([w.low, w.high]) for w in op.window),
        lhs_dilate=tuple(w.lhs_dilate for w in op.window),
        rhs_dilate=tuple(w.rhs_dilate for w in op.window),
        reverse=tuple(boolean(w.reversal) for w in op.window),
    )
    attributes = {
        "batch_group_count": i64(op.batch_group_count),
        "feature_group_count": i64(op.feature_group_count),
        "precision_config": _precision_config("stablehlo", op.operand_precision),
    }
    head = f"stablehlo.convolution({names(site.operands)}) dim_numbers = {x}x{kernel}->{result}, window = {{{window}}}"
    return site.custom(head, site.operands, attributes)


def _labels(spatial: Sequence[int], **roles: int) -> str:
    """[b, 0, 1, f]"""
    labels = {d: str(n) for n, d in enumerate(spatial)} | {d: letter for letter, d in roles.items()}
    return bracketed(labels[d] for d in sorted(labels))
