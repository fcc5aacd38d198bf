"""One step of propagation: what the arrays of one instruction learn from each other.

Each array's splits are projected onto the instruction's factors. Each factor then takes the finest split that it has in
any array, and offers it to the others. A split is only ever refined, so repeating the step comes to an end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.sharding.factors import Dimensions
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling


class Freedom(NamedTuple):
    """How far propagation may refine an array's tiling."""

    dimensions: frozenset[int]  # the open ones
    evenly: bool = False  # shards may not end in padding
    barred: Split | None = None  # what the splits to come must be independent of


CLOSED = Freedom(frozenset())


class Member(NamedTuple):
    """An array's part in a step."""

    dims: tuple[int, ...]
    factors: Dimensions
    learns: bool
    weight: int  # where two factors want the same devices, that from the heavier array wins


class Step(NamedTuple):
    sizes: tuple[int, ...]  # of each factor
    active: frozenset[int]  # the factors that carry splits across
    members: tuple[Member, ...]


def refine(step: Step, tilings: Sequence[Tiling], freedoms: Sequence[Freedom]) -> list[Tiling]:
    """The members' tilings after the step."""
    held = [_project(step, member, tiling) for member, tiling in zip(step.members, tilings, strict=True)]
    offers = _offers(step, held)
    refined = list(tilings)
    for number, (member, freedom) in enumerate(zip(step.members, freedoms, strict=True)):
        if member.learns and freedom.dimensions:
            refined[number] = _accept(step, member, freedom, refined[number], offers)
    return refined


def _project(step: Step, member: Member, tiling: Tiling) -> dict[int, Split]:
    """Each factor's split. In a compound dimension, a factor has one only if those before it are split to the end."""
    splits: dict[int, Split] = {}
    for factors, rest in zip(member.factors, tiling.splits, strict=True):
        for factor in factors:
            count = rest.count if len(factors) == 1 else math.gcd(rest.count, step.sizes[factor])
            if count > 1:
                splits[factor], rest = divmod(rest, rest.count // count)
            if count != step.sizes[factor]:
                break
    return splits


def _offers(step: Step, held: Sequence[dict[int, Split]]) -> dict[int, Split]:
    """A split for each active factor that has one, in the order in which they get to claim devices."""
    offers: dict[int, Split] = {}
    for _, splits in sorted(zip(step.members, held, strict=True), key=lambda pair: -pair[0].weight):
        for factor, split in splits.items():
            if factor in step.active and split.starts_with(offers.setdefault(factor, split)):
                offers[factor] = split
    return offers


def _accept(step: Step, member: Member, freedom: Freedom, tiling: Tiling, offers: dict[int, Split]) -> Tiling:
    places = {factor: d for d in freedom.dimensions for factor in member.factors[d]}
    for d in dict.fromkeys(places[factor] for factor in offers if factor in places):
        current, size = tiling.splits[d], member.dims[d]
        wanted = _compose(step, member.factors[d], offers, current)
        if wanted is current or not wanted.starts_with(current):
            continue
        added = wanted.minor(wanted.count // current.count).major_independent_of(tiling.used)
        if freedom.barred:
            added = added.major_independent_of(freedom.barred).major_independent_of(tiling.used)
        if freedom.evenly:
            added = added.major(math.gcd(added.count, size // current.count if size % current.count == 0 else 1))
        tiling = tiling.with_split(d, current * added)
    return tiling


def _compose(step: Step, factors: tuple[int, ...], offers: dict[int, Split], current: Split) -> Split:
    """The split of a dimension whose factors take their offers, or else keep their part of `current`."""
    if len(factors) == 1:
        return offers[factors[0]]
    composed = Split.whole(current.devices)
    for factor in factors:
        size = step.sizes[factor]
        split = offers.get(factor) or current.minor(current.count // math.gcd(current.count, composed.count))
        split = split.major(math.gcd(split.count, size)).major_independent_of(composed)
        composed *= split
        if split.count != size:
            break
    return composed
