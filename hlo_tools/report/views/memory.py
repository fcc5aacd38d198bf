"""A module's peak of memory, and what is live there."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from hlo_tools.analysis.layers import PHASES, argument_path
from hlo_tools.analysis.memory import MemoryUse, Span
from hlo_tools.analysis.origins import Origins
from hlo_tools.analysis.tiles import padding_bytes
from hlo_tools.debug.measuring.arena import PLATFORMS, ArenaUse, looks_compiled_here
from hlo_tools.errors import InternalError
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.report.rankings import Row, ranking, size_column, totals_by, tree
from hlo_tools.report.tables import heading, note, plain, size_text, source_text
from hlo_tools.report.views.places import guess_notes, place_keys
from hlo_tools.report.views.request import Report, Request

_CURVE_WIDTH, _CURVE_HEIGHT = 64, 4
_LEVELS = " ▁▂▃▄▅▆▇█"
_LAYER_AMOUNTS = ("bytes", *(f"{phase}_bytes" for phase in PHASES))
_BASES = {
    "arena": "This is what the cpu platform allocates. Each thread has scratch memory as well.",
    "xla": "The peak is what XLA allocates on each device. The curve and the lists are estimates from its schedule.",
    "schedule": "An estimate from the module's schedule. The device's allocator adds gaps between the arrays.",
    "order": "An estimate: the module has no schedule, so it is taken as listed, with no fusion or sharding.\n"
    "For a closer one, give the module after optimisation, or --platform=cpu.",
}


def memory_data(module: Module, options: Options | None = None, *, compiled_for: str = "") -> dict[str, Any]:
    use, origins = _use_of(module, options or Options.of(None), compiled_for), Origins(module)
    path, spans = use.peak()
    live = sorted((_row(span, origins, path) for span in spans if span.nbytes), key=lambda row: -row["bytes"])
    kinds: Counter[str] = Counter()
    for span in spans:
        kinds[span.kind] += span.nbytes
    fixed = {f"{kind}_bytes": kinds[kind] for kind in ("argument", "result", "constant")}
    return {
        "name": module.name,
        "basis": "arena" if isinstance(use, ArenaUse) else "schedule" if module.is_scheduled else "order",
        "peak_bytes": use.peak_bytes,
        **fixed,
        "temp_bytes": use.peak_bytes - sum(fixed.values()),
        **({"arena_bytes": use.arena_bytes, "scratch_bytes": use.scratch_bytes} if isinstance(use, ArenaUse) else {}),
        "padding_bytes": sum(row["padding_bytes"] for row in live),
        "peak_at": [instr.name for instr in path],
        "peak_source": next(filter(None, map(origins.text, reversed(path))), None),
        "curve": [{"name": instr.name, "bytes": nbytes} for instr, nbytes in use.curve.items()],
        "live": live,
        "sources": totals_by("source", live, ["bytes"]),
        "layers": totals_by("layer", [_by_phase(row) for row in live if row["kind"] != "argument"], _LAYER_AMOUNTS),
        "arguments": totals_by("argument", [row for row in live if row["argument"]], ["bytes"]),
        "padding": sorted((row for row in live if row["padding_bytes"]), key=lambda row: -row["padding_bytes"]),
    }


def _use_of(module: Module, options: Options, compiled_for: str) -> MemoryUse | ArenaUse:
    if compiled_for in PLATFORMS:
        return ArenaUse(module, options, compiled_for)
    if looks_compiled_here(module):
        with contextlib.suppress(InternalError):  # it has been edited since, or is from before copy-insertion
            return ArenaUse(module, options)
    return MemoryUse(module)


def _row(span: Span, origins: Origins, path: Sequence[Instruction]) -> Row:
    instr, shape = span.instr, span.shape
    origin = origins.provenance(instr, span.leaf if shape else None, path)
    padding = padding_bytes(shape) if shape else 0
    return {
        "name": instr.name,
        "opcode": origins.kind(instr),
        "shape": f"{shape}{shape.layout if padding else ''}" if shape else "",
        "kind": span.kind,
        "bytes": span.nbytes,
        "padding_bytes": padding,
        **place_keys(origin),
        **({"source": origin.argument, "is_guess": False} if origin.argument else {}),
        "argument": origin.argument,
    }


def _by_phase(row: Row) -> Row:
    return row | {f"{phase}_bytes": row["bytes"] * (phase == row["phase"]) for phase in PHASES}


def requested_memory(request: Request) -> dict[str, Any]:
    """With XLA's own figures, if it is XLA that compiles the module."""
    data = memory_data(request.module, request.options, compiled_for=request.compiled_for)
    if request.compiled_for and request.xla:
        data |= request.xla.memory_figures(data["constant_bytes"])
    return data


