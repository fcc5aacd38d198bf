"""Deciding which consecutive operations share a launch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from hlo_tools.backend.buffers.assignment import Buffer
from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.kernel import BLOCK_SIZE
from hlo_tools.backend.gpu.merging.operations import MAX_BUFFERS, MAX_STATEMENTS, Footprint, Operation, Operations
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation

_MAX_JOINED_THREADS = 2 * BLOCK_SIZE  # of the chains that stop running side by side when an operation needs them all


@dataclass(eq=False)
class Chain:
    """Operations that run one after another in one block, or else a single part with blocks of its own."""

    operations: list[Operation]
    footprint: Footprint

    @property
    def is_one_block(self) -> bool:
        first, *others = self.operations
        return bool(others) or first.is_control_flow or len(first.parts) != 1

    @property
    def threads(self) -> float:
        """A measure of its time: the threads of all the parts that it runs."""
        return sum(x.executed * max((part.threads for part in x.parts), default=0) for x in self.operations)


@dataclass(eq=False)
class Group:
    """One launch. No chain touches memory that another writes."""

    members: list[Operation] = field(default_factory=list)
    chains: list[Chain] = field(default_factory=list)
    buffers: dict[Buffer, None] = field(default_factory=dict)
    block_sizes: set[int] = field(default_factory=lambda: set(range(WARP, BLOCK_SIZE + 1, WARP)))
    statements: int = 0

    @property
    def saves_a_launch(self) -> bool:
        return sum(len(x.parts) + 2 * x.is_control_flow for x in self.members) > 1

    @property
    def block_size(self) -> int:
        """No larger than a chain can use, since each barrier waits for every warp."""
        wanted = max(sum(part.threads for x in chain.operations for part in x.parts) for chain in self.chains)
        return min((n for n in self.block_sizes if n >= wanted), default=max(self.block_sizes))

    def key(self) -> Hashable:
        """Equal for groups whose launches are."""
        numbers = {buffer: number for number, buffer in enumerate(self.buffers)}

        def of(operation: Operation) -> Hashable:
            if operation.is_control_flow:
                return operation
            return tuple((id(part.launch), tuple(x and numbers[x] for x in part.arguments)) for part in operation.parts)

        # The buffers do not show a result that lies where an argument does, and such a pair needs a barrier.
        memories = len({x for chain in self.chains for x in chain.footprint.reads | chain.footprint.writes})
        chains = tuple(tuple(map(of, chain.operations)) for chain in self.chains)
        return chains if memories == len(self.buffers) else self

    def take(self, operation: Operation) -> bool:
        """Add it after the chains that it depends on, if that is possible and worth while."""
        needed = [chain for chain in self.chains if chain.footprint.conflicts_with(operation.footprint)]
        earlier = {x for chain in needed for x in chain.operations}
        joined = Chain([*(x for x in self.members if x in earlier), operation], Footprint())
        # Those of a chain that is already in one block have been checked.
        moved = [operation, *(chain.operations[0] for chain in needed if not chain.is_one_block)]
        sizes = self.block_sizes.intersection(*(x.block_sizes(in_one_block=joined.is_one_block) for x in moved))
        if not (sizes and self._has_room_for(operation)):
            return False
        if joined.is_one_block and not all(x.fits_one_block for x in moved):
            return False
        if len(needed) > 1 and sum(sorted(chain.threads for chain in needed)[:-1]) > _MAX_JOINED_THREADS:
            return False
        for footprint in (operation.footprint, *(chain.footprint for chain in needed)):
            joined.footprint.add(footprint)
        self.chains = [*(chain for chain in self.chains if chain not in needed), joined]
        self.members.append(operation)
        self.buffers |= operation.buffers
        self.block_sizes, self.statements = sizes, self.statements + operation.statements
        return True

    def _has_room_for(self, operation: Operation) -> bool:
        """A loop that may pause is launched again, so it must be alone."""
        if self.members and (operation.may_pause or self.members[0].may_pause):
            return False
        buffers = len(self.buffers) + sum(x not in self.buffers for x in operation.buffers)
        return buffers <= MAX_BUFFERS and self.statements + operation.statements <= MAX_STATEMENTS


def find_groups(entry: Computation, operations: Operations) -> Iterator[Group]:
    """Greedily, in the order of each computation's schedule."""
    work = [entry]
    while work:
        groups = [Group()]
        for instr in operations.working(work.pop()):
            operation = operations.get(instr)
            if operation and groups[-1].take(operation):
                continue
            groups.append(Group())
            if not (operation and groups[-1].take(operation)) and isinstance(instr.op, ops.While | ops.Conditional):
                work += instr.op.callees
        yield from (group for group in groups if group.saves_a_launch)
