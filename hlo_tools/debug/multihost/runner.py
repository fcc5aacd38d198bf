"""What one MPI task runs of a module on many devices: its local devices, with their arguments."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass

from hlo_tools.analysis.devices import grid_of, is_partitioned
from hlo_tools.debug.arguments.fake import fill_elided_constants
from hlo_tools.debug.arguments.modes import ArgumentMode
from hlo_tools.debug.arguments.per_device import DeviceData, parameter_tilings
from hlo_tools.debug.execution.devices import partition
from hlo_tools.debug.multihost.stand_ins import mock_peers, remove_feeds
from hlo_tools.debug.multihost.trip_counts import fix_trip_counts
from hlo_tools.errors import HloError
from hlo_tools.formats.loaded import Loaded
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.platforms.distributed import MOST_DEVICES
from hlo_tools.platforms.registry import find
from hlo_tools.runtime.distributed.mpi import ProcessGroup
from hlo_tools.runtime.memory import require_memory, total_bytes


@dataclass(frozen=True)
class MultihostSettings:
    platform: str
    options: Options
    replicas: int | None = None  # these two override the module's own counts
    partitions: int | None = None
    argument_mode: ArgumentMode = ArgumentMode.RANDOM
    seed: int = 0
    trip_count: int | None = None
    removes_feeds: bool = True
    mocks_peers: bool = False
    only_device: int | None = None


class LocalRunner:
    """A module, compiled for the devices of this task. All tasks must call `run` equally often."""

    def __init__(self, loaded: Loaded, settings: MultihostSettings, job: ProcessGroup) -> None:
        self._loaded, self._settings, self._job = loaded, settings, job
        self._module, warnings = _prepared(loaded, settings)
        self._count = self._module.replica_count * self._module.num_partitions
        self.devices = _own_devices(self._count, settings.only_device, job)
        # Even the interpreter gets a partitioned module here, since no task may hold a global array.
        is_local = self._module.num_partitions == 1 or is_partitioned(self._module, settings.options)
        self.local = self._module if is_local else partition(self._module, settings.options)
        if settings.mocks_peers:
            mock_peers(self.local)
            warnings.append("the peers are mocked, so the results mean nothing")
        options = dataclasses.replace(settings.options, is_spmd_partitioned_module=True)
        self._executable = find(settings.platform).build_for_devices(self.local, options)
        self.warnings = list(dict.fromkeys([*warnings, *self.local.remarks, *self._executable.remarks]))
        self._fake = DeviceData(self._module, self.local, settings.argument_mode, settings.seed)

    def arguments(self) -> dict[int, list[Array]]:
        """Those that a snapshot recorded, or else fake ones."""
        each = total_bytes(x.shape for x in (*self.local.entry.parameters, self.local.entry.root))
        require_memory(each * len(self.devices), f"the arguments and results of {len(self.devices)} device(s)")
        source = self._fake.arguments_of if self._loaded.arguments is None else self._recorded
        return {device: source(device) for device in self.devices}

    def run(self, arguments: dict[int, list[Array]]) -> tuple[dict[int, list[Array]], float]:
        """The results of this task's devices, and the seconds that the slowest task took."""
        feeds = {device: self._fake.feeds(device) for device in self.devices}
        owners = [task for task in range(self._job.tasks) for _ in self._job.devices_of(task, self._count)]
        self._job.gather(None)  # so that no task's compiling counts as another's running
        start = time.perf_counter()
        results = self._executable.run_local(arguments, self._job.transport(owners), feeds)
        seconds = max(self._job.gather(time.perf_counter() - start))
        return dict(zip(arguments, results, strict=True)), seconds

    def _recorded(self, device: int) -> list[Array]:
        """A snapshot has arguments for each device, or one set. That is split if it is of global arrays."""
        if each := self._loaded.device_arguments:
            if len(each) != self._count:
                raise HloError(f"the snapshot has arguments for {len(each)} devices, but the module has {self._count}")
            return each[device]
        arrays = self._loaded.arguments or []
        wholes = [shape.dims for x in self._module.entry.parameters for shape in x.shape.arrays()]
        if self.local is self._module or [x.shape for x in arrays] != wholes:
            return arrays
        place, tilings = device % self.local.num_partitions, parameter_tilings(self.local)
        return [tiling.shard_of(x, place) if tiling else x for x, tiling in zip(arrays, tilings, strict=True)]


def _prepared(loaded: Loaded, settings: MultihostSettings) -> tuple[Module, list[str]]:
    """A verified copy with its true counts of devices and the edits that were asked for, and any warnings."""
    module = loaded.module.clone()
    module.replica_count = settings.replicas or module.replica_count
    module.num_partitions = settings.partitions or module.num_partitions
    verify(module)
    module.replica_count, module.num_partitions = grid = grid_of(module)
    if (settings.replicas or grid.replicas, settings.partitions or grid.partitions) != grid:
        needed = f"{grid.replicas} replica(s) and {grid.partitions} partition(s)"
        raise HloError(f"{module.name} needs {needed}", hint="leave out --num_replicas and --num_partitions")
    if settings.removes_feeds:
        remove_feeds(module)
    if settings.trip_count:
        fix_trip_counts(module, settings.trip_count)
    return module, fill_elided_constants(module) if loaded.arguments is None else []


def _own_devices(count: int, only: int | None, job: ProcessGroup) -> range:
    if count > MOST_DEVICES * job.tasks:
        raise HloError(f"{count} devices are too many for {job.tasks} task(s): each runs at most {MOST_DEVICES}")
    if only is not None:
        if only >= count:
            raise HloError(f"there is no device {only}: the module's are 0 to {count - 1}")
        return range(only, only + 1)
    if job.tasks > count:
        hint = f"start at most {count}, or give --num_replicas or --num_partitions"
        raise HloError(f"the job has {job.tasks} tasks, but the module has only {count} device(s)", hint=hint)
    return job.devices_of(job.task, count)
