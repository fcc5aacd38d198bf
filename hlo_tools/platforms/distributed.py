"""A module on several devices, on any platform: giving each its arguments, and putting the results together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy.typing as npt

from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module, Partitioning
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.sharded_shapes import leaf_tilings, shard_shape
from hlo_tools.ir.types import Array
from hlo_tools.platforms.executable import Executable, Parameters, feeds_by_device
from hlo_tools.runtime.distributed.devices import Device, Grid
from hlo_tools.runtime.distributed.transport import Transport
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.sharding.sharding import Sharding
from hlo_tools.sharding.tiling import Tiling

MOST_DEVICES = 16384  # each has a thread


class Distributed(Executable):
    """`inner` is the program of each device of `grid`.

    If the module `is_global`, its signature is that of whole arrays. Then `inner.partitioning` says what each
    partition holds; without one, each holds everything.
    """

    def __init__(self, module: Module, inner: Executable, grid: Grid, is_global: bool) -> None:
        super().__init__(module)
        self.grid, self.is_global, self.inner = grid, is_global, inner
        self.temp_bytes, self.remarks = inner.temp_bytes, inner.remarks
        self.lists = grid.replicas if is_global else grid.size  # of arguments, for `run_devices`
        self._recompile: Callable[[int], Executable | None] = lambda lists: None
        self._whole = self._own = self._expected
        self._inputs: list[Tiling | None] = [None] * len(self._whole.leaves)
        self._outputs: list[tuple[Tiling | None, ArrayShape]] = [(None, x) for x in module.entry.root.shape.arrays()]
        if partitioning := module.partitioning or inner.partitioning:
            self._divide(partitioning)

    def _divide(self, partitioning: Partitioning) -> None:
        (parameters, result), count = partitioning.signature, self.grid.partitions
        names, wholes = [name for name, _ in self._expected.leaves], TupleShape(parameters).arrays()
        self._inputs = [
            x for part in zip(partitioning.parameters, parameters, strict=True) for x in _tilings(*part, count)
        ]
        self._outputs = list(zip(_tilings(partitioning.result, result, count), result.arrays(), strict=True))
        shards = [shard_shape(tiling, x) if tiling else x for tiling, x in zip(self._inputs, wholes, strict=True)]
        self._whole = self._expected = Parameters(self._name, list(zip(names, wholes, strict=True)))
        self._own = Parameters(self._name, list(zip(names, shards, strict=True)))

    def recompile_with(self, recompile: Callable[[int], Executable | None]) -> None:
        """For a module that leaves a count of devices open: how to get its program for so many lists of arguments."""
        self._recompile = cache(recompile)

    def shards(self, args: Sequence[npt.ArrayLike], device: int) -> list[Array]:
        """What one device gets of the arguments that `run` takes."""
        pairs, partition = zip(self._inputs, self._whole.conform(args), strict=True), device % self.grid.partitions
        return [tiling.shard_of(x, partition) if tiling else x for tiling, x in pairs]

    def assemble(self, results: Sequence[Sequence[Array]]) -> list[Array]:
        """What `run` gives, from the results of each partition of one replica."""
        return [
            tiling.assemble(shards, shape.dims) if tiling else shards[0]
            for (tiling, shape), shards in zip(self._outputs, zip(*results, strict=True), strict=True)
        ]

    def run_local(
        self,
        args: Mapping[int, Sequence[npt.ArrayLike]],
        transport: Transport | None = None,
        feeds: Mapping[int, Feeds] | None = None,
    ) -> list[list[Array]]:
        """Run the devices with these ids, each on its own arguments. `transport` reaches all the others."""
        if len(args) > MOST_DEVICES:
            raise self._too_many()
        arrays = {id: self._own.conform(own, device=id) for id, own in args.items()}
        queues = {id: (feeds or {}).get(id) or Feeds() for id in args}
        if self.grid.size == 1 and args and transport is None:
            return [self.inner._execute(arrays[0], False, queues[0])]
        return self.inner._execute_devices(self.grid, arrays, queues, transport)

    def run_in_turn(self, args: Mapping[int, Sequence[npt.ArrayLike]], feeds: Mapping[int, Feeds]) -> list[list[Array]]:
        """Like `run_local`, for devices that never wait for one another, and so need no threads."""
        arrays = {id: self._own.conform(own, device=id) for id, own in args.items()}
        return [self.inner._execute_on(Device(self.grid, id), own, feeds[id]) for id, own in arrays.items()]

    def run_devices(
        self, args: Sequence[Sequence[npt.ArrayLike]], *, feeds: Sequence[Feeds] | None = None
    ) -> list[list[Array]]:
        queues = feeds_by_device(args, feeds)
        if len(args) != self.lists:
            if other := self._recompile(len(args)):
                return other.run_devices(args, feeds=feeds)
            raise self._lists_error(len(args))
        if not self.is_global or self.grid.partitions == 1:
            return self.run_local(dict(enumerate(args)), feeds=dict(enumerate(queues)))
        width = self.grid.partitions
        results = self._run_whole(args, [x for queue in queues for x in queue.shared(width)])
        return [self.assemble(results[first : first + width]) for first in range(0, len(results), width)]

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        if self.grid.size == 1 and self._own is self._whole:
            return self.inner._execute(args, donate, feeds)
        if self.grid.size > MOST_DEVICES:
            raise self._too_many()
        results = self._run_whole([args] * self.grid.replicas, (feeds or Feeds()).shared(self.grid.size))
        self._warn_if_dropped(results)
        return self.assemble(results[: self.grid.partitions])

    def _warn_if_dropped(self, results: Sequence[Sequence[Array]]) -> None:
        """`run` gives the results of one replica, or of one device if nothing says how to put shards together."""
        kept = self.grid.partitions if self.is_global or self._own is not self._whole else 1
        for id in range(kept, len(results)):
            if any(x.tobytes() != y.tobytes() for x, y in zip(results[id], results[id % kept], strict=True)):
                problem = f"device {id} of {self._name} has other results than device {id % kept}, and run drops them"
                warnings.warn(f"{problem}; run_devices gives those of every device", stacklevel=4)
                return

    def _run_whole(self, args: Sequence[Sequence[npt.ArrayLike]], feeds: Sequence[Feeds]) -> list[list[Array]]:
        shards = {id: self.shards(args[id // self.grid.partitions], id) for id in range(self.grid.size)}
        return self.run_local(shards, feeds=dict(enumerate(feeds)))

    def _lists_error(self, given: int) -> HloError:
        replicas, partitions = self.grid
        if self.is_global:
            problem = f"takes one list of global arrays for each of its {replicas} replica(s)"
            hint = "if the module is already per device, compile it with partitioned=True"
        else:
            problem = f"takes one list of arrays for each of its {self.lists} device(s)"
            hint = f"it has {replicas} replica(s) of {partitions} partition(s), listed replica by replica"
        return HloError(f"{self._name} {problem}, but got {given}", hint=hint)

    def _too_many(self) -> HloError:
        return HloError(f"{self._name} is for {self.grid.size} devices, but one process runs at most {MOST_DEVICES}")


def _tilings(sharding: Sharding, shape: Shape, devices: int) -> list[Tiling | None]:
    """One for each array."""
    pairs = zip(leaf_tilings(sharding, shape, devices), shape.leaves(), strict=True)
    return [tiling for tiling, (_, leaf) in pairs if isinstance(leaf, ArrayShape)]
