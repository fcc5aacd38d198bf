"""The partitioner's frame: which collectives it picks, and that the devices together give the global results."""

import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.ir.op import Trait
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.sharding.sharding import Sharding
from tests.generators.shardings import RandomMesh, check_partitioned

WHOLE, ROWS, COLUMNS = "{replicated}", "{devices=[4,1]<=[4]}", "{devices=[1,4]<=[4]}"
X_Y, Y_X = "{devices=[2,2]<=[4]}", "{devices=[2,2]<=[2,2]T(1,0)}"
X_ROWS = "{devices=[2,1,2]<=[4] last_tile_dim_replicate}"
Y_ROWS = "{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}"
Y_COLUMNS = "{devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate}"
VECTOR = "{devices=[4]<=[4]}"
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def program(body, callees="", devices=4, header=""):
    return hlo_tools.parse(f"HloModule m, num_partitions={devices}{header}\n{callees}\nENTRY main {{\n{body}\n}}")


def reducer(opcode, type="f32"):
    return f"f {{\n a = {type}[] parameter(0)\n b = {type}[] parameter(1)\n ROOT c = {type}[] {opcode}(a, b)\n}}\n"


def checked(module):
    """The partitioned module, once its results have been found equal to the global ones."""
    rng = np.random.default_rng(0)
    arguments = [rng.integers(-4, 5, x.array.dims).astype(x.array.type.dtype) for x in module.entry.parameters]
    return check_partitioned(module, arguments, module.num_partitions)


def collectives(module):
    return [instr.op.opcode for instr in module.instructions() if instr.op.traits & Trait.COLLECTIVE]


def moving(dims, source, target, devices=4):
    shape = f"f32[{','.join(map(str, dims))}]"
    body = f"""x = {shape} parameter(0), sharding={source}
        ROOT y = {shape} custom-call(x), custom_call_target="Sharding", sharding={target}"""
    return program(body, devices=devices)


@pytest.mark.parametrize("dims", [(8, 12), (7, 3)])
@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (WHOLE, X_Y, []),
        (X_ROWS, ROWS, []),
        (ROWS, X_ROWS, ["all-gather"]),
        (ROWS, COLUMNS, ["all-to-all"]),
        (ROWS, X_Y, ["all-to-all"]),
        (X_Y, Y_X, ["collective-permute"]),
        (X_ROWS, Y_ROWS, ["collective-permute"]),
        (Y_ROWS, ROWS, ["collective-permute"]),
        ("{maximal device=2}", ROWS, ["collective-broadcast"]),
    ],
)
def test_resharding_takes_the_cheapest_collective(dims, source, target, expected):
    assert collectives(checked(moving(dims, source, target))) == expected


def test_a_single_row_is_spread_without_its_padding():
    divided = check_partitioned(moving((1, 3), ROWS, WHOLE), [np.array([[-0.0, np.inf, 1e-45]], np.float32)], 4)
    assert collectives(divided) == ["all-reduce"]


@pytest.mark.parametrize("seed", range(60))
def test_any_tiling_reaches_any_other(seed):
    mesh = RandomMesh(rng := random.Random(seed))
    dims = [rng.choice([1, 2, 5, 6, 9, 24, 24]) for _ in range(rng.randint(1, 3))]
    checked(moving(dims, Sharding.of(mesh.tiling(len(dims))), Sharding.of(mesh.tiling(len(dims))), mesh.devices))


@pytest.mark.parametrize("depth", [16, 13])
@pytest.mark.parametrize(
    ("left", "right", "result", "expected"),
    [
        (X_ROWS, Y_COLUMNS, X_Y, []),
        (COLUMNS, ROWS, WHOLE, ["all-reduce"]),
        (COLUMNS, ROWS, COLUMNS, ["reduce-scatter"]),
        (X_Y, Y_ROWS, X_ROWS, ["all-reduce"]),
        (ROWS, ROWS, ROWS, ["all-gather"]),
    ],
)
def test_a_dot_divides_its_work(depth, left, right, result, expected):
    module = program(f"""x = f32[32,{depth}] parameter(0), sharding={left}
        w = f32[{depth},4] parameter(1), sharding={right}
        ROOT y = f32[32,4] dot(x, w), {DOT}, sharding={result}""")
    divided = checked(module)
    (dot,) = (instr for instr in divided.entry if instr.op.opcode == "dot")
    assert dot.array.size * dot.operands[0].array.dims[1] <= 32 * 16
    assert (collectives(divided), divided.remarks) == (expected, ())


def test_partial_sums_of_narrow_floats_are_rounded_once():
    module = program(f"""x = bf16[1,8] parameter(0), sharding={COLUMNS}
        w = bf16[8,1] parameter(1), sharding={ROWS}
        ROOT y = bf16[1,1] dot(x, w), {DOT}, sharding={WHOLE}""")
    dtype = module.entry.root.array.type.dtype
    check_partitioned(module, [np.array([[256, 1, -256, 0, 0, 0, 0, 0]], dtype), np.ones((8, 1), dtype)], 4)


