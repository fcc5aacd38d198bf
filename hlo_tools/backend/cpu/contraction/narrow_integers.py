"""Products of narrow integers, two or four at a time.

x86 multiplies 32-bit lanes slowly, but `pmaddwd` multiplies both 16-bit halves of each lane and adds the two products.
VNNI's `vpdpbusd` does the same with four bytes. So each operand is packed with neighbours along K in every 32-bit word,
and K is that much shorter.

`vpdpbusd` takes one unsigned and one signed operand. Where both are of one kind, the lhs is biased by 128, and the
microkernel takes off what the bias adds. Sums wrap, so this is exact.
"""

from __future__ import annotations

from typing import Literal

from hlo_tools.analysis.affine import Index, Var, index_of, vars_of
from hlo_tools.analysis.contractions import Contraction, GemmOperand, narrow_type, substituted, with_words
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I8, I16, I32, Value
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import S8, S16, U8

# What a word of each operand holds. For bytes, the letters say whether the lhs and the rhs are signed.
Words = Literal["halves", "ss", "su", "us", "uu"]
HALVES, BYTES = 2, 4  # in a word
BIAS = 0x80808080


def has_vnni(target: Target) -> bool:
    return ("avx512vnni" if target.vector_bits == 512 else "avxvnni") in target.features and target.vector_bits >= 256


def packable_loop(c: Contraction, count: int) -> Var | None:
    """A loop of K whose iterations can be taken `count` at a time, if the types allow it."""
    operands, types = (c.lhs, c.rhs), (S8, U8, S16) if count == HALVES else (S8, U8)
    if not (
        c.accumulator.is_integer and c.accumulator.bits == 32 and all(narrow_type(x.instr) in types for x in operands)
    ):
        return None
    return next((loop for loop in reversed(c.k) if all(_can_shorten(x, loop, count) for x in operands)), None)


def with_packed_words(c: Contraction, loop: Var, count: int) -> Contraction:
    """The same sums, if each product is computed by `multiply_add`."""
    shorter = Var(ceil_div(loop.size, count))
    k = tuple(x for x in (shorter if x is loop else x for x in c.k) if x.size > 1)
    return c._replace(lhs=_packed(c.lhs, loop, shorter, count), rhs=_packed(c.rhs, loop, shorter, count), k=k)


def bytes_of(c: Contraction) -> Words:
    """For a contraction of 8-bit integers that has not been packed yet."""
    if narrow_type(c.lhs.instr) is S8:
        return "ss" if narrow_type(c.rhs.instr) is S8 else "su"
    return "us" if narrow_type(c.rhs.instr) is S8 else "uu"


def is_biased(words: Words | None) -> bool:
    return words in ("ss", "uu")


def with_biased_lhs(c: Contraction) -> Contraction:
    b, x = DraftBuilder(), c.lhs.instr
    return c._replace(lhs=c.lhs._replace(instr=b.emit(ops.Xor(), x, b.full(x.array, BIAS))))


def multiply_add(b: LoopBuilder, words: Words, x: Value, y: Value, accumulator: Value) -> Value:
    """`x` is a word of the lhs, and `y` a vector of the rhs."""
    lanes = y.lanes
    if words == "halves":  # LLVM selects `pmaddwd` or `vpdpwssd` for this pattern, where the processor has them
        x, y = (b.cast("sext", b.reinterpret(b.splat(v, lanes), I16.vector(HALVES * lanes)), I32) for v in (x, y))
        products = x * y
        even, odd = (b.shuffle(products, products, range(first, 2 * lanes, 2)) for first in (0, 1))
        return accumulator + (even + odd)
    unsigned_first = (x, y) if words[1] == "s" else (y, x)
    operands = (b.reinterpret(b.splat(v, lanes), I8.vector(BYTES * lanes)) for v in unsigned_first)
    total = b.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", accumulator, *operands, returns=accumulator.type)
    assert total is not None
    return total


def _dimension(operand: GemmOperand, loop: Var) -> int:
    return next(d for d, index in enumerate(operand.point) if loop in index.terms)


def _can_shorten(operand: GemmOperand, loop: Var, count: int) -> bool:
    """The loop must run along a whole dimension, or else begin and end at multiples of `count`."""
    d = _dimension(operand, loop)
    rest = operand.point[d] - index_of(loop)
    is_whole = not rest.terms and operand.instr.array.dims[d] == loop.size
    is_aligned = not any(n % count for n in (loop.size, rest.constant, *rest.terms.values()))
    return loop not in rest.terms and (is_whole or is_aligned)


def _packed(operand: GemmOperand, loop: Var, shorter: Var, count: int) -> GemmOperand:
    d = _dimension(operand, loop)
    values: dict[Var, Index] = {var: index_of(var) for var in vars_of(operand.point)} | {
        loop: index_of(shorter) * count
    }
    point = substituted(operand.point, values)
    words = with_words(operand.instr, d, 32 // count)
    return GemmOperand(words, (*point[:d], point[d] // count, *point[d + 1 :]), operand.free)
