"""_Finding what a module holds that we do not know. It is kept and written back, but it cannot be run.

An instruction keeps it in `ops.Unknown`. A parameter must stay one, so it keeps it among its `extras`, as a
computation and the header do.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hlo_tools.errors import Place, UnsupportedError, nearest_hint
from hlo_tools.ir import ops
from hlo_tools.ir.general_attributes import COMPUTATION_ATTRIBUTES, HEADER_ATTRIBUTES, INSTRUCTION_ATTRIBUTES
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import OPCODES, fields_of

# Fields of a proto are kept as attributes whose values are strings. The rest of the name lists numbers, or a name.
BINARY_FIELDS, TEXT_FIELD = "proto_field_", "proto_text_"

NEWER = "the file may come from an XLA that is newer than this hlo_tools"


class _Finding(NamedTuple):
    owner: str
    what: str
    nearest: str | None  # a hint that names the known word closest to it
    place: Place | None = None

    @property
    def error(self) -> UnsupportedError:
        hint = f"{NEWER}; or {self.nearest}" if self.nearest else NEWER
        return UnsupportedError(
            f"{self.owner}: {self.what} is unknown, so it cannot be run", place=self.place, hint=hint
        )


def refuse_unknowns(module: Module) -> None:
    """Raise UnsupportedError for the first unknown thing that a run could meet."""
    for finding in _findings(module, post_order([module.entry], Computation.callees)):
        raise finding.error


def remarks_on_unknowns(module: Module) -> tuple[str, ...]:
    """One for each different thing."""
    first = {finding.what: finding for finding in reversed(list(_findings(module, module.computations())))}
    return tuple(
        f"{x.owner}: {x.what} is unknown, and is kept as it is" + (f"; {x.nearest}" if x.nearest else "")
        for x in reversed(first.values())
    )


def _findings(module: Module, computations: Iterable[Computation]) -> Iterator[_Finding]:
    yield from _among(f"module {module.name}", module.extras, HEADER_ATTRIBUTES)
    for computation in computations:
        yield from _in_interface(computation)
        for instr in computation:
            if type(instr.op) is ops.Unknown:
                yield from _in_instruction(instr)


def _in_interface(computation: Computation) -> Iterator[_Finding]:
    yield from _among(f"computation {computation}", computation.extras, COMPUTATION_ATTRIBUTES)
    for x in computation.parameters:
        yield from _among(f"parameter %{x.name}", x.extras, INSTRUCTION_ATTRIBUTES, x.place)


def _in_instruction(instr: Instruction[ops.Unknown]) -> Iterator[_Finding]:
    op = instr.op
    known = [*fields_of(OPCODES[op.name]), *INSTRUCTION_ATTRIBUTES] if op.name in OPCODES else []
    found = list(_among(f"{op.name} %{instr.name}", (x[:2] for x in op.kept), known, instr.place)) if known else []
    found = found or [
        _Finding(f"%{instr.name}", f"the opcode {op.name!r}", nearest_hint(op.name, OPCODES), instr.place)
    ]
    yield from (finding._replace(nearest=op.nearest or finding.nearest) for finding in found)


def _among(
    owner: str, attributes: Iterable[tuple[str, str]], known: Iterable[str], place: Place | None = None
) -> Iterator[_Finding]:
    for name, _ in attributes:
        if name.startswith(BINARY_FIELDS):
            numbers = name.removeprefix(BINARY_FIELDS).replace("_", " and ")
            yield _Finding(owner, f"the proto's field {numbers}", None, place)
        elif name.startswith(TEXT_FIELD):
            yield _Finding(owner, f"the proto's field {name.removeprefix(TEXT_FIELD)!r}", None, place)
        elif name not in known:
            yield _Finding(owner, f"the attribute {name!r}", nearest_hint(name, known), place)
