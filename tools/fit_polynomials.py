"""Fit the polynomials of the vector math functions, and print hlo_tools/backend/emit/math/coefficients.py.

pip install mpmath
python tools/fit_polynomials.py > hlo_tools/backend/emit/math/coefficients.py
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from mpmath import mp, mpf

mp.dps = 80
GRID = 400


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
    odd("ATANH", mp.atanh, 0.1716, {32: 3, 64: 7}),
    odd("ATANH_FOR_POWER", mp.atanh, 0.1716, {32: 5}, "atanh(x)"),
    Problem(
        "ATANH_TAIL",
        "atanh(x) = x + x^3 / 3 + x^5 P(x^2)",
        lambda z: (series_tail(mp.atanh)(z) - mpf(1) / 3) / z,
        lambda z: z**2,
        0,
        0.1716**2,
        {64: 8},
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


def main() -> None:
    print(
        '"""Written by tools/fit_polynomials.py. Each table maps a float\'s width to coefficients, constant first."""'
    )
    print("\n# fmt: off")
    for problem in PROBLEMS:
        print(f"# {problem.meaning}\n{problem.name} = {{")
        for bits, terms in problem.terms.items():
            coefficients, error = fit(problem, terms)
            numbers = ", ".join(rounded(coefficient, bits) for coefficient in coefficients)
            lines = textwrap.fill(numbers + ",", 120, initial_indent=" " * 8, subsequent_indent=" " * 8)
            print(f"    {bits}: (  # relative error {float(error):.1e}\n{lines}\n    ),")
        print("}\n")
    print("# floor(2^1280 * 2 / pi)\nTWO_OVER_PI = int(")
    with mp.workprec(1400):
        print(*(f'    "{line}"' for line in textwrap.wrap(f"{int(2**1281 / mp.pi):x}", 80)), sep="\n", end=",\n")
    print("    16,\n)\n")
    print(f"# floor(2^128 * pi / 4)\nQUARTER_PI = 0x{int(2**126 * mp.pi):X}\n# fmt: on")


if __name__ == "__main__":
    main()
