"""What the environment chooses: the platform that executes, plug-ins, and the options of every compilation."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.formats.flag_text import from_environment, own_flags
from hlo_tools.options import Options, TextFile, flag_name
from hlo_tools.passes.pipelines import PARTITIONER
from hlo_tools.pjrt.ffi import serves_jax
from hlo_tools.platforms import registry
from hlo_tools.plugins.loading import discover, load_file
from hlo_tools.report.dumps import user_options
from hlo_tools.runtime.host.blas_threads import keep_blas_serial

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module
    from hlo_tools.pjrt.autotuning import Autotuner

# Options of XLA whose names do not start with `xla_`. They mean nothing here.
_XLA_EFFORTS = ("exec_time_optimization_effort", "memory_fitting_effort", "memory_fitting_level", "optimization_level")


class Settings:
    """They are read when a client is made. Our own flags need a variable of their own, since jaxlib aborts on a word
    in XLA_FLAGS that it does not know."""

    def __init__(self) -> None:
        discover()
        self._flags: dict[str, object] = dict(from_environment(os.environ.get("XLA_FLAGS", "")))
        for name, value in own_flags(os.environ.get("HLO_TOOLS_FLAGS", "")):
            if name == "plugin":
                load_file(value)
            else:
                self._flags[name] = value
        self.platform = registry.find(os.environ.get("HLO_TOOLS_PLATFORM") or "cpu")
        if self.platform.foreign or not self.platform.compiles:
            hint = "choose cpu, interpreter, cuda, cuda-sim, or the platform of a plug-in"
            raise HloError(f"HLO_TOOLS_PLATFORM cannot be {self.platform.name}", hint=hint)
        if not self.platform.partitioner:  # a client holds shards, so no platform may compute on whole arrays
            self.platform = replace(self.platform, partitioner=PARTITIONER, divides=lambda module: True)
        self._autotuner = self._autotuning()
        self._options = user_options(self._flags)
        if not self._options.xla_cpu_multi_thread_eigen:
            keep_blas_serial()
        self.device_memory = self.platform.device_memory(self._options)

    def _autotuning(self) -> Autotuner | None:
        """The file is read now and once, so that a damaged one is reported at the start."""
        seconds, path = self._flags.pop("autotune_seconds", None), str(self._flags.get("autotune_results", ""))
        if seconds is None and not path:
            return None
        from hlo_tools.pjrt.autotuning import Autotuner
        from hlo_tools.platforms.autotune.results import read_results

        tuner = None if seconds is None else Autotuner(self.platform, path, str(seconds))
        self._flags["autotune_results"] = file = tuner.file if tuner else TextFile.read(path)
        read_results(file)
        return tuner

    def for_module(self, module: Module, options: Options) -> Options:
        """With `--autotune_seconds`, this first tunes a module that the results lack."""
        if not self._autotuner:
            return options
        options = self._autotuner.prepared(module, options)
        self._flags["autotune_results"] = options.autotune_results
        self._options = replace(self._options, autotune_results=options.autotune_results)
        return options

    def options(self, overrides: Mapping[str, object]) -> Options:
        """With those that the client gives for one compilation."""
        for name in overrides:
            if not name.startswith("xla_") and name not in _XLA_EFFORTS and not hasattr(self._options, flag_name(name)):
                raise HloError(f"No such compile option: {name!r}", hint=nearest_hint(name, vars(self._options)))
        given = {name: value for name, value in overrides.items() if name not in _XLA_EFFORTS}
        return replace(user_options(self._flags | given) if given else self._options, in_jax=serves_jax())
