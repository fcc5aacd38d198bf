"""Loop IR rewritten for a machine that has no vectors, and only the integers that C has.

Each value becomes a list of parts: a vector its lanes, and an integer of an unusual width its 32-bit limbs, lowest
first, each held in an i64 so that carries have room.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, Block, For, Function, If, Simple, Type, Value, While
from hlo_tools.ir.sizes import ceil_div

_LIMB = 32
_LIMB_MASK = (1 << _LIMB) - 1

Parts = list[Value]


def scalarized(function: Function) -> Function:
    b = LoopBuilder(function.body.builder.target, [x.type for x in function.parameters])
    rewriter = _Rewriter(b)
    return b.finish(*rewriter.block(function.body, function.parameters, b.parameters))


def _has_limbs(type: Type) -> bool:
    return type.bits not in (1, 8, 16, 32, 64)


def _part_count(type: Type) -> int:
    return ceil_div(type.bits, _LIMB) if _has_limbs(type) else type.lanes


class _Rewriter:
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
            if isinstance(statement, Simple):
                self.bind([statement.result] if statement.result else [], self.simple(statement))
            else:
                self.bind(statement.results, self.control(statement))
        return self.flat(block.yields)

    def control(self, s: For | While | If) -> Sequence[Value]:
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

    def simple(self, s: Simple) -> Parts:
        b, operands = self.b, [self.parts(x) for x in s.operands]
        if s.op in ("load", "gather", "store", "scatter"):
            return self.access(s, operands)
        if s.op == "call":
            result = b.call(s.detail, *self.flat(s.operands), returns=s.result.type if s.result else None)
            return [result] if result else []
        if s.op == "copy":
            b.copy(*self.flat(s.operands))
        if s.result is None:  # a prefetch is only a hint
            return []
        type = s.result.type
        if s.detail == "bitcast" and s.operands[0].lanes != type.lanes:
            return _regrouped(b, operands[0], s.operands[0].type, type)
        if any(_has_limbs(x.type) for x in (s.result, *s.operands)):
            return _on_limbs(b, s, operands, type)
        match s.op, operands:
            case "stack", _:
                return [b.stack(s.detail)]
            case "table", _:
                return [b.table(s.detail)]
            case "offset", ([pointer], [count]):
                return [b.offset(pointer, count, s.detail)]
            case "splat", (x,):
                return x * type.lanes
            case "shuffle", (x, y):
                return [(x + y)[lane] for lane in s.detail]
            case "extract", (x, [at]):
                found = x[0]
                for lane in range(1, len(x)):
                    found = b.select(b.compare("eq", at, lane), x[lane], found)
                return [found]
            case "insert", (x, [new], [at]):
                return [b.select(b.compare("eq", at, lane), new, old) for lane, old in enumerate(x)]
        lanes = zip(*(x * (type.lanes // len(x)) for x in operands), strict=True)
        return [self.lane(s, type.scalar, *lane) for lane in lanes]

    def lane(self, s: Simple, type: Type, *x: Value) -> Value:
        match s.op:
            case "cast":
                return self.b.cast(s.detail, x[0], type)
            case "compare":
                return self.b.compare(s.detail, *x)
            case "select":
                return self.b.select(*x)
        return self.b.op(s.op, *x)

    def access(self, s: Simple, operands: list[Parts]) -> Parts:
        """One access for each lane, behind a branch if there is a mask."""
        b, rest = self.b, operands[1:]
        offsets = rest.pop(0) if s.op in ("gather", "scatter") else None
        stored = [] if s.result else rest.pop(0)
        type = s.result.type.scalar if s.result else stored[0].type

        def touch(lane: int) -> Parts:
            address = b.offset(operands[0][0], b.resize(offsets[lane], I64, signed=True) if offsets else lane, type)
            if s.result:
                return [b.load(address, type)]
            b.store(address, stored[lane])
            return []

        def guarded(lane: int) -> Sequence[Value]:
            skipped = [b.constant(type, 0)] if s.result else []
            return b.choose(rest[0][lane], lambda: touch(lane), lambda: skipped) if rest else touch(lane)

        return [x for lane in range(s.result.lanes if s.result else len(stored)) for x in guarded(lane)]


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


def _carried(b: LoopBuilder, columns: Parts) -> Parts:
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
    return _carried(b, columns[:-1])


def _on_limbs(b: LoopBuilder, s: Simple, operands: list[Parts], type: Type) -> Parts:
    """Unusual widths come from masks seen as numbers, and from the argument reduction of sine and cosine."""
    x, y, constant = operands[0], operands[-1], s.operands[-1].constant
    match s.op, s.detail, constant:
        case "cast", "zext" | "trunc", _:
            return _regrouped(b, x, s.operands[0].type, type)
        case "compare", "ne", 0:
            return [b.compare("ne", sum(x, b.index(0)), 0)]
        case "add", _, _:
            return _carried(b, [left + right for left, right in zip(x, y, strict=True)])
        case "mul", _, _:
            return _product(b, x, y)
        case "shl" | "lshr", _, int(count):
            return _cut(b, x, _LIMB, type, -count if s.op == "shl" else count)
        case "ashr", _, int(count):
            sign = b.op("ashr", x[-1] << _LIMB, 63) & _LIMB_MASK
            return _cut(b, x + [sign] * len(x), _LIMB, type, count)
    raise AssertionError(f"{s.op} has no rule for {s.operands[0].type}")
