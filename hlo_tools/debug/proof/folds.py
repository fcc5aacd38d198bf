"""One element of a reduce, a reduce-window, a dot, a convolution or a scatter, as a fold over a box of terms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import z3

from hlo_tools.analysis.affine import ZERO, Index, Lookup, Point, fixed, index_of
from hlo_tools.analysis.index_maps import Read, operand_reads, reduction_sizes
from hlo_tools.analysis.lookups import indexing_of, scatter_operands
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.debug.proof import scalars
from hlo_tools.debug.proof.elements import Elements, call, converted, zero
from hlo_tools.debug.proof.operations import apply
from hlo_tools.debug.proof.scalars import Scalar, Term
from hlo_tools.debug.proof.values import Function, Value
from hlo_tools.ir import ops
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import C64, C128, F32, F64, ElementType

_MONOIDS = (ops.Add, ops.Multiply, ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor)


class Item(NamedTuple):
    """One term of a fold: a scalar for each of its results. It is skipped unless `guard` holds."""

    values: list[Scalar]
    guard: Term = z3.BoolVal(True)


@dataclass(frozen=True)
class Fold:
    """`initial`, combined with the item at each point of `sizes` in row-major order, and converted to the results."""

    value: Value
    point: Point
    reducer: Op | Function  # an op is one whose operands may be reordered and regrouped
    initial: list[Scalar]
    sizes: tuple[int, ...]
    item: Callable[[Point], Item]
    reads: Callable[[Point], list[Read]]  # what an item is made from; it only guides the search for a pairing

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def type(self) -> ElementType:
        """That of the first of the items' scalars."""
        return self.initial[0].type

    @property
    def rounds(self) -> bool:
        """Whether it is a float sum or product, whose order is open and does matter."""
        return rounds(self.reducer, self.type)

    def equality(self, x: Scalar, y: Scalar) -> Term:
        """Of totals. Which NaN comes out depends on the order, so it is known only where that is fixed."""
        return scalars.same(x, y) if isinstance(self.reducer, Op) else scalars.identical(x, y)

    def combined(self, total: list[Scalar], item: Item) -> list[Scalar]:
        if isinstance(self.reducer, Op):
            following = [apply(self.reducer, self.type, total + item.values)]
        else:
            following = call(self.reducer, total + item.values)
        if z3.is_true(item.guard):
            return following
        return [scalars.choose(item.guard, new, old) for new, old in zip(following, total, strict=True)]

    def items(self) -> list[Item]:
        points = itertools.product(*map(range, self.sizes)) if self.count else ()
        return [self.item(tuple(map(fixed, point))) for point in points]

    def unrolled(self) -> list[Scalar]:
        return reduce(self.combined, self.items(), self.initial)


def fold_at(elements: Elements, value: Value, point: Point) -> Fold | None:
    """None unless `value` is a reduction that is modelled and in the region."""
    if value not in elements.region or value.detail is not None or not all(f.is_scalar for f in value.functions):
        return None
    if not value.shape.arrays() or not value.shape.arrays()[0].size:
        return None
    match value.op:
        case ops.Reduce() | ops.ReduceWindow():
            return _reduction(elements, value, point)
        case ops.Dot() | ops.Convolution() if not getattr(value.op, "is_compressed", False):
            return _contraction(elements, value, point)
        case ops.Scatter():
            return _scatter(elements, value, point)
    return None


def monoid_op(function: Function) -> Op | None:
    """The op of a reducer that is just op(x, y), if neither their order nor their grouping counts."""
    (root, *others), parameters = function.results, set(function.parameters)
    if others or not isinstance(root.op, _MONOIDS) or set(root.operands) != parameters:
        return None
    return None if root.array.type.is_complex and not isinstance(root.op, ops.Add) else root.op


def rounds(reducer: Op | Function, type: ElementType) -> bool:
    return type.is_inexact and isinstance(reducer, ops.Add | ops.Multiply)


def _reduction(elements: Elements, value: Value, point: Point) -> Fold:
    count, (function,) = len(value.operands) // 2, value.functions
    initial = [elements.at(x, ()) for x in value.operands[count:]]

    def reads(inner: Point) -> list[Read]:
        return operand_reads(value, point, inner)[:count]

    def item(inner: Point) -> Item:
        """Padding holds the initial value."""
        return Item(list(map(elements.guarded, reads(inner), initial)))

    return Fold(value, point, monoid_op(function) or function, initial, reduction_sizes(value), item, reads)


def _contraction(elements: Elements, value: Value, point: Point) -> Fold | None:
    types = [x.array.type for x in value.operands]
    if (type := _product_type(value.array.type, types)) is None:
        return None

    def reads(inner: Point) -> list[Read]:
        return operand_reads(value, point, inner)

    def item(inner: Point) -> Item:
        """Padding is multiplied too, so that it gives NaN against an infinite weight."""
        factors = map(elements.guarded, reads(inner), map(zero, types))
        return Item([apply(ops.Multiply(), type, [converted(x, type) for x in factors])])

    return Fold(value, point, ops.Add(), [zero(type)], reduction_sizes(value), item, reads)


def _product_type(result: ElementType, operands: list[ElementType]) -> ElementType | None:
    """The narrowest in which a platform may multiply. Integers wrap, so the result's own will do."""
    types = [result, *operands]
    if not any(type.is_inexact for type in types):
        return result
    if any(type.is_complex for type in types):
        return (C128 if C128 in types else C64) if all(type.is_complex for type in types) else None
    is_single = all(accumulator_type(type) is F32 or type.bits <= 16 for type in types)
    return F32 if is_single else F64


def _scatter(elements: Elements, value: Value, point: Point) -> Fold:
    """One item for each window, in the order of the index vectors. A window that is partly outside is skipped."""
    indexing, (inputs, indices, updates) = indexing_of(value), scatter_operands(value.operands)
    dims, dropped = indexing.operand.dims, value.op.inserted_window_dims + value.op.input_batching_dims

    def entries(batch: Point) -> dict[int, Point]:
        at, has_vectors = indexing.vector_dim, indexing.vector_dim < indices.array.rank
        return {d: (*batch[:at], *[fixed(n)] * has_vectors, *batch[at:]) for n, d in enumerate(indexing.index_map)}

    def offsets(batch: Point) -> list[Index]:
        starts = {d: batch[place] for d, place in indexing.batch_places().items()}
        for d, entry in entries(batch).items():
            starts[d] = index_of(Lookup(indices, entry, 0, dims[d] - indexing.sizes[d]))
        return [index - starts.get(d, ZERO) for d, index in enumerate(point)]

    def reads(batch: Point) -> list[Read]:
        window = [offset for d, offset in enumerate(offsets(batch)) if d not in dropped]
        placed = dict(zip(indexing.windows_last(), [*batch, *window], strict=True))
        return [Read(x, tuple(placed[d] for d in range(len(placed)))) for x in updates]

    def item(batch: Point) -> Item:
        guards = [elements.in_range(tuple(offsets(batch)), indexing.sizes)]
        for d, entry in entries(batch).items():
            start = scalars.to_index(elements.at(indices, entry))
            guards += [start >= 0, start <= dims[d] - indexing.sizes[d]]
        return Item(list(map(elements.read, reads(batch))), z3.And(guards))

    sizes = indexing.batch if updates[0].array.size else (0,)
    op, initial = monoid_op(value.functions[0]), [elements.at(x, point) for x in inputs]
    reducer = value.functions[0] if op is None or rounds(op, initial[0].type) else op  # each update rounds
    return Fold(value, point, reducer, initial, sizes, item, reads)
