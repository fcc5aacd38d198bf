"""Writing a module as HloModuleProto."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from hlo_tools.formats.proto import annotations as notes
from hlo_tools.formats.proto.attributes import codecs
from hlo_tools.formats.proto.faults import FAULTS, fault_in
from hlo_tools.formats.proto.literals import literal_message
from hlo_tools.formats.proto.schema import Fields, Message, message_class
from hlo_tools.formats.proto.shapes import shape_message
from hlo_tools.formats.proto.shardings import sharding_fields
from hlo_tools.formats.proto.unknown_fields import no_place_for, restore_fields
from hlo_tools.formats.text import parse_module
from hlo_tools.ir import ops
from hlo_tools.ir.general_attributes import COMPUTATION_ATTRIBUTES, HEADER_ATTRIBUTES
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module, StackFrames
from hlo_tools.ir.op import Op, fields_of
from hlo_tools.ir.shapes import ArrayShape, Signature
from hlo_tools.ir.strings import unquote
from hlo_tools.sharding.device_order import MAX_DEVICES

_RECOVERY = re.compile(
    rf'{notes.ORIGINAL_ARRAY}\s*:\s*{notes.ORIGINAL_ARRAY}(?:\s*,\s*("(?:[^"\\]|\\.)*+"))?', re.DOTALL
)


def module_message(module: Module, *, as_text: bool = False) -> Message:
    """`as_text` says how it will be encoded, which matters to unknown fields."""
    _refuse_unknown(module.extras, HEADER_ATTRIBUTES)
    module.name_uniquely()
    computations = module.computations()
    # XLA lists computations and instructions by id, so the ids keep our order.
    ids = {computation: id for id, computation in enumerate(dict.fromkeys([*module.listed, *computations]))}
    fused = {instr.op.calls for body in computations for instr in body if isinstance(instr.op, ops.Fusion)}
    message = message_class("HloModuleProto")(entry_computation_id=ids[module.entry], **_header(module))
    for name, text in module.extras:
        if name in notes.PROPAGATION_FLAGS:
            getattr(message, name).extend(flag == "true" for flag in re.findall(r"\w+", text))
    writer = _Writer(ids, as_text)
    for computation in computations:
        written = message.computations.add(is_fusion_computation=computation in fused)
        writer.write(computation, written)
        if module.is_scheduled and computation not in fused:
            order = [instr.id for instr in written.instructions]
            message.schedule.sequences.add(key=written.id, value={"instruction_ids": order})
    return message


class _Writer:
    def __init__(self, computation_ids: Mapping[Computation, int], as_text: bool) -> None:
        self.computation_ids, self.as_text = computation_ids, as_text
        self.instruction_ids = itertools.count()  # XLA before 2025 refuses ids that do not fit in 32 bits
        self.seen: dict[tuple[object, object], bytes] = {}

    def write(self, computation: Computation, message: Message) -> None:
        message.name, message.id = computation.name, self.computation_ids[computation]
        _refuse_unknown(computation.extras, COMPUTATION_ATTRIBUTES)
        message.backend_config = notes.config_bytes(computation.extras)
        ids = dict(zip(computation, self.instruction_ids, strict=False))
        for instr in computation.post_order():
            try:
                self._instruction(instr, ids, message.instructions)
            except (*FAULTS, TypeError) as error:  # text that the IR keeps unread may hold a value of any type
                fault = fault_in(f"%{instr.name}", error)
                fault.place = instr.place
                raise fault from None
        message.root_id = ids[computation.root]
        message.execution_thread = "" if computation.execution_thread == "main" else computation.execution_thread
        message.program_shape.CopyFrom(_program_shape(computation.signature, computation))

    def _instruction(self, instr: Instruction, ids: Mapping[Instruction, int], instructions: Message) -> None:
        op = ops.known_part(instr.op)
        message = instructions.add(
            name=instr.name,
            opcode=op.opcode,
            shape=shape_message(instr.shape),
            id=ids[instr],
            operand_ids=[ids[operand] for operand in instr.operands],
            control_predecessor_ids=[ids[before] for before in instr.control_predecessors],
            called_computation_ids=[self.computation_ids[callee] for callee in instr.op.stored_callees],
            backend_config=notes.encoded(instr.backend_config),
        )
        if isinstance(op, ops.Constant):
            message.literal.CopyFrom(literal_message(op.literal, instr.shape))
        elif not isinstance(op, ops.Unknown):
            self._merge(message, _op_fields, _spelled_out(op, instr))
        if instr.metadata:
            self._merge(message.metadata, notes.metadata_fields, instr.metadata)
        if instr.frontend_attributes:
            self._merge(message.frontend_attributes, notes.frontend_attribute_fields, instr.frontend_attributes)
        if instr.sharding:
            self._merge(message.sharding, sharding_fields, instr.sharding)
        for name, text in instr.extras:
            if extra := notes.EXTRAS.get(name):
                self._merge(getattr(message, extra.field), extra.fields, text)
            else:
                restore_fields(message, [(name, text)], self.as_text)
        if isinstance(instr.op, ops.Unknown):
            restore_fields(message, (x[:2] for x in instr.op.kept if x.name != "called_computations"), self.as_text)

    def _merge(self, message: Message, fields: Callable[[Any], Fields], value: object) -> None:
        """Add the fields that stand for a value. Each distinct value is encoded once."""
        if (fields, value) not in self.seen:
            self.seen[fields, value] = type(message)(**fields(value)).SerializeToString()
        message.SetInParent()
        message.MergeFromString(self.seen[fields, value])


def _refuse_unknown(extras: Iterable[tuple[str, str]], known: Collection[str]) -> None:
    for name, _ in extras:
        if name not in known:
            raise no_place_for(name)


def _spelled_out(op: Op, instr: Instruction) -> Op:
    """The op with the attributes that text may leave out, but that XLA's reader of protos needs."""
    first = instr.operands[0].shape if instr.operands else None
    if isinstance(op, ops.Outfeed) and op.outfeed_shape is None:
        return op.replace(outfeed_shape=first)
    if isinstance(op, ops.Compare) and op.type is None and op.order is None and isinstance(first, ArrayShape):
        return op.replace(type=ops.Compare.usual_ordering(first.type))
    if isinstance(op, ops.CustomCall) and op.api_version is None:
        return op.replace(api_version="API_VERSION_ORIGINAL")
    return op


