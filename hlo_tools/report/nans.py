"""Where NaNs and infinities were made, as text and as JSON."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from hlo_tools.analysis.origins import Origins
from hlo_tools.debug.nans.findings import NanFinding, NanOrigin, ValueRange
from hlo_tools.debug.nans.trace import RECEIVERS
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import braces
from hlo_tools.ir.sources import SourceLine
from hlo_tools.report.literals import number_json, number_text

_SHOWN = 5


def findings_text(module: Module, findings: Sequence[NanFinding]) -> str:
    lines: list[str] = []
    for finding in findings[:_SHOWN]:
        lines.append(origin_text(module, finding.origin))
        reached = [f"{count} element(s) of {name}" for name, count in finding.outputs.items()]
        more = f", and {len(reached) - _SHOWN} more outputs" if len(reached) > _SHOWN else ""
        lines.append(f"  it reaches {', '.join(reached[:_SHOWN])}{more}")
    if len(findings) > _SHOWN:
        lines.append(f"{len(findings) - _SHOWN} more instruction(s) make some; --json lists them all.")
    return "\n".join(lines)


def origin_text(module: Module, origin: NanOrigin) -> str:
    lines = list(_origin_lines(module, origin))
    if origin.cause:
        first, *rest = _origin_lines(module, origin.cause)
        lines += [f"  before that, {first}", *(f"  {line}" for line in rest)]
    return "\n".join(lines)


def finding_json(module: Module, finding: NanFinding) -> dict[str, Any]:
    return _origin_json(module, finding.origin) | {"outputs": finding.outputs}


def _origin_lines(module: Module, origin: NanOrigin) -> Iterator[str]:
    instr = origin.instr
    verb = _verb(instr)
    yield f"{number_text(origin.value)} {verb} {instr!r}{f', at index {braces(origin.index)}' * bool(origin.index)}"
    for name, value in zip(_operand_names(origin), origin.operands, strict=True):
        yield f"  operand %{name} {_range_text(value) if isinstance(value, ValueRange) else f'= {number_text(value)}'}"
    for caller, iteration in reversed(origin.frames):
        within = "" if iteration is None else f"iteration {iteration} of "
        yield f"  in {within}{caller.op.opcode} %{caller.name}"
    if source := source_of(module, origin):
        yield f"  source: {source}{f', in {source.function}' * bool(source.function)}"
    if instr.place:
        yield f"  written at {instr.place}"


def _verb(instr: Instruction) -> str:
    if isinstance(instr.op, RECEIVERS):  # another device may have made it
        return "comes out of"
    return "comes in with" if isinstance(instr.op, ops.Parameter | ops.Constant | ops.Infeed) else "is made by"


def _origin_json(module: Module, origin: NanOrigin) -> dict[str, Any]:
    source = source_of(module, origin)
    held = [x._asdict() if isinstance(x, ValueRange) else {"value": x} for x in origin.operands]
    return {
        "instruction": origin.instr.name,
        "opcode": origin.instr.op.opcode,
        "index": origin.index,
        "value": number_json(origin.value),
        "operands": [
            {"name": name} | {key: number_json(value) for key, value in facts.items()}
            for name, facts in zip(_operand_names(origin), held, strict=True)
        ],
        "callers": [{"instruction": caller.name, "iteration": iteration} for caller, iteration in origin.frames],
        "source": source and str(source),
        "cause": origin.cause and _origin_json(module, origin.cause),
    }


def _operand_names(origin: NanOrigin) -> list[str]:
    """One for each array among the operands."""
    return [x.name for x in origin.instr.operands for _ in x.shape.arrays()]


def source_of(module: Module, origin: NanOrigin) -> SourceLine | None:
    """The instruction's own line, or else that of the nearest caller which has one."""
    around = (origin.instr, *(frame.caller for frame in reversed(origin.frames)))
    return next(filter(None, map(Origins(module).of, around)), None)


def _range_text(span: ValueRange) -> str:
    parts = [] if math.isnan(span.low) else [f"values from {span.low:.9g} to {span.high:.9g}"]
    parts += [f"{span.not_finite} element(s) that are not finite"] if span.not_finite else []
    return f"has {' and '.join(parts) or 'no elements'}"
