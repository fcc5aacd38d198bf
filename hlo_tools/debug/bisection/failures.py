"""Compilations and runs that give no result: catching them, and telling one from another.

A pass that crashes, hangs or gives an error is blamed, unless an earlier one left the module invalid. A failure after
the last pass is the backend's. After a failed run, the first step that is wrong on the interpreter, or does not end
there, is blamed, and with none the backend. What XLA says that it lacks (UNIMPLEMENTED, NOT_FOUND), or refuses before
its first pass, is bad input.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from hlo_tools.errors import CompilerFailure, HloError, InternalError, PlatformCrash

_NATIVE_LINE = re.compile(r"\w+\.(?:cc|cpp|h):\d+")
_EXCEPTION = re.compile(r"^\w+(?:Error|Exception)\b", re.MULTILINE)
# Shapes, attributes, quotations, numbers and numbered names all change as a module shrinks.
_PARTICULARS = re.compile(r"\w*\[[^\]]*\]|\{[^}]*\}|'[^']*'|[\w.-]*\d[\w.-]*")


class CompileCrash(PlatformCrash):
    """A compilation crashed, hung or failed on a valid module. The cause is the error as it was raised."""


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Raise CompileCrash for any error of the block that is not the input's fault."""
    try:
        yield
    except (CompileCrash, MemoryError, OSError):
        raise
    except (PlatformCrash, InternalError, CompilerFailure) as error:
        raise CompileCrash(str(error), getattr(error, "timed_out", False)) from error
    except HloError:
        raise
    except Exception as error:
        raise CompileCrash(f"{type(error).__name__}: {error}") from error


def symptom(crash: str | None) -> tuple[str, ...] | None:
    """What stays of a crash's message for as long as it is the same crash: its opening words, and the failed checks."""
    if crash is None:
        return None
    opening = crash.partition("\n")[0].partition("%")[0]
    words = re.findall(r"[A-Za-z_]+", _PARTICULARS.sub(" ", opening))
    return (*words, *_NATIVE_LINE.findall(crash), *_EXCEPTION.findall(crash))
