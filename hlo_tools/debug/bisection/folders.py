"""Bisecting the per-pass dumps that XLA wrote. The last need not be wrong, so the search is linear."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hlo_tools import formats
from hlo_tools.debug.arguments import saved
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.bisection import constants
from hlo_tools.debug.bisection.divergence import diverging
from hlo_tools.debug.bisection.findings import Blame, CompilationStep, Finding, Skipped
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.debug.bisection.repair import repair_dump
from hlo_tools.debug.bisection.search import ModulePair
from hlo_tools.debug.differential.compare import Bounds, Mismatch, blind_spot
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.debug.reduction.editor import CaseEditor
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.formats.dump_folder import DumpedModule, DumpedStep
from hlo_tools.formats.dump_nesting import responsible_passes
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.platforms.platform import elided_constants

_SNAPSHOTS_USED = 4  # a training loop leaves one for each step


@dataclass
class FolderBisector:
    bounds: Bounds
    seconds: float
    inputs: Sequence[str] = ()
    progress: Callable[[str], None] = lambda _: None
    identities: tuple[str, ...] = ()  # the custom-call targets that only pass their operands on

    def bisect(self, dumped: DumpedModule) -> Finding:
        """With each set of recorded arguments, until one shows a fault."""
        remarks: list[str] = []
        for arguments, results in list(self._recorded(dumped, remarks)) or [(None, None)]:
            self.progress(f"interpreting the {len(dumped.steps)} steps of {dumped.title}")
            finding = _LinearSearch(self, dumped, arguments).run(results)
            if finding.blame.is_fault:
                break
        finding.remarks += remarks
        if not dumped.steps:
            finding.remarks.append("only snapshots were dumped; --xla_dump_hlo_pass_re=.* dumps the steps too")
        elif not finding.blame.is_fault and dumped.steps[-1].number is not None:
            finding.remarks.append(
                f"the dump ends early, at {dumped.steps[-1].label}; if XLA failed there, "
                f"hlo-bisect --platform=xla {dumped.steps[0].path} finds the pass"
            )
        return finding

    def _recorded(
        self, dumped: DumpedModule, remarks: list[str]
    ) -> Iterator[tuple[list[Array] | None, list[Array] | None]]:
        for path in [] if self.inputs else dumped.calls[:_SNAPSHOTS_USED]:
            try:
                snapshot = formats.load_all(path)[0]
            except HloError as error:
                remarks.append(f"the snapshot {path.name} is not used: {error.message}")
            else:
                yield snapshot.arguments, snapshot.results


class _LinearSearch:
    """One walk over the steps of a module. The first that can run sets the results for the rest."""

    def __init__(self, settings: FolderBisector, dumped: DumpedModule, arguments: list[Array] | None) -> None:
        self._settings, self._dumped, self._arguments = settings, dumped, arguments
        self._finding = Finding(dumped.title, Blame.INCONCLUSIVE)
        self._oracle: Oracle | None = None
        self._right: Module | None = None  # the last step that was right; its constants are known

    def run(self, recorded: list[Array] | None) -> Finding:
        finding = self._finding
        for dump, pass_name in zip(self._dumped.steps, responsible_passes(self._dumped.steps), strict=True):
            step = CompilationStep(dump.label, pass_name)
            try:
                module, mismatches = self._examine(dump)
            except HloError as error:
                finding.skipped.append(Skipped(step, error.message))
                finding.suspects.append(step)
                continue
            if mismatches:
                return self._blame(step, module, mismatches)
            self._right, finding.last_right, finding.suspects = module, step, []
        return self._conclude(recorded)

    def _examine(self, dump: DumpedStep) -> tuple[Module, list[Mismatch]]:
        module = formats.load(dump.path)
        repair_dump(module, self._right)
        guessed = bool(elided_constants(module)) and self._fill_constants(module, dump)
        constants.require_known(module)
        if self._oracle is None:
            self._start(module)
            return module, []
        outputs = self._oracle.outputs_of(module)
        if guessed and self._oracle.mismatches(outputs):
            raise UnsupportedError("the values of its elided constants are unknown")
        self._finding.steps_compared += 1
        return module, self._beyond_rounding(self._oracle, outputs, dump.label)

    def _beyond_rounding(self, oracle: Oracle, outputs: list[Array], label: str) -> list[Mismatch]:
        """XLA's passes reorder sums and keep excess precision, so a mismatch that rounding explains is no fault."""
        mismatches = oracle.mismatches(outputs)
        if not mismatches or not oracle.is_rounding(outputs):
            return mismatches
        if not self._finding.remarks:
            self._finding.remarks.append(f"the results are past the bounds at {label}, but rounding explains it")
        return []

    def _fill_constants(self, module: Module, dump: DumpedStep) -> bool:
        """Whether any value had to be guessed."""
        if dump.proto:
            with contextlib.suppress(HloError):
                constants.copy_by_name(module, formats.load(dump.proto))
        if self._right:
            constants.copy_by_name(module, self._right)
        if not elided_constants(module):
            return False
        if self._right:
            constants.guess_by_folding(module, self._right)
        elif self._dumped.stablehlo:
            source = formats.load(self._dumped.stablehlo)
            constants.guess_by_order(module, source)
            self._start(source)  # so that there is something to check the guess against
        return True

    def _start(self, module: Module) -> None:
        verify(module)
        options = Options(identity_custom_calls=self._settings.identities)
        devices = Devices.of(module, options)
        if self._settings.inputs:
            arguments = saved.load_arguments(self._settings.inputs, module)
        else:
            arguments = devices.fake_arguments(FakeData(module)) if self._arguments is None else self._arguments
        case = Case.of(module, devices.real_arguments(arguments), options)
        self._oracle = Oracle(case, self._settings.bounds, self._settings.seconds, options)

    def _blame(self, step: CompilationStep, module: Module, mismatches: list[Mismatch]) -> Finding:
        assert self._oracle is not None
        finding = self._finding
        finding.blame, finding.step, finding.mismatches, finding.case = Blame.PASS, step, mismatches, self._oracle.case
        finding.divergence = diverging(ModulePair(self._right or finding.case.module, module), self._oracle)
        finding.wrong_dump = _wrong_part(module, mismatches[0].result, self._oracle)
        if step.pass_name is None:
            finding.remarks.append("to learn which pass it was, dump again with --xla_dump_hlo_pass_re=.*")
        return finding

    def _conclude(self, recorded: list[Array] | None) -> Finding:
        """No step is wrong. A snapshot also tells what the hardware made of the last one."""
        finding, oracle = self._finding, self._oracle
        if oracle and recorded is not None:
            finding.mismatches = self._beyond_rounding(
                oracle, recorded + oracle.expected[len(recorded) :], "the snapshot"
            )
        if oracle and finding.mismatches:
            finding.blame, finding.case = Blame.UNPLACED if finding.suspects else Blame.BACKEND, oracle.case
            return finding
        if oracle and (recorded is not None or (finding.steps_compared and not finding.suspects)):
            finding.blame = Blame.CLEAN
            finding.remarks += filter(None, [blind_spot(oracle.expected, oracle.bounds)])
        finding.suspects = []
        return finding


def _wrong_part(module: Module, position: int, oracle: Oracle) -> formats.Loaded:
    """Only what one wrong result depends on, and its right value. To reduce it further needs the compiler."""
    whole, results = (
        Case(module, oracle.case.arguments, oracle.case.grid, oracle.case.identities),
        oracle.expected[: len(module.entry.root.shape.arrays())],
    )
    if position < len(results) and oracle.has_same_devices(module):  # not an outfeed
        with contextlib.suppress(HloError):
            editor = CaseEditor(whole, oracle.seconds)
            editor.set_outputs([editor.outputs()[position]])
            part = editor.finish()
            return formats.Loaded(part.module, list(part.arguments), [results[position]])
    return formats.Loaded(module, list(whole.arguments), results)
