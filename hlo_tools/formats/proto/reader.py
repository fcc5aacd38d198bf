"""Building a module from HloModuleProto."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hlo_tools.formats.proto import annotations as notes
from hlo_tools.formats.proto.attributes import codecs
from hlo_tools.formats.proto.faults import FAULTS, fault_in
from hlo_tools.formats.proto.large_literals import Detached
from hlo_tools.formats.proto.literals import read_detached
from hlo_tools.formats.proto.schema import ENUMS, Message
from hlo_tools.formats.proto.shapes import read_shape
from hlo_tools.formats.proto.shardings import read_sharding
from hlo_tools.formats.proto.unknown_fields import has_unknown_fields, kept_fields
from hlo_tools.formats.text.spellings import COMPRESSION, OLD_OPCODES, OPCODE, class_with
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import FileLocation, Module, ParameterAlias, StackFrame, StackFrames
from hlo_tools.ir.op import OPCODES, Op, fields_of
from hlo_tools.ir.shapes import ArrayShape, Signature
from hlo_tools.ir.unknowns import remarks_on_unknowns

_Value = TypeVar("_Value")
_LOCAL_ID = 2**32 - 1  # newer XLA puts the computation's id above these bits, but not in every reference
_NOT_IN_NAMES = re.compile(r"^[^A-Za-z_]|[^\w.\-]", re.ASCII)


def read_module(message: Message, detached: Detached | None = None) -> Module:
    """The module, not yet verified."""
    reader = _Reader(list(message.payloads), detached or {})
    for computation in message.computations:
        reader.add(computation)
    computations = reader.computations
    entry = _find(computations, message.entry_computation_id, "entry computation")
    module = Module(_name(message.name), entry, [computations[id] for id in sorted(computations)])
    _read_header(module, message)
    if message.HasField("schedule"):
        module.is_scheduled = True
        for sequence in message.schedule.sequences:
            _schedule(reader, sequence.key, sequence.value.instruction_ids)
    module.name_uniquely()
    if reader.has_unknowns:
        module.remarks += remarks_on_unknowns(module)
    return module


def _name(name: str) -> str:
    """As in XLA, a character that text cannot hold in a name becomes an underscore."""
    return _NOT_IN_NAMES.sub("_", name) or "_"


def _find(known: Mapping[int, _Value], id: int, what: str) -> _Value:
    if id not in known:
        raise ValueError(f"its {what} has the id {id}, which is not defined before")
    return known[id]


class _Reader:
    """Reads computations, which come callees first, with operands before their users."""

    def __init__(self, payloads: Sequence[bytes], detached: Detached) -> None:
        self.payloads, self.detached = payloads, detached
        self.position = (0, 0)  # of the computation and the instruction that are being read
        self.computations: dict[int, Computation] = {}
        self.instructions: dict[Computation, dict[int, Instruction]] = {}
        self.seen: dict[tuple[object, bytes], Any] = {}
        self.has_unknowns = False

    def add(self, message: Message) -> None:
        computation = Computation(_name(message.name), message.execution_thread or "main")
        computation.extras = notes.read_config(message.backend_config)
        defined = self.instructions[computation] = {}
        search = has_unknown_fields(message)
        for position, listed in enumerate(message.instructions):
            self.position = len(self.computations), position
            try:
                instr = computation.add(self._instruction(listed, defined, search))
                for id in listed.control_predecessor_ids:
                    computation.add_control_edge(_find(defined, id & _LOCAL_ID, "control predecessor"), instr)
                if defined.setdefault(listed.id & _LOCAL_ID, instr) is not instr:
                    raise ValueError(f"another instruction also has the id {listed.id}")
            except FAULTS as error:
                raise fault_in(f"%{_name(listed.name)} in {computation}", error) from None
        computation.root = _find(defined, message.root_id & _LOCAL_ID, f"root of {computation}")
        computation.reorder([defined[id] for id in sorted(defined)])
        if self.computations.setdefault(message.id, computation) is not computation:
            raise ValueError(f"two computations have the id {message.id}")

    def _instruction(self, message: Message, defined: Mapping[int, Instruction], search: bool) -> Instruction:
        operands = tuple([_find(defined, id & _LOCAL_ID, "operand") for id in message.operand_ids])
        op = self._op(message, operands, search)
        instr = Instruction(op, operands, read_shape(message.shape), _name(message.name))
        if isinstance(known := ops.known_part(op), ops.Parameter) and isinstance(op, ops.Unknown):
            instr.op, instr.extras = known, tuple(attribute[:2] for attribute in op.kept)
        if isinstance(known, ops.Constant) and known.literal.shape is not instr.shape.without_layout():
            raise ValueError(f"it is {instr.shape}, but its literal is {known.literal.shape}")
        instr.metadata = self._once(self._metadata, message.metadata)
        instr.frontend_attributes = self._once(notes.read_frontend_attributes, message.frontend_attributes)
        if message.HasField("sharding"):
            instr.sharding = self._once(read_sharding, message.sharding)
        if message.HasField("backend_config_payload"):
            instr.backend_config = notes.read_payload(message.backend_config_payload, self.payloads)
        else:
            instr.backend_config = notes.decoded(message.backend_config)
        for name, extra in notes.EXTRAS.items():
            if message.HasField(extra.field) and (text := extra.read(getattr(message, extra.field))):
                instr.extras += ((name, text),)
        return instr

    def _metadata(self, message: Message) -> str:
        return notes.read_metadata(message, self.payloads)

    def _once(self, read: Callable[[Message], Any], message: Message) -> Any:
        """What a reader makes of a message. Each distinct message is read once."""
        key = (read, message.SerializeToString())
        if key not in self.seen:
            self.seen[key] = read(message)
        return self.seen[key]

    def _op(self, message: Message, operands: tuple[Instruction, ...], search: bool) -> Op:
        opcode, implied = OLD_OPCODES.get(message.opcode, (message.opcode, {}))
        if implied:
            message.comparison_direction = implied["direction"]
        if opcode not in OPCODES:
            return self._unknown(opcode, None, message, search)
        op_class = OPCODES[opcode]
        if op_class is ops.Dot:
            op_class = class_with(op_class, [x for x in COMPRESSION if getattr(message, x).ListFields()])
        if not kept_fields(message, op_class, search):
            return self._known_op(op_class, message, operands)
        try:
            return self._unknown(opcode, self._known_op(op_class, message, operands), message, search)
        except ValueError:  # a newer XLA may have moved or widened the other attributes too
            if op_class in (ops.Parameter, ops.Constant):
                raise
            return self._unknown(opcode, None, message, search)

    def _unknown(self, opcode: str, known: Op | None, message: Message, search: bool) -> Op:
        if not OPCODE.fullmatch(opcode):
            raise ValueError(f"{opcode[:40]!r} is not an opcode")
        self.has_unknowns = True
        kept = [ops.KeptAttribute(*pair) for pair in kept_fields(message, type(known) if known else None, search)]
        if message.called_computation_ids and not known:
            kept.append(ops.KeptAttribute.listing("called_computations", self._callees(message)))
        return ops.Unknown(opcode, known, tuple(kept))

    def _callees(self, message: Message) -> list[Computation]:
        return [_find(self.computations, id, "callee") for id in message.called_computation_ids]

    def _known_op(self, op_class: Any, message: Message, operands: tuple[Instruction, ...]) -> Op:
        if op_class is ops.Constant and (raw := self.detached.get(self.position)):
            return ops.Constant(read_detached(message.literal, raw))
        values = {name: codec.read(message) for name, codec in codecs(op_class).items()}
        for name, value in values.items():
            if value is None and fields_of(op_class)[name].required:
                raise ValueError(f"{op_class.opcode} needs the attribute {name}")
        if op_class.callee_fields:
            values |= _callee_fields(op_class, self._callees(message))
        op: Op = op_class(**values)
        if isinstance(op, ops.Compare) and operands and isinstance(x := operands[0].shape, ArrayShape):
            return op.for_type(x.type)
        return op


def _callee_fields(op_class: type[Op], callees: list[Computation]) -> dict[str, Any]:
    names = op_class.callee_fields[:: -1 if op_class is ops.While else 1]  # a loop's body comes first
    if fields_of(op_class)[names[0]].type != "Computation":
        return {names[0]: tuple(callees)}
    if len(callees) != len(names):
        raise ValueError(f"it calls {len(callees)} computations, but needs {' and '.join(names)}")
    return dict(zip(names, callees, strict=True))


def _schedule(reader: _Reader, computation_id: int, ids: Sequence[int]) -> None:
    computation = _find(reader.computations, computation_id, "scheduled computation")
    order = [_find(reader.instructions[computation], id & _LOCAL_ID, "scheduled instruction") for id in ids]
    if not len(order) == len(set(order)) == len(computation):
        raise ValueError(f"the schedule of {computation} does not list each of its instructions once")
    computation.reorder(order)


def _read_header(module: Module, message: Message) -> None:
    if message.HasField("host_program_shape"):
        program = message.host_program_shape
        module.entry_layout = Signature(tuple(map(read_shape, program.parameters)), read_shape(program.result))
    module.replica_count = message.device_assignment.replica_count or 1
    module.num_partitions = message.device_assignment.computation_count or 1
    must = ENUMS["AliasKind"].index("MUST_ALIAS")
    module.aliases = tuple(
        ParameterAlias(tuple(a.output_shape_index), a.parameter_number, tuple(a.parameter_shape_index), a.kind == must)
        for a in message.input_output_alias.entries
    )
    module.donors = tuple((d.parameter_number, tuple(d.parameter_shape_index)) for d in message.buffer_donor.entries)
    module.stack_frames = _stack_frames(message.stack_frame_index)
    for name in notes.PROPAGATION_FLAGS:
        if flags := getattr(message, name):
            module.extras += ((name, f"{{{','.join('true' if flag else 'false' for flag in flags)}}}"),)
    if text := notes.read_frontend_attributes(message.frontend_attributes):
        module.extras += (("frontend_attributes", f"{{{text}}}"),)
    if entries := message.original_value_recovery_table.entries:
        module.extras += (("origin_recovery_table", "{\n" + "".join(map(_recovery, entries)) + "}"),)
    module.extras += notes.read_config(message.backend_config)


def _stack_frames(index: Message) -> StackFrames:
    return StackFrames(
        tuple(index.file_names),
        tuple(index.function_names),
        tuple(FileLocation._make(getattr(row, name) for name in FileLocation._fields) for row in index.file_locations),
        tuple(StackFrame(row.file_location_id, row.parent_frame_id) for row in index.stack_frames),
    )


def _recovery(entry: Message) -> str:
    """How to compute a value that was optimised away from one that is left: a module of its own, in a string."""
    old, new = map(notes.read_original_array, (entry.old_original_array, entry.new_original_array))
    if not entry.HasField("recovery_module"):
        return f"  {old} : {new}\n"
    text = read_module(entry.recovery_module).to_text().replace("\\", "\\\\").replace('"', '\\"')
    return f'  {old} : {new},\n  "\n{re.sub(r"(?m)^(?=.)", "    ", text)}\n  "\n'
