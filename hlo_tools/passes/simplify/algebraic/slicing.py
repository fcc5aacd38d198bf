"""Rules for the ops that take parts of arrays and put them together."""

from __future__ import annotations

from collections.abc import Iterable

from hlo_tools.analysis.dimensions import others, surviving_dimensions
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim, SliceDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.patterns import repeated_element
from hlo_tools.passes.rewriting import Rules

RULES = Rules()
rule = RULES.rule

# A slice of one dimension is a range of indices, and Python can slice and shift ranges.


def _ranges(op: ops.Slice) -> list[range]:
    return [range(*cut) for cut in op.slice]


def _shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by, indices.step)


def sliced(b: Builder, x: Instruction, ranges: Iterable[range]) -> Instruction:
    """The slice of `x` at these rising indices."""
    cuts = tuple(SliceDim(r[0], r[-1] + 1, r.step if len(r) > 1 else 1) if r else SliceDim(0, 0) for r in ranges)
    return x if cuts == tuple(SliceDim(0, size) for size in x.array.dims) else b.emit(ops.Slice(cuts), x)


@rule(ops.Slice, ops.DynamicSlice)
def drop_whole_slice(instr: Instruction, b: Builder) -> Instruction | None:
    """A slice as large as x -> x. A dynamic start is clamped to 0."""
    return instr.operands[0] if instr.operands[0].array.dims == instr.array.dims else None


@rule(ops.Slice)
def merge_slices(instr: Instruction[ops.Slice], b: Builder) -> Instruction | None:
    """slice(slice(x)) -> slice(x)"""
    match instr.operands[0]:
        case Instruction(ops.Slice() as inner, [x]):
            return sliced(b, x, (r[slice(*cut)] for r, cut in zip(_ranges(inner), instr.op.slice, strict=True)))
    return None


@rule(ops.Slice)
def slice_before_broadcast(instr: Instruction[ops.Slice], b: Builder) -> Instruction | None:
    """slice(broadcast(x)) -> broadcast(slice(x))"""
    match instr.operands[0]:
        case Instruction(ops.Broadcast(dimensions), [x]):
            ranges = _ranges(instr.op)
            return b.broadcast(sliced(b, x, (ranges[d] for d in dimensions)), instr.array.dims, dimensions)
    return None


@rule(ops.Slice)
def slice_of_iota(instr: Instruction[ops.Slice], b: Builder) -> Instruction | None:
    """A slice that keeps the first indices of an iota -> iota"""
    match instr.operands[0].op:
        case ops.Iota(d) if _ranges(instr.op)[d] == range(instr.array.dims[d]):
            return b.iota(instr.array, d)
    return None


@rule(ops.Slice)
def slice_before_move(instr: Instruction[ops.Slice], b: Builder) -> Instruction | None:
    """slice(reverse(x)) -> reverse(slice(x)), and likewise for a transpose or reshape where the slice then merges"""
    moved, ranges = instr.operands[0], _ranges(instr.op)
    if not isinstance(moved.op, ops.Reverse | ops.Transpose | ops.Reshape) or not instr.array.size:
        return None
    x = moved.operands[0]
    if isinstance(moved.op, ops.Reverse):
        for d in moved.op.dimensions:
            ranges[d] = range(x.array.dims[d])[::-1][slice(*instr.op.slice[d])][::-1]
        return b.emit(moved.op, sliced(b, x, ranges)) if len(moved.users) == 1 else None
    if len(moved.users) > 1 or not isinstance(x.op, ops.Slice | ops.Concatenate | ops.Pad):
        return None
    if isinstance(moved.op, ops.Transpose):
        return b.emit(moved.op, sliced(b, x, (ranges[moved.op.dimensions.index(d)] for d in range(x.array.rank))))
    source, inner = surviving_dimensions(moved.array.dims, x.array.dims), [range(size) for size in x.array.dims]
    for d, size in enumerate(moved.array.dims):
        if len(ranges[d]) < size:
            if d not in source:
                return None
            inner[source[d]] = ranges[d]
    return b.reshape(sliced(b, x, inner), instr.array.dims)


@rule(ops.Slice)
def slice_of_concatenate(instr: Instruction[ops.Slice], b: Builder) -> Instruction | None:
    """slice(concatenate(x, y, z)) -> concatenate(slice(y), z), where it reads one part, or leaves some unread"""
    whole = instr.operands[0]
    if not isinstance(whole.op, ops.Concatenate) or not instr.array.size:
        return None
    ranges, (d,) = _ranges(instr.op), whole.op.dimensions
    indices, read = ranges[d], []
    for part in whole.operands:
        if inside := _within(indices, part.array.dims[d]):
            read.append((part, [*ranges[:d], inside, *ranges[d + 1 :]]))
        indices = _shifted(indices, -part.array.dims[d])
    cut = sum([*map(len, at)] != [*part.array.dims] for part, at in read)
    if len(read) > 1 and (len(whole.users) > 1 or len(read) == len(whole.operands) or cut > 2):
        return None
    return b.concatenate([sliced(b, part, at) for part, at in read], d)


