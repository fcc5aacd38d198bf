"""Where one run departs from another: the first value that the other never computes, among those that matter.

Names and structure play no part, so the two modules may be written quite differently. They then have many values of
their own, but each soon leads to one that both compute. A value matters if it reaches an output that differs through
nothing but such new values.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from hlo_tools.debug.diff.sketches import SketchIndex
from hlo_tools.debug.diff.value_log import Event, ValueLog
from hlo_tools.ir import ops
from hlo_tools.ir.graph import post_order
from hlo_tools.ir.op import Trait
from hlo_tools.ir.sources import metadata_of

# These say little by themselves, and JAX gives constants the line of the caller. So their first user is named.
_SILENT = (ops.Constant, ops.Iota, ops.Broadcast, ops.Reshape, ops.Copy, ops.Bitcast)
_TOLERANCE = 1e-4  # relative; it is above the rounding of long sums in f32
_FEW_VALUES = 8  # elements
_CANDIDATES = 8  # for a twin; a loop may compute one value many times


class Operand(NamedTuple):
    event: Event
    twin: Event | None  # the same value in the other run


class Departure(NamedTuple):
    event: Event
    operands: list[Operand]
    twin: Event | None  # set only if the output itself is a value that the other run computes, but does not give there
    number: int

    @property
    def rank(self) -> tuple[bool, int]:
        """For a choice among devices. What arrives from another device departed there."""
        return bool(self.event.instr.op.traits & Trait.COLLECTIVE) or self.twin is not None, self.number


def departure(log: ValueLog, other: ValueLog, outputs: Sequence[int]) -> Departure:
    """`outputs` are the positions of those that differ: at least one."""
    search, ends = _Search(log, other), [log.outputs[position] for position in outputs]
    gaps = (log.events[log.outputs[i]].sketch.distance(other.events[other.outputs[i]].sketch) for i in outputs)
    # A difference may fade on its way, as under a mean. The way is then followed with a tolerance below what is left.
    fine = min(_TOLERANCE, max(gaps) / 10)
    new = search.new_values(ends, fine)
    number, tolerance = next(
        ((x, tolerance) for tolerance in (_TOLERANCE, fine) for x in new if search.is_cause(x, tolerance)),
        (min(ends), fine),
    )
    event = log.events[number]
    operands = [Operand(log.events[x], search.twin(x, tolerance)) for x in event.operands]
    return Departure(event, operands, search.twin(number, tolerance), number)


class _Search:
    def __init__(self, log: ValueLog, other: ValueLog) -> None:
        self._events, self._others = log.events, other.events
        self._index = SketchIndex([x.sketch for x in other.events])
        self.twin = cache(self._twin)

    def new_values(self, ends: list[int], tolerance: float) -> list[int]:
        """Those that reach an end through new values alone, in the order of the run."""

        def new(numbers: Sequence[int]) -> list[int]:
            return [x for x in numbers if not self.twin(x, tolerance)]

        return sorted(post_order(new(ends), lambda x: new(self._events[x].operands)))

    def is_cause(self, number: int, tolerance: float) -> bool:
        instr, _, operands, *_ = self._events[number]
        if isinstance(instr.op, _SILENT) or self.twin(number, tolerance):
            return False
        return not isinstance(instr.op, ops.Convert) or bool(self.twin(operands[0], tolerance))

    def _twin(self, number: int, tolerance: float) -> Event | None:
        event = self._events[number]
        found = (self._others[x] for x in self._index.close_to(event.sketch, tolerance))
        if _may_match_by_chance(event):
            role = _role(event)
            found = (x for x in found if _role(x) == role)
        return min(islice(found, _CANDIDATES), key=lambda x: event.sketch.distance(x.sketch), default=None)


def _may_match_by_chance(event: Event) -> bool:
    """Nearly every run computes a true and a 3 somewhere, so such a twin must also come from the same operation."""
    type, size, _ = event.sketch.key
    is_computed = bool(event.operands) and not event.instr.op.traits & Trait.MOVES_DATA
    return is_computed and size <= _FEW_VALUES and not type.is_inexact


def _role(event: Event) -> tuple[str, str]:
    return event.instr.op.opcode, metadata_of(event.instr).get("op_name", "").rpartition("/")[2]
