"""Every opcode is in the tables of each platform, or is declared unsupported; and docs/operations.md says which."""

import pytest

import hlo_tools
from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter.rules import all_rules
from hlo_tools.ir.op import OPCODES
from tools.list_operations import MISSING, PAGE, opcode_rows, page


@pytest.fixture(scope="module")
def rows():
    return opcode_rows()


def test_the_interpreter_has_a_rule_for_every_opcode():
    assert len(OPCODES) == 139
    assert [name for name, cls in OPCODES.items() if cls not in all_rules()] == ["parameter"]  # the driver binds it


def test_cpu_compiles_expands_or_declares_every_opcode(rows):
    assert [name for name, row in rows.items() if MISSING in row] == []


def test_the_page_is_current(rows):
    assert PAGE.read_text() == page(rows), "run: python -m tools.list_operations"


ADD = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }"


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    ("root", "words"),
    [
        ('f32[4] custom-call(x), custom_call_target="mine"', "%y.*'mine'"),
        ('f32[2] custom-call(x), custom_call_target="Sharding"', "%y.*'Sharding'"),
        ("bf16[4] stochastic-convert(x, bits)", "stochastic-convert"),
        ("c64[4] remainder(z, z)", "remainder"),
    ],
)
def test_what_cannot_run_is_refused_by_name(platform, root, words):
    parameters = "x = f32[4] parameter(0)  bits = u32[4] parameter(1)  z = c64[4] parameter(2)"
    module = hlo_tools.parse(f"HloModule m\n{ADD}\nENTRY main {{ {parameters}  ROOT y = {root} }}")
    with pytest.raises(UnsupportedError, match=words):
        hlo_tools.compile(module, platform=platform)
