"""From a module and options to what XLA has compiled of them, in this process."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from hlo_tools.analysis.devices import grid_of, is_partitioned
from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.output_files import check_room
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.xla.callbacks import Callbacks
from hlo_tools.platforms.xla.devices import as_replicas, leave_to_shardy, splits_signature
from hlo_tools.platforms.xla.gpu_targets import Backend
from hlo_tools.platforms.xla.preparation import make_portable, prepare
from hlo_tools.platforms.xla.unreduced import sum_unreduced
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.runtime.host.callbacks import is_callback

if TYPE_CHECKING:
    from hlo_tools.platforms.xla.pjrt import PjrtExecutable

_SERVED_HERE = ("xla_dump_hlo_snapshots", "xla_dump_hlo_unoptimized_snapshots")  # alike for every platform


class Loaded(NamedTuple):
    executable: PjrtExecutable
    grid: Grid
    callbacks: Callbacks
    remarks: tuple[str, ...]


class Translation(NamedTuple):
    grid: Grid
    shardy: bool  # whether Shardy is to propagate the shardings
    remarks: list[str]


def load(backend: Backend, module: Module, options: Options, stablehlo: str | None = None) -> Loaded:
    """It edits the module. Given the text that the module was read from, XLA compiles that instead."""
    from hlo_tools.platforms.xla import pjrt

    grid, shardy, remarks = (
        _untranslated(module, options, stablehlo) if stablehlo else translate(backend, module, options)
    )
    callbacks = Callbacks(module, "cpu" if backend == "cpu" else "gpu")
    # Not as text: XLA prints the constant -0.0 as `-0`, as we do, but reads that as +0.0.
    program = stablehlo or module.to_proto_bytes()
    executable = pjrt.PjrtExecutable(program, backend, flags_of(options), grid, shardy, callbacks.functions)
    if options.xla_dump_to:
        check_room(options.xla_dump_to)
    remarks += (f"XLA has no compile option {name}" for name in executable.ignored_flags)
    return Loaded(executable, grid, callbacks, tuple(remarks))


def _untranslated(module: Module, options: Options, stablehlo: str) -> Translation:
    grid = grid_of(module)
    if min(grid) > 1 or (grid.partitions > 1 and is_partitioned(module, options)):
        raise UnsupportedError("jaxlib cannot load it for these devices")
    if any(map(is_callback, module.instructions())):
        raise UnsupportedError("it calls back into a Python program")
    return Translation(grid, "sdy." in stablehlo, [])


def translate(backend: Backend, module: Module, options: Options) -> Translation:
    """Edit the module into one that this XLA takes, and that means the same."""
    from hlo_tools.platforms.xla import expansions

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
    if grid.partitions > 1 and not shardy:
        remarks += sum_unreduced(module)
    if backend != "cpu":
        make_portable(module)
    return Translation(grid, shardy, remarks)


def flags_of(options: Options) -> dict[str, str]:
    """The flags for XLA, with their values as a command line spells them."""
    ours = {name: value for name, value in options.changed().items() if name.startswith("xla_")}
    if options.dumps:  # XLA's default is to elide them
        ours["xla_dump_large_constants"] = options.xla_dump_large_constants
    spelled = {name: ",".join(value) if isinstance(value, tuple) else str(value) for name, value in ours.items()}
    return {name: value for name, value in (dict(options.others) | spelled).items() if name not in _SERVED_HERE}