@pytest.mark.parametrize("opcode", ["add", "multiply", "maximum", "xor"])
def test_padding_is_not_reduced_and_the_initial_value_counts_once(opcode):
    body = f"""x = s32[5,3] parameter(0), sharding={ROWS}
        start = s32[] constant(3)
        ROOT y = s32[3] reduce(x, start), dimensions={{0}}, to_apply=f, sharding={WHOLE}"""
    assert collectives(checked(program(body, reducer(opcode, "s32")))) == ["all-reduce"]


def test_a_reducer_that_does_not_commute_sees_the_elements_in_order():
    first_nonzero = """f {
        a = f32[] parameter(0)
        b = f32[] parameter(1)
        zero = f32[] constant(0)
        none = pred[] compare(a, zero), direction=EQ
        ROOT c = f32[] select(none, b, a)
    }"""
    body = f"""x = f32[5,4] parameter(0), sharding={Y_X}
        zero = f32[] constant(0)
        ROOT y = f32[] reduce(x, zero), dimensions={{0,1}}, to_apply=f, sharding={WHOLE}"""
    x = np.zeros((5, 4), np.float32)
    x[0, 3], x[1, 0], x[4, 0] = 1, 2, 3
    check_partitioned(program(body, first_nonzero), [x], 4)


def test_iotas_and_broadcasts_are_made_where_they_are_needed():
    body = f"""i = f32[7,5] iota(), iota_dimension=0, sharding={COLUMNS}
        one = f32[] constant(1)
        ones = f32[7,5] broadcast(one), dimensions={{}}, sharding={X_Y}
        ROOT y = f32[7,5] add(i, ones), sharding={ROWS}"""
    assert collectives(checked(program(body))) == []


LESS = "less {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = pred[] compare(a, b), direction=LT\n}"


def test_a_sort_along_a_split_dimension_splits_another():
    body = f"""x = f32[16,8] parameter(0), sharding={ROWS}
        ROOT y = f32[16,8] sort(x), dimensions={{0}}, to_apply=less, sharding={ROWS}"""
    divided = checked(program(body, LESS))
    assert (collectives(divided), divided.remarks) == (["all-to-all"] * 2, ())


def test_what_has_no_rule_is_computed_whole_with_a_remark():
    body = f"""x = f32[10] parameter(0), sharding={VECTOR}
        ROOT sorted = f32[10] sort(x), dimensions={{0}}, to_apply=less, sharding={VECTOR}"""
    module = program(body, LESS)
    (remark,) = checked(module).remarks
    assert remark.startswith("sort is computed whole") and "%sorted" in remark
    assert remark in hlo_tools.compile(module, "cpu").remarks


def test_a_placement_marker_stays_split_despite_its_side_effect():
    marker = 'custom_call_target="annotate_device_placement", custom_call_has_side_effect=true'
    body = f"""x = f32[8] parameter(0), sharding={VECTOR}
        ROOT y = f32[8] custom-call(x), {marker}, sharding={VECTOR}"""
    assert collectives(checked(program(body))) == []


def test_loop_state_stays_split():
    callees = """more {
        s = (s32[], f32[6,3]) parameter(0)
        i = s32[] get-tuple-element(s), index=0
        n = s32[] constant(3)
        ROOT c = pred[] compare(i, n), direction=LT
    }
    step {
        s = (s32[], f32[6,3]) parameter(0)
        i = s32[] get-tuple-element(s), index=0
        x = f32[6,3] get-tuple-element(s), index=1
        one = s32[] constant(1)
        j = s32[] add(i, one)
        y = f32[6,3] add(x, x)
        ROOT t = (s32[], f32[6,3]) tuple(j, y)
    }"""
    body = f"""x = f32[6,3] parameter(0), sharding={ROWS}
        zero = s32[] constant(0)
        start = (s32[], f32[6,3]) tuple(zero, x)
        loop = (s32[], f32[6,3]) while(start), condition=more, body=step
        ROOT y = f32[6,3] get-tuple-element(loop), index=1, sharding={ROWS}"""
    assert collectives(checked(program(body, callees))) == []


def test_feeds_happen_once_and_carry_global_arrays():
    module = program(f"""start = token[] after-all()
        fed = (f32[6], token[]) infeed(start)
        x = f32[6] get-tuple-element(fed), index=0, sharding={VECTOR}
        later = token[] get-tuple-element(fed), index=1
        y = f32[6] negate(x), sharding={VECTOR}
        out = token[] outfeed(y, later), outfeed_shape=f32[6]
        ROOT z = f32[6] add(y, y), sharding={VECTOR}""")
    x = np.arange(6, dtype=np.float32)
    (result,) = hlo_tools.compile(module, "cpu").run([], feeds=(feeds := Feeds([[x]])))
    np.testing.assert_array_equal(result, -2 * x)
    np.testing.assert_array_equal(feeds.outfeed, [[-x]])


