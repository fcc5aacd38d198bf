"""The report of `hlo-diff`, as data, as tables and as a page."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from hlo_tools.analysis.cost import Costs
from hlo_tools.analysis.memory import MemoryUse
from hlo_tools.analysis.origins import Origins
from hlo_tools.debug.diff.changes import Change, differences
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.library.expander import Expansions
from hlo_tools.report.tables import count_text, note, plain, size_text, source_text, table
from hlo_tools.report.terminal import printable

_KINDS = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}
_TOTALS = {
    "instructions": ("instructions", "{:,}".format),
    "flops": ("flops", count_text),
    "transcendentals": ("transcendentals", count_text),
    "bytes": ("bytes moved", size_text),
    "peak_bytes": ("peak memory", size_text),
}
_TOTAL_HEADINGS = ("", "first", "second", "change", "%")
_ENTRY_HEADINGS = ("", "name", "in", "operation", "how", "source")
_WIDTH = 40
_MOST_NAMES = 3
_STYLE = (
    "body{font:14px system-ui,sans-serif;margin:2em;color:#1f2937}table{border-collapse:collapse;margin:1.5em 0}"
    "td,th{padding:.3em .8em;text-align:left;vertical-align:top;border-bottom:1px solid #e5e7eb}"
    "td{font-family:ui-monospace,monospace;white-space:pre-wrap}"
    ".added{background:#e6f6e6}.removed{background:#fde8e8}.changed{background:#fff8db}"
)


def diff_data(a: Module, b: Module, *, ignore_shape: bool = False) -> dict[str, Any]:
    changes = differences(a, b, ignore_shape=ignore_shape)
    first, second = Origins(a), Origins(b)
    before, after = _totals(a), _totals(b)
    entries: dict[str, list[dict[str, Any]]] = {kind: [] for kind in _KINDS}
    for change in changes:
        entries[change.kind].append(_entry(change, first, second))
    delta = {key: after[key] - before[key] for key in _TOTALS}
    return {"same": not changes, **entries, "first": before, "second": after, "delta": delta}


def _totals(module: Module) -> dict[str, Any]:
    cost = Costs(Expansions()).total(module.entry)
    return {
        "module": module.name,
        "instructions": sum(map(len, module.computations())),
        "flops": cost.flops,
        "transcendentals": cost.transcendentals,
        "bytes": cost.bytes,
        "is_lower_bound": cost.is_lower_bound,
        "peak_bytes": MemoryUse(module).peak_bytes,
    }


def _entry(change: Change, first: Origins, second: Origins) -> dict[str, Any]:
    """Names and shapes are those of the second module, except for what was removed."""
    thing, origins = (change.first, first) if change.second is None else (change.second, second)
    entry: dict[str, Any] = {"name": "HloModule", "computation": None, "opcode": None, "shape": None, "source": None}
    if isinstance(thing, Instruction):
        assert thing.parent is not None
        entry |= {
            "name": thing.name,
            "computation": thing.parent.name,
            "opcode": origins.kind(thing),
            "shape": str(thing.shape),
            "source": origins.text(thing),
            "operands": [x.name for x in thing.operands],
            "users": [x.name for x in thing.users],
        }
    elif isinstance(thing, Computation):
        entry |= {"name": thing.name, "opcode": "computation"}
    if change.kind == "changed":
        entry["first_name"] = change.first.name if change.first is not None else entry["name"]
        entry["details"] = [detail._asdict() for detail in change.details]
    return entry


def diff_tables(data: dict[str, Any], top: int | None = None) -> Iterator[RenderableType]:
    """`top` limits the rows of each kind."""
    yield plain(_verdict(data), "bold")
    if data["same"]:
        return
    rows = [
        (Text(sign, style=colour), plain(name, colour), *rest)
        for kind, (sign, colour) in _KINDS.items()
        for name, *rest in map(_row, data[kind][:top])
    ]
    yield table(_ENTRY_HEADINGS, rows)
    for kind in _KINDS:
        if top and (rest := data[kind][top:]):
            opcodes = Counter(entry["opcode"] for entry in rest).most_common(5)
            most = ", ".join(f"{count:,} {opcode}" for opcode, count in opcodes)
            yield note(f"{len(rest):,} more {kind} ({most}). --top=0 lists all.")
    yield table(_TOTAL_HEADINGS, _total_rows(data), numeric=_TOTAL_HEADINGS[1:])
    if data["first"]["is_lower_bound"] or data["second"]["is_lower_bound"]:
        yield note("A loop of unknown length counts once.")


def diff_page(data: dict[str, Any]) -> str:
    def row(cells: tuple[str, ...], tag: str = "td", kind: str = "") -> str:
        return f'<tr class="{kind}">{"".join(f"<{tag}>{html.escape(printable(x))}</{tag}>" for x in cells)}</tr>'

    totals = [row(_TOTAL_HEADINGS, "th"), *map(row, _total_rows(data))]
    entries = [row((sign, *_row(x)), kind=kind) for kind, (sign, _) in _KINDS.items() for x in data[kind]]
    tables = [totals, [row(_ENTRY_HEADINGS, "th"), *entries]] if entries else [totals]
    head = f'<!doctype html>\n<meta charset="utf-8">\n<title>hlo-diff</title>\n<style>{_STYLE}</style>\n'
    return f"{head}<h2>{_verdict(data)}</h2>\n" + "".join("<table>\n" + "\n".join(x) + "\n</table>\n" for x in tables)


def _verdict(data: dict[str, Any]) -> str:
    if data["same"]:
        return "The modules have the same structure."
    return f"The modules differ: {', '.join(f'{len(data[kind]):,} {kind}' for kind in _KINDS)}."


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    if "details" in entry:
        how = [_detail_text(**detail) for detail in entry["details"]]
        how += [f"was {entry['first_name']}"] * (entry["first_name"] != entry["name"])
    else:
        edges = (("of", entry.get("operands")), ("for", entry.get("users")))
        how = [" ".join(f"{word} {_listed(names)}" for word, names in edges if names)]
    operation = f"{entry['opcode'] or ''} {_window(entry['shape'] or '', 0)}".strip()
    return entry["name"], entry["computation"] or "", operation, "\n".join(how), source_text(entry["source"])


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)


def _detail_text(what: str, before: str, after: str) -> str:
    if before == after:  # large constants, or two instructions with one name
        return f"{what} differs"
    shared = next(
        (i for i, (x, y) in enumerate(zip(before, after, strict=False)) if x != y), min(len(before), len(after))
    )
    start = max(shared - _WIDTH // 3, 0) if max(len(before), len(after)) > _WIDTH else 0
    return f"{what}: {_window(before, start) or 'none'} → {_window(after, start) or 'none'}"


def _window(text: str, start: int) -> str:
    return "…" * bool(start) + text[start : start + _WIDTH] + "…" * (len(text) > start + _WIDTH)


def _total_rows(data: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, (title, text) in _TOTALS.items():
        before, after, delta = data["first"][key], data["second"][key], data["delta"][key]
        change = f"{'+' if delta > 0 else '-'}{text(abs(delta))}" if delta else ""
        yield title, text(before), text(after), change, f"{100 * delta / before:+.1f}" if delta and before else ""
