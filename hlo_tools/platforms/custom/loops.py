"""A platform whose author renders the loop IR, while fusion, buffers, control flow and host calls stay ours."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from hlo_tools.backend.cpu import kernels
from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.interface import Assembler, Backend, Collector, Unit
from hlo_tools.backend.loop_ir.export import VERSION, function_data
from hlo_tools.backend.loop_ir.nodes import Function
from hlo_tools.backend.loop_ir.printer import function_text
from hlo_tools.backend.loop_ir.scalarize import scalarized
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import Array
from hlo_tools.passes.pipelines import DEVICE_PIPELINE
from hlo_tools.platforms.compiled import CompiledPlatform, Compiler
from hlo_tools.platforms.platform import Platform
from hlo_tools.runtime.host_driven import HostDrivenExecutor, Launcher
from hlo_tools.runtime.memory import HostMemory, bytes_at
from hlo_tools.runtime.program import Program

Launching = Callable[[str, int, list[Array]], object]  # takes a function's name, its number of tasks, and its buffers
Loader = Callable[[dict[str, Any]], Launching]
Renderers = Mapping[str, Callable[[dict[str, Any]], str]]


def loop_platform(name: str, load: Loader, *, version: int, stages: Renderers | None = None) -> Platform:
    if version != VERSION:
        raise HloError(f"platform {name} reads version {version!r} of the loop IR, but only {VERSION} is written")
    renderers = {"loops-json": lambda data: json.dumps(data) + "\n", **(stages or {})}
    compiler = Compiler(lambda options: _ScalarBackend(renderers), partial(_load, load))
    return CompiledPlatform(name, compiler, DEVICE_PIPELINE, stages=compiler.stages(["loops", *renderers]))


class _ScalarBackend(Backend[Sequence[Unit]]):
    """The kernels of a CPU that has no vectors."""

    target = Target("generic", "generic", frozenset(), vector_bits=0, vector_registers=16)
    schedule_kinds = kernels.SCHEDULE_KINDS

    def __init__(self, renderers: Renderers) -> None:
        self._renderers = renderers

    def choose_schedule(self, fusion: Instruction[ops.Fusion]) -> Schedule:
        return kernels.choose_schedule(fusion, self.target)

    def emit_kernel(self, fusion: Instruction[ops.Fusion], schedule: Schedule) -> Kernel:
        return kernels.emit_kernel(fusion, schedule, self.target)

    def assembler(self) -> AbstractContextManager[Assembler[Sequence[Unit]]]:
        return nullcontext(Collector())

    def listing(self, stage: str, units: Sequence[Unit]) -> str:
        if stage in self._renderers:
            return self._renderers[stage](_exported(units))
        return "\n".join(function_text(name, function) for name, function in _functions(units).items())


def _functions(units: Sequence[Unit]) -> dict[str, Function]:
    """Each routine comes before its first caller."""
    functions: dict[str, Function] = {}
    for unit in units:
        functions |= {name: build() for name, build in unit.routines.items() if name not in functions}
        functions[unit.name] = unit.phase.function
    return {name: scalarized(function) for name, function in functions.items()}


def _exported(units: Sequence[Unit]) -> dict[str, Any]:
    functions = [function_data(name, function) for name, function in _functions(units).items()]
    scratch_bytes = max((unit.scratch_bytes for unit in units), default=0)
    return {"version": VERSION, "scratch_bytes": scratch_bytes, "functions": functions}


def _load(load: Loader, program: Program[Sequence[Unit]]) -> HostDrivenExecutor:
    launch = load(_exported(program.code))
    return HostDrivenExecutor(program, HostMemory(), {unit.name: _launcher(launch, unit) for unit in program.code})


def _launcher(launch: Launching, unit: Unit) -> Launcher:
    name, tasks, fusion = unit.name, unit.phase.tasks, unit.users[0]
    leaves = [leaf for x in (*fusion.operands, fusion) for leaf in x.shape.arrays()]
    sizes = [*(leaf.size * leaf.type.dtype.itemsize for leaf in leaves), unit.workspace_bytes]

    def start(table: list[int], slot: int) -> None:
        launch(name, tasks, [bytes_at(table[slot + i], size) for i, size in enumerate(sizes)])

    return start
