"""Buffer assignment: a buffer for every value of a module, after instruction scheduling and copy insertion."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hlo_tools.analysis.dataflow import HloValue
from hlo_tools.analysis.liveness import Chain, ComputationRole, Liveness, donations, roles
from hlo_tools.backend.buffers.arena import LiveRange, pack
from hlo_tools.errors import InternalError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array

_MOST_TRIED_INPUTS = 32  # for each result, since a conditional may have thousands of both


class BufferKind(enum.Enum):
    ARGUMENT = "argument"
    RESULT = "result"
    CONSTANT = "constant"
    TEMPORARY = "temporary"


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that holds its values one after another. A temporary with no values is a kernel's workspace."""

    kind: BufferKind
    nbytes: int
    position: int = 0  # the number of an argument or result, or the offset of a temporary in the arena
    values: list[HloValue] = field(default_factory=list)
    data: bytes = b""  # of a kernel's own constants, which are no value

    @property
    def constant(self) -> Array:
        if self.data:
            return np.frombuffer(self.data, np.uint8)
        value = self.values[0]
        literal = value.instr.op.literal
        for position in [index for index, x in literal.shape.leaves() if x.is_array][value.leaf]:
            literal = literal.data[position]
        elements: Array = literal.elements()
        return elements


class BufferAssignment:
    """`workspace_bytes` says which instructions need memory of their own while they run."""

    def __init__(self, module: Module, workspace_bytes: Mapping[Instruction, int], alignment: int) -> None:
        self.buffers: dict[HloValue, Buffer] = {}
        self.liveness: dict[Computation, Liveness] = {}
        role_of = roles(module)
        for computation in role_of:
            self.liveness[computation] = Liveness(computation, self.liveness)
        entry = self.liveness[module.entry]
        self.arguments = [Buffer(BufferKind.ARGUMENT, value.nbytes, i) for i, value in enumerate(entry.parameters)]
        self.results = [Buffer(BufferKind.RESULT, value.nbytes, i) for i, value in enumerate(entry.results)]
        # The results that are still right if they are given the memory of an argument, and that argument.
        self.donations = {
            result: argument
            for result, argument in donations(module, entry).items()
            if entry.may_follow(entry.chain[entry.parameters[argument]], entry.chain[entry.results[result]])
        }
        self._interfaces = {module.entry: (self.arguments, self.results)}
        for computation in reversed(role_of):
            self._assign(self.liveness[computation], role_of[computation])
        self.workspaces = {instr: Buffer(BufferKind.TEMPORARY, n) for instr, n in workspace_bytes.items() if n}
        self.kernel_constants: dict[Instruction, Buffer] = {}
        self.spans, self._alignment = _spans(self.liveness), alignment
        self._pack()

    def add_kernel_constants(self, constants: Mapping[Instruction, bytes]) -> None:
        """Equal ones share a buffer."""
        buffers = {data: Buffer(BufferKind.CONSTANT, len(data), data=data) for data in constants.values()}
        self.kernel_constants |= {fusion: buffers[data] for fusion, data in constants.items()}

    def run_together(self, groups: Sequence[Sequence[Instruction]]) -> None:
        """The instructions of each group may run at the same time, so their temporaries must not overlap."""
        for group in groups:
            whole = min(self.spans[x][0] for x in group), max(self.spans[x][1] for x in group)
            self.spans |= dict.fromkeys(group, whole)
        if groups:
            self._pack()

    def _pack(self) -> None:
        self.lifetimes = self._lifetimes()
        ranges = [LiveRange(buffer.nbytes, first, last) for buffer, (first, last) in self.lifetimes.items()]
        offsets, self.arena_bytes = pack(ranges, self._alignment)
        for buffer, offset in zip(self.lifetimes, offsets, strict=True):
            buffer.position = offset

    def of(self, values: Sequence[HloValue]) -> list[Buffer]:
        return [self.buffers[value] for value in values]

    def _assign(self, live: Liveness, role: ComputationRole) -> None:
        parameters, results = self._interfaces[live.computation]
        for value, buffer in zip(live.parameters, parameters, strict=True):
            self._place(live.chain[value], buffer)
        if role is not ComputationRole.CONDITION:
            for value, buffer in zip(live.results, results, strict=True):
                self._place(live.chain[value], buffer)
        # What the memory of a result may hold when the computation starts.
        occupants = {buffer: live.chain[value] for value, buffer in zip(live.parameters, parameters, strict=True)}
        if role is ComputationRole.ENTRY:
            occupants = {results[result]: occupants[parameters[i]] for result, i in self.donations.items()}
        # The caller of a branch has already relied on the time at which each result is first written.
        closed = set(results) if role is ComputationRole.BRANCH else set()
        for instr in reversed(live.defined):
            inputs = _inputs_by_size(live, instr)
            for value in live.defined[instr]:
                chain = live.chain[value]
                if value not in self.buffers:
                    kind = BufferKind.TEMPORARY if chain.head.is_computed else BufferKind.CONSTANT
                    self._place(chain, Buffer(kind, value.nbytes))
                if value is chain.head and (buffer := self.buffers[value]) not in closed:
                    self._share_with_an_input(live, chain, occupants.get(buffer), inputs.get(value.nbytes))
        for instr in live.defined:
            self._bind_callees(live, instr)

    def _share_with_an_input(
        self, live: Liveness, chain: Chain, occupant: Chain | None, candidates: deque[HloValue] | None
    ) -> None:
        """Let an input that dies here live where the output will. It saves memory, and the lines are in the cache."""
        if not candidates:
            return
        for value in itertools.islice(candidates, _MOST_TRIED_INPUTS):
            earlier = live.chain[value]
            is_free = value not in self.buffers
            if is_free and live.may_follow(earlier, chain) and (not occupant or live.may_follow(occupant, earlier)):
                self._place(earlier, self.buffers[chain.head])
                candidates.remove(value)
                return
        if len(candidates) > _MOST_TRIED_INPUTS:
            candidates.rotate(-1)  # results tend to come in the order of the inputs that they replace

    def _place(self, chain: Chain, buffer: Buffer) -> None:
        if chain.head not in self.buffers:
            self.buffers.update(dict.fromkeys(chain.values, buffer))
            buffer.values += chain.values
        elif self.buffers[chain.head] is not buffer:
            raise InternalError(f"{chain.head} is needed in two places: copy-insertion has not run")

    def _bind_callees(self, live: Liveness, instr: Instruction) -> None:
        if isinstance(instr.op, ops.While):
            state = self.of(live.held[instr])
            self._interfaces |= dict.fromkeys(instr.op.callees, (state, state))
        elif isinstance(instr.op, ops.Conditional):
            for branch, operand in zip(instr.op.branch_computations, instr.operands[1:], strict=True):
                self._interfaces[branch] = self.of(live.held[operand]), self.of(live.held[instr])

    def _lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and last time at which each temporary is in use, on one clock for the whole module."""
        spans = self.spans
        found = {buffer: spans[instr] for instr, buffer in self.workspaces.items()}
        for live in self.liveness.values():
            for value in live.values():
                if (buffer := self.buffers[value]).kind is BufferKind.TEMPORARY and value.is_computed:
                    first, last = spans[value.instr][0], spans[live.order[min(live.last_use[value], live.end - 1)]][1]
                    known = found.get(buffer, (first, last))
                    found[buffer] = min(known[0], first), max(known[1], last)
        return found


def _inputs_by_size(live: Liveness, instr: Instruction) -> dict[int, deque[HloValue]]:
    """Those that are computed here, and so may move."""
    found: dict[int, deque[HloValue]] = defaultdict(deque)
    for value in dict.fromkeys(live.inputs(instr)):
        if live.chain[value].head.is_computed:
            found[value.nbytes].append(value)
    return found


def _spans(liveness: Mapping[Computation, Liveness]) -> dict[Instruction, tuple[int, int]]:
    """When each instruction starts and ends. A loop or a conditional spans the instructions of its callees."""
    spans: dict[Instruction, tuple[int, int]] = {}
    stack = [(instr, -1) for instr in reversed([*liveness.values()][-1].order)]
    time = 0
    while stack:
        instr, start = stack.pop()
        if start < 0 and isinstance(instr.op, ops.While | ops.Conditional):
            stack.append((instr, time))
            stack += reversed([(x, -1) for callee in instr.op.callees for x in liveness[callee].order])
        else:
            spans[instr] = (time if start < 0 else start), time
        time += 1
    return spans
