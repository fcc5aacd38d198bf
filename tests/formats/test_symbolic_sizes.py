"""Programs with symbolic sizes, as text and as `jax.export` serializes them."""

import json
import random
import re
import struct

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError
from hlo_tools.formats.stablehlo import bytecode
from hlo_tools.formats.stablehlo.dimensions import size_of
from tests.commands import invoke
from tests.support import needs_xla

I, V = "tensor<i32>", "tensor<?xf32>"  # noqa: E741
MESSAGE = "args[0].shape = (2*b,). Its size {0} is odd"
# The sum of each pair, plus its index.
PAIRS = f"""module @pairs {{
  func.func @main(%x: {V}) -> {V} {{
    %two = stablehlo.constant dense<2> : {I}
    %n = stablehlo.get_dimension_size %x, dim = 0 : ({V}) -> {I}
    %b = stablehlo.divide %n, %two : {I}
    %twice = stablehlo.add %b, %b : {I}
    %even = stablehlo.compare EQ, %twice, %n : ({I}, {I}) -> tensor<i1>
    stablehlo.custom_call @shape_assertion(%even, %n) {{error_message = "{MESSAGE}"}} : (tensor<i1>, {I}) -> ()
    %r = call @sums(%b, %x) : ({I}, {V}) -> {V}
    return %r : {V}
  }}
  func.func private @sums(%b: {I}, %x: {V}) -> {V} {{
    %two = stablehlo.constant dense<2> : tensor<1xi32>
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %rows = stablehlo.reshape %b : ({I}) -> tensor<1xi32>
    %shape = stablehlo.concatenate %rows, %two, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
    %m = stablehlo.dynamic_reshape %x, %shape : ({V}, tensor<2xi32>) -> tensor<?x2xf32>
    %s = stablehlo.reduce(%m init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<?x2xf32>, tensor<f32>) -> {V}
    %yes = stablehlo.constant dense<true> : tensor<i1>
    %w:3 = stablehlo.while(%go = %yes, %count = %rows, %v = %s) : tensor<i1>, tensor<1xi32>, {V} cond {{
      stablehlo.return %go : tensor<i1>
    }} do {{
      %no = stablehlo.not %go : tensor<i1>
      %i = stablehlo.dynamic_iota %count, dim = 0 : (tensor<1xi32>) -> {V}
      %u = stablehlo.add %v, %i : {V}
      stablehlo.return %no, %count, %u : tensor<i1>, tensor<1xi32>, {V}
    }}
    return %w#2 : {V}
  }}
}}"""
X = np.arange(6, dtype=np.float32)
RUN = ["run-hlo-module", "--platform=interpreter"]


def run(module, *arguments):
    return hlo_tools.compile(module, "interpreter").run(list(arguments))


@pytest.fixture
def pairs(tmp_path):
    (tmp_path / "pairs.mlir").write_text(PAIRS)
    return str(tmp_path / "pairs.mlir")


def test_sizes_from_dimensions():
    module = hlo_tools.parse(PAIRS, dimensions={"b": 3})
    assert "?" not in module.to_text()
    assert run(module, X)[0].tolist() == [1, 6, 11]


def test_sizes_from_inputs(pairs, tmp_path):
    np.savez(tmp_path / "even.npz", x=X)
    np.save(tmp_path / "odd.npy", X[:5])
    np.save(tmp_path / "matrix.npy", X.reshape(2, 3))
    invoke([*RUN, pairs, f"--inputs={tmp_path}/even.npz", f"--outputs={tmp_path}/out.npz"])
    assert np.load(tmp_path / "out.npz")["out0.float32"].tolist() == [1, 6, 11]
    assert "Its size 5 is odd" in invoke([*RUN, pairs, f"--inputs={tmp_path}/odd.npy"], status=2).stderr
    assert "x is f32[2*b], but" in invoke([*RUN, pairs, f"--inputs={tmp_path}/matrix.npy"], status=2).stderr