def memory_view(request: Request) -> Report:
    data = requested_memory(request)
    tables = _tables(data, request.top, request.compiled_for)
    return request.report(data, tables, "live", "sources", "layers", "arguments", "padding")


def _tables(data: dict[str, Any], top: int, platform: str) -> Iterator[RenderableType]:
    parts = {"arguments": "argument", "results": "result", "constants": "constant", "temporaries": "temp"}
    sizes = ", ".join(f"{word} {size_text(n)}" for word, key in parts.items() if (n := data[f"{key}_bytes"]))
    padding = f"; {size_text(data['padding_bytes'])} of this is tile padding" if data["padding_bytes"] else ""
    place = " > ".join(f"%{name}" for name in data["peak_at"]) + f"  {source_text(data['peak_source'])}"
    yield heading(f"{data['name']}: peak {size_text(data['peak_bytes'])}", f"{sizes}{padding}\nat {place}")
    if "device" in data:
        from hlo_tools.report.views.xla import fit_verdict

        yield from fit_verdict(data)
    if len(data["curve"]) > 1:
        yield _curve([point["bytes"] for point in data["curve"]])
    size = size_column("Size", "bytes")
    labels = {"Kind": "kind", "Shape": "shape", "Source": "source"}
    yield from ranking({"Live at the peak": "name", **labels}, [size], data["live"], top)
    yield from ranking({"Source line or argument": "source", "Arrays": "count"}, [size], data["sources"], top)
    phases = [size_column(phase.capitalize(), f"{phase}_bytes") for phase in PHASES]
    yield from tree("Made in layer", "layer", [size, *phases], data["layers"], 2 * top)
    arguments = [row | {"path": "/".join(argument_path(row["argument"]))} for row in data["arguments"]]
    if any("/" in row["path"] for row in arguments):
        yield from tree("Argument, with its copies", "path", [size], arguments, top)
    wasted = [size_column("Padding", "padding_bytes"), size]
    yield from ranking({"Padded to tiles": "name", "Shape": "shape", "Source": "source"}, wasted, data["padding"], top)
    yield from map(note, guess_notes(data["live"], "bytes"))
    is_gpu = platform.startswith("cuda")
    yield note(f"This is what the {platform} platform allocates on the device." if is_gpu else _BASES[data["basis"]])


def _curve(values: list[int]) -> Text:
    """Each column shows the highest of its instructions, so that no peak is lost."""
    edges = [column * len(values) // _CURVE_WIDTH for column in range(_CURVE_WIDTH + 1)]
    highs = [max(values[edges[i] : max(edges[i + 1], edges[i] + 1)]) for i in range(_CURVE_WIDTH)]
    peak = max(highs)
    eighths = [round(high * _CURVE_HEIGHT * 8 / (peak or 1)) for high in highs]
    drawn = Text()
    for row in reversed(range(_CURVE_HEIGHT)):
        drawn += note(f"{size_text(peak * (row + 1) // _CURVE_HEIGHT):>10} ")
        drawn += plain("".join(_LEVELS[min(max(n - row * 8, 0), 8)] for n in eighths) + "\n", "cyan")
    return drawn + note(f"{'':10} {f'live over the {len(values):,} instructions of the entry':^{_CURVE_WIDTH}}")
