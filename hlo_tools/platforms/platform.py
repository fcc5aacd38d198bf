"""What a platform is, and the way from a module as it was read to an executable."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from hlo_tools.analysis.devices import communicates, grid_of, is_partitioned
from hlo_tools.errors import HloError, UnsupportedError, nearest_hint
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.unknowns import refuse_unknowns
from hlo_tools.options import Options
from hlo_tools.platforms.distributed import Distributed
from hlo_tools.platforms.dumps.styles import styled_text
from hlo_tools.platforms.executable import Executable
from hlo_tools.runtime.distributed.devices import Grid

if TYPE_CHECKING:
    from hlo_tools.passes.driver import Observer
    from hlo_tools.platforms.dumps.files import Dump
    from hlo_tools.platforms.selection import PlatformPipeline
    from hlo_tools.runtime.memory import Memory

Stage = Callable[[Module, Options], str]
_LARGEST_GRID = 1 << 17  # compiling takes time and memory for each device
_SCHEDULER = "hlo-memory-scheduler"


@dataclass(frozen=True)
class Platform:
    """A pipeline of passes, and what can be made of its output: an executable, or the text of a stage.

    `compile` and each stage get a verified copy of the module that has been through the pipeline, and may edit it.
    """

    name: str
    compile: Callable[[Module, Options], Executable]
    pipeline: tuple[str, ...] = ()  # pass specs, in order
    required: frozenset[str] = frozenset()  # the passes of the pipeline that no option switches off
    stages: Mapping[str, Stage] = field(default_factory=dict)  # besides `hlo`, which every platform has
    foreign: bool = False  # the compiler is not ours: it has passes of its own, and may crash
    divides: Callable[[Module], bool] = lambda module: False  # whether a global module runs on all partitions
    partitioner: tuple[str, ...] = ()  # the passes that come first if so; with none, each gets the whole module
    own_calls: tuple[str, ...] = ()  # the library calls that it runs itself, so that they are not expanded
    processor: Callable[[Options], str] | None = None  # names it in autotuning results, if the platform can be tuned

    @property
    def stage_names(self) -> list[str]:
        return sorted({"hlo", *self.stages})

    @property
    def compiles(self) -> bool:
        return self.compile is not compile_nothing

    @property
    def pipeline_name(self) -> str:
        """What dumps and the flags that choose passes call the whole pipeline."""
        return f"{self.name}_pipeline"

    @property
    def passes(self) -> PlatformPipeline:
        from hlo_tools.platforms.selection import PlatformPipeline

        return PlatformPipeline(self.name, self.pipeline_name, self.pipeline, self.required, self.compiles)

    def before_scheduling(self) -> Platform:
        """The platform with only those passes that lead to the stage `hlo`."""
        earlier = itertools.takewhile(lambda spec: spec.partition("{")[0] != _SCHEDULER, self.pipeline)
        return dataclasses.replace(self, pipeline=tuple(earlier))

    def optimize(self, module: Module, options: Options, observers: Sequence[Observer] = ()) -> Module:
        """A verified copy of the module, put through the pipeline, and dumped on the way if the options say so."""
        return self._optimize(module, options, observers, _dump_for(module, options))

    def build(self, module: Module, options: Options, observers: Sequence[Observer] = ()) -> Executable:
        """All the way from a module as it was read. The module is not changed."""
        self.check_options(options)
        check_runnable(module)
        dump = _dump_for(module, options)
        executable = self.with_signature(module, self._compile_or_explain(module, options, observers, dump))
        if grid_of(module).size > 1 or communicates(module):
            executable = self._distribute(module, options, executable)
        if dump and dump.takes_snapshots:
            from hlo_tools.platforms.dumps.snapshots import Snapshotting

            return Snapshotting(dump, module, self.name, executable)
        return executable

    def build_for_devices(self, module: Module, options: Options, observers: Sequence[Observer] = ()) -> Distributed:
        """Like `build`, for a caller that deals with each device, even if there is just one. It takes no snapshots."""
        self.check_options(options)
        check_runnable(module)
        compiled = self._compile_or_explain(module, options, observers, _dump_for(module, options))
        return self._distribute(module, options, self.with_signature(module, compiled))

    def _compile_or_explain(
        self, module: Module, options: Options, observers: Sequence[Observer], dump: Dump | None
    ) -> Executable:
        """A library call that could not be expanded fails as unknown. Expanding it again gives a better error."""
        try:
            return self._compile(module, options, observers, dump)
        except HloError as error:
            if module.sizes_needed and isinstance(error, UnsupportedError):
                raise module.sizes_needed from error
            from hlo_tools.passes.library.expander import expanded, library_calls

            for call in library_calls(module, options.identity_custom_calls, self.own_calls):
                expanded(call, options.identity_custom_calls)
            raise

    def _compile(
        self, module: Module, options: Options, observers: Sequence[Observer], dump: Dump | None
    ) -> Executable:
        optimized = self._optimize(module, options, observers, dump)
        executable = self.compile(optimized, options)
        executable.partitioning = optimized.partitioning
        executable.remarks = (*optimized.remarks, *executable.remarks)
        return executable

    def _distribute(self, module: Module, options: Options, inner: Executable) -> Distributed:
        grid, is_global = grid_of(module), not is_partitioned(module, options)
        running = Grid(grid.replicas) if is_global and not (grid.partitions > 1 and self.divides(module)) else grid
        executable = Distributed(module, inner, running, is_global)
        if (grid.replicas if is_global else grid.partitions) == 1 and communicates(module):
            executable.recompile_with(partial(self._for_lists, module.clone(), options.without_dumps(), is_global))
        return executable

    def _for_lists(self, module: Module, options: Options, is_global: bool, lists: int) -> Executable | None:
        """A header that gives no count leaves it to the call of `run_devices`."""
        if is_global:
            return self.build(dataclasses.replace(module, replica_count=lists), options)
        partitions, rest = divmod(lists, grid_of(module).replicas)
        return None if rest else self.build(dataclasses.replace(module, num_partitions=partitions), options)

    def _for_module(self, module: Module, options: Options) -> Platform:
        platform = self._for_devices(module, options)
        if options.autotune_results and self.processor and self.pipeline:
            from hlo_tools.platforms.autotune.applying import tuned_pipeline

            pipeline = tuned_pipeline(module, platform.pipeline, options.autotune_results, self.processor(options))
            platform = dataclasses.replace(platform, pipeline=tuple(pipeline))
        return platform._for_library_calls(module, options)

    def _for_devices(self, module: Module, options: Options) -> Platform:
        """Write the true counts of devices into the module. Give the platform with all the passes that it needs."""
        from hlo_tools.ir.verifier import verify

        if (grid := grid_of(module)) != (module.replica_count, module.num_partitions):
            module.replica_count, module.num_partitions = grid
            verify(module)
        if grid.size > _LARGEST_GRID:
            raise HloError(f"{module.name} is for {grid.size} devices, but at most {_LARGEST_GRID} are supported")
        if not self.partitioner or grid.partitions == 1 or is_partitioned(module, options) or not self.divides(module):
            return self
        from hlo_tools.passes.pipelines import COMBINER

        pipeline = (*self.partitioner, *([COMBINER] if options.in_jax else []), *self.pipeline)
        return dataclasses.replace(self, pipeline=pipeline, required=self.required.union(self.partitioner))

    def _for_library_calls(self, module: Module, options: Options) -> Platform:
        """The platform with their expander before all other passes, if the module has any."""
        if ops.CustomCall not in module.op_classes():
            return self
        from hlo_tools.passes.library.expander import EXPANDER, library_calls

        if not library_calls(module, options.identity_custom_calls, self.own_calls):
            return self
        spec = f"{EXPANDER}{{strict=false,keep={'+'.join(self.own_calls)}}}"  # the stages can be shown in any case
        return dataclasses.replace(self, pipeline=(spec, *self.pipeline))

    def check_options(self, options: Options) -> None:
        if options.schedules and "schedules" not in self.stages:
            hint = "cpu, cuda and cuda-sim have them"
            raise HloError(f"platform {self.name} has no schedules, so it cannot use {options.schedules}", hint=hint)

    def device_memory(self, options: Options) -> Memory | None:
        """Where buffers can stay between runs, if that is not the host: the `memory` of each `device_executor`."""
        return None

    def for_running(self, options: Options) -> Options:
        """The options, completed from the hardware. Raises HloError if this machine cannot run the platform."""
        return options

    def only_compiles(self, options: Options) -> bool:
        """Whether the options describe a device to a foreign compiler, so that its output can be read but not run."""
        return False

    def with_signature(self, module: Module, executable: Executable) -> Executable:
        """A platform whose pipeline changes the parameters or results of `module` hides that here."""
        return executable

    def _optimize(self, module: Module, options: Options, observers: Sequence[Observer], dump: Dump | None) -> Module:
        from hlo_tools.ir.mixed_precision import make_converts_explicit
        from hlo_tools.ir.verifier import verified_clone
        from hlo_tools.passes.driver import run_pipeline
        from hlo_tools.platforms.callbacks import settle_callbacks
        from hlo_tools.platforms.selection import selected

        module = verified_clone(module)
        platform = self._for_module(module, options) if self.compiles else self
        if self.compiles and not options.in_jax:
            settle_callbacks(module)
        dumpers = []
        if dump and not (options.xla_dump_hlo_unoptimized_snapshots or self.foreign):
            from hlo_tools.platforms.dumps.files import PassDumper

            dumpers.append(PassDumper(dump, module, platform.passes, platform.stages.get("buffer-assignment")))
        if platform.pipeline:
            for_driver, choosers = selected(platform.passes, options)
            run_pipeline(module, platform.pipeline, for_driver, [*observers, *dumpers, *choosers])
        elif self.compiles:
            make_converts_explicit(module)  # as the driver does before any pass
        for dumper in dumpers:
            dumper.finish(module)
        return module

    def stage(self, name: str) -> Stage:
        """How to show a stage, given the output of `optimize`."""
        if name not in self.stage_names:
            hint = nearest_hint(name, self.stage_names) or f"its stages are {', '.join(self.stage_names)}"
            raise HloError(f"platform {self.name} has no stage {name!r}", hint=hint)
        return self.stages.get(name, styled_text)


def _dump_for(module: Module, options: Options) -> Dump | None:
    if not options.dumps:
        return None
    from hlo_tools.platforms.dumps.files import Dump

    return Dump(module, options)


def compile_nothing(module: Module, options: Options) -> Executable:
    raise HloError("the platform transforms only runs passes", hint="to run a module, use cpu or interpreter")


def check_runnable(module: Module) -> None:
    refuse_unknowns(module)
    for instr in elided_constants(module):
        raise HloError(
            f"constant %{instr.name} was elided as {{...}}, so its values are unknown",
            place=instr.place,
            hint="dump the module again with --xla_dump_large_constants=true",
        )


def elided_constants(module: Module) -> list[Instruction[ops.Constant]]:
    return [x for x in module.instructions() if isinstance(x.op, ops.Constant) and not x.op.literal.is_known]