def test_without_sizes_commands_say_what_to_pass(pairs):
    shown = invoke(["hlo-dump", "--json", pairs])
    assert json.loads(shown.stdout)["parameters"] == [{"name": "x", "shape": "f32[2*b]"}]
    assert "--dimensions=b=8" in shown.stderr
    for command in (RUN, ["hlo-opt"], ["hlo-dump", "--view=cost"]):
        assert "--dimensions=b=8" in invoke([*command, pairs], status=2).stderr
        invoke([*command, pairs, "--dimensions=b=8"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [("bb=2", "no dimension bb"), ("b", "as in b=8"), ("b=-1", "as in b=8"), ("b=1,b=2", "two sizes")],
)
def test_bad_dimensions(pairs, flag, message):
    assert message in invoke(["hlo-opt", pairs, f"--dimensions={flag}"], status=2).stderr


def test_a_size_with_no_name_is_named_after_its_place():
    text = f"func.func @main(%x: {V}) -> {V} {{\n%r = stablehlo.negate %x : {V}\nreturn %r : {V}\n}}"
    assert str(hlo_tools.parse(text, dimensions={"x.0": 4}).entry.root.shape) == "f32[4]"
    assert run(hlo_tools.parse(text), X)[0].tolist() == (-X).tolist()  # HLO can say this much without sizes
    assert "--dimensions=x.0=8" in invoke(["hlo-dump"], stdin=text).stderr


def main(body, argument=V):
    return f"func.func @main(%x: {argument}) -> {V} {{\n{body}\nreturn %r : {V}\n}}"


SIZE = f"%n = stablehlo.get_dimension_size %x, dim = 0 : ({V}) -> {I}\n"
SHAPE = f"{SIZE}%s = stablehlo.reshape %n : ({I}) -> tensor<1xi32>\n"
UNBOUNDED_BODIES = {
    "shape_assertion": f"""{SIZE}%ok = stablehlo.compare GE, %n, %n : ({I}, {I}) -> tensor<i1>
        stablehlo.custom_call @shape_assertion(%ok) {{has_side_effect = true}} : (tensor<i1>) -> ()
        %r = stablehlo.negate %x : {V}""",
    "dynamic_top_k": f"""{SIZE}%r, %i = stablehlo.custom_call @stablehlo.dynamic_top_k(%x, %n)
        : ({V}, {I}) -> ({V}, tensor<?xi32>)""",
    "kernel": f"""{SHAPE}%r = stablehlo.custom_call @kernel(%x, %s)
        {{indices_of_shape_operands = dense<1> : tensor<1xi64>}} : ({V}, tensor<1xi32>) -> {V}""",
    "rng": f"""{SHAPE}%a = stablehlo.constant dense<1.0> : tensor<f32>
        %r = stablehlo.rng %a, %a, %s, distribution = NORMAL : (tensor<f32>, tensor<f32>, tensor<1xi32>) -> {V}""",
}


@pytest.mark.parametrize("kept", UNBOUNDED_BODIES)
def test_what_hlo_can_hold_is_read_without_sizes(kept):
    text, advice = main(UNBOUNDED_BODIES[kept]), "--dimensions=x.0=8"
    printed = invoke(["hlo-opt"], stdin=text)
    assert "f32[?]" in printed.stdout and kept in printed.stdout and advice in printed.stderr
    shown = invoke(["hlo-dump", "--json"], stdin=text)
    static = invoke(["hlo-dump", "--json", advice], stdin=text)
    assert json.loads(shown.stdout).keys() == json.loads(static.stdout).keys() and advice in shown.stderr
    for platform in ("interpreter", "cpu")[kept == "rng" :]:
        with pytest.raises(HloError, match=advice):
            hlo_tools.compile(hlo_tools.parse(text), platform)


def test_unbounded_sizes_stay_where_refinement_fails():
    growing = f"""%yes = stablehlo.constant dense<true> : tensor<i1>
      %start = stablehlo.convert %x : (tensor<6xf32>) -> {V}
      %done, %r = stablehlo.while(%go = %yes, %v = %start) : tensor<i1>, {V} cond {{
        stablehlo.return %go : tensor<i1>
      }} do {{
        %no = stablehlo.not %go : tensor<i1>
        %u = stablehlo.concatenate %v, %v, dim = 0 : ({V}, {V}) -> {V}
        stablehlo.return %no, %u : tensor<i1>, {V}
      }}"""
    assert run(hlo_tools.parse(main(growing, "tensor<6xf32>")), X)[0].tolist() == X.tolist() * 2
    chain = [main(f"%r = call @f{n + 1}(%x) : ({V}) -> {V}").replace("@main", f"@f{n}") for n in range(120)]
    chain.append(main(f"%r = stablehlo.negate %x : {V}").replace("@main", "@f120"))
    assert len(hlo_tools.parse("\n".join(chain), entry="f0").computations()) == 121


def test_sizes_of_a_narrow_type():
    body = f"""%s = stablehlo.constant dense<3> : tensor<1xi8>
      %r = stablehlo.dynamic_iota %s, dim = 0 : (tensor<1xi8>) -> {V}"""
    assert run(hlo_tools.parse(main(body)), X)[0].tolist() == [0, 1, 2]


def test_sizes_reach_into_a_manual_computation():
    sizes, groups = "tensor<1xi32>", "replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>, use_global_device_ids"
    text = f"""module attributes {{mhlo.num_partitions = 2 : i32}} {{
      sdy.mesh @mesh = <["a"=2]>
      func.func @main(%x: {V}) -> {V} {{
        %n = stablehlo.get_dimension_size %x, dim = 0 : ({V}) -> {I}
        %s = stablehlo.reshape %n : ({I}) -> {sizes}
        %r = sdy.manual_computation(%s, %x) in_shardings=[<@mesh, [{{}}]>, <@mesh, [{{"a"}}]>]
            out_shardings=[<@mesh, [{{"a"}}]>] manual_axes={{"a"}} (%t: {sizes}, %y: {V}) {{
          %all = "stablehlo.all_gather"(%y) <{{all_gather_dim = 0 : i64, {groups},
            channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>}}> : ({V}) -> {V}
          %i = stablehlo.dynamic_iota %t, dim = 0 : ({sizes}) -> {V}
          %sum = stablehlo.add %all, %i : {V}
          sdy.return %sum : {V}
        }} : ({sizes}, {V}) -> {V}
        return %r : {V}
      }}
    }}"""
    assert run(hlo_tools.parse(text, dimensions={"x.0": 6}), X)[0].tolist() == (2 * X).tolist() * 2


def test_dimension_expressions():
    assert size_of("2*b^2+floordiv(n-1,2)-max(mod(n,b),0)", {"b": 3, "n": 8}) == 19
    for expression in ("b-4", "floordiv(b,0)", "b^99", "open(b,b)", "b+"):
        with pytest.raises(HloError, match=f"the size {re.escape(expression)}"):
            size_of(expression, {"b": 3})


def test_damaged_text_gives_only_hlo_errors():
    generator, pieces = random.Random(0), PAIRS.replace("<", " <").split(" ")
    refused = 0
    for _ in range(120):
        damaged = list(pieces)
        damaged[generator.randrange(len(pieces))] = generator.choice(pieces)
        try:
            hlo_tools.verify(hlo_tools.parse(" ".join(damaged).replace(" <", "<"), dimensions={"b": 2}))
        except HloError:
            refused += 1
    assert 0 < refused < 120


def flatbuffer(root):
    """A table is a dictionary by field number. Every field but an integer is a reference."""
    data, waiting = bytearray(4), [(0, root)]
    while waiting:
        reference, value = waiting.pop()
        start = len(data)
        if isinstance(value, dict):
            slots = [4 + 4 * n if n in value else 0 for n in range(max(value, default=0) + 1)]
            data += struct.pack(f"<{len(slots) + 2}H", 4 + 2 * len(slots), 4 + 4 * len(slots), *slots)
            start, vtable = len(data), start
            data += struct.pack("<i", start - vtable)
            for n in range(len(slots)):
                is_scalar = isinstance(value.get(n, 0), int)
                waiting += [] if is_scalar else [(len(data), value[n])]
                data += struct.pack("<I", value.get(n, 0) if is_scalar else 0)
        elif isinstance(value, list):
            waiting += [(start + 4 + 4 * n, element) for n, element in enumerate(value)]
            data += struct.pack("<I", len(value)) + bytes(4 * len(value))
        else:
            data += struct.pack("<I", len(value)) + bytes(value)
        struct.pack_into("<I", data, reference, start - reference)
    return bytes(data)


TWO_PLATFORMS = f"""
func.func @main(%platform: {I} {{jax.global_constant = "_platform_index"}}, %t: !stablehlo.token, %x: {V})
    -> (!stablehlo.token, {V}) {{
  %r = "stablehlo.case"(%platform) ({{
    %a = stablehlo.custom_call @tpu_custom_call(%x) : ({V}) -> {V}
    stablehlo.return %a : {V}
  }}, {{
    %b = stablehlo.negate %x : {V}
    stablehlo.return %b : {V}
  }}) : ({I}) -> {V}
  return %t, %r : !stablehlo.token, {V}
}}"""
VALUES = [{1: [b"3"], 2: 27}, {1: [b"b + 1"], 2: 10}]  # three random keys, which are unused, and f32[b + 1]
EXPORT = {9: [b"tpu", b"cpu"], 10: [{}], 13: b"ML\xefR", 14: 10, 15: np.uint16([1])}


@pytest.mark.parametrize("arguments", [{3: VALUES}, {19: VALUES[::-1], 22: np.uint32([1, 0])}], ids=["old", "new"])
def test_an_export_takes_the_users_own_arguments(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(bytecode, "bytecode_text", lambda data, name: TWO_PLATFORMS)
    (path := tmp_path / "f.bin").write_bytes(data := flatbuffer(EXPORT | arguments))
    module = hlo_tools.load(path, dimensions={"b": 5})
    assert str(module.entry.signature) == "(u32[3,2], f32[6]) -> f32[6]"
    assert run(module, np.zeros((3, 2), np.uint32), X)[0].tolist() == (-X).tolist()
    for position in range(0, len(data), 5):
        path.write_bytes(data[:position] + b"\xf0" + data[position + 1 :])
        try:
            hlo_tools.load(path, dimensions={"b": 5})
        except HloError:
            continue


@needs_xla
def test_bytecode_from_a_newer_jaxlib(tmp_path):
    (tmp_path / "f").write_bytes(b"ML\xefR\rStableHLO_v99.1.0\0\x01")
    with pytest.raises(HloError, match=r"bytecode of StableHLO 99.1.0, and the installed jaxlib reads up to 1\."):
        hlo_tools.load(tmp_path / "f")


@needs_xla
def test_what_jax_exports():
    import jax
    import jax.numpy as jnp

    def f(x, w):
        y = jax.lax.conv_general_dilated(x, w, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
        rows = jax.lax.scan(lambda c, row: (c + row, jnp.cumsum(c, 0)), jnp.ones(y.shape[1:]), y)[1]
        part = jax.lax.dynamic_slice(x, (jnp.argmax(w[0, 0]), 0, 0), (1, *x.shape[1:]))
        return rows.reshape(-1)[::2], jax.lax.top_k(x[..., 0], x.shape[1] - 1)[1], part

    generator = np.random.default_rng(0)
    arguments = [generator.standard_normal(shape, np.float32) for shape in ((3, 7, 2), (3, 2, 2))]
    specs = jax.export.symbolic_args_specs(arguments, ["b, n + 2, 2", None])
    text = jax.export.export(jax.jit(f))(*specs).mlir_module()
    results = run(hlo_tools.parse(text, dimensions={"b": 3, "n": 5}), *arguments)
    for ours, theirs in zip(results, jax.jit(f)(*arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    with pytest.raises(HloError, match="Expected value >= 1 for dimension variable 'n'"):
        hlo_tools.parse(text, dimensions={"b": 3, "n": 0})
