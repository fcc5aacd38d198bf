"""Running passes: noticing what they change, verifying it, repeating pipelines, and telling observers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hlo_tools.errors import HloError, InternalError
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.mixed_precision import make_converts_explicit
from hlo_tools.ir.module import Module
from hlo_tools.ir.verifier import Application, verify_edits
from hlo_tools.options import Options
from hlo_tools.passes.registry import Pass, Pipeline, Replacement, canonical, spellings
from hlo_tools.passes.specs import PassSpec, parse_specs

_MAX_ROUNDS = 25  # as in XLA; a module that is still changing then is as correct as after any other round

_Versions = dict[Computation, int]


class Observer:
    """Watches a pipeline. Dumps, timing and bisection override what they need."""

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        """False skips the pass, even one that is `required`."""
        return True

    def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
        """The module has been verified, and its names are unique."""

    def before_rewrite(self, rule: str, instr: Instruction) -> bool:
        """A rule of the running pass is about to replace `instr`. False leaves it as it is."""
        return True

    def before_replacement(self, rule: str, instr: Instruction, replacement: Replacement) -> None:
        """Follows `before_rewrite` if the rewrite will happen and is by a rule of a table, whose result is known."""


class RewriteFilter(Observer):
    """Lets the rules rewrite only the instructions that `allows` accepts."""

    def __init__(self, allows: Callable[[Instruction], bool]) -> None:
        self._allows = allows

    def before_rewrite(self, rule: str, instr: Instruction) -> bool:
        return self._allows(instr)


def run_pipeline(module: Module, specs: Iterable[str], options: Options, observers: Sequence[Observer] = ()) -> None:
    """Run the passes in order, editing `module` in place."""
    steps = parse_specs(specs)
    _verify_input(module)
    module.entry_layout = module.entry_layout or module.entry.signature  # passes may change the layouts that give it
    driver = _Driver(module, options, observers)
    changes = [driver.run(step, {}) for step in steps]
    if any(changes):
        module.name_uniquely()


def _verify_input(module: Module) -> None:
    """No pass is blamed for a fault of the input, and none sees mixed precision, which only this check fails on."""
    try:
        verify_edits(module)
    except HloError:
        make_converts_explicit(module)
        verify_edits(module)


class _Driver:
    def __init__(self, module: Module, options: Options, observers: Sequence[Observer]) -> None:
        self.module = module
        self.options = options
        self.observers = observers
        self.disabled = set(map(canonical, options.xla_disable_hlo_passes))  # may name passes that only XLA has
        self.valid: set[Application] = set()
        self.computations = module.computations()  # finding them takes a walk, so it is redone only after a change

    def run(self, step: PassSpec, settled: _Versions, disabled: bool = False) -> bool:
        """Whether the step changed anything. `settled` has the versions at which it last left each computation."""
        entry = step.entry
        is_named = bool(self.disabled) and not self.disabled.isdisjoint(spellings(entry))
        disabled |= self.options.xla_disable_all_hlo_passes or is_named
        if isinstance(entry, Pipeline):
            return self._run_all(entry, disabled)
        if disabled and not entry.required:
            return False
        if False in [observer.before_pass(entry, self.module) for observer in self.observers]:
            return False
        changed = self._apply(entry, step.arguments, settled)
        if changed:
            self._verify(entry)
        if changed and self.observers:
            self.module.name_uniquely()
        for observer in self.observers:
            observer.after_pass(entry, self.module, changed)
        return changed

    def _run_all(self, pipeline: Pipeline, disabled: bool) -> bool:
        steps = [(step, _Versions()) for step in parse_specs(pipeline.specs)]
        changed, idle = False, 0
        for step, settled in steps * (_MAX_ROUNDS if pipeline.repeats else 1):
            if self.run(step, settled, disabled):
                changed, idle = True, 0
            elif (idle := idle + 1) == len(steps):
                break
        return changed

    def _apply(self, pass_: Pass, arguments: dict[str, Any], settled: _Versions) -> bool:
        supplied = {"options": self.options, "permit": self._permit}
        keywords = arguments | {name: value for name, value in supplied.items() if pass_.takes(name)}
        before = self._state()
        if pass_.per_computation:
            for computation in self.computations:
                if settled.get(computation) != computation.version:
                    pass_.function(computation, **keywords)
                    settled[computation] = computation.version
        else:
            pass_.function(self.module, **keywords)
        if self._state() == before:
            return False
        self.computations = self.module.computations()
        return True

    def _state(self) -> tuple[object, ...]:
        """What differs after any edit. A computation comes or goes only by an edit to its caller or to the header."""
        header = vars(self.module) | {"listed": list(self.module.listed)}
        return header, [computation.version for computation in self.computations]

    def _permit(self, rule: str, instr: Instruction, replacement: Replacement | None = None) -> bool:
        if not self.observers:
            return True
        if False in [observer.before_rewrite(rule, instr) for observer in self.observers]:
            return False
        if replacement:
            for observer in self.observers:
                observer.before_replacement(rule, instr, replacement)
        return True

    def _verify(self, pass_: Pass) -> None:
        try:
            verify_edits(self.module, self.valid)
        except HloError as error:
            raise InternalError(f"the pass {pass_.name} broke the module, which is our bug: {error.message}") from error
