"""The propagation rules of an instruction, and their priorities. Those that imply no communication run first."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from hlo_tools.analysis.annotations import marker
from hlo_tools.analysis.factor_rules import factors_of
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.sharding_annotations import CONSTRAINT, allowed_direction
from hlo_tools.passes.spmd.propagation.projection import PropagationRule, RuleMember
from hlo_tools.sharding.factors import Role

Dims = tuple[int, ...]


class Priority(enum.IntEnum):
    """A propagator runs only when all those of an earlier priority have reached a fixed point."""

    BOUNDARY = 0  # the two sides of a manual region's boundary, and the members of a sharding group
    SAME_VALUE = 1  # constraints, and the edges of tuples, calls, loops and branches
    SAME_ELEMENTS = 2  # elementwise operations, reshapes and transposes
    FORWARD = 3  # from operands to results, along parallel factors
    BOTH_WAYS = 4
    ALL_FACTORS = 5  # also those along which devices must exchange or combine data
    BROADCAST = 6  # a broadcast is free under any sharding, so its users choose first


_KEEP_ELEMENTS = (ops.Reshape, ops.Transpose, ops.BitcastConvert)


def rules_of(instr: Instruction, dims: Sequence[Dims]) -> Iterator[tuple[Priority, PropagationRule]]:
    """`dims` and each rule's members are those of the operands, and then of the result's leaves."""
    table, op, inputs = factors_of(instr), instr.op, len(instr.operands)
    sizes = tuple(factor.size for factor in table.factors)
    parallel = frozenset(n for n, factor in enumerate(table.factors) if factor.role is Role.PARALLEL)
    divisible = frozenset(n for n, factor in enumerate(table.factors) if factor.role is not Role.WHOLE)
    if isinstance(op, ops.Sort):  # its dimension may stay split: the partitioner moves that split by all-to-all
        divisible = frozenset(range(len(sizes)))
    weights = _weights(instr, dims)

    def rule(active: frozenset[int], *, backward: bool = True, forward: bool = True) -> PropagationRule:
        refinable = [backward] * inputs + [forward] * len(table.results)
        return PropagationRule(
            sizes, active, tuple(map(RuleMember, dims, table.operands + table.results, refinable, weights))
        )

    if not divisible or not inputs:
        return
    if marker(instr) == CONSTRAINT:
        way = allowed_direction(instr) or "BOTH"
        forward, backward = way in ("FORWARD", "BOTH"), way in ("BACKWARD", "BOTH")
        yield Priority.SAME_VALUE, rule(parallel, backward=backward, forward=forward)
    elif op.traits & Trait.ELEMENTWISE or isinstance(op, _KEEP_ELEMENTS):
        yield Priority.SAME_ELEMENTS, rule(parallel)
    elif isinstance(op, ops.Broadcast):
        yield Priority.BOTH_WAYS, rule(parallel, forward=False)
        yield Priority.BROADCAST, rule(parallel)
    else:
        yield Priority.FORWARD, rule(parallel, backward=False)
        yield Priority.BOTH_WAYS, rule(parallel)
        if divisible != parallel:
            yield Priority.ALL_FACTORS, rule(divisible)


def _weights(instr: Instruction, dims: Sequence[Dims]) -> list[int]:
    """The larger array keeps its split. Among equals a result wins, since its split comes from its users."""
    inputs = len(instr.operands)
    if isinstance(instr.op, ops.Gather):  # the indices carry the batch's split, which later instructions need too
        return [0, 1, 2]
    return [2 * math.prod(sizes) + (number >= inputs) for number, sizes in enumerate(dims)]


@lru_cache(1 << 12)
def identity(dims: Dims, members: int = 2) -> PropagationRule:
    """The rule among arrays that should be split alike."""
    member = RuleMember(dims, tuple((d,) for d in range(len(dims))), True, 0)
    return PropagationRule(dims, frozenset(range(len(dims))), (member,) * members)


def boundary(outer: Dims, inner: Dims) -> PropagationRule:
    """Between a global array and the local one in a manual region: each outer size is a multiple of the inner."""
    rank = len(inner)
    pieces = tuple(whole // piece if piece else 1 for whole, piece in zip(outer, inner, strict=True))
    outside = RuleMember(outer, tuple((rank + d, d) for d in range(rank)), True, 0)
    return PropagationRule(inner + pieces, frozenset(range(rank)), (outside, identity(inner).members[0]))
