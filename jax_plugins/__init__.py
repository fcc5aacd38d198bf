"""The namespace in which JAX looks for plugins. It imports this file at once, but the plugins only on first use.

That is too late for `jax.distributed.initialize()`, so the way to find an MPI job is declared here. It comes after
JAX's own ways. It may be too late for `jax.extend.xla` too. Nothing here applies unless JAX_PLATFORMS names `hlo`.
"""

import os
import pkgutil
from contextlib import suppress

__path__ = pkgutil.extend_path(__path__, __name__)  # the plugins of other packages stay visible


def _is_chosen() -> bool:
    from jax._src import config

    return "hlo" in (config.jax_platforms.value or "").split(",")


def _watch_passes() -> None:
    from jax._src import lib

    if _is_chosen():
        from hlo_tools.pjrt.transformations import watch_cpu

        watch_cpu(lib._xla)


def _declare_mpi_job() -> None:
    from jax._src import clusters

    class MpiJob(clusters.ClusterEnv):  # defining it registers it
        name = "hlo_tools"

        @classmethod
        def is_env_present(cls) -> bool:
            if not _is_chosen():
                return False
            from hlo_tools.runtime.distributed.mpi import is_launched

            return is_launched()

        @classmethod
        def get_coordinator_address(cls, timeout_secs: int | None, override_coordinator_port: str | None = None) -> str:
            from hlo_tools.pjrt.processes import coordinator

            address, is_local = coordinator(override_coordinator_port)
            if is_local:  # by default it would listen on every interface
                os.environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", address)
            return address

        @classmethod
        def get_process_count(cls) -> int:
            from hlo_tools.pjrt.processes import job

            return job().tasks

        @classmethod
        def get_process_id(cls) -> int:
            from hlo_tools.pjrt.processes import job

            return job().task


# These use JAX's private modules. An error here would break `import jax`, or hide every other package's plugin.
for _prepare in _watch_passes, _declare_mpi_job:
    with suppress(ImportError, AttributeError):
        _prepare()
