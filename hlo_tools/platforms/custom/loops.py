"""A platform whose author renders the loop IR, while fusion, buffers, control flow and host calls stay ours."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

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

LaunchFunction = Callable[[str, int, list[Array]], object]  # takes a name, a number of tasks, and buffers
Loader = Callable[[dict[str, Any]], LaunchFunction]
Renderers = Mapping[str, Callable[[dict[str, Any]], str]]


class LoopCode(NamedTuple):
    """The code of a program for such a platform. It is plain data."""

    exported: dict[str, Any]  # the loop IR, as docs/new-backend.md describes it
    launches: Mapping[str, tuple[int, Sequence[int]]]  # for each kernel: its number of tasks, and its buffers' sizes


def loop_platform(name: str, load: Loader, *, version: int, stages: Renderers | None = None) -> Platform:
    if version != VERSION:
        raise HloError(f"platform {name} reads version {version!r} of the loop IR, but only {VERSION} is written")
    renderers = {"loops-json": lambda data: json.dumps(data) + "\n", **(stages or {})}
    compiler = Compiler(lambda options: _ScalarBackend(renderers), partial(_load, load))
    return CompiledPlatform(name, compiler, DEVICE_PIPELINE, stages=compiler.stages(["loops", *renderers]))


class _ScalarBackend(Backend[LoopCode]):
    """The kernels of a CPU that has no vectors."""

    target = Target("generic", "generic", frozenset(), vector_bits=0, vector_registers=16)

    def __init__(self, renderers: Renderers) -> None:
        self._renderers = renderers

    def schedule_kinds(self) -> Sequence[type[Schedule]]:
        return kernels.schedule_kinds()

    def choose_schedule(self, fusion: Instruction[ops.Fusion]) -> Schedule:
        return kernels.choose_schedule(fusion, self.target)

    def emit_kernel(self, fusion: Instruction[ops.Fusion], schedule: Schedule) -> Kernel:
        return kernels.emit_kernel(fusion, schedule, self.target)

    def assembler(self) -> AbstractContextManager[Assembler[LoopCode]]:
        return nullcontext(Collector(_assemble))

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


def _assemble(units: Sequence[Unit]) -> LoopCode:
    return LoopCode(_exported(units), {unit.name: (unit.phase.tasks, _buffer_sizes(unit)) for unit in units})


def _buffer_sizes(unit: Unit) -> list[int]:
    """In bytes: those of the operands, the results and the workspace."""
    fusion = unit.users[0]
    leaves = [leaf for x in (*fusion.operands, fusion) for leaf in x.shape.arrays()]
    return [*(leaf.size * leaf.type.dtype.itemsize for leaf in leaves), unit.workspace_bytes]


def _load(load: Loader, program: Program[LoopCode]) -> HostDrivenExecutor:
    launch = load(program.code.exported)
    launchers = {name: _launcher(launch, name, *sizes) for name, sizes in program.code.launches.items()}
    return HostDrivenExecutor(program, HostMemory(), launchers)


def _launcher(launch: LaunchFunction, name: str, tasks: int, sizes: Sequence[int]) -> Launcher:
    def start(table: Sequence[int], slot: int) -> None:
        launch(name, tasks, [bytes_at(table[slot + i], size) for i, size in enumerate(sizes)])

    return start
