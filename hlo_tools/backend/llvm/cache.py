"""Object code on disk. The cache is only ever a shortcut: whatever goes wrong with it is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from pathlib import Path

from hlo_tools.backend.llvm import machines
from hlo_tools.backend.target import Target
from hlo_tools.runtime.llvm_binding import llvm, llvmlite_version

_FORMAT = 2  # raise it when machines.py would make other code of the same text
_NAME_DIGITS = 4  # a name is the start of a key, so a new entry may replace an old one and the cache is bounded
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def object_code(text: str, target: Target, level: int = 2) -> bytes:
    """The code for an LLVM module: from the cache, or else compiled and put there."""
    if (root := folder()) is None:
        return machines.object_code(text, target, level)
    key = hashlib.sha256(f"{toolchain(target)} {level}\n{text}".encode()).digest()
    path = root / f"{key.hex()[:_NAME_DIGITS]}.o"
    if (code := read(path, key)) is None:
        code = machines.object_code(text, target, level)
        write(path, key, code)
    return code


def toolchain(target: Target) -> str:
    """All that object code depends on besides its source: the version of LLVM, and the instruction set."""
    versions = _FORMAT, llvmlite_version(), llvm.llvm_version_info
    return f"{versions} {target.triple} {target.cpu} {sorted(target.features)} {target.vector_bits}"


def folder() -> Path | None:
    if chosen := os.environ.get("HLO_TOOLS_CACHE"):
        return None if chosen == "off" else Path(chosen)
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return base / "hlo_tools" if base.is_absolute() else None


def _checksum(key: bytes, code: bytes) -> bytes:
    """A checksum, which detects a damaged entry and the entry of another key."""
    return hashlib.sha256(key + code).digest()


def read(path: Path, key: bytes) -> bytes | None:
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(key, content := entry[_CHECKSUM_BYTES:]):
            return content
    return None


def write(path: Path, key: bytes, content: bytes) -> None:
    partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(_checksum(key, content) + content)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
