"""Rules for arithmetic. Complex numbers have few: (inf + 0i) * 1 is (inf + NaN i)."""

from __future__ import annotations

import math

from hlo_tools.analysis.reducers import all_ones, identity_of
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import F6E2M3FN, F8E8M0FNU
from hlo_tools.passes.patterns import is_constant, same_number, uniform_value
from hlo_tools.passes.rewriting import Licence, Rules
from hlo_tools.passes.simplify.constant_folding import fold_constant

RULES = Rules()
rule = RULES.rule

_ROUNDINGS = (ops.Floor, ops.Ceil, ops.RoundNearestAfz, ops.RoundNearestEven)


@rule(ops.Elementwise, ops.Convert, ops.BitcastConvert, ops.Reshape, ops.Slice)
def fold_scalar(instr: Instruction, b: Builder) -> Instruction | None:
    """op(constants) -> constant for a single element, so that the rules for its users see the value in this round"""
    return fold_constant(instr, b) if instr.array.size == 1 else None


@rule(ops.Binary)
def constant_to_the_right(instr: Instruction, b: Builder) -> Instruction | None:
    """c + x -> x + c, so that the other rules need look on one side only"""
    x, y = instr.operands
    commutes = instr.op.traits & Trait.COMMUTATIVE and not x.array.type.is_complex
    return b.emit(instr.op, y, x) if commutes and is_constant(x) and not is_constant(y) else None


@rule(ops.Binary)
def drop_identity(instr: Instruction, b: Builder) -> Instruction | None:
    """x * 1, x - 0, x + -0, max(x, -inf), x & ~0, ... -> x"""
    x, y = instr.operands
    value = uniform_value(y)
    return x if value is not None and same_number(identity_of(instr.op, x.array.type), value) else None


@rule(ops.Add, ops.Subtract, floats_need=Licence.FINITE)
def drop_either_zero(instr: Instruction, b: Builder) -> Instruction | None:
    """x + 0 -> x. It is wrong for x = -0."""
    return instr.operands[0] if uniform_value(instr.operands[1]) == 0 else None


@rule(ops.Multiply, ops.And, ops.Or, floats_need=Licence.FINITE)
def absorb(instr: Instruction, b: Builder) -> Instruction | None:
    """x * 0 -> 0, x & 0 -> 0, x | ~0 -> ~0. For floats, inf * 0 is NaN."""
    absorbing = all_ones(instr.array.type) if isinstance(instr.op, ops.Or) else 0
    return instr.operands[1] if uniform_value(instr.operands[1]) == absorbing else None


@rule(ops.Subtract, ops.Xor, floats_need=Licence.FINITE)
def cancel_self(instr: Instruction, b: Builder) -> Instruction | None:
    """x - x -> 0. Exact for integers; inf - inf is NaN."""
    x, y = instr.operands
    return b.zeros(instr.array) if x is y else None


@rule(ops.And, ops.Or, ops.Maximum, ops.Minimum)
def drop_repeated_operand(instr: Instruction, b: Builder) -> Instruction | None:
    """max(x, x) -> x, and max(max(x, y), y) -> max(x, y)"""
    x, y = instr.operands
    if x is y:
        return x
    for inner, repeated in ((x, y), (y, x)):
        if type(inner.op) is type(instr.op) and repeated in inner.operands and not x.array.type.is_complex:
            return inner
    return None


@rule(ops.Add, ops.Multiply, ops.And, ops.Or, ops.Xor, floats_need=Licence.REROUND)
def gather_constants(instr: Instruction, b: Builder) -> Instruction | None:
    """(x + c) + d -> x + (c + d), which constant folding finishes"""
    inner, d = instr.operands
    if inner.op != instr.op or len(inner.users) > 1 or not is_constant(d):
        return None
    x, c = inner.operands
    return b.emit(instr.op, x, b.emit(instr.op, c, d)) if not is_constant(x) and _fold_together(c, d) else None


