"""Tables that list the largest of many things, each with its share of the whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.table import Table
from rich.text import Text

from hlo_tools.report.tables import count_text, plain, size_text, source_text, table

Row = dict[str, Any]
_BAR_WIDTH = 5
_EIGHTHS = " ▏▎▍▌▋▊▉"
_LONGEST_LABEL = 44
_DEEPEST = 32


class Amount(NamedTuple):
    """A column that can be summed."""

    heading: str
    key: str
    text: Callable[[int], str]


def count_column(heading: str, key: str) -> Amount:
    return Amount(heading, key, count_text)


def size_column(heading: str, key: str) -> Amount:
    return Amount(heading, key, size_text)


def totals_by(key: str, rows: Iterable[Row], amounts: Sequence[str]) -> list[Row]:
    """One row for each value of `key`, the largest first. A row that is itself a total has a `count`."""
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    totals = [
        {key: value, **{x: sum(row.get(x, 1) for row in group) for x in ("count", *amounts)}}
        for value, group in groups.items()
    ]
    return sorted(totals, key=lambda row: [-row[amount] for amount in amounts])


def ranking(labels: Mapping[str, str], amounts: Sequence[Amount], rows: Sequence[Row], top: int) -> Iterator[Table]:
    """The first rows and the sum of the rest, with a bar for the first amount. `labels` maps headings to keys.

    A column that is empty or all ones is left out, and so is a table whose first column is empty.
    """
    shown, rest = (rows, rows[:0]) if len(rows) <= top + 1 else (rows[:top], rows[top:])
    first, *others = labels
    if not any(row[labels[first]] for row in rows):
        return
    kept = [x for x in others if any(row[labels[x]] not in (None, "", 1) for row in shown)]
    whole = sum(row[amounts[0].key] for row in rows)

    def figures(group: Sequence[Row]) -> list[object]:
        sums = [sum(row[amount.key] for row in group) for amount in amounts]
        texts = [amount.text(n) if n else "" for amount, n in zip(amounts, sums, strict=True)]
        return [texts[0], _share(sums[0] / (whole or 1)), *texts[1:]]

    cells = [
        [_label(row, labels[first]) or "(unknown)", *figures([row]), *(_label(row, labels[x]) for x in kept)]
        for row in shown
    ]
    if rest:
        cells.append([plain(f"{len(rest):,} more", "dim"), *figures(rest)])
    names = [amount.heading for amount in amounts]
    numeric = [*names, *(x for x in kept if isinstance(rows[0][labels[x]], int))]
    yield table([first, names[0], "Share", *names[1:], *kept], cells, numeric=numeric)


def tree(heading: str, key: str, amounts: Sequence[Amount], rows: Sequence[Row], top: int) -> Iterator[Table]:
    """`key` holds a path with slashes. Each row is the sum of all under it, and only the largest are shown.

    An amount that is nothing throughout is left out.
    """
    amounts = [amount for amount in amounts if amount is amounts[0] or any(row[amount.key] for row in rows)]
    sums: dict[tuple[str, ...], list[int]] = {}
    for row in rows:
        path = tuple(row[key].split("/")[:_DEEPEST]) if row[key] else ()
        for length in range(bool(path), len(path) + 1):
            so_far = sums.get(path[:length], [0] * len(amounts))
            sums[path[:length]] = [n + row[amount.key] for n, amount in zip(so_far, amounts, strict=True)]
    if not any(sums):
        return
    whole = sum(row[amounts[0].key] for row in rows)
    cells = []
    for label, figures in _branches(sums, top):
        texts = [amount.text(n) if n else "" for amount, n in zip(amounts, figures, strict=True)]
        cells.append([label or "(none)", texts[0], _share(figures[0] / (whole or 1)), *texts[1:]])
    names = [amount.heading for amount in amounts]
    yield table([heading, names[0], "Share", *names[1:]], cells, numeric=names)


def _branches(sums: Mapping[tuple[str, ...], list[int]], top: int) -> Iterator[tuple[str, list[int]]]:
    """The largest, each indented under its parent. A parent that equals its child shares the child's row."""
    merged = {path[:-1] for path in sums if len(path) > 1 and sums[path[:-1]] == sums[path]}
    shown = sorted(sums.keys() - merged, key=lambda path: ([-n for n in sums[path]], path))[:top]
    rank = {path: position for position, path in enumerate(shown)}
    parents = {path: [path[:n] for n in range(1, len(path)) if path[:n] in rank] for path in shown}
    for path in sorted(shown, key=lambda path: [rank[x] for x in (*parents[path], path)]):
        above = parents[path]
        yield "  " * len(above) + "/".join(path[len(above[-1]) if above else 0 :]).replace("\n", "\\n"), sums[path]


def _label(row: Row, key: str) -> str:
    value = row[key]
    if key == "source":
        return source_text(value)
    text = f"{value:,}" if isinstance(value, int) else value or ""
    return f"{text[: _LONGEST_LABEL - 1]}…" if key == "shape" and len(text) > _LONGEST_LABEL else text


def _share(fraction: float) -> Text:
    full, part = divmod(round(fraction * _BAR_WIDTH * 8), 8)
    return plain(f"{fraction:4.0%} ") + plain("█" * full + _EIGHTHS[part].strip(), "cyan")
