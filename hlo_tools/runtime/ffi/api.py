"""The table of functions that a handler is given, and the registry of the types that handlers keep as state."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_void_p
from pathlib import Path

from hlo_tools.errors import HloError
from hlo_tools.runtime.cpu.linker import Library
from hlo_tools.runtime.ffi.records import STAGES, WORD, Records, sized, text_at, words_at
from hlo_tools.runtime.llvm_binding import llvm
from hlo_tools.runtime.thread_count import thread_count

STATUS_CODES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED"),
    *("INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)
HOST_PLATFORMS = ("host", "cpu")  # in any case
_VERSION = 0, 6
# In the order of the table. `register_handler` and `register_type` are in Python, and the others in api.ll.
_FUNCTIONS = (
    *("error_create", "error_details", "error_destroy", "register_handler", "stream", "register_type", "user_data"),
    *("state_set", "state_get", "allocate", "release", "schedule", "thread_count", "future_create", "future_succeed"),
    *("future_fail", "run_id", "device_ordinal", "find_extension", "custom_options", "logical_device"),
)
_OWN = ("call_step", "end_run", "call_stages", "delete_state", "new_error", "delete_error", "deleters")
_FIRST_TYPE_ID = 1 << 40  # jaxlib counts from 1, and a handler may be known to both


class Api:
    """There is one, from `api()`, and it is never freed. `on_register` hears of handlers that register themselves."""

    def __init__(self) -> None:
        self.on_register: Callable[[str, Mapping[str, int]], None] = lambda target, stages: None
        self._records = Records()
        self._type_ids: dict[str, int] = {}
        self._new_type_ids = itertools.count(_FIRST_TYPE_ID)
        entry = CFUNCTYPE(c_void_p, c_void_p)
        self._in_python = {
            "register_handler": entry(self._register_handler),
            "register_type": entry(self._register_type),
        }
        native = [name for name in (*_FUNCTIONS, *_OWN) if name not in self._in_python]
        self._library = Library([_object_code()], native)
        self.addresses = {name: self._library.address(name) for name in native}
        self.addresses |= {name: ctypes.cast(x, c_void_p).value or 0 for name, x in self._in_python.items()}
        version = sized(_VERSION[0] | _VERSION[1] << 32)
        self.table = self._records.words(sized(*version, 0, *(self.addresses[name] for name in _FUNCTIONS)))
        self.call_stages = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p, c_int32, c_int32)(
            self.addresses["call_stages"]
        )
        self.delete_state = CFUNCTYPE(None, c_void_p)(self.addresses["delete_state"])
        self._new_error = CFUNCTYPE(c_void_p, c_int32, c_char_p)(self.addresses["new_error"])
        self._delete_error = CFUNCTYPE(None, c_void_p)(self.addresses["delete_error"])

    def take_error(self, error: int) -> str:
        """Its text. The error is freed."""
        code, message = words_at(error, 2)
        text = f"{STATUS_CODES[code if code in range(len(STATUS_CODES)) else 2]}: {text_at(message)}"
        self._delete_error(error)
        return text

    def add_type(self, name: str, type_id: int, deleter: int) -> int:
        """Give the type's id, which is a new one unless `type_id` is not 0 or the name is known."""
        type_id = self._type_ids[name] = type_id or self._type_ids.get(name) or next(self._new_type_ids)
        if deleter:
            head = words_at(self.addresses["deleters"], 1)
            head[0] = self._records.linked_list({type_id: deleter}, head[0])
        return type_id

    def _register_handler(self, args: int) -> int:
        """Its fields: the target and the platform, each a text and its length, and then a handler for each stage."""
        fields = words_at(args + 2 * WORD, 4 + len(STAGES))
        stages = {stage: address for stage, address in zip(STAGES, fields[4:], strict=True) if address}
        try:
            if text_at(*fields[2:4]).lower() in HOST_PLATFORMS:
                self.on_register(text_at(*fields[:2]), stages)
        except HloError as error:
            return int(self._new_error(STATUS_CODES.index("INVALID_ARGUMENT"), error.message.encode()))
        return 0

    def _register_type(self, args: int) -> int:
        """Its fields: the name and its length, the address of the id, and that of a record with the deleter."""
        name, length, id_at, info = words_at(args + 2 * WORD, 4)
        type_id = words_at(id_at, 1)
        type_id[0] = self.add_type(text_at(name, length), type_id[0], deleter_in(info))
        return 0


def deleter_in(type_info: int) -> int:
    return int(words_at(type_info, 3)[2]) if type_info else 0


_making = threading.Lock()
_made: list[Api] = []


def api() -> Api:
    with _making:
        if not _made:
            _made.append(Api())
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_made[0]))  # a library may call it while Python shuts down
        return _made[0]


def source() -> str:
    return Path(__file__).with_suffix(".ll").read_text().replace("CORES", str(thread_count()))


def _object_code() -> bytes:
    """The interpreter calls handlers too, so this cannot come from a backend, as the rest of the runtime does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(opt=0, reloc="pic", codemodel="small")
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + source(), context) as module:
        return bytes(machine.emit_object(module))
