"""Layers, and the lines of instructions that have none of their own."""

import pytest

import hlo_tools
from hlo_tools.analysis.layers import argument_path, classes_called, layer_of
from hlo_tools.analysis.origins import Origins
from hlo_tools.ir.sources import SourceLine
from hlo_tools.report.views.cost import cost_data
from hlo_tools.report.views.memory import memory_data


@pytest.mark.parametrize(
    ("op_name", "layer", "phase"),
    [
        ("jit(step)/jvp(Net)/Dense_0/dot_general", "Net/Dense_0", "forward"),
        ("jit(step)/transpose(jvp(Net))/Dense_0/transpose", "Net/Dense_0", "backward"),
        ("jit(step)/jit(main)/Net/Dense_0/dot_general[dims=((1,), (0,)) name=a/b]", "Net/Dense_0", None),
        ("jit(step)/adam/transpose", "adam", None),
        ("jit(step)/transpose(jvp(jit(_take)))/mul", None, "backward"),
        ("jit(step)/jvp()/Net/jit(relu)", "Net", "forward"),
        ("jit(f)/transpose(jvp(A))/while/body/closed_call/checkpoint/rematted_computation/b/mul", "A/b", "recomputed"),
        ("jit(f)/transpose(jvp(A))/b/jvp(A)/b/checkpoint/c/mul", "A/b/c", "backward"),
        ("jit(f)/vmap(jvp(mlp/~/linear_0))/body/cond/branch_1_fun/add", "mlp/linear_0/body", "forward"),
        ("jit(f)/Net.apply/Net/attn/attn/attn._split/...qd,...kd->...qk/dot_general", "Net/attn", None),
        ("jit(f)/a/reshape;jit(f)/b/reshape", "a", None),
        ("jit(f)/eqx.nn.MLP/eqx.nn.Linear/add", "eqx.nn.MLP/eqx.nn.Linear", None),
        ("add", None, None),
        ("", None, None),
        ("))/jvp(/x", "))", None),
    ],
)
def test_an_op_name_gives_its_layer(op_name, layer, phase):
    found = layer_of(op_name)
    assert (found.name, found.phase) == (layer, phase)


def test_without_scopes_the_classes_are_the_layers():
    outside_in = [("a.py", "<module>"), ("flax/nnx/jit.py", "JitFn.__call__"), ("a.py", "Net.__call__")]
    stack = [SourceLine(file, 1, name) for file, name in [*outside_in * 2, ("flax/nnx/x.py", "Conv.__call__")]][::-1]
    assert classes_called(stack) == ("Net", "Conv")
    assert argument_path("state.params['a.b'][0]") == ("state", "params", "a.b", "0")


def at(line, op_name="", file="net.py"):
    return f'metadata={{op_name="{op_name}" source_file="{file}" source_line={line}}}'


LIBRARY = "/venv/site-packages/flax/linen/linear.py"
SHARED = f"""HloModule shared
act {{
  v = f32[64] parameter(0)
  ROOT rectified = f32[64] multiply(v, v), {at(99, "inner/mul", LIBRARY)}
}}
ENTRY main {{
  w = f32[64] parameter(0), metadata={{op_name="params['w']"}}
  first = f32[64] call(w), to_apply=act, {at(1, "jit(f)/jvp(Net)/a/jit(act)")}
  second = f32[64] call(first), to_apply=act, {at(2, "jit(f)/transpose(jvp(Net))/a/jit(act)")}
  third = f32[64] call(second), to_apply=act, {at(3, "jit(f)/jvp(Net)/b/jit(act)")}
  ROOT all = (f32[64], f32[64], f32[64]) tuple(first, second, third)
}}"""


def test_a_shared_function_is_charged_to_each_of_its_calls():
    module = hlo_tools.parse(SHARED)
    cost = cost_data(module)
    assert {row["source"]: row["flops"] for row in cost["sources"]} == {"net.py:1": 64, "net.py:2": 64, "net.py:3": 64}
    layers = {row["layer"]: (row["flops"], row["forward_flops"], row["backward_flops"]) for row in cost["layers"]}
    assert layers == {"Net/a/inner": (128, 64, 64), "Net/b/inner": (64, 64, 0)}
    sources = {row["source"]: row["bytes"] for row in memory_data(module)["sources"]}
    assert sources == {"params['w']": 256, "net.py:1": 256, "net.py:2": 256, "net.py:3": 256}


