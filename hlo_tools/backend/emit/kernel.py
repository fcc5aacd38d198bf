"""A kernel: the code for one fusion, and the memory that its caller must provide."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Function, Value
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir.sizes import round_up
from hlo_tools.runtime.program import ALIGNMENT

OnRoutine = Callable[[str, Callable[[], Function]], None]  # it takes an item of `Kernel.routines`


@dataclass(frozen=True)
class Phase:
    """`function(buffers, task, scratch)` is called for each task below `tasks`, on any threads, in any order.

    `buffers` points to the addresses of the fusion's operands, then of its results' leaves, then of the workspace,
    then of the kernel's constants if it has any.
    `scratch` belongs to the calling thread.
    """

    function: Function
    tasks: int

    @property
    def extent(self) -> str:
        return f"{self.tasks} task{'s' * (self.tasks != 1)}"


@dataclass
class Kernel:
    """Phases run one after another. Workspace and scratch are aligned to ALIGNMENT, and are not initialised."""

    target: Target
    operand_count: int
    result_count: int
    phases: list[Phase] = field(default_factory=list)
    workspace_bytes: int = 0  # shared by all tasks, and kept from one phase to the next
    scratch_bytes: int = 0  # for each thread
    # Shape-generic functions that phases call by name. Each is built and compiled once in a process.
    routines: dict[str, Callable[[], Function]] = field(default_factory=dict)
    constants: dict[bytes, int] = field(default_factory=dict)  # each with its offset in `constant_bytes`
    on_routine: OnRoutine | None = None  # lets routines be compiled while the phases are still being emitted

    @property
    def constant_bytes(self) -> bytes:
        return b"".join(part for data in self.constants for part in (data, bytes(-len(data) % ALIGNMENT)))

    def add_routine(self, name: str, build: Callable[[], Function]) -> None:
        self.routines[name] = build
        if self.on_routine:
            self.on_routine(name, build)

    def reserve_workspace(self, nbytes: int) -> int:
        """The offset of that many new bytes."""
        offset = self.workspace_bytes
        self.workspace_bytes += round_up(nbytes, ALIGNMENT)
        return offset


class NamedKernel(NamedTuple):
    """A kernel of a module, with the schedule that it was emitted by."""

    name: str
    kernel: Kernel
    schedule: Schedule

    @property
    def phases(self) -> list[tuple[str, Phase]]:
        """Each under the name of its function."""
        return [(f"{self.name}_phase{number}", phase) for number, phase in enumerate(self.kernel.phases)]


class PhaseBuilder(LoopBuilder):
    """Builds the function of one phase."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.target, (PTR, I64, PTR))
        self.kernel = kernel
        self._addresses, self.task, self._scratch = self.parameters
        self._scratch_bytes = 0

    def operand(self, number: int) -> Value:
        return self.buffer_at(number)

    def buffer_at(self, number: int | Value) -> Value:
        """On a CPU, the number may be known only at run time."""
        return self.load(self.offset(self._addresses, number, PTR), PTR, invariant=True)

    def result(self, number: int) -> Value:
        return self.operand(self.kernel.operand_count + number)

    def workspace(self, offset: int) -> Value:
        return self.offset(self.result(self.kernel.result_count), offset)

    def kernel_constant(self, data: bytes) -> Value:
        """The address of constant data that may be large. Unlike a `table`, it does not go through LLVM."""
        constants = self.kernel.constants
        offset = constants.setdefault(data, sum(round_up(len(x), ALIGNMENT) for x in constants))
        return self.offset(self.result(self.kernel.result_count + 1), offset)

    def scratch(self, nbytes: int) -> Value:
        """The address of that many new bytes, private to this thread."""
        offset = self._scratch_bytes
        self._scratch_bytes += round_up(nbytes, ALIGNMENT)
        return self.offset(self._scratch, offset)

    def memo(self) -> Value:
        """The address of an I64 that is 0 at a thread's first task of the phase, and lasts from one task to the next.

        It says what the thread's scratch memory still holds. On a CPU, a phase may begin by asking for it.
        """
        assert not self._scratch_bytes
        word = self.scratch(8)
        with self.when(self.compare("eq", self.task, 0)):  # the thread pool clears it for any other first task
            self.store(word, self.index(0))
        return word

    @contextmanager
    def reused_scratch(self) -> Iterator[None]:
        """The scratch memory that is taken inside is free again afterwards."""
        before = self._scratch_bytes
        yield
        self.kernel.scratch_bytes = max(self.kernel.scratch_bytes, self._scratch_bytes)
        self._scratch_bytes = before

    def add_phase(self, tasks: int) -> None:
        """Finish the function and append it to the kernel."""
        self.kernel.phases.append(Phase(self.finish(), tasks))
        self.kernel.scratch_bytes = max(self.kernel.scratch_bytes, self._scratch_bytes)
