"""Saving a case as files that someone else can run."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hlo_tools.debug.arguments.saved import saved_arguments
from hlo_tools.debug.execution.case import Case
from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.output_files import write_error
from hlo_tools.options import Options

_LONGEST_STEM = 200  # file systems allow 255 bytes
_STEM_END = "_trimmed"


class Reproducer(NamedTuple):
    module: Path
    arguments: Path
    script: Path
    command: str


def write_reproducer(
    case: Case,
    folder: str | Path,
    command: Sequence[str],
    *,
    output_format: str = "hlo",
    stablehlo: str | None = None,
    inputs_flag: bool = True,
    warn: Callable[[str], None] = lambda remark: None,
) -> Reproducer:
    """Write the module as "hlo", "pb" or "stablehlo", its arguments, and a script that runs `command` on the two.

    `stablehlo` is text to write in the place of the module.
    """
    stem = re.sub(r"[^\w.-]", "_", case.module.name, flags=re.ASCII)[:_LONGEST_STEM]
    home = Path(folder).absolute()
    if stablehlo:
        module_suffix, module_bytes = "mlir", stablehlo.encode(errors="surrogateescape")
    else:
        module_suffix, module_bytes = _module_file(case, output_format, warn)
    module, arguments, script = (home / f"{stem}{_STEM_END}.{suffix}" for suffix in (module_suffix, "npz", "sh"))
    line = shlex.join([*command, *[f"--inputs={arguments}"] * inputs_flag, str(module)])
    contents = {
        module: module_bytes,
        arguments: saved_arguments(case.arguments),
        script: f"#!/bin/sh\nexec {line}\n".encode(errors="surrogateescape"),
    }
    try:
        home.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            path.write_bytes(content)
        script.chmod(script.stat().st_mode | 0o100)
    except OSError as error:
        raise write_error(f"cannot write {error.filename or home}", error) from None
    return Reproducer(module, arguments, script, line)


def arguments_beside(module: Path) -> Path | None:
    """The file of its arguments, if the module is a reproducer."""
    if not module.stem.endswith(_STEM_END):
        return None
    arguments = module.with_suffix(".npz")
    return arguments if arguments.is_file() else None


def _module_file(case: Case, output_format: str, warn: Callable[[str], None]) -> tuple[str, bytes]:
    """Its suffix and its content."""
    if output_format == "pb":
        from hlo_tools.formats.proto import module_bytes

        return "pb", module_bytes(case.module, wrapped=True)
    if output_format == "stablehlo":
        from hlo_tools.passes.stablehlo.export import stablehlo_text

        try:
            return "mlir", stablehlo_text(case.module, Options(), warn).encode()
        except UnsupportedError as error:  # no reason to lose a long search
            warn(f"the reproducer is HLO text instead: {error.message}")
    return "hlo", case.module.to_text().encode(errors="surrogateescape")
