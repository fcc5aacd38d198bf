"""Affine indices as loop IR, and the loads and stores that they address.

One variable of an index may stand for the lanes of a vector. How the offset depends on it picks the instruction: a
scalar load, a vector load, a load and a shuffle, or a gather.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hlo_tools.analysis.affine import ZERO, Atom, FloorDiv, Index, Lookup, Point, Var, fixed, flattened, index_of
from hlo_tools.backend.emit.elements import Element, from_stored, number_element, part_count, stored_type, to_stored
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import BOOL, I32, I64, Type, Value
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import power_below
from hlo_tools.ir.types import ElementType

MAX_SHUFFLED_STRIDE = 4  # beyond this, most of what a vector load brings in would be thrown away
_NEAR_BYTES = 256


class Array(NamedTuple):
    """Dense and row-major. `invariant` says that this function never reads an element after writing it."""

    pointer: Value
    type: ElementType
    dims: tuple[int, ...]
    invariant: bool = False


class Indexer:
    """Holds the value of each index variable, and emits loads and stores.

    A load never reads outside its array. Where its index is out of range, it gives an arbitrary value.
    """

    def __init__(self, b: PhaseBuilder) -> None:
        self.b = b
        self._values: dict[Atom, Value] = {}
        self._lane_vars: dict[int, Var] = {}

    def read(self, instr: Instruction, point: Point) -> Element:
        """An element of an instruction. Indices that contain a `Lookup` need it."""
        raise NotImplementedError

    # Variables

    def variable(self, value: Value, size: int) -> Index:
        """An index for an integer, scalar (I64) or vector, that is known to lie below `size` and not below 0."""
        if isinstance(value.constant, int):
            return fixed(value.constant)
        return self.assign(Var(size), value)

    def capped(self, index: Index, size: int) -> Index:
        """The minimum of `size - 1` and an index that is never negative."""
        return index if index.within(size) else self.variable(self.b.op("smin", self.value(index), size - 1), size)

    def assign(self, var: Var, value: Value) -> Index:
        self._values[var] = value
        return index_of(var)

    def lanes(self, count: int) -> Index:
        """0, 1, ... across the lanes of a vector. A point holds at most one such index."""
        if count == 1:
            return ZERO
        if count not in self._lane_vars:
            self._lane_vars[count] = var = Var(count)
            self._values[var] = self.b.lane_numbers(I32.vector(count))
        return index_of(self._lane_vars[count])

    @contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        with self.b.loop(0, count) as counter:
            yield self.variable(counter, count)

    def is_bound(self, var: Var) -> bool:
        return var in self._values

    def lanes_at(self, point: Point) -> int:
        """How many lanes a value at this point has at most."""
        return max([self._values[var].lanes for index in point for var in index.vars], default=1)

    # Values

    def value(self, index: Index) -> Value:
        """I64 if it is a scalar. A vector is I32 where the bounds allow."""
        uniform, varying = self._separated(index)
        total = self.b.index(0)
        for term in uniform:
            total += term
        total += index.constant
        if not varying.terms:
            return total
        type = _vector_type(index)
        return self._vector(varying, type) + self.b.resize(total, type, signed=True)

    def holds(self, guards: Sequence[Index]) -> Value:
        """Whether no guard is negative."""
        condition = self.b.constant(BOOL, all(guard.high >= 0 for guard in guards))
        for guard in guards:
            condition &= self.b.compare("sge", self.value(guard), 0)
        return condition

    def _separated(self, index: Index) -> tuple[list[Value], Index]:
        """The scalar terms, those of outer loops first so that their sum is hoisted, and the vector terms."""
        uniform, varying = [], {}
        for atom, coefficient in index.terms.items():
            if (value := self._atom(atom)).lanes == 1:
                uniform.append(value * coefficient)
            else:
                varying[atom] = coefficient
        return sorted(uniform, key=lambda term: term.block.depth), Index(varying)

    def _vector(self, varying: Index, type: Type) -> Value:
        if (pattern := self._pattern(varying)) is not None:
            return self.b.constant(type.vector(len(pattern)), tuple(pattern))
        total = self.b.constant(type, 0)
        for atom, coefficient in varying.terms.items():
            total += self.b.resize(self._atom(atom), type, signed=True) * coefficient
        return total

    def _pattern(self, varying: Index) -> Sequence[int] | None:
        """The value in each lane, if that is known at compile time."""
        lane, *others = varying.vars or [None]
        if others or lane is None or lane is not self._lane_vars.get(lane.size):
            return None
        if stride := varying.stride(lane):
            return range(0, stride * lane.size, stride) if len(varying.terms) == 1 else None
        values = [varying.evaluate({lane: number}) for number in range(lane.size)]
        return None if None in values else [value or 0 for value in values]

    def _atom(self, atom: Atom) -> Value:
        value = self._values.get(atom)
        if value is None or not value.block.is_open:
            assert not isinstance(atom, Var), "a variable is used outside its loop"
            value = self._values[atom] = self._floor_div(atom) if isinstance(atom, FloorDiv) else self._lookup(atom)
        return value

    def _floor_div(self, atom: FloorDiv) -> Value:
        shift = max(0, -atom.low)  # unsigned division is cheaper, and rounds down
        return self.b.op("udiv", self.value(atom.dividend + shift * atom.divisor), atom.divisor) - shift

    def _lookup(self, atom: Lookup) -> Value:
        b, type = self.b, atom.instr.array.type
        (x,) = self.read(atom.instr, atom.point)
        wide = I64 if x.lanes == 1 or type.bits == 64 else _vector_type(index_of(atom))
        x = b.resize(x, wide, signed=type.is_signed)
        if type.is_signed:
            return b.op("smin", b.op("smax", x, atom.low), atom.high)
        return b.op("umin", x, atom.high)

    # Memory

    def address(self, array: Array, offset: Index) -> tuple[Value, Index]:
        """The address that the scalar part of an offset gives, and the part that varies across lanes."""
        scalar, parts = stored_type(array.type), part_count(array.type)
        uniform, varying = self._separated(offset * parts)
        pointer = array.pointer
        for term in uniform:
            pointer = self.b.offset(pointer, term, scalar)
        return self.b.offset(pointer, offset.constant * parts, scalar), varying

    def load(self, array: Array, point: Point) -> Element:
        if 0 in array.dims:
            return number_element(self.b, array.type, 0)
        if lane := self._strided_past_edge(array, point):
            return self._load_every_nth(array, point, lane)
        point, mask = self._in_bounds(point, array.dims)
        offset = flattened(point, array.dims)
        pointer, varying = self.address(array, offset if mask is None else self._near(array, offset, mask.lanes))
        scalar = stored_type(array.type)
        parts = (self.b.offset(pointer, part, scalar) for part in range(part_count(array.type)))
        return tuple(from_stored(self.b, array.type, self._load(array, part, varying, mask)) for part in parts)

    def _near(self, array: Array, offset: Index, lanes: int) -> Index:
        """Move a vector that lies wholly outside the array to its edge.

        x86 takes hundreds of cycles for a masked load from a page that is not mapped, even if no lane is read.
        """
        size, slack = math.prod(array.dims), _NEAR_BYTES // array.type.itemsize
        if self.b.target.is_gpu or (offset.low >= -slack and offset.high < size + slack):
            return offset
        if self.lanes_at((first := offset - self.lanes(lanes),)) > 1:
            return offset
        moved = self.b.op("smin", self.b.op("smax", self.value(first + lanes), 0), size + lanes)
        return self.variable(moved, size + lanes + 1) - lanes + self.lanes(lanes)

    def _strided_past_edge(self, array: Array, point: Point) -> Var | None:
        """The lane variable, if it takes short strides along the last dimension alone, and may leave the array."""
        if not point or point[-1].within(array.dims[-1]) or array.type.is_complex or self.lanes_at(point[:-1]) > 1:
            return None
        match [var for var in point[-1].vars if self._values[var].lanes > 1]:
            case [lane] if lane is self._lane_vars.get(lane.size) and lane.size >= 4:
                return lane if 1 < (point[-1].stride(lane) or 0) <= MAX_SHUFFLED_STRIDE else None
        return None

    def _load_every_nth(self, array: Array, point: Point, lane: Var) -> Element:
        """Two masked loads and a shuffle, as for a strided window over padding, are quicker than a masked gather."""
        stride = point[-1].terms[lane]
        first, width = point[-1] - index_of(lane) * stride, power_below(stride * (lane.size - 1))
        front, back = (self.load(array, (*point[:-1], first + start + self.lanes(width))) for start in (0, width))
        return tuple(
            self.b.shuffle(x, y, range(0, stride * lane.size, stride)) for x, y in zip(front, back, strict=True)
        )

    def _in_bounds(self, point: Point, dims: Sequence[int]) -> tuple[Point, Value | None]:
        """Clamp the scalar indices that may be out of range, and mask the lanes of the others."""
        b, inside, mask = self.b, list(point), None
        for d, (index, size) in enumerate(zip(point, dims, strict=True)):
            if index.within(size):
                continue
            if (value := self.value(index)).lanes == 1:
                inside[d] = self._clamped(index, size)
            elif not b.target.is_gpu and self._is_aligned_vector(index, size, value.lanes):
                lanes = self.lanes(value.lanes)
                inside[d] = self._clamped(index - lanes, size) + lanes
            else:
                fits = b.compare("ule", value, min(size - 1, max(index.high, 0)))
                mask = fits if mask is None else mask & fits
        return tuple(inside), mask

    def _is_aligned_vector(self, index: Index, size: int, lanes: int) -> bool:
        """Whether its lanes are neighbours that leave the range only together. Few processors can mask narrow loads."""
        first = index - self.lanes(lanes)
        return self.lanes_at((first,)) == 1 and math.gcd(size, first.constant, *first.terms.values()) % lanes == 0

    def _clamped(self, index: Index, size: int) -> Index:
        """`4 * i + 1` becomes `4 * clamp(i) + 1`, so that adjacent elements stay adjacent and aligned."""
        unit = math.gcd(size, *index.terms.values())
        rest, units = index.constant % unit, size // unit
        number = self.value((index - rest) // unit)
        return self.variable(self.b.op("smin", self.b.op("smax", number, 0), units - 1), units) * unit + rest

    def _load(self, array: Array, pointer: Value, varying: Index, mask: Value | None) -> Value:
        b, scalar = self.b, stored_type(array.type)
        if not varying.terms and mask is None:
            return b.load(pointer, scalar, invariant=array.invariant)
        pattern = self._pattern(varying)
        if pattern is not None and list(pattern) == list(range(len(pattern))):
            return b.load(pointer, scalar.vector(len(pattern)), mask, invariant=array.invariant)
        if pattern is not None and mask is None and max(pattern) - min(pattern) < MAX_SHUFFLED_STRIDE * len(pattern):
            return self._shuffled(array, pointer, pattern)
        offsets = b.splat(self._vector(varying, _vector_type(varying)), mask.lanes) if mask else self.value(varying)
        return b.gather(pointer, offsets, scalar, mask, invariant=array.invariant)

    def _shuffled(self, array: Array, pointer: Value, pattern: Sequence[int]) -> Value:
        """Two loads, which may overlap, cover the first to the last element and nothing beyond."""
        b, scalar, first = self.b, stored_type(array.type), min(pattern)
        span = max(pattern) - first + 1
        width = power_below(span)
        front, back = (
            b.load(b.offset(pointer, start, scalar), scalar.vector(width), invariant=array.invariant)
            for start in (first, first + span - width)
        )
        if width == 1:
            return front
        return b.shuffle(front, back, (n - first + (2 * width - span) * (n - first >= width) for n in pattern))

    def store(self, array: Array, point: Point, element: Element, mask: Value | None = None) -> None:
        """The point must be in range, wherever `mask` holds."""
        self.store_run(array, point, [element], mask)

    def store_run(self, array: Array, point: Point, run: Sequence[Element], mask: Value | None = None) -> None:
        """Store elements that follow one another in memory, the first at `point`."""
        b, scalar = self.b, stored_type(array.type)
        pointer, varying = self.address(array, flattened(point, array.dims))
        parts = [to_stored(b, array.type, part) for element in run for part in element]
        pattern = self._pattern(varying) if varying.terms else [0]
        if pattern is None or list(pattern) != list(range(0, len(parts) * len(pattern), len(parts))):
            for number, part in enumerate(parts):
                b.scatter(b.offset(pointer, number, scalar), self.value(varying), part, mask)
        elif len(parts) == 1 or len(pattern) == 1:
            for number, part in enumerate(parts):
                b.store(b.offset(pointer, number, scalar), b.splat(part, len(pattern)), mask)
        else:
            masks = mask and _interleaved(b, [mask] * len(parts), len(pattern))
            b.store(pointer, _interleaved(b, parts, len(pattern)), masks)


def with_index(point: Point, dimension: int, index: Index) -> Point:
    """The point with one more dimension."""
    return (*point[:dimension], index, *point[dimension:])


def _interleaved(b: PhaseBuilder, parts: Sequence[Value], lanes: int) -> Value:
    """The first lane of each part, then the second of each, and so on."""
    joined = [b.splat(part, lanes) for part in parts]
    while len(joined) > 2:
        pairs = zip(joined[::2], [*joined[1::2], joined[-1]], strict=False)
        joined = [b.shuffle(x, y, range(2 * x.lanes)) for x, y in pairs]
    return b.shuffle(joined[0], joined[1], (part * lanes + lane for lane in range(lanes) for part in range(len(parts))))


def _vector_type(index: Index) -> Type:
    return I32 if index.low >= -(2**31) and index.high < 2**31 else I64
