"""Sorts and top-ks, for the CPU's kernel and the GPU's."""

import numpy as np

import hlo_tools
from hlo_tools.analysis.orders import keys_of
from hlo_tools.ir.types import ELEMENT_TYPES
from tests.backend.indexed_cases import ALL_TYPES, REAL_TYPES, awkward_values, pick, shape, small_values


def comparator(types, lines):
    parameters = [f"{s}{n} = {t}[] parameter({2 * n + (s == 'b')})" for n, t in enumerate(types) for s in "ab"]
    return "order {\n" + "\n".join(parameters + lines) + "\n}\n"


def sort_module(types, dims, along, lines):
    shapes, names = [shape(type, dims) for type in types], [f"x{n}" for n in range(len(types))]
    parameters = "\n".join(f"x{n} = {x} parameter({n})" for n, x in enumerate(shapes))
    result = shapes[0] if len(types) == 1 else f"({', '.join(shapes)})"
    root = f"ROOT s = {result} sort({', '.join(names)}), dimensions={{{along}}}, is_stable=true, to_apply=order"
    return f"HloModule m\n{comparator(types, lines)}ENTRY e {{\n{parameters}\n{root}\n}}"


def canonical(type, x):
    """As JAX writes it: one zero and one NaN."""
    return [
        f"{x}.zero = {type}[] constant(0)",
        f"{x}.nan = {type}[] constant(nan)",
        f"{x}.is_zero = pred[] compare({x}, {x}.zero), direction=EQ",
        f"{x}.is_nan = pred[] compare({x}, {x}), direction=NE",
        f"{x}.one_zero = {type}[] select({x}.is_zero, {x}.zero, {x})",
        f"{x}.key = {type}[] select({x}.is_nan, {x}.nan, {x}.one_zero)",
    ]


def lexicographic(rng, key_types):
    lines = []
    for n, type in reversed(list(enumerate(key_types))):
        pair, is_float = [f"a{n}", f"b{n}"], ELEMENT_TYPES[type].is_float
        if is_float and rng.random() < 0.6:
            lines += canonical(type, pair[0]) + canonical(type, pair[1])
            pair = [f"{x}.key" for x in pair]
        compare = (
            f"pred[] compare({', '.join(pair[:: pick(rng, [1, -1])])}){', type=TOTALORDER' * is_float}, direction="
        )
        if n == len(key_types) - 1:
            lines.append(f"r{n} = {compare}{pick(rng, ['LT', 'GT'])}")
            continue
        lines += [f"lt{n} = {compare}{pick(rng, ['LT', 'GT'])}", f"eq{n} = {compare}EQ"]
        either = [f"tie{n} = pred[] and(eq{n}, r{n + 1})", f"r{n} = pred[] or(lt{n}, tie{n})"]
        lines += pick(rng, [either, [f"r{n} = pred[] select(eq{n}, r{n + 1}, lt{n})"]])
    return lines


def found_keys(text):
    return keys_of(hlo_tools.parse(text).entry.root.op.to_apply)


def random_sort(seed):
    rng = np.random.default_rng(seed)
    keys = [REAL_TYPES[seed % len(REAL_TYPES)], *(pick(rng, REAL_TYPES) for _ in range(pick(rng, [0, 0, 1, 2])))]
    types = keys + [pick(rng, ALL_TYPES) for _ in range(rng.integers(2))]
    dims = [pick(rng, [1, 2, 3, 5] * 3 + [0]) for _ in range(rng.integers(3))]
    dims.insert(along := rng.integers(len(dims) + 1), pick(rng, [1, 2, 7, 17, 33, 96, 193, 300, 1025]))
    text = sort_module(types, dims, along, lexicographic(rng, keys))
    assert len(found_keys(text)) == len(keys)
    return text, [pick(rng, [awkward_values, small_values])(rng, type, dims) for type in types]


BY_DIFFERENCE = ["d = s32[] subtract(a0, b0)", "z = s32[] constant(0)", "r = pred[] compare(d, z), direction=LT"]


def top_k_module(type, dims, k, largest):
    result = f"({shape(type, [*dims[:-1], k])}, {shape('s32', [*dims[:-1], k])})"
    root = f"ROOT t = {result} topk(x), k={k}, largest={str(largest).lower()}"
    return f"HloModule m\nENTRY e {{\nx = {shape(type, dims)} parameter(0)\n{root}\n}}"


def random_top_k(seed):
    rng, type = np.random.default_rng(seed), REAL_TYPES[seed % len(REAL_TYPES)]
    dims = [*(pick(rng, [1, 2, 9] * 4 + [0]) for _ in range(rng.integers(3))), pick(rng, [1, 5, 33, 64, 65, 200, 3001])]
    k = min(dims[-1], pick(rng, [0, 1, 1, 2, 5, 16, 40, 150, 5000]))
    values = pick(rng, [awkward_values, small_values])(rng, type, dims)
    return top_k_module(type, dims, k, rng.random() < 0.6), [values]
