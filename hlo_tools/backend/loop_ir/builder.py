"""Building loop IR.

LLVM runs no IR pass on what is emitted, so the builder does the three that matter as it goes: constant folding, common
subexpression elimination, and loop-invariant code motion. Each pure operation is placed in the outermost block in which
its operands are defined, but is never moved out of a branch.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import (
    BOOL,
    I8,
    I64,
    PTR,
    ArithmeticName,
    Assign,
    Block,
    Constant,
    Conversion,
    Effect,
    Expression,
    For,
    Function,
    If,
    Operand,
    Predicate,
    Type,
    Value,
    While,
)
from hlo_tools.backend.target import Target

_CONSTANT_FOLDS: dict[str, Callable[[int, int], int]] = {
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
    """Builds one function. Where scalars and vectors meet, the scalars are splatted."""

    def __init__(self, target: Target, parameter_types: Iterable[Type]) -> None:
        self.target = target
        self._blocks = [Block(self, depth=0, branch_depth=0)]
        self._numbers = itertools.count()
        self._known: dict[tuple[object, ...], Value] = {}
        self._buffers: dict[Value, Type] = {}
        self.parameters = self._fresh(parameter_types)

    def finish(self, result: Value | None = None) -> Function:
        self._blocks[0].yields = (result,) if result else ()
        return Function(self.parameters, self._blocks[0], self.target, self._buffers)

    @property
    def current_block(self) -> Block:
        return self._blocks[-1]

    def new_value(self, type: Type) -> Value:
        """For a statement that the caller adds."""
        return self._fresh([type])[0]

    def definition(self, x: Value) -> Expression | None:
        """The operation that gives `x`, unless that is a constant, a parameter, or given by a loop or a branch."""
        assignments = (s for s in reversed(x.block.statements) if isinstance(s, Assign))
        return next((s.op for s in assignments if s.result is x), None)

    # Pure operations

    def constant(self, type: Type, value: Constant) -> Value:
        """One number for every lane, or a tuple with one for each. A 16-bit float is given by its bits."""
        is_number = type.kind == "f" and type.bits > 16
        convert: Callable[[Any], Any] = float if is_number else lambda n: _wrapped(int(n), type.bits)
        if isinstance(value, tuple):
            value = tuple(map(convert, value)) if type.lanes > 1 else convert(value[0])
        else:
            assert not (isinstance(value, float) and type.is_16_bit_float), f"{value} is not the bits of a {type}"
            value = convert(value)
        key = (type, repr(value) if is_number else value)  # 0.0 and -0.0 are equal, but not the same
        return self._known.get(key) or self._known.setdefault(key, Value(type, self._blocks[0], -1, value))

    def index(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def lane_numbers(self, type: Type) -> Value:
        return self.constant(type, tuple(range(type.lanes)))

    def op(self, name: ArithmeticName, *operands: Operand) -> Value:
        """Arithmetic whose operands and result have one type."""
        values = self._unify(operands)
        type = values[0].type
        chosen: Any = name  # mypy cannot tell the kind of name from the number of operands; the verifier checks it
        if len(values) == 2:
            folded = self._fold_constants(name, *values) if type.kind == "i" else None
            return folded or self._pure(nodes.Binary(chosen, *values), type)
        return self._pure(nodes.Fma(*values) if name == "fma" else nodes.Unary(chosen, *values), type)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Value:
        """x * y + z, rounded once where the target can and twice where it cannot."""
        x, y, z = self._unify((x, y, z))
        return self.op("fma", x, y, z) if x.type.is_float and self.target.has_fma else x * y + z

    def compare(self, predicate: Predicate, x: Operand, y: Operand) -> Value:
        x, y = self._unify((x, y))
        type = BOOL.vector(x.lanes)
        if isinstance(x.constant, int) and isinstance(y.constant, int) and predicate in _COMPARISONS:
            return self.constant(type, _COMPARISONS[predicate](x.constant, y.constant))
        return self._pure(nodes.Compare(predicate, x, y), type)

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        x, y = self._unify((x, y), condition.lanes)
        if x is y or isinstance(condition.constant, int):
            return x if condition.constant else y
        return self._pure(nodes.Select(condition, x, y), x.type)

    def cast(self, name: Conversion, x: Value, scalar: Type) -> Value:
        """Convert each lane to `scalar`."""
        type = scalar.vector(x.lanes)
        if type == x.type:
            return x
        if isinstance(x.constant, int) and name in ("trunc", "sext", "zext") and x.type.bits > 1:
            return self.constant(type, x.constant % (1 << x.type.bits) if name == "zext" else x.constant)
        if x.constant is not None and name == "bitcast" and type.bits == 16:
            return self.constant(type, x.constant)
        return self._pure(nodes.Convert(name, x), type)

    def remember_cast(self, name: Conversion, x: Value, result: Value) -> None:
        """Let `cast` give `result`, which the caller knows to be that conversion of `x`."""
        self._known[nodes.Convert, nodes.Convert(name, x), result.type] = result

    def resize(self, x: Value, scalar: Type, *, signed: bool) -> Value:
        """An integer in another width."""
        return self.cast("trunc" if scalar.bits < x.type.bits else "sext" if signed else "zext", x, scalar)

    def reinterpret(self, x: Value, type: Type) -> Value:
        """The same bits as a type that may have another number of lanes."""
        return x if type == x.type else self._pure(nodes.Convert("bitcast", x), type)

    def splat(self, x: Value, lanes: int) -> Value:
        if x.type.lanes == lanes:
            return x
        assert x.type.lanes == 1, (x.type, lanes)
        type = x.type.vector(lanes)
        return self._pure(nodes.Splat(x), type) if x.constant is None else self.constant(type, x.constant)

    def shuffle(self, x: Value, y: Value, pattern: Iterable[int]) -> Value:
        """Lane i is lane pattern[i] of the two vectors laid end to end."""
        lanes = tuple(pattern)
        if len(lanes) == 1:
            return self.extract((x, y)[lanes[0] // x.lanes], lanes[0] % x.lanes)
        return self._pure(nodes.Shuffle(x, y, lanes), x.type.vector(len(lanes)))

    def extract(self, x: Value, lane: Value | int) -> Value:
        return x if x.lanes == 1 else self._pure(nodes.Extract(x, self.index(lane)), x.type.scalar)

    def insert(self, x: Value, lane: Value | int, element: Value) -> Value:
        return element if x.lanes == 1 else self._pure(nodes.Insert(x, element, self.index(lane)), x.type)

    def any_lane(self, mask: Value) -> Value:
        return self.compare("ne", self.reinterpret(mask, Type("i", mask.lanes)), 0)

    # Memory

    def buffer(self, pointer: Value, element: Type) -> Value:
        """Declare that `pointer` addresses an array of these elements, and return it."""
        self._buffers[pointer] = element
        return pointer

    def offset(self, pointer: Value, count: Value | int, element: Type = I8) -> Value:
        """The address `count` elements further on."""
        count = self.index(count)
        return pointer if count.constant == 0 else self._pure(nodes.Offset(pointer, count, element.scalar), PTR)

    def stack(self, nbytes: int) -> Value:
        """Memory private to this call, aligned for any vector. Threads have small stacks, so keep it to a few pages."""
        result = Value(PTR, self._blocks[0], next(self._numbers))
        self._blocks[0].statements.append(Assign(result, nodes.Stack(nbytes)))
        return result

    def table(self, data: bytes) -> Value:
        """The address of constant data."""
        return self._pure(nodes.Table(data), PTR)

    def load(self, pointer: Value, type: Type, mask: Value | None = None, *, invariant: bool = False) -> Value:
        """Adjacent elements; lanes that `mask` leaves out touch no memory and give 0.

        `invariant` promises that no store in this function comes before a load of the same address, so that the load
        can be shared and hoisted out of loops.
        """
        return (self._pure if invariant else self._impure)(nodes.Load(pointer, self._mask(mask, type.lanes)), type)

    def gather(
        self, pointer: Value, offsets: Value, scalar: Type, mask: Value | None = None, *, invariant: bool = False
    ) -> Value:
        """One element for each lane of `offsets`, which count elements and are signed."""
        gather = nodes.Gather(pointer, offsets, self._mask(mask, offsets.lanes))
        return (self._pure if invariant else self._impure)(gather, scalar.vector(offsets.lanes))

    def store(self, pointer: Value, x: Value, mask: Value | None = None) -> None:
        self._effect(nodes.Store(pointer, x, self._mask(mask, x.lanes)))

    def store_nontemporal(self, pointer: Value, x: Value, alignment: int) -> None:
        self._effect(nodes.Store(pointer, x, None, alignment, "nontemporal"))

    def scatter(self, pointer: Value, offsets: Value, x: Value, mask: Value | None = None) -> None:
        """Where offsets repeat, the highest lane wins."""
        x = self.splat(x, offsets.lanes)
        self._effect(nodes.Scatter(pointer, offsets, x, self._mask(mask, x.lanes)))

    def copy(self, to: Value, source: Value, nbytes: Value | int) -> None:
        """Copy bytes between areas that do not overlap."""
        self._effect(nodes.Copy(to, source, self.index(nbytes)))

    def prefetch(self, pointer: Value, level: int = 1, *, write: bool = False) -> None:
        self._effect(nodes.Prefetch(pointer, level, "write" if write else None))

    def call(self, callee: str | Value, *operands: Value, returns: Type | None = None) -> Value | None:
        """Call a function by its name or through a pointer."""
        if returns:
            return self._impure(nodes.Call(callee, operands), returns)
        self._effect(nodes.Call(callee, operands))
        return None

    # Control flow

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """A loop that carries no values. For exactly one iteration, only the body is emitted."""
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
        *,
        may_be_empty: bool = True,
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
            For(index, start, stop, step, tuple(initial), tuple(carried), block, results, may_be_empty)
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
        self._blocks[-1].statements.append(If(condition, then, Block(self, then.depth, then.branch_depth), ()))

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
        block = Block(self, depth, branch_depth=depth if branch else self._blocks[-1].branch_depth)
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

    def _fold_constants(self, name: str, x: Value, y: Value) -> Value | None:
        if isinstance(x.constant, int):
            if isinstance(y.constant, int) and name in _CONSTANT_FOLDS:
                return self.constant(x.type, _CONSTANT_FOLDS[name](x.constant, y.constant))
            if name in _COMMUTATIVE:
                x, y = y, x
        if not isinstance(y.constant, int):
            return None
        if y.constant == 0 and name in ("mul", "and"):
            return y
        all_ones = 1 if x.type.bits == 1 else -1
        return x if y.constant == (all_ones if name == "and" else _RIGHT_IDENTITIES.get(name)) else None

    def _mask(self, mask: Value | None, lanes: int) -> Value | None:
        return None if mask is None or mask.constant == 1 else self.splat(mask, lanes)

    def _pure(self, op: Expression, type: Type) -> Value:
        """Reuse an equal operation that is in scope, or else emit this one as far out as it can go."""
        key = (op.__class__, op, type)
        known = self._known.get(key)
        if known is not None and known.block.is_open:
            return known
        depth = self._blocks[-1].branch_depth
        for x in op:
            if isinstance(x, Value):
                assert x.block.is_open, f"{x} is used outside the loop or branch that made it"
                if x.block.depth > depth:
                    depth = x.block.depth
        # An enclosing block has not yet been given the loop that is being built, so appending puts this ahead of it.
        block = self._blocks[depth]
        result = self._known[key] = Value(type, block, next(self._numbers))
        block.statements.append(Assign(result, op))
        return result

    def _impure(self, op: Expression, type: Type) -> Value:
        """Emit an operation here, since its result depends on when it runs."""
        block = self._blocks[-1]
        result = Value(type, block, next(self._numbers))
        block.statements.append(Assign(result, op))
        return result

    def _effect(self, op: Effect) -> None:
        self._blocks[-1].statements.append(op)


def builder_of(*operands: Operand) -> LoopBuilder:
    """The builder that made these operands, of which at least one is a value."""
    for x in operands:
        if isinstance(x, Value) and isinstance(builder := x.block.builder, LoopBuilder):
            return builder
    raise AssertionError("one operand must be a value")
