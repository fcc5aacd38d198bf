"""Writing StableHLO. Our reader must get the same results from it, and jaxlib, if installed, must accept it."""

import functools
import random
import time

import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.reproducer import write_reproducer
from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer import NO_COUNTERPART, RULES
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sources import call_stack, metadata_of
from hlo_tools.ir.types import ELEMENT_TYPES, F32, PRED
from hlo_tools.options import Options
from hlo_tools.passes.stablehlo.export import stablehlo_text
from tests.commands import invoke
from tests.generators.annotated import annotated_module
from tests.generators.instructions import random_instruction
from tests.generators.programs import assert_same, random_arguments, random_module
from tests.support import HAS_XLA, TESTDATA, needs_xla, uses_xla_if_there

pytestmark = uses_xla_if_there

TYPES = [type for type in ELEMENT_TYPES.values() if type.bits > 1]
SUM = "sum { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b) }\n"
NEED_A_PEER = ("infeed", "outfeed", "recv", "recv-done")
# jaxlib 0.10.2 has none of these.
NEWER = ("stablehlo.exp2", "stablehlo.log2", "stablehlo.fma", "collective_reduce", "WEAKORDER", "has_dynamic_root")
NEWER += ("f8E5M3FNU", "block_scaling_config", "sparsity_config")


@functools.cache
def mlir_context():
    from jax.interpreters import mlir

    return mlir.make_ir_context()


def printed_by_jaxlib(text):
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    if not hasattr(stablehlo, "FmaOp") and any(word in text for word in NEWER):
        return text
    return ir.Module.parse(text, mlir_context()).operation.get_asm(enable_debug_info=True)


def written(module, remarks=None):
    module = hlo_tools.parse(module) if isinstance(module, str) else module
    text = stablehlo_text(module, Options(), ([] if remarks is None else remarks).append)
    if HAS_XLA:
        printed_by_jaxlib(text)
    return text


def interpreted(module, arguments):
    return hlo_tools.compile(module, platform="interpreter").run(arguments)


def only(module, op_class):
    (instr,) = (x for x in module.instructions() if isinstance(x.op, op_class))
    return instr


def test_every_opcode_is_written_or_has_a_reason():
    assert [name for name, cls in OPCODES.items() if (cls in RULES) == (cls in NO_COUNTERPART)] == []


@pytest.mark.parametrize("opcode", sorted(OPCODES))
def test_a_random_instruction_keeps_its_bits(opcode):
    rng = random.Random(opcode)
    made = (random_instruction(opcode, type, 0) for type in rng.sample(TYPES, len(TYPES)))
    module, arguments = next(
        each for each in made if each and all(x.type.bits > 1 for y in each[0].instructions() for x in y.shape.arrays())
    )
    read_back = hlo_tools.parse(written(module))
    if opcode in NEED_A_PEER:
        assert opcode in {x.opcode for x in read_back.instructions()}
        return
    actual, expected = interpreted(read_back, arguments), interpreted(module, arguments)
    assert [(x.dtype, x.shape, x.tobytes()) for x in actual] == [(x.dtype, x.shape, x.tobytes()) for x in expected]


@pytest.mark.parametrize("make", [random_module, annotated_module])
@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_keeps_its_results(make, seed):
    module = make(seed)
    before, arguments = module.to_text(), random_arguments(module, seed)
    assert_same(interpreted(hlo_tools.parse(written(module)), arguments), interpreted(module, arguments))
    assert module.to_text() == before


