"""Tilings: what a sharding means for one array, whichever way it was spelled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from hlo_tools.sharding.splits import Groups, Split

Array = npt.NDArray[Any]


class Tiling:
    """One split for each dimension, all independent. Devices that agree on all of them hold copies. Interned.

    Devices that differ on `manual` hold different arrays altogether, as in a `shard_map`. Those that differ on
    `unreduced` hold terms of a sum. If `device` is set, the sharding is maximal: that device alone holds the array.
    """

    __slots__ = ("device", "devices", "is_replicated", "manual", "splits", "tiles", "unreduced", "used")
    _interned: ClassVar[dict[tuple[Any, ...], Tiling]] = {}

    splits: tuple[Split, ...]
    manual: Split
    unreduced: Split
    device: int | None
    devices: int
    tiles: Split  # the product of `splits`
    used: Split  # and of `manual` and `unreduced` too
    is_replicated: bool

    def __new__(
        cls, splits: Iterable[Split], manual: Split, unreduced: Split | None = None, device: int | None = None
    ) -> Tiling:
        key = (tuple(splits), manual, unreduced, device)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls._create(*key))

    @classmethod
    def _create(cls, splits: tuple[Split, ...], manual: Split, unreduced: Split | None, device: int | None) -> Tiling:
        if unreduced is None or (manual, unreduced) != (manual.unordered(), unreduced.unordered()):
            return cls(splits, manual.unordered(), (unreduced or Split.whole(manual.devices)).unordered(), device)
        self = object.__new__(cls)
        self.splits, self.manual, self.unreduced, self.device = splits, manual, unreduced, device
        self.devices = manual.devices
        self.tiles = Split.product(splits, self.devices)
        self.used = self.tiles * manual * unreduced
        self.is_replicated = self.used.is_whole and device is None
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiling, (self.splits, self.manual, self.unreduced, self.device)

    def __repr__(self) -> str:
        return f"Tiling({self.splits}, {self.manual}, {self.unreduced}, {self.device})"

    @staticmethod
    def replicated(rank: int, devices: int) -> Tiling:
        whole = Split.whole(devices)
        return Tiling((whole,) * rank, whole)

    @staticmethod
    def fully_manual(rank: int, devices: int) -> Tiling:
        return Tiling((Split.whole(devices),) * rank, Split.each(devices))

    @staticmethod
    def maximal(rank: int, devices: int, device: int) -> Tiling:
        whole = Split.whole(devices)
        return Tiling((whole,) * rank, whole, whole, device)

    @property
    def rank(self) -> int:
        return len(self.splits)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(split.count for split in self.splits)

    def with_splits(self, splits: Iterable[Split]) -> Tiling:
        """With these splits of its dimensions, and the same `manual` and `unreduced`. The result is never maximal."""
        return Tiling(splits, self.manual, self.unreduced)

    def with_split(self, dimension: int, split: Split) -> Tiling:
        return self.with_splits((*self.splits[:dimension], split, *self.splits[dimension + 1 :]))

    def unsplit(self, rank: int | None = None) -> Tiling:
        """No dimension split and nothing unreduced, in the same manual region."""
        return Tiling((Split.whole(self.devices),) * (self.rank if rank is None else rank), self.manual)

    def groups(self, along: Split) -> Groups:
        """The groups of a collective along a split, whose members agree on all else that this tiling uses."""
        return along.groups(self.used)

    def shard_dims(self, dims: Sequence[int]) -> tuple[int, ...]:
        """Rounded up: where a split does not divide its dimension, the last shards end in padding."""
        return tuple(-(-size // split.count) for size, split in zip(dims, self.splits, strict=True))

    def window(self, dims: Sequence[int], device: int) -> tuple[slice, ...]:
        """The part of the whole array that `device` holds, without padding."""
        return tuple(
            slice(min(split.positions[device] * step, size), min((split.positions[device] + 1) * step, size))
            for size, step, split in zip(dims, self.shard_dims(dims), self.splits, strict=True)
        )

    def shard_of(self, array: Array, device: int) -> Array:
        """Padded with zero bits, and perhaps a view. If unreduced, one device gets the values and the others -0."""
        part, dims = array[self.window(array.shape, device) or ...], self.shard_dims(array.shape)
        if self.unreduced.positions[device]:
            return np.negative(np.zeros(dims, array.dtype)) if array.dtype != bool else np.zeros(dims, bool)
        if part.shape == dims:
            return np.asarray(part)
        padded = np.zeros(dims, array.dtype)
        padded[tuple(map(slice, part.shape))] = part
        return padded

    def assemble(self, shards: Sequence[Array], dims: Sequence[int]) -> Array:
        """The whole array from every device's shard. Of several copies, that of the lowest device counts."""
        if self.tiles.is_whole and self.unreduced.is_whole:
            return shards[max(self.device or 0, 0)]  # a negative id is the host's
        whole = np.empty(dims, shards[0].dtype)
        for first, *others in self._terms():
            window = self.window(dims, first)
            total = sum((shards[device] for device in others), shards[first])
            whole[window] = total[tuple(slice(part.stop - part.start) for part in window)]
        return whole

    def _terms(self) -> Groups:
        """For each tile, devices whose shards add up to it."""
        groups = reversed(self.groups(self.unreduced))
        return tuple({self.tiles.positions[group[0]]: group for group in groups}.values())
