"""The schedule of an FFT, and choosing it. The radices decide the rounding, so they depend on no cache and no cores."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from hlo_tools.backend.cpu.fft.passes import MAX_RADIX, UNROLLED_RADICES
from hlo_tools.backend.cpu.tasks import TASKS_PER_CORE, choose_task_count
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FftType
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above, power_below

_LONGEST_BATCHED = 256  # a longer row has enough columns of its own for the lanes
_LINE_BYTES, _WIDE_BYTES = 64, 256  # the bounds of a block's row, where the array is not in the cache
_SERIAL_BYTES = 200_000  # of one transform, which is then left to one core
_SPLIT_COST = 3  # of twiddling and transposing an element, where a pass of radix 4 costs 2
_CALL_COST = 24


@dataclass(frozen=True)
class AxisSchedule:
    """The transforms along one dimension. If the product of all radices is not their length, Bluestein's is used."""

    first_radices: tuple[int, ...]  # of the first half of the four-step algorithm, or none without it
    # Of the Stockham passes: 2, 4, 8 or odd up to 127. An even real transform has half its length.
    radices: tuple[int, ...]
    first_width: int  # columns in a cache block, for each half
    width: int
    # How much of the outer dimensions a work item takes. Without `first_radices`, a chunk of contiguous transforms lies
    # across the lanes.
    chunk: int
    fused: bool  # a work item takes its chunk through all steps; otherwise each step is a phase
    tasks: int  # at most, in each phase


@dataclass(frozen=True)
class FftSchedule(Schedule):
    kind = "fft"
    axes: tuple[AxisSchedule, ...]  # for each transformed dimension, in the order in which they are taken

    def summation_order(self) -> Hashable:
        return tuple((axis.first_radices, axis.radices) for axis in self.axes)


class Axis(NamedTuple):
    """Transforms along the middle dimension of an array [outer, length, inner]. Real ones have no inner dimension."""

    type: FftType
    outer: int
    length: int
    inner: int

    @property
    def complex_length(self) -> int:
        """A real transform of even length is a complex one of half the length."""
        is_halved = self.type in (FftType.RFFT, FftType.IRFFT) and self.length % 2 == 0
        return self.length // 2 if is_halved else self.length


def axes_of(fft: Instruction[ops.Fft]) -> list[Axis]:
    """In the order in which they are transformed. Complex transforms of length 1 are left out, unless all are."""
    type, lengths = fft.op.fft_type, fft.op.fft_length
    dims = (fft.operands[0] if type is FftType.IRFFT else fft).array.dims
    leading = FftType.FFT if type in (FftType.FFT, FftType.RFFT) else FftType.IFFT
    last = Axis(type, math.prod(dims[:-1]), lengths[-1], 1)
    others = [
        Axis(leading, math.prod(dims[:d]), dims[d], math.prod(dims[d + 1 :]))
        for d in reversed(range(len(dims) - len(lengths), len(dims) - 1))
        if dims[d] > 1
    ]
    if type is FftType.IRFFT:
        return [*others, last]
    return others if others and type is leading and last.length == 1 else [last, *others]


def choose_fft(body: Computation, hero: Instruction, target: Target) -> FftSchedule:
    itemsize = 2 * hero.array.type.real.itemsize
    return FftSchedule(tuple(_choose_axis(axis, itemsize, target) for axis in axes_of(hero)))


