"""Writing a file so that nothing is lost."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hlo_tools.errors import DiskFullError, HloError

STANDARD = "-"
_PROBE_BYTES = 1 << 14
_OPEN_STREAM = re.compile(r"/dev/(stdout|stderr|fd/\d+)")  # it may lead to a log that must not be replaced


def check_writable(path: str) -> None:
    """Fail now, rather than after long work, if `replace_file` could not write there."""
    if path == STANDARD:
        return
    if not path:
        raise HloError("the name of an output file is empty", hint=f"standard output is {STANDARD}")
    if path.endswith(os.sep) or os.path.isdir(path):
        raise HloError(f"cannot write {path}: {os.strerror(errno.EISDIR)}", hint="name a file in it")
    if not _is_stream(path):  # even a file that is there is replaced by a new one
        check_folder(Path(os.path.realpath(path)).parent, path)
    if os.path.exists(path) and not os.access(path, os.W_OK):  # replacing it would succeed, and undo its protection
        raise HloError(f"cannot write {path}: {os.strerror(errno.EACCES)}")


def _is_stream(path: str) -> bool:
    return os.path.exists(path) and (bool(_OPEN_STREAM.fullmatch(path)) or not os.path.isfile(path))


def check_folder(folder: Path, path: str) -> None:
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        code = errno.EACCES if os.path.isdir(folder) else errno.ENOTDIR if os.path.exists(folder) else errno.ENOENT
        raise HloError(f"cannot write {path}: {os.strerror(code)}")


def replace_file(path: str, data: bytes) -> None:
    """A file is replaced whole or not at all. A device, a named pipe or an open stream can only be written to."""
    try:
        check_writable(path)
        if _is_stream(path):
            with Path(path).open("ab") as stream:
                stream.write(data)
            return
        target = Path(os.path.realpath(path))
        temporary = target.with_name(f".hlo_tools.{os.urandom(6).hex()}")
        try:
            temporary.write_bytes(data)
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise write_error(f"cannot write {path}", error) from None


def check_room(folder: str | Path) -> None:
    """After XLA has dumped there. It passes over a write that fails, and so leaves files cut short."""
    import tempfile

    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError as error:
        if is_disk_full(error):
            raise write_error(f"cannot dump to {folder}", error) from None


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_error(problem: str, error: OSError) -> HloError:
    return (DiskFullError if is_disk_full(error) else HloError)(f"{problem}: {error.strerror}")


@contextlib.contextmanager
def writing_to_stdout() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        abandon(sys.stdout)
        raise write_error("cannot write to standard output", error) from None


def abandon(*broken: TextIO) -> None:
    """Python flushes its streams as it exits, and would complain of these again."""
    for stream in broken:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
