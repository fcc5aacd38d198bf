"""What a bisection found, as text and as JSON."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from hlo_tools.debug.bisection.findings import Blame, CompilationStep, Divergence, Finding
from hlo_tools.debug.reduction.reproducer import Reproducer
from hlo_tools.ir.shapes import braces
from hlo_tools.ir.sources import user_frame
from hlo_tools.report.literals import number_text
from hlo_tools.report.terminal import printable

_LABEL_WIDTH = 13
_SKIPPED_SHOWN = 4
_LONGEST_INSTRUCTION = 200
_BOILERPLATE = re.compile(r"Suspected Python Code Location:\s*<no source.*|\*\*\* Check failure stack trace.*")
_VERDICTS = {
    Blame.CLEAN: "no fault found",
    Blame.INCONCLUSIVE: "inconclusive: too little could be compared",
    Blame.PASS: "a pass changes the results",
    Blame.BACKEND: "the backend is at fault: the module is still right after the last pass",
    Blame.UNPLACED: "the results are wrong, but the last steps cannot be interpreted: one of them, or the backend",
    Blame.TRANSLATION: "the bug is ours, not XLA's: what we hand to XLA does not mean what the input means",
    Blame.SCRIPT: "the script fails",
}


def finding_json(finding: Finding, reproducer: Reproducer | None) -> dict[str, Any]:
    step, divergence = finding.step or CompilationStep(""), finding.divergence
    stack = divergence.stack if divergence else []
    return {
        "module": finding.module,
        "verdict": finding.blame.name.lower(),
        "pass": step.pass_name,
        "rule": step.rule,
        "rewritten": step.rewritten,
        "bisect_limit": step.limit,
        "step": step.label or None,
        "last_right_step": finding.last_right and finding.last_right.label,
        "suspects": [suspect.label for suspect in finding.suspects],
        "instruction": divergence and divergence.instr.name,
        "iterations": list(divergence.iterations) if divergence else [],
        "source": str(user_frame(stack)) if stack else None,
        "stack": [frame._asdict() for frame in stack],
        "reproducer": reproducer and str(reproducer.module),
        "arguments": reproducer and str(reproducer.arguments),
        "command": reproducer and reproducer.command,
        "instructions": finding.case and finding.case.instruction_count,
        "reduced_instructions": finding.reduced and finding.reduced.instruction_count,
        "crash": finding.crash,
        "steps_compared": finding.steps_compared,
        "skipped": [{"step": x.step.label, "reason": x.reason} for x in finding.skipped],
        "warnings": finding.remarks,
    }


def finding_text(finding: Finding, reproducer: Reproducer | None) -> str:
    rows = [*_fault_rows(finding), *_skipped_rows(finding), *_reproducer_rows(finding, reproducer)]
    lines = [f"  {label:{_LABEL_WIDTH}}{text}" for label, text in rows]
    return printable("\n".join([f"{finding.module}: {_verdict(finding)}", *lines]))


def _verdict(finding: Finding) -> str:
    if finding.blame is Blame.CLEAN and finding.steps_compared:
        return f"{_VERDICTS[finding.blame]} in {finding.steps_compared} step(s)"
    if finding.blame is Blame.PASS and finding.pass_name is None:
        return f"{'it fails' if finding.crash else 'the results change'} at a step that is no single pass"
    if finding.blame is Blame.BACKEND and finding.crash:
        return "the backend fails, after the last pass"
    return "a pass fails" if finding.blame is Blame.PASS and finding.crash else _VERDICTS[finding.blame]


def _fault_rows(finding: Finding) -> Iterator[tuple[str, str]]:
    if finding.crash:
        lines = (line.strip() for line in _BOILERPLATE.sub("", finding.crash).splitlines())
        yield from (("" if n else "crash", line) for n, line in enumerate(filter(None, lines)))
    for mismatch in finding.mismatches[:1]:
        detail = f"is {mismatch.shape}, not {mismatch.expected_shape}"
        for x in mismatch.worst[:1]:
            actual, expected = number_text(x.actual), number_text(x.expected)
            detail = f"differs in {mismatch.count} of {mismatch.size}: {actual}, not {expected}, at {braces(x.index)}"
        others = f" ({len(finding.mismatches) - 1} more differ)" if finding.mismatches[1:] else ""
        yield "result", f"{mismatch.result} {detail}{others}"
    if step := finding.step:
        yield from _step_rows(step)
        yield "last right", finding.last_right.label if finding.last_right else "the input"
    for suspect in finding.suspects:
        yield "or else", suspect.label
    if finding.divergence:
        yield from _divergence_rows(finding.divergence)


def _step_rows(step: CompilationStep) -> Iterator[tuple[str, str]]:
    if step.pass_name:
        yield "pass", step.pass_name
    if step.rule:
        yield "rule", f"{step.rule}, on %{step.rewritten}"
    replay = f"; --bisect_limit={step.limit} stops after it, and {step.limit - 1} before" if step.limit else ""
    yield "first wrong", step.label + replay


def _divergence_rows(divergence: Divergence) -> Iterator[tuple[str, str]]:
    instr = divergence.instr
    text = f"%{instr.name} = {instr.shape.without_layout()} {instr.op.opcode}"
    text += f"({', '.join(f'%{x.name}' for x in instr.operands)})"
    yield "instruction", text if len(text) <= _LONGEST_INSTRUCTION else f"%{instr.name} = {instr.op.opcode}(...)"
    if divergence.iterations:
        yield "iteration", ", ".join(map(str, divergence.iterations))
    own = divergence.stack.index(line) if (line := user_frame(divergence.stack)) else 0
    for depth, frame in enumerate(divergence.stack):
        role = "in library" if depth < own else "called from" if depth > own else "source"
        yield role, f"{frame} in {frame.function}" if frame.function else str(frame)


def _skipped_rows(finding: Finding) -> Iterator[tuple[str, str]]:
    for reason, group in itertools.groupby(finding.skipped, lambda skipped: skipped.reason):
        labels = [skipped.step.label for skipped in group]
        if len(labels) > _SKIPPED_SHOWN:
            labels[1:-1] = [f"{len(labels) - 2} more steps"]
        yield from (("skipped", label) for label in labels)
        yield "  because", reason


def _reproducer_rows(finding: Finding, reproducer: Reproducer | None) -> Iterator[tuple[str, str]]:
    if finding.case and finding.reduced:
        yield "reduced", f"from {finding.case.instruction_count} instructions to {finding.reduced.instruction_count}"
    if reproducer:
        yield "reproducer", str(reproducer.module)
        yield "command", reproducer.command
