"""Products of narrow integers, two at a time.

x86 multiplies 32-bit lanes slowly, but `pmaddwd` multiplies both 16-bit halves of each lane and adds the two products.
So each operand is packed with two neighbours along K in every 32-bit element, and K is half as long.
"""

from __future__ import annotations

from hlo_tools.analysis.affine import Index, Var, index_of, vars_of
from hlo_tools.analysis.contractions import Contraction, GemmOperand, substituted
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, Type, Value
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div

_HALF_BITS = 16


def packable_loop(c: Contraction) -> Var | None:
    """A loop of K whose iterations can be taken two at a time, if the types allow it."""
    operands, type = (c.lhs, c.rhs), c.accumulator
    if not (type.is_integer and type.bits == 2 * _HALF_BITS and all(_fits_half(x.instr) for x in operands)):
        return None
    return next((loop for loop in reversed(c.k) if all(_can_halve(x, loop) for x in operands)), None)


def with_packed_halves(c: Contraction, loop: Var) -> Contraction:
    """The same sums, if each product is computed by `multiply_add_halves`."""
    halved = Var(ceil_div(loop.size, 2))
    k = tuple(x for x in (halved if x is loop else x for x in c.k) if x.size > 1)
    return c._replace(lhs=_packed(c.lhs, loop, halved), rhs=_packed(c.rhs, loop, halved), k=k)


def multiply_add_halves(b: LoopBuilder, x: Value, y: Value, accumulator: Value) -> Value:
    """LLVM selects `pmaddwd` for this pattern. On other processors it gives the same result more slowly."""
    lanes, halves = y.lanes, Type("i", _HALF_BITS, 2 * y.lanes)
    x, y = (b.cast("sext", b.reinterpret(b.splat(operand, lanes), halves), I32) for operand in (x, y))
    products = x * y
    even, odd = (b.shuffle(products, products, range(first, 2 * lanes, 2)) for first in (0, 1))
    return accumulator + (even + odd)


def _fits_half(x: Instruction) -> bool:
    """Whether every value is that of a signed 16-bit integer."""
    while x.array.type.is_integer:
        if x.array.type.limits[1] < 1 << _HALF_BITS - 1:
            return True
        if not isinstance(x.op, ops.Convert | ops.Pad) or not all(map(_is_zero, x.operands[1:])):
            return False
        source = x.operands[0].array.type
        if x.array.type.bits < 2 * _HALF_BITS and source.is_signed:  # a negative value would become a large one
            return False
        x = x.operands[0]
    return False


def _is_zero(x: Instruction) -> bool:
    return isinstance(x.op, ops.Constant) and not x.op.literal.values().any()


def _dimension(operand: GemmOperand, loop: Var) -> int:
    return next(d for d, index in enumerate(operand.point) if loop in index.terms)


def _can_halve(operand: GemmOperand, loop: Var) -> bool:
    """The loop must run along a whole dimension, or else begin at even positions and have an even trip count."""
    d = _dimension(operand, loop)
    rest = operand.point[d] - index_of(loop)
    is_whole = not rest.terms and operand.instr.array.dims[d] == loop.size
    is_even = not any(n % 2 for n in (loop.size, rest.constant, *rest.terms.values()))
    return loop not in rest.terms and (is_whole or is_even)


def _packed(operand: GemmOperand, loop: Var, halved: Var) -> GemmOperand:
    b, x, d = DraftBuilder(), operand.instr, _dimension(operand, loop)
    padding = [PadDim(0, size % 2 * (n == d), 0) for n, size in enumerate(x.array.dims)]
    x = b.pad(x, b.constant(x.array.type, 0), padding)
    low, high = (b.slice(x, d, first, x.array.dims[d], 2) for first in (0, 1))
    low = b.emit(ops.And(), low, b.full(low.array, (1 << _HALF_BITS) - 1))
    both = b.emit(ops.Or(), low, b.emit(ops.ShiftLeft(), high, b.full(high.array, _HALF_BITS)))
    values: dict[Var, Index] = {var: index_of(var) for var in vars_of(operand.point)} | {loop: index_of(halved) * 2}
    point = substituted(operand.point, values)
    return GemmOperand(both, (*point[:d], point[d] // 2, *point[d + 1 :]), operand.free)
