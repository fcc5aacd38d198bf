"""Facts about values that rules ask for. Each looks only a few instructions back."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import UNBOUNDED, Shape


@lru_cache(maxsize=4096)
def is_static(shape: Shape) -> bool:
    return not any(array.dynamic or UNBOUNDED in array.dims for array in shape.arrays())


def has_static_shapes(instr: Instruction) -> bool:
    return all(is_static(x.shape) for x in (instr, *instr.operands))


def is_all_static(instructions: Iterable[Instruction]) -> bool:
    return all(map(is_static, {instr.shape for instr in instructions}))


def repeated_element(x: Instruction) -> Instruction | None:
    """The value of one element, of any rank, that `x` is or repeats."""
    while type(x.op) in (ops.Broadcast, ops.Reshape):
        x = x.operands[0]
    return x if x.array.size == 1 else None


def uniform_value(x: Instruction) -> Any:
    """The Python number that every element of `x` is known to be, or None."""
    element = repeated_element(x)
    if element is None or type(element.op) is not ops.Constant or element.op.literal.data is None:
        return None
    return _only_number(element.op.literal)


@lru_cache(maxsize=4096)
def _only_number(literal: Literal) -> Any:
    return literal.values().item()


def is_constant(x: Instruction) -> bool:
    """Whether `x` is a constant, or a broadcast of one."""
    return type((x.operands[0] if type(x.op) is ops.Broadcast else x).op) is ops.Constant


def same_number(x: Any, y: Any) -> bool:
    """Equality of real numbers that tells the two zeros apart. None equals nothing."""
    return x is not None and bool(x == y) and math.copysign(1, x) == math.copysign(1, y)


def result_layout_matters(instr: Instruction) -> bool:
    """cuBLASLt adds a bias along the minor dimension of its result, so another layout would give other values."""
    is_matmul = isinstance(instr.op, ops.CustomCall) and instr.op.custom_call_target.startswith("__cublas$lt$")
    return is_matmul and instr.shape.without_layout() is not instr.shape
