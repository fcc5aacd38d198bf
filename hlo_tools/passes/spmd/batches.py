"""Gathers and scatters that spell a batch dimension as an iota among their indices, as the gradient of a top-k does.

Written with batching dimensions instead, they divide along the batch with no traffic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.analysis.annotations import marker
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sharding_annotations import CONSTRAINT
from hlo_tools.passes.patterns import has_static_shapes, uniform_value


class _Lookup(NamedTuple):
    """The attributes that change, in the order of `_FIELDS`."""

    indexed: Sequence[int]
    collapsed: Sequence[int]
    operand_batches: Sequence[int]
    index_batches: Sequence[int]


_FIELDS: dict[object, str] = {
    ops.Gather: "start_index_map collapsed_slice_dims operand_batching_dims start_indices_batching_dims",
    ops.Scatter: "scatter_dims_to_operand_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims",
}


def declare_batches(computation: Computation) -> None:
    for instr in computation.post_order():
        if instr.parent and type(instr.op) in _FIELDS and has_static_shapes(instr):
            _declare(Builder(computation, instr), instr)


def _declare(b: Builder, instr: Instruction) -> None:
    op, fields, position = instr.op, _FIELDS[type(instr.op)].split(), len(instr.operands) // 2
    old, indices = _Lookup(*(getattr(op, field) for field in fields)), instr.operands[position]
    if indices.op != ops.Concatenate((op.index_vector_dim,)) or indices.sharding:
        return
    if any(part.array.dims[op.index_vector_dim] != 1 for part in indices.operands):
        return
    parts = dict(zip(old.indexed, indices.operands, strict=True))
    batches = dict(zip(old.operand_batches, old.index_batches, strict=True))
    for d in old.collapsed:
        along = _counts_along(parts[d]) if d in parts and len(parts) > 1 else None
        if along is None or along in (op.index_vector_dim, *batches.values()):
            continue
        if indices.array.dims[along] == instr.operands[0].array.dims[d] <= indices.array.type.limits[1]:
            batches[d] = along
            del parts[d]
    if len(parts) == len(old.indexed):
        return
    order = sorted(batches)
    new = _Lookup(list(parts), [d for d in old.collapsed if d not in batches], order, [batches[d] for d in order])
    operands = list(instr.operands)
    operands[position] = b.emit(indices.op, *parts.values())
    op = op.replace(indices_are_sorted=False, **dict(zip(fields, map(tuple, new), strict=True)))
    b.computation.update(instr, op=op, operands=operands)
    b.computation.remove_dead(indices)


def _counts_along(x: Instruction) -> int | None:
    """The dimension along which each element is its own position, if there is one."""
    places = list(range(x.array.rank))  # for each dimension of x, which it is in the original
    while not isinstance((x := _unwrapped(x)).op, ops.Iota):
        if not isinstance(x.op, ops.Broadcast | ops.Reshape) and marker(x) != CONSTRAINT:
            return None
        before, after = x.operands[0].array.dims, x.array.dims
        if isinstance(x.op, ops.Broadcast):
            moves = dict(enumerate(x.op.dimensions))
        else:
            moves = dict(zip(*([d for d, n in enumerate(dims) if n != 1] for dims in (before, after)), strict=False))
        if any(before[d] != after[to] for d, to in moves.items()):
            return None
        x, places = x.operands[0], [places[moves[d]] if d in moves else -1 for d in range(len(before))]
    return None if (place := places[x.op.iota_dimension]) < 0 else place


def _unwrapped(x: Instruction) -> Instruction:
    """The i of `select(i < 0, i + n, i)`, which is how NumPy's indexing treats negative indices. An iota has none."""
    match x:
        case Instruction(ops.Select(), [Instruction(ops.Compare(direction=Direction.LT), [tested, bound]), _, kept]):
            return kept if kept is tested and uniform_value(bound) == 0 else x
    return x
