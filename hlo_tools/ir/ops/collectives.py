"""Operations across devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

from hlo_tools.errors import ShapeError
from hlo_tools.ir.attributes import ReplicaGroups, Verbatim
from hlo_tools.ir.op import Op, Trait, always_printed, attributes, opcode
from hlo_tools.ir.ops.checks import (
    check_array,
    check_kind,
    check_rank,
    check_reducer,
    check_result,
    check_same,
    check_same_dims,
    check_same_type,
    one_or_tuple,
    only_dimension,
    part_at,
    split_result,
)
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, TupleShape, braces
from hlo_tools.ir.types import S32, U32, Kind

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation


@opcode("replica-id")
class ReplicaId(Op):
    def infer(self) -> ArrayShape:
        return ArrayShape(U32)


@opcode("partition-id")
class PartitionId(Op):
    def infer(self) -> ArrayShape:
        return ArrayShape(U32)


@attributes
class Collective(Op):
    traits = Trait.COLLECTIVE
    _: KW_ONLY
    channel_id: int | None = None

    def check_devices(self, replicas: int, partitions: int) -> None:
        """Check the ids that the op names. A count of 1, the default, leaves the true count to whoever runs it."""
        raise NotImplementedError


@attributes
class GroupCollective(Collective):
    _: KW_ONLY
    replica_groups: ReplicaGroups = always_printed(default=ReplicaGroups(), kw_only=True)
    constrain_layout: bool = False

    def check_devices(self, replicas: int, partitions: int) -> None:
        groups, attribute = self.replica_groups.groups, "replica_groups"
        global_ids = getattr(self, "use_global_device_ids", False)
        if global_ids and ((self.channel_id or 0) < 1 or not groups):
            channel = "no channel_id" if self.channel_id is None else f"channel_id={self.channel_id}"
            problem = f"needs a positive channel_id and listed groups, but has {channel if groups else 'no groups'}"
            raise ShapeError(f"use_global_device_ids {problem}", attribute="use_global_device_ids")
        if not all(groups):
            raise ShapeError(f"one of the replica groups, {braces(map(braces, groups))}, is empty", attribute=attribute)
        ids = [id for group in groups for id in group]
        _check_distinct(attribute, "member", ids)
        if isinstance(self, Reducing | Gathering):
            count = replicas * partitions if global_ids else replicas
        else:
            count = replicas if self.channel_id is None else partitions
        _check_below(attribute, ids, count)
        if isinstance(self, CollectiveBroadcast):  # the only one in which not all need take part
            return
        if ids and (missing := set(range(min(count, len(ids) + 1) if count > 1 else len(ids))).difference(ids)):
            raise ShapeError(f"no replica group holds {min(missing)}", attribute=attribute)

    def _group_size(self) -> int | None:
        """The size that all groups must share, if they are listed."""
        sizes = {len(group) for group in self.replica_groups.groups}
        if len(sizes) > 1:
            raise ShapeError(f"the replica groups differ in size: {braces(sorted(sizes))}", attribute="replica_groups")
        return max(sizes, default=None)

    def _check_shards(self, dimensions: Sequence[int], shards: Sequence[Shape], wholes: Sequence[Shape]) -> None:
        """Each whole is its shard from every member of a group, joined along one dimension."""
        count = self._group_size()
        if self.channel_id is not None and not getattr(self, "use_global_device_ids", False):
            count = None  # each listed replica takes part with all its partitions
        for part, joined in zip(shards, wholes, strict=True):
            shard, whole = check_array("each shard", part), check_array("each whole", joined)
            along = only_dimension(dimensions, shard)
            if count is None and whole.rank == shard.rank and shard.dims[along]:
                count = max(whole.dims[along] // shard.dims[along], 1)
            dims = [
                size * (count or 1) if d == along and size != UNBOUNDED else size for d, size in enumerate(shard.dims)
            ]
            check_same(f"the whole that {count or 1} shards of {shard} make", whole, shard.with_dims(dims))


@attributes
class Reducing(GroupCollective):
    _: KW_ONLY
    use_global_device_ids: bool = False
    mode: Verbatim | None = None
    to_apply: Computation

    def _reduced(self, operands: Sequence[ArrayShape]) -> Shape:
        """The shape that the operands keep when they are reduced across devices."""
        check_same_type("the operands", *operands)
        check_reducer("to_apply", self.to_apply, operands[:1])
        return one_or_tuple(operands)


@attributes
class Gathering(GroupCollective):
    _: KW_ONLY
    dimensions: tuple[int, ...]
    use_global_device_ids: bool = False


@attributes
class Permuting(Collective):
    """With four operands it works in place: input, output, and the offsets of `slice_sizes` in each."""

    _: KW_ONLY
    source_target_pairs: tuple[tuple[int, ...], ...]
    slice_sizes: tuple[tuple[int, ...], ...] = ()

    def check_devices(self, replicas: int, partitions: int) -> None:
        attribute = "source_target_pairs"
        for pair in self.source_target_pairs:
            if len(pair) != 2:
                raise ShapeError(f"{braces(pair)} is not a pair of a source and a target", attribute=attribute)
            _check_below(attribute, pair, replicas if self.channel_id is None else partitions)
        if not self.slice_sizes:
            _check_distinct(attribute, "source", [source for source, _ in self.source_target_pairs])
            _check_distinct(attribute, "target", [target for _, target in self.source_target_pairs])

    def _sent_and_received(self, operands: Sequence[Shape]) -> tuple[Shape, Shape]:
        if not self.slice_sizes:
            arrays = one_or_tuple([check_array("each operand", operand) for operand in operands])
            return arrays, arrays
        if len(operands) != 4:
            raise ShapeError(f"with slice_sizes it takes 4 operands, but has {len(operands)}", attribute="slice_sizes")
        return operands[0].without_layout(), operands[1].without_layout()


@opcode("all-reduce")
class AllReduce(Reducing):
    def infer(self, first: ArrayShape, *others: ArrayShape) -> Shape:
        return self._reduced((first, *others))


@opcode("reduce-scatter")
class ReduceScatter(Reducing):
    """An all-reduce of which each member keeps one shard."""

    _: KW_ONLY
    dimensions: tuple[int, ...]

    def check(self, result: Shape, first: ArrayShape, *others: ArrayShape) -> None:
        self._reduced((first, *others))
        self._check_shards(self.dimensions, _results(result, 1 + len(others)), (first, *others))


@opcode("all-gather")
class AllGather(Gathering):
    def check(self, result: Shape, first: ArrayShape, *others: ArrayShape) -> None:
        self._check_shards(self.dimensions, (first, *others), _results(result, 1 + len(others)))


@opcode("all-to-all")
class AllToAll(GroupCollective):
    """Each member sends one piece to every other: a cut along `dimensions`, or without that, one operand."""

    _: KW_ONLY
    dimensions: tuple[int, ...] = ()

    def infer(self, first: ArrayShape, *others: ArrayShape) -> Shape:
        count = self._group_size()
        if not self.dimensions:
            for other in others:
                check_same("each operand", other, first)
            if count not in (None, 1 + len(others)):
                raise ShapeError(f"groups of {count} need as many operands, but there are {1 + len(others)}")
            return TupleShape((first, *others)).without_layout()
        if others:
            raise ShapeError(f"with dimensions it takes 1 operand, but has {1 + len(others)}", attribute="dimensions")
        along = only_dimension(self.dimensions, first)
        if count and first.dims[along] % count and first.dims[along] != UNBOUNDED:
            raise ShapeError(f"dimension {along} of {first} cannot be cut into {count} pieces", attribute="dimensions")
        return first.without_layout()


@opcode("ragged-all-to-all")
class RaggedAllToAll(GroupCollective):
    """After the input and output come input offsets, send sizes, output offsets and receive sizes."""

    _: KW_ONLY
    dimensions: tuple[int, ...] = ()

    def infer(self, x: ArrayShape, output: ArrayShape, *extents: ArrayShape) -> Shape:
        if len(extents) != 4:
            raise ShapeError(f"it takes 6 operands, but has {2 + len(extents)}")
        check_rank("the input", x, least=1)
        check_rank("the output", output, least=1)
        check_same("the output", output, x.with_dims((output.dims[0], *x.dims[1:])))
        for extent in extents:
            check_kind("the offsets and sizes", extent, Kind.INTEGER)
            check_rank("the offsets and sizes", extent, least=1)
        check_same_dims("the offsets and sizes", *extents)
        return output.without_layout()


@opcode("collective-broadcast")
class CollectiveBroadcast(GroupCollective):
    """Each group gets the value of its first member, or of the one that a last operand names."""

    _: KW_ONLY
    has_dynamic_root: bool = False

    def infer(self, first: ArrayShape, *others: ArrayShape) -> Shape:
        if not self.has_dynamic_root:
            return one_or_tuple((first, *others))
        if not others:
            raise ShapeError(
                "with has_dynamic_root it takes 2 or more operands, but has 1", attribute="has_dynamic_root"
            )
        check_kind("the root", others[-1], Kind.INTEGER)
        return one_or_tuple((first, *others[:-1]))


@opcode("collective-reduce")
class CollectiveReduce(Reducing):
    """An all-reduce whose result only the root of each group gets: the first member, or one that a last operand names.

    That operand has a position in the group for each array. The other members get zeros.
    """

    _: KW_ONLY
    has_dynamic_root: bool = always_printed(default=False, kw_only=True)

    def infer(self, first: ArrayShape, *others: ArrayShape) -> Shape:
        if not self.has_dynamic_root:
            return self._reduced((first, *others))
        if not others:
            raise ShapeError("with has_dynamic_root it takes 2 or more operands, but has 1")
        check_same("the roots", others[-1], ArrayShape(S32, [len(others)]), "has_dynamic_root")
        return self._reduced((first, *others[:-1]))


@opcode("collective-permute")
class CollectivePermute(Permuting):
    def infer(self, first: Shape, *others: Shape) -> Shape:
        return self._sent_and_received((first, *others))[1]


@opcode("all-reduce-start", traits=Trait.SIDE_EFFECT)
class AllReduceStart(Reducing):
    def infer(self, first: ArrayShape, *others: ArrayShape) -> Shape:
        return self._reduced((first, *others))


@opcode("all-gather-start", traits=Trait.SIDE_EFFECT)
class AllGatherStart(Gathering):
    """Gives (operands, results)."""

    def check(self, result: Shape, first: ArrayShape, *others: ArrayShape) -> None:
        sent, gathered = split_result("the result", result, 2)
        check_same("the first part of the result", sent, one_or_tuple((first, *others)))
        self._check_shards(self.dimensions, (first, *others), _results(gathered, 1 + len(others)))


@opcode("collective-permute-start", traits=Trait.SIDE_EFFECT)
class CollectivePermuteStart(Permuting):
    """Gives (operands, results, context...)."""

    def check(self, result: Shape, first: Shape, *others: Shape) -> None:
        context = result.elements[2:] if isinstance(result, TupleShape) else ()
        check_result(result, TupleShape((*self._sent_and_received((first, *others)), *context)))


@opcode("all-reduce-done", traits=Trait.SIDE_EFFECT)
class AllReduceDone(Op):
    def infer(self, started: Shape) -> Shape:
        return started.without_layout()


@opcode("all-gather-done", traits=Trait.SIDE_EFFECT)
class AllGatherDone(Op):
    def infer(self, started: Shape) -> Shape:
        return split_result("the operand", started, 2)[1].without_layout()


@opcode("collective-permute-done", traits=Trait.SIDE_EFFECT)
class CollectivePermuteDone(Op):
    def infer(self, started: Shape) -> Shape:
        return part_at("the operand", started, [1]).without_layout()


def _results(result: Shape, count: int) -> Sequence[Shape]:
    return [result] if count == 1 else split_result("the result", result, count)


def _check_distinct(attribute: str, role: str, ids: Sequence[int]) -> None:
    seen: set[int] = set()
    for id in ids:
        if id in seen:
            raise ShapeError(f"{attribute} has {id} as a {role} twice", attribute=attribute)
        seen.add(id)


def _check_below(attribute: str, ids: Sequence[int], count: int) -> None:
    for id in ids:
        if id < 0 or id >= count > 1:
            limit = f"the module's ids are 0 to {count - 1}" if count > 1 else "ids count from 0"
            raise ShapeError(f"{attribute} names {id}, but {limit}", attribute=attribute)
