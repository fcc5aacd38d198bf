"""Moving arrays between the client and buffers, in the cases that transfers.ll leaves."""

from __future__ import annotations

import ctypes
from contextvars import ContextVar

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir.types import Array
from hlo_tools.pjrt import buffers, records
from hlo_tools.pjrt.buffers import Held
from hlo_tools.pjrt.client import device_at
from hlo_tools.pjrt.entries import entry
from hlo_tools.pjrt.forms import Form, form_at, form_of, given_form, remember
from hlo_tools.pjrt.native import native
from hlo_tools.pjrt.records import Address, Int, Record, Span, Word, read_words
from hlo_tools.runtime.memory import bytes_at
from hlo_tools.runtime.program import ALIGNMENT

# Whether a client that asks for a view gets a copy: always, never, or with None where it cannot have a view.
view_copies: ContextVar[bool | None] = ContextVar("view_copies", default=False)


def _target(memory: int, device: int) -> int:
    """The client names a memory, or else a device."""
    if not memory and not (device and device_at(device).is_addressable):
        raise HloError("a buffer needs a memory, or a device of this process")
    return memory or device_at(device).memories["device"]


def _clients_array(address: int, form: Form, strides: tuple[int, ...]) -> Array:
    """A view. The strides may be negative."""
    if not form.nbytes:
        return form.view(None)
    if len(strides) != len(form.dims):
        raise HloError(f"{form} cannot have the strides {list(strides)}")
    reaches = [stride * (size - 1) for stride, size in zip(strides, form.dims, strict=True)]
    before = -sum(min(reach, 0) for reach in reaches)
    memory = bytes_at(address - before, sum(map(abs, reaches)) + form.dtype.itemsize)
    return np.ndarray(form.dims, form.dtype, memory, before, strides)


@entry("Client_BufferFromHostBuffer", records.FromHost)
def _from_host(args: Record) -> None:
    form, memory = given_form(args.type, args.dims, args.layout), _target(args.memory, args.device)
    array = _clients_array(args.data, form, read_words(args.strides) or form_of(form.type, form.dims).strides)
    if form.is_row_major and array.flags.c_contiguous:
        remember(form)
        if native.transfer_dense(ctypes.addressof(args), form.address, memory):
            return
    args.buffer, args.done = buffers.copied(array, form, memory), native.ready_event


@entry("Buffer_ToHostBuffer", records.ToHost)
def _to_host(args: Record) -> None:
    own = records.Form.from_address(records.Buffer.from_address(args.buffer).form)
    if not args.data:  # the client asks how much room it needs
        args.nbytes, args.done = own.nbytes, 0
        return
    held = Held(args.buffer)
    form = given_form(own.type, own.dims, args.layout) if args.layout else held.form
    if args.nbytes < form.nbytes:
        raise HloError(f"{form} needs {form.nbytes} bytes, but there is room for {args.nbytes}")
    if held.on_device and form is held.form:
        held.on_device.memory.download(bytes_at(args.data, form.nbytes), held.on_device.address)
    else:
        _clients_array(args.data, form, form.strides)[...] = held.array()
    args.done = native.ready_event


@entry("Buffer_CopyRawToHost", buffer=Address, data=Address, offset=Word, nbytes=Word, done=Address)
def _raw_to_host(args: Record) -> None:
    held = Held(args.buffer)
    if not 0 <= args.offset <= args.offset + args.nbytes <= held.form.nbytes:
        raise HloError(f"{held.form} has no {args.nbytes} bytes from the offset {args.offset}")
    stored = held.form.stored(held.array())
    ctypes.memmove(args.data, stored.ctypes.data + args.offset, args.nbytes)
    args.done = native.ready_event


def _copy(buffer: int, memory: int) -> int:
    held = Held(buffer)
    if held.on_device and not records.Memory.from_address(memory).is_on_host:
        return buffers.owning(held.on_device.copy(), held.form, memory)
    return buffers.copied(held.array(), held.form, memory)


@entry("Buffer_CopyToMemory", records.CopyTo)
def _copy_to_memory(args: Record) -> None:
    args.copy = _copy(args.buffer, args.target)


@entry("Buffer_CopyToDevice", records.CopyTo)
def _copy_to_device(args: Record) -> None:
    args.copy = _copy(args.buffer, _target(0, args.target))


@entry(
    "Client_CreateUninitializedBuffer",
    client=Address,
    dims=Span,
    type=Int,
    layout=Address,
    device=Address,
    memory=Address,
    buffer=Address,
)
def _uninitialized(args: Record) -> None:
    args.buffer = buffers.allocated(given_form(args.type, args.dims, args.layout), _target(args.memory, args.device))


@entry(
    "Client_CreateViewOfDeviceBuffer",
    client=Address,
    data=Address,
    dims=Span,
    type=Int,
    layout=Address,
    device=Address,
    release=Address,
    owner=Address,
    stream=Word,
    buffer=Address,
    memory=Address,
)
def _view(args: Record) -> None:
    """DLPack comes this way, with the host's memory. What is shared and what is copied is as on XLA:CPU."""
    form, memory = given_form(args.type, args.dims, args.layout), _target(args.memory, args.device)
    is_on_host, copy = records.Memory.from_address(memory).is_on_host, view_copies.get()
    if is_on_host and args.data % ALIGNMENT == 0 and not copy:
        args.buffer = buffers.wrapping(records.Storage(args.data, args.release, args.owner), form, memory)
    elif copy is False:  # JAX looks for these words
        problem = f"the data is not aligned to {ALIGNMENT} bytes." if is_on_host else "the device has its own memory"
        raise HloError(f"a view cannot be made, since {problem}")
    else:
        args.buffer = buffers.copied(_clients_array(args.data, form, form.strides), form, memory)
        if args.release:
            ctypes.CFUNCTYPE(None, Address, Address)(args.release)(args.data, args.owner)


@entry("Buffer_GetMemoryLayout", buffer=Address, layout=records.GivenLayout)
def _memory_layout(args: Record) -> None:
    form = form_at(records.Buffer.from_address(args.buffer).form)
    order = Span(records.Form.from_address(form.address).minor_to_major, len(form.dims))
    args.layout = records.GivenLayout(ctypes.sizeof(records.GivenLayout), numbers=order)
