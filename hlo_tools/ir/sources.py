"""From an instruction to the lines of the program that made it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from hlo_tools.ir.authorship import author_of
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.strings import unquote

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module, StackFrames

_FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*+"|\{[^{}]*\}|\S*)', re.DOTALL)


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Origin(NamedTuple):
    op_name: str | None
    file: str | None
    line: int | None


def metadata_of(instr: Instruction) -> dict[str, str]:
    """The fields of the instruction's metadata, such as op_name, with strings unquoted."""
    return {key: unquote(text) if text.startswith('"') else text for key, text in _FIELD.findall(instr.metadata)}


def with_source(metadata: str, fallback: str) -> str:
    """The metadata, with the source line that `fallback` names if it names none itself."""
    if not metadata:
        return fallback
    if "stack_frame_id=" in metadata or "source_file=" in metadata:
        return metadata
    fields = [found[0] for found in _FIELD.finditer(fallback) if found[1].startswith(("stack_frame_id", "source_"))]
    return " ".join([metadata, *fields])


def origin_of(module: Module, instr: Instruction) -> Origin:
    file, line, _ = next(iter(call_stack(module, instr)), None) or (None, None, None)
    return Origin(metadata_of(instr).get("op_name"), file, line or None)


def source_line(module: Module, instr: Instruction) -> SourceLine | None:
    """The user's frame in the instruction's own metadata. `analysis.origins` also answers for fusions and copies."""
    return user_frame(call_stack(module, instr))


def user_frame(stack: Iterable[SourceLine]) -> SourceLine | None:
    """The innermost frame of the user's own code. In a stack that has none, the most telling of the others."""
    return min(stack, key=lambda frame: author_of(frame.file), default=None)


def call_stack(module: Module, instr: Instruction) -> list[SourceLine]:
    """Innermost first. Old modules name one line in the metadata itself; new ones refer to the module's tables."""
    fields = metadata_of(instr)
    if stack := _frames(module.stack_frames, int(fields.get("stack_frame_id", 0))):
        return stack
    return [SourceLine(fields["source_file"], int(fields.get("source_line", 0)))] if "source_file" in fields else []


def _frames(tables: StackFrames, frame: int) -> list[SourceLine]:
    """Pasted text often keeps the ids and loses the tables, so an id that leads nowhere just ends the stack."""
    stack, seen = [], set()
    while 0 < frame <= len(tables.frames) and frame not in seen:
        seen.add(frame)
        location, frame = tables.frames[frame - 1]
        if not 0 < location <= len(tables.file_locations):
            break
        file, function, line, *_ = tables.file_locations[location - 1]
        stack.append(SourceLine(_name(tables.file_names, file), line, _name(tables.function_names, function)))
    return stack


def _name(names: tuple[str, ...], id: int) -> str:
    return names[id - 1] if 0 < id <= len(names) else "?"
