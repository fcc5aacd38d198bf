"""Choosing the parts of a program that become CUDA graphs. The host drives what is left.

- One kernel is a plain launch, and several kernels and copies are a graph.
- A loop with a known trip count does not run its condition. Iterations are unrolled into a graph, which the host
  launches as often as needed, without waiting.
- A conditional is a `switch` node, and any other loop a `while` node, for whose end the call waits.
- If one of these has a host step inside, or is nested too deeply, the host waits, reads the predicate, and launches a
  graph for the body.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hlo_tools.runtime.commands import Case, Command, Launch, While

_UNROLLED_NODES = 128  # they take the device far longer than the host needs to launch their graph
_MOST_NODES = 2048  # the device can start on one graph while the host builds or updates the next
_LEAST_NODES = 2
_DEEPEST_IN_GRAPH = 4  # conditional nodes within one another
_DEEPEST_PLANNED = 32


@dataclass(frozen=True, eq=False)
class Graph:
    """Commands that the device runs without the host."""

    commands: Sequence[Command]


class GraphPlanner:
    """`on_host` names the kernels that only the host can launch. Without `conditional_nodes` it takes each decision."""

    def __init__(self, on_host: Container[str], *, conditional_nodes: bool) -> None:
        self._on_host, self._depth_in_graph = on_host, _DEEPEST_IN_GRAPH * conditional_nodes

    def plan(self, commands: Sequence[Command], depth: int = 0) -> Sequence[Any]:
        """The same work, with a `Graph` in place of each run of commands that can be one."""
        if depth > _DEEPEST_PLANNED:
            return commands
        planned: list[Any] = []
        for is_graph, run in itertools.groupby(self._unrolled(commands, depth), self._starts_on_device):
            if is_graph:
                planned += _graphs(list(run))
            else:
                planned += [self._planned_within(command, depth + 1) for command in run]
        return planned

    def _planned_within(self, command: Command, depth: int) -> Command:
        if isinstance(command, While):
            return command._replace(condition=self.plan(command.condition, depth), body=self.plan(command.body, depth))
        if isinstance(command, Case):
            return command._replace(branches=[self.plan(branch, depth) for branch in command.branches])
        return command

    def _unrolled(self, commands: Sequence[Command], depth: int) -> Iterator[Command]:
        """A short loop of known length is written out, and a long one gets several iterations in its body."""
        for command in commands:
            if not isinstance(command, While) or command.trips is None or depth > _DEEPEST_PLANNED:
                yield command
                continue
            body = list(self._unrolled(command.body, depth + 1))
            if not all(map(self._starts_on_device, body)):
                yield command
                continue
            factor = max(1, _UNROLLED_NODES // max(1, _size(body)))
            trips, left_over = divmod(command.trips, factor)
            yield from body * left_over
            yield from [While((), command.slot, body * factor, trips)] if trips > 1 else body * factor * trips

    def _starts_on_device(self, command: Command) -> bool:
        """The host repeats a loop of known length itself: that needs no waiting, and no test in each iteration."""
        is_counted = isinstance(command, While) and command.trips is not None
        return not is_counted and self._fits(command, self._depth_in_graph)

    def _fits(self, command: Command, depth: int) -> bool:
        if isinstance(command, While | Case):
            return depth > 0 and all(self._fits(x, depth - 1) for x in _within(command))
        return isinstance(command, Launch) and command.function not in self._on_host


def _graphs(commands: list[Command]) -> Sequence[Graph | Command]:
    if _size(commands) < _LEAST_NODES and all(isinstance(x, Launch) for x in commands):
        return commands
    return [Graph(commands[start : start + _MOST_NODES]) for start in range(0, len(commands), _MOST_NODES)]


def _within(command: While | Case) -> list[Command]:
    return (
        [*command.condition, *command.body] if isinstance(command, While) else list(itertools.chain(*command.branches))
    )


def _size(commands: Sequence[Command]) -> int:
    """Roughly, in nodes."""
    return sum(2 + _size(_within(x)) if isinstance(x, While | Case) else 1 for x in commands)
