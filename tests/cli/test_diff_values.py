"""`hlo-diff --run`, and `hlo-diff` on dump folders."""

import json
from pathlib import Path

import numpy as np
import pytest

from hlo_tools import formats
from hlo_tools.debug.diff.sketches import SketchIndex, sketch_of
from hlo_tools.formats.proto.files import snapshot_bytes

CALLEES = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT s = add(a, b) }
body {
  state = (s32[], f32[200]) parameter(0)
  i = get-tuple-element(state), index=0
  x = get-tuple-element(state), index=1
  one = s32[] constant(1)
  next = add(i, one)
  cap = s32[] constant(CAP)
  held = minimum(i, cap)
  step = f32[] convert(held)
  steps = f32[200] broadcast(step), dimensions={}
  moved = add(x, steps)
  y = sine(moved)
  ROOT out = tuple(next, y)
}
test {
  state = (s32[], f32[200]) parameter(0)
  i = get-tuple-element(state), index=0
  n = s32[] constant(5)
  ROOT more = compare(i, n), direction=LT
}
"""
LINES = {
    "c": "f32[] constant(0.5)",
    "cs": "f32[200] broadcast(c), dimensions={}",
    "twice": "add(x, x)",
    "thrice": "add(twice, x)",
    "scaled": "multiply(thrice, cs)",
    "bent": "tanh(scaled)",
    "start": "s32[] constant(0)",
    "state": "tuple(start, bent)",
    "loop": "while(state), condition=test, body=body",
    "last": "get-tuple-element(loop), index=1",
    "zero": "f32[] constant(0)",
    "total": "reduce(last, zero), dimensions={0}, to_apply=add",
    "out": "tuple(total, bent, scaled)",
}
REFACTORED = {"twice": "exponential(x)", "thrice": "log(twice)", "c": "f32[] constant(1.5)"}


def module(path, cap=9, name="m", **changes):
    """Line n of the entry comes from line n of a Python file of the same name."""
    lines = [
        f'{key} = {text}, metadata={{source_file="{Path(path).stem}.py" source_line={n}}}'
        for n, (key, text) in enumerate((LINES | changes).items(), 1)
    ]
    Path(path).parent.mkdir(exist_ok=True)
    entry = "\n".join(["ENTRY main {", "x = f32[200] parameter(0)", *lines, "}"])
    Path(path).write_text(f"HloModule {name}\n{CALLEES.replace('CAP', str(cap))}{entry}")


def difference(shell, flags="", status=1, **changes):
    module("a.hlo")
    module("b.hlo", **changes)
    return json.loads(shell(f"hlo-diff --run a.hlo b.hlo --json {flags}", status=status).stdout)


@pytest.mark.parametrize(
    ("changes", "name", "line"),
    [
        ({"bent": "sine(scaled)"}, "bent", 6),
        (REFACTORED | {"bent": "sine(scaled)"}, "bent", 6),
        ({"c": "f32[] constant(0.6)"}, "scaled", 5),
        ({"c": "f32[] constant(0.50003)"}, "scaled", 5),
    ],
    ids=["operation", "after a harmless rewrite", "constant", "within the default bounds"],
)
def test_the_first_new_value_that_matters_is_named_on_both_sides(shell, changes, name, line):
    found = difference(shell, **changes)["first_difference"]
    assert (found["instruction"], found["source"]) == (name, f"b.py:{line}")
    assert found["counterpart"]["source"] == f"a.py:{line}"


def test_a_value_in_a_loop_has_its_iteration_and_the_line_of_the_loop(shell):
    found = difference(shell, cap=2)["first_difference"]
    assert (found["instruction"], found["source"], found["callers"][0]["iteration"]) == ("moved", "b.py:9", 3)
    assert found["operands"][0]["same_as"]["callers"][0]["iteration"] == 2
    assert "in iteration 3 of %loop" in shell("hlo-diff --run a.hlo b.hlo", status=1).stdout


def test_swapped_results_are_no_new_values(shell):
    found = difference(shell, out="tuple(total, scaled, bent)")["first_difference"]
    assert found["same_as"]["instruction"] == found["instruction"]
    assert "1 more." in shell("hlo-diff --run a.hlo b.hlo --top=1", status=1).stdout


def test_a_rewrite_that_only_rounds_differently_is_the_same(shell):
    module("a.hlo", scaled="divide(thrice, cs)", c="f32[] constant(3)")
    module("b.hlo", scaled="copy(x)")
    data = json.loads(shell("hlo-diff --run a.hlo b.hlo --json").stdout)
    assert (data["same"], data["rounding_explains"], data["first_difference"]) == (True, True, None)
    strict = "hlo-diff --run a.hlo b.hlo --abs_error_bound=0 --rel_error_bound=0"
    assert "Rounding explains it" in shell(strict, status=1).stdout
    shell(f"{strict} --accept_rounding")


def test_given_bounds_alone_decide(shell):
    assert difference(shell, "--abs_error_bound=0.01", 0, c="f32[] constant(0.50003)")["same"]


def test_real_arguments(shell):
    np.save("x.npy", np.full(200, -1, np.float32))
    assert difference(shell, "--inputs=x.npy", bent="abs(scaled)")["first_difference"]["values"][0] == 1.5


def test_what_another_device_sends_is_blamed_there(shell):
    for name, device in (("a", 7), ("b", 1)):
        Path(f"{name}.hlo").write_text(f"""HloModule m, replica_count=2
        add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT s = add(a, b) }}
        ENTRY main {{
          x = f32[] parameter(0)  id = u32[] replica-id()  odd = u32[] constant({device})
          is_odd = compare(id, odd), direction=EQ
          extra = f32[] convert(is_odd)
          y = add(x, extra)
          ROOT all = all-reduce(y), replica_groups={{}}, to_apply=add
        }}""")
    data = json.loads(shell("hlo-diff --run a.hlo b.hlo --json", status=1).stdout)
    assert data["first_difference"]["instruction"] == "is_odd"


def entry(path, *lines, header="", name="main"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join([f"HloModule m{header}", f"ENTRY {name} {{", *lines, "}"]))


def test_dynamic_sizes(shell):
    for name, size, opcode in (("a", 3, "add"), ("b", 3, "subtract"), ("c", 5, "add")):
        start = f"x = f32[8] parameter(0)  n = s32[] constant({size})"
        cut = "d = f32[<=8] set-dimension-size(x, n), dimensions={0}"
        entry(f"{name}.hlo", start, cut, "y = sine(d)", f"r = {opcode}(d, y)")
    found = json.loads(shell("hlo-diff --run a.hlo b.hlo --json", status=1).stdout)["first_difference"]
    assert [x["instruction"] for x in (found, *found["operands"])] == ["r", "d", "y"]
    assert "%d = f32[<=8] set-dimension-size" in shell("hlo-diff --run a.hlo c.hlo", status=1).stdout


def test_the_nearest_twin_is_named_and_metadata_starts_no_line(shell):
    for name, opcode in (("a", "add"), ("b", "subtract")):
        last = f'r = {opcode}(x, t), metadata={{op_name="one\\ntwo"}}'
        entry(f"{name}.hlo", "x = bf16[300] parameter(0)", "t = tanh(x)", last)
    text = shell("hlo-diff --run a.hlo b.hlo", status=1).stdout
    assert "(one\\ntwo)" in text and "as the first's %x" in text and "as the first's %t" in text


def test_a_partitioned_module_is_compared_with_its_input(shell):
    header, split = ", num_partitions=2", "sharding={devices=[2]0,1}"
    entry("whole.hlo", f"x = f32[8] parameter(0), {split}", f"y = sine(x), {split}", header=header)
    for opcode in ("sine", "cosine"):
        entry(f"{opcode}.hlo", f"x = f32[4] parameter(0), {split}", f"y = {opcode}(x)", header=header, name="main_spmd")
    assert "The results are equal." in shell("hlo-diff --run whole.hlo sine.hlo").stdout
    data = json.loads(shell("hlo-diff --run cosine.hlo whole.hlo --json", status=1).stdout)
    assert (data["mismatches"][0]["shapes"], data["mismatches"][0]["count"]) == (["f32[8]"] * 2, 8)


def test_an_elided_constant_alone_makes_no_difference(shell):
    def write(path, values, opcode="add"):
        entry(path, "x = f32[12] parameter(0)", f"c = f32[12] constant({values})", f"r = {opcode}(x, c)")

    known, dumped = "{" + ",".join(map(str, range(12))) + "}", "module_0000.f.cpu_after_optimizations.txt"
    write(f"elided/{dumped}", "{...}")
    write(f"known/{dumped}", known)
    write(f"other/{dumped}", "{...}", "subtract")
    entry("none.hlo", "x = f32[12] parameter(0)", "r = add(x, x)")
    assert "are taken to be equal" in shell(f"hlo-diff --run elided/{dumped} known/{dumped}").stderr
    assert "%r = f32[12] subtract" in shell(f"hlo-diff --run elided/{dumped} other/{dumped}", status=1).stdout
    assert "%c is elided" in shell(f"hlo-diff --run none.hlo elided/{dumped}", status=2).stderr
    shell("hlo-diff elided known")
    assert "after optimisation: the results differ, but" in shell("hlo-diff --run known other", status=2).stdout


def test_bounds_that_anything_meets_earn_a_warning(shell):
    module("a.hlo")
    module("b.hlo", bent="sine(scaled)")
    assert "zeros would match too" in shell("hlo-diff --run a.hlo b.hlo --abs_error_bound=1e9").stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--run a.hlo b.hlo", "result 0 is f32[] in the first, and f32[200] in the second"),
        ("a.hlo a.hlo --inputs=x.npy", "--inputs needs --run"),
        ("a.hlo a.hlo --abs_error_bound=0", "--abs_error_bound needs --run"),
        ("--run a.hlo a.hlo --html_output=x", "does not go with --run"),
        ("a.hlo .", ". is a folder, but a.hlo is not"),
        (". .", "holds no dumped module"),
    ],
)
def test_refusals(shell, words, message):
    module("a.hlo")
    module("b.hlo", out="tuple(last, bent, scaled)")
    assert message in shell(f"hlo-diff {words}", status=2).stderr


def test_folders_pair_their_modules_whatever_the_numbers(shell):
    def dump(folder, number, name, stage="before", **changes):
        module(f"{folder}/module_{number:04}.{name}.{stage}_optimizations.txt", name=name, **changes)

    dump("old", 0, "jit_f", bent="cosine(scaled)")
    dump("old", 1, "jit_f")
    dump("new", 2, "jit_f", bent="sine(scaled)")
    dump("new", 4, "jit_f", bent="cosine(scaled)")
    dump("new", 5, "jit_extra", cap=1)
    for folder, changes in (("old", {}), ("new", {"thrice": "add(x, twice)"})):
        dump(folder, 9, "jit_g", cap=3)
        dump(folder, 9, "jit_g", "cpu_after", cap=3, **changes)
    data = json.loads(shell("hlo-diff old new --json", status=1).stdout)
    rows = [(x["first"][7:11], x["second"][7:11], x["same"], x["stage"][:5]) for x in data["pairs"]]
    assert rows == [("0000", "0004", True, "befor"), ("0001", "0002", False, "befor"), ("0009", "0009", False, "after")]
    assert (data["only_in_first"], data["only_in_second"]) == ([], ["module_0005.jit_extra"])
    shell("hlo-diff --run old new --module=jit_g")
    text = shell("hlo-diff --run old new", status=1).stdout
    assert "2 pair(s) of modules agree, 1 differ" in text and "%bent = f32[200] sine" in text
    Path("new/module_0009.jit_g.before_optimizations.txt").write_text("HloModule cut")
    assert "could not be compared" in shell("hlo-diff old new --module=jit_g", status=2).stdout


def test_a_snapshot_holds_the_optimised_module_and_gives_the_arguments(shell):
    module("new/module_0000.m.before_optimizations.txt", bent="cosine(scaled)")
    module("new/module_0000.m.cpu_after_optimizations.txt", bent="abs(scaled)")
    module("old/ran.hlo", bent="copy(scaled)")
    for call, x in ((2, 1), (10, -1)):
        data = snapshot_bytes(formats.load("old/ran.hlo"), [np.full(200, x, np.float32)])
        Path(f"old/module_0000.m.snapshot.{call}.pb").write_bytes(data)
    (pair,) = json.loads(shell("hlo-diff --run old new --json").stdout)["pairs"]
    assert (pair["stage"], pair["comparison"]["is_exact"]) == ("after_optimizations", True)


@pytest.mark.parametrize("size", [1, 50, 100_001])
def test_a_sketch_forgives_rounding_and_sees_one_element(size):
    rng = np.random.default_rng(size)
    x = rng.normal(size=size).astype(np.float32) * np.float32(1e-20)
    rounded, wrong, special = x * (1 + rng.uniform(-1e-6, 1e-6, size)).astype(np.float32), x.copy(), x.copy()
    wrong[size // 2] += 1e-21
    special[size // 2] = np.nan
    index = SketchIndex(list(map(sketch_of, [wrong, rounded.reshape(1, -1), special, x[::-1] if size > 1 else -x])))
    assert list(index.close_to(sketch_of(x), 1e-4)) == [1]
    assert list(index.close_to(sketch_of(special), 1e-4)) == [2]
