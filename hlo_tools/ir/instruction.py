"""One node of a graph, and drafts: checked instructions that are in no computation yet.

`draft` and Python's operators make drafts, and broadcast their operands by XLA's rules. They edit nothing. A builder
adopts a draft, with all the drafts under it, when something uses it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from hlo_tools.errors import HloError, Place
from hlo_tools.ir import operators, ops, plain
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.ops.checks import check_shape
from hlo_tools.ir.ops.elementwise import Binary
from hlo_tools.ir.replacing import replace_checked
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import C64, F32, S32, ElementType

if TYPE_CHECKING:
    import typing_extensions

    from hlo_tools.ir.graph import Computation
    from hlo_tools.sharding.sharding import Sharding

    OpT = typing_extensions.TypeVar("OpT", bound=Op, covariant=True, default=Any)
else:
    OpT = TypeVar("OpT")

serials = itertools.count()
_NUMBER_TYPES: dict[type, ElementType] = {int: S32, float: F32, complex: C64}


def _unary(op: Op) -> Callable[[Any], Instruction]:
    return lambda x: draft(op, x)


def _binary(op: Op) -> Callable[[Any, object], Instruction]:
    return lambda x, y: draft(op, x, y)


def _reflected(op: Op) -> Callable[[Any, object], Instruction]:
    return lambda y, x: draft(op, x, y)


def _comparison(direction: Direction) -> Callable[[Any, object], Instruction]:
    def compare(x: Any, y: object) -> Instruction:
        instr = draft(ops.Compare(direction), x, y)
        return Condition(instr.op, instr.operands, instr.shape)

    return compare


class Instruction(Generic[OpT]):
    """An op applied to operands. Its name is a wish until `Module.name_uniquely` has run."""

    __slots__ = (
        "backend_config",
        "control_predecessors",
        "control_successors",
        "extras",
        "frontend_attributes",
        "metadata",
        "name",
        "op",
        "operands",
        "parent",
        "place",
        "serial",
        "shape",
        "sharding",
        "users",
    )
    __match_args__ = ("op", "operands")

    def __init__(self, op: OpT, operands: tuple[Instruction, ...], shape: Shape, name: str | None = None) -> None:
        self.op = op
        self.operands = operands
        self.shape = shape
        self.name = name or op.opcode
        self.serial = next(serials)  # older instructions keep their names when two collide
        self.parent: Computation | None = None  # None before it is added and after it is removed
        self.users: dict[Instruction, None] = {}  # an ordered set
        self.control_predecessors: tuple[Instruction, ...] = ()
        self.control_successors: tuple[Instruction, ...] = ()
        self.sharding: Sharding | None = None
        self.metadata = ""  # as written between the braces
        self.frontend_attributes = ""  # as written between the braces
        self.backend_config = ""  # the content, without quotes or escapes
        self.extras: tuple[tuple[str, str], ...] = ()  # rare attributes that any op may have: name and text
        self.place: Place | None = None

    @property
    def array(self) -> ArrayShape:
        """The shape, for an instruction known to give an array."""
        if type(shape := self.shape) is ArrayShape:
            return shape
        raise HloError(f"%{self.name} must be an array, but is {shape}", place=self.place)

    @property
    def opcode(self) -> str:
        return self.op.opcode

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of each attribute as plain data, under its name in HLO text. The builder takes the same."""
        return plain.attributes_of(self)

    def replace_with(self, new: Instruction) -> None:
        """Give all users, and the root, `new` instead. It must have the same shape, and may be built on this one."""
        replace_checked(self, operand_of(new))

    @property
    def has_side_effect(self) -> bool:
        op = self.op
        return op.has_side_effect or (bool(op.callee_fields) and any(c.has_side_effect for c in op.callees))

    @property
    def has_control_edges(self) -> bool:
        return bool(self.control_predecessors or self.control_successors)

    def copy(self, operands: Iterable[Instruction], op: Op | None = None) -> Instruction:
        """The same instruction on other operands, in no computation and with no control edges."""
        new: Instruction = Instruction(op or self.op, tuple(operands), self.shape, self.name)
        new.sharding, new.metadata, new.place, new.extras = self.sharding, self.metadata, self.place, self.extras
        new.frontend_attributes, new.backend_config = self.frontend_attributes, self.backend_config
        return new

    def __repr__(self) -> str:
        return f"%{self.name} = {self.shape} {self.op.opcode}({', '.join(x.name for x in self.operands)})"

    # `==` is not among the operators: instructions are keys of dicts, and passes ask whether two are the same.
    __array_ufunc__ = None  # so that NumPy leaves `array + instruction` to us
    __neg__, __abs__, __invert__ = _unary(ops.Negate()), _unary(ops.Abs()), _unary(ops.Not())
    __add__, __radd__ = _binary(ops.Add()), _reflected(ops.Add())
    __sub__, __rsub__ = _binary(ops.Subtract()), _reflected(ops.Subtract())
    __mul__, __rmul__ = _binary(ops.Multiply()), _reflected(ops.Multiply())
    __truediv__, __rtruediv__ = _binary(ops.Divide()), _reflected(ops.Divide())
    __mod__, __rmod__ = _binary(ops.Remainder()), _reflected(ops.Remainder())
    __pow__, __rpow__ = _binary(ops.Power()), _reflected(ops.Power())
    __and__, __rand__ = _binary(ops.And()), _reflected(ops.And())
    __or__, __ror__ = _binary(ops.Or()), _reflected(ops.Or())
    __xor__, __rxor__ = _binary(ops.Xor()), _reflected(ops.Xor())
    __lshift__, __rlshift__ = _binary(ops.ShiftLeft()), _reflected(ops.ShiftLeft())
    __lt__, __le__ = _comparison(Direction.LT), _comparison(Direction.LE)
    __gt__, __ge__ = _comparison(Direction.GT), _comparison(Direction.GE)

    def __rshift__(self, other: object) -> Instruction:
        return _shift_right(self, other)

    def __rrshift__(self, other: object) -> Instruction:
        return _shift_right(other, self)

    def __matmul__(self, other: object) -> Instruction:
        return _matrix_product(self, other)

    def __rmatmul__(self, other: object) -> Instruction:
        return _matrix_product(other, self)

    def __getitem__(self, key: object) -> Instruction:
        """An element of a tuple, or a part of an array by integers and slices."""
        if isinstance(self.shape, TupleShape):
            return draft(ops.GetTupleElement(operators.position(key, len(self.shape.elements), self.shape)), self)
        cuts, kept = operators.indexed(self.array, key)
        piece = draft(ops.Slice(cuts), self)
        return piece if len(kept) == len(cuts) else draft(ops.Reshape(), piece, shape=piece.array.permuted(kept))


