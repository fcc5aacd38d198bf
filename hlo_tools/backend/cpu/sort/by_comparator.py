"""A bottom-up merge sort, for any comparator. Even with an inconsistent one, each pass only permutes the positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlo_tools.backend.cpu.tasks import ParallelLoop
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.sorting import SortRows
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value

_Precedes = Callable[[Value, Value], Value]  # for the elements at two positions


def sort_by_comparator(kernel: Kernel, rows: SortRows, task_size: int) -> None:
    e = Emitter(b := PhaseBuilder(kernel))
    comparator, length = rows.hero.op.to_apply, rows.length
    parallel = ParallelLoop(rows.dims, task_size)
    order, spare = b.scratch(8 * length), b.scratch(8 * length)
    with parallel.points(e) as row:

        def precedes(*positions: Value) -> Value:
            pair = [e.variable(position, length) for position in positions]
            operands = range(len(rows.hero.operands))
            return e.call(comparator, [rows.read(e, number, row, at) for number in operands for at in pair])[0][0]

        with b.loop(0, length) as i:
            b.store(b.offset(order, i, I64), i)
        order = _merge_sort(b, order, spare, length, precedes)
        with b.loop(0, length) as i:
            rows.move(e, row, b.load(b.offset(order, i, I64), I64), i)
    b.add_phase(parallel.tasks)


def _merge_sort(b: LoopBuilder, order: Value, spare: Value, length: int, precedes: _Precedes) -> Value:
    """Returns whichever of the two arrays ends up with the sorted positions."""

    def merge_runs(level: Value, arrays: Sequence[Value]) -> list[Value]:
        (source, target), width = arrays, b.index(1) << level
        with b.loop(0, b.op("lshr", length - 1, level + 1) + 1) as pair:
            start = pair * width * 2
            middle, end = b.op("smin", start + width, length), b.op("smin", start + width * 2, length)
            _merge(b, source, target, (start, middle, end), precedes)
        return [target, source]

    return b.for_loop(0, (length - 1).bit_length(), 1, [order, spare], merge_runs)[0]


def _merge(b: LoopBuilder, source: Value, target: Value, bounds: Sequence[Value], precedes: _Precedes) -> None:
    """It has no branch on the comparator's answer, which no processor could predict."""
    start, middle, end = bounds

    def step(place: Value, heads: Sequence[Value]) -> list[Value]:
        i, j = heads
        left, right = (b.load(b.offset(source, b.op("smin", head, end - 1), I64), I64) for head in heads)
        takes_right = b.compare("slt", j, end) & (b.compare("sge", i, middle) | precedes(right, left))
        b.store(b.offset(target, place, I64), b.select(takes_right, right, left))
        taken = b.cast("zext", takes_right, I64)
        return [i + 1 - taken, j + taken]

    b.for_loop(start, end, 1, [start, middle], step)
