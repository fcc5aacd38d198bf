"""Scatter, in place.

Updates to one element must be applied in the order of their index vectors. So tasks divide the result among
themselves, never the updates: each walks through the index vectors in order, and applies those that land in its part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import ZERO, Index, Point, Var, flattened, index_of, unflattened
from hlo_tools.backend.cpu.nest import TASK_COST
from hlo_tools.backend.cpu.walks import Shares, each_point, vectors
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.scatter_windows import ScatterWindows
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_MAX_BANDS = 8  # each band reads all the indices
_WINDOW_PER_BAND = 32  # elements of a window that pay for reading its index once more
_CACHED_BYTES = 1 << 20  # in a larger result, each window is likely to wait for memory
_BLOCK = 2048  # index vectors that are sifted at a time
_AHEAD = 4  # windows
_LINE_BYTES = 64
_PREFETCHED_BYTES = 512  # of each window; further on, the processor sees the pattern


class _Scatter(ScatterWindows):
    """Loops run over the dimensions of the updates."""

    def __init__(self, hero: Instruction[ops.Scatter]) -> None:
        super().__init__(hero)
        op = self.op
        first_indexed = min(op.scatter_dims_to_operand_dims, default=0)
        # Updates that differ in one of these never meet.
        self.apart = [u for d, u in sorted(self.follows.items()) if d in op.input_batching_dims or d < first_indexed]
        self.ordered = [u for u in self.batch if u not in self.apart]
        self.window = [u for u in op.update_window_dims if u not in self.apart and self.sizes[u] > 1]

    def bands(self) -> tuple[int | None, int]:
        """An indexed dimension along which windows do not overlap, and into how many bands to cut it."""
        thin = [d for d in self.op.scatter_dims_to_operand_dims if self.start_count(d) == self.dims[d]]
        if not thin:
            return None, 1
        d = max(thin, key=self.dims.__getitem__)
        lacking = _MAX_BANDS // math.prod(self.sizes_of(self.apart))
        affordable = math.prod(self.sizes_of(self.window)) // _WINDOW_PER_BAND
        count = min(lacking, affordable, self.dims[d], math.prod(self.sizes) // (4 * TASK_COST))
        return (d, count) if count > 1 else (None, 1)


class _Walk:
    """One task's walk through the index vectors, which are numbered in row-major order."""

    def __init__(self, e: Emitter, scatter: _Scatter, body: Computation, apart: Point, band: Index) -> None:
        self.e, self.b, self.scatter, self.results, self.band = e, e.b, scatter, e.results(body), band
        self.apart = dict(zip(scatter.apart, apart, strict=True))
        self.count = math.prod(scatter.sizes_of(scatter.ordered))
        *self.outer, self.last = scatter.sizes_of(scatter.window) or [1]

    def run(self) -> None:
        result = self.results[0]
        is_large = math.prod(result.dims) * result.type.itemsize > _CACHED_BYTES
        if is_large and self.last * result.type.itemsize >= 2 * _LINE_BYTES and self.count > _AHEAD:
            self._run_with_prefetch()
            return
        with each_point(self.e, self.scatter.sizes_of(self.scatter.ordered)) as at, self.b.when(self._applies(at)):
            self._apply(at)

    def _run_with_prefetch(self) -> None:
        """List the vectors that apply, without a branch. The list then tells which memory will be needed soon."""
        b, numbers = self.b, self.b.scratch(8 * _BLOCK)

        def sift(number: Value, found: Sequence[Value]) -> list[Value]:
            b.store(b.offset(numbers, found[0], I64), number)
            return [found[0] + b.cast("zext", self._applies(self._numbered(number)), I64)]

        def listed(i: Value) -> Point:
            return self._numbered(b.load(b.offset(numbers, i, I64), I64))

        with b.loop(0, self.count, _BLOCK) as first:
            (found,) = b.for_loop(first, b.op("smin", first + _BLOCK, self.count), 1, [b.index(0)], sift)
            with b.loop(0, found) as i:
                self._prefetch(listed(b.op("smin", i + _AHEAD, found - 1)))
                self._apply(listed(i))

    def _numbered(self, number: Value) -> Point:
        return unflattened(self.e.variable(number, self.count), self.scatter.sizes_of(self.scatter.ordered))

    def _applies(self, at: Point) -> Value:
        """Whether the window lies wholly in the result, and in this task's band."""
        b, scatter, source = self.b, self.scatter, self._source(at, ())
        applies, (banded, bands) = scatter.fits(self.e, source), scatter.bands()
        if banded is not None:
            height = ceil_div(scatter.dims[banded], bands)
            start = scatter.starts(self.e, source)[banded]
            applies &= b.compare("ult", start - self.e.value(self.band * height), height)
        return applies

    def _apply(self, at: Point) -> None:
        e, origin = self.e, self._origin(at)
        width = self.b.target.lanes(max(result.type.real.itemsize for result in self.results))
        with each_point(e, self.outer) as outer:
            for index in vectors(e, self.last, width):
                source = self._source(at, (*outer, index))
                target = self.scatter.target(origin, source)
                old = [e.load(result, target) for result in self.results]
                new = e.call(self.scatter.op.to_apply, [*old, *(e.read(x, source) for x in self.scatter.updates)])
                for result, element in zip(self.results, new, strict=True):
                    e.store(result, target, element)

    def _prefetch(self, at: Point) -> None:
        """The window's first row, in each array where that is contiguous."""
        e, column = self.e, Var(self.last)
        source = self._source(at, (*[ZERO] * len(self.outer), index_of(column)))
        rows = [(x, flattened(self.scatter.target(self._origin(at), source), x.dims)) for x in self.results]
        trace = Trace([(update, source) for update in self.scatter.updates], e.is_known)
        rows += [(e.operand(x), offset) for x, _, offset in trace.accesses if isinstance(x.op, ops.Parameter)]
        for array, offset in rows:
            if offset.stride(column) == 1 and all(map(e.is_bound, offset.vars - {column})):
                start, _ = e.address(array, offset - index_of(column))
                for distance in range(0, min(self.last * array.type.itemsize, _PREFETCHED_BYTES), _LINE_BYTES):
                    self.b.prefetch(self.b.offset(start, distance))

    def _origin(self, at: Point) -> dict[int, Index]:
        return self.scatter.origin(self.e, self._source(at, ()))

    def _source(self, at: Point, in_window: Point) -> Point:
        indices = self.apart | dict(zip(self.scatter.ordered + self.scatter.window, at + in_window, strict=False))
        return tuple(indices.get(u, ZERO) for u in range(len(self.scatter.sizes)))


def emit_scatter(kernel: Kernel, body: Computation, hero: Instruction) -> None:
    scatter = _Scatter(hero)
    if 0 in scatter.dims + scatter.sizes:
        return
    e, (_, bands) = Emitter(PhaseBuilder(kernel)), scatter.bands()
    cost = 4 * math.prod(scatter.sizes_of(scatter.ordered + scatter.window)) / bands
    shares = Shares([*scatter.sizes_of(scatter.apart), bands], cost)
    with shares.loop(e) as point:
        _Walk(e, scatter, body, point[:-1], point[-1]).run()
    e.b.add_phase(shares.tasks)
