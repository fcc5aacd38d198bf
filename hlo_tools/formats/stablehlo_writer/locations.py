"""From metadata and the module's tables of stack frames to locations, nested as JAX nests them."""

from __future__ import annotations

from hlo_tools.formats.stablehlo_writer.syntax import string
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.module import FileLocation, StackFrames
from hlo_tools.ir.sources import metadata_of


class Locations:
    """Each distinct location is written once, as an alias at the end of the file."""

    def __init__(self, tables: StackFrames) -> None:
        self._tables = tables
        self._aliases: dict[str, str] = {}
        self._stacks: dict[int, str] = {}
        self._by_metadata = {"": ""}

    def of(self, instr: Instruction) -> str:
        """loc(#loc3), or nothing."""
        if instr.metadata not in self._by_metadata:
            alias = self._location(metadata_of(instr))
            self._by_metadata[instr.metadata] = alias and f"loc({alias})"
        return self._by_metadata[instr.metadata]

    def definitions(self) -> list[str]:
        return [f"{alias} = loc({text})" for text, alias in self._aliases.items()]

    def _alias(self, text: str) -> str:
        return self._aliases.setdefault(text, f"#loc{len(self._aliases) + 1}")

    def _named(self, name: str, inner: str) -> str:
        return self._alias(string(name) + (inner and f"({inner})")) if name else inner

    def _location(self, metadata: dict[str, str]) -> str:
        inner = self._stack(int(metadata.get("stack_frame_id", 0)))
        if not inner and "source_file" in metadata:
            numbers = (int(metadata.get(f"source_{name}", 0)) for name in FileLocation._fields[2:])
            inner = self._range(metadata["source_file"], *numbers)
        kind = metadata.get("op_type", "")
        return self._named(kind and f"{kind}:", self._named(metadata.get("op_name", ""), inner))

    def _range(self, file: str, *numbers: int) -> str:
        line, end_line, column, end_column = (number if 0 < number < 2**31 else 0 for number in numbers)
        end = f" to {end_line if end_line > line else ''}:{end_column}" if end_column else ""
        return self._alias(f"{string(file)}:{line}:{column}{end}")

    def _stack(self, innermost: int) -> str:
        """Pasted text often keeps the ids and loses the tables, so an id that leads nowhere just ends the stack."""
        frames = self._tables.frames

        def is_new(id: int) -> bool:
            return id not in self._stacks and 0 < id <= len(frames)

        for id in post_order([innermost], lambda id: [frames[id - 1].parent_frame_id] if is_new(id) else []):
            if is_new(id):
                frame = self._frame(frames[id - 1].file_location_id)
                caller = self._stacks.get(frames[id - 1].parent_frame_id)
                self._stacks[id] = self._alias(f"callsite({frame} at {caller})") if frame and caller else frame
        return self._stacks.get(innermost, "")

    def _frame(self, id: int) -> str:
        tables = self._tables
        if not 0 < id <= len(tables.file_locations):
            return ""
        file, function, *numbers = tables.file_locations[id - 1]
        return self._named(
            _name(tables.function_names, function), self._range(_name(tables.file_names, file), *numbers)
        )


def _name(names: tuple[str, ...], id: int) -> str:
    return names[id - 1] if 0 < id <= len(names) else ""
