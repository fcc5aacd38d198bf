"""What can be chosen about a sort, and the heuristics that choose."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from hlo_tools.analysis.accesses import element_cost
from hlo_tools.analysis.orders import keys_of
from hlo_tools.backend.cpu.sort.entries import slice_bits
from hlo_tools.backend.cpu.sort.network import fits_network
from hlo_tools.backend.cpu.sort.routines import SliceSort, choose_slice_sorts
from hlo_tools.backend.cpu.tasks import TASKS_PER_CORE, choose_task_size
from hlo_tools.backend.emit.fusion.sorting import MAX_LENGTH, SortRows
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Computation, Instruction

_MERGE_COST = 20  # simple operations for each comparison, apart from the comparator's
_ELEMENT_COST = 40  # simple operations, for each slice of the key
_LEAST_SEGMENT = 32768  # elements
_USUAL_MOST_SEGMENTS = 32
_NETWORK_LENGTHS = range(32, 8193)  # a shorter row is mostly padding, and a longer one leaves the L1 cache


@dataclass(frozen=True)
class SortSchedule(Schedule):
    """A work item is one segment of one row. A merge sort has no slices, one segment and one lane."""

    kind = "sort"
    # `keys` needs a comparator that only compares keys. `network` needs one key of up to 16 bits, and has no slices.
    algorithm: Literal["merge", "keys", "network"]
    # For each 32-bit slice of the keys, the least significant first. `rank` takes up to 4,096 elements.
    slice_sorts: tuple[SliceSort, ...]
    segments: int  # into how many ranges a row is divided; if several, of at least 256 elements
    lanes: int  # how many keys are computed at a time
    task_size: int


def choose_sort(body: Computation, hero: Instruction, target: Target) -> SortSchedule:
    rows, keys = SortRows(body, hero, *hero.op.dimensions), keys_of(hero.op.to_apply)
    count, length = math.prod(rows.dims), rows.length
    if keys is None or length > MAX_LENGTH:
        cost = length * length.bit_length() * (_MERGE_COST + sum(map(element_cost, hero.op.to_apply)))
        return SortSchedule("merge", (), 1, 1, choose_task_size(count, cost, target))
    if target.has_vectors and length in _NETWORK_LENGTHS and fits_network(keys, length):
        task_size = choose_task_size(count, _ELEMENT_COST * length, target)
        return SortSchedule("network", (), 1, target.lanes(4), task_size)
    sorts = choose_slice_sorts(length, [bits for key in reversed(keys) for bits in slice_bits(key.value.array.type)])
    segments = min(max(_USUAL_MOST_SEGMENTS, target.cores), length // _LEAST_SEGMENT)
    if segments > 1 and count < TASKS_PER_CORE * target.cores:
        task_size = choose_task_size(count * segments, _ELEMENT_COST * length / segments, target)
    else:
        segments, task_size = 1, choose_task_size(count, _ELEMENT_COST * len(sorts) * length, target)
    return SortSchedule("keys", sorts, segments, min(target.lanes(4), length), task_size)
