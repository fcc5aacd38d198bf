"""The parts of XLA's protobuf messages that we read and write, and the classes made from them at run time.

A field is written `name=number:type`, and its type is int64 if left out. `*` after the type marks a repeated field,
and `?` one whose presence shows even when it holds zero. `unknown_fields` says what becomes of those not listed.
"""

from __future__ import annotations

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from hlo_tools.formats.primitive_types import PRIMITIVE_TYPES
from hlo_tools.ir.unknowns import NEWER

Message = Any  # the classes exist only at run time
Fields = dict[str, Any]  # a message to be: constructors take these, nested, with enum values by name

_MESSAGES = {
    # What files hold.
    "HloProto": "hlo_module=1:HloModuleProto",
    "HloSnapshot": "hlo=1:HloProto arguments=2:LiteralProto* result=3:LiteralProto execution_platform=4:string",
    "HloUnoptimizedSnapshot": "hlo_module=1:HloModuleProto partitions=2:HloInputs* version=3:int32",
    "HloInputs": "arguments=1:LiteralProto* arguments_descriptors=2:LiteralDescriptor*",
    "LiteralDescriptor": "version=1:int32 argument_size_bytes=2:uint64",
    "RunHloModuleLiterals": "iterations=1:RunHloModuleIterationLiterals*",
    "RunHloModuleIterationLiterals": "arguments=2:LiteralProto* result=3:LiteralProto reference_result=4:LiteralProto",
    # Modules. The last two fields are our own: XLA keeps those flags beside the proto, and skips them in binary.
    "HloModuleProto": """name=1:string entry_computation_name=2:string computations=3:HloComputationProto*
        host_program_shape=4:ProgramShapeProto id=5 entry_computation_id=6 schedule=7:Schedule
        input_output_alias=8:Aliases device_assignment=15:DeviceAssignment stack_frame_index=17:StackFrameIndex
        buffer_donor=18:Donors frontend_attributes=19:FrontendAttributes original_value_recovery_table=20:RecoveryTable
        payloads=22:bytes* backend_config=25:bytes
        allow_spmd_sharding_propagation_to_parameters=100001:bool*
        allow_spmd_sharding_propagation_to_output=100002:bool*""",
    "HloComputationProto": """name=1:string instructions=2:HloInstructionProto* program_shape=4:ProgramShapeProto
        id=5 root_id=6 is_fusion_computation=7:bool execution_thread=8:string backend_config=9:bytes""",
    "ProgramShapeProto": "parameters=1:ShapeProto* result=2:ShapeProto parameter_names=3:string*",
    "Schedule": "sequences=1:ScheduleEntry*",  # a map is a list of entries, which keeps our output in a fixed order
    "ScheduleEntry": "key=1:int64? value=2:InstructionSequence",
    "InstructionSequence": "instruction_ids=1:int64*",
    "Aliases": "entries=1:Alias*",
    "Alias": "output_shape_index=1:int64* parameter_number=2 parameter_shape_index=3:int64* kind=4:AliasKind",
    "Donors": "entries=1:Donor*",
    "Donor": "parameter_number=1 parameter_shape_index=2:int64*",
    "DeviceAssignment": "replica_count=1:int32 computation_count=2:int32 computation_devices=3:ComputationDevice*",
    "ComputationDevice": "replica_device_ids=1:int64*",
    "StackFrameIndex": """file_names=1:string* function_names=2:string* file_locations=3:FileLocation*
        stack_frames=4:StackFrame*""",
    "FileLocation": """file_name_id=1:int32 function_name_id=2:int32 line=3:int32 column=4:int32 end_line=5:int32
        end_column=6:int32""",
    "StackFrame": "file_location_id=1:int32 parent_frame_id=2:int32",
    "RecoveryTable": "entries=1:Recovery*",
    "Recovery": """old_original_array=1:OriginalArray new_original_array=2:OriginalArray
        recovery_module=3:HloModuleProto""",
    # Shapes and values.
    "ShapeProto": """element_type=2:PrimitiveType dimensions=3:int64* tuple_shapes=4:ShapeProto* layout=5:LayoutProto
        is_dynamic_dimension=6:bool*""",
    "LayoutProto": """minor_to_major=1:int64* tiles=6:Tile* element_size_in_bits=7 memory_space=8
        dim_level_types=9:DimLevelType* physical_shape=10:ShapeProto index_primitive_type=11:PrimitiveType
        pointer_primitive_type=12:PrimitiveType dim_unique=13:bool* dim_ordered=14:bool*
        dynamic_shape_metadata_prefix_bytes=15 tail_padding_alignment_in_elements=16 split_configs=17:SplitConfig*""",
    "Tile": "dimensions=1:int64*",
    "SplitConfig": "dimension=1 split_indices=2:int64*",
    "LiteralProto": """shape=1:ShapeProto preds=2:bool* u8s=3:bytes s32s=4:int32* s64s=5:int64* u32s=6:uint32*
        u64s=7:uint64* f32s=8:float* f64s=9:double* tuple_literals=10:LiteralProto* f16s=11:bytes c64s=12:float*
        bf16s=13:bytes s8s=15:bytes u16s=16:bytes s16s=17:bytes c128s=18:double* f8e5m2s=19:bytes f8e4m3fns=20:bytes
        s4s=21:bytes u4s=22:bytes f8e4m3b11fnuzs=23:bytes f8e5m2fnuzs=24:bytes f8e4m3fnuzs=25:bytes s2s=26:bytes
        u2s=27:bytes f8e4m3s=28:bytes f8e3m4s=29:bytes s1s=30:bytes u1s=31:bytes f4e2m1fns=32:bytes
        f8e8m0fnus=33:bytes dynamic_sizes=34:int32* f6e3m2fns=35:bytes f6e2m3fns=36:bytes f8e5m3fnus=37:bytes""",
    # Not XLA's: the lists of a LiteralProto whose encoding is just their elements' bytes, seen as those bytes.
    "PackedLiteral": "preds=2:bytes f32s=8:bytes f64s=9:bytes c64s=12:bytes c128s=18:bytes",
    # Instructions. The last field is our own, and reaches no file: it carries unknown fields to and from text.
    "HloInstructionProto": """name=1:string opcode=2:string shape=3:ShapeProto metadata=7:OpMetadata
        literal=8:LiteralProto parameter_number=9 fusion_kind=11:string tuple_index=13 dimensions=14:int64*
        window=15:Window convolution_dimension_numbers=16:ConvolutionDimensions slice_dimensions=17:SliceDimension*
        exponent_bits=18:int32 mantissa_bits=19:int32 dynamic_slice_sizes=20:int64* padding_config=21:Padding
        outfeed_config=22:bytes distribution=23:RandomDistribution epsilon=24:float feature_index=25 channel_id=26
        infeed_config=27:bytes custom_call_target=28:string outfeed_shape=29:ShapeProto
        dot_dimension_numbers=30:DotDimensions fft_type=31:FftType fft_length=32:int64*
        gather_dimension_numbers=33:GatherDimensions gather_slice_sizes=34:int64* id=35 operand_ids=36:int64*
        control_predecessor_ids=37:int64* called_computation_ids=38:int64* sharding=40:OpSharding
        backend_config=43:bytes all_reduce_id=45 is_host_transfer=47:bool
        scatter_dimension_numbers=48:ScatterDimensions replica_groups=49:ReplicaGroup* feature_group_count=50
        precision_config=51:PrecisionConfig source_target_pairs=52:SourceTarget* domain_entry_sharding=54:OpSharding
        domain_exit_sharding=55:OpSharding constrain_layout=56:bool operand_shapes_with_layout=57:ShapeProto*
        batch_group_count=58 triangular_solve_options=59:TriangularSolveOptions is_stable=60:bool
        parameter_replication=61:ParameterReplication cholesky_options=62:CholeskyOptions
        comparison_direction=63:string custom_call_has_side_effect=65:bool delta=66 indices_are_sorted=67:bool
        frontend_attributes=68:FrontendAttributes unique_indices=69:bool rng_algorithm=70:RandomAlgorithm
        use_global_device_ids=71:bool comparison_type=72:string is_cross_program_prefetch=73:bool
        output_operand_aliasing=74:OperandAlias* padding_type=75:PaddingType custom_call_schedule=76:CustomCallSchedule
        custom_call_api_version=77:CustomCallApiVersion async_execution_thread=79:string
        cross_program_prefetch_index=80:int32? k=81 statistics_viz=82:Statistics largest=85:bool
        collective_device_list=87:ListedGroups original_value=88:OriginalValue is_composite=89:bool
        ragged_dot_dimension_numbers=90:RaggedDotDimensions result_accuracy=91:ResultAccuracy
        iota_collective_device_list=92:IotaGroups mesh_axes_replica_group_list=93:MeshGroups is_reverse=94:bool
        num_carries=95 is_associative=96:TriState conv_kind=97:ConvolutionKind sparsity_config=98:SparsityConfig
        backend_config_payload=99:Payload has_dynamic_root=100:bool block_scaling_config=101:BlockScalingConfig
        comparison_order=102:string shuffle_mode=103:ShuffleMode unknown_text=100001:string*""",
    "Window": "dimensions=1:WindowDimension*",
    "WindowDimension": """size=1 stride=2 padding_low=3 padding_high=4 window_dilation=5 base_dilation=6
        window_reversal=7:bool""",
    "ConvolutionDimensions": """kernel_input_feature_dimension=3 kernel_output_feature_dimension=4
        kernel_spatial_dimensions=6:int64* input_batch_dimension=7 input_feature_dimension=8 output_batch_dimension=9
        output_feature_dimension=10 input_spatial_dimensions=11:int64* output_spatial_dimensions=12:int64*""",
    "SliceDimension": "start=1 limit=2 stride=3",
    "Padding": "dimensions=1:PaddingDimension*",
    "PaddingDimension": "edge_padding_low=1 edge_padding_high=2 interior_padding=3",
    "DotDimensions": """lhs_contracting_dimensions=1:int64* rhs_contracting_dimensions=2:int64*
        lhs_batch_dimensions=3:int64* rhs_batch_dimensions=4:int64*""",
    "RaggedDotDimensions": """dot_dimension_numbers=1:DotDimensions lhs_ragged_dimensions=2:int64*
        rhs_group_dimensions=3:int64*""",
    "GatherDimensions": """offset_dims=1:int64* collapsed_slice_dims=2:int64* start_index_map=3:int64*
        index_vector_dim=4 operand_batching_dims=5:int64* start_indices_batching_dims=6:int64*""",
    "ScatterDimensions": """update_window_dims=1:int64* inserted_window_dims=2:int64*
        scatter_dims_to_operand_dims=3:int64* index_vector_dim=4 input_batching_dims=5:int64*
        scatter_indices_batching_dims=6:int64*""",
    "PrecisionConfig": "operand_precision=1:Precision* algorithm=2:Algorithm",
    "SourceTarget": "source=1 target=2",
    "TriangularSolveOptions": "left_side=1:bool lower=2:bool unit_diagonal=3:bool transpose_a=4:Transpose",
    "CholeskyOptions": "lower=1:bool",
    "OperandAlias": "output_shape_index=1:int64* operand_index=2 operand_shape_index=3:int64*",
    "ResultAccuracy": "mode=1:AccuracyMode? tolerance=2:Tolerance",
    "Tolerance": "atol=1:double rtol=2:double ulps=3",
    "SparsityConfig": "lhs=1:TensorSparsity rhs=2:TensorSparsity",
    "TensorSparsity": "num_non_zero=1 block_size=2 dimension=3 stride=4 idx=5:int32",
    "BlockScalingConfig": "lhs=1:TensorBlockScaling rhs=2:TensorBlockScaling",
    "TensorBlockScaling": """scale_idx=1:int32 zero_idx=2:int32? strides=3:int64* steps=4:int64* block_sizes=5:int64*
        scale_subdimensions=6:ScaleSubdimensions*""",
    "ScaleSubdimensions": "dimensions=1:int64*",
    "ShuffleMode": "rotate=1:Rotation",
    "Rotation": "shifts=1:int64*",
    # What any instruction may have.
    "OpMetadata": """op_type=1:string op_name=2:string source_file=3:string source_line=4:int32
        profile_type=5:ProfileType* deduplicated_name=12:string stack_frame_id=15:int32 scheduling_name=16:string
        source_end_line=17:int32 source_column=18:int32 source_end_column=19:int32 metadata_payload=20:Payload""",
    "Payload": "value=1:bytes? id=2:int64?",
    "FrontendAttributes": "map=1:FrontendAttribute*",
    "FrontendAttribute": "key=1:string? value=2:string?",
    "ParameterReplication": "replicated_at_leaf_buffers=1:bool*",
    "Statistics": "stat_index_to_visualize=1 statistics=2:Statistic*",
    "Statistic": "stat_name=1:string stat_val=2:double",
    "OriginalValue": "elements=1:OriginalElement* is_synthetic_call=2:bool call_hierarchy=3:string?",
    "OriginalElement": "shape_index=1:int64* original_array=2:OriginalArray",
    "OriginalArray": "instruction_name=1:string shape_index=2:int64*",
    # Devices.
    "OpSharding": """type=1:ShardingType tile_assignment_dimensions=3:int64* tile_assignment_devices=4:int64*
        tuple_shardings=5:OpSharding* replicate_on_last_tile_dim=6:bool metadata=7:OpMetadata*
        last_tile_dims=8:ShardingType* iota_reshape_dims=9:int64* iota_transpose_perm=10:int32* is_shard_group=11:bool
        shard_group_id=12 shard_group_type=13:ShardGroupType named_sharding=14:NamedSharding""",
    "NamedSharding": """mesh=2:Mesh dim_shardings=3:DimensionSharding* replicated_axes=4:AxisRef*
        unreduced_axes=5:AxisRef* metadata=6:OpMetadata* manual_axes=7:AxisRef* reduction_op=8:ReductionOp""",
    "DimensionSharding": "axes=1:AxisRef* is_closed=2:bool",
    "Mesh": "axes=1:MeshAxis* device_ids=2:int64* iota_transform=3:IotaTransform",
    "MeshAxis": "name=1:string size=2",
    "IotaTransform": "reshape_dims=1:int64* transpose_perm=2:int64*",
    "AxisRef": "mesh_axis_index=1 sub_axis_info=2:SubAxis",
    "SubAxis": "pre_size=1 size=2",
    "ReplicaGroup": "replica_ids=1:int64*",
    "ListedGroups": "replica_groups=1:ReplicaGroup*",
    "IotaGroups": """num_replica_groups=1 num_devices_per_group=2 iota_reshape_dims=3:int64*
        iota_transpose_perm=4:int32*""",
    "MeshGroups": "mesh=1:Mesh axes=2:AxisRef*",
}

