"""The known attributes that belong to no opcode, in the order in which XLA prints them."""

HEADER_ATTRIBUTES = (
    "is_scheduled",
    "input_output_alias",
    "buffer_donor",
    "alias_passthrough_params",
    "entry_computation_layout",
    "allow_spmd_sharding_propagation_to_parameters",
    "allow_spmd_sharding_propagation_to_output",
    "replica_count",
    "num_partitions",
    "frontend_attributes",
    "origin_recovery_table",
    "debug_attributes",
    "backend_config",
)
COMPUTATION_ATTRIBUTES = ("execution_thread", "backend_config")
INSTRUCTION_ATTRIBUTES = (
    "parameter_replication",
    "sharding",
    "frontend_attributes",
    "control-predecessors",
    "statistics",
    "origin",
    "metadata",
    "backend_config",
)
