"""What is true of folds, whose results are otherwise unknown.

The main lemma is extensionality: two folds are equal if their items are, under some bijection. "For all items" stands
on the left of an implication, so it becomes one fresh index, at which the solver must show a difference. So the cost
does not grow with the number of items, and a wrong guess at the bijection proves nothing.

A float sum is some function of the multiset of its items. It is never equated with a chain of additions, which has
one order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import z3

from hlo_tools.analysis.affine import Point, fixed, flattened, unflattened
from hlo_tools.analysis.index_maps import dims_of, operand_reads
from hlo_tools.analysis.reducers import accumulator_type, identity_of, is_idempotent
from hlo_tools.debug.proof import scalars, tables
from hlo_tools.debug.proof.elements import Element, Elements, call, converted
from hlo_tools.debug.proof.folds import Fold, Item, fold_at, monoid_op
from hlo_tools.debug.proof.operations import apply
from hlo_tools.debug.proof.orders import Order, placed, row_major, walk_of
from hlo_tools.debug.proof.scalars import Scalar, Term
from hlo_tools.debug.proof.values import Function, Value
from hlo_tools.ir import ops
from hlo_tools.ir.op import Op

_GENERATIONS = 4  # of folds that turn up in the items of others
_MAX_FOLDS = 48  # in one generation
_MAX_PAIRS = 12  # likewise
_MAX_COUNTED = 8  # items of float sums that are matched in any order
_REARRANGEMENTS = (ops.Broadcast, ops.Reshape, ops.Reverse, ops.Slice, ops.Transpose)

Relation = Callable[[Scalar, Scalar], Term]


@dataclass(frozen=True)
class _View:
    """Other items that give the same result, if the conditions hold."""

    fold: Fold
    conditions: tuple[Term, ...] = ()


class FoldLemmas:
    """With `unroll`, short folds are spelled out. Only without it do nested float sums count as one."""

    def __init__(self, elements: Elements, unroll: int) -> None:
        self.elements, self.unroll = elements, unroll

    def add(self) -> None:
        seen: set[Element] = set()
        older: list[Fold] = []
        for _ in range(_GENERATIONS):
            new = dict.fromkeys((x.producer, point) for x, point in self.elements.unknowns)
            new_folds = (fold_at(self.elements, *element) for element in new if element not in seen)
            folds = list(itertools.islice(filter(None, new_folds), _MAX_FOLDS))
            seen.update(new)
            for fold in folds:
                self._state([fold], *self._own_lemmas(fold))
            pairs = itertools.chain(itertools.combinations(folds, 2), itertools.product(older, folds))
            for first, second in itertools.islice((pair for pair in pairs if _may_be_equal(*pair)), _MAX_PAIRS):
                self._state([first, second], *self._equalities(first, second))
            older += folds

    def _state(self, folds: list[Fold], *lemmas: Term) -> None:
        """At a point that is out of range, index maps need not agree with each other."""
        exist = z3.And([self.elements.in_range(fold.point, dims_of(fold.value)) for fold in folds])
        self.elements.facts += [z3.Implies(exist, lemma) for lemma in lemmas]

    def _results(self, fold: Fold) -> list[Scalar]:
        return [self.elements.at(part, fold.point) for part in self.elements.graph.parts(fold.value)]

    def _gives(self, fold: Fold, totals: Sequence[Scalar]) -> Term:
        relation = scalars.same if isinstance(fold.reducer, Op) else scalars.identical
        return z3.And([relation(x, converted(y, x.type)) for x, y in zip(self._results(fold), totals, strict=True)])

    def _own_lemmas(self, fold: Fold) -> Iterator[Term]:
        if fold.count <= (1 if _rounds(fold) else max(self.unroll, 1)):
            yield self._gives(fold, unrolled(fold))
            return
        is_sum = isinstance(fold.reducer if isinstance(fold.reducer, Op) else monoid_op(fold.reducer), ops.Add)
        # A sum cannot underflow, so it is -0 only if all its terms are. The products of a dot can.
        if is_sum and fold.type.is_float and fold.value.functions and scalars.has_nan(fold.type):
            yield z3.Implies(tables.is_minus_zero(self._results(fold)[0]), tables.is_minus_zero(fold.initial[0]))
        if self.unroll and isinstance(fold.reducer, Op):
            yield from self._repeats(fold, fold.reducer)
            if is_sum and fold.type.is_float and fold.count == 2:
                yield z3.Implies(tables.is_zero(fold.initial[0]), self._gives(fold, unrolled(fold)))
            if isinstance(fold.reducer, ops.Maximum | ops.Minimum):
                witness = fold.item(self.elements.any_point(fold.sizes)).values
                yield self._gives(fold, _combined(fold, fold.initial, witness))

    def _repeats(self, fold: Fold, op: Op) -> Iterator[Term]:
        """A sum of n equal items is n times one, rounded once."""
        if not isinstance(op, ops.Add) or walk_of(self.elements, fold.sizes, fold.reads).moving:
            return
        type, (initial,) = fold.type, fold.initial
        if type.is_integer:
            count, condition = scalars.from_index(type, z3.IntVal(fold.count)), z3.BoolVal(True)
        elif type.is_float and (held := tables.exactly(type, fold.count)) is not None:
            count, condition = held, tables.is_zero(initial)
        else:
            return
        (first,) = fold.item(tuple(fixed(0) for _ in fold.sizes)).values
        (other,) = fold.item(self.elements.any_point(fold.sizes)).values
        total = apply(op, type, [apply(ops.Multiply(), type, [first, count]), initial])
        yield z3.Implies(z3.And(condition, scalars.same(first, other)), self._gives(fold, [total]))

    def _equalities(self, first: Fold, second: Fold) -> Iterator[Term]:
        left, right = ([_View(fold), *self._other_views(fold)] for fold in (first, second))
        is_plain = first.count == second.count
        for x, y in itertools.product(left, right):
            if x.fold.count == y.fold.count or (not is_plain and x is left[-1] and y is right[-1]):
                conditions = z3.And(*x.conditions, *y.conditions)
                larger, smaller = sorted((x.fold, y.fold), key=lambda fold: -fold.count)
                yield from (z3.Implies(conditions, lemma) for lemma in self._extensionality(larger, smaller))

    def _extensionality(self, larger: Fold, smaller: Fold) -> Iterator[Term]:
        is_ordered = isinstance(larger.reducer, Function)
        strict = is_ordered or (larger.type.is_inexact and larger.type is smaller.type)
        relations = [_equal_terms(larger)] * (not is_ordered) + [scalars.identical] * strict
        conclusions = [scalars.same] * (not is_ordered) + [scalars.identical] * strict
        orders = {(row_major(larger.sizes), row_major(smaller.sizes)): None}
        if not is_ordered:
            walks = (walk_of(self.elements, fold.sizes, fold.reads) for fold in (larger, smaller))
            orders[cast(tuple[Order, Order], tuple(walk.moving + walk.idle for walk in walks))] = None
        premises = [self._matched(larger, smaller, *pair) for pair in orders]
        if self.unroll and _rounds(larger) and larger.count == smaller.count <= _MAX_COUNTED:
            premises.append(lambda relation: _same_multiset(larger, smaller, relation))
        results = list(zip(self._results(larger), self._results(smaller), strict=True))
        for premise in premises:
            for relation, conclusion in zip(relations, conclusions, strict=True):
                start = _all(conclusion, larger.initial, smaller.initial)
                equal = z3.And([conclusion(*_as_rounded(x, y, larger)) for x, y in results])
                yield z3.Implies(z3.And(start, premise(relation)), equal)

    def _matched(self, larger: Fold, smaller: Fold, order: Order, other_order: Order) -> Callable[[Relation], Term]:
        """That the items at one rank in both orders are related. The larger fold's last items must change nothing."""
        digits = self.elements.any_point(sizes := [axis.size for axis in order])
        rank = flattened(digits, sizes)
        x = larger.item(placed(order, len(larger.sizes), digits))
        other_digits = unflattened(rank, [axis.size for axis in other_order])
        y = smaller.item(placed(other_order, len(smaller.sizes), other_digits))

        def premise(relation: Relation) -> Term:
            alike = z3.And(x.guard == y.guard, z3.Implies(x.guard, _all(relation, x.values, y.values)))
            if larger.count == smaller.count:
                return alike
            return z3.If(self.elements.index(rank) < smaller.count, alike, _is_neutral(larger, x))

        return premise

    def _other_views(self, fold: Fold) -> Iterator[_View]:
        """Each builds on the one before."""
        view = _View(fold)
        for step in (self._nested, self._chained, self._without_repeats):
            if (found := step(view.fold)) is not None:
                view = _View(found.fold, view.conditions + found.conditions)
                yield view

    def _inner(self, fold: Fold, inner: Point) -> Fold | None:
        """The fold that an item is, if only data movement lies between."""
        reads = fold.reads(inner)
        while len(reads) == 1:
            value, point = cast(Value, reads[0].operand), reads[0].point
            if not isinstance(value.op, _REARRANGEMENTS) or value not in self.elements.region:
                return fold_at(self.elements, value, point) if value.array.size else None
            reads = operand_reads(value, point)
        return None

    def _nested(self, fold: Fold) -> _View | None:
        """A reduction of reductions is one. It is not if those round to a narrow float."""
        if not isinstance(fold.reducer, Op) or not isinstance(fold.value.op, ops.Reduce):
            return None
        if _rounds(fold) and (self.unroll or accumulator_type(fold.type) is not fold.type):
            return None
        some = self._inner(fold, self.elements.any_point(fold.sizes))
        if some is None or some.reducer != fold.reducer or some.type is not fold.type or not some.count:
            return None
        rank = len(fold.sizes)

        def inner(point: Point) -> Fold:
            found = self._inner(fold, point[:rank])
            assert found is not None and found.value is some.value
            return found

        item, reads = (lambda p: inner(p).item(p[rank:])), (lambda p: inner(p).reads(p[rank:]))
        whole = replace(fold, sizes=fold.sizes + some.sizes, item=item, reads=reads)
        return _View(whole, (_is_neutral(fold, Item(some.initial)),))

    def _chained(self, fold: Fold) -> _View | None:
        """A scatter into a scatter is one, with the items of both."""
        if not isinstance(fold.value.op, ops.Scatter) or len(fold.initial) > 1:
            return None
        first = fold_at(self.elements, fold.value.operands[0], fold.point)
        if first is None or not isinstance(first.value.op, ops.Scatter) or first.reducer is not fold.reducer:
            return None
        if not first.count:
            return None

        def item(point: Point) -> Item:
            (rank,) = point
            x, y = first.item(unflattened(rank, first.sizes)), fold.item(unflattened(rank - first.count, fold.sizes))
            is_first = self.elements.index(rank) < first.count
            return Item([scalars.choose(is_first, x.values[0], y.values[0])], z3.If(is_first, x.guard, y.guard))

        return _View(replace(fold, initial=first.initial, sizes=(first.count + fold.count,), item=item))

    def _without_repeats(self, fold: Fold) -> _View | None:
        if not isinstance(fold.reducer, Op) or not is_idempotent(fold.reducer):
            return None
        idle = {axis.dimension for axis in walk_of(self.elements, fold.sizes, fold.reads).idle}
        if not idle:
            return None
        anywhere = self.elements.any_point(fold.sizes)
        first = tuple(fixed(0) if d in idle else index for d, index in enumerate(anywhere))
        repeats = _all(scalars.identical, fold.item(anywhere).values, fold.item(first).values)
        return _View(replace(fold, sizes=tuple(1 if d in idle else n for d, n in enumerate(fold.sizes))), (repeats,))