def test_an_operation_is_not_taken_for_an_argument_of_its_name():
    text = SHARED.replace(at(99, "inner/mul", LIBRARY), 'metadata={op_name="mul"}').replace("params['w']", "mul")
    sources = {row["source"]: row["bytes"] for row in memory_data(hlo_tools.parse(text))["sources"]}
    assert sources == {"mul": 256, "net.py:1": 256, "net.py:2": 256, "net.py:3": 256}


STATE = "(s32[], f32[64], f32[64])"
OPTIMISED = f"""HloModule optimised, is_scheduled=true
test {{
  s = {STATE} parameter(0)
  i = s32[] get-tuple-element(s), index=0
  ROOT more = pred[] compare(i, i), direction=LT
}}
step {{
  t = {STATE} parameter(0)
  j = s32[] get-tuple-element(t), index=0
  kept = f32[64] get-tuple-element(t), index=1
  old = f32[64] get-tuple-element(t), index=2
  new = f32[64] add(old, kept), {at(5, "jit(f)/while/body/cell/add")}
  new_copy = f32[64] copy(new)
  ROOT next = {STATE} tuple(j, kept, new_copy)
}}
moving {{
  p = f32[64] parameter(0)
  ROOT moved = f32[64] copy(p)
}}
update {{
  gradient = f32[64] parameter(0)
  scaled = f32[64] negate(gradient), {at(7, "jit(f)/transpose(jvp(conv))/neg")}
  ROOT step_taken = f32[64] exponential(scaled), {at(8, "jit(f)/adam/exp")}
}}
ENTRY main {{
  w = f32[64] parameter(0), metadata={{op_name="params['w']"}}
  n = s32[] parameter(1)
  w_copy = f32[64] fusion(w), kind=kLoop, calls=moving
  start = {STATE} tuple(n, w_copy, w)
  loop = {STATE} while(start), condition=test, body=step, {at(4, "jit(f)/while")}
  carried = f32[64] get-tuple-element(loop), index=2
  output = f32[64] copy(carried)
  unchanged = f32[64] get-tuple-element(loop), index=1
  rewritten = f32[64] multiply(w, w)
  updated = f32[64] fusion(rewritten), kind=kLoop, calls=update, {at(7)}
  stray = f32[64] iota(), iota_dimension=0
  ROOT results = (f32[64], f32[64], f32[64], f32[64]) tuple(output, unchanged, updated, stray)
}}"""


def test_what_has_no_line_is_followed_to_one_that_has():
    module = hlo_tools.parse(OPTIMISED)
    origins = Origins(module)
    found = {x.name: origins.provenance(x) for x in module.instructions()}
    assert [found[x].text for x in ("new_copy", "carried", "output")] == ["net.py:5"] * 3
    assert (found["output"].layer.name, found["output"].is_guess) == ("cell", False)
    assert [found[x].argument for x in ("w", "w_copy", "unchanged", "n")] == ["params['w']"] * 3 + ["n"]
    assert (found["updated"].text, found["updated"].witness.name) == ("net.py:8", "step_taken")
    # Its reader is one part of a fusion, and not the part that the fusion is known by.
    assert found["rewritten"][1:] == (SourceLine("net.py", 7), (("conv",), "backward"), None, True)
    assert found["stray"].line is found["w"].line is None
    memory = memory_data(module)
    assert sum(row["bytes"] for row in memory["sources"]) == memory["peak_bytes"]
    assert {row["name"] for row in memory["live"] if not row["source"]} <= {"stray"}


def test_calls_that_double_at_each_level_are_all_counted():
    levels = [f"f0 {{ x = f32[] parameter(0)\n ROOT y = f32[] negate(x), {at(1)} }}"]
    for n in range(1, 16):
        calls = f"y = f32[] call(x), to_apply=f{n - 1}\n ROOT z = f32[] call(y), to_apply=f{n - 1}"
        levels.append(f"{'ENTRY ' * (n == 15)}f{n} {{ x = f32[] parameter(0)\n {calls} }}")
    cost = cost_data(hlo_tools.parse("HloModule m\n" + "\n".join(levels)))
    assert [(row["source"], row["flops"]) for row in cost["sources"]] == [("net.py:1", 2**15)]
