"""What a dump folder holds."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from hlo_tools.formats.dump_folder import DumpedModule, list_dump
from hlo_tools.report.tables import heading, note, plain, size_text, table
from hlo_tools.report.views.look_alikes import look_alikes
from hlo_tools.report.views.request import Report, input_bytes, largest_first

_ROWS = 20
_GROUPS = 5
_OTHER_KINDS = {
    r"buffer-assignment|live-range|memory-usage-report": "XLA's reports on memory",
    r"\.debug_options$|\.textproto$|\.pbtxt$|config": "options and topology",
    r"\.ll$|\.ptx$|\.o$|\.s$|thunk": "generated code",
    r"\.mlir$": "MLIR",
    r"\.dot$|\.html$": "graphs and pages",
}


def folder_view(folder: str, top: int | None) -> Report:
    modules = largest_first(list_dump(folder))
    known = {path for x in modules for step in x.steps for path in (step.text, step.proto)}
    known.update(path for x in modules for path in x.snapshots)
    others = Counter(_kind(path.name) for path in Path(folder).rglob("*") if path not in known and path.is_file())
    groups = list(look_alikes(modules))
    marks = {(group.name, id): mark for group in groups for id, mark in group.marks.items()}
    rows = [_row(x) | {"differs_by": marks.get((x.name, x.id)) or None} for x in modules]
    data = {"folder": folder, "modules": rows, "other_files": dict(others.most_common())}
    counts = Counter(x.name for x in modules)
    data["look_alikes"] = [{"name": x.name, "count": counts[x.name], "reasons": x.reasons} for x in groups]
    return Report(data | {"modules": rows[:top]}, _tables(data, top or _ROWS))


def _row(module: DumpedModule) -> dict[str, Any]:
    ends = {step.label.startswith("before_"): str(step.path) for step in module.steps if step.number is None}
    return {
        "id": module.id,
        "name": module.name,
        "bytes": input_bytes(module),
        "before_optimizations": ends.get(True),
        "after_optimizations": ends.get(False),
        "steps": sum(step.number is not None for step in module.steps),
        "snapshots": [str(path) for path in module.snapshots],
    }


def _kind(name: str) -> str:
    return next((kind for pattern, kind in _OTHER_KINDS.items() if re.search(pattern, name)), "unknown")


def _tables(data: dict[str, Any], top: int) -> Iterator[RenderableType]:
    modules, others, groups = data["modules"], data["other_files"], data["look_alikes"]
    yield heading(f"{data['folder']}: {len(modules):,} module(s)", f"and {sum(others.values()):,} other file(s)")
    rows: list[tuple[object, ...]] = [
        (
            x["id"],
            x["name"],
            size_text(x["bytes"]),
            ", ".join(end for end in ("before", "after") if x[f"{end}_optimizations"]),
            x["steps"] or "",
            len(x["snapshots"]) or "",
            *[x["differs_by"] or ""] * bool(groups),
        )
        for x in modules[:top]
    ]
    if rest := modules[top:]:
        rows.append(("", note(f"{len(rest):,} more"), size_text(sum(x["bytes"] for x in rest))))
    headings = ("Number", "Module", "Size", "Optimisation", "Steps", "Snapshots", *["Differs by"] * bool(groups))
    yield table(headings, rows, numeric=("Number", "Size", "Steps", "Snapshots"))
    if groups:
        yield plain("\n".join(f"{x['name']} x{x['count']}: {'; '.join(x['reasons'])}" for x in groups[:_GROUPS]))
        yield note("hlo-watch says why from the program itself, with the names and values of static arguments.")
    if others:
        yield table(("Other files", "Count"), others.items(), numeric=["Count"])
    yield note("--view=NAME looks into the largest module, or the one that --module names.")
