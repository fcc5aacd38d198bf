"""The memory traffic of each kernel in a run on the cuda-sim platform."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from hlo_tools.analysis.cost import Costs
from hlo_tools.analysis.origins import Origins
from hlo_tools.backend.gpu.backend import SimulatorBackend
from hlo_tools.debug.measuring.benchmark import Workload
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sources import SourceLine
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cuda import SIMULATED, device_of
from hlo_tools.platforms.executable import Executable
from hlo_tools.runtime.cuda.code import SimulatorCode
from hlo_tools.runtime.cuda.executor import load_on
from hlo_tools.runtime.cuda.simulator import Simulator
from hlo_tools.runtime.cuda.simulator_traffic import Traffic


class KernelTraffic(NamedTuple):
    kernel: str  # its name in PTX
    fusions: list[str]  # equal fusions share a kernel
    shape: str
    source: SourceLine | None  # of the first fusion
    traffic: Traffic


class _CountingCompiler:
    """Compiles kernels that record their accesses, and keeps what is needed to read and to name the counts."""

    module: Module
    code: SimulatorCode
    simulator: Simulator

    def __call__(self, module: Module, options: Options) -> Executable:
        module.name_uniquely()
        device = device_of(options)
        self.simulator = simulator = Simulator(device.memory_bytes)
        compiler = Compiler(lambda _: SimulatorBackend(device, counted=True), lambda x: load_on(simulator, x))
        program = compiler.program(module, options, lambda optimized: optimized)
        self.module, self.code = module, program.code
        return compiler.executable(module, program)


def count_traffic(workload: Workload, options: Options) -> list[KernelTraffic]:
    """Of one run. The kernel that fetches the most comes first, and one that is never launched is left out."""
    compiler = _CountingCompiler()
    workload.run(dataclasses.replace(SIMULATED, compile=compiler).build(workload.module, options.without_dumps()))
    instructions: dict[str, Instruction] = {x.name: x for x in compiler.module.instructions()}
    origins, found = Origins(workload.module, Costs()), []
    for name, traffic in compiler.simulator.traffic.items():
        fusions = list(compiler.code.kernels[name].fusions)
        first = instructions[fusions[0]]
        found.append(KernelTraffic(name, fusions, str(first.shape.without_layout()), origins.of(first), traffic))
    return sorted(found, key=lambda kernel: -kernel.traffic.bytes_fetched)