# The names of each enum's values, from 0 up.
_ENUMS = {
    "PrimitiveType": " ".join(PRIMITIVE_TYPES),
    "DimLevelType": "DIM_DENSE DIM_COMPRESSED DIM_SINGLETON DIM_LOOSE_COMPRESSED",
    "AliasKind": "UNDEFINED_ALIAS MAY_ALIAS MUST_ALIAS",
    "RandomDistribution": "RNG_INVALID RNG_UNIFORM RNG_NORMAL",
    "RandomAlgorithm": "RNG_DEFAULT RNG_THREE_FRY RNG_PHILOX",
    "FftType": "FFT IFFT RFFT IRFFT",
    "PaddingType": "PADDING_INVALID PADDING_VALID PADDING_SAME",
    "CustomCallSchedule": "SCHEDULE_NONE SCHEDULE_LATEST SCHEDULE_EARLIEST",
    "CustomCallApiVersion": """API_VERSION_UNSPECIFIED API_VERSION_ORIGINAL API_VERSION_STATUS_RETURNING
        API_VERSION_STATUS_RETURNING_UNIFIED API_VERSION_TYPED_FFI""",
    "TriState": "TRI_STATE_UNSPECIFIED TRI_STATE_TRUE TRI_STATE_FALSE",
    "ConvolutionKind": "CONVOLUTION_KIND_UNSET CONVOLUTION_KIND_FPROP CONVOLUTION_KIND_DGRAD CONVOLUTION_KIND_WGRAD",
    "Precision": "DEFAULT HIGH HIGHEST",
    "Algorithm": """ALG_UNSET ALG_DOT_ANY_F8_ANY_F8_F32 ALG_DOT_ANY_F8_ANY_F8_F32_FAST_ACCUM ALG_DOT_F16_F16_F16
        ALG_DOT_F16_F16_F32 ALG_DOT_BF16_BF16_BF16 ALG_DOT_BF16_BF16_F32 ALG_DOT_BF16_BF16_F32_X3
        ALG_DOT_BF16_BF16_F32_X6 ALG_DOT_TF32_TF32_F32 ALG_DOT_TF32_TF32_F32_X3 ALG_DOT_F32_F32_F32
        ALG_DOT_F64_F64_F64 ALG_DOT_BF16_BF16_F32_X9 ALG_DOT_BF16_BF16_FP8X3 ALG_DOT_BF16_BF16_FP8X4""",
    "Transpose": "TRANSPOSE_INVALID NO_TRANSPOSE TRANSPOSE ADJOINT",
    "AccuracyMode": "DEFAULT HIGHEST",
    "ProfileType": "INVALID WINDOW FLAG INTEGER",
    "ShardingType": "REPLICATED MAXIMAL TUPLE OTHER MANUAL UNKNOWN UNREDUCED",
    "ShardGroupType": "AS LIKE",
    "ReductionOp": "SUM MAX MIN",
}
ENUMS = {name: tuple(values.split()) for name, values in _ENUMS.items()}

