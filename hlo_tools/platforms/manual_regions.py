"""Interpreting manual regions (`shard_map`) in a module that is not partitioned.

Every partition runs the whole module. Outside the regions all hold the same global arrays, so partition 0 computes
those and broadcasts them. At the start of a region each takes its own piece, and at the end they exchange the pieces.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hlo_tools.analysis.annotations import BOUNDARIES, SHARDY_ENTER, crossing, target
from hlo_tools.analysis.shardy import ShardyAnnotations
from hlo_tools.errors import HloError
from hlo_tools.interpreter.rules import Prepare, PreparedRule, Run, Value, flatten, step_for, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sharded_shapes import leaf_tilings
from hlo_tools.ir.sharding_annotations import ENTER, LEAVE
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.sharding.tiling import Tiling

# Quicker to recompute than to broadcast.
_TRIVIAL = (ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement)


class ManualRegions:
    """The steps of a module that has some."""

    def __init__(self, module: Module, steps: Prepare = step_for) -> None:
        self._steps = steps
        self.partitions = module.num_partitions
        self._shardy = ShardyAnnotations(module)
        self._global = _global_instructions(module)

    def step_for(self, instr: Instruction) -> PreparedRule:
        if target(instr) not in BOUNDARIES:
            step = self._steps(instr)
            return _computed_once(instr, step) if instr in self._global and not isinstance(instr.op, _TRIVIAL) else step
        cuts = self._cuts(instr)
        if target(instr) in (ENTER, SHARDY_ENTER):
            return partial(_enter, instr, cuts)
        return partial(_leave, instr, cuts)

    def _cuts(self, boundary: Instruction) -> list[Tiling]:
        """One for each array that crosses."""
        if target(boundary) not in (ENTER, LEAVE):
            return [x.tiling for x in self._shardy.boundary_values(boundary) for _ in x.outside.arrays()]
        if len(boundary.operands) != 1:
            raise HloError(f"{target(boundary)} takes one operand, but has {len(boundary.operands)}")
        return [crossing(boundary, self.partitions)] * len(boundary.shape.arrays())


def _enter(instr: Instruction, cuts: list[Tiling], run: Run, *operands: Value) -> Value:
    leaves = zip(cuts, flatten(operands), strict=True)
    return unflatten(instr.shape, (cut.shard_of(x, run.device.partition) for cut, x in leaves))


def _leave(instr: Instruction, cuts: list[Tiling], run: Run, *operands: Value) -> Value:
    leaves = zip(cuts, flatten(operands), instr.shape.arrays(), strict=True)
    return unflatten(instr.shape, (_assembled(run.device, instr, *leaf) for leaf in leaves))


def _peers(device: Device, partitions: Sequence[int]) -> list[int]:
    return [device.id - device.partition + partition for partition in partitions]


def _assembled(device: Device, instr: Instruction, cut: Tiling, piece: Array, shape: ArrayShape) -> Array:
    """From the pieces of the partitions that hold the same array outside the region. The first of any copies counts."""
    regions, places = cut.manual.positions, (cut.tiles * cut.unreduced).positions
    members = [p for p, region in enumerate(regions) if region == regions[device.partition]]
    peers = _peers(device, members)
    payloads = device.exchange(f"region {instr.serial}", instr.name, dict.fromkeys(peers, (piece,)), peers)
    pieces = {places[member]: payload[0] for member, payload in reversed(list(zip(members, payloads, strict=True)))}
    return cut.assemble([pieces[place] for place in places], shape.dims)


def _computed_once(instr: Instruction, step: PreparedRule) -> PreparedRule:
    key = f"global {instr.serial}"

    def broadcast(run: Run, *operands: Value) -> Value:
        device = run.device
        first, *others = _peers(device, range(device.grid.partitions))
        if device.id != first:
            (leaves,) = device.exchange(key, instr.name, {first: ()}, [first])
            return unflatten(instr.shape, iter(leaves))
        value = step(run, *operands)
        # It waits for the others, or else all the values of the run would pile up for them.
        device.exchange(key, instr.name, dict.fromkeys(others, flatten(value)), others)
        return value

    return broadcast


def _global_instructions(module: Module) -> set[Instruction]:
    """Those that all partitions reach in lockstep, with the same operands, and that need no other partition."""
    depths: dict[Instruction, int] = {}
    aware: set[Instruction] = set()  # their result depends on the device, directly or through a callee
    aware_bodies: set[Computation] = set()
    computations = module.computations()
    for computation in computations:
        for instr in computation.post_order():
            depths[instr] = _depth(instr, depths, module.num_partitions)
            if _is_per_device(instr) or target(instr) in BOUNDARIES or not aware_bodies.isdisjoint(instr.op.callees):
                aware.add(instr)
                aware_bodies.add(computation)
    found: set[Instruction] = set()
    divergent: set[Computation] = set()
    for computation in reversed(computations):
        for instr in computation:
            is_uniform = computation not in divergent and not depths[instr]
            if is_uniform and instr not in aware:
                found.add(instr)
            if not (is_uniform and instr in aware and instr.op.traits & Trait.CONTROL_FLOW):
                divergent.update(instr.op.callees)
    return found


def _is_per_device(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.PartitionId | ops.Send | ops.Recv) or bool(instr.op.traits & Trait.COLLECTIVE)


def _depth(instr: Instruction, depths: dict[Instruction, int], partitions: int) -> int:
    """How many regions lie around a value, counted from its computation's parameters."""
    sources = (*instr.operands, *(callee.root for callee in instr.op.callees))
    depth = max((depths[x] for x in sources), default=0)
    if target(instr) in (ENTER, SHARDY_ENTER):
        return depth + 1
    if target(instr) in BOUNDARIES:
        tilings = leaf_tilings(instr.sharding, instr.shape, partitions) if instr.sharding else ()
        return max(depth - 1, int(any(tiling and not tiling.manual.is_whole for tiling in tilings)))
    return max(depth, int(_is_per_device(instr)))