def _op_fields(op: Op) -> Fields:
    fields: Fields = {}
    op_class: type = type(op)
    for name, codec in codecs(op_class).items():
        value = getattr(op, name)
        if value is not None and (value != () or _needs_empty(op, name)):
            _update(fields, codec.fields(value))
    return fields


def _needs_empty(op: Op, name: str) -> bool:
    """Whether an empty list still has to make its message, which XLA demands of all but a custom call."""
    return not isinstance(op, ops.CustomCall) or fields_of(ops.CustomCall)[name].default is None


def _update(fields: Fields, more: Fields) -> None:
    for name, value in more.items():
        if isinstance(value, dict) and name in fields:
            _update(fields[name], value)
        else:
            fields[name] = value


def _program_shape(signature: Signature, computation: Computation) -> Message:
    return message_class("ProgramShapeProto")(
        parameters=list(map(shape_message, signature.parameters)),
        result=shape_message(signature.result),
        parameter_names=[parameter.name for parameter in computation.parameters],
    )


def _header(module: Module) -> Fields:
    extras = dict(module.extras)
    aliases = [
        {
            "output_shape_index": alias.output,
            "parameter_number": alias.parameter,
            "parameter_shape_index": alias.parameter_index,
            "kind": "MUST_ALIAS" if alias.must else "MAY_ALIAS",
        }
        for alias in module.aliases
    ]
    donors = [{"parameter_number": number, "parameter_shape_index": index} for number, index in module.donors]
    recoveries = [_recovery(*found.groups()) for found in _RECOVERY.finditer(extras.get("origin_recovery_table", ""))]
    return {
        "name": module.name,
        "entry_computation_name": module.entry.name,
        "host_program_shape": _program_shape(module.entry_layout or module.entry.signature, module.entry),
        "backend_config": notes.config_bytes(module.extras),
        "input_output_alias": {"entries": aliases},
        "buffer_donor": {"entries": donors},
        "device_assignment": _device_assignment(module.replica_count, module.num_partitions),
        "stack_frame_index": _stack_frames(module.stack_frames),
        "frontend_attributes": notes.frontend_attribute_fields(module.frontend_attributes),
        "original_value_recovery_table": {"entries": recoveries} if recoveries else None,
    }


def _device_assignment(replicas: int, partitions: int) -> Fields | None:
    """A proto has no other place for the two counts. The devices are numbered as XLA numbers them by default."""
    if replicas == partitions == 1 or min(replicas, partitions) < 1 or replicas * partitions > MAX_DEVICES:
        return None
    devices = [{"replica_device_ids": range(p * replicas, (p + 1) * replicas)} for p in range(partitions)]
    return {"replica_count": replicas, "computation_count": partitions, "computation_devices": devices}


def _stack_frames(tables: StackFrames) -> Fields | None:
    if not tables.frames:
        return None
    return {
        "file_names": tables.file_names,
        "function_names": tables.function_names,
        "file_locations": [location._asdict() for location in tables.file_locations],
        "stack_frames": [frame._asdict() for frame in tables.frames],
    }


def _recovery(old: str, old_index: str, new: str, new_index: str, module: str) -> Fields:
    return {
        "old_original_array": notes.original_array_fields(old, old_index) if old else None,
        "new_original_array": notes.original_array_fields(new, new_index) if new else None,
        "recovery_module": module_message(parse_module(unquote(module))) if module else None,
    }