_FIELD = re.compile(r"(\w+)=(\d+)(?::(\w+)([*?]?))?")


def enum_name(enum: str, number: int) -> str:
    if not 0 <= number < len(ENUMS[enum]):
        raise ValueError(f"{number} is not a known {enum}; {NEWER}")
    return ENUMS[enum][number]


@cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"xla.{name}"))


@cache
def _pool() -> Any:
    """A pool of our own, so that another library's copy of XLA's schema cannot clash with this one."""
    file = descriptor_pb2.FileDescriptorProto(name="hlo_tools.proto", package="xla", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field in _FIELD.findall(fields):
            _add_field(message, *field)
    for name, values in ENUMS.items():  # each in a message of its own, since the names of values share their scope
        listed = [{"name": value, "number": number} for number, value in enumerate(values)]
        file.message_type.add(name=name).enum_type.add(name="Enum", value=listed)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def _add_field(message: Message, name: str, number: str, type: str, mark: str) -> None:
    field = message.field.add(name=name, number=int(number))
    field.label = field.LABEL_REPEATED if mark == "*" else field.LABEL_OPTIONAL
    if type in _MESSAGES:
        field.type, field.type_name = field.TYPE_MESSAGE, f".xla.{type}"
    elif type in ENUMS:
        field.type, field.type_name = field.TYPE_ENUM, f".xla.{type}.Enum"
    else:
        field.type = getattr(field, f"TYPE_{(type or 'int64').upper()}")
    if mark == "?":
        field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
        message.oneof_decl.add(name=f"_{name}")
