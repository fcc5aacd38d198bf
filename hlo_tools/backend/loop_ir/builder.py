"""Building loop IR.

LLVM runs no IR pass on what we emit, so the builder does the three that matter as it goes: it folds index
arithmetic, reuses equal values, and places each pure operation in the outermost loop that its operands allow.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hlo_tools.backend.loop_ir.nodes import (
    BOOL,
    I8,
    I64,
    PTR,
    Block,
    Constant,
    For,
    Function,
    If,
    Simple,
    Type,
    Value,
    While,
)
from hlo_tools.backend.target import Target

Operand = Value | int | float

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "smin": min,
    "smax": max,
}
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "slt": operator.lt, "sle": operator.le, "sge": operator.ge}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "lshr": 0, "ashr": 0, "mul": 1, "udiv": 1}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor"}


def _wrapped(value: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return value & 1 if bits == 1 else (value + half) % (2 * half) - half


class LoopBuilder:
    """Builds one function. Where scalars and vectors meet, the scalars are repeated across the lanes."""

    def __init__(self, target: Target, parameter_types: Iterable[Type]) -> None:
        self.target = target
        self._blocks = [Block(self, depth=0, floor=0)]
        self._numbers = itertools.count()
        self._known: dict[Hashable, Value] = {}
        self.parameters = self._fresh(parameter_types)

    def finish(self, result: Value | None = None) -> Function:
        self._blocks[0].yields = (result,) if result else ()
        return Function(self.parameters, self._blocks[0])

    @property
    def current_block(self) -> Block:
        return self._blocks[-1]

    # Pure operations

    def constant(self, type: Type, value: Constant) -> Value:
        """One number for every lane, or a tuple with one for each. A float is rounded to the type."""
        convert: Callable[[Any], Any] = float if type.is_float else lambda n: _wrapped(int(n), type.bits)
        if isinstance(value, tuple):
            value = tuple(map(convert, value)) if type.lanes > 1 else convert(value[0])
        else:
            value = convert(value)
        key = (type, repr(value) if type.is_float else value)  # 0.0 and -0.0 are equal, but not the same
        return self._known.get(key) or self._known.setdefault(key, Value(type, self._blocks[0], -1, value))

    def index(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def lane_numbers(self, type: Type) -> Value:
        return self.constant(type, tuple(range(type.lanes)))

    def op(self, name: str, *operands: Operand) -> Value:
        """An operation whose operands and result have one type. These exist:

        any     add sub mul abs
        integer sdiv udiv srem urem and or xor shl lshr ashr smin smax umin umax popcount clz rotl
        float   div neg sqrt fma floor ceil trunc roundeven copysign minimum maximum
        Dividing by zero, and shifting by the width or more, are undefined.
        """
        values = self._unify(operands)
        type = values[0].type
        if len(values) == 2 and not type.is_float and (folded := self._fold(name, *values)):
            return folded
        return self._pure(name, type, values)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Value:
        """x * y + z, rounded once where the target can and twice where it cannot."""
        x, y, z = self._unify((x, y, z))
        return self.op("fma", x, y, z) if x.type.is_float and self.target.has_fma else x * y + z

    def compare(self, predicate: str, x: Operand, y: Operand) -> Value:
        """LLVM's predicates: eq ne slt ult ... for integers, and oeq une olt uno ... for floats."""
        x, y = self._unify((x, y))
        type = BOOL.vector(x.lanes)
        if isinstance(x.constant, int) and isinstance(y.constant, int) and predicate in _COMPARISONS:
            return self.constant(type, _COMPARISONS[predicate](x.constant, y.constant))
        return self._pure("compare", type, (x, y), predicate)

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        x, y = self._unify((x, y), condition.lanes)
        if x is y or isinstance(condition.constant, int):
            return x if condition.constant else y
        return self._pure("select", x.type, (condition, x, y))

    def cast(self, name: str, x: Value, scalar: Type) -> Value:
        """Convert each lane: zext sext trunc fpext fptrunc sitofp uitofp fptosi fptoui bitcast."""
        type = scalar.vector(x.lanes)
        if type == x.type:
            return x
        if isinstance(x.constant, int) and name in ("trunc", "sext", "zext") and x.type.bits > 1:
            return self.constant(type, x.constant % (1 << x.type.bits) if name == "zext" else x.constant)
        return self._pure("cast", type, (x,), name)

    def resize(self, x: Value, scalar: Type, *, signed: bool) -> Value:
        """An integer in another width."""
        return self.cast("trunc" if scalar.bits < x.type.bits else "sext" if signed else "zext", x, scalar)

    def reinterpret(self, x: Value, type: Type) -> Value:
        """The same bits as a type that may have another number of lanes."""
        return x if type == x.type else self._pure("cast", type, (x,), "bitcast")

    def splat(self, x: Value, lanes: int) -> Value:
        if x.type.lanes == lanes:
            return x
        assert x.type.lanes == 1, (x.type, lanes)
        type = x.type.vector(lanes)
        return self._pure("splat", type, (x,)) if x.constant is None else self.constant(type, x.constant)

    def shuffle(self, x: Value, y: Value, pattern: Iterable[int]) -> Value:
        """Lane i is lane pattern[i] of the two vectors laid end to end."""
        lanes = tuple(pattern)
        if len(lanes) == 1:
            return self.extract((x, y)[lanes[0] // x.lanes], lanes[0] % x.lanes)
        return self._pure("shuffle", x.type.vector(len(lanes)), (x, y), lanes)

    def extract(self, x: Value, lane: Value | int) -> Value:
        return x if x.lanes == 1 else self._pure("extract", x.type.scalar, (x, self.index(lane)))

    def insert(self, x: Value, lane: Value | int, element: Value) -> Value:
        return element if x.lanes == 1 else self._pure("insert", x.type, (x, element, self.index(lane)))

    def any_lane(self, mask: Value) -> Value:
        return self.compare("ne", self.reinterpret(mask, Type("i", mask.lanes)), 0)

    # Memory

    def offset(self, pointer: Value, count: Value | int, element: Type = I8) -> Value:
        """The address `count` elements further on."""
        count = self.index(count)
        return pointer if count.constant == 0 else self._pure("offset", PTR, (pointer, count), element.scalar)

    def stack(self, nbytes: int) -> Value:
        """Memory of this call's own, aligned for any vector. Threads have small stacks, so keep it to a few pages."""
        result = Value(PTR, self._blocks[0], next(self._numbers))
        self._blocks[0].statements.append(Simple("stack", result, (), nbytes))
        return result

    def table(self, data: bytes) -> Value:
        """The address of constant data."""
        return self._pure("table", PTR, (), data)

    def load(self, pointer: Value, type: Type, mask: Value | None = None, *, invariant: bool = False) -> Value:
        """Adjacent elements; lanes that `mask` leaves out touch no memory and give 0.

        `invariant` promises that no store in this function comes before a load of the same address, so that the load
        can be shared and hoisted out of loops.
        """
        return self._read("load", type, (pointer,), mask, invariant)

    def gather(
        self, pointer: Value, offsets: Value, scalar: Type, mask: Value | None = None, *, invariant: bool = False
    ) -> Value:
        """One element for each lane of `offsets`, which count elements and are signed."""
        return self._read("gather", scalar.vector(offsets.lanes), (pointer, offsets), mask, invariant)

    def store(self, pointer: Value, x: Value, mask: Value | None = None) -> None:
        self._effect("store", None, (pointer, x, *self._masked(mask, x.lanes)))

    def scatter(self, pointer: Value, offsets: Value, x: Value, mask: Value | None = None) -> None:
        """Where offsets repeat, the highest lane wins."""
        x = self.splat(x, offsets.lanes)
        self._effect("scatter", None, (pointer, offsets, x, *self._masked(mask, x.lanes)))

    def copy(self, to: Value, source: Value, nbytes: Value | int) -> None:
        """Copy bytes between areas that do not overlap."""
        self._effect("copy", None, (to, source, self.index(nbytes)))

    def prefetch(self, pointer: Value) -> None:
        self._effect("prefetch", None, (pointer,))

    def call(self, callee: str | Value, *operands: Value, returns: Type | None = None) -> Value | None:
        """Call a function by its name or through a pointer."""
        if isinstance(callee, str):
            return self._effect("call", returns, operands, callee)
        return self._effect("call", returns, (callee, *operands))

    # Control flow

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """A loop that carries no values. A loop of exactly one step leaves no trace."""
        start, stop = self.index(start), self.index(stop)
        if self._runs_once(start, stop, step):
            yield start
            return
        with self._block() as body:
            (index,) = self._fresh([I64])
            yield index
        self._blocks[-1].statements.append(For(index, start, stop, step, (), (), body, ()))

    def for_loop(
        self,
        start: Value | int,
        stop: Value | int,
        step: int,
        initial: Sequence[Value],
        body: Callable[[Value, Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """A loop in which `body(index, carried)` gives the next carried values. Returns the last ones."""
        start, stop = self.index(start), self.index(stop)
        if self._runs_once(start, stop, step):
            return [self.splat(x, first.lanes) for x, first in zip(body(start, initial), initial, strict=True)]
        with self._block() as block:
            index, *carried = self._fresh([I64, *(x.type for x in initial)])
            block.yields = self._like(body(index, carried), initial)
        results = self._fresh(x.type for x in initial)
        self._blocks[-1].statements.append(
            For(index, start, stop, step, tuple(initial), tuple(carried), block, results)
        )
        return results

    def while_loop(
        self,
        initial: Sequence[Value],
        test: Callable[[Sequence[Value]], Value],
        body: Callable[[Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """`while test(carried): carried = body(carried)`. Returns the last carried values."""
        with self._block() as head:
            carried = self._fresh(x.type for x in initial)
            head.yields = (test(carried),)
            with self._block(branch=True) as block:
                block.yields = self._like(body(carried), initial)
        results = self._fresh(x.type for x in initial)
        self._blocks[-1].statements.append(While(tuple(initial), carried, head, block, results))
        return results

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._block(branch=True) as then:
            yield
        self._blocks[-1].statements.append(If(condition, then, Block(self, then.depth, then.floor), ()))

    def choose(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> Sequence[Value]:
        """Run one of two branches, which give values of the same types."""
        if isinstance(condition.constant, int):
            return then() if condition.constant else otherwise()
        with self._block(branch=True) as first:
            first.yields = tuple(then())
        with self._block(branch=True) as second:
            second.yields = self._like(otherwise(), first.yields)
        results = self._fresh(x.type for x in first.yields)
        self._blocks[-1].statements.append(If(condition, first, second, results))
        return results

    @contextmanager
    def _block(self, *, branch: bool = False) -> Iterator[Block]:
        depth = len(self._blocks)
        block = Block(self, depth, floor=depth if branch else self._blocks[-1].floor)
        self._blocks.append(block)
        yield block
        self._blocks.pop().is_open = False

    @staticmethod
    def _runs_once(start: Value, stop: Value, step: int) -> bool:
        first, last = start.constant, stop.constant
        return isinstance(first, int) and isinstance(last, int) and first < last <= first + step

    def _fresh(self, types: Iterable[Type]) -> tuple[Value, ...]:
        return tuple(Value(type, self._blocks[-1], next(self._numbers)) for type in types)

    def _like(self, values: Sequence[Value], models: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self.splat(x, model.lanes) for x, model in zip(values, models, strict=True))

    def _unify(self, operands: Sequence[Operand], lanes: int = 1) -> tuple[Value, ...]:
        type = None
        for x in operands:
            if isinstance(x, Value) and (type is None or x.type.lanes > type.lanes):
                type = x.type
        assert type is not None, "one operand must be a value, to give the type"
        if lanes > type.lanes:
            type = type.vector(lanes)
        values = []
        for x in operands:
            if not isinstance(x, Value):
                x = self.constant(type, x)
            elif x.type != type:
                x = self.splat(x, type.lanes)
                assert x.type == type, f"operands of types {x.type} and {type}"
            values.append(x)
        return tuple(values)

    def _fold(self, name: str, x: Value, y: Value) -> Value | None:
        if isinstance(x.constant, int):
            if isinstance(y.constant, int) and name in _FOLDS:
                return self.constant(x.type, _FOLDS[name](x.constant, y.constant))
            if name in _COMMUTATIVE:
                x, y = y, x
        if not isinstance(y.constant, int):
            return None
        if y.constant == 0 and name in ("mul", "and"):
            return y
        all_ones = 1 if x.type.bits == 1 else -1
        return x if y.constant == (all_ones if name == "and" else _RIGHT_IDENTITIES.get(name)) else None

    def _masked(self, mask: Value | None, lanes: int) -> tuple[Value, ...]:
        return () if mask is None or mask.constant == 1 else (self.splat(mask, lanes),)

    def _read(self, name: str, type: Type, operands: tuple[Value, ...], mask: Value | None, invariant: bool) -> Value:
        operands += self._masked(mask, type.lanes)
        result = self._pure(name, type, operands) if invariant else self._effect(name, type, operands)
        assert result is not None
        return result

    def _pure(self, name: str, type: Type, operands: tuple[Value, ...], detail: Hashable = None) -> Value:
        key = (name, type, operands, detail)
        known = self._known.get(key)
        if known is not None and known.block.is_open:
            return known
        depth = self._blocks[-1].floor
        for x in operands:
            assert x.block.is_open, f"{x} is used outside the loop or branch that made it"
            if x.block.depth > depth:
                depth = x.block.depth
        # An enclosing block has not yet been given the loop that is being built, so appending puts this ahead of it.
        block = self._blocks[depth]
        result = self._known[key] = Value(type, block, next(self._numbers))
        block.statements.append(Simple(name, result, operands, detail))
        return result

    def _effect(self, name: str, type: Type | None, operands: tuple[Value, ...], detail: Any = None) -> Value | None:
        result = self._fresh([type])[0] if type else None
        self._blocks[-1].statements.append(Simple(name, result, operands, detail))
        return result
