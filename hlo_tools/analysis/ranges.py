"""Value-range analysis: bounds on all the elements of an array.

Each question looks a bounded way back and keeps no state, so a pass may ask while it edits, and stays linear.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import F8E3M4, ElementType, Specials, widens

_DEPTH = 6
_MAX_SCANNED = 1 << 16  # elements of a constant
_MAX_CHOICES = 4
# Each element of the result is one of the first operand.
_SELECTING = frozenset({ops.Broadcast, ops.Reshape, ops.Slice, ops.Transpose, ops.Reverse, ops.DynamicSlice, ops.Copy})


class Range(NamedTuple):
    """Each element lies from `low` to `high`, or is NaN. As for `maximum` and `minimum`, -0 is below +0."""

    low: Any
    high: Any
    may_be_nan: bool = False

    @property
    def is_never_negative(self) -> bool:
        """Whether each element is +0, positive or NaN."""
        return math.copysign(1, self.low) > 0

    def is_at_most(self, other: Range) -> bool:
        return _rank(self.high) <= _rank(other.low)


def _rank(x: float) -> tuple[float, float]:
    return x, math.copysign(1, x)


least: Callable[..., Any] = partial(min, key=_rank)
greatest: Callable[..., Any] = partial(max, key=_rank)

_ANY_FLOAT = Range(-math.inf, math.inf, True)
_NOT_NEGATIVE = Range(0.0, math.inf, True)


def value_range(x: Instruction, depth: int = _DEPTH) -> Range:
    """A range for the elements of an array. Of a complex one it tells nothing."""
    anything, transfers = _for_type(x.array.type)
    x = selected_from(x)
    transfer = transfers.get(type(x.op))
    found = transfer(x, depth - 1) if transfer and depth else None
    # Integers that exceed their type's limits may have wrapped to anything.
    return found if found and anything.low <= found.low and found.high <= anything.high else anything


def selected_from(x: Instruction) -> Instruction:
    """An array that has all the elements of `x`."""
    for _ in range(_DEPTH):
        if type(x.op) not in _SELECTING:
            break
        x = x.operands[0]
    return x


def choices_of(x: Instruction) -> tuple[Instruction, ...]:
    """The arrays from which `x` takes its elements, if they are few."""
    match x.op:
        case ops.Select():
            return x.operands[1:]
        case ops.DynamicUpdateSlice():
            return x.operands[:2]
        case ops.Gather() if x.operands[0].array.size:  # from an empty array it gives zeros
            return x.operands[:1]
        case ops.Concatenate() | ops.Pad() if len(x.operands) <= _MAX_CHOICES:
            return x.operands
    return ()


def holds(type: ElementType, low: int, high: int) -> bool:
    """Whether the type has each integer from `low` to `high`."""
    if type.format:
        largest = min(2 ** (type.format.mantissa_bits + 1), 2 ** (2 ** (type.format.exponent_bits - 1) - 1))
        return type.format.specials is Specials.IEEE and max(-low, high) <= largest
    return not type.is_complex and type.limits[0] <= low and high <= type.limits[1]


# A transfer function gives the range of an instruction, looking so many more instructions back, or None.
_Transfer = Callable[[Instruction, int], Range | None]


@cache
def _for_type(type: ElementType) -> tuple[Range, dict[type[Op], _Transfer]]:
    """The widest range, and the transfer functions. Only IEEE formats round, overflow and negate as those assume."""
    if not type.is_inexact:
        return Range(*type.limits), _INTEGER
    if type.format is None:
        return _ANY_FLOAT, {}
    return _ANY_FLOAT, _FLOAT if type.format.specials is Specials.IEEE else _PICKING


def _known_ranges(operands: Iterable[Instruction], depth: int) -> list[Range]:
    """Empty as soon as nothing is known of one. That is the usual case, and so the search seldom branches."""
    found = []
    for x in operands:
        found.append(value_range(x, depth))
        if found[-1] is _for_type(x.array.type)[0]:
            return []
    return found


def _of_operands(function: Callable[..., Range | None]) -> _Transfer:
    """From a function of the element type and the operands' ranges."""
    return lambda x, depth: function(x.array.type, *(value_range(y, depth) for y in x.operands))


