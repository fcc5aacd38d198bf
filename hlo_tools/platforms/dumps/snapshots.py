"""Writing what a module ran on, and what it gave, into a dump folder."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy.typing as npt

from hlo_tools.formats import proto
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.platforms.dumps.files import Dump
from hlo_tools.platforms.executable import Executable
from hlo_tools.runtime.feeds import Feeds


class Snapshotting(Executable):
    """Dumps each run. A snapshot holds the module as it was given, so that any platform can replay it."""

    def __init__(self, dump: Dump, module: Module, platform: str, inner: Executable) -> None:
        super().__init__(module)
        self._dump, self._module, self._platform, self._inner = dump, module.clone(), platform, inner
        self._runs = itertools.count()
        self.temp_bytes, self.remarks = inner.temp_bytes, inner.remarks
        self._expected = inner._expected

    def run_devices(
        self, args: Sequence[Sequence[npt.ArrayLike]], *, feeds: Sequence[Feeds] | None = None
    ) -> list[list[Array]]:
        """A snapshot has room for the arguments of one device only, so none is taken."""
        return self._inner.run_devices(args, feeds=feeds)

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:

        options, run = self._dump.options, next(self._runs)
        if options.xla_dump_hlo_unoptimized_snapshots:  # first, so that it is there even if the run crashes
            as_text = options.xla_dump_hlo_as_text
            suffix = f"execution_{run:04}.hlo_unoptimized_snapshot.{'txt' if as_text else 'pb'}"
            self._dump.write(suffix, proto.unoptimized_snapshot_bytes(self._module, args, text=as_text))
        results = self._inner._execute(args, False, feeds)  # the arguments are still to be written
        if options.xla_dump_hlo_snapshots:
            self._dump.write(
                f"snapshot.{run}.pb", proto.snapshot_bytes(self._module, args, results, platform=self._platform)
            )
        return results
