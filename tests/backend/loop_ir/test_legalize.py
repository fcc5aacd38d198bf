"""f16 and bf16 are types of the loop IR until it is rendered."""

import re

import pytest

import hlo_tools
from hlo_tools.backend.cpu import kernels
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.legalize import legalized
from hlo_tools.backend.loop_ir.nodes import BFLOAT, FLOAT, HALF, I16, PTR
from hlo_tools.backend.loop_ir.printer import function_text
from hlo_tools.backend.loop_ir.scalarize import scalarized
from hlo_tools.backend.loop_ir.verifier import verify
from hlo_tools.backend.target import Target

AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", frozenset({"avx2", "fma", "f16c"}), 256, 16)


def doubling_kernel(name):
    module = hlo_tools.parse(
        f"""
        f {{
          x = {name}[8] parameter(0)
          ROOT y = add(x, x)
        }}
        ENTRY main {{
          x = {name}[8] parameter(0)
          ROOT y = {name}[8] fusion(x), kind=kLoop, calls=f
        }}"""
    )
    fusion = module.entry.root
    return kernels.emit_kernel(fusion, kernels.choose_schedule(fusion, AVX2), AVX2).phases[0].function


@pytest.mark.parametrize("type", [HALF, BFLOAT], ids=str)
def test_buffers_loads_and_conversions_carry_the_type_until_it_is_rendered(type):
    function = doubling_kernel(str(type))
    assert list(function.buffers.values()) == [type, type]
    assert re.search(rf"(%\d+): {type}x8 = load .*\n.*f32x8 = cast<fpext> \1\n", function_text("f", function))
    verify(legalized(function))
    text = module_text({"f": function})
    assert "load <8 x i16>" in text and "store <8 x i16>" in text and "bfloat" not in text


def test_a_scalar_renderer_is_given_no_bf16():
    text = function_text("f", scalarized(doubling_kernel("bf16")))
    assert "i16 = load" in text and "bf16" not in text


@pytest.mark.parametrize("type", [HALF, BFLOAT], ids=str)
def test_moving_a_16_bit_float_renders_as_moving_an_integer(type):
    def text(type):
        b = LoopBuilder(AVX2, (PTR,))
        (array,) = b.parameters

        def swap(i, carried):
            old = b.load(b.offset(array, i, type), type)
            b.store(b.offset(array, i, type), carried[0])
            return [b.cast("bitcast", b.cast("bitcast", old, I16) ^ 0x8000, type)]

        return module_text({"f": b.finish(*b.for_loop(0, 9, 1, [b.constant(type, 0x7FC1)], swap))})

    assert text(type) == text(I16)


def test_a_function_without_them_is_not_copied():
    function = doubling_kernel("f32")
    assert legalized(function) is function and set(function.buffers.values()) == {FLOAT}
