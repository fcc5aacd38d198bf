"""The method for very many items: sort each row's by their keys in the workspace, and then apply the segments."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import ZERO, Index, Point, flattened, unflattened
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.gpu.kernel import GridBuilder
from hlo_tools.backend.gpu.scatter.segments import Segments
from hlo_tools.backend.gpu.scatter.updates import Scatter
from hlo_tools.backend.gpu.sort.merge_sort import SortSchedule, emit_merge_sort, order_for
from hlo_tools.backend.gpu.sort.records import ByKeys, Record, WorkspaceRecords, type_below
from hlo_tools.backend.loop_ir.nodes import I64, Value


def order_of_items(scatter: Scatter) -> ByKeys:
    type = type_below(scatter.key_count + 1)

    def key(e: Emitter, row: Point, item: Index) -> Value:
        return e.b.resize(scatter.key(e, row, item), type, signed=False)

    return ByKeys(scatter.sizes_of(scatter.rows), scatter.count(scatter.items), [(key, type)])


def scatter_after_sorting(b: GridBuilder, scatter: Scatter, schedule: SortSchedule, width: int, prefetch: int) -> None:
    """Add the launches of the sort, and then that of `b`, which applies the updates."""
    order = order_for(order_of_items(scatter), schedule)
    assert isinstance(order, ByKeys)
    workspace = WorkspaceRecords(b.kernel, order.types, scatter.count(scatter.rows) * order.length)

    def number(e: Emitter, row: Point, rank: Index) -> Value:
        return e.value(flattened(row, order.dims) * order.length + rank)

    def keep(e: Emitter, row: Point, rank: Index, records: Sequence[Record]) -> None:
        for n, record in enumerate(records):
            workspace.seen_by(e.b)[number(e, row, rank + n)] = record

    emit_merge_sort(b.kernel, order, schedule, keep)
    e, records, dims = (
        Emitter(b),
        workspace.seen_by(b),
        (*order.dims, order.length, scatter.count(scatter.free) // width),
    )
    with b.each_thread(math.prod(dims)) as thread:
        *row, rank, column = unflattened(e.variable(thread, math.prod(dims)), dims)

        def item(rank: Value) -> tuple[Value, Value]:
            record = records[number(e, tuple(row), ZERO) + rank]
            return b.resize(order.first_key(b, record), I64, signed=False), order.position(b, record)

        segments = Segments(e, scatter, tuple(row), item, b.index(order.length), width, prefetch)
        segments.apply_if_first(e.value(rank), column)
