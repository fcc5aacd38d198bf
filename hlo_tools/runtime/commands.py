"""A program's steps as a tree of commands: the loops and conditionals again, in place of their jumps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.ir.types import PRED, S32, ElementType
from hlo_tools.runtime.program import Action, Step


class Launch(NamedTuple):
    function: str
    slot: int  # the first of its addresses


class HostStep(NamedTuple):
    call: int  # its position in the program's `host_calls`


class While(NamedTuple):
    condition: Sequence[Command]
    slot: int  # of the pred that the condition leaves
    body: Sequence[Command]
    trips: int | None  # if known. The condition then need not run.


class Case(NamedTuple):
    slot: int  # of the selector
    type: ElementType
    branches: Sequence[Sequence[Command]]

    def branch_for(self, selector: int) -> Sequence[Command]:
        if self.type is PRED:
            return self.branches[0 if selector else 1]
        return self.branches[selector if 0 <= selector < len(self.branches) else -1]


Command = Launch | HostStep | While | Case


def commands_of(steps: Sequence[Step]) -> Sequence[Command]:
    return _Parser(steps).parse()


class _Parser:
    """It reads the patterns that `backend/steps.py` writes. Blocks wait in a worklist, since they may nest deeply."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._unread: list[tuple[list[Command], int, int]] = []

    def parse(self) -> Sequence[Command]:
        whole = self._block(0, len(self._steps) - 1)
        while self._unread:
            self._read(*self._unread.pop())
        return whole

    def _block(self, start: int, end: int) -> list[Command]:
        commands: list[Command] = []
        self._unread.append((commands, start, end))
        return commands

    def _read(self, commands: list[Command], position: int, end: int) -> None:
        count_before: dict[int, int] = {}  # by position. A loop's condition is known as one only at its test.
        while position < end:
            count_before[position], step = len(commands), self._steps[position]
            position += 1
            if isinstance(step.target, str):
                commands.append(Launch(step.target, step.slot))
            elif step.action == Action.RETURN:
                commands.append(HostStep(step.target - 1))
            elif step.action == Action.BRANCH and (top := self._target(step.target - 1)) < position:
                condition, body = commands[count_before[top] :], self._block(position, step.target - 1)
                commands[count_before[top] :] = [While(condition, step.slot, body, step.known_trips)]
                position = step.target
            elif step.action == Action.BRANCH:
                position = self._add_case(commands, step.slot, PRED, [position, step.target])
            elif step.action == Action.SWITCH and step.amount:  # with one branch, all its jumps lead to the next step
                starts = [self._target(position + number) for number in range(step.amount + 1)]
                position = self._add_case(commands, step.slot, S32, starts)

    def _add_case(self, commands: list[Command], slot: int, type: ElementType, starts: list[int]) -> int:
        """Each branch ends with a jump to the step after the last branch. Gives that step."""
        join = self._target(starts[1] - 1)
        branches = [self._block(start, after - 1) for start, after in zip(starts, [*starts[1:], join], strict=True)]
        commands.append(Case(slot, type, branches))
        return join

    def _target(self, jump: int) -> int:
        return int(self._steps[jump].target)
