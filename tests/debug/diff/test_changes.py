"""Names, order and metadata never count, and one edit is one entry."""

import random

import pytest

import hlo_tools
from hlo_tools.debug.diff.changes import differences
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from tests.support import TESTDATA

REAL = sorted(TESTDATA.glob("*.hlo"))
BASE = """HloModule m
sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT s = f32[] add(a, b)
}
ENTRY e {
  x = f32[4,4] parameter(0)
  y = f32[4,4] parameter(1)
  zero = f32[] constant(0)
  n = f32[4,4] negate(x)
  d = f32[4,4] subtract(n, y)
  r = f32[4] reduce(d, zero), dimensions={0}, to_apply=sum
  ROOT t = f32[4] tanh(r)
}
"""


def disguised(module, rng):
    other = module.clone()
    other.name = "other"
    for computation in other.computations():
        computation.name = f"c{rng.getrandbits(60)}"
        computation.reorder(rng.sample(list(computation), len(computation)))
        for instr in computation:
            instr.name, instr.metadata = f"v{rng.getrandbits(60)}", ""
    return other


def insert_copy(module, rng):
    """After a random array, for one of its users, for all or for none."""
    x = rng.choice([x for x in module.instructions() if isinstance(x.shape, ArrayShape)])
    body, users, way = x.parent, list(x.users), rng.randrange(3)
    op = x.op if len(x.operands) == 1 and x.operands[0].shape is x.shape else ops.Copy()
    new = body.add(Instruction(op, (x,), x.shape, "inserted"))
    for user in (users, users[:1], [])[way]:
        body.update(user, operands=[new if y is x else y for y in user.operands])
    if way == 0 and x is body.root:
        body.root = new


def entries(a, b, **keywords):
    found = differences(hlo_tools.parse(a), hlo_tools.parse(b), **keywords)
    return [
        (x.kind, getattr(x.first if x.second is None else x.second, "name", None), *(d.what for d in x.details))
        for x in found
    ]


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_a_disguise_changes_nothing(path):
    module = hlo_tools.load(path)
    assert differences(module, module) == []
    assert differences(module, disguised(module, random.Random(0))) == []
    assert differences(module, hlo_tools.run_passes(module, ["strip-metadata"])) == []


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_each_added_instruction_is_one_entry(path):
    module, rng = hlo_tools.load(path), random.Random(1)
    for count in (1, 1, 1, 2, 3) * 6:
        other = disguised(module, rng)
        for _ in range(count):
            insert_copy(other, rng)
        assert [x.kind for x in differences(module, other)] == ["added"] * count
        assert [x.kind for x in differences(other, module)] == ["removed"] * count


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("subtract(n, y)", "subtract(y, n)", ("d", "operand 0", "operand 1")),
        ("subtract(n, y)", "divide(n, y)", ("d", "opcode")),
        ("tanh(r)", "sine(r)", ("t", "opcode")),
        ("constant(0)", "constant(-0)", ("zero", "value")),
        ("dimensions={0}", "dimensions={1}", ("r", "dimensions")),
        ("add(a, b)", "maximum(a, b)", ("s", "opcode")),
        ("n = f32[4,4]", "n = f32[4,4]{0,1}", ("n", "shape")),
        ("negate(x)", "negate(x), sharding={replicated}", ("n", "sharding")),
        ("negate(x)", "negate(x), control-predecessors={y}", ("n", "control-predecessors")),
        ("negate(x)", 'negate(x), backend_config="fast"', ("n", "backend_config")),
        ("HloModule m", "HloModule m, replica_count=2", (None, "replica_count")),
    ],
)
def test_one_change_is_one_entry(old, new, expected):
    assert entries(BASE, BASE.replace(old, new)) == [("changed", *expected)]


def test_parameters_in_another_order_differ():
    swapped = BASE.replace("4] parameter(0)", "4] parameter(2)").replace("4] parameter(1)", "4] parameter(0)")
    swapped = swapped.replace("parameter(2)", "parameter(1)")
    assert sorted(entries(BASE, swapped)) == [("changed", "x", "number"), ("changed", "y", "number")]


def test_another_root_differs():
    assert entries(BASE, BASE.replace("ROOT t", "t").replace("  r =", "  ROOT r =")) == [("changed", "e", "root")]


def test_shapes_can_be_ignored():
    assert len(entries(BASE, BASE.replace("4", "8"))) == 6
    assert entries(BASE, BASE.replace("4", "8"), ignore_shape=True) == []


def test_an_uncalled_computation_is_one_entry():
    spare = BASE.replace("ENTRY", "spare {\n a = f32[] parameter(0)\n ROOT b = f32[] negate(a)\n}\nENTRY")
    assert entries(BASE, spare) == [("added", "spare")]


def test_a_deep_chain_of_equal_instructions():
    def chain(length):
        lines = "\n".join(f"v{i + 1} = f32[] negate(v{i})" for i in range(length))
        return f"HloModule m\nENTRY e {{\nv0 = f32[] parameter(0)\n{lines}\n}}"

    assert [entry[0] for entry in entries(chain(5000), chain(5001))] == ["added"]
