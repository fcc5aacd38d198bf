"""Loops that add windows on zeros to a sum: the same bits, and no whole array touched in an iteration."""

import random
import re

import numpy as np
import pytest

import hlo_tools
from hlo_tools.ir import ops
from tests.passes.judging import assert_same_results

PASS = "while-loop-sparse-accumulation"
ROWS, COLUMNS = 96, 12
STATE = f"(s32[], T[{ROWS},{COLUMNS}], T[4,4], s32[4])"


def loop(lines, type="f32", start="0", callees=""):
    """`lines` compute `more` from `sum`, the values `x`, and the indices `k0` to `k3`."""
    indices = "".join(
        f"c{n} = s32[1] slice(ks), slice={{[{n}:{n + 1}]}}  r{n} = s32[] reshape(c{n})  k{n} = add(r{n}, i)\n"
        for n in range(4)
    )
    text = f"""HloModule m
    add {{ a = T[] parameter(0)  b = T[] parameter(1)  ROOT s = add(a, b) }}
    {callees}
    step {{
      state = {STATE} parameter(0)
      i = get-tuple-element(state), index=0  sum = get-tuple-element(state), index=1
      x = get-tuple-element(state), index=2  ks = get-tuple-element(state), index=3
      one = s32[] constant(1)  next = add(i, one)
      zero = T[] constant(0)  zeros = T[{ROWS},{COLUMNS}] broadcast(zero), dimensions={{}}
      turned = T[{COLUMNS},{ROWS}] broadcast(zero), dimensions={{}}
      {indices} {lines}
      ROOT out = tuple(next, more, x, ks)
    }}
    test {{
      state = {STATE} parameter(0)  i = get-tuple-element(state), index=0  n = s32[] constant(3)
      ROOT less = compare(i, n), direction=LT
    }}
    ENTRY main {{
      x = T[4,4] parameter(0)  ks = s32[4] parameter(1)  i = s32[] constant(0)
      start = T[] constant({start})  starts = T[{ROWS},{COLUMNS}] broadcast(start), dimensions={{}}
      first = tuple(i, starts, x, ks)
      last = while(first), condition=test, body=step
      ROOT sum = get-tuple-element(last), index=1
    }}"""
    return hlo_tools.parse(text.replace("T[", f"{type}["))


def random_sum(rng, most=4):
    lines, names = [], []
    for n in range(rng.randint(1, most)):
        rows, columns, i, j = rng.randint(1, 4), rng.randint(1, 4), rng.randrange(4), rng.randrange(4)
        gap, low = rng.randint(0, 1), rng.randint(0, 3)
        padding = f"{low}_{ROWS - low - rows - gap * (rows - 1)}_{gap}x1_{COLUMNS - 1 - columns}"
        lines += [
            f"u{n} = slice(x), slice={{[{4 - rows}:4], [0:{columns}]}}",
            rng.choice(
                [
                    f"t{n} = dynamic-update-slice(zeros, u{n}, k{i}, k{j})",
                    f"t{n} = pad(u{n}, zero), padding={padding}",
                    f"v{n} = dynamic-update-slice(turned, u{n}, k{i}, k{j})\n"
                    f"t{n} = transpose(v{n}), dimensions={{1,0}}",
                ]
            ),
        ]
        names.append(f"t{n}")
    while len(names) > 1:
        rng.shuffle(names)
        lines.append(f"s{len(names)} = add({names.pop()}, {names.pop()})")
        names.append(lines[-1].split()[0])
    return "\n".join([*lines, f"more = add({', '.join(rng.sample(['sum', names[0]], 2))})"])


def branch(name, lines, in_tuple, callees=""):
    """`lines` compute `part`, as those of the loop do."""
    indices = "".join(f"k{n} = get-tuple-element(given), index={n + 1}\n" for n in range(4))
    return f"""{callees}
    {name} {{
      given = (T[4,4], s32[], s32[], s32[], s32[]) parameter(0)  x = get-tuple-element(given), index=0
      zero = T[] constant(0)  zeros = T[{ROWS},{COLUMNS}] broadcast(zero), dimensions={{}}
      turned = T[{COLUMNS},{ROWS}] broadcast(zero), dimensions={{}}
      {indices} {lines}
      {"ROOT out = tuple(k0, part)" if in_tuple else ""}
    }}"""


