"""NVIDIA's driver API, through `cuda-bindings`: starting it, calling it, and what its errors mean."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from hlo_tools.errors import HloError, InternalError, OutOfMemoryError
from hlo_tools.runtime.cuda.executor import KernelFault

_INSTEAD = "platform cuda-sim runs the same kernels without one"
_NO_DEVICE, _NOT_READY = 100, 600

# What is wrong with the machine. Any other error, but for a lack of memory, is our bug.
_USERS_ERRORS = {
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the NVIDIA driver is too old for this architecture",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "the NVIDIA driver was installed without its PTX compiler",
    "CUDA_ERROR_JIT_COMPILATION_DISABLED": "the NVIDIA driver's PTX compiler is turned off",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "the GPU is in use by another process",
    "CUDA_ERROR_LAUNCH_TIMEOUT": "a kernel ran for longer than a GPU with a display allows",
    "CUDA_ERROR_ECC_UNCORRECTABLE": "the GPU's memory is faulty",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA cannot be used in a process that was forked after it started",
}


class DriverApi:
    """Each of its functions returns a status and then its results; here a bad status is raised."""

    def __init__(self) -> None:
        self.api = _bindings()
        self._start()
        self.version: int = self.call("cuDriverGetVersion")  # of CUDA: 12080 is 12.8
        self._check_version()
        self.device = self.call("cuDeviceGet", 0)
        self._context: Any = None

    def _start(self) -> None:
        try:
            (status,) = self.api.cuInit(0)
        except (RuntimeError, OSError) as error:  # the bindings load the driver's library on their first call
            reason = f"NVIDIA's driver library does not load: {' '.join(str(error).split())}"
            raise HloError(f"there is no CUDA GPU here ({reason}); {_INSTEAD}") from None
        if status == _NO_DEVICE:
            raise HloError(f"there is no CUDA GPU here ({self._described(status)}); {_INSTEAD}")
        if status:
            raise HloError(f"the GPU cannot be used (cuInit gave {self._described(status)}); {_INSTEAD}")
        if not self.call("cuDeviceGetCount"):
            raise HloError(f"there is no CUDA GPU here (the driver shows none); {_INSTEAD}")

    def _check_version(self) -> None:
        """The bindings ask for the functions of their own major version of CUDA, which an older driver lacks."""
        needed, present = self.api.CUDA_VERSION // 1000, self.version // 1000
        if present < needed:
            older = f", or pip install 'cuda-bindings=={present}.*'" if present >= 12 else ""
            raise HloError(
                f"cuda-bindings {needed} needs an NVIDIA driver for CUDA {needed}.0 or later, "
                f"but this one is for CUDA {version_text(self.version)}",
                hint=f"update the driver{older}",
            )

    @property
    def context(self) -> Any:
        """The first GPU's primary context, which JAX and PyTorch use too."""
        if self._context is None:
            self._context = self.call("cuDevicePrimaryCtxRetain", self.device)
        return self._context

    def attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.device))

    def call(self, function: str, *arguments: object) -> Any:
        """Gives the first result, if there is one."""
        results = getattr(self.api, function)(*arguments)
        if results[0]:
            raise self._error(function, results[0])
        return results[1] if len(results) > 1 else None

    def in_context(self, function: str, *arguments: object) -> Any:
        results = self.unchecked(function, *arguments)
        if results[0]:
            raise self._error(function, results[0])
        return results[1] if len(results) > 1 else None

    def unchecked(self, function: str, *arguments: object) -> tuple[Any, ...]:
        """The current context belongs to the thread, and JAX or PyTorch may have set another, so it is put back."""
        self.call("cuCtxPushCurrent", self.context)
        try:
            return getattr(self.api, function)(*arguments)  # type: ignore[no-any-return]
        finally:
            self.api.cuCtxPopCurrent()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """For many calls in a row."""
        self.call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def is_ready(self, query: str, handle: object) -> bool:
        """Whether a stream or an event has no work left."""
        (status,) = self.unchecked(query, handle)
        if status and status != _NOT_READY:
            raise self._error(query, status)
        return not status

    def release(self, function: str, resource: object) -> None:
        """Errors are ignored: after a fault every call fails, which would hide that fault."""
        with contextlib.suppress(HloError, InternalError):
            self.unchecked(function, resource)

    def with_edge_data(self, function: str) -> str:
        """The name of the variant of a graph function that takes the kinds of edges. In CUDA 13 it is the only one."""
        return f"{function}_v2" if self.api.CUDA_VERSION < 13000 else function

    def _error(self, function: str, status: Any) -> Exception:
        message = f"{function} gave {self._described(status)}"
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            return OutOfMemoryError(f"the GPU is out of memory ({message})")
        if status.name in _USERS_ERRORS:
            return HloError(f"{_USERS_ERRORS[status.name]} ({message})")
        return KernelFault(message)

    def _described(self, status: Any) -> str:
        failed, text = self.api.cuGetErrorString(status)
        return str(status.name) if failed else f"{status.name}: {text.decode(errors='replace')}"


driver_api = cache(DriverApi)


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _bindings() -> Any:
    name = "cuda.bindings.driver"
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise HloError(f"running on a GPU needs pip install 'hlo_tools[cuda]'; {_INSTEAD}") from None
        raise HloError(f"cuda-bindings is installed, but does not load ({error}); {_INSTEAD}") from None