# Any real type


def _constant(x: Instruction[ops.Constant], depth: int) -> Range | None:
    literal, size = x.op.literal, x.array.size
    if not literal.is_known or not 0 < size <= _MAX_SCANNED:
        return None
    return _scalar_range(literal) if size == 1 else _literal_range(literal)


def _literal_range(literal: Literal) -> Range | None:
    values = literal.values()
    if values.dtype.kind != "f":
        return Range(int(values.min()), int(values.max()))
    numbers = values[~np.isnan(values)]
    if not numbers.size:
        return None
    negative = np.signbit(numbers)  # NumPy leaves open which of two zeros is the lesser
    low = math.copysign(numbers.min(), -1 if negative.any() else 1)
    high = math.copysign(numbers.max(), -1 if negative.all() else 1)
    return Range(low, high, numbers.size < values.size)


_scalar_range = lru_cache(4096)(_literal_range)


def _union(x: Instruction, depth: int) -> Range | None:
    if not (ranges := _known_ranges(choices_of(x), depth)):
        return None
    lows, highs, nans = zip(*ranges, strict=True)
    return Range(least(lows), greatest(highs), any(nans))


def _rising(function: Callable[..., Any]) -> _Transfer:
    """For a function that never falls as an operand rises, and gives NaN only for NaN."""

    def transfer(type: ElementType, *ranges: Range) -> Range:
        lows, highs, nans = zip(*ranges, strict=True)
        return Range(function(*lows), function(*highs), any(nans))

    return _of_operands(transfer)


def _abs(x: Instruction, depth: int) -> Range:
    low, high, may_be_nan = value_range(x.operands[0], depth)
    zero = 0.0 if x.array.type.is_float else 0
    return Range(max(zero, low, -high), max(abs(low), abs(high)), may_be_nan)


def _negate(type: ElementType, x: Range) -> Range:
    return Range(-x.high, -x.low, x.may_be_nan)


_PICKING: dict[type[Op], _Transfer] = {
    ops.Constant: _constant,
    **dict.fromkeys((ops.Select, ops.DynamicUpdateSlice, ops.Gather, ops.Concatenate, ops.Pad), _union),
    ops.Maximum: _rising(greatest),
    ops.Minimum: _rising(least),
    ops.Clamp: _rising(lambda low, x, high: least(greatest(x, low), high)),
}


# Integers and preds


def _corners(function: Callable[..., int], *ranges: Range) -> Range:
    """For a function that is least and greatest where its operands are at their bounds."""
    values = list(starmap(function, product(*(r[:2] for r in ranges))))
    return Range(min(values), max(values))


def _wrapping(function: Callable[..., int]) -> _Transfer:
    return lambda x, depth: _corners(function, *ranges) if (ranges := _known_ranges(x.operands, depth)) else None


def _to_integer(x: Instruction, depth: int) -> Range | None:
    """A float is truncated and saturates, and NaN becomes 0."""
    source, type = x.operands[0].array.type, x.array.type
    if source.is_inexact and not type.is_integer:
        return None
    found = value_range(x.operands[0], depth)
    if not source.is_inexact:
        return found
    low, high = (int(min(max(bound, type.limits[0]), type.limits[1])) for bound in found[:2])
    return Range(min(low, 0), max(high, 0)) if found.may_be_nan else Range(low, high)


def _and(type: ElementType, x: Range, y: Range) -> Range | None:
    return Range(0, min(r.high for r in (x, y) if r.low >= 0)) if x.low >= 0 or y.low >= 0 else None


def _or(x: Instruction, depth: int) -> Range | None:
    ranges = _known_ranges(x.operands, depth)
    if not ranges or any(r.low < 0 for r in ranges):
        return None
    return Range(0, (1 << max(r.high for r in ranges).bit_length()) - 1)


