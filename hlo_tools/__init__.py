"""A toolchain for XLA's HLO: parse, verify, optimise, compile and run.

What this file exports is the whole public API. It imports the rest on first use, so that `import hlo_tools` is cheap.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from hlo_tools import _sources  # noqa: F401  (it notes the time)
from hlo_tools._forks import delaying_forks as _delaying_forks
from hlo_tools._tuning import loading_code as _loading_code
from hlo_tools.errors import HloError
from hlo_tools.ir import WRITERS as _WRITERS

if TYPE_CHECKING:
    import os
    from collections.abc import Mapping, Sequence

    from hlo_tools import jax as jax
    from hlo_tools.building.builder import Builder
    from hlo_tools.formats.loaded import Loaded
    from hlo_tools.ir.graph import Computation, Instruction
    from hlo_tools.ir.module import Module
    from hlo_tools.ir.shapes import Shape
    from hlo_tools.platforms.executable import Executable
    from hlo_tools.runtime.feeds import Feeds

__all__ = [
    "Builder",
    "Computation",
    "Executable",
    "Feeds",
    "HloError",
    "Instruction",
    "Loaded",
    "Module",
    "Shape",
    "compile",
    "load",
    "load_all",
    "parse",
    "pass_names",
    "run_passes",
    "verify",
]

_CLASS_HOMES = {
    "Builder": "hlo_tools.building.builder",
    "Computation": "hlo_tools.ir.graph",
    "Executable": "hlo_tools.platforms.executable",
    "Feeds": "hlo_tools.runtime.feeds",
    "Instruction": "hlo_tools.ir.graph",
    "Loaded": "hlo_tools.formats.loaded",
    "Module": "hlo_tools.ir.module",
    "Shape": "hlo_tools.ir.shapes",
}


def load(
    path: str | os.PathLike[str], *, entry: str | None = None, dimensions: Mapping[str, int] | None = None
) -> Module:
    """Read the first module of a file in any format, or from standard input if the path is "-". It is not verified.

    For MLIR, `entry` names the function to read, and `dimensions` gives symbolic sizes their values, as in {"b": 8}.
    """
    with _loading_code():
        from hlo_tools import formats

        return formats.load(path, formats.Selection.of(entry, dimensions))


@_loading_code()
def load_all(
    path: str | os.PathLike[str], *, entry: str | None = None, dimensions: Mapping[str, int] | None = None
) -> list[Loaded]:
    """Read every module of a file, each with any arguments and results that the file recorded. None is verified."""
    from hlo_tools import formats

    return formats.load_all(path, formats.Selection.of(entry, dimensions))


def parse(text: str, *, entry: str | None = None, dimensions: Mapping[str, int] | None = None) -> Module:
    """Read the first module of a text: HLO, StableHLO or a text proto. It is not verified."""
    with _loading_code():
        from hlo_tools import formats

        return formats.parse(text, selection=formats.Selection.of(entry, dimensions))


@_delaying_forks()
def verify(module: Module) -> None:
    """Raise HloError, with the place of the fault, unless the module is valid."""
    from hlo_tools.ir import verifier

    verifier.verify(module)


@_delaying_forks()
def run_passes(module: Module, passes: Sequence[str], *, options: Mapping[str, object] | None = None) -> Module:
    """Verify the module, and give a new one that has been through the passes, such as "cse{layout_sensitive=true}"."""
    from hlo_tools.platforms.registry import transforms
    from hlo_tools.plugins.loading import discover
    from hlo_tools.report.dumps import user_options

    discover()
    if isinstance(passes, str):
        raise HloError(f"the passes must be a list of names, not the string {passes!r}")
    return transforms(passes).optimize(module, user_options(options))


@_delaying_forks()
def pass_names(*, value_preserving: bool = False) -> list[str]:
    """The names of all passes, or only of those that, run alone, keep any module's signature and results."""
    from hlo_tools.passes import registry
    from hlo_tools.plugins.loading import discover

    discover()
    return registry.pass_names(value_preserving=value_preserving)


@_delaying_forks()
def compile(
    module: Module, platform: str = "cpu", *, partitioned: bool = False, options: Mapping[str, object] | None = None
) -> Executable:
    """Verify the module and do all the compiling now. `options` maps flag names to values.

    `partitioned=True` says that the module is already the program of each device, even if it does not look so.
    """
    with _loading_code():
        from hlo_tools._pickling import Recipe, platform_named
        from hlo_tools.ir.snapshot import Snapshot
        from hlo_tools.report.dumps import user_options

        found = platform_named(platform)
    if partitioned:
        options = {**(options or {}), "is_spmd_partitioned_module": True}
    executable = found.build(module, settled := user_options(options))
    executable.recipe = Recipe(platform, found, Snapshot(module), settled)
    return executable


@_delaying_forks()
def _proto_bytes(module: Module) -> bytes:
    from hlo_tools.formats.proto import module_bytes

    return module_bytes(module)


_WRITERS["proto"] = _proto_bytes

if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists

    @_delaying_forks()
    def __getattr__(name):
        if name == "jax":
            return importlib.import_module("hlo_tools.jax")
        if name not in _CLASS_HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_CLASS_HOMES[name]), name)
