"""Reading XLA_FLAGS, by XLA's rules for quotes."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from hlo_tools.errors import HloError
from hlo_tools.formats.characters import decoded
from hlo_tools.options import flag_name, takes_value

_QUOTED = r"""'(?P<literal>[^']*)'?|"(?P<escaped>(?:[^"\\]|\\.?)*)"?"""  # an open quote runs to the end
_FLAG = re.compile(rf"\s*(?P<name>-[^\s=]*)(?:=(?:{_QUOTED}|(?P<bare>\S*)))?", re.DOTALL | re.ASCII)


def from_environment(text: str) -> dict[str, str]:
    """XLA_FLAGS is a list of flags, or else the name of a file that holds one. A word without a dash ends it."""
    if (name := text.strip()) and not name.startswith("-"):
        if not os.path.isfile(name):
            raise HloError(f"XLA_FLAGS is neither flags nor the name of a file: {name!r}", hint="flags start with --")
        text = read_text(name)
    flags, position = {}, 0
    while match := _FLAG.match(text, position):
        if not flag_name(match["name"]).startswith("xla_"):
            raise HloError(f"unknown flag in XLA_FLAGS: {match[0].strip()}", hint="it holds only --xla_NAME=VALUE")
        flags[flag_name(match["name"])], position = _value(match), match.end()
    return flags


def _value(match: re.Match[str]) -> str:
    if match["escaped"] is not None:
        return re.sub(r"\\(.)", r"\1", match["escaped"], flags=re.DOTALL)
    return next((match[kind] for kind in ("literal", "bare") if match[kind] is not None), "true")


def own_flags(text: str) -> Iterator[tuple[str, str]]:
    """The names and values in HLO_TOOLS_FLAGS."""
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise HloError(f"HLO_TOOLS_FLAGS cannot be split into words: {error}") from None
    for word in words:
        if not word.startswith("-"):
            raise HloError(f"HLO_TOOLS_FLAGS holds {word!r}, which is no flag", hint="write --NAME or --NAME=VALUE")
        spelling, equals, value = word.partition("=")
        name = flag_name(spelling)
        if not equals:
            value = next(words, "") if name == "plugin" or takes_value(name) else "true"
        yield name, value


def read_text(path: str) -> str:
    return decoded(Path(path).read_bytes()).encode(errors="replace").decode()  # protobuf refuses stray bytes
