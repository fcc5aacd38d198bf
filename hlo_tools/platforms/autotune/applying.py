"""Using autotuning results in a compilation. An entry passes the same checks as a schedule that a user hands in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from hlo_tools.analysis.liveness import roles
from hlo_tools.backend.interface import Backend
from hlo_tools.backend.schedules import Schedule, read_schedule, require
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.options import TextFile
from hlo_tools.passes.pipeline_edits import edited
from hlo_tools.platforms.autotune.keys import processor_of, schedule_key, structure_key
from hlo_tools.platforms.autotune.results import Entry, KernelEntry, read_results

_Entry = TypeVar("_Entry", bound=Entry)


def fusions_by_key(module: Module) -> dict[str, list[Instruction[ops.Fusion]]]:
    """Of an optimised module."""
    found: dict[str, list[Instruction[ops.Fusion]]] = {}
    for computation in roles(module):
        for instr in computation:
            if isinstance(instr.op, ops.Fusion):
                found.setdefault(structure_key(instr.op.calls), []).append(instr)
    return found


def tuned_pipeline(module: Module, pipeline: Sequence[str], file: TextFile, processor: str) -> Sequence[str]:
    """For a module as it was read."""
    entry = _find(module, read_results(file).modules, structure_key(module.entry), file, processor)
    try:
        return edited(pipeline, entry.edits) if entry and entry.edits else pipeline
    except HloError:
        _warn(module, file, processor)
        return pipeline


def tuned_schedules(module: Module, backend: Backend[Any], file: TextFile) -> dict[str, Schedule]:
    """By the names of the fusions of an optimised module."""
    entries, processor = read_results(file).kernels, processor_of(backend.target)
    schedules: dict[str, Schedule] = {}
    if entries:
        module.name_uniquely()
    for key, fusions in fusions_by_key(module).items() if entries else ():
        if entry := _find(module, entries, key, file, processor):
            try:
                schedule = checked_schedule(entry, fusions[0], backend)
            except HloError:
                _warn(module, file, processor)
            else:
                schedules |= {fusion.name: schedule for fusion in fusions}
    return schedules


def checked_schedule(entry: KernelEntry, fusion: Instruction[ops.Fusion], backend: Backend[Any]) -> Schedule:
    """Raises ScheduleError if the entry is stale."""
    require(entry.default == schedule_key(backend.choose_schedule(fusion)), "the default has changed")
    schedule = read_schedule(entry.schedule, entry.label, backend.schedule_kinds())
    backend.emit_kernel(fusion, schedule)
    return schedule


def _find(
    module: Module, entries: Mapping[tuple[str, str], _Entry], key: str, file: TextFile, processor: str
) -> _Entry | None:
    """The entries of other processors are worth a warning only if this one has tuned nothing of the kind."""
    if (entry := entries.get((processor, key))) is None:
        tuned_here = any(own == processor for own, _ in read_results(file).modules)
        if not tuned_here and any(other == key for _, other in entries):
            _warn(module, file, processor)
    return entry


def _warn(module: Module, file: TextFile, processor: str) -> None:
    remark = f"entries of {file} are skipped, since they are stale or not for this processor ({processor})"
    module.remarks += (remark,) * (remark not in module.remarks)
