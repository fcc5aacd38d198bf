import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend import tight_loops
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM

STATE = "(s32[], f32[3], f32[3], f32[500,3], s32[])"
MODULE = f"""HloModule m
twice {{ x = f32[3] parameter(0)  ROOT y = f32[3] reverse(x), dimensions={{0}} }}
same {{ x = f32[3] parameter(0)  ROOT y = f32[3] negate(x) }}
test {{
  s = {STATE} parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] get-tuple-element(s), index=4
  ROOT more = pred[] compare(i, n), direction=LT
}}
body {{
  s = {STATE} parameter(0)
  i = s32[] get-tuple-element(s), index=0
  a = f32[3] get-tuple-element(s), index=1
  b = f32[3] get-tuple-element(s), index=2
  rows = f32[500,3] get-tuple-element(s), index=3
  n = s32[] get-tuple-element(s), index=4
  zero = s32[] constant(0)
  one = s32[] constant(1)
  odd = s32[] and(i, one)
  c = f32[3] conditional(odd, a, a), branch_computations={{twice, same}}
  row = f32[1,3] reshape(c)
  updated = f32[500,3] dynamic-update-slice(rows, row, i, zero)
  next = s32[] add(i, one)
  ROOT t = {STATE} tuple(next, b, c, updated, n)
}}
ENTRY main {{
  a = f32[3] parameter(0)
  b = f32[3] parameter(1)
  rows = f32[500,3] parameter(2)
  n = s32[] parameter(3)
  zero = s32[] constant(0)
  t = {STATE} tuple(zero, a, b, rows, n)
  ROOT w = {STATE} while(t), condition=test, body=body
}}"""


@pytest.mark.parametrize("turns", [0, 1, 37])
@pytest.mark.parametrize("work_between_pauses", [100, 1 << 23])
def test_state_survives_swaps_branches_and_pauses(turns, work_between_pauses, monkeypatch):
    monkeypatch.setattr(tight_loops, "_WORK_BETWEEN_PAUSES", work_between_pauses)
    module, rng = hlo_tools.parse(MODULE), np.random.default_rng(0)
    arguments = [*(rng.normal(size=dims).astype(np.float32) for dims in (3, 3, (500, 3))), np.int32(turns)]
    results = (hlo_tools.compile(module, platform=name).run(arguments) for name in ("cpu", "interpreter"))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


def collatz_lengths():
    """For each odd number of the argument, the steps to 1: a loop of unknown length, in a branch, in a loop."""
    b = hlo_tools.Builder()

    def collatz_step(b, state):
        n = state[0]
        return b.select(b.compare(b.and_(n, 1), 0, direction="EQ"), n / 2, n * 3 + 1), state[1] + 1

    def length(b, n):
        return b.while_((n, 0), condition=lambda b, state: state[0] > 1, body=collatz_step)[1] * 2 + n

    def visit(b, state):
        i, numbers = state[0], state[1]
        n = b.reshape(b.dynamic_slice(numbers, i, dynamic_slice_sizes=[1]), shape="s32[]")
        found = b.conditional(b.and_(n, 1), n, n, branch_computations=[lambda b, n: -n, length])
        return i + 1, b.dynamic_update_slice(numbers, b.reshape(found + i, shape="s32[1]"), i), state[2] + found

    return b.build(b.while_((0, b.parameter("s32[70]"), 0), condition=lambda b, state: state[0] < 70, body=visit))


@pytest.mark.parametrize("work_between_pauses", [1, 40, 1 << 23])
def test_inner_loops_of_unknown_length_go_on_where_they_paused(work_between_pauses, monkeypatch):
    monkeypatch.setattr(tight_loops, "_WORK_BETWEEN_PAUSES", work_between_pauses)
    module, numbers = collatz_lengths(), np.arange(70, dtype=np.int32) % 24
    optimized = PLATFORM.optimize(collatz_lengths(), Options())
    assert [loop.parent for loop in tight_loops.find_tight_loops(optimized)] == [optimized.entry]
    results = (hlo_tools.compile(module, platform=name).run([numbers]) for name in ("cpu", "interpreter"))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_a_branch_that_hands_on_a_large_array_leaves_its_loop_tight():
    b = hlo_tools.Builder()

    def mark(b, state):
        return b.dynamic_update_slice(state[1], b.constant("s32", [7]), state[0])

    def visit(b, state):
        marked = b.conditional(b.and_(state[0], 1), state[1], state, branch_computations=[lambda b, x: x, mark])
        return state[0] + 1, marked

    module = b.build(b.while_((0, b.parameter("s32[5000]")), condition=lambda b, state: state[0] < 5000, body=visit))
    _, marked = hlo_tools.compile(module).run([np.zeros(5000, np.int32)])
    assert marked.tolist() == [0, 7] * 2500
    assert len(tight_loops.find_tight_loops(PLATFORM.optimize(module, Options()))) == 1


