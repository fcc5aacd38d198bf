"""The cpu platform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hlo_tools.backend.llvm import cache
from hlo_tools.backend.llvm.host import target_of
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer
from hlo_tools.passes.pipelines import PIPELINE
from hlo_tools.passes.rewriting import Rules
from hlo_tools.platforms.compiled import CompiledPlatform, Compiler, PrebuiltPlatform
from hlo_tools.platforms.executable import Executable
from hlo_tools.runtime.cpu.executor import CpuExecutor
from hlo_tools.runtime.llvm_binding import require_jit

if TYPE_CHECKING:
    from hlo_tools.backend.cpu.backend import CpuBackend
    from hlo_tools.backend.target import Target
    from hlo_tools.platforms.dumps.files import Dump
    from hlo_tools.platforms.platform import Platform
    from hlo_tools.runtime.cpu.linker import NativeCode
    from hlo_tools.runtime.program import Program

_STAGES = ("loops", "llvm-before-optimizations", "llvm", "asm")


class _HostPlatform(CompiledPlatform):
    """It keeps whole programs on disk, unless something watches the passes or has changed the compilation."""

    def _compile(
        self, module: Module, options: Options, observers: Sequence[Observer], dump: Dump | None
    ) -> Executable:
        require_jit()
        if observers or not may_store(self, options) or cache.folder() is None:
            return super()._compile(module, options, observers, dump)
        from hlo_tools.platforms.program_cache import cached_program

        program = cached_program(
            module, options, lambda: HOST.program(module, options, lambda x: self.optimize(x, options))
        )
        return HOST.executable(module, program)


def may_store(platform: Platform, options: Options) -> bool:
    """Whether the platform is this one, and a program of an earlier process can stand in for compiling."""
    # A plug-in's pass runs only in a pipeline that was extended with it, which makes another Platform.
    return platform is PLATFORM and not (options.dumps or options.schedules or Rules.have_foreign)


def replaying(program: Program[NativeCode]) -> Platform:
    """The platform for just the module that this program was compiled from."""
    return PrebuiltPlatform.of(PLATFORM, HOST, program)


def _backend(target: Target) -> CpuBackend:
    from hlo_tools.backend.cpu.backend import CpuBackend

    return CpuBackend(target)


def _host_backend(options: Options) -> CpuBackend:
    return _backend(target_of(options))


def platform_for(target: Target) -> CompiledPlatform:
    """The platform for any processor. Its stages can always be shown; it runs only if the host has the instructions."""
    compiler = Compiler(lambda options: _backend(target), CpuExecutor)
    return CompiledPlatform("cpu", compiler, PIPELINE, stages=compiler.stages(_STAGES), processor=compiler.processor)


HOST = Compiler(_host_backend, CpuExecutor)
PLATFORM = _HostPlatform("cpu", HOST, PIPELINE, stages=HOST.stages(_STAGES), processor=HOST.processor)
