"""Applying a direct convolution's schedule: the loops over blocks of pixels, features and blocks of K."""

from __future__ import annotations

from array import array as c_array

from hlo_tools.analysis.affine import ZERO, Index, Point, Var, flattened
from hlo_tools.analysis.contractions import contraction_of, loops_in, substituted, trip_count
from hlo_tools.analysis.convolutions import can_be_direct
from hlo_tools.backend.cpu.contraction.blocks import CacheBlock, LoopValues, advanced
from hlo_tools.backend.cpu.contraction.prefetching import Footprint, Stream
from hlo_tools.backend.cpu.convolution.microkernel import (
    Prefetches,
    Products,
    Rows,
    multiply_column,
    multiply_tiles,
    tile_runs,
)
from hlo_tools.backend.cpu.convolution.patches import Patch, windowed_loops
from hlo_tools.backend.cpu.convolution.schedule import ConvolutionSchedule
from hlo_tools.backend.cpu.convolution.weights import WeightRows, in_weight_order, weight_rows
from hlo_tools.backend.cpu.nest.choose import choose_nest
from hlo_tools.backend.cpu.nest.emit import emit_nest
from hlo_tools.backend.cpu.tasks import ParallelLoop
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, LoopBody, body_of, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I32, I64, Value
from hlo_tools.backend.schedules import require, require_range
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_MAX_PATCH_ELEMENTS = 1 << 26  # far more than is ever worth having


def emit_convolution(kernel: Kernel, body: Computation, hero: Instruction, schedule: ConvolutionSchedule) -> None:
    require(can_be_direct(hero), "only a convolution of floats can be direct")
    c = in_weight_order(contraction_of(hero))
    require(len(c.n) <= 1, "a direct convolution cannot read weights that are packed as panels")
    block = CacheBlock.of_size(c.m, schedule.pixel_block, "pixel_block")
    require_range("halos", schedule.halos, 0, len(windowed_loops(c, block)))
    patch = Patch(c, block, schedule.halos, kernel.target.lanes(c.accumulator.itemsize))
    _check(patch, schedule, kernel.target)
    weights = weight_rows(kernel, c)
    _ConvolutionPhase(kernel, body, hero, patch, weights, schedule).emit()


