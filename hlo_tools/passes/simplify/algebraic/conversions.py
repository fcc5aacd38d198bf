"""Rules for conversions between element types."""

from __future__ import annotations

from hlo_tools.analysis.ranges import holds
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import PRED, ElementType, Specials, widens
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.simplify.algebraic.facts import integer_bounds

RULES = Rules()
rule = RULES.rule

_MOVES = (ops.Concatenate, ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse)


@rule(ops.Convert, ops.BitcastConvert)
def drop_idle_convert(instr: Instruction, b: Builder) -> Instruction | None:
    """A conversion to the type that x has -> x"""
    return instr.operands[0] if instr.operands[0].array.type is instr.array.type else None


@rule(ops.Convert)
def merge_converts(instr: Instruction, b: Builder) -> Instruction | None:
    """convert(convert(x)) -> convert(x), where the first loses nothing that the second would keep"""
    match instr.operands[0]:
        case Instruction(ops.Convert(), [x]) as middle if _is_detour(x, middle.array.type, instr.array.type):
            return b.convert(x, instr.array.type)
    return None


@rule(ops.Convert)
def convert_of_iota(instr: Instruction, b: Builder) -> Instruction | None:
    """convert(iota) -> iota, where both types hold every index"""
    x = instr.operands[0]
    if not isinstance(x.op, ops.Iota) or instr.array.type is PRED:
        return None
    last = x.array.dims[x.op.iota_dimension] - 1
    fits = holds(x.array.type, 0, last) and holds(instr.array.type, 0, last)
    return b.iota(instr.array, x.op.iota_dimension) if fits else None


@rule(ops.BitcastConvert)
def merge_bitcast_converts(instr: Instruction, b: Builder) -> Instruction | None:
    """bitcast-convert(bitcast-convert(x)) -> bitcast-convert(x), also over a reshape. The bits keep their order."""
    middle = instr.operands[0]
    if isinstance(middle.op, ops.Reshape) and len(middle.users) == 1:
        middle = middle.operands[0]
    if not isinstance(middle.op, ops.BitcastConvert):
        return None
    x, result = middle.operands[0], instr.array
    source, target = x.array.type.bits, result.type.bits
    if PRED in (x.array.type, middle.array.type, result.type) or max(source, target) % min(source, target):
        return None
    if x.array.type is result.type:
        return b.reshape(x, result.dims)
    if source < target:
        return b.emit(instr.op, b.reshape(x, (*result.dims, target // source)), shape=result)
    dims = x.array.dims if source == target else (*x.array.dims, source // target)
    return b.reshape(b.emit(instr.op, x, shape=result.with_dims(dims)), result.dims)


@rule(ops.Convert, ops.BitcastConvert)
def cancel_converts_over_move(instr: Instruction, b: Builder) -> Instruction | None:
    """convert(concatenate(convert(x), convert(y))) -> concatenate(x, y), and so for any move and exact round trip"""
    move, type = instr.operands[0], instr.array.type
    if not isinstance(move.op, _MOVES) or len(move.users) > 1:
        return None
    if any(x.op != instr.op or x.operands[0].array.type is not type for x in move.operands):
        return None
    sources, middle = [x.operands[0] for x in move.operands], move.array.type
    if isinstance(instr.op, ops.Convert):
        is_exact = all(widens(type, middle) if type.is_inexact else holds(middle, *integer_bounds(x)) for x in sources)
    elif type.bits == middle.bits:
        is_exact = PRED not in (type, middle)
    else:  # the pieces of an element must stay together
        is_joined = isinstance(move.op, ops.Concatenate) and move.op.dimensions[0] < instr.array.rank
        is_exact = is_joined and PRED not in (type, middle)
    return b.emit(move.op, *sources, shape=instr.array) if is_exact else None


@rule(ops.ReducePrecision)
def drop_idle_rounding(instr: Instruction[ops.ReducePrecision], b: Builder) -> Instruction | None:
    """reduce-precision(x) -> x, where it asks for no fewer bits than the type has, or x has just been through it"""
    op, x, format = instr.op, instr.operands[0], instr.array.type.format
    if format is None or format.specials is not Specials.IEEE:
        return None
    keeps_all = op.exponent_bits >= format.exponent_bits and op.mantissa_bits >= format.mantissa_bits
    return x if keeps_all or x.op == op else None


def _is_detour(x: Instruction, middle: ElementType, target: ElementType) -> bool:
    """The kinds of number differ in how they overflow: integers wrap, while floats become integers by saturating."""
    source = x.array.type
    if source.is_inexact:
        return widens(source, middle)
    if middle.is_integer and target.is_integer and middle.bits >= target.bits:
        return True
    bounds = integer_bounds(x)
    return holds(middle, *bounds) and (not middle.is_float or target.is_float or holds(target, *bounds))
