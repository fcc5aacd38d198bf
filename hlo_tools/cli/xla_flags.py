"""The three places that XLA's debug options come from: the command line, XLA_FLAGS and a file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from hlo_tools.formats.flag_text import from_environment, read_text
from hlo_tools.options import Options
from hlo_tools.report.dumps import user_options
from hlo_tools.runtime.host.blas_threads import include_numpy, keep_blas_serial

_NAME_IN_A_DUMP = re.compile(r"(\d+\.)?module_\d+\.(.*\.)?debug_options")


def gather(command_line: Mapping[str, str], file: str | None) -> Options:
    given = {**from_environment(os.environ.get("XLA_FLAGS", "")), **command_line}
    options = user_options({**(from_file(file) if file else {}), **given})
    limit_library_threads(not options.xla_cpu_multi_thread_eigen)
    return options


def limit_library_threads(is_serial: bool) -> None:
    if is_serial:
        keep_blas_serial()
    include_numpy()


def from_file(path: str) -> dict[str, str]:
    """The flags that a DebugOptions in protobuf text stands for."""
    from hlo_tools.formats.proto import read_debug_options

    flags = {
        name: value for name, value in read_debug_options(read_text(path), path).items() if name.startswith("xla_")
    }
    if _NAME_IN_A_DUMP.fullmatch(Path(path).name):  # it asks for that very dump, and must not write over the evidence
        return {name: value for name, value in flags.items() if not name.startswith("xla_dump_")}
    return flags


def execution_options(path: str) -> dict[str, str]:
    """The fields of an ExecutionOptions in protobuf text, with those of its `debug_options` among them."""
    from hlo_tools.formats.proto import read_debug_options

    return read_debug_options(read_text(path), path, opened="debug_options")
