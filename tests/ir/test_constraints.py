"""The numbered constraints of the StableHLO specification, as constraints.txt lists them."""

import itertools
import re
from pathlib import Path

import pytest

import hlo_tools
from hlo_tools.errors import HloError
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.ops.elementwise import Binary, Unary
from hlo_tools.ir.types import Kind
from hlo_tools.ir.verifier import verify_edits

PRELUDE = """HloModule m, replica_count=4
sum { a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] add(a, b) }
less { d = f32[] parameter(0) e = f32[] parameter(1) f = pred[] compare(d, e), direction=LT }
positive { g = f32[] parameter(0) h = f32[] constant(0) i = pred[] compare(g, h), direction=GT }
same { j = f32[] parameter(0) }
sums { k = f32[] parameter(0) l = f32[] parameter(1) m = f32[] parameter(2) n = f32[] parameter(3)
       o = f32[] add(k, m) p = f32[] add(l, n) q = (f32[], f32[]) tuple(o, p) }
"""
INSTRUCTION = re.compile(r"(.*?[\])] [a-z][\w-]*)\((.*)\)(.*)")
SHAPE = re.compile(r"\([^()]*\)|\w+\[[^\]]*\]")


def module_text(instruction):
    """A module in which each operand that `instruction` writes as a shape is a parameter."""
    head, operands, attributes = INSTRUCTION.fullmatch(instruction).groups()
    shapes = SHAPE.findall(operands)
    parameters = "".join(f"  x{i} = {shape} parameter({i})\n" for i, shape in enumerate(shapes))
    names = ", ".join(f"x{i}" for i in range(len(shapes)))
    return f"{PRELUDE}ENTRY main {{\n{parameters}  ROOT r = {head}({names}){attributes}\n}}"


def listed_cases():
    for block in Path(__file__).with_name("constraints.txt").read_text().split("\n\n")[1:]:
        head, *rows = block.splitlines()
        op, valid = head.split(": ", 1)
        for row in rows:
            numbers, old, new, values = (cell.strip() for cell in row.split("|"))
            name = "_".join([op, *numbers.split()])
            yield pytest.param(valid, valid.replace(old, new, 1), values.split(" & "), id=name)


def elementwise_cases():
    """Their one constraint is that the operands and the result have the same type."""
    for name, op in OPCODES.items():
        if issubclass(op, Unary | Binary) and op.result_type is Unary.result_type:
            shape = "f32[2]" if Kind.FLOAT in op.kinds else "s32[2]"
            valid = f"{shape} {name}({', '.join([shape] * (1 + issubclass(op, Binary)))})"
            broken = valid.replace("[2])", "[3])")
            yield pytest.param(valid, broken, ["32[2]", "32[3]"], id=f"{name.replace('-', '_')}_C1")


@pytest.mark.parametrize(("valid", "broken", "values"), list(itertools.chain(listed_cases(), elementwise_cases())))
def test_the_message_quotes_the_values(valid, broken, values):
    hlo_tools.verify(hlo_tools.parse(module_text(valid)))
    text = module_text(broken)
    with pytest.raises(HloError) as caught:
        hlo_tools.verify(module := hlo_tools.parse(text))
        verify_edits(module)  # only this one refuses implicit mixed precision
    message = str(caught.value).splitlines()[0]  # the source line that follows would hold every value
    assert [value for value in values if value not in message] == [], message
    assert caught.value.place.line == text.count("\n")
