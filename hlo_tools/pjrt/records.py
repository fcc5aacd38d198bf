"""The records that Python and native code share. A handle that a client holds is the address of one.

A `.ll` file names a field as `%buffer->Buffer.data`, which `native` turns into its address.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from ctypes import c_bool, c_int32, c_int64, c_size_t
from typing import Any

Record = Any  # an instance of a class that `record` makes
Address, Word, Int, Bool = c_size_t, c_int64, c_int32, c_bool

RECORDS: dict[str, Any] = {}


def record(title: str, /, **fields: Any) -> Any:
    RECORDS[title] = type(title, (ctypes.Structure,), {"_fields_": list(fields.items())})
    return RECORDS[title]


def arguments(title: str, /, **fields: Any) -> Any:
    """A record of the API. All of those start with their size and a list of extensions."""
    return record(title, struct_size=Word, extensions=Address, **fields)


Span = record("Span", address=Address, count=Word)
# Bytes that the client gives back by calling `deleter(owner)`.
Loan = record("Loan", bytes=Span, owner=Address, deleter=Address)

Error = record("Error", methods=Address, code=Int, message=Span)  # the message follows it, in the same allocation
Event = record("Event", references=Word, waiters=Address, error=Address)
Waiter = record("Waiter", next=Address, callback=Address, argument=Address)

Layout = record("Layout", text=Loan)
# What all buffers of one element type, shape and layout have in common. `strides` are in bytes.
Form = record(
    "Form", type=Int, dims=Span, strides=Address, minor_to_major=Address, nbytes=Word, layout=Address, no_dims=Span
)
Memory = record(
    "Memory", methods=Address, id=Int, kind=Span, kind_id=Int, text=Span, devices=Span, device=Address, is_on_host=Bool
)
# `release(data, owner)` frees the data. buffers.ll explains `state`.
Storage = record("Storage", data=Address, release=Address, owner=Address, is_writable=Bool)
Buffer = record("Buffer", storage=Storage, form=Address, memory=Address, state=Word)

Device = record(
    "Device",
    description=Address,  # the device itself
    id=Int,
    process=Int,
    is_addressable=Bool,
    hardware_id=Int,
    kind=Span,
    text=Span,
    debug_text=Span,
    memories=Span,
    default_memory=Address,
    no_attributes=Span,
    no_lent_attributes=Loan,
)
Client = record(
    "Client",
    topology=Address,  # the client itself
    name=Span,
    version=Span,
    process=Int,
    devices=Span,
    own_devices=Span,
    memories=Span,
    no_attributes=Span,
    fingerprint=Word,
)

# It stands for both a loaded executable and a plain one. `owner` is its Python object, which `handles` keep alive.
Executable = record(
    "Executable",
    owner=Address,
    handles=Word,
    plan=Address,  # null unless native code can run it
    is_deleted=Bool,
    name=Span,
    replicas=Word,
    partitions=Word,
    outputs=Word,
    devices=Span,
    logical_ids=Span,
    assignment=Loan,
)
# `position` counts among the addresses that the program takes. A token has no form.
Parameter = record("Parameter", form=Address, position=Word, is_donated=Bool)
Result = record("Result", form=Address, position=Word, memory=Address, donor=Word)  # a parameter's number, or -1
# A run gets one block of memory, which starts as a copy of `image`: program.ll's %Frame, and then its table.
Plan = record(
    "Plan",
    start=Address,  # program_start
    device=Address,
    parameters=Span,
    results=Span,
    block_bytes=Word,
    image=Span,
    relocations=Span,  # the numbers of the image's words that hold offsets in the block
    addresses=Word,  # where in the block those of the arguments and results go
    pool=Word,  # where the address of the thread pool goes
    user_data=Word,  # where that of the run's context goes
    is_parallel=Bool,
    is_on_device=Bool,  # if so, only `device`, `parameters` and `results` count
)

FORM_SLOTS = 1024
Globals = record(
    "Globals",
    dispatch=Address,  # the Python function that runs an entry
    pool=Address,  # the thread pool; null before its first use, and after a fork
    ready=Event,  # stands for all that has already happened
    spare_limit=Word,
    exiting_thread=Word,  # 0 until Python begins to exit
    awaits_threads=Word,  # whether the exiting thread still waits for others to get to a run
    forms=Address * FORM_SLOTS,  # row-major ones that were transferred lately, by a hash of type and sizes
)

# The arguments of the entries that have a native half.
Handle = arguments("Handle", handle=Address, answer=Address)
ErrorMessage = arguments("ErrorMessage", error=Address, message=Span)
OnReady = arguments("OnReady", event=Address, callback=Address, argument=Address)
EventSet = arguments("EventSet", event=Address, code=Int, message=Span)
FromHost = arguments(
    "FromHost",
    client=Address,
    data=Address,
    type=Int,
    dims=Span,
    strides=Span,
    semantics=Int,
    device=Address,
    memory=Address,
    layout=Address,
    done=Address,
    buffer=Address,
)
ToHost = arguments("ToHost", buffer=Address, layout=Address, data=Address, nbytes=Word, done=Address)
CopyTo = arguments("CopyTo", buffer=Address, target=Address, copy=Address)
GivenLayout = arguments(
    "GivenLayout", inner_size=Word, inner_extensions=Address, numbers=Span, tiles=Span, tile_count=Word, is_strides=Int
)
ExecuteOptions = arguments(
    "ExecuteOptions",
    sends=Address,
    receives=Address,
    send_count=Word,
    receive_count=Word,
    launch_id=Int,
    kept=Span,  # the arguments that must not be donated
    context=Address,
)
Execute = arguments(
    "Execute",
    executable=Address,
    options=Address,
    argument_lists=Address,
    device_count=Word,
    argument_count=Word,
    result_lists=Address,
    events=Address,
    device=Address,
)
# Not of the API: a native run that has returned for a host call, or so that signals can be seen.
Unfinished = record("Unfinished", call=Address, block=Address, request=Word)


def words_at(address: int, count: int) -> Any:
    """An array that can be read and written."""
    return (Word * count).from_address(address) if count else []


def read_words(span: Record) -> tuple[int, ...]:
    return tuple(words_at(span.address, span.count))


def read_bytes(span: Record) -> bytes:
    return bytes((ctypes.c_char * span.count).from_address(span.address)) if span.count else b""


class Keeper:
    """Makes the arrays and strings that records point to. They last as long as it does."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def address(self, value: Record) -> int:
        self._kept.append(value)
        return ctypes.addressof(value)

    def array(self, element: Any, values: Iterable[Any]) -> Record:
        listed = list(values)
        return Span(self.address((element * len(listed))(*listed)), len(listed))

    def text(self, text: str | bytes) -> Record:
        data = text.encode(errors="replace") if isinstance(text, str) else text
        return Span(self.address(ctypes.create_string_buffer(data)), len(data))


FOREVER = Keeper()
