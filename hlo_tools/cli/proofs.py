"""What `hlo-diff --prove` and `hlo-opt --verify_passes=prove` do."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hlo_tools.cli import streams
from hlo_tools.cli.command import Status
from hlo_tools.debug.arguments.saved import saved_arguments
from hlo_tools.debug.bisection.pipeline_proofs import licences, prove_pipeline
from hlo_tools.debug.bisection.step_proofs import StepProver
from hlo_tools.debug.diff.runs import signature_difference
from hlo_tools.debug.proof.prove import prove
from hlo_tools.debug.proof.signatures import with_one_signature
from hlo_tools.debug.proof.verdicts import Outcome
from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.platform import Platform
from hlo_tools.report.proofs import steps_data, steps_lines, steps_summary, verdict_data

STATUSES = {Outcome.REFUTED: Status.DIFFERENT, Outcome.UNKNOWN: Status.UNKNOWN, Outcome.PROVED: Status.FINE}
_COLOURS = {Outcome.REFUTED: "red", Outcome.UNKNOWN: "yellow", Outcome.PROVED: "green"}


def worst_outcome(reports: Iterable[dict[str, Any]]) -> Outcome:
    return min((Outcome(x["verdict"]) for x in reports), key=list(STATUSES).index, default=Outcome.PROVED)


def counterexample_path(dump_path: str | None) -> Path:
    """The flag names the file if it ends in .npz, and otherwise its folder."""
    given = Path(dump_path or Path(tempfile.gettempdir(), "hlo_diff"))
    path = given if given.suffix == ".npz" else given / "counterexample.npz"
    if dump_path:
        streams.check_makeable(path.parent)
    return path


def prove_modules(a: Module, b: Module, options: Options, seconds: float, path: Path) -> dict[str, Any]:
    """A counterexample is saved at `path`."""
    if (pair := with_one_signature(a, b)) is None:
        raise HloError(signature_difference(a, b) or f"the signatures differ: {a.entry.signature}, {b.entry.signature}")
    verdict = prove(*pair, timeout=seconds, assume=licences(options))
    if verdict.counterexample:
        path.parent.mkdir(parents=True, exist_ok=True)
        streams.write(saved_arguments(verdict.counterexample.arguments), str(path))
    return verdict_data(verdict) | {
        "same": None if verdict.outcome is Outcome.UNKNOWN else verdict.outcome is Outcome.PROVED,
        "licences": sorted(licence.name for licence in licences(options)),
        "inputs": str(path) if verdict.counterexample else None,
    }


def prove_passes(module: Module, platform: Platform, options: Options, prover: StepProver) -> dict[str, Any]:
    """Tell the user how the steps of the platform's pipeline fared."""
    data = steps_data(prove_pipeline(module, platform, options, prover))
    streams.say(f"{module.name}: {steps_summary(data)}", _COLOURS[Outcome(data["verdict"])])
    for line in steps_lines(data):
        streams.say(line)
    return {"name": module.name, **data}
