"""The live range of each value of a scheduled computation, and so which values may share a buffer."""

from __future__ import annotations

import enum
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from hlo_tools.analysis.dataflow import Dataflow, HloValue
from hlo_tools.analysis.fusions import may_overwrite
from hlo_tools.analysis.leaves import arrays_at
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Shape


class ComputationRole(enum.Enum):
    """Why a computation runs. It decides who owns the memory of its parameters and results."""

    ENTRY = enum.auto()  # parameters are read-only, and each result is written to memory that the caller supplies
    BRANCH = enum.auto()  # likewise
    BODY = enum.auto()  # each result takes the place of its parameter
    CONDITION = enum.auto()  # parameters are read-only, and the result may be anywhere


def roles(module: Module) -> dict[Computation, ComputationRole]:
    """The entry, and the loops and branches that it reaches, callees first."""
    found = {module.entry: ComputationRole.ENTRY}

    def callees(computation: Computation) -> list[Computation]:
        called: dict[Computation, ComputationRole] = {}
        for instr in computation:
            if isinstance(instr.op, ops.While):
                called |= {instr.op.condition: ComputationRole.CONDITION, instr.op.body: ComputationRole.BODY}
            elif isinstance(instr.op, ops.Conditional):
                called |= dict.fromkeys(instr.op.branch_computations, ComputationRole.BRANCH)
        found.update(called)
        return list(called)

    return {computation: found[computation] for computation in post_order([module.entry], callees)}


def donations(module: Module, entry: Dataflow) -> dict[int, int]:
    """For the result leaves that the module's header would put in an argument's memory: that argument leaf."""
    parameters = module.entry.parameters
    numbers = {value: number for number, value in enumerate(entry.parameters)}

    def argument_leaves(number: int, index: tuple[int, ...]) -> list[int]:
        return [numbers[entry.held[parameters[number]][leaf]] for leaf in arrays_at(parameters[number].shape, index)]

    shapes = [shape.without_layout() for shape in module.entry.root.shape.arrays()]
    wished = [
        pair
        for output, number, index, _ in module.aliases
        for pair in zip(arrays_at(module.entry.root.shape, output), argument_leaves(number, index), strict=False)
    ]
    found: dict[int, int] = {}
    taken: set[int] = set()
    for result, argument in wished:
        is_free = result not in found and argument not in taken
        if is_free and shapes[result] is entry.parameters[argument].shape.without_layout():
            found[result] = argument
            taken.add(argument)
    unserved: dict[Shape, deque[int]] = defaultdict(deque)
    for result, shape in enumerate(shapes):
        if result not in found:
            unserved[shape].append(result)
    for argument in [leaf for donor in module.donors for leaf in argument_leaves(*donor)]:
        if argument not in taken and (results := unserved[entry.parameters[argument].shape.without_layout()]):
            found[results.popleft()] = argument
            taken.add(argument)
    return found


@dataclass(eq=False, slots=True)
class Chain:
    """Values that are updates of one another, oldest first, and so have one place in memory."""

    values: list[HloValue]

    @property
    def head(self) -> HloValue:
        return self.values[0]

    @property
    def tail(self) -> HloValue:
        return self.values[-1]


class Liveness(Dataflow):
    """Times are positions in the schedule. Parameters are there before time 0, and results are needed at `end`."""

    def __init__(self, computation: Computation, callees: Mapping[Computation, Liveness]) -> None:
        super().__init__(computation, callees)
        self._callees = callees
        self._known_places: dict[Instruction, dict[HloValue, list[tuple[int, int]]]] = {}
        self.end = len(self.order)
        self.time = {instr: time for time, instr in enumerate(self.order)}
        self.time.update(dict.fromkeys(computation.parameters, -1))
        self.last_use = {value: self.time[next(reversed(value.readers), value.instr)] for value in self.values()}
        self.last_use.update(dict.fromkeys(self.results, self.end))
        self.chain: dict[HloValue, Chain] = {}
        for instr, values in self.defined.items():
            updated = {update.new: self.chain[update.old] for update in self.updates.get(instr, ())}
            for value in values:
                self.chain[value] = updated.get(value) or Chain([])
                self.chain[value].values.append(value)

    def may_follow(self, earlier: Chain, later: Chain) -> bool:
        """Whether `later` can be written to the memory of `earlier` without spoiling anything that is still needed."""
        old, new = earlier.tail, later.head
        if old.nbytes != new.nbytes or not new.is_computed or old.instr is new.instr:
            return False
        last_use, written = self.last_use[old], self.time[new.instr]
        return last_use < written or (last_use == written and self._may_overwrite(new.instr, new.leaf, old))

    def _may_overwrite(self, instr: Instruction, leaf: int, old: HloValue) -> bool:
        """Whether an instruction can write one leaf of its result over a value that it reads."""
        op = instr.op
        if isinstance(op, ops.Fusion):
            return all(may_overwrite(instr, leaf, number) for number, _ in self._places(instr)[old])
        if isinstance(op, ops.Conditional):
            reads = [(self._callees[op.branch_computations[n - 1]], at) for n, at in self._places(instr)[old] if n]
            return all(x.may_follow(x.chain[x.parameters[at]], x.chain[x.results[leaf]]) for x, at in reads)
        return isinstance(op, ops.Copy) and self.held[instr.operands[0]] == (old,)  # a copy onto itself is skipped

    def _places(self, instr: Instruction) -> Mapping[HloValue, list[tuple[int, int]]]:
        """Where an instruction reads each value: the operand's number, and the array leaf of that."""
        if instr not in self._known_places:
            places = self._known_places[instr] = defaultdict(list)
            for number, operand in enumerate(instr.operands):
                for leaf, value in enumerate(self.held[operand]):
                    places[value].append((number, leaf))
        return self._known_places[instr]
