"""Applying a sort's schedule."""

from __future__ import annotations

from hlo_tools.analysis.orders import keys_of
from hlo_tools.backend.cpu.sort.by_comparator import sort_by_comparator
from hlo_tools.backend.cpu.sort.by_keys import sort_by_keys
from hlo_tools.backend.cpu.sort.network import fits_network, sort_by_network
from hlo_tools.backend.cpu.sort.schedule import SortSchedule
from hlo_tools.backend.cpu.tasks import MAX_LANES
from hlo_tools.backend.emit.fusion.sorting import MAX_LENGTH, SortRows
from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.schedules import require, require_range
from hlo_tools.ir.graph import Computation, Instruction


def emit_sort(kernel: Kernel, body: Computation, hero: Instruction, schedule: SortSchedule) -> None:
    if hero.operands[0].array.size == 0:
        return
    rows = SortRows(body, hero, *hero.op.dimensions)
    keys = list(keys_of(hero.op.to_apply) or ())
    if schedule.algorithm == "merge":
        is_plain = (schedule.slice_sorts, schedule.segments, schedule.lanes) == ((), 1, 1)
        require(is_plain, "a merge sort has no slice_sorts, 1 segment and 1 lane")
        sort_by_comparator(kernel, rows, schedule.task_size)
    elif schedule.algorithm == "network":
        require(fits_network(keys, rows.length), "a network takes one key of up to 16 bits, and 65,536 elements")
        require((schedule.slice_sorts, schedule.segments) == ((), 1), "a network has no slice_sorts and 1 segment")
        require_range("lanes", schedule.lanes, 1, min(rows.length, MAX_LANES))
        sort_by_network(kernel, rows, keys[0], schedule.lanes, schedule.task_size)
    else:
        require(keys and rows.length <= MAX_LENGTH, "the algorithm must be merge, for this comparator and length")
        sort_by_keys(kernel, rows, keys, schedule)
