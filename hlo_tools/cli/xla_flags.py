"""The three places that XLA's debug options come from: the command line, XLA_FLAGS and a file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from hlo_tools.errors import HloError
from hlo_tools.options import Options, flag_name
from hlo_tools.report.dumps import user_options

_QUOTED = r"""'(?P<literal>[^']*)'?|"(?P<escaped>(?:[^"\\]|\\.?)*)"?"""  # an open quote runs to the end
_FLAG = re.compile(rf"\s*(?P<name>-[^\s=]*)(?:=(?:{_QUOTED}|(?P<bare>\S*)))?", re.DOTALL | re.ASCII)
_NAME_IN_A_DUMP = re.compile(r"(\d+\.)?module_\d+\.(.*\.)?debug_options")


def gather(command_line: Mapping[str, str], file: str | None) -> Options:
    given = {**from_environment(os.environ.get("XLA_FLAGS", "")), **command_line}
    return user_options({**(from_file(file) if file else {}), **given})


def from_environment(text: str) -> dict[str, str]:
    """XLA_FLAGS is a list of flags, or else the name of a file that holds one. A word without a dash ends it."""
    if (name := text.strip()) and not name.startswith("-"):
        if not os.path.isfile(name):
            raise HloError(f"XLA_FLAGS is neither flags nor the name of a file: {name!r}", hint="flags start with --")
        text = _read(name)
    flags, position = {}, 0
    while match := _FLAG.match(text, position):
        if not flag_name(match["name"]).startswith("xla_"):
            raise HloError(f"unknown flag in XLA_FLAGS: {match[0].strip()}", hint="it holds only --xla_NAME=VALUE")
        flags[flag_name(match["name"])], position = _value(match), match.end()
    return flags


def from_file(path: str) -> dict[str, str]:
    """The flags that a DebugOptions in protobuf text stands for."""
    from hlo_tools.formats.proto import read_debug_options

    flags = {name: value for name, value in read_debug_options(_read(path), path).items() if name.startswith("xla_")}
    if _NAME_IN_A_DUMP.fullmatch(Path(path).name):  # it asks for that very dump, and must not write over the evidence
        return {name: value for name, value in flags.items() if not name.startswith("xla_dump_")}
    return flags


def execution_options(path: str) -> dict[str, str]:
    """The fields of an ExecutionOptions in protobuf text, with those of its `debug_options` among them."""
    from hlo_tools.formats.proto import read_debug_options

    return read_debug_options(_read(path), path, opened="debug_options")


def _value(match: re.Match[str]) -> str:
    if match["escaped"] is not None:
        return re.sub(r"\\(.)", r"\1", match["escaped"], flags=re.DOTALL)
    return next((match[kind] for kind in ("literal", "bare") if match[kind] is not None), "true")


def _read(path: str) -> str:
    from hlo_tools.formats.characters import decoded

    return decoded(Path(path).read_bytes()).encode(errors="replace").decode()  # protobuf refuses stray bytes