def _rounds(fold: Fold) -> bool:
    return fold.type.is_inexact and isinstance(fold.reducer, ops.Add | ops.Multiply)


def _may_be_equal(x: Fold, y: Fold) -> bool:
    """Whether they are one function of their items, but for a last rounding of one result."""
    if x.reducer != y.reducer or (x.value is y.value) or not x.count or not y.count:
        return False
    results = {fold.value.shape.arrays()[0].type for fold in (x, y)}
    if not _rounds(x) or not isinstance(x.reducer, ops.Add):
        return x.type is y.type and len(results) == 1
    wide = accumulator_type(x.type)
    return wide is accumulator_type(y.type) and (len(results) == 1 or wide in results)


def _as_rounded(x: Scalar, y: Scalar, fold: Fold) -> tuple[Scalar, Scalar]:
    """Of two folds that `_may_be_equal`. If their types differ, one is the sum, and the other converts it."""
    type = x.type if y.type is accumulator_type(fold.type) else y.type
    return converted(x, type), converted(y, type)


def _all(relation: Relation, left: Sequence[Scalar], right: Sequence[Scalar]) -> Term:
    """Narrow floats are compared with others in the type that both are summed in."""
    pairs = zip(left, right, strict=True)
    return z3.And([relation(x, y) if x.type is y.type else relation(_widened(x), _widened(y)) for x, y in pairs])


