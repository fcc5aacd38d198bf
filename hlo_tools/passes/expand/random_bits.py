"""`rng-bit-generator` as integer arithmetic, with the bits that XLA:CPU gives.

Both generators (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") encrypt a counter, one block of 32-bit
words for each value of it, so all blocks are computed at once as arrays.
"""

from __future__ import annotations

import math

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import RngAlgorithm
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape, TupleShape
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import U32, U64
from hlo_tools.passes.expand.bit_patterns import from_bits
from hlo_tools.passes.expand.bitcasts import reinterpret
from hlo_tools.passes.rewriting import rule_pass
from hlo_tools.passes.shorthands import scalars, stack

RULES = rule_pass(
    "rng-bit-generator-expander",
    "Rewrite each `rng-bit-generator` as arithmetic. `rng_default` is Philox, as in XLA:CPU.",
    forced=True,
    required=True,
)

_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_THREE_FRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREE_FRY_PARITY = 0x1BD11BDA


@RULES.rule(ops.RngBitGenerator, static_only=True)
def expand_bit_generator(instr: Instruction[ops.RngBitGenerator], b: Builder) -> Instruction | None:
    """The state's first 64 bits are the key, and a counter follows them."""
    state, result = instr.operands[0], instr.shape.arrays()[-1]
    count, spare = divmod(state.array.size * state.array.type.bits, 64)
    if count < 2 or spare:
        return None
    words = scalars(b, b.reshape(reinterpret(b, state, U64), [count]))
    generate = _three_fry if instr.op.algorithm is RngAlgorithm.THREE_FRY else _philox
    bits, counter = generate(b, words, result)
    bits = from_bits(b, bits, result.type)
    if not isinstance(instr.shape, TupleShape):
        return bits
    words[1 : 1 + len(counter)] = counter
    return b.tuple_of([b.reshape(reinterpret(b, stack(b, words, 0), state.array.type), state.array.dims), bits])


def add_128(b: Builder, low: Instruction, high: Instruction, step: Instruction | int) -> list[Instruction]:
    low_sum = low + step
    carry = b.convert(low_sum < low, U64)
    return [low_sum, b.adopt(high + carry)]


def _philox(b: Builder, state: list[Instruction], result: ArrayShape) -> tuple[Instruction, list[Instruction]]:
    """The bits and the next counter. In a state of two, the key is also the counter's high half."""
    key, low, high = state[0], state[1], state[2 if len(state) > 2 else 0]
    per_block = 2 if result.type.bits == 64 else 4
    blocks = ceil_div(result.size, per_block)
    counters = add_128(b, low, high, b.iota(ArrayShape(U64, [blocks]), 0))
    words = _philox_rounds(b, _halves(b, key), [word for half in counters for word in _halves(b, half)])
    if per_block == 2:
        words = [_joined(b, *words[:2]), _joined(b, *words[2:])]
    flat = b.slice(b.reshape(stack(b, words, 1), [blocks * per_block]), 0, 0, result.size)
    return b.reshape(flat, result.dims), add_128(b, low, high, blocks)[: len(state) - 1]


def _philox_rounds(b: Builder, key: list[Instruction], x: list[Instruction]) -> list[Instruction]:
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(b, b.convert(word, U64) * multiplier)
            for word, multiplier in zip(x[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        x = [_xor(b, high1, x[1], key[0]), low1, _xor(b, high0, x[3], key[1]), low0]
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    return x


def _three_fry(b: Builder, state: list[Instruction], result: ArrayShape) -> tuple[Instruction, list[Instruction]]:
    """A block gives one 64-bit element, or two narrower ones that are neighbours along one dimension."""
    dims, is_wide = list(result.dims or [1]), result.type.bits == 64
    along = next((d for d, size in enumerate(dims) if size % 2 == 0), dims.index(max(dims)))
    length = dims[along]
    if not is_wide:
        dims[along] = (length + 1) // 2
    blocks = math.prod(dims)
    counters = b.iota(ArrayShape(U64, [blocks]), 0) + state[1]
    words = three_fry_rounds(b, _halves(b, state[0]), _halves(b, counters))
    if is_wide:
        bits = _joined(b, *words)
    else:
        pairs = stack(b, [b.reshape(word, dims) for word in words], along + 1)
        bits = b.slice(b.reshape(pairs, (*dims[:along], 2 * dims[along], *dims[along + 1 :])), along, 0, length)
    return b.reshape(bits, result.dims), [state[1] + blocks]


def three_fry_rounds(b: Builder, key: list[Instruction], counter: list[Instruction]) -> list[Instruction]:
    keys = [*key, _xor(b, key[0], key[1], _THREE_FRY_PARITY)]
    x, y = (word + part for word, part in zip(counter, key, strict=True))
    for injection in range(1, 6):
        for distance in _THREE_FRY_ROTATIONS[(injection - 1) % 2]:
            x = x + y
            left, right = y << distance, y >> (32 - distance)
            y = x ^ (left | right)
        x = x + keys[injection % 3]
        y = y + (keys[(injection + 1) % 3] + injection)
    return [x, y]


def _halves(b: Builder, x: Instruction) -> list[Instruction]:
    return [b.convert(x, U32), b.convert(x >> 32, U32)]


def _joined(b: Builder, low: Instruction, high: Instruction) -> Instruction:
    return b.convert(low, U64) | (b.convert(high, U64) << 32)


def _xor(b: Builder, x: Instruction, y: Instruction, z: Instruction | int) -> Instruction:
    return x ^ y ^ z
