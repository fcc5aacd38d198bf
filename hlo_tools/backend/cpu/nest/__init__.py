"""A loop nest that computes elements and stores them.

This one nest is the map kernel, the row reduction, the column reduction and the tiled transpose. `schedule` says what
can be chosen, `choose` holds the heuristics, and `emit` applies a schedule. `kernel` makes a whole kernel of a nest.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.backend.cpu.nest.choose import choose_nest
from hlo_tools.backend.cpu.nest.emit import Stores, emit_nest
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.iteration_space import body_of


def emit_default_nest(e: Emitter, dims: Sequence[int], stores: Stores) -> None:
    """A nest inside one task of another kernel shape, such as a GEMM's packing. It gets the heuristic's schedule."""
    schedule = choose_nest(e.b.target, dims, lambda point: body_of(stores(point)), e.is_known, parallel=False)
    emit_nest(e, dims, stores, schedule)
