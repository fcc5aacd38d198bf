"""Cumulative reduce-windows, for the CPU's kernel and the GPU's."""

import numpy as np

import hlo_tools
from hlo_tools.analysis.scans import scan_of
from tests.backend.indexed_cases import pick, shape, small_values


def scan_module(type, dims, along, is_reverse, reducer, initial):
    sizes = "x".join(str(n if d == along else 1) for d, n in enumerate(dims))
    pads = "x".join((f"0_{n - 1}" if is_reverse else f"{n - 1}_0") if d == along else "0_0" for d, n in enumerate(dims))
    return f"""HloModule m
    fold {{
      a = {type}[] parameter(0)
      b = {type}[] parameter(1)
      {reducer if "=" in reducer else f"r = {type}[] {reducer}(a, b)"}
    }}
    ENTRY e {{
      x = {shape(type, dims)} parameter(0)
      initial = {type}[] constant({initial})
      ROOT r = {shape(type, dims)} reduce-window(x, initial), window={{size={sizes} pad={pads}}}, to_apply=fold
    }}"""


def found_scan(text):
    return scan_of(hlo_tools.parse(text).entry.root)


# The upper and lower halves are p and q of the function p * t + q. Composing these associates, but does not commute.
COMPOSE = """half = u32[] constant(16)
one = u32[] constant(1)
mask = u32[] constant(65535)
pa = u32[] shift-right-logical(a, half)
pb = u32[] shift-right-logical(b, half)
odd_a = u32[] or(pa, one)
odd_b = u32[] or(pb, one)
p = u32[] multiply(odd_a, odd_b)
scaled = u32[] multiply(a, odd_b)
q = u32[] add(scaled, b)
upper = u32[] shift-left(p, half)
lower = u32[] and(q, mask)
r = u32[] or(upper, lower)"""
REDUCTIONS = [
    *((type, "add", "0") for type in ("f32", "f64", "bf16", "f16", "s32", "s64", "u8", "s4")),
    ("c64", "add", "(0, 0)"),
    ("f32", "maximum", "-inf"),
    ("bf16", "minimum", "1"),
    ("s16", "maximum", "2"),
    ("s32", "multiply", "1"),
    ("pred", "xor", "false"),
    ("pred", "and", "true"),
    ("s32", "add", "5"),
    ("u32", COMPOSE, "196613"),
]


def random_scan(seed):
    rng, (type, reducer, initial) = np.random.default_rng(seed), REDUCTIONS[seed % len(REDUCTIONS)]
    dims = [pick(rng, [1, 2, 3, 8, 13] * 5 + [0]) for _ in range(rng.integers(3))]
    dims.insert(along := rng.integers(len(dims) + 1), pick(rng, [33, 34, 35, 64, 201]))
    text = scan_module(type, dims, along, rng.random() < 0.5, reducer, initial)
    assert found_scan(text).dimension == along
    values = rng.integers(2**32, size=dims, dtype=np.uint32) if type == "u32" else small_values(rng, type, dims)
    return text, [values]
