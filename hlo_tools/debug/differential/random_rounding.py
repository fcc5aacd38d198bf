"""Monte Carlo arithmetic on the interpreter: a widened module, with each inexact operation rounded at random."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hlo_tools.debug.differential.liberties import (
    EXACT,
    Liberties,
    decomposition,
    epsilon,
    is_arithmetic,
    least_normal,
    sums,
    working_type,
)
from hlo_tools.interpreter.evaluator import Evaluator
from hlo_tools.interpreter.numbers import convert, element_type, is_narrow, make_complex, widen, widest
from hlo_tools.interpreter.rules import Prepare, PreparedRule, Run, Value, flatten, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.types import F32, F64, Array, ElementType

Widened = tuple[Computation, dict[Instruction, Instruction]]

_READ_FLOATS = (ops.Compare, ops.Convert, ops.Sign, ops.Ceil, ops.Floor, ops.Maximum, ops.Minimum, ops.Remainder)
_HUGE = 1e19  # its square overflows f32


class Sample(NamedTuple):
    """One way to round."""

    seed: int
    amplification: float = 1.0  # of the errors of f32 and f64. Above 1, all that is left open varies too.
    liberties: Liberties = EXACT

    @property
    def is_amplified(self) -> bool:
        return self.amplification > 1

    @property
    def breaks_ties(self) -> bool:
        """Equal values in different places may be summed in different orders."""
        return self.is_amplified and self.seed % 3 > 0

    @property
    def flushes(self) -> bool:
        return self.is_amplified and self.liberties.is_xla and self.seed % 2 == 0

    @property
    def keeps_excess(self) -> bool:
        return self.is_amplified and self.liberties.is_xla and self.seed % 4 < 2

    def error(self, type: ElementType) -> float:
        """Narrow floats are computed in f32 and rounded once, so their error needs no amplifying."""
        return max(epsilon(type), self.amplification * epsilon(working_type(type)))

    def term_error(self, instr: Instruction) -> float:
        own = EXACT.term_error(instr) * self.amplification
        return max(own, self.liberties.term_error(instr) * self.is_amplified, self.liberties.operand_error(instr))


class RandomlyRounded(Evaluator):
    """Runs a widened computation as a platform might that rounds to the original types in a way of its own."""

    def __init__(self, widened: Widened, steps: Prepare, sample: Sample) -> None:
        entry, self._originals = widened
        self._sample = sample
        self._random = np.random.default_rng(sample.seed)
        super().__init__(entry, steps)

    def _step(self, instr: Instruction) -> PreparedRule:
        step, original = super()._step(instr), self._originals.get(instr)
        if original is None:
            return step
        if rounds := is_arithmetic(original) or sums(original):
            step = self._rounding(step, instr, original)
        if self._sample.flushes and (rounds or isinstance(original.op, _READ_FLOATS)):
            step = _flushing(step, original)
        return step

    def _rounding(self, step: PreparedRule, instr: Instruction, original: Instruction) -> PreparedRule:
        sample = self._sample
        types = [leaf.type for leaf in original.shape.arrays()]
        if sample.keeps_excess:
            types = [F32 if x.is_float and is_narrow(x) else x for x in types]
        term_error = sample.term_error(original) if sums(original) else 0.0
        routine = decomposition(original) if sample.is_amplified else None
        is_approximate = sample.is_amplified and sample.liberties.approximates(original)

        def rounded(run: Run, *operands: Value) -> Value:
            if routine:
                operands = (self._blurred(operands[0], term_error), *operands[1:])
            elif term_error:  # a sum in any order is the exact sum of slightly different terms
                is_exact = _never if is_approximate else _is_small_and_whole
                operands = tuple(self._perturbed_operand(x, term_error, is_exact) for x in operands)
            results = list(map(np.asarray, flatten(step(run, *operands))))
            if routine:
                results = self._with_other_signs(routine, results)
            pairs = zip(results, types, strict=True)
            return unflatten(instr.shape, (self._rounded(x, type, is_approximate) for x, type in pairs))

        return rounded

    def _rounded(self, x: Array, type: ElementType, is_approximate: bool) -> Array:
        if not type.is_inexact:
            return x
        held = F32 if type.real is F64 else type.real  # with nothing wider, only a short value is known to be exact

        def is_exact(part: Array) -> Array:
            return _never(part) if is_approximate else np.asarray(widest(convert(part, held)) == part)

        return widest(convert(self._perturbed(x, self._sample.error(type), is_exact), type))

    def _perturbed_operand(self, x: Value, error: float, is_exact: Callable[[Array], Array]) -> Value:
        if not isinstance(x, np.ndarray) or not element_type(x).is_inexact:
            return x
        return self._perturbed(x, error, is_exact)

    def _perturbed(self, x: Array, error: float, is_exact: Callable[[Array], Array]) -> Array:
        """Each element is off by up to `error` of itself."""
        if x.dtype.kind == "c":
            return make_complex(self._perturbed(x.real, error, is_exact), self._perturbed(x.imag, error, is_exact))
        return np.where(is_exact(x), x, x * (1 + error * self._noise(x)))

    def _noise(self, x: Array) -> Array:
        """From -1 to 1. If it is a hash of the value, ties stay ties."""
        if self._sample.breaks_ties:
            return np.asarray(self._random.uniform(-1, 1, x.shape))
        mixed = np.asarray(np.abs(x)).view(np.uint64) + np.uint64(self._sample.seed + 1) * np.uint64(0x9E3779B97F4A7C15)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64
            mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(factor)
        return np.asarray(mixed * 2.0**-63 - 1)

    def _blurred(self, matrices: Value, error: float) -> Array:
        """A decomposition's backward error is relative to the norm. It splits equal eigenvalues."""
        a = np.asarray(matrices)
        norms = np.abs(a).max(axis=(-2, -1), keepdims=True, initial=0)
        return np.asarray(a + error * norms * self._random.uniform(-1, 1, a.shape))

    def _with_other_signs(self, routine: str, results: list[Array]) -> list[Array]:
        def signs(vectors: Array, count: int) -> Array:
            turns = self._random.random((*vectors.shape[:-2], 1, count))
            return np.exp(2j * np.pi * turns) if vectors.dtype.kind == "c" else np.where(turns < 0.5, -1.0, 1.0)

        if routine in ("gesdd", "gesvd"):
            a, values, u, vt, info = results
            if min(u.ndim, vt.ndim) < a.ndim:
                return results
            both = signs(u, max(u.shape[-1], vt.shape[-2]))
            rows = both[..., : vt.shape[-2]].conj().swapaxes(-1, -2)
            return [a, values, u * both[..., : u.shape[-1]], vt * rows, info]
        rank = max(x.ndim for x in results)
        return [x * signs(x, x.shape[-1]) if x.ndim == rank else x for x in results]


