"""What a loop nest writes at each point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.analysis.indices import Point, flattened, reshaped
from hlo_tools.backend.emit.fusion.axes import Body
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.ir.graph import Computation, Instruction


class Store(NamedTuple):
    """`to[at] = instr[point]`"""

    instr: Instruction
    point: Point
    to: Array
    at: Point


def body_of(stores: Sequence[Store]) -> Body:
    return Body([store[:2] for store in stores], [flattened(store.at, store.to.dims) for store in stores])


def output_stores(body: Computation, results: list[Array], point: Point, dims: tuple[int, ...]) -> list[Store]:
    """The stores of all outputs, which have equally many elements, at a point of an array with these dimensions."""
    points = [reshaped(point, dims, result.dims) for result in results]
    return list(map(Store, outputs_of(body), points, results, points))
