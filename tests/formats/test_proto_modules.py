"""Modules through HloModuleProto: our own round trip, and XLA's reading of it where jaxlib is installed."""

import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError
from hlo_tools.formats import load_bytes, proto
from hlo_tools.formats.proto.attributes import codecs
from hlo_tools.formats.proto.schema import message_class
from hlo_tools.formats.proto.writer import module_message
from hlo_tools.ir.op import OPCODES
from tests.support import needs_xla

CALLEES = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT sum = f32[] add(a, b) }
less { c = f32[] parameter(0)  d = f32[] parameter(1)  ROOT lt = pred[] compare(c, d), direction=LT, type=TOTALORDER }
body { e = f32[4,4] parameter(0)  ROOT n = f32[4,4] negate(e) }
test { f = f32[4,4] parameter(0)  ROOT no = pred[] constant(false) }
"""
OPERANDS = "p = f32[4,4] parameter(0)  s = f32[] constant(-0.5)  i = s32[4,1] parameter(1)  t = token[] after-all()"
SHARDINGS = [
    "{replicated}",
    "{manual}",
    "{unknown shard_like 3}",
    '{maximal device=1 metadata={op_name="a"}}',
    '{replicated shard_as 1 metadata={{op_name="a"}, {op_name="b"}}}',
    "{devices=[2,2]0,2,1,3}",
    "{devices=[2,1,4]<=[4,2]T(1,0) last_tile_dim_replicate}",
    "{devices=[2,1,2,2]<=[8] last_tile_dims={manual, replicated}}",
    "{mesh['a'=2,'b'=4], [{'a'}, {'b':(2)2, ?}]}",
    "{mesh['a'=2], replicated}",
    "{mesh['a'=2], manual}",
    "{mesh['a'=2,'b'=2], unreduced}",
    "{maximal_mesh[device_id=5]}",
    "{mesh['a'=2,'b'=2], device_ids=(0,2,1,3), [{'a', 'b'}, {}]}",
    "{mesh['a'=2,'b'=2,'c'=2], device_ids=([4,2]T(1,0)), [{?}, {}], replicated={'a'}, unreduced={'b'}, manual={'c'}}",
]
INSTRUCTIONS = [
    *(f"f32[4,4] copy(p), sharding={sharding}" for sharding in SHARDINGS),
    "(f32[4,4], f32[]) tuple(p, s), sharding={{devices=[2,1]<=[2]}, {replicated}}",
    "f32[4,4]{0,1:T(8,128)(2,1)L(4)E(32)S(1)SC(0:1,2)(1:3)M(8)} copy(p)",
    "f32[<=4,?] parameter(2), parameter_replication={true}",
    "(b(f32[4]), opaque[]) parameter(2)",
    "s32[2,3]{0,1} constant({{1,2,3},{4,5,-6}})",
    "(s4[2], (bf16[], c64[1]), pred[2], f8e4m3fn[1], u64[]) constant(({-8,7}, (1.5, {(1,2)}), {1,0}, {448}, 7))",
    'f32[] negate(s), metadata={op_name="é" source_line=3 profile_type={1,2} metadata_payload="x"}, '
    'backend_config="\\377", frontend_attributes={a="b",c={"d":1}}, control-predecessors={t}',
    '(f32[], (f32[], f32[])) parameter(2), origin={({"a" {0}}, ({}, {"b"}))}, statistics={visualizing_index=1,a-1=4.5}',
    "f32[4,4] call(p), to_apply=body, origin={[synthetic_call]}",
    "f32[4,4] exponential(p), result_accuracy={tolerance={atol=1e-07,rtol=0.5,ulps=2}}",
    "f32[4,4] log(p), result_accuracy={mode=highest}",
    'f32[4,4] domain(p), domain={kind="sharding", entry={maximal device=1}, exit={replicated}}',
    "f32[16] reshape(p), inferred_dimension=0",
    "f32[4,4] iota(), iota_dimension=1",
    "f32[2,1] slice(p), slice={[0:4:2], [1:2]}",
    "f32[8,3] pad(p, s), padding=1_0_1x-1_0",
    "f32[4,4] dot(p, p), lhs_contracting_dims={1}, rhs_contracting_dims={0}, operand_precision={high,default}",
    "f32[4,4] dot(p, p), lhs_contracting_dims={0}, rhs_contracting_dims={1}, algorithm=dot_bf16_bf16_f32_x3",
    "f32[4,4] convolution(p, p), dim_labels=fb_io->bf, convolution_kind=dgrad, "
    "sparsity_config={rhs={sparsity=2x4 dimension=1 stride=1}}",
    "f32[3,4] reduce-window(p, s), window={size=2x1 stride=2x1 pad=0_1x0_0 lhs_dilate=2x1 rhs_dilate=3x1}, "
    "to_apply=add",
    "f32[4,4] select-and-scatter(p, p, s), window={size=1x1}, select=less, scatter=add",
    "f32[4,4] gather(p, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, "
    "slice_sizes={1,4}, indices_are_sorted=true",
    "f32[4,4] scatter(p, i, p), update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, "
    "index_vector_dim=1, unique_indices=true, to_apply=add",
    "f32[4,4] sort(p), dimensions={1}, is_stable=true, to_apply=less",
    "(f32[4,2], s32[4,2]) topk(p), k=2, largest=false",
    "f32[4,4] while(p), condition=test, body=body",
    "f32[4,4] fusion(p), kind=kOutput, calls=body, output_to_operand_aliasing={{}: (0, {})}",
    "f32[4,4] triangular-solve(p, p), lower=true, transpose_a=ADJOINT",
    "f32[4,4] cholesky(p)",
    "c64[4,3] fft(p), fft_type=RFFT, fft_length={4}",
    "f32[2] rng(s, s), distribution=rng_normal",
    'token[] outfeed(p, t), outfeed_config="a"',
    "(f32[4,4], u32[], token[]) send(p, t), channel_id=2, is_host_transfer=true",
    "(f32[4,4], f32[4,4], u32[]) copy-start(p), cross_program_prefetch_index=0",
    "f32[4,4] all-reduce(p), replica_groups={{0,2},{1,3}}, to_apply=add",
    "f32[8,4] all-gather(p), channel_id=1, replica_groups=[2,2]<=[2,2]T(1,0), dimensions={0}",
    "f32[4,4] all-to-all(p), replica_groups=mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b':(1)2}, dimensions={0}",
    "f32[4,4] collective-permute(p), source_target_pairs={{0,1},{1,0}}",
    'f32[] custom-call(), custom_call_target="x", operand_layout_constraints={}, api_version=API_VERSION_TYPED_FFI',
    'f32[] custom-call(p), custom_call_target="x", operand_layout_constraints={f32[4,4]{0,1}}, literal=s32[1]{0} {1}, '
    "schedule=SCHEDULE_LATEST, padding_type=PADDING_SAME",
    'f32[] custom-call(p), custom_call_target="x", called_computations={add, less}',
]
HEADER = """HloModule whole, is_scheduled=true, input_output_alias={ {0}: (0, {}, must-alias) },
  buffer_donor={ (1, {}) },
  entry_computation_layout={(f32[2,2]{0,1}, f32[2,2])->(f32[2,2]{0,1}, f32[2,2])},
  frontend_attributes={a="b"}