@pytest.mark.parametrize("type", TYPES, ids=str)
def test_constants_keep_their_bits(type):
    rng, part, b = np.random.default_rng(0), type.real, Builder(Computation("main"))
    bits = 1 if type is PRED else part.bits
    patterns = rng.integers(0, 1 << bits, 512, f"u{part.itemsize}")
    if part.is_float:  # -0, a NaN with a payload, a signalling NaN, the least subnormal
        top = (1 << (bits - 1)) - 1
        patterns[:4] = top + 1, top, top & ~((1 << part.format.mantissa_bits) - 1) | 1, 1
    literals = [
        Literal(shape, patterns.tobytes()[: shape.nbytes])
        for shape in (ArrayShape(type, dims) for dims in ([], [0, 2], [1], [10, 10], [2, 128]))
    ]
    text = written(Module("m", b.finish(b.tuple_of([b.literal(x) for x in literals]))))
    assert ('dense<"0x' in text) == (type is not PRED)
    for form in [text, printed_by_jaxlib(text)] if HAS_XLA else [text]:
        assert [x.op.literal for x in hlo_tools.parse(form).entry.root.operands] == literals


def test_the_text_is_as_jax_writes_it():
    text = written(f"""HloModule example
        {SUM}
        ENTRY e {{
          x = f32[2,3] parameter(0)
          tenth = f32[] constant(0.1)
          rows = f32[2] reduce(x, tenth), dimensions={{1}}, to_apply=sum
          ROOT y = f32[2] erf(rows), metadata={{op_name="gelu" source_file="model.py" source_line=7}}
        }}""")
    assert text.splitlines() == [
        "module @example attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {",
        "  func.func public @main(%x: tensor<2x3xf32>) -> tensor<2xf32> {",
        "    %tenth = stablehlo.constant dense<0.1> : tensor<f32>",
        "    %rows = stablehlo.reduce(%x init: %tenth) applies stablehlo.add across dimensions = [1] "
        ": (tensor<2x3xf32>, tensor<f32>) -> tensor<2xf32>",
        "    %y = chlo.erf %rows : tensor<2xf32> -> tensor<2xf32> loc(#loc2)",
        "    return %y : tensor<2xf32>",
        "  }",
        "}",
        '#loc1 = loc("model.py":7:0)',
        '#loc2 = loc("gelu"(#loc1))',
    ]


def test_the_signature_is_flattened_with_its_aliases_layouts_and_shardings():
    module = hlo_tools.parse(
        written("""HloModule m, input_output_alias={ {1,0}: (0, {1}, may-alias) }, buffer_donor={ (1, {}) },
          entry_computation_layout={((f32[2,3]{0,1}, f32[4]), s32[])->(s32[], (f32[4], f32[2,3]{0,1}))}
        ENTRY e {
          p = (f32[2,3], f32[4]) parameter(0), sharding={{replicated}, {devices=[2]1,0}}
          n = s32[] parameter(1)
          a = f32[2,3] get-tuple-element(p), index=0
          b = f32[4] get-tuple-element(p), index=1
          t = (f32[4], f32[2,3]) tuple(b, a)
          ROOT r = (s32[], (f32[4], f32[2,3])) tuple(n, t), sharding={{replicated}, {devices=[2]0,1}, {replicated}}
        }""")
    )
    header = module.to_text().splitlines()[0]
    assert "input_output_alias={ {1}: (1, {}, may-alias) }, buffer_donor={ (2, {}) }" in header
    assert "{(f32[2,3]{0,1}, f32[4]{0}, s32[])->(s32[], f32[4]{0}, f32[2,3]{0,1})}" in header
    assert str(module.entry.parameters[1].sharding) == "{devices=[2]1,0}"
    assert str(module.entry.root.sharding) == "{{replicated}, {devices=[2]0,1}, {replicated}}"


def test_a_copy_keeps_its_sharding():
    text = written("x = f32[4] parameter(0)\n c = f32[4] copy(x), sharding={devices=[2]0,1}\n ROOT n = negate(c)")
    assert str(hlo_tools.parse(text).entry.root.operands[0].sharding) == "{devices=[2]0,1}"


@pytest.mark.parametrize("name", ["partly_manual_shardy", "tensor_parallel_step_shardy"])
def test_a_sharded_module_keeps_its_results(name):
    module = hlo_tools.load(TESTDATA / "sharded" / f"{name}.hlo")
    read_back, arguments = hlo_tools.parse(written(module)), random_arguments(module, 1)
    assert read_back.num_partitions == module.num_partitions > 1
    assert read_back.frontend_attributes == module.frontend_attributes
    assert_same(interpreted(read_back, arguments), interpreted(module, arguments))


