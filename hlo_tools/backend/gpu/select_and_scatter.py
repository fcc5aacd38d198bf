"""Select-and-scatter, as a gather.

Windows overlap, so threads that scattered would race. Instead, one launch records the element that each window selects.
In a second, the thread of each result element visits the windows that cover it, in order, and takes the source value of
each one that selected it. Where windows are small and overlap little, that thread selects again instead, and the first
launch is not needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from hlo_tools.analysis.affine import Index, Point, flattened, unflattened
from hlo_tools.backend.emit.elements import flatten, regroup, select_element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.select_and_scatter import NO_TAP, SelectionWindow
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE, GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.backend.schedules import Schedule, require, require_power_of_two
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import S32, S64

_NOWHERE = -1  # the selection of a window that holds only padding
_FEW_TAPS = 4  # that a thread compares to make its selections again
_MOST_CODE = 256  # instructions, likewise
_LARGE = 2**17  # elements; then there are enough threads if each takes a vector
_MAX_WIDTH = 16


@dataclass(frozen=True)
class SelectAndScatterSchedule(Schedule):
    kind = "select-and-scatter"

    select_block_size: int
    gather_block_size: int
    reselects: bool = False  # whether the gather makes the selections itself
    width: int = 1  # the adjacent elements of a thread


def choose_select_and_scatter(body: Computation, hero: Instruction, device: GpuModel) -> SelectAndScatterSchedule:
    taps = math.prod(window.size for window in hero.op.window)
    code = len(body) * taps * math.prod(_covering_windows(hero))
    reselects = taps * math.prod(_covering_windows(hero)) <= _FEW_TAPS and code <= _MOST_CODE
    is_large = hero.array.size >= _LARGE and hero.op.window[-1] == WindowDim(1)
    width = math.gcd(hero.array.dims[-1], 16 // hero.array.type.itemsize, 4) if is_large else 1
    return SelectAndScatterSchedule(BLOCK_SIZE, BLOCK_SIZE, reselects, width)


def emit_select_and_scatter(
    kernel: GridKernel, body: Computation, hero: Instruction, schedule: SelectAndScatterSchedule
) -> None:
    source, width = hero.operands[1].array, schedule.width
    require_power_of_two("width", width, _MAX_WIDTH)
    is_even = all(x.rank and x.dims[-1] % width == 0 for x in (source, hero.array))
    require(width == 1 or is_even, "width must divide the last dimension of the operand and of the source")
    if schedule.reselects:
        _gather(GridBuilder(kernel, schedule.gather_block_size), body, hero, width, partial(_selection, hero))
        return
    type = S32 if hero.array.size < 2**31 else S64
    offset = kernel.reserve_workspace(source.size * type.itemsize)

    def selections(e: Emitter) -> Array:
        return Array(e.b.workspace(offset), type, source.dims, invariant=True)

    def recorded(e: Emitter, at: Point) -> Value:
        return e.b.resize(e.load(selections(e), at)[0], I64, signed=True)

    if source.size:
        e = Emitter(b := GridBuilder(kernel, schedule.select_block_size))
        with _each_thread(b, e, source.dims, width) as windows:
            for at, selected in [(at, _selection(hero, e, at)) for at in windows]:
                e.store(selections(e), at, (b.resize(selected, stored_type(type), signed=True),))
    _gather(GridBuilder(kernel, schedule.gather_block_size), body, hero, width, recorded)


@contextmanager
def _each_thread(b: GridBuilder, e: Emitter, dims: Sequence[int], width: int) -> Iterator[list[Point]]:
    """A launch in which each thread has `width` adjacent points."""
    count = math.prod(dims) // width
    with b.each_thread(count) as number:
        first = e.variable(number, count) * width
        yield [unflattened(first + n, dims) for n in range(width)]


def _covering_windows(hero: Instruction[ops.SelectAndScatter]) -> list[int]:
    """How many windows may cover one element, in each dimension."""
    sizes = hero.operands[1].array.dims
    return [min(ceil_div(w.span, w.stride), size) for w, size in zip(hero.op.window, sizes, strict=True)]


def _selection(hero: Instruction[ops.SelectAndScatter], e: Emitter, at: Point) -> Value:
    """The offset in the operand of the element that a window selects."""
    b, window = e.b, SelectionWindow(e, hero, at)
    tap = b.resize(window.select(), I64, signed=True)
    point, _ = window.locate(b.op("smax", tap, 0))
    return b.select(b.compare("eq", tap, NO_TAP), _NOWHERE, e.value(flattened(point, hero.array.dims)))


def _gather(
    b: GridBuilder, body: Computation, hero: Instruction, width: int, selection: Callable[[Emitter, Point], Value]
) -> None:
    e, counts = Emitter(b), _covering_windows(hero)
    (result,), (_, source, initial) = e.results(body), hero.operands
    lasts = [size - count for size, count in zip(source.array.dims, counts, strict=True)]
    with _each_thread(b, e, result.dims, width) as points:
        firsts = [list(map(partial(_first_window, e), hero.op.window, point, lasts)) for point in points]
        totals = [e.read(initial, ())] * width

        def visit(step: Value, parts: Sequence[Value]) -> list[Value]:
            """It has no branch, so that the loads for adjacent points become vectors."""
            moves, found = unflattened(e.variable(step, math.prod(counts)), counts), list[Value]()
            for point, first, total in zip(points, firsts, regroup(parts, totals), strict=True):
                at = tuple(map(Index.__add__, first, moves))
                is_selected = b.compare("eq", selection(e, at), e.value(flattened(point, result.dims)))
                found += select_element(b, is_selected, e.call(hero.op.scatter, [total, e.read(source, at)])[0], total)
            return found

        if 0 not in counts:
            totals = regroup(b.for_loop(0, math.prod(counts), 1, flatten(totals), visit), totals)
        for point, total in zip(points, totals, strict=True):
            e.store(result, point, total)


def _first_window(e: Emitter, window: WindowDim, index: Index, last: int) -> Index:
    """The first window that does not end before `index`, but at most `last`, so that every window visited exists."""
    first = (index * window.lhs_dilate + window.low - window.span) // window.stride + 1
    if first.within(last + 1):
        return first
    return e.variable(e.b.op("smin", e.b.op("smax", e.value(first), 0), last), last + 1)
