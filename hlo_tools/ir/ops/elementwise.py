"""Operations that work element by element."""

from __future__ import annotations

from hlo_tools.errors import ShapeError
from hlo_tools.ir.attributes import Direction, Order, Ordering, Verbatim
from hlo_tools.ir.op import Op, Trait, attributes, opcode
from hlo_tools.ir.ops.checks import check_kind, check_same_dims, check_same_type, shape_from, size_of
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import C64, C128, F32, F64, PRED, ElementType, Kind


class Elementwise(Op):
    """`kinds` are the element types that the operands may have."""

    traits = Trait.ELEMENTWISE
    kinds = Kind.ANY

    def result_type(self, type: ElementType) -> ElementType:
        return type


class Unary(Elementwise):
    def infer(self, x: ArrayShape) -> ArrayShape:
        check_kind("the operand", x, self.kinds)
        return x.with_type(self.result_type(x.type))


class Binary(Elementwise):
    def infer(self, x: ArrayShape, y: ArrayShape) -> ArrayShape:
        check_kind("the operands", x, self.kinds)
        return _common_shape("the operands", x, y).with_type(self.result_type(x.type))


@opcode("abs")
class Abs(Unary):
    kinds = Kind.SIGNED | Kind.INEXACT

    def result_type(self, type: ElementType) -> ElementType:
        return type.real


@opcode("ceil")
class Ceil(Unary):
    kinds = Kind.FLOAT


@opcode("floor")
class Floor(Unary):
    kinds = Kind.FLOAT


@opcode("negate")
class Negate(Unary):
    kinds = Kind.NUMBER


@opcode("not")
class Not(Unary):
    kinds = Kind.PRED | Kind.INTEGER


@opcode("sign")
class Sign(Unary):
    kinds = Kind.SIGNED | Kind.INEXACT


@opcode("real")
class Real(Unary):
    kinds = Kind.INEXACT

    def result_type(self, type: ElementType) -> ElementType:
        return type.real


@opcode("imag")
class Imag(Unary):
    kinds = Kind.INEXACT

    def result_type(self, type: ElementType) -> ElementType:
        return type.real


@opcode("is-finite")
class IsFinite(Unary):
    kinds = Kind.FLOAT

    def result_type(self, type: ElementType) -> ElementType:
        return PRED


@opcode("popcnt")
class Popcnt(Unary):
    kinds = Kind.INTEGER


@opcode("count-leading-zeros")
class CountLeadingZeros(Unary):
    kinds = Kind.INTEGER


@opcode("round-nearest-afz")
class RoundNearestAfz(Unary):
    kinds = Kind.FLOAT


@opcode("round-nearest-even")
class RoundNearestEven(Unary):
    kinds = Kind.FLOAT


@attributes
class MathFunction(Unary):
    traits = Trait.ELEMENTWISE | Trait.TRANSCENDENTAL
    result_accuracy: Verbatim | None = None
    kinds = Kind.INEXACT


@opcode("acos")
class Acos(MathFunction):
    pass


@opcode("acosh")
class Acosh(MathFunction):
    pass


@opcode("asin")
class Asin(MathFunction):
    pass


@opcode("asinh")
class Asinh(MathFunction):
    pass


@opcode("atanh")
class Atanh(MathFunction):
    pass


@opcode("cbrt")
class Cbrt(MathFunction):
    pass


@opcode("cosine")
class Cosine(MathFunction):
    pass


@opcode("cosh")
class Cosh(MathFunction):
    pass


@opcode("erf")
class Erf(MathFunction):
    kinds = Kind.FLOAT


@opcode("exp2")
class Exp2(MathFunction):
    pass


@opcode("exponential")
class Exponential(MathFunction):
    pass


@opcode("exponential-minus-one")
class ExponentialMinusOne(MathFunction):
    pass


@opcode("log")
class Log(MathFunction):
    pass


@opcode("log2")
class Log2(MathFunction):
    pass


@opcode("log-plus-one")
class LogPlusOne(MathFunction):
    pass


@opcode("logistic")
class Logistic(MathFunction):
    pass


@opcode("rsqrt")
class Rsqrt(MathFunction):
    pass


@opcode("sine")
class Sine(MathFunction):
    pass


@opcode("sinh")
class Sinh(MathFunction):
    pass


@opcode("sqrt")
class Sqrt(MathFunction):
    pass


@opcode("tan")
class Tan(MathFunction):
    pass


@opcode("tanh")
class Tanh(MathFunction):
    pass


@opcode("add", traits=Trait.COMMUTATIVE)
class Add(Binary):
    pass


@opcode("multiply", traits=Trait.COMMUTATIVE)
class Multiply(Binary):
    pass


@opcode("mulhi", traits=Trait.COMMUTATIVE)
class Mulhi(Binary):
    kinds = Kind.INTEGER


class _Extreme(Binary):
    def commutes(self, type: ElementType) -> bool:
        """Of two complex numbers that tie or both have a NaN, it gives the first, and their parts may differ."""
        return not type.is_complex


@opcode("maximum", traits=Trait.COMMUTATIVE)
class Maximum(_Extreme):
    pass


@opcode("minimum", traits=Trait.COMMUTATIVE)
class Minimum(_Extreme):
    pass


@opcode("and", traits=Trait.COMMUTATIVE)
class And(Binary):
    kinds = Kind.PRED | Kind.INTEGER