def random_conditional(rng, name, depth):
    """The lines that compute `name`, and the branches that they call."""
    in_tuple, callees = rng.random() < 0.5, []
    for n, is_zero in enumerate(rng.sample([False, rng.random() < 0.5], 2)):
        lines, inner = f"part = T[{ROWS},{COLUMNS}] broadcast(zero), dimensions={{}}", ""
        if not is_zero and depth and not n:
            lines, inner = random_conditional(rng, "part", depth - 1)
        elif not is_zero:
            *terms, last = random_sum(rng, most=2).splitlines()
            lines = "\n".join(terms).replace(re.findall(r"\b[st]\d", last)[0], "part")
        callees.append(branch(f"branch{depth}_{n}", lines, in_tuple, inner))
    call = f"conditional(k{depth}, passed, passed), branch_computations={{branch{depth}_0, branch{depth}_1}}"
    result = f"both = {call}  {name} = get-tuple-element(both), index=1" if in_tuple else f"{name} = {call}"
    return f"passed = tuple(x, k1, k2, k3, k0)  {result}", "\n".join(callees)


def dense_work(module):
    """The instructions of the loop that touch the whole sum."""
    (body,) = (x.op.body for x in module.entry if isinstance(x.op, ops.While))
    whole = [x for x in body if x.shape.arrays() == [x.shape] and x.array.size == ROWS * COLUMNS]
    kinds = [(x.op.calls.root if isinstance(x.op, ops.Fusion) else x).op.opcode for x in whole]
    return set(kinds) - {"get-tuple-element", "dynamic-update-slice", "scatter", "bitcast"}


def compiled_form(module):
    return hlo_tools.run_passes(module, [PASS, "dce", "fusion", "hlo-memory-scheduler", "copy-insertion"])


@pytest.mark.parametrize("seed", range(12))
def test_overlapping_windows_add_up_to_the_same_bits(seed):
    rng = random.Random(seed)
    module = loop(random_sum(rng), ["f32", "bf16", "s8", "f32"][seed % 4], rng.choice(["0", "100"]))
    changed = compiled_form(module)
    assert dense_work(changed) == set()
    assert_same_results(module, changed, seeds=4)
    inexact = np.random.default_rng(seed).normal(0, 30, (4, 4)).astype(module.entry.parameters[0].array.type.dtype)
    args = [inexact, np.array([0, 1, 2, -1], np.int32)]
    ours, theirs = (hlo_tools.compile(x, "interpreter").run(args)[0] for x in (changed, module))
    assert ours.tobytes() == theirs.tobytes()


SPREAD = "t = dynamic-update-slice(zeros, x, k0, k1)"
SCATTER = """places = s32[4,1] reshape(ks)  rows = T[4,12] pad(x, zero), padding=0_0x4_4
t = scatter(zeros, places, rows), update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0},
  index_vector_dim=1, to_apply=add
more = add(sum, t)"""
RESHAPED = f"""flat = T[{ROWS * COLUMNS}] broadcast(zero), dimensions={{}}  u = T[16] reshape(x)
v = dynamic-update-slice(flat, u, k0)  t = T[{ROWS},{COLUMNS}] reshape(v)  more = add(sum, t)"""
# The gradient of a loop that reads and sets rows of its own state.
READ_THEN_CLEARED = """old = dynamic-slice(sum, k2, k3), dynamic_slice_sizes={4,4}
blank = T[4,4] broadcast(zero), dimensions={}
cleared = dynamic-update-slice(sum, blank, k2, k3)
u = add(old, x)  t = dynamic-update-slice(zeros, u, k0, k1)  more = add(cleared, t)"""


@pytest.mark.parametrize(
    "lines", [SCATTER, RESHAPED, READ_THEN_CLEARED], ids=["scatter", "reshape", "read then cleared"]
)
def test_no_iteration_copies_the_sum(lines):
    module = loop(lines)
    changed = compiled_form(module)
    assert dense_work(changed) == set()
    assert_same_results(module, changed, seeds=4)


@pytest.mark.parametrize(
    ("lines", "start"),
    [
        (f"{SPREAD}  more = add(sum, t)", "-0"),
        (f"{SPREAD}  total = add(sum, t)  more = negate(total)", "0"),
        (f"{SPREAD}  total = add(sum, t)  more = dynamic-update-slice(total, x, k2, k3)", "0"),
    ],
    ids=["at the start", "by negation", "by an update"],
)
def test_a_sum_that_may_hold_minus_zero_stays(lines, start):
    assert "add" in dense_work(hlo_tools.run_passes(loop(lines, start=start), [PASS]))


@pytest.mark.parametrize("seed", range(10))
def test_windows_are_taken_out_of_branches(seed):
    lines, callees = random_conditional(random.Random(seed), "chosen", seed % 2)
    module = loop(f"{lines}  {SPREAD}  all = add(chosen, t)  more = add(sum, all)", callees=callees)
    changed = compiled_form(module)
    assert dense_work(changed) == set()
    x = np.random.default_rng(seed).normal(0, 30, (4, 4)).astype(np.float32)
    x[3, 0] = -0.0
    args = [x, np.array([0, -1, 0, 2], np.int32)]
    ours, theirs = (hlo_tools.compile(x, "interpreter").run(args)[0] for x in (changed, module))
    assert ours.tobytes() == theirs.tobytes()
