"""The elementwise operations that Python has no operator for. Like the operators, each gives a draft.

An operand may be a scalar, which is broadcast, or a number, which takes the type of the array beside it.
"""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.instruction import Instruction, draft, operand_of

Operand = Instruction | float


def full_like(x: Instruction, value: float) -> Instruction:
    scalar = operand_of(value, x.array.type)
    return draft(ops.Broadcast(), scalar, shape=x.array.without_layout()) if x.array.rank else scalar


def select(condition: Instruction, on_true: Operand, on_false: Operand) -> Instruction:
    return draft(ops.Select(), condition, on_true, on_false)


def equal(x: Instruction, y: Operand) -> Instruction:
    return draft(ops.Compare(Direction.EQ), x, y)


def not_equal(x: Instruction, y: Operand) -> Instruction:
    return draft(ops.Compare(Direction.NE), x, y)


def minimum(x: Operand, y: Operand) -> Instruction:
    return draft(ops.Minimum(), x, y)


def maximum(x: Operand, y: Operand) -> Instruction:
    return draft(ops.Maximum(), x, y)


def clamp(low: Operand, x: Instruction, high: Operand) -> Instruction:
    low, high = (bound if isinstance(bound, Instruction) else full_like(x, bound) for bound in (low, high))
    return draft(ops.Clamp(), low, x, high)


def is_finite(x: Instruction) -> Instruction:
    return draft(ops.IsFinite(), x)


def exp(x: Instruction) -> Instruction:
    return draft(ops.Exponential(), x)


def log(x: Instruction) -> Instruction:
    return draft(ops.Log(), x)


def log1p(x: Instruction) -> Instruction:
    return draft(ops.LogPlusOne(), x)


def sqrt(x: Instruction) -> Instruction:
    return draft(ops.Sqrt(), x)


def real_and_imag(z: Instruction) -> tuple[Instruction, Instruction]:
    return draft(ops.Real(), z), draft(ops.Imag(), z)


def complex_of(real: Instruction, imag: Instruction) -> Instruction:
    return draft(ops.Complex(), real, imag)
