"""Compiling with XLA to look at what it makes, in a child process. For a GPU that is only described, that is all."""

from __future__ import annotations

import dataclasses
import re
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from hlo_tools.errors import HloError, PlatformCrash
from hlo_tools.formats.jax_version import require_jax
from hlo_tools.formats.text import parse_module
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.isolation.child import shared_child
from hlo_tools.platforms.xla.gpu_targets import Backend, GpuTarget
from hlo_tools.platforms.xla.gpu_toolkit import DATA_DIR_FLAG, require_plugin, toolkit_folder
from hlo_tools.platforms.xla.loading import load, translate
from hlo_tools.platforms.xla.memory import MemoryStats

_Result = TypeVar("_Result")


class Compilation(NamedTuple):
    backend: Backend
    text: str  # of the optimised module
    memory: MemoryStats | None
    remarks: tuple[str, ...]

    def module(self) -> Module:
        return parse_module(self.text, "<optimised by XLA>")


def compile_module(
    backend: Backend,
    process: str,
    module: Module,
    options: Options,
    timeout: float | None = None,
    stablehlo: str | None = None,
) -> Compilation:
    """`module` has been through `Platform.optimize`. A crash or a hang raises PlatformCrash."""
    return _in_child(partial(_compile_here, stablehlo=stablehlo), backend, process, module, options, timeout)


def translate_module(backend: Backend, process: str, module: Module, options: Options, timeout: float | None) -> Module:
    """What XLA is handed for it, which depends on what that XLA lacks."""
    return parse_module(_in_child(_translate_here, backend, process, module, options, timeout), "<handed to XLA>")


def _in_child(
    work: Callable[[Backend, str, Options], _Result],
    backend: Backend,
    process: str,
    module: Module,
    options: Options,
    timeout: float | None,
) -> _Result:
    if isinstance(backend, GpuTarget):
        require_plugin()
        backend = backend._replace(toolkit=toolkit_folder(dict(options.others).get(DATA_DIR_FLAG)))
        options = dataclasses.replace(options, xla_gpu_target_config_filename="")  # XLA would read the file again
        process += " with no GPU"  # its JAX must never start the real backend
    require_jax("the xla platform")
    try:
        return shared_child(process).call(work, backend, module.to_text(), options, timeout=timeout)
    except PlatformCrash as crash:
        raise PlatformCrash(f"compiling {module.name}: {crash}", crash.timed_out) from None


def _translate_here(backend: Backend, text: str, options: Options) -> str:
    from hlo_tools.formats.proto import read_binary

    translate(backend, module := parse_module(text, "<module>"), options)
    return read_binary(module.to_proto_bytes(), "<handed to XLA>").module.to_text()


def _compile_here(backend: Backend, text: str, options: Options, stablehlo: str | None) -> Compilation:
    if isinstance(backend, GpuTarget):  # that is about the plugin's handlers. Its compiler works with any jaxlib
        warnings.filterwarnings("ignore", "JAX plugin .* is not compatible with the installed jaxlib")
    loaded = load(backend, parse_module(text, "<module>"), options, stablehlo)
    return Compilation(backend, loaded.executable.optimized_text(), loaded.executable.memory(), loaded.remarks)


def dumped_listing(backend: Backend, process: str, module: Module, options: Options, suffix: str) -> Compilation:
    """With the files of XLA's dump that end in `suffix` as its text. XLA may write one for each kernel."""
    with tempfile.TemporaryDirectory(prefix="hlo_tools-") as folder:
        dumping = dataclasses.replace(options.without_dumps(), xla_dump_to=folder, xla_dump_large_constants=False)
        dumping = dataclasses.replace(dumping, others=(*dumping.others, ("xla_dump_emitter_re", "llvm|ptx")))
        made = compile_module(backend, process, module, dumping)
        paths = sorted(Path(folder).glob(f"*{suffix}"), key=_numbers_in_name)
        if not paths:
            raise HloError(f"XLA wrote no *{suffix} for {module.name}", hint="library calls and copies need no kernel")
        return made._replace(text="\n".join(path.read_text(errors="surrogateescape") for path in paths))


def _numbers_in_name(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", path.name)]
