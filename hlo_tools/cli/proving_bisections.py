"""The reproducers and closing report of `hlo-bisect --prove`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hlo_tools import formats
from hlo_tools.cli import streams
from hlo_tools.cli.bisections import Bisections
from hlo_tools.cli.command import Status
from hlo_tools.cli.proofs import STATUSES, worst_outcome
from hlo_tools.debug.bisection.findings import Finding
from hlo_tools.debug.bisection.pipeline_proofs import licences
from hlo_tools.debug.bisection.proving import ProvedSteps, ProvingBisector
from hlo_tools.debug.bisection.step_proofs import StepProver
from hlo_tools.debug.differential.compare import Bounds
from hlo_tools.debug.reduction.reproducer import Reproducer, write_reproducer
from hlo_tools.formats.dump_folder import list_dump
from hlo_tools.formats.module_choice import choose_dumped
from hlo_tools.plugins.loading import plugin_flags
from hlo_tools.report.bisection import finding_json, finding_text
from hlo_tools.report.proofs import steps_data, steps_lines, steps_summary
from hlo_tools.report.terminal import printable

_WRONG_STEP = "wrong_step.hlo"


@dataclass(kw_only=True)
class ProvingBisections(Bisections):
    proof_seconds: float
    proofs: list[dict[str, Any]] = field(default_factory=list)  # one for each report

    def run_file(self, path: str, selection: formats.Selection) -> None:
        loaded, remarks = self._first_module(path, selection)
        only_chosen = self.passes is not None and not self.platform
        prover = self._prover(self._bounds)
        proved = prover.of_compiler(loaded.module, self._bisector(self._bounds).compiler, only_chosen)
        proved.finding.remarks[:0] = remarks
        self._add(proved, self._reproduce(prover, proved.finding, self._folder) if proved.refutation else None)

    def run_folder(self, path: str) -> None:
        prover = self._prover(Bounds(self.abs_error, self.rel_error, self._liberties("xla")))
        for dumped in choose_dumped(list_dump(path), self.module):
            proved = prover.of_dump(dumped)
            folder, reproducer = self._folder / dumped.title, None
            if proved.refutation and self.platform:
                reproducer = self._reproduce(prover, proved.finding, folder)
            elif proved.refutation:
                reproducer = self._write_both_sides(proved, folder)
            self._add(proved, reproducer)

    def finish(self, as_json: bool) -> Status:
        self._warn_of_remarks()
        outcome = worst_outcome(self.proofs)
        reports = list(zip(self.reports, self.proofs, strict=True))
        if as_json:
            modules = [finding_json(*report) | {"proof": proof} for report, proof in reports]
            worst = next(x for x in modules if x["proof"]["verdict"] == outcome.value)
            streams.write_json(worst | {"modules": modules})
        else:
            streams.write_texts(_text(*report, proof) for report, proof in reports)
        return STATUSES[outcome]

    def _prover(self, bounds: Bounds) -> ProvingBisector:
        is_lenient = self.accept_rounding or (self.abs_error, self.rel_error) != (None, None)
        steps = StepProver(self.proof_seconds, licences(self.options), bounds)
        return ProvingBisector(steps, bounds, self._seconds, self.options.without_dumps(), is_lenient, streams.say)

    def _add(self, proved: ProvedSteps, reproducer: Reproducer | None) -> None:
        self.reports.append((proved.finding, reproducer))
        self.proofs.append(steps_data(proved.proofs))

    def _reproduce(self, prover: ProvingBisector, finding: Finding, folder: Path) -> Reproducer:
        """A run does not show the sign of a zero, or what a later pass hides. The reproducer then asks for a proof."""
        assert finding.case is not None
        if prover.reduce(finding, self._bisector(prover.bounds)):
            return self._write(finding.reduced or finding.case, self._command(finding, prover.bounds), folder)
        given = {"platform": self.platform, "passes": self.passes}
        command = ["hlo-bisect", "--prove", "--reduce_seconds=0", *(f"--{k}={v}" for k, v in given.items() if v)]
        command += self.options.without_dumps().as_flags() + plugin_flags()
        return self._write_without_inputs(finding, folder, command)

    def _write_both_sides(self, proved: ProvedSteps, folder: Path) -> Reproducer:
        """With no compiler that has the fault, the reproducer is the modules before and after the step."""
        assert proved.refutation and proved.refutation.change
        wrong = folder.absolute() / _WRONG_STEP
        command = ["hlo-diff", "--prove", f"--second_hlo_text={wrong}", *plugin_flags()]
        reproducer = self._write_without_inputs(proved.finding, folder, command)
        streams.write(proved.refutation.change.wrong.to_text(), str(wrong))
        return reproducer

    def _write_without_inputs(self, finding: Finding, folder: Path, command: list[str]) -> Reproducer:
        case = finding.reduced or finding.case
        assert case is not None
        form = self.output_format
        return write_reproducer(case, folder, command, output_format=form, inputs_flag=False, warn=streams.warn)


def _text(finding: Finding, reproducer: Reproducer | None, proof: dict[str, Any]) -> str:
    heading = [finding_text(finding, reproducer), ""] if reproducer else []
    return "\n".join([*heading, *map(printable, [f"{finding.module}: {steps_summary(proof)}", *steps_lines(proof)])])
