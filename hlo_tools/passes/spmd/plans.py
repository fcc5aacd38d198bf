"""Choosing how to divide the work of one instruction: a split for each of its factors.

Each operand and result suggests the splits that it has. Where they disagree, each gets its turn to go first, and the
plan that costs least wins.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from hlo_tools.analysis.factor_rules import factors_of
from hlo_tools.analysis.leaves import leaves_of
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.passes.spmd.resharding import combining_cost, resharding_cost
from hlo_tools.passes.spmd.routes import Dims
from hlo_tools.passes.spmd.shards import Shard
from hlo_tools.sharding.factors import Dimensions, Factors, Role
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

# The roles that a rule can divide.
WITH_HALOS = (Role.PARALLEL, Role.SHIFTED)
WITH_SUMS = (Role.PARALLEL, Role.REDUCED)
BY_INDEX = (Role.PARALLEL, Role.INDEXED)

_MAX_LEADERS = 4  # so that an instruction with hundreds of operands is not planned hundreds of times


class Plan(NamedTuple):
    factors: Factors
    splits: tuple[Split, ...]  # for each factor
    operands: tuple[Tiling, ...]  # as the work needs them
    results: tuple[Tiling, ...]  # as the work leaves them
    repeats_work: bool  # some array is split where no factor can be, and those devices all do the same

    def along(self, role: Role) -> Split:
        """The product of the splits of the factors with this role."""
        chosen = (split for split, factor in zip(self.splits, self.factors.factors, strict=True) if factor.role is role)
        return Split.product(chosen, self.results[0].devices)


def split_dimensions(tiling: Tiling, among: Iterable[int]) -> list[int]:
    return [d for d in among if not tiling.splits[d].is_whole]


def dimensions_with(role: Role, plan: Plan, operand: int = 0) -> list[int]:
    """The operand's dimensions that the plan splits along a factor with this role."""
    factors = enumerate(plan.factors.operands[operand])
    chosen = (d for d, dim in factors if any(plan.factors.factors[f].role is role for f in dim))
    return split_dimensions(plan.operands[operand], chosen)


def choose(
    instr: Instruction,
    operands: Sequence[Shard],
    wanted: Sequence[Tiling],
    roles: Collection[Role] = (Role.PARALLEL,),
    factors: Factors | None = None,
) -> Plan:
    """The cheapest plan that splits only factors with these roles. Every operand must be an array."""
    dims = [getattr(leaf, "dims", ()) for leaf in leaves_of(instr.shape)]
    arrays = [*((x.dims, x.tiling) for x in operands), *zip(dims, wanted, strict=True)]
    planner = _Planner(factors or factors_of(instr), arrays, roles)
    plans = [planner.plan(splits) for splits in dict.fromkeys(planner.candidates())]
    if len(plans) == 1:
        return plans[0]

    def cost(plan: Plan) -> tuple[int, int]:
        partial = plan.along(Role.REDUCED) * plan.along(Role.INDEXED).without(plan.results[0].tiles)
        traffic = sum(map(resharding_cost, operands, plan.operands))
        traffic += sum(map(combining_cost, plan.results, [partial] * len(wanted), wanted, dims))
        pairs = zip(plan.factors.factors, plan.splits, strict=True)
        work = math.prod(ceil_div(factor.size, split.count) for factor, split in pairs)
        # A contraction's time is in its arithmetic, so halving that is worth four times the traffic.
        return (traffic * work**2 if isinstance(instr.op, ops.DotLike | ops.Convolution) else traffic), work

    return min(plans, key=cost)


class _Planner:
    def __init__(self, factors: Factors, arrays: Sequence[tuple[Dims, Tiling]], roles: Collection[Role]) -> None:
        self.factors = factors
        self.arrays = (*factors.operands, *factors.results)
        self.manual = max((tiling.manual for _, tiling in arrays), key=lambda split: split.count)
        self.whole = Split.whole(self.manual.devices)
        self.sizes = [factor.size for factor in factors.factors]
        self.allowed = [factor.role in roles for factor in factors.factors]
        # A factor that shares a dimension must divide evenly, and can be split only once those before it are used up.
        self.shared = [dim for dimensions in self.arrays for dim in dimensions if len(dim) > 1]
        self.stranded: list[Split] = []  # what arrays are split by, where no factor can be
        self.offers = [self._offer(dimensions, *array) for dimensions, array in zip(self.arrays, arrays, strict=True)]

    def _offer(self, dimensions: Dimensions, sizes: Dims, tiling: Tiling) -> tuple[tuple[int, Split], ...]:
        """The split that an array has along each of its factors."""
        offer = []
        for dim, size, split in zip(dimensions, sizes, tiling.splits, strict=True):
            for f in dim:
                if split.is_whole or not self.allowed[f]:
                    break
                is_even = any(f in shared for shared in self.shared)
                count = math.gcd(split.count, self.sizes[f]) if is_even else split.count
                part, split = divmod(split, split.count // count)
                offer.append((f, part))
                if count < self.sizes[f]:
                    break
            if not split.is_whole and size > 1:
                self.stranded.append(split)
        return tuple(offer)

    def candidates(self) -> Iterator[tuple[Split, ...]]:
        count = len(self.factors.operands)
        operands, results = (list(dict.fromkeys(filter(None, x))) for x in (self.offers[:count], self.offers[count:]))
        orders = [results + operands]
        if len({*results, *operands}) > 1 or not results:
            orders.append(results)
            for leader in operands[:_MAX_LEADERS]:
                orders += [[leader, *results, *operands], [leader, *operands, *results], [leader]]
        for order in orders:
            splits = self._merged([pair for offer in order for pair in offer])
            yield splits
            if self.stranded:
                yield self._rehomed(splits)

    def _merged(self, offered: Sequence[tuple[int, Split]]) -> tuple[Split, ...]:
        """Take as much of each offer as fits with those before it."""
        splits, used = [self.whole] * len(self.sizes), self.manual
        for f, split in offered:
            if split is not splits[f] and split.starts_with(splits[f]) and self._is_open(f, splits):
                more = split.minor(split.count // splits[f].count).major_independent_of(used)
                splits[f], used = splits[f] * more, used * more
        return tuple(splits)

    def _is_open(self, f: int, splits: Sequence[Split]) -> bool:
        return all(splits[g].count == self.sizes[g] for dim in self.shared if f in dim for g in dim[: dim.index(f)])

    def _rehomed(self, chosen: Sequence[Split]) -> tuple[Split, ...]:
        """Give stranded splits to parallel factors: a sort of split columns sorts split rows instead."""
        splits = list(chosen)
        for stranded in self.stranded:
            if not stranded.independent_of(Split.product(splits, self.whole.devices) * self.manual):
                continue
            for f, factor in enumerate(self.factors.factors):
                divides = factor.size % (splits[f].count * stranded.count) == 0
                if factor.role is Role.PARALLEL and self.allowed[f] and divides and self._is_open(f, splits):
                    splits[f] *= stranded
                    break
        return tuple(splits)

    def plan(self, splits: tuple[Split, ...]) -> Plan:
        devices, count = self.whole.devices, len(self.factors.operands)
        tilings = [
            Tiling([Split.product((splits[f] for f in dim), devices) for dim in dimensions], self.manual)
            for dimensions in self.arrays
        ]
        used = Split.product(splits, devices)
        repeats_work = any(not used.refines(split) for split in self.stranded)
        return Plan(self.factors, splits, tuple(tilings[:count]), tuple(tilings[count:]), repeats_work)
