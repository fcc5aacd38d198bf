"""Flattening an optimised module's control flow into a list of steps, and the table of slots that the steps use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from hlo_tools.analysis.liveness import Liveness
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.backend.buffers.assignment import Buffer, BufferAssignment, BufferKind
from hlo_tools.backend.emit.kernel import NamedKernel
from hlo_tools.backend.interface import MergedLaunch
from hlo_tools.backend.target import CACHE_LINE_BYTES
from hlo_tools.backend.tight_loops import TightLoop
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.sizes import ceil_div, round_up
from hlo_tools.ir.types import PRED
from hlo_tools.runtime.program import COPY, FINISHED, LAP, Action, HostCall, Slot, Space, Step

_LEAST_COPY_TASK_BYTES, _MOST_COPY_TASK_BYTES = 1 << 14, 1 << 18
_MOST_TRIPS = 1 << 62  # a step's fields are signed words
_SPACES = {BufferKind.TEMPORARY: Space.ARENA, BufferKind.ARGUMENT: Space.ARGUMENT, BufferKind.RESULT: Space.RESULT}


class StepTable:
    """With `profiled`, each operation is followed by a step that reads the clock."""

    def __init__(
        self,
        entry: Computation,
        buffers: BufferAssignment,
        kernels: Mapping[Instruction, NamedKernel],
        tight_loops: Mapping[Instruction, TightLoop],
        merged: Iterable[MergedLaunch],
        *,
        profiled: bool,
    ) -> None:
        self.steps: list[Step] = []
        self.slots: list[Slot] = []
        self.slot_bytes: list[int] = []
        self.written_slots: list[int] = []
        self.host_calls: list[HostCall] = []
        self.timed: list[str] = []
        self._buffers, self._kernels, self._tight_loops, self._profiled = buffers, kernels, tight_loops, profiled
        self._merged = {member: launch for launch in merged for member in launch.members}
        self._constants: dict[Buffer, int] = {}
        self._nanoseconds = 0  # a rough time for all the steps so far
        self._lap()
        # Each generator adds the steps of a computation, and yields a callee where its steps belong.
        stack = [self._computation(entry)]
        while stack:
            if (callee := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(self._computation(callee))
        self._add(Action.RETURN, target=FINISHED)
        self.constants = [buffer.constant for buffer in self._constants]

    def _computation(self, computation: Computation) -> Iterator[Computation]:
        live = self._buffers.liveness[computation]
        for instr in live.order:
            if instr in self._tight_loops:
                unit, buffers, is_resumable = self._tight_loops[instr]
                if is_resumable:
                    self._resumable_loop(unit.name, buffers)
                else:
                    self._pausing_loop(instr, unit.name, buffers)
                self._lap(instr)
            elif instr in self._merged:
                self._merged_launch(instr, self._merged[instr])
            elif isinstance(instr.op, ops.While):
                yield from self._loop(instr)
            elif isinstance(instr.op, ops.Conditional):
                yield from self._conditional(instr, self._buffers.of(live.held[instr.operands[0]]))
            elif isinstance(instr.op, ops.Bitcast):
                _check_bitcast(instr)
            elif not instr.op.traits & Trait.NO_WORK:
                before = len(self.steps)
                self._operation(live, instr)
                if len(self.steps) > before:
                    self._lap(instr)

    def _operation(self, live: Liveness, instr: Instruction) -> None:
        inputs, outputs = self._buffers.of(live.inputs(instr)), self._buffers.of(live.held[instr])
        self._nanoseconds += 8 + sum(buffer.nbytes for buffer in (*inputs, *outputs)) // 16
        if isinstance(instr.op, ops.Fusion):
            slot = self._slots([*inputs, *outputs, self._buffers.workspaces.get(instr, 0)])
            self.written_slots += range(slot + len(inputs), len(self.slots))
            if constants := self._buffers.kernel_constants.get(instr):
                self._slots([constants])
            for name, phase in self._kernels[instr].phases:
                self._launch(slot, name, phase.tasks)
        elif isinstance(instr.op, ops.Copy):
            for source, to in zip(inputs, outputs, strict=True):
                if source is not to:
                    piece = self._copy_task_bytes(instr.operands[0], to.nbytes)
                    slot = self._slots([source, to, to.nbytes, piece])
                    self.written_slots.append(slot + 1)
                    self._launch(slot, COPY, ceil_div(to.nbytes, piece))
        else:
            self.host_calls.append(HostCall(instr, self._slots([*inputs, *outputs])))
            self._add(Action.RETURN, target=len(self.host_calls))

    def _copy_task_bytes(self, operand: Instruction, nbytes: int) -> int:
        """It is divided like the kernel that wrote it, so that each core copies what its own cache holds."""
        producer = operand.operands[0] if isinstance(operand.op, ops.GetTupleElement) else operand
        phases = self._kernels[producer].phases if producer in self._kernels else ()
        tasks = max((phase.tasks for _, phase in phases), default=1)
        piece = round_up(ceil_div(nbytes, max(tasks, 1)), CACHE_LINE_BYTES)
        return min(max(piece, _LEAST_COPY_TASK_BYTES), _MOST_COPY_TASK_BYTES)

    def _lap(self, *instrs: Instruction) -> None:
        """Charge the time since the last lap to the instructions of one launch, or to nothing."""
        if self._profiled:
            self.timed += [" ".join(instr.name for instr in instrs)] if instrs else []
            self._add(Action.CALL, len(self.slots), LAP)
            self.slots += [Slot(Space.STOPWATCH, 0), Slot(Space.NUMBER, len(self.timed))]
            self.slot_bytes += [0, 0]

    def _launch(self, slot: int, function: str, tasks: int) -> None:
        if tasks:
            self._add(Action.CALL if tasks == 1 else Action.LAUNCH, slot, function, tasks)

    def _loop(self, instr: Instruction[ops.While]) -> Iterator[Computation]:
        op, top, before, host_calls = instr.op, len(self.steps), self._nanoseconds, len(self.host_calls)
        yield op.condition
        leave = self._test(op)
        if len(self.host_calls) == host_calls and (trips := trip_count(instr)) is not None and trips < _MOST_TRIPS:
            self.steps[leave] = self.steps[leave]._replace(amount=trips + 1)
        yield op.body
        self._add(Action.JUMP, target=top, amount=min(8 + self._nanoseconds - before, 1 << 32))
        self._patch_jump(leave)

    def _merged_launch(self, instr: Instruction, launch: MergedLaunch) -> None:
        if instr is not launch.members[0]:
            return
        self.written_slots += [slot for slot, x in enumerate(launch.buffers, len(self.slots)) if x in launch.written]
        if launch.may_pause:
            self._pausing_loop(instr, launch.unit.name, launch.buffers)
        else:
            self._launch(self._slots(launch.buffers), launch.unit.name, launch.unit.phase.tasks)
        self._lap(*launch.members)

    def _pausing_loop(self, instr: Instruction[ops.While], function: str, buffers: Sequence[Buffer]) -> None:
        """Its function returns now and then before the loop has ended, so that the caller can look for a signal."""
        top = len(self.steps)
        self._launch(self._slots(buffers), function, 1)
        leave = self._test(instr.op)
        self._add(Action.JUMP, target=top, amount=1 << 32)
        self._patch_jump(leave)
        self._nanoseconds += 1 << 14  # a guess, for the estimate of an enclosing loop

    def _resumable_loop(self, function: str, buffers: Sequence[Buffer]) -> None:
        """Its first buffer says whether it has paused. The number after its buffers tells it to go on from there."""
        self._launch(slot := self._slots([*buffers, 0]), function, 1)
        leave = self._add(Action.BRANCH, slot)
        self._launch(self._slots([*buffers, 1]), function, 1)
        self._add(Action.JUMP, target=leave, amount=1 << 32)
        self._patch_jump(leave)
        self._nanoseconds += 1 << 14

    def _test(self, op: ops.While) -> int:
        return self._add(Action.BRANCH, self._slots(self._buffers.of(self._buffers.liveness[op.condition].results)))

    def _conditional(self, instr: Instruction[ops.Conditional], selector: list[Buffer]) -> Iterator[Computation]:
        branches, slot = instr.op.branch_computations, self._slots(selector)
        if instr.operands[0].array.type is PRED:
            entrances = [None, self._add(Action.BRANCH, slot)]
        else:
            self._add(Action.SWITCH, slot, amount=len(branches) - 1)
            entrances = [self._add(Action.JUMP) for _ in branches]
        exits = []
        for entrance, branch in zip(entrances, branches, strict=True):
            if entrance is not None:
                self._patch_jump(entrance)
            yield branch
            exits.append(self._add(Action.JUMP))
        for jump in exits:
            self._patch_jump(jump)

    def _slots(self, entries: Sequence[Buffer | int]) -> int:
        """Add a slot for each buffer or number, and give the first."""
        first = len(self.slots)
        self.slots += map(self._slot, entries)
        self.slot_bytes += [0 if isinstance(entry, int) else entry.nbytes for entry in entries]
        return first

    def _slot(self, entry: Buffer | int) -> Slot:
        if isinstance(entry, int):
            return Slot(Space.NUMBER, entry)
        if entry.kind is BufferKind.CONSTANT:
            return Slot(Space.CONSTANT, self._constants.setdefault(entry, len(self._constants)))
        return Slot(_SPACES[entry.kind], entry.position)

    def _add(self, action: Action, slot: int = 0, target: int | str = 0, amount: int = 0) -> int:
        self.steps.append(Step(action, slot, target, amount))
        return len(self.steps) - 1

    def _patch_jump(self, jump: int) -> None:
        """Point a forward jump or branch at the next step."""
        self.steps[jump] = self.steps[jump]._replace(target=len(self.steps))


def _check_bitcast(instr: Instruction) -> None:
    """Its result is its operand's buffer. Arrays here are never tiled or packed, so their sizes may not agree."""
    source, result = instr.operands[0].shape, instr.shape
    if source.nbytes != result.nbytes:
        problem = f"it reads the padding that {source} or {result} has on its device"
        raise UnsupportedError(f"bitcast %{instr.name}: {problem}", place=instr.place)
