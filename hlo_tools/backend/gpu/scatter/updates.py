"""The updates of a scatter, as every method of applying them sees them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import ZERO, Index, Point, unflattened
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.scatter_windows import ScatterWindows
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction


class Scatter(ScatterWindows):
    """Each dimension of the updates has one of four roles. Two updates can collide only if they agree in the first two.

    `rows` are batching dimensions, and `free` are window dimensions that no index moves. `vectors` pick the index
    vector, and `sliding` are window dimensions that an index moves. An *item* is a point of the last two. Its *key*
    numbers the point that it updates among those of the result's indexed dimensions.
    """

    def __init__(self, body: Computation, hero: Instruction[ops.Scatter]) -> None:
        super().__init__(hero)
        self.body, self.indexed = body, sorted(self.op.scatter_dims_to_operand_dims)
        self.rows = [self.follows[d] for d in self.op.input_batching_dims]
        self.free = [u for d, u in self.follows.items() if d not in self.indexed and u not in self.rows]
        self.vectors = [u for u in self.batch if u not in self.rows]
        self.sliding = [u for d, u in self.follows.items() if d in self.indexed]
        # The result starts as the operand if it is updated in place, and otherwise as this constant array.
        self.fill = None if isinstance(hero.operands[0].op, ops.Parameter) else hero.operands[0]
        self.items, self.key_dims = self.vectors + self.sliding, [self.dims[d] for d in self.indexed]
        self.key_count = math.prod(self.key_dims)
        self.overwrites = not any(
            old.users or old is self.op.to_apply.root for old in self.op.to_apply.parameters[: len(self.updates)]
        )

    @property
    def is_empty(self) -> bool:
        return 0 in self.dims + self.sizes

    def count(self, dimensions: list[int]) -> int:
        return math.prod(self.sizes_of(dimensions))

    def moved(self, source: Point, dimensions: list[int], indices: Point) -> Point:
        changes = dict(zip(dimensions, indices, strict=True))
        return tuple(changes.get(u, index) for u, index in enumerate(source))

    def numbered(self, e: Emitter, source: Point, dimensions: list[int], number: Value) -> Point:
        """`source`, moved to the point with this number among those that some dimensions span."""
        indices = unflattened(e.variable(number, self.count(dimensions)), self.sizes_of(dimensions))
        return self.moved(source, dimensions, indices)

    def source(self, row: Point, item: Index, free: Index = ZERO) -> Point:
        """The update with these numbers among the items and among the points of the free dimensions."""
        indices = row + unflattened(item, self.sizes_of(self.items)) + unflattened(free, self.sizes_of(self.free))
        return self.moved((ZERO,) * len(self.sizes), self.rows + self.items + self.free, indices)

    def key(self, e: Emitter, row: Point, item: Index) -> Value:
        """It is `key_count` for a window that does not fit."""
        source = self.source(row, item)
        starts, key = self.starts(e, source), e.b.index(0)
        for d in self.indexed:
            key = key * self.dims[d] + starts[d] + (e.value(source[self.follows[d]]) if d in self.follows else 0)
        return e.b.select(self.fits(e, source), key, self.key_count)

    def target_of_key(self, key: Index, source: Point) -> Point:
        indices = dict(zip(self.indexed, unflattened(key, self.key_dims), strict=True))
        return tuple(indices.get(d, unmoved) for d, unmoved in enumerate(self.target({}, source)))

    @property
    def covers_keys(self) -> bool:
        """Whether an update of a key changes every element that has that key in its row."""
        return self.count(self.rows) * self.key_count * self.count(self.free) == math.prod(self.dims)

    def store_fill(self, e: Emitter, points: Sequence[Point]) -> None:
        assert self.fill is not None
        for point, element in [(point, e.read(self.fill, point)) for point in points]:
            e.store(e.results(self.body)[0], point, element)

    def read(self, e: Emitter, source: Point) -> list[Element]:
        return [e.read(x, source) for x in self.updates]

    def combined(self, e: Emitter, old: Sequence[Element], new: Sequence[Element]) -> list[Element]:
        return e.call(self.op.to_apply, [*old, *new])