def _divide(type: ElementType, x: Range, y: Range) -> Range | None:
    return _corners(lambda a, b: a // b if a >= 0 else -(-a // b), x, y) if y.low > 0 else None


def _remainder(type: ElementType, x: Range, y: Range) -> Range:
    """It has the sign of x, and x % 0 is x."""
    reach = math.inf if y.low <= 0 <= y.high else max(-y.low, y.high) - 1
    return Range(max(min(x.low, 0), -reach), min(max(x.high, 0), reach))


def _shift(x: Instruction, depth: int) -> Range | None:
    """The amount counts as unsigned, and a shift by the width or more leaves only the fill."""
    type, amount = x.array.type, value_range(x.operands[1], depth)
    if amount.low < 0:
        return None
    amount = Range(min(amount.low, type.bits), min(amount.high, type.bits))
    if isinstance(x.op, ops.ShiftLeft) and amount.low == type.bits:
        return Range(0, 0)
    value = value_range(x.operands[0], depth)
    if isinstance(x.op, ops.ShiftRightLogical) and value.low < 0:
        value = Range(0, (1 << type.bits) - 1)
    elif isinstance(x.op, ops.ShiftRightArithmetic) and value.high >> (type.bits - 1) > 0:
        return None  # an unsigned type fills with its top bit too
    return _corners(operator.lshift if isinstance(x.op, ops.ShiftLeft) else operator.rshift, value, amount)


_INTEGER: dict[type[Op], _Transfer] = {
    **_PICKING,
    ops.Iota: lambda x, depth: Range(0, max(x.array.dims[x.op.iota_dimension] - 1, 0)),
    ops.Convert: _to_integer,
    ops.Add: _wrapping(operator.add),
    ops.Subtract: _wrapping(operator.sub),
    ops.Multiply: _wrapping(operator.mul),
    ops.Negate: _of_operands(_negate),
    ops.Abs: _abs,
    ops.Sign: _rising(lambda x: (x > 0) - (x < 0)),
    ops.Not: _of_operands(lambda type, x: Range(sum(type.limits) - x.high, sum(type.limits) - x.low)),
    ops.And: _of_operands(_and),
    ops.Or: _or,
    ops.Xor: _or,
    ops.Divide: _of_operands(_divide),
    ops.Remainder: _of_operands(_remainder),
    **dict.fromkeys((ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic), _shift),
    **dict.fromkeys((ops.Popcnt, ops.CountLeadingZeros), lambda x, depth: Range(0, x.array.type.bits)),
}


# Floats. Of an op that rounds, only the sign is followed: a backend's math function may pass a bound by an ulp.


def _to_float(x: Instruction, depth: int) -> Range | None:
    source, type = x.operands[0].array.type, x.array.type
    found = value_range(x.operands[0], depth)
    if widens(source, type) or (not source.is_inexact and holds(type, found.low, found.high)):
        return Range(float(found.low), float(found.high), found.may_be_nan)
    assert type.format is not None
    is_finite = not source.is_inexact and source.bits <= type.format.exponents[1]
    reach = 2.0**source.bits if is_finite else math.inf
    return Range(0.0 if found.is_never_negative else -reach, reach, found.may_be_nan)


def _keeping_sign(x: Instruction, depth: int) -> Range | None:
    is_square = isinstance(x.op, ops.Multiply) and x.operands[0] is x.operands[1]
    return _NOT_NEGATIVE if is_square or all(value_range(y, depth).is_never_negative for y in x.operands) else None


def _rounded(type: ElementType, x: Range) -> Range | None:
    if type is F8E3M4:  # its greatest number, 15.5, rounds up to infinity
        return None
    return Range(float(np.floor(x.low)), float(np.ceil(x.high)), x.may_be_nan)


_FLOAT: dict[type[Op], _Transfer] = {
    **_PICKING,
    ops.Iota: lambda x, depth: Range(0.0, math.inf),
    ops.Convert: _to_float,
    ops.Negate: _of_operands(_negate),
    ops.Abs: _abs,
    **dict.fromkeys((ops.Exponential, ops.Logistic), lambda x, depth: _NOT_NEGATIVE),
    **dict.fromkeys((ops.Add, ops.Multiply, ops.Divide, ops.Sqrt, ops.Rsqrt), _keeping_sign),
    **dict.fromkeys((ops.Floor, ops.Ceil, ops.RoundNearestAfz, ops.RoundNearestEven), _of_operands(_rounded)),
}
