"""Select-and-scatter, the gradient of max pooling.

Windows overlap, so they are visited in order. A dimension in which the window is trivial has no such conflicts: one
of them may be vectorised, and the others are divided among tasks. Otherwise the lanes select for neighbouring windows,
which then scatter one by one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hlo_tools.analysis.affine import Index, Point, Var, flattened, index_of
from hlo_tools.backend.cpu.nest.choose import choose_nest
from hlo_tools.backend.cpu.nest.emit import emit_nest
from hlo_tools.backend.cpu.nest.schedule import NestSchedule
from hlo_tools.backend.cpu.tasks import (
    MAX_LANES,
    ParallelLoop,
    choose_task_size,
    serial_loops,
    vector_loop,
)
from hlo_tools.backend.emit.elements import Element, select_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, LoopBody
from hlo_tools.backend.emit.fusion.select_and_scatter import NO_TAP, SelectionWindow
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.backend.schedules import Schedule, require, require_range
from hlo_tools.backend.target import Target
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Computation, Instruction

_TAP_COST = 4


@dataclass(frozen=True)
class SelectAndScatterSchedule(Schedule):
    """A work item is one slice of the result, at one point of the parallel dimensions."""

    kind = "select-and-scatter"
    ordering = ("vector_dimension", "lanes")
    vector_dimension: int | None  # one in which the window is trivial; with none, lanes hold neighbouring windows
    lanes: int
    fill: NestSchedule  # of the loops that store the initial value in the slice
    task_size: int


class _WindowLoops:
    """The dimensions, by the kind of loop that runs over them."""

    def __init__(self, hero: Instruction, vector: int | None) -> None:
        self.rank, trivial = hero.array.rank, _trivial_dimensions(hero)
        require(vector is None or vector in trivial, f"vector_dimension must be null or among {trivial}")
        self.parallel = [d for d in trivial if d != vector]
        self.ordered = [d for d in range(self.rank) if d not in trivial]
        self.vector = [] if vector is None else [vector]
        self.slice_dims = [hero.array.dims[d] for d in self.ordered + self.vector]

    def point(self, *indices: Index) -> Point:
        """From the indices of the loops, the outermost first."""
        at = dict(zip(self.parallel + self.ordered + self.vector, indices, strict=False))
        return tuple(at[d] for d in range(self.rank))


def _trivial_dimensions(hero: Instruction) -> list[int]:
    return [d for d, window in enumerate(hero.op.window) if window == WindowDim(1)]


def choose_select_and_scatter(body: Computation, hero: Instruction, target: Target) -> SelectAndScatterSchedule:
    _, source, initial = hero.operands
    dims, places = hero.array.dims, source.array.dims
    vector = next((d for d in _trivial_dimensions(hero)[-1:] if math.prod(dims[d + 1 :]) == 1 < dims[d]), None)
    loops = _WindowLoops(hero, vector)
    item = [index_of(Var(max(dims[d], 1))) for d in loops.parallel]

    def fill_body(point: Point) -> LoopBody:
        return LoopBody([(initial, ())], [flattened(loops.point(*item, *point), dims)])

    fill = choose_nest(target, loops.slice_dims, fill_body, parallel=False)
    taps = math.prod(places[d] for d in loops.ordered + loops.vector) * math.prod(x.size for x in hero.op.window)
    cost = math.prod(loops.slice_dims) + _TAP_COST * taps
    task_size = choose_task_size(math.prod(dims[d] for d in loops.parallel), cost, target)
    return SelectAndScatterSchedule(vector, target.lanes(4), fill, task_size)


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


def _scatter_row(
    e: Emitter, hero: Instruction, result: Array, place: Callable[[Index], Point], size: int, lanes: int
) -> None:
    """For `size` windows that may overlap. A selection is a long chain of dependent steps, which the lanes share."""
    b = e.b
    for index in vector_loop(e, size, lanes):
        window, count = SelectionWindow(e, hero, place(index)), e.lanes_at((index,))
        choices = b.scratch(8 * count)
        b.store(choices, b.splat(window.select(), count))
        with e.loop(count) as lane:
            chosen = b.load(b.offset(choices, e.value(lane), window.tap_type), window.tap_type)
            _scatter(SelectionWindow(e, hero, place(index - e.lanes(count) + lane)), result, chosen)


def emit_select_and_scatter(
    kernel: Kernel, body: Computation, hero: Instruction, schedule: SelectAndScatterSchedule
) -> None:
    _, source, initial = hero.operands
    dims, places = hero.array.dims, source.array.dims
    if 0 in dims:
        return
    require_range("lanes", schedule.lanes, 1, MAX_LANES)
    e, loops = Emitter(PhaseBuilder(kernel)), _WindowLoops(hero, schedule.vector_dimension)
    (result,) = e.results(body)
    parallel = ParallelLoop([dims[d] for d in loops.parallel], schedule.task_size)
    with parallel.points(e) as item:

        def fill(point: Point) -> list[ElementStore]:
            return [ElementStore(initial, (), result, loops.point(*item, *point))]

        emit_nest(e, loops.slice_dims, fill, schedule.fill)
        if 0 not in places and loops.ordered and not loops.vector:
            *outer, last = (places[d] for d in loops.ordered)
            with serial_loops(e, outer) as inner:
                _scatter_row(e, hero, result, partial(loops.point, *item, *inner), last, schedule.lanes)
        elif 0 not in places:
            with serial_loops(e, [places[d] for d in loops.ordered]) as inner:
                for index in vector_loop(e, math.prod(dims[d] for d in loops.vector), schedule.lanes):
                    window = SelectionWindow(e, hero, loops.point(*item, *inner, index))
                    _scatter(window, result, window.select())
    e.b.add_phase(parallel.tasks)
