"""The HTML report: a module's data, and the page in `assets` that shows it, joined into one file.

The page gets printed text and finds the graph in it, so a step of a pipeline costs only the lines that it changed.

Only the lines in sight are drawn. For a Mixtral 8x7B training step (55,000 lines, 16 passes) the page has 27 MB, and
headless Chromium takes 1.2 s of CPU time to open it and 0.1 s to answer a click or a search.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
import string
from collections.abc import Iterable
from importlib import resources
from typing import TYPE_CHECKING, Any

from hlo_tools import formats
from hlo_tools.analysis.origins import Origins
from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.ir.sources import SourceLine, call_stack
from hlo_tools.options import Options
from hlo_tools.report.steps import PrintedStep
from hlo_tools.report.terminal import printable
from hlo_tools.report.views.cost import cost_data
from hlo_tools.report.views.memory import memory_data, requested_memory

if TYPE_CHECKING:
    from hlo_tools.report.views.request import Request

_SCRIPTS = ("widgets", "address", "rows", "listing", "line", "compare", "graph", "text", "measures", "passes", "main")
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%\S+ = ", re.MULTILINE)
_OPERAND_SHAPE = re.compile(r"[\]}] %\w")
_LARGE_CONSTANT = re.compile(r'(?<= constant\()\{[^"%\n]{500,}\}(?=\))')


def html_view(request: Request) -> str:
    module = request.recording.result if request.compiled_for else request.module
    by_xla = requested_memory(request) if request.xla else None
    return html_page(module, request.steps(), request.options, request.compiled_for, by_xla)


def dumped_page(module: Module, steps: Iterable[tuple[str, str]]) -> str:
    """For `--xla_dump_hlo_as_html`, whose steps are the names of passes and the texts after them."""
    return html_page(module, (PrintedStep(name, None, text) for name, text in steps))


def html_page(
    module: Module,
    steps: Iterable[PrintedStep] = (),
    options: Options | None = None,
    compiled_for: str = "",
    memory: dict[str, Any] | None = None,
) -> str:
    """The report of a verified module. If the steps end in an error, the page has those before it and says why."""
    pool = _LinePool()
    data = {
        "name": printable(module.name),
        "instructions": sum(map(len, module.computations())),
        "runs": pool.runs(module.to_text(large_constants=False)),
        "cost": cost_data(module),
        "memory": memory or memory_data(module, options, compiled_for=compiled_for),
        **_origins_data(module),
        **_steps_data(steps, pool),
        "lines": [printable(line) for line in pool.numbers],
    }
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),  # no other script may run
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # so no text can close the element
    )


class _LinePool:
    """Each distinct line once, however many texts have it."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def runs(self, text: str) -> list[list[int]]:
        """The text as pairs of a first line's number and a count of lines."""
        runs: list[list[int]] = []
        for line in text.rstrip("\n").split("\n"):
            number = self.numbers.setdefault(line, len(self.numbers))
            if runs and sum(runs[-1]) == number:
                runs[-1][1] += 1
            else:
                runs.append([number, 1])
        return runs


def _origins_data(module: Module) -> dict[str, Any]:
    """Each call stack with the instructions that have it. It is cut at the line that the tables show for them."""
    origins = Origins(module)
    stacks: dict[tuple[str, bool], dict[str, Any]] = {}
    frames: dict[SourceLine, int] = {}
    for instr in module.instructions():
        origin = origins.provenance(instr)
        if origin.line is None:
            continue
        if (key := (origin.witness.metadata, origin.is_guess)) not in stacks:
            stack = call_stack(module, origin.witness)
            numbers = [frames.setdefault(frame, len(frames)) for frame in stack]
            stacks[key] = {"frames": numbers, "own": stack.index(origin.line), "is_guess": origin.is_guess, "names": []}
        stacks[key]["names"].append(instr.name)
    return {"stacks": [*stacks.values()], "frames": [f"{x} in {x.function}" if x.function else str(x) for x in frames]}


def _steps_data(steps: Iterable[PrintedStep], pool: _LinePool) -> dict[str, Any]:
    listed = []
    try:
        for step in steps:
            text = _in_default_form(step.text)
            size = len(_INSTRUCTION.findall(text))
            names = {"name": step.name, "pipeline": step.pipeline}
            listed.append({**names, "instructions": size, "runs": pool.runs(text)})
    except HloError as error:
        return {"steps": listed, "remark": f"The passes stopped: {printable(error.message)}"}
    return {"steps": listed}


def _in_default_form(text: str) -> str:
    """The page reads only the form that we print. Most dumps have it, and so need not be parsed."""
    if _INSTRUCTION.search(text) and not _OPERAND_SHAPE.search(text):
        return _LARGE_CONSTANT.sub("{...}", text)
    return formats.parse(text).to_text(large_constants=False)


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
