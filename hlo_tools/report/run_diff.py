"""The report of `hlo-diff --run`, as data and as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from hlo_tools.analysis.origins import Origins
from hlo_tools.debug.diff.departure import Departure
from hlo_tools.debug.diff.runs import RunDifference
from hlo_tools.debug.diff.value_log import Event
from hlo_tools.debug.differential.compare import Mismatch
from hlo_tools.interpreter.numbers import widen
from hlo_tools.ir.module import Module
from hlo_tools.ir.sources import metadata_of
from hlo_tools.report.literals import number_json, number_text
from hlo_tools.report.tables import heading, note, plain, table

_OPERANDS_SHOWN = 5


def run_data(first: Module, second: Module, found: RunDifference, accept_rounding: bool) -> dict[str, Any]:
    difference = None
    if found.departures:
        ours, theirs = Origins(first), Origins(second)
        counterpart = _departure_data(found.departures[0], ours, theirs)
        difference = _departure_data(found.departures[1], theirs, ours) | {"counterpart": counterpart}
    return {
        "same": not found.mismatches or (accept_rounding and found.is_rounding),
        "is_exact": found.is_exact,
        "rounding_explains": found.is_rounding,
        "outputs": found.outputs,
        "mismatches": list(map(_mismatch_data, found.mismatches)),
        "first_difference": difference,
    }


def _mismatch_data(x: Mismatch) -> dict[str, Any]:
    worst = x.worst and {
        "index": x.worst[0].index,
        "first": number_json(x.worst[0].expected),
        "second": number_json(x.worst[0].actual),
    }
    return {"output": x.result, "shapes": [x.expected_shape, x.shape], "count": x.count, "worst": worst or None}


def _departure_data(x: Departure, own: Origins, other: Origins) -> dict[str, Any]:
    def with_twin(event: Event, twin: Event | None) -> dict[str, Any]:
        return _event_data(event, own) | {"same_as": twin and _event_data(twin, other)}

    return with_twin(x.event, x.twin) | {"operands": [with_twin(*operand) for operand in x.operands]}


def _event_data(event: Event, origins: Origins) -> dict[str, Any]:
    """JAX gives no line to the instructions of its own functions, so the nearest caller's stands for them."""
    instr, callers = event.instr, [frame.caller for frame in reversed(event.frames)]
    return {
        "instruction": instr.name,
        "opcode": instr.op.opcode,
        "shape": str(instr.shape.without_layout()),
        "op_name": metadata_of(instr).get("op_name"),
        "source": next(filter(None, map(origins.text, [instr, *callers])), None),
        "callers": [
            {"instruction": x.name, "computation": x.op.callees[-1].name if x.op.callees else None, "iteration": trip}
            for x, trip in event.frames
        ],
        "values": list(map(number_json, widen(event.head).tolist())),
        "size": event.size,
    }


def run_tables(data: dict[str, Any], top: int | None) -> Iterator[RenderableType]:
    mismatches = data["mismatches"]
    if data["same"]:
        verdict = "equal" if data["is_exact"] else "equal but for rounding" if data["rounding_explains"] else "close"
        yield plain(f"The results are {verdict}.", "bold")
        return
    why = "Rounding explains it." * data["rounding_explains"]
    yield heading(f"The results differ, in {len(mismatches):,} of {data['outputs']:,} array(s).", why)
    headings = ("output", "shape", "elements that differ", "worst at", "first", "second")
    yield table(headings, map(_mismatch_row, mismatches[:top]), numeric=(headings[0], headings[2]))
    if top and len(mismatches) > top:
        yield note(f"{len(mismatches) - top:,} more. --top=0 lists all.")
    if difference := data["first_difference"]:
        yield heading(*_departure_text(difference, "second", "first"))
        yield heading(*_departure_text(difference["counterpart"], "first", "second"))


def _mismatch_row(x: dict[str, Any]) -> tuple[object, ...]:
    shape = " and ".join(dict.fromkeys(x["shapes"]))
    if not (worst := x["worst"]):
        return x["output"], shape, "all"
    values = map(_value_text, (worst["first"], worst["second"]))
    return x["output"], shape, f"{x['count']:,}", list(worst["index"]), *values


def _departure_text(x: dict[str, Any], own: str, other: str) -> tuple[str, str]:
    title = f"The earliest value of the {own} module that the {other} never computes:"
    lines = [f"%{x['instruction']} = {x['shape']} {x['opcode']}: {_values_text(x)}"]
    if twin := x["same_as"]:
        title = f"The {own} module gives a value that the {other} computes too, but does not give there:"
        lines.append(f"it is the {other}'s {_place_text(twin)}")
    lines.append(f"source: {x['source'] or 'unknown'}" + f" ({x['op_name']})" * bool(x["op_name"]))
    if x["callers"]:
        lines.append(f"in {', in '.join(map(_caller_text, reversed(x['callers'])))}")
    for operand in x["operands"][:_OPERANDS_SHOWN]:
        twin = operand["same_as"]
        relation = f"as the {other}'s {_place_text(twin)}" if twin else f"which the {other} lacks"
        lines.append(f"operand %{operand['instruction']}: {_values_text(operand)}, {relation}")
    return title, "\n".join("  " + line.replace("\n", "\\n") for line in lines)


def _caller_text(x: dict[str, Any]) -> str:
    if x["iteration"] is not None:
        return f"iteration {x['iteration']} of %{x['instruction']}"
    return f"%{x['computation'] or x['instruction']}"


def _place_text(x: dict[str, Any]) -> str:
    loops = [caller for caller in reversed(x["callers"]) if caller["iteration"] is not None]
    return " in ".join([f"%{x['instruction']}", *map(_caller_text, loops)])


def _values_text(x: dict[str, Any]) -> str:
    return " ".join(map(_value_text, x["values"])) + " ..." * bool(x["size"] > len(x["values"]))


def _value_text(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_value_text, value))})"
    return value if isinstance(value, str) else number_text(value)
