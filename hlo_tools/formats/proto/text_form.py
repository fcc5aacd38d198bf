"""Protobuf's text format."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf import text_format

from hlo_tools.errors import HloError, Place, Source
from hlo_tools.formats.proto.schema import Message, message_class
from hlo_tools.formats.proto.unknown_fields import with_unknown_text_kept, with_unknown_text_restored

_FIRST_FIELD = re.compile(r"(?:\s|#[^\n]*)*+(\w*)")
# XLA refuses text with a field that it lacks, so there the fields of our own pass for comments.
_OWN_FIELD = r"(?=allow_spmd_sharding_propagation_to_\w+: (?:true|false)\r?$)"
_MARK = "#+"


def first_field(text: str) -> str:
    found = _FIRST_FIELD.match(text)
    return found[1] if found else ""


def message_text(message: Message) -> str:
    text = re.sub(rf"(?m)^( *){_OWN_FIELD}", rf"\1{_MARK}", text_format.MessageToString(message))
    return with_unknown_text_restored(text)


def parse_message(holder: str, text: str, name: str, *, strict: bool = False) -> Message:
    """Unless `strict`, fields that our schema lacks are skipped, but for those of instructions, which are kept."""
    with placed(text, name):
        text.encode()  # the runtime breaks on a name that holds a byte that is not UTF-8
        if _MARK in text:
            text = re.sub(re.escape(_MARK) + _OWN_FIELD, " " * len(_MARK), text, flags=re.MULTILINE)
        text = text if strict else with_unknown_text_kept(text, holder)
        return text_format.Parse(text, message_class(holder)(), allow_unknown_field=not strict)


@contextmanager
def placed(text: str, name: str) -> Iterator[None]:
    """Turn the runtime's complaints into ours."""
    try:
        yield
    except text_format.ParseError as error:
        line, column = error.GetLine() or 1, error.GetColumn() or 1
        start = min(sum(len(before) + 1 for before in text.split("\n", line - 1)[:-1]) + column - 1, len(text))
        problem = re.sub(r"^\d+(:\d+)? : ('.*?': )?", "", str(error))[:200]
        raise HloError(
            f"not valid protobuf text: {problem}", place=Place(Source(name, text), start, start + 1)
        ) from None
    except RecursionError:
        raise HloError(f"{name}: messages are nested too deeply") from None
    except ValueError as error:
        raise HloError(f"{name} is not valid protobuf text: {error}") from None
