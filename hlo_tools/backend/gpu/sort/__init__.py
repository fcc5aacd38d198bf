"""Sort and top-k. Both find the order of a row's positions, and then read the operands once in that order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import partial

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.analysis.orders import keys_of
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import with_index
from hlo_tools.backend.emit.fusion.sorting import SortRows, TopKRows, key_bits, read_key
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.gpu.sort.merge_sort import SortSchedule, choose_merge_sort, emit_merge_sort, order_for
from hlo_tools.backend.gpu.sort.records import ByComparator, ByKeys, Record, RecordOrder
from hlo_tools.backend.loop_ir.nodes import Type
from hlo_tools.ir.graph import Computation, Instruction

__all__ = ["SortSchedule", "TopKSchedule", "choose_sort", "choose_top_k", "emit_sort", "emit_top_k"]


@dataclass(frozen=True)
class TopKSchedule(SortSchedule):
    """A merge sort that keeps the first k records of each run."""

    kind = "top-k"


def choose_sort(body: Computation, hero: Instruction, device: GpuModel) -> SortSchedule:
    return choose_merge_sort(_order_of(SortRows(body, hero, *hero.op.dimensions)), device)


def emit_sort(kernel: GridKernel, body: Computation, hero: Instruction, schedule: SortSchedule) -> None:
    if hero.operands[0].array.size:
        rows = SortRows(body, hero, *hero.op.dimensions)
        order = order_for(_order_of(rows), schedule)
        emit_merge_sort(kernel, order, schedule, partial(_move, rows, order))


def choose_top_k(body: Computation, hero: Instruction, device: GpuModel) -> TopKSchedule:
    return TopKSchedule(*astuple(choose_merge_sort(_top_k_order(TopKRows(body, hero)), device, hero.op.k)))


def emit_top_k(kernel: GridKernel, body: Computation, hero: Instruction, schedule: TopKSchedule) -> None:
    if hero.shape.arrays()[0].size:
        rows = TopKRows(body, hero)
        order = order_for(_top_k_order(rows), schedule)
        emit_merge_sort(kernel, order, schedule, partial(_move, rows, order), keep=hero.op.k)


def _top_k_order(rows: TopKRows) -> RecordOrder:
    return ByKeys(rows.dims, rows.length, [(rows.key, _key_type(rows.hero.operands[0]))])


def _order_of(rows: SortRows) -> RecordOrder:
    keys = keys_of(rows.hero.op.to_apply)
    if keys is None:
        return ByComparator(rows)
    return ByKeys(rows.dims, rows.length, [(partial(read_key, rows, key), _key_type(key.value)) for key in keys])


def _key_type(value: Instruction) -> Type:
    return Type("i", key_bits(value.array.type))


def _move(rows: SortRows, order: RecordOrder, e: Emitter, row: Point, rank: Index, records: Sequence[Record]) -> None:
    """All loads come first, so that they overlap, and so that the stores to each result become vectors."""
    moved = [rows.elements(e, row, order.position(e.b, record)) for record in records]
    for number, result in enumerate(e.results(rows.body)):
        for n, elements in enumerate(moved):
            e.store(result, with_index(row, rows.along, rank + n), elements[number])
