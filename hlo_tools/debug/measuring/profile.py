"""Where the time of a run on the cpu platform goes."""

from __future__ import annotations

import dataclasses
import statistics
from typing import NamedTuple

from hlo_tools.analysis.cost import Cost, Costs
from hlo_tools.analysis.origins import Origins
from hlo_tools.debug.measuring.benchmark import Workload, samples
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sources import SourceLine
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import HOST
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.registry import find
from hlo_tools.runtime.cpu.executor import CpuExecutor
from hlo_tools.runtime.cpu.stopwatch import Reading


class KernelTime(NamedTuple):
    """A fusion, a copy, a host operation or a tight loop. The figures are for all its calls in one run."""

    name: str
    opcode: str
    shape: str
    calls: int
    seconds: float
    cost: Cost
    source: SourceLine | None

    def rate(self, amount: int) -> float | None:
        """Per second, unless the cost is unknown."""
        return amount / self.seconds if self.seconds and not self.cost.is_lower_bound else None


class Profile(NamedTuple):
    run_seconds: float
    runs: int
    kernels: list[KernelTime]  # the slowest first


class _ProfilingCompiler:
    """Compiles for cpu with a stopwatch, and keeps the optimised module and its executor for the readings."""

    module: Module
    executor: CpuExecutor

    def __call__(self, module: Module, options: Options) -> Executable:
        module.name_uniquely()
        program = HOST.program(module, options, lambda optimized: optimized, profiled=True)
        self.module, self.executor = module, CpuExecutor(program)
        return dataclasses.replace(HOST, load=lambda _: self.executor).executable(module, program)


def profile(workload: Workload, options: Options, seconds: float) -> Profile:
    """Each kernel's median over whole runs, so each finds the caches as the one before it left them."""
    compiler = _ProfilingCompiler()
    timer = workload.timer(
        dataclasses.replace(find("cpu"), compile=compiler).build(workload.module, options.without_dumps())
    )
    stopwatch, instructions = compiler.executor.stopwatch, {x.name: x for x in compiler.module.instructions()}
    stopwatch.take_readings()
    readings: dict[Instruction, list[Reading]] = {}

    def run_and_read() -> float:
        elapsed = timer()
        for name, reading in stopwatch.take_readings().items():
            readings.setdefault(instructions[name], []).append(reading)
        return elapsed

    times, costs = samples(run_and_read, seconds), Costs()
    origins = Origins(workload.module, costs)
    kernels = [_kernel_time(instr, statistics.median_low(x), costs, origins) for instr, x in readings.items()]
    return Profile(statistics.median(times), len(times), sorted(kernels, key=lambda kernel: -kernel.seconds))


def _kernel_time(instr: Instruction, reading: Reading, costs: Costs, origins: Origins) -> KernelTime:
    shape, cost = str(instr.shape.without_layout()), costs.of(instr) * reading.calls
    return KernelTime(instr.name, instr.op.opcode, shape, reading.calls, reading.seconds, cost, origins.of(instr))
