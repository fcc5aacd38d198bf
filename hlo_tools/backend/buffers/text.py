"""A buffer assignment as text, for `--stage=buffer-assignment`."""

from __future__ import annotations

from hlo_tools.backend.buffers.assignment import Buffer, BufferAssignment, BufferKind
from hlo_tools.ir.module import Module


def assignment_text(module: Module, assignment: BufferAssignment) -> str:
    constants = [buffer for buffer in dict.fromkeys(assignment.buffers.values()) if buffer.kind is BufferKind.CONSTANT]
    lines = [f"BufferAssignment of {module.name}"]
    for title, buffers in (
        ("arguments", assignment.arguments),
        ("results", assignment.results),
        ("constants", constants),
    ):
        lines.append(f"{title}: {sum(buffer.nbytes for buffer in buffers)} bytes")
        for number, buffer in enumerate(buffers):
            donor = assignment.donations.get(number) if buffer.kind is BufferKind.RESULT else None
            note = "" if donor is None else f", in argument {donor} if that is donated"
            lines += [f"  {buffer.kind.value} {number}, size {buffer.nbytes}{note}:", *_values(buffer)]
    lines.append(f"arena: {assignment.arena_bytes} bytes")
    owners = {buffer: instr for instr, buffer in assignment.workspaces.items()}
    for buffer, (first, last) in sorted(assignment.lifetimes.items(), key=lambda item: (item[1], item[0].position)):
        lines.append(f"  offset {buffer.position}, size {buffer.nbytes}, live from {first} to {last}:")
        lines += [f"    workspace of %{owners[buffer].name}"] if buffer in owners else _values(buffer)
    return "\n".join(lines) + "\n"


def _values(buffer: Buffer) -> list[str]:
    return [f"    {value} {value.shape}" for value in sorted(buffer.values, key=lambda value: value.instr.serial)]
