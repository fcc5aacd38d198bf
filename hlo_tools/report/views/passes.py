"""The view `passes`: what each step of a compilation changed.

Steps are compared as printed text, instruction by name. A dump has hundreds, and parsing each would take minutes.
"""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import RenderableType

import hlo_tools
from hlo_tools.ir.sources import source_line
from hlo_tools.report.steps import PrintedStep, find_step
from hlo_tools.report.tables import heading, note, plain, source_text, table
from hlo_tools.report.views.request import Report, Request

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%?([\w.\-]+) = .*? ([a-z][\w\-]*)\(.*)", re.MULTILINE)
_COMPUTATION = re.compile(r"^(?:ENTRY )?%?[\w.\-]+ (?:\(.*)?\{$", re.MULTILINE)
_METADATA = re.compile(r', metadata=\{((?:"(?:[^"\\]|\\.)*+"|\{[^{}]*\}|[^{}"])*+)\}')
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_OPCODES_SHOWN = 2


class _Listing:
    """The instructions of a printed module."""

    def __init__(self, text: str) -> None:
        found = _INSTRUCTION.findall(text)
        self.text = text
        self.lines: dict[str, str] = {name: line for line, name, _ in found}
        self.opcodes = Counter(opcode for _, _, opcode in found)

    def commonest_source(self, names: Iterable[str]) -> str | None:
        """Only the tables of stack frames are parsed, with one instruction to look them up by."""
        counts = Counter(match[1] for name in names if (match := _METADATA.search(self.lines[name])))
        if not counts or not (first := _COMPUTATION.search(self.text)):
            return None
        tables = self.text[: first.start()].partition("\n")[2]
        stub = hlo_tools.parse(f"HloModule m\n{tables}\nENTRY e {{ ROOT t = () tuple() }}")
        lines: Counter[str] = Counter()
        for stub.entry.root.metadata, count in counts.items():
            if line := source_line(stub, stub.entry.root):
                lines[str(line)] += count
        return lines.most_common(1)[0][0] if lines else None


def steps_data(steps: Iterable[PrintedStep]) -> dict[str, Any]:
    rows, old = [], None
    for number, step in enumerate(steps):
        new = _Listing(step.text)
        sizes = {"instructions": new.opcodes.total(), "computations": len(_COMPUTATION.findall(step.text))}
        rows.append({"step": number, "name": step.name, "pipeline": step.pipeline, **sizes, **_change(old or new, new)})
        old = new
    return {"steps": rows}


def _change(old: _Listing, new: _Listing) -> dict[str, Any]:
    added, removed = [x for x in new.lines if x not in old.lines], [x for x in old.lines if x not in new.lines]
    changed = [name for name, line in new.lines.items() if old.lines.get(name, line) != line]
    growth = {opcode: new.opcodes[opcode] - old.opcodes[opcode] for opcode in new.opcodes | old.opcodes}
    return {
        "added": len(added),
        "removed": len(removed),
        "changed": len(changed),
        "opcodes": {opcode: n for opcode, n in sorted(growth.items(), key=lambda item: -abs(item[1])) if n},
        "source": old.commonest_source(removed) or new.commonest_source(added or changed),
    }


def passes_view(request: Request) -> Report:
    if wanted := request.flags.get("step"):
        before, after = find_step(request.steps(), wanted)
        old, new = ([_METADATA.sub("", line) for line in step.text.split("\n")] for step in (before, after))
        diff = list(difflib.unified_diff(old, new, f"before {after.name}", f"after {after.name}", n=1, lineterm=""))
        lines = [plain(line, _DIFF_STYLES.get(line[:1], "")) for line in diff or ["Nothing but metadata changed."]]
        return request.report({"name": after.name, "diff": diff}, [plain("\n").join(lines)])
    data = steps_data(request.steps())
    return request.report(data, _tables(data["steps"]))


def _tables(steps: list[dict[str, Any]]) -> Iterator[RenderableType]:
    sizes = f"{steps[0]['instructions']:,} instructions became {steps[-1]['instructions']:,}"
    yield heading(f"{len(steps) - 1} step(s) changed the module", sizes)
    headings = ("Step", "Pass", "Size", "New", "Gone", "Edited", "Opcodes", "Mostly at")
    rows = [
        (
            x["step"],
            x["name"],
            *(f"{x[key]:,}" if x[key] else "" for key in ("instructions", "added", "removed", "changed")),
            _growth_text(x["opcodes"]),
            source_text(x["source"]),
        )
        for x in steps
    ]
    yield table(headings, rows, numeric=("Step", *headings[2:6]))
    if len(steps) == 2 and "after_optimization" in steps[1]["name"]:
        yield note("The dump has no single passes. --capture records them with --each_pass.")
    yield note("--step=N shows a step's diff, or with another view, the module at that step.")


def _growth_text(growth: dict[str, int]) -> str:
    parts = [f"{n:+,} {opcode}" for opcode, n in growth.items()]
    return ", ".join(parts[:_OPCODES_SHOWN]) + "…" * (len(parts) > _OPCODES_SHOWN)
