"""This package's own source, by which a cache tells one compiler from another.

`hlo_tools` imports this first, so that it notes the time before any other file is read.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from functools import cache, lru_cache

_ROOT = os.path.dirname(__file__)
_IMPORTED_NS = time.time_ns()


def digest() -> str | None:
    """None once a file has changed under this process, as in an upgrade: the code that runs is then of no version."""
    found = _digest()
    return found if _is_unchanged(len(sys.modules)) else None


@cache
def _digest() -> str:
    import hashlib

    total = hashlib.sha256()
    for path in _paths():
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as source:
            total.update(os.path.basename(path).encode() + source.read())
    return total.hexdigest()


@lru_cache(1)
def _is_unchanged(modules: int) -> bool:
    """The code that runs changes only with an import, so the files are looked at again only after one."""
    try:
        changes = [os.stat(path).st_ctime_ns for path in _paths()]  # an installer may set the time of modification
    except OSError:
        return False
    now = time.time_ns()  # a later time is from a file server whose clock is off
    return not any(_IMPORTED_NS <= change <= now for change in changes)


@cache
def _paths() -> list[str]:
    paths: list[str] = []
    for folder, subfolders, names in os.walk(_ROOT):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        # An editor's lock starts with a dot, and is a link to nowhere.
        paths += [folder + os.sep + x for x in names if x.endswith((".py", ".ll")) and not x.startswith(".")]
    return sorted(paths)
