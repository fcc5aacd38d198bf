"""The text of each stage between the optimised module and machine code, for `hlo-opt --stage`. None needs a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hlo_tools.backend.buffers.assignment import BufferAssignment
from hlo_tools.backend.buffers.text import assignment_text
from hlo_tools.backend.compile import Kernels, assign_buffers, emit_kernels, merge_launches, scratch_bytes
from hlo_tools.backend.interface import Backend, MergedLaunch, Unit
from hlo_tools.backend.schedules import Schedule, schedules_text
from hlo_tools.backend.tight_loops import emit_tight_loops, find_tight_loops
from hlo_tools.ir.module import Module


class Lowered(NamedTuple):
    """What `compile_module` has after its step 5."""

    kernels: Kernels
    buffers: BufferAssignment
    units: list[Unit]
    merged: Sequence[MergedLaunch]

    @property
    def scratch_bytes(self) -> int:
        return scratch_bytes(self.kernels)


def lower(module: Module, backend: Backend[Any], schedules: Mapping[str, Schedule]) -> Lowered:
    """Of a module that has been through the pipeline."""
    units: list[Unit] = []
    held: list[Unit] = []
    tight = find_tight_loops(module) if backend.has_tight_loops else []
    kernels = emit_kernels(module, backend, schedules, tight, (held if backend.merges_launches else units).append)
    buffers = assign_buffers(module, backend, kernels, tight)
    emit_tight_loops(tight, kernels, buffers, backend.target, units.append)
    merged = merge_launches(module, backend, kernels, buffers, held, units.append)
    return Lowered(kernels, buffers, units, merged)


def stage_text(stage: str, module: Module, backend: Backend[Any], lowered: Lowered) -> str:
    if stage == "schedules":
        return schedules_text({fusion.name: kernel.schedule for fusion, kernel in lowered.kernels.items()})
    if stage == "buffer-assignment":
        return f"{assignment_text(module, lowered.buffers)}scratch: {lowered.scratch_bytes} bytes for each thread\n"
    return backend.listing(stage, lowered.units)
