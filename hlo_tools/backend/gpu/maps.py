"""The kernels that are one loop nest: maps, transposes, windows, and reductions with their producers and consumers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.analysis.index_maps import dims_of, slice_starts
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, IterationSpace, LoopBody, body_of, output_stores
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.gpu.rows import BLOCK_THREADS, RowSchedule, row_schedule
from hlo_tools.backend.gpu.spaces import digits, indices_at, size_of
from hlo_tools.backend.gpu.split_reductions import Pieces, long_reduction
from hlo_tools.backend.gpu.thread_groups import Team
from hlo_tools.backend.gpu.transposes import tiled_points, tiling_for
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, round_up

# What to store at a point. It is asked with several emitters, since how to build a launch depends on the answer.
Stores = Callable[[Emitter, Point], Sequence[ElementStore]]

_LARGE = 2**18  # elements; beyond this there are threads enough, and each takes several to spread its setup
_ELEMENTS_PER_THREAD = 4


def emit_map(kernel: GridKernel, body: Computation) -> None:
    dims, reduction = dims_of(body.root), long_reduction(body)
    if pieces := reduction and Pieces(kernel, reduction):
        pieces.launch()

    def stores(e: Emitter, point: Point) -> list[ElementStore]:
        if pieces:
            pieces.bind(e)
        return output_stores(body, e.results(body), point, dims)

    emit_nest(kernel, dims, stores)


def emit_update(kernel: GridKernel, body: Computation, hero: Instruction) -> None:
    """A dynamic-update-slice in place: only the slice is written. Fusion lets no start be read from the array."""
    _, update, *starts = hero.operands
    first = slice_starts(starts, hero.array.dims, update.array.dims)

    def stores(e: Emitter, point: Point) -> list[ElementStore]:
        return [ElementStore(update, point, e.results(body)[0], tuple(map(Index.__add__, point, first)))]

    emit_nest(kernel, update.array.dims, stores)


def emit_nest(kernel: GridKernel, dims: Sequence[int], stores: Stores) -> None:
    """Add a launch that runs `stores` at each point."""
    if 0 in dims:
        return
    draft = Emitter(GridBuilder(kernel))

    def body(point: Point) -> LoopBody:
        return body_of(stores(draft, point))

    plan = IterationSpace(kernel.target, dims, body, draft.is_known)
    if schedule := row_schedule(plan):
        _by_teams(kernel, plan, schedule, stores)
    elif tiling := tiling_for(plan, body, draft):
        with tiled_points(GridBuilder(kernel, BLOCK_THREADS), tiling) as e:
            _write(e, stores(e, tiling.point))
    else:
        _by_threads(kernel, plan, stores)


def _by_threads(kernel: GridKernel, plan: IterationSpace, stores: Stores) -> None:
    size = size_of(plan.axes)
    b = GridBuilder(kernel, min(BLOCK_THREADS, round_up(size, WARP)))
    e, span = Emitter(b), b.threads * (_ELEMENTS_PER_THREAD if size > _LARGE and not plan.trace.outer else 1)
    first = b.block * span
    with _visit(b, first + b.thread, b.op("smin", first + span, size), b.threads) as number:
        _write(e, stores(e, plan.point(indices_at(e, number, plan.axes))))
    b.launch(ceil_div(size, span))


def _by_teams(kernel: GridKernel, plan: IterationSpace, schedule: RowSchedule, stores: Stores) -> None:
    b = GridBuilder(kernel, schedule.threads)
    team = Team(b, schedule.seating, schedule.blocks)
    e, outer, inner = team.e, plan.axes[: schedule.depth], plan.axes[schedule.depth :]
    # Spare teams in the last block must meet the others at each barrier. They repeat the last row, and store nothing.
    number = b.block * team.count + team.number
    row, span = digits(b, b.op("smin", number, schedule.teams - 1), (size_of(outer), schedule.spans))
    indices, first = indices_at(e, row, outer), span * schedule.span

    def stores_at(point: Point) -> Sequence[ElementStore]:
        return stores(e, plan.point([*indices, *point]))

    rest = team.prepare([axis.size for axis in inner], lambda point: body_of(stores_at(point)))
    stop = b.select(b.compare("slt", number, schedule.teams), b.op("smin", first + schedule.span, size_of(inner)), 0)
    if not inner and any(offset in plan.stores for offset in plan.offsets):
        b.barrier()  # the result may replace an operand that the whole team has read
    with _visit(b, first + team.member, stop, team.size) as position:
        _write(e, stores_at(rest.point(indices_at(e, position, rest.axes))))
    b.launch(schedule.blocks)


@contextmanager
def _visit(b: GridBuilder, start: Value, stop: Value, step: int) -> Iterator[Value]:
    """The branch keeps hoisted loads from idle threads, which would read what another may be overwriting."""
    with b.when(b.compare("slt", start, stop)), b.loop(start, stop, step) as number:
        yield number


def _write(e: Emitter, stores: Sequence[ElementStore]) -> None:
    """All loads come before any store, as a result may share the buffer of an operand."""
    elements = [e.read(store.instr, store.point) for store in stores]
    for store, element in zip(stores, elements, strict=True):
        e.store(store.to, store.at, element)
