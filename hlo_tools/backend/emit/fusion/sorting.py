"""What every sort and top-k kernel needs: the operands seen as rows, and the keys as signed integers."""

from __future__ import annotations

from collections.abc import Callable

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.analysis.orders import Key
from hlo_tools.backend.emit.arithmetic.floats import total_order_key
from hlo_tools.backend.emit.arithmetic.narrow_floats import widen
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import with_index
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I8, I32, Value
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.types import PRED, ElementType

MAX_LENGTH = 2**31 - 1  # a position must fit in an s32

KeyReader = Callable[[Emitter, Point, Index], Value]  # the integer key at a position of a row


class SortRows:
    """The operands and results of a sort, as rows along the sorted dimension. `dims` are the other dimensions."""

    def __init__(self, body: Computation, hero: Instruction, along: int) -> None:
        self.body, self.hero, self.along = body, hero, along
        dims = hero.operands[0].array.dims
        self.dims, self.length = dims[:along] + dims[along + 1 :], dims[along]

    def read(self, e: Emitter, number: int, row: Point, position: Index) -> Element:
        return e.read(self.hero.operands[number], with_index(row, self.along, position))

    def elements(self, e: Emitter, row: Point, source: Value) -> list[Element]:
        """What each result takes from a position."""
        origin = e.variable(source, self.length)
        return [self.read(e, number, row, origin) for number in range(len(self.hero.operands))]

    def move(self, e: Emitter, row: Point, source: Value, target: Value) -> None:
        """Copy the element of each operand at one position to another position of its result."""
        origin, place = e.variable(source, self.length), e.variable(target, self.length)
        for number, result in enumerate(e.results(self.body)):
            e.store(result, with_index(row, self.along, place), self.read(e, number, row, origin))


class TopKRows(SortRows):
    """The operand and results of a top-k, as rows along the last dimension."""

    def __init__(self, body: Computation, hero: Instruction) -> None:
        super().__init__(body, hero, hero.operands[0].array.rank - 1)
        if self.length > MAX_LENGTH:
            raise UnsupportedError(f"topk cannot give s32 indices into {self.length} elements", place=hero.place)

    def key(self, e: Emitter, row: Point, position: Index) -> Value:
        (x,) = self.read(e, 0, row, position)
        return integer_key(e.b, self.hero.operands[0].array.type, x, descending=self.hero.op.largest)

    def elements(self, e: Emitter, row: Point, source: Value) -> list[Element]:
        return [*super().elements(e, row, source), (e.b.cast("trunc", source, I32),)]

    def move(self, e: Emitter, row: Point, source: Value, target: Value) -> None:
        """The second result takes the position itself."""
        (values, indices), point = e.results(self.body), (*row, e.variable(target, self.hero.op.k))
        e.store(values, point, self.read(e, 0, row, e.variable(source, self.length)))
        e.store(indices, point, (e.b.cast("trunc", source, I32),))


def integer_key(b: LoopBuilder, type: ElementType, x: Value, *, descending: bool, is_total: bool = True) -> Value:
    """A signed integer that is smaller for an element that comes earlier."""
    if type.is_float:
        key = total_order_key(b, type, x)
        if not is_total:  # -0 must equal +0. With a NaN the comparator is not an order, so a NaN may go anywhere
            key = b.select(b.compare("oeq", widen(b, type, x), 0), 0, key)
    elif type is PRED:
        key = b.cast("zext", x, I8)
    else:
        key = x if type.is_signed else x ^ 1 << x.type.bits - 1
    return ~key if descending else key


def read_key(rows: SortRows, key: Key, e: Emitter, row: Point, position: Index) -> Value:
    """Run the part of the comparator that computes a key."""
    callee = Emitter(e.b, e.lanes_at((position,)))
    needed = set(post_order([key.value], lambda instr: instr.operands))
    for number, parameter in enumerate(rows.hero.op.to_apply.parameters[::2]):
        if parameter in needed:
            callee.remember(parameter, (), rows.read(e, number, row, position))
    (value,) = callee.read(key.value, ())
    return integer_key(e.b, key.value.array.type, value, descending=key.descending, is_total=key.is_total)


def key_bits(type: ElementType) -> int:
    """The width of `integer_key`."""
    return 32 if type.is_float and type.bits < 16 else 8 * type.itemsize
