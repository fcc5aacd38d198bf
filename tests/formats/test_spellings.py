"""A file keeps the spellings that it came with, and we print as XLA does."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.errors import HloError
from hlo_tools.formats import load_bytes
from hlo_tools.formats.proto.schema import message_class

SUM = "sum {\n p = f32[] parameter(0)\n q = f32[] parameter(1)\n ROOT s = f32[] add(p, q)\n}\n"
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={1}"
SPARSITY = "sparsity_config={lhs={sparsity=2x4 dimension=1 stride=1}}"
SCALING = "block_scaling_config={lhs={scale_idx=2 zero_idx=2 strides=0x2 steps=0x1 block_sizes=1x2} rhs={scale_idx=2}}"
SUBDIMENSIONS = "block_scaling_config={lhs={scale_idx=2 block_sizes=1x2 scale_subdimensions={{1},{0}}}}"


def module_with(root, header="", tail=""):
    return hlo_tools.parse(f"HloModule m{header}\n{SUM}ENTRY main {{\n x = f32[2,4] parameter(0)\n {root}\n}}{tail}")


def through_proto(module):
    return load_bytes(module.to_proto_bytes(), "m.pb")[0].module


@pytest.mark.parametrize(
    "line",
    [
        "pred[2,4]{1,0} compare(%x, %x), direction=LT, order=TOTAL",
        "pred[2,4]{1,0} compare(%x, %x), direction=LT, type=TOTALORDER",
        "pred[2,4]{1,0} compare(%x, %x), direction=LT, order=WEAK",
        "f32[2,4]{1,0} fma(%x, %x, %x)",
        "f32[2,4]{1,0} log2(%x), result_accuracy={mode=highest}",
        "f32[2,4]{1,0} shuffle(%x), dimensions={1,0}, mode=rotate, shifts={-1,5}",
        "f32[2,4]{1,0} collective-reduce(%x), replica_groups={{0}}, has_dynamic_root=false, to_apply=%sum",
        f"f32[2,2]{{1,0}} dot(%x, %x), {DOT}, algorithm=dot_bf16_bf16_fp8x3",
        f"f32[2,2]{{1,0}} dot(%x, %x, %x), {DOT}, {SCALING}",
        f"f32[2,2]{{1,0}} dot-general(%x, %x, %x), {DOT}, {SUBDIMENSIONS}",
        f"f32[2,2]{{1,0}} dot-general(%x, %x, %x), {DOT}, {SPARSITY}",
        'f32[2,4]{1,0} negate(%x), origin={{"a"},["outer/inner"]}',
        'f32[2,4]{1,0} custom-call(%x), window={size=1}, dim_labels=b0f_0io->b0f, custom_call_target="a"',
    ],
)
def test_an_instruction_is_written_as_it_was_read(line):
    module = module_with(f"ROOT %y = {line}")
    hlo_tools.verify(module)
    for written in (module, through_proto(module), hlo_tools.run_passes(module, ["cse", "dce"])):
        assert f"ROOT %y = {line}\n" in written.to_text()


def test_backend_configs_of_modules_and_computations():
    module = module_with("y = negate(x)", ', backend_config={"a":1}', ', backend_config="b\\n"')
    for text in (module.to_text(), through_proto(module).to_text()):
        assert text.splitlines()[0].endswith(', backend_config={"a":1}') and '}, backend_config="b\\n"' in text
    assert hlo_tools.compile(module, platform="interpreter").run([np.ones((2, 4), np.float32)])[0].sum() == -8


@pytest.mark.parametrize(("type", "order", "spelled"), [("f32", "TOTAL", "TOTALORDER"), ("s32", "TOTAL", None)])
def test_a_proto_that_has_only_the_order(type, order, spelled):
    text = f"x = {type}[] parameter(0)\n y = compare(x, x), direction=LT"
    message = message_class("HloModuleProto").FromString(hlo_tools.parse(text).to_proto_bytes())
    compare = message.computations[0].instructions[-1]
    compare.comparison_type, compare.comparison_order = "", order
    assert load_bytes(message.SerializeToString(), "m.pb")[0].module.entry.root.attributes["type"] == spelled


def test_an_order_that_contradicts_the_type():
    with pytest.raises(HloError, match="contradicts"):
        hlo_tools.verify(module_with("y = pred[2,4] compare(x, x), direction=LT, type=FLOAT, order=TOTAL"))


def test_annotations_of_the_instruction_that_an_async_operation_wraps():
    wrapped = "w {{\n p = f32[2,4] parameter(0)\n ROOT n = f32[2,4] negate(p), {}\n}}\n"
    steps = "s = ((f32[2,4]), f32[2,4]) async-start(x), calls=w\n y = f32[2,4] async-done(s)"
    template = wrapped + f"ENTRY main {{{{\n x = f32[2,4] parameter(0)\n {steps}\n}}}}"
    text = hlo_tools.parse(template.format('frontend_attributes={a="b"}')).to_text()
    assert 'negate-start(%x), frontend_attributes={a="b"}' in text
    assert hlo_tools.parse(text).entry.root.operands[0].op.calls.root.frontend_attributes == 'a="b"'
    assert 'backend_config="c"' in hlo_tools.parse(template.format('backend_config="c"')).to_text()


def test_a_constant_loses_its_element_size_unless_a_bitcast_reads_it():
    constant = "c = s4[2]{0:E(4)S(1)} constant({1, 2})"
    assert "s4[2]{0:S(1)} constant" in module_with(f"{constant}\n y = s8[2] convert(c)").to_text()
    assert "s4[2]{0:E(4)S(1)} constant" in module_with(f"{constant}\n y = u8[] bitcast(c)").to_text()