def test_devices_exchange_the_same_values():
    module = hlo_tools.parse(
        f"""HloModule m, num_partitions=3
        {SUM}
        ENTRY e {{
          x = f32[3] parameter(0)
          y = f32[3] negate(x)
          t = token[] after-all()
          r = (f32[3], u32[], token[]) recv(t), channel_id=7, frontend_attributes={{RING}}
          s = (f32[3], u32[], token[]) send(x, t), channel_id=7, frontend_attributes={{RING}}
          got = (f32[3], token[]) recv-done(r), channel_id=7
          sent = token[] send-done(s), channel_id=7
          uneven = f32[3] all-reduce(x), channel_id=1, replica_groups={{{{0}},{{1,2}}}}, use_global_device_ids=true,
            to_apply=sum
          pieces = (f32[3], f32[3], f32[3]) all-to-all(x, y, uneven), channel_id=2, replica_groups={{}}
          two = (f32[1], f32[1]) reduce-scatter(x, y), channel_id=3, replica_groups={{{{0,1,2}}}}, dimensions={{0}},
            use_global_device_ids=true, to_apply=sum
          moved = f32[3] collective-permute(x), channel_id=0, source_target_pairs={{{{0,2}},{{2,1}}}}
          ROOT all = tuple(got, pieces, two, moved)
        }}""".replace("RING", "_xla_send_recv_source_target_pairs={{0,1},{1,2},{2,0}}")
    )
    arguments = [[np.float32([1, 2, 3]) * 10**device] for device in range(3)]
    actual, expected = (
        hlo_tools.compile(x, platform="interpreter", partitioned=True).run_devices(arguments)
        for x in (hlo_tools.parse(written(module)), module)
    )
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("op_class", "line"),
    [
        (ops.Exponential, "exponential(x), result_accuracy={tolerance={atol=1e-05,rtol=0.5,ulps=2}}"),
        (ops.Tanh, "tanh(x), result_accuracy={mode=highest}"),
        (ops.Dot, "dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}, operand_precision={high,highest}"),
        (ops.Dot, "dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}, algorithm=dot_tf32_tf32_f32_x3"),
        (ops.Dot, "dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}, algorithm=dot_any_f8_any_f8_f32"),
        (ops.Negate, r'negate(x), frontend_attributes={a="say \"\\\n\303\251",b={"json": 1}}'),
        (
            ops.CustomCall,
            'custom-call(x), custom_call_target="a \\"b\\"", operand_layout_constraints={f32[2,2]{0,1}}, '
            "custom_call_has_side_effect=true, output_to_operand_aliasing={{}: (0, {})}, "
            'api_version=API_VERSION_TYPED_FFI, backend_config={n = 2 : i32, s = "}"}',
        ),
        (ops.CustomCall, r'custom-call(x), custom_call_target="f", backend_config="\377\000\"} // %"'),
    ],
)
def test_attributes_come_back(op_class, line):
    module = hlo_tools.parse(f"x = f32[2,2] parameter(0)\n ROOT y = f32[2,2] {line}")
    first, second = only(module, op_class), only(hlo_tools.parse(written(module)), op_class)
    assert (first.op, first.frontend_attributes, first.backend_config) == (
        second.op,
        second.frontend_attributes,
        second.backend_config,
    )


def test_a_custom_call_keeps_its_tuples():
    module = hlo_tools.parse("""x = (f32[2], (s32[])) parameter(0)
        ROOT y = ((f32[2]), token[]) custom-call(x), custom_call_target="f" """)
    call = only(hlo_tools.parse(written(module)), ops.CustomCall)
    assert (call.shape, call.operands[0].shape) == (module.entry.root.shape, module.entry.parameters[0].shape)


