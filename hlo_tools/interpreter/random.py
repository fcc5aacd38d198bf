"""Random numbers from the counter-based generators of Salmon et al., laid out as XLA:CPU lays them out.

XLA does not define the bits of `rng`, so these are ours. A module has one 128-bit state, which starts at 0x7012395 in
every run. `rng-get-and-update-state` gives the old state as (low, high) and adds `delta`; `rng` adds its element count.
Element i takes Philox block `state + i` under key 0, as two u64 words w0 and w1. Their top 53 bits, times 2^-53, are u
and v.

- Integers and pred are `a + w0 % (b - a)`, or `a` if the limits are equal.
- A uniform float is `a + u * (b - a)`, computed in f64 and rounded, or `a` if that is not below `b`.
- A normal float is `a + b * sqrt(-2 log(1 - u)) * cos(2 pi v)`, computed in f64.
"""

from __future__ import annotations

import math

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter import dynamic
from hlo_tools.interpreter.numbers import convert, from_bits, widen, widest
from hlo_tools.interpreter.rules import PreparedRule, Run, Value, executes, prepares
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Distribution, RngAlgorithm
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.ir.types import PRED, Array

_WORD, _HALF = 2**32 - 1, 2**64 - 1


def philox(key: int, counter: int, blocks: int) -> Array:
    """Philox 4x32 with 10 rounds: four words for each of the 128-bit counters from `counter` on."""
    low = np.arange(blocks, dtype=np.uint64) + (counter & _HALF)
    high = (low < (counter & _HALF)).astype(np.uint64) + (counter >> 64 & _HALF)
    a, b, c, d = low & _WORD, low >> 32, high & _WORD, high >> 32
    for round in range(10):
        first, second = (key + round * 0x9E3779B9) & _WORD, ((key >> 32) + round * 0xBB67AE85) & _WORD
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32) ^ b ^ first, q & _WORD, (p >> 32) ^ d ^ second, p & _WORD
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32)


def three_fry(key: int, counter: int, blocks: int) -> Array:
    """ThreeFry 2x32 with 20 rounds: two words for each of the 64-bit counters from `counter` on."""
    keys = [key & _WORD, key >> 32, (key & _WORD) ^ (key >> 32) ^ 0x1BD11BDA]
    counters = np.arange(blocks, dtype=np.uint64) + (counter & _HALF)
    x: Array = counters.astype(np.uint32) + keys[0]
    y: Array = (counters >> 32).astype(np.uint32) + keys[1]
    for group in range(1, 6):
        for distance in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = x + y
            y = ((y << distance) | (y >> (32 - distance))) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return np.stack([x, y], axis=-1)


@prepares(ops.RngBitGenerator)
def prepare_bit_generator(instr: Instruction[ops.RngBitGenerator]) -> PreparedRule:
    result, shape = instr.shape.arrays()[-1], instr.operands[0].array
    if shape.type.bits < 8 or shape.nbytes < 16 or shape.nbytes % 8 or shape.dynamic:
        raise UnsupportedError(f"the state must hold a key and a counter of 64 bits each, but is {shape}")
    generate = _three_fry_bits if instr.op.algorithm is RngAlgorithm.THREE_FRY else _philox_bits
    dims = tuple(dynamic.bounded(result.dims))

    def generate_bits(run: Run, state: Array) -> Value:
        parts = state.flatten().view(np.uint64)
        key, low, high = (int(parts[i % len(parts)]) for i in range(3))  # a state of two reuses its key
        bits, counter = generate(key, low | high << 64, dims, result.type.bits == 64)
        parts[1] = counter & _HALF
        if len(parts) > 2 and generate is _philox_bits:
            parts[2] = counter >> 64 & _HALF
        values = from_bits(bits, result.type)
        return (parts.view(state.dtype).reshape(state.shape), values) if isinstance(instr.shape, TupleShape) else values

    return generate_bits


def _philox_bits(key: int, counter: int, dims: tuple[int, ...], is_wide: bool) -> tuple[Array, int]:
    """The words fill the result in row-major order."""
    size = math.prod(dims)
    blocks = -(-size // (2 if is_wide else 4))
    words = philox(key, counter, blocks).reshape(-1)
    return (words.view(np.uint64) if is_wide else words)[:size].reshape(dims), counter + blocks


def _three_fry_bits(key: int, counter: int, dims: tuple[int, ...], is_wide: bool) -> tuple[Array, int]:
    """A block is one wide element, or two neighbours along the first even dimension, or else the largest."""
    if is_wide:
        return three_fry(key, counter, math.prod(dims)).view(np.uint64).reshape(dims), counter + math.prod(dims)
    sizes = dims or (1,)
    along = next((d for d, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    before, half, after = math.prod(sizes[:along]), (sizes[along] + 1) // 2, math.prod(sizes[along + 1 :])
    words = three_fry(key, counter, before * half * after).reshape(before, half, after, 2)
    pairs = words.swapaxes(2, 3).reshape(before, 2 * half, after)
    return pairs[:, : sizes[along]].reshape(dims), counter + before * half * after


def _advance(run: Run, delta: int) -> int:
    state, run.random_state = run.random_state, (run.random_state + (delta & _HALF)) % 2**128
    return state


@executes(ops.RngGetAndUpdateState)
def get_and_update_state(instr: Instruction[ops.RngGetAndUpdateState], run: Run) -> Array:
    state = _advance(run, instr.op.delta)
    return np.array([state & _HALF, state >> 64], np.uint64)


@executes(ops.Rng)
def rng(instr: Instruction[ops.Rng], run: Run, a: Array, b: Array) -> Array:
    """The bits are left to the implementation. Here each element has one Philox block, with the key 0."""
    type, dims, size = instr.array.type, dynamic.bounded(instr.array.dims), instr.array.size
    first, second = (x.reshape(dims) for x in philox(0, _advance(run, size), size).view(np.uint64).T)
    if not type.is_float:
        low, count = int(widen(a)), (int(widen(b)) - int(widen(a))) & _HALF
        drawn = (first % count if count else np.zeros_like(first)) + (low & _HALF)
        return from_bits(drawn & 1 if type is PRED else drawn, type)
    u, v = ((bits >> 11) * 2.0**-53 for bits in (first, second))
    if instr.op.distribution is Distribution.NORMAL:  # Box and Muller
        return convert(widest(a) + widest(b) * (np.sqrt(-2 * np.log(1 - u)) * np.cos(2 * np.pi * v)), type)
    values = convert(widest(a) + u * (widest(b) - widest(a)), type)
    return np.where(widen(values) < widen(b), values, a)  # rounding may have reached the upper limit
