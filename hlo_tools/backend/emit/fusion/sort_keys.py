"""The keys of a sort as signed integers, in whose order the elements come."""

from __future__ import annotations

from collections.abc import Callable

from hlo_tools.analysis.indices import Index, Point
from hlo_tools.analysis.orders import Key
from hlo_tools.backend.emit.arithmetic.floats import total_order_key
from hlo_tools.backend.emit.arithmetic.narrow_floats import widen
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sort_rows import Rows
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I8, Value
from hlo_tools.ir.graph import post_order
from hlo_tools.ir.types import PRED, ElementType

MAX_LENGTH = 2**31 - 1

KeyReader = Callable[[Emitter, Point, Index], Value]  # the integer key at a position of a row


def integer_key(b: LoopBuilder, type: ElementType, x: Value, *, descending: bool, is_total: bool = True) -> Value:
    """A signed integer that is smaller for an element that comes earlier."""
    if type.is_float:
        key = total_order_key(b, type, x)
        if not is_total:  # such a comparison is no order if there is a NaN, so any place will do for one
            key = b.select(b.compare("oeq", widen(b, type, x), 0), 0, key)
    elif type is PRED:
        key = b.cast("zext", x, I8)
    else:
        key = x if type.is_signed else x ^ 1 << x.type.bits - 1
    return ~key if descending else key


def read_key(rows: Rows, key: Key, e: Emitter, row: Point, position: Index) -> Value:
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
