"""Applying a thin dot's schedule: the loop over a task's work items, the epilogue, and the second phase of split-K."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

from hlo_tools.analysis.affine import Index, Point, fixed, unflattened
from hlo_tools.analysis.thin_dots import MOST_ROWS
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.cpu.nest.choose import choose_nest
from hlo_tools.backend.cpu.nest.emit import emit_nest
from hlo_tools.backend.cpu.tasks import MAX_TASKS, vector_loop
from hlo_tools.backend.cpu.thin.along_k import multiply_along_k
from hlo_tools.backend.cpu.thin.along_n import multiply_along_n
from hlo_tools.backend.cpu.thin.product import ThinProduct
from hlo_tools.backend.cpu.thin.schedule import ThinSchedule
from hlo_tools.backend.cpu.thin.work_item import Sums, WorkItem
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, body_of, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import require, require_power_of_two, require_range
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

# Far more than is ever worth having. They bound the memory and the code that a schedule can ask for.
_MAX_BLOCK = 1 << 16
_MAX_SPLIT_K = 32
_MAX_PREFETCH_BYTES = 1 << 20


def emit_thin(kernel: Kernel, body: Computation, hero: Instruction, schedule: ThinSchedule) -> None:
    product = ThinProduct.of(hero)
    _check(product, schedule, kernel.target)
    if schedule.split_k == 1:
        _multiply(kernel, product, schedule, lambda item, part, sums: _epilogue(item, body, hero, sums))
        return
    dims, type = (schedule.split_k, *product.sizes[:3]), product.contraction.accumulator
    offset = kernel.reserve_workspace(math.prod(dims) * type.itemsize)

    def partial_sums(e: Emitter) -> Array:
        return Array(e.b.workspace(offset), type, dims)

    _multiply(kernel, product, schedule, lambda item, part, sums: _store(item, part, sums, partial_sums(item.e)))
    e = Emitter(PhaseBuilder(kernel))
    _add_partial_sums(e, product, body, hero, partial_sums(e))


def _check(product: ThinProduct, s: ThinSchedule, target: Target) -> None:
    (batch, m, n, k), lanes = product.sizes, target.lanes(product.contraction.accumulator.itemsize)
    require(m <= MOST_ROWS, f"a thin dot has at most {MOST_ROWS} rows, but this has {m}")
    require(k >= lanes, f"a thin dot has at least {lanes} terms, but this has {k}")
    require_range("n_block", s.n_block, 1, min(n, _MAX_BLOCK))
    require_range("k_block", s.k_block, 1, _MAX_BLOCK)
    require_range("tile_columns", s.tile_columns, 1, s.n_block)
    require(s.n_block % s.tile_columns == 0, "n_block must be a multiple of tile_columns")
    require_range("prefetch_bytes", s.prefetch_bytes, 0, _MAX_PREFETCH_BYTES)
    require_range("prefetch_level", s.prefetch_level, 1, 2)
    require_power_of_two("k_lanes", s.k_lanes, lanes if s.along == "k" else 1)
    require_range("tile_rows", s.tile_rows, 1, lanes if s.along == "k" else MOST_ROWS)
    if s.along == "k":
        require(s.tile_rows * s.k_lanes % lanes == 0, f"tile_rows times k_lanes must be a multiple of {lanes}")
        require(s.k_block % lanes == 0, f"k_block must be a multiple of {lanes}")
    else:
        require(s.tile_columns % lanes == 0, f"tile_columns must be a multiple of {lanes}")
    fits = s.tile_rows * s.tile_columns * s.k_lanes <= target.vector_registers * lanes
    require(fits, f"a tile may have at most {target.vector_registers} accumulators")
    require_range("split_k", s.split_k, 1, min(ceil_div(k, s.k_block), _MAX_SPLIT_K) if s.along == "n" else 1)
    require_range("tasks", s.tasks, 1, min(batch * s.split_k * ceil_div(n, s.n_block), MAX_TASKS))


def _multiply(
    kernel: Kernel, product: ThinProduct, schedule: ThinSchedule, finish: Callable[[WorkItem, Index, Sums], None]
) -> None:
    """The first phase. `finish` also gets the number of the part of K that the sums are over."""
    e, (batch, _, n, _) = Emitter(PhaseBuilder(kernel)), product.sizes
    dims = batch, ceil_div(n, schedule.n_block), schedule.split_k
    count, task = math.prod(dims), e.variable(e.b.task, schedule.tasks)
    first, end = (e.value(x * count // schedule.tasks) for x in (task, task + 1))
    with e.b.loop(first, end) as counter:
        matrix, block, part = unflattened(e.variable(counter, count), dims)
        item = WorkItem(e, product, schedule, matrix, _first_column(e, block, n, schedule.n_block))
        finish(item, part, multiply_along_k(item) if schedule.along == "k" else multiply_along_n(item, part))
    e.b.add_phase(schedule.tasks)


def _first_column(e: Emitter, block: Index, n: int, size: int) -> Index:
    """The last block is moved back, and overlaps the one before it. Both give those columns the same bits."""
    unit = math.gcd(n, size)
    return e.capped(block * (size // unit), (n - size) // unit + 1) * unit


def _bind_hero(e: Emitter, product: ThinProduct, hero: Instruction, sums: Callable[..., Value]) -> None:
    """`sums` takes the matrix, the row and the column."""
    c = product.contraction

    def total(point: Point) -> Value:
        return sums(*(product.position(loops, point) for loops in (c.batch, c.m, c.n)))

    e.bind(hero, lambda point: arithmetic.convert(e.b, (total(point),), c.accumulator, hero.array.type))


def _epilogue(item: WorkItem, body: Computation, hero: Instruction, sums: Sums) -> None:
    """Round the sums, and run the hero's users on them while they are still in the cache."""
    e, columns, results = item.e, item.schedule.n_block, item.e.results(body)
    _bind_hero(e, item.product, hero, lambda matrix, row, column: sums(row, column - item.first_column))

    def stores(row: Index, column: Index) -> list[ElementStore]:
        return output_stores(body, results, item.result_point(row, column), hero.array.dims)

    # The nest does not see the gaps between rows of sums, so it gets one row or one column at a time.
    if item.product.has_rows_innermost and item.m >= item.lanes // 2:
        with e.loop(columns) as column:
            emit_default_nest(e, [item.m], lambda point: stores(point[0], column))
    else:
        with e.loop(item.m) as row:
            emit_default_nest(e, [columns], lambda point: stores(row, point[0]))


def _store(item: WorkItem, part: Index, sums: Sums, partial_sums: Array) -> None:
    e = item.e
    with e.loop(item.m) as row:
        for column in vector_loop(e, item.schedule.n_block, item.lanes):
            e.store(partial_sums, (part, item.matrix, row, item.first_column + column), (sums(row, column),))


def _add_partial_sums(e: Emitter, product: ThinProduct, body: Computation, hero: Instruction, parts: Array) -> None:
    """The second phase adds them in order, and runs the epilogue."""
    results, dims = e.results(body), hero.array.dims

    def total(*point: Index) -> Value:
        return reduce(operator.add, (e.load(parts, (fixed(part), *point))[0] for part in range(parts.dims[0])))

    def stores(point: Point) -> list[ElementStore]:
        return output_stores(body, results, point, dims)

    _bind_hero(e, product, hero, total)
    nest = choose_nest(e.b.target, dims, lambda point: body_of(stores(point)), e.is_known, parallel=True)
    emit_nest(e, dims, stores, nest, parallel=True)
    e.b.add_phase(nest.tasks)
