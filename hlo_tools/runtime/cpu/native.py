"""The native code that all programs share: the loop over a program's steps, and the thread pool."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hlo_tools.errors import InternalError
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array
from hlo_tools.runtime.cpu.linker import Library
from hlo_tools.runtime.program import COPY, LAP
from hlo_tools.runtime.thread_count import thread_count
from hlo_tools.system import SYSTEM

PAUSED = -1  # what a run returns now and then in a long loop, so that its caller can see a signal
NOT_CONFORMING = -2  # what a checked start returns in place of running

# Where a tuple keeps its items and an array the address of its data, as C extensions rely on.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__

_PAUSE_HINTS = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.isb(i32 15)"}
_PAUSE_HINTS["arm64"] = _PAUSE_HINTS["aarch64"]


def source(triple: str) -> str:
    """The LLVM text of the runtime. A backend compiles it, and each program carries the object code."""
    hint = _PAUSE_HINTS.get(triple.partition("-")[0])
    pause = f"define internal void @pause_hint() nounwind {{ {f'call void {hint}' if hint else ''} ret void }}"
    threads, program, python = (
        Path(__file__).with_name(f"{x}.ll").read_text() for x in ("threads", "program", "python")
    )
    python = python.replace("TUPLE_ITEMS", str(_TUPLE_ITEMS)).replace("ARRAY_DATA", str(_ARRAY_DATA))
    return "\n".join([threads, program, python, pause])


class _MethodDef(ctypes.Structure):
    """Python's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_VARARGS = 1
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_C_API = [
    ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value
    for name in ("PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromLongLong")
]


class Runtime:
    """`start(frame, buffers)` takes a C array with the address of each argument and then of each result.

    `start_on_arrays(call, arrays)` makes that C array from a tuple of NumPy arrays, as `python.ll` says.
    """

    _pool: int
    _starting: threading.Lock

    def __init__(self, code: bytes) -> None:
        _check_object_layout()
        starts = ["program_start", "start_on_arrays", "start_if_conforming"]
        library = Library([code], [*starts, "program_resume", "pool_create", COPY, LAP])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # workers run its code even while Python shuts down
        word, pointer = ctypes.c_int64, ctypes.c_void_p
        self.start_address = library.address("program_start")
        self.start = ctypes.CFUNCTYPE(word, pointer, pointer)(self.start_address)
        self.resume = ctypes.CFUNCTYPE(word, pointer)(library.address("program_resume"))
        self.start_on_arrays = ctypes.CFUNCTYPE(word, pointer, ctypes.py_object)(library.address("start_on_arrays"))
        self._method = _MethodDef(b"start_if_conforming", library.address("start_if_conforming"), _METH_VARARGS, None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._method))  # a built-in function reads it even as it is freed
        self.functions = {name: library.address(name) for name in (COPY, LAP)}
        self.threads = thread_count()
        self._create_pool = ctypes.CFUNCTYPE(pointer, word)(library.address("pool_create"))
        self._forget_pool()
        SYSTEM.at_fork(after_in_child=self._forget_pool)  # a child has none of its parent's threads

    def checked_start(self, call: int, shapes: Sequence[ArrayShape]) -> Callable[..., int]:
        """`start_on_arrays` for that call, as a function of the arrays. The first ones must have those shapes."""
        words = [call, len(shapes), id(np.ndarray), *_C_API]
        for shape in shapes:  # an element type keeps its dtype alive
            words += [id(shape.type.dtype), shape.rank, *shape.dims]
        checks = np.array(words, np.int64)
        function: Callable[..., int] = _new_builtin(ctypes.addressof(self._method), checks, None)
        return function

    def pool(self) -> int:
        """The address of the thread pool, whose threads start on first use."""
        if not self._pool:
            with self._starting:
                self._pool = self._pool or self._create_pool(min(self.threads, thread_count()))
        return self._pool

    def _forget_pool(self) -> None:
        self._pool = 0
        self._starting = threading.Lock()


_loading = threading.Lock()
_loaded: list[Runtime] = []


def runtime_from(code: bytes) -> Runtime:
    """The one runtime of this process, linked from the first program that asks."""
    with _loading:
        if not _loaded:
            _loaded.append(Runtime(code))
        return _loaded[0]


def address_of(array: Array) -> int:
    """Several times quicker than `array.ctypes.data`."""
    return ctypes.c_size_t.from_address(id(array) + _ARRAY_DATA).value


def _check_object_layout() -> None:
    array = np.empty(1)
    arrays = (array,)
    item = ctypes.c_size_t.from_address(id(arrays) + _TUPLE_ITEMS).value
    type, _, _, _, _, _, dtype = (ctypes.c_size_t * 7).from_address(id(array) + _ARRAY_DATA - 8)
    if (item, type, dtype, address_of(array)) != (id(array), id(np.ndarray), id(array.dtype), array.ctypes.data):
        raise InternalError("this Python or NumPy lays out its objects in a way that the cpu platform does not know")
