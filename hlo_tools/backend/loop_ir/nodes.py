"""The types, values and statements of the loop IR."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from hlo_tools.backend.loop_ir.builder import LoopBuilder, Operand


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` scalars. Integers have no sign: the operations do."""

    kind: str  # "i", "f" or "ptr"
    bits: int
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def scalar(self) -> Type:
        return Type(self.kind, self.bits)

    @property
    def as_integer(self) -> Type:
        return Type("i", self.bits, self.lanes)

    def vector(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    def __str__(self) -> str:
        scalar = "ptr" if self.kind == "ptr" else f"{self.kind}{self.bits}"
        return scalar if self.lanes == 1 else f"{scalar}x{self.lanes}"


BOOL, I8, I16, I32, I64 = (Type("i", bits) for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE = (Type("f", bits) for bits in (16, 32, 64))
PTR = Type("ptr", 64)

Constant = int | float | tuple[int, ...] | tuple[float, ...]  # one number for all lanes, or one for each


@dataclass(eq=False, slots=True)
class Block:
    """Statements in order, and the values that they hand to the statement that owns the block."""

    builder: LoopBuilder
    depth: int
    floor: int  # nothing may be hoisted above the block at this depth: it is a branch
    statements: list[Statement] = field(default_factory=list)
    yields: tuple[Value, ...] = ()
    is_open: bool = True


class Value:
    """An SSA value. Python's arithmetic operators emit statements; numbers take the other side's type."""

    __slots__ = ("block", "constant", "number", "type")

    def __init__(self, type: Type, block: Block, number: int, constant: Constant | None = None) -> None:
        self.type = type
        self.block = block
        self.number = number
        self.constant = constant  # integers are held as signed, but BOOL as 0 or 1

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def __repr__(self) -> str:
        return f"%{self.number}" if self.constant is None else str(self.constant)

    def __add__(self, other: Operand) -> Value:
        return self.block.builder.op("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.block.builder.op("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.block.builder.op("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.block.builder.op("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.block.builder.op("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.block.builder.op("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return self.block.builder.op("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.block.builder.op("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.block.builder.op("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.block.builder.op("shl", self, other)

    def __neg__(self) -> Value:
        return self.block.builder.op("neg", self) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    __radd__, __rmul__ = __add__, __mul__


class Simple(NamedTuple):
    """One operation. `detail` is what it needs beyond values: a predicate, a shuffle's pattern, a callee's name."""

    op: str
    result: Value | None
    operands: tuple[Value, ...]
    detail: Any = None


class For(NamedTuple):
    """Runs `body` for counter = start, start + step, ... below stop. The body yields the next carried values."""

    counter: Value
    start: Value
    stop: Value
    step: int
    initial: tuple[Value, ...]
    carried: tuple[Value, ...]
    body: Block
    results: tuple[Value, ...]


class While(NamedTuple):
    """Runs `body` as long as `test` yields true. Both see the carried values; the body yields the next ones."""

    initial: tuple[Value, ...]
    carried: tuple[Value, ...]
    test: Block
    body: Block
    results: tuple[Value, ...]


class If(NamedTuple):
    condition: Value
    then: Block
    otherwise: Block
    results: tuple[Value, ...]


Statement = Simple | For | While | If


class Function(NamedTuple):
    """It returns what its body yields: one value or none."""

    parameters: tuple[Value, ...]
    body: Block