@opcode("or", traits=Trait.COMMUTATIVE)
class Or(Binary):
    kinds = Kind.PRED | Kind.INTEGER


@opcode("xor", traits=Trait.COMMUTATIVE)
class Xor(Binary):
    kinds = Kind.PRED | Kind.INTEGER


@opcode("power", traits=Trait.TRANSCENDENTAL)
class Power(Binary):
    kinds = Kind.NUMBER


@opcode("atan2", traits=Trait.TRANSCENDENTAL)
class Atan2(Binary):
    kinds = Kind.INEXACT


@opcode("subtract")
class Subtract(Binary):
    kinds = Kind.NUMBER


@opcode("divide")
class Divide(Binary):
    kinds = Kind.NUMBER


@opcode("remainder")
class Remainder(Binary):
    kinds = Kind.NUMBER


@opcode("complex")
class Complex(Binary):
    def result_type(self, type: ElementType) -> ElementType:
        if type not in (F32, F64):
            raise ShapeError(f"the parts of a complex number must be f32 or f64, but are {type}")
        return C64 if type is F32 else C128


@opcode("shift-left")
class ShiftLeft(Binary):
    kinds = Kind.INTEGER


@opcode("shift-right-arithmetic")
class ShiftRightArithmetic(Binary):
    kinds = Kind.INTEGER


@opcode("shift-right-logical")
class ShiftRightLogical(Binary):
    kinds = Kind.INTEGER


@opcode("compare")
class Compare(Binary):
    """Without `type`, the order is the usual one of the operands.

    `type` alone carries the meaning. `order` is set where the file has that spelling, so that it is written back so.
    """

    direction: Direction
    type: Ordering | None = None
    order: Order | None = None

    def __post_init__(self) -> None:
        if self.type is None:
            object.__setattr__(self, "type", _IMPLIED_TYPES.get(self.order))
        elif self.type is Ordering.WEAKORDER and self.order is None:  # XLA has no other spelling for it
            object.__setattr__(self, "order", Order.WEAK)

    def for_type(self, type: ElementType) -> Compare:
        """The same comparison of such operands, without attributes that only state what is usual for them."""
        usual_order = Order.PARTIAL if type.is_inexact else Order.TOTAL
        usual_types = (self.usual_ordering(type), _IMPLIED_TYPES.get(self.order))
        return Compare(self.direction) if self.order in (None, usual_order) and self.type in usual_types else self

    @staticmethod
    def usual_ordering(type: ElementType) -> Ordering:
        return _ORDERINGS[type.kind][0]

    def result_type(self, type: ElementType) -> ElementType:
        allowed = _ORDERINGS[type.kind]
        if self.order is not None and self.type is not _IMPLIED_TYPES.get(self.order):
            raise ShapeError(f"order={self.order.value} contradicts its type", attribute="order")
        if self.type is not None and self.type not in allowed:
            hint = "use " + " or ".join(ordering.value for ordering in allowed)
            raise ShapeError(f"type={self.type.value} does not suit {type} operands", attribute="type", hint=hint)
        return PRED


@opcode("clamp")
class Clamp(Elementwise):
    """min(max(x, low), high). Either limit may be a scalar."""

    def infer(self, low: ArrayShape, x: ArrayShape, high: ArrayShape) -> ArrayShape:
        check_same_type("the operand and its limits", x, low, high)
        check_same_dims("the operand and its limits", x, *(limit for limit in (low, high) if limit.rank))
        return x.without_layout()


@opcode("fma")
class Fma(Elementwise):
    """x * y + z, rounded once."""

    kinds = Kind.FLOAT

    def infer(self, x: ArrayShape, y: ArrayShape, z: ArrayShape) -> ArrayShape:
        check_kind("the operands", x, self.kinds)
        return _common_shape("the operands", _common_shape("the operands", x, y), z)


@opcode("select")
class Select(Elementwise):
    """The predicate may be a scalar."""

    def infer(self, predicate: ArrayShape, on_true: ArrayShape, on_false: ArrayShape) -> ArrayShape:
        check_kind("the predicate", predicate, Kind.PRED)
        shape = _common_shape("the two choices", on_true, on_false)
        if predicate.rank:
            check_same_dims("the predicate and the choices", predicate, shape)
            return _common_shape("the operands", shape, predicate.with_type(shape.type))
        return shape


_IMPLIED_TYPES: dict[Order | None, Ordering] = {Order.TOTAL: Ordering.TOTALORDER, Order.WEAK: Ordering.WEAKORDER}
_ORDERINGS = {
    Kind.PRED: (Ordering.UNSIGNED,),
    Kind.UNSIGNED: (Ordering.UNSIGNED,),
    Kind.SIGNED: (Ordering.SIGNED,),
    Kind.FLOAT: (Ordering.FLOAT, Ordering.TOTALORDER, Ordering.WEAKORDER),
    Kind.COMPLEX: (Ordering.FLOAT,),
}


def _common_shape(what: str, x: ArrayShape, y: ArrayShape) -> ArrayShape:
    """The shape of two arrays that go together. A size is dynamic if it is in either, and known if it is in either."""
    if x.without_layout() is y.without_layout():
        return x.without_layout()
    check_same_type(what, x, y)
    check_same_dims(what, x, y)
    return shape_from(x.type, (max(size_of(x, d), size_of(y, d)) for d in range(x.rank)))
