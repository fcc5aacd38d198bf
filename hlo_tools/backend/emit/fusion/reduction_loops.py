"""The schedule of the loops that compute one element of a reduction: what can be chosen, and the heuristic."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from hlo_tools.analysis.accesses import live_reads
from hlo_tools.analysis.affine import Point
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.analysis.reducers import commutes
from hlo_tools.backend.emit.fusion.iteration_space import IterationSpace, LoopBody
from hlo_tools.backend.schedules import require
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Instruction

_UNROLLED_NODES = 40  # a reduction that computes at most this many values in all is fully unrolled
_REGISTERS = 4  # of accumulators, which hide the latency of the reducer where the terms are cheap
_ORDERED_REGISTERS = 2  # for a reducer that may not commute; four run a little faster, but take longer to compile
_FEW_RESULTS = 4  # more hide the latency among themselves, and would run out of registers
_MAX_LANES = 64


@dataclass(frozen=True)
class ReductionLoops:
    """The loops run over a reshape of the reduced dimensions to `extents`, in row-major order.

    `vector_axis` is vectorised only where a single result is computed. Elsewhere the lanes hold different results.
    """

    extents: tuple[int, ...]
    vector_axis: int | None  # only the last one, if the reducer may not commute
    lanes: int  # of each register of accumulators
    registers: int
    unrolled: bool  # whether, where no axis is vectorised, there are no loops at all; for at most 40 terms


def reduction_space(
    target: Target, instr: Instruction, point: Point, is_known: Callable[[Instruction, Point], bool]
) -> IterationSpace:
    def body(inner: Point) -> LoopBody:
        return LoopBody([read[:2] for read in live_reads(instr, point, inner)])

    return IterationSpace(target, reduction_sizes(instr), body, is_known, is_reduction=True)


def choose_reduction_loops(instr: Instruction, space: IterationSpace, *, vectorize: bool = True) -> ReductionLoops:
    extents, may_reorder = tuple(axis.size for axis in space.axes), commutes(instr)
    unrolled = math.prod(extents) * len(space.trace.nodes) <= _UNROLLED_NODES
    choices = [axis for axis in (space.axes if may_reorder else space.axes[-1:]) if axis.size >= 4]
    vector = min([None, *reversed(choices)], key=space.cost) if vectorize and choices and space.lanes > 1 else None
    if vector is None:
        return ReductionLoops(extents, None, 1, 1, unrolled)
    registers, most = 1, (_REGISTERS if may_reorder else _ORDERED_REGISTERS) if space.is_cheap else 1
    while registers < most and len(instr.shape.arrays()) <= _FEW_RESULTS and 4 * registers * space.lanes <= vector.size:
        registers *= 2
    return ReductionLoops(extents, space.axes.index(vector), min(space.lanes, vector.size), registers, unrolled)


def check_reduction_loops(instr: Instruction, loops: ReductionLoops) -> None:
    name, terms, axis = f"the reduction %{instr.name}", math.prod(reduction_sizes(instr)), loops.vector_axis
    has_all_terms = math.prod(loops.extents) == terms and all(extent > 1 for extent in loops.extents)
    require(has_all_terms, f"the extents of {name} must each be at least 2, and multiply to {terms}")
    require(not loops.unrolled or terms <= _UNROLLED_NODES, f"{name} has too many terms to be unrolled")
    if axis is None:
        require(loops.lanes == loops.registers == 1, f"without a vector_axis, {name} has 1 lane and 1 register")
        return
    axes = list(range(len(loops.extents)))[0 if commutes(instr) else -1 :]
    require(axis in axes, f"the vector_axis of {name} must be null or among {axes}")
    require(2 <= loops.lanes <= _MAX_LANES, f"{name} must have from 2 to {_MAX_LANES} lanes")
    require(loops.registers in (1, 2, 4, 8), f"{name} must have 1, 2, 4 or 8 registers")
    require(loops.lanes * loops.registers <= loops.extents[axis], f"{name} has more accumulators than its axis terms")
