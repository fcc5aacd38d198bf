"""The memory that holds a program's constants."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from hlo_tools.ir.sizes import round_up
from hlo_tools.ir.types import Array
from hlo_tools.runtime.memory import aligned_bytes
from hlo_tools.runtime.program import ALIGNMENT

HUGE_PAGE_BYTES = 1 << 21
_STRIP = 32  # columns


def placed_constants(constants: Sequence[Array]) -> list[Array]:
    """Contiguous, aligned copies. They share one block, since NumPy asks the system for huge pages for a large one."""
    *offsets, total = itertools.accumulate((round_up(x.nbytes, ALIGNMENT) for x in constants), initial=0)
    block = aligned_bytes(total, HUGE_PAGE_BYTES if total >= HUGE_PAGE_BYTES else ALIGNMENT)
    placed: list[Array] = [np.ndarray(x.shape, x.dtype, block, at) for x, at in zip(constants, offsets, strict=True)]
    for to, source in zip(placed, constants, strict=True):
        _copy(to, source)
    return placed


def _copy(to: Array, source: Array) -> None:
    """NumPy transposes without cache blocking, which takes up to five times as long."""
    if source.ndim < 2 or abs(source.strides[-1]) <= source.itemsize or source.size < _STRIP * source.shape[-1]:
        np.copyto(to, source)
        return
    for first in range(0, source.shape[-1], _STRIP):
        np.copyto(to[..., first : first + _STRIP], source[..., first : first + _STRIP])
