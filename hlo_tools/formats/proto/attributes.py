"""Where each attribute of an op lives in HloInstructionProto, which has a field for every attribute of every opcode.

Most attributes are at a path of their own name, and their type says how they are stored. The tables hold the rest.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

from hlo_tools.formats.limits import MAX_RANK
from hlo_tools.formats.proto.annotations import decoded, encoded, number_text
from hlo_tools.formats.proto.literals import literal_message, read_literal
from hlo_tools.formats.proto.meshes import GROUP_FIELDS, groups_fields, read_groups
from hlo_tools.formats.proto.schema import ENUMS, Fields, Message, enum_name
from hlo_tools.formats.proto.shapes import read_shape, shape_message
from hlo_tools.formats.proto.shardings import read_sharding, sharding_fields
from hlo_tools.formats.text import shardings
from hlo_tools.formats.text.attributes import read_pairs
from hlo_tools.ir import attributes as values
from hlo_tools.ir import compression
from hlo_tools.ir.op import Field, Keyword, fields_of


class Codec(NamedTuple):
    """How one attribute is stored: its value from an instruction's message, and that message's fields from a value."""

    read: Callable[[Message], Any]
    fields: Callable[[Any], Fields]
    names: tuple[str, ...]  # the fields of the instruction's message that it reads


def _same(value: Any) -> Any:
    return value


def _at(path: str, read: Callable[[Any], Any] = _same, write: Callable[[Any], Any] = _same) -> Codec:
    get = attrgetter(path)

    def fields(value: Any) -> Fields:
        nested = write(value)
        for name in reversed(path.split(".")):
            nested = {name: nested}
        return dict(nested)

    return Codec(lambda message: read(get(message)), fields, (path.partition(".")[0],))


def _if_present(name: str, read: Callable[[Any], Any] = _same, write: Callable[[Any], Any] = _same) -> Codec:
    codec = _at(name, read, write)
    return codec._replace(read=lambda message: codec.read(message) if message.HasField(name) else None)


def _record(make: Callable[..., Any], names: str) -> tuple[Callable[[Message], Any], Callable[[Any], Fields]]:
    """A reader and a writer for a named tuple whose values are, in order, in the fields `names`."""
    listed = names.split()
    get = attrgetter(*listed)

    def read(message: Message) -> Any:
        return make(*(value if isinstance(value, int) else tuple(value) for value in get(message)))

    return read, lambda record: dict(zip(listed, record, strict=True))


def _records(path: str, make: Callable[..., Any], names: str) -> Codec:
    read, write = _record(make, names)
    return _at(path, lambda messages: tuple(map(read, messages)), lambda records: list(map(write, records)))


def _keyword(path: str, keywords: type[Keyword], enum: str) -> Codec:
    """One whose spelling in text is the name in an enum, but for the case of its letters."""
    by_name = {keyword.value.upper(): keyword for keyword in keywords}

    def read(number: int) -> Keyword:
        if (name := enum_name(enum, number)) not in by_name:
            raise ValueError(f"{path} is {name}")
        return by_name[name]

    return _at(path, read, lambda keyword: keyword.value.upper())


def _word(path: str, enum: str, *, prefix: str = "", default: int = 0) -> Codec:
    """An enum that the IR keeps as text. Those with a prefix are spelled without it, in lower case."""

    def read(number: int) -> str | None:
        name = enum_name(enum, number)
        return None if number == default else name.removeprefix(prefix).lower() if prefix else name

    return _at(path, read, lambda word: prefix + word.upper())


def _only(dimensions: Sequence[int]) -> int:
    if len(dimensions) != 1:
        raise ValueError(f"it needs one dimension, but has {len(dimensions)}")
    return dimensions[0]


def _read_precisions(numbers: Sequence[int]) -> tuple[values.Precision, ...]:
    return tuple(values.Precision[enum_name("Precision", number)] for number in numbers) if any(numbers) else ()


def _read_accuracy(accuracy: Message) -> str | None:
    if accuracy.HasField("tolerance"):
        bound = accuracy.tolerance
        return f"{{tolerance={{atol={number_text(bound.atol)},rtol={number_text(bound.rtol)},ulps={bound.ulps}}}}}"
    return f"{{mode={enum_name('AccuracyMode', accuracy.mode).lower()}}}" if accuracy.mode else None


def _accuracy_fields(text: str) -> Fields:
    given = dict(re.findall(r"(\w+)\s*=\s*([\w.+-]+)", text))
    if "mode" in given:
        return {"mode": given["mode"].upper()}
    return {"tolerance": {key: int(value) if key == "ulps" else float(value) for key, value in given.items()}}


def _read_compression(config: Message) -> compression.Config:
    def plain(name: str, value: Any) -> Any:
        if name == "scale_subdimensions":
            return [list(group.dimensions) for group in value]
        return value if isinstance(value, int) else list(value)

    sides = config.ListFields()
    return {side.name: {field.name: plain(field.name, x) for field, x in each.ListFields()} for side, each in sides}


def _block_scaling_fields(text: str) -> Fields:
    config = compression.read_config(text, compression.SCALING_FIELDS)
    for side in config.values():
        side["scale_subdimensions"] = [{"dimensions": group} for group in side.get("scale_subdimensions", ())]
    return config


def _type_fields(ordering: values.Ordering) -> Fields:
    """Only the newer field can say that the order is weak."""
    return {} if ordering is values.Ordering.WEAKORDER else {"comparison_type": ordering.value}


# XLA's text calls the users' side of a domain its entry, and its proto calls the operand's side so.
_DOMAIN_SIDES = {"entry": "domain_exit_sharding", "exit": "domain_entry_sharding"}


def _read_domain(instr: Message) -> str:
    sides = [
        f"{side}={read_sharding(getattr(instr, name)) if instr.HasField(name) else '{}'}"
        for side, name in _DOMAIN_SIDES.items()
    ]
    return f'{{kind="sharding", {", ".join(sides)}}}'


def _domain_fields(text: str) -> Fields:
    sides = [(_DOMAIN_SIDES[side], value) for side, value, _ in read_pairs(text) if side in _DOMAIN_SIDES]
    return {name: sharding_fields(shardings.read_sharding(value)) for name, value in sides}


def _read_constraints(instr: Message) -> Any:
    return tuple(map(read_shape, instr.operand_shapes_with_layout)) if instr.constrain_layout else None


def _constraints_fields(shapes: Any) -> Fields:
    return {"constrain_layout": True, "operand_shapes_with_layout": list(map(shape_message, shapes))}


def _read_slice_sizes(instr: Message) -> tuple[tuple[int, ...], ...]:
    """Those of a collective-permute are stored end to end. Each is as long as the rank of the data."""
    sizes, arrays = tuple(instr.dynamic_slice_sizes), read_shape(instr.shape).arrays()
    rank = max(arrays[0].rank if arrays else 0, 1)
    return tuple(sizes[start : start + rank] for start in range(0, len(sizes), rank))


def _read_prefetch(instr: Message) -> int | None:
    given = instr.HasField("cross_program_prefetch_index") or instr.is_cross_program_prefetch
    return instr.cross_program_prefetch_index if given else None


def _dot_numbers(path: str) -> dict[str, Codec]:
    parts = [f"{side}_{part}" for side in ("lhs", "rhs") for part in ("batch", "contracting")]
    return {f"{part}_dims": _at(f"{path}.{part}_dimensions", tuple) for part in parts}


def _inside(path: str, names: str, read: Callable[[Any], Any] = _same) -> dict[str, Codec]:
    return {name: _at(f"{path}.{name}", read) for name in names.split()}


def _constant(value: object) -> Codec:
    """For an attribute that XLA does not store."""
    return Codec(lambda _: value, lambda _: {}, ())


_WINDOW = "size stride padding_low padding_high base_dilation window_dilation window_reversal"
_LABELS = """input_batch_dimension input_feature_dimension input_spatial_dimensions kernel_input_feature_dimension
    kernel_output_feature_dimension kernel_spatial_dimensions output_batch_dimension output_feature_dimension
    output_spatial_dimensions"""
_read_labels, _labels_fields = _record(values.DimLabels, _LABELS)


def _checked_labels(message: Message) -> values.DimLabels:
    labels: values.DimLabels = _read_labels(message)
    if not all(0 <= d < MAX_RANK for label in labels for d in (label if isinstance(label, tuple) else [label])):
        raise ValueError("a dimension of the convolution is out of range")
    return labels


_BY_NAME: dict[str, Codec] = {
    **_dot_numbers("dot_dimension_numbers"),
    "algorithm": _word("precision_config.algorithm", "Algorithm", prefix="ALG_"),
    "api_version": _word("custom_call_api_version", "CustomCallApiVersion", default=1),
    "async_execution_thread": _at("async_execution_thread", lambda name: name or "main"),
    "batch_group_count": _at("batch_group_count", lambda count: count or 1),
    "block_scaling_config": _at(
        "block_scaling_config",
        lambda config: compression.scaling_text(_read_compression(config)),
        _block_scaling_fields,
    ),
    "channel_id": Codec(
        lambda m: m.channel_id or m.all_reduce_id or None,
        lambda id: {"channel_id": id},
        ("channel_id", "all_reduce_id"),
    ),
    "convolution_kind": _word("conv_kind", "ConvolutionKind", prefix="CONVOLUTION_KIND_"),
    "cross_program_prefetch_index": Codec(
        _read_prefetch,
        _at("cross_program_prefetch_index").fields,
        ("cross_program_prefetch_index", "is_cross_program_prefetch"),
    ),
    "dim_labels": _if_present("convolution_dimension_numbers", _checked_labels, _labels_fields),
    "direction": _at("comparison_direction", values.Direction, attrgetter("value")),
    "distribution": _keyword("distribution", values.Distribution, "RandomDistribution"),
    "domain": Codec(_read_domain, _domain_fields, tuple(_DOMAIN_SIDES.values())),
    "feature_group_count": _at("feature_group_count", lambda count: count or 1),
    "fft_type": _keyword("fft_type", values.FftType, "FftType"),
    "index": _at("tuple_index"),
    "infeed_config": _at("infeed_config", decoded, encoded),
    "inferred_dimension": _at("dimensions", lambda dims: dims[0] if dims and dims[0] >= 0 else None, lambda d: [d]),
    "iota_dimension": _at("dimensions", _only, lambda d: [d]),
    "is_associative": _at("is_associative", lambda state: state == ENUMS["TriState"].index("TRI_STATE_TRUE"), int),
    "kind": _at("fusion_kind", values.FusionKind, attrgetter("value")),
    "literal": _if_present("literal", read_literal, lambda literal: literal_message(literal, literal.shape)),
    "mode": _constant(None),
    "number": _at("parameter_number"),
    "operand_layout_constraints": Codec(
        _read_constraints, _constraints_fields, ("constrain_layout", "operand_shapes_with_layout")
    ),
    "operand_precision": _at("precision_config.operand_precision", _read_precisions, lambda ps: [p.name for p in ps]),
    "order": _at("comparison_order", lambda name: values.Order(name) if name else None, attrgetter("value")),
    "outfeed_config": _at("outfeed_config", decoded, encoded),
    "outfeed_shape": _if_present("outfeed_shape", read_shape, shape_message),
    "output_to_operand_aliasing": _records(
        "output_operand_aliasing", values.OperandAlias, "output_shape_index operand_index operand_shape_index"
    ),
    "padding": _records(
        "padding_config.dimensions", values.PadDim, "edge_padding_low edge_padding_high interior_padding"
    ),
    "padding_type": _word("padding_type", "PaddingType"),
    "replica_groups": Codec(read_groups, groups_fields, GROUP_FIELDS),
    "result_accuracy": _at("result_accuracy", _read_accuracy, _accuracy_fields),
    "schedule": _word("custom_call_schedule", "CustomCallSchedule"),
    "slice": _records("slice_dimensions", values.SliceDim, "start limit stride"),
    "slice_sizes": Codec(
        _read_slice_sizes, lambda lists: {"dynamic_slice_sizes": sum(lists, ())}, ("dynamic_slice_sizes",)
    ),
    "source_target_pairs": _records("source_target_pairs", lambda *pair: pair, "source target"),
    "sparsity_config": _at(
        "sparsity_config",
        lambda config: compression.sparsity_text(_read_compression(config)),
        partial(compression.read_config, known=compression.SPARSITY_FIELDS),
    ),
    "type": Codec(
        lambda m: values.Ordering(m.comparison_type) if m.comparison_type else None, _type_fields, ("comparison_type",)
    ),
    "window": _records("window.dimensions", values.WindowDim, _WINDOW),
}

_in_gather = partial(_inside, "gather_dimension_numbers")
_in_scatter = partial(_inside, "scatter_dimension_numbers")
_BY_OPCODE: dict[str, dict[str, Codec]] = {
    "cholesky": _inside("cholesky_options", "lower"),
    "gather": {
        **_in_gather("offset_dims collapsed_slice_dims start_index_map", tuple),
        **_in_gather("operand_batching_dims start_indices_batching_dims", tuple),
        **_in_gather("index_vector_dim"),
        "slice_sizes": _at("gather_slice_sizes", tuple),
    },
    "ragged-dot": {
        **_dot_numbers("ragged_dot_dimension_numbers.dot_dimension_numbers"),
        "lhs_ragged_dims": _at("ragged_dot_dimension_numbers.lhs_ragged_dimensions", tuple),
        "rhs_group_dims": _at("ragged_dot_dimension_numbers.rhs_group_dimensions", tuple),
    },
    "rng-bit-generator": {"algorithm": _keyword("rng_algorithm", values.RngAlgorithm, "RandomAlgorithm")},
    "scatter": {
        **_in_scatter("update_window_dims inserted_window_dims scatter_dims_to_operand_dims", tuple),
        **_in_scatter("input_batching_dims scatter_indices_batching_dims", tuple),
        **_in_scatter("index_vector_dim"),
    },
    "shuffle": {"mode": _constant(values.ShuffleMode.ROTATE), "shifts": _at("shuffle_mode.rotate.shifts", tuple)},
    # Older XLA knows only the stable kind and leaves the field unset. A stable top-k is also a valid unstable one.
    "topk": {"is_stable": _at("is_stable", lambda _: True)},
    "triangular-solve": {
        **_inside("triangular_solve_options", "left_side lower unit_diagonal"),
        "transpose_a": _keyword("triangular_solve_options.transpose_a", values.Transposition, "Transpose"),
    },
}


def _codec(opcode: str, field: Field) -> Codec:
    known = _BY_OPCODE.get(opcode, {}).get(field.name) or _BY_NAME.get(field.name)
    return known or _at(field.name, tuple if field.type == "tuple[int, ...]" else _same)


@cache
def codecs(op_class: Any) -> dict[str, Codec]:
    """By the name of the attribute. Callees are not among them."""
    fields = fields_of(op_class).values()
    return {field.name: _codec(op_class.opcode, field) for field in fields if field.name not in op_class.callee_fields}
