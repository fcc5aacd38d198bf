"""Reading JAX's arrays: copies on the host, and a quick search for NaNs and infinities."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import jax
import ml_dtypes
import numpy as np

from hlo_tools.watch import internals
from hlo_tools.watch.witnesses import witnesses

if TYPE_CHECKING:
    from hlo_tools.ir.types import Array
    from hlo_tools.watch.compilation import Compilation

_SMALL_BYTES = 1 << 16
_LARGE_BYTES = 1 << 18  # for each array
_FEW_ARRAYS = 32
_FEW_CALLS = 100
_HALF_INFINITIES = {np.dtype(np.float16): 0x7C00, np.dtype(ml_dtypes.bfloat16): 0x7F80}


def on_host(x: Any, dtype: Any = None) -> Array | None:
    """Perhaps a view. None if parts of it are in other processes."""
    if x is None or (internals.is_array(x) and not (x.is_fully_addressable or x.is_fully_replicated)):
        return None
    if jax.dtypes.float0 in (dtype, getattr(x, "dtype", None)):  # the gradient of an integer
        return np.zeros(x.shape, bool)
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
    return sum(int(np.count_nonzero(~np.isfinite(y) if inf else y != y)) for y in views if _may_be_special(y, inf))


class Search:
    """In the results of one executable. A compiled function does it where NumPy would be slow."""

    def __init__(self, compilation: Compilation, inf: bool) -> None:
        types, executable = compilation.executable.result_types, compilation.executable
        self._inf, self._calls, self._is_on_one_device = inf, 0, executable.is_on_one_device
        self._positions = [i for i, x in enumerate(types) if x is not None and x.size and is_inexact(x.dtype)]
        self._witnesses = self._positions
        if len(self._positions) > 1 and compilation.hlo is not None and not inf:  # a quotient loses an infinity
            marks = witnesses(compilation.hlo)[-len(types) :]
            self._witnesses = [i for i in self._positions if marks[i]]
        size = sum(types[i].size * types[i].dtype.itemsize for i in self._witnesses)
        self._first_compiled: float = 1 if size > _SMALL_BYTES else _FEW_CALLS  # until then, copying is quicker
        if executable.is_on_host:  # all that it gains there is more cores
            is_large = size > _LARGE_BYTES * max(len(self._witnesses), _FEW_ARRAYS)
            self._first_compiled = 1 if is_large and not compilation.function.is_builtin else math.inf

    def counts(self, results: Sequence[Any]) -> dict[int, int]:
        """By the position of each result that has some."""
        if not self._witnesses or not self._may_have_some([results[i] for i in self._witnesses]):
            return {}
        return {i: count for i in self._positions if (count := count_special(results[i], self._inf))}

    def _may_have_some(self, results: list[Any]) -> bool:
        self._calls += 1
        if self._calls >= self._first_compiled:
            try:
                return _may_be_special(np.asarray(internals.local_shards(_total()(results))[0]), self._inf)
            except (ValueError, TypeError, RuntimeError):  # such as for a device's results in the host's memory
                self._first_compiled = math.inf
        parts = results if self._is_on_one_device else [y for x in results for y in internals.local_shards(x)]
        return any(_may_be_special(x, self._inf) for x in map(np.asarray, parts))


@cache
def _total() -> Callable[[list[Any]], Any]:
    """A sum has every NaN and infinity of its terms, and is the quickest reduction on every backend."""

    def hlo_watch_total(arrays: list[Any]) -> Any:
        parts = [part for x in arrays for part in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]
        return sum(x.sum(dtype=np.float32) for x in parts)

    return jax.jit(hlo_watch_total)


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
