"""The xla platform: its executable, and the flags that it passes on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

from hlo_tools.analysis.devices import grid_of, is_partitioned
from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.jax_version import require_jax
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.passes.expand.dynamic.boundary import pad_arguments, trim_results
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.xla.callbacks import Callbacks
from hlo_tools.platforms.xla.devices import Shards, as_replicas, leave_to_shardy, splits_signature
from hlo_tools.platforms.xla.preparation import prepare
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.runtime.distributed.transport import Transport
from hlo_tools.runtime.feeds import Feeds

# XLA has expanders of its own for the first three. Some jaxlibs have kernels for the others, which a probe finds out.
_OWN_CALLS = ("Eigh", "Qr", "ProductOfElementaryHouseholderReflectors", "cpu_digamma_ffi", "cpu_lgamma_ffi")
_SERVED_HERE = ("xla_dump_hlo_snapshots", "xla_dump_hlo_unoptimized_snapshots")  # alike for every platform


class XlaExecutable(Executable):
    def __init__(self, backend: str, module: Module, options: Options) -> None:
        super().__init__(module)
        require_jax("the xla platform")
        from hlo_tools.platforms.xla import expansions, pjrt

        self._parameters, self._results = [leaf for _, leaf in self._leaves], module.entry.root.shape.arrays()
        grid = grid_of(module)
        if grid.partitions > 1 and is_partitioned(module, options):
            grid = as_replicas(module, grid)
        if min(grid) > 1 and splits_signature(module, grid.partitions):  # jaxlib would abort the process
            raise UnsupportedError(
                f"{module.name} has {grid.replicas} replicas with split arguments or results, which jaxlib cannot load",
                hint="partition it first, with hlo-opt --passes=sharding-propagation,spmd-partitioning",
            )
        remarks = [*prepare(module), *expansions.expand_what_is_lacking(module, backend)]
        shardy = grid.partitions > 1 and leave_to_shardy(module)
        self._callbacks = Callbacks(module, backend)
        # Not as text: XLA prints the constant -0.0 as `-0`, as we do, but reads that as +0.0.
        proto = module.to_proto_bytes()
        self.loaded = pjrt.PjrtExecutable(proto, backend, flags_of(options), grid, shardy, self._callbacks.functions)
        self._shards = Shards(module, grid, *self.loaded.shardings())
        self.remarks = (*remarks, *(f"XLA has no compile option {name}" for name in self.loaded.ignored_flags))
        self.temp_bytes = self.loaded.temp_bytes

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        return self._run([args])[0]

    def _execute_devices(
        self, grid: Grid, args: Mapping[int, list[Array]], feeds: Mapping[int, Feeds], transport: Transport | None
    ) -> list[list[Array]]:
        if len(args) < grid.size:
            raise UnsupportedError("the xla platform runs all devices in one process", hint="under mpiexec, use cpu")
        results = self._run([args[id] for id in range(grid.size)])
        return [results[id] for id in args]

    def _run(self, replicas: Sequence[list[Array]]) -> list[list[Array]]:
        with self._callbacks.reporting():
            results = self._shards.assemble(self.loaded.run(self._for_devices(replicas)))
        return [trim_results(self._results, own) for own in results]

    def _for_devices(self, replicas: Sequence[list[Array]]) -> list[list[Array]]:
        return self._shards.split([pad_arguments(self._parameters, args) for args in replicas])

    def timer(self, replicas: Sequence[list[Array]]) -> Callable[[], float]:
        """`run` copies its arrays both ways, which a benchmark must not count."""
        return self.loaded.timer(self._for_devices(replicas))


@cache
def platform_for(backend: str) -> Platform:
    """XLA on one of JAX's backends. Its passes are its own, so our pipeline is empty."""
    name = "xla" if backend == "cpu" else f"xla:{backend}"
    stages = {"hlo": partial(_optimized, backend)}
    return Platform(name, partial(XlaExecutable, backend), stages=stages, foreign=True, own_calls=_OWN_CALLS)


def flags_of(options: Options) -> dict[str, str]:
    """The flags for XLA, with their values as a command line spells them."""
    ours = {name: value for name, value in options.changed().items() if name.startswith("xla_")}
    if options.dumps:  # XLA's default is to elide them
        ours["xla_dump_large_constants"] = options.xla_dump_large_constants
    spelled = {name: ",".join(value) if isinstance(value, tuple) else str(value) for name, value in ours.items()}
    return {name: value for name, value in (dict(options.others) | spelled).items() if name not in _SERVED_HERE}


def _optimized(backend: str, module: Module, options: Options) -> str:
    from hlo_tools.platforms.isolation.child import shared_child

    return shared_child(platform_for(backend).name).call(_optimized_here, backend, module.to_text(), options)


def _optimized_here(backend: str, text: str, options: Options) -> str:
    from hlo_tools.formats.text import parse_module

    return XlaExecutable(backend, parse_module(text, "<module>"), options).loaded.optimized_text()


PLATFORM = platform_for("cpu")
