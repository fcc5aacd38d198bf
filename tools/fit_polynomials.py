"""Fit polynomials, and print one of the two files that store them.

pip install mpmath
python tools/fit_polynomials.py > hlo_tools/backend/emit/math/coefficients.py
python tools/fit_polynomials.py --chebyshev > hlo_tools/formats/stablehlo/rules/chebyshev_series.py

The first has the minimax polynomials of the vector math functions, the second the series of CHLO's special functions.
"""

from __future__ import annotations

import argparse
import itertools
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from mpmath import mp, mpf

mp.dps = 80
GRID = 400
NODES = 128  # at which a Chebyshev series interpolates


class Problem(NamedTuple):
    """Find the polynomial P that makes the largest |P(v) - function(v)| * weight(v) on [low, high] smallest.

    The weight turns an error in P into the relative error of the math function that uses it.
    """

    name: str
    meaning: str
    function: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]
    low: float
    high: float
    terms: dict[int, int]  # how many coefficients, by the width of the floats


def series_tail(function: Callable[[mpf], mpf]) -> Callable[[mpf], mpf]:
    """The P with function(x) = x + x^3 P(x^2)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def odd(name: str, function: Callable[[mpf], mpf], high: float, terms: dict[int, int], spelled: str = "") -> Problem:
    meaning = f"{spelled or name.lower() + '(x)'} = x + x^3 P(x^2)"
    return Problem(name, meaning, series_tail(function), lambda z: z, 0, high**2, terms)


def erfc_argument(t: mpf) -> mpf:
    return 2 * (1 + t) / (1 - t)


# Each range has a margin, because the argument reduction that leads to it rounds.
PROBLEMS = [
    Problem(
        "EXP", "exp(x) = 1 + x + x^2 P(x)", lambda x: (mp.expm1(x) - x) / x**2, abs, -0.3467, 0.3467, {32: 5, 64: 10}
    ),
    Problem("LOG1P", "log(1 + x) = x + x^2 P(x)", lambda x: (mp.log1p(x) - x) / x**2, abs, -0.2930, 0.4143, {32: 9}),
    odd("ATANH", mp.atanh, 0.1716, {32: 3, 64: 7}),
    odd("ATANH_FOR_POWER", mp.atanh, 0.1716, {32: 5}, "atanh(x)"),
    Problem(
        "ATANH_TAIL",
        "atanh(x) = x + x^3 / 3 + x^5 P(x^2)",
        lambda z: (series_tail(mp.atanh)(z) - mpf(1) / 3) / z,
        lambda z: z**2,
        0,
        0.1716**2,
        {32: 3, 64: 8},
    ),
    odd("SINH", mp.sinh, 1, {32: 3, 64: 7}),
    Problem(
        "COTH",
        "x coth(x) = 1 + x^2 P(x^2)",
        lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        0,
        0.1734**2,
        {32: 2, 64: 5},
    ),
    odd("SIN", mp.sin, 0.79, {32: 3, 64: 6}),
    Problem(
        "COS", "cos(x) = 1 + x^2 P(x^2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z, 0, 0.624, {32: 4, 64: 7}
    ),
    Problem(
        "COT",
        "x cot(x) = 1 + x^2 P(x^2)",
        lambda z: (mp.sqrt(z) * mp.cot(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        0,
        0.624,
        {32: 5, 64: 10},
    ),
    odd("ASIN", mp.asin, 0.5, {32: 5, 64: 12}),
    odd("ATAN", mp.atan, 1, {32: 8, 64: 20}),
    Problem(
        "ERF_ODDS",
        "4 (erfc(x)^(-1/4) - 1) = x + x P(x)",
        lambda x: 4 * (mp.erfc(x) ** -0.25 - 1) / x - 1,
        lambda x: x * mp.erfc(x) ** 1.25 / mp.erf(x),
        0,
        3.7,
        {32: 11},
    ),
    Problem("ERF", "erf(x) = x + x P(x^2)", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1, 0, 1, {64: 12}),
    Problem(
        "ERFC",
        "erfc(x) = exp(-x^2) P((x - 2) / (x + 2))",
        lambda t: mp.erfc(erfc_argument(t)) * mp.exp(erfc_argument(t) ** 2),
        lambda t: mp.exp(-(erfc_argument(t) ** 2)),
        -1 / 3,
        0.5,
        {64: 14},
    ),
]


class Series(NamedTuple):
    """A function to expand in Chebyshev polynomials."""

    name: str
    meaning: str
    function: Callable[[mpf], mpf]
    ranges: dict[int, tuple[float, float, int]]  # low, high and how many coefficients, by the width of the floats


def scaled_erfc(t: mpf) -> mpf:
    x = 4 / t - 4
    return mp.erfc(x) * mp.exp(x**2) * (1 + 2 * x)


def erf_inv_ratio(w: mpf) -> mpf:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def lgamma_without_roots(log: mpf) -> mpf:
    x = mp.exp(log)
    return mp.loggamma(x) / ((x - 1) * (x - 2))


def i1e(x: mpf) -> mpf:
    return mp.besseli(1, x) * mp.exp(-x)


SERIES = [
    Series(
        "SCALED_ERFC",
        "erfc(x) = exp(-x^2) S(4 / (x + 4)) / (1 + 2x)",
        scaled_erfc,
        {32: (0.1, 1, 13), 64: (0.1, 1, 22)},
    ),
    Series("ERF_INV_RATIO", "erf_inv(x) = x S(-log(1 - x^2))", erf_inv_ratio, {32: (0, 4, 10), 64: (0, 4, 19)}),
    Series(
        "ERF_INV_TAIL",
        "erf_inv(x) = x S(sqrt(-log(1 - x^2)))",
        lambda root: erf_inv_ratio(root**2),
        {32: (2, 4.1, 12), 64: (2, 6.1, 32)},
    ),
    Series(
        "LGAMMA_WITHOUT_ROOTS",
        "lgamma(x) = (x - 1) (x - 2) S(log(x))",
        lgamma_without_roots,
        {32: (0, 2.375, 9), 64: (0, 2.375, 19)},
    ),
    Series("I1E_NEAR", "i1e(x) = x S(x) / (1 + x)", lambda x: i1e(x) * (1 + x) / x, {32: (0, 8, 18), 64: (0, 8, 28)}),
    Series(
        "I1E_FAR",
        "i1e(x) = S(1 / x) / sqrt(x)",
        lambda t: i1e(1 / t) / mp.sqrt(t),
        {32: (0, 0.125, 6), 64: (0, 0.125, 21)},
    ),
]


def chebyshev(function: Callable[[mpf], mpf], low: float, high: float, terms: int) -> tuple[list[mpf], mpf]:
    """The first coefficients of the Chebyshev interpolant, and their largest relative error at its nodes."""
    angles = [(i + mpf(0.5)) / NODES for i in range(NODES)]
    values = [function(low + (mp.cospi(angle) + 1) / 2 * (mpf(high) - low)) for angle in angles]
    basis = [[mp.cospi(k * angle) for angle in angles] for k in range(terms)]
    coefficients = [mp.fdot(row, values) * (2 if k else 1) / NODES for k, row in enumerate(basis)]
    sums = [mp.fdot(coefficients, column) for column in zip(*basis, strict=True)]
    return coefficients, max(abs(total / value - 1) for total, value in zip(sums, values, strict=True))


def fit(problem: Problem, terms: int) -> tuple[list[mpf], mpf]:
    """The coefficients from the constant up, and their error, by Remez's exchange algorithm on a grid."""
    middle, radius = mpf(problem.high + problem.low) / 2, mpf(problem.high - problem.low) / 2
    grid = [middle - radius * mp.cospi((i + mpf(0.5)) / GRID) for i in range(GRID)]
    wanted, weights = [problem.function(v) for v in grid], [problem.weight(v) for v in grid]
    chosen = [int((j + 0.5) * GRID / (terms + 1)) for j in range(terms + 1)]
    while True:
        rows = [[*(grid[i] ** k for k in range(terms)), mpf(-1) ** j / weights[i]] for j, i in enumerate(chosen)]
        *coefficients, level = mp.lu_solve(rows, [wanted[i] for i in chosen])
        errors = [(horner(coefficients, v) - y) * w for v, y, w in zip(grid, wanted, weights, strict=True)]
        if (worst := max(map(abs, errors))) < abs(level) * 1.001:
            return coefficients, worst
        chosen = alternating_peaks(errors, terms + 1)


