"""Devices in one process. Each has a thread, scheduled cooperatively: a time slice lasts until it must wait.

Only one runs at a time, so a run is deterministic and needs no locks. If no device is ready, that is a deadlock.
"""

from __future__ import annotations

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, TypeVar

from hlo_tools.errors import HloError
from hlo_tools.runtime.distributed.threads import on_spare_thread
from hlo_tools.runtime.distributed.transport import BlockedDevice, Message, Payload, Tag, Transport, deadlock, named

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.05  # a signal that another thread receives does not wake the main one
_JOIN_SECONDS = 0.3


class Grid(NamedTuple):
    """The devices of a module. Their ids are replica-major."""

    replicas: int = 1
    partitions: int = 1

    @property
    def size(self) -> int:
        return self.replicas * self.partitions


class PendingReceive(NamedTuple):
    """The messages that a device waits for, in a collective that it has begun."""

    name: str
    tag: Tag
    sources: Sequence[int]


class Device:
    """One device for one run. Made directly, it runs alone: what it sends to others is lost, and nothing comes."""

    def __init__(self, grid: Grid = Grid(), id: int = 0) -> None:  # noqa: B008
        self.grid, self.id = grid, id
        self.replica, self.partition = divmod(id, grid.partitions)
        self._begun: Counter[tuple[str, bool]] = Counter()
        self._mailboxes: dict[Tag, dict[int, Payload]] = {}
        self._held: dict[int, Callable[[], Payload]] = {}
        self._handles = 0

    def exchange(self, key: str, name: str, payloads: Mapping[int, Payload], sources: Sequence[int]) -> list[Payload]:
        """Send each target its payload, and wait for one from each source. All must use the same key."""
        return self.finish(self.begin(key, name, payloads, sources))

    def begin(self, key: str, name: str, payloads: Mapping[int, Payload], sources: Sequence[int]) -> PendingReceive:
        """The half of `exchange` that never waits."""
        side = key, bool(sources)  # a device that sends to itself counts its sends and its recvs apart
        tag = key, self._begun[side]
        self._begun[side] += 1
        self._send(Message(self.id, name, tag, payloads))
        return PendingReceive(name, tag, sources)

    def finish(self, pending: PendingReceive) -> list[Payload]:
        if not self.has_all(pending):
            self._wait(pending)
        box = self._mailboxes.pop(pending.tag, {})
        return [box[source] for source in pending.sources]

    def hold(self, finish: Callable[[], Payload]) -> int:
        """A number, never 0, by which a program can refer to an operation in flight."""
        self._handles += 1
        self._held[self._handles] = finish
        return self._handles

    def release(self, handle: int) -> Payload:
        if handle not in self._held:
            raise HloError("its operand is not an operation in flight")
        return self._held.pop(handle)()

    def checkpoint(self) -> None:
        """Long loops call this, so that they end once the run has failed or was interrupted."""

    def has_all(self, pending: PendingReceive) -> bool:
        return len(self._mailboxes.get(pending.tag, ())) >= len(pending.sources)

    def _missing(self, pending: PendingReceive) -> tuple[int, ...]:
        box = self._mailboxes.get(pending.tag, {})
        return tuple(source for source in pending.sources if source not in box)

    def _send(self, message: Message) -> None:
        if self.id in message.payloads:
            self._mailboxes.setdefault(message.tag, {})[self.id] = message.payloads[self.id]

    def _wait(self, pending: PendingReceive) -> None:
        raise HloError(
            f"it waits for {named(self._missing(pending))}, but only device {self.id} of {self.grid.size} runs",
            hint="run_devices takes one list of arguments for each device",
        )


def run_together(
    grid: Grid, ids: Sequence[int], work: Callable[[Device], _Result], transport: Transport | None = None
) -> list[_Result]:
    """Do the work on each of these devices. `transport` reaches the others. An error on one device ends them all."""
    return _DeviceScheduler(grid, ids, work, transport).run()


class _Cancelled(BaseException):
    """Unwinds the thread of a device whose run is over."""


