"""The errors of the whole package, and the source places that they point at."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_EXCERPT_WIDTH = 160


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """A text that was parsed, and the name under which errors show it."""

    name: str
    text: str


class Place(NamedTuple):
    """The characters `start` to `end` of a source. Lines and columns count from 1."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def excerpt(self) -> str:
        """The line, cut to a readable width, with the place underlined."""
        text = self.source.text
        first = max(self.start - self.column + 1, self.start - _EXCERPT_WIDTH // 2)
        line = text[first : first + _EXCERPT_WIDTH].partition("\n")[0].rstrip()
        shown = "".join(c if c.isprintable() else " " for c in line)
        width = min(self.end, first + len(line)) - self.start
        return f"{shown}\n{' ' * (self.start - first)}^{'~' * (width - 1)}"

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


class HloError(Exception):
    """The base of every error that bad input causes."""

    def __init__(self, message: str, *, place: Place | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.place = place
        self.hint = hint

    def __str__(self) -> str:
        lines = [f"{self.place}: error: {self.message}", self.place.excerpt()] if self.place else [self.message]
        return "\n".join([*lines, f"hint: {self.hint}"] if self.hint else lines)


class ShapeError(HloError):
    """An op's operands, attributes and result do not fit. The verifier adds the instruction and its place."""

    def __init__(self, message: str, *, attribute: str | None = None, hint: str | None = None) -> None:
        super().__init__(message, hint=hint)
        self.attribute = attribute


class UnsupportedError(HloError):
    """Valid HLO that a platform cannot run. The message names the operation."""


class CompilerFailure(UnsupportedError):
    """Another compiler gave up with an error that does not say it lacks something, so it may well have a bug."""

    def __init__(self, message: str, is_internal: bool = False) -> None:
        super().__init__(message)
        self.is_internal = is_internal  # it says itself that the bug is its own


class OutOfMemoryError(HloError):
    """A valid module needs more memory than there is."""


class DiskFullError(HloError):
    """An output could not be written. It ends a batch too, since each later module would fail alike."""


class NoSuchMember(HloError, AttributeError):
    """Being an AttributeError, it lets `hasattr` and `getattr` work."""


class InternalError(Exception):
    """A bug in this package, never the fault of the input."""


class PluginError(InternalError):
    """A bug in a plug-in, which the message names. Like one of ours, it is not the fault of the input."""


class PluginWarning(UserWarning):
    """A plug-in, or a part of one, is left out."""


class PlatformCrash(Exception):
    """A platform died, or ran out of time, in the process that it was given. This is a verdict on the platform."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


def nearest_hint(name: str, known: Iterable[str]) -> str | None:
    """A hint that names the known word closest to a mistyped one."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else None
