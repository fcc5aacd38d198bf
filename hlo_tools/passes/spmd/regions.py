"""The boundaries of manual regions. No data moves there: a shard of the global array becomes the local array."""

from __future__ import annotations

from hlo_tools.analysis.annotations import crossing, marker
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sharded_shapes import tiling_of
from hlo_tools.ir.sharding_annotations import CONSTRAINT, ENTER, LEAVE
from hlo_tools.passes.spmd.resharding import reshard
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling


def pin_boundaries(computation: Computation) -> None:
    """Hold the sharding of each boundary's operand in a constraint, which inlining leaves alone."""
    for boundary in [x for x in computation if marker(x) in (ENTER, LEAVE) and marker(x.operands[0]) != CONSTRAINT]:
        (x,) = boundary.operands
        constraint = Builder(computation, boundary).emit(ops.CustomCall(CONSTRAINT), x, shape=x.shape)
        constraint.sharding = x.sharding
        computation.update(boundary, operands=[constraint])


def enter(b: ShardBuilder, instr: Instruction, x: Shard) -> Shard:
    cut = crossing(instr, b.devices)
    stated = instr.sharding and tiling_of(instr.sharding, instr.shape, b.devices)
    inner = _even(stated or Tiling.fully_manual(cut.rank, b.devices), instr.array.dims)
    return Shard(reshard(b, x, _outer(cut, inner)).local, instr.shape, inner)


def leave(b: ShardBuilder, instr: Instruction, x: Shard) -> Shard:
    cut = crossing(instr, b.devices)
    inner = _even(x.tiling, x.dims)
    return Shard(reshard(b, x, inner).local, instr.shape, _outer(cut, inner))


def _even(inner: Tiling, dims: tuple[int, ...]) -> Tiling:
    """Without the splits that pad, since that padding would lie in the middle of the array outside."""
    splits = (split.major(1) if size % split.count else split for size, split in zip(dims, inner.splits, strict=True))
    return inner.with_splits(splits)


def _outer(cut: Tiling, inner: Tiling) -> Tiling:
    return Tiling(map(Split.__mul__, cut.splits, inner.splits), cut.manual, cut.unreduced * inner.unreduced)
