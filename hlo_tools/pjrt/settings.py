"""What the environment chooses: the platform that executes, plug-ins, and the options of every compilation."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.formats.flag_text import from_environment, own_flags
from hlo_tools.options import Options, flag_name
from hlo_tools.passes.pipelines import PARTITIONER
from hlo_tools.pjrt.ffi import serves_jax
from hlo_tools.platforms import registry
from hlo_tools.plugins.loading import discover, load_file
from hlo_tools.report.dumps import user_options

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
        self._options = user_options(self._flags)
        self.device_memory = self.platform.device_memory(self._options)

    def options(self, overrides: Mapping[str, object]) -> Options:
        """With those that the client gives for one compilation."""
        for name in overrides:
            if not name.startswith("xla_") and name not in _XLA_EFFORTS and not hasattr(self._options, flag_name(name)):
                raise HloError(f"No such compile option: {name!r}", hint=nearest_hint(name, vars(self._options)))
        given = {name: value for name, value in overrides.items() if name not in _XLA_EFFORTS}
        return replace(user_options(self._flags | given) if given else self._options, in_jax=serves_jax())
