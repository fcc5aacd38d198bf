"""Scatters, for the CPU's kernel and the GPU's."""

import numpy as np

from hlo_tools.ir.types import ELEMENT_TYPES
from tests.backend.indexed_cases import ALL_TYPES, listed, pick, shape, small_values


def combiner(types, opcode):
    """`subtract` is new - old, so that the order of the updates shows."""
    count = len(types)
    lines = [f"{s}{n} = {t}[] parameter({n + count * (s == 'b')})" for s in "ab" for n, t in enumerate(types)]
    for n, type in enumerate(types):
        value = f"copy(b{n})" if opcode == "copy" else f"{'xor' if type == 'pred' else opcode}(b{n}, a{n})"
        lines.append(f"r{n} = {type}[] {value}")
    if count > 1:
        lines.append(f"r = ({', '.join(f'{t}[]' for t in types)}) tuple({', '.join(f'r{n}' for n in range(count))})")
    return "combine {\n" + "\n".join(lines) + "\n}\n"


def scatter_case(rng, types, dims, indices, update_dims, attributes):
    args = [small_values(rng, t, dims) for t in types] + [indices] + [small_values(rng, t, update_dims) for t in types]
    names = {type.numpy_name: name for name, type in ELEMENT_TYPES.items()}
    shapes = [shape(names[x.dtype.name], x.shape) for x in args]
    parameters = "\n".join(f"x{n} = {x} parameter({n})" for n, x in enumerate(shapes))
    result = shapes[0] if len(types) == 1 else f"({', '.join(shapes[: len(types)])})"
    root = f"ROOT s = {result} scatter({listed(f'x{n}' for n in range(len(args)))}), {attributes}, to_apply=combine"
    opcode = pick(rng, ["subtract", "subtract", "copy"])
    return f"HloModule m\n{combiner(types, opcode)}ENTRY e {{\n{parameters}\n{root}\n}}", args


def random_indices(rng, dims, high):
    type = ELEMENT_TYPES[pick(rng, ["s32", "s32", "s64", "u8", "s8", "u32", "u64"])]
    wild = rng.choice(np.array([*type.limits, -1 if type.is_signed else 100], type.dtype), dims)
    return np.where(rng.random(dims) < 0.1, wild, rng.integers(high, size=dims).astype(type.dtype))


def random_scatter(seed, batch_sizes=(1, 4, 7)):
    rng = np.random.default_rng(seed)
    types = [ALL_TYPES[seed % len(ALL_TYPES)], *(pick(rng, ALL_TYPES) for _ in range(seed % 3 == 0))]
    dims = [pick(rng, [1, 2, 3, 5, 8, 19] * 5 + [0]) for _ in range(rng.integers(4))]
    roles = [pick(rng, ["window", "window", "inserted", "inserted", "batching"]) for _ in dims]
    window, inserted, batching = (
        [d for d, r in enumerate(roles) if r == w] for w in ("window", "inserted", "batching")
    )
    indexed = [int(d) for d in rng.permutation(window + inserted) if rng.random() < 0.7]
    sources = list(rng.permutation(batching + [-1] * rng.integers(3)))
    batch = [dims[d] if d >= 0 else pick(rng, [*batch_sizes] * 5 + [0]) for d in sources]
    at = rng.integers(len(batch) + 1)
    is_implicit = len(indexed) == 1 and at == len(batch) and rng.random() < 0.5
    indices = random_indices(rng, batch if is_implicit else [*batch[:at], len(indexed), *batch[at:]], 3)
    positions = sorted(rng.permutation(len(batch) + len(window))[: len(window)])
    update_dims = list(batch)
    for position, d in zip(positions, window, strict=True):
        update_dims.insert(position, max(dims[d] - rng.integers(3), min(dims[d], 1)))
    attributes = {
        "update_window_dims": positions,
        "inserted_window_dims": inserted,
        "scatter_dims_to_operand_dims": indexed,
        "input_batching_dims": batching,
        "scatter_indices_batching_dims": [n + (n >= at) for n in map(sources.index, batching)],
    }
    text = ", ".join(f"{name}={{{listed(value)}}}" for name, value in attributes.items())
    return scatter_case(rng, types, dims, indices, update_dims, f"{text}, index_vector_dim={at}")
