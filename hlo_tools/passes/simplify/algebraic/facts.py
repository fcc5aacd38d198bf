"""What is known of all the elements of an array. Each question looks a bounded way back, to keep the pass linear."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container

import numpy as np

from hlo_tools.analysis.reducers import is_sum
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import ElementType, Specials

Bounds = tuple[int, int]

_DEPTH = 6
_MAX_SCANNED = 1 << 16  # elements of a constant
# Each element of the result is one of the first operand.
_SELECTING = frozenset({ops.Broadcast, ops.Reshape, ops.Slice, ops.Transpose, ops.Reverse, ops.DynamicSlice, ops.Copy})
# Without overflow, each of these is least and greatest where its operands are at their bounds.
_EXTREME_AT_CORNERS: dict[type[Op], Callable[..., int]] = {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Negate: operator.neg,
    ops.Maximum: max,
    ops.Minimum: min,
    ops.Clamp: lambda low, x, high: min(max(x, low), high),
    ops.Convert: int,
}


def integer_bounds(x: Instruction, depth: int = _DEPTH) -> Bounds:
    """A least and a greatest value for the elements of an integer or pred array."""
    low, high = x.array.type.limits
    found = _unwrapped_bounds(_source(x), depth - 1) if depth else None
    return found if found and low <= found[0] and found[1] <= high else (low, high)


def _unwrapped_bounds(x: Instruction, depth: int) -> Bounds | None:
    """The bounds if integers had no limits. Where they exceed the type's, the values may have wrapped to anything."""
    if (values := _constant_values(x)) is not None:
        return int(values.min()), int(values.max())
    if isinstance(x.op, ops.Iota):
        return 0, max(x.array.dims[x.op.iota_dimension] - 1, 0)
    if choices := _choices(x):
        lows, highs = zip(*(integer_bounds(choice, depth) for choice in choices), strict=True)
        return min(lows), max(highs)
    if (function := _EXTREME_AT_CORNERS.get(type(x.op))) and not x.operands[0].array.type.is_inexact:
        corners = list(itertools.starmap(function, itertools.product(*(integer_bounds(y, depth) for y in x.operands))))
        return min(corners), max(corners)
    if isinstance(x.op, ops.And | ops.Divide | ops.Remainder | ops.ShiftRightLogical):
        return _shrunk_bounds(x.op, *(integer_bounds(y, depth) for y in x.operands))
    return None


def _shrunk_bounds(op: Op, x: Bounds, y: Bounds) -> Bounds | None:
    match op:
        case ops.And() if x[0] >= 0 or y[0] >= 0:
            return 0, min(high for low, high in (x, y) if low >= 0)
        case ops.Remainder() if y[0] > 0:
            return max(min(x[0], 0), 1 - y[1]), min(max(x[1], 0), y[1] - 1)
        case ops.Divide() if x[0] >= 0 and y[0] > 0:
            return x[0] // y[1], x[1] // y[0]
        case ops.ShiftRightLogical() if x[0] >= 0 and y[0] >= 0:
            return 0, x[1] >> y[0]
    return None


def is_never_negative(x: Instruction, depth: int = _DEPTH) -> bool:
    """Whether each element of a real array is +0, positive or NaN."""
    if not x.array.type.is_float:
        return not x.array.type.is_complex and integer_bounds(x)[0] >= 0
    x = _source(x)
    if (values := _constant_values(x)) is not None:
        return not np.signbit(values).any()
    if x.array.type.format and x.array.type.format.specials is Specials.NONE:  # a NaN converts to -0
        return False
    if isinstance(x.op, ops.Abs | ops.Exponential | ops.Logistic):
        return True
    if isinstance(x.op, ops.Multiply) and x.operands[0] is x.operands[1]:
        return True
    keeps_sign = isinstance(x.op, ops.Add | ops.Multiply | ops.Divide | ops.Sqrt | ops.Rsqrt | ops.Convert)
    parts = x.operands if keeps_sign else _choices(x)
    return bool(depth and parts) and all(is_never_negative(part, depth - 1) for part in parts)


def is_never_minus_zero(x: Instruction, depth: int = _DEPTH // 2, known: Container[Instruction] = ()) -> bool:
    """Of a float array; it holds for the `known` ones. A sum is -0 only if all its terms are: it cannot underflow."""
    if x in known or (x := _source(x)) in known:
        return True
    if (values := _constant_values(x)) is not None:
        return not (np.signbit(values) & (values == 0)).any()
    if isinstance(x.op, ops.Iota) or (isinstance(x.op, ops.Convert) and not x.operands[0].array.type.is_inexact):
        return True
    if not depth or (x.array.type.format and x.array.type.format.specials is Specials.NONE):
        return False
    if isinstance(x.op, ops.Add | ops.Subtract):
        terms = x.operands if isinstance(x.op, ops.Add) else x.operands[:1]
        return any(is_never_minus_zero(term, depth - 1, known) for term in terms)
    if parts := x.operands[:2] if isinstance(x.op, ops.DynamicUpdateSlice) else _choices(x):
        return all(is_never_minus_zero(part, depth - 1, known) for part in parts)
    if isinstance(x.op, ops.Reduce) and is_sum(x.op.to_apply):
        return is_never_minus_zero(x.operands[1], depth - 1, known)
    if isinstance(x.op, ops.Scatter) and is_sum(x.op.to_apply):
        return is_never_minus_zero(x.operands[0], depth - 1, known)
    return is_never_negative(x, depth)


def holds(type: ElementType, low: int, high: int) -> bool:
    """Whether the type has each integer from `low` to `high`."""
    if type.format:
        largest = min(2 ** (type.format.mantissa_bits + 1), 2 ** (2 ** (type.format.exponent_bits - 1) - 1))
        return type.format.specials is Specials.IEEE and max(-low, high) <= largest
    return not type.is_complex and type.limits[0] <= low and high <= type.limits[1]


def _source(x: Instruction) -> Instruction:
    for _ in range(_DEPTH):
        if type(x.op) not in _SELECTING:
            break
        x = x.operands[0]
    return x


def _choices(x: Instruction) -> tuple[Instruction, ...]:
    """The arrays from which `x` takes its elements, if they are few."""
    if isinstance(x.op, ops.Select):
        return x.operands[1:]
    return x.operands if isinstance(x.op, ops.Concatenate | ops.Pad) and len(x.operands) <= 4 else ()


def _constant_values(x: Instruction) -> np.ndarray | None:
    known = type(x.op) is ops.Constant and x.op.literal.is_known and 0 < x.array.size <= _MAX_SCANNED
    return x.op.literal.values() if known else None
