"""The kernel shape: which matrices go in the lanes, and how an algorithm sees the operands and the results."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hlo_tools.analysis.affine import Index, Point, reshaped
from hlo_tools.analysis.small_linalg import LinalgCall, linalg_call
from hlo_tools.backend.cpu.linalg import elimination, householder, jacobi
from hlo_tools.backend.cpu.linalg.matrices import Matrix, Position, Workspace
from hlo_tools.backend.cpu.linalg.numbers import Number
from hlo_tools.backend.cpu.tasks import ParallelLoop, choose_task_size
from hlo_tools.backend.emit.elements import number_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two
from hlo_tools.backend.target import Target
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_below

_MOST_LANES = 64
_CACHE_WAY_BYTES, _CACHE_WAYS = 4096, 8  # of a usual L1 cache
_OPERATION_COST = 4  # of one multiply-add of vectors in a rolled loop, with its loads and its store

# Each takes a workspace, the settings, and a matrix for each operand and each result.
_ALGORITHMS: dict[str, Callable[..., None]] = {
    "potrf": elimination.potrf,
    "getrf": elimination.getrf,
    "trsm": elimination.trsm,
    "gtsv": elimination.gtsv,
    "geqrf": householder.geqrf,
    "orgqr": householder.orgqr,
    "ormqr": householder.ormqr,
    "syevd": jacobi.syevd,
    "gesdd": jacobi.gesdd,
    "gesvd": jacobi.gesdd,
}


@dataclass(frozen=True)
class LinalgSchedule(Schedule):
    """A work item is what one vector holds: some matrices of the batch, or some right-hand sides of one matrix."""

    kind = "linalg"
    ordering = ()
    across: Literal["batch", "right-hand sides"]
    lanes: int  # a power of two
    task_size: int


def choose_linalg(body: Computation, hero: Instruction, target: Target) -> LinalgSchedule:
    call = _call_of(hero)
    most = target.lanes(call.type.real.itemsize)
    lanes, side_lanes = (power_below(min(most, count)) for count in (call.batch, call.right_hand_sides))
    if side_lanes >= max(lanes, 2):
        items, cost = call.batch * ceil_div(call.right_hand_sides, side_lanes), call.work / call.right_hand_sides
        return LinalgSchedule("right-hand sides", side_lanes, choose_task_size(items, _OPERATION_COST * cost, target))
    if call.elements * call.type.itemsize % _CACHE_WAY_BYTES == 0:  # then all lanes of a gather share one set
        lanes = min(lanes, _CACHE_WAYS)
    cost = _OPERATION_COST * call.work + lanes * call.elements
    return LinalgSchedule("batch", lanes, choose_task_size(ceil_div(call.batch, lanes), cost, target))


def emit_linalg(kernel: Kernel, body: Computation, hero: Instruction, schedule: LinalgSchedule) -> None:
    call, lanes, spans_batch = _call_of(hero), schedule.lanes, schedule.across == "batch"
    require(spans_batch or call.sides_axis is not None, f"{call.routine} has no independent right-hand sides")
    count = call.batch if spans_batch else call.right_hand_sides
    require_power_of_two("lanes", lanes, min(count, _MOST_LANES))
    parallel = ParallelLoop((1 if spans_batch else call.batch, ceil_div(count, lanes)), schedule.task_size)
    e = Emitter(PhaseBuilder(kernel))
    with parallel.points(e) as (outer, vector):
        # The last vector overlaps the one before. Both then store the same results.
        inner = e.capped(vector * lanes, count - lanes + 1) + e.lanes(lanes)
        item = _WorkItem(e, call, *((inner, None) if spans_batch else (outer, inner)))
        arrays: list[Instruction | Array] = list(hero.operands)
        for number, result in enumerate(e.results(body)):
            (item.clear if number in call.omitted_results else arrays.append)(result)
        sides = len(arrays) if call.sides_axis is None else -2  # the last operand and the result hold them
        views = [*map(item.matrix, arrays[:sides]), *map(item.right_hand_sides, arrays[sides:])]
        _ALGORITHMS[call.routine](Workspace(e.b, call.type, lanes), call.settings, *views)
    e.b.add_phase(parallel.tasks)


def _call_of(hero: Instruction) -> LinalgCall:
    if (call := linalg_call(hero)) is None or call.settings.get("mode", "N") != "N":
        raise UnsupportedError(f"custom-call %{hero.name} is marked as generated, but no kernel takes this form of it")
    return call


class _WorkItem(NamedTuple):
    e: Emitter
    call: LinalgCall
    batch: Index
    side: Index | None  # the right-hand side, if the lanes hold different ones

    def matrix(self, array: Instruction | Array, fixed: tuple[Index | None, ...] = (None, None)) -> Matrix:
        """An operand to read or a result to write. A `fixed` index leaves that dimension one element."""
        e, dims = self.e, array.dims if isinstance(array, Array) else array.array.dims
        core = (*dims[self.call.batch_rank :], 1, 1)[:2]

        def point(*positions: Position) -> Point:
            given = zip(fixed, positions, core, strict=True)
            indices = (e.variable(e.b.index(i), size) if index is None else index for index, i, size in given)
            return reshaped((self.batch, *indices), (self.call.batch, *core), dims)

        def read(i: Position, j: Position) -> Number:
            assert isinstance(array, Instruction)
            return Number(*e.read(array, point(i, j)))

        def write(i: Position, j: Position, x: Number) -> None:
            assert isinstance(array, Array)
            e.store(array, point(i, j), x.parts)

        rows, columns = (size if index is None else 1 for index, size in zip(fixed, core, strict=True))
        return Matrix(rows, columns, read, write)

    def clear(self, array: Array) -> None:
        """The matrices of all lanes follow one another, and are filled by whole vectors."""
        e, size = self.e, math.prod(array.dims[self.call.batch_rank :])
        lanes = e.lanes_at((self.batch,))
        flat, first = array._replace(dims=(self.call.batch * size,)), self.batch - e.lanes(lanes)
        with e.loop(size) as vector:
            e.store(flat, (first * size + vector * lanes + e.lanes(lanes),), number_element(e.b, array.type, 0))

    def right_hand_sides(self, array: Instruction | Array) -> Matrix:
        """One in each column."""
        are_rows = self.call.sides_axis == 0
        return self.matrix(array, (self.side, None) if are_rows else (None, self.side)).transposed(are_rows)
