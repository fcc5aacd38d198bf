"""Implicit mixed precision, such as an `add` of bf16 and f32, and the converts that it stands for.

XLA lets the float types of an instruction's operands, result and callees differ, unless it only hands buffers on,
as `tuple`, `call` and `while` do. The shape rules of our opcodes do not, and neither do passes or backends. So such
an instruction has an *explicit form*: convert the operands, apply the op to equal types, and convert the result.
It is valid if that form is, and it means what that form means.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlo_tools.errors import ShapeError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import F32, F64, ElementType

# The types of these must match exactly, or are free already.
_NEVER_MIXED = (
    *(ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement, ops.OptBarrier, ops.Bitcast, ops.Complex),
    *(ops.Call, ops.Fusion, ops.While, ops.Conditional, ops.CustomCall),
    *(ops.AsyncStart, ops.AsyncUpdate, ops.AsyncDone, ops.CopyStart, ops.CopyDone),
    *(ops.Convert, ops.BitcastConvert, ops.StochasticConvert, ops.DotLike, ops.Convolution, ops.RngBitGenerator),
)


class Form(NamedTuple):
    """An op with the shapes that it is applied to and gives."""

    op: Op
    operands: Sequence[Shape]
    result: Shape

    @classmethod
    def of(cls, instr: Instruction) -> Form:
        return cls(instr.op, [x.shape for x in instr.operands], instr.shape)

    def check(self) -> None:
        self.op.check(self.result, *self.operands)

    @property
    def is_valid(self) -> bool:
        try:
            self.check()
        except ShapeError:
            return False
        return True


def check_allowing_mixed(written: Form) -> None:
    """Raise ShapeError unless the form is valid as it is written, or else with its converts made explicit."""
    try:
        written.check()
    except ShapeError:
        if not _may_be_mixed(written):
            raise
        _explicit_form(written).check()


def infer_allowing_mixed(op: Op, operands: Sequence[Shape]) -> Shape:
    """Like `op.infer`. Of several float types, XLA's parser takes the one with most range, then most precision."""
    try:
        return op.infer(*operands)
    except ShapeError:
        written = Form(op, operands, TupleShape(()))
        if not _may_be_mixed(written):
            raise
    if op.callees:
        return (explicit := _explicit_form(written)).op.infer(*explicit.operands)
    kept = operands[:1] if isinstance(op, ops.DynamicUpdateSlice) else operands
    widest = ArrayShape(max(_float_types(kept) or [F32], key=_reach))
    return op.infer(*(_all_as(x, widest) for x in operands))


def is_mixed(instr: Instruction) -> bool:
    """Whether the instruction is valid only with implicit converts."""
    if isinstance(instr.op, _NEVER_MIXED) or not _may_be_mixed(written := Form.of(instr)):
        return False
    return not written.is_valid and _explicit_form(written).is_valid


def make_converts_explicit(module: Module) -> None:
    """Replace each instruction of mixed precision with its explicit form, in place."""
    if mixed := [instr for instr in module.instructions() if is_mixed(instr)]:
        for instr in mixed:
            _replace(instr)
        module.name_uniquely()


def explicit_computation(instr: Instruction) -> Computation:
    """The explicit form of an instruction, as a computation of its operands. The instruction is left as it is."""
    b = Builder(Computation(instr.name))
    alone = b.computation.add(instr.copy([b.parameter(x.shape) for x in instr.operands]))
    b.finish(alone)
    _replace(alone)
    return b.computation


def _replace(instr: Instruction) -> None:
    assert instr.parent is not None
    b, form = Builder(instr.parent, instr), _explicit_form(Form.of(instr))
    inner = instr.copy([_convert(b, *pair) for pair in zip(instr.operands, form.operands, strict=True)], form.op)
    inner.shape = form.result
    b.computation.add(inner)
    for before in instr.control_predecessors:
        b.computation.add_control_edge(before, inner)
    outer = _convert(b, inner, instr.shape)
    outer.sharding = instr.sharding
    b.computation.replace(instr, outer)


def _convert(b: Builder, x: Instruction, shape: Shape) -> Instruction:
    """`x` with the types of `shape`, which has its structure."""
    if _float_types([x.shape]) == _float_types([shape]):
        return x
    if isinstance(shape, TupleShape):
        parts = [_convert(b, b.element(x, i), element) for i, element in enumerate(shape.elements)]
        return b.emit(ops.Tuple(), *parts, shape=shape)
    return b.emit(ops.Convert(), x, shape=shape)


def _may_be_mixed(form: Form) -> bool:
    op = form.op
    if isinstance(op, _NEVER_MIXED) or (op.has_side_effect and not isinstance(op, ops.Rng)):
        return False
    shapes = [form.result, *form.operands, *_real_parts(form.operands)]
    for callee in op.callees:
        shapes += (*callee.signature.parameters, callee.root.shape)
    return len(set(_float_types(shapes))) > 1