def horner(coefficients: list[mpf], v: mpf) -> mpf:
    total = mpf(0)
    for coefficient in reversed(coefficients):
        total = total * v + coefficient
    return total


def alternating_peaks(errors: list[mpf], count: int) -> list[int]:
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def rounded(coefficient: mpf, bits: int) -> str:
    return f"{float(coefficient):.10g}" if bits == 32 else repr(float(coefficient))


def listed(coefficients: list[mpf], bits: int) -> str:
    numbers = ", ".join(rounded(coefficient, bits) for coefficient in coefficients)
    return textwrap.fill(numbers + ",", 120, initial_indent=" " * 8, subsequent_indent=" " * 8)


def print_chebyshev_series() -> None:
    print('"""Written by tools/fit_polynomials.py. Each table maps a float\'s width to a Chebyshev series S.\n')
    print('A series is the two ends of its interval, then its coefficients, constant first.\n"""\n\n# fmt: off', end="")
    for series in SERIES:
        print(f"\n# {series.meaning}\n{series.name} = {{")
        for bits, (low, high, terms) in series.ranges.items():
            coefficients, error = chebyshev(series.function, low, high, terms)
            print(f"    {bits}: ({float(low)}, {float(high)}, (  # relative error {float(error):.1e}")
            print(f"{listed(coefficients, bits)}\n    )),")
        print("}")
    print("# fmt: on")


def print_minimax_polynomials() -> None:
    print(
        '"""Written by tools/fit_polynomials.py. Each table maps a float\'s width to coefficients, constant first."""'
    )
    print("\n# fmt: off")
    for problem in PROBLEMS:
        print(f"# {problem.meaning}\n{problem.name} = {{")
        for bits, terms in problem.terms.items():
            coefficients, error = fit(problem, terms)
            print(f"    {bits}: (  # relative error {float(error):.1e}\n{listed(coefficients, bits)}\n    ),")
        print("}\n")
    print("# floor(2^1280 * 2 / pi)\nTWO_OVER_PI = int(")
    with mp.workprec(1400):
        print(*(f'    "{line}"' for line in textwrap.wrap(f"{int(2**1281 / mp.pi):x}", 80)), sep="\n", end=",\n")
    print("    16,\n)\n")
    print(f"# floor(2^128 * pi / 4)\nQUARTER_PI = 0x{int(2**126 * mp.pi):X}\n# fmt: on")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chebyshev", action="store_true", help="print the series of CHLO's special functions")
    if parser.parse_args().chebyshev:
        print_chebyshev_series()
    else:
        print_minimax_polynomials()


if __name__ == "__main__":
    main()
