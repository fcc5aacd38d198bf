"""What can be chosen about an attention kernel, and the heuristics."""

from __future__ import annotations

from dataclasses import dataclass

from hlo_tools.analysis.attention import AttentionSizes, attention_in
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.backend.cpu.tasks import TASKS_PER_CORE, choose_task_count, choose_task_size
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, round_up

_TILE_ROWS, _NARROW_TILE_ROWS = 6, 8  # two FMA units with a latency of four cycles need eight accumulators
_LEAST_BLOCK, _MOST_BLOCK = 24, 96  # rows; each block reads all keys and values again
_TERM_BLOCK = 128
_ROW_WORK = 40  # about how many simple operations a softmax takes for each score


@dataclass(frozen=True)
class PanelTile:
    """A register tile. The keys or the values are packed in panels of its width."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class AttentionSchedule(Schedule):
    """Only `term_block` changes the rounding of a result. The loop nests inside get the default schedule."""

    kind = "attention"

    row_block: int  # how many rows of scores are held at a time. The last block overlaps the one before it
    term_block: int  # how many terms of the second dot are summed before they are added to the earlier ones
    score_tile: PanelTile
    product_tile: PanelTile
    parts: int  # into how many work items the blocks of one matrix are divided. Each packs the keys and the values
    task_size: int
    prefetch: bool  # whether the inputs of the next matrix are fetched during the work on this one's rows


def choose_attention(body: Computation, hero: Instruction, target: Target) -> AttentionSchedule:
    attention = attention_in(body)
    assert attention is not None
    sizes, itemsize = attention.sizes, accumulator_type(hero.array.type).itemsize
    lanes = target.lanes(itemsize)
    tiles = [_tile(ceil_div(columns, lanes), target) for columns in (sizes.keys, sizes.columns)]
    cost = sizes.rows * (sizes.keys * (sizes.depth + _ROW_WORK) + sizes.terms * sizes.columns) / lanes
    wanted = min(TASKS_PER_CORE * target.cores, choose_task_count(sizes.batch * cost, target))
    parts = ceil_div(wanted, sizes.batch) if target.cores > 1 else 1
    row_block = _row_block(sizes, tiles, target.l2_bytes // (4 * itemsize), ceil_div(target.cores, sizes.batch))
    parts = min(parts, ceil_div(sizes.rows, row_block))
    return AttentionSchedule(
        row_block=row_block,
        term_block=ceil_div(sizes.terms, ceil_div(sizes.terms, _TERM_BLOCK)),
        score_tile=tiles[0],
        product_tile=tiles[1],
        parts=parts,
        task_size=choose_task_size(sizes.batch * parts, cost / parts, target),
        prefetch=parts == 1 and sizes.batch * sizes.rows * sizes.depth * itemsize > target.l1_bytes,
    )


def _tile(vectors: int, target: Target) -> PanelTile:
    """For a matrix with so many vectors in a row. Panels of one width are better than a last one that is narrow."""
    most = (target.vector_registers - 1) // (_TILE_ROWS + 1)
    width = ceil_div(vectors, ceil_div(vectors, most))
    return PanelTile(
        _NARROW_TILE_ROWS if (_NARROW_TILE_ROWS + 1) * width < target.vector_registers else _TILE_ROWS, width
    )


def _row_block(sizes: AttentionSizes, tiles: list[PanelTile], elements: int, least_count: int) -> int:
    """The block of about so many elements that wastes least on overlapping blocks and overhanging tiles."""
    most = min(max(elements // max(sizes.keys, sizes.terms), _LEAST_BLOCK), _MOST_BLOCK)
    most = min(most, ceil_div(sizes.rows, least_count) + _TILE_ROWS, sizes.rows)

    def work(block: int) -> int:
        return ceil_div(sizes.rows, block) * (block + sum(round_up(block, tile.rows) for tile in tiles) + 1)

    return min(range(most, most // 2, -1), key=work)
