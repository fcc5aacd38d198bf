"""Seeded chains of the operations that the simplifier has rules for."""

from __future__ import annotations

import math
import random

import ml_dtypes

from hlo_tools.errors import ShapeError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, PadDim, SliceDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES, PRED, S32

NAMES = "f32 f32 f32 s32 s32 s32 bf16 f16 f64 f8e4m3fn f8e5m2fnuz f8e8m0fnu f8e5m3fnu f4e2m1fn s8 u8 s4 u64 s64 pred"
if not hasattr(ml_dtypes, "float8_e5m3fnu"):
    NAMES = NAMES.replace("f8e5m3fnu", "f8e8m0fnu")
TYPES = [ELEMENT_TYPES[name] for name in NAMES.split()]
BINARY = [
    ops.Add,
    ops.Subtract,
    ops.Multiply,
    ops.Divide,
    ops.Remainder,
    ops.Maximum,
    ops.Minimum,
    ops.And,
    ops.Or,
    ops.Xor,
    ops.ShiftLeft,
]


class Chain:
    """Each `make_` method puts something on top of `x`. It may raise ShapeError where that does not fit."""

    def __init__(self, seed: int) -> None:
        self.rng, self.b = random.Random(seed), Builder(Computation("main"))
        self.values = [self.like(ArrayShape(self.rng.choice(TYPES), self.dims(self.rng.randint(0, 3))))]

    def makers(self) -> list[str]:
        return [name for name in dir(self) if name.startswith("make_")]

    def module(self, steps: int) -> Module:
        makers = [getattr(self, name) for name in self.makers()]
        for _ in range(steps):
            try:
                value = self.rng.choice(makers)(self.values[-1])
            except ShapeError:
                continue
            if value.array.size < 400 and value.array.rank < 6 and (value.array.size or self.rng.random() < 0.1):
                self.values.append(value)
        return Module("chain", self.b.finish(self.b.tuple_of(self.values[::-3])))

    def dims(self, rank: int) -> list[int]:
        return self.rng.choices([1, 1, 2, 3, 4], k=rank)

    def some(self, rank: int) -> tuple[int, ...]:
        return tuple(self.rng.sample(range(rank), self.rng.randint(0, rank)))

    def like(self, shape: ArrayShape) -> Instruction:
        b, rng, kind = self.b, self.rng, self.rng.randrange(5)
        earlier = [x for x in getattr(self, "values", []) if x.shape is shape]
        if kind == 0 and earlier:
            return rng.choice(earlier[-2:])
        if kind == 1 and shape.rank and shape.type is not PRED:
            return b.iota(shape, rng.randrange(shape.rank))
        if kind == 2:
            kept = self.some(shape.rank)
            return b.broadcast(b.parameter(shape.permuted(kept)), shape.dims, kept)
        if kind == 3:
            special = [-0.0, 0.25, math.inf, -math.inf] if shape.type.is_float else shape.type.limits
            return b.full(shape, rng.choice([0, 1, 2, -1, *special]))
        return b.parameter(shape)

    def make_reshape(self, x: Instruction) -> Instruction:
        dims = [size for size in x.array.dims if size != 1]
        if len(dims) > 1 and self.rng.random() < 0.5:
            d = self.rng.randrange(len(dims) - 1)
            dims[d : d + 2] = self.rng.choice([[dims[d] * dims[d + 1]], [dims[d + 1], dims[d]]])
        for _ in range(self.rng.randint(0, 2)):
            dims.insert(self.rng.randint(0, len(dims)), 1)
        return self.b.emit(ops.Reshape(), x, shape=x.array.with_dims(dims))

    def make_transpose(self, x: Instruction) -> Instruction:
        return self.b.emit(ops.Transpose(tuple(self.rng.sample(range(x.array.rank), x.array.rank))), x)

    def make_broadcast(self, x: Instruction) -> Instruction:
        dims = self.dims(x.array.rank + self.rng.randint(0, 2))
        places = self.rng.choice([sorted, list])(self.rng.sample(range(len(dims)), x.array.rank))
        for place, size in zip(places, x.array.dims, strict=True):
            dims[place] = size
        return self.b.broadcast(x, dims, places)

    def make_reverse(self, x: Instruction) -> Instruction:
        return self.b.emit(ops.Reverse(self.some(x.array.rank)), x)

    def make_slice(self, x: Instruction) -> Instruction:
        starts = [self.rng.choice([0, self.rng.randrange(size or 1)]) for size in x.array.dims]
        limits = [
            self.rng.randint(min(start + 1, size), size) for start, size in zip(starts, x.array.dims, strict=True)
        ]
        return self.b.emit(
            ops.Slice(tuple(map(SliceDim, starts, limits, self.rng.choices([1, 1, 2], k=len(starts))))), x
        )

    def make_pad(self, x: Instruction) -> Instruction:
        choose = self.rng.choice
        padding = tuple(
            PadDim(choose([-1, 0, 0, 2]), choose([-1, 0, 0, 1]), choose([0, 0, 0, 1])) for _ in x.array.dims
        )
        return self.b.emit(ops.Pad(padding), x, self.like(ArrayShape(x.array.type)))

    def make_concatenate(self, x: Instruction) -> Instruction:
        if not x.array.rank:
            return x
        d = self.rng.randrange(x.array.rank)
        size = x.array.dims[d]
        cut = self.rng.randint(0, size)
        parts = [self.b.slice(x, d, 0, cut), self.b.slice(x, d, cut, size), x, self.like(x.array)]
        return self.b.emit(ops.Concatenate((d,)), *self.rng.choices(parts, k=self.rng.randint(1, 3)))

    def make_dynamic_slice(self, x: Instruction) -> Instruction:
        sizes = tuple(self.rng.randint(min(size, 1), size) for size in x.array.dims)
        starts = [self.like(ArrayShape(S32)) for _ in sizes]
        if self.rng.random() < 0.5:
            x = self.b.emit(ops.DynamicUpdateSlice(), x, self.like(x.array.with_dims(sizes)), *starts)
        return self.rng.choice([x, self.b.emit(ops.DynamicSlice(sizes), x, *starts)])

    def make_binary(self, x: Instruction) -> Instruction:
        return self.b.emit(self.rng.choice(BINARY)(), *self.rng.sample([x, self.like(x.array)], 2))

    make_more_binary = make_even_more_binary = make_binary

    def make_unary(self, x: Instruction) -> Instruction:
        return self.b.emit(self.rng.choice([ops.Negate, ops.Abs, ops.Not, ops.Copy])(), x)

    def make_convert(self, x: Instruction) -> Instruction:
        return self.b.convert(self.b.convert(x, self.rng.choice(TYPES)), self.rng.choice([x.array.type, *TYPES[:6]]))

    def make_select(self, x: Instruction) -> Instruction:
        test = self.b.compare(self.rng.choice(list(Direction)), self.like(x.array), self.like(x.array))
        return self.b.emit(ops.Select(), self.rng.choice([test, self.b.emit(ops.Not(), test)]), x, self.like(x.array))

    def make_reduce(self, x: Instruction) -> Instruction:
        """Floats are not summed, since their sum depends on its order."""
        type = x.array.type
        op = self.rng.choice([ops.Maximum, ops.Minimum] if type.is_float else [ops.Add, ops.Multiply, ops.Or, ops.Xor])
        return self.b.emit(
            ops.Reduce(self.some(x.array.rank), scalar_computation(op(), type)), x, self.like(ArrayShape(type))
        )

    def make_dot(self, x: Instruction) -> Instruction:
        if not x.array.type.is_integer:
            return x
        shared = self.some(x.array.rank)
        cut, order = self.rng.randint(0, len(shared)), self.rng.sample(range(len(shared) + 1), len(shared) + 1)
        y = self.b.transpose(self.like(x.array.with_dims([*(x.array.dims[d] for d in shared), 2])), order)
        right = tuple(map(order.index, range(len(shared))))
        dot = ops.Dot(
            lhs_batch_dims=shared[:cut],
            lhs_contracting_dims=shared[cut:],
            rhs_batch_dims=right[:cut],
            rhs_contracting_dims=right[cut:],
        )
        return self.b.emit(dot, x, y)
