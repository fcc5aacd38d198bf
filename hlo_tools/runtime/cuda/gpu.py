"""The driver for a real GPU, through `cuda-bindings`. All work goes to the first GPU's default stream."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import threading
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from hlo_tools.errors import HloError, InternalError
from hlo_tools.ir.types import Array
from hlo_tools.runtime.cuda.code import LaunchConfig, PtxCode
from hlo_tools.runtime.cuda.executor import KernelFault, LoadedKernel, host_address, load_on
from hlo_tools.runtime.host_driven import HostDrivenExecutor
from hlo_tools.runtime.program import Program

_INSTEAD = "platform cuda-sim runs the same kernels without one"
_LOG_BYTES = 4096

# What is wrong with the machine or the size of the module. Any other error is our bug.
_USERS_ERRORS = {
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the NVIDIA driver is too old for this architecture",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "the NVIDIA driver was installed without its PTX compiler",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "the GPU is in use by another process",
    "CUDA_ERROR_LAUNCH_TIMEOUT": "a kernel ran for longer than a GPU with a display allows",
    "CUDA_ERROR_ECC_UNCORRECTABLE": "the GPU's memory is faulty",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA cannot be used in a process that was forked after it started",
}


class _DriverApi:
    """The driver API. Each of its functions returns a status and then its results; here a bad status is raised."""

    def __init__(self) -> None:
        try:
            self.api: Any = importlib.import_module("cuda.bindings.driver")
        except ImportError:
            raise HloError(f"running on a GPU needs pip install 'hlo_tools[cuda]'; {_INSTEAD}") from None
        try:
            (status,) = self.api.cuInit(0)
        except (RuntimeError, OSError):  # the bindings load the driver's library on their first call
            raise HloError(f"there is no CUDA GPU here (no NVIDIA driver is installed); {_INSTEAD}") from None
        if status.value or not self.call("cuDeviceGetCount"):
            reason = status.name if status.value else "the driver shows none"
            raise HloError(f"there is no CUDA GPU here ({reason}); {_INSTEAD}")
        self.device = self.call("cuDeviceGet", 0)
        self._context: Any = None

    def call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if status.name in _USERS_ERRORS:
            raise HloError(f"{_USERS_ERRORS[status.name]} ({function} gave {status.name})")
        if status.value:
            raise KernelFault(f"{function} gave {status.name}")
        return results[0] if results else None

    def in_context(self, function: str, *arguments: object) -> Any:
        """The current context belongs to the thread, and JAX or PyTorch may have set another, so it is put back."""
        if self._context is None:
            self._context = self.call("cuDevicePrimaryCtxRetain", self.device)
        self.call("cuCtxPushCurrent", self._context)
        try:
            return self.call(function, *arguments)
        finally:
            self.api.cuCtxPopCurrent()

    def release(self, function: str, resource: object) -> None:
        """Errors are ignored: after a fault every call fails, which would hide that fault."""
        with contextlib.suppress(HloError, InternalError):
            self.in_context(function, resource)


_cuda = cache(_DriverApi)


def gpu_architecture() -> tuple[int, int]:
    """The compute capability."""
    cuda = _cuda()
    prefix = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"
    attributes = (getattr(cuda.api.CUdevice_attribute, prefix + part) for part in ("MAJOR", "MINOR"))
    major, minor = (cuda.call("cuDeviceGetAttribute", attribute, cuda.device) for attribute in attributes)
    return major, minor


def load_on_gpu(program: Program[PtxCode]) -> HostDrivenExecutor:
    return load_on(shared_gpu(), program)


def _check_architecture(arch: str) -> None:
    """PTX runs on later GPUs too, unless it uses the features of one architecture alone, as `sm_90a` does."""
    major, minor = gpu_architecture()
    present, wanted = 10 * major + minor, int(arch.removeprefix("sm_").removesuffix("a"))
    if wanted > present or (arch.endswith("a") and wanted != present):
        raise HloError(f"code for {arch} cannot run on this GPU, which is sm_{present}")


class GpuDriver:
    def __init__(self) -> None:
        self._cuda = _cuda()
        self._sizes: dict[int, int] = {}
        self._idle: dict[int, list[int]] = {}

    def load(self, code: PtxCode) -> dict[str, LoadedKernel]:
        _check_architecture(code.arch)
        if not code.launches:
            return {}
        module = _PtxModule(self._cuda, code.text)
        kernels: dict[str, LoadedKernel] = {}
        for name, launch in code.launches.items():
            kernel = _PtxKernel(module, name, launch)
            kernels[name] = _TableKernel(self, kernel) if launch.takes_table else kernel
        return kernels

    def allocate(self, nbytes: int) -> int:
        with contextlib.suppress(KeyError, IndexError):
            return self._idle[nbytes].pop()
        try:
            address = int(self._cuda.in_context("cuMemAlloc", max(nbytes, 1)))  # 0 is an error
        except HloError:
            if not any(self._idle.values()):
                raise
            self.trim()
            return self.allocate(nbytes)
        self._sizes[address] = nbytes
        return address

    def trim(self) -> None:
        """Give idle memory back to the driver."""
        while self._idle:
            for address in self._idle.popitem()[1]:
                self._cuda.release("cuMemFree", address)

    def free(self, address: int) -> None:
        self._idle.setdefault(self._sizes[address], []).append(address)

    def upload(self, address: int, array: Array) -> None:
        if array.nbytes:
            self._cuda.in_context("cuMemcpyHtoD", address, host_address(array), array.nbytes)

    def download(self, array: Array, address: int) -> None:
        if array.nbytes:
            self._cuda.in_context("cuMemcpyDtoH", host_address(array), address, array.nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._cuda.in_context("cuMemcpyDtoD", to, source, nbytes)

    def synchronize(self) -> None:
        self._cuda.in_context("cuCtxSynchronize")


shared_gpu = cache(GpuDriver)


class _PtxModule:
    """PTX that the driver has compiled."""

    def __init__(self, cuda: _DriverApi, text: str) -> None:
        log, names = bytearray(_LOG_BYTES), cuda.api.CUjit_option
        options = [names.CU_JIT_ERROR_LOG_BUFFER, names.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            self.handle = cuda.in_context("cuModuleLoadDataEx", text.encode() + b"\0", 2, options, [log, len(log)])
        except KernelFault as error:
            diagnostics = log.partition(b"\0")[0].decode(errors="replace")
            raise InternalError(f"the NVIDIA driver rejects generated code: {error}\n{diagnostics}") from None
        self.cuda = cuda
        weakref.finalize(self, _unload, cuda, self.handle).atexit = False


def _unload(cuda: _DriverApi, handle: object) -> None:
    with contextlib.suppress(HloError, InternalError):
        cuda.in_context("cuCtxSynchronize")  # its kernels may still be running
    cuda.release("cuModuleUnload", handle)


class _PtxKernel:
    def __init__(self, module: _PtxModule, name: str, launch: LaunchConfig) -> None:
        self._module, self.arity = module, launch.arity
        self._function = module.cuda.in_context("cuModuleGetFunction", module.handle, name.encode())
        self._sizes = (launch.blocks, 1, 1, launch.threads, 1, 1, launch.dynamic_shared_bytes)
        if launch.dynamic_shared_bytes:
            limit = module.cuda.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            module.cuda.in_context("cuFuncSetAttribute", self._function, limit, launch.dynamic_shared_bytes)

    def launch(self, addresses: Sequence[int]) -> None:
        stream = extra = 0
        parameters = (tuple(addresses), (ctypes.c_void_p,) * len(addresses))
        self._module.cuda.in_context("cuLaunchKernel", self._function, *self._sizes, stream, parameters, extra)


class _TableKernel:
    """A kernel that reads its addresses from memory. The stream orders each upload after the previous launch."""

    def __init__(self, gpu: GpuDriver, kernel: _PtxKernel) -> None:
        self._gpu, self._kernel, self.arity = gpu, kernel, kernel.arity
        self._table = gpu.allocate(8 * kernel.arity)
        self._lock = threading.Lock()
        weakref.finalize(self, gpu.free, self._table).atexit = False

    def launch(self, addresses: Sequence[int]) -> None:
        with self._lock:
            self._gpu.upload(self._table, np.array(addresses, np.uint64))
            self._kernel.launch([self._table])
