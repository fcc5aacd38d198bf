"""Calculating in a wider type than the one in which values are stored."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import BF16, F16, F32, PRED, ElementType, widens
from hlo_tools.passes.inlining import drop_unused_computations
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules, rule_pass
from hlo_tools.passes.shorthands import nested, parts_of

UPCAST_RULES = rule_pass(
    "operand_upcaster",
    "Convert the operands of each dot and convolution to its result's type, where that loses nothing.",
    forced=True,
)
SUM_RULES = Rules(forced=True)
ARITHMETIC_RULES = Rules(forced=True)


@module_pass("float-normalization-bf16")
def normalize_bf16(module: Module, *, permit: Permit) -> None:
    """Do all bf16 arithmetic in f32, between converts. Values are still stored and moved as bf16."""
    for rules in (SUM_RULES, ARITHMETIC_RULES):  # a reducer with converts in it no longer looks like a sum
        for computation in module.computations():
            rules.apply(computation, permit)
        drop_unused_computations(module)


@UPCAST_RULES.rule(ops.Dot, ops.RaggedDot, ops.Convolution)
def upcast_operands(instr: Instruction, b: Builder) -> Instruction | None:
    """f32 dot(bf16 x, bf16 y) -> dot(convert(x), convert(y))"""
    type, operands = instr.array.type, instr.operands[:2]
    types = {x.array.type for x in operands}
    if types == {type} or not all(_may_widen(narrow, type) for narrow in types):
        return None
    return b.emit(instr.op, *(b.convert(x, type) for x in operands), *instr.operands[2:], shape=instr.shape)


def _may_widen(narrow: ElementType, wide: ElementType) -> bool:
    """Whether operands of one type give the same sum as another. Integer sums wrap, so their signs do not matter."""
    if narrow is wide:
        return True
    if wide.is_integer:
        return narrow is PRED or (narrow.is_integer and narrow.bits <= wide.bits)
    if wide.format is None or wide.bits < F16.bits or narrow.is_complex:
        return False
    if narrow.format is None:
        return max(map(abs, narrow.limits)) <= 2 << wide.format.mantissa_bits
    return widens(narrow, wide)


@SUM_RULES.rule(ops.Reduce, ops.ReduceWindow)
def sum_in_f32(instr: Instruction[ops.Reduce | ops.ReduceWindow], b: Builder) -> Instruction | None:
    """A sum is rounded once, at its end. In bf16 steps, a sum of ones would stop at 256."""
    types = [array.type for array in instr.shape.arrays()]
    if BF16 not in types or not _only_adds(instr.op.to_apply):
        return None
    adder = nested(b, "add_f32")
    left, right = ([adder.parameter(_widened(ArrayShape(type))) for type in types] for _ in range(2))
    adder.finish(adder.one_or_tuple([adder.emit(ops.Add(), x, y) for x, y in zip(left, right, strict=True)]))
    return _between_converts(b, instr, instr.op.replace(to_apply=adder.computation))


def _only_adds(reducer: Computation) -> bool:
    root, parameters = reducer.root, reducer.parameters
    while isinstance(root.op, ops.Call | ops.Fusion) and list(root.operands) == parameters:
        root, parameters = root.op.callees[0].root, root.op.callees[0].parameters
    sums = root.operands if isinstance(root.op, ops.Tuple) else (root,)
    return all(x.op == ops.Add() and set(x.operands) == set(parameters[i :: len(sums)]) for i, x in enumerate(sums))


@ARITHMETIC_RULES.rule(
    ops.Unary,
    ops.Binary,
    ops.Clamp,
    ops.ReducePrecision,
    ops.Iota,
    ops.DotLike,
    ops.Convolution,
    ops.Cholesky,
    ops.TriangularSolve,
    ops.BatchNorm,
)
def calculate_in_f32(instr: Instruction, b: Builder) -> Instruction | None:
    """op(x, y) -> convert(op(convert(x), convert(y)))

    f32 has over twice the digits, so a sum, product, quotient or root that is rounded through it is still right.
    """
    has_bf16 = any(array.type is BF16 for x in (instr, *instr.operands) for array in x.shape.arrays())
    return _between_converts(b, instr, instr.op) if has_bf16 else None


def _between_converts(b: Builder, instr: Instruction, op: Op) -> Instruction:
    operands = [
        b.convert(x, F32) if isinstance(x.shape, ArrayShape) and x.shape.type is BF16 else x for x in instr.operands
    ]
    wide = b.emit(op, *operands, shape=instr.shape.map_arrays(_widened))
    wide.sharding = instr.sharding
    results = zip(parts_of(b, wide), instr.shape.arrays(), strict=True)
    return b.one_or_tuple([b.convert(x, array.type) for x, array in results])


def _widened(array: ArrayShape) -> ArrayShape:
    return array.with_type(F32) if array.type is BF16 else array
