"""One pass of a Stockham FFT, by decimation in frequency. The routines know no length and no direction.

A pass reads [radix, groups, run] and writes [groups, radix, run]. It takes a DFT along the radix, and multiplies
each group but the first by twiddle factors. A run is contiguous and shares its factors, so vectors lie along it.
`tables.pass_table` gives what the routines read.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlo_tools.backend.cpu.fft.tables import roots_of_unity
from hlo_tools.backend.cpu.fft.vectors import ComplexVector, covering_loop, strided, swapped
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Function, Value
from hlo_tools.backend.target import Target

UNROLLED_RADICES = (2, 3, 4, 5, 7, 8)
MAX_RADIX = 127  # a DFT takes quadratic time, and beyond this Bluestein's algorithm is quicker
_HARMONICS = 3  # that `odd_pass` sums at a time, so that the additions do not wait for each other

Twiddle = tuple[Value, Value]  # of w: (re w, re w) and (-im w, im w) in every lane


def unrolled_pass(target: Target, vector: ComplexVector, radix: int) -> Function:
    b = LoopBuilder(target, (PTR, PTR, PTR, I64, I64))
    source, to, table, groups, run_bytes = b.parameters
    butterflies = _Butterflies(b, vector.broadcast(b, table))
    with b.loop(0, groups) as group:
        factors = b.offset(table, group * ((radix - 1) * 2 * vector.itemsize))
        twiddles = [_twiddle(b, vector, factors, k) for k in range(radix - 1)]
        with covering_loop(b, 0, run_bytes, vector.nbytes) as at:
            inputs = strided(b, b.offset(b.offset(source, group * run_bytes), at), groups * run_bytes, radix)
            total, *others = butterflies.dft([b.load(pointer, vector.type) for pointer in inputs])
            outputs = strided(b, b.offset(b.offset(to, group * run_bytes * radix), at), run_bytes, radix)
            for pointer, y in zip(outputs, [total, *_twiddled(b, group, others, twiddles)], strict=True):
                b.store(pointer, y)
    return b.finish()


def odd_pass(target: Target, vector: ComplexVector) -> Function:
    """For any odd radix from 7 on. `spare` has room for a vector for each of its elements."""
    b = LoopBuilder(target, (PTR, PTR, PTR, I64, I64, I64, PTR, PTR))
    source, to, table, groups, run_bytes, radix, roots, spare = b.parameters
    butterflies, half = _Butterflies(b, vector.broadcast(b, table)), b.op("lshr", radix, 1)
    with b.loop(0, groups) as group, covering_loop(b, 0, run_bytes, vector.nbytes) as at:
        inputs = b.offset(b.offset(source, group * run_bytes), at)
        outputs = b.offset(b.offset(to, group * run_bytes * radix), at)
        factors = b.offset(table, (group * (radix - 1) - 1) * (2 * vector.itemsize))
        first = b.load(inputs, vector.type)
        b.store(outputs, first + _fold(b, vector, inputs, groups * run_bytes, radix, spare))
        with covering_loop(b, 0, half, _HARMONICS) as start:
            sums = _harmonic_sums(b, vector, spare, half, b.offset(roots, start * vector.itemsize))
            places = [k for n in range(1, _HARMONICS + 1) for k in (start + n, radix - start - n)]
            values = [y for n in range(0, len(sums), 2) for y in butterflies.turned(first + sums[n], sums[n + 1])]
            twiddles = [_twiddle(b, vector, b.offset(factors, k * (2 * vector.itemsize)), 0) for k in places]
            for k, y in zip(places, _twiddled(b, group, values, twiddles), strict=True):
                b.store(b.offset(outputs, k * run_bytes), y)
    return b.finish()


def _fold(b: LoopBuilder, vector: ComplexVector, inputs: Value, stride: Value, radix: Value, pairs: Value) -> Value:
    """Store the sum and the difference of the elements j and radix - j, from j = 1 on. Gives the sum of the sums."""

    def pair(j: Value, total: Sequence[Value]) -> list[Value]:
        x, y = (b.load(b.offset(inputs, n * stride), vector.type) for n in (j + 1, radix - 1 - j))
        place = b.offset(pairs, j * (2 * vector.nbytes))
        b.store(place, x + y)
        b.store(b.offset(place, vector.nbytes), x - y)
        return [total[0] + (x + y)]

    return b.for_loop(0, b.op("lshr", radix, 1), 1, [b.constant(vector.type, -0.0)], pair)[0]


def _harmonic_sums(b: LoopBuilder, vector: ComplexVector, pairs: Value, half: Value, roots: Value) -> Sequence[Value]:
    """For each harmonic in turn: the sums times cosines, and the differences times sines."""

    def add_pair(j: Value, sums: Sequence[Value]) -> list[Value]:
        pair, row = b.offset(pairs, j * (2 * vector.nbytes)), b.offset(roots, j * (half * vector.itemsize))
        parts = [b.load(b.offset(pair, n * vector.nbytes), vector.type) for n in (0, 1)]
        return [b.fma(parts[n % 2], b.load(b.offset(row, n, vector.real), vector.real), x) for n, x in enumerate(sums)]

    return b.for_loop(0, half, 1, [b.constant(vector.type, -0.0)] * (2 * _HARMONICS), add_pair)


def _twiddle(b: LoopBuilder, vector: ComplexVector, factors: Value, number: int) -> Twiddle:
    real, imaginary = (vector.broadcast(b, b.offset(factors, (2 * number + n) * vector.itemsize)) for n in (0, 1))
    return real, imaginary


def _twiddled(b: LoopBuilder, group: Value, values: Sequence[Value], twiddles: Sequence[Twiddle]) -> Sequence[Value]:
    """The factors of the first group are 1, and a last pass has no other."""

    def products() -> list[Value]:
        return [b.fma(x, w[0], swapped(b, x) * w[1]) for x, w in zip(values, twiddles, strict=True)]

    return b.choose(b.compare("ne", group, 0), products, lambda: values)


class _Butterflies:
    """Small DFTs. J is the quarter turn in the transform's direction: -i forwards, and i backwards."""

    def __init__(self, b: LoopBuilder, signs: Value) -> None:
        self._b, self._signs = b, signs  # J x is these times the swapped parts of x

    def turned(self, x: Value, y: Value) -> tuple[Value, Value]:
        """x + J y and x - J y."""
        b = self._b
        return b.fma(swapped(b, y), self._signs, x), b.fma(swapped(b, y), -self._signs, x)

    def dft(self, x: Sequence[Value]) -> list[Value]:
        if len(x) % 2:
            return self._odd(x)
        if len(x) == 2:
            return [x[0] + x[1], x[0] - x[1]]
        pairs = zip(self.dft(x[::2]), self.dft(x[1::2]), strict=True)
        combined = [self._combined(even, odd, 8 * k // len(x)) for k, (even, odd) in enumerate(pairs)]
        return [pair[side] for side in (0, 1) for pair in combined]

    def _combined(self, x: Value, y: Value, eighths: int) -> tuple[Value, Value]:
        """x + w y and x - w y, where w is so many eighths of a turn."""
        if eighths % 2 == 0:
            return self.turned(x, y) if eighths else (x + y, x - y)
        b, scale = self._b, math.sqrt(0.5) if eighths == 1 else -math.sqrt(0.5)
        diagonal = b.fma(swapped(b, y), self._signs if eighths == 1 else -self._signs, y)
        return b.fma(diagonal, scale, x), b.fma(diagonal, -scale, x)

    def _odd(self, x: Sequence[Value]) -> list[Value]:
        b, radix = self._b, len(x)
        harmonics = range(1, radix // 2 + 1)
        sums, differences = [x[j] + x[-j] for j in harmonics], [x[j] - x[-j] for j in harmonics]
        y = [sum(sums, x[0])] * radix
        for k in harmonics:
            even, odd = x[0], differences[0] * _root(k, radix).imag
            for j in harmonics:
                even = b.fma(sums[j - 1], _root(j * k, radix).real, even)
                odd = b.fma(differences[j - 1], _root(j * k, radix).imag, odd) if j > 1 else odd
            y[k], y[-k] = self.turned(even, odd)
        return y


def _root(power: int, order: int) -> complex:
    return complex(roots_of_unity(np.array(power), order, 1))
