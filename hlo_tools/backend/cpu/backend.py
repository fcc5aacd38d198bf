"""The backend for a CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial

from hlo_tools.backend.cpu import kernels
from hlo_tools.backend.emit.kernel import Kernel, OnRoutine
from hlo_tools.backend.interface import Assembler, Backend, Unit
from hlo_tools.backend.llvm import machines
from hlo_tools.backend.llvm.assembler import native_assembler
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.backend.loop_ir.printer import function_text
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.runtime.cpu.linker import NativeCode


@dataclass
class CpuBackend(Backend[NativeCode]):
    target: Target
    _on_routine: OnRoutine | None = field(default=None, init=False, compare=False)  # while an assembler is open
    has_tight_loops = assembles_early = True

    def schedule_kinds(self) -> Sequence[type[Schedule]]:
        return kernels.schedule_kinds()

    def choose_schedule(self, fusion: Instruction[ops.Fusion]) -> Schedule:
        return kernels.choose_schedule(fusion, self.target)

    def alternative_schedules(self, fusion: Instruction[ops.Fusion], best: Schedule) -> Iterable[Schedule]:
        from hlo_tools.backend.cpu.nest.alternatives import alternative_nests
        from hlo_tools.backend.cpu.nest.schedule import NestSchedule
        from hlo_tools.backend.cpu.product_alternatives import product_alternatives

        if isinstance(best, NestSchedule):
            return alternative_nests(best, self.target)
        return product_alternatives(fusion.op.calls, best, self.target)

    def emit_kernel(self, fusion: Instruction[ops.Fusion], schedule: Schedule) -> Kernel:
        return kernels.emit_kernel(fusion, schedule, self.target, self._on_routine)

    @contextmanager
    def assembler(self) -> Iterator[Assembler[NativeCode]]:
        with native_assembler(self.target) as assembler:
            self._on_routine = assembler.add_routine
            try:
                yield assembler
            finally:
                self._on_routine = None

    def incremental_assembler(self, kept: int) -> Callable[[], AbstractContextManager[Assembler[NativeCode]]]:
        return partial(native_assembler, self.target, lru_cache(kept)(machines.object_code))

    def listing(self, stage: str, units: Sequence[Unit]) -> str:
        """Apart from tight loops, the two stages of LLVM text differ only in form."""
        routines = {name: build for unit in units for name, build in unit.routines.items()}
        functions = {unit.name: unit.phase.function for unit in units} | {x: build() for x, build in routines.items()}
        purposes = {unit.name: unit.purpose for unit in units} | dict.fromkeys(routines, "a routine that kernels share")
        inlined = {name: function for unit in units for name, function in unit.inlined.items()}
        if stage == "loops":
            listed = (functions | inlined).items()
            return "\n".join(f"// {purposes.get(name, 'inlined')}\n{function_text(name, x)}" for name, x in listed)
        index = "".join(f"; @{name}: {purpose}\n" for name, purpose in purposes.items())
        text = f"{index}\n{module_text(functions, inlined)}"
        if stage == "llvm-before-optimizations":
            return text
        return machines.normalized(text, self.target) if stage == "llvm" else machines.assembly(text, self.target)