@rule(ops.Slice)
def slice_of_pad(instr: Instruction[ops.Slice], b: Builder) -> Instruction | None:
    """slice(pad(x, v)) -> pad(slice(x), v), which is just slice(x) or broadcast(v) where it reads only one of them"""
    padded = instr.operands[0]
    if not isinstance(padded.op, ops.Pad) or not instr.array.size:
        return None
    (x, value), ranges, padding = padded.operands, [], []
    for wanted, p, size in zip(_ranges(instr.op), padded.op.padding, x.array.dims, strict=True):
        stride = p.interior + 1
        if stride > 1 and wanted.step % stride:
            return None
        first, between = divmod(wanted.start - p.low, stride)
        step = wanted.step // stride
        inside = _within(range(first, first + step * len(wanted), step), size)
        if between or not inside:
            return b.broadcast(value, instr.array.dims)
        low = (inside.start - first) // step
        ranges.append(inside)
        padding.append(PadDim(low, len(wanted) - low - len(inside)))
    return b.pad(sliced(b, x, ranges), value, padding) if len(padded.users) == 1 or not any(map(any, padding)) else None


def _within(indices: range, size: int) -> range:
    """Those of the indices that lie from 0 up to `size`."""
    below, inside = (len(range(indices.start, limit, indices.step)) for limit in (0, size))
    return indices[below:inside]


@rule(ops.Pad)
def merge_pads(instr: Instruction[ops.Pad], b: Builder) -> Instruction | None:
    """pad(pad(x, v), v) -> pad(x, v), unless the second fills in what the first cut off"""
    match instr.operands:
        case [Instruction(ops.Pad(inner), [x, first]), second] if first is second:
            sides = list(zip(inner, instr.op.padding, strict=True))
            if all(min(p) >= 0 and not q.interior for p, q in sides):
                return b.pad(x, first, [PadDim(p.low + q.low, p.high + q.high, p.interior) for p, q in sides])
    return None


@rule(ops.Pad)
def pad_to_slice(instr: Instruction[ops.Pad], b: Builder) -> Instruction | None:
    """A pad that adds nothing -> slice"""
    x = instr.operands[0]
    sides = list(zip(instr.op.padding, x.array.dims, strict=True))
    if any(p.low > 0 or p.high > 0 or (p.interior and size > 1) for p, size in sides):
        return None
    return sliced(b, x, (range(-p.low, size + p.high) for p, size in sides))


@rule(ops.Pad, ops.Concatenate)
def join_uniform(instr: Instruction, b: Builder) -> Instruction | None:
    """pad(broadcast(v), v) or concatenate(broadcast(v), broadcast(v)) -> broadcast(v)"""
    first = repeated_element(instr.operands[0])
    if first is None or any(repeated_element(x) is not first for x in instr.operands):
        return None
    return b.broadcast(b.reshape(first, ()), instr.array.dims)


@rule(ops.Concatenate)
def shorten_concatenate(instr: Instruction[ops.Concatenate], b: Builder) -> Instruction | None:
    """concatenate(x) -> x, and concatenate(x[0:2], x[2:5]) -> x[0:5]"""
    (d,), parts = instr.op.dimensions, [instr.operands[0]]
    for part in instr.operands[1:]:
        if joined := _join_slices(b, parts[-1], part, d):
            parts[-1] = joined
        else:
            parts.append(part)
    return b.concatenate(parts, d) if len(parts) < max(len(instr.operands), 2) else None


def _join_slices(b: Builder, x: Instruction, y: Instruction, d: int) -> Instruction | None:
    if not (isinstance(x.op, ops.Slice) and isinstance(y.op, ops.Slice) and x.operands == y.operands):
        return None
    first, second = _ranges(x.op), _ranges(y.op)
    left, right = first.pop(d), second.pop(d)
    if first != second or left.stop != right.start or (left.step, right.step) != (1, 1):
        return None
    return sliced(b, x.operands[0], [*first[:d], range(left.start, right.stop), *first[d:]])


@rule(ops.Concatenate)
def merge_concatenates(instr: Instruction[ops.Concatenate], b: Builder) -> Instruction | None:
    """concatenate(concatenate(x, y), z) -> concatenate(x, y, z)"""
    nested = {x for x in instr.operands if x.op == instr.op and len(x.users) == 1 and instr.operands.count(x) == 1}
    if not nested:
        return None
    return b.emit(instr.op, *(part for x in instr.operands for part in (x.operands if x in nested else (x,))))


@rule(ops.Concatenate)
def repeat_to_broadcast(instr: Instruction[ops.Concatenate], b: Builder) -> Instruction | None:
    """concatenate(x, x, x) -> broadcast(x), along a dimension of size 1"""
    x, (d,) = instr.operands[0], instr.op.dimensions
    if x.array.dims[d] != 1 or any(part is not x for part in instr.operands):
        return None
    kept = others(x.array.rank, d)
    return b.broadcast(b.reshape(x, x.array.permuted(kept).dims), instr.array.dims, kept)


@rule(ops.Concatenate)
def concatenate_to_pad(instr: Instruction[ops.Concatenate], b: Builder) -> Instruction | None:
    """concatenate(broadcast(v), x) -> pad(x, v), and likewise on the other side"""
    (d,) = instr.op.dimensions
    match instr.operands:
        case [Instruction(ops.Broadcast(()), [value]) as before, x]:
            added = PadDim(before.array.dims[d], 0)
        case [x, Instruction(ops.Broadcast(()), [value]) as after]:
            added = PadDim(0, after.array.dims[d])
        case _:
            return None
    return b.pad(x, value, [added if axis == d else PadDim(0, 0) for axis in range(instr.array.rank)])
