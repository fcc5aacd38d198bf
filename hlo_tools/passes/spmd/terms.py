"""Linear operations on unreduced values: each device applies the operation to its own term, and nothing is summed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlo_tools.analysis.reducers import monoid_of
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.passes.spmd.resharding import as_sum, as_term, reshard
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

_LINEAR_IN_ALL = (
    *(ops.Add, ops.Subtract, ops.Negate, ops.Copy, ops.Real, ops.Imag, ops.Complex),
    *(ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.Reverse, ops.Concatenate, ops.Pad),
)


def linear_operands(instr: Instruction) -> list[Sequence[int]]:
    """The sets of operands in which the result is linear while the others stay fixed. A product has two."""
    op = instr.op
    if not all(x.shape.is_array for x in (instr, *instr.operands)):
        return []
    if isinstance(op, _LINEAR_IN_ALL):
        return [range(len(instr.operands))]
    match op:
        case ops.Convert() if instr.array.type.is_inexact and instr.operands[0].array.type.is_inexact:
            return [[0]]
        case ops.Divide() if instr.array.type.is_inexact:
            return [[0]]
        case ops.DynamicSlice() | ops.Gather():
            return [[0]]
        case ops.DynamicUpdateSlice():
            return [[0, 1]]
        case ops.Select():
            return [[1, 2]]
        case ops.Reduce() | ops.Scatter() if (monoid := monoid_of(op.to_apply)) and isinstance(monoid.op, ops.Add):
            return [[0, len(instr.operands) - 1]]
        case ops.Multiply():
            return [[0], [1]]
        case ops.Dot() | ops.Convolution() if all(_is_not_widened(x, instr) for x in instr.operands):
            return [[0], [1]]
    return []


def _is_not_widened(x: Instruction, result: Instruction) -> bool:
    """Integer terms add up modulo their own type's range, so they cannot be widened one by one."""
    return x.array.type.is_inexact or x.array.type is result.array.type


def by_terms(
    b: ShardBuilder,
    instr: Instruction,
    operands: list[Shard],
    wanted: Tiling,
    compute: Callable[[list[Shard], Tiling], Shard],
) -> Shard | None:
    """The result, if it is linear in an operand that is unreduced along devices where the result is to be so too.

    Those devices hold unrelated arrays while `compute` runs, as in a manual region.
    """
    for linear in linear_operands(instr):
        shared = (operands[n].tiling.unreduced.common(wanted.unreduced) for n in linear)
        if not (along := max(shared, key=lambda split: split.count)).is_whole:
            terms = [_term(b, x, along, wanted.manual, n in linear) for n, x in enumerate(operands)]
            result = compute(terms, as_term(wanted, along))
            return Shard(result.local, instr.shape, as_sum(result.tiling, along, wanted.manual))
    return None


def _term(b: ShardBuilder, x: Shard, along: Split, manual: Split, is_linear: bool) -> Shard:
    """What a device computes with: its term of a linear operand, and the whole value of any other."""
    splits = (x.tiling if x.tiling.tiles.independent_of(along) else x.tiling.unsplit()).splits
    there = reshard(b, x, Tiling(splits, x.tiling.manual, along if is_linear else None))
    return Shard(there.local, x.shape, Tiling(splits, manual * along))
