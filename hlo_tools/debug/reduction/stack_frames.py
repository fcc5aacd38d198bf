"""Dropping the stack frames that no instruction refers to any more. They would be most of a reproducer's text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from hlo_tools.ir.graph import post_order
from hlo_tools.ir.module import Module, StackFrame, StackFrames

_Row = TypeVar("_Row")
_FRAME_ID = re.compile(r'"(?:[^"\\]|\\.)*"|\bstack_frame_id=(\d+)')  # strings are matched so as to be passed over


def drop_unused_frames(module: Module) -> None:
    """In place. An id that refers to nothing becomes 0, which means none."""
    old = module.stack_frames
    if not old.frames:
        return

    def caller(id: int) -> list[int]:
        return [old.frames[id - 1].parent_frame_id] if 0 < id <= len(old.frames) else []

    used = (int(id) for instr in module.instructions() for id in _FRAME_ID.findall(instr.metadata) if id)
    frames, frame_ids = _kept(old.frames, post_order(used, caller))
    places, place_ids = _kept(old.file_locations, (frame.file_location_id for frame in frames))
    files, file_ids = _kept(old.file_names, (place.file_name_id for place in places))
    functions, function_ids = _kept(old.function_names, (place.function_name_id for place in places))
    places = tuple(
        x._replace(
            file_name_id=file_ids.get(x.file_name_id, 0), function_name_id=function_ids.get(x.function_name_id, 0)
        )
        for x in places
    )
    frames = tuple(StackFrame(place_ids.get(place, 0), frame_ids.get(parent, 0)) for place, parent in frames)
    module.stack_frames = StackFrames(files, functions, places, frames)

    def renumbered(match: re.Match[str]) -> str:
        return f"stack_frame_id={frame_ids.get(int(match[1]), 0)}" if match[1] else match[0]

    for instr in module.instructions():
        instr.metadata = _FRAME_ID.sub(renumbered, instr.metadata)


def _kept(table: Sequence[_Row], used: Iterable[int]) -> tuple[tuple[_Row, ...], dict[int, int]]:
    """The rows that are used, and the new id of each. Ids count from 1."""
    ids = sorted({id for id in used if 0 < id <= len(table)})
    return tuple(table[id - 1] for id in ids), {id: new for new, id in enumerate(ids, 1)}
