"""The pass: manual regions are propagated first, and then splits, from a worklist ordered by priority."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from hlo_tools.analysis.annotations import marker
from hlo_tools.analysis.devices import is_partitioned
from hlo_tools.analysis.factor_rules import factors_of
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sharded_shapes import leaf_tilings, sharding_from, tiling_of
from hlo_tools.ir.sharding_annotations import priorities, set_priorities
from hlo_tools.options import Options
from hlo_tools.passes.registry import module_pass
from hlo_tools.passes.simplify.calls import flatten_call_graph
from hlo_tools.passes.spmd.batches import declare_batches
from hlo_tools.passes.spmd.propagation.network import Cell, DataFlow, Propagator, PropagatorNetwork, open_flags
from hlo_tools.passes.spmd.propagation.projection import Freedom, refine
from hlo_tools.passes.spmd.propagation.unreduced import propagate_unreduced
from hlo_tools.passes.spmd.shardy import import_shardy
from hlo_tools.sharding.factors import Role
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

_HEAVY = 1 << 28  # multiplications: milliseconds of work, which outweigh a collective's latency


@module_pass("sharding-propagation", required=True)
def propagate_shardings(module: Module, *, options: Options) -> None:
    """Give every value a sharding, inferred forward and backward from GSPMD's or Shardy's annotations.

    The entry's parameters and result are replicated unless they are annotated, or the header's
    `allow_spmd_sharding_propagation_to_*` leaves them open. A heavy dot or convolution that no split reaches is
    split all the same, unless nothing in the module is.
    """
    if (devices := _count_devices(module)) == 1 or is_partitioned(module, options):
        return
    import_shardy(module)
    flatten_call_graph(module)
    for computation in module.computations():
        declare_batches(computation)
        _copy_generators(computation)
    _separate_uneven_result(module, devices)
    network = PropagatorNetwork(module, devices)
    _propagate_manual(network.flows)
    propagate_unreduced(module, network)
    if split := [
        cell for propagator in network.propagators for cell in propagator.cells if not cell.tiling.tiles.is_whole
    ]:
        _propagate_in_rounds(network, dict.fromkeys(split))
        for instr in network.cells:
            if isinstance(instr.op, ops.Dot | ops.Convolution):
                _propagate_splits(network.propagators, _split_heavy_contraction(instr, network))
    for instr, cells in network.cells.items():
        _annotate(instr, [cell.tiling for cell in cells], devices)


def _count_devices(module: Module) -> int:
    """A module written by hand may have shardings and no `num_partitions`. It gets their count, if they agree."""
    if module.num_partitions > 1:
        return module.num_partitions
    parts = (part for instr in module.instructions() if instr.sharding for part in instr.sharding.parts())
    counts = {part.device_count or 1 for part in parts} - {1}
    return counts.pop() if len(counts) == 1 else 1


def _separate_uneven_result(module: Module, devices: int) -> None:
    """A result that we choose has no padding, so a constraint at the root that pads cannot stand for it."""
    root = module.entry.root
    if marker(root) and root.sharding and root.shape.is_array and all(open_flags(module, "output")):
        tiling = tiling_of(root.sharding, root.shape, devices)
        if tiling and any(size % count for size, count in zip(root.array.dims, tiling.counts, strict=True)):
            module.entry.root = Builder(module.entry, root).emit(ops.Copy(), root, shape=root.shape)


def _copy_generators(computation: Computation) -> None:
    """Give each use its own iota or broadcast, which is free under any sharding and should not couple their shardings.

    One tuple may hold the same zeros many times, as the start of several buffers that a loop fills.
    """
    order = computation.post_order()
    copies: dict[Instruction, list[Instruction]] = {}
    for user in order:
        operands = list(user.operands)
        for position, x in enumerate(operands):
            if isinstance(x.op, ops.Iota | ops.Broadcast) and not x.sharding and not x.has_control_edges:
                if x in copies:
                    copies[x].append(copy := computation.add(x.copy(x.operands)))
                    operands[position] = copy
                else:
                    copies[x] = []
        if tuple(operands) != user.operands:
            computation.update(user, operands=operands)
    if any(copies.values()):  # keep a schedule valid
        computation.reorder([x for instr in order for x in (instr, *copies.get(instr, ()))])


def _propagate_manual(flows: Sequence[DataFlow]) -> None:
    """What is computed from a manual value is manual. So is what has no sharded origin and feeds only such values."""
    given = {cell for flow in flows for cell in (*flow.sources, *flow.targets) if cell.is_annotated}
    if any(not cell.tiling.manual.is_whole for cell in given):
        computed = _flood(flows, given, lambda tiling: tiling.manual.count)
        backward = [DataFlow(targets, sources) for sources, targets in reversed(flows)]
        _flood(backward, computed, lambda tiling: -tiling.manual.count)


def _flood(flows: Sequence[DataFlow], fixed: set[Cell], score: Callable[[Tiling], int]) -> set[Cell]:
    """Give each cell that is reachable from `fixed` the manual split of its highest-scoring source.

    Returns the fixed cells and the reached ones.
    """
    readers: dict[Cell, list[DataFlow]] = defaultdict(list)
    for flow in flows:
        for source in flow.sources:
            readers[source].append(flow)
    reached, work = set(fixed), deque(flows)
    while work:
        sources, targets = work.popleft()
        if best := max((cell.tiling for cell in sources if cell in reached), key=score, default=None):
            for cell in targets:
                if cell not in fixed and (cell not in reached or score(best) > score(cell.tiling)):
                    cell.tiling = best.unsplit(len(cell.dims))
                    reached.add(cell)
                    work += readers[cell]
    return reached


def _split_heavy_contraction(instr: Instruction, network: PropagatorNetwork) -> list[Cell]:
    """Split a heavy contraction that every device would repeat. Gives the cells that this changes."""
    (result,) = network.cells[instr]
    arrays = [result, *(cell for x in instr.operands for cell in network.cells[x])]
    if result.is_annotated or not all(cell.tiling.is_replicated for cell in arrays):
        return []
    table = factors_of(instr)
    if math.prod(factor.size for factor in table.factors) < _HEAVY:
        return []
    for d, (size, factors) in enumerate(zip(result.dims, table.results[0], strict=True)):
        is_parallel = len(factors) == 1 and table.factors[factors[0]].role is Role.PARALLEL
        if is_parallel and d in result.freedom.dimensions and size % network.devices == 0:
            result.tiling = result.tiling.with_split(d, Split.each(network.devices))
            return [result]
    return []


def _propagate_in_rounds(network: PropagatorNetwork, split: Iterable[Cell]) -> None:
    """A split with Shardy's priority `p1` stays hidden until those with `p0` have spread as far as they can."""
    late = {
        cell: (cell.tiling, cell.freedom, rounds)
        for instr, cells in network.cells.items()
        for cell, rounds in zip(cells, priorities(instr) if instr.sharding else (), strict=False)
        if any(rounds) and len(rounds) == len(cell.dims) and cell.freedom.barred is None
    }
    whole = Split.whole(network.devices)
    for now in sorted({0, *(n for _, _, rounds in late.values() for n in rounds)}):
        for cell, (stated, freedom, rounds) in late.items():
            hidden = [d for d, n in enumerate(rounds) if n > now]
            for d in (d for d, n in enumerate(rounds) if n >= now):
                cell.tiling = cell.tiling.with_split(d, whole if d in hidden else stated.splits[d])
            reserved = Split.product((stated.splits[d] for d in hidden), network.devices)
            cell.freedom = Freedom(freedom.dimensions.difference(hidden), freedom.evenly, reserved)
        _propagate_splits(network.propagators, late if now else split)


