"""What devices send one another, and the interface by which it reaches those of other processes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from hlo_tools.errors import HloError
from hlo_tools.ir.types import Array

Payload = Sequence[Array]  # nobody writes to these arrays once they are sent
Tag = tuple[str, int]  # a key that names a collective, and how often the device has begun that one before

_MOST_NAMED = 8


class Message(NamedTuple):
    """What one device sends for one collective. Several targets may share one payload object."""

    source: int
    name: str  # of the instruction, for errors
    tag: Tag
    payloads: Mapping[int, Payload]  # by target


class BlockedDevice(NamedTuple):
    """A device that waits for messages."""

    device: int
    name: str  # of the instruction
    missing: tuple[int, ...]  # the devices whose payloads have not come


class Transport(Protocol):
    """Carries messages between processes. Only the thread that started the run calls it."""

    def send(self, message: Message) -> None:
        """Start a message on its way, without waiting for it. All its targets are in other processes."""

    def receive(self, waits: Sequence[BlockedDevice]) -> Sequence[Message]:
        """Block until messages come for this process, in any order. Each of its devices is in `waits`, or has ended.

        If none can ever come, raise `deadlock` of the waits of all processes. A call without waits says that all
        devices here have ended, and is the last of the run: it gives whatever is still on its way here.
        """


def deadlock(waits: Sequence[BlockedDevice]) -> HloError:
    """The error for devices that can never go on. A device that is not among `waits` has ended."""
    by_name: dict[str, list[BlockedDevice]] = {}
    for wait in sorted(waits):
        by_name.setdefault(wait.name, []).append(wait)
    lines = []
    for name, group in by_name.items():
        missing = {device for wait in group for device in wait.missing}
        lines.append(f"{named([wait.device for wait in group])} at {name}, for {named(sorted(missing))}")
    if ended := {device for wait in waits for device in wait.missing}.difference(wait.device for wait in waits):
        lines.append(f"{named(sorted(ended))} at the end of the module")
    return HloError(
        "deadlock: the devices wait for different collectives\n  " + "\n  ".join(lines),
        hint="all members of a group must reach the same collectives in the same order, in every branch and loop",
    )


def named(devices: Sequence[int]) -> str:
    more = f" and {len(devices) - _MOST_NAMED} more" if len(devices) > _MOST_NAMED else ""
    return f"device{'s' * (len(devices) != 1)} {', '.join(map(str, devices[:_MOST_NAMED]))}{more}"
