"""The processes of a job that `mpiexec` started, and the transport between their devices.

MPI's own reductions promise no order, so only payloads travel, and the devices reduce them as they do in one process.
"""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed.transport import BlockedDevice, Message, Transport, deadlock

_Value = TypeVar("_Value")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_SPIN_SECONDS, _MAX_SLEEP_SECONDS = 2e-4, 2e-3
_FLUSH_SECONDS = 0.2  # on an abort, a launcher drops the output that it has not passed on yet


class ProcessGroup:
    """The processes that share a module's devices. The base class is one process alone, which reaches no others."""

    def __init__(self, task: int = 0, tasks: int = 1) -> None:
        self.task, self.tasks = task, tasks
        self.is_lead = True  # whether this task prints what all tasks have in common

    def devices_of(self, task: int, devices: int) -> range:
        """Consecutive ids stay in one task, since they exchange the most."""
        return range(task * devices // self.tasks, (task + 1) * devices // self.tasks)

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        """What task 0 makes, in every task."""
        return make()

    def gather(self, value: _Value) -> list[_Value]:
        """The value of each task. No task returns before all have called."""
        return [value]

    def transport(self, devices: int) -> Transport | None:
        """For one run."""
        return None

    def abort(self, status: int) -> None:
        """End all tasks, if there are others: they would wait for this one for ever."""


def join(environment: Mapping[str, str] = os.environ) -> ProcessGroup:
    """The job of this process. MPI is loaded only if a launcher has set its environment variables."""
    announced = next((environment[name] for name in _SIZE_VARIABLES if name in environment), None)
    if announced == "1" or not (announced or any(name in environment for name in _RANK_VARIABLES)):
        return ProcessGroup()
    try:
        job = _MpiProcessGroup()
    except (ImportError, RuntimeError) as error:  # the second is for a missing library
        reason = str(error).partition("\n")[0]
        hint = "pip install 'hlo_tools[mpi]', and mpich too if the machine has no MPI"
        raise HloError(f"this process is part of an MPI job, but MPI cannot be loaded: {reason}", hint=hint) from None
    if announced not in (None, str(job.tasks)):
        hint = "start the job with the mpiexec of the MPI library that mpi4py loads"
        raise HloError(f"the launcher started {announced} processes, but MPI sees {job.tasks}", hint=hint)
    return job


class _MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        self._world: Any = pkl5.Intracomm(MPI.COMM_WORLD)  # sends arrays without copying them, and those over 2 GiB
        super().__init__(self._world.Get_rank(), self._world.Get_size())
        self.is_lead = self.task == 0
        _exit_when_told_to_quit()

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        value: _Value = self._world.bcast(None if self.task else make())
        return value

    def gather(self, value: _Value) -> list[_Value]:
        _poll(self._world.Ibarrier().Test)  # MPI's own waiting would take a core from the tasks that still work
        return list(self._world.allgather(value))

    def transport(self, devices: int) -> Transport:
        owners = [task for task in range(self.tasks) for _ in self.devices_of(task, devices)]
        return _MpiTransport(self, self._world, owners)

    def abort(self, status: int) -> None:
        time.sleep(_FLUSH_SECONDS)
        self._world.Abort(status)
        os._exit(status)  # under some launchers Abort only asks, and returns


class _MpiTransport:
    """A run is over, finished or deadlocked, when every task is blocked and no message is on its way.

    Blocked tasks find that out by adding up how many messages they have sent and received. One such sum proves
    nothing, since a task may wake after it was counted; two in a row with the same totals do (Mattern's four counters).
    """

    def __init__(self, job: ProcessGroup, world: Any, owners: Sequence[int]) -> None:
        self._job, self._world, self._owners = job, world, owners
        self._sending: list[Any] = []
        self._inbox: list[Message] = []
        self._sent = self._received = 0
        self._summing: Any = None
        self._totals = np.zeros(2, np.int64)
        self._last_totals: list[int] = []

    def send(self, message: Message) -> None:
        by_task: dict[int, dict[int, Any]] = {}
        packed: dict[int, list[_RawArray]] = {}
        for target, payload in message.payloads.items():
            if id(payload) not in packed:
                packed[id(payload)] = list(map(_RawArray, payload))
            by_task.setdefault(self._owners[target], {})[target] = packed[id(payload)]
        for task, payloads in by_task.items():  # a payload that several targets share travels once
            self._sending.append(self._world.isend(message._replace(payloads=payloads), task))
        self._sent += len(by_task)

    def receive(self, waits: Sequence[BlockedDevice]) -> Sequence[Message]:
        _poll(lambda: (self._fetch() and bool(waits)) or self._is_over())
        messages, self._inbox = self._inbox, []
        if not (messages and waits):
            for request in self._sending:
                request.wait()
            if stuck := [wait for some in self._job.gather(waits) for wait in some]:
                raise deadlock(stuck)
        return messages

    def _fetch(self) -> bool:
        """Whether there is a message to hand out."""
        while (message := self._world.improbe()) is not None:
            self._inbox.append(message.recv())
            self._received += 1
        self._sending = [request for request in self._sending if not request.test()[0]]
        return bool(self._inbox)

    def _is_over(self) -> bool:
        from mpi4py import MPI

        if self._summing is None:
            self._totals[:] = self._sent, self._received
            self._summing = self._world.Iallreduce(MPI.IN_PLACE, self._totals)
        if not self._summing.Test():
            return False
        before, self._last_totals, self._summing = self._last_totals, self._totals.tolist(), None
        sent, received = self._last_totals
        return sent == received and self._last_totals == before


class _RawArray:
    """Unpickles as the array. MPI sends plain bytes from where they are, while NumPy copies bf16 into the pickle."""

    def __init__(self, x: Array) -> None:
        self._parts = x.ravel().view(np.uint8), x.dtype, x.shape

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, self._parts


def _from_bytes(content: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return content.view(dtype).reshape(shape)


def _exit_when_told_to_quit() -> None:
    """When a task dies, gforker sends the others SIGINT and then SIGQUIT, and reports 0 if all of them end by signals.

    C's `_exit` as the handler gives the signal's number, 3, as the status, even while Python cannot run.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGQUIT, libc._exit)


def _poll(is_ready: Callable[[], bool]) -> None:
    """Spin at first, and then sleep for a small part of the time that has passed."""
    start = time.perf_counter()
    while not is_ready():
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 8, _MAX_SLEEP_SECONDS))
