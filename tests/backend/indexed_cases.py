"""For the tests of the sort, scatter and scan kernels: awkward values, and the comparison with the interpreter."""

import os

import numpy as np

import hlo_tools
from hlo_tools.ir.types import ELEMENT_TYPES

REAL_TYPES = [
    "f32",
    "bf16",
    "f64",
    "s32",
    "f16",
    "u8",
    "s64",
    "pred",
    "u32",
    "s16",
    "f8e4m3fn",
    "u64",
    "s4",
    "f8e5m2fnuz",
]
ALL_TYPES = [*REAL_TYPES, "c64", "c128"]


def seeds(count):
    """HLO_TOOLS_SEED_FACTOR=50 makes a longer search."""
    return range(count * int(os.environ.get("HLO_TOOLS_SEED_FACTOR", "1")))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def listed(numbers):
    return ",".join(map(str, numbers))


def shape(type, dims):
    return f"{type}[{listed(dims)}]"


def small_values(rng, type, dims):
    """Few distinct whole numbers: ties are common, and sums are exact."""
    type = ELEMENT_TYPES[type]
    values = rng.integers(-3 if type.is_signed or type.is_inexact else 0, 2 if type.name == "pred" else 4, (2, *dims))
    return np.asarray(values[0] + 1j * values[1] if type.is_complex else values[0]).astype(type.dtype)


def awkward_values(rng, type, dims):
    """Any bit patterns, with repeats, and for floats both zeros, infinities and NaNs."""
    element = ELEMENT_TYPES[type]
    if element.bits < 8 or element.is_complex or type == "pred":
        return small_values(rng, type, dims)
    pool = np.frombuffer(rng.bytes(element.itemsize * (int(np.prod(dims)) // 2 + 1)), element.dtype)
    values = rng.choice(pool, dims)
    if element.is_float:
        specials = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]).astype(element.dtype)
        values = np.where(rng.random(dims) < 0.1, rng.choice(specials, dims), values)
    return values


def check(text, args, seed=0):
    """The results must have the same bits. One case in four is compiled for narrower vectors."""
    module = hlo_tools.parse(text)
    options = {"xla_cpu_max_isa": "SSE4_2"} if seed % 4 == 3 else None
    expected = hlo_tools.compile(module, platform="interpreter").run(args)
    actual = hlo_tools.compile(module, platform="cpu", options=options).run(args)
    for ours, right in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (right.dtype, right.shape)
        assert ours.tobytes() == right.tobytes(), f"{text}\n{ours}\n{right}"