def test_the_stack_beyond_an_odd_vector_holds_zeros():
    b = hlo_tools.Builder()
    loop = b.while_(
        (0, b.parameter("f32[41]")), condition=lambda b, s: s[0] < 99, body=lambda b, s: (s[0] + 1, b.sqrt(s[1]))
    )
    text = PLATFORM.stage("llvm")(PLATFORM.optimize(b.build(loop), Options()), Options())
    assert "alloca [192 x i8]" in text
    assert "store <28 x i8> zeroinitializer" in text


def test_an_element_that_is_read_before_a_loop_does_not_keep_its_array():
    b = hlo_tools.Builder()

    def clear(b, state):
        return state[0] + 1, b.dynamic_update_slice(state[1], b.constant("s32", [0]), state[0])

    x = -b.parameter("s32[400]")
    first = b.dynamic_slice(x, count := b.parameter("s32[]"), dynamic_slice_sizes=[1])
    cleared = b.while_((count, x), condition=lambda b, state: state[0] < 99, body=clear)
    module = b.build(b.dynamic_update_slice(cleared[1], first, cleared[0]))
    (result,) = hlo_tools.compile(module).run([np.arange(400, dtype=np.int32), np.int32(7)])
    assert result[[6, 7, 99, 100]].tolist() == [-6, 0, -7, -100]
    copies = [x for x in PLATFORM.optimize(module, Options()).instructions() if x.opcode == "copy"]
    assert [x.name for x in copies if x.array.size > 1] == []


def test_no_call_and_no_stack_copy_is_left():
    module = PLATFORM.optimize(hlo_tools.parse(MODULE), Options())
    assert "alwaysinline" in PLATFORM.stage("llvm-before-optimizations")(module, Options())
    text = PLATFORM.stage("llvm")(module, Options())
    assert "@loop0" in text
    assert ".inlined(" not in text
    assert "alloca" not in text


@pytest.mark.parametrize("start", [-7, 3, 90])
def test_a_counted_loop_starts_from_its_constants_and_still_clamps(start):
    b = hlo_tools.Builder()

    def add(b, state):
        element = b.reshape(b.dynamic_slice(state[2], state[0], dynamic_slice_sizes=[1]), shape="s32[]")
        return state[0] + 1, state[1] * 3 + element, state[2]

    module = b.build(b.while_((start, -5, b.parameter("s32[50]")), condition=lambda b, s: s[0] < 80, body=add))
    arguments = [np.arange(50, dtype=np.int32) ** 2]
    results = (hlo_tools.compile(module, platform=name).run(arguments) for name in ("cpu", "interpreter"))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("work_between_pauses", [100, 1 << 23])
def test_a_short_inner_loop_is_unrolled_with_its_constants(work_between_pauses, monkeypatch):
    monkeypatch.setattr(tight_loops, "_WORK_WORTH_UNROLLING", 1)
    monkeypatch.setattr(tight_loops, "_WORK_BETWEEN_PAUSES", work_between_pauses)
    b = hlo_tools.Builder()

    def mix(b, state):
        return state[0] + 1, b.shift_left(state[1], state[2]) + state[1] + state[0], state[3], state[2]

    def visit(b, state):
        shifts = b.constant("s32", [3, 40]), b.constant("s32", [-1, 7])
        return state[0] + 1, b.while_((0, state[1], *shifts), condition=lambda b, s: s[0] < 5, body=mix)[1]

    module = b.build(b.while_((0, b.parameter("s32[2]")), condition=lambda b, s: s[0] < 30, body=visit))
    (loop,) = tight_loops.find_tight_loops(PLATFORM.optimize(module, Options()))
    assert list(tight_loops._unrolled_loops(loop).values()) == [5]
    arguments = [np.array([11, -4], np.int32)]
    results = (hlo_tools.compile(module, platform=name).run(arguments) for name in ("cpu", "interpreter"))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)
