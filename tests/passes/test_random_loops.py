"""Trip counts against plain counting, and the loop passes against the interpreter on random loops."""

from __future__ import annotations

import operator
import random

import pytest

import hlo_tools
from hlo_tools.analysis.trip_counts import trip_count
from hlo_tools.ir.module import Module
from hlo_tools.passes.pipelines import PIPELINE
from tests.generators.loops import random_loops
from tests.passes.judging import assert_same_results

COUNTING = """
more {{
  state = ({type}[]) parameter(0)
  i = get-tuple-element(state), index=0
  tested = add({type}[] constant({lead}), i)
  bound = {type}[] constant({bound})
  ROOT go = compare({operands}), direction={direction}
}}
step {{
  state = ({type}[]) parameter(0)
  i = get-tuple-element(state), index=0
  ROOT new = tuple({op}(i, {type}[] constant({step})))
}}
ENTRY main {{
  ROOT loop = while(tuple({type}[] constant({start}))), condition=more, body=step
}}
"""


def counted(module: Module) -> int | None:
    (loop,) = (instr for instr in module.instructions() if instr.op.opcode == "while")
    return trip_count(loop)


def test_trip_counts_of_small_types_are_exact_however_they_wrap() -> None:
    rng = random.Random(0)
    for _ in range(400):
        type, low = rng.choice([("s4", -8), ("u4", 0)])
        start, step, lead, bound = (rng.randrange(low, low + 16) for _ in range(4))
        op, direction = rng.choice(["add", "subtract"]), rng.choice(["LT", "LE", "GT", "GE", "EQ", "NE"])
        operands = rng.choice([("tested", "bound"), ("bound", "tested")])
        expected = None
        for trips in reversed(range(17)):
            values = {"tested": (start + trips * (step if op == "add" else -step) + lead - low) % 16 + low}
            if not getattr(operator, direction.lower())(*(values.get(name, bound) for name in operands)):
                expected = trips
        numbers = {"start": start, "step": step, "lead": lead, "bound": bound}
        text = COUNTING.format(type=type, op=op, direction=direction, operands=", ".join(operands), **numbers)
        assert counted(hlo_tools.parse(text)) == expected, text


def test_trip_count_sees_through_a_compiled_module() -> None:
    text = COUNTING.format(
        type="s64", op="add", direction="LT", operands="tested, bound", start=-5, step=3, lead=1, bound=2**62
    )
    assert counted(hlo_tools.run_passes(hlo_tools.parse(text), list(PIPELINE))) == (2**62 + 4 + 2) // 3


@pytest.mark.parametrize(
    "passes",
    [
        "simplify-while-loops",
        "while-loop-constant-sinking",
        "while-loop-invariant-code-motion,simplification",
        "while_loop_unroller",
        "conditional-canonicalizer,simplify-conditional",
        "simplification",
    ],
)
def test_random_loops_keep_their_results(passes: str) -> None:
    rng, changed = random.Random(passes), 0
    for _ in range(20):
        before = hlo_tools.parse(random_loops(rng))
        after = hlo_tools.run_passes(before, [passes])
        hlo_tools.verify(after)
        assert_same_results(before, after, seeds=2)
        changed += after.to_text() != before.to_text()
    assert changed >= 3
