"""What is true of folds, whose results are otherwise unknown.

The main lemma is extensionality: two folds are equal if their items are, under some bijection. "For all items" stands
on the left of an implication, so it becomes one fresh index, at which the solver must show a difference. So the cost
does not grow with the number of items, and a wrong guess at the bijection proves nothing.

A float sum is some function of the multiset of its items. It is never equated with a chain of additions, which has
one order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import z3

from hlo_tools.analysis.affine import fixed, flattened, unflattened
from hlo_tools.analysis.index_maps import dims_of
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.debug.proof import scalars, tables
from hlo_tools.debug.proof.elements import Element, Elements, converted
from hlo_tools.debug.proof.fold_views import Relation, alike, all_related, interchangeable, is_neutral, views_of
from hlo_tools.debug.proof.folds import Fold, Item, fold_at, monoid_op
from hlo_tools.debug.proof.operations import apply
from hlo_tools.debug.proof.orders import Order, placed, row_major, walk_of
from hlo_tools.debug.proof.scalars import Scalar, Term
from hlo_tools.debug.proof.values import Function
from hlo_tools.ir import ops
from hlo_tools.ir.op import Op

_GENERATIONS = 4  # of folds that turn up in the items of others
_MAX_FOLDS = 48  # in one generation
_MAX_PAIRS = 12  # likewise
_MAX_COUNTED = 8  # items of float sums that are matched in any order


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
                self._state([first, second], *self._equalities(first, second), *self._other_start(first, second))
            older += folds

    def _state(self, folds: list[Fold], *lemmas: Term) -> None:
        """At a point that is out of range, index maps need not agree with each other."""
        exist = z3.And([self.elements.in_range(fold.point, dims_of(fold.value)) for fold in folds])
        self.elements.facts += [z3.Implies(exist, lemma) for lemma in lemmas]

    def _results(self, fold: Fold) -> list[Scalar]:
        return [self.elements.at(part, fold.point) for part in self.elements.graph.parts(fold.value)]

    def _gives(self, fold: Fold, totals: Sequence[Scalar]) -> Term:
        pairs = zip(self._results(fold), totals, strict=True)
        return z3.And([fold.equality(x, converted(y, x.type)) for x, y in pairs])

    def _own_lemmas(self, fold: Fold) -> Iterator[Term]:
        if fold.count <= (1 if fold.rounds else max(self.unroll, 1)):
            yield self._gives(fold, fold.unrolled())
            return
        is_sum = isinstance(fold.reducer if isinstance(fold.reducer, Op) else monoid_op(fold.reducer), ops.Add)
        # A sum cannot underflow, so it is -0 only if all its terms are. The products of a dot can.
        if is_sum and fold.type.is_float and fold.value.functions and scalars.has_nan(fold.type):
            yield z3.Implies(tables.is_minus_zero(self._results(fold)[0]), tables.is_minus_zero(fold.initial[0]))
        if self.unroll and isinstance(fold.reducer, Op):
            yield from self._repeats(fold, fold.reducer)
            if is_sum and fold.type.is_float and fold.count == 2:
                yield z3.Implies(tables.is_zero(fold.initial[0]), self._gives(fold, fold.unrolled()))
            if isinstance(fold.reducer, ops.Maximum | ops.Minimum):
                witness = fold.item(self.elements.any_point(fold.sizes))
                yield self._gives(fold, fold.combined(fold.initial, witness))

    def _repeats(self, fold: Fold, op: Op) -> Iterator[Term]:
        """A sum of n equal items is n times one, rounded once."""
        if not isinstance(op, ops.Add) or isinstance(fold.value.op, ops.Scatter):
            return
        if walk_of(self.elements, fold.sizes, fold.reads).moving:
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

    def _other_start(self, first: Fold, second: Fold) -> Iterator[Term]:
        """Folds of the same items in exact arithmetic: each, combined with the other's initial value, is the same."""
        if not isinstance(first.reducer, Op) or first.type.is_inexact or first.count != second.count:
            return
        if first.value.shape.type is first.type is second.value.shape.type:
            items = self._matched(first, second, row_major(first.sizes), row_major(second.sizes), scalars.same)
            x, y = (f.combined(self._results(f), Item(g.initial)) for f, g in ((first, second), (second, first)))
            yield z3.Implies(items, all_related(scalars.same, x, y))

    def _equalities(self, first: Fold, second: Fold) -> Iterator[Term]:
        left, right = ([*views_of(self.elements, x, regroups_sums=not self.unroll)] for x in (first, second))
        is_plain = first.count == second.count
        for x, y in itertools.product(left, right):
            if x.fold.count == y.fold.count or (not is_plain and x is left[-1] and y is right[-1]):
                conditions = z3.And(*x.conditions, *y.conditions)
                larger, smaller = sorted((x.fold, y.fold), key=lambda fold: -fold.count)
                yield from (z3.Implies(conditions, lemma) for lemma in self._extensionality(larger, smaller))

    def _extensionality(self, larger: Fold, smaller: Fold) -> Iterator[Term]:
        is_ordered = isinstance(larger.reducer, Function)
        relation = scalars.identical if is_ordered else interchangeable(larger)
        orders = {(row_major(larger.sizes), row_major(smaller.sizes)): None}
        if not is_ordered:
            walks = (walk_of(self.elements, fold.sizes, fold.reads) for fold in (larger, smaller))
            orders[cast(tuple[Order, Order], tuple(walk.moving + walk.idle for walk in walks))] = None
        premises = [self._matched(larger, smaller, *pair, relation) for pair in orders]
        if self.unroll and larger.rounds and larger.count == smaller.count <= _MAX_COUNTED:
            premises.append(_same_multiset(larger, smaller, relation))
        results = zip(self._results(larger), self._results(smaller), strict=True)
        equal = z3.And([larger.equality(*_as_rounded(x, y, larger)) for x, y in results])
        start = all_related(larger.equality, larger.initial, smaller.initial)
        yield from (z3.Implies(z3.And(start, premise), equal) for premise in premises)

    def _matched(self, larger: Fold, smaller: Fold, order: Order, other_order: Order, relation: Relation) -> Term:
        """That the items at one rank in both orders are related. The larger fold's last items must change nothing."""
        digits = self.elements.any_point(sizes := [axis.size for axis in order])
        rank = flattened(digits, sizes)
        x = larger.item(placed(order, len(larger.sizes), digits))
        other_digits = unflattened(rank, [axis.size for axis in other_order])
        y = smaller.item(placed(other_order, len(smaller.sizes), other_digits))
        if larger.count == smaller.count:
            return alike(relation, x, y)
        return z3.If(self.elements.index(rank) < smaller.count, alike(relation, x, y), is_neutral(larger, x))


