"""Seeded chains of operations that bound values, and of pairs of operations that may merge."""

from __future__ import annotations

import math

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, Ordering, WindowDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES, PRED, S8, S32
from tests.generators.chains import TYPES, Chain

BIT_TYPES = [ELEMENT_TYPES[name] for name in ("u4", "u8", "s16", "bf16", "s32", "f32", "u64")]
INTEGER_UNARY = [ops.Abs, ops.Negate, ops.Sign, ops.Not, ops.Popcnt, ops.CountLeadingZeros]
FLOAT_UNARY = [ops.Abs, ops.Abs, ops.Negate, ops.Floor, ops.Ceil, ops.Sqrt]
BITWISE = [ops.And, ops.And, ops.Or, ops.Xor, ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic]


class BoundedChain(Chain):
    """Most of Chain's makers are left out, so that bounds reach far."""

    def makers(self) -> list[str]:
        return ["make_convert", "make_binary", *(name for name in vars(BoundedChain) if name.startswith("make_"))]

    def dims(self, rank: int) -> list[int]:
        return self.rng.choices([1, 2, 4, 5], k=rank)

    def number(self, shape: ArrayShape) -> Instruction:
        special = [-0.0, 0.5, math.inf, -math.inf, math.nan] if shape.type.is_float else shape.type.limits
        return self.b.full(shape, self.rng.choice([0, 1, 2, 3, 3, 6, 7, 12, 40, -1, -3, *special]))

    def table(self, shape: ArrayShape) -> Instruction:
        """A constant that varies along some dimensions."""
        kept = sorted(self.some(shape.rank))
        part = shape.permuted(kept)
        values = self.b.constant(shape.type, self.rng.choices(range(-2, 9), k=part.size))
        return self.b.broadcast(self.b.reshape(values, part.dims), shape.dims, kept)

    def operand(self, shape: ArrayShape) -> Instruction:
        return self.rng.choice([self.number, self.number, self.table, self.like])(shape)

    def test(self, x: Instruction, y: Instruction) -> Instruction:
        """Not the total order, which would see the sign that arithmetic leaves open in a NaN."""
        order = Ordering.WEAKORDER if x.array.type.is_float and self.rng.random() < 0.15 else None
        return self.b.emit(ops.Compare(self.rng.choice(list(Direction)), type=order), *self.rng.sample([x, y], 2))

    def chosen(self, test: Instruction, x: Instruction) -> Instruction:
        return self.b.emit(ops.Select(), test, x, self.operand(x.array))

    def extreme(self, x: Instruction, y: Instruction) -> Instruction:
        return self.b.emit(self.rng.choice([ops.Maximum, ops.Minimum])(), *self.rng.sample([x, y], 2))

    def make_limit(self, x: Instruction) -> Instruction:
        if self.rng.random() < 0.6:
            return self.extreme(x, self.operand(x.array))
        low, high = (self.operand(self.rng.choice([x.array, ArrayShape(x.array.type)])) for _ in range(2))
        return self.b.emit(ops.Clamp(), low, x, high)

    def make_limit_again(self, x: Instruction) -> Instruction:
        low, high = self.like(x.array), self.like(x.array)
        clamped = self.b.emit(ops.Clamp(), low, x, high)
        if self.rng.random() < 0.3:
            return self.b.emit(ops.Clamp(), low, clamped, high)
        return self.extreme(clamped, self.rng.choice([low, high, high]))

    def make_two_limits(self, x: Instruction) -> Instruction:
        return self.make_limit(self.make_limit(x))

    def make_bounding_function(self, x: Instruction) -> Instruction:
        return self.b.emit(self.rng.choice(FLOAT_UNARY if x.array.type.is_float else INTEGER_UNARY)(), x)

    def make_test_of_bound(self, x: Instruction) -> Instruction:
        y = self.rng.choice([self.make_limit, self.make_bounding_function])(x)
        if x.array.type.is_float and self.rng.random() < 0.3:
            return self.chosen(self.b.emit(ops.IsFinite(), self.b.convert(self.b.convert(y, S8), x.array.type)), x)
        test = self.test(y, self.rng.choice([x, self.number(x.array)]))
        return self.chosen(self.b.emit(ops.Not(), test) if self.rng.random() < 0.3 else test, x)

    def make_two_tests(self, x: Instruction) -> Instruction:
        y = self.operand(x.array)
        tests = [self.b.compare(self.rng.choice(list(Direction)), x, y)]
        tests.append(self.rng.choice([self.test(x, y), self.b.emit(tests[0].op, x, self.number(x.array))]))
        return self.chosen(self.b.emit(self.rng.choice([ops.And, ops.Or])(), *tests), x)

    def make_choice_of_extreme(self, x: Instruction) -> Instruction:
        y = self.like(x.array)
        return self.b.emit(ops.Select(), self.test(x, y), *self.rng.sample([self.extreme(x, y), self.like(x.array)], 2))

    def make_two_divisions(self, x: Instruction) -> Instruction:
        first, second = self.rng.choice([(ops.Remainder,) * 2, (ops.Divide,) * 2, (ops.Add, ops.Remainder)])
        y = self.operand(x.array)
        x = self.b.emit(ops.And(), x, self.b.full(x.array, 63)) if first is ops.Add else x
        return self.b.emit(
            second(), self.b.emit(first(), x, y), self.rng.choice([y, self.b.full(x.array, self.rng.choice([3, 3, 4]))])
        )

    def make_bits(self, x: Instruction) -> Instruction:
        y = self.b.emit(ops.Not(), x) if self.rng.random() < 0.15 else self.number(x.array)
        return self.b.emit(self.rng.choice(BITWISE)(), x, y)

    def make_two_offsets(self, x: Instruction) -> Instruction:
        for _ in range(2):
            operands = self.rng.sample([x, self.rng.choice([self.number, self.table])(x.array)], 2)
            x = self.b.emit(self.rng.choice([ops.Add, ops.Subtract])(), *operands)
        return x

    def bits_as(self, x: Instruction, type) -> Instruction:
        pieces, dims = x.array.type.bits // type.bits, x.array.dims
        dims = dims if pieces == 1 else (*dims, pieces) if pieces else dims[:-1]
        result = ArrayShape(type, dims)
        ops.BitcastConvert().check(result, x.array)
        return self.b.emit(ops.BitcastConvert(), x, shape=result)

    def make_round_trip(self, x: Instruction) -> Instruction:
        """The bits of floats are not taken, since those of a NaN are open."""
        type, rng = x.array.type, self.rng
        by_bits = type.is_integer and rng.random() < 0.7
        cast = self.bits_as if by_bits else self.b.convert
        middle = cast(x, rng.choice(BIT_TYPES if by_bits else TYPES))
        if middle.array.rank and rng.random() < 0.3:
            middle = self.b.concatenate([middle, middle], rng.randrange(middle.array.rank))
        else:
            middle = rng.choice([self.make_reshape, self.make_transpose, self.make_reverse, lambda y: y])(middle)
        return cast(middle, rng.choice([type, type, BIT_TYPES[1], S32]))

    def make_two_reverses(self, x: Instruction) -> Instruction:
        return self.make_reverse(self.rng.choice([self.make_reshape, self.make_transpose])(self.make_reverse(x)))

    def scatter(self, x: Instruction, indices: Instruction, op: type[ops.Binary] | None) -> Instruction:
        b = Builder(Computation("overwrite"))
        *_, last = (b.parameter(ArrayShape(x.array.type)) for _ in range(2))
        scatter = ops.Scatter(
            update_window_dims=tuple(range(1, x.array.rank)),
            inserted_window_dims=(0,),
            scatter_dims_to_operand_dims=(0,),
            index_vector_dim=1,
            to_apply=scalar_computation(op(), x.array.type) if op else b.finish(last),
        )
        shape = x.array.with_dims((*indices.array.dims, *x.array.dims[1:]))
        return self.b.emit(scatter, x, indices, self.rng.choice([self.b.zeros, self.like, self.like])(shape))

    def make_two_scatters(self, x: Instruction) -> Instruction:
        if not x.array.rank or x.array.type is PRED:
            return x
        i, op = self.b.parameter(ArrayShape(S32, [2])), self.rng.choice([ops.Add, ops.Maximum, ops.Subtract, None])
        if self.rng.random() < 0.3:
            return self.b.emit(ops.Add(), x, self.scatter(self.b.zeros(x.array), i, ops.Add))
        return self.scatter(self.scatter(x, i, self.rng.choice([op, op, ops.Add])), i, op)

    def updated(self, x: Instruction, nests: bool) -> Instruction:
        sizes = tuple(max(size - self.rng.choice([0, 1, 1]), min(size, 1)) for size in x.array.dims)
        type = self.rng.choice([S8, S32, ELEMENT_TYPES["u64"]])
        zero, cuts = self.b.constant(type, 0), zip(sizes, x.array.dims, strict=True)
        starts = [self.b.parameter(zero.shape) if size < whole else zero for size, whole in cuts]
        if nests:
            part = self.updated(self.b.emit(ops.DynamicSlice(sizes), x, *starts), False)
        else:
            part = self.like(x.array.with_dims(sizes))
        return self.b.emit(ops.DynamicUpdateSlice(), x, part, *starts)

    def make_update(self, x: Instruction) -> Instruction:
        if self.rng.random() < 0.5:
            return self.updated(x, True)
        test = self.b.broadcast(self.b.parameter(ArrayShape(PRED)), x.array.dims)
        return self.b.emit(ops.Select(), test, *self.rng.sample([x, self.updated(x, False)], 2))

    def make_window_of_one(self, x: Instruction) -> Instruction:
        choose, type = self.rng.choice, x.array.type
        window = tuple(
            WindowDim(1, choose([1, 2]), choose([0, -1, 1]), choose([0, 1]), choose([1, 2])) for _ in x.array.dims
        )
        reducer = scalar_computation(choose([ops.Maximum, ops.Add, ops.Multiply])(), type)
        return self.b.emit(ops.ReduceWindow(window=window, to_apply=reducer), x, self.operand(ArrayShape(type)))
