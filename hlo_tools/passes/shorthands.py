"""What passes build with, beside the `Builder`: indices, slices, tuples and counted loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import clamp, equal
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import F8E8M0FNU, F32, PRED, S32, S64, ElementType
from hlo_tools.passes.inlining import inline

# Takes a builder for the body, the trip's number, the values that change and those that do not. Gives the changed ones.
LoopBody = Callable[[Builder, Instruction, list[Instruction], list[Instruction]], Sequence[Instruction]]


def within(b: Builder, x: Instruction, start: Instruction | int, limit: Instruction | int) -> Instruction:
    """start <= x < limit"""
    return b.adopt((x >= start) & (x < limit))


def at_least_f32(b: Builder, x: Instruction) -> Instruction:
    return b.convert(x, F32) if x.array.type.bits < F32.bits else x


def index_type(limit: int) -> ElementType:
    """The type in which to count from -1 to `limit`."""
    return S32 if limit <= S32.limits[1] else S64


def clamped_index(b: Builder, x: Instruction, limit: int) -> Instruction:
    """Integers of any type as s64, held to 0 to `limit`."""
    return b.convert(b.adopt(clamp(0, x, min(limit, x.array.type.limits[1]))), S64)


def total(b: Builder, x: Instruction, dimensions: Iterable[int]) -> Instruction:
    type = x.array.type
    return b.emit(ops.Reduce(tuple(dimensions), scalar_computation(ops.Add(), type)), x, b.constant(type, 0))


def parts_of(b: Builder, x: Instruction) -> list[Instruction]:
    """The elements of a tuple, or else the value alone."""
    return [b.element(x, i) for i in range(len(x.shape.elements))] if isinstance(x.shape, TupleShape) else [x]


def scalars(b: Builder, vector: Instruction) -> list[Instruction]:
    return [b.reshape(b.slice(vector, 0, i, i + 1), ()) for i in range(vector.array.size)]


def stack(b: Builder, parts: Sequence[Instruction], dimension: int) -> Instruction:
    dims = parts[0].array.dims
    return b.concatenate([b.reshape(x, (*dims[:dimension], 1, *dims[dimension:])) for x in parts], dimension)


def blank(b: Builder, shape: Shape) -> Instruction:
    """Zeros and fresh tokens in any shape."""
    if isinstance(shape, TupleShape):
        return b.tuple_of([blank(b, element) for element in shape.elements])
    if not isinstance(shape, ArrayShape):
        return b.emit(ops.AfterAll())
    return b.full(shape, 2.0**-127 if shape.type is F8E8M0FNU else 0)  # it has no 0, and this has all bits clear


def picked(b: Builder, x: Instruction, dimension: int, indices: Instruction) -> Instruction:
    """The slices of `x` along one dimension at a vector of indices, which are clamped."""
    dims = x.array.dims
    gather = ops.Gather(
        offset_dims=tuple(d for d in range(len(dims)) if d != dimension),
        collapsed_slice_dims=(dimension,),
        start_index_map=(dimension,),
        index_vector_dim=1,
        slice_sizes=(*dims[:dimension], min(dims[dimension], 1), *dims[dimension + 1 :]),
    )
    return b.emit(gather, x, indices)


def take(b: Builder, x: Instruction, dimension: int, index: Instruction) -> Instruction:
    """The slice of `x` at a run-time index, without that dimension."""
    dims = x.array.dims
    before, after = dims[:dimension], dims[dimension + 1 :]
    piece = b.emit(ops.DynamicSlice((*before, 1, *after)), x, *_starts(b, x, dimension, index))
    return b.reshape(piece, before + after)


def put(b: Builder, x: Instruction, dimension: int, index: Instruction, piece: Instruction) -> Instruction:
    """`x` with the slice that `take` would give replaced."""
    dims = x.array.dims
    piece = b.reshape(piece, (*dims[:dimension], 1, *dims[dimension + 1 :]))
    return b.emit(ops.DynamicUpdateSlice(), x, piece, *_starts(b, x, dimension, index))


def _starts(b: Builder, x: Instruction, dimension: int, index: Instruction) -> list[Instruction]:
    return [index if d == dimension else b.zeros(index.array) for d in range(x.array.rank)]


def nested(b: Builder, name: str) -> Builder:
    """A builder for a new computation that stands in for the same instruction."""
    return Builder(Computation(name, b.computation.execution_thread), b.origin)


def finish_inlined(b: Builder, root: Instruction) -> Computation:
    """Finish a computation on scalars, with the body of each callee in the place of its `call`."""
    computation = b.finish(root)
    for call in [instr for instr in computation if isinstance(instr.op, ops.Call)]:
        inline(call, call.op.to_apply, call.operands)
    computation.remove_dead(*computation)
    return computation


def counted_loop(
    b: Builder, name: str, trips: int, changing: Sequence[Instruction], fixed: Sequence[Instruction], step: LoopBody
) -> list[Instruction]:
    """A `while` that applies `step` so many times, and the last values of `changing`."""
    if trips == 0:
        return list(changing)
    state = b.tuple_of([b.constant(index_type(trips), 0), *changing, *fixed])
    test = nested(b, f"{name}_condition")
    test.finish(test.element(test.parameter(state.shape), 0) < trips)
    body = nested(b, f"{name}_body")
    trip, *values = parts_of(body, body.parameter(state.shape))
    current, constant = values[: len(changing)], values[len(changing) :]
    body.finish(body.tuple_of([trip + 1, *step(body, trip, current, constant), *constant]))
    loop = b.emit(ops.While(test.computation, body.computation), state)
    return [b.element(loop, 1 + i) for i in range(len(changing))]


def skipping_reducer(outer: Builder, reducer: Computation) -> Computation:
    """The reducer with a flag after each side's values. A side whose flag is false leaves the other as it is."""
    b, shapes = nested(outer, f"{reducer.name}_skipping"), [*reducer.root.shape.arrays(), ArrayShape(PRED)]
    (*left, has_left), (*right, has_right) = ([b.parameter(shape) for shape in shapes] for _ in range(2))
    both = parts_of(b, b.emit(ops.Call(reducer), *left, *right))
    values = [
        b.emit(ops.Select(), has_right, b.emit(ops.Select(), has_left, joined, y), x)
        for x, y, joined in zip(left, right, both, strict=True)
    ]
    return finish_inlined(b, b.tuple_of([*values, b.emit(ops.Or(), has_left, has_right)]))


def select_branch(b: Builder, selector: Instruction, results: Sequence[Instruction]) -> Instruction:
    """What a `conditional` gives, from the results of all its branches."""
    chosen = results[-1]
    for number, result in enumerate(results[:-1]):
        taken = selector if selector.array.type is PRED else b.adopt(equal(selector, number))
        chosen = _select_leaves(b, taken, result, chosen)
    return chosen


def _select_leaves(b: Builder, taken: Instruction, x: Instruction, y: Instruction) -> Instruction:
    if not isinstance(x.shape, TupleShape):
        return b.emit(ops.Select(), taken if x.array.dynamic else b.broadcast(taken, x.array.dims), x, y)
    sides = (z.operands if isinstance(z.op, ops.Tuple) else parts_of(b, z) for z in (x, y))
    return b.tuple_of([_select_leaves(b, taken, *pair) for pair in zip(*sides, strict=True)])


def joined(b: Builder, x: Instruction, groups: Sequence[Sequence[int]]) -> Instruction:
    """One dimension for each group of dimensions."""
    sizes = [math.prod(x.array.dims[d] for d in group) for group in groups]
    return b.reshape(b.transpose(x, (d for group in groups for d in group)), sizes)
