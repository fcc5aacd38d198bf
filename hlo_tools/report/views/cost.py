"""Where a module's arithmetic and memory traffic are: by instruction, by opcode and by source line."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from rich.console import RenderableType

from hlo_tools.analysis.cost import Costs, executions
from hlo_tools.analysis.origins import Origins
from hlo_tools.analysis.trip_counts import expected_trips
from hlo_tools.ir import ops
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.passes.library.expander import Expansions
from hlo_tools.report.rankings import Row, count_column, ranking, size_column, totals_by
from hlo_tools.report.tables import count_text, heading, note, size_text
from hlo_tools.report.views.request import Report, Request

_AMOUNTS = ("flops", "transcendentals", "bytes")


def cost_data(module: Module) -> dict[str, Any]:
    """The total takes the costliest branch of a conditional, while the lists hold the instructions of every branch."""
    expansions = Expansions()
    costs = Costs(expansions)
    origins, total = Origins(module, costs), costs.total(module.entry)
    rows: list[Row] = []
    unknown_loops, unknown_calls, has_branches, shape_text = [], 0, False, cache(str)
    for computation, times in executions(module.entry).items():
        for instr in computation:
            if instr.op.traits & Trait.CONTROL_FLOW:
                has_branches |= isinstance(instr.op, ops.Conditional)
                if isinstance(instr.op, ops.While) and total.is_lower_bound and expected_trips(instr) is None:
                    unknown_loops.append({"name": instr.name, "source": origins.text(instr)})
            elif times and (cost := costs.of(instr)).flops + cost.transcendentals + cost.bytes:
                unknown_calls += isinstance(instr.op, ops.CustomCall) and not (cost.flops or expansions(instr))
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
                        "source": origins.text(instr),
                    }
                )
    rows.sort(key=lambda row: (-row["flops"], -row["transcendentals"], -row["bytes"]))
    return {
        "name": module.name,
        **{amount: getattr(total, amount) for amount in _AMOUNTS},
        "is_lower_bound": total.is_lower_bound,
        "unknown_loops": unknown_loops,
        "unknown_calls": unknown_calls,
        "has_branches": has_branches,
        "instructions": rows,
        "opcodes": totals_by("opcode", rows, _AMOUNTS),
        "sources": totals_by("source", rows, _AMOUNTS),
    }


def cost_view(request: Request) -> Report:
    data = cost_data(request.module)
    return request.report(data, _tables(data, request.top), "instructions", "opcodes", "sources")


def _tables(data: dict[str, Any], top: int) -> Iterator[RenderableType]:
    yield heading(
        f"{data['name']}: {'at least ' * data['is_lower_bound']}{count_text(data['flops'])} flops",
        f"{count_text(data['transcendentals'])} transcendentals; {size_text(data['bytes'])} read and written",
    )
    flops, traffic = count_column("Flops", "flops"), size_column("Bytes", "bytes")
    amounts = [flops, count_column("Transc.", "transcendentals"), traffic]
    yield from ranking({"Source line": "source", "Count": "count"}, amounts, data["sources"], top)
    yield from ranking({"Opcode": "opcode", "Count": "count"}, amounts, data["opcodes"], top)
    labels = {"Shape": "shape", "Runs": "executions", "Source line": "source"}
    yield from ranking({"Most flops": "name", **labels}, [flops], data["instructions"], top)
    by_bytes = sorted(data["instructions"], key=lambda row: -row["bytes"])
    yield from ranking({"Most bytes": "name", **labels}, [traffic], by_bytes, top)
    if notes := list(_notes(data)):
        yield note("\n".join(notes))


def _notes(data: dict[str, Any]) -> Iterator[str]:
    if loops := data["unknown_loops"]:
        first = f"%{loops[0]['name']}" + (f" at {loops[0]['source']}" if loops[0]["source"] else "")
        yield f"{len(loops)} loop(s) of unknown length count as one iteration, such as {first}."
    if data["has_branches"]:
        yield "The total takes the costliest branch of each conditional. The tables list every branch."
    if calls := data["unknown_calls"]:
        yield f"The arithmetic inside {calls:,} custom call(s) is unknown, and counts as none."
