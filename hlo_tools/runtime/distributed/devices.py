"""Devices in one process. Each has a thread, but they take turns: one runs until it must wait for another.

So a run repeats exactly, nothing here needs a lock of its own, and a deadlock is simply nobody having a turn.
"""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from hlo_tools.errors import HloError
from hlo_tools.runtime.distributed.transport import Letter, Parcel, Tag, Transport, Wait, deadlock, named

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.05  # a signal that another thread receives does not wake the main one
_PATIENCE_SECONDS = 0.3


class Grid(NamedTuple):
    """The devices of a module. Their ids are replica-major."""

    replicas: int = 1
    partitions: int = 1

    @property
    def size(self) -> int:
        return self.replicas * self.partitions


class Ticket(NamedTuple):
    """What a device needs to finish a collective that it has begun."""

    name: str
    tag: Tag
    sources: Sequence[int]


class Device:
    """One device for one run. Made directly, it runs alone: what it sends to others is lost, and nothing comes."""

    def __init__(self, grid: Grid = Grid(), id: int = 0) -> None:  # noqa: B008
        self.grid, self.id = grid, id
        self.replica, self.partition = divmod(id, grid.partitions)
        self._begun: Counter[tuple[str, bool]] = Counter()
        self._boxes: dict[Tag, dict[int, Parcel]] = {}
        self._held: dict[int, Callable[[], Parcel]] = {}
        self._handles = 0

    def exchange(self, key: str, name: str, parcels: Mapping[int, Parcel], sources: Sequence[int]) -> list[Parcel]:
        """Send each target its parcel, and wait for one from each source. All must use the same key."""
        return self.finish(self.begin(key, name, parcels, sources))

    def begin(self, key: str, name: str, parcels: Mapping[int, Parcel], sources: Sequence[int]) -> Ticket:
        """The half of `exchange` that never waits."""
        side = key, bool(sources)  # a device that sends to itself counts its sends and its recvs apart
        tag = key, self._begun[side]
        self._begun[side] += 1
        self._send(Letter(self.id, name, tag, parcels))
        return Ticket(name, tag, sources)

    def finish(self, ticket: Ticket) -> list[Parcel]:
        if not self.has_all(ticket):
            self._wait(ticket)
        box = self._boxes.pop(ticket.tag, {})
        return [box[source] for source in ticket.sources]

    def hold(self, finish: Callable[[], Parcel]) -> int:
        """A number, never 0, by which a program can refer to an operation in flight."""
        self._handles += 1
        self._held[self._handles] = finish
        return self._handles

    def release(self, handle: int) -> Parcel:
        if handle not in self._held:
            raise HloError("its operand is not an operation in flight")
        return self._held.pop(handle)()

    def checkpoint(self) -> None:
        """Long loops call this, so that they end once the run has failed or was interrupted."""

    def has_all(self, ticket: Ticket) -> bool:
        return len(self._boxes.get(ticket.tag, ())) >= len(ticket.sources)

    def _missing(self, ticket: Ticket) -> tuple[int, ...]:
        box = self._boxes.get(ticket.tag, {})
        return tuple(source for source in ticket.sources if source not in box)

    def _send(self, letter: Letter) -> None:
        if self.id in letter.parcels:
            self._boxes.setdefault(letter.tag, {})[self.id] = letter.parcels[self.id]

    def _wait(self, ticket: Ticket) -> None:
        raise HloError(
            f"it waits for {named(self._missing(ticket))}, but only device {self.id} of {self.grid.size} runs",
            hint="run_devices takes one list of arguments for each device",
        )


def run_together(
    grid: Grid, ids: Sequence[int], work: Callable[[Device], _Result], transport: Transport | None = None
) -> list[_Result]:
    """Do the work on each of these devices. `transport` reaches the others. An error on one device ends them all."""
    return _Team(grid, ids, work, transport).run()


class _Cancelled(BaseException):
    """Unwinds the thread of a device whose run is over."""


