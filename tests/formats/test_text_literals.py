import numpy as np
import pytest

import hlo_tools
from hlo_tools.formats.text.literals import read_literal
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.literal_text import literal_text
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES, PRED


def literal_of(shape, text):
    return hlo_tools.parse(f"e {{ c = {shape} constant({text}) }}").entry.root.op.literal


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        ("pred[]", "true"),
        ("pred[2]", "{1, 0}"),
        ("u64[]", "18446744073709551615"),
        ("s4[2]", "{-8, 7}"),
        ("f32[7]", "{-0, 0.1, 3.40282347e+38, -inf, -nan, nan(0x1), 1.4013e-45}"),
        ("bf16[2]", "{0.1001, 9.999e+09}"),
        ("f8e5m2[2]", "{0.094, 4.5e+02}"),
        ("c64[2,1]", "{ {(1, 2)}, {(nan, 1)} }"),
        ("s8[2,1,1,2]", "{ { /*i0=0*/ { /*i1=0*/ { 1, 2 } } }, { /*i0=1*/ { /*i1=0*/ { 2, 3 } } } }"),
        ("s8[2,0,2]", "{ {  }, {  } }"),
        ("(s8[], (f32[2], c64[]))", "( 1, ( {1, 2}, (3, 4) ) )"),
        ("f32[100]", "{...}"),
    ],
)
def test_the_printed_form_is_kept(shape, text):
    assert literal_text(literal_of(shape, text)) == text


@pytest.mark.parametrize("type", [type for type in ELEMENT_TYPES.values() if type is not PRED], ids=repr)
def test_any_bits_survive_printing(type):
    data = np.random.default_rng(0).integers(0, 1 << min(type.bits, 8), 2000 * type.itemsize, np.uint8).tobytes()
    literal = Literal(ArrayShape(type, [2000]), data)
    assert read_literal(literal_text(literal), literal.shape) == literal


def test_elements_are_in_logical_order_whatever_the_layout():
    assert literal_of("s32[2,2]{0,1}", "{{1, 2}, {3, 4}}").array().tolist() == [[1, 2], [3, 4]]


def test_an_old_literal_repeats_its_shape():
    assert literal_of("f32[2]", "f32[2] {1, 2}") == literal_of("f32[2]", "{1, 2}")


def test_a_lone_number_is_the_first_element():
    assert literal_of("s8[3]", "7").array().tolist() == [7, 0, 0]


def test_large_constants_are_elided_only_on_request():
    module = hlo_tools.parse(f"e {{ c = s32[11] constant({{{', '.join('1' * 11)}}}) }}")
    assert "{...}" in module.to_text(large_constants=False)
    assert "{...}" not in module.to_text()


@pytest.mark.parametrize("word", ["0.1", "-0", "1e-45", "7e-46", "1e-400", "16777217", "1.7e38", "3.4028235e38", "nan"])
def test_a_lone_f32_is_rounded_as_an_element_of_an_array_is(word):
    lone, pair = read_literal(f"f32[] {word}"), read_literal(f"f32[2] {{{word}, {word}}}")
    assert lone.tobytes() * 2 == pair.tobytes()
