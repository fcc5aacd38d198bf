"""Telling rounding from bugs.

The module is evaluated in f64, to see which side is nearer to the exact result. Then it is evaluated a few times in
its own precision with random rounding (Monte Carlo arithmetic), which shows how far rounding can move each element.
A rare event, such as the flip of an `argmax`, escapes so few samples. So while an element is unexplained, more are
drawn, with larger errors.

A `convert` that loses digits still rounds in the f64 run. After four random runs, rounding explains an element if both
sides are within eight times their spread of the f64 result, or equal one of them. Up to 24 further runs have errors of
f32 and f64 that are eight times as large, and a margin of two. An integer that moves in any run is explained, and so is
a float that is finite in some runs only. A run is given up after 10 s or 30 times the reference's time, whichever is
longer.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from hlo_tools.debug.differential.compare import Bounds, mismatching
from hlo_tools.debug.differential.liberties import EXACT, Liberties
from hlo_tools.debug.differential.random_rounding import RandomlyRounded, Sample, Tamed, Widened
from hlo_tools.debug.differential.widen import wide_type, widened
from hlo_tools.debug.execution.devices import Devices, outfed
from hlo_tools.debug.execution.interpreting import deadline
from hlo_tools.errors import HloError
from hlo_tools.interpreter.evaluator import Evaluator
from hlo_tools.interpreter.numbers import convert, element_type, widest
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Array
from hlo_tools.runtime.feeds import Feeds

Outputs = dict[str, list[Array]]  # "results" and "outfeeds"

_SAMPLES, _AMPLIFIED_SAMPLES = 4, 24
_MARGIN = 8  # so few samples may all fall short of the spread, and a math function may be off by some ulps
_AMPLIFICATION, _AMPLIFIED_MARGIN = 8, 2
_STAND_INS = (-200.0, 200.0)  # which f8 can hold


@dataclass(frozen=True)
class Rounding:
    """What wider precision says of the elements that mismatch in one array. Each figure is the largest among them."""

    test_error: float  # the distance from the wide result
    expected_error: float
    spread: float  # how far random rounding deviates from the wide result
    unexplained: int  # the elements at which a side is further off than rounding accounts for
    overflows: bool  # the module's own types give NaN or an infinity where f64 does not
    is_wider: bool  # False for a module that is in f64 already
    blown_up_at: str | None = None  # where fake arguments blow up, if all that is unexplained depends on that

    @property
    def nearer(self) -> str | None:
        if self.test_error == self.expected_error:
            return None
        return "test" if self.test_error < self.expected_error else "expected"

    @property
    def is_suspect(self) -> bool:
        return bool(self.unexplained) and not self.blown_up_at


class Sampler(Protocol):
    """Runs a module on one set of arguments. It raises HloError if it cannot, or if a run takes too long."""

    is_wider: bool

    def centre(self) -> Outputs:
        """The best estimate of the exact outputs."""

    def draw(self, sample: Sample) -> Outputs: ...


class _InterpretedSampler:
    def __init__(
        self, devices: Devices, arguments: Sequence[Array], feeds: Callable[[], Feeds], seconds: float
    ) -> None:
        self._devices = devices.expanded()  # so that the arithmetic inside library calls is widened and perturbed too
        self._widened = widened(self._devices.module)
        self._arguments = [convert(x, wide_type(element_type(x))) for x in arguments]
        self._feeds, self._seconds = feeds, seconds
        self.is_wider = any(new.shape.nbytes != old.shape.nbytes for new, old in self._widened[1].items())

    def centre(self) -> Outputs:
        return self._outputs(self._devices.program(self._widened[0]))

    def draw(self, sample: Sample) -> Outputs:
        form = self._with_excess if sample.keeps_excess else self._widened
        return self._outputs(RandomlyRounded(form, self._devices.steps(form[0]), sample))

    def tamed(self, sample: Sample, stand_in: float) -> tuple[list[Instruction], Outputs | None]:
        """What blows up first, if anything, and the outputs without it. A loop may then never end."""
        program = Tamed(self._widened, self._devices.steps(self._widened[0]), sample, stand_in)
        try:
            outputs = self._outputs(program)
        except HloError:
            outputs = None
        return program.blown_up, outputs

    @cached_property
    def _with_excess(self) -> Widened:
        return widened(self._devices.module, excess_precision=True)

    def _outputs(self, program: Evaluator) -> Outputs:
        watch, devices = deadline(self._seconds), self._devices
        runs = devices.owners(
            devices.interpret(
                self._arguments, self._feeds(), lambda x, own, device: (program.run(x, own, watch, device), own)
            )
        )
        outfeeds = [leaf for _, own in runs for leaf in outfed(own)]
        return {"results": devices.stacked([results for results, _ in runs]), "outfeeds": outfeeds}


class RoundingStudy:
    """The wide and the randomly rounded outputs of a module for one set of arguments.

    It raises HloError if the module cannot run, or if one of the first runs takes over `seconds`: in another precision,
    a loop may never end. No further run starts once they have taken that long together. With `are_fake`, it also looks
    for where the arguments blow up. `sampler` stands in for the interpreter.
    """

    def __init__(
        self,
        devices: Devices,
        arguments: Sequence[Array],
        feeds: Callable[[], Feeds],
        seconds: float,
        liberties: Liberties = EXACT,
        *,
        are_fake: bool = False,
        sampler: Sampler | None = None,
    ) -> None:
        self._sampler = sampler or _InterpretedSampler(devices, arguments, feeds, seconds)
        self._liberties, self._are_fake = liberties, are_fake
        self.seconds_left = seconds  # for further samples
        self._wide = self._sampler.centre()
        self._samples = [self._sampler.draw(Sample(seed, liberties=liberties)) for seed in range(_SAMPLES)]
        self._amplified: list[Outputs] = []
        self._seeds = iter(range(_SAMPLES, _SAMPLES + _AMPLIFIED_SAMPLES))

    @property
    def is_thorough(self) -> bool:
        """Whether there were enough further samples to rule out a rare flip."""
        return len(self._amplified) >= _AMPLIFIED_SAMPLES // 3

    def explains(self, position: int, test: Array, expected: Array, bounds: Bounds) -> bool:
        """Whether rounding accounts for how two arrays differ. The positions of outfeeds follow those of results."""
        count = len(self._wide["results"])
        of, within = ("results", position) if position < count else ("outfeeds", position - count)
        rounding = self.assess(of, within, test, expected, bounds)
        return rounding is not None and not rounding.is_suspect

    def assess(self, of: str, position: int, test: Array, expected: Array, bounds: Bounds) -> Rounding | None:
        """None if the arrays have no common shape. `of` is "results" or "outfeeds"."""
        where = mismatching(test, expected, bounds)

        def elements(run: Outputs | None) -> Array | None:
            found = run[of][position : position + 1] if run else []
            return found[0].reshape(-1)[where] if found and found[0].shape == test.shape else None

        first = [x for x in map(elements, (self._wide, *self._samples)) if x is not None]
        if len(first) <= _SAMPLES:
            return None
        wide, *samples = first
        with np.errstate(all="ignore"):
            reach = _Reach(wide, [test.reshape(-1)[where], expected.reshape(-1)[where]])
            reach.extend(samples, _MARGIN)
            more = (x for x in map(elements, self._amplified_samples()) if x is not None)
            while reach.unexplained.any() and (sample := next(more, None)) is not None:
                reach.extend([sample], _AMPLIFIED_MARGIN)
            unexplained, blown_up_at = reach.unexplained, None
            if self._are_fake and unexplained.any():
                blown_up_at = self._blown_up_at(elements, unexplained)
        test_error, expected_error = (float(x.max()) for x in reach.errors)
        count, is_wider = int(unexplained.sum()), self._sampler.is_wider
        return Rounding(test_error, expected_error, reach.spread, count, reach.overflows, is_wider, blown_up_at)

    def _amplified_samples(self) -> Iterator[Outputs]:
        yield from list(self._amplified)
        while self.seconds_left > 0 and (seed := next(self._seeds, None)) is not None:
            start, drawn = time.monotonic(), []
            with contextlib.suppress(HloError):
                drawn.append(self._sampler.draw(Sample(seed, _AMPLIFICATION, self._liberties)))
            self.seconds_left -= time.monotonic() - start
            self._amplified += drawn
            yield from drawn

    def _blown_up_at(self, elements: Callable[[Outputs | None], Array | None], unexplained: Array) -> str | None:
        """An element depends on a blow-up if it changes when that is tamed, and all else rounds as before."""
        wild, depends = elements(self._samples[0]), np.zeros_like(unexplained)
        assert wild is not None
        for first, outputs in self._tamed:
            if not first:
                return None
            tame = elements(outputs)
            depends |= True if tame is None else _distance(tame, wild) != 0
            if depends[unexplained].all():
                return first[0].name
        return None

    @cached_property
    def _tamed(self) -> list[tuple[list[Instruction], Outputs | None]]:
        assert isinstance(self._sampler, _InterpretedSampler)
        return [self._sampler.tamed(Sample(0, liberties=self._liberties), x) for x in _STAND_INS]


class _Reach:
    """How far the samples have moved some elements from their wide values, and whether that reaches each side."""

    def __init__(self, wide: Array, sides: list[Array]) -> None:
        self._wide, self._sides, self._type = wide, sides, element_type(sides[0])
        self.errors = [_distance(side, wide) for side in sides]
        self._explained = [np.zeros(len(wide), bool) for _ in sides]
        self._deviations = np.zeros(len(wide))
        self._was_finite, self._was_not = np.zeros(len(wide), bool), np.zeros(len(wide), bool)

    @property
    def unexplained(self) -> Array:
        return np.asarray(~np.all(self._explained, axis=0))

    @property
    def spread(self) -> float:
        return float(self._deviations.max())

    @property
    def overflows(self) -> bool:
        return bool((_is_finite(self._wide) & self._was_not).any())

    def extend(self, samples: list[Array], margin: float) -> None:
        samples = [convert(x, self._type) for x in samples]
        deviations = np.nan_to_num([_distance(x, self._wide) for x in samples], posinf=0).max(axis=0)
        self._deviations = np.maximum(self._deviations, deviations)
        finite, is_wide_finite = np.array([_is_finite(x) for x in samples]), _is_finite(self._wide)
        self._was_finite |= finite.any(axis=0)
        self._was_not |= ~finite.all(axis=0)
        if self._type.is_inexact:
            # An element may deviate little in every sample by chance, so it is also allowed the median deviation.
            reach = np.where(is_wide_finite, margin * np.maximum(deviations, np.median(deviations)), np.inf)
        else:  # between indices or random bits, distance means nothing
            reach = np.where(deviations, np.inf, 0)
        for side, error, explained in zip(self._sides, self.errors, self._explained, strict=True):
            # To avoid an overflow that every rounding has takes a rewrite.
            explained |= (error <= reach) & _is_finite(side) & self._was_finite
            explained |= self._was_finite & self._was_not  # next to a singularity, no value is out of reach
            explained |= np.any([_distance(side, x) == 0 for x in samples], axis=0)


def _is_finite(x: Array) -> Array:
    return np.asarray(np.isfinite(widest(x)))


def _distance(x: Array, y: Array) -> Array:
    """0 between two NaNs or equal infinities, and infinite between either and anything else."""
    if not element_type(x).is_inexact:
        return np.asarray(np.maximum(np.abs(widest(x) - widest(y)), x != y))  # f64 merges large integers
    x, y = widest(x), widest(y)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))
