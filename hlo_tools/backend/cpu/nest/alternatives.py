"""For an autotuner: schedules of a nest that differ from a given one in several fields. Some may not be valid."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hlo_tools.backend.cpu.nest.schedule import Loop, NestSchedule
from hlo_tools.backend.cpu.tasks import TASKS_PER_CORE
from hlo_tools.backend.target import Target
from hlo_tools.ir.sizes import ceil_div, round_up

_PREFETCH_BYTES = (0, 128, 1024, 4096)
_TILE_SIZES = (4, 8, 16)
_BLOCK_SIZES = (64, 256)  # the side of a transpose's cache block


def alternative_nests(best: NestSchedule, target: Target) -> Iterator[NestSchedule]:
    for distance in _PREFETCH_BYTES:
        rows = tuple(replace(row, prefetch_bytes=distance) for row in best.rows)
        yield replace(best, prefetch_bytes=distance, rows=rows)
    for tasks in (1, target.cores, TASKS_PER_CORE * target.cores):
        yield replace(best, loops=tuple(_divided(best.loops, tasks)))
    if any(loop.kind == "tile" for loop in best.loops):
        yield from _transposes(best, target)


def _divided(loops: tuple[Loop, ...], tasks: int) -> Iterator[Loop]:
    """Into about that many tasks, the outermost loops first."""
    for loop in loops:
        divided = _with_task_size(loop, ceil_div(loop.extent, tasks))
        tasks = ceil_div(tasks, divided.tasks)
        yield divided


def _transposes(best: NestSchedule, target: Target) -> Iterator[NestSchedule]:
    tiled = [loop for loop in best.loops if loop.kind != "serial"]
    for size in _TILE_SIZES:
        yield _replaced(best, {x: _with_task_size(replace(x, step=size), x.task_size) for x in tiled})
    for size in _BLOCK_SIZES:
        yield _replaced(best, {x: _with_task_size(x, size) for x in tiled})
    exchanged = _replaced(best, dict(zip(tiled, reversed(tiled), strict=True)))
    loops = tuple(_divided(exchanged.loops, max(best.tasks, target.cores)))
    for nontemporal in (False, True):
        yield replace(best, loops=loops, nontemporal=nontemporal)


def _replaced(schedule: NestSchedule, loops: dict[Loop, Loop]) -> NestSchedule:
    return replace(schedule, loops=tuple(loops.get(loop, loop) for loop in schedule.loops))


def _with_task_size(loop: Loop, size: int) -> Loop:
    return replace(loop, task_size=min(round_up(size, loop.step), loop.extent))
