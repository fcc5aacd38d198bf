"""Rules for maximum, minimum and clamp. They give NaN for NaN, and take -0 to be less than +0."""

from __future__ import annotations

from typing import Any, NamedTuple

from hlo_tools.analysis.ranges import greatest, least, value_range
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.patterns import is_constant, uniform_value
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.simplify.algebraic.facts import is_limited_by

RULES = Rules()
rule = RULES.rule

_LIMITS = (ops.Maximum, ops.Minimum, ops.Clamp)


@rule(ops.Maximum, ops.Minimum)
def decide_extreme(instr: Instruction, b: Builder) -> Instruction | None:
    """max(x, y) -> x, where x is known to be no less, and y is never NaN"""
    x, y = instr.operands
    return _known_extreme(x, y, isinstance(instr.op, ops.Maximum))


@rule(ops.Clamp)
def drop_idle_clamp(instr: Instruction, b: Builder) -> Instruction | None:
    """clamp(low, x, high) -> x, min(x, high) or max(x, low), where x is known to be within both limits, or one"""
    low, x, high = instr.operands
    if raised := _known_extreme(x, low, True):
        if kept := _known_extreme(raised, high, False):
            return kept if kept.array.rank else b.broadcast(kept, x.array.dims)
        return _limited(b, raised, high, False)
    is_idle = _known_extreme(x, high, False) is x and _known_extreme(low, high, False) is low
    return _limited(b, x, low, True) if is_idle else None


@rule(ops.Minimum)
def limits_to_clamp(instr: Instruction, b: Builder) -> Instruction | None:
    """min(max(x, low), high) -> clamp(low, x, high), for constant limits"""
    match instr.operands:
        case [Instruction(ops.Maximum(), [x, low]) as raised, high] if len(raised.users) == 1:
            return b.emit(ops.Clamp(), low, x, high) if is_constant(low) and is_constant(high) else None
    return None


@rule(ops.Clamp)
def clamp_once(instr: Instruction, b: Builder) -> Instruction | None:
    """clamp(low, clamp(low, x, high), high) -> clamp(low, x, high)"""
    low, x, high = instr.operands
    return x if isinstance(x.op, ops.Clamp) and x.operands[::2] == (low, high) else None


@rule(ops.Minimum)
def drop_repeated_limit(instr: Instruction, b: Builder) -> Instruction | None:
    """min(clamp(low, x, high), high) -> clamp(low, x, high)"""
    for x, high in (instr.operands, instr.operands[::-1]):
        if type(x.op) is ops.Clamp and x.operands[2] is high and not x.array.type.is_complex:
            return x
    return None


@rule(*_LIMITS)
def merge_limits(instr: Instruction, b: Builder) -> Instruction | None:
    """max(max(x, 1), 2) -> max(x, 2), max(min(x, 5), 2) -> clamp(2, x, 5), and so for any two with constant limits"""
    middle = instr.operands[type(instr.op) is ops.Clamp]
    if type(middle.op) not in _LIMITS or len(middle.users) > 1 or instr.array.type.is_complex:
        return None
    inner, outer = _constant_limits(middle), _constant_limits(instr)
    if inner is None or outer is None:
        return None
    # The outer lower limit distributes over the inner minimum, and so raises the inner upper limit.
    lows, highs = inner.lows + outer.lows, [greatest([high, *outer.lows]) for high in inner.highs] + outer.highs
    if lows and highs:
        return b.emit(ops.Clamp(), b.full(instr.array, greatest(lows)), inner.x, b.full(instr.array, least(highs)))
    return b.emit(instr.op, inner.x, b.full(instr.array, greatest(lows) if lows else least(highs)))


class _Limits(NamedTuple):
    """Each list has one number or none."""

    lows: list[Any]
    x: Instruction
    highs: list[Any]


def _constant_limits(instr: Instruction) -> _Limits | None:
    if isinstance(instr.op, ops.Clamp):
        low, x, high = instr.operands
        found = _Limits([uniform_value(low)], x, [uniform_value(high)])
    else:
        x, limit = instr.operands[0], [uniform_value(instr.operands[1])]
        found = _Limits(limit, x, []) if isinstance(instr.op, ops.Maximum) else _Limits([], x, limit)
    return found if all(value is not None and value == value for value in found.lows + found.highs) else None


def _known_extreme(x: Instruction, y: Instruction, is_maximum: bool) -> Instruction | None:
    """Whichever is always the greater, or the lesser. The other must not be NaN, which would prevail."""
    ranges = {x: value_range(x), y: value_range(y)}
    for kept, dropped in ((x, y), (y, x)):
        below, above = (dropped, kept) if is_maximum else (kept, dropped)
        if not ranges[dropped].may_be_nan and (ranges[below].is_at_most(ranges[above]) or is_limited_by(below, above)):
            return kept
    return None


def _limited(b: Builder, x: Instruction, limit: Instruction, is_maximum: bool) -> Instruction | None:
    """None if one is a scalar, since its broadcast would be one more instruction."""
    return (
        b.emit(ops.Maximum() if is_maximum else ops.Minimum(), x, limit) if x.array.dims == limit.array.dims else None
    )
