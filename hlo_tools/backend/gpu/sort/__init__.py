"""Sort and top-k. Both find the order of a row's positions, and then read the operands once in that order."""

from __future__ import annotations

from functools import partial

from hlo_tools.analysis.affine import Point
from hlo_tools.analysis.orders import keys_of
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import SortRows, TopKRows, key_bits, read_key
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.gpu.sort.merge_sort import sort_rows
from hlo_tools.backend.gpu.sort.records import ByComparator, ByKeys, Order, Record, position_in
from hlo_tools.backend.loop_ir.nodes import Type, Value
from hlo_tools.ir.graph import Computation, Instruction


def emit_sort(kernel: GridKernel, body: Computation, hero: Instruction) -> None:
    if hero.operands[0].array.size == 0:
        return
    rows = SortRows(body, hero, *hero.op.dimensions)
    sort_rows(kernel, _order_of(rows), partial(_move, rows))


def emit_top_k(kernel: GridKernel, body: Computation, hero: Instruction) -> None:
    if hero.shape.arrays()[0].size == 0:
        return
    rows = TopKRows(body, hero)
    order = ByKeys(rows.dims, rows.length, [(rows.key, _key_type(hero.operands[0]))])
    sort_rows(kernel, order, partial(_move, rows), keep=hero.op.k)


def _order_of(rows: SortRows) -> Order:
    keys = keys_of(rows.hero.op.to_apply)
    if keys is None:
        return ByComparator(rows)
    return ByKeys(rows.dims, rows.length, [(partial(read_key, rows, key), _key_type(key.value)) for key in keys])


def _key_type(value: Instruction) -> Type:
    return Type("i", key_bits(value.array.type))


def _move(rows: SortRows, e: Emitter, row: Point, place: Value, record: Record) -> None:
    rows.move(e, row, position_in(e.b, record), place)
