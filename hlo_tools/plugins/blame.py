"""Telling the user which plug-in went wrong, and where in its code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from hlo_tools.errors import HloError, PlatformCrash, PluginError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SHOWN_FRAMES = 6


@contextlib.contextmanager
def blaming(what: str, plugin: str) -> Iterator[None]:
    """Turn what the block raises into a PluginError. An HloError that the plug-in raises itself rejects the input."""
    try:
        yield
    except (PluginError, PlatformCrash, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, HloError) and not _raised_by_us(error):
            error.message = f"{what} of the plug-in {plugin}: {error.message}"
            raise
        raise fault(what, plugin, f"raised {described(error)}") from error


def fault(what: str, plugin: str, problem: str) -> PluginError:
    return PluginError(f"{what} of the plug-in {plugin} {problem}")


def described(error: BaseException) -> str:
    """The error, then the last frames of its traceback that are neither ours nor Python's."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    theirs = [x for x in frames if not x.filename.startswith((_PACKAGE, "<frozen", *_helpers()))]
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    return "".join([f"{summary}\n", *traceback.format_list(theirs[-_SHOWN_FRAMES:])]).rstrip()


def _helpers() -> tuple[str, ...]:
    """The parts of the standard library through which we call a plug-in."""
    return contextlib.__file__, os.path.join(os.path.dirname(contextlib.__file__), "importlib")


def _raised_by_us(error: BaseException) -> bool:
    import traceback

    return traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_PACKAGE)
