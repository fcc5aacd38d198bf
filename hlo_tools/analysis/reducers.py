"""What is known about the scalar computation of a reduction."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.types import F32, PRED, ElementType, widens


class Monoid(NamedTuple):
    """An associative and commutative operation, and its identity."""

    op: Op
    type: ElementType  # to accumulate in: floats narrower than f32 would lose the small terms of a sum
    identity: complex

    def may_repeat(self, initial: Instruction) -> bool:
        """Whether it makes no difference how often this initial value is combined into the result."""
        if is_idempotent(self.op):
            return True
        is_known = isinstance(initial.op, ops.Constant) and initial.op.literal.is_known
        return is_known and bool(initial.op.literal.values() == self.identity)


def accumulator_type(type: ElementType) -> ElementType:
    return F32 if type.is_float and type.bits < 32 else type


def monoid_of(reducer: Computation) -> Monoid | None:
    """None unless the reducer is one such operation on its two parameters, perhaps in a float that holds them."""
    root = _unconverted(reducer.root)
    if len(reducer.parameters) != 2 or {_unconverted(x) for x in root.operands} != set(reducer.parameters):
        return None
    if root.array.type.is_float and not all(widens(x.array.type, root.array.type) for x in reducer.parameters):
        return None
    type = accumulator_type(root.array.type)
    identity = _identity(root.op, type)
    return None if identity is None else Monoid(root.op, type, identity)


def commutes(reduction: Instruction) -> bool:
    """Whether the terms of a reduce, a reduce-window, a dot or a convolution may be reordered."""
    return isinstance(reduction.op, ops.Dot | ops.Convolution) or monoid_of(reduction.op.to_apply) is not None


def _unconverted(x: Instruction) -> Instruction:
    if isinstance(x.op, ops.Convert) and x.array.type.is_float and x.operands[0].array.type.is_float:
        return x.operands[0]
    return x


def _identity(op: Op, type: ElementType) -> complex | None:
    if type.is_complex:
        return complex(-0.0, -0.0) if isinstance(op, ops.Add) else None  # inf * (1 + 0i) has a NaN part
    return identity_of(op, type) if op.traits & Trait.COMMUTATIVE else None


def identity_of(op: Op, type: ElementType) -> float | None:
    """The value e with op(x, e) = x to the bit for every x. For a float sum that is -0, since -0 + 0 is 0."""
    if type.is_complex:
        return None
    low, high = (-math.inf, math.inf) if type.is_float else type.limits
    match op:
        case ops.Add():
            return -0.0 if type.is_float else 0
        case ops.Subtract() | ops.Or() | ops.Xor():
            return 0
        case ops.ShiftLeft() | ops.ShiftRightArithmetic() | ops.ShiftRightLogical():
            return 0
        case ops.Multiply() | ops.Divide() | ops.Power():
            return 1
        case ops.And():
            return all_ones(type)
        case ops.Maximum():
            return low
        case ops.Minimum():
            return high
    return None


def all_ones(type: ElementType) -> int:
    return 1 if type is PRED else -1 if type.is_signed else type.limits[1]


def commutative_op(reducer: Computation) -> Op | None:
    """The op of a reducer that is just op(x, y), where the order of x and y does not matter."""
    root = reducer.root
    plain = root.op.traits & Trait.COMMUTATIVE and set(root.operands) == set(reducer.parameters)
    return root.op if plain and root.op.commutes(root.array.type) and not isinstance(root.op, ops.Mulhi) else None


def is_sum(reducer: Computation) -> bool:
    return isinstance(commutative_op(reducer), ops.Add)


def is_idempotent(op: Op | None) -> bool:
    """Whether op(x, x) is x."""
    return isinstance(op, ops.Maximum | ops.Minimum | ops.And | ops.Or)
