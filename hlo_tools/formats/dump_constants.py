"""Writing the constants that a dump's text elides into it, from the protos beside it, which always hold them."""

from __future__ import annotations

import re
from pathlib import Path

from hlo_tools import formats
from hlo_tools.errors import HloError
from hlo_tools.formats.output_files import replace_file
from hlo_tools.ir import ops
from hlo_tools.ir.literal_text import literal_text

_ELIDED = b" constant({...})"
_HEADER = re.compile(rb"(?:ENTRY )?%?([^\s(]+) .*\{\s*")
_DEFINITION = re.compile(rb"\s+(?:ROOT )?%?(\S+) = ")


def restore_constants(text: Path, proto: Path) -> None:
    """All else in the text stays as XLA wrote it. Raises HloError, and changes nothing, if a constant is not found."""
    if text.suffix == ".gz":
        raise HloError("it is compressed")
    if _ELIDED not in (written := text.read_bytes()):
        return
    literals = {
        (computation.name.encode(), instr.name.encode()): instr.op.literal
        for computation in formats.load(proto).computations()
        for instr in computation
        if isinstance(instr.op, ops.Constant)
    }
    lines, computation = written.splitlines(keepends=True), b""
    for number, line in enumerate(lines):
        if header := _HEADER.fullmatch(line):
            computation = header[1]
        elif _ELIDED in line and (definition := _DEFINITION.match(line)):
            if (literal := literals.get((computation, definition[1]))) is None:
                raise HloError(f"{proto.name} has no constant %{definition[1].decode(errors='replace')}")
            lines[number] = line.replace(_ELIDED, f" constant({literal_text(literal)})".encode(), 1)
    replace_file(str(text), b"".join(lines))
