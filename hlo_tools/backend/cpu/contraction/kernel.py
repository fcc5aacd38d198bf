"""Applying a GEMM's schedule: the loops around the microkernel, over a task's output blocks and the blocks of K."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hlo_tools.analysis.affine import ZERO, Index, Point, flattened, unflattened
from hlo_tools.analysis.contractions import GemmOperand, contraction_of, loops_in, substituted
from hlo_tools.backend.cpu.contraction import layouts, narrow_integers, packing
from hlo_tools.backend.cpu.contraction.blocks import BlockedGemm, CacheBlock, LoopValues, advanced
from hlo_tools.backend.cpu.contraction.microkernel import (
    Microkernel,
    OutputBlock,
    Prefetches,
    TiledRegion,
    add_microkernel,
    call_microkernel,
    tiled_regions,
)
from hlo_tools.backend.cpu.contraction.prefetching import Footprint, Stream
from hlo_tools.backend.cpu.contraction.schedule import GemmSchedule
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element, stored_type
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import BOOL, I64, Value
from hlo_tools.backend.schedules import ScheduleError, require
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

# Far more than is ever worth having. They bound the memory that a schedule can ask for.
_MAX_BLOCK_ELEMENTS = 1 << 22
_MAX_PARTIAL_SUMS = 1 << 26


def emit_contraction(kernel: Kernel, body: Computation, hero: Instruction, schedule: GemmSchedule) -> None:
    gemm = _blocked_gemm(hero, schedule, kernel.target)
    _check(gemm, schedule, kernel.target)
    first = _GemmPhase(kernel, body, hero, gemm, schedule)
    if schedule.split_k == 1:
        first.compute_blocks()
        return
    offset = kernel.reserve_workspace(gemm.output_blocks * schedule.split_k * first.block_size * first.type.itemsize)
    first.compute_partial_sums(offset)
    _GemmPhase(kernel, body, hero, gemm, schedule).add_partial_sums(offset)


def _blocked_gemm(hero: Instruction, schedule: GemmSchedule, target: Target) -> BlockedGemm:
    c = layouts.with_affine_k(contraction_of(hero))
    if schedule.vnni:
        require(
            narrow_integers.has_vnni(target) and not schedule.pmaddwd,
            "vnni needs a processor that has it, and no pmaddwd",
        )
    if schedule.pmaddwd or schedule.vnni:
        name, count = ("vnni", narrow_integers.BYTES) if schedule.vnni else ("pmaddwd", narrow_integers.HALVES)
        if (loop := narrow_integers.packable_loop(c, count)) is None:
            operands = f"{32 // count}-bit integers"
            raise ScheduleError(f"{name} needs 32-bit sums of {operands}, and a loop of K that takes {count} at a time")
        c = narrow_integers.with_packed_words(c, loop, count)
    if schedule.swap_operands:
        c = c.swapped()
    if narrow_integers.is_biased(_words(hero, schedule)):
        c = narrow_integers.with_biased_lhs(c)
    return BlockedGemm(
        c,
        CacheBlock.of_size(c.m, schedule.m_block, "m_block"),
        CacheBlock.of_size(c.n, schedule.n_block, "n_block"),
        CacheBlock.of_size(c.k, schedule.k_block, "k_block"),
    )


def _words(hero: Instruction, schedule: GemmSchedule) -> narrow_integers.Words | None:
    if not schedule.vnni:
        return "halves" if schedule.pmaddwd else None
    c = contraction_of(hero)
    return narrow_integers.bytes_of(c.swapped() if schedule.swap_operands else c)


def _check(gemm: BlockedGemm, schedule: GemmSchedule, target: Target) -> None:
    """The layouts are checked where they are used."""
    _, m, n, k = gemm
    largest = max(m.size * n.size, m.size * k.size, k.size * n.size)
    require(
        largest <= _MAX_BLOCK_ELEMENTS, f"a cache block may hold at most {_MAX_BLOCK_ELEMENTS} elements of an array"
    )
    require(1 <= schedule.split_k <= k.count, f"split_k must be from 1 to {k.count}, the number of blocks of K")
    parts = gemm.output_blocks * schedule.split_k
    require(1 <= schedule.tasks <= parts, f"tasks must be from 1 to {parts}, the output blocks times split_k")
    if schedule.split_k > 1:
        require(parts * m.size * n.size <= _MAX_PARTIAL_SUMS, f"split_k may give at most {_MAX_PARTIAL_SUMS} sums")
        require(not schedule.accumulate_in_result, "split-K cannot accumulate in the result")
    if schedule.keep != "neither":
        require(schedule.split_k == 1, "split-K cannot keep an operand")
        kept = (m if schedule.keep == "lhs" else n).size * k.size * k.count
        require(kept <= _MAX_BLOCK_ELEMENTS, f"at most {_MAX_BLOCK_ELEMENTS} elements may be kept")
    require(schedule.tiles, "there must be a tile")
    for tile in schedule.tiles:
        fits = tile.rows >= 1 and tile.vectors >= 1 and tile.rows * tile.vectors <= target.vector_registers
        require(fits, f"a tile must have from 1 to {target.vector_registers} accumulators")
        require(0 <= tile.edge_rows <= tile.rows, "a tile's edge_rows must be from 0 to its rows")


class _GemmPhase:
    """Builds one phase. There is one for a plain GEMM, and two for split-K."""

    def __init__(
        self, kernel: Kernel, body: Computation, hero: Instruction, gemm: BlockedGemm, schedule: GemmSchedule
    ) -> None:
        self.b = PhaseBuilder(kernel)
        self.e = Emitter(self.b)
        self.body, self.hero, self.gemm, self.schedule = body, hero, gemm, schedule
        self.type = gemm.contraction.accumulator
        self.lanes = kernel.target.lanes(self.type.itemsize)
        self.row_stride = packing.padded_row_stride(self.e, self.type, gemm.n.size)  # of the sums of an output block
        self.block_size = gemm.m.size * self.row_stride
        self.sweep = (gemm.m if schedule.keep == "rhs" else gemm.n).count  # successive blocks that share an operand's

    def compute_blocks(self) -> None:
        memo = self.b.memo() if self.schedule.keep != "neither" else None
        with self._task_loop(self.gemm.output_blocks, self.schedule.tasks) as block:
            origin, is_stale = self._origin(block), self._begins_sweep(block, memo)
            if self.schedule.accumulate_in_result:
                self._multiply(block, ZERO, self._block_of_result(origin), is_stale)
            else:
                sums = packing.scratch_matrix(self.e, self.type, self.gemm.m.size, self.gemm.n.size)
                self._multiply(block, ZERO, OutputBlock(sums.pointer, self.b.index(self.row_stride)), is_stale)
                self._epilogue(origin, sums)

    def compute_partial_sums(self, offset: int) -> None:
        """The first phase of split-K leaves the sums over each part of K in the workspace, at this offset."""
        split_k = self.schedule.split_k
        with self._task_loop(self.gemm.output_blocks * split_k, self.schedule.tasks) as part:
            sums = OutputBlock(self._partial_sums(offset, part).pointer, self.b.index(self.row_stride))
            self._multiply(part // split_k, part % split_k, sums, self.b.constant(BOOL, True))

    def add_partial_sums(self, offset: int) -> None:
        """The second phase adds them in order, and runs the epilogue."""
        e, split_k = self.e, self.schedule.split_k
        with self._task_loop(self.gemm.output_blocks, self.gemm.output_blocks) as block:
            total = self._partial_sums(offset, block * split_k)
            with e.loop(split_k - 1) as split, e.loop(self.block_size // self.lanes) as vector:
                point = (ZERO, vector * self.lanes + e.lanes(self.lanes))
                flat = total._replace(dims=(split_k, self.block_size))
                (x,), (y,) = e.load(flat, point), e.load(flat, (split + 1, point[1]))
                e.store(flat, point, (x + y,))
            self._epilogue(self._origin(block), total)

    def _partial_sums(self, offset: int, part: Index) -> Array:
        pointer = self.b.offset(self.b.workspace(offset), self.e.value(part * self.block_size), stored_type(self.type))
        return Array(pointer, self.type, (self.gemm.m.size, self.row_stride))

    @contextmanager
    def _task_loop(self, count: int, tasks: int) -> Iterator[Index]:
        """The whole phase: a loop over this task's share of `count` items."""
        with self._share(self.e.variable(self.b.task, tasks), tasks, count) as (item, _):
            yield item
        self.b.add_phase(tasks)

    @contextmanager
    def _share(self, part: Index, parts: int, count: int) -> Iterator[tuple[Index, Index]]:
        """A loop over one of several nearly equal ranges of the numbers below `count`. Also gives the range's first."""
        first, end = part * count // parts, (part + 1) * count // parts
        if parts == count:
            yield first, first
            return
        with self.b.loop(self.e.value(first), self.e.value(end)) as counter:
            yield self.e.variable(counter, count), first

    def _origin(self, block: Index) -> LoopValues:
        """Where the output block of this number begins in the loops of the batch, M and N."""
        c, m, n, _ = self.gemm
        *matrix, outer = unflattened(block // self.sweep, [*(x.size for x in c.batch), m.count * n.count // self.sweep])
        row, column = (block % self.sweep, outer) if self.schedule.keep == "rhs" else (outer, block % self.sweep)
        return dict(zip(c.batch, matrix, strict=True)) | m.origin(self.e, row)[0] | n.origin(self.e, column)[0]

    def _begins_sweep(self, block: Index, memo: Value | None) -> Value:
        """Whether this thread has yet to pack the operand that is kept."""
        if memo is None:
            return self.b.constant(BOOL, True)
        held, wanted = self.b.load(memo, I64), self.e.value(block // self.sweep + 1)
        self.b.store(memo, wanted)
        return self.b.compare("ne", held, wanted)

    def _block_of_result(self, origin: LoopValues) -> OutputBlock:
        result, stride = self.e.results(self.body)[0], layouts.stride_in_result(self.gemm, self.hero)
        if stride is None or not layouts.can_accumulate_in_result(self.gemm, self.body, self.hero, self.lanes):
            raise ScheduleError("accumulate_in_result needs no epilogue, and disjoint blocks of contiguous vectors")
        offset = flattened(substituted(self.gemm.contraction.result, origin), self.hero.array.dims)
        return OutputBlock(self.e.address(result, offset)[0], self.b.index(stride))

    def _multiply(self, block: Index, split: Index, sums: OutputBlock, is_stale: Value) -> None:
        """Sum one output block over one part of K: for each block of K, pack the operands and call the microkernels."""
        e, b, gemm, schedule, scalar = self.e, self.b, self.gemm, self.schedule, stored_type(self.type)
        regions = tiled_regions(schedule.tiles, gemm.m.size, ceil_div(gemm.n.size, self.lanes))
        is_contiguous = packing.is_lhs_contiguous(e, gemm, schedule)
        tiles = [self._microkernel(region)._replace(is_contiguous=is_contiguous) for region in regions]
        # The first region is the largest.
        tiles[0] = tiles[0]._replace(prefetches=schedule.prefetch, prefetches_rows=schedule.prefetch_rows)
        for tile in tiles:
            add_microkernel(b, tile)  # ahead of the packing, since they take longest to compile
        origin = self._origin(block)
        with self._share(split, schedule.split_k, gemm.k.count) as (number, first):
            k_origin, overlap = gemm.k.origin(e, number)
            kept, fresh = packing.Slot(number, gemm.k.count, is_stale), packing.Slot(ZERO, 1, b.constant(BOOL, True))
            rhs = packing.rhs_block(e, gemm, schedule, origin | k_origin, kept if schedule.keep == "rhs" else fresh)
            lhs = packing.lhs_block(e, gemm, schedule, origin | k_origin, kept if schedule.keep == "lhs" else fresh)
            skipped = e.value(overlap)  # the block before has already added these products
            lhs = lhs._replace(k_offsets=b.offset(lhs.k_offsets, skipped, skipped.type))
            rhs = rhs._replace(pointer=b.offset(rhs.pointer, skipped * rhs.row_stride, scalar))
            ahead = None
            if schedule.prefetch:
                streams = self._result_streams(block, number) + self._operand_streams(block, number)
                ahead = Prefetches.spread(e, streams, regions[0].tiles, gemm.k.size)
            k, accumulate = gemm.k.size - skipped, e.value(number - first)
            for region, tile in zip(regions, tiles, strict=True):
                call_microkernel(b, tile, region, lhs, rhs, sums, k, accumulate, ahead if tile.prefetches else None)

    def _microkernel(self, region: TiledRegion) -> Microkernel:
        s, vector, vectors = self.schedule, stored_type(self.type).vector(self.lanes), region.vectors.step
        panel_vectors = self.gemm.n.innermost_extent // self.lanes
        spans_panels = s.rhs == "prepacked_panels" and panel_vectors < vectors
        return Microkernel(vector, region.rows.step, vectors, _words(self.hero, s), panel_vectors * spans_panels)

    def _operand_streams(self, block: Index, k_block: Index) -> list[Stream]:
        """What the next block of K reads. After its own task a thread mostly takes the next, so it may be in that.

        The operand that is kept arrives a little at a time, during the whole sweep before its own.
        """
        e, s, (c, m, n, k) = self.e, self.schedule, self.gemm
        following, streams = e.capped(block * k.count + k_block + 1, self.gemm.output_blocks * k.count), []
        for side, operand, free in (("lhs", c.lhs, m), ("rhs", c.rhs, n)):
            if side == s.keep and (c.batch or free.count > 1):
                later = self._reads(operand, e.capped(block + self.sweep, self.gemm.output_blocks), k_block)
                streams += [stream.part(e, block % self.sweep, self.sweep) for stream in later]
            elif side != s.keep and (c.batch or free.count * k.count > 1) and not (side == "lhs" and s.prefetch_rows):
                streams += self._reads(operand, following // k.count, following % k.count)
        return streams

    def _reads(self, operand: GemmOperand, block: Index, k_block: Index) -> list[Stream]:
        e, (_, m, n, k) = self.e, self.gemm
        footprint = Footprint(e, self._origin(block) | k.origin(e, k_block)[0], m.extents | n.extents | k.extents)
        return footprint.reads([(operand.instr, substituted(operand.point, footprint.at))])

    def _result_streams(self, block: Index, k_block: Index) -> list[Stream]:
        """One block of K's share of what the epilogue touches."""
        e, (c, m, n, k) = self.e, self.gemm
        if self.schedule.split_k > 1 or (self.schedule.accumulate_in_result and k.count > 1):
            return []
        footprint = Footprint(e, self._origin(block), m.extents | n.extents)
        stores = output_stores(
            self.body, e.results(self.body), substituted(c.result, footprint.at), self.hero.array.dims
        )
        streams = footprint.reads([store[:2] for store in stores], self.hero) + footprint.writes(stores)
        return [stream.part(e, k_block, k.count) for stream in streams]

    def _epilogue(self, origin: LoopValues, sums: Array) -> None:
        """Round the sums, and run the hero's users on them while they are still in the cache."""
        e, hero, (c, m, n, _) = self.e, self.hero, self.gemm
        extents = m.extents | n.extents
        loops = [loop for loop in loops_in(c.result) if loop in extents]
        # The nest does not see the gaps between rows of sums, and would gather across them as if they were one row.
        has_gaps = self.row_stride > n.size >= self.lanes and loops[-1] in n.extents
        inner = [loop for loop in loops if loop in n.extents or not has_gaps]
        results = e.results(self.body)
        steps: LoopValues = {}

        def stores(point: Point) -> list[ElementStore]:
            steps.update(zip(inner, point, strict=True))
            return output_stores(self.body, results, substituted(c.result, advanced(origin, steps)), hero.array.dims)

        def rounded(_: Point) -> Element:
            """Fusion lets an epilogue read its hero only at the point that is being stored."""
            element = e.load(sums, (m.position(steps), n.position(steps)))
            return arithmetic.convert(self.b, element, self.type, hero.array.type)

        e.bind(hero, rounded)
        with ExitStack() as outer:
            steps.update({loop: outer.enter_context(e.loop(extents[loop])) for loop in loops if loop not in inner})
            emit_default_nest(e, [extents[loop] for loop in inner], stores)
