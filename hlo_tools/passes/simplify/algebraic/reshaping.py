"""Rules for broadcast, reshape, transpose and reverse. Broadcasts move toward the result, so that less is computed."""

from __future__ import annotations

import numpy as np

from hlo_tools.analysis.dimensions import others, surviving_dimensions
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.passes.patterns import repeated_element
from hlo_tools.passes.rewriting import Rules

RULES = Rules()
rule = RULES.rule


@rule(ops.Constant)
def uniform_constant_to_broadcast(instr: Instruction[ops.Constant], b: Builder) -> Instruction | None:
    """{7, 7, 7} -> broadcast(7)"""
    shape, literal = instr.shape, instr.op.literal
    if not isinstance(shape, ArrayShape) or shape.size < 2 or not literal.is_known:
        return None
    sample = literal.sample()
    first = sample[:1].tobytes()
    if sample.tobytes() != first * sample.size or literal.data != first * shape.size:
        return None
    return b.broadcast(b.literal(Literal(ArrayShape(shape.type), first)), shape.dims)


@rule(ops.Constant)
def counting_constant_to_iota(instr: Instruction[ops.Constant], b: Builder) -> Instruction | None:
    """{0, 1, 2, ...} -> iota"""
    shape, literal = instr.shape, instr.op.literal
    if not isinstance(shape, ArrayShape) or shape.rank != 1 or shape.size < 3 or not shape.type.is_integer:
        return None
    counts = literal.is_known and (values := literal.values())[1] == 1 and (values == np.arange(shape.size)).all()
    return b.iota(shape, 0) if counts else None


@rule(ops.Iota)
def short_iota(instr: Instruction[ops.Iota], b: Builder) -> Instruction | None:
    """An iota along a dimension of size 1 -> 0"""
    return b.zeros(instr.array) if instr.array.dims[instr.op.iota_dimension] == 1 else None


@rule(ops.Copy, ops.Bitcast)
def drop_idle_copy(instr: Instruction, b: Builder) -> Instruction | None:
    """copy(x) -> x, where the layout stays too"""
    return instr.operands[0] if instr.operands[0].shape is instr.shape else None


@rule(ops.GetDimensionSize)
def static_size(instr: Instruction[ops.GetDimensionSize], b: Builder) -> Instruction | None:
    """The size of a static dimension -> constant"""
    return b.full(instr.array, instr.operands[0].array.dims[instr.op.dimensions[0]])


@rule(ops.Reshape, ops.Transpose, ops.Reverse, ops.Slice, ops.DynamicSlice, ops.Gather)
def move_uniform(instr: Instruction, b: Builder) -> Instruction | None:
    """Any selection from broadcast(scalar) -> broadcast(scalar)"""
    x = instr.operands[0]
    element = repeated_element(x) if x.array.size > 1 else None
    return b.broadcast(b.reshape(element, ()), instr.array.dims) if element else None


@rule(ops.Reshape)
def merge_reshapes(instr: Instruction, b: Builder) -> Instruction | None:
    """reshape(reshape(x)) -> reshape(x), and a reshape that changes nothing -> x"""
    x = instr.operands[0]
    if isinstance(x.op, ops.Reshape):
        return b.reshape(x.operands[0], instr.array.dims)
    return x if x.array.dims == instr.array.dims else None


@rule(ops.Transpose)
def merge_transposes(instr: Instruction[ops.Transpose], b: Builder) -> Instruction | None:
    """transpose(transpose(x)) -> transpose(x)"""
    match instr.operands:
        case [Instruction(ops.Transpose(inner), [x])]:
            return b.transpose(x, (inner[d] for d in instr.op.dimensions))
    return None


@rule(ops.Transpose)
def merge_transposes_over_reshape(instr: Instruction[ops.Transpose], b: Builder) -> Instruction | None:
    """transpose(reshape(transpose(x))) -> reshape(transpose(x)), where the reshape only adds or drops sizes of 1"""
    match instr.operands[0]:
        case Instruction(ops.Reshape(), [Instruction(ops.Transpose(inner), [x]) as transposed]) as reshaped:
            source = surviving_dimensions(reshaped.array.dims, transposed.array.dims)
            long = [d for d in instr.op.dimensions if reshaped.array.dims[d] != 1]
            if len(reshaped.users) == 1 and x.array.size and all(d in source for d in long):
                order = [inner[source[d]] for d in long]
                ones = others(x.array.rank, *order)
                return b.reshape(b.transpose(x, order + ones), instr.array.dims)
    return None


@rule(ops.Transpose, ops.Broadcast, ops.Reshape)
def merge_into_broadcast(instr: Instruction, b: Builder) -> Instruction | None:
    """move(broadcast(x)) -> broadcast(x), and move(iota) -> iota, if the dimensions that vary survive the move"""
    inner = instr.operands[0]
    if not isinstance(inner.op, ops.Broadcast | ops.Iota):
        return None
    varying = inner.op.dimensions if isinstance(inner.op, ops.Broadcast) else (inner.op.iota_dimension,)
    goes_to = _destinations(instr)
    if not all(d in goes_to for d in varying):
        return None
    if isinstance(inner.op, ops.Iota):
        return b.iota(instr.array, goes_to[varying[0]])
    return b.broadcast(inner.operands[0], instr.array.dims, (goes_to[d] for d in varying))