class Tamed(RandomlyRounded):
    """Puts a moderate number in the place of each NaN or huge value that arithmetic makes."""

    def __init__(self, widened: Widened, steps: Prepare, sample: Sample, stand_in: float) -> None:
        self.blown_up: list[Instruction] = []  # the first that did, if any
        self._stand_in = stand_in
        super().__init__(widened, steps, sample)

    def _step(self, instr: Instruction) -> PreparedRule:
        step = super()._step(instr)
        if not (is_arithmetic(instr) or sums(instr) or isinstance(instr.op, ops.Convert | ops.Remainder)):
            return step

        def tamed(run: Run, *operands: Value) -> Value:
            inherited = max((_wildness(x).max(initial=0) for x in flatten(operands)), default=0)
            results = map(np.asarray, flatten(step(run, *operands)))
            return unflatten(instr.shape, (self._tame(instr, x, inherited) for x in results))

        return tamed

    def _tame(self, instr: Instruction, x: Array, inherited: int) -> Array:
        """What is no wilder than an operand stays: a mask of -inf is there on purpose."""
        made = _wildness(x) > inherited
        if not made.any():
            return x
        self.blown_up = self.blown_up or [instr]
        return convert(np.where(made, self._stand_in, widen(x)), element_type(x))


def _wildness(x: Array) -> Array:
    """1 for a huge value, 2 for an infinity and 3 for NaN."""
    if not element_type(x).is_inexact:
        return np.zeros((), np.int8)
    size = np.abs(widen(x))
    return np.asarray((~(size < _HUGE)).astype(np.int8) + ~np.isfinite(size) + np.isnan(size))


def _never(x: Array) -> Array:
    return np.zeros((), bool)


def _is_small_and_whole(x: Array) -> Array:
    """Counts and masks add up exactly."""
    return np.asarray((x == np.rint(x)) & (np.abs(x) <= 1024))


def _flushing(step: PreparedRule, original: Instruction) -> PreparedRule:
    """Subnormal operands and results count as zeros. Those of f16 do not, since it is computed in f32."""
    types = [x.type for y in (original, *original.operands) for x in y.shape.arrays() if x.type.is_inexact]
    if not types:
        return step
    least = max(map(least_normal, types))
    return lambda run, *operands: flushed(step(run, *(flushed(x, least) for x in operands)), least)


def flushed(x: Value, least: float) -> Value:
    if isinstance(x, tuple):
        return tuple(flushed(part, least) for part in x)
    x = np.asarray(x)
    return np.where(np.abs(x) < least, x * 0, x) if element_type(x).is_inexact else x
