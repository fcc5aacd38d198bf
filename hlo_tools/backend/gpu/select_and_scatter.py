"""Select-and-scatter, as a gather.

Windows overlap, so threads that scattered would race. Instead, one launch records the element that each window selects.
In a second, the thread of each result element visits the windows that cover it, in order, and takes the source value of
each one that selected it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlo_tools.analysis.affine import Index, flattened, unflattened
from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.select_and_scatter import NO_TAP, SelectionWindow
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.backend.schedules import Schedule
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import S32, S64

_NOWHERE = -1  # the selection of a window that holds only padding


@dataclass(frozen=True)
class SelectAndScatterSchedule(Schedule):
    kind = "select-and-scatter"

    select_block_size: int
    gather_block_size: int


def choose_select_and_scatter(body: Computation, hero: Instruction, device: GpuModel) -> SelectAndScatterSchedule:
    return SelectAndScatterSchedule(BLOCK_SIZE, BLOCK_SIZE)


def emit_select_and_scatter(
    kernel: GridKernel, body: Computation, hero: Instruction, schedule: SelectAndScatterSchedule
) -> None:
    source = hero.operands[1].array
    type = S32 if hero.array.size < 2**31 else S64
    offset = kernel.reserve_workspace(source.size * type.itemsize)
    if source.size:
        b = GridBuilder(kernel, schedule.select_block_size)
        _select(b, hero, Array(b.workspace(offset), type, source.dims))
    b = GridBuilder(kernel, schedule.gather_block_size)
    _gather(b, body, hero, Array(b.workspace(offset), type, source.dims, invariant=True))


def _select(b: GridBuilder, hero: Instruction[ops.SelectAndScatter], selected: Array) -> None:
    """For each window, store the offset in the operand of the element that it selects."""
    e, count = Emitter(b), math.prod(selected.dims)
    with b.each_thread(count) as number:
        at = unflattened(e.variable(number, count), selected.dims)
        window = SelectionWindow(e, hero, at)
        tap = b.resize(window.select(), I64, signed=True)
        point, _ = window.locate(b.op("smax", tap, 0))
        offset = b.select(b.compare("eq", tap, NO_TAP), _NOWHERE, e.value(flattened(point, hero.array.dims)))
        e.store(selected, at, (b.resize(offset, stored_type(selected.type), signed=True),))


def _gather(b: GridBuilder, body: Computation, hero: Instruction[ops.SelectAndScatter], selected: Array) -> None:
    e, windows = Emitter(b), hero.op.window
    (result,), (_, source, initial) = e.results(body), hero.operands
    counts = [min(ceil_div(w.span, w.stride), size) for w, size in zip(windows, selected.dims, strict=True)]
    with b.each_thread(hero.array.size) as number:
        point = unflattened(e.variable(number, hero.array.size), result.dims)
        dimensions = zip(windows, point, selected.dims, counts, strict=True)
        first = [_first_window(e, window, index, size - count) for window, index, size, count in dimensions]

        def visit(step: Value, total: Sequence[Value]) -> Sequence[Value]:
            at = tuple(map(Index.__add__, first, unflattened(e.variable(step, math.prod(counts)), counts)))
            (offset,) = e.load(selected, at)
            return b.choose(
                b.compare("eq", b.resize(offset, I64, signed=True), number),
                lambda: e.call(hero.op.scatter, [tuple(total), e.read(source, at)])[0],
                lambda: total,
            )

        total = e.read(initial, ())
        e.store(result, point, total if 0 in counts else tuple(b.for_loop(0, math.prod(counts), 1, total, visit)))


def _first_window(e: Emitter, window: WindowDim, index: Index, last: int) -> Index:
    """The first window that does not end before `index`, but at most `last`, so that every window visited exists."""
    first = (index * window.lhs_dilate + window.low - window.span) // window.stride + 1
    if first.within(last + 1):
        return first
    return e.variable(e.b.op("smin", e.b.op("smax", e.value(first), 0), last), last + 1)
