"""The attributes that belong to each operation, so that one from a newer producer is never dropped unseen.

MLIR calls them inherent. The others are discardable: they have a dialect's prefix, and do not change the meaning.

Unknown discardable ones are dropped. So are names that start with `_`, importers' notes such as `xla_shape`, and
unknown attributes outside `<{...}>` on a call that stays a custom call.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hlo_tools.errors import nearest_hint
from hlo_tools.formats.stablehlo.attributes import struct
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.syntax import Operation

_GROUPS = "channel_handle replica_groups"
_WINDOW = "window_dimensions window_strides padding"
_CONVOLUTION = """
    batch_group_count dimension_numbers feature_group_count lhs_dilation precision_config rhs_dilation window_reversal
    window_strides
"""
_BROADCASTING = """
    add and atan2 compare complex divide maximum minimum multiply next_after or polygamma power remainder select
    shift_left shift_right_arithmetic shift_right_logical subtract xor zeta
"""
BROADCASTING = _BROADCASTING.split()
_MATH = "cbrt cosine exp2 exponential exponential_minus_one log log2 log_plus_one logistic rsqrt sine sqrt tan tanh"

# Those that the rules read, by the names of the operations without their dialects.
_READ = {
    "all_gather": f"{_GROUPS} all_gather_dim use_global_device_ids",
    "all_reduce": f"{_GROUPS} use_global_device_ids",
    "all_to_all": f"{_GROUPS} concat_dimension split_count split_dimension",
    "async_start": "called_computation",
    "batch_norm_grad batch_norm_inference batch_norm_training": "epsilon feature_index",
    "broadcast": "broadcast_sizes",
    "broadcast_compare compare": "compare_type comparison_direction",
    "broadcast_in_dim dynamic_broadcast_in_dim": "broadcast_dimensions",
    " ".join(f"broadcast_{name}" for name in BROADCASTING): "broadcast_dimensions",
    "cholesky": "lower",
    "collective_broadcast": f"{_GROUPS} has_dynamic_root",
    "collective_permute": "channel_handle source_target_pairs",
    "collective_reduce": f"{_GROUPS} has_dynamic_root use_global_device_ids",
    "composite": "composite_attributes decomposition name version",
    "concatenate get_dimension_size set_dimension_size": "dimension",
    "constant constant_like": "value",
    "convolution": f"{_CONVOLUTION} padding",
    "cross-replica-sum": "replica_groups",
    "custom_call": """
        api_version backend_config call_target_name called_computations custom_call_schedule error_message
        has_side_effect indices_of_shape_operands is_stable operand_layouts output_operand_aliases result_layouts
        rng_algorithm
    """,
    "dot": "precision_config",
    "dot_general": "algorithm block_scaling_config dot_dimension_numbers precision_config sparsity_config",
    "dynamic_conv": f"{_CONVOLUTION} padding",
    "dynamic_gather": "dimension_numbers indices_are_sorted",
    "dynamic_iota iota": "iota_dimension",
    "dynamic_slice": "slice_sizes",
    "einsum unary_einsum": "einsum_config",
    "fft": "fft_length fft_type",
    "gather": "dimension_numbers indices_are_sorted slice_sizes",
    "get_tuple_element": "index",
    "infeed": "infeed_config",
    "map reduce reverse": "dimensions",
    _MATH: "result_accuracy",
    "outfeed": "outfeed_config",
    "pad": "edge_padding_high edge_padding_low interior_padding",
    "ragged_dot": "precision_config ragged_dot_dimension_numbers",
    "recv send": "channel_handle channel_id is_host_transfer source_target_pairs",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reduce_scatter": f"{_GROUPS} scatter_dimension use_global_device_ids",
    "reduce_window": f"{_WINDOW} base_dilations window_dilations",
    "rng": "rng_distribution",
    "rng_bit_generator": "rng_algorithm",
    "scan": "dimension is_associative is_reverse operandSegmentSizes",
    "scatter": "indices_are_sorted scatter_dimension_numbers unique_indices",
    "select_and_scatter": _WINDOW,
    "slice": "limit_indices start_indices strides",
    "sort": "dimension is_stable",
    "top_k topk": "is_stable k largest",
    "torch_index_select": "batch_dims dim",
    "transpose": "permutation",
    "triangular_solve": "left_side lower transpose_a unit_diagonal",
    "xla.rng_get_and_update_state": "delta",
    # Shardy's have their dialect, as some share a name with others.
    "sdy.all_gather sdy.all_reduce sdy.all_slice sdy.all_to_all sdy.collective_permute": "out_sharding",
    "sdy.reduce_scatter": "out_sharding",
    "sdy.constant": "value",
    "sdy.manual_computation": "in_shardings manual_axes out_shardings",
    "sdy.named_computation": "name",
    "sdy.propagation_barrier": "allowed_direction",
    "sdy.replicated_to_unreduced sdy.sharded_to_unreduced": "out_sharding",
    "sdy.reshard sdy.sharding_constraint": "sharding",
    "sdy.sharding_group": "group_id",
}
# Those that are dropped, each with the reason why that changes no result.
HARMLESS = {
    ("async_start async_update async_done", "execution_thread"): "the computation runs at once, on the caller's thread",
    ("async_update async_done", "called_computation"): "the start names it too",
    ("copy", "cross_program_prefetch_index"): "it says only when a copy may start",
    ("custom_call", "kernel_name"): "a label for profiles",
    ("custom_call", "result_tilings"): "tiles are how a device stores an array, and values are logical",
    ("domain", "kind entry_metadata exit_metadata"): "they only keep shardings from spreading",
    ("dynamic_broadcast_in_dim", "known_expanding_dimensions known_nonexpanding_dimensions"): "the sizes tell",
    ("fusion", "fusion_kind output_operand_aliases"): "a fusion is read as a call",
    ("infeed", "layout"): "feeds carry logical values",
    ("scan", "resultSegmentSizes scan_dim_size"): "the operands and the types of the results tell",
    ("trace", "tag"): "a label for a log",
    ("sdy.all_gather", "gathering_axes"): "the shardings tell",
    ("sdy.all_reduce", "reduction_axes"): "the shardings tell",
    ("sdy.all_reduce sdy.reduce_scatter", "reduction_op"): "the operand's sharding tells",
    ("sdy.all_slice", "slicing_axes"): "the shardings tell",
    ("sdy.all_to_all", "params"): "the shardings tell",
    ("sdy.reduce_scatter", "reduce_scatter_axes"): "the shardings tell",
    ("sdy.replicated_to_unreduced sdy.sharded_to_unreduced", "axes"): "the shardings tell",
    ("sdy.data_flow_edge", "sharding"): "propagation finds it again",
    ("sdy.named_computation", "in_shardings out_shardings"): "propagation finds them again",
}
# XLA's and TensorFlow's importers put these on any operation, with no prefix: its old name, layouts and device.
_NOTES = frozenset(["device", "minor_to_major", "name", "result_layout", "source_layout", "xla_shape"])

_DOT = "lhs_batching_dimensions rhs_batching_dimensions lhs_contracting_dimensions rhs_contracting_dimensions"
# The fields of the attributes that have any. Convolutions and gathers use the same name.
_FIELDS = {
    "algorithm": """
        accumulation_type allow_imprecise_accumulation lhs_component_count lhs_precision_type num_primitive_operations
        rhs_component_count rhs_precision_type
    """,
    "channel_handle": "handle type",
    "dimension_numbers": """
        collapsed_slice_dims index_vector_dim offset_dims operand_batching_dims start_index_map
        start_indices_batching_dims input_batch_dimension input_feature_dimension input_spatial_dimensions
        kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions output_batch_dimension
        output_feature_dimension output_spatial_dimensions
    """,
    "dot_dimension_numbers": _DOT,
    "ragged_dot_dimension_numbers": f"{_DOT} dot_dimension_numbers lhs_ragged_dimensions rhs_group_dimensions",
    "result_accuracy": "atol mode rtol ulps",
    "scatter_dimension_numbers": """
        index_vector_dim input_batching_dims inserted_window_dims scatter_dims_to_operand_dims
        scatter_indices_batching_dims update_window_dims
    """,
}
FIELDS = {name: frozenset(fields.split()) for name, fields in _FIELDS.items()}

_KNOWN: dict[str, set[str]] = {}
for _operations, _attributes in (*_READ.items(), *HARMLESS):
    for _name in _operations.split():
        _KNOWN.setdefault(_name, set()).update(_attributes.split())


def known_attributes(rule_name: str) -> set[str]:
    dialect, _, short = rule_name.partition(".")
    return _KNOWN.get(rule_name if dialect == "sdy" else short, set())


def nearest_attribute(name: str, rule_name: str) -> str | None:
    attribute, _, field = name.partition(".")
    return nearest_hint(field, FIELDS[attribute]) if field else nearest_hint(name, known_attributes(rule_name))


def is_inherent(attribute: str) -> bool:
    return "." not in attribute and not attribute.startswith("_") and attribute not in _NOTES


def unknown_attributes(operation: Operation, rule_name: str) -> Iterator[tuple[str, Any]]:
    """The name and value of each. An unknown field of a known attribute is named `attribute.field`."""
    if not rule_name.startswith(("stablehlo.", "chlo.", "mhlo.", "sdy.")):
        return
    known = known_attributes(rule_name)
    for name, value in operation.attributes.items():
        if name not in known and is_inherent(name):
            yield name, value
        elif name in FIELDS and (isinstance(value, dict) or (isinstance(value, Token) and "=" in value.text)):
            fields = struct(name, value).values
            yield from ((f"{name}.{field}", fields[field]) for field in fields if field not in FIELDS[name])
