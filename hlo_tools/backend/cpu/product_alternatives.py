"""Schedules of dots, convolutions and attention for an autotuner to try, of the same kind and of the others.

Each differs from the best so far in several fields that belong together. A few may be refused when they are emitted.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from hlo_tools.analysis.attention import Attention, attention_in
from hlo_tools.analysis.contractions import contraction_of, trip_count
from hlo_tools.analysis.convolutions import can_be_direct
from hlo_tools.analysis.fusions import hero_of
from hlo_tools.analysis.thin_dots import MOST_ROWS
from hlo_tools.backend.cpu.attention.schedule import AttentionSchedule, PanelTile
from hlo_tools.backend.cpu.contraction import GemmSchedule, choose_contraction
from hlo_tools.backend.cpu.contraction.alternatives import full_tiles, gemm_alternatives
from hlo_tools.backend.cpu.convolution.choose import convolution_schedules
from hlo_tools.backend.cpu.convolution.schedule import ConvolutionSchedule
from hlo_tools.backend.cpu.tasks import TASKS_PER_CORE
from hlo_tools.backend.cpu.thin import ThinSchedule
from hlo_tools.backend.cpu.thin.choose import thin_schedules, with_work_items
from hlo_tools.backend.cpu.thin.product import ThinProduct
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, round_up

_RUNNERS_UP = 4


def product_alternatives(body: Computation, best: Schedule, target: Target) -> Iterator[Schedule]:
    """Nothing for a fusion of another kind."""
    if isinstance(best, AttentionSchedule) and (attention := attention_in(body)):
        yield from _attention(attention, best, target)
    elif (hero := hero_of(body)) and isinstance(hero.op, ops.Dot | ops.Convolution):
        if isinstance(best, GemmSchedule):
            yield from gemm_alternatives(body, hero, best, target)
        else:
            yield choose_contraction(body, hero, target)
        yield from (_thin if isinstance(hero.op, ops.Dot) else _direct)(hero, best, target)


def _thin(hero: Instruction, best: Schedule, target: Target) -> Iterator[ThinSchedule]:
    c = contraction_of(hero)
    few, many = sorted((trip_count(c.m), trip_count(c.n)))
    lanes = target.lanes(c.accumulator.itemsize)
    if few > MOST_ROWS or min(many, trip_count(c.k)) < lanes:
        return
    ranked = thin_schedules(hero, target)
    if not isinstance(best, ThinSchedule):
        yield from islice(ranked, 1)
        return
    product, unit = ThinProduct.of(hero), lanes if best.along == "n" else 1
    (batch, _, n, _), columns = product.sizes, best.tile_columns
    yield from islice(ranked, _RUNNERS_UP)
    for other in (columns // 2, columns * 3 // 4, columns * 3 // 2, columns * 2):
        if unit <= other <= n // 2:
            yield with_work_items(replace(best, tile_columns=other // unit * unit), product, target)
    for size in (best.n_block // 4, best.n_block // 2, best.n_block * 2, best.n_block * 4):
        if 0 < (n_block := round_up(size, columns)) <= n:
            yield replace(best, n_block=n_block, tasks=batch * best.split_k * ceil_div(n, n_block))


def _direct(hero: Instruction, best: Schedule, target: Target) -> Iterator[ConvolutionSchedule]:
    c = contraction_of(hero)
    if not can_be_direct(hero) or len(c.n) > 1:
        return
    if not isinstance(best, ConvolutionSchedule):
        yield from islice(convolution_schedules(hero, None, target), 1)
        return
    features, order = trip_count(c.n), best.summation_order()
    tiles = [(min(tile.rows, features), tile.vectors) for tile in full_tiles(target)]
    for tile, count in (dict.fromkeys(tiles, 1) | {(best.rows, best.vectors): _RUNNERS_UP}).items():
        ranked = [replace(x, k_block=best.k_block) for x in convolution_schedules(hero, tile, target)]
        yield from dict.fromkeys([ranked[0], *[x for x in ranked if x.summation_order() == order][:count]])


def _attention(attention: Attention, best: AttentionSchedule, target: Target) -> Iterator[AttentionSchedule]:
    sizes = attention.sizes

    def divided(s: AttentionSchedule) -> AttentionSchedule:
        items = sizes.batch * (ceil_div(sizes.rows, s.row_block) if s.shared_panels else 1)
        return replace(s, task_size=max(items // (2 * TASKS_PER_CORE * target.cores), 1))

    yield divided(replace(best, shared_panels=not best.shared_panels, prefetch_inputs=best.shared_panels))
    blocks = ceil_div(sizes.rows, best.row_block)
    for count in {max(blocks // 2, 1), max(blocks - 1, 1), blocks + 1, 2 * blocks}:
        yield divided(replace(best, row_block=ceil_div(sizes.rows, count)))
    for tile in () if best.amx else (PanelTile(x.rows, x.vectors) for x in full_tiles(target)):
        row_block = min(round_up(best.row_block, tile.rows), sizes.rows)
        yield divided(replace(best, row_block=row_block, score_tile=tile))
        yield divided(replace(best, row_block=row_block, product_tile=tile))
