"""Where the time of a run on the cpu or the cuda platform goes."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from hlo_tools.analysis.cost import Cost, Costs
from hlo_tools.analysis.origins import Origins
from hlo_tools.debug.measuring.benchmark import Workload, samples
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sources import SourceLine
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cpu import HOST
from hlo_tools.platforms.cuda import device_of
from hlo_tools.platforms.cuda_check import CheckedBackend
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.registry import find
from hlo_tools.runtime.cpu.executor import CpuExecutor
from hlo_tools.runtime.cpu.stopwatch import Reading, Stopwatch
from hlo_tools.runtime.cuda.gpu import shared_gpu
from hlo_tools.runtime.cuda.gpu_executor import GpuExecutor
from hlo_tools.runtime.cuda.stopwatch import GpuStopwatch
from hlo_tools.runtime.program import Executor, Program


class KernelTime(NamedTuple):
    """A fusion, copy, host operation, tight loop or merged launch. The figures are for all its calls in one run."""

    name: str
    opcode: str
    shape: str
    calls: int
    seconds: float
    cost: Cost
    source: SourceLine | None
    merged_with: list[str]  # the other instructions of the same launch

    def rate(self, amount: int) -> float | None:
        """Per second, unless the cost is unknown."""
        return amount / self.seconds if self.seconds and not self.cost.is_lower_bound else None


class Profile(NamedTuple):
    run_seconds: float
    runs: int
    kernels: list[KernelTime]  # the slowest first


class ProfilingCompiler:
    """Compiles with a stopwatch, and keeps that and the optimised module for the readings."""

    module: Module
    stopwatch: Stopwatch | GpuStopwatch

    def __init__(self, *, on_gpu: bool) -> None:
        gpu = Compiler(lambda options: CheckedBackend(device_of(options)), self._load_on_gpu)
        self.compiler: Compiler[Any] = gpu if on_gpu else dataclasses.replace(HOST, load=self._load_on_cpu)

    def __call__(self, module: Module, options: Options) -> Executable:
        module.name_uniquely()
        self.module = module
        program = self.compiler.program(module, options, lambda optimized: optimized, profiled=True)
        return self.compiler.executable(module, program)

    def _load_on_gpu(self, program: Program[Any]) -> Executor:
        self.stopwatch = GpuStopwatch(program, shared_gpu())
        return GpuExecutor(program, shared_gpu(), self.stopwatch.address)

    def _load_on_cpu(self, program: Program[Any]) -> Executor:
        executor = CpuExecutor(program)
        self.stopwatch = executor.stopwatch
        return executor


def profile(workload: Workload, options: Options, seconds: float, platform: str = "cpu") -> Profile:
    """Each kernel's median over whole runs, so each finds the caches as the one before it left them."""
    compiler = ProfilingCompiler(on_gpu=platform == "cuda")
    timer = workload.timer(
        dataclasses.replace(find(platform), compile=compiler).build(workload.module, options.without_dumps())
    )
    stopwatch, instructions = compiler.stopwatch, {x.name: x for x in compiler.module.instructions()}
    stopwatch.take_readings()
    readings: dict[tuple[Instruction, ...], list[Reading]] = {}

    def run_and_read() -> float:
        elapsed = timer()
        for names, reading in stopwatch.take_readings().items():
            readings.setdefault(tuple(instructions[name] for name in names.split()), []).append(reading)
        return elapsed

    times, costs = samples(run_and_read, seconds), Costs()
    origins = Origins(workload.module, costs)
    kernels = [_kernel_time(instrs, statistics.median_low(x), costs, origins) for instrs, x in readings.items()]
    return Profile(statistics.median(times), len(times), sorted(kernels, key=lambda kernel: -kernel.seconds))


def _kernel_time(instrs: Sequence[Instruction], reading: Reading, costs: Costs, origins: Origins) -> KernelTime:
    instr, *others = instrs
    shape, cost = str(instr.shape.without_layout()), sum(map(costs.of, others), costs.of(instr)) * reading.calls
    source, merged_with = origins.of(instr), [x.name for x in others]
    return KernelTime(instr.name, instr.op.opcode, shape, reading.calls, reading.seconds, cost, source, merged_with)
