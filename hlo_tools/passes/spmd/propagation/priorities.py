"""Which steps an instruction takes, and when. What costs no communication is settled before what may."""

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
from hlo_tools.passes.spmd.propagation.step import Member, Step
from hlo_tools.sharding.factors import Role

Dims = tuple[int, ...]


class Priority(enum.IntEnum):
    """A step runs only when none of an earlier priority has anything left to do."""

    BOUNDARY = 0  # the two sides of a manual region's border, and the members of a sharding group
    SAME_VALUE = 1  # constraints, and the edges of tuples, calls, loops and branches
    SAME_ELEMENTS = 2  # elementwise operations, reshapes and transposes
    FORWARD = 3  # from operands to results, along parallel factors
    BOTH_WAYS = 4
    ALL_FACTORS = 5  # also those along which devices must exchange or combine data
    BROADCAST = 6  # a broadcast is free under any sharding, so its users choose first


_KEEP_ELEMENTS = (ops.Reshape, ops.Transpose, ops.BitcastConvert)


def steps_of(instr: Instruction, dims: Sequence[Dims]) -> Iterator[tuple[Priority, Step]]:
    """`dims` and each step's members are those of the operands, and then of the result's leaves."""
    table, op, inputs = factors_of(instr), instr.op, len(instr.operands)
    sizes = tuple(factor.size for factor in table.factors)
    parallel = frozenset(n for n, factor in enumerate(table.factors) if factor.role is Role.PARALLEL)
    divisible = frozenset(n for n, factor in enumerate(table.factors) if factor.role is not Role.WHOLE)
    if isinstance(op, ops.Sort):  # it trades a split of its dimension for another, and back, sooner than gather
        divisible = frozenset(range(len(sizes)))
    weights = _weights(instr, dims)

    def step(active: frozenset[int], *, backward: bool = True, forward: bool = True) -> Step:
        learners = [backward] * inputs + [forward] * len(table.results)
        return Step(sizes, active, tuple(map(Member, dims, table.operands + table.results, learners, weights)))

    if not divisible or not inputs:
        return
    if marker(instr) == CONSTRAINT:
        way = allowed_direction(instr) or "BOTH"
        forward, backward = way in ("FORWARD", "BOTH"), way in ("BACKWARD", "BOTH")
        yield Priority.SAME_VALUE, step(parallel, backward=backward, forward=forward)
    elif op.traits & Trait.ELEMENTWISE or isinstance(op, _KEEP_ELEMENTS):
        yield Priority.SAME_ELEMENTS, step(parallel)
    elif isinstance(op, ops.Broadcast):
        yield Priority.BOTH_WAYS, step(parallel, forward=False)
        yield Priority.BROADCAST, step(parallel)
    else:
        yield Priority.FORWARD, step(parallel, backward=False)
        yield Priority.BOTH_WAYS, step(parallel)
        if divisible != parallel:
            yield Priority.ALL_FACTORS, step(divisible)


def _weights(instr: Instruction, dims: Sequence[Dims]) -> list[int]:
    """The larger array stays where it is. Of equal ones a result goes first, since its users have asked for it."""
    inputs = len(instr.operands)
    if isinstance(instr.op, ops.Gather):  # the indices bring the batch, whose split suits all that follows
        return [0, 1, 2]
    return [2 * math.prod(sizes) + (number >= inputs) for number, sizes in enumerate(dims)]


@lru_cache(1 << 12)
def identity(dims: Dims, members: int = 2) -> Step:
    """The step among arrays that should be split alike."""
    member = Member(dims, tuple((d,) for d in range(len(dims))), True, 0)
    return Step(dims, frozenset(range(len(dims))), (member,) * members)


def border(outer: Dims, inner: Dims) -> Step:
    """The step between an array and its piece in a manual region: an outer dimension is the pieces times the inner."""
    rank = len(inner)
    pieces = tuple(whole // piece if piece else 1 for whole, piece in zip(outer, inner, strict=True))
    outside = Member(outer, tuple((rank + d, d) for d in range(rank)), True, 0)
    return Step(inner + pieces, frozenset(range(rank)), (outside, identity(inner).members[0]))
