"""Refusing at once what would otherwise end with the system killing the process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from hlo_tools.errors import HloError, Place
from hlo_tools.ir.shapes import Shape

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def memory_bytes() -> int:
    """The machine's memory, or the container's share of it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def total_bytes(shapes: Iterable[Shape]) -> int:
    return sum(abs(array.nbytes) for shape in shapes for array in shape.arrays())  # an unbounded size counts as 1


def require_memory(needed: int, purpose: str, place: Place | None = None) -> None:
    if needed > memory_bytes():
        present = _gibibytes(memory_bytes())
        raise HloError(
            f"{_gibibytes(needed)} of memory is needed for {purpose}, but this machine has {present}",
            place=place,
            hint="isolate-hlo cuts out one instruction, which may fit",
        )


def _gibibytes(count: int) -> str:
    whole, tenths = divmod((count * 10 + 2**29) >> 30, 10)  # in integers, since a shape's size can outgrow a float
    return f"{whole:,}.{tenths} GiB"
