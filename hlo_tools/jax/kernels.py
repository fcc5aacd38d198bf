"""Legalization: leaving only what XLA:CPU can emit, after passes that may build anything.

XLA has done all its lowering by the time it hands a module over, and on a form that it never builds itself, such as a
`gather` in a fusion without simplified indices, its emitters may end the process.
"""

from __future__ import annotations

from hlo_tools.analysis.call_graph import instructions_under, owns_callees
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FusionKind, Ordering
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import BF16, ElementType
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer, run_pipeline
from hlo_tools.passes.expand import math_functions
from hlo_tools.passes.rewriting import Rules

# Each comes before those that remove what it builds.
_LOWERING = (
    "defuser",
    "convert-async-to-sync",
    "domain-remover",
    "single-device-collective-remover",
    "rooted-collective-expander",
    "shuffle-expander",
    "batchnorm_expander",
    "ragged_dot_rewriter",
    "scaled-dot-rewriter",
    "scan_expander",
    "rng-expander",
    "rng-bit-generator-expander",
    "stochastic_convert_decomposer",
    "cholesky_expander",
    "triangular_solve_expander",
    "topk-decomposer",
    "select_and_scatter_expander",
    "scatter_expander",
    "map-inline",
    "element-loop-expander",
    "math-function-expander",
    "fma-expander",
    "mulhi-expander",
    "bitcast_dtypes_expander",
    "comparison-expander",
    "gather_simplifier",
    "logistic-expander",
    "contraction-type-expander",
    "operand_upcaster",
    "dot_decomposer",
    "float-normalization-bf16",
)
_FUSIBLE = (
    ops.Bitcast,
    ops.Broadcast,
    ops.Concatenate,
    ops.Constant,
    ops.Convert,
    ops.Copy,
    ops.DynamicSlice,
    ops.Iota,
    ops.Pad,
    ops.Parameter,
    ops.Reshape,
    ops.Reverse,
    ops.Slice,
    ops.Transpose,
)
# Each jaxlib emits some of these, for some types. One that a pass builds is kept only if XLA has used that form itself.
_DOUBTFUL = frozenset({*math_functions.OPCODES, ops.Fma.opcode, ops.Mulhi.opcode})
_UNFUSIBLE = (ops.BitcastConvert, ops.Logistic, ops.Map, ops.StochasticConvert)  # elementwise, but yet to be lowered
_PART_RULES = Rules(forced=True)


@_PART_RULES.rule(ops.Real, ops.Imag)
def part_of_real(instr: Instruction, b: Builder) -> Instruction | None:
    """real(x) -> x and imag(x) -> 0, unless x is complex"""
    if (x := instr.operands[0]).array.type.is_complex:
        return None
    return x if isinstance(instr.op, ops.Real) else b.zeros(instr.array)


class Legalizer(Observer):
    """Remembers what XLA made, so as to lower only what is new."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._ops = {instr: instr.op for instr in module.instructions()}
        self._forms = {_form(instr) for instr in self._ops if instr.opcode in _DOUBTFUL}
        self._versions = {computation: computation.version for computation in module.computations()}
        self._changed: set[Computation] = set()
        self._fused: set[Computation] = set()

    def changed(self) -> set[Computation]:
        """The computations that are not as XLA made them, and all their callers."""
        found: set[Computation] = set()
        for computation in self._module.computations():
            if self._versions.get(computation) != computation.version or not found.isdisjoint(computation.callees()):
                found.add(computation)
        return found

    def lower(self, options: Options) -> None:
        self._changed = self.changed()
        self._fused = {x.op.calls for x in self._module.instructions() if isinstance(x.op, ops.Fusion)}
        run_pipeline(self._module, _LOWERING, options, [self])
        for computation in self._module.computations():
            _PART_RULES.apply(computation, lambda rule, instr, _=None: self.before_rewrite(rule, instr))
        changed = self.changed()
        for instr in self._module.instructions():
            if (self._is_new(instr) or not changed.isdisjoint(instr.op.callees)) and (lack := _lack(instr)):
                raise UnsupportedError(f"the installed passes leave {instr.name}, but XLA cannot emit {lack}")

    def before_rewrite(self, rule: str, instr: Instruction) -> bool:
        if isinstance(instr.op, ops.Fusion):
            return instr.op.calls in self._changed and not self._is_plain_loop(instr.op)
        return self._is_new(instr) and (instr.opcode not in _DOUBTFUL or self._is_doubtful(instr))

    def _is_doubtful(self, instr: Instruction) -> bool:
        return instr.opcode in _DOUBTFUL and _form(instr) not in self._forms

    def _is_plain_loop(self, fusion: ops.Fusion) -> bool:
        return fusion.kind is FusionKind.LOOP and all(_is_fusible(x) and not self._is_doubtful(x) for x in fusion.calls)

    def _is_new(self, instr: Instruction) -> bool:
        return instr.parent not in self._fused and self._ops.get(instr) is not instr.op


def _lack(instr: Instruction) -> str | None:
    """What no expander removes, and XLA would get wrong or crash on. Other things it refuses by itself."""
    op = instr.op
    if isinstance(op, ops.Dot | ops.Convolution) and any(x.array.type is not instr.array.type for x in instr.operands):
        return f"a {op.opcode} that narrows its operands"
    if (isinstance(op, ops.Reduce) and not op.dimensions) or (isinstance(op, ops.ReduceWindow) and not op.window):
        return f"a {op.opcode} over no dimensions"
    inner = [] if owns_callees(op) else list(instructions_under(op.callees))
    if isinstance(op, ops.Sort) and any(isinstance(x.op, ops.Reduce | ops.ReduceWindow) for x in inner):
        return "a reduction inside a sort's comparator"
    if any(isinstance(x.op, ops.While | ops.Conditional) for x in inner):
        return f"control flow inside a {op.opcode}"
    return None


def _form(instr: Instruction) -> tuple[str, ElementType]:
    return instr.opcode, instr.array.type


def _is_fusible(instr: Instruction) -> bool:
    if isinstance(instr.op, _FUSIBLE):
        return True
    if isinstance(instr.op, ops.Compare) and instr.op.type in (Ordering.TOTALORDER, Ordering.WEAKORDER):
        return False
    is_elementwise = bool(instr.op.traits & Trait.ELEMENTWISE) and not isinstance(instr.op, _UNFUSIBLE)
    return is_elementwise and all(x.array.type is not BF16 for x in instr.operands)
