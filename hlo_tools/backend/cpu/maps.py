"""The kernels that are one loop nest."""

from __future__ import annotations

from hlo_tools.analysis.affine import Index, Point
from hlo_tools.analysis.index_maps import slice_starts
from hlo_tools.backend.cpu.nest import emit_nest
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.ir.graph import Computation, Instruction


def emit_map(kernel: Kernel, body: Computation) -> None:
    e = Emitter(PhaseBuilder(kernel))
    results = e.results(body)
    dims = results[0].dims
    e.b.add_phase(emit_nest(e, dims, lambda point: output_stores(body, results, point, dims), parallel=True))


def emit_update(kernel: Kernel, body: Computation, hero: Instruction) -> None:
    """A dynamic-update-slice in place: only the slice is written."""
    e = Emitter(PhaseBuilder(kernel))
    (result,), (_, update, *starts) = e.results(body), hero.operands
    # The starts are read now, as they may come from the array that is about to change.
    first = [
        e.variable(e.value(start), start.high + 1) for start in slice_starts(starts, result.dims, update.array.dims)
    ]

    def stores(point: Point) -> list[ElementStore]:
        return [ElementStore(update, point, result, tuple(map(Index.__add__, point, first)))]

    e.b.add_phase(emit_nest(e, update.array.dims, stores, parallel=True))
