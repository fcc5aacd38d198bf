"""What a differential run showed: its mismatches and values as text, and all of it as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hlo_tools.debug.differential.compare import Element, Mismatch
from hlo_tools.debug.differential.run import Comparison, DifferentialRun, Execution, Verdict
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Signature, braces
from hlo_tools.report.literals import literal_text, number_json, number_text

if TYPE_CHECKING:
    from rich.table import Table

    from hlo_tools.debug.differential.rounding import Rounding
    from hlo_tools.debug.measuring.measurements import Measurements
    from hlo_tools.debug.nans.findings import NanFinding

_ARRAYS_SHOWN = 10
_REMARK_WIDTH = 100
_EXPLAINED = "rounding explains the difference"
_BLOWN_UP = "the fake arguments blow up"


@dataclass
class Outcome:
    """How it went with one module, or with one instruction of it. It keeps no arrays."""

    file: str
    module: str | None = None  # its number and name, if the file holds several
    instruction: str | None = None
    call: int | None = None  # of a snapshot among others of its module, from 1
    verdict: Verdict = Verdict.RAN
    error: str | None = None
    iterations: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    finding: str = ""  # a few words on the worst iteration
    log: str = ""  # all that was said about it
    measurements: Measurements | None = None

    @property
    def name(self) -> str:
        call = f"(call {self.call})" if self.call else None
        return " ".join(filter(None, (self.file, self.module, self.instruction and f"%{self.instruction}", call)))

    @property
    def remark(self) -> str:
        """One line that goes with the verdict."""
        if self.error is None:
            return self.finding
        lines = self.error.splitlines()
        return next((line.partition("error: ")[2] for line in lines if "error: " in line), lines[0])

    def add(self, module: Module, run: DifferentialRun) -> None:
        if run.verdict > self.verdict or (run.verdict is self.verdict and self.finding in ("", _EXPLAINED, _BLOWN_UP)):
            self.verdict, self.finding = run.verdict, _finding_text(run)
        self.iterations.append(_run_json(module, run))

    def as_json(self) -> dict[str, Any]:
        shown = {key: value for key, value in vars(self).items() if key not in ("finding", "log", "measurements")}
        if self.measurements:
            from hlo_tools.report.measurements import measurements_json

            shown |= measurements_json(self.measurements)
        return shown | {"verdict": self.verdict.name.lower(), "remark": self.remark}


def outcomes_table(outcomes: Sequence[Outcome]) -> Table:
    from hlo_tools.report.tables import table

    rows = [(x.name, x.verdict.name, f"{x.seconds:.2f}", _clipped(x.remark)) for x in outcomes]
    return table(("Module", "Status", "Seconds", "Remark"), rows, numeric=["Seconds"])


def _clipped(text: str) -> str:
    return text if len(text) <= _REMARK_WIDTH else f"{text[: _REMARK_WIDTH - 1]}…"


def _finding_text(run: DifferentialRun) -> str:
    assessed = [comparison.rounding.get(x.result) for comparison in run.comparisons for x in comparison.mismatches]
    if run.nans and run.verdict is Verdict.NOT_FINITE:
        return f"{run.nans[0].origin.value} from %{run.nans[0].origin.instr.name}"
    if any(x and x.is_suspect for x in assessed):
        return "rounding does not explain the difference"
    if not all(assessed):
        return "the results differ"
    if assessed:
        return _BLOWN_UP if any(x and x.blown_up_at for x in assessed) else _EXPLAINED
    return next((warning.partition(";")[0] for warning in run.warnings), "")


def timing_text(x: Execution) -> str:
    compiled = f"compiled in {x.compile_seconds:.3f} s, " if x.compile_seconds else ""
    return f"{x.platform}: {compiled}ran in {x.run_seconds * 1000:.3f} ms"


def mismatch_text(module: Module, platform: str, comparison: Comparison) -> str:
    """The count and the worst elements of each array that differs, in the words of XLA's report."""
    paths = [index for index, leaf in module.entry.root.shape.leaves() if isinstance(leaf, ArrayShape)]
    mismatches, lines = comparison.mismatches, []
    for x in mismatches[:_ARRAYS_SHOWN]:
        if not x.count:
            lines.append(f"Array {x.result} has shape {x.shape}, expected {x.expected_shape}")
            continue
        if comparison.of == "results":
            where = f"Array at shape index {braces(paths[x.result])}, " if paths[x.result] else ""
        else:
            where = f"Array {x.result}, "
        lines.append(
            f"{where}Mismatch count {x.count} ({x.count / x.size:.4%}) in shape {x.shape} ({x.size} elements), "
            f"abs bound {x.abs_bound:g}, rel bound {x.rel_bound:g}"
        )
        lines += ["Top relative error mismatches:", *map(_element_text, x.worst)]
        if rounding := comparison.rounding.get(x.result):
            lines += _rounding_lines(rounding, x.count, platform, comparison.against)
    if len(mismatches) > _ARRAYS_SHOWN:
        lines.append(f"{len(mismatches) - _ARRAYS_SHOWN} more array(s) differ; --json lists them all.")
    return "\n".join(lines)


