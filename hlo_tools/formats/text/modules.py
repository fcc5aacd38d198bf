"""Building a module from its syntax: the header, the tables of stack frames and the computations."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from hlo_tools._tuning import collector_paused
from hlo_tools.errors import HloError, Place, Source
from hlo_tools.formats.text import bounds, lexer
from hlo_tools.formats.text.annotations import read_frontend_attributes
from hlo_tools.formats.text.attributes import read_bool, read_pairs, read_string, unknown_key
from hlo_tools.formats.text.context import Context
from hlo_tools.formats.text.grammar import ComputationSyntax, ModuleSyntax, integer, parse_piece, parse_structure
from hlo_tools.formats.text.instructions import BodyReader
from hlo_tools.formats.text.lexer import TextError, Token
from hlo_tools.ir.general_attributes import COMPUTATION_ATTRIBUTES, HEADER_ATTRIBUTES
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import FileLocation, Module, ParameterAlias, StackFrame, StackFrames
from hlo_tools.ir.unknowns import remarks_on_unknowns

_NUMBERED = re.compile(r"(.+)\.([0-9]{1,18})")


def parse_module(text: str, name: str = "<text>") -> Module:
    """The first module in `text`, not yet verified. Errors show `name` as the file."""
    return next(parse_modules(text, name))


def parse_modules(text: str, name: str) -> Iterator[Module]:
    """Each module in `text`: at least one. What stands between them is passed over."""
    source = Source(name, text)
    start: int | None = bounds.first_start(text)
    if start == lexer.after_space(text, 0) and not text.startswith(("HloModule", "ENTRY"), start):
        whole = [(start, len(text))] if lexer.starts_with_instruction(text, start) else []
        if spans := whole or bounds.labels(text):
            yield from (_built(source, partial(_lone_instructions, span=span)) for span in spans)
            return
    while start is not None:
        tokens = bounds.ModuleTokens(text, start)
        yield _built(source, partial(_module, tokens=tokens))
        start = bounds.next_start(text, tokens.end)


def _built(source: Source, build: Callable[[Context], Module]) -> Module:
    try:
        with collector_paused():  # looking for garbage would take a third of the time
            module = build(context := Context(source))
            _rename_repeats(module.listed)
            _rename_repeats([instr for computation in module.listed for instr in computation])
    except TextError as error:
        raise HloError(error.message, place=Place(source, error.start, error.end), hint=error.hint) from None
    if context.has_unknowns:
        module.remarks += remarks_on_unknowns(module)
    return module


def _rename_repeats(things: Sequence[Instruction | Computation]) -> None:
    """Names are local to a computation in text, but unique in a module. As in XLA, a repeat gets the lowest free .N."""
    if len({thing.name for thing in things}) == len(things):
        return
    taken: set[tuple[str, int]] = set()
    lowest: dict[str, int] = {}
    for thing in things:
        found = _NUMBERED.fullmatch(thing.name)
        stem, number = (found[1], int(found[2])) if found else (thing.name, 0)
        if (stem, number) in taken:
            number = lowest.get(stem, 0)
            while (stem, number) in taken:
                number += 1
            lowest[stem] = number
            thing.name = f"{stem}.{number}"
        taken.add((stem, number))


def _lone_instructions(context: Context, span: tuple[int, int]) -> Module:
    text = context.source.text
    body = parse_structure("body", text, lexer.tokens(text, *span, inside=True))
    return Module("_", BodyReader(context, "_", open_ended=True).read(body), context.computations)


def _module(context: Context, tokens: Iterable[Token]) -> Module:
    syntax: ModuleSyntax = parse_structure("module", context.source.text, tokens)
    entry = None
    for written in syntax.computations:
        computation = _computation(context, written)
        if written.opening.value:
            if entry:
                raise written.opening.error(f"the module already has an ENTRY, {entry}")
            entry = computation
    entry = entry or computation
    module = Module(syntax.header[0].name if syntax.header else f"module_{entry.name}", entry, context.computations)
    if syntax.header:
        _read_header(context, module, syntax.header[1])
    if syntax.tables:
        module.stack_frames = _stack_frames(context, syntax.tables)
    return module


def _computation(context: Context, syntax: ComputationSyntax) -> Computation:
    name = syntax.opening.name
    if name in context.named:
        raise syntax.opening.error(f"the computation %{name} is already defined")
    computation = context.named[name] = BodyReader(context, name).read(syntax.body)
    for attribute in syntax.attributes:
        if attribute.name == "execution_thread":
            computation.execution_thread = context.read(read_string, attribute.value, attribute.value_start)
        else:
            computation.extras += ((attribute.name, attribute.value),)
            context.has_unknowns |= attribute.name not in COMPUTATION_ATTRIBUTES
    return computation


def _aliases(text: str) -> tuple[ParameterAlias, ...]:
    aliases = []
    for output, parameter, index, kind in parse_piece("aliases", text):
        if kind not in (None, "may-alias", "must-alias"):
            raise TextError("expected may-alias or must-alias", kind.start, kind.start + len(kind))
        aliases.append(ParameterAlias(output, parameter, index, kind == "must-alias"))
    return tuple(aliases)


def _flags(text: str) -> str:
    """A boolean or a list of them, which XLA prints as a list."""
    words = parse_piece("words", text) if text.startswith("{") else [text]
    return "{" + ",".join(str(read_bool(word)).lower() for word in words) + "}"


# The field of Module that an attribute fills, or None for one that stays text, and its reader. Others stay as written.
_HEADER: dict[str, tuple[str | None, Callable[[str], Any]]] = {
    "is_scheduled": ("is_scheduled", read_bool),
    "entry_computation_layout": ("entry_layout", partial(parse_piece, "signature")),
    "replica_count": ("replica_count", integer),
    "num_partitions": ("num_partitions", integer),
    "input_output_alias": ("aliases", _aliases),
    "buffer_donor": ("donors", partial(parse_piece, "donors")),
    "allow_spmd_sharding_propagation_to_parameters": (None, _flags),
    "allow_spmd_sharding_propagation_to_output": (None, _flags),
    "frontend_attributes": (None, lambda text: "{" + read_frontend_attributes(text) + "}"),
}


def _read_header(context: Context, module: Module, attributes: list[Token]) -> None:
    seen = set()
    for attribute in attributes:
        context.has_unknowns |= attribute.name not in HEADER_ATTRIBUTES
        if attribute.name in seen:
            raise attribute.error(f"{attribute.name} is given twice")
        seen.add(attribute.name)
        field, reader = _HEADER.get(attribute.name, (None, str))
        value = context.read(reader, attribute.value, attribute.value_start)
        if field:
            setattr(module, field, value)
        else:
            module.extras += ((attribute.name, value),)


def _numbers(fields: tuple[str, ...], text: str) -> list[int]:
    numbers = dict.fromkeys(fields, 0)
    for key, value, start in read_pairs(text):
        if key not in numbers:
            raise unknown_key(key, start, "this table", fields)
        numbers[key] = integer(value, start)
    return list(numbers.values())


def _file_location(text: str) -> FileLocation:
    return FileLocation(*_numbers(FileLocation._fields, text))


def _stack_frame(text: str) -> StackFrame:
    location, parent = _numbers(StackFrame._fields, text)
    return StackFrame(location, max(parent - 1, 0))


_TABLES: dict[str, Callable[[str], Any]] = {
    "FileNames": read_string,
    "FunctionNames": read_string,
    "FileLocations": _file_location,
    "StackFrames": _stack_frame,
}


def _stack_frames(context: Context, tables: list[list[Token]]) -> StackFrames:
    if [title.name for title, *_ in tables] != list(_TABLES):
        raise tables[0][0].error(f"stack frames need the tables {', '.join(_TABLES)}, in that order")
    columns = [
        [context.read(_TABLES[title.name], row.value, row.value_start) for row in rows] for title, *rows in tables
    ]
    return StackFrames._make(map(tuple, columns))
