"""Outcomes as the JUnit XML that CI systems show."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

from hlo_tools.debug.differential.run import Verdict
from hlo_tools.report.differential import Outcome
from hlo_tools.report.terminal import printable


def junit_text(outcomes: Sequence[Outcome], suite_name: str) -> str:
    """Wrong results are failures, and what gave none is an error. XML cannot hold control characters, even escaped."""
    suites = ElementTree.Element("testsuites")
    kinds = [_kind(outcome.verdict) for outcome in outcomes]
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        name=printable(suite_name),
        tests=str(len(outcomes)),
        failures=str(kinds.count("failure")),
        errors=str(kinds.count("error")),
        time=f"{sum(outcome.seconds for outcome in outcomes):.3f}",
    )
    for outcome, kind in zip(outcomes, kinds, strict=True):
        names = {"classname": printable(suite_name), "name": printable(outcome.name), "file": printable(outcome.file)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{outcome.seconds:.3f}")
        details = {"type": outcome.verdict.name, "message": printable(outcome.remark)} if kind else {}
        ElementTree.SubElement(case, kind or "system-err", details).text = printable(outcome.log)
    ElementTree.indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(suites, "unicode")}\n'


def _kind(verdict: Verdict) -> str | None:
    return "error" if verdict >= Verdict.ERROR else "failure" if verdict.is_failure else None
