"""Scheduling, copy insertion and buffer assignment, on modules that are already fused."""

import itertools
import random

import pytest

import hlo_tools
from hlo_tools.backend.buffers import arena as packing
from hlo_tools.backend.buffers.arena import LiveRange, pack
from hlo_tools.backend.buffers.assignment import BufferAssignment
from hlo_tools.ir import ops

V = "f32[1024]"
CALLEES = f"""
update {{
  x = {V} parameter(0)
  zero = s32[] constant(0)
  patch = f32[2] constant({{1, 2}})
  ROOT y = {V} dynamic-update-slice(x, patch, zero)
}}
flip {{
  x = {V} parameter(0)
  ROOT y = {V} reverse(x), dimensions={{0}}
}}
negate {{
  x = {V} parameter(0)
  ROOT y = {V} negate(x)
}}
forever {{
  state = ({V}, {V}) parameter(0)
  ROOT yes = pred[] constant(true)
}}
"""


def update(x):
    return f"{V} fusion({x}), kind=kLoop, calls=update, output_to_operand_aliasing={{{{}}: (0, {{}})}}"


def flip(x):
    return f"{V} fusion({x}), kind=kLoop, calls=flip"


def negate(x):
    return f"{V} fusion({x}), kind=kLoop, calls=negate"


def planned(*lines, header="", callees=""):
    text = (
        f"HloModule m{header}\n{CALLEES}\n{callees}\nENTRY main {{\np = {V} parameter(0)\n" + "\n".join(lines) + "\n}"
    )
    module = hlo_tools.run_passes(hlo_tools.parse(text), ["hlo-memory-scheduler", "copy-insertion"])
    assert hlo_tools.run_passes(module, ["copy-insertion"]).to_text() == module.to_text()
    return module


def loop(*body, callees=""):
    """The body of a loop over the state (a, b), and the module."""
    unpack = f"a = {V} get-tuple-element(s), index=0\nb = {V} get-tuple-element(s), index=1"
    callees += f"\nbody {{\ns = ({V}, {V}) parameter(0)\n{unpack}\n" + "\n".join(body) + "\n}"
    entry = f"first = ({V}, {V}) tuple(p, p)", f"ROOT w = ({V}, {V}) while(first), condition=forever, body=body"
    module = planned(*entry, callees=callees)
    return next(x for x in module.computations() if x.name == "body"), module


def copies(computation):
    return [instr for instr in computation if isinstance(instr.op, ops.Copy)]


def test_an_argument_is_copied_once_for_a_chain_of_updates():
    module = planned(f"a = {update('p')}", f"ROOT b = {update('a')}")
    assert [copy.operands[0].name for copy in copies(module.entry)] == ["p"]
    assert BufferAssignment(module, {}, 64).arena_bytes == 0


def test_readers_are_scheduled_ahead_of_an_update():
    module = planned(f"a = {flip('p')}", f"b = {update('a')}", f"c = {flip('a')}", f"ROOT t = ({V}, {V}) tuple(b, c)")
    assert [instr.name for instr in module.entry] == ["p", "a", "c", "b", "t"]


def test_a_value_that_outlives_its_update_is_copied():
    module = planned(f"a = {flip('p')}", f"b = {update('a')}", f"ROOT t = ({V}, {V}) tuple(a, b)")
    assert [copy.operands[0].name for copy in copies(module.entry)] == ["a"]


def test_results_are_apart_from_arguments_and_from_each_other():
    module = planned(f"a = {flip('p')}", f"ROOT t = ({V}, {V}, {V}) tuple(a, p, a)")
    assert sorted(copy.operands[0].name for copy in copies(module.entry)) == ["a", "p"]


@pytest.mark.parametrize(
    ("lines", "result", "count"),
    [
        ([f"c = {update('a')}"], "c, b", 0),
        ([f"c = {negate('a')}", f"d = {flip('a')}"], "c, d", 0),
        ([f"c = {flip('a')}"], "c, b", 1),
        ([], "b, b", 1),
        ([], "b, a", 3),
    ],
)
def test_loop_state_is_copied_only_where_it_must_be(lines, result, count):
    body, _ = loop(*lines, f"ROOT t = ({V}, {V}) tuple({result})")
    assert len(copies(body)) == count


def test_an_update_in_a_branch_of_a_loop_moves_no_data():
    branches = f"yes {{\nx = {V} parameter(0)\nROOT y = {update('x')}\n}}\nno {{\nROOT x = {V} parameter(0)\n}}"
    choice = f"c = {V} conditional(k, a, a), true_computation=yes, false_computation=no"
    body, module = loop("k = pred[] constant(true)", choice, f"ROOT t = ({V}, {V}) tuple(c, b)", callees=branches)
    assignment = BufferAssignment(module, {}, 64)
    assert not copies(body)
    for branch in body.callees():
        live, (copy,) = assignment.liveness[branch], copies(branch)
        assert assignment.of(live.inputs(copy)) == assignment.of(live.held[copy])


@pytest.mark.parametrize(("root", "donations"), [(update("p"), {0: 0}), (negate("p"), {0: 0}), (flip("p"), {})])
def test_an_argument_is_reused_only_if_that_is_safe(root, donations):
    module = planned(f"ROOT a = {root}", header=", input_output_alias={ {}: (0, {}, may-alias) }")
    assert BufferAssignment(module, {}, 64).donations == donations


def test_a_long_chain_needs_two_temporaries():
    lines = [f"v{i} = {flip(f'v{i - 1}' if i else 'p')}" for i in range(1200)]
    assert BufferAssignment(planned(*lines), {}, 64).arena_bytes == 2 * 4096


def test_side_effects_keep_their_order():
    calls = [f'{name} = {V} custom-call(p), custom_call_target="f", custom_call_has_side_effect=true' for name in "ab"]
    module = planned(*calls, f"ROOT t = ({V}, {V}) tuple(b, a)")
    assert [instr.name for instr in module.entry] == ["p", "a", "b", "t"]


@pytest.mark.parametrize("round_size", [7, 4096])
def test_blocks_that_are_live_together_do_not_overlap(round_size, monkeypatch):
    monkeypatch.setattr(packing, "_ROUND", round_size)
    rng = random.Random(round_size)
    ranges = [LiveRange(rng.randint(1, 999), t, t + rng.randrange(30)) for t in rng.choices(range(200), k=200)]
    offsets, total = pack(ranges, 64)
    assert all(at % 64 == 0 and at + block.nbytes <= total for at, block in zip(offsets, ranges, strict=True))
    assert total < sum(block.nbytes for block in ranges) / 4
    for (i, x), (j, y) in itertools.combinations(zip(offsets, ranges, strict=True), 2):
        assert x.last < y.first or y.last < x.first or i + x.nbytes <= j or j + y.nbytes <= i
