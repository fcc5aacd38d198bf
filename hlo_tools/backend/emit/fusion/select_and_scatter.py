"""Which element each window of a select-and-scatter selects."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import Index, Point, fixed, unflattened
from hlo_tools.analysis.index_maps import window_position
from hlo_tools.backend.emit.elements import select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.loop_ir.nodes import I32, I64, Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction

NO_TAP = -1
_UNROLLED_TAPS = 4


class SelectionWindow:
    """The window at one output position. Its elements, or taps, are numbered in row-major order."""

    def __init__(self, e: Emitter, hero: Instruction[ops.SelectAndScatter], place: Point) -> None:
        self.e, self.b, self.op, self.place = e, e.b, hero.op, place
        self.x, self.source, self.initial = hero.operands
        self.sizes = [window.size for window in hero.op.window]
        self.taps = math.prod(self.sizes)
        self.tap_type = I32 if self.taps < 2**31 else I64

    def select(self) -> Value:
        """The number of the tap that each lane chooses."""
        b, lanes = self.b, self.e.lanes_at(self.place)
        state: Sequence[Value] = [b.constant(self.tap_type, NO_TAP), *self.e.read(self.initial, ())]
        if self.taps > _UNROLLED_TAPS:
            return b.for_loop(0, self.taps, 1, [b.splat(part, lanes) for part in state], self._consider)[0]
        for tap in range(self.taps):
            state = self._consider(b.index(tap), state)
        return state[0]

    def _consider(self, tap: Value, state: Sequence[Value]) -> list[Value]:
        """Compare one more tap with the selection so far. `state` is the selected tap and its element."""
        b, (chosen, *best) = self.b, state
        point, guards = self.locate(tap)
        if any(guard.high < 0 for guard in guards):
            return list(state)
        candidate = self.e.read(self.x, point)
        wins = b.compare("eq", chosen, NO_TAP)
        if wins.constant != 1:
            ((keep,),) = self.e.call(self.op.select, [tuple(best), candidate])
            wins |= ~keep
        wins &= self.e.holds(guards)
        number = b.resize(tap, self.tap_type, signed=True)
        return [b.select(wins, number, chosen), *select_element(b, wins, candidate, tuple(best))]

    def locate(self, tap: Value) -> tuple[Point, list[Index]]:
        """Where a tap lies in the operand, and guards of which one is negative if it lies in the padding."""
        offsets = unflattened(self.e.variable(tap, self.taps), self.sizes)
        point, guards = [], []
        for window, index, offset, size in zip(self.op.window, self.place, offsets, self.x.array.dims, strict=True):
            position = window_position(window, index, offset)
            point.append(position // window.lhs_dilate)
            guards += [point[-1], fixed(size - 1) - point[-1], position % window.lhs_dilate * -1]
        return tuple(point), [guard for guard in guards if guard.low < 0]
