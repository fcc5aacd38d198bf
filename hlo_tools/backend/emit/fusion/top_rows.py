"""The operand and results of a top-k, seen as rows along the last dimension."""

from __future__ import annotations

from hlo_tools.analysis.indices import Index, Point
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sort_keys import MAX_LENGTH, integer_key
from hlo_tools.backend.emit.fusion.sort_rows import Rows
from hlo_tools.backend.loop_ir.nodes import I32, Value
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.graph import Computation, Instruction


class TopRows(Rows):
    def __init__(self, body: Computation, hero: Instruction) -> None:
        super().__init__(body, hero, hero.operands[0].array.rank - 1)
        if self.length > MAX_LENGTH:
            raise UnsupportedError(f"topk cannot give s32 indices into {self.length} elements", place=hero.place)

    def key(self, e: Emitter, row: Point, position: Index) -> Value:
        (x,) = self.read(e, 0, row, position)
        return integer_key(e.b, self.hero.operands[0].array.type, x, descending=self.hero.op.largest)

    def move(self, e: Emitter, row: Point, source: Value, target: Value) -> None:
        """The second result takes the position itself."""
        (values, indices), point = e.results(self.body), (*row, e.variable(target, self.hero.op.k))
        e.store(values, point, self.read(e, 0, row, e.variable(source, self.length)))
        e.store(indices, point, (e.b.cast("trunc", source, I32),))
