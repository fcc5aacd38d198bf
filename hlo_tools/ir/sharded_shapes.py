"""A sharding applied to a shape: whether it fits, the tiling of each leaf, and the shape of a shard."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.ir.shapes import TOKEN, ArrayShape, BufferShape, Shape, TupleShape
from hlo_tools.sharding.sharding import REPLICATED, Sharding
from hlo_tools.sharding.tiling import Tiling


def tiling_of(sharding: Sharding, shape: Shape, devices: int) -> Tiling | None:
    """For a value that is no tuple. None for `{unknown}`. A token counts as a scalar."""
    if shape is TOKEN:
        return _token_tiling(sharding, devices)
    array = shape.array if isinstance(shape, BufferShape) else shape
    return sharding.tiling_for(array.rank if isinstance(array, ArrayShape) else 0, devices)


def _token_tiling(sharding: Sharding, devices: int) -> Tiling | None:
    """An outfeed gives a token, but its sharding describes its operands. Only the devices of the last one count."""
    last = (sharding.parts() or (REPLICATED,))[-1]
    if (tiling := last.tiling_for(last.rank or 0, devices)) is None:
        return None
    return tiling.unsplit(0) if tiling.device is None else Tiling.maximal(0, devices, tiling.device)


def leaf_tilings(sharding: Sharding, shape: Shape, devices: int) -> tuple[Tiling | None, ...]:
    """One for each of `shape.leaves()`."""
    if not isinstance(shape, TupleShape):
        return (tiling_of(sharding, shape, devices),)
    return tuple(tiling_of(part, leaf, devices) for part, leaf in _by_leaf(sharding, shape))


def sharding_from(tilings: Sequence[Tiling | None], shape: Shape) -> Sharding:
    """The inverse of `leaf_tilings`."""
    if not isinstance(shape, TupleShape):
        return Sharding.of(tilings[0])
    return Sharding.tuple_of([Sharding.of(tiling) for tiling in tilings] or [REPLICATED])


def shard_shape(tiling: Tiling, shape: ArrayShape) -> ArrayShape:
    """What each device holds. Where a split does not divide its dimension, the last shards end in padding."""
    if tiling.tiles.is_whole:
        return shape
    return ArrayShape(shape.type, tiling.shard_dims(shape.dims), shape.layout, shape.dynamic)


def check_sharding(sharding: Sharding, shape: Shape, partitions: int) -> None:
    """Raise ShapeError unless it suits `shape`. One partition, the default, leaves the count of devices open."""
    if shape is not TOKEN:
        for part, leaf in _by_leaf(sharding, shape):
            if leaf is not TOKEN:
                _check_leaf(part, leaf.array if isinstance(leaf, BufferShape) else leaf, partitions)


def _check_leaf(sharding: Sharding, shape: Shape, partitions: int) -> None:
    sharding.check_devices(partitions)
    if (rank := sharding.rank) is None:
        return
    if not isinstance(shape, ArrayShape) or rank != shape.rank:
        raise sharding.error(f"splits an array of rank {rank}, but the value is {shape}")
    if partitions not in (1, sharding.device_count):
        raise sharding.error(f"has {sharding.device_count} devices, but num_partitions={partitions}")


def _by_leaf(sharding: Sharding, shape: Shape) -> list[tuple[Sharding, Shape]]:
    leaves = [leaf for _, leaf in shape.leaves()]
    if not sharding.is_tuple:
        return [(sharding, leaf) for leaf in leaves]
    if not isinstance(shape, TupleShape):
        raise sharding.error(f"is that of a tuple, but the result is {shape}")
    if len(parts := sharding.elements) != len(leaves) and (leaves or len(parts) > 1):  # an empty tuple may have one
        raise sharding.error(f"has {len(parts)} parts, but {shape} needs {len(leaves)}")
    return list(zip(parts, leaves, strict=False))
