"""Holding modules against limits on memory, arithmetic and communication. A figure that is not known never passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from rich.console import RenderableType

from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import UNBOUNDED
from hlo_tools.report.rankings import Row
from hlo_tools.report.tables import count_text, heading, note, plain, size_text, table
from hlo_tools.report.views.collectives import collectives_data
from hlo_tools.report.views.cost import cost_data, loops_text
from hlo_tools.report.views.memory import requested_memory
from hlo_tools.report.views.request import Report, Request

_ESTIMATES = {
    "order": "an estimate for a module with no schedule",
    "schedule": "an estimate from the schedule",
}
_VERDICTS = ("over", "unknown", "within")  # the worst first
_STYLES = {"over": "bold red", "unknown": "bold yellow", "within": "green"}


class _Figure(NamedTuple):
    value: int
    gaps: list[str]  # why the true figure may be higher
    remark: str | None = None


def _peak_bytes(request: Request) -> _Figure:
    data = requested_memory(request)
    return _Figure(data["peak_bytes"], [*_unbounded(request.module)], _ESTIMATES.get(data["basis"]))


def _flops(request: Request) -> _Figure:
    data = cost_data(request.module)
    gaps = [*_unbounded(request.module)]
    if data["is_lower_bound"]:
        gaps.append(loops_text(data["unknown_loops"]))
    if targets := data["unknown_targets"]:
        gaps.append(f"the arithmetic of {data['unknown_calls']:,} custom call(s) is unknown, such as {targets[0]}")
    return _Figure(data["flops"], gaps)


def _collective_bytes(request: Request) -> _Figure:
    module = request.module_with_collectives
    data = collectives_data(module)
    gaps = [*_unbounded(module)] if data["collectives"] else []
    if data["unknown_loops"]:
        gaps.append(loops_text(data["unknown_loops"]))
    if data["awaits_partitioning"] and _spans_devices(module):
        gaps.append("it is yet to be partitioned, which adds collectives: give --platform=cpu, or the optimised module")
    if data["runtime_calls"]:
        gaps.append("its collectives have become calls of the runtime: give the module before, with --platform")
    return _Figure(data["bytes"], gaps)


def _unbounded(module: Module) -> Iterator[str]:
    if found := next((x for x in module.instructions() if any(UNBOUNDED in y.dims for y in x.shape.arrays())), None):
        yield f"%{found.name} has a dimension of unbounded size"


def _spans_devices(module: Module) -> bool:
    parts = (part for x in module.instructions() if x.sharding for part in x.sharding.parts())
    return module.num_partitions > 1 or any((part.device_count or 1) > 1 for part in parts)


class _Budget(NamedTuple):
    measure: Callable[[Request], _Figure]
    text: Callable[[int], str]


_BUDGETS = {
    "max_peak_bytes": _Budget(_peak_bytes, size_text),
    "max_flops": _Budget(_flops, count_text),
    "max_collective_bytes": _Budget(_collective_bytes, size_text),
}


def budgets_report(requests: Iterable[Request], limits: Mapping[str, int], top: int) -> Report:
    """`limits` are by the name of their flag. The table has all that fails, and the `top` nearest to their limit."""
    rows = [_row(request, name, limit) for request in requests for name, limit in limits.items()]
    rows.sort(key=lambda row: (_VERDICTS.index(row["verdict"]), -row["value"] / (row["limit"] or 1)))
    return Report({"within_budget": not failures(rows), "budgets": rows}, _tables(rows, top))


def _row(request: Request, name: str, limit: int) -> Row:
    value, gaps, remark = _BUDGETS[name].measure(request)
    return {
        "module": request.origin.name if isinstance(request.origin, Module) else request.origin.title,
        "budget": name,
        "limit": limit,
        "value": value,
        "verdict": "over" if value > limit else "unknown" if gaps else "within",
        "is_lower_bound": bool(gaps),
        "reason": "; ".join(gaps) or remark,
    }


def failures(rows: Iterable[Row]) -> list[str]:
    """A line for each budget that is not known to be kept."""
    lines = []
    for row in rows:
        if row["verdict"] != "within":
            value, limit = _figures(row)
            verdict = "is over" if row["verdict"] == "over" else "cannot be held against"
            reason = f": {row['reason']}" if row["is_lower_bound"] else ""
            lines.append(f"{row['module']}: {value} {verdict} --{row['budget']} of {limit}{reason}")
    return lines


def _figures(row: Row) -> tuple[str, str]:
    """In full, if rounding would make two that differ look alike."""
    value, limit = map(_BUDGETS[row["budget"]].text, (row["value"], row["limit"]))
    if value == limit and row["value"] != row["limit"]:
        value, limit = f"{row['value']:,}", f"{row['limit']:,}"
    return "at least " * row["is_lower_bound"] + value, limit


def _tables(rows: list[Row], top: int) -> Iterator[RenderableType]:
    counts = {verdict: sum(row["verdict"] == verdict for row in rows) for verdict in _VERDICTS}
    answer = "Over budget" if counts["over"] else "Not known to be in budget" if counts["unknown"] else "Within budget"
    yield heading(answer, ", ".join(f"{n:,} {verdict}" for verdict, n in counts.items() if n))
    shown = rows[: max(top, len(rows) - counts["within"])]
    cells: list[tuple[object, ...]] = [
        (x["module"], f"--{x['budget']}", *_figures(x), plain(x["verdict"], _STYLES[x["verdict"]])) for x in shown
    ]
    if rest := len(rows) - len(shown):
        cells.append((note(f"{rest:,} more"), "", "", "", plain("within", _STYLES["within"])))
    yield table(("Module", "Budget", "Figure", "Limit", "Verdict"), cells, numeric=("Figure", "Limit"))
    notes = [f"{x['module']}, --{x['budget']}: {x['reason']}." for x in shown if x["is_lower_bound"]]
    notes += dict.fromkeys(f"The peak is {x['reason']}." for x in shown if x["reason"] and not x["is_lower_bound"])
    if notes:
        yield note("\n".join(notes))
