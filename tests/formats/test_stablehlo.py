"""StableHLO programs, read and then run or inspected."""

import math

import numpy as np
import pytest
from scipy import special

import hlo_tools
from hlo_tools.ir.sources import SourceLine, call_stack, metadata_of
from tests.support import needs_xla


def read(text):
    module = hlo_tools.parse(text)
    hlo_tools.verify(module)
    hlo_tools.verify(hlo_tools.parse(module.to_text()))
    return module


def run(text, *args):
    return hlo_tools.compile(read(text), "interpreter").run(list(args))


def main(arguments, result, body):
    """A function that returns %r."""
    return f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"


X = np.arange(6, dtype=np.float32).reshape(2, 3)
T = "tensor<2x3xf32>"


@pytest.mark.parametrize(
    ("value", "type", "expected"),
    [
        ("dense<[[1, -2], [255, 0x10]]>", "2x2xi8", [[1, -2], [-1, 16]]),
        ("dense<18446744073709551615>", "ui64", 2**64 - 1),
        ("dense<[0xFF800000, 1.5e+00]>", "2xf32", [-math.inf, 1.5]),
        ("dense<[0x7F80, 0.5]>", "2xbf16", [math.inf, 0.5]),
        ("dense<(1.0, -2.0)>", "2xcomplex<f32>", [1 - 2j, 1 - 2j]),
        ("dense<[-8, 7]>", "2xi4", [-8, 7]),
        ('dense<"0x0000803F00000040">', "2xf32", [1, 2]),
        ('dense<"0x0000803F">', "2xf32", [1, 1]),
        ('dense<"0x05">', "3xi1", [True, False, True]),
        ('dense<"0x010001">', "3xi1", [True, False, True]),
        ("dense<true>", "2xi1", [True, True]),
        ("dense<>", "0xf64", []),
        ("dense_resource<blob>", "2xi16", [1, 2]),
    ],
)
def test_constants(value, type, expected):
    text = main("", f"tensor<{type}>", f"%r = stablehlo.constant {value} : tensor<{type}>")
    resources = '{-# dialect_resources: { builtin: { blob: "0x0400000001000200" } } #-}'
    assert run(text + resources)[0].tolist() == expected


def test_an_elided_constant_stays_unknown():
    module = read(main("", T, f"%r = stablehlo.constant dense_resource<__elided__> : {T}"))
    assert not module.entry.root.op.literal.is_known


@pytest.mark.parametrize(
    ("result", "body", "expected"),
    [
        ("2x2", f"stablehlo.slice %x [0:2, 0:3:2] : ({T})", X[:, ::2]),
        ("3x1x2", f"stablehlo.broadcast_in_dim %x, dims = [2, 0] : ({T})", X.T[:, None]),
        ("2x2x3", f"stablehlo.broadcast %x, sizes = [2] : ({T})", [X, X]),
        ("3x2", f'"stablehlo.transpose"(%x) {{permutation = dense<[1, 0]> : tensor<2xi64>}} : ({T})', X.T),
        ("3x2", f'"stablehlo.transpose"(%x) <{{permutation = array<i64: 1, 0>}}> : ({T})', X.T),
        ("2x2", f"stablehlo.dot_general %x, %x, contracting_dims = [1] x [1] : ({T}, {T})", X @ X.T),
        ("3x3", f'stablehlo.einsum %x, %x, config = "ab,ac->cb" : ({T}, {T})', X.T @ X),
        ("3", f'stablehlo.unary_einsum %x, config = "ab->b" : ({T})', X.sum(0)),
        (
            "2",
            f"stablehlo.reduce(%x init: %z) applies stablehlo.add across dimensions = [1] : ({T}, tensor<f32>)",
            X.sum(1),
        ),
        (
            "2x2",
            f"stablehlo.convolution(%x, %x) dim_numbers = [b, f]x[o, i]->[b, f], window = {{}} : ({T}, {T})",
            X @ X.T,
        ),
        ("2x3", f"chlo.broadcast_add %x, %z : ({T}, tensor<f32>)", X),
        ("3x2", f"stablehlo.dynamic_reshape %x, %s : ({T}, tensor<2xi32>)", X.reshape(3, 2)),
        (
            "2x2",
            f'"stablehlo.torch_index_select"(%x, %i) {{dim = 1, batch_dims = 0}} : ({T}, tensor<2xi32>)',
            X[:, [1, 1]],
        ),
        (
            "1x1",
            f"stablehlo.real_dynamic_slice %x, %i, %s, %i : ({T}, tensor<2xi32>, tensor<2xi32>, tensor<2xi32>)",
            X[1:, 1:2],
        ),
    ],
)
def test_operations(result, body, expected):
    result = f"tensor<{result}xf32>"
    constants = """
        %z = stablehlo.constant dense<0.0> : tensor<f32>
        %i = stablehlo.constant dense<1> : tensor<2xi32>
        %s = stablehlo.constant dense<2> : tensor<2xi32>"""
    np.testing.assert_array_equal(
        run(main(f"%x: {T}", result, f"{constants}\n%r = {body} -> {result}"), X)[0], expected
    )


