"""A value as one device holds it, and the builder of the program that every device runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hlo_tools.analysis.leaves import leaves_of
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.attributes import PadDim, ReplicaGroups
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.sharded_shapes import shard_shape
from hlo_tools.ir.types import ElementType
from hlo_tools.passes.shorthands import blank, index_type
from hlo_tools.sharding.splits import Groups, Split
from hlo_tools.sharding.tiling import Tiling


@dataclass(eq=False)
class Shard:
    """`local` is a device's part of a value of the global `shape`. The padding of an uneven shard is undefined."""

    local: Instruction
    shape: Shape
    tiling: Tiling
    # The same value in each tiling that it has had, so that none is communicated twice.
    versions: dict[Tiling, Instruction] = field(default_factory=dict)
    # Rematerializes the value in any tiling. It is set where that is cheaper than communication.
    recompute: Callable[[Tiling], Instruction] | None = None
    sliced_from: Shard | None = None  # the operand, if this is the result of a `slice`

    def __post_init__(self) -> None:
        self.versions.setdefault(self.tiling, self.local)

    @property
    def array(self) -> ArrayShape:
        assert isinstance(self.shape, ArrayShape), self.shape
        return self.shape

    @property
    def dims(self) -> tuple[int, ...]:
        return self.shape.dims if isinstance(self.shape, ArrayShape) else ()

    def version(self, local: Instruction, tiling: Tiling) -> Shard:
        return Shard(local, self.shape, tiling, self.versions, self.recompute, self.sliced_from)


def rank_of(leaf: Shape) -> int:
    return leaf.rank if isinstance(leaf, ArrayShape) else 0


def local_shape(shape: Shape, tilings: Iterable[Tiling]) -> Shape:
    """What a device holds, given a tiling for each leaf."""
    remaining = iter(tilings)
    if isinstance(shape, TupleShape):
        return TupleShape([local_shape(element, remaining) for element in shape.elements])
    tiling = next(remaining)
    return shard_shape(tiling, shape) if isinstance(shape, ArrayShape) else shape


class PartitionContext:
    """What the partitioning of all computations in a module shares."""

    def __init__(self, module: Module, in_jax: bool = False) -> None:
        self.devices, self.replicas, self.in_jax = module.num_partitions, module.replica_count, in_jax
        taken = (getattr(instr.op, "channel_id", None) or 0 for instr in module.instructions())
        self.channels = itertools.count(max(taken) + 1)
        self.fallbacks: list[Instruction] = []  # computed whole along a dimension that was split
        self.has_host_recv = any(isinstance(x.op, ops.Recv) and x.op.is_host_transfer for x in module.instructions())


