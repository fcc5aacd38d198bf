"""A client whose devices are in several processes, which `mpiexec` has started."""

from __future__ import annotations

import atexit
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from hlo_tools.errors import HloError
from hlo_tools.runtime.distributed import mpi
from hlo_tools.runtime.distributed.transport import Transport

_IDS_PER_PROCESS = 2048  # as on XLA's CPU client, so that devices have the same ids
_LOOPBACK = "127.0.0.1"


@cache
def job() -> mpi.ProcessGroup:
    return mpi.join()


def coordinator(port: str | None) -> tuple[str, bool]:
    """An address for JAX's coordinator, which process 0 runs, and whether only this machine needs to reach it."""
    hosts = job().gather(socket.gethostname())
    is_local = len(set(hosts)) == 1
    return f"{_LOOPBACK if is_local else hosts[0]}:{port or job().from_first(_free_port)}", is_local


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])


class Processes:
    """All processes must make it together. The client numbers them, and need not do so as MPI does."""

    def __init__(self, process: int, count: int, own_devices: int) -> None:
        self._job = job()
        if self._job.tasks != count:
            hint = f"start the program with mpiexec -n {count}; devices of different processes talk only through MPI"
            raise HloError(f"the client is one of {count} processes, but MPI has {self._job.tasks}", hint=hint)
        members = self._job.gather([process, own_devices])
        self._tasks = {number: task for task, (number, _) in enumerate(members)}
        if sorted(self._tasks) != list(range(count)):
            raise HloError(f"the processes must be numbered from 0 to {count - 1}, each with a number of its own")
        stride = max(_IDS_PER_PROCESS, *(devices for _, devices in members))
        # The id and the process of each device.
        self.places = [(number * stride + n, number) for number, devices in sorted(members) for n in range(devices)]
        self._running, self._has_failed, self._pid = threading.Lock(), False, os.getpid()
        atexit.register(self._leave)  # before JAX's own handler, which would wait for the others with no word to them

    @contextmanager
    def transport(self, homes: Sequence[int]) -> Iterator[Transport | None]:
        """For one run, given the process of each device. After a failure its messages could reach a later run."""
        with self._running:
            if self._has_failed or os.getpid() != self._pid:
                cause = "an earlier computation across processes has failed" if self._has_failed else "it is a fork"
                raise HloError(f"this process can no longer reach the others, since {cause}")
            try:
                yield self._job.transport([self._tasks[process] for process in homes])
            except BaseException:
                self._has_failed = True
                self._job.leave()
                raise

    def _leave(self) -> None:
        if os.getpid() == self._pid:
            self._job.leave()
            self._job.await_departures()
