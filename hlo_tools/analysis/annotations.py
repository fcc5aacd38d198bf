"""The custom calls that compute nothing: they mark a sharding, a layout, a memory space or a manual region."""

from __future__ import annotations

import re

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.ir.sharded_shapes import shard_shape, tiling_of
from hlo_tools.ir.sharding_annotations import CONSTRAINT, ENTER, LEAVE
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

SHARDY_ENTER, SHARDY_LEAVE = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"
SHARDY_RESULT, SHARDY_GROUP = "xla.sdy.FuncResultSharding", "xla.sdy.ShardingGroup"
SHARDY_BARRIER = "xla.sdy.PropagationBarrier"
BOUNDARIES = (ENTER, LEAVE, SHARDY_ENTER, SHARDY_LEAVE)
SHARDY_TARGETS = (SHARDY_ENTER, SHARDY_LEAVE, SHARDY_RESULT, SHARDY_GROUP, SHARDY_BARRIER)
# Each device can apply these to its own shard.
ELEMENTWISE_TARGETS = (CONSTRAINT, "LayoutConstraint", "annotate_device_placement", "MoveToDevice", "MoveToHost")

_UNSPECIFIED = re.compile(r"unspecified_dims=\[([\d,\s]*)\]")


def target(instr: Instruction) -> str | None:
    """That of a custom call."""
    return instr.op.custom_call_target if isinstance(instr.op, ops.CustomCall) else None


def marker(instr: Instruction) -> str | None:
    """CONSTRAINT, ENTER or LEAVE, if it is one of them."""
    found = target(instr)
    return found if found in (CONSTRAINT, ENTER, LEAVE) and len(instr.operands) == 1 else None


def has_manual_regions(module: Module) -> bool:
    return module.num_partitions > 1 and any(target(instr) in BOUNDARIES for instr in module.instructions())


def open_dimensions(instr: Instruction) -> list[int]:
    """Those that propagation may split further than the instruction's sharding does."""
    if marker(instr) and (found := _UNSPECIFIED.search(instr.backend_config)):
        rank = instr.shape.rank if isinstance(instr.shape, ArrayShape) else 0
        return [d for d in map(int, re.findall(r"\d+", found[1])) if d < rank]
    return list(instr.sharding.open_dimensions) if instr.sharding else []


def crossing(instr: Instruction, devices: int) -> Tiling:
    """For ENTER or LEAVE: how the array outside the region is cut into those inside."""
    outside, inside = (instr.operands[0], instr) if marker(instr) == ENTER else (instr, instr.operands[0])
    outer, inner = (
        tiling_of(x.sharding, x.shape, devices) if x.sharding and isinstance(x.shape, ArrayShape) else None
        for x in (outside, inside)
    )
    rank = outside.shape.rank if isinstance(outside.shape, ArrayShape) else 0
    cut = manual_part(outer or Tiling.replicated(rank, devices), inner or Tiling.fully_manual(rank, devices))
    check_boundary(instr, cut, outside.shape, inside.shape)
    return cut


def manual_part(outer: Tiling, inner: Tiling) -> Tiling:
    """The splits of `outer` that have become manual in `inner`. Such splits come first in each dimension."""
    splits = (_manual_major(split, inner.manual) for split in outer.splits)
    return Tiling(splits, outer.manual, outer.unreduced.without(inner.unreduced))


def _manual_major(split: Split, manual: Split) -> Split:
    majors = (split.major(count) for count in range(split.count, 0, -1) if split.count % count == 0)
    return next(major for major in majors if manual.refines(major))


def check_boundary(instr: Instruction, cut: Tiling, outside: Shape, inside: Shape) -> None:
    """Raise HloError unless the boundary of a region gives the shape that its shardings call for."""
    expected = shard_shape(cut, outside) if isinstance(outside, ArrayShape) else outside
    if [(x.type, x.dims) for x in expected.arrays()] != [(x.type, x.dims) for x in inside.arrays()]:
        raise HloError(
            f"{target(instr)} %{instr.name}: its shardings cut {outside} into pieces of {expected}, not {inside}",
            place=instr.place,
            hint="the sharding outside a manual region must split each dimension by the manual axes first",
        )
