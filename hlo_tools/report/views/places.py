"""How the rows of the views `cost` and `memory` say where in the user's program they come from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlo_tools.analysis.origins import Provenance
from hlo_tools.report.rankings import Row


def place_keys(origin: Provenance) -> Row:
    return {"source": origin.text, "layer": origin.layer.name, "phase": origin.layer.phase, "is_guess": origin.is_guess}


def guess_notes(rows: Sequence[Row], amount: str) -> Iterator[str]:
    share = sum(row[amount] for row in rows if row["is_guess"]) / (sum(row[amount] for row in rows) or 1)
    if share >= 0.01:
        yield f"The instructions of {share:.0%} of the {amount} have no line, and are charged to a neighbour's."