class _DeviceThread(Device, Generic[_Result]):
    result: _Result

    def __init__(self, scheduler: _DeviceScheduler[_Result], grid: Grid, id: int) -> None:
        super().__init__(grid, id)
        self.awaited: PendingReceive | None = None
        self.resumed: SimpleQueue[None] = SimpleQueue()
        self.running: threading.Lock | None = None  # held from the start of its work to the end
        self._scheduler = scheduler

    def checkpoint(self) -> None:
        if self._scheduler.is_over:
            raise _Cancelled

    def _send(self, message: Message) -> None:
        self._scheduler.post(message)

    def _wait(self, pending: PendingReceive) -> None:
        self.awaited = pending
        self._scheduler.yielded.put(None)
        self.resumed.get()
        self.checkpoint()


class _DeviceScheduler(Generic[_Result]):
    def __init__(
        self, grid: Grid, ids: Sequence[int], work: Callable[[Device], _Result], transport: Transport | None
    ) -> None:
        self.yielded: SimpleQueue[None] = SimpleQueue()  # as a semaphore, which is slower: a time slice has ended
        self.is_over = False
        self._members = {id: _DeviceThread(self, grid, id) for id in ids}
        self._ready = deque(self._members.values())
        self._work, self._transport = work, transport
        self._outbox: list[Message] = []
        self._names: dict[str, str] = {}  # an instruction for each key
        self._error: BaseException | None = None

    def run(self) -> list[_Result]:
        try:
            while self._advance():
                pass
            self._check_all_received()
            return [member.result for member in self._members.values()]
        finally:
            self._shut_down()

    def post(self, message: Message) -> None:
        source, tag, remote = message.source, message.tag, {}
        if message.payloads:
            self._names[tag[0]] = message.name
        for target, payload in message.payloads.items():
            if (member := self._members.get(target)) is None:
                remote[target] = payload
                continue
            member._mailboxes.setdefault(tag, {})[source] = payload
            if member.awaited and member.has_all(member.awaited):
                member.awaited = None
                self._ready.append(member)
        if remote and source in self._members:
            self._outbox.append(message._replace(payloads=remote))

    def _advance(self) -> bool:
        """Run the devices until none can go on, and then fetch messages. False once all have ended."""
        while self._ready:
            self._run_time_slice(self._ready.popleft())
            if self._error:
                raise self._error
            messages, self._outbox = self._outbox, []
            if self._transport:
                for message in messages:
                    self._transport.send(message)
        waits = [
            BlockedDevice(x.id, x.awaited.name, x._missing(x.awaited)) for x in self._members.values() if x.awaited
        ]
        if self._transport:
            for message in self._transport.receive(waits):
                self.post(message)
        elif waits:
            raise deadlock(waits)
        return bool(waits)

    def _run_time_slice(self, member: _DeviceThread[_Result]) -> None:
        if member.running:
            member.resumed.put(None)
        else:
            try:
                member.running = on_spare_thread(partial(self._thread_main, member))
            except RuntimeError:
                raise HloError(f"this machine has no thread for device {member.id} of {member.grid.size}") from None
        while True:
            with contextlib.suppress(Empty):
                return self.yielded.get(timeout=_POLL_SECONDS)

    def _thread_main(self, member: _DeviceThread[_Result]) -> None:
        try:
            member.result = self._work(member)
        except HloError as error:
            self._error = type(error)(f"on device {member.id}: {error.message}", place=error.place, hint=error.hint)
        except _Cancelled:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self.yielded.put(None)

    def _check_all_received(self) -> None:
        for member in self._members.values():
            for (key, _), box in member._mailboxes.items():
                sender = f"{named(sorted(box))} sent at {self._names[key]}"
                raise HloError(f"device {member.id} ended without receiving what {sender}")

    def _shut_down(self) -> None:
        self.is_over = True
        for member in self._members.values():
            member.resumed.put(None)
        for member in self._members.values():
            if member.running:
                member.running.acquire(timeout=_JOIN_SECONDS)  # one in a long kernel ends later
        self._members = {}  # they refer to the scheduler, and their results should not wait for the garbage collector
