"""The elements of values that depend on no variable. The interpreter does the arithmetic."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.debug.proof.time_limit import TimeLimit
from hlo_tools.debug.proof.values import Value
from hlo_tools.errors import HloError
from hlo_tools.interpreter.evaluator import evaluate_op
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.op import Op, Trait

_MAX_WORK = 1 << 22
_CALLEE_COST = 16
_ON_ARRAYS = (
    *(ops.Iota, ops.BitcastConvert, ops.Shuffle, ops.Dot, ops.Convolution, ops.Reduce, ops.ReduceWindow),
    *(ops.Scatter, ops.SelectAndScatter, ops.Sort, ops.TopK),
)


def is_plain(op: Op) -> bool:
    """Whether its attributes and the elements of its operands alone decide its result."""
    return bool(op.traits & (Trait.ELEMENTWISE | Trait.MOVES_DATA)) or isinstance(op, _ON_ARRAYS)


def work(instr: Instruction) -> int:
    """Roughly, how many elements the interpreter touches in one step, which nothing can interrupt."""
    results = max((array.size for array in instr.shape.arrays()), default=0)
    operands = max((array.size for x in instr.operands for array in x.shape.arrays()), default=0)
    if isinstance(instr.op, ops.Dot | ops.Convolution):
        return max(results, operands, results * math.prod(reduction_sizes(instr)) // 64)  # BLAS is that much faster
    if isinstance(instr.op, ops.SelectAndScatter):
        operands *= math.prod(w.size for w in instr.op.window)
    return max(results, operands) * (_CALLEE_COST if instr.op.callee_fields else 1)


def is_evaluable(x: Value) -> bool:
    """Whether `evaluated` takes it."""
    is_known = type(x.op) in (ops.Constant, ops.GetTupleElement) or is_plain(x.op)
    return is_known and x.detail is None and all(function.is_scalar for function in x.functions)


def is_cheap_constant(x: Value) -> bool:
    if not all(operand.is_constant for operand in x.operands) or not is_evaluable(x):
        return False
    return type(x.op) is ops.Constant or work(x) <= _MAX_WORK


class Constants:
    def __init__(self, limit: TimeLimit) -> None:
        self._limit = limit
        self._known: dict[Value, Any] = {}

    def of(self, value: Value) -> Any:
        """An array or a tuple of them; None if it is not constant, or the interpreter lacks one of its ops."""
        if not value.is_constant:
            return None
        known = self._known
        if value not in known:
            for x in post_order([value], lambda y: [z for z in y.operands if z not in known]):
                self._limit.check()
                known[x] = evaluated(x, [known[operand] for operand in x.operands])
        return known[value]


def evaluated(x: Value, operands: list[Any]) -> Any:
    if any(operand is None for operand in operands):
        return None
    if isinstance(x.op, ops.Constant):
        return x.op.literal.array()
    if isinstance(x.op, ops.GetTupleElement):
        return operands[0][x.op.index]
    try:
        return evaluate_op(x.op.map_callees(lambda function: function.computation), x.shape, operands)
    except HloError:
        return None


def mismatches(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Where two arrays of one shape differ. All NaNs are equal, and -0 is not 0."""
    if x.dtype.kind == "c":
        return np.asarray(mismatches(x.real, y.real) | mismatches(x.imag, y.imag))
    with np.errstate(all="ignore"):
        x, y = (z if z.dtype.kind in "biuf" and z.dtype.isbuiltin == 1 else z.astype(np.float64) for z in (x, y))
        if x.dtype.kind != "f":
            return np.asarray(x != y)
        return np.asarray(((x != y) | (np.signbit(x) != np.signbit(y))) & ~(np.isnan(x) & np.isnan(y)))
