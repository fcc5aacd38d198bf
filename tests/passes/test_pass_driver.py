"""Naming passes, switching them off, observing them, and the limits of the rewrite engine."""

from __future__ import annotations

import pytest

import hlo_tools
from hlo_tools.errors import HloError, InternalError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import F32
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer, run_pipeline
from hlo_tools.passes.registry import find_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.registry import transforms

DOUBLE_NEGATION = "ENTRY main { x = f32[4] parameter(0)  y = negate(x)  ROOT z = negate(y) }"


def opcodes(module: Module) -> list[str]:
    return [instr.op.opcode for instr in module.entry]


def test_a_pass_has_several_spellings() -> None:
    assert find_pass("algebraic_simplifier") is find_pass("algsimp")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("algsmp", "did you mean 'algsimp'"),
        ("cse{layout_sensitiv=true}", "did you mean 'layout_sensitive'"),
        ("cse{layout_sensitive=maybe}", "takes true or false"),
        ("dce{x=1}", "it takes none"),
        ("cse{", "cannot read the pass"),
    ],
)
def test_a_bad_spec_is_explained(spec: str, message: str) -> None:
    with pytest.raises(HloError, match=message):
        hlo_tools.run_passes(hlo_tools.parse(DOUBLE_NEGATION), [spec])


def test_an_option_reaches_its_pass() -> None:
    text = "ENTRY e { x = f32[2,2] parameter(0)  a = negate(x)  b = f32[2,2]{0,1} negate(x)  ROOT t = tuple(a, b) }"
    counts = [
        opcodes(hlo_tools.run_passes(hlo_tools.parse(text), [spec])).count("negate")
        for spec in ("cse", "cse{layout-sensitive}")
    ]
    assert counts == [1, 2]


@pytest.mark.parametrize("name", ["algsimp", "algebraic-simplifier", "simplification"])
def test_a_pass_can_be_disabled_even_beside_a_required_one(name: str) -> None:
    platform = Platform("test", transforms().compile, ("simplification",), frozenset({"dce"}))
    module = hlo_tools.parse(DOUBLE_NEGATION)
    assert opcodes(platform.optimize(module, Options())) == ["parameter"]
    assert opcodes(platform.optimize(module, Options(xla_disable_hlo_passes=(name,)))) == opcodes(module)


def test_a_refused_rewrite_leaves_no_trace() -> None:
    asked = []

    class Refuser(Observer):
        def before_rewrite(self, rule: str, instr: Instruction) -> bool:
            asked.append(rule)
            return False

    module = hlo_tools.parse("ENTRY main { x = s32[4] parameter(0)  ROOT y = subtract(x, x) }")
    text = module.to_text()
    run_pipeline(module, ["algsimp"], Options(), [Refuser()])
    assert (asked, module.to_text()) == (["cancel_self"], text)


def test_rules_that_never_settle_are_named() -> None:
    rules = Rules()

    @rules.rule(ops.Negate)
    def restless(instr: Instruction, b: Builder) -> Instruction:
        return b.emit(instr.op, *instr.operands)

    with pytest.raises(InternalError, match="no fixed point: restless"):
        rules.apply(hlo_tools.parse(DOUBLE_NEGATION).entry, lambda *_: True)


def test_a_chain_deeper_than_the_stack_collapses() -> None:
    b = Builder(Computation("main"))
    x = b.parameter(ArrayShape(F32, [2, 3]))
    for _ in range(3000):
        x = b.transpose(x, [1, 0])
    simplified = hlo_tools.run_passes(Module("deep", b.finish(x)), ["prepare-for-codegen", "simplification"])
    assert opcodes(simplified) == ["parameter"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ROOT x = f32[?] parameter(0)", "a size with no bound"),
        ("x = c64[<=4] parameter(0)  ROOT y = fft(x), fft_type=FFT, fft_length={4}", "fft %y .* not a batch"),
    ],
)
def test_the_padder_names_what_it_cannot_pad(body: str, message: str) -> None:
    with pytest.raises(UnsupportedError, match=message) as raised:
        hlo_tools.run_passes(hlo_tools.parse(f"ENTRY main {{ {body} }}"), ["dynamic_padder"])
    assert raised.value.place is not None