def test_terms_of_an_unreduced_value_are_added_only_when_needed():
    module = program(f"""x = f32[4,8] parameter(0), sharding={COLUMNS}
        w = f32[8,4] parameter(1), sharding={ROWS}
        ROOT y = f32[4,4] dot(x, w), {DOT}, sharding={{unreduced}}""")
    assert collectives(hlo_tools.run_passes(module, ["spmd-partitioning"])) == []
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    np.testing.assert_array_equal(hlo_tools.compile(module, "cpu").run([x, x.T.copy()]), [x @ x.T])


def test_each_replica_has_its_own_groups():
    body = f"""x = f32[8] parameter(0), sharding={{devices=[2]<=[2]}}
        zero = f32[] constant(0)
        ROOT y = f32[] reduce(x, zero), dimensions={{0}}, to_apply=f, sharding={WHOLE}"""
    module = program(body, reducer("add"), 2, ", replica_count=2")
    x = np.arange(8, dtype=np.float32)
    assert hlo_tools.compile(module, "cpu").run_devices([[x], [2 * x]]) == [[28], [56]]


def test_control_edges_and_async_pairs_survive():
    module = program(f"""x = f32[8] parameter(0), sharding={VECTOR}
        copying = (f32[8], f32[8], u32[]) copy-start(x)
        first = f32[8] copy-done(copying), sharding={VECTOR}
        second = f32[8] negate(x), control-predecessors={{first}}, sharding={VECTOR}
        ROOT y = f32[8] subtract(first, second), sharding={VECTOR}""")
    (second,) = (instr for instr in checked(module).entry if instr.name == "second")
    assert [instr.name for instr in second.control_predecessors] == ["first"]


def test_printed_output_is_not_partitioned_again():
    text = hlo_tools.run_passes(moving((8, 8), ROWS, COLUMNS), ["spmd-partitioning"]).to_text()
    assert hlo_tools.run_passes(hlo_tools.parse(text), ["spmd-partitioning"]).to_text() == text


def test_a_few_rows_are_spread_without_their_padding():
    rows = np.array([[-0.0, np.inf], [np.nan, 1e-45], [1, 2]], np.float32)
    assert collectives(check_partitioned(moving((3, 2), "{devices=[8,1]<=[8]}", WHOLE, 8), [rows], 8)) == ["all-reduce"]


@pytest.mark.parametrize("dims", ["8,3", "5,3", "2,3", "1,6", "0,6"])
@pytest.mark.parametrize("sharding", [ROWS, COLUMNS, Y_X])
def test_a_reducer_without_a_known_identity_counts_its_initial_values_once(dims, sharding):
    sum_and_last = """f {
        a = s32[] parameter(0)
        b = s32[] parameter(1)
        c = s32[] parameter(2)
        d = s32[] parameter(3)
        sum = s32[] add(a, c)
        ROOT both = (s32[], s32[]) tuple(sum, d)
    }"""
    body = f"""x = s32[{dims}] parameter(0), sharding={sharding}
        start = s32[] constant(100)
        ROOT y = (s32[], s32[]) reduce(x, x, start, start), dimensions={{0,1}}, to_apply=f, sharding={WHOLE}"""
    checked(program(body, sum_and_last))


@pytest.mark.parametrize(("size", "start", "permutes"), [(12, 1, 1), (12, 3, 1), (12, 5, 2), (12, 11, 1), (7, 3, None)])
def test_a_roll_goes_round_a_ring(size, start, permutes):
    sharding = "{devices=[4,1]<=[2,2]T(1,0)}"
    body = f"""x = f32[{size},2] parameter(0), sharding={sharding}
        tail = f32[{size - start},2] slice(x), slice={{[{start}:{size}], [0:2]}}
        head = f32[{start},2] slice(x), slice={{[0:{start}], [0:2]}}
        ROOT y = f32[{size},2] concatenate(tail, head), dimensions={{0}}, sharding={sharding}"""
    found = collectives(checked(program(body)))
    assert permutes is None or found == ["collective-permute"] * permutes


def test_a_sort_keeps_its_split_and_gathers_nothing():
    less = reducer("compare").replace("ROOT c = f32[] compare(a, b)", "ROOT c = pred[] compare(a, b), direction=LT")
    body = f"""x = f32[8,4] parameter(0), sharding={ROWS}
        ROOT y = f32[8,4] sort(x), dimensions={{0}}, to_apply=f"""
    module = program(body, less, header=", allow_spmd_sharding_propagation_to_output={true}")
    module = hlo_tools.run_passes(module, ["sharding-propagation"])
    assert collectives(checked(module)) == ["all-to-all", "all-to-all"]


def test_a_constraint_divides_the_work_on_a_replicated_array():
    body = f"""x = f32[8,8] parameter(0), sharding={WHOLE}
        columns = f32[8,8] custom-call(x), custom_call_target="Sharding", sharding={COLUMNS}
        ROOT y = f32[8,8] dot(columns, x), {DOT}, sharding={WHOLE}"""
    (dot,) = (x for x in checked(program(body)).instructions() if x.op.opcode == "dot")
    assert dot.operands[0].array.size == 16
