"""Whole modules: control flow, state, dynamic shapes, and what the interpreter refuses."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.interpreter.evaluator import evaluate_module
from hlo_tools.interpreter.rules import all_rules
from hlo_tools.ir.op import OPCODES
from hlo_tools.runtime.feeds import Feeds

ADD = "add { x = f32[] parameter(0)\n y = f32[] parameter(1)\n ROOT s = f32[] add(x, y) }"


def module(body, callees=""):
    return hlo_tools.parse(f"HloModule m\n{callees}\nENTRY main {{\n{body}\n}}")


def run(body, *args, callees=""):
    return [x.tolist() for x in hlo_tools.compile(module(body, callees), "interpreter").run(list(args))]


def f32(*values):
    return np.array(values, np.float32)


def test_every_opcode_has_a_rule():
    assert [name for name, cls in OPCODES.items() if cls not in all_rules()] == ["parameter"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('f32[2] custom-call(p), custom_call_target="mystery"', "'mystery' is unknown"),
        ('f32[1] custom-call(p), custom_call_target="SPMDFullToShardShape"', "on one device"),
    ],
)
def test_refusals_come_at_compile_time_with_a_place(line, words):
    with pytest.raises(UnsupportedError, match=words) as caught:
        hlo_tools.compile(module(f"p = f32[2] parameter(0)\nROOT r = {line}", ADD), "interpreter")
    assert "%r" in caught.value.message and caught.value.place


def test_collectives_over_one_device():
    body = """
        p = f32[2] parameter(0)
        start = f32[2] all-reduce-start(p), replica_groups={{0}}, to_apply=add
        sum = f32[2] all-reduce-done(start)
        kept = f32[2] collective-permute(p), source_target_pairs={{0,0}}
        lost = f32[2] collective-permute(p), source_target_pairs={}
        id = u32[] replica-id()
        ROOT out = (f32[2], f32[2], f32[2], u32[]) tuple(sum, kept, lost, id)"""
    assert run(body, f32(1, 2), callees=ADD) == [[1, 2], [1, 2], [0, 0], 0]


@pytest.mark.parametrize(("selector", "expected"), [(0, -4), (1, 2), (7, 2), (-1, 2)])
def test_a_selector_out_of_range_takes_the_last_branch(selector, expected):
    branches = "".join(f"{f} {{ x = f32[] parameter(0)\n ROOT y = f32[] {f}(x) }}\n" for f in ("negate", "sqrt"))
    body = """
        i = s32[] parameter(0)
        x = f32[] constant(4)
        ROOT y = f32[] conditional(i, x, x), branch_computations={negate, sqrt}"""
    assert run(body, np.int32(selector), callees=branches) == [expected]


def test_a_reducer_may_hold_arrays_of_its_own():
    reducer = """through_a_vector {
        x = f32[] parameter(0)
        y = f32[] parameter(1)
        xs = f32[2] broadcast(x), dimensions={}
        ROOT s = f32[] reduce(xs, y), dimensions={0}, to_apply=add }"""
    body = """
        p = f32[2,2] parameter(0)
        one = f32[] constant(1)
        ROOT r = f32[2] reduce(p, one), dimensions={1}, to_apply=through_a_vector"""
    assert run(body, f32([1, 2], [3, 4]), callees=f"{ADD}\n{reducer}") == [[8, 14]]


def test_reverse_scan():
    step = """step {
        x = f32[] parameter(0)
        carry = f32[] parameter(1)
        s = f32[] add(x, carry)
        ROOT out = (f32[], f32[]) tuple(s, s) }"""
    body = """
        p = f32[3] parameter(0)
        c = f32[] constant(10)
        ROOT s = (f32[3], f32[]) scan(p, c), dimensions={0}, num_carries=1, is_reverse=true, to_apply=step"""
    assert run(body, f32(1, 2, 3), callees=step) == [[16, 15, 13], 16]


def test_asynchronous_call():
    body = """
        p = f32[] parameter(0)
        start = ((f32[], f32[]), f32[], s32[]) async-start(p, p), calls=add
        ROOT done = f32[] async-done(start)"""
    assert run(body, np.float32(2), callees=ADD) == [4]


FEEDS = """
    t = token[] after-all()
    fed = (f32[2], token[]) infeed(t)
    x = f32[2] get-tuple-element(fed), index=0
    y = f32[2] negate(x)
    sent = token[] outfeed(y, t), outfeed_shape=f32[2]
    ROOT out = (f32[2], token[]) tuple(x, t)"""


def test_feeds_and_watching():
    feeds, seen = Feeds([[f32(1, 2)]]), {}
    results = evaluate_module(module(FEEDS), [], feeds, lambda instr, value: seen.update({instr.name: value}))
    assert [x.tolist() for x in results] == [[1, 2]]
    assert feeds.outfeed[0][0].tolist() == seen["y"].tolist() == [-1, -2]


@pytest.mark.parametrize(("queue", "words"), [([], "queue is empty"), ([[f32(1)]], r"holds \[f32\[1\]\]")])
def test_a_bad_infeed_is_an_error(queue, words):
    with pytest.raises(HloError, match=f"infeed %fed: .*{words}"):
        evaluate_module(module(FEEDS), [], Feeds(queue))


def test_run_time_sizes_flow_through_ops():
    body = """
        p = f32[4,2] parameter(0)
        n = s32[] parameter(1)
        x = f32[<=4,2] set-dimension-size(p, n), dimensions={0}
        y = f32[<=4,2] add(x, p)
        flat = f32[<=8] reshape(y)
        zero = f32[] constant(0)
        sum = f32[] reduce(flat, zero), dimensions={0}, to_apply=add
        size = s32[] get-dimension-size(flat), dimensions={0}
        gram = f32[2,2] dot(x, p), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        ROOT out = (f32[<=8], f32[], s32[], f32[2,2]) tuple(flat, sum, size, gram)"""
    p = f32([1, 2], [3, 4], [5, 6], [7, 8])
    assert run(body, p, np.int32(2), callees=ADD) == [[2, 4, 6, 8], 20, 4, [[10, 14], [14, 20]]]
    assert run(body, p, np.int32(-1), callees=ADD) == [[], 0, 0, [[0, 0], [0, 0]]]


@pytest.mark.parametrize(
    ("algorithm", "state", "shape", "bits", "next_state"),
    [
        ("default", [1, 2], "u32[5]", [2100602697, 2847456232, 2074354647, 800269529, 1828267006], [1, 4]),
        ("philox", [1, 2, 3], "u64[3]", [5869932932755744586, 13107052260063114245, 8234580641674714347], [1, 4, 3]),
        ("three_fry", [1, 2], "u32[2,2]", [[43444564, 3979645651], [2150618427, 3745730563]], [1, 4]),
    ],
)
def test_random_bits_are_those_of_xla(algorithm, state, shape, bits, next_state):
    body = f"""
        s = u64[{len(state)}] parameter(0)
        ROOT r = (u64[{len(state)}], {shape}) rng-bit-generator(s), algorithm=rng_{algorithm}"""
    assert run(body, np.array(state, np.uint64)) == [next_state, bits]


@pytest.mark.parametrize(
    ("type", "distribution", "mean", "deviation"),
    [("f32", "uniform", 4, 1.155), ("s8", "uniform", 3.5, 1.118), ("f64", "normal", 2, 6)],
)
def test_rng_has_its_distribution_and_advances(type, distribution, mean, deviation):
    body = f"""
        a = {type}[] constant(2)
        b = {type}[] constant(6)
        x = {type}[20000] rng(a, b), distribution=rng_{distribution}
        y = {type}[20000] rng(a, b), distribution=rng_{distribution}
        ROOT out = ({type}[20000], {type}[20000]) tuple(x, y)"""
    x, y = run(body)
    assert x != y
    np.testing.assert_allclose([np.mean(x), np.std(x)], [mean, deviation], rtol=0.05)


def test_a_chain_deeper_than_the_stack():
    lines = [f"x{i + 1} = f32[] negate(x{i})" for i in range(3001)]
    assert run("\n".join(["x0 = f32[] parameter(0)", *lines]), np.float32(1)) == [-1]