class Condition(Instruction):
    """The draft of `x < y`. It has no truth value, or else Python's `if` and `max` would silently pick one side."""

    __slots__ = ()

    def __bool__(self) -> bool:
        hint = "use the builder's select, maximum, minimum or conditional"
        raise HloError("a comparison has no value while the graph is being built", hint=hint)


def draft(op: Op, *values: Any, shape: Shape | None = None) -> Instruction:
    """`op` on instructions, arrays or numbers. `shape` is needed only where the op cannot infer it."""
    operands = operands_of(type(op), values)
    with explaining(op.opcode, operands):
        spread = broadcast_operands(op, operands)
        return checked(op, spread, shape or op.infer(*(x.shape for x in spread)))


@contextmanager
def explaining(opcode: str, operands: Sequence[Instruction]) -> Iterator[None]:
    """Start an error's message with the call that caused it."""
    try:
        yield
    except HloError as error:
        call = f"{opcode}({', '.join(str(x.shape) for x in operands)})"
        raise HloError(f"{call}: {error.message}", hint=error.hint) from None


def operand_of(value: Any, type: ElementType | None = None) -> Instruction:
    """An instruction for an array, a tuple of operands, or a number, which takes `type` if there is one."""
    if isinstance(value, Instruction):
        return value
    if isinstance(value, tuple):
        return draft(ops.Tuple(), *value)
    if isinstance(value, np.ndarray | np.generic):
        return _constant(plain.literal_of(value, type if isinstance(value, np.generic) else None))
    if isinstance(value, bool):  # most likely from `x == 0`, which would silently become a constant
        hint = f'for == and !=, use the builder\'s compare with direction="EQ" or "NE"; for a constant, np.{value}_'
        raise HloError(f"Python's {value} is not an operand", hint=hint)
    if value.__class__ in _NUMBER_TYPES:
        return _constant(plain.literal_of(value, type or _NUMBER_TYPES[value.__class__]))
    raise HloError(f"{value!r:.60} is not an operand", hint="give an instruction, a number, a NumPy array or a tuple")


