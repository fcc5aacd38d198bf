"""Fields of an instruction that we do not understand. Skipping one could change a result without a word, so it is kept.

A field is unknown if our schema lacks it or something inside it, or if no attribute of the opcode reads it. It becomes
an attribute whose string holds its encoding, in binary or as text, and goes back into a proto of that form.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

from google.protobuf import text_encoding
from google.protobuf.unknown_fields import UnknownFieldSet

from hlo_tools.errors import HloError
from hlo_tools.formats.proto.annotations import EXTRAS, decoded, encoded
from hlo_tools.formats.proto.attributes import codecs
from hlo_tools.formats.proto.schema import Message, message_class
from hlo_tools.ir.strings import quote, unquote
from hlo_tools.ir.unknowns import BINARY_FIELDS, TEXT_FIELD

# What is skipped on purpose, since no result depends on it: by message, each field's number and name.
HARMLESS: dict[str, dict[int, str]] = {
    # Fields that XLA has retired: an id of a chain that the operands also give, and the queues of a GPU.
    "HloInstructionProto": {78: "async_group_id", 83: "operation_queue_id", 84: "wait_on_operation_queues"},
    "LayoutProto": {3: "padding_value", 4: "format", 5: "max_sparse_elements"},  # retired; only dense arrays remain
    "LiteralProto": {14: "sparse_indices"},  # never written
    "OpSharding": {2: "tile_shape"},  # it follows from the grid
}
# Likewise all that these hold, which only describes where an instruction came from or how it performed.
DESCRIPTIVE = frozenset({"OpMetadata", "OriginalValue", "Statistics"})

# The fields that the reader takes from any instruction.
_GENERAL = frozenset(
    {"name", "opcode", "shape", "id", "operand_ids", "control_predecessor_ids", "called_computation_ids", "metadata"}
    | {"sharding", "frontend_attributes", "backend_config", "backend_config_payload", "unknown_text"}
    | {extra.field for extra in EXTRAS.values()}
)
_TOKEN = re.compile(r"""(?:\s|#[^\n]*)*+((?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|[\w.+-]++|.)""", re.DOTALL)


def has_unknown_fields(message: Message) -> bool:
    """A quick test of a whole computation, which spares nearly all of them the search."""
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return bool(known.ByteSize() != message.ByteSize())


def kept_fields(instr: Message, op_class: type | None, search: bool) -> list[tuple[str, str]]:
    """The attributes that stand for the unknown fields. Without `search`, our schema is known to lack none."""
    read, written = _fields_read_by(op_class), [(re.split(r"\W", text)[0], text) for text in instr.unknown_text]
    unread = [
        field
        for field, value in instr.ListFields()
        if (field.name not in read and _says_something(field, value)) or (search and _holds_unknown(field, value))
    ]
    texts: dict[str, str] = {}
    for name, text in written:
        texts[name] = f"{texts.get(name, '')} {text}".strip()
    unread = [field for field in unread if field.name not in texts]
    kept = [(TEXT_FIELD + name, quote(text)) for name, text in texts.items()]
    if numbers := sorted({*(field.number for field in unread), *(_unknown_numbers(instr) if search else ())}):
        kept.append((BINARY_FIELDS + "_".join(map(str, numbers)), quote(decoded(_encoding(instr, unread)))))
    return kept


def restore_fields(instr: Message, kept: Iterable[tuple[str, str]], as_text: bool) -> None:
    """The inverse of `kept_fields`. Each kept field replaces what the writer made of its known part."""
    for name, value in kept:
        if name.startswith(TEXT_FIELD) and as_text:
            if (field := name.removeprefix(TEXT_FIELD)) in instr.DESCRIPTOR.fields_by_name:
                instr.ClearField(field)
            instr.unknown_text.append(unquote(value))
            continue
        fields = type(instr).FromString(encoded(unquote(value))) if name.startswith(BINARY_FIELDS) else None
        if fields is None or (as_text and has_unknown_fields(fields)):
            raise no_place_for(name)
        for field, _ in fields.ListFields():
            instr.ClearField(field.name)
        instr.MergeFrom(fields)


def no_place_for(name: str) -> HloError:
    forms = {BINARY_FIELDS: "a binary proto", TEXT_FIELD: "a text proto"}
    source = next((form for prefix, form in forms.items() if name.startswith(prefix)), "HLO text")
    return HloError(f"{name} is unknown, so it has no place in this format", hint=f"write {source}, which it came from")


@cache
def _fields_read_by(op_class: type | None) -> frozenset[str]:
    return _GENERAL.union(*(codec.names for codec in codecs(op_class).values())) if op_class else _GENERAL


def _parts(field: Any, value: Any) -> Collection[Message]:
    return () if field.message_type is None else [value] if hasattr(value, "ListFields") else value


def _says_something(field: Any, value: Any) -> bool:
    """XLA writes some messages for opcodes that have no use for them, and fills them with defaults."""
    if hasattr(value, "ListFields"):
        return any(_says_something(*inner) for inner in value.ListFields())
    return any(value) if field.enum_type and not isinstance(value, int) else bool(value)


def _holds_unknown(field: Any, value: Any) -> bool:
    return any(
        _unknown_numbers(part) or any(_holds_unknown(*inner) for inner in part.ListFields())
        for part in _parts(field, value)
        if part.DESCRIPTOR.name not in DESCRIPTIVE
    )


def _unknown_numbers(message: Message) -> set[int]:
    return {field.field_number for field in UnknownFieldSet(message)}.difference(
        HARMLESS.get(message.DESCRIPTOR.name, ())
    )


def _encoding(instr: Message, fields: Collection[Any]) -> bytes:
    """These fields, and all that our schema lacks."""
    rest = type(instr)()
    rest.CopyFrom(instr)
    for field, _ in instr.ListFields():
        if field not in fields:
            rest.ClearField(field.name)
    return bytes(rest.SerializeToString())


def with_unknown_text_kept(text: str, holder: str) -> str:
    """Protobuf text in which each unknown field of an instruction is followed by its copy in `unknown_text`.

    The runtime's parser can only skip such fields. No line is added, so its errors keep their lines.
    """
    pieces, done = [], 0
    for start, end in _unknown_spans(text, message_class(holder).DESCRIPTOR):
        pieces += [text[done:end], f' unknown_text: "{text_encoding.CEscape(text[start:end].encode(), False)}"']
        done = end
    return "".join([*pieces, text[done:]])


def with_unknown_text_restored(text: str) -> str:
    return re.sub(r'(?m)^( *)unknown_text: "(.*)"$', lambda x: x[1] + text_encoding.CUnescape(x[2]).decode(), text)


def _unknown_spans(text: str, descriptor: Any) -> Iterator[tuple[int, int]]:
    """Where each unknown field of an instruction starts and ends. Malformed text is left to the parser."""
    tokens = list(_TOKEN.finditer(text))
    position = 0

    def peek() -> str:
        return tokens[position][1] if position < len(tokens) else ""

    def message(descriptor: Any) -> Iterator[tuple[int, int] | None]:
        """The spans inside one, and None for each unknown field that no instruction has claimed yet."""
        nonlocal position
        while peek() not in ("", "}", ">"):
            name, start = peek(), tokens[position].start(1)
            position += 1
            if name in ",;":
                continue
            position += peek() == ":"
            field = descriptor and descriptor.fields_by_name.get(name)
            inner = field and field.message_type
            found = list(value(None if inner and inner.name in DESCRIPTIVE else inner))
            if descriptor and not field and name not in HARMLESS.get(descriptor.name, {}).values():
                found.append(None)
            if descriptor and descriptor.name == "HloInstructionProto" and None in found:
                found = [(start, tokens[min(position, len(tokens)) - 1].end())]
            yield from found

    def value(descriptor: Any) -> Iterator[tuple[int, int] | None]:
        nonlocal position
        first = peek()
        position += 1
        if first in ("{", "<"):
            yield from message(descriptor)
            position += 1
        elif first == "[":
            while peek() not in ("", "]"):
                yield from value(descriptor)
            position += 1
        while first[:1] in "\"'" and first and peek()[:1] in ('"', "'"):  # adjacent strings are one
            position += 1

    return filter(None, message(descriptor))
