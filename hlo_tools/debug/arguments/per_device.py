"""Fake arguments for each device separately, so that no process needs the memory for a global array."""

from __future__ import annotations

import copy

import numpy as np

from hlo_tools.debug.arguments.constraints import Leaf
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.arguments.modes import ArgumentMode
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape
from hlo_tools.ir.sharded_shapes import leaf_tilings
from hlo_tools.ir.types import Array, ElementType
from hlo_tools.sharding.tiling import Tiling


def parameter_tilings(local: Module) -> list[Tiling | None]:
    """For each array that a per-device module takes, what part of a global array it is, if that is known."""
    parameters = local.entry.parameters
    shardings = local.partitioning.parameters if local.partitioning else [x.sharding for x in parameters]
    tilings: list[Tiling | None] = []
    for parameter, sharding in zip(parameters, shardings, strict=True):
        shapes = [shape for _, shape in parameter.shape.leaves()]
        found = leaf_tilings(sharding, parameter.shape, local.num_partitions) if sharding else [None] * len(shapes)
        tilings += [tiling for tiling, shape in zip(found, shapes, strict=True) if isinstance(shape, ArrayShape)]
    return tilings


class DeviceData(FakeData):
    """Each shard has a seed of its own, so its values do not depend on which process makes it, or on what else it does.

    `local` is the per-device form of `module`, or the module itself. Constraints are inferred from `module`.
    """

    def __init__(self, module: Module, local: Module, mode: ArgumentMode, seed: int) -> None:
        super().__init__(module)
        self._mode, self._seed, self._partitions = mode, seed, local.num_partitions
        leaves = [leaf for leaf, _ in self._argument_leaves()]
        shapes = [shape for parameter in local.entry.parameters for shape in parameter.shape.arrays()]
        self._shards = list(zip(leaves, shapes, parameter_tilings(local), strict=True))

    def arguments_of(self, device: int) -> list[Array]:
        return [self._shard(position, device) for position in range(len(self._shards))]

    def _shard(self, position: int, device: int) -> Array:
        leaf, shape, tiling = self._shards[position]
        if self._mode in (ArgumentMode.DEVICE_ID, ArgumentMode.ZEROS, ArgumentMode.UNINITIALIZED):
            value = np.array(device if self._mode is ArgumentMode.DEVICE_ID else 0).astype(shape.type.dtype)
            return np.full([1 if dim == UNBOUNDED else dim for dim in shape.dims], value)
        own = copy.copy(self)
        own._random = np.random.default_rng((self._seed, position, *self._identity(leaf, tiling, device)))
        return own._array(leaf, shape)

    def _identity(self, leaf: Leaf, tiling: Tiling | None, device: int) -> tuple[int, int]:
        """The device's part of the seed. It is equal where values must be: copies of one shard, and bounds of loops."""
        if self._mode is ArgumentMode.SHARED or self._constraint(leaf).is_strict:
            return 0, 0
        replica, partition = divmod(device, self._partitions)
        return replica, tiling.used.positions[partition] if tiling else partition

    def _floats(self, type: ElementType, count: int) -> Array:
        if self._mode is not ArgumentMode.NORMAL:
            return super()._floats(type, count)
        assert type.format is not None
        values = self._random.standard_normal(count)
        return values if type.format.signed else np.abs(values)
