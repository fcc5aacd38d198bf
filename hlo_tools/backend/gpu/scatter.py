"""Scatter, in place.

Updates to one element must be applied in the order of their index vectors. So every update has a thread, and the
thread of an element's first update applies them all. It finds the others by a linear search of the index vectors, or
among its neighbours after the updates have been sorted by their target. Atomics are used only where the order cannot
change the result, as in a sum of integers.

`unique_indices` is not relied on: a wrong promise would become a race.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from hlo_tools.analysis.affine import ZERO, Index, Point, flattened, unflattened
from hlo_tools.analysis.reducers import monoid_of
from hlo_tools.backend.emit.elements import flatten, regroup
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.scatter_windows import ScatterWindows
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel
from hlo_tools.backend.gpu.sort.merge_sort import SortSchedule, choose_merge_sort, emit_merge_sort
from hlo_tools.backend.gpu.sort.records import ByKeys, Record, Records, WorkspaceRecords, position_in, type_below
from hlo_tools.backend.loop_ir.nodes import I64, AtomicName, Value
from hlo_tools.backend.schedules import Schedule, ScheduleError, require
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op

_FEW_VECTORS = 16  # up to this many index vectors, a search is quicker than a sort
_ATOMICS: dict[type[Op], AtomicName] = {ops.Add: "add", ops.And: "and", ops.Or: "or", ops.Xor: "xor"}
_SIGNED_ATOMICS: dict[type[Op], AtomicName] = {**_ATOMICS, ops.Minimum: "min", ops.Maximum: "max"}
_UNSIGNED_ATOMICS: dict[type[Op], AtomicName] = {**_ATOMICS, ops.Minimum: "umin", ops.Maximum: "umax"}

_Apply = Callable[[Point, Sequence[Value]], Sequence[Value]]  # combines the updates at a point with an element


@dataclass(frozen=True)
class ScatterSchedule(Schedule):
    kind = "scatter"

    method: Literal["atomic", "search", "sort"]  # how updates to one element are kept from racing
    block_size: int
    sort: SortSchedule | None  # for the method "sort" alone


class _Scatter(ScatterWindows):
    """Each dimension of the updates has one of four roles. Two updates can collide only if they agree in the first two.

    `rows` are batching dimensions, and `free` are window dimensions that no index moves. `vectors` pick the index
    vector, and `sliding` are window dimensions that an index moves.
    """

    def __init__(self, body: Computation, hero: Instruction[ops.Scatter]) -> None:
        super().__init__(hero)
        self.body, self.indexed = body, sorted(self.op.scatter_dims_to_operand_dims)
        self.rows = [self.follows[d] for d in self.op.input_batching_dims]
        self.free = [u for d, u in self.follows.items() if d not in self.indexed and u not in self.rows]
        self.vectors = [u for u in self.batch if u not in self.rows]
        self.sliding = [u for d, u in self.follows.items() if d in self.indexed]
        self.overwrites = not any(
            old.users or old is self.op.to_apply.root for old in self.op.to_apply.parameters[: len(self.updates)]
        )

    @property
    def is_empty(self) -> bool:
        return 0 in self.dims + self.sizes

    def count(self, dimensions: list[int]) -> int:
        return math.prod(self.sizes_of(dimensions))

    def moved(self, source: Point, dimensions: list[int], indices: Point) -> Point:
        changes = dict(zip(dimensions, indices, strict=True))
        return tuple(changes.get(u, index) for u, index in enumerate(source))

    def numbered(self, e: Emitter, source: Point, dimensions: list[int], number: Value) -> Point:
        """`source`, moved to the point with this number among those that some dimensions span."""
        indices = unflattened(e.variable(number, self.count(dimensions)), self.sizes_of(dimensions))
        return self.moved(source, dimensions, indices)

    def update(self, e: Emitter, first: Point, walk: Callable[[Sequence[Value], _Apply], Sequence[Value]]) -> None:
        """Update the target of `first`. `walk` takes the old element, and applies all its updates in order."""
        results, target = e.results(self.body), self.target(self.origin(e, first), first)
        old = [e.load(result, target) for result in results]

        def apply(source: Point, parts: Sequence[Value]) -> list[Value]:
            return flatten(e.call(self.op.to_apply, [*regroup(parts, old), *(e.read(x, source) for x in self.updates)]))

        for result, element in zip(results, regroup(walk(flatten(old), apply), old), strict=True):
            e.store(result, target, element)


def choose_scatter(body: Computation, hero: Instruction, device: GpuModel) -> ScatterSchedule:
    scatter = _Scatter(body, hero)
    if _atomic_for(hero.op.to_apply):
        return ScatterSchedule("atomic", BLOCK_SIZE, None)
    if scatter.is_empty or scatter.count(scatter.vectors) <= _FEW_VECTORS:
        return ScatterSchedule("search", BLOCK_SIZE, None)
    return ScatterSchedule("sort", BLOCK_SIZE, choose_merge_sort(_SortedScatter(scatter).order, device))


def emit_scatter(kernel: GridKernel, body: Computation, hero: Instruction, schedule: ScatterSchedule) -> None:
    scatter, b = _Scatter(body, hero), GridBuilder(kernel, schedule.block_size)
    require((schedule.sort is not None) == (schedule.method == "sort"), 'sort must be given just if method is "sort"')
    if scatter.is_empty:
        return
    if schedule.sort:
        _SortedScatter(scatter).launch(b, schedule.sort)
    elif schedule.method == "atomic":
        _scatter_atomically(b, scatter)
    else:
        _scatter_by_search(b, scatter)


def _atomic_for(combiner: Computation) -> AtomicName | None:
    monoid = monoid_of(combiner)
    if monoid is None or monoid.type.is_inexact or monoid.type.bits < 32:
        return None
    return (_SIGNED_ATOMICS if monoid.type.is_signed else _UNSIGNED_ATOMICS).get(type(monoid.op))


def _scatter_atomically(b: GridBuilder, scatter: _Scatter) -> None:
    atomic = _atomic_for(scatter.op.to_apply)
    if atomic is None:
        raise ScheduleError("atomics are only for add, min, max and bitwise operations on integers of 32 or 64 bits")
    e, total = Emitter(b), math.prod(scatter.sizes)
    with b.each_thread(total) as thread:
        source = unflattened(e.variable(thread, total), scatter.sizes)
        with b.when(scatter.fits(e, source)):
            (result,), target = e.results(scatter.body), scatter.target(scatter.origin(e, source), source)
            address, _ = e.address(result, flattened(target, result.dims))
            b.atomic(atomic, address, *e.read(scatter.updates[0], source))


def _scatter_by_search(b: GridBuilder, scatter: _Scatter) -> None:
    e, total = Emitter(b), math.prod(scatter.sizes)
    with b.each_thread(total) as thread:
        source = unflattened(e.variable(thread, total), scatter.sizes)
        own = e.value(flattened(tuple(source[u] for u in scatter.vectors), scatter.sizes_of(scatter.vectors)))

        def check_earlier(number: Value, is_first: Sequence[Value]) -> list[Value]:
            return [is_first[0] & ~_collision(e, scatter, source, number)[0]]

        def walk(old: Sequence[Value], apply: _Apply) -> Sequence[Value]:
            def step(number: Value, parts: Sequence[Value]) -> Sequence[Value]:
                collides, other = _collision(e, scatter, source, number)
                return b.choose(collides, lambda: apply(other, parts), lambda: parts)

            return b.for_loop(own, scatter.count(scatter.vectors), 1, old, step)

        with b.when(b.for_loop(0, own, 1, [scatter.fits(e, source)], check_earlier)[0]):
            scatter.update(e, source, walk)


def _collision(e: Emitter, scatter: _Scatter, source: Point, number: Value) -> tuple[Value, Point]:
    """Whether the index vector with this number has an update with the same target as `source`, and which one."""
    b, other = e.b, scatter.numbered(e, source, scatter.vectors, number)
    collides, ours, theirs = scatter.fits(e, other), scatter.starts(e, source), scatter.starts(e, other)
    for d in scatter.indexed:
        if (u := scatter.follows.get(d)) is None:
            collides &= b.compare("eq", ours[d], theirs[d])
            continue
        offset, size = ours[d] - theirs[d] + e.value(source[u]), scatter.sizes[u]
        collides &= b.compare("ult", offset, size)
        other = scatter.moved(other, [u], (e.variable(b.op("umin", offset, size - 1), size),))
    return collides, other


class _SortedScatter:
    """Each batch is a row to sort. Its keys number the points of the result's indexed dimensions."""

    def __init__(self, scatter: _Scatter) -> None:
        self.scatter, self.items = scatter, scatter.vectors + scatter.sliding
        self.key_dims = [scatter.dims[d] for d in scatter.indexed]
        self.skipped = math.prod(self.key_dims)  # the key of a window that does not fit
        self.key_type, self.length = type_below(self.skipped + 1), scatter.count(self.items)
        self.order = ByKeys(scatter.sizes_of(scatter.rows), self.length, [(self._key, self.key_type)])

    def launch(self, b: GridBuilder, schedule: SortSchedule) -> None:
        """Add the launches of the sort, and then that of `b`, which applies the updates."""
        records = WorkspaceRecords(b.kernel, self.order.types, self.scatter.count(self.scatter.rows) * self.length)

        def keep(e: Emitter, row: Point, rank: Value, record: Record) -> None:
            records.seen_by(e.b)[self._row_start(e, row) + rank] = record

        emit_merge_sort(b.kernel, self.order, schedule, keep)
        self._apply_updates(b, records.seen_by(b))

    def _apply_updates(self, b: GridBuilder, records: Records) -> None:
        e, scatter, total = Emitter(b), self.scatter, math.prod(self.scatter.sizes)
        with b.each_thread(total) as thread:
            # A thread's indices along the sorted dimensions only give its rank in the sorted row.
            own = unflattened(e.variable(thread, total), scatter.sizes)
            start = self._row_start(e, tuple(own[u] for u in scatter.rows))
            first = start + e.value(flattened(tuple(own[u] for u in self.items), scatter.sizes_of(self.items)))
            key, _ = records[first]

            def has_key(rank: Value) -> Value:
                is_inside = b.compare("ult", rank - start, self.length)
                return is_inside & b.compare("eq", records[b.select(is_inside, rank, first)][0], key)

            def source_at(rank: Value) -> Point:
                return scatter.numbered(e, own, self.items, position_in(b, records[rank]))

            def walk(old: Sequence[Value], apply: _Apply) -> Sequence[Value]:
                return b.while_loop(
                    [first, *old],
                    lambda now: has_key(now[0]),
                    lambda now: [now[0] + 1, *apply(source_at(now[0]), now[1:])],
                )[1:]

            # Where only the last update counts, the walk starts from that one.
            with b.when(b.compare("ne", key, self.skipped) & ~has_key(first + (1 if scatter.overwrites else -1))):
                scatter.update(e, source_at(first), walk)

    def _key(self, e: Emitter, row: Point, position: Index) -> Value:
        scatter = self.scatter
        item = unflattened(position, scatter.sizes_of(self.items))
        source = scatter.moved((ZERO,) * len(scatter.sizes), scatter.rows + self.items, row + item)

        def target_number() -> list[Value]:
            target = scatter.target(scatter.origin(e, source), source)
            return [e.value(flattened(tuple(target[d] for d in scatter.indexed), self.key_dims))]

        (key,) = e.b.choose(scatter.fits(e, source), target_number, lambda: [e.b.constant(I64, self.skipped)])
        return e.b.resize(key, self.key_type, signed=False)

    def _row_start(self, e: Emitter, row: Point) -> Value:
        return e.value(flattened(row, self.order.dims) * self.length)
