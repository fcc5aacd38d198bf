"""The platforms cuda and cuda-sim. They share a pipeline and schedules, and differ in their code and driver."""

from __future__ import annotations

import dataclasses

from hlo_tools.backend.gpu.backend import GpuBackend, SimulatorBackend
from hlo_tools.backend.gpu.device import PTX_VERSIONS, GpuModel, device_for
from hlo_tools.backend.gpu.fusion_costs import pipeline_for
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import CompiledPlatform, Compiler, RunPasses
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.platform import Platform
from hlo_tools.runtime.cuda.code import PtxCode, SimulatorCode
from hlo_tools.runtime.host_driven import HostDrivenExecutor
from hlo_tools.runtime.memory import Memory
from hlo_tools.runtime.program import Program

_STAGES = ("loops", "llvm-before-optimizations", "llvm", "llvm-after-optimizations", "ptx")


def device_of(options: Options) -> GpuModel:
    return device_for(options.arch, options.xla_gpu_target_config_filename)


class _CudaPlatform(CompiledPlatform):
    def _for_devices(self, module: Module, options: Options) -> Platform:
        """Give each pass the costs of the chosen device. `pipeline` has the default's, and may be only a prefix."""
        tuned = dict(zip(pipeline_for(GpuModel()), pipeline_for(device_of(options)), strict=True))
        platform = super()._for_devices(module, options)
        return dataclasses.replace(platform, pipeline=tuple(tuned.get(spec, spec) for spec in platform.pipeline))

    def for_running(self, options: Options) -> Options:
        device_of(options)
        return options

    def device_memory(self, options: Options) -> Memory:
        from hlo_tools.runtime.cuda.simulator import shared_simulator

        return shared_simulator(device_of(options).memory_bytes)


class _HardwarePlatform(_CudaPlatform):
    def device_memory(self, options: Options) -> Memory:
        from hlo_tools.runtime.cuda.gpu import shared_gpu

        return shared_gpu()

    def for_running(self, options: Options) -> Options:
        """Unless the user names a device, code is for the GPU that is there."""
        from hlo_tools.runtime.cuda.gpu import gpu_architecture

        present = gpu_architecture()
        if options.arch or options.xla_gpu_target_config_filename:
            return super().for_running(options)
        return dataclasses.replace(options, arch=_arch_for(*present))


def _arch_for(major: int, minor: int) -> str:
    """The newest architecture that we know and that the GPU can run: its driver compiles older PTX too."""
    runnable = [name for name in PTX_VERSIONS if name[3:].isdigit() and int(name[3:]) <= 10 * major + minor]
    if not runnable:
        raise UnsupportedError(f"the GPU has compute capability {major}.{minor}, but at least 7.0 is needed")
    return "sm_90a" if (major, minor) == (9, 0) else runnable[-1]  # only that has `wgmma`


def _gpu_backend(options: Options) -> GpuBackend:
    return GpuBackend(device_of(options))


def _checked_backend(options: Options) -> GpuBackend:
    from hlo_tools.platforms.cuda_check import CheckedBackend

    return CheckedBackend(device_of(options))


class _HardwareCompiler(Compiler[PtxCode]):
    def __call__(self, module: Module, options: Options, run_passes: RunPasses = lambda module: module) -> Executable:
        """Code that is loaded uses only such tensor-core instructions as have passed a check on the GPU."""
        return Compiler(_checked_backend, self.load)(module, options, run_passes)


def _simulator_backend(options: Options) -> SimulatorBackend:
    return SimulatorBackend(device_of(options))


def _load_on_gpu(program: Program[PtxCode]) -> HostDrivenExecutor:
    from hlo_tools.runtime.cuda.gpu_executor import load_on_gpu

    return load_on_gpu(program)


def _load_on_simulator(program: Program[SimulatorCode]) -> HostDrivenExecutor:
    from hlo_tools.runtime.cuda.simulator import load_on_simulator

    return load_on_simulator(program)


_PIPELINE = pipeline_for(GpuModel())
_REAL, _SIMULATED = _HardwareCompiler(_gpu_backend, _load_on_gpu), Compiler(_simulator_backend, _load_on_simulator)
PLATFORM = _HardwarePlatform("cuda", _REAL, _PIPELINE, stages=_REAL.stages(_STAGES), processor=_REAL.processor)
SIMULATED = _CudaPlatform(
    "cuda-sim", _SIMULATED, _PIPELINE, stages=_SIMULATED.stages(_STAGES), processor=_REAL.processor
)
