"""Which element of its result each update of a scatter is applied to."""

from __future__ import annotations

from hlo_tools.analysis.affine import ZERO, Index, Point, fixed
from hlo_tools.analysis.lookups import scatter_operands
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import with_index
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction


class ScatterWindows:
    """`dims` are the result's dimensions, and `sizes` those of the updates. A source is a point of the updates."""

    def __init__(self, hero: Instruction[ops.Scatter]) -> None:
        self.op = op = hero.op
        _, self.indices, self.updates = scatter_operands(hero.operands)
        self.dims, self.sizes = hero.operands[0].array.dims, self.updates[0].array.dims
        self.batch = [u for u in range(len(self.sizes)) if u not in op.update_window_dims]
        kept = [d for d in range(len(self.dims)) if d not in op.inserted_window_dims + op.input_batching_dims]
        window = dict(zip(kept, op.update_window_dims, strict=True))
        shared = (self.batch[d - (d > op.index_vector_dim)] for d in op.scatter_indices_batching_dims)
        # For a dimension of the result: the dimension of the updates that moves along it.
        self.follows = window | dict(zip(op.input_batching_dims, shared, strict=True))

    def sizes_of(self, dimensions: list[int]) -> list[int]:
        return [self.sizes[u] for u in dimensions]

    def start_count(self, d: int) -> int:
        """How many start indices keep a window inside an indexed dimension."""
        return self.dims[d] - (self.sizes[self.follows[d]] if d in self.follows else 1) + 1

    def starts(self, e: Emitter, source: Point) -> dict[int, Value]:
        """The index vector of an update, by the dimensions of the result."""
        op, indices = self.op, self.indices
        batch, starts = tuple(source[u] for u in self.batch), {}
        is_vector = op.index_vector_dim < indices.array.rank
        for k, d in enumerate(op.scatter_dims_to_operand_dims):
            (start,) = e.read(indices, with_index(batch, op.index_vector_dim, fixed(k)) if is_vector else batch)
            starts[d] = e.b.resize(start, I64, signed=indices.array.type.is_signed)
        return starts

    def fits(self, e: Emitter, source: Point) -> Value:
        """Whether the window of an update lies wholly in the result. If it does not, all of it is skipped."""
        fits = e.holds([])
        for d, start in self.starts(e, source).items():
            fits &= e.b.compare("ult", start, self.start_count(d))
        return fits

    def origin(self, e: Emitter, source: Point) -> dict[int, Index]:
        """The starts of a window that is known to fit."""
        return {d: e.variable(start, self.start_count(d)) for d, start in self.starts(e, source).items()}

    def target(self, origin: dict[int, Index], source: Point) -> Point:
        moves = {d: source[u] for d, u in self.follows.items()}
        return tuple(origin.get(d, ZERO) + moves.get(d, ZERO) for d in range(len(self.dims)))
