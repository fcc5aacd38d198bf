"""What can be chosen about an attention kernel, and the heuristics."""

from __future__ import annotations

from dataclasses import dataclass

from hlo_tools.analysis.attention import Attention, AttentionSizes, attention_in
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.backend.cpu.amx.microkernel import PANEL
from hlo_tools.backend.cpu.amx.schedule import operand_types
from hlo_tools.backend.cpu.outer_products import most_rows
from hlo_tools.backend.cpu.tasks import TASKS_PER_CORE, choose_task_count, choose_task_size
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, round_up
from hlo_tools.ir.types import BF16

_TILE_ROWS, _NARROW_TILE_ROWS = 6, 8  # two FMA units with a latency of four cycles need eight accumulators
_LEAST_BLOCK, _MOST_BLOCK = 24, 96  # rows; each block reads all keys and values again
_TERM_BLOCK = 128
_LEAST_SKIPPING = 192  # rows and terms; a smaller triangle has too few blocks to repay the search
_LEAST_PREFETCHED_BYTES = 1 << 17
_ROW_WORK = 40  # about how many simple operations a softmax takes for each score


@dataclass(frozen=True)
class PanelTile:
    """A register tile. The keys or the values are packed in panels of its width."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class AttentionSchedule(Schedule):
    """Only `amx` and `term_block` change the rounding of a result. The loop nests inside get the default schedule."""

    kind = "attention"
    ordering = ("amx", "term_block")

    amx: bool  # multiply bf16 on the matrix unit, which has no use for `term_block`, the tiles and `prefetch_panels`
    row_block: int  # how many rows of scores are held at a time
    term_block: int  # how many terms of the second dot are summed before they are added to the earlier ones
    score_tile: PanelTile
    product_tile: PanelTile
    # Whether a first phase packs all keys and values, and a work item is a block. Otherwise it is a whole matrix.
    shared_panels: bool
    task_size: int
    skip_zeros: bool  # whether the second dot ends where all further weights of the block are zero
    prefetch_inputs: bool  # those of the next matrix, during the work on this one's rows
    prefetch_panels: bool  # the next one, in the microkernel


def choose_attention(body: Computation, hero: Instruction, target: Target) -> AttentionSchedule:
    attention = attention_in(body)
    assert attention is not None
    sizes, itemsize = attention.sizes, accumulator_type(hero.array.type).itemsize
    lanes = target.lanes(itemsize)
    tiles = [_tile(ceil_div(columns, lanes), target) for columns in (sizes.keys, sizes.columns)]
    cost = sizes.batch * sizes.rows * (sizes.keys * (sizes.depth + _ROW_WORK) + sizes.terms * sizes.columns) / lanes
    streams = sizes.packed * itemsize > target.l2_bytes // 2  # each block then fetches the panels from afar
    is_shared = streams or sizes.batch < min(TASKS_PER_CORE * target.cores, choose_task_count(cost, target))
    fitting = target.l2_bytes // (4 * itemsize * max(sizes.keys, sizes.terms))
    most = min(2 * max(fitting, _LEAST_BLOCK) if streams else max(fitting, _LEAST_BLOCK), _MOST_BLOCK)
    row_block = _row_block(sizes, tiles, most, ceil_div(target.cores, sizes.batch) if is_shared else 1)
    if amx := can_use_amx(attention, target) and min(sizes.rows, sizes.keys) >= PANEL:
        row_block = PANEL * (1 + streams)
    items = sizes.batch * (ceil_div(sizes.rows, row_block) if is_shared else 1)
    return AttentionSchedule(
        amx=amx,
        row_block=row_block,
        term_block=ceil_div(sizes.terms, ceil_div(sizes.terms, _TERM_BLOCK)),
        score_tile=tiles[0],
        product_tile=tiles[1],
        shared_panels=is_shared,
        task_size=choose_task_size(items, cost / items, target),
        skip_zeros=not amx and min(sizes.rows, sizes.terms) >= _LEAST_SKIPPING,
        prefetch_inputs=not is_shared and sizes.batch * sizes.packed * itemsize > _LEAST_PREFETCHED_BYTES,
        prefetch_panels=streams and target.gains_from_stream_hints,
    )


def can_use_amx(attention: Attention, target: Target) -> bool:
    return all(operand_types(dot, target) == (BF16, BF16) for dot in (attention.scores, attention.product))


def _tile(vectors: int, target: Target) -> PanelTile:
    """For a matrix with so many vectors in a row. Panels of one width are better than a last one that is narrow."""
    most = (target.vector_registers - 1) // (_TILE_ROWS + 1)
    width = ceil_div(vectors, ceil_div(vectors, most))
    fitting = most_rows(target, width)
    return PanelTile(_NARROW_TILE_ROWS if fitting >= _NARROW_TILE_ROWS else min(fitting, _TILE_ROWS), width)


def _row_block(sizes: AttentionSizes, tiles: list[PanelTile], most: int, least_count: int) -> int:
    """The block of up to so many rows that wastes least on overlapping blocks and overhanging tiles."""
    most = min(most, ceil_div(sizes.rows, least_count) + _TILE_ROWS, sizes.rows)

    def work(block: int) -> int:
        return ceil_div(sizes.rows, block) * (block + sum(round_up(block, tile.rows) for tile in tiles) + 1)

    return min(range(most, most // 2, -1), key=work)
