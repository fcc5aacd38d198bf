"""Seeded chains that also have the operations with indices, windows and dimension numbers."""

from __future__ import annotations

import math

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import DimLabels, Direction, PadDim, WindowDim
from hlo_tools.ir.builder import scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES, PRED
from tests.generators.chains import Chain

INDEX_TYPES = [ELEMENT_TYPES[name] for name in ("s32", "s32", "s8", "u8", "u64")]


class IndexedChain(Chain):
    """Adds the ops with dimension numbers, and the patterns whose rules depend on bounds."""

    def indices(self, dims: list[int]) -> Instruction:
        rng, type = self.rng, self.rng.choice(INDEX_TYPES)
        if rng.random() < 0.4:
            return self.like(ArrayShape(type, dims))
        first, step = rng.randint(0, 3), rng.choice([-1, 1, 1, 2])
        return self.b.reshape(self.b.constant(type, [first + step * n for n in range(math.prod(dims))]), dims)

    def window(self, x: Instruction, dimensions: range) -> tuple[WindowDim, ...]:
        def mostly(usual: int, *others: int) -> int:
            return usual if self.rng.random() < 0.85 else self.rng.choice(others)

        sizes = [self.rng.choice([1, 2, x.array.dims[d] or 1]) for d in dimensions]
        return tuple(
            WindowDim(size, mostly(1, 2), mostly(0, -1, 1), mostly(0, -1, 1), mostly(1, 2), mostly(1, 2))
            for size in sizes
        )

    def framed(self, x: Instruction, value: Instruction, dimensions: range) -> Instruction:
        padding = [PadDim(*self.rng.choices([0, 0, 0, 1], k=3)) for _ in x.array.dims]
        return self.b.pad(x, value, [p if d in dimensions else PadDim(0, 0) for d, p in enumerate(padding)])

    def make_gather(self, x: Instruction) -> Instruction:
        if not x.array.rank or not x.array.size:
            return x
        rng, batch = self.rng, self.dims(self.rng.randint(0, 2))
        sizes = tuple(rng.choice([1, size]) for size in x.array.dims)
        collapsed = tuple(d for d, size in enumerate(sizes) if size == 1 and rng.random() < 0.6)
        kept = x.array.rank - len(collapsed)
        gather = ops.Gather(
            offset_dims=tuple(sorted(rng.sample(range(kept + len(batch)), kept))),
            collapsed_slice_dims=collapsed,
            start_index_map=(rng.randrange(x.array.rank),),
            index_vector_dim=len(batch),
            slice_sizes=sizes,
        )
        return self.b.emit(gather, x, self.indices(batch))

    def make_scatter(self, x: Instruction) -> Instruction:
        if not x.array.size:
            return x
        rng, indexed, inserted = self.rng, self.some(x.array.rank), sorted(self.some(x.array.rank))
        sizes = [rng.randint(1, size) for d, size in enumerate(x.array.dims) if d not in inserted]
        scatter = ops.Scatter(
            update_window_dims=tuple(range(len(sizes))),
            inserted_window_dims=tuple(inserted),
            scatter_dims_to_operand_dims=indexed,
            index_vector_dim=0,
            to_apply=scalar_computation(rng.choice([ops.Subtract, ops.Maximum])(), x.array.type),
        )
        return self.b.emit(scatter, x, self.indices([len(indexed)]), self.like(x.array.with_dims(sizes)))

    def make_reduce_window(self, x: Instruction) -> Instruction:
        type, every = x.array.type, range(x.array.rank)
        initial = self.like(ArrayShape(type))
        x = self.rng.choice([x, self.framed(x, initial, every)])
        reducer = scalar_computation(ops.Maximum() if type.is_float else ops.Add(), type)
        return self.b.emit(ops.ReduceWindow(window=self.window(x, every), to_apply=reducer), x, initial)

    def make_convolution(self, x: Instruction) -> Instruction:
        rank = x.array.rank
        if rank < 2 or not x.array.type.is_integer:
            return x
        x = self.rng.choice([x, self.framed(x, self.b.constant(x.array.type, 0), range(2, rank))])
        window = tuple(w._replace(reversal=self.rng.random() < 0.2) for w in self.window(x, range(2, rank)))
        kernel, out = (self.rng.sample(range(rank), rank) for _ in range(2))
        sizes = dict(zip(kernel, [x.array.dims[1], 2, *(w.size for w in window)], strict=True))
        labels = DimLabels(
            0, 1, tuple(range(2, rank)), kernel[0], kernel[1], tuple(kernel[2:]), out[0], out[1], tuple(out[2:])
        )
        weights = self.like(x.array.with_dims(sizes[d] for d in range(rank)))
        return self.b.emit(ops.Convolution(window=window, dim_labels=labels), x, weights)

    def make_inner_product(self, x: Instruction) -> Instruction:
        if not x.array.type.is_integer:
            return x
        left, right = (tuple(self.rng.sample(range(x.array.rank), x.array.rank)) for _ in range(2))
        cut = self.rng.randint(0, x.array.rank)
        y = self.like(x.array.permuted(left[right.index(d)] for d in range(x.array.rank)))
        dot = ops.Dot(
            lhs_batch_dims=left[:cut],
            lhs_contracting_dims=left[cut:],
            rhs_batch_dims=right[:cut],
            rhs_contracting_dims=right[cut:],
        )
        return self.b.emit(dot, x, y)

    def make_two_turns(self, x: Instruction) -> Instruction:
        return self.make_transpose(self.make_reshape(self.make_transpose(x)))

    def make_two_pads(self, x: Instruction) -> Instruction:
        padded = self.make_pad(x)
        return self.framed(padded, padded.operands[1], range(x.array.rank))

    def make_regrouped_reduce(self, x: Instruction) -> Instruction:
        return self.make_reduce(self.make_reshape(x))

    def make_choice(self, x: Instruction) -> Instruction:
        y = self.like(x.array)
        test = self.b.compare(self.rng.choice(list(Direction)), *self.rng.sample([x, y], 2))
        return self.rng.choice([self.b.emit(ops.Select(), test, x, y), self.b.convert(test, x.array.type)])

    def make_clamp(self, x: Instruction) -> Instruction:
        return self.b.emit(ops.Clamp(), self.like(x.array), x, self.like(x.array))

    def make_signed_term(self, x: Instruction) -> Instruction:
        if x.array.type is PRED:
            return x
        y = self.rng.choice([self.b.emit(ops.Negate(), x), self.b.emit(ops.Add(), x, self.b.zeros(x.array))])
        return self.b.emit(self.rng.choice([ops.Add, ops.Subtract, ops.Multiply])(), y, self.like(x.array))
