"""Dots and convolutions in the types that a kernel sums: it converts both operands to the type of its sums."""

from __future__ import annotations

from hlo_tools.analysis.contractions import gemm_sizes, reuses_operands
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import C128, F64, S32, ElementType
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.rewriting import rule_pass

_FEW_TERMS = 2

RULES = rule_pass(
    "contraction-type-expander",
    "Sum each `dot` and `convolution` in a type that holds its operands; make large complex ones from real ones.",
    forced=True,
)


@RULES.rule(ops.Dot, ops.Convolution)
def sum_before_narrowing(instr: Instruction, b: Builder) -> Instruction | None:
    """s32 dot(f32 x, f32 y) -> convert(f64 dot(x, y))"""
    sums, types = accumulator_type(instr.array.type), [x.array.type for x in instr.operands]
    if all(_holds(sums, type) for type in types):
        return None
    wide = C128 if any(type.is_complex for type in (sums, *types)) else F64
    return b.convert(b.emit(instr.op, *instr.operands, shape=instr.array.with_type(wide)), instr.array.type)


def _holds(sums: ElementType, operand: ElementType) -> bool:
    """Integer sums wrap, so it makes no difference when an integer is narrowed."""
    if not operand.is_inexact:
        return True
    return sums.is_inexact and sums.is_complex >= operand.is_complex and sums.real.bits >= operand.real.bits


@RULES.rule(ops.Dot, ops.Convolution)
def sum_in_words(instr: Instruction, b: Builder) -> Instruction | None:
    """s8 dot(x, y) -> convert(s32 dot(x, y)), where it is large: tiled kernels and tensor cores sum in 32 bits"""
    type = instr.array.type
    is_narrow = type.is_integer and type.bits < 32 and not any(x.array.type.is_inexact for x in instr.operands)
    if not is_narrow or not has_static_shapes(instr) or not reuses_operands(instr):
        return None
    return b.convert(b.emit(instr.op, *instr.operands, shape=instr.array.with_type(S32)), type)


@RULES.rule(ops.Dot, ops.Convolution)
def multiply_by_parts(instr: Instruction, b: Builder) -> Instruction | None:
    """dot(p + qi, r + si) -> dot(p, r) - dot(q, s) + (dot(p, s) + dot(q, r))i"""
    type = instr.array.type
    if not type.is_complex or not has_static_shapes(instr) or not reuses_operands(instr):
        return None
    if gemm_sizes(instr)[2] <= _FEW_TERMS:  # splitting and joining the parts would take longer than the products
        return None

    def product(x: Instruction, y: Instruction) -> Instruction:
        return b.emit(instr.op, x, y, shape=instr.array.with_type(type.real))

    operands = [b.convert(x, type) for x in instr.operands]
    (p, q), (r, s) = ((b.emit(ops.Real(), x), b.emit(ops.Imag(), x)) for x in operands)
    real = b.emit(ops.Subtract(), product(p, r), product(q, s))
    return b.emit(ops.Complex(), real, b.emit(ops.Add(), product(p, s), product(q, r)))
