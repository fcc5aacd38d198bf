"""A platform whose author compiles whole modules, after expanders have removed the operations that it lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hlo_tools.errors import HloError, UnsupportedError, nearest_hint
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer
from hlo_tools.passes.expand import math_functions
from hlo_tools.passes.registry import Pass
from hlo_tools.platforms.compiled import CompiledPlatform
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.platform import Platform, Stage
from hlo_tools.runtime.feeds import Feeds

if TYPE_CHECKING:
    from hlo_tools.platforms.dumps.files import Dump

RunFunction = Callable[[list[Array]], list[Array]]
CompileFunction = Callable[[Module], RunFunction]

_GIVEN = frozenset(op.opcode for op in (ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement))

# Each expander, with the opcodes that it removes. These are part of prepare-for-codegen.
_PREPARING = {
    "batchnorm_expander": ("batch-norm-grad", "batch-norm-inference", "batch-norm-training"),
    "shuffle-expander": ("shuffle",),
    "ragged_dot_rewriter": ("ragged-dot",),
    "scaled-dot-rewriter": ("scaled-dot", "dot-general"),
    "scan_expander": ("scan",),
    "rng-expander": ("rng", "rng-get-and-update-state"),
    "rng-bit-generator-expander": ("rng-bit-generator",),
    "stochastic_convert_decomposer": ("stochastic-convert",),
}
# These follow it, each before those that remove what it builds.
_LOWERING = {
    "cse_barrier_expander": ("opt-barrier",),
    "cholesky_expander": ("cholesky",),
    "triangular_solve_expander": ("triangular-solve",),
    "topk-decomposer": ("topk",),
    "select_and_scatter_expander": ("select-and-scatter",),
    "convolution-group-converter": ("convolution",),
    "convolution-expander": ("convolution",),
    "reduce-window-expander": ("reduce-window",),
    "dot-expander": ("dot",),
    "scatter_expander": ("scatter",),
    "map-inline": ("map",),
    "element-loop-expander": ("map",),
    "reverse-expander": ("reverse",),
    "gather_expander{only_trivial=false}": ("gather",),
    "math-function-expander": math_functions.OPCODES,
    "fma-expander": ("fma",),
    "mulhi-expander": ("mulhi",),
    "logistic-expander": ("logistic",),
    "clamp-expander": ("clamp",),
}
EXPANDERS = {spec.partition("{")[0]: opcodes for spec, opcodes in (_PREPARING | _LOWERING).items()}
_PIPELINE = ("prepare-for-codegen", *_LOWERING, "call-inliner", "tuple-simplifier", "dce")


def module_platform(
    name: str,
    compile: CompileFunction,
    *,
    operations: Iterable[str] | None = None,
    passes: Sequence[str] = (),
    stages: Mapping[str, Callable[[Module], str]] | None = None,
) -> Platform:
    """Without `operations`, the module goes through `passes` alone."""

    def build(module: Module, options: Options) -> Executable:
        return _PluginExecutable(module, compile)

    def of_module(render: Callable[[Module], str]) -> Stage:
        return lambda module, options: render(module)

    shown = {stage: of_module(render) for stage, render in (stages or {}).items()}
    if operations is None:
        return Platform(name, build, tuple(passes), stages=shown)
    had = frozenset(operations)
    for unknown in sorted(had - OPCODES.keys()):
        hint = nearest_hint(unknown, OPCODES)
        raise HloError(f"platform {name} lists {unknown!r}, which is not an opcode", hint=hint)
    required = frozenset(spec.partition("{")[0] for spec in _PIPELINE)
    return _RestrictedPlatform(name, build, (*_PIPELINE, *passes), required, shown, operations=had | _GIVEN)


@dataclass(frozen=True)
class _RestrictedPlatform(CompiledPlatform):
    divides: Callable[[Module], bool] = lambda module: False  # it has one device
    operations: frozenset[str] = frozenset()

    def _optimize(self, module: Module, options: Options, observers: Sequence[Observer], dump: Dump | None) -> Module:
        present = {instr.op.opcode for instr in module.instructions()}
        module = super()._optimize(module, options, [*observers, _ExpansionFilter(self.operations)], dump)
        lacking = {x.op.opcode: x for x in module.instructions() if x.op.opcode not in self.operations}
        for opcode, instr in lacking.items():
            needed = opcode if opcode in present else f"{opcode}, which the expansion of this instruction needs"
            hint = f"this module needs these further operations: {', '.join(sorted(lacking))}"
            raise UnsupportedError(f"platform {self.name} has no {needed}", place=instr.place, hint=hint)
        return module


class _ExpansionFilter(Observer):
    """Stops the expanders from rewriting the operations that the platform has."""

    def __init__(self, operations: frozenset[str]) -> None:
        self._operations = operations
        self._kept: frozenset[str] = frozenset()

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        removed = EXPANDERS.get(pass_.name, ())
        self._kept = self._operations.intersection(removed)
        return not removed or len(self._kept) < len(removed)

    def before_rewrite(self, rule: str, instr: Instruction) -> bool:
        return instr.op.opcode not in self._kept


class _PluginExecutable(Executable):
    def __init__(self, module: Module, compile: CompileFunction) -> None:
        super().__init__(module)
        self._run = compile(module)

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        views = [arg.view() for arg in args]
        for view in views:
            view.flags.writeable = donate
        # A result may be an argument, or memory that the next run uses again, and the caller must own it.
        return [result.copy() for result in self._run(views)]
