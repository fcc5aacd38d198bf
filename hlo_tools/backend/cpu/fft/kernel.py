"""Putting the steps of an FFT into phases, and finding memory for the arrays between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hlo_tools.backend.cpu.fft.plan import plan
from hlo_tools.backend.cpu.fft.schedule import AxisSchedule, FftSchedule, axes_of
from hlo_tools.backend.cpu.fft.steps import Partition, Step, Work
from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import require
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FftType
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

Place = Callable[[PhaseBuilder], Value]  # gives the address of an array
_SOURCE, _RESULT, _TEMPORARIES = 0, 1, (2, 3)  # the numbers of the arrays that a dimension's steps use


def emit_fft(kernel: Kernel, body: Computation, hero: Instruction, schedule: FftSchedule) -> None:
    """Dimensions after the first are transformed in place, but IRFFT's complex ones do not fit in its result."""
    (operand,), axes, real = hero.operands, axes_of(hero), stored_type(hero.array.type)
    assert isinstance(operand.op, ops.Parameter)
    require(len(schedule.axes) == len(axes), f"axes must have {len(axes)} items, but has {len(schedule.axes)}")
    lanes = kernel.target.lanes(real.bits // 4)
    source: Place = partial(PhaseBuilder.operand, number=operand.op.number)
    result: Place = partial(PhaseBuilder.result, number=0)
    between = _workspace(kernel, operand.shape.nbytes) if hero.op.fft_type is FftType.IRFFT and axes[1:] else result
    for number, (axis, chosen) in enumerate(zip(axes, schedule.axes, strict=True), 1):
        steps, to = plan(axis, chosen, real, lanes), result if number == len(axes) else between
        emit = _emit_fused if chosen.fused and len(steps) > 1 else _emit_phases
        emit(kernel, _route(steps, source is to), [source, to], Partition(axis.outer, chosen.chunk, lanes), chosen)
        source = to


def _workspace(kernel: Kernel, nbytes: int) -> Place:
    return partial(PhaseBuilder.workspace, offset=kernel.reserve_workspace(nbytes))


def _route(steps: Sequence[Step], is_in_place: bool) -> list[tuple[Step, int, int]]:
    """Each step, with the arrays that it reads and writes."""
    arrays = [_RESULT]
    for step in reversed(steps[1:]):
        stays = step.works_in_place and not (is_in_place and arrays[-1] == _RESULT)
        arrays.append(arrays[-1] if stays else _TEMPORARIES[arrays[-1] == _TEMPORARIES[0]])
    return list(zip(steps, [_SOURCE, *arrays[:0:-1]], arrays[::-1], strict=True))


def _temporary_bytes(route: Sequence[tuple[Step, int, int]]) -> list[int]:
    """For each outer index."""
    return [max((step.nbytes[1] for step, _, to in route if to == array), default=0) for array in _TEMPORARIES]


def _emit_phases(
    kernel: Kernel, route: Sequence[tuple[Step, int, int]], ends: list[Place], chunks: Partition, schedule: AxisSchedule
) -> None:
    places = [*ends, *(_workspace(kernel, nbytes * chunks.total) for nbytes in _temporary_bytes(route))]
    for step, source, to in route:
        with _phase(kernel, chunks.parts * step.parts, schedule.tasks) as (b, item):
            chunk = b.op("udiv", item, step.parts) if chunks.parts > 1 else b.index(0)
            start, count = chunks.part(b, chunk)
            pointers = [b.offset(places[x](b), start * n) for x, n in zip((source, to), step.nbytes, strict=True)]
            step.emit(Work(b, pointers[0], pointers[1], count, item - chunk * step.parts, places[source] is places[to]))


def _emit_fused(
    kernel: Kernel, route: Sequence[tuple[Step, int, int]], ends: list[Place], chunks: Partition, schedule: AxisSchedule
) -> None:
    with _phase(kernel, chunks.parts, schedule.tasks) as (b, chunk):
        start, count = chunks.part(b, chunk)
        strides = route[0][0].nbytes[0], route[-1][0].nbytes[1]
        pointers = [b.offset(place(b), start * stride) for place, stride in zip(ends, strides, strict=True)]
        pointers += [b.scratch(nbytes * count.most) for nbytes in _temporary_bytes(route)]
        for step, source, to in route:
            with b.reused_scratch(), b.loop(0, step.parts) as part:
                step.emit(Work(b, pointers[source], pointers[to], count, part, source == to))


@contextmanager
def _phase(kernel: Kernel, items: int, tasks: int) -> Iterator[tuple[PhaseBuilder, Value]]:
    """A phase of at most that many tasks, and in it the loop over the work items of one."""
    b, size = PhaseBuilder(kernel), ceil_div(items, tasks)
    start = b.task * size if size < items else b.index(0)
    with b.loop(start, b.op("smin", start + size, items)) as item:
        yield b, item
    b.add_phase(ceil_div(items, size))