def _widened(x: Scalar) -> Scalar:
    return converted(x, accumulator_type(x.type))


def _equal_terms(fold: Fold) -> Relation:
    """A float sum that does not start from -0 cannot tell the signs of the zeros among its items."""
    if not isinstance(fold.reducer, ops.Add) or not fold.type.is_float:
        return scalars.same
    is_blind = z3.Not(tables.is_minus_zero(fold.initial[0]))
    return lambda x, y: z3.Or(scalars.same(x, y), z3.And(is_blind, tables.is_zero(x), tables.is_zero(y)))


def _is_neutral(fold: Fold, item: Item) -> Term:
    """That one more such item changes nothing."""
    op, cases = fold.reducer, [z3.Not(item.guard)]
    if isinstance(op, Op):
        if (number := identity_of(op, fold.type)) is not None and (unit := tables.exactly(fold.type, number)):
            cases.append(_equal_terms(fold)(item.values[0], unit))
        if is_idempotent(op):
            cases.append(scalars.identical(item.values[0], fold.initial[0]))
    return z3.Or(cases)


def _items(fold: Fold) -> list[Item]:
    return [fold.item(tuple(map(fixed, point))) for point in np.ndindex(fold.sizes)] if math.prod(fold.sizes) else []


def _combined(fold: Fold, left: list[Scalar], right: list[Scalar]) -> list[Scalar]:
    if isinstance(fold.reducer, Op):
        return [apply(fold.reducer, fold.type, left + right)]
    return call(fold.reducer, left + right)


def unrolled(fold: Fold) -> list[Scalar]:
    total = fold.initial
    for values, guard in _items(fold):
        following = _combined(fold, total, values)
        total = following if z3.is_true(guard) else list(map(scalars.choose, [guard] * len(total), following, total))
    return total


def _same_multiset(x: Fold, y: Fold, relation: Relation) -> Term:
    """Of two folds with equally many items: each of the first's is as frequent in both."""
    left, right = ([item.values for item in _items(fold)] for fold in (x, y))

    def frequency(item: list[Scalar], among: list[list[Scalar]]) -> Term:
        return z3.Sum([z3.If(_all(relation, item, other), 1, 0) for other in among])

    return z3.And([frequency(item, left) == frequency(item, right) for item in left])