def test_regions_capture_values_at_any_depth():
    body = f"""
        %zero = stablehlo.constant dense<0> : tensor<i32>
        %one = stablehlo.constant dense<1> : tensor<i32>
        %i, %r = stablehlo.while(%k = %zero, %sum = %x) : tensor<i32>, {T}
        cond {{
          %more = stablehlo.compare LT, %k, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
          stablehlo.return %more : tensor<i1>
        }} do {{
          %next = stablehlo.add %k, %one : tensor<i32>
          %new = "stablehlo.case"(%k) ({{
            stablehlo.return %sum : {T}
          }}, {{
            %0 = stablehlo.add %sum, %x : {T}
            stablehlo.return %0 : {T}
          }}) : (tensor<i32>) -> {T}
          stablehlo.return %next, %new : tensor<i32>, {T}
        }}"""
    np.testing.assert_array_equal(run(main(f"%x: {T}, %n: tensor<i32>", T, body), X, np.array(3, np.int32))[0], 3 * X)


def test_a_reducer_may_be_wider_than_its_operands():
    body = """
        %z = stablehlo.constant dense<0> : tensor<i8>
        %r = stablehlo.reduce(%x init: %z) across dimensions = [0] : (tensor<2xi8>, tensor<i8>) -> tensor<i32>
        reducer(%a: tensor<i32>, %b: tensor<i32>) {
          %c = stablehlo.add %a, %b : tensor<i32>
          stablehlo.return %c : tensor<i32>
        }"""
    assert run(main("%x: tensor<2xi8>", "tensor<i32>", body), np.array([100, 100], np.int8))[0] == 200


def test_quantized_arithmetic_rounds_and_saturates():
    q = "tensor<2x3x!quant.uniform<i8<-8:7>:f32:0, {0.5:-3, 2.0}>>"
    body = f"""
        %q = stablehlo.uniform_quantize %x : ({T}) -> {q}
        %s = stablehlo.multiply %q, %q : {q}
        %r = stablehlo.uniform_dequantize %s : ({q}) -> {T}"""
    assert run(main(f"%x: {T}", T, body), X)[0].tolist() == [[0, 1, 4], [14, 14, 14]]


def test_bounded_dimensions():
    bounded = "tensor<2x?xf32, #stablehlo.bounds<?, 3>>"
    body = f"%r = stablehlo.set_dimension_size %x, %n, dim = 1 : ({T}, tensor<i32>) -> {bounded}"
    assert str(read(main(f"%x: {T}, %n: tensor<i32>", bounded, body)).entry.root.shape) == "f32[2,<=3]"


