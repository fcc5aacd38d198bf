"""A module as cells, one for each array, and the propagators between them.

Tuples, calls and the like pass values through. Unless they are annotated, they share their operands' cells, so a
loop state of a thousand arrays costs a thousand propagators and no more.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlo_tools.analysis.annotations import marker, open_dimensions
from hlo_tools.analysis.leaves import leaves_of, leaves_taken
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.ir.sharded_shapes import leaf_tilings
from hlo_tools.ir.sharding_annotations import ENTER, LEAVE
from hlo_tools.passes.spmd.propagation.priorities import Priority, boundary, identity, rules_of
from hlo_tools.passes.spmd.propagation.projection import CLOSED, Freedom, PropagationRule
from hlo_tools.sharding.tiling import Tiling


class Cell:
    """What is known of one leaf's tiling."""

    __slots__ = ("dims", "freedom", "is_annotated", "propagators", "static", "tiling")

    def __init__(self, shape: Shape, devices: int) -> None:
        array = shape if isinstance(shape, ArrayShape) else None
        self.dims = array.dims if array else ()
        self.tiling = Tiling.replicated(len(self.dims), devices)
        self.static = frozenset(d for d in range(len(self.dims)) if array and not array.is_dynamic(d))
        self.freedom = Freedom(self.static)
        self.is_annotated = False
        self.propagators: list[int] = []  # the numbers of those that read it

    def assign(self, tiling: Tiling, open: Sequence[int] = ()) -> None:
        self.tiling, self.is_annotated = tiling, True
        self.freedom = Freedom(self.static.intersection(open if tiling.device is None else ()))


class Propagator(NamedTuple):
    """A rule, applied to these cells."""

    priority: Priority
    rule: PropagationRule
    cells: tuple[Cell, ...]


class DataFlow(NamedTuple):
    """The targets are computed from the sources, on the same side of any manual region's boundary."""

    sources: Sequence[Cell]
    targets: Sequence[Cell]


Cells = list[Cell]  # one for each leaf
_Visit = Iterator[tuple[Computation, Sequence[Cells]]]  # pauses at each callee, with its arguments, until that is done


def open_flags(module: Module, which: str) -> list[bool]:
    """Whether the header leaves it to us how to split each of the "parameters", or each part of the "output"."""
    text = dict(module.extras).get(f"allow_spmd_sharding_propagation_to_{which}", "")
    return [word.strip() == "true" for word in text.strip("{}").split(",")]


