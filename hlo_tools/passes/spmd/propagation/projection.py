"""Propagating splits among the operands and results of one instruction.

Each array's splits are projected onto the instruction's factors. Each factor then takes the finest split that it has in
any array, and the other arrays adopt it. A split is only ever refined, so propagation terminates.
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
    barred: Split | None = None  # any split that is added must be independent of this


CLOSED = Freedom(frozenset())


class RuleMember(NamedTuple):
    """An operand or a result, as a rule sees it."""

    dims: tuple[int, ...]
    factors: Dimensions
    is_refinable: bool  # whether the rule may refine its tiling
    weight: int  # where two factors need the same devices, the split from the heavier array wins


class PropagationRule(NamedTuple):
    """Along which factors splits may pass between some arrays."""

    sizes: tuple[int, ...]  # of each factor
    active: frozenset[int]  # the factors along which splits pass
    members: tuple[RuleMember, ...]


def refine(rule: PropagationRule, tilings: Sequence[Tiling], freedoms: Sequence[Freedom]) -> list[Tiling]:
    """The members' tilings after applying the rule once."""
    held = [_project(rule, member, tiling) for member, tiling in zip(rule.members, tilings, strict=True)]
    proposals = _proposals(rule, held)
    refined = list(tilings)
    for number, (member, freedom) in enumerate(zip(rule.members, freedoms, strict=True)):
        if member.is_refinable and freedom.dimensions:
            refined[number] = _accept(rule, member, freedom, refined[number], proposals)
    return refined


def _project(rule: PropagationRule, member: RuleMember, tiling: Tiling) -> dict[int, Split]:
    """Each factor's split. In a compound dimension, a factor has one only if those before it are fully split."""
    splits: dict[int, Split] = {}
    for factors, rest in zip(member.factors, tiling.splits, strict=True):
        for factor in factors:
            count = rest.count if len(factors) == 1 else math.gcd(rest.count, rule.sizes[factor])
            if count > 1:
                splits[factor], rest = divmod(rest, rest.count // count)
            if count != rule.sizes[factor]:
                break
    return splits


def _proposals(rule: PropagationRule, held: Sequence[dict[int, Split]]) -> dict[int, Split]:
    """A split for each active factor that has one, those from the heaviest arrays first."""
    proposals: dict[int, Split] = {}
    for _, splits in sorted(zip(rule.members, held, strict=True), key=lambda pair: -pair[0].weight):
        for factor, split in splits.items():
            if factor in rule.active and split.starts_with(proposals.setdefault(factor, split)):
                proposals[factor] = split
    return proposals


def _accept(
    rule: PropagationRule, member: RuleMember, freedom: Freedom, tiling: Tiling, proposals: dict[int, Split]
) -> Tiling:
    places = {factor: d for d in freedom.dimensions for factor in member.factors[d]}
    for d in dict.fromkeys(places[factor] for factor in proposals if factor in places):
        current, size = tiling.splits[d], member.dims[d]
        wanted = _compose(rule, member.factors[d], proposals, current)
        if wanted is current or not wanted.starts_with(current):
            continue
        added = wanted.minor(wanted.count // current.count).major_independent_of(tiling.used)
        if freedom.barred:
            added = added.major_independent_of(freedom.barred).major_independent_of(tiling.used)
        if freedom.evenly:
            added = added.major(math.gcd(added.count, size // current.count if size % current.count == 0 else 1))
        tiling = tiling.with_split(d, current * added)
    return tiling


def _compose(rule: PropagationRule, factors: tuple[int, ...], proposals: dict[int, Split], current: Split) -> Split:
    """The split of a dimension whose factors take the proposed splits, or else keep their part of `current`."""
    if len(factors) == 1:
        return proposals[factors[0]]
    composed = Split.whole(current.devices)
    for factor in factors:
        size = rule.sizes[factor]
        split = proposals.get(factor) or current.minor(current.count // math.gcd(current.count, composed.count))
        split = split.major(math.gcd(split.count, size)).major_independent_of(composed)
        composed *= split
        if split.count != size:
            break
    return composed
