"""Reductions, whole and in windows. The initial value is combined once, on the left."""

from __future__ import annotations

import math

import numpy as np

from hlo_tools.interpreter import windows
from hlo_tools.interpreter.combiners import Arrays, Reducer, combine_at, each, reduce_windows, tree_reduce
from hlo_tools.interpreter.rules import Run, Value, executes, one_or_tuple
from hlo_tools.ir import ops
from hlo_tools.ir.arrays import resized
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Array

# The order of a reduction is open. Short ones go one by one, as XLA's do, which shows if a reducer does not associate.
_ONE_BY_ONE = 32


@executes(ops.Reduce)
def reduce(instr: Instruction[ops.Reduce], run: Run, *operands: Array) -> Value:
    reducer = Reducer.of(run, instr.op.to_apply)
    inputs, initial = _halves(reducer.load(operands))
    sizes, reduced = inputs[0].shape, sorted(instr.op.dimensions)
    kept = [d for d in range(len(sizes)) if d not in reduced]
    length, dims = math.prod(sizes[d] for d in reduced), [sizes[d] for d in kept]
    rows = [x.transpose(reduced + kept).reshape(length, *dims) for x in inputs]
    total: Arrays = [np.broadcast_to(x, dims) for x in initial]
    parts = (
        [tree_reduce(reducer.combine, rows)] if length > _ONE_BY_ONE else [each(rows, (i, ...)) for i in range(length)]
    )
    for part in parts:
        total = reducer.combine(total, part)
    return one_or_tuple(reducer.store(total))


@executes(ops.ReduceWindow)
def reduce_window(instr: Instruction[ops.ReduceWindow], run: Run, *operands: Array) -> Value:
    """Padding and the holes of dilation hold the initial value."""
    reducer, window = Reducer.of(run, instr.op.to_apply), instr.op.window
    inputs, initial = _halves(reducer.load(operands))
    inputs = [windows.under_window(x, value, window) for x, value in zip(inputs, initial, strict=True)]
    places = windows.places(inputs[0].shape, window)
    total: Arrays = [np.broadcast_to(x, places) for x in initial]
    if math.prod(w.size for w in window) <= _ONE_BY_ONE or not all(places):
        for tap in windows.taps(inputs[0].shape, window):
            total = reducer.combine(total, each(inputs, tap))
        return one_or_tuple(reducer.store(total))
    for d, w in reversed(list(enumerate(window))):  # the last dimension first, which keeps the row-major order
        reduced = reduce_windows(reducer.combine, [x.swapaxes(0, d) for x in inputs], w.size, w.rhs_dilate)
        inputs = [x[:: w.stride].swapaxes(0, d) for x in reduced]
    return one_or_tuple(reducer.store(reducer.combine(total, inputs)))


@executes(ops.SelectAndScatter)
def select_and_scatter(
    instr: Instruction[ops.SelectAndScatter], run: Run, x: Array, source: Array, initial: Array
) -> Array:
    """`select(chosen, next)` says whether to keep the choice. Padding is never chosen."""
    op = instr.op
    values = windows.under_window(x, initial, op.window)
    positions = windows.under_window(np.arange(x.size).reshape(x.shape), np.array(-1), op.window)
    places = windows.places(values.shape, op.window)
    best, chosen = np.broadcast_to(initial, places), np.full(places, -1)
    for tap in windows.taps(values.shape, op.window):
        (keep,) = run.apply(op.select, best, values[tap])
        take = (positions[tap] >= 0) & ((chosen < 0) | ~keep)
        best, chosen = np.where(take, values[tap], best), np.where(take, positions[tap], chosen)
    result = np.full(x.size, initial, x.dtype)
    combine_at(run, op.scatter, [result], chosen[chosen >= 0], [resized(source, places)[chosen >= 0]])
    return result.reshape(x.shape)


def _halves(operands: Arrays) -> tuple[Arrays, Arrays]:
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]
