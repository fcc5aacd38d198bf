"""Building and timing the variants of one module. Kernels are timed where they run, in the whole module."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from hlo_tools._tuning import tuned_for_compiling
from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.compile import compile_module
from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.interface import Assembler, Backend
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.tight_loops import inner_instructions
from hlo_tools.debug.measuring.benchmark import Timer, Workload
from hlo_tools.debug.measuring.profile import ProfilingCompiler
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.options import Options, TextFile
from hlo_tools.platforms.autotune.applying import fusions_by_key
from hlo_tools.platforms.autotune.keys import module_key, processor_of, structure_key
from hlo_tools.platforms.autotune.results import ModuleEntry, Results
from hlo_tools.platforms.autotune.rounding import roundings
from hlo_tools.platforms.compiled import CompiledPlatform, Compiler, PrebuiltPlatform
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.platform import Platform

_BURST_SECONDS = 0.004  # a sample is the median of the runs that fit in this
_COLD_SECONDS = 0.03  # a run that is longer hardly feels what the other variant left in the caches
_SPARE_KERNELS = 200  # that are kept beside those in use, in case they are tried again


class Timing(NamedTuple):
    total: float
    kernels: Mapping[str, float]  # by key; kernels that share a tight loop or a merged launch each have all its time


class Tunable(NamedTuple):
    """Equal fusions, which share a schedule."""

    fusions: Sequence[Instruction[ops.Fusion]]
    default: Schedule

    @property
    def label(self) -> str:
        body = self.fusions[0].op.calls
        return f"{hero.op.opcode if (hero := hero_of(body)) else 'nest'} {self.fusions[0].shape.without_layout()}"[:80]


class _Remembering(Backend[Any]):
    """A variant differs from the last in a few kernels, so only those are emitted and compiled."""

    def __init__(self, backend: Backend[Any], kernels: int) -> None:
        self.target, self.alignment = backend.target, backend.alignment
        self.has_tight_loops, self.merges_launches = backend.has_tight_loops, backend.merges_launches
        self._backend, self._kept = backend, 2 * kernels + _SPARE_KERNELS
        self._choose = cache(backend.choose_schedule)
        self._emit = lru_cache(self._kept)(backend.emit_kernel)
        self._assembler = backend.incremental_assembler(2 * self._kept)

    def schedule_kinds(self) -> Sequence[type[Schedule]]:
        return self._backend.schedule_kinds()

    def choose_schedule(self, fusion: Instruction[ops.Fusion]) -> Schedule:
        return self._choose(fusion)

    def emit_kernel(self, fusion: Instruction[ops.Fusion], schedule: Schedule) -> Kernel:
        return self._emit(fusion, schedule)

    def merge_launches(self, *arguments: Any) -> Any:
        return self._backend.merge_launches(*arguments)

    def assembler(self) -> AbstractContextManager[Assembler[Any]]:
        return self._assembler()

    def listing(self, *arguments: Any) -> str:
        return self._backend.listing(*arguments)


class Subject:
    """A module with its arguments, on a platform."""

    def __init__(self, workload: Workload, platform: Platform, options: Options) -> None:
        if not isinstance(platform, CompiledPlatform) or not platform.processor:
            raise HloError(f"platform {platform.name} has no schedules to tune", hint="cpu and cuda have them")
        assert isinstance(platform.compile, Compiler)
        untuned = dataclasses.replace(options.without_dumps().without_schedules(), autotune_results=TextFile())
        self.workload, self.platform, self.options = workload, platform, platform.for_running(untuned)
        self.profiler = ProfilingCompiler(on_gpu=platform.name == "cuda")
        self.has_stopwatch = platform.name in ("cpu", "cuda")
        self.compiler: Compiler[Any] = self.profiler.compiler if self.has_stopwatch else platform.compile
        self.backend = self.compiler.backend_for(self.options)
        self.pipeline = platform.pipeline
        self.processor, self.key = processor_of(self.backend.target), module_key(workload.module)

    def optimized(self, edits: Iterable[str]) -> Optimized:
        """The edits take the way that they will take from a file."""
        entry = ModuleEntry.of(self.processor, self.key, "", list(edits))
        file = TextFile("<trial>", Results.of(modules=[entry]).text())
        with tuned_for_compiling():
            module = self.platform.optimize(
                self.workload.module, dataclasses.replace(self.options, autotune_results=file)
            )
        module.name_uniquely()
        return Optimized(self, tuple(entry.edits), module)


class Optimized:
    """The module after one pipeline."""

    def __init__(self, subject: Subject, edits: tuple[str, ...], module: Module) -> None:
        self.subject, self.edits, self.module = subject, edits, module
        self.identity = structure_key(module.entry), tuple((x.op.opcode, x.shape) for x in module.entry)

    @cached_property
    def kernels(self) -> dict[str, Tunable]:
        choose = self.subject.backend.choose_schedule
        return {key: Tunable(fusions, choose(fusions[0])) for key, fusions in fusions_by_key(self.module).items()}

    @cached_property
    def backend(self) -> Backend[Any]:
        return _Remembering(self.subject.backend, len(self.kernels))

    @cached_property
    def roundings(self) -> set[Hashable]:
        """With the default schedules."""
        return {x for kernel in self.kernels.values() for x in roundings(kernel.fusions[0], kernel.default)}

    def keys_in(self, reading: str) -> set[str]:
        """The kernels whose time is in a reading of the stopwatch."""
        return {key for name in reading.split() for key in self._keys_by_name.get(name, ())}

    @cached_property
    def _keys_by_name(self) -> dict[str, list[str]]:
        own = {fusion.name: [key] for key, kernel in self.kernels.items() for fusion in kernel.fusions}
        callers = (x for x in self.module.instructions() if isinstance(x.op, ops.While | ops.Conditional))
        return own | {x.name: [key for y in inner_instructions(x) for key in own.get(y.name, ())] for x in callers}


class Trial:
    """An executable. `schedules` has those that are not the default, by key."""

    def __init__(self, optimized: Optimized, schedules: Mapping[str, Schedule], *, profiled: bool) -> None:
        self.optimized, self.schedules, subject = optimized, schedules, optimized.subject
        named = {x.name: schedules[key] for key, y in optimized.kernels.items() if key in schedules for x in y.fusions}
        profiled = profiled and subject.has_stopwatch
        with tuned_for_compiling():
            self._program = compile_module(optimized.module, optimized.backend, lambda x: x, named, profiled=profiled)
        self._platform = PrebuiltPlatform.of(subject.platform, subject.compiler, self._program)
        self.shared_readings = [keys for keys in map(optimized.keys_in, self._program.timed) if len(keys) > 1]
        self.reload()

    def reload(self) -> None:
        """In other memory. Where arrays happen to lie can move the time of every run by several percent."""
        subject = self.optimized.subject
        self.executable: Executable = self._platform.build(subject.workload.module, subject.options)
        self.stopwatch = subject.profiler.stopwatch if self._program.timed else None
        self._timer: Timer | None = None

    def run(self) -> Timing:
        self._timer = self._timer or self.optimized.subject.workload.timer(self.executable)
        if not self.stopwatch:
            return Timing(self._timer(), {})
        self.stopwatch.take_readings()
        total, kernels = self._timer(), dict[str, float]()
        for names, reading in self.stopwatch.take_readings().items():
            for key in self.optimized.keys_in(names):
                kernels[key] = kernels.get(key, 0.0) + reading.seconds
        return Timing(total, kernels)


class Clock:
    """All that a search knows of time."""

    now: Callable[[], float] = staticmethod(time.monotonic)

    def sample(self, trial: Trial) -> Timing:
        if (first := trial.run()).total > _COLD_SECONDS:
            return first
        runs, deadline = [trial.run()], self.now() + _BURST_SECONDS
        while self.now() + runs[-1].total < deadline:
            runs.append(trial.run())
        kernels = {key: statistics.median(run.kernels.get(key, 0.0) for run in runs) for key in first.kernels}
        return Timing(statistics.median(run.total for run in runs), kernels)
