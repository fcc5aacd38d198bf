"""Which values are left unreduced, besides those that are annotated so.

An unreduced value is the sum of one term from each device. A term is the local result of a manual region, the partial
result of a sum along a split dimension, or a linear operation on another term. A value that is split over the same
devices gives its shard with zeros around it, and any other gives itself on the first device and zeros on the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from hlo_tools.analysis.annotations import marker
from hlo_tools.ir import ops
from hlo_tools.ir.module import Module
from hlo_tools.ir.sharding_annotations import CONSTRAINT
from hlo_tools.passes.spmd.propagation.network import Cell, PropagatorNetwork
from hlo_tools.passes.spmd.terms import linear_operands
from hlo_tools.sharding.tiling import Tiling


def propagate_unreduced(module: Module, network: PropagatorNetwork) -> None:
    """Loops and branches pass terms on as they are, and a demand for terms goes back to the sum that makes them."""
    every = dict.fromkeys(cell for cells in network.cells.values() for cell in cells)
    if not (unreduced := [cell for cell in every if not cell.tiling.unreduced.is_whole]):
        return
    signature = {cell for x in (*module.entry.parameters, module.entry.root) for cell in network.cells[x]}
    unreduced += _spread(unreduced, network.links, signature)
    # Other users may need a loop's state whole, and would then add up its terms in every iteration.
    states = {cell for x, cells in network.cells.items() if isinstance(x.op, ops.While) for cell in cells}
    _spread(unreduced, _demands(network), signature | states)


def _demands(network: PropagatorNetwork) -> Iterator[tuple[Cell, Cell]]:
    """Each value with those whose terms would give its terms. A reduction or a product can make its own."""
    yield from ((target, source) for source, target in network.links)
    for instr, cells in network.cells.items():
        choices = [[0]] if marker(instr) == CONSTRAINT and instr.shape.is_array else linear_operands(instr)
        if len(choices) == 1 and not isinstance(instr.op, ops.Reduce | ops.Scatter):
            yield from ((cells[0], network.cells[instr.operands[n]][0]) for n in choices[0])


def _spread(unreduced: Iterable[Cell], edges: Iterable[tuple[Cell, Cell]], fixed: set[Cell]) -> list[Cell]:
    """Gives the cells that become unreduced."""
    neighbours: dict[Cell, list[Cell]] = defaultdict(list)
    for source, target in edges:
        neighbours[source].append(target)
    work, changed = list(unreduced), []
    while work:
        source = work.pop()
        for cell in neighbours[source]:
            tiling, along = cell.tiling, source.tiling.unreduced
            is_free = not cell.is_annotated and cell not in fixed and tiling.unreduced.is_whole
            if is_free and along.independent_of(tiling.used):
                cell.tiling = Tiling(tiling.splits, tiling.manual, along)
                work.append(cell)
                changed.append(cell)
    return changed
