"""How the tools run a module whose devices each take arguments of their own: every array gains a leading device axis.

So comparing, saving and printing arrays is the same for any number of devices. A module that is not partitioned yet
takes global arrays, and has that axis only if it has several replicas.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from hlo_tools.analysis.annotations import has_manual_regions
from hlo_tools.analysis.devices import grid_of, is_partitioned
from hlo_tools.debug.arguments.fake import FakeData, fill_elided_constants
from hlo_tools.debug.arguments.per_device import parameter_tilings
from hlo_tools.debug.arguments.saved import load_arguments
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.formats.loaded import Loaded
from hlo_tools.ir.module import Module, Partitioning
from hlo_tools.ir.shapes import Shape, Signature
from hlo_tools.ir.sharded_shapes import leaf_tilings, shard_shape
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.registry import find, transforms
from hlo_tools.runtime.distributed.devices import Device, Grid, run_together
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.runtime.memory import require_memory, total_bytes
from hlo_tools.sharding.sharding import REPLICATED

if TYPE_CHECKING:
    from hlo_tools.interpreter.evaluator import Evaluator
    from hlo_tools.interpreter.rules import Prepare, Value
    from hlo_tools.ir.graph import Computation, Instruction

_Result = TypeVar("_Result")


class Devices(NamedTuple):
    """The devices of a module that take arguments of their own. With only one, arrays have no further axis."""

    module: Module
    grid: Grid
    identities: tuple[str, ...] = ()  # the custom-call targets that only pass their operands on

    @staticmethod
    def of(module: Module, options: Options) -> Devices:
        grid = grid_of(module)
        takers = grid if is_partitioned(module, options) else Grid(grid.replicas, 1)
        return Devices(module, takers, options.identity_custom_calls)

    @property
    def are_several(self) -> bool:
        return self.grid.size > 1

    @property
    def running(self) -> Grid:
        """The devices that the interpreter runs. Manual regions need all partitions, each with the global arrays."""
        return Grid(self.grid.replicas, self.module.num_partitions) if has_manual_regions(self.module) else self.grid

    def signature(self) -> Signature:
        """The module's, with the device axis."""
        parameters, result = self.module.entry.signature

        def stacked(shape: Shape) -> Shape:
            return shape.map_arrays(lambda x: x.with_dims((self.grid.size, *x.dims))) if self.are_several else shape

        return Signature(tuple(map(stacked, parameters)), stacked(result))

    def fake_arguments(self, fake: FakeData) -> list[Array]:
        """Devices that hold copies of one shard get equal values, and all get the same bounds for their loops."""
        if not self.are_several:
            return fake.arguments()
        parameters, result = self.signature()
        require_memory(2 * total_bytes((*parameters, result)), f"the arrays of {self.grid.size} devices")
        draws = zip(*(fake.arguments() for _ in range(self.grid.size)), strict=True)
        owners = [x for x in self.module.entry.parameters for _ in x.shape.arrays()]
        tilings = parameter_tilings(self.module) if self.grid.partitions > 1 else [None] * len(owners)
        arguments = []
        for drawn, owner, tiling, is_strict in zip(draws, owners, tilings, fake.strictly_constrained(), strict=True):
            is_shared = "true" in dict(owner.extras).get("parameter_replication", "")
            replicas = [0 if is_shared else replica for replica in range(self.grid.replicas)]
            places = tiling.used.positions if tiling else range(self.grid.partitions)
            ids = [
                0 if is_strict else replica * self.grid.partitions + place for replica in replicas for place in places
            ]
            arguments.append(np.stack([drawn[id] for id in ids]))
        return arguments

    def recorded_arguments(self, loaded: Loaded) -> list[Array] | None:
        if self.are_several and loaded.device_arguments:
            return self.real_arguments(self.stacked(loaded.device_arguments))
        return None if loaded.arguments is None else self.real_arguments(loaded.arguments)

    def real_arguments(self, arguments: Sequence[Array]) -> list[Array]:
        """An array that lacks the device axis goes to every device."""
        leaves, count = [leaf for x in self.module.entry.parameters for leaf in x.shape.arrays()], self.grid.size
        if not self.are_several or len(arguments) != len(leaves):  # a run says what is wrong with the count
            return list(arguments)
        stacked = [np.stack([x] * count) if x.ndim == y.rank else x for x, y in zip(arguments, leaves, strict=True)]
        for position, (x, leaf) in enumerate(zip(stacked, leaves, strict=True)):
            if x.shape[:1] != (count,) or x.ndim != leaf.rank + 1:
                raise HloError(
                    f"argument {position} has the sizes {list(x.shape)}, but {count} devices each take {leaf}",
                    hint=f"give it a leading axis of {count}, or the sizes of one device for all to share",
                )
        return stacked

    def lists(self, arrays: Sequence[Array]) -> list[list[Array]]:
        """One for each device."""
        return [[x[id, ...] for x in arrays] for id in range(self.grid.size)] if self.are_several else [list(arrays)]

    def stacked(self, lists: Sequence[Sequence[Array]]) -> list[Array]:
        if not self.are_several:
            return list(lists[0])
        if len({tuple((x.dtype, x.shape) for x in own) for own in lists}) > 1:
            hint = "run_devices in Python, and multihost-hlo-runner, keep each device's arrays apart"
            raise UnsupportedError("the devices have arrays of different types or sizes", hint=hint)
        return [np.stack(parts) for parts in zip(*lists, strict=True)]

    def owners(self, each: Sequence[_Result]) -> Sequence[_Result]:
        """Given an item for each running device, keep one for each device that takes arguments of its own."""
        return each[:: len(each) // self.grid.size]

    def stacked_values(self, each: Sequence[Mapping[Instruction, Value]]) -> dict[Instruction, Value]:
        """From the values on each running device, those of the instructions that have one on all."""
        from hlo_tools.interpreter.rules import flatten, unflatten

        each = self.owners(each)
        return {
            instr: unflatten(instr.shape, iter(self.stacked([flatten(values[instr]) for values in each])))
            for instr in each[0]
            if all(instr in values for values in each)
        }

    def run(self, executable: Executable, arguments: Sequence[Array], feeds: Feeds) -> list[Array]:
        """Every device gets the same infeed. Their outfeeds follow one another."""
        if not self.are_several:
            return executable.run(list(arguments), feeds=feeds)
        queues = list(map(_Queues, feeds.shared(self.grid.size)))
        results = executable.run_devices(self.lists(arguments), feeds=queues)
        feeds.outfeed += [entry for queue in queues for entry in queue.outfeed]
        return self.stacked(results)

    def steps(self, entry: Computation) -> Prepare:
        """How the interpreter runs the instructions under a computation of the module, or under a copy of one."""
        from hlo_tools.debug.execution.interpreting import with_library_calls
        from hlo_tools.interpreter.rules import step_for
        from hlo_tools.platforms.manual_regions import ManualRegions

        steps = with_library_calls(step_for, self.identities)
        if not has_manual_regions(self.module):
            return steps
        return ManualRegions(dataclasses.replace(self.module, entry=entry, listed=[]), steps).step_for

    def expanded(self) -> Devices:
        """The same devices, for a copy of the module with plain HLO in the place of its library calls."""
        options = Options(identity_custom_calls=self.identities)
        return self._replace(module=transforms(["library-call-expander{strict=false}"]).optimize(self.module, options))

    def program(self, entry: Computation) -> Evaluator:
        from hlo_tools.interpreter.evaluator import Evaluator

        return Evaluator(entry, self.steps(entry))

    def interpret(
        self, arguments: Sequence[Array], feeds: Feeds, work: Callable[[list[Array], Feeds, Device], _Result]
    ) -> list[_Result]:
        """Call `work` on each running device. It drives the interpreter itself, so it can observe every value."""
        if (grid := self.running).size == 1:
            return [work(list(arguments), feeds, Device())]
        lists = [own for own in self.lists(arguments) for _ in range(grid.size // self.grid.size)]
        queues = list(map(_Queues, feeds.shared(grid.size)))
        return run_together(grid, range(grid.size), lambda x: work(lists[x.id], queues[x.id], x))

    def partitioned(self, arguments: Sequence[Array]) -> tuple[Devices, list[Array]]:
        """The devices of the module's per-device form, and the shards of global arguments."""
        local = partition(self.module, Options())
        devices, tilings = Devices(local, grid_of(local), self.identities), parameter_tilings(local)
        shards = [
            [tiling.shard_of(x, place) if tiling else x for x, tiling in zip(wholes, tilings, strict=True)]
            for wholes in self.lists(arguments)
            for place in range(local.num_partitions)
        ]
        return devices, devices.stacked(shards)


def partition(module: Module, options: Options) -> Module:
    """The per-device form of a global module, with no other pass run on it."""
    passes = find("cpu").partitioner
    return dataclasses.replace(transforms(passes), required=frozenset(passes)).optimize(module, options)


def global_signature(module: Module) -> Signature:
    """That of the module as it was before any partitioning."""
    return module.partitioning.signature if module.partitioning else module.entry.signature


def outfed(feeds: Feeds) -> list[Array]:
    """The leaves of all outfeed entries, in order."""
    return [leaf for entry in feeds.outfeed for leaf in entry]


def pin_partitioning(module: Module, options: Options) -> Options:
    """Options that say if the module is partitioned, since a pass may remove all that shows it to be."""
    return dataclasses.replace(options, is_spmd_partitioned_module=True) if is_partitioned(module, options) else options


def first_arguments(
    loaded: Loaded, inputs: Sequence[str], options: Options, warn: Callable[[str], None]
) -> list[Array]:
    """From files, or as recorded, or else fake. With fake ones, elided constants get values too, in place."""
    devices = Devices.of(loaded.module, options)
    if inputs:
        return devices.real_arguments(load_arguments(inputs, loaded.module))
    if (recorded := devices.recorded_arguments(loaded)) is not None:
        return recorded
    for warning in fill_elided_constants(loaded.module):
        warn(warning)
    return devices.fake_arguments(FakeData(loaded.module))


class _Queues(Feeds):
    """Of one device: the infeed that all share, and an outfeed of its own."""

    def __init__(self, shared: Feeds) -> None:
        super().__init__()
        self._shared = shared

    def take(self, shape: Shape) -> list[Array]:
        return self._shared.take(shape)


def as_partitioned_from(local: Module, whole: Module) -> Module:
    """A per-device module that was read from a dump, with how it splits the arrays of the module that it came from."""
    pairs = zip((*local.entry.parameters, local.entry.root), (*whole.entry.parameters, whole.entry.root), strict=False)
    *parameters, result = (new.sharding or old.sharding or REPLICATED for new, old in pairs)
    signature, count = whole.entry.signature, whole.num_partitions
    expected = [
        (shard_shape(tiling, leaf) if tiling else leaf).dims
        for sharding, shape in zip((*parameters, result), (*signature.parameters, signature.result), strict=False)
        for tiling, (_, part) in zip(leaf_tilings(sharding, shape, count), shape.leaves(), strict=True)
        for leaf in part.arrays()
    ]
    if expected != [leaf.dims for x in (*local.entry.parameters, local.entry.root) for leaf in x.shape.arrays()]:
        raise UnsupportedError("it is partitioned, and does not say how its parameters and results are split")
    return dataclasses.replace(local, partitioning=Partitioning(signature, tuple(parameters), result))
