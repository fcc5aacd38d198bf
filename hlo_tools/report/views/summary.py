"""A module at a glance: its signature, opcode counts and sizes."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from hlo_tools.analysis.call_graph import unfused_computations
from hlo_tools.analysis.origins import Origins
from hlo_tools.formats.selection import SymbolicSignature
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape
from hlo_tools.report.tables import heading, size_text, source_text, table
from hlo_tools.report.views.request import Report, Request

_LARGEST_LISTED = 5
_SIGNATURE_ROWS = 12


def summarize(module: Module, top: int | None = None) -> dict[str, Any]:
    """The summary as JSON data. Each instruction counts once, however often it runs."""
    instructions = list(module.instructions())
    counts = Counter(instr.op.opcode for instr in instructions)
    parameters, result = module.entry.parameters, module.entry.root.shape
    largest = heapq.nlargest(top or _LARGEST_LISTED, _computed_arrays(module), key=lambda instr: _nbytes(instr.shape))
    origins = Origins(module)
    return {
        "name": module.name,
        "computations": len(module.computations()),
        "instructions": len(instructions),
        "parameters": [{"name": parameter.name, **_sized(parameter.shape)} for parameter in parameters],
        "results": [_sized(array) for array in result.arrays()],
        "parameter_bytes": sum(_nbytes(parameter.shape) for parameter in parameters),
        "result_bytes": _nbytes(result),
        "constant_bytes": sum(_nbytes(instr.shape) for instr in instructions if isinstance(instr.op, ops.Constant)),
        "opcodes": dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))),
        "largest": [
            {"name": x.name, "opcode": x.op.opcode, **_sized(x.shape), "source": origins.text(x)} for x in largest
        ],
    }


def summary_view(request: Request) -> Report:
    top = request.flags.get("top")
    data = summarize(request.module, top)
    return request.report(data, summary_tables(data, top or _SIGNATURE_ROWS))


def signature_view(signature: SymbolicSignature) -> Report:
    """All that can be said of a program whose symbolic sizes have no values."""
    data = {
        "name": signature.name,
        "parameters": [{"name": x.name, "shape": x.text} for x in signature.parameters],
        "results": [{"shape": x.text} for x in signature.results],
        "dimensions": signature.variables,
    }
    parts = (("Parameter", signature.parameters), ("Result", signature.results))
    tables = [table((title, "Shape"), [(x.name, x.text) for x in arrays]) for title, arrays in parts if arrays]
    title = heading(f"HloModule {signature.name}", f"symbolic sizes: {', '.join(signature.variables)}")
    return Report(data, [title, *tables])


def summary_tables(summary: dict[str, Any], top: int = _SIGNATURE_ROWS) -> Iterator[RenderableType]:
    sizes = (f"{kind}s {size_text(summary[f'{kind}_bytes'])}" for kind in ("parameter", "result", "constant"))
    counts = f"{summary['instructions']:,} instruction(s) in {summary['computations']:,} computation(s)"
    yield heading(f"HloModule {summary['name']}", f"{counts}; {', '.join(sizes)}")
    for title, entries in (("Parameter", summary["parameters"]), ("Result", summary["results"])):
        rows = [(x.get("name", i), x["shape"], size_text(x["bytes"])) for i, x in enumerate(entries)]
        if len(rows) > top + 1:
            rest = entries[top:]
            rows[top:] = [(f"{len(rest):,} more", "", size_text(sum(x["bytes"] for x in rest)))]
        if rows:
            yield table((title, "Shape", "Size"), rows, numeric=["Size"])
    shares = [(name, f"{n:,}", f"{n / summary['instructions']:.1%}") for name, n in summary["opcodes"].items()]
    yield table(("Opcode", "Count", "Share"), shares, numeric=["Count", "Share"])
    if largest := summary["largest"]:
        headings = ("Largest computed", "Opcode", "Shape", "Size", "Source line" * any(x["source"] for x in largest))
        cells = [(x["name"], x["opcode"], x["shape"], size_text(x["bytes"]), source_text(x["source"])) for x in largest]
        yield table(headings, cells, numeric=["Size"])


def _computed_arrays(module: Module) -> Iterator[Instruction]:
    """Leaves out what only names an array that exists already, and what a fusion never stores."""
    names_another = ops.Parameter | ops.Constant | ops.GetTupleElement | ops.Bitcast
    for computation in unfused_computations(module):
        yield from (x for x in computation if isinstance(x.shape, ArrayShape) and not isinstance(x.op, names_another))


def _sized(shape: Shape) -> dict[str, Any]:
    return {"shape": str(shape), "bytes": _nbytes(shape)}


def _nbytes(shape: Shape) -> int:
    return sum(array.nbytes for array in shape.arrays() if UNBOUNDED not in array.dims)
