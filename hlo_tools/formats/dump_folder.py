"""The files that `--xla_dump_to` wrote, sorted by module and by step. Only their names are read."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from hlo_tools.errors import HloError
from hlo_tools.formats.snapshot_order import in_call_order

# A module's name may hold dots, so each kind of file is told by how its name ends.
_PREFIX = r"(?:\d+\.)?module_(?P<id>\d+)(?:\.(?P<name>.*?))??"
_STEP = re.compile(
    rf"{_PREFIX}\.(?P<label>before_optimizations?|(?:[^.]+_|sm_\d+\.\w+_)?after_optimizations?"
    r"|(?P<number>\d{4,})\.(?P<group>[^.]+)\.(?:after_(?P<after>.+)\.before_(?P<before>.+?)|[^.]+))"
    r"\.(?P<format>txt|hlo\.pb)(?:\.gz)?"
)
_SNAPSHOT = re.compile(rf"{_PREFIX}\.(?:snapshot\.-?\d+\.pb|execution_\d+\.hlo_unoptimized_snapshot\.(?:pb|txt))")
_OPTIONS = re.compile(rf"{_PREFIX}\.debug_options")
_SOURCE = re.compile(r"(?:\d+\.)?module_(?P<id>\d+)(?:\.(?P<name>.*))?")  # the folder that holds module.mlir


@dataclass
class DumpedStep:
    """The module at one point of its compilation."""

    label: str  # the part of the file's name between the module's name and the format
    number: int | None = None  # None before and after all optimisations
    pipeline: str | None = None
    after: str | None = None  # the pass that ran last, or that is running; None at the start of a pipeline
    before: str | None = None
    text: Path | None = None
    proto: Path | None = None

    @property
    def path(self) -> Path:
        path = self.text or self.proto
        assert path is not None
        return path


@dataclass
class DumpedModule:
    id: int
    name: str
    steps: list[DumpedStep] = field(default_factory=list)  # in the order of compilation
    snapshots: list[Path] = field(default_factory=list)
    stablehlo: Path | None = None  # what JAX gave to XLA, with no constant elided
    debug_options: Path | None = None

    @property
    def calls(self) -> list[Path]:
        """The snapshots, in the order of their calls."""
        return [Path(path) for path, _ in in_call_order(list(map(str, self.snapshots)))]

    @property
    def title(self) -> str:
        return f"module_{self.id:04}.{self.name}".removesuffix(".")


def list_dump(folder: str | os.PathLike[str]) -> list[DumpedModule]:
    """The modules in a folder and the folders under it, in the order of their numbers: at least one."""
    modules: dict[tuple[Path, int, str], DumpedModule] = {}
    steps: dict[tuple[int, str], DumpedStep] = {}

    def module_of(match: re.Match[str], parent: Path) -> DumpedModule:
        number, name = int(match["id"]), match["name"] or ""
        return modules.setdefault((parent, number, name), DumpedModule(number, name))

    for path in sorted(Path(folder).rglob("*")):
        if match := _SNAPSHOT.fullmatch(path.name):
            module_of(match, path.parent).snapshots.append(path)
        elif match := _STEP.fullmatch(path.name):
            module = module_of(match, path.parent)
            if (step := steps.get((id(module), match["label"]))) is None:
                module.steps.append(step := steps.setdefault((id(module), match["label"]), _step(match)))
            setattr(step, "text" if match["format"] == "txt" else "proto", path)
        elif match := _OPTIONS.fullmatch(path.name):
            module_of(match, path.parent).debug_options = path
        elif path.name == "module.mlir" and (match := _SOURCE.fullmatch(path.parent.name)):
            module_of(match, path.parent.parent).stablehlo = path
    found = [module for _, module in sorted(modules.items()) if module.steps or module.snapshots]
    if not found:
        raise HloError(f"{folder} holds no dumped module", hint="XLA writes such a folder under --xla_dump_to=FOLDER")
    for module in found:
        module.steps.sort(key=_position)
    return found


def _step(match: re.Match[str]) -> DumpedStep:
    if match["number"] is None:
        return DumpedStep(match["label"])
    if match["after"] is None:  # from inside a pass
        return DumpedStep(match["label"], int(match["number"]), after=match["group"])
    after = None if match["after"] == "pipeline-start" else match["after"]
    before = None if match["before"] == "pipeline-end" else match["before"]
    return DumpedStep(match["label"], int(match["number"]), match["group"], after, before)


def _position(step: DumpedStep) -> float:
    if step.number is not None:
        return step.number
    return -1 if step.label.startswith("before_") else float("inf")
