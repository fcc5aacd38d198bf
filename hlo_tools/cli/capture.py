"""Running a user's program so that XLA dumps what it compiles.

An old XLA, such as that of jax 0.4.23, aborts on `--xla_dump_large_constants`. So unless the program is this very
Python, with a recent jax, XLA is asked for protos too, whose constants are then written into the text.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from hlo_tools.cli import streams
from hlo_tools.cli.command import Status
from hlo_tools.errors import HloError
from hlo_tools.formats.dump_folder import DumpedModule, list_dump
from hlo_tools.formats.flag_text import from_environment
from hlo_tools.formats.jax_version import OLDEST_JAX, has_jaxlib
from hlo_tools.formats.output_files import check_room

_STDERR = 2
_LARGE_CONSTANTS, _PROTOS = "xla_dump_large_constants", "xla_dump_hlo_as_proto"


def run_dumping(
    program: Sequence[str], folder: Path, given: Mapping[str, str], *, snapshots: bool, each_pass: bool
) -> Status:
    """The program's output goes to stderr. If it fails, what it dumped until then is still of use."""
    if folder.is_dir() and any(folder.rglob("*module_[0-9]*")):
        raise HloError(f"{folder} already holds a dump", hint="two runs would be mixed up: name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    flags = from_environment(os.environ.get("XLA_FLAGS", ""))
    flags |= {"xla_dump_hlo_as_text": "true", _LARGE_CONSTANTS: "true"}
    if snapshots:
        flags["xla_dump_hlo_snapshots"] = "true"
    if each_pass:
        flags["xla_dump_hlo_pass_re"] = ".*"
    flags |= {name: value for name, value in given.items() if name.startswith("xla_")}  # XLA aborts on our own
    flags["xla_dump_to"] = str(folder.resolve())
    keeps_protos = _is_on(flags, _PROTOS)
    if from_protos := _is_on(flags, _LARGE_CONSTANTS) and not _has_recent_xla(program[0]):
        flags[_PROTOS] = "true"
    if from_protos or not _is_on(flags, _LARGE_CONSTANTS):
        del flags[_LARGE_CONSTANTS]  # XLA aborts on a flag that it lacks, and this is the only recent one of ours
    environment = os.environ | {
        "XLA_FLAGS": " ".join(f"--{name}={_quoted(value)}" for name, value in flags.items()),
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # what comes from the cache is not compiled, and so not dumped
    }
    sys.stderr.flush()
    try:
        code = subprocess.run(program, env=environment, stdout=_STDERR, check=False).returncode
    except OSError as error:
        hint = f"name its interpreter too: -- python {program[0]}" if program[0].endswith(".py") else None
        raise HloError(f"cannot run {program[0]}: {error.strerror}", hint=hint) from None
    check_room(folder)
    if code:
        streams.warn(f"{program[0]} " + (f"ended with status {code}" if code > 0 else f"was ended by signal {-code}"))
    try:
        modules = list_dump(folder)
    except HloError:
        hint = "it must compile something with XLA, and must add to XLA_FLAGS rather than replace it"
        raise HloError(f"the program dumped no module into {folder}", hint=hint) from None
    if from_protos:
        _restore_constants(modules, keeps_protos)
    return Status.CRASH if code else Status.FINE


def _is_on(flags: Mapping[str, str], name: str) -> bool:
    return flags.get(name, "").lower() in ("true", "1")


def _has_recent_xla(command: str) -> bool:
    """It is known only of our own interpreter. Any other command may bring any version, and must run only once."""
    is_ours = os.path.abspath(shutil.which(command) or command) == os.path.abspath(sys.executable)
    return is_ours and has_jaxlib(OLDEST_JAX)


def _restore_constants(modules: Sequence[DumpedModule], keeps_protos: bool) -> None:
    from hlo_tools.formats.dump_constants import restore_constants

    for step in (step for module in modules for step in module.steps):
        if step.text and step.proto:
            try:
                restore_constants(step.text, step.proto)
            except HloError as error:
                streams.warn(f"{step.text.name} may lack large constants, so its proto is kept: {error.message}")
            else:
                if not keeps_protos:
                    step.proto.unlink()


def _quoted(value: str) -> str:
    """As XLA reads XLA_FLAGS, which is not as a shell would."""
    if value and not any(c.isspace() or c in "'\"" for c in value):
        return value
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
