"""The trip count of a loop, where its condition compares a counter with a constant."""

from __future__ import annotations

import re
from typing import NamedTuple

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.shapes import ShapeIndex
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import PRED, ElementType

_MAX_LAPS = 64  # how often a counter is followed round its type before the count is given up
_MAX_SUMS = 16  # how many additions one step of a counter may take
_STATED_TRIPS = re.compile(r'"known_trip_count"\s*:\s*\{\s*"n"\s*:\s*"?(\d{1,19})\b')

_MIRRORED = {
    Direction.LT: Direction.GT,
    Direction.LE: Direction.GE,
    Direction.GT: Direction.LT,
    Direction.GE: Direction.LE,
}


class Counter(NamedTuple):
    """The integer at `path` of a loop's state. It wraps round; the loop ends after `trips` iterations."""

    path: ShapeIndex
    start: int
    step: int
    trips: int


def trip_count(loop: Instruction[ops.While]) -> int | None:
    """The exact number of times that the body runs, or None where that is unknown or the loop never ends.

    It sees through fusions, calls and copies, so it works at every stage of a compilation.
    """
    if (counter := find_counter(loop)) is not None:
        return counter.trips
    # The first test may fail whatever the body does.
    test = _source(_Value(loop.op.condition.root, (), (loop,)))
    if (comparison := _comparison(test)) is None:
        return 0 if _constant(test) == 0 else None
    value, passing = comparison
    first = _constant(value)
    return 0 if first is not None and not passing.holds(first) else None


def expected_trips(loop: Instruction[ops.While]) -> int | None:
    """`trip_count`, or else the count that XLA wrote on the loop. That may be stale, so it is only for estimates."""
    if (trips := trip_count(loop)) is not None:
        return trips
    stated = _STATED_TRIPS.search(loop.backend_config)
    return int(stated[1]) if stated else None


def find_counter(loop: Instruction[ops.While]) -> Counter | None:
    """The part of the state that moves by a constant step and alone decides when the loop ends."""
    comparison = _comparison(_source(_Value(loop.op.condition.root)), loop)
    if comparison is None:
        return None
    tested, passing = comparison
    counter, lead = _split_sum(tested, loop)
    if not isinstance(counter.instr.op, ops.Parameter):
        return None
    start = _constant(_Value(loop.operands[0], counter.path))
    previous, step = _split_sum(_Value(loop.op.body.root, counter.path), loop)
    if start is None or not _is_state(previous, loop.op.body, counter.path):
        return None
    trips = passing.steps_to_leave(start + lead, step)
    return None if trips is None else Counter(counter.path, start, step, trips)


class _Arc(NamedTuple):
    """The `length` integers from `first` on, on the circle that a wrapping type of `modulus` values forms."""

    first: int
    length: int
    modulus: int

    def holds(self, value: int) -> bool:
        return (value - self.first) % self.modulus < self.length

    def steps_to_leave(self, start: int, step: int) -> int | None:
        first, length, modulus = self
        position, step = (start - first) % modulus, step % modulus
        if step > modulus // 2:  # going down is going up, seen from the other end
            position, step = (length - 1 - position) % modulus, modulus - step
        steps = 0
        for _ in range(_MAX_LAPS):
            if position >= length:
                return steps
            if step == 0:
                break
            # The step that passes the end of the arc may jump the gap, and land on the arc again.
            lap = ceil_div(length - position, step)
            steps, position = steps + lap, (position + lap * step) % modulus
        return None


def _passing_values(direction: Direction, bound: int, type: ElementType) -> _Arc:
    low, high = type.limits
    modulus = high - low + 1
    bound = (bound - low) % modulus + low
    first, last = {
        Direction.LT: (low, bound - 1),
        Direction.LE: (low, bound),
        Direction.GT: (bound + 1, high),
        Direction.GE: (bound, high),
        Direction.EQ: (bound, bound),
        Direction.NE: (bound + 1, bound + modulus - 1),
    }[direction]
    return _Arc(first, last - first + 1, modulus)


class _Value(NamedTuple):
    """The part at `path` of an instruction's result, inside `callers`, whose operands are the parameters."""

    instr: Instruction
    path: ShapeIndex = ()
    callers: tuple[Instruction, ...] = ()

    def operand(self, number: int) -> _Value:
        return _Value(self.instr.operands[number], (), self.callers)


def _source(value: _Value) -> _Value:
    """Follow a value back through everything that only hands it on."""
    instr, path, callers = value
    while True:
        match instr.op:
            case ops.GetTupleElement(position):
                instr, path = instr.operands[0], (position, *path)
            case ops.Tuple() if path:
                instr, path = instr.operands[path[0]], path[1:]
            case ops.Fusion() | ops.Call():
                instr, callers = instr.op.callees[0].root, (*callers, instr)
            case ops.Parameter(number) if callers:
                instr, callers = callers[-1].operands[number], callers[:-1]
            case ops.Copy() | ops.Reshape() | ops.Broadcast():
                instr = instr.operands[0]
            case ops.Bitcast() if instr.operands[0].shape.arrays()[0].type is instr.shape.arrays()[0].type:
                instr = instr.operands[0]
            case _:
                return _Value(instr, path, callers)


def _is_state(source: _Value, computation: Computation, path: ShapeIndex) -> bool:
    return source.instr is computation.parameters[0] and source.path == path


def _constant(value: _Value, loop: Instruction[ops.While] | None = None) -> int | None:
    """The integer that a value is. Inside `loop`, state that starts as a constant and never changes is one too."""
    instr, path, _ = _source(value)
    if loop is not None and isinstance(instr.op, ops.Parameter):
        if not _is_state(_source(_Value(loop.op.body.root, path)), loop.op.body, path):
            return None
        instr, path, _ = _source(_Value(loop.operands[0], path))
    if not isinstance(instr.op, ops.Constant) or not instr.op.literal.is_known:
        return None
    literal = instr.op.literal
    for position in path:
        assert isinstance(literal.data, tuple)
        literal = literal.data[position]
    values = literal.values()
    return int(values.item()) if values.size == 1 and values.dtype.kind in "biu" else None


def _split_sum(value: _Value, loop: Instruction[ops.While]) -> tuple[_Value, int]:
    """A value as another value plus a constant."""
    value, total = _source(value), 0
    for _ in range(_MAX_SUMS):
        op = value.instr.op
        if not isinstance(op, ops.Add | ops.Subtract):
            break
        if (right := _constant(value.operand(1), loop)) is not None:
            value, total = _source(value.operand(0)), total + (right if isinstance(op, ops.Add) else -right)
        elif isinstance(op, ops.Add) and (left := _constant(value.operand(0), loop)) is not None:
            value, total = _source(value.operand(1)), total + left
        else:
            break
    return value, total


def _comparison(test: _Value, loop: Instruction[ops.While] | None = None) -> tuple[_Value, _Arc] | None:
    """For a comparison of an integer with a constant: that integer, and the values of it that pass."""
    op = test.instr.op
    if not isinstance(op, ops.Compare):
        return None
    type = test.instr.operands[0].array.type
    if type.is_inexact or type is PRED or op.type not in (None, op.usual_ordering(type)):
        return None
    for side, direction in enumerate([op.direction, _MIRRORED.get(op.direction, op.direction)]):
        if (bound := _constant(test.operand(1 - side), loop)) is not None:
            return test.operand(side), _passing_values(direction, bound, type)
    return None