def _check(patch: Patch, schedule: ConvolutionSchedule, target: Target) -> None:
    features, k = trip_count(patch.contraction.n), trip_count(patch.contraction.k)
    require(patch.size <= _MAX_PATCH_ELEMENTS, f"a patch may hold at most {_MAX_PATCH_ELEMENTS} elements")
    require_range("k_block", schedule.k_block, 1, k)
    require_range("rows", schedule.rows, 1, min(features, target.vector_registers))
    require_range("vectors", schedule.vectors, 1, target.vector_registers // schedule.rows)
    require_range("feature_parts", schedule.feature_parts, 1, ceil_div(features, schedule.rows))
    if schedule.tail:
        require(k % patch.lanes == schedule.k_block % patch.lanes == 0, "a tail needs blocks of K of whole vectors")
        require(not patch.block.overlaps, "with a tail, blocks of pixels that overlap would round differently")


class _ConvolutionPhase:
    def __init__(
        self,
        kernel: Kernel,
        body: Computation,
        hero: Instruction,
        patch: Patch,
        weights: WeightRows,
        schedule: ConvolutionSchedule,
    ) -> None:
        self.b = PhaseBuilder(kernel)
        self.e = Emitter(self.b)
        self.body, self.hero, self.patch, self.weights, self.schedule = body, hero, patch, weights, schedule
        self.c = c = patch.contraction
        self.k, self.vector = trip_count(c.k), stored_type(c.accumulator).vector(patch.lanes)
        self.tail = patch.positions % patch.lanes if schedule.tail else 0
        self.offsets = self.b.table(c_array("i", patch.offsets()).tobytes())
        self.sums = self._scratch(schedule.rows, patch.sums_pitch)
        self.columns = self._scratch(self.tail, self.k)

    def _scratch(self, rows: int, columns: int) -> Array:
        type = self.c.accumulator
        return Array(self.b.scratch(rows * columns * type.itemsize), type, (rows, columns))

    def emit(self) -> None:
        e, c, patch, parts = self.e, self.c, self.patch, self.schedule.feature_parts
        outer = parts if self.schedule.parts_outermost else 1
        dims = [*(loop.size for loop in c.batch), outer, patch.block.count, parts // outer]
        items = ParallelLoop(dims, self.schedule.task_size)
        features = CacheBlock.of(dict.fromkeys(c.n, self.schedule.rows))
        image = patch.allocate(e, has_spare_lanes=patch.positions % patch.lanes > self.tail)
        with items.points(e) as (*group, outer_part, block, inner_part):
            origin = dict(zip(c.batch, group, strict=True)) | patch.block.origin(e, block)[0] | dict.fromkeys(c.k, ZERO)
            patch.fill(e, image, origin)
            self._gather_tail(image.pointer)
            part = outer_part + inner_part
            first, end = (e.value(x * features.count // parts) for x in (part, part + 1))
            with self.b.loop(first, end) as counter:
                origin |= features.origin(e, e.variable(counter, features.count))[0]
                extents = patch.block.extents | features.extents
                self._multiply(image.pointer, self.weights.address(e, origin), self._epilogue_streams(origin, extents))
                self._epilogue(origin, extents)
        self.b.add_phase(items.tasks)

    def _gather_tail(self, image: Value) -> None:
        """Copy the elements that each pixel of the tail reads into one contiguous column."""
        b, e = self.b, self.e
        if not self.tail:
            return
        with e.loop(self.k) as number:
            offset = b.resize(b.load(b.offset(self.offsets, e.value(number), I32), I32), I64, signed=True)
            first = b.offset(image, offset + (self.patch.positions - self.tail), self.vector)
            for pixel in range(self.tail):
                x = b.load(b.offset(first, pixel, self.vector), self.vector.scalar)
                e.store(self.columns, (ZERO + pixel, number), (x,))

    def _multiply(self, image: Value, weights: Value, streams: list[Stream]) -> None:
        """The sums of one tile's features for the whole block. Meanwhile the next weights and `streams` arrive."""
        b, vector, rows = self.b, self.vector, self.schedule.rows
        runs = tile_runs(ceil_div(self.patch.positions - self.tail, vector.lanes), self.schedule.vectors)
        tiles, next_weights = sum(count for _, count in runs), b.offset(weights, rows * self.weights.row_stride, vector)
        streams = [Stream(next_weights, rows * self.k * self.c.accumulator.itemsize), *streams]
        prefetches = Prefetches.spread(self.e, streams, tiles * self.k)
        weight_rows = Rows.strided(b, weights, rows, self.weights.row_stride)
        sums = Rows.strided(b, self.sums.pointer, rows, self.patch.sums_pitch)
        with b.loop(0, self.k, self.schedule.k_block) as start:
            k, offsets = (
                b.op("smin", b.index(self.k) - start, self.schedule.k_block),
                b.offset(self.offsets, start, I32),
            )
            products = Products(weight_rows.advanced(b, start, vector), sums, k, start)
            column, ahead = 0, prefetches.after(b, start * tiles)
            for width, count in runs:
                pixels = b.offset(image, column, vector)
                multiply_tiles(b, vector, (rows, width), count, products.at(b, column, vector), pixels, offsets, ahead)
                column, ahead = column + count * width * vector.lanes, ahead.after(b, k * count)
            if self.tail:
                with b.loop(0, self.tail) as pixel:
                    elements = b.offset(self.columns.pointer, pixel * self.k + start, vector)
                    multiply_column(b, vector, rows, products.at(b, pixel + column, vector), elements)

    def _stores(self, origin: LoopValues, steps: LoopValues) -> list[ElementStore]:
        point = substituted(self.c.result, advanced(origin, steps))
        return output_stores(self.body, self.e.results(self.body), point, self.hero.array.dims)

    def _epilogue_streams(self, origin: LoopValues, extents: dict[Var, int]) -> list[Stream]:
        """What the epilogue reads, such as a residual, and what it writes."""
        if not self.schedule.prefetch:
            return []
        footprint = Footprint(self.e, origin, extents)
        stores = self._stores(footprint.at, {})
        return footprint.reads([store[:2] for store in stores], self.hero) + footprint.writes(stores)

    def _epilogue(self, origin: LoopValues, extents: dict[Var, int]) -> None:
        """Round the sums, and run the hero's users on them."""
        e, c, hero = self.e, self.c, self.hero
        loops = [loop for loop in loops_in(c.result) if loop in extents]
        steps: LoopValues = {}

        def stores(point: Point) -> list[ElementStore]:
            steps.update(zip(loops, point, strict=True))
            return self._stores(origin, steps)

        def in_sums() -> tuple[Index, Index]:
            return steps[c.n[0]] if c.n else ZERO, self.patch.position(steps)

        def rounded(_: Point) -> Element:
            """Fusion lets an epilogue read its hero only at the point that is being stored."""
            return arithmetic.convert(self.b, e.load(self.sums, in_sums()), c.accumulator, hero.array.type)

        def body(point: Point) -> LoopBody:
            """With the offset of the sum, so that no loop runs across the gaps between rows."""
            roots, offsets = body_of(stores(point))
            return LoopBody(roots, [*offsets, flattened(in_sums(), self.sums.dims)])

        e.bind(hero, rounded)
        dims = [extents[loop] for loop in loops]
        emit_nest(e, dims, stores, choose_nest(self.b.target, dims, body, e.is_known, parallel=False))
