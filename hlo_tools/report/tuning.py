"""What `hlo-tune` shows: its progress, and what it changed."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn

from hlo_tools.debug.tuning.search import Outcome
from hlo_tools.platforms.autotune.results import Results
from hlo_tools.report.tables import heading, note, table
from hlo_tools.report.terminal import printable


@contextlib.contextmanager
def progress_bar(name: str, seconds: float, stream: TextIO) -> Iterator[Callable[[float, int], None]]:
    """It is drawn between measurements, since a thread of its own would disturb them."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
    settings: dict[str, Any] = {"auto_refresh": False, "transient": True, "disable": not stream.isatty()}
    with Progress(*columns, console=Console(file=stream), **settings) as bar:
        task = bar.add_task(printable(name), total=seconds, state="compiling")
        yield lambda spent, wins: bar.update(
            task, completed=spent, state=f"{spent:.0f} of {seconds:g} s, {wins} gains", refresh=True
        )


def contents_text(path: str, results: Results) -> str:
    """A search with no --allow_reordering keeps the entries of one that had it, so they are pointed out."""
    text = f"{path} has {len(results.kernels)} schedule(s), for {len(results.modules)} module(s)"
    count = sum(x.reorders for x in results.entries)
    return f"{text}; {count} of its entries may change how sums round" if count else text


def tuning_data(outcomes: Sequence[Outcome], *, interrupted: bool) -> dict[str, Any]:
    modules = [
        {
            "name": x.name,
            "ratio": x.ratio,
            "untuned_seconds": x.untuned_seconds,
            "candidates": x.candidates,
            "changes": [change._asdict() for change in x.changes],
        }
        for x in outcomes
    ]
    ratio = statistics.geometric_mean(x.ratio for x in outcomes) if outcomes else 1.0
    return {"ratio": ratio, "interrupted": interrupted, "modules": modules}


def tuning_tables(outcomes: Sequence[Outcome]) -> Iterator[RenderableType]:
    for x in outcomes:
        details = f"{x.candidates} candidates; untuned, a run takes {x.untuned_seconds * 1e3:.3g} ms"
        details += "; interrupted" * x.interrupted
        if not x.changes:
            yield heading(f"{x.name}: nothing beats the defaults by more than the noise", details)
            continue
        yield heading(f"{x.name}: tuned, it takes {x.ratio:.2f} of the time", details)
        rows = [
            (y.subject, y.label, f"{y.share:.0%}", f"{y.ratio:.2f}{'*' * y.reorders}", y.edits or [""])
            for y in x.changes
        ]
        lines = [(*(row[:-1] if n == 0 else [""] * 4), edit) for row in rows for n, edit in enumerate(row[-1])]
        yield table(["Where", "What", "Share", "Ratio", "Change"], lines, numeric=["Share", "Ratio"])
        if any(y.reorders for y in x.changes):
            yield note("* adds in another order, so results round otherwise")