class ShardBuilder(Builder):
    """Adds what depends on the device: its position, masks for its padding, and collectives."""

    def __init__(self, computation: Computation, context: PartitionContext) -> None:
        super().__init__(computation)
        self.context, self.devices = context, context.devices
        self.copies: list[Instruction] = []  # those that do the work of `origin` itself, and inherit its control edges
        self._tables: dict[tuple[int, ...], Instruction] = {}
        self._tuples: dict[tuple[Instruction, ...], list[Instruction]] = {}
        self._partition_id: Instruction | None = None

    def per_device(self, values: Iterable[int]) -> Instruction:
        """The scalar that is `values[d]` on device d."""
        key = tuple(values)
        if key not in self._tables:
            type = index_type(max(map(abs, key)))
            if len(set(key)) == 1:
                self._tables[key] = self.constant(type, key[0])
            else:
                self._partition_id = self._partition_id or self.emit(ops.PartitionId())
                entry = self.emit(ops.DynamicSlice((1,)), self.constant(type, key), self._partition_id)
                self._tables[key] = self.reshape(entry, ())
        return self._tables[key]

    def offset(self, split: Split, step: int) -> Instruction:
        return self.per_device(position * step for position in split.positions)

    def indices(self, dims: Sequence[int], dimension: int, split: Split) -> Instruction:
        """For each element of a shard, its index along one dimension of the whole array."""
        type = index_type(dims[dimension] * split.count)
        start = self.convert(self.offset(split, dims[dimension]), type)
        return self.adopt(self.iota(ArrayShape(type, dims), dimension) + start)

    def masked(self, x: Shard, value: Instruction | float, dimensions: Iterable[int]) -> Instruction:
        """The shard, with a scalar in its padding along these dimensions."""
        local = x.local
        for d in dimensions:
            if x.dims[d] % x.tiling.splits[d].count:
                is_real = self.indices(local.array.dims, d, x.tiling.splits[d]) < x.dims[d]
                local = self.adopt(select(is_real, local, value))
        return local

    def converted(self, x: Shard, type: ElementType) -> Shard:
        return Shard(self.convert(x.local, type), x.array.with_type(type), x.tiling)

    def resized(self, x: Instruction, dimension: int, size: int) -> Instruction:
        """Cut or padded at the end."""
        if size <= x.array.dims[dimension]:
            return self.slice(x, dimension, 0, size)
        padding = [PadDim(0, size - old if d == dimension else 0, 0) for d, old in enumerate(x.array.dims)]
        return self.pad(x, blank(self, ArrayShape(x.array.type)), padding)

    def dynamic_slice(self, x: Instruction, dimension: int, start: Instruction, size: int) -> Instruction:
        zero = self.zeros(start.array)
        starts = [start if d == dimension else zero for d in range(x.array.rank)]
        return self.emit(ops.DynamicSlice(_with_size(x.array, dimension, size).dims), x, *starts)

    def permute(self, x: Instruction, pairs: Iterable[tuple[int, int]]) -> Instruction:
        """Send from the first of each pair to the second. A device to which none sends gets zeros."""
        return self.emit(
            ops.CollectivePermute(source_target_pairs=tuple(pairs), channel_id=next(self.context.channels)), x
        )

    def all_gather(self, x: Instruction, dimension: int, groups: Groups) -> Instruction:
        shape = _with_size(x.array, dimension, x.array.dims[dimension] * len(groups[0]))
        return self.emit(ops.AllGather(dimensions=(dimension,), **self._by_global_id(groups)), x, shape=shape)

    def all_reduce(self, x: Instruction, groups: Groups, reducer: Computation) -> Instruction:
        return x if len(groups[0]) == 1 else self.emit(ops.AllReduce(to_apply=reducer, **self._by_global_id(groups)), x)

    def reduce_scatter(self, x: Instruction, dimension: int, groups: Groups, reducer: Computation) -> Instruction:
        op = ops.ReduceScatter(dimensions=(dimension,), to_apply=reducer, **self._by_global_id(groups))
        return self.emit(op, x, shape=_with_size(x.array, dimension, x.array.dims[dimension] // len(groups[0])))

    def all_to_all(self, x: Instruction, dimension: int, groups: Groups) -> Instruction:
        return self.emit(ops.AllToAll(dimensions=(dimension,), **self._by_partition(groups)), x)

    def from_device(self, x: Instruction, device: int) -> Instruction:
        """Broadcast one device's value to all."""
        group = (device, *(other for other in range(self.devices) if other != device))
        return self.emit(ops.CollectiveBroadcast(**self._by_partition((group,))), x)

    def _by_partition(self, groups: Groups) -> dict[str, Any]:
        return {"replica_groups": ReplicaGroups(groups), "channel_id": next(self.context.channels)}

    def _by_global_id(self, groups: Groups) -> dict[str, Any]:
        if self.context.replicas > 1:
            firsts = range(0, self.context.replicas * self.devices, self.devices)
            groups = tuple(tuple(first + device for device in group) for first in firsts for group in groups)
        return self._by_partition(groups) | {"use_global_device_ids": True}

    def unpack(self, x: Instruction) -> list[Instruction]:
        """The leaves of a value."""
        if not isinstance(x.shape, TupleShape):
            return [x]
        leaves = [leaf for i in range(len(x.shape.elements)) for leaf in self.unpack(self.element(x, i))]
        self._tuples.setdefault(tuple(leaves), []).append(x)
        return leaves

    def pack(self, shape: Shape, leaves: Iterable[Instruction]) -> Instruction:
        """A value nested as `shape` is. An unpacked tuple is reused, so a `done` keeps its start as operand."""
        remaining: Iterator[Instruction] = iter(leaves)
        if not isinstance(shape, TupleShape):
            return next(remaining)
        own = tuple(itertools.islice(remaining, len(leaves_of(shape))))
        for known in self._tuples.get(own, ()):
            if _nesting(known.shape) == _nesting(shape):
                return known
        remaining = iter(own)
        return self.tuple_of([self.pack(element, remaining) for element in shape.elements])

    def shards(self, x: Instruction, shape: Shape, tilings: Iterable[Tiling]) -> list[Shard]:
        """The leaves of `x`, which is a device's part of a value of `shape`."""
        return list(map(Shard, self.unpack(x), leaves_of(shape), tilings))


def _with_size(shape: ArrayShape, dimension: int, size: int) -> ArrayShape:
    return ArrayShape(shape.type, (*shape.dims[:dimension], size, *shape.dims[dimension + 1 :]), None, shape.dynamic)


def _nesting(shape: Shape) -> object:
    return [_nesting(element) for element in shape.elements] if isinstance(shape, TupleShape) else None