def _explicit_form(written: Form) -> Form:
    """It is not valid if more than the precision is wrong."""
    op, operands, result = written
    match op:
        case ops.Reduce() | ops.ReduceWindow():
            return _accumulating(written)
        case ops.AllReduce() | ops.ReduceScatter() | ops.CollectiveReduce() | ops.Scatter() | ops.SelectAndScatter():
            return _combining(written)
        case ops.Map() | ops.Scan():
            return _applying(written)
        case ops.Sort():
            keys = [x for x in operands for _ in range(2)]
            comparator = _adapted(op.to_apply, _types(keys), [])
            return Form(op.replace(to_apply=comparator), operands, _retyped(result, _types(operands)))
        case ops.DynamicUpdateSlice():
            return Form(op, [*operands[:1], *(_all_as(x, result) for x in operands[1:])], result)  # it is in place
        case ops.Copy() | ops.Domain() | ops.AddDependency():
            return Form(op, operands, _retyped(result, _types(operands)))
    if op.traits & Trait.COLLECTIVE and isinstance(result, TupleShape):
        return Form(op, operands, _retyped(result, _types(operands)))
    if op.traits & Trait.MOVES_DATA or isinstance(op, ops.Select | ops.Rng):
        return Form(op, [_all_as(x, result) for x in operands], result)  # it is the same to round before or after
    common = next(iter(_real_parts(operands)), ArrayShape(_promoted([result, *operands])))
    return Form(op, [_all_as(x, common) for x in operands], _all_as(result, common))


def _accumulating(written: Form) -> Form:
    """A reduction works in the types that its reducer gives."""
    op, operands, result = written
    (reducer,) = op.callees
    types = _types([reducer.root.shape])
    converted = [_retyped(x, [type]) for x, type in zip(operands, types * 2, strict=False)]
    reducer = _adapted(reducer, types * 2, types, accumulates=True)
    return Form(op.replace(to_apply=reducer), [*converted, *operands[len(converted) :]], _retyped(result, types))


def _combining(written: Form) -> Form:
    """Some elements never reach the callee, so only the callee may round to a narrower type."""
    op, operands, result = written
    count = max(len(operands) // 2, 1) if isinstance(op, ops.Scatter) else 1
    signatures = [shape for callee in op.callees for shape in (*callee.signature.parameters, callee.root.shape)]
    common = ArrayShape(_promoted([result, *operands, *signatures]))
    types = [common.type] * count
    op = op.map_callees(lambda callee: _adapted(callee, types * 2, types, accumulates=True))
    return Form(op, [_all_as(x, common) for x in operands], _all_as(result, common))


def _applying(written: Form) -> Form:
    """`map` and `scan` work in the types that their callee takes and gives. A carry keeps the one that it takes."""
    op, operands, result = written
    (callee,) = op.callees
    taken, given = _types(callee.signature.parameters), _types([callee.root.shape])
    if isinstance(op, ops.Scan) and 0 < op.num_carries <= min(len(taken), len(given)):
        given[-op.num_carries :] = taken[-op.num_carries :]
    converted = _retyped(TupleShape(operands), taken).elements
    return Form(op.replace(to_apply=_adapted(callee, taken, given)), converted, _retyped(result, given))


def _adapted(
    callee: Computation, taken: list[ElementType], given: list[ElementType], *, accumulates: bool = False
) -> Computation:
    """The callee, or a copy that takes and gives other float types, and converts at its edges.

    Partial results come back as either argument of a reducer. So with `accumulates`, a parameter that is only
    widened again is not narrowed first.
    """
    before = TupleShape(callee.signature.parameters)
    parameters, result = _retyped(before, taken), _retyped(callee.root.shape, given)
    if parameters is before and result is callee.root.shape:
        return callee
    b = Builder(callee.clone(), callee.root)
    for instr in [instr for instr in b.computation if is_mixed(instr)]:
        _replace(instr)
    for parameter, shape in zip(b.computation.parameters, parameters.elements, strict=True):
        if shape is not parameter.shape and isinstance(shape, ArrayShape):
            _retype_parameter(b, parameter, shape, accumulates)
    return b.finish(_convert(b, b.computation.root, result))


def _retype_parameter(b: Builder, parameter: Instruction, shape: ArrayShape, accumulates: bool) -> None:
    as_written = b.emit(ops.Convert(), parameter, shape=parameter.shape)
    b.computation.replace_uses(parameter, as_written)
    b.computation.update(parameter, shape=shape)
    for user in list(as_written.users):
        if accumulates and isinstance(user.op, ops.Convert) and user.shape is shape:
            b.computation.replace(user, parameter)


def _promoted(shapes: Iterable[Shape]) -> ElementType:
    """A type that holds every value of these. Neither of f16 and bf16 holds the other, but f32 holds both."""
    return F64 if F64 in _float_types(shapes) else F32


def _real_parts(shapes: Iterable[Shape]) -> list[ArrayShape]:
    """A complex operand is never converted, but a real result of it may be."""
    return [ArrayShape(type.real) for type in _types(shapes) if type.is_complex]


def _reach(type: ElementType) -> tuple[int, int]:
    assert type.format is not None
    return (1 << type.format.exponent_bits) - type.format.bias, type.format.mantissa_bits


def _types(shapes: Iterable[Shape]) -> list[ElementType]:
    return [array.type for shape in shapes for array in shape.arrays()]


def _float_types(shapes: Iterable[Shape]) -> list[ElementType]:
    return [type for type in _types(shapes) if type.is_float]


def _all_as(shape: Shape, model: Shape) -> Shape:
    """The shape with the type of `model` for each of its floats."""
    return _retyped(shape, _types([model])[:1] * len(shape.arrays()))


def _retyped(shape: Shape, types: Iterable[ElementType]) -> Shape:
    """The shape with a type for each array in turn. Only a float becomes another float."""
    remaining = iter(types)

    def change(array: ArrayShape) -> ArrayShape:
        type = next(remaining, array.type)
        return array.with_type(type) if type is not array.type and type.is_float and array.type.is_float else array

    return shape.map_arrays(change)
