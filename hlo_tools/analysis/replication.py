"""Which devices are sure to hold the same bits in a value."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache

from hlo_tools.analysis.devices import grid_of, is_per_device
from hlo_tools.analysis.leaves import leaf_starts, leaves_taken
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.ir.sharded_shapes import leaf_tilings
from hlo_tools.runtime.distributed.groups import device_groups

# Sets of devices that agree, as the number of a label for each device. Numbers, because they are compared often.
_Classes = int
_Leaves = tuple[_Classes, ...]


class Replication:
    """An optimistic dataflow analysis: it assumes that all devices agree, and iterates to a fixed point."""

    def __init__(self, module: Module) -> None:
        self._module, self._is_per_device = module, is_per_device(module)
        self.grid = grid = grid_of(module)
        self._labels: list[tuple[int, ...]] = []
        self._numbers: dict[tuple[int, ...], _Classes] = {}
        self._both = cache(self._meet)
        self._all = self._classes([0] * grid.size)
        self._none = self._classes(range(grid.size))
        self._by_replica = self._classes(id // grid.partitions for id in range(grid.size))
        self._by_partition = self._classes(id % grid.partitions for id in range(grid.size))
        self._found: dict[Instruction, _Leaves] = {}
        self._callers: dict[Computation, list[Instruction]] = {}
        self._solve()

    def agree(self, instr: Instruction, groups: Iterable[Sequence[int]]) -> bool:
        """Whether the members of each group of devices hold the same value."""
        labels = self._labels[self._overall([instr])]
        return all(labels[member] == labels[group[0]] for group in groups for member in group)

    def _solve(self) -> None:
        order = [instr for computation in self._module.computations() for instr in computation.post_order()]
        for instr in order:
            self._found[instr] = (self._all,) * _count(instr.shape)
            for callee in instr.op.callees:
                self._callers.setdefault(callee, []).append(instr)
        work, waiting = order[::-1], set(order)
        while work:
            waiting.remove(instr := work.pop())
            new = tuple(map(self._both, self._found[instr], self._leaves(instr)))
            if new != self._found[instr]:
                self._found[instr] = new
                affected = dict.fromkeys(x for x in self._dependants(instr) if x not in waiting)
                waiting.update(affected)
                work += affected

    def _dependants(self, instr: Instruction) -> Iterator[Instruction]:
        assert instr.parent is not None
        callers = self._callers.get(instr.parent, []) if instr is instr.parent.root else []
        for user in (*instr.users, *callers, *([instr] if isinstance(instr.op, ops.While) else [])):
            yield user
            yield from (parameter for callee in user.op.callees for parameter in callee.parameters)

    def _leaves(self, instr: Instruction) -> _Leaves:
        op, found = instr.op, self._found
        match op:
            case ops.Parameter():
                return self._parameter(instr)
            case ops.Tuple():
                return tuple(leaf for x in instr.operands for leaf in found[x])
            case ops.GetTupleElement():
                return found[instr.operands[0]][leaves_taken(instr)]
            case ops.OptBarrier() | ops.Copy():
                return found[instr.operands[0]]
            case ops.Call() | ops.Fusion():
                return found[op.callees[0].root]
            case ops.While():
                return self._merged([found[instr.operands[0]], found[op.body.root]], op.condition.root)
            case ops.Conditional():
                return self._merged([found[branch.root] for branch in op.callees], instr.operands[0])
        return (self._whole(instr),) * _count(instr.shape)

    def _whole(self, instr: Instruction) -> _Classes:
        op = instr.op
        if isinstance(op, ops.ReplicaId | ops.PartitionId):
            return self._by_replica if isinstance(op, ops.ReplicaId) else self._by_partition
        if isinstance(op, ops.AllReduce | ops.AllGather):
            owners = {id: number for number, group in enumerate(device_groups(op, self.grid)) for id in group}
            return self._classes(owners.get(id, -1 - id) for id in range(self.grid.size))
        is_opaque = op.traits & (Trait.COLLECTIVE | Trait.CONTROL_FLOW) or isinstance(op, ops.CustomCall | ops.Rng)
        if is_opaque or op.has_side_effect:
            return self._none
        return self._overall([*instr.operands, *(callee.root for callee in op.callees)])

    def _parameter(self, parameter: Instruction[ops.Parameter]) -> _Leaves:
        computation = parameter.parent
        assert computation is not None
        if computation is self._module.entry:
            return self._argument(parameter)
        given = [self._found[parameter]]
        for caller in self._callers.get(computation, ()):
            if isinstance(caller.op, ops.While):
                given.append(self._found[caller])
            elif isinstance(caller.op, ops.Call | ops.Fusion):
                given.append(self._found[caller.operands[parameter.op.number]])
            elif isinstance(caller.op, ops.Conditional):
                pairs = zip(caller.op.callees, caller.operands[1:], strict=True)
                given += [self._found[operand] for branch, operand in pairs if branch is computation]
            else:  # such as a reducer, which sees any element
                own = self._none if caller.op.traits & Trait.CONTROL_FLOW else self._overall(caller.operands)
                given.append((own,) * len(given[0]))
        return self._merged(given)

    def _argument(self, parameter: Instruction) -> _Leaves:
        """`parameter_replication` speaks for the replicas, and the sharding for the partitions."""
        count, partitions = _count(parameter.shape), self.grid.partitions
        flags = dict(parameter.extras).get("parameter_replication", "").strip("{}").split(",")
        tilings = (
            leaf_tilings(parameter.sharding, parameter.shape, partitions) if parameter.sharding else (None,) * count
        )
        leaves = []
        for position, tiling in enumerate(tilings):
            is_shared = len(flags) == count and flags[position].strip() == "true"
            places = tiling.used.positions if tiling and tiling.device is None else range(partitions)
            if not self._is_per_device:  # a global array is one value, however it is stored
                places = tiling.manual.positions if tiling else (0,) * partitions
            leaves.append(
                self._classes((is_shared or (replica,), x) for replica in range(self.grid.replicas) for x in places)
            )
        return tuple(leaves)

    def _merged(self, options: Sequence[_Leaves], *choosers: Instruction) -> _Leaves:
        """For a value that is one of the options, where the values of the choosers decide which."""
        leaves = (self._overall(choosers),) * len(options[0])
        for option in options:
            leaves = tuple(map(self._both, leaves, option))
        return leaves

    def _overall(self, instructions: Iterable[Instruction]) -> _Classes:
        classes = self._all
        for instr in instructions:
            for leaf in self._found[instr]:
                classes = self._both(classes, leaf)
        return classes

    def _meet(self, first: _Classes, second: _Classes) -> _Classes:
        return self._classes(zip(self._labels[first], self._labels[second], strict=True))

    def _classes(self, keys: Iterable[Hashable]) -> _Classes:
        """Devices agree if their keys do."""
        seen: dict[Hashable, int] = {}
        labels = tuple(seen.setdefault(key, len(seen)) for key in keys)
        if labels not in self._numbers:
            self._numbers[labels] = len(self._labels)
            self._labels.append(labels)
        return self._numbers[labels]


def _count(shape: Shape) -> int:
    return leaf_starts(shape)[-1] if isinstance(shape, TupleShape) else 1