@rule(ops.Add, ops.Subtract, floats_need=Licence.REROUND)
def gather_offsets(instr: Instruction, b: Builder) -> Instruction | None:
    """(x - c) + d -> x + (d - c), (c - x) + d -> (c + d) - x, and so for any two such steps with a subtraction"""
    inner, d = instr.operands
    if type(inner.op) not in (ops.Add, ops.Subtract) or len(inner.users) > 1 or not is_constant(d):
        return None
    (x, c), subtracts = inner.operands, isinstance(inner.op, ops.Subtract)
    if not (subtracts or isinstance(instr.op, ops.Subtract)) or is_constant(x) == is_constant(c):
        return None
    if not (instr.array.type.is_integer or instr.array.type.bits >= 16):  # tiny floats may lack negative numbers
        return None
    if is_constant(x):
        return b.emit(inner.op, b.emit(instr.op, x, d), c) if _fold_together(x, d) else None
    if not _fold_together(c, d):
        return None
    return b.emit(inner.op, x, b.emit(ops.Add() if inner.op == instr.op else ops.Subtract(), c, d))


def _fold_together(x: Instruction, y: Instruction) -> bool:
    """Whether both are constants, perhaps behind broadcasts, and an op on them needs no more data than one has."""
    if not is_constant(x) or not is_constant(y):
        return False
    if not all((z.operands[0] if z.operands else z).op.literal.is_known for z in (x, y)):
        return False
    first, second = (set(z.op.dimensions if z.operands else range(z.array.rank)) for z in (x, y))
    return first <= second or second <= first or uniform_value(x) is not None or uniform_value(y) is not None


@rule(ops.Subtract, floats_need=Licence.REROUND)
def undo_addition(instr: Instruction, b: Builder) -> Instruction | None:
    """(x + y) - y -> x"""
    match instr.operands:
        case [Instruction(ops.Add(), [y, x]), subtrahend] if subtrahend is y:
            return x
        case [Instruction(ops.Add(), [x, y]), subtrahend] if subtrahend is y:
            return x
    return None


@rule(ops.Add, ops.Subtract, floats_need=Licence.REROUND)
def factor_out(instr: Instruction, b: Builder) -> Instruction | None:
    """x * z + y * z -> (x + y) * z"""
    left, right = instr.operands
    if not all(isinstance(term.op, ops.Multiply) and len(term.users) == 1 for term in (left, right)):
        return None
    z = next((factor for factor in left.operands if factor in right.operands), None)
    if z is None or not (instr.array.type.is_integer or instr.array.type.is_float):
        return None
    x, y = _other_operand(left, z), _other_operand(right, z)
    return b.emit(ops.Multiply(), b.emit(instr.op, x, y), z)


def _other_operand(binary: Instruction, known: Instruction) -> Instruction:
    first, second = binary.operands
    return second if first is known else first


@rule(ops.Divide)
def divide_by_power_of_two(instr: Instruction, b: Builder) -> Instruction | None:
    """x / 4 -> x * 0.25, where the type holds the reciprocal exactly"""
    type, divisor = instr.array.type, uniform_value(instr.operands[1])
    if not type.is_float or divisor is None or abs(math.frexp(divisor)[0]) != 0.5:
        return None
    exact = math.isfinite(1 / divisor) and Literal.of(type, 1 / divisor).values().item() == 1 / divisor
    return b.emit(ops.Multiply(), instr.operands[0], b.full(instr.array, 1 / divisor)) if exact else None


@rule(ops.Divide, floats_need=Licence.REROUND)
def multiply_by_reciprocal(instr: Instruction, b: Builder) -> Instruction | None:
    """x / c -> x * (1 / c), and x / sqrt(y) -> x * rsqrt(y)"""
    x, y = instr.operands
    if not instr.array.type.is_float:
        return None
    if isinstance(y.op, ops.Sqrt) and len(y.users) == 1:
        return b.emit(ops.Multiply(), x, b.emit(ops.Rsqrt(), y.operands[0]))
    divisor = uniform_value(y)
    return b.emit(ops.Multiply(), x, b.full(instr.array, 1 / divisor)) if divisor else None


@rule(ops.Divide, floats_need=Licence.REROUND)
def merge_divisions(instr: Instruction, b: Builder) -> Instruction | None:
    """(x / y) / z -> x / (y * z), and x / (y / z) -> (x * z) / y"""
    match instr.operands if instr.array.type.is_float else ():
        case [Instruction(ops.Divide(), [x, y]) as inner, z] if len(inner.users) == 1:
            return b.emit(instr.op, x, b.emit(ops.Multiply(), y, z))
        case [x, Instruction(ops.Divide(), [y, z]) as inner] if len(inner.users) == 1:
            return b.emit(instr.op, b.emit(ops.Multiply(), x, z), y)
    return None


