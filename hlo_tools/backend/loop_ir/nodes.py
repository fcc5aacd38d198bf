"""The data structures of the loop IR: types, values, operations, control flow and functions.

`verifier.py` states the types that each operation takes and gives.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple, Protocol

from hlo_tools.backend.target import Target

# Types and values


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` scalars. Integers have no sign: the operations do."""

    kind: Literal["i", "f", "bf", "ptr"]
    bits: int
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return self.kind in ("f", "bf")

    @property
    def is_16_bit_float(self) -> bool:
        """f16 and bf16 can be loaded, stored, moved between lanes and converted. Only a GPU has arithmetic on them."""
        return self.bits == 16 and self.kind != "i"

    @property
    def scalar(self) -> Type:
        return _type(self.kind, self.bits, 1)

    @property
    def as_integer(self) -> Type:
        return _type("i", self.bits, self.lanes)

    def vector(self, lanes: int) -> Type:
        return _type(self.kind, self.bits, lanes)

    def __str__(self) -> str:
        scalar = "ptr" if self.kind == "ptr" else f"{self.kind}{self.bits}"
        return scalar if self.lanes == 1 else f"{scalar}x{self.lanes}"


_type = cache(Type)  # looking a type up is quicker than making one

BOOL, I8, I16, I32, I64 = (Type("i", bits) for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE = (Type("f", bits) for bits in (16, 32, 64))
BFLOAT = Type("bf", 16)
PTR = Type("ptr", 64)

Constant = int | float | tuple[int, ...] | tuple[float, ...]  # one number for all lanes, or one for each


class Value:
    """An SSA value. Python's arithmetic operators emit statements; numbers take the other side's type."""

    __slots__ = ("block", "constant", "number", "type")

    def __init__(self, type: Type, block: Block, number: int, constant: Constant | None = None) -> None:
        self.type = type
        self.block = block
        self.number = number
        self.constant = constant  # a signed number for an integer, 0 or 1 for BOOL, the bits for a 16-bit float

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def __repr__(self) -> str:
        if self.constant is None:
            return f"%{self.number}"
        if self.type.is_16_bit_float and isinstance(self.constant, int):
            return f"0x{self.constant & 0xFFFF:04x}"
        return str(self.constant)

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


Operand = Value | int | float

# Operations on values. The names are LLVM's, where LLVM has the operation.

# fmt: off
UnaryName = Literal["abs", "popcount", "clz", "neg", "sqrt", "floor", "ceil", "trunc", "roundeven"]
BinaryName = Literal[
    "add", "sub", "mul",
    "sdiv", "udiv", "srem", "urem", "and", "or", "xor", "shl", "lshr", "ashr", "rotl", "smin", "smax", "umin", "umax",
    "div", "copysign", "minimum", "maximum",
]
ArithmeticName = UnaryName | BinaryName | Literal["fma"]
Predicate = Literal[
    "eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge",
    "oeq", "one", "olt", "ole", "ogt", "oge", "ord", "ueq", "une", "uno",
]
Conversion = Literal[
    "zext", "sext", "trunc", "fpext", "fptrunc", "sitofp", "uitofp", "fptosi", "fptoui", "ptrtoint", "inttoptr",
    "bitcast",
]
AtomicName = Literal["add", "and", "or", "xor", "min", "max", "umin", "umax", "xchg"]
# fmt: on
ON_16_BIT_FLOATS: frozenset[BinaryName] = frozenset({"add", "sub", "mul", "minimum", "maximum"})  # on a GPU


class Unary(NamedTuple):
    name: UnaryName
    x: Value


class Binary(NamedTuple):
    """Dividing an integer by zero, and shifting by the width or more, are undefined."""

    name: BinaryName
    x: Value
    y: Value


class Fma(NamedTuple):
    """x * y + z, rounded once."""

    x: Value
    y: Value
    z: Value


class Compare(NamedTuple):
    """For integers, `s` is signed and `u` unsigned. For floats, a NaN makes `o` false and `u` true."""

    predicate: Predicate
    x: Value
    y: Value


class Select(NamedTuple):
    """A scalar condition may choose between two vectors."""

    condition: Value
    x: Value
    y: Value


class Convert(NamedTuple):
    """Converts each lane to the result's type. Only a bitcast may change the number of lanes."""

    name: Conversion
    x: Value


class Splat(NamedTuple):
    """The scalar in every lane."""

    x: Value


class Shuffle(NamedTuple):
    """Lane i is lane pattern[i] of the two vectors laid end to end."""

    x: Value
    y: Value
    pattern: tuple[int, ...]


class Extract(NamedTuple):
    vector: Value
    lane: Value


class Insert(NamedTuple):
    vector: Value
    element: Value
    lane: Value


# Operations on memory. A lane that a mask leaves out touches no memory, and is loaded as 0.


class Offset(NamedTuple):
    """The address `distance` elements after `pointer`."""

    pointer: Value
    distance: Value
    element: Type


class Stack(NamedTuple):
    """The address of memory that lasts until the function returns, aligned for any vector."""

    nbytes: int


class Table(NamedTuple):
    """The address of constant data."""

    data: bytes


class Load(NamedTuple):
    """Adjacent elements. The address is a multiple of `alignment`, which by default is the size of one element."""

    pointer: Value
    mask: Value | None = None
    alignment: int | None = None


class Store(NamedTuple):
    pointer: Value
    x: Value
    mask: Value | None = None
    alignment: int | None = None
    hint: Literal["nontemporal"] | None = None


class Gather(NamedTuple):
    """One element for each lane of `offsets`, which count elements and are signed."""

    pointer: Value
    offsets: Value
    mask: Value | None = None


class Scatter(NamedTuple):
    """Where offsets repeat, the highest lane wins."""

    pointer: Value
    offsets: Value
    x: Value
    mask: Value | None = None


class Copy(NamedTuple):
    """The two areas do not overlap."""

    to: Value
    source: Value
    nbytes: Value


class Prefetch(NamedTuple):
    pointer: Value
    level: int = 1  # of the cache that is to hold the line
    intent: Literal["write"] | None = None  # take the line from the other cores, rather than share it


class Atomic(NamedTuple):
    """An atomic read-modify-write. It gives what the memory held before."""

    name: AtomicName
    pointer: Value
    x: Value


class Call(NamedTuple):
    """Calls a function by its name or through a pointer."""

    callee: str | Value
    arguments: tuple[Value, ...]


# Operations that only a GPU has


class BlockId(NamedTuple):
    """The number of this thread's block in the grid."""


class ThreadId(NamedTuple):
    """The number of this thread in its block."""


class SharedMemory(NamedTuple):
    """The address of the block's shared memory."""


class Barrier(NamedTuple):
    """Waits for every thread of the block, and makes their stores visible."""


class WarpShuffle(NamedTuple):
    """The `x` of the thread that has the number `lane` in this warp."""

    x: Value
    lane: Value


class AsyncCopy(NamedTuple):
    """Starts to copy 4, 8 or 16 aligned bytes from global to shared memory, where they are undefined until a wait.

    If `is_present` is false, it writes zeros, and `source` may be any address.
    """

    to: Value
    source: Value
    is_present: Value
    nbytes: int


class AsyncCommit(NamedTuple):
    """Makes a group of the copies that this thread has started since its last commit."""


class AsyncWait(NamedTuple):
    """Waits for all but the last `pending` groups of this thread's copies. Other threads also need a barrier."""

    pending: int


# Operations on tensor cores. All threads of a warp take part, with the same addresses, which are in shared memory.
# A matrix in registers is spread over the threads, and the part of each is its fragment. Operands are `a`, of M by K,
# and `b`, of K by N; the sums `c` are f32 or i32.

MatrixElement = Literal["f16", "bf16", "tf32", "s8", "u8"]
MatrixLayout = Literal["row", "col"]  # row-major or column-major
MATRIX_SIZE = 16  # the M and the N of a warp's matrices
WARPGROUP_M = 64
SWIZZLE_BYTES = 128  # in a row of a swizzled block, which has 8 rows


class MatrixFormat(NamedTuple):
    itemsize: int
    k: int  # of a warp's matrices
    fragment: Type  # of `a` or `b`
    sums: Type  # a fragment of `c`


MATRIX_FORMATS: dict[MatrixElement, MatrixFormat] = {
    "f16": MatrixFormat(2, 16, I32.vector(8), FLOAT.vector(8)),
    "bf16": MatrixFormat(2, 16, I32.vector(4), FLOAT.vector(8)),
    "tf32": MatrixFormat(4, 8, I32.vector(4), FLOAT.vector(8)),
    "s8": MatrixFormat(1, 16, I32.vector(2), I32.vector(8)),
    "u8": MatrixFormat(1, 16, I32.vector(2), I32.vector(8)),
}


class MatrixLoad(NamedTuple):
    """A fragment of a warp's operand. It is opaque: which elements it holds is not defined.

    Rows, or columns, are `stride` elements apart, a multiple of 16 bytes. The address is a multiple of K elements.
    """

    pointer: Value
    operand: Literal["a", "b"]
    element: MatrixElement
    layout: MatrixLayout
    stride: int


class MatrixMultiply(NamedTuple):
    """A fragment of a * b + c. The layouts are those with which `a` and `b` were loaded."""

    a: Value
    b: Value
    c: Value
    element: MatrixElement
    a_layout: MatrixLayout
    b_layout: MatrixLayout


class MatrixStore(NamedTuple):
    """Stores a warp's sums, in rows that are `stride` elements apart. The address is a multiple of 32 bytes."""

    pointer: Value
    c: Value
    stride: int


class WarpgroupMultiply(NamedTuple):
    """Four warps start a * b + c, and then wait for the previous such operation, whose result `c` may be.

    The result has no other use before a `WarpgroupWait`, and the operands must stay in memory until it is complete.
    M is 64 and N is twice the lanes of `c`. Lane i of thread t is the sum in the
    row `t // 32 * 16 + t % 32 // 4 + i // 2 % 2 * 8` and the column `i // 4 * 8 + t % 4 * 2 + i % 2`.

    `a` and `b` are addresses of blocks of 8 rows (or columns) of 128 bytes, aligned to their size. Blocks that adjoin
    along K adjoin in memory. They are swizzled: the 16 bytes with the number j in row i are at the place `i ^ j`.
    """

    a: Value
    b: Value
    c: Value
    element: MatrixElement
    a_layout: MatrixLayout
    b_layout: MatrixLayout
    k: int


class WarpgroupWait(NamedTuple):
    """The result `c` of the last `WarpgroupMultiply`, once it is complete."""

    c: Value


# An expression gives a value, and an effect gives none.
# fmt: off
Expression = (
    Unary | Binary | Fma | Compare | Select | Convert | Splat | Shuffle | Extract | Insert
    | Offset | Stack | Table | Load | Gather | Atomic | Call | BlockId | ThreadId | SharedMemory | WarpShuffle
    | MatrixLoad | MatrixMultiply | WarpgroupMultiply | WarpgroupWait
)
# fmt: on
Effect = Store | Scatter | Copy | Prefetch | Call | Barrier | AsyncCopy | AsyncCommit | AsyncWait | MatrixStore
Operation = Expression | Effect


def operands_of(op: Operation) -> list[Value]:
    """In the order of its fields."""
    values = [x for x in op if isinstance(x, Value)]
    return [*values, *op.arguments] if isinstance(op, Call) else values


# Statements


class Assign(NamedTuple):
    result: Value
    op: Expression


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
    may_be_empty: bool = True  # if not, start is below stop, and the test before the loop can be left out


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


ControlFlow = For | While | If
Statement = Assign | Effect | ControlFlow


def blocks_of(statement: ControlFlow) -> list[Block]:
    return [part for part in statement if isinstance(part, Block)]


class OperatorTarget(Protocol):
    """Where the arithmetic operators of a value emit their statements: the builder."""

    def op(self, name: ArithmeticName, *operands: Operand) -> Value: ...


@dataclass(eq=False, slots=True)
class Block:
    """Statements in order, and the values that they hand to the statement that owns the block."""

    builder: OperatorTarget
    depth: int
    branch_depth: int  # that of the innermost branch that it is in; no operation is hoisted out of a branch
    statements: list[Statement] = field(default_factory=list)
    yields: tuple[Value, ...] = ()
    is_open: bool = True  # whether it is still being built


class Function(NamedTuple):
    """It returns what its body yields: one value or none."""

    parameters: tuple[Value, ...]
    body: Block
    target: Target
    buffers: Mapping[Value, Type]  # the pointers that are known to address arrays, each with the type of the elements


def walk(block: Block) -> list[Statement]:
    """Every statement, those of nested blocks included, in the order of the text."""
    found: list[Statement] = []
    for statement in block.statements:
        found.append(statement)
        if isinstance(statement, ControlFlow):
            for inner in blocks_of(statement):
                found += walk(inner)
    return found
