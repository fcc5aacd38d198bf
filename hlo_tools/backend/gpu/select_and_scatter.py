"""Select-and-scatter on a grid.

Windows overlap, so threads that scattered would race. Instead, one launch notes the element that each window selects.
In a second, each element of the result asks the windows that cover it, in order, whether they selected it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.affine import Index, flattened, unflattened
from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.select_and_scatter import NO_TAP, SelectionWindow
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import S32, S64

_NOWHERE = -1  # what a window selects that holds only padding


def emit_select_and_scatter(kernel: GridKernel, body: Computation, hero: Instruction) -> None:
    places = hero.operands[1].array
    type = S32 if hero.array.size < 2**31 else S64
    offset = kernel.reserve_workspace(places.size * type.itemsize)
    if places.size:
        b = GridBuilder(kernel)
        _select(b, hero, Array(b.workspace(offset), type, places.dims))
    b = GridBuilder(kernel)
    _collect(b, body, hero, Array(b.workspace(offset), type, places.dims, invariant=True))


def _select(b: GridBuilder, hero: Instruction[ops.SelectAndScatter], selected: Array) -> None:
    """For each window, store the offset in the operand of the element that it selects."""
    e, count = Emitter(b), math.prod(selected.dims)
    with b.each_thread(count) as number:
        place = unflattened(e.variable(number, count), selected.dims)
        window = SelectionWindow(e, hero, place)
        tap = b.resize(window.select(), I64, signed=True)
        point, _ = window.locate(b.op("smax", tap, 0))
        offset = b.select(b.compare("eq", tap, NO_TAP), _NOWHERE, e.value(flattened(point, hero.array.dims)))
        e.store(selected, place, (b.resize(offset, stored_type(selected.type), signed=True),))


def _collect(b: GridBuilder, body: Computation, hero: Instruction[ops.SelectAndScatter], selected: Array) -> None:
    e, windows = Emitter(b), hero.op.window
    (result,), (_, source, initial) = e.results(body), hero.operands
    counts = [min(ceil_div(w.span, w.stride), places) for w, places in zip(windows, selected.dims, strict=True)]
    with b.each_thread(hero.array.size) as number:
        point = unflattened(e.variable(number, hero.array.size), result.dims)
        sides = zip(windows, point, selected.dims, counts, strict=True)
        first = [_first_window(e, window, index, places - count) for window, index, places, count in sides]

        def visit(step: Value, total: Sequence[Value]) -> Sequence[Value]:
            place = tuple(map(Index.__add__, first, unflattened(e.variable(step, math.prod(counts)), counts)))
            (offset,) = e.load(selected, place)
            return b.choose(
                b.compare("eq", b.resize(offset, I64, signed=True), number),
                lambda: e.call(hero.op.scatter, [tuple(total), e.read(source, place)])[0],
                lambda: total,
            )

        total = e.read(initial, ())
        e.store(result, point, total if 0 in counts else tuple(b.for_loop(0, math.prod(counts), 1, total, visit)))


def _first_window(e: Emitter, window: WindowDim, index: Index, last: int) -> Index:
    """The first window that does not end before `index`, but at most `last`, so that all that are asked exist."""
    first = (index * window.lhs_dilate + window.low - window.span) // window.stride + 1
    if first.within(last + 1):
        return first
    return e.variable(e.b.op("smin", e.b.op("smax", e.value(first), 0), last), last + 1)