def _rounding_lines(x: Rounding, count: int, test: str, expected: str) -> list[str]:
    nearer = {"test": f"{test} is nearer", "expected": f"{expected} is nearer", None: "neither is nearer"}[x.nearer]
    truth = "the result in f64" if x.is_wider else "the interpreter's result (no precision is wider)"
    spread = f"other roundings move these elements by up to {x.spread:.3g}"
    if not x.spread:
        spread = "no other rounding moves these elements" if x.unexplained else "they are finite in some roundings only"
    if x.overflows:
        spread = "the module overflows in its own types, and not in f64" if not x.spread else f"{spread}, or overflow"
    advice = "Suspect a bug."
    if x.blown_up_at:
        advice = f"But {_BLOWN_UP} on the way, first at %{x.blown_up_at}: try real ones, with --inputs."
    return [
        f"From {truth}, {test} is up to {x.test_error:.3g} away and {expected} up to {x.expected_error:.3g}: {nearer}.",
        f"Rounding does not explain {x.unexplained} of the {count} mismatches: {spread}. {advice}"
        if x.unexplained
        else f"Rounding explains the difference: {spread}.",
    ]


def _element_text(x: Element) -> str:
    actual, expected = number_text(x.actual), number_text(x.expected)
    errors = f"rel error {x.rel_error:.3g}, abs error {x.abs_error:.3g}"
    return f"  actual {actual}, expected {expected}, index {braces(x.index)}, {errors}"


def literals_text(signature: Signature, run: DifferentialRun) -> str:
    """The arguments and both results, under the headings that XLA's tool prints."""
    arguments = iter(run.arguments)
    parts = {f"Argument {i}": literal_text(x, arguments) for i, x in enumerate(signature.parameters)}
    for role, execution in (("test", run.test), ("reference", run.reference)):
        if execution:
            text = literal_text(signature.result, iter(execution.results))
            parts[f"Result with {role} runner HloRunner"] = text
    return "".join(f"\n** {heading} **\n{text}\n" for heading, text in parts.items())


def _run_json(module: Module, run: DifferentialRun) -> dict[str, Any]:
    return {
        "test": _timing_json(run.test),
        "reference": run.reference and _timing_json(run.reference),
        "warnings": run.warnings,
        "comparisons": [_comparison_json(comparison) for comparison in run.comparisons],
        "not_finite": run.nans and _nans_json(module, run.nans),
    }


def _nans_json(module: Module, findings: Sequence[NanFinding]) -> list[dict[str, Any]]:
    from hlo_tools.report.nans import finding_json

    return [finding_json(module, finding) for finding in findings]


def _timing_json(execution: Execution) -> dict[str, Any]:
    return {key: value for key, value in vars(execution).items() if key not in ("results", "outfeed")}


def _comparison_json(x: Comparison) -> dict[str, Any]:
    mismatches = [_mismatch_json(mismatch, x.rounding.get(mismatch.result)) for mismatch in x.mismatches]
    return {"against": x.against, "elements": x.elements, "mismatches": mismatches, "of": x.of}


def _mismatch_json(x: Mismatch, rounding: Rounding | None) -> dict[str, Any]:
    assessed = rounding and _fields_json(rounding) | {"nearer": rounding.nearer, "explains": not rounding.unexplained}
    return _fields_json(x) | {"worst": list(map(_fields_json, x.worst)), "rounding": assessed}


def _fields_json(x: object) -> dict[str, Any]:
    return {key: number_json(value) for key, value in vars(x).items()}
