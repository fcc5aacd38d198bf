"""The steps that transform one dimension, by its schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hlo_tools.backend.cpu.fft import steps, tables
from hlo_tools.backend.cpu.fft.passes import MAX_RADIX, UNROLLED_RADICES
from hlo_tools.backend.cpu.fft.schedule import Axis, AxisSchedule
from hlo_tools.backend.cpu.fft.steps import Step
from hlo_tools.backend.cpu.tasks import MAX_TASKS
from hlo_tools.backend.loop_ir.nodes import Type
from hlo_tools.backend.schedules import require, require_range
from hlo_tools.ir.attributes import FftType


def plan(axis: Axis, schedule: AxisSchedule, real: Type, lanes: int) -> list[Step]:
    planner = _Planner(axis, schedule, (real, lanes))
    planner.check()
    return planner.steps()


@dataclass
class _Planner:
    axis: Axis
    schedule: AxisSchedule
    vector: tuple[Type, int]

    @property
    def padded(self) -> int:
        return math.prod(self.schedule.first_radices + self.schedule.radices)

    def check(self) -> None:
        axis, schedule, length = self.axis, self.schedule, self.axis.complex_length
        for radix in schedule.first_radices + schedule.radices:
            is_known = radix in UNROLLED_RADICES or radix in range(3, MAX_RADIX + 1, 2)
            require(is_known, f"a radix must be 2, 4, 8 or an odd number from 3 to {MAX_RADIX}, but is {radix}")
        require(
            self.padded == length or 2 * length - 1 <= self.padded <= 8 * length,
            f"the product of the radices must be {length}, or from {2 * length - 1} to {8 * length}",
        )
        require(axis.inner == 1 or not schedule.first_radices, "only a contiguous dimension can have first_radices")
        first = math.prod(schedule.first_radices)
        require_range("first_width", schedule.first_width, 1, self.padded // first)
        require_range("width", schedule.width, 1, first * axis.inner)
        require_range("chunk", schedule.chunk, 1, axis.outer)
        require_range("tasks", schedule.tasks, 1, MAX_TASKS)

    def steps(self) -> list[Step]:
        vector, length = self.vector, self.axis.length
        half, is_even = length // 2, length % 2 == 0
        match self.axis.type:
            case FftType.FFT:
                return self._complex(-1, 1)
            case FftType.IFFT:
                return self._complex(1, 1 / length)
            case FftType.RFFT if is_even:
                return [*self._complex(-1, 1), steps.Untangle(*vector, half, -1)]
            case FftType.IRFFT if is_even:
                return [steps.Untangle(*vector, half, 1), *self._complex(1, 1 / length)]
            case FftType.RFFT:
                widen = steps.Convert(*vector, length, length, "from_real")
                return [widen, *self._complex(-1, 1), steps.HalfSpectrum(*vector, length, half + 1, 1)]
        # A coefficient and its missing conjugate add up to twice the real part of its term. The mean has no partner.
        narrow = steps.Convert(*vector, length, length, "to_real")
        return [steps.HalfSpectrum(*vector, half + 1, length, 0.5), *self._complex(1, 2 / length), narrow]

    def _complex(self, sign: int, scale: float) -> list[Step]:
        vector, length, padded, inner = self.vector, self.axis.complex_length, self.padded, self.axis.inner
        if padded == length:
            return self._factored(sign, scale)
        chirp = tables.chirp(length, sign)
        if inner > 1:
            return [steps.ChirpColumns(*vector, self.schedule.radices, -1, scale, inner, self.schedule.width, chirp)]
        return [
            steps.Multiply(*vector, length, padded, chirp),
            *self._factored(-1, 1),
            steps.Multiply(*vector, padded, padded, tables.chirp_spectrum(chirp, padded)),
            *self._factored(1, 1),
            steps.Multiply(*vector, padded, length, chirp * scale),
        ]

    def _factored(self, sign: int, scale: float) -> list[Step]:
        vector, first, radices, width = (
            self.vector,
            self.schedule.first_radices,
            self.schedule.radices,
            self.schedule.width,
        )
        if first:
            return [
                steps.TwiddledColumns(*vector, first, sign, scale, math.prod(radices), self.schedule.first_width),
                steps.Columns(*vector, radices, sign, 1, math.prod(first), width),
            ]
        if self.axis.inner == 1 and self.schedule.chunk > 1:
            return [steps.Rows(*vector, radices, sign, scale)]
        return [steps.Columns(*vector, radices, sign, scale, self.axis.inner, width)]
