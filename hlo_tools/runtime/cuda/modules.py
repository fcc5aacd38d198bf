"""PTX that NVIDIA's driver has compiled, and its kernels."""

from __future__ import annotations

import re
import threading
import weakref
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hlo_tools.errors import HloError, InternalError
from hlo_tools.runtime.cuda.code import LaunchConfig, PtxCode
from hlo_tools.runtime.cuda.driver_api import version_text
from hlo_tools.runtime.cuda.executor import KernelFault
from hlo_tools.runtime.cuda.gpu import Gpu, gpu_architecture

_LOG_BYTES = 4096
# The first version of CUDA whose driver compiles each version of PTX. Every driver for CUDA 12 compiles those before.
_CUDA_FOR_PTX = {"8.1": 12010, "8.2": 12020, "8.3": 12030, "8.4": 12040, "8.5": 12050, "8.6": 12070, "8.7": 12080}
_CUDA_FOR_PTX |= {"8.8": 12090, "9.0": 13000}

_loading = threading.Lock()


class Kernel(NamedTuple):
    function: Any  # the driver's handle, which is valid for as long as the module is referenced
    config: LaunchConfig
    module: PtxModule


def load_kernels(gpu: Gpu, code: PtxCode) -> dict[str, Kernel]:
    _check_architecture(code.arch)
    if not code.launches:
        return {}
    _check_ptx_version(gpu, code)
    gpu.unload_unused_modules()
    module = PtxModule(gpu, code.text)
    return {name: module.kernel(name, config) for name, config in code.launches.items()}


def own_module(gpu: Gpu, name: str) -> PtxModule:
    """One of the PTX files beside this one. It stays loaded, even if two threads ask for it at once."""
    with _loading:
        return _own_module(gpu, name)


@cache
def _own_module(gpu: Gpu, name: str) -> PtxModule:
    return PtxModule(gpu, Path(__file__).with_name(f"{name}.ptx").read_text())


class PtxModule:
    def __init__(self, gpu: Gpu, text: str) -> None:
        self._cuda = cuda = gpu.cuda
        log, names = bytearray(_LOG_BYTES), cuda.api.CUjit_option
        options = [names.CU_JIT_ERROR_LOG_BUFFER, names.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            self._handle = cuda.in_context("cuModuleLoadDataEx", text.encode() + b"\0", 2, options, [log, len(log)])
        except KernelFault as error:
            diagnostics = log.partition(b"\0")[0].decode(errors="replace")
            raise InternalError(f"the NVIDIA driver rejects generated code: {error}\n{diagnostics}") from None
        weakref.finalize(self, gpu.discard_module, self._handle).atexit = False

    def kernel(self, name: str, config: LaunchConfig) -> Kernel:
        cuda = self._cuda
        function = cuda.in_context("cuModuleGetFunction", self._handle, name.encode())
        if needed := config.dynamic_shared_bytes:
            if needed > (most := cuda.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")):
                raise HloError(
                    f"{name} needs {needed:,} bytes of shared memory, but a block of this GPU can have {most:,}",
                    hint="leave out --arch and the target config, to compile for the GPU that is there",
                )
            limit = cuda.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            cuda.in_context("cuFuncSetAttribute", function, limit, needed)
        return Kernel(function, config, self)


def _check_architecture(arch: str) -> None:
    """PTX runs on later GPUs too, unless it uses the features of one architecture alone, as `sm_90a` does."""
    major, minor = gpu_architecture()
    present, wanted = 10 * major + minor, int(arch.removeprefix("sm_").removesuffix("a"))
    if wanted > present or (arch.endswith("a") and wanted != present):
        raise HloError(f"code for {arch} cannot run on this GPU, which is sm_{present}")


def _check_ptx_version(gpu: Gpu, code: PtxCode) -> None:
    found = re.search(r"^\.version (\S+)", code.text, re.MULTILINE)
    if found and (needed := _CUDA_FOR_PTX.get(found[1], 0)) > gpu.cuda.version:
        raise HloError(
            f"code for {code.arch} is PTX {found[1]}, which needs an NVIDIA driver for CUDA {version_text(needed)} "
            f"or later, but this one is for CUDA {version_text(gpu.cuda.version)}",
            hint="update the driver, or name an older architecture with --arch",
        )
