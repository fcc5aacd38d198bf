"""A copy of a module that computes in f64 and c128, whatever float types it was written in."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlo_tools.interpreter.calls import BUILT_IN_TARGETS
from hlo_tools.interpreter.numbers import is_narrow
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import C128, F32, F64, ElementType

# What these do depends on the very types that they were given.
_KEEP_THEIR_TYPES = (ops.Bitcast, ops.BitcastConvert, ops.StochasticConvert, ops.Rng, ops.Infeed, ops.Outfeed)
_LAPACK_PRECISION = re.compile(r"(?<=^lapack_)[sdcz]")


def wide_type(type: ElementType) -> ElementType:
    return C128 if type.is_complex else F64 if type.is_float else type


def widened(module: Module, *, excess_precision: bool = False) -> tuple[Computation, dict[Instruction, Instruction]]:
    """The wide entry computation, and for each wide instruction the one that it stands for.

    A `convert` that loses digits is a part of what the module means, so it still rounds. With `excess_precision`,
    it rounds no further than to f32.
    """
    callees: dict[Computation, Computation] = {}
    originals: dict[Instruction, Instruction] = {}
    for computation in module.computations():
        b, copies = Builder(Computation(computation.name)), dict[Instruction, Instruction]()
        for old in computation.post_order():
            operands = [copies[x] for x in old.operands]
            if _keeps_types(old):
                narrow = [_converted(b, x, was.shape) for x, was in zip(operands, old.operands, strict=True)]
                new = old.copy(narrow)
                if excess_precision and isinstance(old.op, ops.Convert) and is_narrow(old.array.type):
                    new.shape = old.array.with_type(F32)
                copies[old] = _converted(b, b.computation.add(new), _wide_shape(old.shape))
            else:
                new = old.copy(operands, _wide_op(old.op).map_callees(callees.__getitem__))
                new.shape = _wide_shape(old.shape)
                copies[old], originals[new] = b.computation.add(new), old
        callees[computation] = b.finish(copies[computation.root])
    return callees[module.entry], originals


def _wide_shape(shape: Shape) -> Shape:
    return shape.map_arrays(lambda array: array.with_type(wide_type(array.type)))


def _keeps_types(instr: Instruction) -> bool:
    match instr.op:
        case ops.Convert():
            source, target = instr.operands[0].array.type, instr.array.type
            return target.is_inexact and not (source.is_inexact and source.real.bits < target.real.bits)
        case ops.CustomCall(custom_call_target=name):
            return name not in BUILT_IN_TARGETS and not _LAPACK_PRECISION.search(name) and not instr.op.callees
        case ops.RngBitGenerator():
            return True
    return isinstance(instr.op, _KEEP_THEIR_TYPES)


def _wide_op(op: Op) -> Op:
    match op:
        case ops.Constant(literal):
            return ops.Constant(_wide_literal(literal))
        case ops.CustomCall(custom_call_target=name):
            return op.replace(custom_call_target=_LAPACK_PRECISION.sub(lambda x: "d" if x[0] in "sd" else "z", name))
    return op


def _wide_literal(literal: Literal) -> Literal:
    if isinstance(literal.data, tuple):
        return Literal.tuple_of(tuple(map(_wide_literal, literal.data)))
    if isinstance(literal.shape, ArrayShape) and literal.shape.type.is_inexact:
        return Literal.of(wide_type(literal.shape.type), literal.values())
    return literal


def _converted(b: Builder, x: Instruction, shape: Shape) -> Instruction:
    """`x` in the types and layouts of `shape`."""

    def parts(elements: tuple[Shape, ...]) -> Iterator[Instruction]:
        return (_converted(b, b.element(x, i), element) for i, element in enumerate(elements))

    if isinstance(shape, TupleShape):
        return b.tuple_of(parts(shape.elements))
    return b.emit(ops.Convert(), x, shape=shape) if isinstance(shape, ArrayShape) and shape is not x.shape else x
