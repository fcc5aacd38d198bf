"""The points of an iteration space, numbered in row-major order so that adjacent threads take adjacent points."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import Index
from hlo_tools.backend.emit.fusion.indexing import Indexer
from hlo_tools.backend.emit.fusion.iteration_space import LoopAxis
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, I64, Value


def size_of(axes: Sequence[LoopAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def delinearized(b: LoopBuilder, number: Value, sizes: Sequence[int]) -> list[Value]:
    """The indices of the point with this row-major number in an array of these sizes."""
    if len(sizes) > 1 and math.prod(sizes) < 2**31:
        number = b.resize(number, I32, signed=False)  # a GPU has no 64-bit multiplier to divide with
    found = []
    for size in reversed(sizes[1:]):
        rest = b.op("udiv", number, size)
        found.append(number - rest * size)
        number = rest
    return [b.resize(index, I64, signed=False) for index in (number, *reversed(found))] if sizes else []


def indices_at(e: Indexer, number: Value, axes: Sequence[LoopAxis]) -> list[Index]:
    """Each axis gets a variable of its own, so that indices simplify just as they did when the axes were chosen."""
    sizes = [axis.size for axis in axes]
    return list(map(e.variable, delinearized(e.b, number, sizes), sizes))
