"""The pipeline that leaves a module with only the ops that a code generator has to know."""

from hlo_tools.passes.registry import Pipeline, register

register(
    Pipeline(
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
)
