"""Loop IR rewritten for a machine that has no vectors, and only the integers that C has.

Each value becomes a list of parts: a vector its lanes, and an integer of an unusual width its 32-bit limbs, lowest
first, each held in an i64 so that carries have room.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.legalize import legalized
from hlo_tools.backend.loop_ir.nodes import (
    I64,
    Assign,
    Block,
    ControlFlow,
    Effect,
    Expression,
    Function,
    If,
    Type,
    Value,
    While,
    operands_of,
)
from hlo_tools.ir.sizes import ceil_div

_LIMB = 32
_LIMB_MASK = (1 << _LIMB) - 1

Parts = list[Value]


def scalarized(function: Function) -> Function:
    function = legalized(function)
    b = LoopBuilder(function.target, [x.type for x in function.parameters])
    scalarizer = _Scalarizer(b)
    return b.finish(*scalarizer.block(function.body, function.parameters, b.parameters))


def _has_limbs(type: Type) -> bool:
    return type.bits not in (1, 8, 16, 32, 64)


def _part_count(type: Type) -> int:
    return ceil_div(type.bits, _LIMB) if _has_limbs(type) else type.lanes


class _Scalarizer:
    def __init__(self, b: LoopBuilder) -> None:
        self.b = b
        self._parts: dict[Value, Parts] = {}

    def parts(self, x: Value) -> Parts:
        if x.constant is None:
            return self._parts[x]
        if _has_limbs(x.type):
            assert isinstance(x.constant, int)
            number = x.constant % (1 << x.type.bits)
            return [self.b.index(number >> low & _LIMB_MASK) for low in range(0, x.type.bits, _LIMB)]
        lanes = x.constant if isinstance(x.constant, tuple) else (x.constant,) * x.lanes
        return [self.b.constant(x.type.scalar, lane) for lane in lanes]

    def flat(self, values: Iterable[Value]) -> Parts:
        return [part for x in values for part in self.parts(x)]

    def bind(self, values: Iterable[Value], parts: Iterable[Value]) -> None:
        rest = iter(parts)
        self._parts |= {x: [next(rest) for _ in range(_part_count(x.type))] for x in values}

    def block(self, block: Block, inputs: Iterable[Value] = (), parts: Iterable[Value] = ()) -> Parts:
        self.bind(inputs, parts)
        for statement in block.statements:
            if isinstance(statement, Assign):
                self.bind([statement.result], self.expression(statement.op, statement.result.type))
            elif isinstance(statement, ControlFlow):
                self.bind(statement.results, self.control(statement))
            else:
                self.effect(statement)
        return self.flat(block.yields)

    def control(self, s: ControlFlow) -> Sequence[Value]:
        if isinstance(s, If):
            return self.b.choose(
                self.parts(s.condition)[0], lambda: self.block(s.then), lambda: self.block(s.otherwise)
            )
        initial = self.flat(s.initial)
        if isinstance(s, While):
            return self.b.while_loop(
                initial, lambda x: self.block(s.test, s.carried, x)[0], lambda _: self.block(s.body)
            )
        start, stop = self.flat([s.start, s.stop])
        inputs = [s.counter, *s.carried]
        return self.b.for_loop(start, stop, s.step, initial, lambda i, x: self.block(s.body, inputs, [i, *x]))

    def effect(self, op: Effect) -> None:
        match op:
            case nodes.Store() | nodes.Scatter():
                self.access(op, op.x.type)
            case nodes.Call(str(callee), arguments):
                self.b.call(callee, *self.flat(arguments))
            case nodes.Copy():
                self.b.copy(*self.flat(op))
            case _:
                assert isinstance(op, nodes.Prefetch), op  # which is only a hint

    def expression(self, op: Expression, type: Type) -> Parts:
        b, values = self.b, operands_of(op)
        operands = [self.parts(x) for x in values]
        match op:
            case nodes.Load() | nodes.Gather():
                return self.access(op, type)
            case nodes.Call(str(callee), arguments):
                result = b.call(callee, *self.flat(arguments), returns=type)
                return [result] if result else []
            case nodes.Convert("bitcast", x) if x.lanes != type.lanes:
                return _regrouped(b, operands[0], x.type, type)
            case _ if _has_limbs(type) or any(_has_limbs(x.type) for x in values):
                return _on_limbs(b, op, operands, type)
            case nodes.Stack(nbytes):
                return [b.stack(nbytes)]
            case nodes.Table(data):
                return [b.table(data)]
            case nodes.Offset(element=element):
                return [b.offset(operands[0][0], operands[1][0], element)]
            case nodes.Splat():
                return operands[0] * type.lanes
            case nodes.Shuffle(pattern=pattern):
                return [(operands[0] + operands[1])[lane] for lane in pattern]
            case nodes.Extract():
                (found, *others), (at,) = operands
                for lane, other in enumerate(others, 1):
                    found = b.select(b.compare("eq", at, lane), other, found)
                return [found]
            case nodes.Insert():
                vector, (new,), (at,) = operands
                return [b.select(b.compare("eq", at, lane), new, old) for lane, old in enumerate(vector)]
        lanes = zip(*(x * (type.lanes // len(x)) for x in operands), strict=True)
        return [self.lane(op, type.scalar, *lane) for lane in lanes]

    def lane(self, op: Expression, type: Type, *x: Value) -> Value:
        match op:
            case nodes.Convert(conversion):
                return self.b.cast(conversion, x[0], type)
            case nodes.Compare(predicate):
                return self.b.compare(predicate, *x)
            case nodes.Select():
                return self.b.select(*x)
            case nodes.Fma():
                return self.b.op("fma", *x)
        assert isinstance(op, nodes.Unary | nodes.Binary), op
        return self.b.op(op.name, *x)

    def access(self, op: nodes.Load | nodes.Gather | nodes.Store | nodes.Scatter, type: Type) -> Parts:
        """One access for each lane, behind a branch if there is a mask."""
        b, scalar, (pointer,) = self.b, type.scalar, self.parts(op.pointer)
        offsets = self.parts(op.offsets) if isinstance(op, nodes.Gather | nodes.Scatter) else None
        stored = self.parts(op.x) if isinstance(op, nodes.Store | nodes.Scatter) else None
        mask = self.parts(op.mask) if op.mask else None

        def touch(lane: int) -> Parts:
            address = b.offset(pointer, b.resize(offsets[lane], I64, signed=True) if offsets else lane, scalar)
            if stored is None:
                return [b.load(address, scalar)]
            b.store(address, stored[lane])
            return []

        def guarded(lane: int) -> Sequence[Value]:
            skipped = [] if stored else [b.constant(scalar, 0)]
            return b.choose(mask[lane], lambda: touch(lane), lambda: skipped) if mask else touch(lane)

        return [x for lane in range(type.lanes) for x in guarded(lane)]


def _field(b: LoopBuilder, pieces: Parts, width: int, low: int, count: int) -> Value:
    """`count` bits from bit `low` on, as an i64, of unsigned pieces of `width` bits. Bits outside them are 0."""
    total = b.index(0)
    for i, piece in enumerate(pieces):
        if -width < (shift := i * width - low) < count:
            total |= piece << shift if shift >= 0 else b.op("lshr", piece, -shift)
    return total & (1 << count) - 1


def _cut(b: LoopBuilder, pieces: Parts, width: int, type: Type, low: int = 0) -> Parts:
    """The parts of a value of this type, whose bits start at bit `low` of the pieces."""
    if _has_limbs(type):
        return [_field(b, pieces, width, low + at, min(_LIMB, type.bits - at)) for at in range(0, type.bits, _LIMB)]
    fields = (_field(b, pieces, width, low + lane * type.bits, type.bits) for lane in range(type.lanes))
    return [b.cast("bitcast", b.cast("trunc", x, type.as_integer.scalar), type.scalar) for x in fields]


def _regrouped(b: LoopBuilder, parts: Parts, source: Type, type: Type) -> Parts:
    """The same bits in another type, cut short or with zeros above."""
    pieces = [b.cast("zext", b.cast("bitcast", x, x.type.as_integer), I64) for x in parts]
    return _cut(b, pieces, _LIMB if _has_limbs(source) else source.bits, type)


def _propagate_carries(b: LoopBuilder, columns: Parts) -> Parts:
    limbs, carry = [], b.index(0)
    for column in columns:
        limbs.append((column + carry) & _LIMB_MASK)
        carry = b.op("lshr", column + carry, _LIMB)
    return limbs


def _product(b: LoopBuilder, x: Parts, y: Parts) -> Parts:
    columns = [b.index(0)] * (len(x) + 1)
    for i, left in enumerate(x):
        for j, right in enumerate(y[: len(x) - i]):
            columns[i + j] += left * right & _LIMB_MASK
            columns[i + j + 1] += b.op("lshr", left * right, _LIMB)
    return _propagate_carries(b, columns[:-1])


def _on_limbs(b: LoopBuilder, op: Expression, operands: list[Parts], type: Type) -> Parts:
    """Unusual widths come from masks seen as numbers, and from the argument reduction of sine and cosine."""
    x, y = operands[0], operands[-1]
    match op:
        case nodes.Convert("zext" | "trunc", source):
            return _regrouped(b, x, source.type, type)
        case nodes.Compare("ne", _, Value(constant=0)):
            return [b.compare("ne", sum(x, b.index(0)), 0)]
        case nodes.Binary("add"):
            return _propagate_carries(b, [left + right for left, right in zip(x, y, strict=True)])
        case nodes.Binary("mul"):
            return _product(b, x, y)
        case nodes.Binary("shl" | "lshr" as name, _, Value(constant=int(count))):
            return _cut(b, x, _LIMB, type, -count if name == "shl" else count)
        case nodes.Binary("ashr", _, Value(constant=int(count))):
            sign = b.op("ashr", x[-1] << _LIMB, 63) & _LIMB_MASK
            return _cut(b, x + [sign] * len(x), _LIMB, type, count)
    raise AssertionError(f"{op} has no rule for integers of an unusual width")
