"""Internal: reading modules and literals from files. The content tells the format, never the file's name."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from hlo_tools.errors import HloError, Source
from hlo_tools.formats.characters import decoded, is_text
from hlo_tools.formats.compression import check_size, decompressed, packaging, read_bounded
from hlo_tools.formats.loaded import Loaded
from hlo_tools.formats.selection import DEFAULT, Selection
from hlo_tools.formats.snippets import is_mlir, snippets

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module

__all__ = ["Loaded", "Selection", "load", "load_all", "load_bytes", "parse", "parse_all", "read_bytes", "read_source"]

Content = TypeVar("Content", bytes, str)
_BYTECODE_MAGIC = b"ML\xefR"


class Format(NamedTuple, Generic[Content]):
    name: str
    recognizes: Callable[[Content], bool]  # cheap, and imports no reader
    read: Callable[[Content, str, Selection], Iterable[Loaded]]  # the string is the file's name


def _as_stored(held: Iterable[Loaded], name: str, selection: Selection) -> Iterator[Loaded]:
    """An HLO module says itself which computation is its entry, and has no dimension variables."""
    for loaded in held:
        if selection.entry not in (None, loaded.module.entry.name):
            problem = f"{name} is HLO whose entry is {loaded.module.entry.name}, not {selection.entry}"
            raise HloError(problem, hint="--entry chooses among the functions of MLIR")
        yield loaded


def _read_hlo(text: str, name: str, selection: Selection) -> Iterable[Loaded]:
    from hlo_tools.formats.text import parse_modules

    return _as_stored(map(Loaded, parse_modules(text, name)), name, selection)


def _is_proto(data: bytes) -> bool:
    """It starts with one of its first fields, perhaps after a length. The next tags are bytes that text lacks."""
    return bool(re.match(rb"(?:[\x12\x1a]|(?:[\x80-\xff]{0,4}[\x00-\x7f])?\n)[^\x12\x1a]{0,4096}[\x12\x1a]", data))


def _read_proto(data: bytes, name: str, selection: Selection) -> Iterable[Loaded]:
    from hlo_tools.formats.proto import read_binary

    return _as_stored([read_binary(data, name)], name, selection)


def _is_proto_text(text: str) -> bool:
    """It starts with `name: "` or the like, perhaps inside the messages that hold a module."""
    gap = r"(?:\s|#[^\n]*)*+"
    holders = rf"(?:(?:hlo|hlo_module|computations|instructions)\s*:?\s*[{{<]{gap})*+"
    return bool(re.match(rf"""{gap}{holders}(?:name|entry_computation_name)\s*:\s*["']""", text))


def _read_proto_text(text: str, name: str, selection: Selection) -> Iterable[Loaded]:
    from hlo_tools.formats.proto import read_text

    return _as_stored([read_text(text, name)], name, selection)


def _read_stablehlo(text: str, name: str, selection: Selection) -> Iterable[Loaded]:
    from hlo_tools.formats.stablehlo import parse_modules

    return map(Loaded, parse_modules(text, name, selection))


def _read_bytecode(data: bytes, name: str, selection: Selection) -> Iterable[Loaded]:
    from hlo_tools.formats.stablehlo.bytecode import bytecode_text

    return _read_stablehlo(bytecode_text(data, name), f"{name} (as text)", selection)


def _is_export(data: bytes) -> bool:
    """A FlatBuffer starts with the offset of its root, which follows only the root's short vtable."""
    return bool(re.match(rb"[\x08-\xfc]\0\0\0", data)) and _BYTECODE_MAGIC in data


def _read_export(data: bytes, name: str, selection: Selection) -> Iterable[Loaded]:
    from hlo_tools.formats.stablehlo import parse_modules
    from hlo_tools.formats.stablehlo.bytecode import bytecode_text
    from hlo_tools.formats.stablehlo.exported import read_export

    export = read_export(data, name)
    return map(Loaded, parse_modules(bytecode_text(export.bytecode, name), f"{name} (as text)", selection, export))


# The first format that recognizes the content reads it. What no binary format takes is decoded as text.
BINARY_FORMATS: list[Format[bytes]] = [
    Format("MLIR bytecode", lambda data: data.startswith(_BYTECODE_MAGIC), _read_bytecode),
    Format("jax.export", _is_export, _read_export),
    Format("protobuf", _is_proto, _read_proto),
]
TEXT_FORMATS: list[Format[str]] = [
    Format("protobuf text", _is_proto_text, _read_proto_text),
    Format("StableHLO", is_mlir, _read_stablehlo),
    Format("HLO text", lambda _: True, _read_hlo),
]


def load(path: str | os.PathLike[str], selection: Selection = DEFAULT) -> Module:
    """The first module in a file, or on standard input if the path is "-"."""
    return next(iter(_read(*read_bytes(path), selection))).module


def load_all(path: str | os.PathLike[str], selection: Selection = DEFAULT) -> list[Loaded]:
    """Every module in a file: at least one."""
    return load_bytes(*read_bytes(path), selection)


def load_bytes(data: bytes, name: str, selection: Selection = DEFAULT) -> list[Loaded]:
    """Every module in what `read_bytes` gave."""
    return list(_read(data, name, selection))


def parse(text: str, name: str = "<text>", selection: Selection = DEFAULT) -> Module:
    """The first module in a text of any format."""
    return next(iter(parse_all(text, name, selection))).module


def parse_all(text: str, name: str, selection: Selection = DEFAULT) -> Iterable[Loaded]:
    """Each module in a text, which may be a log, a report or a string that holds them."""
    check_size(len(text), name)
    if not text or text.isspace():
        raise HloError(f"{name} is empty")
    for snippet in [text] if _is_proto_text(text) else snippets(text):  # its strings may hold whole programs
        format = next(format for format in TEXT_FORMATS if format.recognizes(snippet))
        yield from format.read(snippet, name, selection)


def _read(data: bytes, name: str, selection: Selection) -> Iterable[Loaded]:
    for format in BINARY_FORMATS:
        if format.recognizes(data):
            return format.read(data, name, selection)
    if packed := packaging(data):
        raise HloError(f"{name} is {packed}", hint="unpack it first; gzip, xz and bzip2 are read as they are")
    if not is_text(data):
        raise HloError(f"{name} is not HLO text, StableHLO or one of XLA's protos, or it is damaged")
    return parse_all(decoded(data), name, selection)


def read_source(path: str | os.PathLike[str]) -> Source:
    data, name = read_bytes(path)
    return Source(name, decoded(data))


def read_bytes(path: str | os.PathLike[str]) -> tuple[bytes, str]:
    """A file's content, decompressed if need be, and the name under which errors show it."""
    piped = os.fspath(path) == "-"
    name = "<stdin>" if piped else os.fspath(path)
    try:
        data = read_bounded(sys.stdin.buffer, name) if piped else _read_file(Path(path), name)
    except OSError as error:
        hint = "name one file in it, such as a dump's *.before_optimizations.txt" if os.path.isdir(name) else None
        raise HloError(f"cannot read {name}: {error.strerror}", hint=hint) from None
    return decompressed(data, name), name


def _read_file(path: Path, name: str) -> bytes:
    check_size(size := path.stat().st_size, name)
    with path.open("rb") as stream:
        return read_bounded(stream, name, size)
