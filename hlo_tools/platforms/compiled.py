"""The adapter between a platform and the backend: compile to a `Program`, load it, and give an `Executable`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, cast

from hlo_tools._tuning import loading_code, tuned_for_compiling
from hlo_tools.analysis.devices import communicates, is_sharded
from hlo_tools.ir.module import Module, Partitioning
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.passes.expand.dynamic.boundary import pad_arguments, trim_results
from hlo_tools.passes.pipelines import PARTITIONER, REQUIRED, check_order
from hlo_tools.platforms.dumps.styles import styled_text
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.platform import Platform, Stage
from hlo_tools.runtime.distributed.devices import Device, Grid
from hlo_tools.runtime.distributed.transport import Transport
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.runtime.program import Code, Executor, Program

if TYPE_CHECKING:
    import numpy.typing as npt

    from hlo_tools.backend.interface import Backend
    from hlo_tools.backend.schedules import Schedule
    from hlo_tools.backend.stages import Lowered
    from hlo_tools.passes.driver import Observer
    from hlo_tools.platforms.dumps.files import Dump
    from hlo_tools.runtime.host_driven import HostDrivenExecutor

RunPasses = Callable[[Module], Module]


def _already_optimized(module: Module) -> Module:
    return module


@dataclass(frozen=True, eq=False)
class Compiler(Generic[Code]):
    """A backend, and the executor for its programs. The backend is imported only when something is compiled."""

    backend_for: Callable[[Options], Backend[Code]]
    load: Callable[[Program[Code]], Executor]

    def __call__(self, module: Module, options: Options, run_passes: RunPasses = _already_optimized) -> Executable:
        return self.executable(module, self.program(module, options, run_passes))

    def program(self, module: Module, options: Options, run_passes: RunPasses, profiled: bool = False) -> Program[Code]:
        with loading_code():
            from hlo_tools.backend.compile import compile_module

            backend = self.backend_for(options)
        with tuned_for_compiling():
            return compile_module(module, backend, run_passes, partial(_schedules, options, backend), profiled=profiled)

    def executable(self, module: Module, program: Program[Code]) -> Executable:
        return _ProgramExecutable(module, program, self.load(program))

    def processor(self, options: Options) -> str:
        from hlo_tools.platforms.autotune.keys import processor_of

        return processor_of(self.backend_for(options).target)

    def stages(self, own: Iterable[str]) -> dict[str, Stage]:
        """Those that every backend has, and its `own`."""
        names = ("schedules", "buffer-assignment", *own)
        return {"hlo-backend": styled_text, **{name: partial(self._stage_text, name) for name in names}}

    def _stage_text(self, stage: str, module: Module, options: Options) -> str:
        from hlo_tools.backend.stages import stage_text

        return stage_text(stage, module, self.backend_for(options), self.lower(module, options))

    def lower(self, module: Module, options: Options) -> Lowered:
        """The kernels and buffers of an optimised module, without machine code."""
        from hlo_tools.backend.stages import lower

        backend = self.backend_for(options)
        return lower(module, backend, _schedules(options, backend, module))


def _schedules(options: Options, backend: Backend[Any], module: Module) -> Mapping[str, Schedule]:
    """Those that are handed in override those that were tuned."""
    from hlo_tools.backend.schedules import read_schedules

    file = options.schedules
    given = read_schedules(file.text, file.name, backend.schedule_kinds()) if file else {}
    if not options.autotune_results:
        return given
    from hlo_tools.platforms.autotune.applying import tuned_schedules

    return tuned_schedules(module, backend, options.autotune_results) | given


def _divides(module: Module) -> bool:
    return is_sharded(module) or communicates(module)


@dataclass(frozen=True)
class CompiledPlatform(Platform):
    """It partitions sharded modules, and pads dynamic signatures."""

    required: frozenset[str] = REQUIRED
    divides: Callable[[Module], bool] = _divides
    partitioner: tuple[str, ...] = PARTITIONER

    def _compile(
        self, module: Module, options: Options, observers: Sequence[Observer], dump: Dump | None
    ) -> Executable:
        options = self.for_running(options)
        if not isinstance(self.compile, Compiler):  # a child process or a plug-in gets the optimised module
            return super()._compile(module, options, observers, dump)
        check_order((*self.partitioner, *self.pipeline))
        return self.compile(module, options, lambda module: self._optimize(module, options, observers, dump))

    def with_signature(self, module: Module, executable: Executable) -> Executable:
        """The pipeline turns dynamic parameters and results into static ones, which the caller should never see."""
        parameters, result = module.entry.signature
        is_dynamic = any(leaf.dynamic for leaf in TupleShape((*parameters, result)).arrays())
        return _PaddingExecutable(module, executable) if is_dynamic else executable


@dataclass(frozen=True)
class PrebuiltPlatform(CompiledPlatform):
    """A platform for just the module that a program was compiled from."""

    load: Callable[[Module], Executable] | None = None

    @staticmethod
    def of(platform: Platform, compiler: Compiler[Code], program: Program[Code]) -> PrebuiltPlatform:
        return PrebuiltPlatform(**vars(platform), load=lambda module: compiler.executable(module, program))

    def _compile(self, module: Module, *unused: object) -> Executable:
        assert self.load
        return self.load(module)


class _ProgramExecutable(Executable):
    def __init__(self, module: Module, program: Program[Any], executor: Executor) -> None:
        super().__init__(module)
        self.executor, self.temp_bytes, self.remarks = executor, executor.temp_bytes, tuple(program.remarks)
        self.device_executor = cast("HostDrivenExecutor", executor) if hasattr(executor, "enqueue") else None
        self._shortcut = getattr(executor, "run_if_conforming", None)
        self._shapes = [leaf for _, leaf in self._leaves]
        if program.shardings:
            from hlo_tools.formats.text.shardings import read_sharding

            *parameters, result = map(read_sharding, program.shardings)
            self.partitioning = Partitioning(module.entry.signature, tuple(parameters), result)

    def run(self, args: Sequence[npt.ArrayLike], *, donate: bool = False, feeds: Feeds | None = None) -> list[Array]:
        if self._shortcut and not donate and feeds is None and type(args) in (list, tuple):
            results: list[Array] | None = self._shortcut(args, self._shapes)
            if results is not None:
                return results
        return super().run(args, donate=donate, feeds=feeds)

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None = None) -> list[Array]:
        return self.executor.run(args, donate, feeds)

    def _execute_on(self, device: Device, args: list[Array], feeds: Feeds) -> list[Array]:
        return self.executor.run_on(device, args, feeds)


class _PaddingExecutable(Executable):
    def __init__(self, module: Module, static: Executable) -> None:
        super().__init__(module)
        parameters, result = module.entry.signature
        self._static, self._parameters, self._results = static, TupleShape(parameters).arrays(), result.arrays()
        self.temp_bytes, self.remarks, self.partitioning = static.temp_bytes, static.remarks, static.partitioning

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None = None) -> list[Array]:
        padded = pad_arguments(self._parameters, args)
        return trim_results(self._results, self._static._execute(padded, donate, feeds))

    def _execute_devices(
        self, grid: Grid, args: Mapping[int, list[Array]], feeds: Mapping[int, Feeds], transport: Transport | None
    ) -> list[list[Array]]:
        padded = {id: pad_arguments(self._parameters, own) for id, own in args.items()}
        return [trim_results(self._results, x) for x in self._static._execute_devices(grid, padded, feeds, transport)]
