"""Hashes, codes, bits and automata."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tools.cliff_hunt.programs import Data, Instance, program


@program("vmap")
def crc32(d: Data) -> Instance:
    def run(table, message):
        table = table.astype(jnp.uint32)
        return lax.scan(lambda crc, byte: (table[(crc ^ byte) & 255] ^ (crc >> 8), None), jnp.uint32(1), message)[0]

    return run, d.integers(2**31 - 1, 256), d.integers(256, d.size(64000)).astype(np.uint8)


@program("vmap")
def game_of_life(d: Data) -> Instance:
    def step(_, board):
        p = jnp.pad(board, 1, mode="wrap").astype(jnp.uint8)
        count = lax.reduce_window(p, np.uint8(0), lax.add, (3, 3), (1, 1), "VALID") - board
        return (count == 3) | (board & (count == 2))

    n = d.size(150, 2)
    return lambda board: lax.fori_loop(0, 20, step, board), d.uniform(n, n) < 0.3


@program()
def modular_powers(d: Data) -> Instance:
    def run(base, exponent, modulus):
        def step(_, state):
            result, base, exponent = state
            return jnp.where(exponent & 1, result * base % modulus, result), base * base % modulus, exponent >> 1

        return lax.fori_loop(0, 15, step, (jnp.ones_like(base), base, exponent))[0], jnp.gcd(base, exponent)

    n = d.size(4000)
    return run, d.integers(30000, n), d.integers(30000, n), np.array(32749, np.int32)


@program("vmap")
def hamming_search(d: Data) -> Instance:
    def run(queries, codes):
        distances = lax.population_count(jnp.packbits(queries > 0, -1)[:, None] ^ jnp.packbits(codes > 0, -1))
        return distances.sum(-1).argmin(1)

    return run, d.normal(16, 128), d.normal(d.size(1600), 128)


@program("vmap")
def hash_table(d: Data) -> Instance:
    def run(keys):
        def insert(table, key):
            def is_taken(slot):
                return (table[slot] >= 0) & (table[slot] != key)

            slot = lax.while_loop(is_taken, lambda slot: (slot + 1) % len(table), key * 31 % len(table))
            return table.at[slot].set(key), slot

        return lax.scan(insert, jnp.full(2 * len(keys), -1), keys)

    return run, d.integers(10**7, d.size(8000))


@program("vmap")
def run_lengths(d: Data) -> Instance:
    def run(values, lengths):
        decoded = jnp.repeat(values, lengths, total_repeat_length=4 * len(values))
        return decoded, jnp.cumsum(jnp.diff(decoded) != 0)

    n = d.size(12000)
    return run, d.integers(256, n).astype(np.uint8), d.integers(8, n)


@program("vmap")
def sudoku_candidates(d: Data) -> Instance:
    def candidates(board):
        digits = jax.nn.one_hot(board - 1, 9, dtype=bool)
        boxes = digits.reshape(3, 3, 3, 3, 9).any((1, 3)).repeat(3, 0).repeat(3, 1)
        free = ~(digits.any(0) | digits.any(1, keepdims=True) | boxes)
        return jnp.where((board == 0) & (free.sum(-1) == 1), free.argmax(-1) + 1, board)

    n = d.size(160)
    return jax.vmap(candidates), d.integers(10, n, 9, 9) * d.integers(2, n, 9, 9)
