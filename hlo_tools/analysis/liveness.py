"""The live range of each value of a scheduled computation, and so which values may share a buffer."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from hlo_tools.analysis.dataflow import Dataflow, HloValue
from hlo_tools.analysis.fusions import may_overwrite
from hlo_tools.analysis.leaves import arrays_at
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module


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
    wished += [
        (result, argument)
        for donor in module.donors
        for argument in argument_leaves(*donor)
        for result in range(len(shapes))
    ]
    found: dict[int, int] = {}
    taken: set[int] = set()
    for result, argument in wished:
        is_free = result not in found and argument not in taken
        if is_free and shapes[result] is entry.parameters[argument].shape.without_layout():
            found[result] = argument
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
            return all(may_overwrite(instr, leaf, i) for i, x in enumerate(instr.operands) if old in self.held[x])
        if isinstance(op, ops.Conditional):
            branches = [self._callees[branch] for branch in op.branch_computations]
            return all(
                branch.may_follow(branch.chain[parameter], branch.chain[branch.results[leaf]])
                for branch, operand in zip(branches, instr.operands[1:], strict=True)
                for parameter, value in zip(branch.parameters, self.held[operand], strict=True)
                if value is old
            )
        return isinstance(op, ops.Copy) and self.inputs(instr) == [old]  # a copy onto itself is skipped
