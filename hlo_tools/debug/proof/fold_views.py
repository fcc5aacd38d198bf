"""Other ways to list the items of a fold, which give the same result: without nesting, and without repeats."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import z3

from hlo_tools.analysis.affine import ZERO, Point, unflattened
from hlo_tools.analysis.index_maps import operand_reads
from hlo_tools.analysis.reducers import accumulator_type, identity_of, is_idempotent
from hlo_tools.debug.proof import scalars, tables
from hlo_tools.debug.proof.elements import Elements, converted
from hlo_tools.debug.proof.folds import Fold, Item, fold_at
from hlo_tools.debug.proof.orders import walk_of
from hlo_tools.debug.proof.scalars import Scalar, Term
from hlo_tools.debug.proof.values import Function, Value
from hlo_tools.ir import ops
from hlo_tools.ir.op import Op

Relation = Callable[[Scalar, Scalar], Term]

_REARRANGEMENTS = (ops.Broadcast, ops.Reshape, ops.Reverse, ops.Slice, ops.Transpose)


class View(NamedTuple):
    """It is right if the conditions hold for every value of the fresh indices in them."""

    fold: Fold
    conditions: tuple[Term, ...] = ()


def views_of(elements: Elements, fold: Fold, *, regroups_sums: bool) -> Iterator[View]:
    """The fold as it is comes first."""
    yield (view := View(fold))
    if isinstance(fold.value.op, ops.Scatter):
        earlier = fold_at(elements, fold.value.operands[0], fold.point) if len(fold.initial) == 1 else None
        if earlier and isinstance(earlier.value.op, ops.Scatter) and earlier.count:
            yield from filter(None, (_zipped(elements, earlier, fold), _chained(elements, earlier, fold)))
        return
    is_wide = regroups_sums and accumulator_type(fold.type) is fold.type  # a narrow sum rounds what a wide one keeps
    if (is_wide or not fold.rounds) and (nested := _nested(elements, fold)):
        yield (view := nested)
    if shorter := _without_repeats(elements, view.fold):
        yield View(shorter.fold, view.conditions + shorter.conditions)


def _inner(elements: Elements, fold: Fold, point: Point) -> Fold | None:
    """The fold that an item of a reduce is, if only a rearrangement lies between."""
    (read,) = fold.reads(point)
    while isinstance(read.operand.op, _REARRANGEMENTS) and read.operand in elements.region:
        (read,) = operand_reads(read.operand, read.point)
    return fold_at(elements, cast(Value, read.operand), read.point)


def _nested(elements: Elements, fold: Fold) -> View | None:
    """A reduction of reductions is one, if those start from what changes nothing."""
    if not isinstance(fold.reducer, Op) or not isinstance(fold.value.op, ops.Reduce):
        return None
    some, rank = _inner(elements, fold, elements.any_point(fold.sizes)), len(fold.sizes)
    if some is None or some.reducer != fold.reducer or not some.count:
        return None
    if some.type is not fold.type or some.value.array.type is not fold.type:
        return None

    def inner(point: Point) -> Fold:
        return cast(Fold, _inner(elements, fold, point[:rank]))

    item, reads = (lambda p: inner(p).item(p[rank:])), (lambda p: inner(p).reads(p[rank:]))
    whole = replace(fold, sizes=fold.sizes + some.sizes, item=item, reads=reads)
    return View(whole, (is_neutral(fold, Item(some.initial)),))


def _without_repeats(elements: Elements, fold: Fold) -> View | None:
    if not isinstance(fold.reducer, Op) or not is_idempotent(fold.reducer):
        return None
    if not (idle := {axis.dimension for axis in walk_of(elements, fold.sizes, fold.reads).idle}):
        return None
    anywhere = elements.any_point(fold.sizes)
    first = tuple(ZERO if d in idle else index for d, index in enumerate(anywhere))
    repeats = alike(scalars.identical, fold.item(anywhere), fold.item(first))
    return View(replace(fold, sizes=tuple(1 if d in idle else n for d, n in enumerate(fold.sizes))), (repeats,))


def _chained(elements: Elements, first: Fold, second: Fold) -> View | None:
    """A scatter into a scatter is one, with the items of both."""
    if first.reducer != second.reducer:
        return None

    def item(point: Point) -> Item:
        (rank,) = point
        x, y = first.item(unflattened(rank, first.sizes)), second.item(unflattened(rank - first.count, second.sizes))
        is_first = elements.index(rank) < first.count
        return Item([scalars.choose(is_first, x.values[0], y.values[0])], z3.If(is_first, x.guard, y.guard))

    sizes = (first.count + second.count,)
    return View(replace(second, initial=first.initial, sizes=sizes, item=item, reads=lambda _: []))


def _zipped(elements: Elements, first: Fold, second: Fold) -> View | None:
    """Two scatters to the same places are one, if they may be reordered or the second overwrites."""
    reducer = second.reducer
    overwrites = isinstance(reducer, Function) and reducer.results == reducer.parameters[1:]
    if first.sizes != second.sizes or not (overwrites or (isinstance(reducer, Op) and reducer == first.reducer)):
        return None

    def item(point: Point) -> Item:
        later = second.item(point)
        return later._replace(values=second.combined(first.item(point).values, Item(later.values)))

    anywhere = elements.any_point(first.sizes)
    same_places = first.item(anywhere).guard == second.item(anywhere).guard
    return View(replace(second, initial=first.initial, item=item), (same_places,))


def alike(relation: Relation, x: Item, y: Item) -> Term:
    return z3.And(x.guard == y.guard, z3.Implies(x.guard, all_related(relation, x.values, y.values)))


def all_related(relation: Relation, left: Sequence[Scalar], right: Sequence[Scalar]) -> Term:
    """Narrow floats are compared with others in the type that both are summed in."""
    pairs = zip(left, right, strict=True)
    return z3.And([relation(x, y) if x.type is y.type else relation(_widened(x), _widened(y)) for x, y in pairs])


def _widened(x: Scalar) -> Scalar:
    return converted(x, accumulator_type(x.type))


def interchangeable(fold: Fold) -> Relation:
    """A float sum that does not start from -0 cannot tell the signs of the zeros among its items."""
    if not isinstance(fold.reducer, ops.Add) or not fold.type.is_float:
        return scalars.same
    is_blind = z3.Not(tables.is_minus_zero(fold.initial[0]))
    return lambda x, y: z3.Or(scalars.same(x, y), z3.And(is_blind, tables.is_zero(x), tables.is_zero(y)))


def is_neutral(fold: Fold, item: Item) -> Term:
    """That one more such item changes nothing."""
    op, cases = fold.reducer, [z3.Not(item.guard)]
    if isinstance(op, Op):
        if (number := identity_of(op, fold.type)) is not None and (unit := tables.exactly(fold.type, number)):
            cases.append(interchangeable(fold)(item.values[0], unit))
        if is_idempotent(op):
            cases.append(scalars.identical(item.values[0], fold.initial[0]))
    return z3.Or(cases)