@rule(ops.Multiply, ops.Divide, floats_need=Licence.REROUND)
def merge_exponentials(instr: Instruction, b: Builder) -> Instruction | None:
    """exp(x) * exp(y) -> exp(x + y), and exp(x) / exp(y) -> exp(x - y)"""
    x, y = instr.operands
    if not isinstance(x.op, ops.Exponential) or y.op != x.op or len(x.users) > 1 or len(y.users) > 1:
        return None
    combine = ops.Add() if isinstance(instr.op, ops.Multiply) else ops.Subtract()
    return b.emit(x.op, b.emit(combine, *x.operands, *y.operands))


@rule(ops.Power)
def exact_power(instr: Instruction, b: Builder) -> Instruction | None:
    """x^0 -> 1, even for NaN; x^2 -> x * x; x^-1 -> 1 / x. Each rounds at most once."""
    x, type, exponent = instr.operands[0], instr.array.type, uniform_value(instr.operands[1])
    if type.is_complex or type is F8E8M0FNU:  # a product that underflows there may be NaN
        return None
    if exponent == 0:
        return b.full(instr.array, 1)
    if exponent == 2:
        return b.emit(ops.Multiply(), x, x)
    return b.emit(ops.Divide(), b.full(instr.array, 1), x) if exponent == -1 and type.is_float else None


@rule(ops.Power, floats_need=Licence.REROUND)
def small_power(instr: Instruction, b: Builder) -> Instruction | None:
    """x^3 -> x * x * x, and x^4 -> (x * x) * (x * x)"""
    x, exponent = instr.operands[0], uniform_value(instr.operands[1])
    if exponent not in (3, 4):
        return None
    square = b.emit(ops.Multiply(), x, x)
    return b.emit(ops.Multiply(), square, x if exponent == 3 else square)


@rule(ops.Power, floats_need=Licence.FINITE)
def power_to_root(instr: Instruction, b: Builder) -> Instruction | None:
    """x^0.5 -> sqrt(x), and x^-0.5 -> rsqrt(x). They differ at -inf and -0."""
    exponent = uniform_value(instr.operands[1])
    return (
        b.emit(ops.Sqrt() if exponent == 0.5 else ops.Rsqrt(), instr.operands[0]) if exponent in (0.5, -0.5) else None
    )


@rule(ops.Log, floats_need=Licence.REROUND)
def log_of_exponential(instr: Instruction, b: Builder) -> Instruction | None:
    """log(exp(x)) -> x"""
    inner = instr.operands[0]
    return inner.operands[0] if isinstance(inner.op, ops.Exponential) and instr.array.type.is_float else None


@rule(ops.Sqrt, floats_need=Licence.REROUND)
def root_of_square(instr: Instruction, b: Builder) -> Instruction | None:
    """sqrt(x * x) -> abs(x)"""
    match instr.operands[0]:
        case Instruction(ops.Multiply(), [x, y]) if x is y and instr.array.type.is_float:
            return b.emit(ops.Abs(), x)
    return None


@rule(*_ROUNDINGS)
def round_once(instr: Instruction, b: Builder) -> Instruction | None:
    """floor(ceil(x)) -> ceil(x), and likewise for any two roundings to an integer"""
    x, type = instr.operands[0], instr.array.type
    gives_integers = type not in (F8E8M0FNU, F6E2M3FN)  # one has no 0; the other saturates, so that ceil(7.5) is 7.5
    return x if isinstance(x.op, _ROUNDINGS) and gives_integers else None


@rule(ops.Real, ops.Imag)
def take_part(instr: Instruction, b: Builder) -> Instruction | None:
    """real(complex(x, y)) -> x, and real(x) -> x for a real x; likewise imag"""
    x, is_imaginary = instr.operands[0], isinstance(instr.op, ops.Imag)
    if not x.array.type.is_complex:
        return b.zeros(instr.array) if is_imaginary else x
    return x.operands[is_imaginary] if isinstance(x.op, ops.Complex) else None


@rule(ops.Complex)
def join_parts(instr: Instruction, b: Builder) -> Instruction | None:
    """complex(real(z), imag(z)) -> z"""
    match instr.operands:
        case [Instruction(ops.Real(), [z]), Instruction(ops.Imag(), [w])] if z is w:
            return z
    return None
