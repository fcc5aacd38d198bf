"""What is known of the elements of arrays. Each question looks a bounded way back, to keep the pass linear."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from hlo_tools.analysis.ranges import choices_of, selected_from, value_range
from hlo_tools.analysis.reducers import is_sum
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Specials
from hlo_tools.passes.patterns import repeated_element

_DEPTH = 3
_MAX_SCANNED = 1 << 16  # elements of a constant
_LIMITING = frozenset({ops.Maximum, ops.Minimum, ops.Clamp, ops.Abs})


def integer_bounds(x: Instruction) -> tuple[int, int]:
    """A least and a greatest value for the elements of an integer or pred array."""
    return value_range(x)[:2]


def is_never_minus_zero(x: Instruction, depth: int = _DEPTH, known: Container[Instruction] = ()) -> bool:
    """Of a float array; it holds for the `known` ones. A sum is -0 only if all its terms are: it cannot underflow."""
    if x in known or (x := selected_from(x)) in known:
        return True
    if type(x.op) is ops.Constant and x.op.literal.is_known and 0 < x.array.size <= _MAX_SCANNED:
        values = x.op.literal.values()
        return not (np.signbit(values) & (values == 0)).any()
    if isinstance(x.op, ops.Iota) or (isinstance(x.op, ops.Convert) and not x.operands[0].array.type.is_inexact):
        return True
    if not depth or (x.array.type.format and x.array.type.format.specials is Specials.NONE):
        return False
    if isinstance(x.op, ops.Add | ops.Subtract):
        terms = x.operands if isinstance(x.op, ops.Add) else x.operands[:1]
        return any(is_never_minus_zero(term, depth - 1, known) for term in terms)
    if parts := choices_of(x):
        return all(is_never_minus_zero(part, depth - 1, known) for part in parts)
    if isinstance(x.op, ops.Reduce) and is_sum(x.op.to_apply):
        return is_never_minus_zero(x.operands[1], depth - 1, known)
    if isinstance(x.op, ops.Scatter) and is_sum(x.op.to_apply):
        return is_never_minus_zero(x.operands[0], depth - 1, known)
    return value_range(x, depth + 1).is_never_negative


def is_limited_by(x: Instruction, y: Instruction, depth: int = _DEPTH) -> bool:
    """Whether x <= y at each position where neither is NaN, since one is made from the other, as max(x, z) is."""
    if x is y or (depth < _DEPTH and (repeated_element(x) or x) is repeated_element(y)):
        return True
    if not depth or (type(x.op) not in _LIMITING and type(y.op) not in _LIMITING):
        return False
    return _bounds_below(x, y, depth - 1) or _bounds_above(x, y, depth - 1)


def _bounds_below(x: Instruction, y: Instruction, depth: int) -> bool:
    """x <= y, by how `y` is made."""
    match y:
        case Instruction(ops.Maximum() | ops.Abs(), operands):
            return any(is_limited_by(x, z, depth) for z in operands)
        case Instruction(ops.Minimum(), operands):
            return all(is_limited_by(x, z, depth) for z in operands)
        case Instruction(ops.Clamp(), [*raised, high]):
            return is_limited_by(x, high, depth) and any(is_limited_by(x, z, depth) for z in raised)
    return False


def _bounds_above(x: Instruction, y: Instruction, depth: int) -> bool:
    """x <= y, by how `x` is made."""
    match x:
        case Instruction(ops.Minimum(), operands):
            return any(is_limited_by(z, y, depth) for z in operands)
        case Instruction(ops.Maximum(), operands):
            return all(is_limited_by(z, y, depth) for z in operands)
        case Instruction(ops.Clamp(), [*raised, high]):
            return is_limited_by(high, y, depth) or all(is_limited_by(z, y, depth) for z in raised)
    return False
