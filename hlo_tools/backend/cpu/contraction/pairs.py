"""Products of narrow integers, two at a time.

x86 multiplies 32-bit lanes slowly, but has one quick instruction that multiplies both 16-bit halves of each lane and
adds the two products. So each factor is packed with two steps of the sum in every element, and the sum is half as long.
"""

from __future__ import annotations

from hlo_tools.analysis.affine import Index, Var, index_of, vars_of
from hlo_tools.analysis.contractions import Contraction, GemmOperand, substituted
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, Type, Value
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div

_HALF = 16


def in_pairs(target: Target, c: Contraction) -> Contraction:
    """The same sums from paired factors, where that is possible and pays."""
    factors, type = (c.lhs, c.rhs), c.lhs.instr.array.type
    if not (target.triple.startswith("x86_64") and type.is_integer and type.bits == 2 * _HALF):
        return c
    loop = next((loop for loop in reversed(c.k) if all(_can_pair(factor, loop) for factor in factors)), None)
    if loop is None or not all(_fits_half(factor.instr) for factor in factors):
        return c
    pair = Var(ceil_div(loop.size, 2))
    depth = tuple(x for x in (pair if x is loop else x for x in c.k) if x.size > 1)
    return c._replace(lhs=_paired(c.lhs, loop, pair), rhs=_paired(c.rhs, loop, pair), k=depth, is_paired=True)


def multiply_pairs(b: LoopBuilder, x: Value, y: Value) -> Value:
    """LLVM knows this form as `pmaddwd`."""
    lanes, halves = y.lanes, Type("i", _HALF, 2 * y.lanes)
    x, y = (b.cast("sext", b.reinterpret(b.splat(factor, lanes), halves), I32) for factor in (x, y))
    products = x * y
    even, odd = (b.shuffle(products, products, range(first, 2 * lanes, 2)) for first in (0, 1))
    return even + odd


def _fits_half(x: Instruction) -> bool:
    """Whether every value is that of a signed 16-bit integer."""
    while x.array.type.is_integer:
        if x.array.type.limits[1] < 1 << _HALF - 1:
            return True
        if not isinstance(x.op, ops.Convert | ops.Pad) or not all(map(_is_zero, x.operands[1:])):
            return False
        source = x.operands[0].array.type
        if x.array.type.bits < 2 * _HALF and source.is_signed:  # a negative value would become a large one
            return False
        x = x.operands[0]
    return False


def _is_zero(x: Instruction) -> bool:
    return isinstance(x.op, ops.Constant) and not x.op.literal.values().any()


def _dimension(factor: GemmOperand, loop: Var) -> int:
    return next(d for d, index in enumerate(factor.point) if loop in index.terms)


def _can_pair(factor: GemmOperand, loop: Var) -> bool:
    """The loop must run along a whole dimension, or else begin at even positions and take an even number of steps."""
    d = _dimension(factor, loop)
    rest = factor.point[d] - index_of(loop)
    is_whole = not rest.terms and factor.instr.array.dims[d] == loop.size
    is_even = not any(n % 2 for n in (loop.size, rest.constant, *rest.terms.values()))
    return loop not in rest.terms and (is_whole or is_even)


def _paired(factor: GemmOperand, loop: Var, pair: Var) -> GemmOperand:
    b, x, d = DraftBuilder(), factor.instr, _dimension(factor, loop)
    padding = [PadDim(0, size % 2 * (n == d), 0) for n, size in enumerate(x.array.dims)]
    x = b.pad(x, b.constant(x.array.type, 0), padding)
    low, high = (b.slice(x, d, first, x.array.dims[d], 2) for first in (0, 1))
    low = b.emit(ops.And(), low, b.full(low.array, (1 << _HALF) - 1))
    both = b.emit(ops.Or(), low, b.emit(ops.ShiftLeft(), high, b.full(high.array, _HALF)))
    values: dict[Var, Index] = {var: index_of(var) for var in vars_of(factor.point)} | {loop: index_of(pair) * 2}
    point = substituted(factor.point, values)
    return GemmOperand(both, (*point[:d], point[d] // 2, *point[d + 1 :]), factor.free)