def test_a_composite_comes_back():
    described = 'composite.attributes={n = 1 : i32},composite.name="my.sum",composite.version="2"'
    text = written(f"""HloModule m\n{SUM} ENTRY e {{ x = f32[] parameter(0)
        ROOT y = f32[] call(x, x), to_apply=sum, is_composite=true, frontend_attributes={{{described}}} }}""")
    call = only(hlo_tools.parse(text), ops.Call)
    assert (call.op.is_composite, call.frontend_attributes) == (True, described)


def test_names_and_call_stacks_come_back():
    def sources(module):
        dots = [x for x in module.instructions() if isinstance(x.op, ops.Dot)]
        return sorted((metadata_of(x)["op_name"], call_stack(module, x)) for x in dots)

    module = hlo_tools.load(TESTDATA / "transformer_block.hlo")
    assert sources(hlo_tools.parse(written(module))) == sources(module)
    assert max(len(stack) for _, stack in sources(module)) > 1


def test_names_that_collide_in_mlir_stay_apart():
    module = hlo_tools.parse("""HloModule a-b
        main { p = s32[] parameter(0)\n ROOT n = negate(p) }
        ENTRY e { a-b = s32[] parameter(0)\n a_b = call(a-b), to_apply=main\n ROOT a_b_1 = subtract(a-b, a_b) }""")
    assert interpreted(hlo_tools.parse(written(module)), [np.int32(4)]) == [8]


@pytest.mark.parametrize(
    "line",
    [
        "f32[<=4,<=3,2] broadcast(x), dimensions={0,1}",
        "f32[<=4,1,<=3] reshape(x)",
        "(f32[<=4,1], s32[<=4,1]) topk(x), k=1, largest=false",
        "f32[<=3,<=4] transpose(x), dimensions={1,0}",
    ],
)
def test_dynamic_sizes_are_kept(line):
    module = hlo_tools.parse(f"x = f32[<=4,<=3] parameter(0)\n ROOT y = {line}")
    read_back, arguments = hlo_tools.parse(written(module)), [np.float32([[3, 1], [2, 5], [0, 4]])]
    assert read_back.entry.signature == module.entry.signature
    assert_same(interpreted(read_back, arguments), interpreted(module, arguments))


def test_mixed_precision_gets_its_converts():
    module = hlo_tools.parse("""x = bf16[1,2] parameter(0)\n k = f32[2,2] parameter(1)
        c = f32[1,2] convolution(x, k), dim_labels=bf_io->bf\n ROOT y = f32[1,2] add(x, c)""")
    arguments = random_arguments(module, 1)
    assert_same(interpreted(hlo_tools.parse(written(module)), arguments), interpreted(module, arguments))


def test_an_elided_constant_stays_unknown():
    assert not hlo_tools.parse(written("ROOT c = f32[20] constant({...})")).entry.root.op.literal.is_known


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("f32[2] frobnicate(x)", "the opcode is unknown"),
        ("f32[2] negate(x), saturating=true", "the attribute 'saturating' is unknown"),
        ("f32[2] parameter(2), pinned=true", "the attribute 'pinned' is unknown"),
        ("f32[2] sine(x), result_accuracy={mode=lowest}", "lowest"),
        ("s1[2] convert(x)", "no type like s1"),
        ('opaque[] custom-call(x), custom_call_target="f"', "no type like opaque"),
        ('f32[2] custom-call(x), custom_call_target="f", window={size=2}', "no window"),
        ("f16[2] stochastic-convert(x, u)", "no stochastic rounding"),
        ("f32[?,2] broadcast(x), dimensions={1}", "one dynamic size"),
        ("f32[] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}, algorithm=dot_new", "dot_new"),
        ('f32[2] custom-call(x), custom_call_target="f", API, backend_config="{} : () -> () // }"', "not a dictionary"),
        ('f32[2] custom-call(x), custom_call_target="f", API, backend_config="{a = 1 // }"', "not a dictionary"),
    ],
)
def test_what_has_no_form_is_named(line, reason):
    line = line.replace("API", "api_version=API_VERSION_TYPED_FFI")
    with pytest.raises(UnsupportedError, match=rf"(?s):3:.*%culprit as StableHLO: .*{reason}"):
        written(f"x = f32[2] parameter(0)\n u = u32[2] parameter(1)\n ROOT culprit = {line}")


