"""The elemental emitter: the value of any instruction of a fusion at any point. Every kind of kernel uses it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, islice

from hlo_tools.analysis.accesses import Node, live_reads, staged_row_dims
from hlo_tools.analysis.affine import Point
from hlo_tools.analysis.index_maps import REDUCTIONS, Read, has_index_map
from hlo_tools.analysis.polynomials import CONTRACTED
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.arithmetic.narrow_floats import exact_bf16
from hlo_tools.backend.emit.elements import Element, flatten, literal_element, part_count, select_element, stored_type
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.reduction_loops import ReductionLoops
from hlo_tools.backend.emit.fusion.reductions import ElementReader, emit_reduction
from hlo_tools.backend.emit.fusion.softmax import softmax_step
from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Block, Value
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.types import BF16, F32, S32, S64

_FEW_OPERANDS = 4  # of a concatenate: computing them all is quicker than branching


class Emitter(ElementReader):
    """Emits into one phase. A value is computed once for as long as the loop or branch that holds it is open.

    The value of a tuple is the parts of its leaves, one after another.
    """

    def __init__(self, b: PhaseBuilder, least_lanes: int = 1) -> None:
        super().__init__(b)
        self._least_lanes = least_lanes
        self._known: dict[Node, Element] = {}
        self._rows: dict[Node, tuple[Array, Block]] = {}
        self._sources: dict[Instruction, Callable[[Point], Element]] = {}
        self.reduction_loops: dict[Instruction, ReductionLoops] = {}  # as the kernel's schedule gives them

    def operand(self, parameter: Instruction[ops.Parameter]) -> Array:
        type, dims = parameter.array.type, parameter.array.dims
        return Array(self.b.buffer(self.b.operand(parameter.op.number), stored_type(type)), type, dims, invariant=True)

    def results(self, body: Computation) -> list[Array]:
        b, leaves = self.b, enumerate(body.root.shape.arrays())
        return [Array(b.buffer(b.result(n), stored_type(leaf.type)), leaf.type, leaf.dims) for n, leaf in leaves]

    def bind(self, instr: Instruction, source: Callable[[Point], Element]) -> None:
        """Take the elements of `instr` from `source`, as an epilogue takes those of the GEMM or scan before it."""
        self._sources[instr] = source

    def remember(self, instr: Instruction, point: Point, element: Element) -> None:
        """Use `element` for this point from now on, instead of computing it."""
        self._known[instr, point] = element

    def remember_row(self, instr: Instruction, row: Point, array: Array) -> None:
        """`array` now holds the elements of a staged instruction whose points begin with `row`."""
        self._rows[instr, row] = array, self.b.current_block

    def is_known(self, instr: Instruction, point: Point) -> bool:
        return self._is_in_scope((instr, point)) or instr in self._sources or self._row(instr, point) is not None

    def lanes_at(self, point: Point) -> int:
        return max(self._least_lanes, super().lanes_at(point))

    def read(self, instr: Instruction, point: Point) -> Element:
        self.compute([(instr, point)])
        return self._known[instr, point]

    def compute(self, roots: Sequence[Node]) -> None:
        """Make all these known. Points that are sure to lie in one operand of a concatenate share one search for it."""
        operand_reads: dict[Node, list[Read]] = {}
        searches: dict[Hashable, dict[Node, list[Read]]] = {}

        def needed(node: Node) -> list[Node]:
            if self.is_known(*node) or isinstance(node[0].op, (*REDUCTIONS, ops.Parameter, ops.Constant)):
                return []
            reads = live_reads(*node)
            if self._should_search(node[0], reads):
                searches.setdefault(_search_key(*node, reads), {})[node] = reads
                return []
            operand_reads[node] = reads
            return [read[:2] for read in reads]

        nodes = post_order(roots, needed)
        for found in searches.values():
            concatenate = next(iter(found))[0]
            parts = iter(self._search(concatenate.op.dimensions[0], list(zip(*found.values(), strict=True))))
            self._known |= {node: tuple(islice(parts, _part_count(concatenate.shape))) for node in found}
        for node in nodes:
            if not self._is_in_scope(node):
                self._known[node] = self._compute(*node, operand_reads.get(node))

    def call(self, computation: Computation, arguments: Sequence[Element]) -> list[Element]:
        callee = Emitter(self.b, max([part.lanes for part in flatten(arguments)], default=1))
        for parameter, argument in zip(computation.parameters, arguments, strict=True):
            callee.remember(parameter, (), argument)
        return _split_leaves(computation.root.shape, callee.read(computation.root, ()))

    def _is_in_scope(self, node: Node) -> bool:
        element = self._known.get(node)
        return element is not None and all(part.block.is_open for part in element)

    def _row(self, instr: Instruction, point: Point) -> Array | None:
        found = self._rows.get((instr, point[: staged_row_dims(instr)])) if self._rows else None
        return found[0] if found and found[1].is_open else None

    def _compute(self, instr: Instruction, point: Point, reads: list[Read] | None) -> Element:
        if reads is not None:
            return self._combine(instr, point, reads, [self._known[read[:2]] for read in reads])
        if source := self._sources.get(instr):
            return source(point)
        if row := self._row(instr, point):
            element = self.load(row, point[len(point) - len(row.dims) :])
            is_widened = row.type is F32 and instr.array.type is BF16
            return (exact_bf16(self.b, element[0]),) if is_widened else element
        if isinstance(instr.op, ops.Parameter):
            return self.load(self.operand(instr), point)
        if isinstance(instr.op, ops.Constant):
            if instr.array.size == 1:
                return literal_element(self.b, instr.op.literal)
            data = instr.op.literal.data
            assert isinstance(data, bytes)
            return self.load(Array(self.b.table(data), instr.array.type, instr.array.dims, invariant=True), point)
        return tuple(flatten(emit_reduction(self, instr, point, self.reduction_loops.get(instr))))

    def _combine(self, instr: Instruction, point: Point, reads: list[Read], values: list[Element]) -> Element:
        match op := instr.op:
            case ops.Iota():
                position = self.value(point[op.iota_dimension])
                source = S64 if position.type.bits == 64 else S32
                return arithmetic.convert(self.b, (position,), source, instr.array.type)
            case ops.Tuple() | ops.OptBarrier():
                return tuple(flatten(values))
            case ops.GetTupleElement():
                start = _part_starts(instr.operands[0].shape)[op.index]
                return values[0][start : start + _part_count(instr.shape)]
            case ops.While() if not any(leaf.rank for leaf in instr.shape.arrays()):
                return self._loop(op, values[0])
            case ops.DynamicUpdateSlice():
                reached = len(reads) == len(instr.operands)
                return self._select_by_guards(reads[1::-1], values[1::-1]) if reached else values[0]
        if not has_index_map(instr):
            problem = f"{op.opcode} %{instr.name} cannot be compiled inside a function on elements, such as a reducer"
            raise UnsupportedError(problem, place=instr.place)
        if op.traits & Trait.MOVES_DATA:
            return self._select_by_guards(reads, values)
        if isinstance(op, ops.Add) and (contracted := self._multiply_add(instr, point, values)):
            return contracted
        if isinstance(op, ops.Exponential | ops.Divide) and (shorter := softmax_step(self.b, instr, values)):
            return shorter
        return arithmetic.apply(self.b, op, instr.array.type, [x.array.type for x in instr.operands], values)

    def _multiply_add(self, add: Instruction, point: Point, values: list[Element]) -> Element | None:
        for product, (addend, *_) in zip(add.operands, reversed(values), strict=True):
            if product.backend_config == CONTRACTED:
                (x,), (y,) = (self.read(factor, point) for factor in product.operands)
                return (self.b.fma(x, y, addend),)
        return None

    def _loop(self, op: ops.While, initial: Element) -> Element:
        """A loop on scalars. It runs until every lane has finished, and those that finish early keep their state."""
        b, lanes = self.b, max([self._least_lanes, *(part.lanes for part in initial)])

        def continues(state: Sequence[Value]) -> Value:
            return self.call(op.condition, [tuple(state)])[0][0]

        def iterate(state: Sequence[Value]) -> Element:
            return select_element(b, continues(state), tuple(flatten(self.call(op.body, [tuple(state)]))), tuple(state))

        return tuple(
            b.while_loop([b.splat(part, lanes) for part in initial], lambda s: b.any_lane(continues(s)), iterate)
        )

    def _should_search(self, instr: Instruction, reads: list[Read]) -> bool:
        """Whether to branch in a concatenate. Vector lanes cannot, and each branch would repeat shared work."""
        if self.b.target.has_vectors or not is_searched(instr) or len(reads) <= _FEW_OPERANDS:
            return False
        return all(_is_private(read.operand, instr) for read in reads)

    def _search(self, dimension: int, choices: list[tuple[Read, ...]]) -> Element:
        """Find by binary search the operand of a concatenate that holds some points, and compute only that one."""
        if len(choices) == 1:
            self.compute([read[:2] for read in choices[0]])
            return tuple(flatten([self._known[read[:2]] for read in choices[0]]))
        middle = len(choices) // 2
        later, earlier = (partial(self._search, dimension, half) for half in (choices[middle:], choices[:middle]))
        return tuple(self.b.choose(self.holds([choices[middle][0].point[dimension]]), later, earlier))

    def _select_by_guards(self, reads: list[Read], values: list[Element]) -> Element:
        """The value of the first read whose guards all hold."""
        last = next((n for n, read in enumerate(reads) if not read.guards), len(reads) - 1)
        result = values[last]
        for n in reversed(range(last)):
            result = select_element(self.b, self.holds(reads[n].guards), values[n], result)
        return result


def is_searched(instr: Instruction) -> bool:
    """Whether it is a concatenate in which a scalar target may branch to one operand."""
    return isinstance(instr.op, ops.Concatenate) and len(instr.operands) > _FEW_OPERANDS


def _is_private(operand: Instruction, concatenate: Instruction) -> bool:
    """Whether nothing that is computed for this operand serves anything else."""
    own = {concatenate, *post_order([operand], lambda x: x.operands)}
    computed = (x for x in own if x.operands and x is not concatenate)
    return all(own.issuperset(x.users) and (x is operand or concatenate not in x.users) for x in computed)


def _search_key(concatenate: Instruction, point: Point, reads: list[Read]) -> Hashable:
    """Points with equal keys lie in the same operand."""
    (d,) = concatenate.op.dimensions
    granule = math.gcd(*(x.array.dims[d] for x in concatenate.operands))
    return concatenate, point[d] // granule, tuple((point[d] - read.point[d]).constant for read in reads)


def unstaged(instr: Instruction) -> Instruction:
    """A copy without the mark of a staged row, so that it is computed where it is read."""
    plain = instr.copy(instr.operands)
    plain.backend_config = ""
    return plain


def _part_count(shape: Shape) -> int:
    return sum(part_count(leaf.type) for leaf in shape.arrays())


@lru_cache(64)
def _part_starts(shape: Shape) -> list[int]:
    """Where the parts of each element of a tuple begin."""
    return [0, *accumulate(map(_part_count, shape.elements))]


def _split_leaves(shape: Shape, value: Element) -> list[Element]:
    parts = iter(value)
    return [tuple(next(parts) for _ in range(part_count(leaf.type))) for leaf in shape.arrays()]