class PropagatorNetwork:
    """Propagators and flows are listed in the order in which the program runs. No computation may have two callers."""

    def __init__(self, module: Module, devices: int) -> None:
        self.devices = devices
        self.cells: dict[Instruction, Cells] = {}
        self.propagators: list[Propagator] = []
        self.flows: list[DataFlow] = []
        self.links: list[tuple[Cell, Cell]] = []  # the second is the value of the first, passed on
        self._module = module
        self._groups: dict[tuple[int, tuple[int, ...]], Cells] = defaultdict(list)
        self._rules: dict[object, list[tuple[Priority, PropagationRule]]] = {}
        stack = [self._visit(module.entry, self._entry_arguments())]
        while stack:
            if callee := next(stack[-1], None):
                stack.append(self._visit(*callee))
            else:
                stack.pop()
        for members in self._groups.values():
            for pair in itertools.pairwise(members):
                self._connect(Priority.BOUNDARY, identity(pair[0].dims), pair)

    def _visit(self, computation: Computation, arguments: Sequence[Cells]) -> _Visit:
        for instr in computation.post_order():
            operands = [self.cells[operand] for operand in instr.operands]
            match instr.op:
                case ops.Parameter(number=number) if computation is self._module.entry:
                    cells = arguments[number]
                case ops.Parameter(number=number):
                    cells = self._pass_through(instr, arguments[number])
                case ops.Tuple():
                    cells = self._pass_through(instr, [cell for cells in operands for cell in cells])
                case ops.GetTupleElement():
                    cells = self._pass_through(instr, operands[0][leaves_taken(instr)])
                case ops.OptBarrier() | ops.AddDependency() | ops.Domain():
                    cells = self._pass_through(instr, operands[0])
                case ops.Call(to_apply=callee):
                    yield callee, operands
                    cells = self._pass_through(instr, self.cells[callee.root])
                case ops.While(condition=condition, body=body):
                    self._link(operands[0], cells := self._new_cells(instr))
                    yield from ((condition, [cells]), (body, [cells]))
                    self._link(self.cells[body.root], cells)
                case ops.Conditional(branch_computations=branches):
                    self.flows.append(DataFlow(operands[0], cells := self._new_cells(instr)))
                    for branch, argument in zip(branches, operands[1:], strict=True):
                        yield branch, [argument]
                        self._link(self.cells[branch.root], cells)
                case _:
                    self._compute(instr, operands, cells := self._new_cells(instr))
            self.cells[instr] = cells

    def _entry_arguments(self) -> list[Cells]:
        parameters = self._module.entry.parameters
        arguments = [self._annotated(parameter) for parameter in parameters]
        flags = open_flags(self._module, "parameters")
        if len(flags) == len(parameters):
            flags = [flag for flag, cells in zip(flags, arguments, strict=True) for _ in cells]
        self._fix_signature([cell for cells in arguments for cell in cells], flags)
        return arguments

    def _fix_signature(self, cells: Cells, flags: list[bool]) -> None:
        """The caller fixes how arguments and results are split, unless the header leaves that to us."""
        for cell, is_free in zip(cells, flags if len(flags) == len(cells) else [all(flags)] * len(cells), strict=True):
            if is_free and cell.tiling.is_replicated:
                cell.is_annotated = False
                cell.freedom = Freedom(cell.static, evenly=True)
            elif not cell.is_annotated:
                cell.assign(cell.tiling)

    def _is_result(self, instr: Instruction) -> bool:
        return instr is self._module.entry.root and not isinstance(instr.op, ops.Parameter)

    def _annotated(self, instr: Instruction) -> Cells:
        cells = [Cell(leaf, self.devices) for leaf in leaves_of(instr.shape)]
        if sharding := instr.sharding:
            for cell, tiling in zip(cells, leaf_tilings(sharding, instr.shape, self.devices), strict=True):
                if tiling and tiling.rank == len(cell.dims):
                    cell.assign(tiling, open_dimensions(instr))
            if (group := sharding.group) and len(cells) == 1:
                self._groups[group[1], cells[0].dims] += cells
        return cells

    def _new_cells(self, instr: Instruction) -> Cells:
        cells = self._annotated(instr)
        if self._is_result(instr) and not (marker(instr) and instr.sharding):
            self._fix_signature(cells, open_flags(self._module, "output"))
        return cells

    def _pass_through(self, instr: Instruction, sources: Cells) -> Cells:
        if instr.sharding is None and not self._is_result(instr):
            return sources
        self._link(sources, cells := self._new_cells(instr))
        return cells

    def _link(self, sources: Cells, targets: Cells) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source is not target:
                self.flows.append(DataFlow([source], [target]))
                self.links.append((source, target))
                if source.dims and source.dims == target.dims:
                    self._connect(Priority.SAME_VALUE, identity(source.dims), (source, target))

    def _compute(self, instr: Instruction, operands: list[Cells], results: Cells) -> None:
        if marker(instr) in (ENTER, LEAVE) and len(results) == len(operands[0]) == 1:
            self._connect_boundary(instr, operands[0][0], results[0])
            return
        self.flows.append(DataFlow([cell for cells in operands for cell in cells], results))
        if isinstance(instr.op, ops.Constant):  # every device has all of it, and can cut out what each user wants
            for cell in results:
                cell.freedom = CLOSED
        elif operands and all(isinstance(x.shape, ArrayShape) for x in instr.operands):
            members = (*(cells[0] for cells in operands), *results)
            key = (instr.op, instr.frontend_attributes, instr.shape, *(x.shape for x in instr.operands))
            if key not in self._rules:
                self._rules[key] = list(rules_of(instr, [cell.dims for cell in members]))
            for priority, rule in self._rules[key]:
                self._connect(priority, rule, members)

    def _connect_boundary(self, instr: Instruction, source: Cell, target: Cell) -> None:
        """Both sides of a boundary are refined together or not at all, and never along the region's manual axes."""
        outer, inner = (source, target) if marker(instr) == ENTER else (target, source)
        if not inner.is_annotated:
            inner.assign(Tiling.fully_manual(len(inner.dims), self.devices))
        if outer.is_annotated or outer.dims == inner.dims or marker(instr) == LEAVE:
            shared = outer.freedom.dimensions & inner.freedom.dimensions
            outer.freedom = inner.freedom = Freedom(shared, evenly=True, barred=inner.tiling.manual)
            if shared and len(outer.dims) == len(inner.dims):
                self._connect(Priority.BOUNDARY, boundary(outer.dims, inner.dims), (outer, inner))

    def _connect(self, priority: Priority, rule: PropagationRule, cells: tuple[Cell, ...]) -> None:
        for cell in cells:
            cell.propagators.append(len(self.propagators))
        self.propagators.append(Propagator(priority, rule, cells))
