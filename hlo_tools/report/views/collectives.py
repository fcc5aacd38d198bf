"""What a module's devices send to one another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from hlo_tools.analysis.communication import Exchange, exchanges, open_ended_loops
from hlo_tools.analysis.origins import Origins
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.ops.collectives import GroupCollective
from hlo_tools.ir.shapes import braces
from hlo_tools.report.rankings import ranking, size_column, totals_by
from hlo_tools.report.tables import heading, note, size_text
from hlo_tools.report.views.request import Report, Request
from hlo_tools.runtime.distributed.collectives import COLLECT_TARGET

_IDS_SHOWN = 4


def collectives_data(module: Module) -> dict[str, Any]:
    origins, found = Origins(module), list(exchanges(module))
    loops = open_ended_loops(module, [instr for instr, times, exchange in found if times * exchange.sent_bytes])
    rows = [
        {
            "name": instr.name,
            "opcode": instr.op.opcode,
            "shape": ", ".join(str(x.shape) for x in instr.operands),
            "groups": _groups_text(instr, exchange),
            "group_size": exchange.group_size,
            "executions": times,
            "operand_bytes": exchange.operand_bytes,
            "bytes": exchange.sent_bytes * times,
            "source": origins.text(instr),
        }
        for instr, times, exchange in found
    ]
    rows.sort(key=lambda row: -row["bytes"])
    patterns = [row | {"pattern": f"{row['opcode']} over {row['groups']}"} for row in rows]
    return {
        "name": module.name,
        "replicas": module.replica_count,
        "partitions": module.num_partitions,
        "bytes": sum(row["bytes"] for row in rows),
        "awaits_partitioning": _awaits_partitioning(module),
        "unknown_loops": [{"name": loop.name, "source": origins.text(loop)} for loop in loops],
        "runtime_calls": sum(getattr(x.op, "custom_call_target", "") == COLLECT_TARGET for x in module.instructions()),
        "collectives": rows,
        "patterns": totals_by("pattern", patterns, ["bytes", "executions"]),
        "sources": totals_by("source", rows, ["bytes"]),
    }


def _awaits_partitioning(module: Module) -> bool:
    return not (module.is_scheduled or module.partitioning) and any(x.sharding for x in module.instructions())


def _groups_text(instr: Instruction, exchange: Exchange) -> str:
    """How many groups there are, and how the first starts."""
    if not exchange.groups:
        return f"all {exchange.group_size}" if isinstance(instr.op, GroupCollective) else "a channel"
    first, *others = exchange.groups
    ids = braces(first if len(first) <= _IDS_SHOWN else (*first[:2], "…", first[-1])) + ",…" * bool(others)
    kind = f"of {len(first)}" if isinstance(instr.op, GroupCollective) else "pair(s)"
    return f"{len(exchange.groups)} {kind} {ids}"


def collectives_view(request: Request) -> Report:
    data = collectives_data(request.module_with_collectives)
    return request.report(data, _tables(data, request.top), "collectives", "patterns", "sources")


def _tables(data: dict[str, Any], top: int) -> Iterator[RenderableType]:
    rows = data["collectives"]
    answer = f"each device sends {size_text(data['bytes'])} in a run" if rows else "no collectives"
    counted = {"collectives": len(rows), "replicas": data["replicas"], "partitions": data["partitions"]}
    yield heading(f"{data['name']}: {answer}", ", ".join(f"{n:,} {what}" for what, n in counted.items() if n > 1))
    sent = [size_column("Sent", "bytes")]
    counts = {"Count": "count", "Runs": "executions"}
    yield from ranking({"Operation and groups": "pattern", **counts}, sent, data["patterns"], top)
    yield from ranking({"Source line": "source", "Count": "count"}, sent, data["sources"], top)
    labels = {"Operands": "shape", "Groups": "groups", "Runs": "executions", "Source line": "source"}
    yield from ranking({"Instruction": "name", **labels}, sent, rows, top)
    notes = [
        "Bytes are those of a ring algorithm. A loop of unknown length counts as one iteration.",
        "'8 of 2 {0,8},…' is 8 groups of 2 devices, of which the first is {0,8}.",
    ] * bool(rows)
    if data["awaits_partitioning"]:
        notes.append("It has shardings. If it is yet to be partitioned, --platform=cpu shows what that adds.")
    if notes:
        yield note("\n".join(notes))
