"""Running our passes inside XLA's compile, and keeping JAX's caches from hiding that."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import xla

from hlo_tools.errors import HloError
from hlo_tools.formats.proto import read_binary
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.module import Module
from hlo_tools.jax.copies import restore_copies
from hlo_tools.jax.kernels import Legalizer
from hlo_tools.jax.layouts import custom_call_results, settle_layouts
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer, run_pipeline
from hlo_tools.passes.registry import Pass
from hlo_tools.passes.simplify.calls import flatten_call_graph
from hlo_tools.passes.specs import parse_specs

_DISK_CACHE = "jax_enable_compilation_cache"
_numbers = itertools.count()
_installed: set[str] = set()
_disk_cache_off = ExitStack()


def install(specs: Sequence[str], options: Mapping[str, object] | None) -> ExitStack:
    if isinstance(specs, str):
        raise HloError(f"the passes must be a list of names, not the string {specs!r}")
    specs = tuple(specs)
    parse_specs(specs)  # a wrong name is an error now, and not in the middle of some later compile
    name = f"hlo-tools-{next(_numbers)}"
    xla.register_hlo_module_transformation(partial(_transform, specs, Options.of(options)), name=name, platforms="cpu")
    if not _installed:  # its keys know nothing of our passes, so it would serve, and keep, the wrong programs
        _disk_cache_off.callback(_use_disk_cache, getattr(jax.config, _DISK_CACHE))
        _use_disk_cache(False)
    _installed.add(name)
    jax.clear_caches()  # type: ignore[no-untyped-call, unused-ignore]
    undo = ExitStack()
    undo.callback(_uninstall, name)
    return undo


def _uninstall(name: str) -> None:
    xla.clear_hlo_module_transformation(name, platforms="cpu")
    _installed.remove(name)
    if not _installed:
        _disk_cache_off.close()
    jax.clear_caches()  # type: ignore[no-untyped-call, unused-ignore]


def _use_disk_cache(enabled: bool) -> None:
    jax.config.update(_DISK_CACHE, enabled)  # type: ignore[no-untyped-call, unused-ignore]
    compilation_cache.reset_cache()  # JAX reads the setting only once


def _transform(specs: Sequence[str], options: Options, proto: bytes) -> bytes | None:
    """None tells XLA that nothing changed."""
    module, changes = read_binary(proto, "<module from XLA>").module, _ChangeDetector()
    legalizer, results = Legalizer(module), custom_call_results(module)
    run_pipeline(module, specs, options, [changes])
    if not changes.seen:
        return None
    legalizer.lower(options)
    flatten_call_graph(module)  # XLA gives each computation one set of buffers
    settle_layouts(module, results)
    changed = legalizer.changed()
    restore_copies(module, changed)
    _forget_trip_counts(changed)
    module.is_scheduled = False
    module.name_uniquely()
    return module.to_proto_bytes()


def _forget_trip_counts(changed: Iterable[Computation]) -> None:
    """XLA runs a loop as many times as it once noted, without looking at a condition that a pass may have changed."""
    for computation in changed:
        for instr in computation:
            if isinstance(instr.op, ops.While):
                instr.backend_config = ""


class _ChangeDetector(Observer):
    seen = False

    def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
        self.seen |= changed
