"""Where a module's arithmetic and memory traffic are: by instruction, opcode, source line and layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from rich.console import RenderableType

from hlo_tools.analysis.cost import Cost, Costs, call_paths
from hlo_tools.analysis.layers import PHASES, Layer
from hlo_tools.analysis.origins import Origins
from hlo_tools.analysis.trip_counts import expected_trips
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.sources import SourceLine
from hlo_tools.passes.library.expander import Expansions
from hlo_tools.report.rankings import Row, count_column, ranking, size_column, totals_by, tree
from hlo_tools.report.tables import count_text, heading, note, size_text
from hlo_tools.report.views.places import guess_notes, place_keys
from hlo_tools.report.views.request import Report, Request
from hlo_tools.runtime.distributed.collectives import COLLECT_TARGET
from hlo_tools.runtime.host.callbacks import is_callback

_AMOUNTS = ("flops", "transcendentals", "bytes")
_NO_ARITHMETIC = {*ops.MARKER_TARGETS, COLLECT_TARGET, "AllocateBuffer", "PadToStatic", "SliceToDynamic"}
_PHASE_FLOPS = tuple(f"{phase}_flops" for phase in PHASES)
# An instruction has a share for each place that its function is called from.
_Shares = dict[tuple[SourceLine | None, Layer], list[Cost]]


def cost_data(module: Module) -> dict[str, Any]:
    """The total takes the costliest branch of a conditional, while the lists hold the instructions of every branch."""
    expansions = Expansions()
    costs = Costs(expansions)
    origins, total = Origins(module, costs), costs.total(module.entry)
    rows: list[Row] = []
    shares: _Shares = defaultdict(list)
    unknown_loops, unknown_calls, has_branches, shape_text = [], Counter[str](), False, cache(str)
    for computation, paths in call_paths(module.entry).items():
        times = paths.total()
        for instr in computation:
            if instr.op.traits & Trait.CONTROL_FLOW:
                has_branches |= isinstance(instr.op, ops.Conditional)
                if isinstance(instr.op, ops.While) and total.is_lower_bound and expected_trips(instr) is None:
                    unknown_loops.append({"name": instr.name, "source": origins.text(instr)})
            elif times and (cost := costs.of(instr)).flops + cost.transcendentals + cost.bytes:
                unknown_calls.update(_unknown_targets(instr, costs, expansions))
                for path, runs in paths.items():
                    origin = origins.provenance(instr, calls=path)
                    shares[origin.line, origin.layer].append(cost * runs)
                rows.append(
                    {
                        "name": instr.name,
                        "computation": computation.name,
                        "opcode": origins.kind(instr),
                        "shape": shape_text(instr.shape),
                        "executions": times,
                        "flops": cost.flops * times,
                        "transcendentals": cost.transcendentals * times,
                        "bytes": cost.bytes * times,
                        **place_keys(origins.provenance(instr)),
                    }
                )
    rows.sort(key=lambda row: (-row["flops"], -row["transcendentals"], -row["bytes"]))
    places = [_place_row(line, layer, parts) for (line, layer), parts in shares.items()]
    return {
        "name": module.name,
        **{amount: getattr(total, amount) for amount in _AMOUNTS},
        "is_lower_bound": total.is_lower_bound,
        "unknown_loops": unknown_loops,
        "unknown_calls": unknown_calls.total(),
        "unknown_targets": [target for target, _ in unknown_calls.most_common()],
        "has_branches": has_branches,
        "instructions": rows,
        "opcodes": totals_by("opcode", rows, _AMOUNTS),
        "sources": totals_by("source", places, _AMOUNTS),
        "layers": totals_by("layer", places, (*_AMOUNTS, *_PHASE_FLOPS)),
    }


def _unknown_targets(instr: Instruction, costs: Costs, expansions: Expansions) -> Iterator[str]:
    """Of the custom calls that it is or has fused, those that may compute something which is not counted."""
    for x in instr.op.calls if isinstance(instr.op, ops.Fusion) else (instr,):
        if isinstance(x.op, ops.CustomCall) and x.op.custom_call_target not in _NO_ARITHMETIC:
            is_printing = is_callback(x) and not x.shape.arrays()
            if not (is_printing or costs.of(x).flops or expansions(x)):
                yield x.op.custom_call_target


def _place_row(line: SourceLine | None, layer: Layer, parts: list[Cost]) -> Row:
    sums = {amount: sum(getattr(part, amount) for part in parts) for amount in _AMOUNTS}
    phases = {f"{phase}_flops": sums["flops"] * (phase == layer.phase) for phase in PHASES}
    return {"source": line and str(line), "layer": layer.name, "count": len(parts), **sums, **phases}


def cost_view(request: Request) -> Report:
    data = cost_data(request.module)
    return request.report(data, _tables(data, request.top), "instructions", "opcodes", "sources", "layers")


def _tables(data: dict[str, Any], top: int) -> Iterator[RenderableType]:
    yield heading(
        f"{data['name']}: {'at least ' * data['is_lower_bound']}{count_text(data['flops'])} flops",
        f"{count_text(data['transcendentals'])} transcendentals; {size_text(data['bytes'])} read and written",
    )
    flops, traffic = count_column("Flops", "flops"), size_column("Bytes", "bytes")
    amounts = [flops, count_column("Transc.", "transcendentals"), traffic]
    yield from ranking({"Source line": "source", "Count": "count"}, amounts, data["sources"], top)
    phases = [count_column(phase.capitalize(), f"{phase}_flops") for phase in PHASES]
    yield from tree("Layer", "layer", [flops, *phases, traffic], data["layers"], 2 * top)
    yield from ranking({"Opcode": "opcode", "Count": "count"}, amounts, data["opcodes"], top)
    labels = {"Shape": "shape", "Runs": "executions", "Source line": "source"}
    yield from ranking({"Most flops": "name", **labels}, [flops], data["instructions"], top)
    by_bytes = sorted(data["instructions"], key=lambda row: -row["bytes"])
    yield from ranking({"Most bytes": "name", **labels}, [traffic], by_bytes, top)
    if notes := list(_notes(data)):
        yield note("\n".join(notes))


def loops_text(loops: list[Row]) -> str:
    """With no rows, they are inside a library call or a reducer."""
    if not loops:
        return "a loop of unknown length counts as one iteration"
    first = f"%{loops[0]['name']}" + (f" at {loops[0]['source']}" if loops[0]["source"] else "")
    return f"{len(loops)} loop(s) of unknown length count as one iteration, such as {first}"


def _notes(data: dict[str, Any]) -> Iterator[str]:
    if loops := data["unknown_loops"]:
        yield f"{loops_text(loops)}."
    yield from guess_notes(data["instructions"], "flops")
    if data["has_branches"]:
        yield "The total takes the costliest branch of each conditional. The tables list every branch."
    if calls := data["unknown_calls"]:
        yield f"The arithmetic inside {calls:,} custom call(s) is unknown, and counts as none."
