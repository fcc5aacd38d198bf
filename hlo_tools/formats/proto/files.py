"""The messages that files hold, in binary or as text. Nothing in a file names its message, so each is tried in turn."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError

from hlo_tools.errors import HloError
from hlo_tools.formats.loaded import Loaded
from hlo_tools.formats.proto.faults import faults_in, faults_writing
from hlo_tools.formats.proto.framing import Frames, argument_frame, framed
from hlo_tools.formats.proto.large_literals import Detached, detach_large_literals
from hlo_tools.formats.proto.literals import arrays_messages, read_arrays
from hlo_tools.formats.proto.reader import read_module
from hlo_tools.formats.proto.schema import Fields, Message, message_class
from hlo_tools.formats.proto.text_form import first_field, message_text, parse_message
from hlo_tools.formats.proto.unknown_fields import has_unknown_fields
from hlo_tools.formats.proto.writer import module_message
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Shape, Signature
from hlo_tools.ir.types import Array

_HOLDERS = ("HloSnapshot", "HloUnoptimizedSnapshot", "HloModuleProto")  # an HloProto reads as the second
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


class Iteration(NamedTuple):
    """One run of a module, as flat lists of arrays."""

    arguments: list[Array]
    results: list[Array] | None = None
    reference_results: list[Array] | None = None


def read_binary(data: bytes, name: str) -> Loaded:
    with faults_in(name):
        rest, detached = detach_large_literals(data)
        # An unknown field in a literal is kept together with the literal's elements.
        if detached and (message := _holder_in(rest)) is not None and not has_unknown_fields(_module_in(message)):
            return _loaded(message, detached)
        if (message := _holder_in(data)) is not None:
            return _loaded(message)
        frames = Frames(data)
        message = _decoded("HloUnoptimizedSnapshot", frames.header())
        if message is not None and _holds_module(message):
            arguments = [
                [array for each in inputs.arguments_descriptors for array in frames.argument(each.argument_size_bytes)]
                for inputs in message.partitions
            ]
            return _on_devices(read_module(message.hlo_module), arguments)
    hint = "it may be cut short, nested past 100 messages, or not an HloModuleProto, an HloProto or a snapshot"
    raise HloError(f"{name} is binary, but holds no HLO module", hint=hint)


def read_text(text: str, name: str) -> Loaded:
    field = first_field(text)
    holder = next((holder for holder in _HOLDERS if field in _field_names(holder)), "HloModuleProto")
    message = parse_message(holder, text, name)
    with faults_in(name):
        return _loaded(message)


def _field_names(holder: str) -> Sequence[str]:
    return list(message_class(holder).DESCRIPTOR.fields_by_name)


def _holder_in(data: bytes) -> Message | None:
    messages = (_decoded(holder, data) for holder in _HOLDERS)
    return next((message for message in messages if message is not None and _holds_module(message)), None)


def _decoded(holder: str, data: bytes) -> Message | None:
    try:
        return message_class(holder).FromString(data)
    except DecodeError:
        return None


def _module_in(message: Message) -> Message:
    return getattr(getattr(message, "hlo", message), "hlo_module", message)


def _holds_module(message: Message) -> bool:
    """Other messages, such as a dump's compile_options.pb, decode too, but give no instruction an opcode."""
    return any(instr.opcode for body in _module_in(message).computations for instr in body.instructions)


def _loaded(message: Message, detached: Detached | None = None) -> Loaded:
    module = read_module(_module_in(message), detached)
    if message.DESCRIPTOR.name == "HloSnapshot":
        recorded = message.arguments or message.HasField("result")
        results = _results(message, "result")
        if not results and module.entry.root.shape.arrays():
            results = None  # XLA writes an empty tuple for a result that it could not read, as after a donation
        return Loaded(module, _arguments(message) if recorded else None, results)
    return _on_devices(module, [_arguments(inputs) for inputs in getattr(message, "partitions", ())])


