"""The kernels that are one loop nest: a fusion without a hero, and a dynamic-update-slice in place."""

from __future__ import annotations

from hlo_tools.analysis.affine import Index, Point, flattened, reshaped
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.analysis.index_maps import slice_starts
from hlo_tools.backend.cpu.nest.choose import choose_nest
from hlo_tools.backend.cpu.nest.emit import emit_nest
from hlo_tools.backend.cpu.nest.schedule import NestSchedule
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, LoopBody, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction


def choose_fusion_nest(body: Computation, root: Instruction, target: Target) -> NestSchedule:
    shapes = [leaf.dims for leaf in root.shape.arrays()]

    def loop_body(point: Point) -> LoopBody:
        points = [reshaped(point, shapes[0], dims) for dims in shapes]
        return LoopBody(list(zip(outputs_of(body), points, strict=False)), list(map(flattened, points, shapes)))

    return choose_nest(target, shapes[0], loop_body, parallel=True)


def emit_fusion_nest(kernel: Kernel, body: Computation, root: Instruction, schedule: NestSchedule) -> None:
    e = Emitter(PhaseBuilder(kernel))
    results = e.results(body)
    dims = results[0].dims
    emit_nest(e, dims, lambda point: output_stores(body, results, point, dims), schedule, parallel=True)
    e.b.add_phase(schedule.tasks)


def choose_update(body: Computation, hero: Instruction, target: Target) -> NestSchedule:
    _, update, *starts = hero.operands
    first = slice_starts(starts, hero.array.dims, update.array.dims)

    def loop_body(point: Point) -> LoopBody:
        return LoopBody([(update, point)], [flattened(tuple(map(Index.__add__, point, first)), hero.array.dims)])

    return choose_nest(target, update.array.dims, loop_body, parallel=True)


def emit_update(kernel: Kernel, body: Computation, hero: Instruction, schedule: NestSchedule) -> None:
    """Only the slice is written."""
    e = Emitter(PhaseBuilder(kernel))
    (result,), (_, update, *starts) = e.results(body), hero.operands
    # The starts are read now, as they may come from the array that is about to change.
    first = [
        e.variable(e.value(start), start.high + 1) for start in slice_starts(starts, result.dims, update.array.dims)
    ]

    def stores(point: Point) -> list[ElementStore]:
        return [ElementStore(update, point, result, tuple(map(Index.__add__, point, first)))]

    emit_nest(e, update.array.dims, stores, schedule, parallel=True)
    e.b.add_phase(schedule.tasks)
