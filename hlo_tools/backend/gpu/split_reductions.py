"""Long reductions that must keep their order, such as an argmax, where too few results would keep few blocks busy.

A launch of its own reduces consecutive pieces into the workspace, and whoever reads a result combines its pieces.
Other long reductions do not come here: `tree_reduction_rewriter` has split them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.affine import Point
from hlo_tools.analysis.index_maps import REDUCTIONS, dims_of, reduction_sizes
from hlo_tools.analysis.reducers import monoid_of
from hlo_tools.backend.emit.elements import Element, flatten, regroup
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.reductions import Accumulators, reduction_at
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.gpu.rows import BLOCK_THREADS
from hlo_tools.backend.gpu.spaces import digits
from hlo_tools.backend.gpu.thread_groups import Seating, Team
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction

_LEAST_PIECE = 8 * BLOCK_THREADS
_COUNTS = range(8, 257)  # fewer pieces do not repay a launch, and one thread combines them all
_BUSY_BLOCKS = 1024


def long_reduction(body: Computation) -> Instruction | None:
    """The fusion's only fold, if it is such a reduction and no broadcast repeats its results."""
    loops = [x for x in body if isinstance(x.op, REDUCTIONS) or staged_row_dims(x) is not None]
    if len(loops) != 1 or not isinstance(loops[0].op, ops.Reduce) or monoid_of(loops[0].op.to_apply):
        return None
    is_repeated = math.prod(dims_of(body.root)) > math.prod(dims_of(loops[0]))
    return None if is_repeated or _piece_count(loops[0]) not in _COUNTS else loops[0]


def _piece_count(instr: Instruction) -> int:
    results = max(1, math.prod(dims_of(instr)))
    return min(math.prod(reduction_sizes(instr)) // _LEAST_PIECE, _BUSY_BLOCKS // results, _COUNTS[-1])


class Pieces:
    def __init__(self, kernel: GridKernel, instr: Instruction) -> None:
        self.kernel, self.instr, self.count = kernel, instr, _piece_count(instr)
        self.dims = (*dims_of(instr), self.count)
        self.types = [leaf.type for leaf in instr.shape.arrays()]
        self.offsets = [kernel.reserve_workspace(math.prod(self.dims) * type.itemsize) for type in self.types]

    def _arrays(self, e: Emitter) -> list[Array]:
        return [Array(e.b.workspace(at), type, self.dims) for at, type in zip(self.offsets, self.types, strict=True)]

    def launch(self) -> None:
        """Each block reduces one piece."""
        b, blocks = GridBuilder(self.kernel, BLOCK_THREADS), math.prod(self.dims)
        team = Team(b, Seating(b.threads, 1), blocks)
        e, numbers = team.e, digits(b, b.block, self.dims)
        at = tuple(map(e.variable, numbers, self.dims))
        total = team.reduce(reduction_at(e, self.instr, at[:-1]), numbers[-1], self.count)
        with b.when(b.compare("eq", b.thread, 0)):
            for array, element in zip(self._arrays(e), total, strict=True):
                e.store(array, at, element)
        b.launch(blocks)

    def bind(self, e: Emitter) -> None:
        """Have the emitter take the reduction's results from the pieces."""

        def result(point: Point) -> Element:
            fold = reduction_at(e, self.instr, point)
            initial = fold.initial()

            def step(piece: Value, carried: Sequence[Value]) -> list[Value]:
                part: Accumulators = [
                    e.load(array, (*point, e.variable(piece, self.count))) for array in self._arrays(e)
                ]
                return flatten(fold.combine(regroup(carried, initial), part))

            return tuple(e.b.for_loop(0, self.count, 1, flatten(initial), step))

        e.bind(self.instr, result)
