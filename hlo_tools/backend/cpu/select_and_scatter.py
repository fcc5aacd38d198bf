"""Select-and-scatter, the gradient of max pooling.

Windows overlap, so they are visited in order. A dimension that the window leaves alone has no such conflicts: the last
one runs along the lanes, and the others are shared among tasks.
"""

from __future__ import annotations

import math

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.backend.cpu.nest import emit_nest
from hlo_tools.backend.cpu.walks import Shares, each_point, vectors
from hlo_tools.backend.emit.elements import Element, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.emit.fusion.select_and_scatter import NO_TAP, SelectionWindow
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Computation, Instruction


def _scatter(window: SelectionWindow, result: Array, chosen: Value) -> None:
    """Combine the source's element with that of the result at the tap that each lane chose."""
    e, b, value = window.e, window.b, window.e.read(window.source, window.place)

    def combined(old: Element) -> Element:
        return e.call(window.op.scatter, [old, value])[0]

    if e.lanes_at(window.place) == 1:
        with b.when(b.compare("ne", chosen, NO_TAP)):
            point, _ = window.locate(b.op("smax", b.resize(chosen, I64, signed=True), 0))
            e.store(result, point, combined(e.load(result, point)))
        return
    # Visiting every tap with all lanes is cheaper than visiting one tap with each lane.
    with b.loop(0, window.taps) as tap:
        point, guards = window.locate(tap)
        with b.when(e.holds(guards)):
            old = e.load(result, point)
            is_chosen = b.compare("eq", chosen, b.cast("trunc", tap, window.tap_type))
            e.store(result, point, select_element(b, is_chosen, combined(old), old))


def emit_select_and_scatter(kernel: Kernel, body: Computation, hero: Instruction) -> None:
    x, source, initial = hero.operands
    dims, places, windows = x.array.dims, source.array.dims, hero.op.window
    if 0 in dims:
        return
    e = Emitter(PhaseBuilder(kernel))
    (result,) = e.results(body)
    free = [d for d, window in enumerate(windows) if window == WindowDim(1)]
    vector = [d for d in free[-1:] if math.prod(dims[d + 1 :]) == 1]
    apart = [d for d in free if d not in vector]
    ordered = [d for d in range(len(dims)) if d not in free]
    slab = [dims[d] for d in ordered + vector]
    cost = math.prod(slab) + 4 * math.prod(places[d] for d in ordered + vector) * math.prod(w.size for w in windows)

    def arranged(*indices: Index) -> Point:
        at = dict(zip(apart + ordered + vector, indices, strict=False))
        return tuple(at[d] for d in range(len(dims)))

    shares = Shares([dims[d] for d in apart], cost)
    with shares.loop(e) as outer:
        emit_nest(e, slab, lambda point: [ElementStore(initial, (), result, arranged(*outer, *point))], parallel=False)
        if 0 not in places:
            with each_point(e, [places[d] for d in ordered]) as inner:
                for index in vectors(e, math.prod(dims[d] for d in vector), kernel.target.lanes(4)):
                    window = SelectionWindow(e, hero, arranged(*outer, *inner, index))
                    _scatter(window, result, window.select())
    e.b.add_phase(shares.tasks)
