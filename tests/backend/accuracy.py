"""The error of each math function in ULPs. As a script, it prints the table of docs/operations.md.

python -m tests.backend.accuracy SAMPLES

The arguments are the special values, random bit patterns, the ranges where functions bend or overflow, and numbers
close to 1 and to multiples of pi/2. The reference is NumPy in f64 for f32, and in 80-bit `long double` for f64. A wrong
NaN, infinity or sign counts as an infinite error.
"""

import math
import sys

import numpy as np

from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.types import F32, F64
from tests.backend.elementwise_runner import run, run_on_simulator


def erf(x):
    """A series of positive terms, which keeps the precision of its argument's type."""
    x = np.clip(x, -7, 7)
    term = total = x
    for k in range(1, 140):
        term = term * (2 * x * x) / (2 * k + 1)
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


REFERENCES = {
    "exponential": np.exp,
    "exp2": np.exp2,
    "exponential-minus-one": np.expm1,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "erf": erf,
    "log": np.log,
    "log2": np.log2,
    "log-plus-one": np.log1p,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "power": np.power,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "remainder": np.fmod,
}
WIDER = {F32: np.float64, F64: np.longdouble}


def special_values(type):
    info = np.finfo(type.dtype)
    sizes = [0, 0.5, 1, 2, 3, math.inf, math.nan, info.max, info.tiny, info.smallest_subnormal, 2**info.nmant + 1]
    return np.array([*sizes, *(-float(x) for x in sizes)], type.dtype)


def arguments(type, count, rng):
    """Any bit pattern, the ranges where functions bend or overflow, and both sides of 1 and of multiples of pi / 2."""
    info, size = np.finfo(type.dtype), count // 8
    groups = [
        np.frombuffer(rng.bytes(size * type.itemsize), type.dtype),
        *(rng.uniform(0, high, size) for high in (1, 3, 20, 1.2 * math.log(info.max))),
        2 ** rng.uniform(-30, 40, size),
        1 + rng.uniform(-1, 1, size) * 2 ** rng.uniform(-info.nmant, 0, size),
        np.round(2 ** rng.uniform(0, 34, size)) * (math.pi / 2),
    ]
    return rng.permutation(np.concatenate(groups).astype(type.dtype) * rng.choice(np.array([-1, 1], "i1"), 8 * size))


def operands(name, type, count, seed):
    rng, special = np.random.default_rng(seed), special_values(type)
    x, y = arguments(type, count, rng), arguments(type, count, rng)
    if name not in ("power", "atan2", "remainder"):
        return [np.concatenate([special, x])]
    if name == "power":  # results all over the range, and whole exponents for the negative bases
        y[::2] = (rng.uniform(-1.1, 1, len(x)) * math.log(np.finfo(type.dtype).max) / np.log(np.abs(x)))[::2]
        y[::4] = np.round(y[::4])
    return [np.concatenate([np.repeat(special, len(special)), x]), np.concatenate([np.tile(special, len(special)), y])]


def errors(actual, exact):
    """In ULPs. A wrong NaN, infinity or sign counts as infinitely many."""
    info, rounded = np.finfo(actual.dtype), exact.astype(actual.dtype)
    unit = np.spacing(np.minimum(np.abs(rounded), np.nextafter(info.max, 0)))
    distance = np.nan_to_num(np.abs(actual - exact) / unit, nan=math.inf, posinf=math.inf)
    distance[np.isinf(rounded) & (actual == rounded)] = 0
    distance[np.signbit(actual) != np.signbit(exact)] = math.inf
    distance[np.isnan(actual) & np.isnan(exact)] = 0
    return distance


def worst_error(name, type, count, *, seed=0, run=run, **how):
    """The largest error, and the operands that give it."""
    with np.errstate(all="ignore"):
        xs = operands(name, type, count, seed)
        found = errors(run(OPCODES[name](), type, *xs, **how), REFERENCES[name](*(x.astype(WIDER[type]) for x in xs)))
    return float(found.max()), [float(x[found.argmax()]) for x in xs]


if __name__ == "__main__":
    for name in REFERENCES:
        cells = [worst_error(name, type, int(sys.argv[1]), max_isa=isa) for isa in ("", "SSE4_2") for type in WIDER]
        cells.append(worst_error(name, F32, int(sys.argv[1]), run=run_on_simulator))
        print(f"| `{name}` |", *(f"{error:.2f} |" for error, _ in cells))
