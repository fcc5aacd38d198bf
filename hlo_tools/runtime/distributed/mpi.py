"""The processes of a job that `mpiexec` started, and the transport between their devices.

MPI's own reductions promise no order, so only payloads travel, and the devices reduce them as they do in one process.
"""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed import envelopes
from hlo_tools.runtime.distributed.transport import BlockedDevice, Message, Payload, Transport, deadlock

_Value = TypeVar("_Value")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_SPIN_SECONDS, _MAX_SLEEP_SECONDS = 2e-4, 2e-3
_FLUSH_SECONDS = 0.2  # on an abort, a launcher drops the output that it has not passed on yet
_CHUNK_BYTES = 1 << 30  # MPI counts in 32 bits
_MESSAGE, _SHARED, _FAREWELL = range(3)  # MPI's tags


class ProcessGroup:
    """The processes that share a module's devices. The base class is one process alone, which reaches no others."""

    def __init__(self, task: int = 0, tasks: int = 1) -> None:
        self.task, self.tasks = task, tasks
        self.is_lead = True  # whether this task prints what all tasks have in common

    def devices_of(self, task: int, devices: int) -> range:
        """Consecutive ids stay in one task, since they exchange the most."""
        return range(task * devices // self.tasks, (task + 1) * devices // self.tasks)

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        """What task 0 makes, in every task. Only plain data, bytes and arrays can travel, and tuples become lists."""
        return make()

    def gather(self, value: _Value) -> list[_Value]:
        """The value of each task. No task returns before all have called."""
        return [value]

    def transport(self, owners: Sequence[int]) -> Transport | None:
        """For one run, given the task of each device. All those tasks must call it, and no others."""
        return None

    def leave(self) -> None:
        """Tell the other tasks that this one takes part in no more runs. A run that needs it is then an error."""

    def await_departures(self) -> None:
        """Wait until all other tasks have left."""

    def abort(self, status: int) -> None:
        """End all tasks, if there are others: they would wait for this one for ever."""


def is_launched(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether an MPI launcher has started this process."""
    return any(name in environment for name in (*_SIZE_VARIABLES, *_RANK_VARIABLES))


def join(environment: Mapping[str, str] = os.environ) -> ProcessGroup:
    """The job of this process. MPI is loaded only if a launcher has set its environment variables."""
    announced = next((environment[name] for name in _SIZE_VARIABLES if name in environment), None)
    if announced == "1" or not is_launched(environment):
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


class _Channel:
    """Sends values between the processes of a communicator, as envelopes and raw buffers. Each tag keeps its order."""

    def __init__(self, communicator: Any) -> None:
        from mpi4py import MPI

        self.communicator, self._status = communicator, MPI.Status()
        self._sending: list[Any] = []  # each request keeps its buffer alive

    def send(self, value: object, ranks: Iterable[int], tag: int) -> None:
        """It does not wait, so nobody may write to the value's arrays afterwards."""
        envelope, buffers = envelopes.pack(value)
        parts = [envelope, *(chunk for buffer in buffers for chunk in _chunks(buffer))]
        self._sending += [self.communicator.Isend(part, rank, tag) for rank in ranks for part in parts]

    def has_mail(self, tag: int, rank: int | None = None) -> bool:
        """If so, `receive` gives that value."""
        sender = {} if rank is None else {"source": rank}
        return bool(self.communicator.Iprobe(tag=tag, status=self._status, **sender))

    def receive(self) -> Any:
        rank, tag, envelope = self._status.Get_source(), self._status.Get_tag(), bytearray(self._status.Get_count())

        def fill(buffer: Array) -> None:
            for chunk in _chunks(buffer):
                self.communicator.Recv(chunk, rank, tag)

        self.communicator.Recv(envelope, rank, tag)
        return envelopes.unpack(envelope, fill)

    def has_sent_all(self) -> bool:
        self._sending = [request for request in self._sending if not request.Test()]
        return not self._sending

    def share(self, value: object, senders: Sequence[int]) -> list[Any]:
        """The value of each sender, in every process."""
        own, values = self.communicator.Get_rank(), []
        if own in senders:
            self.send(value, (rank for rank in range(self.communicator.Get_size()) if rank != own), _SHARED)
        for rank in senders:
            _poll(lambda: rank == own or self.has_mail(_SHARED, rank))  # noqa: B023
            values.append(value if rank == own else self.receive())
        _poll(self.has_sent_all)
        return values


def _chunks(buffer: Array) -> list[Array]:
    return [buffer[start : start + _CHUNK_BYTES] for start in range(0, len(buffer), _CHUNK_BYTES)]


class _MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        from mpi4py import MPI

        self._world = _Channel(MPI.COMM_WORLD.Dup())  # apart from whatever else the program sends
        super().__init__(self._world.communicator.Get_rank(), self._world.communicator.Get_size())
        self.is_lead = self.task == 0
        self._channels = {tuple(range(self.tasks)): self._world}
        self._departed: set[int] = set()
        _exit_when_told_to_quit()

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        value: _Value = self._world.share(None if self.task else make(), [0])[0]
        return value

    def gather(self, value: _Value) -> list[_Value]:
        return self._world.share(value, range(self.tasks))

    def transport(self, owners: Sequence[int]) -> Transport:
        tasks = tuple(sorted(set(owners)))
        if tasks not in self._channels:
            world = self._world.communicator
            self._channels[tasks] = _Channel(world.Create_group(world.Get_group().Incl(tasks)))
        ranks = {task: rank for rank, task in enumerate(tasks)}
        return _MpiTransport(self._channels[tasks], [ranks[task] for task in owners], lambda: self._expect(tasks))

    def leave(self) -> None:
        if self.task not in self._departed:
            self._departed.add(self.task)
            self._world.send(self.task, (task for task in range(self.tasks) if task != self.task), _FAREWELL)

    def await_departures(self) -> None:
        _poll(lambda: self._note_departures() == self.tasks and self._world.has_sent_all())

    def abort(self, status: int) -> None:
        time.sleep(_FLUSH_SECONDS)
        self._world.communicator.Abort(status)
        os._exit(status)  # under some launchers Abort only asks, and returns

    def _note_departures(self) -> int:
        while self._world.has_mail(_FAREWELL):
            self._departed.add(self._world.receive())
        return len(self._departed)

    def _expect(self, tasks: Sequence[int]) -> None:
        if self._note_departures() and (gone := self._departed.intersection(tasks)):
            hint = "every process must run each computation that has devices of its own"
            raise HloError(
                f"process {min(gone)} has ended or failed, but this computation needs its devices", hint=hint
            )


class _MpiTransport:
    """A run is over, finished or deadlocked, when every task is blocked and no message is on its way.

    Blocked tasks find that out by adding up how many messages they have sent and received. One such sum proves
    nothing, since a task may wake after it was counted; two in a row with the same totals do (Mattern's four counters).
    """

    def __init__(self, channel: _Channel, ranks: Sequence[int], check_peers: Callable[[], None]) -> None:
        self._channel, self._ranks, self._check_peers = channel, ranks, check_peers
        self._inbox: list[Message] = []
        self._sent = self._received = 0
        self._summing: Any = None
        self._totals = np.zeros(2, np.int64)
        self._last_totals: list[int] = []

    def send(self, message: Message) -> None:
        by_rank: dict[int, dict[int, tuple[list[int], Payload]]] = {}
        for target, payload in message.payloads.items():  # a payload that several targets share travels once
            by_rank.setdefault(self._ranks[target], {}).setdefault(id(payload), ([], payload))[0].append(target)
        for rank, parcels in by_rank.items():
            self._channel.send([message.source, message.name, message.tag, list(parcels.values())], [rank], _MESSAGE)
        self._sent += len(by_rank)

    def receive(self, waits: Sequence[BlockedDevice]) -> Sequence[Message]:
        _poll(lambda: (self._fetch() and bool(waits)) or self._is_over())
        messages, self._inbox = self._inbox, []
        if not (messages and waits):
            everyone = self._channel.share(waits, range(self._channel.communicator.Get_size()))
            if stuck := [BlockedDevice(id, name, tuple(missing)) for some in everyone for id, name, missing in some]:
                raise deadlock(stuck)
        return messages

    def _fetch(self) -> bool:
        """Whether there is a message to hand out."""
        while self._channel.has_mail(_MESSAGE):
            source, name, (key, count), parcels = self._channel.receive()
            payloads = {target: payload for targets, payload in parcels for target in targets}
            self._inbox.append(Message(source, name, (key, count), payloads))
            self._received += 1
        self._channel.has_sent_all()
        return bool(self._inbox)

    def _is_over(self) -> bool:
        from mpi4py import MPI

        if self._summing is None:
            self._totals[:] = self._sent, self._received
            self._summing = self._channel.communicator.Iallreduce(MPI.IN_PLACE, self._totals)
        if not self._summing.Test():
            self._check_peers()
            return False
        before, self._last_totals, self._summing = self._last_totals, self._totals.tolist(), None
        sent, received = self._last_totals
        return sent == received and self._last_totals == before


def _exit_when_told_to_quit() -> None:
    """When a task dies, gforker sends the others SIGINT and then SIGQUIT, and reports 0 if all of them end by signals.

    C's `_exit` as the handler gives the signal's number, 3, as the status, even while Python cannot run.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGQUIT, libc._exit)


def _poll(is_ready: Callable[[], bool]) -> None:
    """Spin, then sleep for a small part of the time that has passed. MPI's own waiting would keep a core busy."""
    start = time.perf_counter()
    while not is_ready():
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 8, _MAX_SLEEP_SECONDS))
