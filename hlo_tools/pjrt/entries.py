"""Declaring entries: in Python, or as native accessors. An exception in a Python entry becomes the client's error."""

from __future__ import annotations

import enum
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from hlo_tools.errors import HloError, OutOfMemoryError, UnsupportedError
from hlo_tools.pjrt.native import field_place, native
from hlo_tools.pjrt.records import Record, arguments

Body = TypeVar("Body", bound=Callable[[Record], None])


class Code(enum.IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13


class StatusError(HloError):
    """An error whose code matters to the client."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Entry(NamedTuple):
    name: str
    record: Any
    body: Callable[[Record], None]
    after_interrupt: Callable[[Record], None]


_entries: list[_Entry] = []
_getters: dict[str, tuple[str, ...]] = {}


def entry(
    name: str, record: Any = None, /, *, after_interrupt: Callable[[Record], None] | None = None, **fields: Any
) -> Callable[[Body], Body]:
    """Register a function that takes the arguments of an entry, as a record with these fields, and fills in the rest.

    A signal handler may raise an exception anywhere in it. It then runs again, or `after_interrupt` does, and the
    exception is raised once the client has returned to Python.
    """

    def register(body: Body) -> Body:
        _entries.append(_Entry(name, record or arguments(name, **fields), body, after_interrupt or body))
        return body

    return register


def cancel(args: Record) -> None:
    """The `after_interrupt` of an entry that may take long, and whose error a client passes on."""
    raise StatusError(Code.CANCELLED, "interrupted")


def getter(name: str, *path: str) -> None:
    """Register an entry that copies a field of its handle's record, as `Buffer.form`, `Form.dims` does through two."""
    _getters[name] = path


def dispatch(number: int, address: int, was_interrupted: int) -> int:
    """Run a Python entry, and give the address of its error or 0. python.ll calls this."""
    called = _entries[number]
    try:
        (called.after_interrupt if was_interrupted else called.body)(called.record.from_address(address))
    except BaseException as error:
        if threading.current_thread() is threading.main_thread() and _is_interrupt(error):
            raise
        code, text = _status(error)
        message = text.encode(errors="replace")
        return int(native.error_create(code, message, len(message)))
    return 0


def _is_interrupt(error: BaseException) -> bool:
    """A signal handler may raise an ordinary exception too, such as a TimeoutError that its program means to catch."""
    if not isinstance(error, Exception):
        return True
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _status(error: BaseException) -> tuple[int, str]:
    match error:
        case StatusError():
            return error.code, str(error)
        case UnsupportedError():
            return Code.UNIMPLEMENTED, str(error)
        case OutOfMemoryError() | MemoryError():
            return Code.RESOURCE_EXHAUSTED, f"Out of memory: {error}"
        case HloError():
            return Code.INVALID_ARGUMENT, str(error)
    return Code.INTERNAL, "".join(traceback.format_exception(error))


def generated_text() -> str:
    """LLVM text for the getters, and for each Python entry a function `python.NAME` that calls it."""
    getters = (line for name, path in _getters.items() for line in _getter_lines(name, path))
    return "\n".join([*getters, *(_caller(x.name, number) for number, x in enumerate(_entries))])


def _caller(name: str, number: int) -> str:
    return f"""define ptr @python.{name}(ptr %args) nounwind {{
  %error = tail call ptr @enter_python(i64 {number}, ptr %args)
  ret ptr %error
}}"""


def _getter_lines(name: str, path: tuple[str, ...]) -> Iterator[str]:
    yield f"define ptr @{name}(ptr %args) nounwind {{"
    yield "  %record.0 = load ptr, ptr %args->Handle.handle"
    for n, link in enumerate(path[:-1]):
        yield f"  %record.{n + 1} = load ptr, ptr %record.{n}->{link}"
    record, *fields = path[-1].split(".")
    bits = 8 * field_place(record, fields)[1]
    yield f"  %value = load i{bits}, ptr %record.{len(path) - 1}->{path[-1]}, align 1"
    yield f"  store i{bits} %value, ptr %args->Handle.answer, align 1"
    yield "  ret ptr null\n}"