class _Member(Device, Generic[_Result]):
    result: _Result

    def __init__(self, team: _Team[_Result], grid: Grid, id: int) -> None:
        super().__init__(grid, id)
        self.awaited: Ticket | None = None
        self.turn = threading.Semaphore(0)
        self.thread: threading.Thread | None = None
        self._team = team

    def checkpoint(self) -> None:
        if self._team.is_over:
            raise _Cancelled

    def _send(self, letter: Letter) -> None:
        self._team.post(letter)

    def _wait(self, ticket: Ticket) -> None:
        self.awaited = ticket
        self._team.turn.release()
        self.turn.acquire()
        self.checkpoint()


class _Team(Generic[_Result]):
    def __init__(
        self, grid: Grid, ids: Sequence[int], work: Callable[[Device], _Result], transport: Transport | None
    ) -> None:
        self.turn = threading.Semaphore(0)  # that of the thread that started the run, which hands out the others'
        self.is_over = False
        self._members = {id: _Member(self, grid, id) for id in ids}
        self._ready = deque(self._members.values())
        self._work, self._transport = work, transport
        self._outbox: list[Letter] = []
        self._names: dict[str, str] = {}  # an instruction for each key
        self._error: BaseException | None = None

    def run(self) -> list[_Result]:
        try:
            while self._advance():
                pass
            self._check_all_received()
            return [member.result for member in self._members.values()]
        finally:
            self._disband()

    def post(self, letter: Letter) -> None:
        source, tag, far = letter.source, letter.tag, {}
        if letter.parcels:
            self._names[tag[0]] = letter.name
        for target, parcel in letter.parcels.items():
            if (member := self._members.get(target)) is None:
                far[target] = parcel
                continue
            member._boxes.setdefault(tag, {})[source] = parcel
            if member.awaited and member.has_all(member.awaited):
                member.awaited = None
                self._ready.append(member)
        if far and source in self._members:
            self._outbox.append(letter._replace(parcels=far))

    def _advance(self) -> bool:
        """Run the devices until none can go on, and then fetch letters. False once all have ended."""
        while self._ready:
            self._give_turn(self._ready.popleft())
            if self._error:
                raise self._error
            letters, self._outbox = self._outbox, []
            if self._transport:
                for letter in letters:
                    self._transport.send(letter)
        waits = [Wait(x.id, x.awaited.name, x._missing(x.awaited)) for x in self._members.values() if x.awaited]
        if self._transport:
            for letter in self._transport.receive(waits):
                self.post(letter)
        elif waits:
            raise deadlock(waits)
        return bool(waits)

    def _give_turn(self, member: _Member[_Result]) -> None:
        if member.thread:
            member.turn.release()
        else:
            thread = threading.Thread(target=self._attempt, args=[member], name=f"device {member.id}", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                raise HloError(f"this machine has no thread for device {member.id} of {member.grid.size}") from None
            member.thread = thread
        while not self.turn.acquire(timeout=_POLL_SECONDS):
            pass

    def _attempt(self, member: _Member[_Result]) -> None:
        try:
            member.result = self._work(member)
        except HloError as error:
            self._error = type(error)(f"on device {member.id}: {error.message}", place=error.place, hint=error.hint)
        except _Cancelled:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self.turn.release()

    def _check_all_received(self) -> None:
        for member in self._members.values():
            for (key, _), box in member._boxes.items():
                sender = f"{named(sorted(box))} sent at {self._names[key]}"
                raise HloError(f"device {member.id} ended without receiving what {sender}")

    def _disband(self) -> None:
        self.is_over = True
        for member in self._members.values():
            member.turn.release()
        for member in self._members.values():
            if member.thread:
                member.thread.join(_PATIENCE_SECONDS)  # one that is in a long kernel ends by itself afterwards
        self._members = {}  # they refer to the team, and their results should not wait for the garbage collector
