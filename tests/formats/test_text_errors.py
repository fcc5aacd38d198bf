"""Bad text gives an HloError that points at the fault."""

import random
import re

import pytest

import hlo_tools
from hlo_tools.errors import HloError
from tests.support import TESTDATA

SAMPLES = [path.read_text() for path in sorted(TESTDATA.glob("*.hlo"))]


@pytest.mark.parametrize(
    ("line", "at", "message"),
    [
        ("y = negat(x)", "negat", "did you mean 'negate'"),
        ("y = f23[4] negate(x)", "f23", "not an element type"),
        ("y = f32[4;] negate(x)", ";", "unexpected ';'"),
        ("y = f32[4]{1,0} negate(x)", "{1,0}", "lists 2 dimensions"),
        ("y = f32[4] negate(xx)", "xx", "%xx is not defined"),
        ("y = f32[4] negate(s32[4] x)", "s32", "%x is f32[4]"),
        ("y = f32[4] add(x x)", "x)", "expected ','"),
        ("y = f32[4] negate(x", "(x", "never closed"),
        ("x = f32[4] negate(x)", "x =", "already defined"),
        ("y = f32[4] reverse(x)", "reverse", "needs the attribute dimensions"),
        ("y = f32[4] reverse(x), dimensions = {0}", ",", "no space"),
        ("y = f32[4] reverse(x), dimensions={a}", "a}", "like {0,1}"),
        ("y = f32[4] call(x), to_apply=f0", "f0", "no computation %f0"),
        ("y = pred[4] compare(x, x), direction=LESS", "LESS", "use one of EQ"),
        ('y = f32[4] copy(x), metadata={op_name="a}', '"a', "never ends"),
        ("y = f32[4] copy(x /* a)", "/*", "comment never ends"),
        ("y = f32[4] copy(x), sharding={devices=[2]0,1,2}", "{dev", "3 devices"),
        ("y = s8[2] constant({1, 300})", "300", "out of range for s8"),
        ("y = f16[] constant(1e9)", "1e9", "out of range for f16"),
        ("y = f32[2] constant({1, 2, 3})", "{1", "has 3 elements"),
        ("y = f32[2,2] constant({1, 2, 3, 4})", "{1", "brackets"),
        ("y = convert(x)", "convert", "must be written"),
    ],
)
def test_the_place_and_the_message(line, at, message):
    with pytest.raises(HloError) as caught:
        hlo_tools.parse(f"ENTRY e {{\nx = f32[4] parameter(0)\n{line}\n}}")
    assert str(caught.value).startswith(f"<text>:3:{line.index(at) + 1}: error: ")
    assert line in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("HloModule m", "expected a computation"),
        ("e { x = f32[] parameter(0)", "the text ends"),
        ("e { }", "expected an instruction"),
        ("ENTRY a { x = f32[] parameter(0) } ENTRY b { x = f32[] parameter(0) }", "already has an ENTRY"),
        ("x = " + "(" * 5000 + ")" * 5000 + " parameter(0)", "nested"),
        ("x = f32[] parameter(0) y = " + "negate(" * 600 + "x" + ")" * 600, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_of_the_whole(text, message):
    with pytest.raises(HloError, match=message):
        hlo_tools.parse(text)


def test_a_file_that_is_missing_or_binary(tmp_path):
    with pytest.raises(HloError, match="cannot read"):
        hlo_tools.load(tmp_path / "missing")
    (tmp_path / "binary").write_bytes(b"\x7fELF\0\0")
    with pytest.raises(HloError, match="is not HLO text"):
        hlo_tools.load(tmp_path / "binary")


def test_damaged_text_is_refused_or_still_round_trips():
    chance, refused = random.Random(0), 0
    for _ in range(300):
        pieces = re.findall(r"\w+|\W", chance.choice(SAMPLES))
        pieces[chance.randrange(len(pieces))] = chance.choice(["", "-1", "9" * 30, chance.choice(pieces)])
        try:
            module = hlo_tools.parse("".join(pieces))
            hlo_tools.verify(module)
        except HloError:
            refused += 1
        else:
            assert hlo_tools.parse(module.to_text()).to_text() == module.to_text()
    assert refused > 100


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ("{mesh['data'=2], [{'date'}]}", "the mesh has no axis 'date'"),
        ("{mesh['a'=2], [{}], manual={'b'}}", "the mesh has no axis 'b'"),
        ("{mesh['a'=2], [{'a'}] junk}", "expected the end of the sharding"),
        ("{mesh['a'=2], [{'a'} junk]}", "expected the end of the sharding"),
        ("{mesh['a'=2], [{}], manul={'a'}}", "expected the end of the sharding"),
        ("{mesh['a'=2], replicated, metadata={op_name=\"x\"} junk}", "expected the end of the sharding"),
        ("{maximal_mesh[device_id=1] junk}", "expected the end of the sharding"),
        ("{maximal_mesh[device=1]}", "cannot read this mesh"),
        pytest.param("{mesh['a'=" + "9" * 5000 + "], [{'a'}]}", "cannot read this mesh", id="huge"),
    ],
)
def test_a_named_sharding_is_checked_when_read(sharding, message):
    with pytest.raises(HloError, match=message):
        hlo_tools.parse(f"ENTRY e {{ p = f32[4] parameter(0), sharding={sharding} }}")


def test_an_unknown_kind_of_alias_is_named_with_its_place():
    text = "HloModule m, input_output_alias={{}: (0, {}, might-alias)}\nENTRY e { ROOT p = f32[] parameter(0) }"
    with pytest.raises(hlo_tools.HloError, match="expected may-alias or must-alias") as caught:
        hlo_tools.parse(text)
    assert text[caught.value.place.start : caught.value.place.end] == "might-alias"
