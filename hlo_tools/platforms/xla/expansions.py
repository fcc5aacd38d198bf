"""Expanding what the installed jaxlib lacks, and nothing else: XLA is the compiler under test.

On the CPU, jaxlib 0.10.2 lacks `sinh`, `cosh`, `asin`, `acos`, `asinh`, `acosh`, `atanh`, `exp2`, `log2`, `fma`,
`mulhi` and `order=WEAK`; 0.12.1 lacks `domain`, and `fma` of bf16 and f16. Both lack `shuffle`, `ragged-dot`,
`scaled-dot`, `collective-broadcast`, `collective-reduce`, `copy-start`, `async-start`, and some types of
`stochastic-convert` and `bitcast-convert`. Forms that crash its compiler are expanded without a probe.

Complex `exp2` and `log2` are only as good as XLA's `exponential` and `log`, and the angle of `exp2` is rounded first.
"""

from __future__ import annotations

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Ordering
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import PRED
from hlo_tools.options import Options
from hlo_tools.passes.driver import RewriteFilter, run_pipeline
from hlo_tools.passes.expand import math_functions
from hlo_tools.passes.inlining import drop_unused_computations
from hlo_tools.passes.library.expander import expansion_of
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.stablehlo.padding import pad_inside
from hlo_tools.platforms.xla import probes
from hlo_tools.platforms.xla.gpu_targets import Backend

# Each expander, with the opcodes of which some jaxlib lacks some form. It comes before those for what it builds.
_EXPANDERS = {
    "library-call-expander{strict=false}": ("custom-call",),
    "convert-async-to-sync": ("async-start", "copy-start"),
    "single-device-collective-remover": ("collective-broadcast", "collective-reduce", "ragged-all-to-all"),
    "rooted-collective-expander": ("collective-broadcast", "collective-reduce"),
    "domain-remover": ("domain",),
    "ragged_dot_rewriter": ("ragged-dot",),
    "scaled-dot-rewriter": ("scaled-dot", "dot-general"),
    "scan_expander": ("scan",),
    "shuffle-expander": ("shuffle",),
    "weak-order-expander": ("compare",),
    "math-function-expander": math_functions.OPCODES,
    "fma-expander": ("fma",),
    "mulhi-expander": ("mulhi",),
    "stochastic_convert_decomposer": ("stochastic-convert",),
    "bitcast_dtypes_expander": ("bitcast-convert",),
}
_SUSPECT_OPCODES = frozenset().union(*_EXPANDERS.values())


def expand_what_is_lacking(module: Module, backend: Backend) -> list[str]:
    """Edit the module, and give a remark that names what was expanded."""
    expanded: set[str] = set()

    def is_lacking(instr: Instruction) -> bool:
        return _is_suspect(instr) and probes.lacks(backend, instr)

    def allow_and_note(instr: Instruction) -> bool:
        if allowed := is_lacking(instr):
            expanded.add(_form(instr))
        return allowed

    if not (lacking := list(filter(is_lacking, module.instructions()))):
        return []
    if not all(map(has_static_shapes, lacking)):
        pad_inside(module)
    opcodes = set(map(_opcode, lacking))
    expanders = [name for name, its in _EXPANDERS.items() if opcodes.intersection(its)]
    run_pipeline(module, expanders, Options(), [RewriteFilter(allow_and_note)])
    drop_unused_computations(module)
    for instr in module.instructions():
        if probes.crashes(backend, instr):
            message = f"{instr.op.opcode} %{instr.name}: XLA lacks it on {backend}, and it has no expansion here"
            raise UnsupportedError(message, place=instr.place)
    names = ", ".join(sorted(expanded))
    remark = f"the installed jaxlib lacks these on {backend}, so XLA gets our expansion of each: {names}"
    return [remark] if names else []


def _is_suspect(instr: Instruction) -> bool:
    """Only these need a probe compilation."""
    match instr.op:
        case ops.CustomCall():
            return instr.op.custom_call_target.startswith("cpu_") and expansion_of(instr) is not None
        case ops.Compare():
            return instr.op.type is Ordering.WEAKORDER
        case ops.BitcastConvert():
            source, target = instr.operands[0].array.type, instr.array.type
            return source.bits != target.bits or PRED in (source, target) or target.is_complex
    return _opcode(instr) in _SUSPECT_OPCODES


def _opcode(instr: Instruction) -> str:
    """A `dot` of compressed operands counts as a `dot-general`."""
    return ops.DotGeneral.opcode if isinstance(instr.op, ops.DotGeneral) else str(instr.op.opcode)


def _form(instr: Instruction) -> str:
    match instr.op:
        case ops.CustomCall(custom_call_target=target):
            return target
        case ops.Compare():
            return "compare with order=WEAK"
        case ops.BitcastConvert() | ops.StochasticConvert():
            return f"{instr.op.opcode} from {instr.operands[0].array.type} to {instr.array.type}"
        case ops.MathFunction() | ops.Fma() | ops.Mulhi():
            return f"{instr.op.opcode} of {instr.array.type}"
    return _opcode(instr)
