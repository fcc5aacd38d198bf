"""The backend for a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.gpu import kernels, ptx
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import Launch
from hlo_tools.backend.gpu.nvptx import nvptx_text
from hlo_tools.backend.interface import Assembler, Backend, Unit
from hlo_tools.backend.loop_ir.printer import function_text
from hlo_tools.backend.schedules import Schedule
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction


class Launches(NamedTuple):
    device: GpuModel
    launches: Mapping[str, Launch]


class GpuBackend(Backend[Launches]):
    schedule_kinds = kernels.SCHEDULE_KINDS
    alignment = 128  # a warp's 32 words come in one transaction only if they start on a cache line

    def __init__(self, device: GpuModel) -> None:
        self.device, self.target = device, device.target

    def choose_schedule(self, fusion: Instruction[ops.Fusion]) -> Schedule:
        return kernels.choose_schedule(fusion, self.device)

    def emit_kernel(self, fusion: Instruction[ops.Fusion], schedule: Schedule) -> Kernel:
        return kernels.emit_kernel(fusion, schedule, self.device)

    def assembler(self) -> AbstractContextManager[Assembler[Launches]]:
        return nullcontext(_Collector(self.device))

    def listing(self, stage: str, units: Sequence[Unit]) -> str:
        if stage == "loops":
            return "\n".join(f"// {x.purpose}\n{function_text(x.name, x.phase.function)}" for x in units)
        text = nvptx_text({x.name: x.phase for x in units if isinstance(x.phase, Launch)})
        index = "".join(f"{'//' if stage == 'ptx' else ';'} {x.name}: {x.purpose}\n" for x in units) + "\n"
        if stage == "ptx":
            return index + ptx.ptx(text, self.device)
        return index + text if stage == "llvm-before-optimizations" else ptx.optimized(index + text, self.device)


class _Collector:
    def __init__(self, device: GpuModel) -> None:
        self._device = device
        self._launches: dict[str, Launch] = {}

    def add(self, unit: Unit) -> None:
        assert isinstance(unit.phase, Launch)
        self._launches[unit.name] = unit.phase

    def finish(self) -> Launches:
        return Launches(self._device, self._launches)
