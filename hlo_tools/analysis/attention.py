"""Attention, known by its structure: a dot, work on each row of its result, and a second dot that contracts those rows.

    scores = dot(queries, keys);  weights = f(scores), row by row;  product = dot(weights, values)

`f` is any mix of elementwise operations, data movement and reductions in which a row of the weights needs one row of
the scores. So a few rows at a time can go through all three steps, and neither matrix has to be in memory. Only
statistics, with one number for each row, may have other users, as when the product is divided by the row's sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hlo_tools.analysis.accesses import Node, Trace
from hlo_tools.analysis.affine import ZERO, Index, Point, flattened, fresh_point, reshaped, unflattened, vars_of
from hlo_tools.analysis.dimensions import dot_dimensions, others
from hlo_tools.analysis.fusions import is_fusible, is_hero
from hlo_tools.analysis.index_maps import dims_of, operand_reads, reduction_sizes
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape

_MOST_ROW_WORK = 100  # instructions between the dots
_MOST_NODES = 400  # values that they compute for one weight
_WIDEST_HEAD = 256  # beyond it the products take so long that storing the scores costs next to nothing
# With few rows the scores are smaller than the keys, and packing those costs more than it saves unless they are few.
_LEAST_ROWS, _FEW_ROWS = 16, 64
_MOVEMENT = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.Pad, ops.Concatenate, ops.Reverse)


class AttentionSizes(NamedTuple):
    """For each of `batch` matrices, [rows, depth] x [depth, keys], and then [rows, terms] x [terms, columns]."""

    batch: int
    rows: int
    depth: int
    keys: int
    terms: int  # as many as there are keys, unless the row work pads or slices its rows
    columns: int

    @property
    def packed(self) -> int:
        """The elements of the keys and the values of one matrix."""
        return self.depth * self.keys + self.terms * self.columns


class Attention(NamedTuple):
    """The methods take row-major positions in the sizes of `AttentionSizes`."""

    scores: Instruction
    product: Instruction
    row_work: frozenset[Instruction]  # all that lies between the two
    statistics: tuple[Instruction, ...]  # of that work, what others use too: a number for each row, such as its sum
    views: tuple[Instruction, ...]  # the transposes, reshapes and converts that follow the product, in order
    query_side: int  # which operand of `scores` gives its rows
    weight_side: int  # which operand of `product` is the weights

    @property
    def weights(self) -> Instruction:
        return self.product.operands[self.weight_side]

    @property
    def result(self) -> Instruction:
        return (self.product, *self.views)[-1]

    @property
    def inputs(self) -> tuple[Instruction, ...]:
        """The queries, the keys and the values."""
        side = self.query_side
        return self.scores.operands[side], self.scores.operands[1 - side], self.product.operands[1 - self.weight_side]

    @property
    def sizes(self) -> AttentionSizes:
        parts = (
            _batch_dims(self.product),
            _free_dims(self.product, self.weight_side),
            reduction_sizes(self.scores),
            _free_dims(self.scores, 1 - self.query_side),
            reduction_sizes(self.product),
            _free_dims(self.product, 1 - self.weight_side),
        )
        return AttentionSizes(*map(math.prod, parts))

    def query(self, matrix: Index, row: Index, depth: Index) -> Node:
        return _operand(self.scores, self.query_side, self._score_point(matrix, row), depth)

    def key(self, matrix: Index, depth: Index, key: Index) -> Node:
        side = 1 - self.query_side
        point, dims = list(self._score_point(matrix)), _free_dims(self.scores, side)
        point[_free_part(self.scores, side)] = unflattened(key, dims)
        return _operand(self.scores, side, tuple(point), depth)

    def score_matrix(self, matrix: Index) -> Index:
        """Its number in the batch of the scores, whose order may differ from that of the product."""
        dims = _batch_dims(self.scores)
        return flattened(self._score_point(matrix)[: len(dims)], dims)

    def key_of(self, score: Point) -> Index:
        """The column that a point of the scores lies in."""
        side = 1 - self.query_side
        return flattened(score[_free_part(self.scores, side)], _free_dims(self.scores, side))

    def weight(self, matrix: Index, row: Index, term: Index) -> Node:
        return _operand(self.product, self.weight_side, self._product_point(matrix, row, ZERO), term)

    def value(self, matrix: Index, term: Index, column: Index) -> Node:
        return _operand(self.product, 1 - self.weight_side, self._product_point(matrix, ZERO, column), term)

    def result_point(self, matrix: Index, row: Index, column: Index) -> Point:
        point = self._product_point(matrix, row, column)
        for view in self.views:
            if isinstance(view.op, ops.Transpose):
                point = tuple(point[d] for d in view.op.dimensions)
            else:
                point = reshaped(point, view.operands[0].array.dims, view.array.dims)
        return point

    def statistics_of(self, matrix: Index, row: Index) -> list[Node]:
        """Those of this row. The point of a reduction that no weight reads is a guess; `_works_by_rows` checks it."""
        nodes = self.trace(matrix, row).nodes if self.statistics else []
        points = {x: point for x, point in nodes if x in self.row_work or x is self.scores}
        by_dims = {dims_of(x): point for x, point in points.items()}
        for x in filter(_reduces, self.statistics):
            if x not in points and (term := by_dims.get(dims_of(x.operands[0]))):
                points[x] = tuple(term[d] for d in others(len(term), *x.op.dimensions))
        return [(x, points[x]) for x in self.statistics if x in points]

    def trace(self, matrix: Index, row: Index, more: Iterable[Node] = ()) -> Trace:
        """The row work for one row of the weights, and for more."""
        term = fresh_point([self.sizes.terms])[0][0]
        return Trace([self.weight(matrix, row, term), *more], lambda instr, _: instr not in self.row_work)

    def _score_point(self, matrix: Index, row: Index | None = None) -> Point:
        """Of some score in that row, or in any row."""
        row = fresh_point([self.sizes.rows])[0][0] if row is None else row
        return next(x.point for x in self.trace(matrix, row).accesses if x.instr is self.scores)

    def _product_point(self, matrix: Index, row: Index, column: Index) -> Point:
        left, right = (column, row) if self.weight_side else (row, column)
        dims = _batch_dims(self.product), _free_dims(self.product, 0), _free_dims(self.product, 1)
        return tuple(
            x for index, part in zip((matrix, left, right), dims, strict=True) for x in unflattened(index, part)
        )


def _batch_dims(dot: Instruction) -> tuple[int, ...]:
    return dot.array.dims[: len(dot.op.lhs_batch_dims)]


def _free_part(dot: Instruction, side: int) -> slice:
    """The dimensions of the result that come from one operand alone."""
    batch = len(dot.op.lhs_batch_dims)
    middle = batch + len(dot_dimensions(dot, 0).free)
    return slice(middle, None) if side else slice(batch, middle)


def _free_dims(dot: Instruction, side: int) -> tuple[int, ...]:
    return dot.array.dims[_free_part(dot, side)]


def _operand(dot: Instruction, side: int, point: Point, term: Index) -> Node:
    return operand_reads(dot, point, unflattened(term, reduction_sizes(dot)))[side][:2]


def attention_in(body: Computation) -> Attention | None:
    """That of a fusion, which then has both dots as heroes."""
    heroes = [x for x in body if isinstance(x.op, ops.Dot) and is_hero(x)]
    return next(filter(None, map(_attention_from, heroes)), None) if len(heroes) == 2 else None


def attention_to_fuse(scores: Instruction, row_bytes: int) -> Attention | None:
    """The attention that begins with this instruction, if one kernel for it is quicker than three."""
    if not _is_float_gemm(scores) or math.prod(reduction_sizes(scores)) > _WIDEST_HEAD:
        return None
    if (found := _attention_from(scores)) is None:
        return None
    sizes, itemsize = found.sizes, accumulator_type(scores.array.type).itemsize
    if sizes.rows < _LEAST_ROWS or sizes.columns > _WIDEST_HEAD or max(sizes.keys, sizes.terms) * itemsize > row_bytes:
        return None
    if sizes.rows <= _FEW_ROWS and sizes.packed * itemsize > row_bytes:
        return None
    # Two layers of a perceptron have this structure too. But they have no pass over memory between the GEMMs to save.
    return found if sizes.batch > 1 or any(map(_reduces, found.row_work)) else None


def _is_float_gemm(instr: Instruction) -> bool:
    if not isinstance(instr.op, ops.Dot) or not is_fusible(instr):
        return False
    return instr.array.type.is_float and is_hero(instr)


def _attention_from(scores: Instruction) -> Attention | None:
    if (found := _users_up_to_a_dot(scores)) is None:
        return None
    row_work, product = found
    sides = [side for side, x in enumerate(product.operands) if x is scores or x in row_work]
    if len(sides) != 1 or accumulator_type(scores.array.type) is not accumulator_type(product.array.type):
        return None
    inside = {product, *row_work}
    statistics = tuple(x for x in row_work if _is_root(x) or not inside.issuperset(x.users))
    views, members = _views_after(product), frozenset(row_work)
    choices = (Attention(scores, product, members, statistics, views, side, sides[0]) for side in (0, 1))
    return next(filter(_works_by_rows, choices), None)


def _users_up_to_a_dot(scores: Instruction) -> tuple[list[Instruction], Instruction] | None:
    """If every path from the scores meets a reduction or the same GEMM: what those need of the scores, and the GEMM."""
    if (unreduced := _descendants(scores, lambda x: not _is_float_gemm(x) and not _reduces(x))) is None:
        return None
    dots = [x for x in unreduced if _is_float_gemm(x)]
    whole = (x for x in (scores, *unreduced) if x not in dots and not _reduces(x))
    if len(dots) != 1 or any(_is_root(x) or not x.users for x in whole):
        return None
    if (later := _descendants(scores, lambda x: x is not dots[0] and _may_be_row_work(x))) is None:
        return None
    needed = [x for x in post_order(unreduced, lambda x: [y for y in x.operands if y in later]) if x is not dots[0]]
    return (needed, dots[0]) if all(map(_may_be_row_work, needed)) else None


def _descendants(instr: Instruction, goes_on: Callable[[Instruction], bool]) -> dict[Instruction, None] | None:
    """Its users, and those of each of them for which the search goes on. None if there are too many."""
    found: dict[Instruction, None] = {}
    work = [instr]
    while work and len(found) <= _MOST_ROW_WORK:
        fresh = [x for x in work.pop().users if x not in found]
        found |= dict.fromkeys(fresh)
        work += filter(goes_on, fresh)
    return None if work else found


def _is_root(instr: Instruction) -> bool:
    return instr.parent is not None and instr is instr.parent.root


def _may_be_row_work(instr: Instruction) -> bool:
    is_listed = isinstance(instr.op, (*_MOVEMENT, ops.Reduce, ops.GetTupleElement))
    return (is_listed or bool(instr.op.traits & Trait.ELEMENTWISE)) and is_fusible(instr)


def _views_after(product: Instruction) -> tuple[Instruction, ...]:
    """Up to the last transpose, so that the result is written in its final order."""
    views, instr = [], product
    while len(instr.users) == 1 and not _is_root(instr):
        (instr,) = instr.users
        if not isinstance(instr.op, ops.Transpose | ops.Reshape | ops.Convert) or not is_fusible(instr):
            break
        views.append(instr)
    while views and not isinstance(views[-1].op, ops.Transpose):
        views.pop()
    return tuple(views)


def _works_by_rows(attention: Attention) -> bool:
    """Whether each row of the weights needs just one query, and all rows of a matrix need the same keys."""
    scores, sizes, side = attention.scores, attention.sizes, attention.query_side
    if scores.array.size != sizes.batch * sizes.rows * sizes.keys or not _has_a_statistic_for_each_row(attention):
        return False
    (matrix, row), _ = fresh_point([sizes.batch, sizes.rows])
    statistics = attention.statistics_of(matrix, row)
    trace, outer = attention.trace(matrix, row, statistics), matrix.vars | row.vars
    if len(trace.nodes) > _MOST_NODES or attention.row_work - {x for x, _ in trace.nodes}:
        return False
    points = [x.point for x in trace.accesses if x.instr is scores]
    queries = {(point[: len(_batch_dims(scores))], point[_free_part(scores, side)]) for point in points}
    if len(queries) != 1:
        return False
    ((batch, query),) = queries
    once = [point for x, point in trace.nodes if x in attention.statistics or (x in attention.row_work and _reduces(x))]
    return vars_of(batch) <= matrix.vars and all(vars_of(point) <= outer for point in (query, *once))


def _reduces(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.Reduce)


def _has_a_statistic_for_each_row(attention: Attention) -> bool:
    """Where nothing is cut off, the rows of the weights take each row of the scores once, so all get written."""
    if attention.statistics and any(isinstance(x.op, ops.Slice | ops.Pad) for x in attention.row_work):
        return False
    rows = attention.sizes.batch * attention.sizes.rows
    return all(isinstance(x.shape, ArrayShape) and x.shape.size == rows for x in attention.statistics)