def operands_of(op_class: type[Op], values: Sequence[Any]) -> list[Instruction]:
    return [operand_of(value, _type_among(_peers(op_class, values, i))) for i, value in enumerate(values)]


def _peers(op_class: type[Op], values: Sequence[Any], position: int) -> Sequence[Any]:
    """The operands whose type a number at this position must share."""
    if op_class is ops.Select:
        return values[1:] if position else ()
    if op_class in (ops.Reduce, ops.ReduceWindow):
        return [values[position - len(values) // 2]]
    shares = op_class.traits & Trait.ELEMENTWISE or op_class in (ops.Pad, ops.SelectAndScatter, ops.Rng)
    return values if shares else ()


def _type_among(values: Sequence[Any]) -> ElementType | None:
    for value in values:
        if isinstance(value, Instruction) and isinstance(value.shape, ArrayShape):
            return value.shape.type
        if isinstance(value, np.ndarray):
            return plain.element_type_of(value.dtype)
    return None


def _constant(literal: Literal) -> Instruction:
    return Instruction(ops.Constant(literal), (), literal.shape)


def checked(op: Op, operands: Sequence[Instruction], shape: Shape) -> Instruction:
    check_shape(shape)
    op.check(shape, *(x.shape for x in operands))
    return Instruction(op, tuple(operands), shape)


def broadcast_operands(
    op: Op, operands: list[Instruction], dimensions: tuple[int, ...] | None = None
) -> list[Instruction]:
    """XlaBuilder's rules: binary ops broadcast as `broadcast_pair` says; select and clamp, only scalars."""
    arrays = [x.shape for x in operands if isinstance(x.shape, ArrayShape)]
    if dimensions is not None and not isinstance(op, Binary):
        raise HloError("only elementwise operations on two operands take broadcast_dimensions")
    if isinstance(op, Binary) and len(arrays) == len(operands) == 2:
        low, high = sorted(operands, key=lambda x: x.array.rank)
        result, matched = operators.broadcast_pair(low.array, high.array, dimensions or ())
        return [_spread(x, result, matched if x is low else tuple(range(result.rank))) for x in operands]
    if isinstance(op, ops.Select | ops.Clamp) and len(arrays) == len(operands) == 3:
        largest = max(arrays, key=lambda array: array.rank)
        return [x if x.array.rank else _spread(x, largest, ()) for x in operands]
    return operands


def _spread(x: Instruction, result: ArrayShape, dimensions: tuple[int, ...]) -> Instruction:
    """HLO's broadcast stretches nothing, so the dimensions of size 1 that must grow are reshaped away first."""
    kept = [d for d, target in enumerate(dimensions) if x.array.dims[d] != 1 or result.dims[target] == 1]
    if len(kept) == result.rank:
        return x
    if len(kept) < x.array.rank:
        x = checked(ops.Reshape(), [x], x.array.permuted(kept))
    return checked(ops.Broadcast(tuple(dimensions[d] for d in kept)), [x], result.with_type(x.array.type))


def _shift_right(x: object, y: object) -> Instruction:
    arithmetic = draft(ops.ShiftRightArithmetic(), x, y)
    return arithmetic if arithmetic.array.type.is_signed else draft(ops.ShiftRightLogical(), *arithmetic.operands)


def _matrix_product(x: object, y: object) -> Instruction:
    lhs, rhs = operand_of(x), operand_of(y)
    return draft(ops.Dot(**operators.matrix_product(lhs.array, rhs.array)), lhs, rhs)
