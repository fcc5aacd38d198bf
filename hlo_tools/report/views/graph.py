"""The view `graph`: DOT as it is, or laid out by Graphviz as a picture."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from hlo_tools.analysis.origins import Origins
from hlo_tools.errors import HloError
from hlo_tools.formats.dot import Drawing

if TYPE_CHECKING:
    from hlo_tools.report.views.request import Request

_FORMATS = {".svg": "svg", ".png": "png"}
_MOST_NODES = 3000  # Graphviz's time grows faster than the square of this, and it cannot be interrupted
_MOST_TIDY_NODES = 300
_FAST_LAYOUT = {"nslimit": "1", "nslimit1": "1", "mclimit": "0.1", "splines": "line"}
_PNG = {"dpi": "110", "size": "100,100"}  # the size is a limit, in inches


def graph_view(request: Request) -> str | bytes:
    drawing = Drawing(
        request.module,
        Origins(request.module).of,
        around=request.find(request.instruction) if request.instruction else None,
        radius=request.flags["radius"],
        open_fusions=request.flags["fusions"] == "open",
    )
    format = request.flags["graph_format"] or _FORMATS.get(os.path.splitext(request.output)[1].lower(), "dot")
    return drawing.text if format == "dot" else picture(drawing, format)


def picture(drawing: Drawing, format: str) -> str | bytes:
    """The text of an SVG, or the bytes of a PNG."""
    if drawing.size > _MOST_NODES:
        raise HloError(
            f"the graph has {drawing.size:,} nodes, and a picture holds at most {_MOST_NODES:,}",
            hint="draw a part with --around=NAME, or write DOT, which has no limit",
        )
    try:
        import pygraphviz
    except ImportError:
        hint = "pip install 'hlo_tools[graph]', or write DOT, which needs nothing"
        raise HloError(f"drawing {format.upper()} needs pygraphviz", hint=hint) from None
    graph = pygraphviz.AGraph(string=drawing.text)
    graph.graph_attr.update(_FAST_LAYOUT if drawing.size > _MOST_TIDY_NODES else {})
    graph.graph_attr.update(_PNG if format == "png" else {})
    data: bytes = graph.draw(format=format, prog="dot")
    return data.decode() if format == "svg" else data
