"""Buffers as Python sees them: the arrays that they hold, and new ones made of arrays. buffers.ll has their life."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir.types import Array
from hlo_tools.pjrt import records
from hlo_tools.pjrt.client import device_of_memory
from hlo_tools.pjrt.entries import Code, StatusError, entry, getter
from hlo_tools.pjrt.forms import Form, form_at
from hlo_tools.pjrt.native import native, new_reference, object_at
from hlo_tools.pjrt.records import Address, Record
from hlo_tools.runtime.cpu.native import address_of
from hlo_tools.runtime.device_buffer import DeviceBuffer

if TYPE_CHECKING:
    from hlo_tools.runtime.memory import Memory


class Held:
    """A buffer whose data stays, and is not written to, until this object and every view of it have gone."""

    def __init__(self, address: int) -> None:
        if not native.buffer_hold(address):
            raise HloError("Buffer has been deleted or donated.")
        self._hold = native.hold_capsule(address)
        self._address, record = address, records.Buffer.from_address(address)
        self.form, self.memory, self._storage = form_at(record.form), record.memory, record.storage
        self.on_device: DeviceBuffer | None = (
            None if _device_memory(self.memory) is None else object_at(self._storage.owner)
        )

    def array(self) -> Array:
        """A read-only view, or a copy of what is on a device."""
        if self.on_device:
            data = np.empty(self.form.nbytes, np.uint8)
            self.on_device.memory.download(data, self.on_device.address)
            return self.form.view(data)
        memory = (ctypes.c_char * self.form.nbytes).from_address(self._storage.data or 1)
        memory.hold = self._hold  # type: ignore[attr-defined]
        array = self.form.view(memory)
        array.flags.writeable = False
        return array

    def claim(self) -> bool:
        """Delete the buffer, unless another holds it too."""
        return bool(native.buffer_claim(self._address))


def _device_memory(memory: int) -> Memory | None:
    """None for one that is the host's."""
    if records.Memory.from_address(memory).is_on_host:
        return None
    return device_of_memory(memory).client.settings.device_memory


def copied(array: Array, form: Form, memory: int) -> int:
    """A new buffer with the values of an array."""
    if (on_device := _device_memory(memory)) is not None:
        return owning(DeviceBuffer.holding(on_device, form.stored(array)), form, memory)
    buffer = allocated(form, memory)
    if form.nbytes:
        data = records.Buffer.from_address(buffer).storage.data
        form.view((ctypes.c_char * form.nbytes).from_address(data))[...] = array
    return buffer


def adopted(array: Array, form: Form, memory: int) -> int:
    """A new buffer in the memory of an array that nobody will write to, if that is possible."""
    if _device_memory(memory) is not None:
        return copied(array, form, memory)
    return owning(form.stored(array), form, memory)


def allocated(form: Form, memory: int) -> int:
    """A new buffer with any content."""
    if (on_device := _device_memory(memory)) is not None:
        return owning(DeviceBuffer(on_device, form.nbytes), form, memory)
    if not (buffer := native.buffer_allocate(form.address, memory)):
        raise MemoryError(f"{form} needs {form.nbytes} bytes")
    return int(buffer)


def owning(owner: Array | DeviceBuffer, form: Form, memory: int) -> int:
    data = owner.address if isinstance(owner, DeviceBuffer) else address_of(owner)
    return wrapping(records.Storage(data, native.address("release_object"), new_reference(owner)), form, memory)


def wrapping(storage: Record, form: Form, memory: int) -> int:
    buffer: int = native.buffer_create(form.address, memory)
    records.Buffer.from_address(buffer).storage = storage
    return buffer


@entry("Buffer_ReadyEvent", buffer=Address, event=Address)
def _ready_event(args: Record) -> None:
    """A device may still be at work on the buffer, so this waits for it. A fault of the device is the event's."""
    memory = _device_memory(records.Buffer.from_address(args.buffer).memory)
    assert memory is not None
    args.event = native.ready_event
    try:
        memory.synchronize()
    except Exception as error:
        message = str(error).encode(errors="replace")
        args.event = native.event_failed(native.error_create(Code.INTERNAL, message, len(message)))


@entry("Buffer_IncreaseExternalReferenceCount", buffer=Address)
def _refuse_reference(args: Record) -> None:
    Held(args.buffer)
    raise StatusError(Code.UNIMPLEMENTED, "the buffer is in a device's own memory, which cannot be shared")


@entry("Buffer_DecreaseExternalReferenceCount", buffer=Address)
def _refuse_release(args: Record) -> None:
    raise HloError("Attempting to decrease reference on a buffer with zero reference count.")


getter("Buffer_ElementType", "Buffer.form", "Form.type")
getter("Buffer_Dimensions", "Buffer.form", "Form.dims")
getter("Buffer_UnpaddedDimensions", "Buffer.form", "Form.dims")
getter("Buffer_DynamicDimensionIndices", "Buffer.form", "Form.no_dims")
getter("Buffer_OnDeviceSizeInBytes", "Buffer.form", "Form.nbytes")
getter("Layouts_OfBuffer", "Buffer.form", "Form.layout")
getter("Buffer_Memory", "Buffer.memory")
getter("Buffer_Device", "Buffer.memory", "Memory.device")
getter("Buffer_IsOnCpu", "Buffer.memory", "Memory.is_on_host")
getter("Buffer_UnsafePointer", "Buffer.storage.data")
getter("Buffer_OpaqueDeviceMemoryDataPointer", "Buffer.storage.data")
