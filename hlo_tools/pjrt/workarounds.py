"""Things that jaxlib cannot do with a plugin, and what happens in their place."""

from __future__ import annotations

import atexit
from typing import Any

from jax._src import compiler, xla_bridge
from jax._src.interpreters import pxla
from jaxlib import _jax, _xla

from hlo_tools.pjrt import transformations
from hlo_tools.pjrt.lifecycle import compilations
from hlo_tools.pjrt.native import new_reference
from hlo_tools.pjrt.reports import cost_counts
from hlo_tools.pjrt.table import api_address
from hlo_tools.pjrt.transfers import view_copies
from hlo_tools.plugins.jaxlib_targets import pointer_in
from hlo_tools.system import SYSTEM


def install() -> None:
    _copy_dlpack_tensors()
    _count_lowered_costs()
    transformations.watch_cpu(_xla)
    transformations.watch_plugin(_xla, _is_our_table)
    SYSTEM.at_fork(after_in_child=_refuse_compiling)
    atexit.register(_keep_clients)


def _is_our_table(api: object) -> bool:
    """jaxlib 0.10.2 gives a client in the place of a capsule, but only for a pass that is for `cpu` too."""
    return not isinstance(api, _jax.Client) and pointer_in(api) == api_address()


def _copy_dlpack_tensors() -> None:
    """To copy a tensor, jaxlib asks for a kind of transfer that it then refuses to pass on. Views do get here."""
    original: Any = _jax.dlpack_managed_tensor_to_buffer

    def to_buffer(dlpack: Any, device: Any, stream: Any, copy: bool | None = None, *rest: Any, **named: Any) -> Any:
        if "hlo_tools" not in device.client.platform_version:
            return original(dlpack, device, stream, copy, *rest, **named)
        before = view_copies.set(copy)
        try:
            return original(dlpack, device, stream, False, *rest, **named)
        finally:
            view_copies.reset(before)

    _jax.dlpack_managed_tensor_to_buffer = to_buffer  # type: ignore[assignment, unused-ignore]


def _count_lowered_costs() -> None:
    """The C API has no entry for the cost of a program that is not compiled, so JAX would give None."""
    original = pxla.MeshComputation.cost_analysis

    def cost_analysis(lowered: Any) -> dict[str, float]:
        from hlo_tools.formats.stablehlo import parse_modules

        if "hlo_tools" not in lowered.compile_args["backend"].platform_version:
            return original(lowered)
        return cost_counts(next(parse_modules(str(lowered.stablehlo()), "<lowered>")))

    pxla.MeshComputation.cost_analysis = cost_analysis  # type: ignore[method-assign, assignment, unused-ignore]


def _refuse_compiling() -> None:
    """Some releases of jaxlib compile on a pool of threads. A child has none of those, and would wait for ever."""

    def refuse(*args: object, **named: object) -> Any:
        raise RuntimeError(
            "this jaxlib cannot compile after a fork: call the function before it, or start processes by 'spawn'"
        )

    if compilations.use_clients_threads:
        compiler.backend_compile_and_load = refuse


def _keep_clients() -> None:
    """Destroying a client waits for its threads: for ever, if Python has ended one that was inside an entry."""
    new_reference(list(xla_bridge._backends.values()))