def _may_be_equal(x: Fold, y: Fold) -> bool:
    """Whether they are one function of their items, but for a last rounding of one result."""
    if x.reducer != y.reducer or x.value is y.value or not x.count or not y.count:
        return False
    results = {fold.value.shape.arrays()[0].type for fold in (x, y)}
    if not x.rounds or not isinstance(x.reducer, ops.Add):
        return x.type is y.type and len(results) == 1
    wide = accumulator_type(x.type)
    return wide is accumulator_type(y.type) and (len(results) == 1 or wide in results)


def _as_rounded(x: Scalar, y: Scalar, fold: Fold) -> tuple[Scalar, Scalar]:
    """Of two folds that `_may_be_equal`. If their types differ, one is the sum, and the other converts it."""
    type = x.type if y.type is accumulator_type(fold.type) else y.type
    return converted(x, type), converted(y, type)


def _same_multiset(x: Fold, y: Fold, relation: Relation) -> Term:
    """Of two folds with equally many items: each of the first's is as frequent in both."""
    left, right = ([item.values for item in fold.items()] for fold in (x, y))

    def frequency(item: list[Scalar], among: list[list[Scalar]]) -> Term:
        return z3.Sum([z3.If(all_related(relation, item, other), 1, 0) for other in among])

    return z3.And([frequency(item, left) == frequency(item, right) for item in left])
