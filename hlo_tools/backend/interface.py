"""What a compilation asks of the code generator for one target."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, Protocol, TypeVar

from hlo_tools.backend.buffers.assignment import Buffer, BufferAssignment
from hlo_tools.backend.emit.kernel import Kernel, NamedKernel, Phase
from hlo_tools.backend.loop_ir.nodes import Function
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.runtime.program import ALIGNMENT, Code

_Code = TypeVar("_Code", covariant=True)


class Unit(NamedTuple):
    """A function that a program's steps call: a phase of a kernel, a tight loop or a merged launch."""

    name: str
    phase: Phase
    users: Sequence[Instruction]
    workspace_bytes: int
    scratch_bytes: int
    routines: Mapping[str, Callable[[], Function]]  # the shape-generic functions that it calls
    inlined: Mapping[str, Function] = {}  # the kernels that LLVM is to inline into a tight loop
    is_last: bool = False  # no more is emitted, so nothing is gained by handing it to another thread

    @property
    def purpose(self) -> str:
        """For a comment: one line of ASCII."""
        users = ", ".join(f"%{ascii(instr.name)[1:-1]}" for instr in self.users)
        return f"{self.phase.extent} for {users}"


class MergedLaunch(NamedTuple):
    """One launch that does the work of consecutive instructions."""

    unit: Unit
    members: Sequence[Instruction]
    buffers: Sequence[Buffer]  # what its function takes
    written: Collection[Buffer]  # it only reads the others
    may_pause: bool  # it is a loop that may return before it has ended, and is then launched again


class Assembler(Protocol[_Code]):
    """Turns loop IR into the code that an executor loads. It may work on other threads while more is emitted."""

    def add(self, unit: Unit) -> None: ...

    def finish(self) -> _Code: ...


class Collector(Generic[Code]):
    """An assembler that does all of its work at the end."""

    def __init__(self, assemble: Callable[[Sequence[Unit]], Code]) -> None:
        self._assemble = assemble
        self._units: list[Unit] = []

    def add(self, unit: Unit) -> None:
        self._units.append(unit)

    def finish(self) -> Code:
        return self._assemble(self._units)


class Backend(abc.ABC, Generic[Code]):
    target: Target
    alignment: int = ALIGNMENT  # of each buffer in the arena
    has_tight_loops: bool = False  # whether a loop of tiny kernels becomes one function
    assembles_early: bool = False  # whether it compiles during emission, so that the smallest kernels should come last
    merges_launches: bool = False  # whether `merge_launches` is called

    @abc.abstractmethod
    def schedule_kinds(self) -> Sequence[type[Schedule]]:
        """All that `choose_schedule` can give."""

    @abc.abstractmethod
    def choose_schedule(self, fusion: Instruction[ops.Fusion]) -> Schedule:
        """How to tile, vectorise and parallelise a fusion. It emits nothing."""

    def alternative_schedules(self, fusion: Instruction[ops.Fusion], best: Schedule) -> Iterable[Schedule]:
        """For an autotuner, which changes single fields by itself: schedules that differ from `best` in several."""
        return ()

    @abc.abstractmethod
    def emit_kernel(self, fusion: Instruction[ops.Fusion], schedule: Schedule) -> Kernel:
        """Apply a schedule. It chooses nothing, and raises ScheduleError if the schedule does not suit the fusion."""

    def merge_launches(
        self, entry: Computation, kernels: Mapping[Instruction, NamedKernel], buffers: BufferAssignment
    ) -> Sequence[MergedLaunch]:
        return ()

    @abc.abstractmethod
    def assembler(self) -> AbstractContextManager[Assembler[Code]]: ...

    def incremental_assembler(self, kept: int) -> Callable[[], AbstractContextManager[Assembler[Code]]]:
        """Like `assembler`, for many programs that have most functions in common. It may keep the code of so many."""
        return self.assembler

    @abc.abstractmethod
    def listing(self, stage: str, units: Sequence[Unit]) -> str:
        """The text of one of its own stages, such as `loops` or `llvm`."""
