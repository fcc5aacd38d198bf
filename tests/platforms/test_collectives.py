"""Collectives on several devices, against values worked out here, on both platforms."""

import sys
import traceback

import ml_dtypes
import numpy as np
import pytest

import hlo_tools
from hlo_tools import Feeds, HloError
from hlo_tools.runtime.distributed.devices import _DeviceScheduler

pytestmark = pytest.mark.parametrize("platform", ["interpreter", "cpu"])

REDUCERS = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] maximum(a, b) }
last { a = f32[] parameter(0)  ROOT b = f32[] parameter(1) }
half { a = bf16[] parameter(0)  b = bf16[] parameter(1)  ROOT r = bf16[] add(a, b) }
"""
RING = "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1},{1,2},{2,3},{3,0}}}"
X = np.arange(16, dtype=np.float32).reshape(4, 4) ** 2  # a row for each device


def build(platform, body, header="replica_count=4", others="", **keywords):
    text = f"HloModule m{', ' * bool(header)}{header}\n{REDUCERS}\n{others}\nENTRY main {{\n{body}\n}}"
    return hlo_tools.compile(hlo_tools.parse(text), platform, **keywords)


def run(platform, body, *, rows=X, **keywords):
    """The results by leaf, and then by device."""
    executable = build(platform, f"x = f32[{rows.shape[1]}] parameter(0)\n{body}", **keywords)
    return [np.stack(leaf).tolist() for leaf in zip(*executable.run_devices([[row] for row in rows]), strict=True)]


def by_group(groups, combine):
    found = {device: combine(X[list(group)]).tolist() for group in groups for device in group}
    return [found[device] for device in range(4)]


@pytest.mark.parametrize(
    ("attributes", "groups"),
    [
        ("replica_groups={}", [(0, 2), (1, 3)]),
        ("replica_groups={{1,0}}", [(2, 0), (3, 1)]),
        ("channel_id=1, replica_groups={{0},{1}}", [(0, 1), (2, 3)]),
        ("channel_id=1, replica_groups={}", [(0, 1, 2, 3)]),
        ("channel_id=1, replica_groups={{3,0},{1,2}}, use_global_device_ids=true", [(3, 0), (1, 2)]),
        ("channel_id=1, replica_groups=[2,2]<=[2,2]T(1,0), use_global_device_ids=true", [(0, 2), (1, 3)]),
    ],
)
def test_each_mode_of_groups(platform, attributes, groups):
    size = 4 * len(groups[0])
    body = f"""g = f32[{size}] all-gather(x), dimensions={{0}}, {attributes}
        r = f32[4] all-reduce(x), to_apply=last, {attributes}
        ROOT t = (f32[{size}], f32[4]) tuple(g, r)"""
    gathered, last = run(platform, body, header="replica_count=2, num_partitions=2", partitioned=True)
    assert gathered == by_group(groups, np.ravel)
    assert last == by_group(groups, lambda rows: rows[-1])


def test_ids_and_a_permute_within_each_replica(platform):
    body = """r = u32[] replica-id()  p = u32[] partition-id()
        y = f32[4] collective-permute(x), channel_id=1, source_target_pairs={{0,1}}
        ROOT t = (u32[], u32[], f32[4]) tuple(r, p, y)"""
    replicas, partitions, moved = run(platform, body, header="replica_count=2, num_partitions=2")
    assert (replicas, partitions) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert moved == [[0] * 4, X[0].tolist(), [0] * 4, X[2].tolist()]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("f32[4] all-reduce(x), replica_groups={{0},{3,1,2}}, to_apply=add", [X[0], *[X[1:].sum(0)] * 3]),
        ("f32[1] reduce-scatter(x), dimensions={0}, to_apply=add", X.sum(0)[:, None]),
        ("f32[4] all-to-all(x), dimensions={0}", X.T),
        ("f32[4] collective-broadcast(x), replica_groups={{2,0,1}}", [X[2], X[2], X[2], X[0] * 0]),
        ("f32[4] collective-broadcast(x, one), replica_groups={{0,1},{3,2}}, has_dynamic_root=true", X[[1, 1, 2, 2]]),
    ],
)
def test_forms(platform, body, expected):
    assert run(platform, f"one = s32[1] constant({{1}})\nROOT y = {body}") == [np.array(expected).tolist()]


def test_tuples_and_asynchronous_forms(platform):
    body = """n = f32[4] negate(x)
        a = (f32[4], f32[4]) all-reduce-start(x, n), to_apply=max
        g = (f32[4], f32[16]) all-gather-start(x), dimensions={0}
        p = (f32[4], f32[4], u32[], u32[]) collective-permute-start(x), source_target_pairs={{0,3},{3,0},{1,1},{2,2}}
        s = ((f32[4]), f32[1]) reduce-scatter-start(x), dimensions={0}, to_apply=add
        sd = f32[1] reduce-scatter-done(s)
        pd = f32[4] collective-permute-done(p)
        gd = f32[16] all-gather-done(g)
        ad = (f32[4], f32[4]) all-reduce-done(a)
        e = (f32[4], f32[4]) all-to-all(x, n), replica_groups={{0,1},{2,3}}
        ROOT t = ((f32[4], f32[4]), f32[16], f32[4], f32[1], (f32[4], f32[4])) tuple(ad, gd, pd, sd, e)"""
    sign = np.array([[1], [-1], [1], [-1]])
    expected = [[X[3]] * 4, [-X[0]] * 4, [X.ravel()] * 4, X[[3, 1, 2, 0]], X.sum(0)[:, None]]
    expected += [X[[0, 0, 2, 2]] * sign, X[[1, 1, 3, 3]] * sign]
    assert run(platform, body) == [np.array(leaf).tolist() for leaf in expected]


def test_a_large_sum_has_the_same_bits_everywhere_and_every_time(platform):
    rows = np.random.default_rng(0).standard_normal((5, 10_001), np.float32)
    body = "ROOT y = f32[10001] all-reduce(x), to_apply=add"
    (first,), (second,) = (run(platform, body, rows=rows, header="replica_count=5") for _ in range(2))
    assert first == second == [first[0]] * 5
    np.testing.assert_allclose(first[0], rows.sum(0), atol=1e-5)


def test_a_sum_of_narrow_floats_is_rounded_once(platform):
    executable = build(platform, "x = bf16[] parameter(0)  ROOT y = bf16[] all-reduce(x), to_apply=half")
    results = executable.run_devices([[np.array(x, ml_dtypes.bfloat16)] for x in (256, 1, 1, -256)])
    assert [float(y) for (y,) in results] == [2.0] * 4


def test_a_sum_of_dynamic_arrays(platform):
    executable = build(platform, "x = f32[<=4] parameter(0)  ROOT y = f32[<=4] all-reduce(x), to_apply=add")
    results = executable.run_devices([[row[:3]] for row in X])
    assert [y.tolist() for (y,) in results] == [X.sum(0)[:3].tolist()] * 4


def test_an_absurd_count_of_devices_is_refused(platform):
    with pytest.raises(HloError, match="is for 1000000000 devices"):
        run(platform, "ROOT y = f32[4] all-reduce(x), to_apply=add", header="replica_count=1000000000")


def test_ragged_all_to_all(platform):
    body = """x = f32[4] parameter(0)  o = f32[4] parameter(1)
        a = s32[2] parameter(2)  b = s32[2] parameter(3)  c = s32[2] parameter(4)  d = s32[2] parameter(5)
        ROOT y = f32[4] ragged-all-to-all(x, o, a, b, c, d), replica_groups={{0,1}}"""
    extents = np.array([[[0, 1], [1, 2], [0, 0], [1, 1]], [[0, 1], [1, 1], [1, 2], [2, 1]]], np.int32)
    args = [[X[device], np.full(4, -1, np.float32), *extents[device]] for device in range(2)]
    results = build(platform, body, header="").run_devices(args)
    assert [y.tolist() for (y,) in results] == [[0, 16, -1, -1], [1, 4, 25, -1]]


def test_a_permute_of_a_slice_in_place(platform):
    body = """one = s32[] constant(1)  two = s32[] constant(2)  at = (s32[]) tuple(one)  to = (s32[]) tuple(two)
        ROOT y = f32[4] collective-permute(x, x, at, to), source_target_pairs={{0,1}}, slice_sizes={{2}}"""
    assert run(platform, body) == [[X[0].tolist(), [16, 25, 1, 4], *X[2:].tolist()]]


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ("{0,1}", [X[0], [9, 25, 36, 0], X[2], X[3]]),
        ("{1,0},{1,2},{3,2}", [[0, 1, 4, 16], X[1], [144, 81, 100, 49], X[3]]),
    ],
)
def test_a_permute_of_several_slices(platform, pairs, expected):
    body = f"""first = s32[] constant(0)  last = s32[] constant(9)  a = (s32[]) tuple(first)  z = (s32[]) tuple(last)
        at = ((s32[]), (s32[])) tuple(a, z)  to = ((s32[]), (s32[])) tuple(z, a)
        ROOT y = f32[4] collective-permute(x, x, at, to), source_target_pairs={{{pairs}}},
          slice_sizes={{{{1}},{{1}}}}"""
    assert run(platform, body) == [np.array(expected).tolist()]


def test_a_permute_of_slices_of_several_arrays(platform):
    body = """one = s32[] constant(1)  a = (s32[]) tuple(one)  at = ((s32[]), (s32[])) tuple(a, a)
        n = s32[4] convert(x)  both = (f32[4], s32[4]) tuple(x, n)
        ROOT y = (f32[4], s32[4]) collective-permute(both, both, at, at), source_target_pairs={{0,1}}, slice_sizes="""
    assert [rows[1] for rows in run(platform, body + "{{1},{2}}")] == [[16, 1, 36, 49], [16, 1, 4, 49]]
    with pytest.raises(HloError, match="do not suit"):
        run(platform, body + "{{1},{5}}")


def transfers(attributes):
    flight = "(f32[4], u32[], token[])"
    return f"""k = token[] after-all()
        s = {flight} send(x, k), {attributes}  sent = token[] send-done(s), {attributes}
        r = {flight} recv(sent), {attributes}  d = (f32[4], token[]) recv-done(r), {attributes}
        ROOT y = f32[4] get-tuple-element(d), index=0"""


def test_a_channel_without_pairs_stays_on_its_device(platform):
    assert run(platform, transfers("channel_id=1")) == [X.tolist()]
    assert run(platform, transfers("channel_id=1"), rows=X[1:2], header="") == [X[1:2].tolist()]
    with pytest.raises(HloError, match="an earlier send"):
        run(platform, transfers("channel_id=1").replace("channel_id=1", "channel_id=2", 2))


@pytest.mark.parametrize("header", ["", "num_partitions=2"])
def test_transfers_with_the_host_use_the_feeds(platform, header):
    body = transfers("channel_id=1, is_host_transfer=true").replace("after-all()", "get-tuple-element(i), index=1")
    body = f"x = f32[4] parameter(0)  t = token[] after-all()  i = (f32[4], token[]) infeed(t)  {body}"
    feeds = Feeds([[X[1]], [X[2]]])
    (result,) = build(platform, body, header).run([X[0]], feeds=feeds)
    assert [result.tolist(), *(entry.tolist() for (entry,) in feeds.outfeed)] == [X[2].tolist(), X[0].tolist()]


@pytest.mark.parametrize(("devices", "size"), [(32, 3), (32, 1001), (4, 10001)])
def test_an_all_reduce_sends_little_and_keeps_its_order(platform, devices, size, monkeypatch):
    sent, post = [], _DeviceScheduler.post
    monkeypatch.setattr(
        _DeviceScheduler, "post", lambda scheduler, x: (sent.extend(x.payloads.values()), post(scheduler, x))
    )
    rows = tree = np.random.default_rng(0).standard_normal((devices, size), np.float32)
    while len(tree) > 1:
        tree = tree[::2] - tree[1::2]
    body = f"ROOT y = f32[{size}] all-reduce(x), to_apply=minus"
    minus = "minus { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] subtract(a, b) }"
    assert run(platform, body, rows=rows, header=f"replica_count={devices}", others=minus) == [tree.tolist() * devices]
    assert len(sent) >= devices
    assert len(sent) <= 4 * devices or sum(x.nbytes for (x,) in sent) < 2.01 * rows.nbytes


def test_a_transfer_in_flight_crosses_the_turns_of_a_loop(platform):
    flight = "(f32[4], u32[], token[])"
    state = f"(s32[], {flight}, {flight})"
    begin = f"""k = token[] after-all()
        r = {flight} recv(k), channel_id=1, {RING}
        s = {flight} send(x, k), channel_id=1, {RING}"""
    end = f"""r0 = {flight} get-tuple-element(w), index=1  s0 = {flight} get-tuple-element(w), index=2
        rd = (f32[4], token[]) recv-done(r0), channel_id=1  sd = token[] send-done(s0), channel_id=1"""
    others = f"""
        more {{ w = {state} parameter(0)  i = s32[] get-tuple-element(w), index=0  n = s32[] constant(2)
            ROOT c = pred[] compare(i, n), direction=LT }}
        turn {{ w = {state} parameter(0)  {end}  x = f32[4] get-tuple-element(rd), index=0  {begin}
            i = s32[] get-tuple-element(w), index=0  one = s32[] constant(1)  j = s32[] add(i, one)
            ROOT t = {state} tuple(j, r, s) }}"""
    body = f"""{begin}  z = s32[] constant(0)  t = {state} tuple(z, r, s)
        w = {state} while(t), condition=more, body=turn  {end}  ROOT y = f32[4] get-tuple-element(rd), index=0"""
    assert run(platform, body, others=others) == [np.roll(X, 3, 0).tolist()]


def diverging(platform, first, others):
    """Device 0 takes one branch, and the others another."""
    branches = "\n".join(f"{name} {{ x = f32[4] parameter(0)  {x} }}" for name, x in [("one", first), ("two", others)])
    body = """id = u32[] replica-id()  zero = u32[] constant(0)  is = pred[] compare(id, zero), direction=EQ
        ROOT y = f32[4] conditional(is, x, x), true_computation=one, false_computation=two"""
    return run(platform, body, others=branches)


def test_equal_collectives_in_different_branches_meet_in_their_order(platform):
    both = """n = f32[4] add(x, x)  a = f32[4] all-to-all(x), dimensions={0}  b = f32[4] all-to-all(n), dimensions={0}
        ROOT y = f32[4] subtract"""
    assert diverging(platform, f"{both}(a, b)", f"{both}(b, a)") == [(X.T * [[-1], [1], [1], [1]]).tolist()]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("all-reduce(x), to_apply=max", "devices 1, 2, 3 at all-reduce %theirs, for device 0"),
        ("all-to-all(x), dimensions={0}", "devices 1, 2, 3 at all-to-all %theirs, for device 0"),
        ("negate(x)", "devices 1, 2, 3 at the end of the module"),
    ],
)
def test_devices_that_wait_for_different_collectives_are_named(platform, other, words):
    with pytest.raises(HloError, match="device 0 at all-reduce %mine, for devices 1, 2, 3") as caught:
        diverging(platform, "ROOT mine = f32[4] all-reduce(x), to_apply=add", f"ROOT theirs = f32[4] {other}")
    assert words in str(caught.value)
    stacks = [traceback.extract_stack(frame) for frame in sys._current_frames().values()]
    assert not [stack for stack in stacks if any(frame.name == "_thread_main" for frame in stack)]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (f"s = (f32[4], u32[], token[]) send(x, k), channel_id=1, {RING}", "ended without receiving.*send %s"),
        ("s = (f32[4], u32[], token[]) send(x, k), channel_id=1", "ended without receiving.*send %s"),
        (f"s = (f32[4], u32[], token[]) send(x, k), {RING.replace('3,0', '0,0')}", "not a list of pairs"),
        ("g = f32[8] all-gather(x), dimensions={0}", "all-gather %g.*group of 2 devices.*has 4"),
        ("g = f32[2] reduce-scatter(x), dimensions={0}, to_apply=add", "reduce-scatter %g.*group of 2 devices"),
        ('c = f32[4] custom-call(x), custom_call_target="hlo_tools.collect"', "damaged"),
    ],
)
def test_faults_are_reported(platform, body, words):
    with pytest.raises(HloError, match=words):
        run(platform, f"k = token[] after-all()\nROOT {body}")


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_header_without_counts_leaves_them_to_the_run(platform, partitioned):
    body = f"ROOT y = f32[4] all-reduce(x), {'channel_id=1, ' * partitioned}to_apply=add"
    assert run(platform, body, header="", partitioned=partitioned) == [[X.sum(0).tolist()] * 4]


def test_run_gives_all_replicas_the_same_arguments_and_feeds(platform):
    body = """x = f32[4] parameter(0)  k = token[] after-all()  i = (f32[4], token[]) infeed(k)
        fed = f32[4] get-tuple-element(i), index=0  both = f32[4] add(x, fed)
        ROOT y = f32[4] all-reduce(both), to_apply=add  o = token[] outfeed(y, k)"""
    feeds = Feeds([[X[1]]])
    (result,) = build(platform, body).run([X[0]], feeds=feeds)
    assert [result.tolist()] == [entry.tolist() for (entry,) in feeds.outfeed] == [(4 * (X[0] + X[1])).tolist()]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([[X[0]]] * 3, "each of its 4 replica.*got 3"),
        ([[X[0]], [X[1]], [X], [X[3]]], r"on device 2 must be f32\[4\]"),
        (X, "a list of arrays for each device"),
    ],
)
def test_bad_arguments_are_reported(platform, args, words):
    with pytest.raises(HloError, match=words):
        build(platform, "ROOT x = f32[4] parameter(0)").run_devices(args)


def test_a_sharded_module_takes_global_arrays_for_each_replica(platform):
    body = """x = f32[7] parameter(0), sharding={devices=[2]<=[2]}
        ROOT y = f32[7] multiply(x, x), sharding={devices=[2]<=[2]}"""
    rows = np.arange(14, dtype=np.float32).reshape(2, 7)
    for _ in range(2):  # the second time from the cache
        executable = build(platform, body, header="replica_count=2, num_partitions=2")
        assert executable.run([rows[1]])[0].tolist() == (rows[1] ** 2).tolist()
        assert [y.tolist() for (y,) in executable.run_devices([[row] for row in rows])] == (rows**2).tolist()


def test_run_warns_when_it_drops_results_that_differ(platform):
    text = "HloModule m, num_partitions=2\nENTRY main {\n ROOT id = u32[] partition-id()\n}"
    with pytest.warns(UserWarning, match="device 1 of .* run_devices") as caught:
        assert hlo_tools.compile(hlo_tools.parse(text), platform=platform).run([]) == [0]
    assert caught[0].filename == __file__
