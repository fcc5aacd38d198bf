"""The native half of the entries: its text, and the library that is made of it."""

from __future__ import annotations

import ctypes
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hlo_tools.backend.llvm.cache import object_code
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.pjrt import records
from hlo_tools.pjrt.records import RECORDS, Address, Bool, Int, Word
from hlo_tools.runtime.cpu.linker import Library
from hlo_tools.runtime.memory import memory_bytes
from hlo_tools.system import SYSTEM

_FIELD = re.compile(r"(%[\w.]+|@globals)->(\w+)((?:\.\w+)+)")
_SIZE = re.compile(r"sizeof\((\w+)\)")
_EXPORTED = re.compile(r"^define (?!internal)[\w ]+ @([\w.]+)\(", re.MULTILINE)
_PYTHON_FUNCTION = re.compile(r"^declare \w+ @(Py\w+)", re.MULTILINE)
_SPARE_SHARE = 8  # freed blocks are kept up to this fraction of the machine's memory

# The native functions that Python calls: the type of the result, and those of the parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "error_create": (Address, Int, ctypes.c_char_p, Word),
    "transfer_dense": (Bool, Address, Address, Address),
    "event_failed": (Address, Address),
    "form_slot": (Address, Int, Address, Word),
    "buffer_create": (Address, Address, Address),
    "buffer_allocate": (Address, Address, Address),
    "buffer_hold": (Bool, Address),
    "hold_capsule": (ctypes.py_object, Address),
    "buffer_delete": (None, Address),
    "owners_of": (ctypes.py_object, Address, Word),
    "wrap_results": (None, Address, ctypes.py_object, Address, Address),
    "buffer_claim": (Bool, Address),
    "LoadedExecutable_GetExecutable": (Address, ctypes.POINTER(records.Handle)),
}


def field_place(record: str, path: Iterable[str]) -> tuple[int, int]:
    """The offset and size of a field, which may lie in nested records."""
    holder, offset = RECORDS[record], 0
    for name in path:
        holder, offset = dict(holder._fields_)[name], offset + getattr(holder, name).offset
    return offset, ctypes.sizeof(holder)


def written_text() -> str:
    return "\n".join(path.read_text() for path in sorted(Path(__file__).parent.glob("*.ll")))


def exported_names(text: str) -> list[str]:
    return _EXPORTED.findall(text)


def plain_text(text: str) -> str:
    return "\n".join(_plain_lines(text.replace("FORM_SLOTS", str(records.FORM_SLOTS))))


def _plain_lines(text: str) -> Iterator[str]:
    """LLVM's own syntax for `%base->Record.field` and `sizeof(Record)`."""
    numbers = itertools.count()
    for line in _SIZE.sub(lambda found: str(ctypes.sizeof(RECORDS[found[1]])), text).splitlines():
        line = line.partition(";")[0]
        while found := _FIELD.search(line):
            name, (offset, _) = f"%field.{next(numbers)}", field_place(found[2], found[3].split(".")[1:])
            yield f"  {name} = getelementptr i8, ptr {found[1]}, i64 {offset}"
            line = line[: found.start()] + name + line[found.end() :]
        yield line


class _Native:
    """After `load`, each function of `_SIGNATURES` is an attribute. They are brief, so they keep the GIL."""

    _library: Library
    globals: records.Record
    ready_event: int

    def load(self, text: str) -> None:
        text = plain_text(text)
        python = {x: Address.from_buffer(ctypes.pythonapi[x]).value for x in _PYTHON_FUNCTION.findall(text)}
        code = object_code(text, host_target(), level=0)  # a fifth of the time, and the entries are too short to gain
        self._library = Library([code], [*exported_names(text), "globals"], python)
        for name, signature in _SIGNATURES.items():
            setattr(self, name, ctypes.PYFUNCTYPE(*signature)(self.address(name)))
        self.globals = records.Globals.from_address(self.address("globals"))
        self.globals.spare_limit = memory_bytes() // _SPARE_SHARE
        self.globals.ready = records.Event(references=1 << 62, waiters=1)
        self.ready_event = ctypes.addressof(self.globals.ready)
        SYSTEM.at_fork(after_in_child=lambda: setattr(self.globals, "pool", 0))

    def address(self, name: str) -> int:
        return self._library.address(name)

    def loan(self, span: records.Record) -> records.Record:
        """For bytes that outlive the client's use of them."""
        return records.Loan(span, 0, self.address("do_nothing"))


def new_reference(value: object) -> int:
    """The address of an object, which now lives until native code calls `release_object` on it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)


def object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


native: Any = _Native()
new_reference(native)  # clients call its code even while Python shuts down
new_reference(records.FOREVER)
