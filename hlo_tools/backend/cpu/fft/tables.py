"""The constants of an FFT, in double precision. `sign` is that of the exponent: -1 forwards, and 1 backwards."""

from __future__ import annotations

import numpy as np

from hlo_tools.ir.types import Array

_QUARTER_TURNS = np.array([1, 1j, -1, -1j])


def roots_of_unity(powers: Array, order: int, sign: int) -> Array:
    """exp(sign 2 pi i powers / order). The angle is reduced in integers, to an eighth of a turn at most."""
    quarters, rest = np.divmod(4 * sign * powers.astype(np.int64) + order // 2, order)
    angles = (rest - order // 2) * (np.pi / 2 / order)
    return np.asarray((np.cos(angles) + 1j * np.sin(angles)) * _QUARTER_TURNS[quarters & 3])


def twiddle_matrix(rows: Array, columns: Array, order: int, sign: int) -> Array:
    return roots_of_unity(np.multiply.outer(rows, columns), order, sign)


def pass_table(radix: int, groups: int, sign: int) -> Array:
    """For each group and each output but the first, its factor w as (re w, re w) and (-im w, im w).

    The first group needs none, so the table starts instead with the signs that make a quarter turn of swapped parts.
    """
    w = twiddle_matrix(np.arange(groups), np.arange(1, radix), radix * groups, sign)
    table = np.stack([w.real * (1 + 1j), w.imag * (-1 + 1j)], axis=-1)
    table.flat[0] = sign * (-1 + 1j)
    return table


def odd_roots(radix: int) -> Array:
    """The cosines and sines of a DFT of that length, for the elements and harmonics from 1 to half of it."""
    numbers = np.arange(1, radix // 2 + 1)
    return twiddle_matrix(numbers, numbers, radix, 1)


def untangling_factors(length: int, sign: int) -> Array:
    """For the first quarter of a real transform of even length: see `moves.untangle`."""
    return roots_of_unity(np.arange(length // 4 + 1), length, sign) * (1j if sign > 0 else -0.5j)


def chirp(length: int, sign: int) -> Array:
    """exp(sign pi i k^2 / length)"""
    return roots_of_unity(np.arange(length, dtype=np.int64) ** 2 % (2 * length), 2 * length, sign)


def chirp_spectrum(chirp: Array, padded: int) -> Array:
    """That of the filter in Bluestein's cyclic convolution, with the scale of the inverse transform that follows."""
    taps = np.zeros(padded, np.complex128)
    taps[: len(chirp)] = chirp.conj()
    taps[: -len(chirp) : -1] = taps[1 : len(chirp)]
    return np.fft.fft(taps, norm="forward")
