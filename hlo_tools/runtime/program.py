"""A compiled module, for any platform: its code, a flat list of steps, and the table of addresses that the steps use.

It holds no address, so it means the same in every process.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Instruction
    from hlo_tools.ir.shapes import ArrayShape
    from hlo_tools.ir.types import Array
    from hlo_tools.runtime.distributed.devices import Device
    from hlo_tools.runtime.feeds import Feeds

Code = TypeVar("Code")

ALIGNMENT = 64  # of the arena, and of each thread's scratch memory
FINISHED = 0  # the target of the last step; that of a host call is its number, which counts from 1

# Functions that the executor supplies.
COPY = "copy_bytes"  # its slots: a source, a destination, their size, and the bytes that one task copies
LAP = "lap"  # its slots: the stopwatch, and the number of the counter that gets the time since the last lap


class Action(enum.IntEnum):
    CALL = 0  # call the function `target` on the table from `slot` on
    LAUNCH = 1  # likewise, for `amount` tasks in parallel
    BRANCH = 2  # go to step `target` if the pred at `slot` is false; for `amount` see `known_trips`
    SWITCH = 3  # skip as many steps as the s32 at `slot` says, or `amount` if that is out of range
    JUMP = 4  # go to step `target`; `amount` estimates the nanoseconds that one iteration of a loop takes
    RETURN = 5  # return `target` to the caller, who may resume at the next step
    ATTEMPT = 6  # call the function `target` on the table from `slot` on, and return `amount` if it fails


class Step(NamedTuple):
    action: Action
    slot: int = 0
    target: int | str = 0  # a function goes by its name
    amount: int = 0

    @property
    def known_trips(self) -> int | None:
        """Of the loop that a BRANCH tests, if its condition has no effect. `amount` counts the tests, or is 0."""
        return self.amount - 1 if self.amount else None


class Space(enum.IntEnum):
    """What the position of a slot counts."""

    NUMBER = 0  # nothing: the slot holds the position itself
    ARENA = 1  # bytes from the start of the arena
    CONSTANT = 2
    ARGUMENT = 3
    RESULT = 4
    STOPWATCH = 5  # there is one


class Slot(NamedTuple):
    """One word of the table. An executor turns it into an address."""

    space: Space
    position: int


class HostCall(NamedTuple):
    """An instruction that Python runs. From `slot` on, the table has the leaves of its operands and of its result."""

    instr: Instruction
    slot: int


@dataclass(frozen=True)
class Program(Generic[Code]):
    name: str
    code: Code  # the functions that steps name, in the form that the platform's executor loads
    steps: Sequence[Step]
    table: Sequence[Slot]
    slot_bytes: Sequence[int]  # the size of each slot's buffer
    written_slots: Sequence[int]  # the steps only read the buffers of all others
    host_calls: Sequence[HostCall]
    constants: Sequence[Array]  # with any strides: an executor copies the elements, in row-major order
    argument_bytes: Sequence[int]
    results: Sequence[ArrayShape]
    donations: Sequence[int | None]  # for each result, the argument that it may overwrite
    arena_bytes: int
    scratch_bytes: int  # for each thread
    # If profiled: the instruction of each of the stopwatch's counters 1, 2, ...; a merged launch lists several.
    timed: Sequence[str]
    shardings: Sequence[str]  # if the module was partitioned: those of each parameter, and of the result
    remarks: Sequence[str]


class Executor(Protocol):
    """A loaded program. Arguments are aligned and C-contiguous; donated ones are writable and do not overlap."""

    temp_bytes: int

    def run(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]: ...

    def run_on(self, device: Device, args: list[Array], feeds: Feeds) -> list[Array]:
        """Run as one of several devices, on that device's thread."""
