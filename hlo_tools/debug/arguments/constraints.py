"""Constraints on fake values, inferred from their uses: an index should be in range, and a loop bound small.

Each use puts a requirement on a value. Backward dataflow carries it to the parameters and constants that supply it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape, ShapeIndex

Leaf = tuple[Instruction, ShapeIndex]  # one array of an instruction's result
_Requirement = TypeVar("_Requirement")

_INDEXING = (ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Gather, ops.Scatter)
_LOOP_BOUND = range(1, 9)  # not 0, since the value may be the loop's step


class Constraint(NamedTuple):
    values: range | None = None
    sorted: bool = False
    distinct: bool = False
    may_be_out_of_range: bool = False  # it is only an index, so a value out of range has a meaning too

    @property
    def is_strict(self) -> bool:
        """Whether the value must stay in its range, as the bound of a loop must."""
        return bool(self.values) and not self.may_be_out_of_range


def find_constraints(module: Module) -> dict[Leaf, Constraint]:
    flow, instructions = _Flow(module), list(module.instructions())
    ranges = [requirement for instr in instructions for requirement in _ranges(instr)]
    conditions = [((x.op.condition.root, ()), _LOOP_BOUND) for x in instructions if isinstance(x.op, ops.While)]
    bounds = [(leaf, values) for leaf, values in _propagate(conditions, flow.causes).items() if _is_integer(leaf)]
    narrowest = _propagate(sorted(ranges + bounds, key=lambda requirement: len(requirement[1])), flow.copies)
    ordered = _propagate([((x, ()), True) for instr in instructions for x in _sorted_indices(instr)], flow.copies)
    distinct = _propagate([((x, ()), True) for instr in instructions for x in _sort_keys(instr)], flow.copies)
    others = [requirement for x in instructions if not isinstance(x.op, _INDEXING) for requirement in _ranges(x)]
    indices_only = narrowest.keys() - _propagate(others + bounds, flow.copies).keys()
    return {
        leaf: Constraint(narrowest.get(leaf), leaf in ordered, leaf in distinct, leaf in indices_only)
        for leaf in (*narrowest, *ordered, *distinct)
    }


def _propagate(
    requirements: Iterable[tuple[Leaf, _Requirement]], sources: Callable[[Leaf], list[Leaf]]
) -> dict[Leaf, _Requirement]:
    """Give each requirement to its leaf and to all the leaf's sources. The first requirement to arrive stays."""
    reached: dict[Leaf, _Requirement] = {}
    for start, requirement in requirements:
        work = [start]
        while work:
            if (leaf := work.pop()) not in reached:
                reached[leaf] = requirement
                work += sources(leaf)
    return reached


def _ranges(instr: Instruction) -> Iterator[tuple[Leaf, range]]:
    """The operands whose values should lie in a range."""
    operands = instr.operands
    match instr.op:
        case ops.DynamicSlice(sizes):
            yield from _starts(operands[0], sizes, operands[1:])
        case ops.DynamicUpdateSlice():
            yield from _starts(operands[0], operands[1].array.dims, operands[2:])
        case ops.Gather(start_index_map=indexed) | ops.Scatter(scatter_dims_to_operand_dims=indexed):
            limit = min((operands[0].array.dims[d] for d in indexed), default=1)
            yield (_indices(instr), ()), range(max(limit, 1))
        case ops.SetDimensionSize([dimension]):
            yield (operands[1], ()), range(operands[0].array.dims[dimension] + 1)
        case ops.Reduce(to_apply=reducer) | ops.ReduceWindow(to_apply=reducer) | ops.SelectAndScatter(scatter=reducer):
            root = reducer.root
            if isinstance(root.op, ops.Add | ops.Multiply) and set(root.operands) == set(reducer.parameters):
                identity = int(isinstance(root.op, ops.Multiply))
                yield (operands[-1], ()), range(identity, identity + 1)


def _starts(array: Instruction, sizes: Iterable[int], starts: Iterable[Instruction]) -> Iterator[tuple[Leaf, range]]:
    for dim, size, start in zip(array.array.dims, sizes, starts, strict=False):
        yield (start, ()), range(max(dim - size, 0) + 1)


def _indices(instr: Instruction) -> Instruction:
    """A gather has an array and its indices; a scatter has N arrays, the indices and N updates."""
    return instr.operands[len(instr.operands) // 2]


def _sorted_indices(instr: Instruction) -> list[Instruction]:
    return [_indices(instr)] if isinstance(instr.op, ops.Gather | ops.Scatter) and instr.op.indices_are_sorted else []


def _sort_keys(instr: Instruction) -> list[Instruction]:
    """Keys whose ties would show in the result."""
    shows_ties = isinstance(instr.op, ops.Sort) and (instr.op.is_stable or len(instr.operands) > 1)
    return [instr.operands[0]] if shows_ties else []


def _is_integer(leaf: Leaf) -> bool:
    shape = leaf[0].shape.at(leaf[1])
    return isinstance(shape, ArrayShape) and shape.type.is_integer


class _Flow:
    """Where values come from, across tuples, calls, loops and branches."""

    def __init__(self, module: Module) -> None:
        self._callers: dict[Computation | None, list[Instruction]] = defaultdict(list)
        for instr in module.instructions():
            for callee in set(instr.op.callees):
                self._callers[callee].append(instr)

    def copies(self, leaf: Leaf) -> list[Leaf]:
        """The leaves whose elements this one holds, moved or converted but not computed with."""
        instr, index = leaf
        operands = instr.operands
        match instr.op:
            case ops.Parameter(number):
                return [(x, index) for x in self._arguments(instr.parent, number)]
            case ops.Tuple():
                return [(operands[index[0]], index[1:])]
            case ops.GetTupleElement(position):
                return [(operands[0], (position, *index))]
            case ops.Call() | ops.Fusion() | ops.Conditional():
                return [(callee.root, index) for callee in instr.op.callees]
            case ops.While(body=body):
                return [(operands[0], index), (body.root, index)]
            case ops.Select() | ops.Concatenate():  # JAX wraps negative indices with a select
                return [(x, ()) for x in operands[isinstance(instr.op, ops.Select) :]]
            case ops.Convert() | ops.ReducePrecision() | ops.Bitcast() | ops.OptBarrier():
                return [(operands[0], index)]
        return [(operands[0], index)] if instr.op.traits & Trait.MOVES_DATA else []

    def causes(self, leaf: Leaf) -> list[Leaf]:
        """The leaves that this one is computed from. Arrays of floats are left out: they are data, not counts."""
        found = self.copies(leaf) or [(x, index) for x in leaf[0].operands for index, _ in x.shape.leaves()]
        if isinstance(leaf[0].op, ops.Select):
            found.append((leaf[0].operands[0], ()))
        shapes = [instr.shape.at(index) for instr, index in found]
        return [
            source
            for source, shape in zip(found, shapes, strict=True)
            if isinstance(shape, ArrayShape) and (shape.size == 1 or not shape.type.is_inexact)
        ]

    def _arguments(self, callee: Computation | None, number: int) -> Iterator[Instruction]:
        for caller in self._callers[callee]:
            match caller.op:
                case ops.Call() | ops.Fusion():
                    yield caller.operands[number]
                case ops.While(body=body):
                    yield from (caller.operands[0], body.root)
                case ops.Conditional(branches):
                    yield from (x for x, branch in zip(caller.operands[1:], branches, strict=True) if branch is callee)