def _on_devices(module: Module, arguments: list[list[Array]]) -> Loaded:
    """Where there are several devices, `arguments` are those of the first."""
    return Loaded(module, arguments[0] if arguments else None, None, arguments if len(arguments) > 1 else None)


def _arguments(message: Message) -> list[Array]:
    return [array for literal in message.arguments for array in read_arrays(literal)]


def _results(message: Message, field: str) -> list[Array] | None:
    return read_arrays(getattr(message, field)) if message.HasField(field) else None


def read_literals(data: bytes, name: str) -> list[Iteration]:
    """From RunHloModuleLiterals or just one of its iterations, in binary or as text."""
    many, one = "RunHloModuleLiterals", "RunHloModuleIterationLiterals"
    if not _CONTROL_BYTE.search(data):
        text = data.decode("utf-8-sig", "replace")
        message = parse_message(one if first_field(text) in _field_names(one) else many, text, name, strict=True)
    else:
        message = _decoded(many if data.startswith(b"\n") else one, data)
    if message is None or not message.ListFields():
        raise HloError(f"{name} holds no literals", hint=f"it should be a {many}, in binary or as text")
    with faults_in(name):
        runs = getattr(message, "iterations", [message])
        return [Iteration(_arguments(run), _results(run, "result"), _results(run, "reference_result")) for run in runs]


def module_bytes(module: Module, *, wrapped: bool = False, text: bool = False) -> bytes:
    """An HloModuleProto, or if `wrapped` an HloProto."""
    with faults_writing("a proto"):
        message = module_message(module, as_text=text)
        return _encoded(message_class("HloProto")(hlo_module=message) if wrapped else message, text)


def snapshot_bytes(
    module: Module,
    arguments: Sequence[Array] | None = None,
    results: Sequence[Array] | None = None,
    *,
    platform: str = "",
    text: bool = False,
) -> bytes:
    """An HloSnapshot."""
    parameters, result = module.entry_layout or module.entry.signature
    with faults_writing("a snapshot"):
        message = message_class("HloSnapshot")(
            hlo={"hlo_module": module_message(module, as_text=text)},
            arguments=[] if arguments is None else arrays_messages(parameters, arguments),
            result=_result_message(result, results),
            execution_platform=platform,
        )
        return _encoded(message, text)


def unoptimized_snapshot_bytes(module: Module, arguments: Sequence[Array], *, text: bool = False) -> bytes:
    """An HloUnoptimizedSnapshot, which in binary has its arguments after the message."""
    shapes = [parameter.shape.without_layout() for parameter in module.entry.parameters]
    with faults_writing("a snapshot"):
        literals = arrays_messages(shapes, arguments)  # this also checks them
        message = message_class("HloUnoptimizedSnapshot")(hlo_module=module_message(module, as_text=text))
        if text:
            message.partitions.add(arguments=literals)
            return _encoded(message, text)
        leaves = iter(arguments)
        frames = [argument_frame(shape, leaves) for shape in shapes]
        message.partitions.add(arguments_descriptors=[{"argument_size_bytes": len(frame)} for frame in frames])
        return framed(_encoded(message, text), frames)


def literals_bytes(signature: Signature, iterations: Sequence[Iteration], *, text: bool = False) -> bytes:
    """A RunHloModuleLiterals."""
    with faults_writing("literals"):
        runs = [_iteration_fields(signature, iteration) for iteration in iterations]
        return _encoded(message_class("RunHloModuleLiterals")(iterations=runs), text)


def _iteration_fields(signature: Signature, iteration: Iteration) -> Fields:
    return {
        "arguments": arrays_messages(signature.parameters, iteration.arguments),
        "result": _result_message(signature.result, iteration.results),
        "reference_result": _result_message(signature.result, iteration.reference_results),
    }


def _result_message(shape: Shape, arrays: Sequence[Array] | None) -> Message | None:
    return None if arrays is None else arrays_messages([shape], arrays)[0]


def _encoded(message: Message, text: bool) -> bytes:
    return message_text(message).encode() if text else bytes(message.SerializeToString())
