"""What steers propagation besides shardings: rules of custom calls, priorities, barriers, and iotas among indices."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError
from hlo_tools.ir.op import Trait
from tests.generators.shardings import check_partitioned
from tests.passes.propagating import expect, propagated

PASSES = ["sharding-propagation", "spmd-partitioning"]
MESH = r"""frontend_attributes={xla.sdy.meshes="{mesh = #sdy.mesh<[\"x\"=2, \"y\"=2]>}"}"""


def collectives(module):
    return [instr.op.opcode for instr in module.instructions() if instr.op.traits & Trait.COLLECTIVE]


def called(rule, result="f32[4,8]"):
    attribute = f'xla.sdy.sharding_rule="#sdy.op_sharding_rule<{rule}, custom>"'
    return f'{result} custom-call(p), custom_call_target="mine", frontend_attributes={{{attribute}}}'


@pytest.mark.parametrize(
    ("rule", "result", "split", "local"),
    [
        ("([i, j])->([j, i]) {i=8, j=4}", "f32[4,8]", "y,x", (2, 4)),
        ("([i, j])->([j, i]) {i=8, j=4} need_replication={j}", "f32[4,8]", "-,x", (4, 4)),
        ("([i, j])->([k, i]) {i=8, j=4, k=4}", "f32[4,8]", "-,x", (4, 4)),
        ("([i, j])->([i]) {i=8, j=4} reduction={j}", "f32[8]", "x", (2,)),
        ("([z_1z_2, j])->([z_1, j, z_2]) {z_1=2, z_2=4, j=4}", "f32[2,4,4]", "x,y,-", (1, 2, 4)),
    ],
)
def test_a_custom_call_is_split_by_its_rule(rule, result, split, local):
    found = propagated(f"p = f32[8,4] parameter(0) @x,y\nROOT call = {called(rule, result)}")
    expect(found, call=split)
    text = f"p = f32[8,4] parameter(0), sharding={found['p'].sharding.text}\nROOT call = {called(rule, result)}"
    text = f"HloModule m, num_partitions=4\nENTRY main {{ {text}, sharding={found['call'].sharding.text} }}"
    module = hlo_tools.run_passes(hlo_tools.parse(text), PASSES)
    (call,) = (x for x in module.instructions() if x.op.opcode == "custom-call")
    assert call.array.dims == local
    assert bool(collectives(module)) == ("y" not in split)


def test_calls_that_differ_only_in_their_rules():
    kept, turned = (called(f"([i, j])->([{dims}]) {{i=4, j=4}}", "f32[4,4]") for dims in ("i, j", "j, i"))
    body = f"p = f32[4,4] parameter(0) @x,y\nu = {kept}\nv = {turned}\nROOT t = (f32[4,4], f32[4,4]) tuple(u, v)"
    expect(propagated(body), u="x,y", v="y,x")


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("nonsense", "cannot read"),
        ("([i, j], [i])->([j, i]) {i=8, j=4}", "for 2 operands"),
        ("([i, j])->([j, i]) {i=8}", "no size"),
        ("([i, i])->([j, i]) {i=8, j=4}", "twice"),
        ("([i, j])->([i, j]) {i=8, j=4}", r"does not suit the dimensions \[4, 8\]"),
    ],
)
def test_a_bad_rule_is_reported(rule, words):
    with pytest.raises(HloError, match=f"%call: .*{words}"):
        propagated(f"p = f32[8,4] parameter(0) @x,y\nROOT call = {called(rule)}")


def from_stablehlo(arguments, body):
    text = f"""module attributes {{mhlo.num_partitions = 4 : i32}} {{ sdy.mesh @mesh = <["x"=2, "y"=2]>
        func.func @main({arguments}) -> (T {{sdy.sharding = #sdy.sharding<@mesh, [{{}}, {{}}]>}}) {{ {body} }} }}"""
    module = hlo_tools.parse(text.replace(" T", " tensor<8x8xf32>").replace("(T", "(tensor<8x8xf32>"))
    check_partitioned(module, [np.arange(64, dtype=np.float32).reshape(8, 8)] * len(module.entry.parameters), 4)
    return {x.op.opcode: x for x in hlo_tools.run_passes(module, PASSES[:1]).instructions()}


@pytest.mark.parametrize(("first", "second", "winner"), [("", "p1", "x,-"), ("p1", "", "-,x"), ("p7", "p2", "-,x")])
def test_the_split_with_the_lower_priority_spreads_first(first, second, winner):
    a, b = f'<@mesh, [{{"x"}}{first}, {{}}]>', f'<@mesh, [{{}}, {{"x"}}{second}]>'
    arguments = f"%a: T {{sdy.sharding = #sdy.sharding{a}}}, %b: T {{sdy.sharding = #sdy.sharding{b}}}"
    body = "%c = stablehlo.add %a, %b : T\n%d = stablehlo.negate %c : T\nreturn %d : T"
    expect(from_stablehlo(arguments, body), add=winner)

    a, b = ('frontend_attributes={xla.sdy.sharding="#sdy.sharding' + x.replace('"', r"\"") + '"}' for x in (a, b))
    body = f"""u = f32[8,8] parameter(0), {a}  p = f32[8,8] parameter(1)
        v = f32[8,8] custom-call(p), custom_call_target="Sharding", {b}
        w = f32[8,8] add(u, v)  ROOT d = f32[8,8] negate(w)"""
    found = propagated(body, header=MESH)
    expect(found, u="x,-", w=winner)
    assert not any(x.frontend_attributes for x in found.values())


@pytest.mark.parametrize(
    ("way", "before", "after"), [("NONE", "x,-", "-,y"), ("FORWARD", "x,-", "x,y"), ("BACKWARD", "x,y", "-,y")]
)
def test_a_barrier_lets_splits_pass_one_way(way, before, after):
    body = f"""%b = stablehlo.negate %a : T
        %c = sdy.propagation_barrier %b allowed_direction={way} : T
        %d = stablehlo.abs %c : T
        %e = sdy.sharding_constraint %d <@mesh, [{{}}, {{"y"}}]> : T
        return %e : T"""
    found = from_stablehlo('%a: T {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}', body)
    expect(found, negate=before, abs=after)


@pytest.mark.parametrize(
    ("rows", "is_batch"),
    [
        ("s32[8,3,1] iota(), iota_dimension=0", True),
        ("s32[8,3,1] broadcast(column), dimensions={0,2}", True),
        ("s32[8,3,1] iota(), iota_dimension=1", False),
        ("s32[8,3,1] reshape(turned)", False),
        ('s32[8,3,1] custom-call(counted), custom_call_target="Sharding", sharding={replicated}', True),
        ("s32[8,3,1] select(negative, zeros, counted)", True),
        ("s32[8,3,1] select(negative, counted, zeros)", False),
    ],
)
def test_an_iota_among_the_indices_is_a_batch(rows, is_batch):
    split = "sharding={devices=[4,1]<=[4]}"
    module = hlo_tools.parse(f"""HloModule m, num_partitions=4
        second {{ a = s32[] parameter(0)  ROOT b = s32[] parameter(1) }}
        ENTRY main {{ x = s32[8,5] parameter(0), {split}  i = s32[8,3] parameter(1), {split}
          line = s32[8] iota(), iota_dimension=0  column = s32[8,1] reshape(line)
          zero = s32[] constant(0)  zeros = s32[8,3,1] broadcast(zero), dimensions={{}}
          counted = s32[8,3,1] iota(), iota_dimension=0  negative = pred[8,3,1] compare(counted, zeros), direction=LT
          turned = s32[3,8] iota(), iota_dimension=1  rows = {rows}
          columns = s32[8,3,1] reshape(i)  at = s32[8,3,2] concatenate(columns, rows), dimensions={{2}}
          read = s32[8,3] gather(x, at), offset_dims={{}}, collapsed_slice_dims={{0,1}}, start_index_map={{1,0}},
            index_vector_dim=2, slice_sizes={{1,1}}
          new = s32[8,3] add(read, i)
          ROOT y = s32[8,5] scatter(x, at, new), update_window_dims={{}}, inserted_window_dims={{0,1}},
            scatter_dims_to_operand_dims={{1,0}}, index_vector_dim=2, to_apply=second, {split} }}""")
    rng = np.random.default_rng(0)
    local = check_partitioned(module, [rng.integers(-1, 7, dims, np.int32) for dims in ((8, 5), (8, 3))], 4)
    assert bool(collectives(local)) != is_batch


def test_a_group_binds_a_value_that_nothing_else_uses():
    module = hlo_tools.parse("""module attributes {mhlo.num_partitions = 2 : i32} {
      sdy.mesh @mesh = <["x"=2]>
      func.func @main(%x: tensor<8xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) -> tensor<8xi32> {
        %i = stablehlo.iota dim = 0 : tensor<8xi32>
        sdy.sharding_group %x group_id=0 : tensor<8xi32>
        sdy.sharding_group %i group_id=0 : tensor<8xi32>
        %y = stablehlo.negate %i : tensor<8xi32>
        return %y : tensor<8xi32>
      }
    }""")
    (iota,) = (x for x in hlo_tools.run_passes(module, PASSES[:1]).entry if x.op.opcode == "iota")
    assert str(iota.sharding) == "{devices=[2]<=[2]}"


def test_an_open_result_is_split_evenly_whatever_its_constraint():
    module = hlo_tools.parse("""HloModule m, num_partitions=4, allow_spmd_sharding_propagation_to_output={true}
        ENTRY main { x = f32[2] parameter(0)
          ROOT y = f32[2] custom-call(x), custom_call_target="Sharding", sharding={devices=[4]<=[4]} }""")
    result = hlo_tools.run_passes(module, PASSES).partitioning.result
    assert str(result) == "{devices=[2,2]<=[4] last_tile_dim_replicate}"