@rule(ops.Broadcast)
def broadcast_of_reshape(instr: Instruction[ops.Broadcast], b: Builder) -> Instruction | None:
    """broadcast(reshape(x)) -> broadcast(x), where the reshape only adds dimensions of size 1"""
    inner = instr.operands[0]
    if not isinstance(inner.op, ops.Reshape):
        return None
    x, goes_to = inner.operands[0], _destinations(inner)
    if len(goes_to) < x.array.rank or not x.array.size:
        return None
    return b.broadcast(x, instr.array.dims, (instr.op.dimensions[goes_to[d]] for d in range(x.array.rank)))


@rule(ops.Transpose, ops.Broadcast)
def move_to_reshape(instr: Instruction, b: Builder) -> Instruction | None:
    """A transpose or broadcast that keeps the elements and their order -> reshape"""
    x = instr.operands[0]
    if x.array.size != instr.array.size:
        return None
    goes_to = _destinations(instr)
    order = [goes_to[d] for d, size in enumerate(x.array.dims) if size != 1]
    return b.reshape(x, instr.array.dims) if order == sorted(order) else None


@rule(ops.Reverse)
def trim_reverse(instr: Instruction[ops.Reverse], b: Builder) -> Instruction | None:
    """Two reversals of a dimension cancel, and one of a dimension of size 1 does nothing."""
    x, flipped = instr.operands[0], set(instr.op.dimensions)
    if isinstance(x.op, ops.Reverse):
        x, flipped = x.operands[0], flipped ^ set(x.op.dimensions)
    flipped = {d for d in flipped if x.array.dims[d] > 1}
    if not flipped:
        return x
    unchanged = x is instr.operands[0] and len(flipped) == len(instr.op.dimensions)
    return None if unchanged else b.emit(ops.Reverse(tuple(sorted(flipped))), x)


@rule(ops.Reverse)
def merge_reverses_over_move(instr: Instruction[ops.Reverse], b: Builder) -> Instruction | None:
    """reverse(move(reverse(x))) -> move(reverse(x)), for a transpose, or a reshape that keeps those dimensions"""
    match instr.operands[0]:
        case Instruction(ops.Transpose() | ops.Reshape(), [Instruction(ops.Reverse(first), [x])]) as move:
            source = {target: d for d, target in _destinations(move).items()}
            if len(move.users) == 1 and all(d in source for d in instr.op.dimensions):
                flipped = set(first) ^ {source[d] for d in instr.op.dimensions}
                return b.emit(move.op, b.emit(ops.Reverse(tuple(sorted(flipped))), x), shape=instr.array)
    return None


@rule(ops.Reverse)
def reverse_before_broadcast(instr: Instruction[ops.Reverse], b: Builder) -> Instruction | None:
    """reverse(broadcast(x)) -> broadcast(reverse(x))"""
    match instr.operands[0]:
        case Instruction(ops.Broadcast(places), [x]):
            flipped = tuple(d for d, place in enumerate(places) if place in instr.op.dimensions)
            return b.broadcast(b.emit(ops.Reverse(flipped), x), instr.array.dims, places)
    return None


@rule(ops.Elementwise, ops.Convert, ops.BitcastConvert, ops.ReducePrecision)
def sink_broadcasts(instr: Instruction, b: Builder) -> Instruction | None:
    """op(broadcast(x), broadcast(y)) -> broadcast(op(x, y)), computed at the size of the largest of x and y"""
    arrays = []
    for x in instr.operands:
        if x.array.rank:  # select and clamp may also have scalar operands
            if not isinstance(x.op, ops.Broadcast):
                return None
            arrays.append(x)
    if not arrays or arrays[0].array.rank != instr.array.rank:  # a bitcast-convert to another width
        return None
    widest = max(arrays, key=lambda x: len(x.op.dimensions))
    kept, dims = widest.op.dimensions, widest.operands[0].array.dims
    if widest.operands[0].array.size >= instr.array.size or any(set(x.op.dimensions) - set(kept) for x in arrays):
        return None
    operands = [
        b.broadcast(x.operands[0], dims, map(kept.index, x.op.dimensions)) if x.array.rank else x
        for x in instr.operands
    ]
    return b.broadcast(b.emit(instr.op, *operands, shape=instr.array.with_dims(dims)), instr.array.dims, kept)


def _destinations(move: Instruction) -> dict[int, int]:
    """The result dimension that each operand dimension becomes, if it does become one."""
    match move.op:
        case ops.Broadcast(dimensions):
            return dict(enumerate(dimensions))
        case ops.Transpose(dimensions):
            return {source: target for target, source in enumerate(dimensions)}
    return surviving_dimensions(move.operands[0].array.dims, move.array.dims)
