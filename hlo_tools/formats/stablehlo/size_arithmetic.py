"""Constant folding for the few small integers with which a program computes its sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.ir.types import PRED, Array

_MAX_SIZES = 128  # two for each dimension
_ELEMENTWISE: dict[type[Op], Callable[..., Any]] = {
    ops.Abs: np.abs,
    ops.Add: np.add,
    ops.And: np.bitwise_and,
    ops.Clamp: lambda low, x, high: np.minimum(np.maximum(x, low), high),
    ops.Convert: np.asarray,
    ops.Maximum: np.maximum,
    ops.Minimum: np.minimum,
    ops.Multiply: np.multiply,
    ops.Negate: np.negative,
    ops.Not: np.invert,
    ops.Or: np.bitwise_or,
    ops.Select: np.where,
    ops.Sign: np.sign,
    ops.Subtract: np.subtract,
    ops.Xor: np.bitwise_xor,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def may_hold_sizes(shape: Shape) -> bool:
    if not isinstance(shape, ArrayShape) or shape.dynamic or shape.size > _MAX_SIZES or shape.rank > 2:
        return False
    return shape.type is PRED or (shape.type.is_integer and shape.type.bits >= 32)


def size_constant(x: Instruction) -> Literal | None:
    is_one = isinstance(x.op, ops.Constant) and x.op.literal.is_known and may_hold_sizes(x.shape)
    return x.op.literal if is_one else None


def _small_constant(x: Instruction) -> Literal | None:
    """Where an operation takes sizes, they may also be of a narrow type, which is otherwise taken for data."""
    is_one = isinstance(x.op, ops.Constant) and x.op.literal.is_known and x.array.type.is_integer
    return x.op.literal if is_one and x.array.size <= _MAX_SIZES else size_constant(x)


def known_sizes(x: Instruction) -> list[int] | None:
    """The elements of a value that follows from constants and static shapes."""
    values: dict[Instruction, Literal | None] = {}
    for instr in post_order([x], lambda instr: instr.operands if may_hold_sizes(instr.shape) else ()):
        values[instr] = _small_constant(instr) or folded(instr.op, instr.operands, instr.shape, values.get)
    return None if (found := values[x]) is None else list(map(int, found.values().ravel()))


def folded(
    op: Op,
    operands: Sequence[Instruction],
    shape: Shape,
    value_of: Callable[[Instruction], Literal | None] = size_constant,
) -> Literal | None:
    """The value of an instruction, if it is size arithmetic on known operands."""
    if not operands or not may_hold_sizes(shape) or op.callees:
        return None
    known = [literal.values() for literal in map(value_of, operands) if literal]
    if len(known) < len(operands) and not isinstance(op, ops.GetDimensionSize):
        return None
    op.check(shape, *(x.shape for x in operands))
    with np.errstate(over="ignore"):
        result = _evaluate(op, known, operands[0].array, shape.dims)
    return None if result is None else Literal.from_array(np.asarray(result).astype(shape.dtype))


def _evaluate(op: Op, values: list[Array], first: ArrayShape, dims: tuple[int, ...]) -> Any:
    match op, values:
        case ops.GetDimensionSize((d,)), _:
            return None if first.is_dynamic(d) else first.dims[d]
        case ops.Compare(), [x, y]:
            return _COMPARISONS[op.direction.name](x, y)
        case ops.Divide() | ops.Remainder(), [x, y] if (y > 0).all():  # others have special cases, and are no sizes
            rest = np.fmod(x, y)
            return (x - rest) // y if isinstance(op, ops.Divide) else rest
        case ops.Power(), [x, y] if (y >= 0).all():
            return np.power(x, y)
        case ops.Reshape(), [x]:
            return x.reshape(dims)
        case ops.Broadcast(placed), [x] if list(placed) == sorted(placed):
            return np.broadcast_to(np.expand_dims(x, [d for d in range(len(dims)) if d not in placed]), dims)
        case ops.Concatenate((d,)), _:
            return np.concatenate(values, d)
        case ops.Slice(ranges), [x]:
            return x[tuple(slice(*part) for part in ranges)]
    return _ELEMENTWISE[type(op)](*values) if type(op) in _ELEMENTWISE else None