def _choose_axis(axis: Axis, itemsize: int, target: Target) -> AxisSchedule:
    lanes, length = target.lanes(itemsize), _padded_length(axis.complex_length)
    first, is_batched = _choose_split(length, axis.outer, lanes) if axis.inner == 1 else (1, False)
    nbytes = length * axis.inner * itemsize  # for each outer index
    tasks = choose_task_count(axis.outer * nbytes * (4 + length.bit_length()) / 32, target)
    chunk = max(1, target.l1_bytes // 4 // nbytes)
    if is_batched:
        chunk = max(lanes, power_below(chunk))
    elif axis.inner == first == 1:
        chunk = 1
    # Phases hand their arrays from core to core, which pays only if those are large or there are too few chunks.
    least_chunks = min(tasks, target.cores) if nbytes <= target.l2_bytes // 4 else TASKS_PER_CORE * target.cores
    fused = nbytes <= _SERIAL_BYTES or (nbytes <= target.l2_bytes and axis.outer >= least_chunks)
    second = length // first
    # The first half's twiddle factors are products of those of a block, so its width too decides the rounding.
    typical = replace(target, l1_bytes=Target.l1_bytes, l2_bytes=Target.l2_bytes)
    first_width = _choose_width(first, second, itemsize, typical) if first > 1 else 1
    width = _choose_width(second, first * axis.inner, itemsize, target)
    return AxisSchedule(_radices(first), _radices(second), first_width, width, min(chunk, axis.outer), fused, tasks)


def _choose_width(rows: int, columns: int, itemsize: int, target: Target) -> int:
    """Two blocks should fit in the L1 cache, but narrow ones read memory badly, and a whole matrix needs no copies."""
    if rows * columns * itemsize <= 2 * target.l1_bytes:
        return columns
    fitting, wide = (power_below(cache // (rows * itemsize)) for cache in (target.l1_bytes // 3, target.l2_bytes // 8))
    least = (
        min(max(wide, _LINE_BYTES // itemsize), _WIDE_BYTES // itemsize)
        if rows * columns * itemsize > target.l2_bytes // 2
        else 1
    )
    return min(max(fitting, least, target.lanes(itemsize)), columns)


def _padded_length(length: int) -> int:
    """Its own, or that of Bluestein's convolution if it has a large prime factor."""
    if math.prod(_radices(length)) == length:
        return length
    return min(odd * power_above(ceil_div(2 * length - 1, odd)) for odd in (1, 3, 5, 9))


def _radices(length: int) -> tuple[int, ...]:
    """As far as its factors are small. Powers of two come first, since they make runs of whole vectors."""
    radices = []
    for radix in (8, 4, 2, *range(3, min(length, MAX_RADIX) + 1, 2)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    if 8 in radices and 2 in radices:
        radices = [4, 4, *(radix for radix in radices[1:] if radix != 2)]
    return tuple(radices)


def _choose_split(length: int, count: int, lanes: int) -> tuple[int, bool]:
    """Where vectors lie in `count` contiguous transforms.

    It gives the length of the four-step algorithm's first half, or else 1 and whether they lie across the batch.
    """
    if count >= lanes and length <= _LONGEST_BATCHED:
        return 1, True
    divisors = {1}
    for radix in _radices(length):
        divisors |= {divisor * math.gcd(radix, part) for divisor in divisors for part in (2, 4, radix)}
    bound = max(_LONGEST_BATCHED, 2 * math.isqrt(length))  # a block is as long as either half
    halves = sorted(divisors - {1, length}, key=lambda first: (max(first, length // first), first))
    balanced = [first for first in halves if max(first, length // first) <= bound] or halves[:1]
    costs = {(first, False): _split_cost(first, length // first, lanes) for first in balanced}
    if length <= _LONGEST_BATCHED or not costs:
        costs[1, False] = _cost(length, 1, lanes)
    if count > 1 and length <= _LONGEST_BATCHED:
        costs[1, True] = (_cost(length, count, lanes) + _SPLIT_COST * length * count / power_below(count)) / count
    return min(costs, key=costs.__getitem__)


def _split_cost(first: int, second: int, lanes: int) -> float:
    moves = _SPLIT_COST * first * second / min(lanes, power_below(min(first, second))) + 2 * _CALL_COST
    return _cost(first, second, lanes) + _cost(second, first, lanes) + moves


def _cost(length: int, run: int, lanes: int) -> float:
    """Of the passes on `run` adjacent columns, roughly in cycles."""
    total = 0.0
    for radix in _radices(length):
        each = 1 + math.log2(radix) / 2 if radix in UNROLLED_RADICES else 3 + radix / 3
        total += _CALL_COST + each * length * ceil_div(run, min(lanes, power_below(run)))
        length, run = length // radix, run * radix
    return total
