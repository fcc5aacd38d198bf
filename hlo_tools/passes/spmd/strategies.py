"""Choosing the sharding strategy of one instruction: a split for each of its factors.

Each operand's and result's tiling is projected onto the factors. Where the projections conflict, they are merged in
several orders, and the strategy that costs least wins.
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

# The roles of the factors that a partitioning rule can split.
WITH_HALOS = (Role.PARALLEL, Role.SHIFTED)
WITH_SUMS = (Role.PARALLEL, Role.REDUCED)
BY_INDEX = (Role.PARALLEL, Role.INDEXED)

_MAX_FIRST_OPERANDS = 4  # that are tried first in a merge: an instruction may have hundreds of operands


class ShardingStrategy(NamedTuple):
    """How the work of one instruction is divided among the devices."""

    factors: Factors
    splits: tuple[Split, ...]  # for each factor
    operands: tuple[Tiling, ...]  # the tilings that the local computation needs
    results: tuple[Tiling, ...]  # and those that it produces
    repeats_work: bool  # an array has a split that no factor can take, so those devices compute the same values

    def along(self, role: Role) -> Split:
        """The product of the splits of the factors with this role."""
        chosen = (split for split, factor in zip(self.splits, self.factors.factors, strict=True) if factor.role is role)
        return Split.product(chosen, self.results[0].devices)


def split_dimensions(tiling: Tiling, among: Iterable[int]) -> list[int]:
    return [d for d in among if not tiling.splits[d].is_whole]


def dimensions_with(role: Role, strategy: ShardingStrategy, operand: int = 0) -> list[int]:
    """The operand's dimensions that the strategy splits along a factor with this role."""
    factors = enumerate(strategy.factors.operands[operand])
    chosen = (d for d, dim in factors if any(strategy.factors.factors[f].role is role for f in dim))
    return split_dimensions(strategy.operands[operand], chosen)


def choose_strategy(
    instr: Instruction,
    operands: Sequence[Shard],
    wanted: Sequence[Tiling],
    roles: Collection[Role] = (Role.PARALLEL,),
    factors: Factors | None = None,
) -> ShardingStrategy:
    """The cheapest strategy that splits only factors with these roles. Every operand must be an array."""
    dims = [getattr(leaf, "dims", ()) for leaf in leaves_of(instr.shape)]
    arrays = [*((x.dims, x.tiling) for x in operands), *zip(dims, wanted, strict=True)]
    search = _StrategySearch(factors or factors_of(instr), arrays, roles)
    strategies = [search.strategy(splits) for splits in dict.fromkeys(search.candidates())]
    if len(strategies) == 1:
        return strategies[0]

    def cost(strategy: ShardingStrategy) -> tuple[int, int]:
        partial = strategy.along(Role.REDUCED) * strategy.along(Role.INDEXED).without(strategy.results[0].tiles)
        partial = partial.without(partial.common(wanted[0].unreduced))
        traffic = sum(map(resharding_cost, operands, strategy.operands))
        traffic += sum(map(combining_cost, strategy.results, [partial] * len(wanted), wanted, dims))
        pairs = zip(strategy.factors.factors, strategy.splits, strict=True)
        work = math.prod(ceil_div(factor.size, split.count) for factor, split in pairs)
        # A contraction's time is in its arithmetic, so halving that is worth four times the traffic.
        return (traffic * work**2 if isinstance(instr.op, ops.DotLike | ops.Convolution) else traffic), work

    return min(strategies, key=cost)


class _StrategySearch:
    def __init__(self, factors: Factors, arrays: Sequence[tuple[Dims, Tiling]], roles: Collection[Role]) -> None:
        self.factors = factors
        self.arrays = (*factors.operands, *factors.results)
        self.manual = max((tiling.manual for _, tiling in arrays), key=lambda split: split.count)
        self.whole = Split.whole(self.manual.devices)
        self.sizes = [factor.size for factor in factors.factors]
        self.allowed = [factor.role in roles for factor in factors.factors]
        # A factor that shares a dimension must divide evenly, and is split only after those before it are fully split.
        self.shared = [dim for dimensions in self.arrays for dim in dimensions if len(dim) > 1]
        self.unassigned: list[Split] = []  # splits of the arrays that no factor can take
        self.projections = [
            self._project(dimensions, *array) for dimensions, array in zip(self.arrays, arrays, strict=True)
        ]

    def _project(self, dimensions: Dimensions, sizes: Dims, tiling: Tiling) -> tuple[tuple[int, Split], ...]:
        """The split that an array has along each of its factors."""
        projection = []
        for dim, size, split in zip(dimensions, sizes, tiling.splits, strict=True):
            for f in dim:
                if split.is_whole or not self.allowed[f]:
                    break
                is_even = any(f in shared for shared in self.shared)
                count = math.gcd(split.count, self.sizes[f]) if is_even else split.count
                part, split = divmod(split, split.count // count)
                projection.append((f, part))
                if count < self.sizes[f]:
                    break
            if not split.is_whole and size > 1:
                self.unassigned.append(split)
        return tuple(projection)

    def candidates(self) -> Iterator[tuple[Split, ...]]:
        count = len(self.factors.operands)
        operands, results = (
            list(dict.fromkeys(filter(None, x))) for x in (self.projections[:count], self.projections[count:])
        )
        orders = [results + operands]
        if len({*results, *operands}) > 1 or not results:
            orders.append(results)
            for first in operands[:_MAX_FIRST_OPERANDS]:
                orders += [[first, *results, *operands], [first, *operands, *results], [first]]
        for order in orders:
            splits = self._merged([pair for projection in order for pair in projection])
            yield splits
            if self.unassigned:
                yield self._reassigned(splits)

    def _merged(self, proposed: Sequence[tuple[int, Split]]) -> tuple[Split, ...]:
        """Give each factor as much of its proposed split as is independent of the splits already taken."""
        splits, used = [self.whole] * len(self.sizes), self.manual
        for f, split in proposed:
            if split is not splits[f] and split.starts_with(splits[f]) and self._can_split(f, splits):
                more = split.minor(split.count // splits[f].count).major_independent_of(used)
                splits[f], used = splits[f] * more, used * more
        return tuple(splits)

    def _can_split(self, f: int, splits: Sequence[Split]) -> bool:
        """Whether all factors that are major to `f` in some dimension are fully split."""
        return all(splits[g].count == self.sizes[g] for dim in self.shared if f in dim for g in dim[: dim.index(f)])

    def _reassigned(self, chosen: Sequence[Split]) -> tuple[Split, ...]:
        """Move the unassigned splits to parallel factors: a sort along a split dimension splits its batch instead."""
        splits = list(chosen)
        for unassigned in self.unassigned:
            if not unassigned.independent_of(Split.product(splits, self.whole.devices) * self.manual):
                continue
            for f, factor in enumerate(self.factors.factors):
                divides = factor.size % (splits[f].count * unassigned.count) == 0
                if factor.role is Role.PARALLEL and self.allowed[f] and divides and self._can_split(f, splits):
                    splits[f] *= unassigned
                    break
        return tuple(splits)

    def strategy(self, splits: tuple[Split, ...]) -> ShardingStrategy:
        devices, count = self.whole.devices, len(self.factors.operands)
        tilings = [
            Tiling([Split.product((splits[f] for f in dim), devices) for dim in dimensions], self.manual)
            for dimensions in self.arrays
        ]
        used = Split.product(splits, devices)
        repeats_work = any(not used.refines(split) for split in self.unassigned)
        return ShardingStrategy(self.factors, splits, tuple(tilings[:count]), tuple(tilings[count:]), repeats_work)
