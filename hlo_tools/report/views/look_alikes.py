"""Telling apart the modules of a dump that have one name, as those of a function that was compiled again do."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from hlo_tools import formats
from hlo_tools.errors import HloError
from hlo_tools.formats.dump_folder import DumpedModule
from hlo_tools.ir import ops
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.sources import metadata_of
from hlo_tools.report.views.request import input_bytes

_READ_BYTES = 4 << 20  # in all, so that a listing stays quick
_SHOWN = 2
_Item = TypeVar("_Item")


class LookAlikes(NamedTuple):
    name: str
    reasons: list[str]
    marks: dict[int, str]  # what sets each module apart, by its id


class _Facts(NamedTuple):
    id: int
    names: tuple[str, ...]
    shapes: tuple[str, ...]  # of the parameters
    instructions: tuple[Hashable, ...]
    constants: tuple[Literal, ...]


def look_alikes(modules: Sequence[DumpedModule]) -> Iterator[LookAlikes]:
    """In the order of `modules`. A name whose modules are too large or cannot be read is left out."""
    allowed = _READ_BYTES
    for name, group in _grouped(modules, lambda x: x.name).items():
        size = sum(map(input_bytes, group))
        if len(group) > 1 and size <= allowed and all(x.steps for x in group):
            allowed -= size
            try:
                yield _compared(str(name), list(map(_facts, group)))
            except HloError:
                continue


def _facts(dumped: DumpedModule) -> _Facts:
    module = formats.load(dumped.steps[0].path)
    parameters, instructions = module.entry.parameters, list(module.instructions())
    return _Facts(
        dumped.id,
        tuple(metadata_of(x).get("op_name", "") for x in parameters),
        tuple(f"{x.shape.without_layout()}{f' {x.sharding.text}' if x.sharding else ''}" for x in parameters),
        tuple((x.op.opcode, x.shape) for x in instructions),
        tuple(x.op.literal for x in instructions if isinstance(x.op, ops.Constant)),
    )


def _compared(name: str, group: list[_Facts]) -> LookAlikes:
    reasons, marks = [], {x.id: list[str]() for x in group}
    by_count = _grouped(group, lambda x: len(x.shapes))
    if len(by_count) > 1:
        reasons.append(f"{len(by_count)} numbers of arguments")
        marks = {x.id: [f"{len(x.shapes)} argument(s)"] for x in group}
    for alike in by_count.values():
        for i in _varying(x.shapes for x in alike)[:_SHOWN]:
            label = f" ({alike[0].names[i]})" * bool(alike[0].names[i])
            reasons.append(f"{len({x.shapes[i] for x in alike})} shapes of argument {i}{label}")
            for facts in alike:
                marks[facts.id].append(facts.shapes[i])
    for alike in _grouped(group, lambda x: (x.shapes, x.instructions)).values():
        for i in _varying(x.constants for x in alike)[:_SHOWN]:
            reasons.append(f"{len({x.constants[i] for x in alike})} values of a constant, as from a static argument")
            for facts in alike:
                marks[facts.id].append(f"constant {_literal_text(facts.constants[i])}")
    if (count := max(len({x.instructions for x in y}) for y in _grouped(group, lambda x: x.shapes).values())) > 1:
        reasons.append(f"{count} programs for the same arguments")
    if repeats := len(group) - len({(x.shapes, x.instructions, x.constants) for x in group}):
        reasons.append(f"{repeats} with the shapes, opcodes and constants of another")
    return LookAlikes(name, list(dict.fromkeys(reasons)), {id: ", ".join(x) for id, x in marks.items()})


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[Hashable, list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _varying(rows: Iterable[Sequence[Hashable]]) -> list[int]:
    return [i for i, column in enumerate(zip(*rows, strict=True)) if len(set(column)) > 1]


def _literal_text(literal: Literal) -> str:
    is_number = literal.is_known and literal.shape.is_array and not literal.shape.rank
    return f"{literal.values().item():.7g}" if is_number else str(literal.shape)
