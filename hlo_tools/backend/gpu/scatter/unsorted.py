"""The two methods in which each update has a thread, and nothing is sorted: atomics, and a linear search."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import Point, flattened, unflattened
from hlo_tools.analysis.reducers import monoid_of
from hlo_tools.backend.emit.elements import flatten, regroup
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.scatter.updates import Scatter
from hlo_tools.backend.loop_ir.nodes import AtomicName, Value
from hlo_tools.backend.schedules import ScheduleError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.op import Op

_ATOMICS: dict[type[Op], AtomicName] = {ops.Add: "add", ops.And: "and", ops.Or: "or", ops.Xor: "xor"}
_SIGNED_ATOMICS: dict[type[Op], AtomicName] = {**_ATOMICS, ops.Minimum: "min", ops.Maximum: "max"}
_UNSIGNED_ATOMICS: dict[type[Op], AtomicName] = {**_ATOMICS, ops.Minimum: "umin", ops.Maximum: "umax"}


def atomic_for(combiner: Computation) -> AtomicName | None:
    monoid = monoid_of(combiner)
    if monoid is None or monoid.type.is_inexact or monoid.type.bits < 32:
        return None
    return (_SIGNED_ATOMICS if monoid.type.is_signed else _UNSIGNED_ATOMICS).get(type(monoid.op))


def scatter_atomically(b: GridBuilder, scatter: Scatter) -> None:
    atomic = atomic_for(scatter.op.to_apply)
    if atomic is None:
        raise ScheduleError("atomics are only for add, min, max and bitwise operations on integers of 32 or 64 bits")
    e, total = Emitter(b), math.prod(scatter.sizes)
    with b.each_thread(total) as thread:
        source = unflattened(e.variable(thread, total), scatter.sizes)
        with b.when(scatter.fits(e, source)):
            (result,), target = e.results(scatter.body), scatter.target(scatter.origin(e, source), source)
            address, _ = e.address(result, flattened(target, result.dims))
            b.atomic(atomic, address, *e.read(scatter.updates[0], source))


def scatter_by_search(b: GridBuilder, scatter: Scatter) -> None:
    e, total = Emitter(b), math.prod(scatter.sizes)
    with b.each_thread(total) as thread:
        source = unflattened(e.variable(thread, total), scatter.sizes)
        own = e.value(flattened(tuple(source[u] for u in scatter.vectors), scatter.sizes_of(scatter.vectors)))

        def check_earlier(number: Value, is_first: Sequence[Value]) -> list[Value]:
            return [is_first[0] & ~_collision(e, scatter, source, number)[0]]

        with b.when(b.for_loop(0, own, 1, [scatter.fits(e, source)], check_earlier)[0]):
            _apply_from(e, scatter, source, own)


def _apply_from(e: Emitter, scatter: Scatter, source: Point, first: Value) -> None:
    """Apply the update at `source`, whose index vector has the number `first`, and the later ones to its target."""
    results, target = e.results(scatter.body), scatter.target(scatter.origin(e, source), source)
    old = [e.load(result, target) for result in results]

    def step(number: Value, parts: Sequence[Value]) -> Sequence[Value]:
        collides, other = _collision(e, scatter, source, number)
        return e.b.choose(
            collides, lambda: flatten(scatter.combined(e, regroup(parts, old), scatter.read(e, other))), lambda: parts
        )

    parts = e.b.for_loop(first, scatter.count(scatter.vectors), 1, flatten(old), step)
    for result, element in zip(results, regroup(parts, old), strict=True):
        e.store(result, target, element)


def _collision(e: Emitter, scatter: Scatter, source: Point, number: Value) -> tuple[Value, Point]:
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
