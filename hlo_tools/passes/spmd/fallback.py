"""The fallback: every device computes the whole instruction, or one device does if it has a side effect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sharded_shapes import leaf_tilings
from hlo_tools.passes.shorthands import blank, nested, parts_of
from hlo_tools.passes.spmd.resharding import reshard
from hlo_tools.passes.spmd.rules import emit_like
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.sharding.tiling import Tiling

_NAMED = 3  # instructions in one remark


def compute_whole(
    b: ShardBuilder, instr: Instruction, operands: Sequence[Sequence[Shard]], wanted: Sequence[Tiling]
) -> list[Shard]:
    """`operands` has the leaves of each operand."""
    tilings = [*(x.tiling for leaves in operands for x in leaves), *wanted]
    if not isinstance(instr.op, ops.Constant) and any(not tiling.tiles.is_whole for tiling in tilings):
        b.context.fallbacks.append(instr)
    gathered = [
        b.pack(operand.shape, [reshard(b, x, x.tiling.unsplit()).local for x in leaves])
        for operand, leaves in zip(instr.operands, operands, strict=True)
    ]
    results = [tiling.unsplit() for tiling in wanted]
    device = _only_device(instr, tilings, b.devices)
    # A recv from the host runs on every device and shares the infeed queue, so infeeds must run on every device too.
    if device is None or (isinstance(instr.op, ops.Infeed) and b.context.has_host_recv):
        return b.shards(emit_like(b, instr, gathered, results, instr.op), instr.shape, results)
    there = [Tiling.maximal(tiling.rank, b.devices, device) for tiling in results]
    return b.shards(_on_device(b, instr, gathered, results, device), instr.shape, there)


def _only_device(instr: Instruction, tilings: Sequence[Tiling], devices: int) -> int | None:
    """The one device that performs a side effect. None in a manual region, where every device performs its own."""
    if not isinstance(instr.op, ops.Infeed | ops.Outfeed | ops.CustomCall) or not instr.op.has_side_effect:
        return None
    stated = list(filter(None, leaf_tilings(instr.sharding, instr.shape, devices))) if instr.sharding else []
    if any(not tiling.manual.is_whole for tiling in (*tilings, *stated)):
        return None
    is_feed = not isinstance(instr.op, ops.CustomCall)  # the feeds of a global module are those of partition 0
    return 0 if is_feed else max([0, *(tiling.device or 0 for tiling in stated)])


def _on_device(
    b: ShardBuilder, instr: Instruction, operands: Sequence[Instruction], results: Sequence[Tiling], device: int
) -> Instruction:
    arguments = b.tuple_of(operands)
    here = ShardBuilder(nested(b, f"{instr.name}_here").computation, b.context)
    here.finish(emit_like(here, instr, parts_of(here, here.parameter(arguments.shape)), results, instr.op))
    elsewhere = nested(b, f"{instr.name}_elsewhere")
    elsewhere.parameter(arguments.shape)
    elsewhere.finish(blank(elsewhere, instr.shape))
    is_here = equal(b.emit(ops.PartitionId()), device)
    b.copies.append(b.emit(ops.Conditional((here.computation, elsewhere.computation)), is_here, arguments, arguments))
    return b.copies[-1]


def remarks(fallbacks: Sequence[Instruction]) -> Iterator[str]:
    """One for each kind of instruction, naming the largest."""
    kinds: dict[str, list[Instruction]] = defaultdict(list)
    for instr in sorted(dict.fromkeys(fallbacks), key=_bytes, reverse=True):
        call = f" {instr.op.custom_call_target}" if isinstance(instr.op, ops.CustomCall) else ""
        kinds[instr.op.opcode + call].append(instr)
    for kind, found in kinds.items():
        names = ", ".join(f"%{instr.name}" for instr in found[:_NAMED])
        more = f" and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
        yield f"{kind} is computed whole along a split dimension, for want of a rule that divides it: {names}{more}"


def _bytes(instr: Instruction) -> int:
    return max(x.shape.nbytes for x in (instr, *instr.operands))
