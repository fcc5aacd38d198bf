"""The routines that work on packed panels.

A panel holds 32 rows of the lhs or 32 columns of the rhs. It has a header, and then two tiles for each step along K. A
tile is 16 by 16 words of 32 bits, and a word holds neighbours along K. A row of a tile runs along K in the lhs, and
along N in the rhs.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hlo_tools.backend.cpu.nest.transposes import transposed
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import FLOAT, I8, I16, I32, I64, PTR, Function, Value
from hlo_tools.backend.target import Target
from hlo_tools.ir.types import BF16, ElementType

SIDE, ROW_BYTES = 16, 64  # of a tile
PANEL, TILE_BYTES = 2 * SIDE, SIDE * ROW_BYTES
HEADER_BYTES, STEP_BYTES = 64, 2 * TILE_BYTES
_WORDS = I32.vector(SIDE)

_SUM_TILES, _LHS_TILES, _RHS_TILES = range(4), (4, 5), (6, 7)  # numbers of registers
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[ROW_BYTES] * 8, *[SIDE] * 8)  # palette 1, with every tile whole

# A bf16 with the biased exponent e is a multiple of 2^(e - 134). If two exponents add up to this, then every product
# and every sum of products is a multiple of 2^-126, and so is not subnormal.
_LEAST_EXPONENT_SUM = 2 * 134 - 126
_SUBNORMAL_EXPONENT = -1000
_MANTISSA_BITS = 7
_FMA_ROWS = 4


@contextmanager
def configured_tiles(b: LoopBuilder) -> Iterator[None]:
    """Tiles that are released cost the system nothing when it switches threads."""
    b.call("llvm.x86.ldtilecfg", b.table(_CONFIGURATION))
    yield
    b.call("llvm.x86.tilerelease")


def _call(b: PhaseBuilder, name: str, build: Callable[[Target], Function], *arguments: Value) -> None:
    b.kernel.add_routine(name, partial(build, b.target))
    b.call(name, *arguments)


# After packing


def transpose_tiles(b: PhaseBuilder, panel: Value, steps: int) -> None:
    """In place, which turns a panel of one operand into a panel of the other."""
    _call(b, "amx.transpose", _transposing_function, b.offset(panel, HEADER_BYTES), b.index(steps * STEP_BYTES))


def _transposing_function(target: Target) -> Function:
    b = LoopBuilder(target, (PTR, I64))
    tiles, nbytes = b.parameters
    with b.loop(0, nbytes, TILE_BYTES) as offset:
        rows = [b.offset(b.offset(tiles, offset), row * ROW_BYTES) for row in range(SIDE)]
        for pointer, words in zip(rows, transposed(b, [b.load(row, _WORDS) for row in rows]), strict=True):
            b.store(pointer, words)
    return b.finish()


def note_least_exponent(b: PhaseBuilder, panel: Value, steps: int) -> None:
    """Write to the header of a panel of bf16 the least exponent of its elements, other than zeros."""
    _call(b, "amx.least_exponent", _least_exponent_function, panel, b.index(steps * STEP_BYTES))


def _least_exponent_function(target: Target) -> Function:
    b, vector = LoopBuilder(target, (PTR, I64)), I16.vector(ROW_BYTES // 2)
    panel, nbytes = b.parameters

    def lower(offset: Value, least: Sequence[Value]) -> list[Value]:
        rows = (b.load(b.offset(panel, offset + n * ROW_BYTES), vector) for n in range(len(least)))
        return [b.op("umin", x, (row & 0x7FFF) - 1) for x, row in zip(least, rows, strict=True)]  # zero wraps around

    x, y = b.for_loop(HEADER_BYTES, nbytes + HEADER_BYTES, 2 * ROW_BYTES, [b.constant(vector, -1)] * 2, lower)
    least = b.op("umin", x, y)
    while (half := least.lanes // 2) > 0:
        least = b.op("umin", *(b.shuffle(least, least, range(first, first + half)) for first in (0, half)))
    exponent = b.op("lshr", b.cast("zext", least, I32) + 1, _MANTISSA_BITS)
    b.store(panel, b.select(b.compare("eq", exponent, 0), _SUBNORMAL_EXPONENT, exponent))
    return b.finish()


# Multiplying


def multiply_panels(
    b: PhaseBuilder,
    types: Sequence[ElementType],
    panels: Sequence[Value],
    sums: Value,
    stride: int,
    steps: Sequence[Value],
) -> None:
    """Add to 32 by 32 sums the products of the steps from `steps[0]` below `steps[1]`. Step 0 starts from zeros.

    The rows of the sums are `stride` bytes apart.
    """
    instruction = "tdpbf16ps" if types[0] is BF16 else f"tdpb{''.join('us'[x.is_signed] for x in types)}d"
    arguments = *panels, sums, b.index(stride), *steps
    with_tiles = partial(_call, b, f"amx.{instruction}", partial(_tile_function, instruction), *arguments)
    if types[0] is not BF16:
        with_tiles()
        return
    is_exact = b.compare("sge", b.load(panels[0], I32) + b.load(panels[1], I32), _LEAST_EXPONENT_SUM)
    with b.when(is_exact):
        with_tiles()
    with b.when(~is_exact):
        _call(b, "amx.with_subnormals", _fma_function, *arguments)


def _step_of(b: LoopBuilder, panel: Value, step: Value) -> Value:
    return b.offset(panel, step * STEP_BYTES + HEADER_BYTES)


def _tile_function(instruction: str, target: Target) -> Function:
    b = LoopBuilder(target, (PTR, PTR, PTR, I64, I64, I64))
    lhs, rhs, sums, stride, first, end = b.parameters

    def emit(name: str, *operands: int | Value) -> None:
        b.call(f"llvm.x86.{name}", *(b.constant(I8, x) if isinstance(x, int) else x for x in operands))

    corners = [b.offset(sums, stride * (tile // 2 * SIDE) + tile % 2 * ROW_BYTES) for tile in _SUM_TILES]
    with b.when(b.compare("eq", first, 0)):
        for tile in _SUM_TILES:
            emit("tilezero", tile)
    with b.when(b.compare("ne", first, 0)):
        for tile in _SUM_TILES:
            emit("tileloadd64", tile, corners[tile], stride)
    with b.loop(first, end) as step:
        for tile in _SUM_TILES:
            i, j = divmod(tile, 2)
            if j == 0:
                emit("tileloadd64", _LHS_TILES[i], b.offset(_step_of(b, lhs, step), i * TILE_BYTES), b.index(ROW_BYTES))
            if i == 0:  # with the hint not to keep it, so that the lhs stays in the L1 cache
                emit(
                    "tileloaddt164", _RHS_TILES[j], b.offset(_step_of(b, rhs, step), j * TILE_BYTES), b.index(ROW_BYTES)
                )
            emit(instruction, tile, _LHS_TILES[i], _RHS_TILES[j])
    for tile in _SUM_TILES:
        emit("tilestored64", tile, corners[tile], stride)
    return b.finish()


def _fma_function(target: Target) -> Function:
    """The same sums of bf16, in vector registers."""
    b, vector = LoopBuilder(target, (PTR, PTR, PTR, I64, I64, I64)), FLOAT.vector(SIDE)
    lhs, rhs, sums, stride, first, end = b.parameters

    def widened(words: Value) -> list[Value]:
        return [
            b.cast("bitcast", half, FLOAT) for half in (b.splat(words, SIDE) << 16, b.splat(words, SIDE) & -(1 << 16))
        ]

    def add_word(top: Value, number: Value, before: Sequence[Value]) -> list[Value]:
        step, word = b.op("udiv", number, SIDE), number & (SIDE - 1)
        rows, columns = b.offset(_step_of(b, lhs, step), top * SIDE + word, I32), _step_of(b, rhs, step)
        xs = [widened(b.load(b.offset(rows, i * ROW_BYTES), I32)) for i in range(_FMA_ROWS)]
        ys = [widened(b.load(b.offset(columns, word * ROW_BYTES + j * TILE_BYTES), _WORDS)) for j in range(2)]
        pairs = [(x, y) for x in xs for y in ys]
        return [b.fma(x[1], y[1], b.fma(x[0], y[0], total)) for (x, y), total in zip(pairs, before, strict=True)]

    with b.loop(0, PANEL, _FMA_ROWS) as top:
        pointers = [b.offset(sums, stride * (top + i) + j * ROW_BYTES) for i in range(_FMA_ROWS) for j in range(2)]
        initial = [b.load(pointer, vector, b.compare("ne", first, 0)) for pointer in pointers]
        totals = b.for_loop(first * SIDE, end * SIDE, 1, initial, partial(add_word, top))
        for pointer, total in zip(pointers, totals, strict=True):
            b.store(pointer, total)
    return b.finish()
