"""Unroll-and-jam for reductions: several that share one loop, one set of loads and one barrier."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from hlo_tools.analysis.accesses import Node, live_reads, staged_row_dims
from hlo_tools.analysis.affine import Point
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.analysis.reducers import commutes
from hlo_tools.backend.emit.elements import Element, flatten, number_element, part_count, select_element
from hlo_tools.backend.emit.fusion.iteration_space import LoopBody
from hlo_tools.backend.emit.fusion.reductions import Accumulators, Reduction, has_loops
from hlo_tools.backend.loop_ir.nodes import BOOL, Value
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.types import ElementType

# The accumulators of a batch, part after part, and last a flag: whether they cover any term. Ordered reductions have
# no identity to stand for none. Where the flag is a constant it costs nothing.
Partial = tuple[Value, ...]


def batched(loops: Sequence[Node]) -> list[list[Node]]:
    """In an order in which they can run. Those that are equally deep in a chain of loops do not need each other."""
    if len(loops) <= 1:
        return [[loop] for loop in loops]
    depth: dict[Instruction, int] = {}
    for instr in post_order([instr for instr, _ in loops], lambda x: x.operands):
        depth[instr] = max((depth[x] for x in instr.operands), default=0) + has_loops(instr)
    batches: dict[object, list[Node]] = {}
    for instr, point in sorted(loops, key=lambda loop: depth[loop[0]]):
        is_plain = staged_row_dims(instr) is None and len(instr.shape.arrays()) == 1
        key = (depth[instr], reduction_sizes(instr), commutes(instr)) if is_plain else instr
        batches.setdefault(key, []).append((instr, point))
    return list(batches.values())


class Batch:
    """Reductions over the same dimensions, as one. Either all of them commute or none does."""

    def __init__(self, reductions: Sequence[Reduction]) -> None:
        self.reductions, self.b = reductions, reductions[0].b
        self.dims, self.commutes = reduction_sizes(reductions[0].instr), reductions[0].monoid is not None
        self.types = [type for reduction in reductions for type in _accumulator_types(reduction)]

    @property
    def single(self) -> Batch | None:
        """One of its reductions, if they all have one commutative reducer, so that it can combine for any of them."""
        monoid = self.reductions[0].monoid
        is_uniform = monoid and all(x.monoid and x.monoid[:2] == monoid[:2] for x in self.reductions)
        return Batch(self.reductions[:1]) if is_uniform else None

    def reads(self, inner: Point) -> LoopBody:
        return LoopBody([read[:2] for x in self.reductions for read in live_reads(x.instr, x.point, inner)])

    def identity(self) -> Partial:
        monoids = [x.monoid for x in self.reductions if x.monoid]
        return self.partial([number_element(self.b, monoid.type, monoid.identity) for monoid in monoids])

    def initial(self) -> Partial:
        return self._each(lambda x: x.initial())

    def term(self, inner: Point) -> Partial:
        return self._each(lambda x: x.term(inner))

    def step(self, state: Partial, inner: Point) -> Partial:
        return self._each(lambda x, own: x.step(own, inner), state)

    def combine(self, earlier: Partial, later: Partial) -> Partial:
        """Where `earlier` covers no term, neither may `later`."""
        both = self._each(lambda x, first, second: x.combine(first, second), earlier, later)
        return (*select_element(self.b, later[-1], both[:-1], earlier[:-1]), earlier[-1])

    def results(self, total: Partial) -> list[Element]:
        """The value of each reduction, once its initial value has been put before the terms."""
        own = zip(self.reductions, self._split(self.combine(self.initial(), total)), strict=True)
        return [tuple(flatten(reduction.result(state))) for reduction, state in own]

    def partial(self, elements: Sequence[Element]) -> Partial:
        return (*flatten(elements), self.b.constant(BOOL, 1))

    def elements(self, partial: Partial) -> list[Element]:
        """One of each of `types`."""
        parts = iter(partial)
        return [tuple(next(parts) for _ in range(part_count(type))) for type in self.types]

    def _split(self, partial: Partial) -> Iterator[Accumulators]:
        elements = iter(self.elements(partial))
        return ([next(elements) for _ in _accumulator_types(x)] for x in self.reductions)

    def _each(self, function: Callable[..., Accumulators], *partials: Partial) -> Partial:
        arguments = zip(self.reductions, *map(self._split, partials), strict=True)
        return self.partial([element for own in arguments for element in function(*own)])


def _accumulator_types(reduction: Reduction) -> list[ElementType]:
    return [reduction.monoid.type] if reduction.monoid else [leaf.type for leaf in reduction.instr.shape.arrays()]
