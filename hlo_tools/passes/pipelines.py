"""The table of passes: all that a compiling platform runs, in order, and the constraints on that order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlo_tools.errors import InternalError
from hlo_tools.passes.registry import Pipeline, register

# From any valid module to scheduled fusions, copies, control flow and host calls.
PIPELINE = (
    "small-linear-algebra-marker",
    "c-call-layout-expander",
    "lapack-call-marker",
    "prepare-for-codegen",
    "cse",  # inlining repeats much, and the passes below take longer over it than this one does
    "convolution-layout-assignment",
    "while-loop-constant-sinking",
    "while-loop-invariant-code-motion",
    "while_loop_unroller{min_elements=4096}",  # on smaller arrays it costs more to compile than it saves
    "simplification",
    "while-loop-sparse-accumulation",
    "while-loop-double-buffering",
    "contraction-type-expander",
    "convolution-dilation-remover",
    "convolution-layout-assignment{keep_layouts=true}",  # for those that were made or changed since
    "constant-weight-packing",
    "while-loop-weight-packing",
    "tree_reduction_rewriter",
    "broadcast-operand-transposer",
    "fusion",
    "hlo-memory-scheduler",
    "copy-insertion",
)
# These suit the caches and the kernels of a CPU, and no other device.
_CPU_ONLY = ("weight-packing", "double-buffering", "-marker", "-transposer", "convolution-layout-assignment")
_PORTABLE = tuple(spec for spec in PIPELINE if not spec.partition("{")[0].endswith(_CPU_ONLY))
_PADDING_AT = _PORTABLE.index("tree_reduction_rewriter")
DEVICE_PIPELINE = tuple("fusion{generates_ffts=false}" if spec == "fusion" else spec for spec in _PORTABLE)
GPU_PIPELINE = (*_PORTABLE[:_PADDING_AT], "gemm-row-padder", *_PORTABLE[_PADDING_AT:])
PARTITIONER = ("sharding-propagation", "spmd-partitioning")  # these come first for a sharded module
COMBINER = "all-reduce-combiner{threshold_bytes=1048576}"  # and then this under JAX, whose gradients are many arrays

# No option switches these off.
REQUIRED = frozenset(
    {"c-call-layout-expander", "prepare-for-codegen", "contraction-type-expander"}
    | {"fusion", "hlo-memory-scheduler", "copy-insertion"}
)

PREPARE = Pipeline(
    "prepare-for-codegen",
    (
        # Undo an earlier compilation.
        "hlo-descheduler",
        "control-dep-remover{keep_effects_ordered=true}",
        "dce",
        "layout-remover",
        "defuser",
        # A device does one thing at a time.
        "convert-async-to-sync",
        "sharding-remover",
        "single-device-collective-remover",
        "topk-custom-call-rewriter",
        "conditional-to-select",
        "call-inliner",
        "dynamic-index-splitter",
        "batchnorm_expander",
        "dynamic_padder",
        "call-inliner",
        # These need static shapes, and some make calls.
        "all-reduce-expander",
        "shuffle-expander",
        "weak-order-expander",
        "ragged_dot_rewriter",
        "scaled-dot-rewriter",
        "scan_expander",
        "map-inline",
        "element-loop-expander",
        "rng-expander",
        "rng-bit-generator-expander",
        "stochastic_convert_decomposer",
        "bitcast_dtypes_expander",
        "call-inliner",
        "tuple-simplifier",
        "zero_sized_hlo_elimination",
        "dce",
        "flatten-call-graph",
    ),
    "Undo an earlier compilation, and rewrite each composite op in terms of plain ones.",
    repeats=False,
)
SIMPLIFICATION = Pipeline(
    "simplification",
    (
        "dce",
        "algsimp",
        "constant_folding",
        "cse",
        "simplify-sorts",
        "while-loop-constant-sinking",
        "simplify-while-loops",
        "simplify-conditional",
    ),
    "Repeat the exact simplifiers and clean-ups until none of them changes anything.",
)
register(PREPARE)
register(SIMPLIFICATION)

# Each row: two passes, in the order in which their first runs must come, and why.
ORDER = (
    ("sharding-propagation", "spmd-partitioning", "each instruction is split by its own sharding"),
    ("spmd-partitioning", "sharding-remover", "the shardings are dropped once they have been used"),
    ("spmd-partitioning", "c-call-layout-expander", "a call is split along its logical dimensions"),
    ("small-linear-algebra-marker", "c-call-layout-expander", "a marked call is not given to jaxlib's LAPACK"),
    ("c-call-layout-expander", "lapack-call-marker", "under JAX, jaxlib's LAPACK comes first"),
    ("c-call-layout-expander", "layout-remover", "jaxlib's LAPACK writes its results by their layouts"),
    ("layout-remover", "defuser", "a bitcast in a fusion is read by the layouts written there"),
    ("convert-async-to-sync", "all-reduce-expander", "only synchronous reductions are expanded"),
    ("conditional-to-select", "call-inliner", "each branch becomes a call"),
    ("dynamic_padder", "all-reduce-expander", "the expanders need static shapes"),
    ("dynamic_padder", "shuffle-expander", "the expanders need static shapes"),
    ("dynamic_padder", "scan_expander", "the expanders need static shapes"),
    ("map-inline", "element-loop-expander", "only the maps that cannot be inlined become loops"),
    ("flatten-call-graph", "while-loop-constant-sinking", "a loop's body is edited only if it has one caller"),
    ("while-loop-constant-sinking", "while-loop-invariant-code-motion", "hoisting asks which state takes no memory"),
    ("algsimp", "constant-weight-packing", "folding would undo the packing of a convolution's kernel"),
    ("convolution-layout-assignment", "algsimp", "algsimp makes a dot of a pointwise convolution that is not direct"),
    ("algsimp", "while-loop-weight-packing", "algsimp would fold the panels' transpose back into the dot"),
    ("contraction-type-expander", "fusion", "the conversions that it adds are fused into packing"),
    ("algsimp", "broadcast-operand-transposer", "it needs the reshapes between broadcasts to be gone"),
    ("tree_reduction_rewriter", "fusion", "each level of a split reduction is a kernel"),
    ("fusion", "hlo-memory-scheduler", "it orders kernels, not the instructions inside them"),
    ("hlo-memory-scheduler", "copy-insertion", "the order decides which values are still needed at an update"),
)


def check_order(specs: Iterable[str]) -> None:
    """Raise InternalError if the passes break a row of ORDER. A row binds only where both of its passes run."""
    names = list(flattened(specs))
    for earlier, later, reason in ORDER:
        if earlier in names and later in names and names.index(earlier) > names.index(later):
            raise InternalError(f"the pass {earlier} must run before {later}: {reason}")


def flattened(specs: Iterable[str]) -> Iterator[str]:
    """The names of the passes, with this file's pipelines opened up."""
    nested = {pipeline.name: pipeline.specs for pipeline in (PREPARE, SIMPLIFICATION)}
    for name in (spec.partition("{")[0] for spec in specs):
        yield from flattened(nested[name]) if name in nested else [name]
