"""The installed jaxlib's opcodes, attributes and proto fields against our tables. A failure names what we lack."""

import re
from functools import cache
from pathlib import Path

import pytest
from google.protobuf import any_pb2, descriptor_pool, duration_pb2, timestamp_pb2

from hlo_tools.formats.proto.schema import message_class
from hlo_tools.formats.proto.unknown_fields import DESCRIPTIVE, HARMLESS
from hlo_tools.formats.text.spellings import ALTERNATIVE_ATTRIBUTES, COMPRESSION, class_with
from hlo_tools.ir import types
from hlo_tools.ir.general_attributes import COMPUTATION_ATTRIBUTES, HEADER_ATTRIBUTES, INSTRUCTION_ATTRIBUTES
from hlo_tools.ir.op import OPCODES, fields_of
from tests.generators.instructions import random_instruction
from tests.support import needs_xla

pytestmark = needs_xla

# The enumerators that are not their opcodes without the dashes.
ABBREVIATED = {
    "kClz": "count-leading-zeros",
    "kCos": "cosine",
    "kExp": "exponential",
    "kExpm1": "exponential-minus-one",
    "kLog1p": "log-plus-one",
    "kOptimizationBarrier": "opt-barrier",
    "kPopulationCount": "popcnt",
    "kSin": "sine",
}

# Fields outside instructions that we skip, and why no result depends on them.
HARMLESS_IN_MODULES = {
    "cross_program_prefetches": "a hint to the memory planner of a TPU",
    "debug_attributes": "what XLA's debugger is to log",
    "device_type": "the device that it was compiled for",
    "is_dynamic": "the shapes say the same",
    "pjrt_id": "the number of the compilation",
    "profile_info": "measurements",
    "spmd_output_sharding": "what a per-device module was made from",
    "spmd_parameters_shardings": "what a per-device module was made from",
    "use_auto_spmd_partitioning": "it chooses among equivalent shardings",
}


def their_opcodes():
    from jaxlib import _hlo

    ours = {opcode.replace("-", ""): opcode for opcode in OPCODES}
    names = [name for name in dir(_hlo.HloOpcode) if re.match("k[A-Z]", name)]
    assert "kAdd" in names  # or jaxlib spells them in another way, and nothing would be checked
    return [ABBREVIATED.get(name) or ours.get(name[1:].lower(), name) for name in names]


def test_every_opcode_is_known():
    assert len(their_opcodes()) > 130
    assert [opcode for opcode in their_opcodes() if opcode not in OPCODES] == []


def allowed_instead_of_zzz(text):
    """XLA's parser lists the attributes that it would have taken."""
    from jaxlib import _hlo

    with pytest.raises(RuntimeError) as raised:
        _hlo.hlo_module_from_text(text)
    found = re.search(r'unexpected attribute "zzz"\. Allowed attributes: (.*)', str(raised.value))
    assert found, str(raised.value)
    return set(found[1].split(", "))


def text_with_zzz(opcode):
    for seed in range(20):
        for type in (types.F32, types.S32, types.U64, types.C64):
            if made := random_instruction(opcode, type, seed):
                for instr in (x for x in made[0].entry if x.op.opcode == opcode):
                    for callee in made[0].entry.callees():
                        callee.root.backend_config = "{}"  # so that an async-start is printed as such
                    instr.name = "chosen"
                    return re.sub(rf"(%chosen = .*? {opcode}\(.*?\))(?=,|\n)", r"\1, zzz=1", made[0].to_text())
    raise AssertionError(f"tests/generators makes no {opcode}")


def test_every_attribute_of_every_opcode_is_known():
    lacking = []
    for opcode in OPCODES.keys() & their_opcodes():
        op_class = OPCODES[opcode]
        ours = {*fields_of(class_with(op_class, COMPRESSION)), *ALTERNATIVE_ATTRIBUTES.get(op_class, ())}
        theirs = allowed_instead_of_zzz(text_with_zzz(opcode))
        lacking += [f"{opcode}: {name}" for name in theirs - ours - {*INSTRUCTION_ATTRIBUTES}]
    assert sorted(lacking) == []


def test_every_attribute_of_modules_and_computations_is_known():
    text = "HloModule m{}\nENTRY main {{ x = f32[] parameter(0) }}{}"
    assert allowed_instead_of_zzz(text.format(", zzz=1", "")) - {*HEADER_ATTRIBUTES} == set()
    assert allowed_instead_of_zzz(text.format("", ", zzz=1")) - {*COMPUTATION_ATTRIBUTES} == set()


@cache
def their_schema():
    """jaxlib has no .proto files, but its library embeds their descriptors."""
    import jaxlib

    (library,) = Path(jaxlib.__file__).parent.glob("libjax_common.*")
    data, pool = library.read_bytes(), descriptor_pool.DescriptorPool()
    for module in (any_pb2, duration_pb2, timestamp_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    for name in (b"xla/xla_data.proto", b"xla/service/metrics.proto", b"xla/service/hlo.proto"):
        start = data.index(b"\n" + bytes([len(name)]) + name + b"\x12")
        pool.AddSerializedFile(data[start : data.index(b"b\x06proto3", start) + len(b"b\x06proto3")])
    return pool


def is_repeated(field):
    """No spelling is in both the oldest protobuf and the newest."""
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED


def differences(theirs, ours, seen):
    if ours.name in DESCRIPTIVE or (theirs, ours) in seen:
        return
    seen.add((theirs, ours))
    for field in theirs.fields:
        own, path = ours.fields_by_number.get(field.number), f"{theirs.name}.{field.name}={field.number}"
        if own is None:
            is_harmless = ours.name == "HloModuleProto" and field.name in HARMLESS_IN_MODULES
            if not is_harmless and HARMLESS.get(ours.name, {}).get(field.number) != field.name:
                yield path
        elif (own.name, own.type, is_repeated(own)) != (field.name, field.type, is_repeated(field)):
            yield f"{path} differs from ours"
        elif field.enum_type:
            known = {(value.name, value.number) for value in own.enum_type.values}
            yield from (f"{path}: {x.name}" for x in field.enum_type.values if (x.name, x.number) not in known)
        elif field.message_type:
            yield from differences(field.message_type, own.message_type, seen)


def test_every_field_and_enumerator_of_a_module_is_known_or_harmless():
    theirs, seen = their_schema().FindMessageTypeByName("xla.HloModuleProto"), set()
    assert set(differences(theirs, message_class("HloModuleProto").DESCRIPTOR, seen)) == set()
    assert len(seen) > 50


def test_every_element_type_is_known():
    names = {value.name.lower() for value in their_schema().FindEnumTypeByName("xla.PrimitiveType").values}
    assert names - {*types.ELEMENT_TYPES} == {"primitive_type_invalid", "tuple", "token", "opaque_type", "buffer"}
