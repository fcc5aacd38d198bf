"""Reading JAX's arrays: copies on the host, and a quick search for NaNs and infinities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import jax
import ml_dtypes
import numpy as np

from hlo_tools.watch import internals

if TYPE_CHECKING:
    from hlo_tools.ir.types import Array

_SMALL_BYTES = 1 << 16
_FEW_CALLS = 100
_HALF_INFINITIES = {np.dtype(np.float16): 0x7C00, np.dtype(ml_dtypes.bfloat16): 0x7F80}


def on_host(x: Any, dtype: Any = None) -> Array | None:
    """Perhaps a view. None if parts of it are in other processes."""
    if x is None or (internals.is_array(x) and not (x.is_fully_addressable or x.is_fully_replicated)):
        return None
    if not internals.is_array(x):
        return np.asarray(x).astype(dtype or np.asarray(x).dtype, copy=False)
    if x.is_fully_replicated:
        return np.asarray(internals.local_shards(x)[0])
    whole = np.empty(x.shape, x.dtype)  # `np.asarray` would keep its copy with the array
    for shard in x.addressable_shards:
        whole[shard.index] = shard.data
    return whole


def host_copy(x: Any, dtype: Any = None) -> Array | None:
    """A view would not outlast a donation, and would keep XLA from reusing the buffer."""
    value = on_host(x, dtype)
    return None if value is None else np.array(value)


@cache
def is_inexact(dtype: Any) -> bool:
    return bool(jax.numpy.issubdtype(dtype, np.inexact))


def count_special(x: Any, inf: bool) -> int:
    """The NaNs in this process's part of an array or in a number, and with `inf` the infinities too."""
    parts = internals.local_shards(x) if internals.is_array(x) else [x]
    views = [y for y in map(np.asarray, parts) if is_inexact(y.dtype)]
    return sum(int(np.count_nonzero(_is_special(np, inf, y))) for y in views if _may_be_special(y, inf))


class Search:
    """In the results of one executable. A device with memory of its own searches them there."""

    def __init__(self, executable: internals.Executable, inf: bool) -> None:
        types = executable.result_types
        self._positions = [i for i, x in enumerate(types) if x is not None and x.size and is_inexact(x.dtype)]
        self._inf, self._calls = inf, 0
        self._is_small = sum(types[i].size * types[i].dtype.itemsize for i in self._positions) < _SMALL_BYTES
        self._uses_device = not executable.is_on_host

    def counts(self, results: Sequence[Any]) -> dict[int, int]:
        """By the position of each result that has some."""
        if not self._positions or self._device_finds_none([results[i] for i in self._positions]):
            return {}
        return {i: count for i in self._positions if (count := count_special(results[i], self._inf))}

    def _device_finds_none(self, results: list[Any]) -> bool:
        self._calls += 1
        if not self._uses_device or (self._is_small and self._calls < _FEW_CALLS):  # compiling would take longer
            return False
        try:
            return not _any_special(self._inf)(results)
        except (ValueError, TypeError, RuntimeError):  # such as results in the host's memory
            self._uses_device = False
            return False


@cache
def _any_special(inf: bool) -> Callable[[list[Any]], Any]:
    def any_special(arrays: list[Any]) -> Any:
        return jax.numpy.stack([x.any() for x in map(partial(_is_special, jax.numpy, inf), arrays)]).any()

    return jax.jit(any_special)


def _is_special(library: Any, inf: bool, x: Any) -> Any:
    return ~library.isfinite(x) if inf else x != x


def _may_be_special(x: Array, inf: bool) -> bool:
    """One pass with no temporary, for the common types: NaNs win a maximum, and so do their bits."""
    if not x.size:
        return False
    if x.dtype.kind == "f" and x.itemsize > 2:
        top = np.maximum.reduce(x, None)
        return bool(top != top or (inf and (top == np.inf or np.minimum.reduce(x, None) == -np.inf)))
    if infinity := _HALF_INFINITIES.get(x.dtype):
        least = infinity + (not inf)
        return bool(x.view(np.int16).max() >= least or x.view(np.uint16).max() >= 0x8000 + least)
    return True
