"""The operands and results of a sort, seen as rows along the sorted dimension."""

from __future__ import annotations

from hlo_tools.analysis.indices import Index, Point
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import with_index
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.graph import Computation, Instruction


class Rows:
    def __init__(self, body: Computation, hero: Instruction, along: int) -> None:
        self.body, self.hero, self.along = body, hero, along
        dims = hero.operands[0].array.dims
        self.dims, self.length = dims[:along] + dims[along + 1 :], dims[along]

    def read(self, e: Emitter, number: int, row: Point, position: Index) -> Element:
        return e.read(self.hero.operands[number], with_index(row, self.along, position))

    def move(self, e: Emitter, row: Point, source: Value, target: Value) -> None:
        """Copy the element of each operand at one position to another position of its result."""
        origin, place = e.variable(source, self.length), e.variable(target, self.length)
        for number, result in enumerate(e.results(self.body)):
            e.store(result, with_index(row, self.along, place), self.read(e, number, row, origin))
