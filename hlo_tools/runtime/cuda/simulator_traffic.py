"""Counting a kernel's memory traffic from the addresses of its requests, by the rules of a GPU from Volta on.

A request is one load, store or atomic of one warp. Global memory serves it in sectors. Shared memory serves it in
wavefronts, in each of which a bank delivers one word, to any number of threads. No cache is modelled.
"""

from __future__ import annotations

import ctypes
import mmap
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hlo_tools.errors import HloError
from hlo_tools.runtime.cuda.simulator_state import BUCKET_BITS, LANES, Request, RequestTable

SECTOR_BYTES = 32
_BANKS, _BANK_BYTES = 32, 4
_CAPACITY = 1 << 22  # rows; the host gives memory only to those that are used
_BATCH = 1 << 12  # rows that are counted at a time

_Addresses = NDArray[np.int64]  # a row for each request and a column for each lane; 0 if the lane is idle


@dataclass
class GlobalTraffic:
    requests: int = 0
    sectors: int = 0
    bytes_used: int = 0  # a byte that several threads of a request access counts once

    @property
    def bytes_fetched(self) -> int:
        return self.sectors * SECTOR_BYTES

    def count(self, addresses: _Addresses, nbytes: int) -> None:
        """Accesses are aligned to their size, so none crosses a sector, and two are the same or are disjoint."""
        ordered = np.sort(addresses)
        self.requests += len(addresses)
        self.sectors += int(np.count_nonzero(_firsts(ordered // SECTOR_BYTES)))
        self.bytes_used += int(np.count_nonzero(_firsts(ordered))) * nbytes


@dataclass
class SharedTraffic:
    requests: int = 0
    wavefronts: int = 0
    bank_conflicts: int = 0  # the wavefronts beyond those that the requests need with the best addresses

    def count(self, addresses: _Addresses, nbytes: int, *, may_pair: bool) -> None:
        """A wavefront moves 128 bytes, so accesses of 8 or 16 bytes are served by half or quarter warps.

        These groups are twice as large for a load whose threads ask for the same address in pairs.
        """
        width = max(nbytes, _BANK_BYTES)
        group = _BANKS * _BANK_BYTES // width
        self.requests += len(addresses)
        if may_pair and group < LANES:
            paired = _is_paired(addresses, 1) | _is_paired(addresses, 2)
            self._count_groups(addresses[paired].reshape(-1, 2 * group), width)
            addresses = addresses[~paired]
        self._count_groups(addresses.reshape(-1, group), width)

    def _count_groups(self, addresses: _Addresses, width: int) -> None:
        """An aligned access of several words meets a conflict in all of its banks or in none."""
        units, places = np.sort(addresses // width), _BANKS * _BANK_BYTES // width
        banks = np.arange(len(units))[:, None] * places + units % places
        depths = np.bincount(banks[_firsts(units)], minlength=len(units) * places).reshape(-1, places).max(axis=1)
        self.wavefronts += int(depths.sum())
        self.bank_conflicts += int((depths[depths > 0] - 1).sum())


def _firsts(ordered: _Addresses) -> NDArray[np.bool_]:
    """Marks one of each distinct number but 0 in each sorted row."""
    return np.asarray(np.diff(ordered, prepend=0) != 0)


def _is_paired(addresses: _Addresses, distance: int) -> NDArray[np.bool_]:
    partners = addresses[:, np.arange(LANES) ^ distance]
    return np.asarray(((addresses == partners) | (addresses == 0) | (partners == 0)).all(axis=1))


@dataclass
class Traffic:
    """Of all the launches of one kernel. An atomic counts as a store."""

    launches: int = 0
    global_loads: GlobalTraffic = field(default_factory=GlobalTraffic)
    global_stores: GlobalTraffic = field(default_factory=GlobalTraffic)
    shared_loads: SharedTraffic = field(default_factory=SharedTraffic)
    shared_stores: SharedTraffic = field(default_factory=SharedTraffic)

    @property
    def bytes_fetched(self) -> int:
        """In the sectors of loads and of stores."""
        return self.global_loads.bytes_fetched + self.global_stores.bytes_fetched

    @property
    def bytes_used(self) -> int:
        return self.global_loads.bytes_used + self.global_stores.bytes_used


class RequestLog:
    """The table that kernels fill, by `backend/gpu/simulator/requests.py`."""

    def __init__(self) -> None:
        self._rows = np.frombuffer(mmap.mmap(-1, _CAPACITY * ctypes.sizeof(Request)), np.dtype(Request))
        self._buckets = np.zeros(1 << BUCKET_BITS, np.int64)
        self._table = RequestTable(self._rows.ctypes.data, self._buckets.ctypes.data, _CAPACITY)
        self.address = ctypes.addressof(self._table)

    @property
    def has_batch(self) -> bool:
        return bool(self._table.count >= _BATCH)

    def drain(self, traffic: Traffic, shared: range, private: range) -> None:
        """Count the requests, and forget them. Those for the threads' `private` memory are left out."""
        if self._table.count >= _CAPACITY:
            raise HloError(f"a block makes over {_CAPACITY - _BATCH:,} memory requests, which are too many to count")
        rows = self._rows[1 : self._table.count + 1]
        for first in range(0, len(rows), _BATCH):
            _count(traffic, rows[first : first + _BATCH], shared, private)
        rows["addresses"] = self._buckets[:] = self._table.count = 0


def _count(traffic: Traffic, rows: NDArray[np.void], shared: range, private: range) -> None:
    some_address = rows["addresses"].max(axis=1)
    is_shared, is_private = ((some_address >= x.start) & (some_address < x.stop) for x in (shared, private))
    for nbytes in np.unique(rows["nbytes"]).tolist():
        for writes, in_global, in_shared in (
            (False, traffic.global_loads, traffic.shared_loads),
            (True, traffic.global_stores, traffic.shared_stores),
        ):
            chosen = (rows["nbytes"] == nbytes) & (rows["writes"] == writes) & ~is_private
            in_global.count(rows["addresses"][chosen & ~is_shared], nbytes)
            in_shared.count(rows["addresses"][chosen & is_shared], nbytes, may_pair=not writes)
