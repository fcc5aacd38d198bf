"""Records: what a sort moves instead of the elements. One holds an element's keys, and then its position in the row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.backend.emit.elements import Element, from_stored, part_count, stored_type, to_stored
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import MAX_LENGTH, KeyReader, SortRows
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, I64, Type, Value
from hlo_tools.ir.graph import post_order

Record = Sequence[Value]


def type_below(count: int) -> Type:
    """A signed integer type for the numbers below `count`."""
    return I32 if count <= MAX_LENGTH else I64


class RecordOrder(ABC):
    """How to sort rows of `length` elements, of which there is one at each point of `dims`."""

    is_consistent: bool  # whether `precedes` is known to be a strict weak order

    def __init__(self, dims: Sequence[int], length: int, types: Sequence[Type]) -> None:
        self.dims, self.length, self.types = dims, length, [*types, type_below(length)]

    def record(self, e: Emitter, row: Point, position: Value) -> Record:
        return self.record_at(e, row, e.variable(position, self.length))

    def record_at(self, e: Emitter, row: Point, position: Index) -> Record:
        return [*self._keys(e, row, position), e.b.resize(e.value(position), self.types[-1], signed=False)]

    def position(self, b: LoopBuilder, record: Record) -> Value:
        return b.resize(record[-1], I64, signed=False)

    def packed(self) -> PackedKeys | None:
        """The same order on records of one integer, if they fit."""
        return None

    @abstractmethod
    def precedes(self, e: Emitter, x: Record, y: Record) -> Value: ...

    @abstractmethod
    def _keys(self, e: Emitter, row: Point, position: Index) -> list[Value]: ...


class ByKeys(RecordOrder):
    """The keys are signed integers, compared lexicographically."""

    is_consistent = True

    def __init__(self, dims: Sequence[int], length: int, keys: Sequence[tuple[KeyReader, Type]]) -> None:
        super().__init__(dims, length, [type for _, type in keys])
        self.readers = [reader for reader, _ in keys]

    def packed(self) -> PackedKeys | None:
        bits = sum(type.bits for type in self.types[:-1]) + self.length.bit_length()
        return PackedKeys(self, I32 if bits <= I32.bits else I64) if bits <= I64.bits else None

    def first_key(self, b: LoopBuilder, record: Record) -> Value:
        return record[0]

    def precedes(self, e: Emitter, x: Record, y: Record) -> Value:
        *others, last = zip(x[:-1], y[:-1], strict=True)
        result = e.b.compare("slt", *last)
        for pair in reversed(others):
            result = e.b.compare("slt", *pair) | e.b.compare("eq", *pair) & result
        return result

    def _keys(self, e: Emitter, row: Point, position: Index) -> list[Value]:
        return [read(e, row, position) for read in self.readers]


class PackedKeys(ByKeys):
    """A record is one integer: the keys in its high bits, and the position in the rest.

    All records of a row differ, so even a sorting network is stable. No position has all its bits set.
    """

    def __init__(self, order: ByKeys, type: Type) -> None:
        self._key_types = order.types[:-1]
        super().__init__(order.dims, order.length, list(zip(order.readers, self._key_types, strict=True)))
        self.types, self.key_bits = [type], sum(key.bits for key in self._key_types)

    def record_at(self, e: Emitter, row: Point, position: Index) -> Record:
        b, (type,) = e.b, self.types
        word, shift = b.resize(e.value(position), type, signed=False), type.bits
        for number, key in enumerate(self._keys(e, row, position)):
            shift -= key.type.bits
            # Only the first key's sign is the word's. The others are compared as unsigned, so theirs are flipped.
            word |= b.resize(key ^ 1 << key.type.bits - 1 if number else key, type, signed=False) << shift
        return [word]

    def position(self, b: LoopBuilder, record: Record) -> Value:
        return b.resize(record[0] & (1 << self.length.bit_length()) - 1, I64, signed=False)

    def first_key(self, b: LoopBuilder, record: Record) -> Value:
        key = self._key_types[0]
        return b.resize(b.op("lshr", record[0], self.types[0].bits - key.bits), key, signed=False)

    def precedes(self, e: Emitter, x: Record, y: Record) -> Value:
        return e.b.compare("slt", x[0], y[0])


class ByComparator(RecordOrder):
    """A record holds the elements of those operands that the comparator looks at."""

    is_consistent = False

    def __init__(self, rows: SortRows) -> None:
        self._rows, self._comparator = rows, rows.hero.op.to_apply
        needed = set(post_order([self._comparator.root], lambda instr: instr.operands))
        self._used = {n // 2: x.array.type for n, x in enumerate(self._comparator.parameters) if x in needed}
        types = [stored_type(type) for type in self._used.values() for _ in range(part_count(type))]
        super().__init__(rows.dims, rows.length, types)

    def precedes(self, e: Emitter, x: Record, y: Record) -> Value:
        sides = [self._elements(e.b, record) for record in (x, y)]
        arguments = [side.get(number, ()) for number in range(len(self._rows.hero.operands)) for side in sides]
        return e.call(self._comparator, arguments)[0][0]

    def _keys(self, e: Emitter, row: Point, position: Index) -> list[Value]:
        return [
            to_stored(e.b, type, part)
            for number, type in self._used.items()
            for part in self._rows.read(e, number, row, position)
        ]

    def _elements(self, b: LoopBuilder, record: Record) -> dict[int, Element]:
        parts = iter(record)
        return {
            number: tuple(from_stored(b, type, next(parts)) for _ in range(part_count(type)))
            for number, type in self._used.items()
        }


class Records:
    """Records in memory, as a structure of arrays, so that a warp's accesses coalesce."""

    def __init__(self, b: LoopBuilder, types: Sequence[Type], pointers: Sequence[Value]) -> None:
        self._b, self._fields = b, list(zip(pointers, types, strict=True))

    def __getitem__(self, number: Value) -> Record:
        return [self._b.load(self._b.offset(pointer, number, type), type) for pointer, type in self._fields]

    def __setitem__(self, number: Value, record: Record) -> None:
        for (pointer, type), x in zip(self._fields, record, strict=True):
            self._b.store(self._b.offset(pointer, number, type), x)


class WorkspaceRecords:
    """Memory for `count` records that lasts from one launch to the next."""

    def __init__(self, kernel: GridKernel, types: Sequence[Type], count: int) -> None:
        self._types, self._offsets = types, [kernel.reserve_workspace(count * type.bits // 8) for type in types]

    def seen_by(self, b: PhaseBuilder) -> Records:
        return Records(b, self._types, [b.workspace(offset) for offset in self._offsets])
