"""Sorting. Every method finds the order of a row's positions, and then reads the operands once in that order."""

from __future__ import annotations

from hlo_tools.analysis.orders import keys_of
from hlo_tools.backend.cpu.sort.by_comparator import sort_by_comparator
from hlo_tools.backend.cpu.sort.by_keys import sort_by_keys
from hlo_tools.backend.emit.fusion.sorting import MAX_LENGTH, SortRows
from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.ir.graph import Computation, Instruction


def emit_sort(kernel: Kernel, body: Computation, hero: Instruction) -> None:
    if hero.operands[0].array.size == 0:
        return
    rows, keys = SortRows(body, hero, *hero.op.dimensions), keys_of(hero.op.to_apply)
    if keys is None or rows.length > MAX_LENGTH:
        sort_by_comparator(kernel, rows)
    else:
        sort_by_keys(kernel, rows, keys)
