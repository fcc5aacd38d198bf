"""Metadata and the other notes on an instruction, which the IR keeps as text, to and from their messages."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hlo_tools.formats.proto.schema import Fields, Message
from hlo_tools.formats.proto.shapes import integers
from hlo_tools.formats.text.annotations import METADATA_KEYS
from hlo_tools.formats.text.attributes import read_pairs
from hlo_tools.ir.entries import STRING, frontend_text, frontend_values
from hlo_tools.ir.shapes import braces
from hlo_tools.ir.strings import is_dictionary, quote, unquote

PROPAGATION_FLAGS = ("allow_spmd_sharding_propagation_to_parameters", "allow_spmd_sharding_propagation_to_output")
ORIGINAL_ARRAY = r'\{\s*(?:("(?:[^"\\]|\\.)*+")\s*(?:\{([\d,\s]*)\}\s*)?)?\}'
_ORIGIN_PART = re.compile(rf"{ORIGINAL_ARRAY}|[(),]")
_CALL_HIERARCHY = re.compile(rf",\s*\[\s*({STRING})\s*\]\s*\}}$")


def decoded(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def read_config(data: bytes) -> tuple[tuple[str, str], ...]:
    """The `backend_config` of a module or a computation, as its `extras` hold it."""
    config = decoded(data)
    return (("backend_config", config if is_dictionary(config) else quote(config)),) if config else ()


def config_bytes(extras: Iterable[tuple[str, str]]) -> bytes:
    text = dict(extras).get("backend_config", "")
    return encoded(unquote(text) if text.startswith('"') else text)


def read_payload(message: Message, payloads: Sequence[bytes]) -> str:
    """A long string may be given in place, or by its index in a table of the module."""
    if not message.HasField("id"):
        return decoded(message.value)
    if not 0 <= message.id < len(payloads):
        raise ValueError(f"the module has no payload {message.id}")
    return decoded(payloads[message.id])


def read_metadata(message: Message, payloads: Sequence[bytes] = ()) -> str:
    texts = [
        f"{key}={quote(value) if isinstance(value, str) else value if isinstance(value, int) else braces(value)}"
        for key in METADATA_KEYS
        if (value := getattr(message, key))
    ]
    if message.HasField("metadata_payload") and (payload := read_payload(message.metadata_payload, payloads)):
        texts.append(f"metadata_payload={quote(payload)}")
    return " ".join(texts)


def metadata_fields(text: str) -> Fields:
    """Keys that XLA has since dropped are left out."""
    fields: Fields = {}
    for key, value, _ in read_pairs(f"{{{text}}}"):
        if key == "metadata_payload":
            fields[key] = {"value": encoded(unquote(value))}
        elif key == "profile_type":
            fields[key] = integers(value.strip("{}"))
        elif key in METADATA_KEYS:
            fields[key] = unquote(value) if value.startswith('"') else int(value)
    return fields


def read_frontend_attributes(message: Message) -> str:
    return frontend_text(sorted({entry.key: entry.value for entry in message.map}.items()))


def frontend_attribute_fields(text: str) -> Fields:
    return {"map": [{"key": key, "value": value} for key, value in frontend_values(text).items()]}


def _read_replication(message: Message) -> str:
    flags = message.replicated_at_leaf_buffers
    return braces(str(flag).lower() for flag in flags) if flags else ""


def _replication_fields(text: str) -> Fields:
    return {"replicated_at_leaf_buffers": [word == "true" for word in re.findall(r"\w+", text)]}


def _read_statistics(message: Message) -> str:
    listed = [f"{statistic.stat_name}={number_text(statistic.stat_val)}" for statistic in message.statistics]
    return braces([f"visualizing_index={message.stat_index_to_visualize}", *listed]) if listed else ""


def _statistics_fields(text: str) -> Fields:
    values = {key: value for key, value, _ in read_pairs(text)}
    return {
        "stat_index_to_visualize": int(values.pop("visualizing_index", 0)),
        "statistics": [{"stat_name": name, "stat_val": float(value)} for name, value in values.items()],
    }


def number_text(value: float) -> str:
    """As XLA prints it, unless that would lose digits."""
    return f"{value:g}" if float(f"{value:g}") == value else repr(value)


def read_original_array(message: Message) -> str:
    if not message.instruction_name:
        return "{}"
    return (
        "{" + quote(message.instruction_name) + (f" {braces(message.shape_index)}" if message.shape_index else "") + "}"
    )


def original_array_fields(name: str, index: str | None) -> Fields:
    """From the two groups of ORIGINAL_ARRAY."""
    return {"instruction_name": unquote(name), "shape_index": integers(index or "")}


def _read_origin(message: Message) -> str:
    calls = f",[{quote(message.call_hierarchy)}]" if message.HasField("call_hierarchy") else ""
    if message.is_synthetic_call:  # a newer XLA sets an empty hierarchy too, which its parser would refuse
        return f"{{[synthetic_call]{calls if message.call_hierarchy else ''}}}"
    leaves = {tuple(element.shape_index): read_original_array(element.original_array) for element in message.elements}
    if any(len(index) > 64 or not all(0 <= i < len(leaves) + 256 for i in index) for index in leaves):
        raise ValueError("the indices of an origin do not make a tuple")
    return "{" + _nested(leaves) + calls + "}"


def _nested(leaves: dict[tuple[int, ...], str]) -> str:
    if () in leaves:
        return leaves[()]
    parts: dict[int, dict[tuple[int, ...], str]] = {}
    for index, text in leaves.items():
        parts.setdefault(index[0], {})[index[1:]] = text
    return f"({', '.join(_nested(parts.get(i, {})) for i in range(max(parts, default=-1) + 1))})"


def _origin_fields(text: str) -> Fields:
    if found := _CALL_HIERARCHY.search(text):
        return _origin_fields(text[: found.start()] + "}") | {"call_hierarchy": unquote(found[1])}
    if re.fullmatch(r"\{\s*\[synthetic_call\]\s*\}", text):
        return {"is_synthetic_call": True, "call_hierarchy": ""}  # a newer XLA reads only the second
    elements, index = [], list[int]()
    for found in _ORIGIN_PART.finditer(text[1:-1]):
        if found[0] == "(":
            index = [*index, 0]
        elif found[0] == ")":
            index = index[:-1]
        elif found[0] == ",":
            index = index[:-1] + [last + 1 for last in index[-1:]]
        else:
            elements.append(
                {"shape_index": index, "original_array": found[1] and original_array_fields(*found.groups())}
            )
    return {"elements": elements}


class Extra(NamedTuple):
    field: str
    read: Callable[[Message], str]  # gives "" for a message that says nothing
    fields: Callable[[str], Fields]


# By their names in `Instruction.extras`.
EXTRAS = {
    "parameter_replication": Extra("parameter_replication", _read_replication, _replication_fields),
    "statistics": Extra("statistics_viz", _read_statistics, _statistics_fields),
    "origin": Extra("original_value", _read_origin, _origin_fields),
}
