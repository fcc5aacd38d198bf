"""Fewer and plainer dots."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hlo_tools.analysis.dimensions import dot_dimensions, others
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import SliceDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, predecessors
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import Permit, computation_pass
from hlo_tools.passes.rewriting import rule_pass

RULES = rule_pass("batch-dot-simplification", "Remove the batch dimensions of size 1 from each dot.")


@RULES.rule(ops.Dot, static_only=True)
def drop_unit_batches(instr: Instruction[ops.Dot], b: Builder) -> Instruction | None:
    """dot(x[1,m,k], y[1,k,n]) -> reshape(dot(x[m,k], y[k,n]))"""
    op, (lhs, rhs) = instr.op, instr.operands
    units = [i for i in range(len(op.lhs_batch_dims)) if instr.array.dims[i] == 1]
    if not units:
        return None
    left = others(lhs.array.rank, *(op.lhs_batch_dims[i] for i in units))
    right = others(rhs.array.rank, *(op.rhs_batch_dims[i] for i in units))
    op = op.replace(
        lhs_batch_dims=_renumbered(op.lhs_batch_dims, left),
        lhs_contracting_dims=_renumbered(op.lhs_contracting_dims, left),
        rhs_batch_dims=_renumbered(op.rhs_batch_dims, right),
        rhs_contracting_dims=_renumbered(op.rhs_contracting_dims, right),
    )
    dot = instr.copy([b.reshape(x, x.array.permuted(kept).dims) for x, kept in ((lhs, left), (rhs, right))], op)
    dot.shape, dot.sharding = instr.array.permuted(others(instr.array.rank, *units)), None
    return b.reshape(dot, instr.array.dims)


def _renumbered(dimensions: Sequence[int], kept: list[int]) -> tuple[int, ...]:
    return tuple(kept.index(d) for d in dimensions if d in kept)


@computation_pass("dot-merger")
def merge_dots(computation: Computation, *, permit: Permit) -> None:
    """Join independent dots that share an operand: dot(x, a), dot(x, b) -> slices of dot(x, concatenate(a, b))."""
    for side in (1, 0):
        groups: dict[Hashable, list[Instruction]] = {}
        for instr in computation:
            if isinstance(instr.op, ops.Dot) and (key := _merging_key(instr, side)):
                groups.setdefault(key, []).append(instr)
        if not (wanted := [group for group in groups.values() if len(group) > 1]):
            continue
        order = _Dependencies(computation, [dot for group in wanted for dot in group])
        for group in wanted:
            while group:
                chosen, group = order.split(group)
                if len(chosen) > 1 and permit("merge_dots", chosen[0]):
                    order.join(chosen)
                    _merge(computation, chosen, side)


class _ConcatDimension(NamedTuple):
    """The dimension along which dots are joined: the first free one of the operand that they do not share."""

    operand: int
    result: int


def _concat_dimension(dot: Instruction[ops.Dot], side: int) -> _ConcatDimension | None:
    batch, free, _ = dot_dimensions(dot, side)
    return _ConcatDimension(free[0], dot.array.rank - len(free) if side else len(batch)) if free else None


def _merging_key(dot: Instruction[ops.Dot], side: int) -> Hashable | None:
    """Equal for dots that differ only in operand `side`, whose shapes differ only where they are concatenated."""
    is_used = dot.users or (dot.parent is not None and dot is dot.parent.root)
    if (
        not is_used
        or dot.has_control_edges
        or not has_static_shapes(dot)
        or (concat := _concat_dimension(dot, side)) is None
    ):
        return None
    own = dot.operands[side].array
    rest = own.permuted(d for d in range(own.rank) if d != concat.operand)
    return dot.op, dot.operands[1 - side], rest, dot.array.type, dot.backend_config, dot.frontend_attributes


class _Dependencies:
    """Which of some dots need which others, as sets of bits. Merging a dot with one that it needs makes a cycle."""

    def __init__(self, computation: Computation, dots: list[Instruction]) -> None:
        effects = [instr for instr in computation if instr.has_side_effect]
        self._bit = {instr: 1 << number for number, instr in enumerate(dict.fromkeys(effects + dots))}
        self._effects = (1 << len(effects)) - 1
        reached: dict[Instruction, int] = {}
        for instr in computation.post_order():
            reached[instr] = self._bit.get(instr, 0)
            for before in predecessors(instr):
                reached[instr] |= reached[before]
        self._needs = {dot: reached[dot] for dot in dots}  # each includes itself

    def split(self, dots: list[Instruction]) -> tuple[list[Instruction], list[Instruction]]:
        """The first dot with those that can run beside it, and the rest."""
        chosen, rest, members, needed = [], [], 0, 0
        for dot in dots:
            needs, bit = self._needs[dot], self._bit[dot]
            # Waiting for one more side effect could change the order of the effects.
            if needs & members or needed & bit or (needs ^ self._needs[dots[0]]) & self._effects:
                rest.append(dot)
            else:
                chosen.append(dot)
                members, needed = members | bit, needed | needs
        return chosen, rest

    def join(self, dots: list[Instruction]) -> None:
        """From now on, what needs one of these needs all that any of them needs."""
        members = needed = 0
        for dot in dots:
            members, needed = members | self._bit[dot], needed | self._needs.pop(dot)
        for dot, needs in self._needs.items():
            if needs & members:
                self._needs[dot] = needs | needed


def _merge(computation: Computation, dots: list[Instruction], side: int) -> None:
    first, concat = dots[0], _concat_dimension(dots[0], side)
    assert concat is not None
    operands, dims = list(first.operands), list(first.array.dims)
    operands[side] = Builder(computation, first).concatenate([dot.operands[side] for dot in dots], concat.operand)
    dims[concat.result] = operands[side].array.dims[concat.operand]
    merged = first.copy(operands)
    merged.shape, merged.sharding = first.array.with_dims(dims), None
    computation.add(merged)
    start = 0
    for dot in dots:
        cuts = [SliceDim(0, size) for size in dims]
        cuts[concat.result] = SliceDim(start, start := start + dot.array.dims[concat.result])
        # In place, so that the slice has the dot's name, layout and sharding.
        computation.update(dot, op=ops.Slice(tuple(cuts)), operands=[merged])
        dot.backend_config = ""
