"""The report of `hlo-diff` on two dump folders, as tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import RenderableType

from hlo_tools.report.tables import note, plain, table

_DETAILED_PAIRS = 3
_Data = dict[str, Any]


def folder_tables(
    data: _Data, pair_tables: Callable[[_Data], Iterable[RenderableType]], top: int | None
) -> Iterator[RenderableType]:
    """Pairs that are the same are only counted. `top` limits the rows; with None, every pair has its details too."""
    differing = [x for x in data["pairs"] if x["same"] is False]
    failed = [x for x in data["pairs"] if x["same"] is None]
    counts = {
        "pair(s) of modules agree": len(data["pairs"]) - len(differing) - len(failed),
        "differ": len(differing),
        "could not be compared": len(failed),
        "module(s) only in the first": len(data["only_in_first"]),
        "module(s) only in the second": len(data["only_in_second"]),
    }
    yield plain(", ".join(f"{n:,} {what}" for i, (what, n) in enumerate(counts.items()) if n or not i) + ".", "bold")
    rows = [(x["first"], x["second"], _verdict_text(x)) for x in differing + failed]
    rows += [(title, "", "only in the first") for title in data["only_in_first"]]
    rows += [("", title, "only in the second") for title in data["only_in_second"]]
    if rows:
        yield table(("first", "second", ""), rows[:top])
    if top and len(rows) > top:
        yield note(f"{len(rows) - top:,} more. --top=0 lists all.")
    detailed = [x for x in differing if x["comparison"]]
    for pair in detailed[: top and _DETAILED_PAIRS]:
        yield plain(f"{pair['first']} and {pair['second']}, {_stage_text(pair)}", "bold underline")
        yield from pair_tables(pair["comparison"])
    if top and len(detailed) > _DETAILED_PAIRS:
        yield note(f"{len(detailed) - _DETAILED_PAIRS:,} more pair(s) differ. --module picks one; --top=0 shows all.")


def _verdict_text(pair: _Data) -> str:
    if not pair["reason"]:
        return f"differ {_stage_text(pair)}"
    return f"{_stage_text(pair)}: {pair['reason']}" if pair["stage"] else pair["reason"]


def _stage_text(pair: _Data) -> str:
    return "before optimisation" if pair["stage"].startswith("before_") else "after optimisation"