FileNames
1 "a.py"
FunctionNames
1 "f"
FileLocations
1 {file_name_id=1 function_name_id=1 line=3 end_line=4 column=5 end_column=6}
StackFrames
1 {file_location_id=1 parent_frame_id=1}
ENTRY main {
  y = f32[2,2] parameter(1)
  x = f32[2,2] parameter(0)
  second = f32[2,2] negate(y), metadata={op_name="neg" stack_frame_id=1}
  first = f32[2,2] abs(x)
  ROOT both = (f32[2,2], f32[2,2]) tuple(first, second)
}"""
RECOVERY = """HloModule m, origin_recovery_table={ {"a"} : {"b" {1}},
"ENTRY r { p = f32[2] parameter(0) ROOT n = f32[2] negate(p) }" {"c"} : {"d"} }
ENTRY e { q = f32[2] parameter(0) }"""


def module_with(instruction):
    return f"HloModule m\n{CALLEES}ENTRY main {{ {OPERANDS}\nROOT r = {instruction} }}"


TEXTS = [*map(module_with, INSTRUCTIONS), HEADER]
IDS = [*(instruction[:60] for instruction in INSTRUCTIONS), "header"]


def loaded(tmp_path, data):
    (tmp_path / "module").write_bytes(data)
    return hlo_tools.load(tmp_path / "module")


SPARSE = module_with("f32[4,4]{1,0:D(D,C+~)T(2,*)#(u32)*(u16)P(f32[16]{0})} copy(p)")  # which jaxlib refuses


@pytest.mark.parametrize("text", [*TEXTS, SPARSE], ids=[*IDS, "sparse"])
def test_round_trip(text):
    module = hlo_tools.parse(text)
    assert proto.read_binary(module.to_proto_bytes(), "m").module.to_text() == module.to_text()


@needs_xla
@pytest.mark.parametrize("text", [*TEXTS, RECOVERY], ids=[*IDS, "recovery"])
def test_xla_agrees(text):
    from jaxlib import _hlo as xla

    if " domain(" in text and not hasattr(xla.HloOpcode, "kDomain"):
        pytest.skip("this XLA has dropped the opcode domain")
    theirs = xla.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    expected = xla.HloModule.from_serialized_hlo_module_proto(theirs).to_string()
    read = proto.read_binary(theirs, "m").module
    assert xla.hlo_module_from_text(read.to_text()).to_string() == expected
    for module in (read, hlo_tools.parse(text)):
        assert xla.HloModule.from_serialized_hlo_module_proto(module.to_proto_bytes()).to_string() == expected


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("text", [False, True])
def test_each_form_is_told_by_content(tmp_path, wrapped, text):
    module = hlo_tools.parse(HEADER.replace("abs(x)", 'abs(x), backend_config="HloModule inner\\nENTRY e {"'))
    assert loaded(tmp_path, proto.module_bytes(module, wrapped=wrapped, text=text)).to_text() == module.to_text()


def test_text_that_starts_like_a_proto_is_text(tmp_path):
    assert loaded(tmp_path, b"\nhlo {\n name = f32[] parameter(0)\n}").entry.name == "hlo"


def test_counts_of_devices_are_kept(tmp_path):
    module = hlo_tools.parse("HloModule m, replica_count=2, num_partitions=3\nENTRY e { p = f32[] parameter(0) }")
    read = loaded(tmp_path, module.to_proto_bytes())
    assert (read.replica_count, read.num_partitions) == (2, 3)


def test_every_attribute_has_a_field():
    empty = message_class("HloInstructionProto")(shape={"element_type": "F32"})
    refused = set()
    for op_class in OPCODES.values():
        for name, codec in codecs(op_class).items():
            try:
                codec.read(empty)
            except ValueError:
                refused.add(name)
    assert refused == {"direction", "distribution", "iota_dimension", "kind", "transpose_a"}


def test_older_protos(tmp_path):
    text = """# Ids count across the module, layouts may be missing, and names may hold anything.
      name: "old module" entry_computation_id: 9 payloads: "config" from_the_future { x: 1 }
      computations { name: "main" id: 9 root_id: 8
        instructions { name: "1x" opcode: "parameter" id: 7 shape { element_type: F32 dimensions: [2, 3] } }
        instructions { name: "same" opcode: "equal-to" id: 8 operand_ids: [7, 7] backend_config_payload { id: 0 }
                       shape { element_type: PRED dimensions: [2, 3] } } }"""
    printed = loaded(tmp_path, text.encode()).to_text()
    assert "HloModule old_module" in printed
    assert '%same = pred[2,3]{1,0} compare(%_x, %_x), direction=EQ, backend_config="config"' in printed


def test_an_elided_constant_is_an_error():
    with pytest.raises(HloError, match=r"<text>:1:11: .*%c: the constant is elided"):
        hlo_tools.parse("ENTRY e { c = f32[20] constant({...}) }").to_proto_bytes()


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda entry: entry.instructions[-1].operand_ids.append(99), "%r in %main: its operand has the id 99"),
        (lambda entry: setattr(entry.instructions[-1], "opcode", "no pe"), "'no pe' is not an opcode"),
        (lambda entry: entry.instructions[-1].ClearField("called_computation_ids"), "needs body and condition"),
        (lambda entry: entry.instructions[1].literal.f32s.append(1), r"a literal of f32\[\] has 2 elements"),
        (lambda entry: entry.instructions[1].ClearField("literal"), "constant needs the attribute literal"),
        (lambda entry: entry.instructions[0].shape.dimensions.extend([1] * 63), "rank 65"),
        (lambda entry: setattr(entry, "root_id", 77), "root of %main"),
    ],
)
def test_faults_are_named(tmp_path, damage, problem):
    message = module_message(hlo_tools.parse(module_with("f32[4,4] while(p), condition=test, body=body")))
    damage(message.computations[-1])
    with pytest.raises(HloError, match=problem):
        loaded(tmp_path, message.SerializeToString())


def test_bad_text_has_a_place(tmp_path):
    with pytest.raises(HloError, match=r"module:2:5: error: not valid protobuf text"):
        loaded(tmp_path, b'name: "m"\nid: x')


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at = len(data) - 1 - int(rng.random() ** 2 * len(data))  # mostly near the end, where the root is
        data[at] = rng.choice([0, 1, 2, 127, data[at] ^ 1, data[at] ^ 8, rng.randrange(256)])
    return bytes(data)


def test_damaged_protos_give_only_hlo_errors(count=600):
    rng, outcomes = random.Random(0), set()
    protos = [hlo_tools.parse(text).to_proto_bytes() for text in [*TEXTS, RECOVERY]]
    for _ in range(count):
        try:
            module = proto.read_binary(damaged(rng, rng.choice(protos)), "m").module
            module.to_text()
            module.to_proto_bytes()
            hlo_tools.verify(module)
            outcomes.add("read")
        except HloError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_a_proto_of_another_kind_is_said_to_hold_no_module(tmp_path):
    (path := tmp_path / "compile_options.pb").write_bytes(b"\x1a\x04\x28\x01\x30\x01\x12\x00")
    with pytest.raises(HloError, match="holds no HLO module"):
        hlo_tools.load(path)


@pytest.mark.parametrize("depth", [120, 256])
def test_tuples_nested_past_what_protobuf_allows(depth):
    module = hlo_tools.parse(f"ENTRY e {{\n  x = {'(' * depth}f32[]{')' * depth} parameter(0)\n}}")
    with pytest.raises(HloError, match="nested too deeply"):
        module.to_proto_bytes()


FLAGGED = """HloModule m, allow_spmd_sharding_propagation_to_output={true,false}
ENTRY e { ROOT x = (f32[], f32[]) parameter(0) }"""


@pytest.mark.parametrize("text", [False, True])
def test_protos_keep_what_propagation_may_change(text):
    module, arguments = hlo_tools.parse(FLAGGED), [np.float32(1), np.float32(2)]
    for data in (
        proto.module_bytes(module, text=text),
        proto.snapshot_bytes(module, arguments, text=text),
        proto.unoptimized_snapshot_bytes(module, arguments, text=text),
    ):
        assert load_bytes(data, "m")[0].module.to_text() == module.to_text()
        if text:  # XLA refuses a field that it lacks, and passes over comments
            assert all(line.lstrip().startswith(b"#") for line in data.splitlines() if b"allow_spmd" in line)


@pytest.mark.parametrize(
    ("shape", "sharding", "printed"),
    [
        ("f32[4,4]", "{mesh['why?'=2,'b'=2], [{'why?'}, {'b', ?}]}", None),
        ("f32[4,4]", "{mesh['manual'=2,'x[0]'=2], [{'x[0]'}, {}], replicated={'manual'}}", None),
        ("f32[]", "{devices=[1]<=[1] last_tile_dim_replicate}", "{replicated}"),
    ],
)
def test_odd_shardings_come_back_from_a_proto(shape, sharding, printed):
    module = hlo_tools.parse(f"ENTRY e {{ ROOT x = {shape} parameter(0), sharding={sharding} }}")
    again = load_bytes(module.to_proto_bytes(), "m")[0].module
    assert again.entry.root.sharding.text == module.entry.root.sharding.text == (printed or sharding)
