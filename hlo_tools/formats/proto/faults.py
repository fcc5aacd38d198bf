"""Saying where in a proto a fault lies. Protos have no lines, so the place is a path of names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf.message import DecodeError, EncodeError

from hlo_tools.errors import HloError

# The protobuf runtime raises ValueError for a value that a field cannot hold, and so does this package.
FAULTS = (HloError, ValueError, DecodeError, EncodeError, RecursionError)


def fault_in(where: str, error: Exception) -> HloError:
    if isinstance(error, HloError):
        return HloError(f"{where}: {error.message}", place=error.place, hint=error.hint)
    if isinstance(error, RecursionError) or "MaxDepth" in str(error):
        return HloError(f"{where}: it is nested too deeply", hint="protobuf allows 100 levels of messages")
    return HloError(f"{where}: {error}")


@contextmanager
def faults_in(where: str) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise fault_in(where, error) from None


@contextmanager
def faults_writing(what: str) -> Iterator[None]:
    """Protobuf copies a message by parsing it. Ours can fail only by their depth, which old releases do not say."""
    with faults_in(f"cannot write {what}"):
        try:
            yield
        except DecodeError:
            raise RecursionError from None