def test_transfers_and_feeds():
    token, channel = "!stablehlo.token", "{channel_handle = #stablehlo.channel_handle<handle = 2, type = 1>}"
    body = f"""
        %t = stablehlo.after_all : {token}
        %in:2 = "stablehlo.infeed"(%t) : ({token}) -> ({T}, {token})
        %u = "stablehlo.send"(%in#0, %in#1) {channel} : ({T}, {token}) -> {token}
        %got:2 = "stablehlo.recv"(%u) {channel} : ({token}) -> ({T}, {token})
        %r = "stablehlo.outfeed"(%got#0, %got#1) : ({T}, {token}) -> {token}"""
    opcodes = [instr.op.opcode for instr in read(main("", token, body)).entry if "tuple" not in instr.op.opcode]
    assert opcodes == ["after-all", "infeed", "send", "send-done", "recv", "recv-done", "outfeed"]


def test_a_custom_call_keeps_its_layouts_and_configuration():
    layouts = "[dense<[0, 1]> : tensor<2xindex>]"
    body = f"""%r = stablehlo.custom_call @target(%x) {{mhlo.backend_config = {{uplo = 76 : ui8}},
        operand_layouts = {layouts}, result_layouts = {layouts},
        output_operand_aliases = [#stablehlo.output_operand_alias<operand_index = 0>]}} : ({T}) -> {T}"""
    assert (
        '= f32[2,3]{0,1} custom-call(%x), custom_call_target="target", operand_layout_constraints={f32[2,3]{0,1}}, '
        "output_to_operand_aliasing={{}: (0, {})}, api_version=API_VERSION_TYPED_FFI, backend_config={uplo = 76 : ui8}"
    ) in read(main(f"%x: {T}", T, body)).to_text()


def on_mesh(function):
    return f'module @m attributes {{mhlo.num_partitions = 8 : i32}} {{ sdy.mesh @mesh = <["a"=2, "b"=4]> {function} }}'


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("@mesh, [{}, {?}]", "{replicated}"),
        ('@mesh, [{"b"}, {"a"}p1]', "{devices=[4,2]<=[2,4]T(1,0)}"),
        ('@mesh, [{"a", ?}, {}], replicated={"b"}', "{devices=[2,1,4]<=[8] last_tile_dim_replicate}"),
        ('@mesh, [{"b":(2)2}, {}]', "{devices=[2,1,4]<=[4,2]T(1,0) last_tile_dim_replicate}"),
        ('mesh<["c"=8], device_ids=[7,6,5,4,3,2,1,0]>, [{}, {"c"}]', "{devices=[1,8]7,6,5,4,3,2,1,0}"),
        ("mesh<[], device_ids=[3]>, []", "{maximal device=3}"),
    ],
)
def test_shardy_shardings(written, expected):
    module = read(on_mesh(main(f"%r: {T} {{sdy.sharding = #sdy.sharding<{written}>}}", T, "")))
    assert (module.num_partitions, str(module.entry.root.sharding)) == (8, expected)


@pytest.mark.parametrize("written", ["{devices=[2,1]1,0}", r"\08\03\1A\02\02\01\22\02\01\00"])
def test_gspmd_shardings(written):
    module = read(main(f'%r: {T} {{mhlo.sharding = "{written}"}}', T, ""))
    assert str(module.entry.root.sharding) == "{devices=[2,1]1,0}"


def test_a_float_attribute_may_be_given_by_its_bits():
    body = f'%r = "chlo.constant_like"(%x) {{value = 0x7F800000 : f32}} : ({T}) -> {T}'
    assert np.isposinf(run(main(f"%x: {T}", T, body), X)[0]).all()


def test_a_manual_computation_works_on_shards():
    split, shard = '[<@mesh, [{"a"}, {}]>]', "tensor<1x3xf32>"
    body = f"""%r = sdy.manual_computation(%x) in_shardings={split} out_shardings={split} manual_axes={{"a"}}
        (%y: {shard}) {{ sdy.return %y : {shard} }} : ({T}) -> {T}"""
    _, _, entering, call, _, leaving = read(on_mesh(main(f"%x: {T}", T, body))).entry
    assert (entering.op.custom_call_target, leaving.op.custom_call_target) == (
        "SPMDFullToShardShape",
        "SPMDShardToFullShape",
    )
    assert str(entering.sharding) == "{devices=[1,1,2,4]<=[8] last_tile_dims={manual, replicated}}"
    assert str(call.shape) == "f32[1,3]"