def test_deep_and_shared_regions_stay_linear():
    """Each level branches twice to the one below, so inlining them all would double the text each time."""
    scalar, callee = ArrayShape(F32), None
    for level in range(1100):
        b = Builder(Computation(f"level{level}"))
        x = b.parameter(scalar)
        branches = (callee,) * (1 + (level < 60))
        index = b.constant(ELEMENT_TYPES["s32"], 0)
        callee = b.finish(b.emit(ops.Conditional(branches), index, *[x] * len(branches)) if callee else x)
    assert len(written(Module("deep", callee))) < 1100 * 1000


def test_time_is_linear_in_long_chains_and_wide_tuples():
    def seconds(count):
        b = Builder(Computation("main"))
        values = [b.parameter(ArrayShape(F32))]
        for _ in range(count):
            values.append(b.emit(ops.Negate(), values[-1]))
        wide = b.tuple_of(values)
        module = Module("long", b.finish(b.tuple_of([b.element(wide, n) for n in range(count)])))
        start = time.process_time()
        stablehlo_text(module, Options(), print)
        return time.process_time() - start

    assert seconds(2000) < 30 * seconds(200)


def test_the_commands_write_it(tmp_path):
    path = str(TESTDATA / "softmax_bf16.hlo")
    plain = invoke(["hlo-opt", "--output_format=stablehlo", path])
    assert plain.stdout.startswith("module @") and "loc(" in plain.stdout and not plain.stderr
    assert "loc(" not in invoke(["hlo-opt", "--output_format=stablehlo", "--xla_dump_disable_metadata", path]).stdout
    compiled = invoke(["hlo-opt", "--platform=cpu", "--stage=hlo-backend", "--output_format=stablehlo", path])
    assert "rewritten with the same values: fusion" in compiled.stderr and "left out: the schedule" in compiled.stderr
    invoke(["run-hlo-module", "--platform=interpreter", "-"], compiled.stdout)
    source = "x = f32[2] parameter(0)\n y = f32[2] sine(x)\n ROOT z = f32[2] cosine(y)"
    isolated = invoke(["isolate-hlo", "--instruction_name=y", "--output_format=stablehlo", "-"], source).stdout
    assert "stablehlo.sine" in isolated and "cosine" not in isolated
    refused = invoke(
        ["hlo-opt", "--output_format=stablehlo", "-o", str(tmp_path / "x")], "ROOT x = u1[] parameter(0)", 2
    )
    assert "parameter %x" in refused.stderr and not list(tmp_path.iterdir())


def test_several_modules_are_written_apart():
    source = "\n// -----\n".join(f'ROOT c = s32[] constant(1), metadata={{op_name="{name}"}}' for name in "ab")
    text = invoke(["hlo-opt", "--split-input-file", "--output_format=stablehlo", "-"], source).stdout
    assert [metadata_of(hlo_tools.parse(part).entry.root)["op_name"] for part in text.split("// -----")] == ["a", "b"]
    assert invoke(["hlo-opt", "-"], text).stdout.count("HloModule") == 2


def test_a_reproducer_is_stablehlo_if_it_can_be(tmp_path):
    remarks = []
    cases = [Case(hlo_tools.parse(f"ROOT c = {type}[] constant(1)"), ()) for type in ("s32", "u1")]
    files = [write_reproducer(x, tmp_path, ["true"], output_format="stablehlo", warn=remarks.append) for x in cases]
    assert [x.module.suffix for x in files] == [".mlir", ".hlo"] and "no type like u1" in remarks[0]
    assert interpreted(hlo_tools.load(files[0].module), []) == [1]


@needs_xla
def test_jaxlib_gives_the_results():
    from tools.check_stablehlo import run_with_jaxlib

    module = hlo_tools.load(TESTDATA / "greedy_decode.hlo")
    arguments = random_arguments(module, 1)
    for actual, expected in zip(
        run_with_jaxlib(written(module), arguments), interpreted(module, arguments), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
