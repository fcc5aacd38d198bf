"""The backends for a GPU and for its simulator. They emit the same loop IR, and differ in how it is assembled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.buffers.assignment import BufferAssignment
from hlo_tools.backend.emit.kernel import Kernel, NamedKernel
from hlo_tools.backend.gpu import kernels, merging, ptx
from hlo_tools.backend.gpu.contraction.choose import likely_gemms
from hlo_tools.backend.gpu.contraction.schedule import GemmSchedule
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import Launch
from hlo_tools.backend.gpu.nvptx import nvptx_text
from hlo_tools.backend.interface import Assembler, Backend, Collector, MergedLaunch, Unit
from hlo_tools.backend.loop_ir.printer import function_text
from hlo_tools.backend.schedules import Schedule
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.runtime.cuda.code import PtxCode, SimulatorCode
from hlo_tools.runtime.program import Code


class _GridBackend(Backend[Code]):
    alignment = 128  # a warp's 32 words come in one transaction only if they start on a cache line
    merges_launches = True

    def __init__(self, device: GpuModel) -> None:
        self.device, self.target = device, device.target

    def schedule_kinds(self) -> Sequence[type[Schedule]]:
        return kernels.SCHEDULE_KINDS

    def choose_schedule(self, fusion: Instruction[ops.Fusion]) -> Schedule:
        return kernels.choose_schedule(fusion, self.device)

    def alternative_schedules(self, fusion: Instruction[ops.Fusion], best: Schedule) -> Iterable[Schedule]:
        hero = hero_of(fusion.op.calls)
        return likely_gemms(fusion.op.calls, hero, self.device) if hero and isinstance(best, GemmSchedule) else ()

    def emit_kernel(self, fusion: Instruction[ops.Fusion], schedule: Schedule) -> Kernel:
        return kernels.emit_kernel(fusion, schedule, self.device)

    def merge_launches(
        self, entry: Computation, kernels: Mapping[Instruction, NamedKernel], buffers: BufferAssignment
    ) -> Sequence[MergedLaunch]:
        return merging.merge_launches(entry, kernels, buffers, self.device)

    def listing(self, stage: str, units: Sequence[Unit]) -> str:
        if stage == "loops":
            return "\n".join(f"// {x.purpose}\n{function_text(x.name, x.phase.function)}" for x in units)
        text = nvptx_text(_launches(units))
        index = "".join(f"{'//' if stage == 'ptx' else ';'} {x.name}: {x.purpose}\n" for x in units) + "\n"
        if stage == "ptx":
            return index + ptx.ptx(text, self.device)
        return index + text if stage == "llvm-before-optimizations" else ptx.optimized(index + text, self.device)


class GpuBackend(_GridBackend[PtxCode]):
    def assembler(self) -> AbstractContextManager[Assembler[PtxCode]]:
        return nullcontext(Collector(lambda units: ptx.ptx_code(_launches(units), self.device)))


class SimulatorBackend(_GridBackend[SimulatorCode]):
    """With `counted`, kernels record their accesses, and the simulator counts their traffic."""

    def __init__(self, device: GpuModel, *, counted: bool = False) -> None:
        super().__init__(device)
        self._counted, self.merges_launches = counted, not counted  # each fusion has counts of its own

    def assembler(self) -> AbstractContextManager[Assembler[SimulatorCode]]:
        from hlo_tools.backend.gpu.simulator.assembler import simulator_assembler

        return simulator_assembler(self.device, counted=self._counted)


def _launches(units: Sequence[Unit]) -> dict[str, Launch]:
    return {unit.name: unit.phase for unit in units if isinstance(unit.phase, Launch)}
