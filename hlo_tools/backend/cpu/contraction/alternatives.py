"""GEMM schedules for an autotuner to try. A block or a tile can seldom change without other fields changing too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlo_tools.backend.cpu.contraction.blocks import BlockedGemm, CacheBlock
from hlo_tools.backend.cpu.contraction.choose import (
    MOST_TILE_ROWS,
    Candidate,
    GemmChooser,
    block_within,
    candidates,
    default_tile,
    estimated,
    kept_elements,
    output_blockings,
)
from hlo_tools.backend.cpu.contraction.cost_model import GemmCostModel
from hlo_tools.backend.cpu.contraction.schedule import GemmSchedule, RegisterTile
from hlo_tools.backend.cpu.outer_products import most_rows
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction

_MOST_TILE_VECTORS = 6
_HOPELESS = 1.15  # times the estimate of the best schedule so far
_RUNNERS_UP = 3
_STREAMED_TILES, _ROW_TILES = (1, 2), 11  # a block that streams past has so many tiles across, or runs of tiles down


def gemm_alternatives(body: Computation, hero: Instruction, best: GemmSchedule, target: Target) -> list[GemmSchedule]:
    """Those that the cost model does not rule out."""
    chooser = GemmChooser(body, hero, target)
    model, tile = chooser.models[best.swap_operands], RegisterTile(best.tiles[0].rows, best.tiles[0].vectors)
    c = model.contraction
    if (best.pmaddwd, best.vnni) != (chooser.pmaddwd, chooser.vnni):  # its blocks count other elements
        return []
    sizes = (c.m, best.m_block), (c.n, best.n_block), (c.k, best.k_block)
    gemm = BlockedGemm(c, *(CacheBlock.of_size(loops, size, "a block") for loops, size in sizes))
    incumbent = estimated(model, gemm, best.split_k, tile, target, best.keep)
    found = [*_same_order(chooser, incumbent, tile), *_other_orders(chooser, incumbent)]
    return [chooser.schedule(x, tile) for x, tile in found if x.cycles < _HOPELESS * incumbent.cycles]


def full_tiles(target: Target) -> list[RegisterTile]:
    """The tallest of each width that leaves registers for a row of the rhs, if it uses most of them."""
    registers, widths = target.vector_registers, range(2, _MOST_TILE_VECTORS + 1)
    tiles = (RegisterTile(min(most_rows(target, width), MOST_TILE_ROWS), width) for width in widths)
    return [tile for tile in tiles if 4 * tile.rows * (tile.vectors + target.has_fma_by_lane) >= 3 * registers]


def _same_order(
    chooser: GemmChooser, incumbent: Candidate, own: RegisterTile
) -> Iterator[tuple[Candidate, RegisterTile]]:
    """With the incumbent's `k_block` and `split_k`, and so its bits."""
    target, (_, _, split_k, gemm, own_model, keep) = chooser.target, incumbent
    for model in chooser.models:
        for tile in dict.fromkeys([own, *full_tiles(target)]):
            is_own = model is own_model and tile == own
            gemms = output_blockings(model, gemm.k, tile, target)
            ranked = _quickest(
                (estimated(model, x, split_k, tile, target) for x in gemms), _RUNNERS_UP if is_own else 1
            )
            yield from ((x, tile) for x in ranked)
        yield from ((x, own) for x in (_keeping(model, gemm.k, own, target) if split_k == 1 else ()))
    yield from ((estimated(own_model, x, split_k, own, target, keep), own) for x in _resized(gemm, own_model, own))


def _keeping(model: GemmCostModel, k: CacheBlock, tile: RegisterTile, target: Target) -> Iterator[Candidate]:
    """As much of one operand as the cache holds, and small blocks of the other."""
    c, width = model.contraction, tile.vectors * model.lanes

    def blocked(m: int, n: int) -> BlockedGemm:
        return BlockedGemm(
            c, block_within(c.m, max(m, tile.rows), tile.rows), block_within(c.n, max(n, width), width), k
        )

    most = kept_elements(blocked(1, 1), target)
    for size in _STREAMED_TILES:
        yield estimated(model, blocked(size * tile.rows * _ROW_TILES, min(most, 8 * width)), 1, tile, target, "rhs")
        if not model.lhs.is_view or model.lhs_k_run == 1:
            yield estimated(model, blocked(most, size * width), 1, tile, target, "lhs")


def _resized(gemm: BlockedGemm, model: GemmCostModel, tile: RegisterTile) -> Iterator[BlockedGemm]:
    """With blocks of about half and twice the size, whether or not they are thought to fit the cache."""

    def near(block: CacheBlock, unit: int) -> list[CacheBlock]:
        limits = max(block.size // 2 + unit // 2, unit), 2 * block.size
        return [block, *(block_within(tuple(block.extents), limit, unit) for limit in limits)]

    return (gemm._replace(m=m, n=n) for m in near(gemm.m, tile.rows) for n in near(gemm.n, tile.vectors * model.lanes))


def _other_orders(chooser: GemmChooser, incumbent: Candidate) -> Iterator[tuple[Candidate, RegisterTile]]:
    """The best for each of the most promising ways to cut K."""
    target, firsts = chooser.target, dict[tuple[int, int], Candidate]()
    for x in _quickest(x for model in chooser.models for x in candidates(model, target, (target.cores,))):
        firsts.setdefault((x.gemm.k.size, x.split_k), x)
    firsts.pop((incumbent.gemm.k.size, incumbent.split_k), None)
    return ((x, default_tile(target)) for x in _quickest(firsts.values(), _RUNNERS_UP))


def _quickest(found: Iterable[Candidate], count: int | None = None) -> list[Candidate]:
    return sorted(found, key=lambda x: x.cycles)[:count]
