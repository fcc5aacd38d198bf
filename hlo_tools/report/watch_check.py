"""What `hlo-watch --check` says of one call."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from hlo_tools.debug.watch.check import wrong_result
from hlo_tools.debug.watch.findings import Call, Finding
from hlo_tools.report.bisection import finding_json, finding_text
from hlo_tools.report.terminal import printable


def check_call(call: Call, folder: Path, warn: Callable[[str], None]) -> Finding | None:
    """None if the results are right. It raises HloError, with the reason, if that cannot be told."""
    if (wrong := wrong_result(call, folder, warn)) is None:
        return None
    facts = finding_json(wrong.finding, wrong.reproducer)
    verdict, *rows = finding_text(wrong.finding, wrong.reproducer).splitlines()
    if not wrong.is_repeated:
        verdict = "The results are wrong, but not when the call is compiled and run again, so no pass is named."
    text = "\n".join([verdict, *rows, *(printable(f"  note: {x}") for x in wrong.finding.remarks)])
    places = (facts[key] for key in ("instruction", "source", "pass", "reproducer"))
    return Finding("mismatch", call.function, call.number, text, *places)
