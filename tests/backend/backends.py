"""Reaching into the backends: one kernel by itself, and a module on a chosen driver."""

from functools import partial

from hlo_tools.backend.cpu.backend import CpuBackend
from hlo_tools.backend.gpu.backend import GpuBackend, SimulatorBackend
from hlo_tools.backend.gpu.simulator.assembler import simulator_assembler
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.runtime.cuda.executor import load_on


def kernel_for(fusion, target):
    return _default_kernel(CpuBackend(target), fusion)


def grid_kernel_for(fusion, device):
    return _default_kernel(GpuBackend(device), fusion)


def _default_kernel(backend, fusion):
    return backend.emit_kernel(fusion, backend.choose_schedule(fusion))


def on_driver(optimized, device, driver):
    return Compiler(lambda options: SimulatorBackend(device), partial(load_on, driver))(optimized, Options())


def simulator_code(launches, device):
    with simulator_assembler(device) as assembler:
        for name, launch in launches.items():
            assembler.add_launch(name, launch)
        return assembler.finish()
