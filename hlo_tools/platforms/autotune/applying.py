"""Using autotuning results in a compilation. An entry passes the same checks as a schedule that a user hands in."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from hlo_tools.analysis.fingerprint import op_key
from hlo_tools.analysis.liveness import roles
from hlo_tools.backend.interface import Backend
from hlo_tools.backend.schedules import Schedule, read_schedule, require
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.options import TextFile
from hlo_tools.passes.pipeline_edits import edited
from hlo_tools.platforms.autotune.keys import module_key, processor_of, schedule_key, structure_key
from hlo_tools.platforms.autotune.results import Entry, KernelEntry, ModuleEntry, read_results
from hlo_tools.platforms.autotune.rounding import schedule_reorders

_Entry = TypeVar("_Entry", bound=Entry)
_SKIPPED = "are skipped, since they are stale or not for this processor"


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
    entry = _find(module, read_results(file).modules, module_key(module), file, processor)
    try:
        return checked_pipeline(entry, pipeline) if entry and entry.edits else pipeline
    except HloError:
        _warn(module, file, processor)
        return pipeline


def tuned_schedules(module: Module, backend: Backend[Any], file: TextFile) -> dict[str, Schedule]:
    """By the names of the fusions of an optimised module."""
    if not (entries := read_results(file).kernels):
        return {}
    module.name_uniquely()
    processor, schedules = processor_of(backend.target), dict[str, Schedule]()
    for key, fusions in fusions_by_key(module).items():
        if entry := _find(module, entries, key, file, processor):
            if not (suited := _suited(entry, fusions, backend)):
                _warn(module, file, processor)
            schedules |= suited
    return schedules


def _suited(entry: KernelEntry, fusions: list[Instruction[ops.Fusion]], backend: Backend[Any]) -> dict[str, Schedule]:
    """Fusions with one key can differ in their constants, and so in what suits them."""
    known: dict[Computation, Hashable] = {}
    groups: dict[Hashable, list[Instruction[ops.Fusion]]] = {}
    for fusion in fusions:
        groups.setdefault(op_key(fusion, known), []).append(fusion)
    schedules: dict[str, Schedule] = {}
    for equal in groups.values():
        with contextlib.suppress(HloError):
            schedules |= dict.fromkeys((x.name for x in equal), checked_schedule(entry, equal[0], backend))
    return schedules


def checked_pipeline(entry: ModuleEntry, pipeline: Sequence[str]) -> Sequence[str]:
    """Raises HloError if the entry is stale."""
    if entry.is_stale:
        raise HloError("the edits or the default pipeline have changed")
    return edited(pipeline, entry.edits)


def checked_schedule(entry: KernelEntry, fusion: Instruction[ops.Fusion], backend: Backend[Any]) -> Schedule:
    """Raises HloError if the entry is stale."""
    default = backend.choose_schedule(fusion)
    require(entry.default == schedule_key(default), "the default has changed")
    schedule = read_schedule(entry.schedule, entry.label, backend.schedule_kinds())
    backend.emit_kernel(fusion, schedule)
    require(entry.reorders or not schedule_reorders(fusion, schedule, default), "it reorders, and does not say so")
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


def remarks_on_skipping(remarks: Iterable[str]) -> list[str]:
    """For a caller that shows no other remarks of a compilation."""
    return [remark for remark in remarks if _SKIPPED in remark]


def _warn(module: Module, file: TextFile, processor: str) -> None:
    remark = f"entries of {file} {_SKIPPED} ({processor})"
    module.remarks += (remark,) * (remark not in module.remarks)
