"""A whole HLO program: its computations and the facts in its header."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.ir import WRITERS
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ShapeIndex, Signature
from hlo_tools.ir.sources import Origin, origin_of
from hlo_tools.sharding.sharding import Sharding


class ParameterAlias(NamedTuple):
    """A part of the result may, or must, reuse the buffer of a part of an entry parameter."""

    output: ShapeIndex
    parameter: int
    parameter_index: ShapeIndex = ()
    must: bool = False


class FileLocation(NamedTuple):
    file_name_id: int
    function_name_id: int
    line: int = 0
    end_line: int = 0
    column: int = 0
    end_column: int = 0


class StackFrame(NamedTuple):
    file_location_id: int
    parent_frame_id: int = 0  # 0 for none, as in protos; text writes it one higher


class StackFrames(NamedTuple):
    """The tables that `stack_frame_id` in metadata refers to. All ids count from 1."""

    file_names: tuple[str, ...] = ()
    function_names: tuple[str, ...] = ()
    file_locations: tuple[FileLocation, ...] = ()
    frames: tuple[StackFrame, ...] = ()


class Partitioning(NamedTuple):
    """What a per-device module was made from: the global signature, and how each part of it is split."""

    signature: Signature
    parameters: tuple[Sharding, ...]
    result: Sharding


@dataclass(eq=False, repr=False)
class Module:
    """An HLO module.

    `name`, `entry`, `computations`, `instructions`, `origin`, `to_text` and `to_proto_bytes` are public.
    """

    name: str
    entry: Computation
    listed: list[Computation] = field(default_factory=list)  # as read, so that unused ones are not lost
    is_scheduled: bool = False
    entry_layout: Signature | None = None  # None where it is the entry computation's own signature
    replica_count: int = 1
    num_partitions: int = 1
    aliases: tuple[ParameterAlias, ...] = ()
    donors: tuple[tuple[int, ShapeIndex], ...] = ()
    extras: tuple[tuple[str, str], ...] = ()  # the other header attributes: name and text
    stack_frames: StackFrames = field(default_factory=StackFrames)
    memory_kinds: tuple[str, ...] = ()  # of each parameter and then each result, if StableHLO names any; "" if not
    partitioning: Partitioning | None = None  # set by `spmd-partitioning`
    remarks: tuple[str, ...] = ()  # what passes want a user to know
    sizes_needed: HloError | None = None  # the error that asks for sizes, if symbolic ones were read as unbounded

    def to_text(self, *, large_constants: bool = True) -> str:
        """The module in XLA's default printed form. With `large_constants=False` they are elided, as XLA does."""
        from hlo_tools.ir.printer import module_text

        return module_text(self, large_constants=large_constants)

    def to_proto_bytes(self) -> bytes:
        """The module as a binary HloModuleProto. Raises HloError if a constant is elided."""
        return WRITERS["proto"](self)

    @property
    def frontend_attributes(self) -> str:
        """Those of the header, as written between the braces."""
        return dict(self.extras).get("frontend_attributes", "{}")[1:-1]

    def computations(self) -> list[Computation]:
        """Every computation, callees before their callers. A new one belongs as soon as something calls it."""
        return post_order([*self.listed, self.entry], Computation.callees)

    def instructions(self) -> Iterator[Instruction]:
        for computation in self.computations():
            yield from list(computation)  # a copy, so that the caller may edit

    def op_classes(self) -> set[type[Op]]:
        """Internal: those of all its instructions, by which a search can tell that it would find nothing."""
        return set().union(*map(Computation.op_classes, self.computations()))

    def origin(self, instr: Instruction) -> Origin:
        """Where an instruction comes from in the program: `op_name`, `file` and `line`, each None if unknown."""
        return origin_of(self, instr)

    def clone(self) -> Module:
        copies: dict[Computation, Computation] = {}
        for computation in self.computations():
            copies[computation] = computation.clone(copies)
        entry_layout = self.entry_layout or self.entry.signature  # pinned, since passes may change the root's layout
        listed = [copies[computation] for computation in self.listed]
        return dataclasses.replace(self, entry=copies[self.entry], listed=listed, entry_layout=entry_layout)

    def name_uniquely(self) -> None:
        """Give a suffix `.N` to each instruction or computation whose name an older one has."""
        computations = self.computations()
        _name_uniquely(computations)
        _name_uniquely([instr for computation in computations for instr in computation])

    def __repr__(self) -> str:
        return f"<HloModule {self.name}>"


def _name_uniquely(things: Sequence[Instruction | Computation]) -> None:
    taken = {thing.name for thing in things}
    if len(taken) == len(things):
        return
    kept: set[str] = set()
    next_suffix: dict[str, int] = {}
    for thing in sorted(things, key=lambda thing: thing.serial):
        if thing.name in kept:
            stem, _, suffix = thing.name.rpartition(".")
            stem = stem if stem and suffix.isdigit() else thing.name
            number = next_suffix.get(stem, 1)
            while f"{stem}.{number}" in taken:
                number += 1
            thing.name, next_suffix[stem] = f"{stem}.{number}", number + 1
            taken.add(thing.name)
        kept.add(thing.name)
