"""Reading a stream of bounded size. Large modules are often kept compressed."""

from __future__ import annotations

import importlib
import io
from typing import IO

from hlo_tools.errors import HloError
from hlo_tools.formats import limits

_MODULES = {b"\x1f\x8b": "gzip", b"\xfd7zXZ\0": "lzma", b"BZh": "bz2"}
_UNREAD = {b"\x28\xb5\x2f\xfd": "compressed with zstd", b"PK\x03\x04": "a zip archive"}
_CHUNK = 1 << 22


def check_size(size: int, name: str) -> None:
    if size > limits.MAX_INPUT_BYTES:
        raise HloError(f"{name} holds more than {limits.MAX_INPUT_BYTES / 2**30:g} GiB, which is the limit on input")


def read_bounded(stream: IO[bytes], name: str, expected: int = 0) -> bytes:
    """All of a stream. It may be endless, or unpack to far more than the memory holds.

    One that has the `expected` size is read without a further copy.
    """
    content = io.BytesIO(stream.read(expected))
    content.seek(0, io.SEEK_END)
    while chunk := stream.read(_CHUNK):
        check_size(content.tell() + len(chunk), name)
        content.write(chunk)
    return content.getvalue()


def decompressed(data: bytes, name: str) -> bytes:
    for magic, module in _MODULES.items():
        if data.startswith(magic):
            try:
                with importlib.import_module(module).open(io.BytesIO(data)) as stream:
                    return read_bounded(stream, name)
            except (HloError, MemoryError):
                raise
            except Exception as error:  # each library has errors of its own
                raise HloError(f"cannot decompress {name}: {error}") from None
    return data


def packaging(data: bytes) -> str | None:
    """What the data is, if it is packed in a way that `decompressed` does not undo."""
    return next((kind for magic, kind in _UNREAD.items() if data.startswith(magic)), None)
