import pytest

import hlo_tools
from hlo_tools.debug.reduction.isolate import find_instructions, isolate

CHAIN = hlo_tools.parse("""HloModule chain
ENTRY main {
  x = f32[] parameter(0)
  one = f32[] constant(1)
  a = f32[] negate(x)
  b = f32[] add(a, one)
  ROOT c = f32[] multiply(b, b)
}""")


@pytest.mark.parametrize(
    ("name", "height", "opcodes"),
    [
        ("x", 0, "parameter"),
        ("b", 0, "add parameter parameter"),
        ("c", 0, "multiply parameter parameter"),
        ("c", 1, "add constant multiply parameter"),
        ("c", -1, "add constant multiply negate parameter"),
    ],
)
def test_height_says_how_much_is_kept(name, height, opcodes):
    alone = isolate(*find_instructions([CHAIN], name)[0], height)
    assert sorted(instr.op.opcode for instr in alone.entry) == opcodes.split()


@pytest.mark.parametrize("name", ["convnet_step", "greedy_decode"])
def test_each_instruction_of_a_real_module_stands_alone(request, name):
    module = hlo_tools.load(request.config.rootpath / f"testdata/{name}.hlo")
    before = module.to_text()
    for instr in module.instructions():
        alone = hlo_tools.parse(isolate(module, instr).to_text())
        hlo_tools.verify(alone)
        assert (alone.entry.root.op.opcode, alone.entry.root.shape) == (instr.op.opcode, instr.shape)
    assert module.to_text() == before


@pytest.mark.parametrize(("name", "height"), [("done", 0), ("y", 1)])
def test_a_done_comes_with_its_start(name, height):
    module = hlo_tools.parse("""ENTRY main {
      x = f32[] parameter(0)
      a = f32[] negate(x)
      start = (f32[], f32[], u32[]) copy-start(a)
      done = f32[] copy-done(start)
      ROOT y = f32[] abs(done)
    }""")
    alone = isolate(*find_instructions([module], name)[0], height)
    hlo_tools.verify(alone)
    assert [parameter.name for parameter in alone.entry.parameters] == ["a"]