def _propagate_splits(propagators: Sequence[Propagator], changed: Iterable[Cell]) -> None:
    """Run the propagators whose cells have changed, by priority and then in program order, to a fixed point."""
    waiting = {number for cell in changed for number in cell.propagators}
    queue = sorted((propagators[n].priority, n) for n in waiting)
    while queue:
        _, number = heapq.heappop(queue)
        waiting.remove(number)
        _, rule, cells = propagators[number]
        if not any(cell.freedom.dimensions and cell.tiling.used.count < cell.tiling.devices for cell in cells):
            continue
        before = [cell.tiling for cell in cells]
        for cell, old, new in zip(cells, before, refine(rule, before, [x.freedom for x in cells]), strict=True):
            if new is not old and cell.tiling is old:  # an operand that appears twice is refined once
                cell.tiling = new
                for other in cell.propagators:
                    if other not in waiting:
                        waiting.add(other)
                        heapq.heappush(queue, (propagators[other].priority, other))


def _annotate(instr: Instruction, tilings: list[Tiling], devices: int) -> None:
    """A sharding that is already right keeps its spelling."""
    assert instr.parent is not None
    if marker(instr) and "unspecified_dims" in instr.backend_config:
        instr.backend_config = ""
        instr.parent.update(instr)
    if priorities(instr):
        set_priorities(instr, ())
        instr.parent.update(instr)
    old = instr.sharding
    if not old or old.open_dimensions or list(leaf_tilings(old, instr.shape, devices)) != tilings:
        instr.sharding = sharding_from(tilings, instr.shape)
        instr.parent.update(instr)
