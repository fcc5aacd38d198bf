"""What a run has from its caller besides arguments: the infeed and outfeed queues, and the context of custom calls."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.types import Array, type_of

_run_ids = itertools.count(1)


class Callbacks(Protocol):
    """The Python functions that a module calls, each by its index."""

    def call(self, index: int, operands: Sequence[Array | None]) -> Sequence[object]:
        """None stands for a token, among the results too. It may keep the operands."""

    def call_on_buffers(self, index: int, operands: Sequence[Array], results: Sequence[Array]) -> None:
        """It writes the results. The arrays may be the program's own memory."""


class RunContext:
    """One for all the devices of a run. `user_data` is the address of the list that typed FFI handlers look in."""

    __slots__ = ("callbacks", "id", "user_data")

    def __init__(self, callbacks: Callbacks | None = None, user_data: int = 0) -> None:
        self.id, self.callbacks, self.user_data = next(_run_ids), callbacks, user_data


class Feeds:
    """Each entry of a queue is the flat list of array leaves that one instruction takes or gives."""

    def __init__(self, infeed: Iterable[Sequence[npt.ArrayLike]] = ()) -> None:
        self.outfeed: list[list[Array]] = []
        self.context = RunContext()
        self._infeed = deque(infeed)
        self._taken = 0

    def take(self, shape: Shape) -> list[Array]:
        """The next infeed entry, which must have the leaves of `shape`."""
        if not self._infeed:
            raise HloError(f"an infeed waits for {shape}, but the queue is empty after {self._taken} entries")
        arrays = [np.asarray(leaf, order="C") for leaf in self._infeed.popleft()]
        if [(type_of(x.dtype), x.shape) for x in arrays] != [(leaf.type, leaf.dims) for leaf in shape.arrays()]:
            found = ", ".join(f"{type_of(x.dtype) or x.dtype}[{','.join(map(str, x.shape))}]" for x in arrays)
            raise HloError(f"infeed entry {self._taken} must hold the arrays of {shape}, but holds [{found}]")
        self._taken += 1
        return arrays

    def put(self, leaves: Sequence[Array]) -> None:
        """Add an outfeed entry. It is copied, since the module goes on to reuse its memory."""
        self.outfeed.append([np.array(leaf, order="C") for leaf in leaves])

    def shared(self, devices: int) -> list[Feeds]:
        """Queues for devices that act as one: each gets every infeed entry, and the outfeed is that of the first."""
        entries: list[list[Array]] = []
        return [_Shared(self, entries, is_first=device == 0) for device in range(devices)]


def host_transfer(instr: Instruction) -> Callable[[Sequence[Array], Feeds], Sequence[Array]] | None:
    """For a send or recv with the host, or its done: from operand leaves to result leaves. The queues are the host."""
    if not isinstance(instr.op, ops.Transfer) or not instr.op.is_host_transfer:
        return None

    def transfer(arrays: Sequence[Array], feeds: Feeds) -> Sequence[Array]:
        context = np.zeros((), np.uint32)
        match instr.op:
            case ops.Send():
                feeds.put(arrays)
                return [*arrays, context]
            case ops.Recv():
                return [*feeds.take(instr.shape.at((0,))), context]
        return arrays[:-1] if isinstance(instr.op, ops.RecvDone) else []

    return transfer


class _Shared(Feeds):
    def __init__(self, source: Feeds, entries: list[list[Array]], is_first: bool) -> None:
        super().__init__()
        self._source, self._entries, self._is_first = source, entries, is_first
        self.context = source.context

    def take(self, shape: Shape) -> list[Array]:
        if self._taken == len(self._entries):
            self._entries.append(self._source.take(shape))
        self._infeed.append(self._entries[self._taken])
        return super().take(shape)

    def put(self, leaves: Sequence[Array]) -> None:
        if self._is_first:
            self._source.put(leaves)
