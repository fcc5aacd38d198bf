"""The xla platform, on each of JAX's backends, and its executable."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.formats.jax_version import require_jax
from hlo_tools.ir import ops
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.passes.expand.dynamic.boundary import pad_arguments, trim_results
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.isolation.child import Importable
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.xla.compilation import Compilation, compile_module, dumped_listing, translate_module
from hlo_tools.platforms.xla.devices import Shards
from hlo_tools.platforms.xla.gpu_targets import GPU_BACKENDS, Backend, describes_gpu, target_of
from hlo_tools.platforms.xla.gpu_toolkit import compiles_cudnn_attention
from hlo_tools.platforms.xla.loading import load
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.runtime.distributed.transport import Transport
from hlo_tools.runtime.feeds import Feeds

# XLA has expanders of its own for the first three. Some jaxlibs have kernels for the others, which a probe finds out.
_OWN_CALLS = ("Eigh", "Qr", "ProductOfElementaryHouseholderReflectors", "cpu_digamma_ffi", "cpu_lgamma_ffi")
_CUDA_CALL = re.compile(r"(cu|cublas|cuhybrid|cusolver|cusparse)_\w+|__op\$\w+")  # as JAX lowers them
_ATTENTION = re.compile(r"__cudnn\$fmha\w+")
_ATTENTION_EXPANDED = "this XLA needs a GPU to compile cuDNN's attention, so it gets plain HLO, which takes more memory"
# The stages that are files of XLA:GPU's dump, by how their names end.
_GPU_LISTINGS = {
    "buffer-assignment": "-buffer-assignment.txt",
    "llvm-before-optimizations": ".ir-no-opt.ll",
    "llvm": ".ir-with-opt.ll",
    "llvm-after-optimizations": ".ir-with-opt.ll",
    "ptx": ".ptx",
}


class XlaExecutable(Executable):
    def __init__(self, backend: str, module: Module, options: Options, stablehlo: str | None = None) -> None:
        super().__init__(module)
        require_jax("the xla platform")
        from hlo_tools.platforms.xla.pjrt import NoDevice

        self._parameters, self._results = [leaf for _, leaf in self._leaves], module.entry.root.shape.arrays()
        try:  # a GPU that is there runs the module in any case, since `arch` may be meant for another platform
            self.loaded, grid, self._callbacks, self.remarks = load(backend, module, options, stablehlo)
        except NoDevice as error:
            if not describes_gpu(backend, options):
                raise HloError(error.message, hint=error.hint) from None
            message = f"xla:{backend} can compile for a described GPU, but to run it needs a real one: {error.message}"
            raise HloError(message, hint="hlo-bisect, with the same flags, interprets what XLA makes") from None
        self._shards = Shards(module, grid, *self.loaded.shardings())
        self.temp_bytes = memory.temp_bytes if (memory := self.loaded.memory()) else 0

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        return self._run([args])[0]

    def _execute_devices(
        self, grid: Grid, args: Mapping[int, list[Array]], feeds: Mapping[int, Feeds], transport: Transport | None
    ) -> list[list[Array]]:
        if len(args) < grid.size:
            raise UnsupportedError("the xla platform runs all devices in one process", hint="under mpiexec, use cpu")
        results = self._run([args[id] for id in range(grid.size)])
        return [results[id] for id in args]

    def _run(self, replicas: Sequence[list[Array]]) -> list[list[Array]]:
        with self._callbacks.reporting():
            results = self._shards.assemble(self.loaded.run(self._for_devices(replicas)))
        return [trim_results(self._results, own) for own in results]

    def _for_devices(self, replicas: Sequence[list[Array]]) -> list[list[Array]]:
        return self._shards.split([pad_arguments(self._parameters, args) for args in replicas])

    def timer(self, replicas: Sequence[list[Array]]) -> Callable[[], float]:
        """`run` copies its arrays both ways, which a benchmark must not count."""
        return self.loaded.timer(self._for_devices(replicas))


@dataclass(frozen=True)
class XlaPlatform(Platform):
    """XLA on one of JAX's backends. Its passes are its own, so our pipeline is empty."""

    backend: str = "cpu"
    stablehlo: str | None = None  # what XLA compiles in the place of any module

    def only_compiles(self, options: Options) -> bool:
        return describes_gpu(self.backend, options)

    def compilation(self, module: Module, options: Options, timeout: float | None = None) -> Compilation:
        """Of the output of `optimize`."""
        return compile_module(_backend_for(self.backend, options), self.name, module, options, timeout, self.stablehlo)

    def translation(self, module: Module, options: Options, timeout: float | None = None) -> Module:
        """What XLA is handed for a module as it was read."""
        backend = _backend_for(self.backend, options)
        return translate_module(backend, self.name, self.optimize(module, options), options, timeout)

    def for_text(self, stablehlo: str) -> XlaPlatform:
        """The platform, for just the module that was read from this text. XLA gets the text, as it would from JAX."""
        compile = Importable(XlaExecutable, self.backend, stablehlo=stablehlo)
        return dataclasses.replace(self, compile=compile, stablehlo=stablehlo)

    def _for_library_calls(self, module: Module, options: Options) -> Platform:
        """What JAX lowered for CUDA goes to a described GPU as it is. No handler is needed where nothing runs."""
        platform = self
        if self.only_compiles(options):
            targets = {x.op.custom_call_target for x in module.instructions() if isinstance(x.op, ops.CustomCall)}
            kept, attention = (sorted(filter(names.fullmatch, targets)) for names in (_CUDA_CALL, _ATTENTION))
            if attention and compiles_cudnn_attention():
                kept += attention
            elif attention:
                module.remarks = (*module.remarks, _ATTENTION_EXPANDED)
            platform = dataclasses.replace(self, own_calls=(*self.own_calls, *kept))
        return Platform._for_library_calls(platform, module, options)


@cache
def platform_for(backend: str) -> XlaPlatform:
    name = "xla" if backend == "cpu" else f"xla:{backend}"
    listings = {"hlo": "", **(_GPU_LISTINGS if backend in GPU_BACKENDS else {})}
    stages = {stage: partial(_stage_text, backend, suffix) for stage, suffix in listings.items()}
    compile = partial(XlaExecutable, backend)
    return XlaPlatform(name, compile, stages=stages, foreign=True, own_calls=_OWN_CALLS, backend=backend)


def _backend_for(backend: str, options: Options) -> Backend:
    return target_of(options) if describes_gpu(backend, options) else backend


def _stage_text(backend: str, suffix: str, module: Module, options: Options) -> str:
    arguments = _backend_for(backend, options), platform_for(backend).name, module, options
    made = dumped_listing(*arguments, suffix) if suffix else compile_module(*arguments)
    module.remarks = (*module.remarks, *made.remarks)
    return made.text


PLATFORM = platform_for("cpu")
