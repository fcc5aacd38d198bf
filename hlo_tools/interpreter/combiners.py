"""Applying a reducer or a scatter's combiner to many elements in few NumPy calls.

A combiner works on several arrays at once, one for each input of a variadic op. Earlier elements stay on the left.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlo_tools.interpreter.numbers import convert, element_type, widest
from hlo_tools.interpreter.rules import Run
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import Array

Arrays = Sequence[Array]
Combine = Callable[[Arrays, Arrays], Arrays]

# Ops for which the grouping of the operands makes no difference at all, not even in rounding.
_ASSOCIATIVE = (ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor, ops.Parameter)
_IN_PLACE: dict[type[Op], np.ufunc] = {ops.Add: np.add, ops.Subtract: np.subtract, ops.Multiply: np.multiply}


def plain_ops(computation: Computation) -> list[type[Op] | None]:
    """For each result, the single op that it applies to its own pair of parameters; Parameter if it just picks one."""
    root, parameters = computation.root, computation.parameters
    while isinstance(root.op, ops.Call | ops.Fusion) and list(root.operands) == parameters:
        root, parameters = root.op.callees[0].root, root.op.callees[0].parameters
    count = len(parameters) // 2
    found: list[type[Op] | None] = []
    for number, result in enumerate(root.operands if isinstance(root.op, ops.Tuple) else [root] * count):
        pair = parameters[number], parameters[count + number]
        swapped = result.operands == pair[::-1] and result.op.commutes(pair[0].shape.type)
        found.append(type(result.op) if result in pair or result.operands == pair or swapped else None)
    return found


class Reducer(NamedTuple):
    """Values are loaded into accumulators, combined there, and stored back in their own types."""

    load: Callable[[Arrays], Arrays]
    combine: Combine
    store: Callable[[Arrays], Arrays]

    @staticmethod
    def of(run: Run, computation: Computation) -> Reducer:
        types = [leaf.type for leaf in computation.root.shape.arrays()]
        if set(plain_ops(computation)) == {ops.Add} and all(type.is_inexact for type in types):
            return Reducer(
                lambda arrays: list(map(widest, arrays)),
                lambda left, right: list(map(np.add, left, right)),
                lambda sums: list(map(convert, sums, types)),
            )
        return Reducer(list, lambda left, right: run.apply(computation, *left, *right), list)


def each(arrays: Arrays, index: Any) -> list[Array]:
    return [x[index] for x in arrays]


def tree_reduce(combine: Combine, arrays: Arrays) -> Arrays:
    """Combine along the first dimension, which is not empty, as a tree of neighbours."""
    leftovers = []
    while (count := len(arrays[0])) > 1:
        if count % 2:
            leftovers.append(each(arrays, (-1, ...)))
        arrays = combine(each(arrays, slice(0, count - 1, 2)), each(arrays, slice(1, count, 2)))
    total: Arrays = each(arrays, (0, ...))
    for leftover in reversed(leftovers):
        total = combine(total, leftover)
    return total


def reduce_windows(combine: Combine, arrays: Arrays, size: int, dilation: int) -> Arrays:
    """Combine each window along the first dimension. Runs of 1, 2, 4, ... elements are shared among the windows."""
    places = len(arrays[0]) - (size - 1) * dilation
    total: Arrays = ()
    for bit in range(size.bit_length()):
        if bit:
            shift = dilation << (bit - 1)
            arrays = combine(each(arrays, slice(-shift)), each(arrays, slice(shift, None)))
        if size >> bit & 1:
            start = (size & ((1 << bit) - 1)) * dilation
            part = each(arrays, slice(start, start + places))
            total = combine(total, part) if total else part
    return total


def combine_at(run: Run, computation: Computation, results: Arrays, targets: Array, updates: Arrays) -> None:
    """Combine the updates into flat arrays, in place, as if one by one in order."""
    plain = plain_ops(computation)
    ufuncs = [_IN_PLACE[cls] for cls in plain if cls in _IN_PLACE]
    if len(ufuncs) == len(plain) and all(element_type(x).in_numpy and x.dtype.kind != "c" for x in results):
        for ufunc, result, update in zip(ufuncs, results, updates, strict=True):
            ufunc.at(result, targets, update)
        return
    order = np.argsort(targets, kind="stable")
    targets, updates = targets[order], each(updates, order)
    rounds = np.arange(len(targets)) - np.searchsorted(targets, targets)  # how many updates reach the target earlier
    while all(cls in _ASSOCIATIVE for cls in plain) and rounds.any():  # halve each target's updates
        second = np.flatnonzero(rounds % 2)
        _assign(updates, second - 1, run.apply(computation, *each(updates, second - 1), *each(updates, second)))
        first = rounds % 2 == 0
        targets, updates, rounds = targets[first], each(updates, first), rounds[first] // 2
    for chosen in np.split(np.argsort(rounds, kind="stable"), np.cumsum(np.bincount(rounds))[:-1]):
        places = targets[chosen]
        _assign(results, places, run.apply(computation, *each(results, places), *each(updates, chosen)))


def _assign(arrays: Arrays, places: Array, values: Arrays) -> None:
    for x, value in zip(arrays, values, strict=True):
        x[places] = value