def test_donation_and_layouts():
    arguments = f'%r: {T} {{tf.aliasing_output = 0 : i32}}, %y: {T} {{jax.buffer_donor, mhlo.layout_mode = "{{0,1}}"}}'
    header = read(main(arguments, T, "")).to_text().partition("\n")[0]
    assert "input_output_alias={ {}: (0, {}, may-alias) }, buffer_donor={ (1, {}) }" in header
    assert "(f32[2,3]{1,0}, f32[2,3]{0,1})->" in header


def test_locations_become_stack_frames():
    aliases = """
        #loc1 = loc("model.py":7:4 to :20)
        #loc2 = loc("layer"(#loc1))
        #loc3 = loc("jit(f)/neg"(callsite(#loc2 at "train"("caf\\C3\\A9.py":30:2))))"""
    module = read(main(f"%x: {T}", T, f"%r = stablehlo.negate %x : {T} loc(#loc3)") + aliases)
    assert metadata_of(module.entry.root)["op_name"] == "jit(f)/neg"
    stack = [SourceLine("model.py", 7, "layer"), SourceLine("café.py", 30, "train")]
    assert call_stack(module, module.entry.root) == stack


@pytest.mark.parametrize(("type", "dtype"), [("f32", np.float32), ("f64", np.float64)])
@pytest.mark.parametrize(
    ("name", "reference", "arguments"),
    [
        ("erfc", special.erfc, [np.linspace(-5, 6, 101)]),
        ("erf_inv", special.erfinv, [[*np.linspace(-1, 1, 101), 1 - 1e-7, 2]]),
        ("lgamma", special.gammaln, [[*np.geomspace(1e-9, 1e9, 100), 0, 1, 2, -3, -0.3, -7.6, np.inf]]),
        ("digamma", special.digamma, [[*np.geomspace(2, 1e9, 50), 1e-9, 0.7, -0.2, -9.3, -2]]),
        ("bessel_i1e", special.i1e, [[*np.linspace(-30, 30, 101), np.inf]]),
        ("zeta", special.zeta, [np.linspace(1, 20, 50), np.geomspace(40, 0.1, 50)]),
        ("polygamma", special.polygamma, [[0, 1, 2, 3], [3.5, 0.2, 7, 2]]),
    ],
)
def test_special_functions(name, reference, arguments, type, dtype):
    arguments = [np.array(values, dtype) for values in arguments]
    tensor, names = f"tensor<{arguments[0].size}x{type}>", [f"%x{n}" for n in range(len(arguments))]
    body = f"%r = chlo.{name} {', '.join(names)} : {tensor} -> {tensor}"
    (found,) = run(main(", ".join(f"{x}: {tensor}" for x in names), tensor, body), *arguments)
    expected = reference(*(values.astype(float) for values in arguments))
    np.testing.assert_allclose(found, expected, rtol=32 * np.finfo(dtype).eps)


def test_next_after():
    values = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45], np.float32)
    x, y, t = np.repeat(values, 8), np.tile(values, 8), "tensor<64xf32>"
    (found,) = run(main(f"%x: {t}, %y: {t}", t, f"%r = chlo.next_after %x, %y : {t}, {t} -> {t}"), x, y)
    np.testing.assert_array_equal(found, np.nextafter(x, y))


@needs_xla
def test_what_jax_writes_as_text_and_as_bytecode(tmp_path):
    import jax

    function = jax.jit(lambda x: jax.lax.top_k(jax.lax.fori_loop(0, 2, lambda _, y: y * x, x), 2)[0])
    lowered = function.lower(X)
    generic = lowered.compiler_ir().operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    for content in lowered.as_text().encode(), generic.encode(), jax.export.export(function)(X).mlir_module_serialized:
        (tmp_path / "program").write_bytes(content)
        found = hlo_tools.compile(hlo_tools.load(tmp_path / "program"), "interpreter").run([X])
        np.testing.assert_array_equal(found[0], X[:, :0:-1] ** 3)
