"""A concatenate of many arrays that are in memory, as a loop over a table. Its code does not grow with their number."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from hlo_tools.analysis.fusions import is_wide_concatenate
from hlo_tools.backend.cpu.tasks import ParallelLoop, choose_task_size
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import I64
from hlo_tools.backend.schedules import Schedule, require
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation

_BYTES_PER_OPERATION = 16


@dataclass(frozen=True)
class ConcatenateSchedule(Schedule):
    """A work item is one operand.

    It is for 32 or more operands that are in memory, which it copies by a table.
    """

    kind = "concatenate"
    task_size: int


def only_concatenates(body: Computation) -> bool:
    return is_wide_concatenate(body.root) and all(isinstance(x.op, ops.Parameter) for x in body.root.operands)


def choose_concatenate(body: Computation, target: Target) -> ConcatenateSchedule:
    count = len(body.root.operands)
    return ConcatenateSchedule(choose_task_size(count, body.root.shape.nbytes / count / _BYTES_PER_OPERATION, target))


def emit_concatenate(kernel: Kernel, body: Computation, schedule: ConcatenateSchedule) -> None:
    """The result is seen as rows, of which each operand fills a part."""
    require(only_concatenates(body), "it must be a concatenate of many operands, and nothing else")
    root, b = body.root, PhaseBuilder(kernel)
    rows, items = (
        math.prod(root.array.dims[: root.op.dimensions[0]]),
        ParallelLoop([len(root.operands)], schedule.task_size),
    )
    widths = [x.array.size // rows * root.array.type.itemsize for x in root.operands]
    entries = zip((x.op.number for x in root.operands), itertools.accumulate([0, *widths]), widths, strict=False)
    table, result = b.table(np.array(list(entries), np.int64).tobytes()), b.result(0)
    first = b.task * items.task_size
    with b.loop(first, b.op("smin", first + items.task_size, items.count)) as item:
        number, start, width = (b.load(b.offset(table, item * 3 + field, I64), I64) for field in range(3))
        source = b.buffer_at(number)
        with b.loop(0, rows) as row:
            b.copy(b.offset(result, row * sum(widths) + start), b.offset(source, row * width), width)
    b.add_phase(items.tasks)
