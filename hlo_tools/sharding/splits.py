"""Splits: the ways to divide one dimension among devices, and their algebra.

A split gives each device a position. A mesh axis is one, and so is a part of an axis or a product of several, but a
split needs no mesh: shardings from different meshes, or with devices in any order, compare and combine alike.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any, ClassVar

Groups = tuple[tuple[int, ...], ...]


class Split:
    """Device d is at `positions[d]`, one of `count` positions, each with the same number of devices.

    Splits are interned, so they compare in one step, and each operation on them is worked out once.
    """

    __slots__ = ("count", "devices", "is_whole", "positions")
    _interned: ClassVar[dict[tuple[int, ...], Split]] = {}

    positions: tuple[int, ...]
    count: int
    devices: int
    is_whole: bool

    def __new__(cls, positions: Iterable[int]) -> Split:
        key = tuple(map(int, positions))
        if key not in cls._interned:
            assert _is_even(key), f"{key} does not share devices out evenly"
            self = object.__new__(cls)
            self.positions, self.count, self.devices, self.is_whole = key, max(key) + 1, len(key), not max(key)
            cls._interned.setdefault(key, self)
        return cls._interned[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.positions,)

    def __repr__(self) -> str:
        return f"Split({self.positions})"

    @staticmethod
    def whole(devices: int) -> Split:
        """No split: all devices are at one position."""
        return _blocks(devices, 1)

    @staticmethod
    def each(devices: int) -> Split:
        """Every device is at a position of its own, its id."""
        return _blocks(devices, devices)

    @staticmethod
    def product(splits: Iterable[Split], devices: int) -> Split:
        """Of independent splits, major first."""
        result = Split.whole(devices)
        for split in splits:
            result *= split
        return result

    def __mul__(self, minor: Split) -> Split:
        """Split by `self`, and each piece again by `minor`, which must be independent of it."""
        return self if minor.is_whole else minor if self.is_whole else _product(self, minor)

    def __divmod__(self, minor_count: int) -> tuple[Split, Split]:
        """The major and the minor split whose product this is. `minor_count` must divide `count`."""
        return _divided(self, minor_count)

    def major(self, count: int) -> Split:
        return _divided(self, self.count // count)[0]

    def minor(self, count: int) -> Split:
        return _divided(self, count)[1]

    def independent_of(self, other: Split) -> bool:
        """Whether every pair of positions holds equally many devices, so that one array can have both splits."""
        return self.is_whole or other.is_whole or _are_independent(self, other)

    def refines(self, other: Split) -> bool:
        """Whether a device's position here determines its position in `other`."""
        return other.is_whole or self is other or _pairs(self, other) == self.count

    def starts_with(self, other: Split) -> bool:
        """Whether `other` is a major part of this, so that each piece here lies within the device's piece there."""
        return self.count % other.count == 0 and self.major(other.count) is other

    def common_major(self, other: Split) -> Split:
        """The finest split that both start with."""
        return self if self is other else _common_major(self, other)

    def major_independent_of(self, other: Split) -> Split:
        """The finest major part of this that is independent of `other`."""
        return self if self.independent_of(other) else _independent_major(self, other)

    def without(self, other: Split) -> Split:
        """What is left of this among devices that agree on `other`: x*y*z without y is x*z.

        The result is independent of `other`, and whole where the two overlap irregularly.
        """
        return self if self.independent_of(other) else _without(self, other)

    def common(self, other: Split) -> Split:
        """What both split by, in no order: x*y and y*z have y in common. Whole where the two overlap irregularly."""
        shared = self.without(self.without(other)).unordered()
        is_factor = all(x.refines(shared) and x.without(shared).count * shared.count == x.count for x in (self, other))
        return shared if is_factor else Split.whole(self.devices)

    def rest(self) -> Split:
        """The split that tells apart the devices at one position, in the order of their ids."""
        return Split.each(self.devices).without(self)

    def unordered(self) -> Split:
        """The same sets of devices, numbered as they first appear. For splits whose order has no meaning."""
        return _unordered(self)

    def groups(self, *kept: Split) -> Groups:
        """The groups of a collective along this split: one device from each position, in their order.

        The members of a group agree on each of `kept`, except where that overlaps this split.
        """
        return _groups(self, tuple(split for split in kept if not split.is_whole))


def _is_even(positions: tuple[int, ...]) -> bool:
    tally = Counter(positions)
    return len(tally) == max(positions) + 1 and len(set(tally.values())) == 1


def _divisors(count: int) -> list[int]:
    """Largest first."""
    return [n for n in range(count, 0, -1) if count % n == 0]


@cache
def _blocks(devices: int, count: int) -> Split:
    return Split(device * count // devices for device in range(devices))


@cache
def _product(major: Split, minor: Split) -> Split:
    assert major.independent_of(minor), f"{major} and {minor} overlap"
    return Split(a * minor.count + b for a, b in zip(major.positions, minor.positions, strict=True))


@cache
def _divided(split: Split, minor_count: int) -> tuple[Split, Split]:
    assert split.count % minor_count == 0, f"{minor_count} does not divide {split.count}"
    return Split(p // minor_count for p in split.positions), Split(p % minor_count for p in split.positions)


@cache
def _pairs(a: Split, b: Split) -> int:
    return len(set(zip(a.positions, b.positions, strict=True)))


@cache
def _are_independent(a: Split, b: Split) -> bool:
    tally = Counter(zip(a.positions, b.positions, strict=True))
    return len(tally) == a.count * b.count and len(set(tally.values())) == 1


@cache
def _common_major(a: Split, b: Split) -> Split:
    return next(a.major(n) for n in _divisors(math.gcd(a.count, b.count)) if a.major(n) is b.major(n))


@cache
def _independent_major(split: Split, other: Split) -> Split:
    return next(split.major(n) for n in _divisors(split.count) if split.major(n).independent_of(other))


@cache
def _without(split: Split, other: Split) -> Split:
    pairs = list(zip(other.positions, split.positions, strict=True))
    distinct = sorted(set(pairs))
    ranks = dict(zip(distinct, _ranks(outer for outer, _ in distinct), strict=True))
    positions = tuple(ranks[pair] for pair in pairs)
    is_regular = _is_even(positions) and Split(positions).independent_of(other)
    return Split(positions) if is_regular else Split.whole(split.devices)


@cache
def _unordered(split: Split) -> Split:
    numbers = {position: number for number, position in enumerate(dict.fromkeys(split.positions))}
    return Split(numbers[position] for position in split.positions)


@cache
def _groups(split: Split, kept: tuple[Split, ...]) -> Groups:
    held = split
    for other in kept:
        held = other.without(held) * held
    groups: dict[tuple[int, int], list[int]] = {}
    for device, (place, copy) in enumerate(zip(held.positions, held.rest().positions, strict=True)):
        groups.setdefault((place // split.count, copy), [0] * split.count)[place % split.count] = device
    return tuple(map(tuple, groups.values()))


def _ranks(keys: Iterable[Hashable]) -> list[int]:
    """For each key, how often it came before."""
    seen: Counter[Hashable] = Counter()
    ranks = []
    for key in keys:
        ranks.append(seen[key])
        seen[key] += 1
    return ranks
