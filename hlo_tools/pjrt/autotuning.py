"""`--autotune_seconds` in HLO_TOOLS_FLAGS: tuning each module that the file of results lacks, before it is compiled."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import warnings

from hlo_tools.analysis.cost import Costs
from hlo_tools.errors import HloError, PlatformCrash
from hlo_tools.formats.output_files import check_writable
from hlo_tools.ir.module import Module
from hlo_tools.options import Options, TextFile
from hlo_tools.platforms.autotune.keys import module_key
from hlo_tools.platforms.autotune.results import ModuleEntry, Results, add_to_file, stored_results
from hlo_tools.platforms.isolation.child import Child
from hlo_tools.platforms.platform import Platform

_LEAST_WORK = 1_000_000  # operations and bytes. JAX compiles hundreds of smaller modules, whose time is in the call.
_SPARE_SECONDS = 60  # beyond twice the budget, before the child is given up


class Autotuner:
    def __init__(self, platform: Platform, path: str, seconds: str) -> None:
        try:
            self._seconds = float(seconds)
        except ValueError:
            self._seconds = math.nan
        if not 0 < self._seconds < 1e6:
            raise HloError(f"--autotune_seconds takes a number above 0, not {seconds!r}")
        if not path:
            raise HloError("--autotune_seconds needs --autotune_results=FILE, to keep what it finds")
        if platform.name not in ("cpu", "cuda"):
            raise HloError(f"--autotune_seconds is for the platforms cpu and cuda, not for {platform.name}")
        check_writable(path)
        self._platform, self._path, self._lock = platform, path, threading.Lock()
        self._results = stored_results(path)
        self.file = TextFile(path, self._results.text())

    def prepared(self, module: Module, options: Options) -> Options:
        """With results that have the module, if it is worth tuning."""
        assert self._platform.processor
        key = self._platform.processor(self._platform.for_running(options)), module_key(module)
        with self._lock:  # two searches would disturb each other
            if _lacks(self._results, key) and _is_worth_tuning(module):
                if _lacks(results := stored_results(self._path), key):
                    results = self._tune(module, options, results, *key)
                self._results, self.file = results, TextFile(self._path, results.text())
        return dataclasses.replace(options, autotune_results=self.file)

    def _tune(self, module: Module, options: Options, known: Results, processor: str, key: str) -> Results:
        """In a child, since the arguments are fake: a loop may never end on them, and no callback may see them."""
        own = dataclasses.replace(options.without_dumps(), in_jax=False, autotune_results=TextFile())
        arguments = module.to_text(), self._platform.name, own, self._seconds, known
        try:
            with contextlib.closing(Child("autotuning")) as child:
                found, dropped = child.call(_tune_here, *arguments, timeout=2 * self._seconds + _SPARE_SECONDS)
        except (HloError, PlatformCrash) as error:
            reason = error.message if isinstance(error, HloError) else error  # its place is in a text that no one has
            warnings.warn(f"{module.name} cannot be tuned: {reason}", RuntimeWarning, stacklevel=1)
            return add_to_file(self._path, Results.of(modules=[ModuleEntry.of(processor, key, module.name)]))
        modules = [dataclasses.replace(x, key=key) for x in found.modules.values()]
        return add_to_file(self._path, Results.of(found.kernels.values(), modules), dropped)


def _lacks(results: Results, key: tuple[str, str]) -> bool:
    return key not in results.modules or results.modules[key].is_stale


def _is_worth_tuning(module: Module) -> bool:
    cost = Costs().total(module.entry)
    return cost.is_lower_bound or cost.flops + cost.bytes >= _LEAST_WORK


def _tune_here(
    text: str, platform: str, options: Options, seconds: float, known: Results
) -> tuple[Results, frozenset[tuple[str, str]]]:
    from hlo_tools.debug.arguments.fake import FakeData
    from hlo_tools.debug.execution.devices import Devices
    from hlo_tools.debug.measuring.benchmark import Workload
    from hlo_tools.debug.tuning.search import Search
    from hlo_tools.debug.tuning.trials import Subject
    from hlo_tools.formats.text import parse_module
    from hlo_tools.platforms.registry import find

    module = parse_module(text, "<module>")
    workload = Workload(module, Devices.of(module, options).fake_arguments(FakeData(module)), options)
    outcome = Search(Subject(workload, find(platform), options), seconds, known).run()
    return outcome.results, outcome.dropped
