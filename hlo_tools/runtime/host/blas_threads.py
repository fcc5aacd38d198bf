"""OpenBLAS starts a thread for each core that it sees. It knows neither our variables nor a cgroup's quota."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from typing import Any

from hlo_tools.runtime.thread_count import thread_count

# Extension modules that link OpenBLAS. The wheels of SciPy and of NumPy each have their own.
SCIPY, NUMPY = "scipy.linalg.cython_lapack", "numpy.linalg._umath_linalg"
_SPELLINGS = ("scipy_openblas_{}", "scipy_openblas_{}64_", "openblas_{}", "openblas_{}64_")

_libraries = {SCIPY}
_is_serial = False


def keep_blas_serial() -> None:
    """For `--xla_cpu_multi_thread_eigen=false`, where that is given for the whole process."""
    global _is_serial
    _is_serial = True


def include_numpy() -> None:
    """For a command, in whose process only the interpreter multiplies with NumPy."""
    _libraries.add(NUMPY)


def limit_blas_threads() -> None:
    """Lower the count of each that is loaded to ours. The count is the process's, so it is never raised."""
    for library in _libraries:
        if (path := getattr(sys.modules.get(library), "__file__", None)) and (controls := _controls(path)):
            read, write = controls
            if read() > (count := 1 if _is_serial else thread_count()):
                write(count)


@cache
def _controls(path: str) -> tuple[Any, Any] | None:
    """None for another BLAS, such as Apple's."""
    library = ctypes.CDLL(path)
    for spelling in _SPELLINGS:
        if hasattr(library, spelling.format("get_num_threads")):
            return library[spelling.format("get_num_threads")], library[spelling.format("set_num_threads")]
    return None
