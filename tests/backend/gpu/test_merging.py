"""Merged launches. The simulator runs threads in both orders and finds races, so a missing barrier shows."""

import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.gpu.merging import emit, operations
from hlo_tools.backend.stages import lower
from tests.backend.gpu.simulation import BACKEND, optimized, simulate
from tests.backend.indexed_cases import seeds
from tests.generators.loops import random_loops
from tests.generators.programs import assert_same, random_arguments, random_module
from tests.platforms.test_tight_loops import MODULE as LOOP
from tests.ptxas import needs_ptxas
from tools.check_ptx import assemble_exact
from tools.measure_launches import count_launches

SUM = "sum { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }"
INDEPENDENT = f"""HloModule m
{SUM}
ENTRY main {{
  x = s32[7] parameter(0)  y = s32[3000] parameter(1)  z = s32[5,2100] parameter(2)  zero = s32[] constant(0)
  a = s32[7] negate(x)  b = s32[3000] multiply(y, y)  c = s32[5] reduce(z, zero), dimensions={{1}}, to_apply=sum
  ROOT t = (s32[7], s32[3000], s32[5], s32[7]) tuple(a, b, c, x)
}}"""
# The result `b` may lie where `x` does, which the kernel of `a` reads.
DONATED = """HloModule m, input_output_alias={ {1}: (0, {}, may-alias) }
ENTRY main {
  x = s32[300] parameter(0)  r = s32[300] reverse(x), dimensions={0}  a = s32[299] slice(r), slice={[0:299]}
  b = s32[300] negate(x)  ROOT t = (s32[299], s32[300]) tuple(a, b)
}"""


def check(module, args):
    """Gives the extent of each function that the program launches."""
    fused, expected = optimized(module), hlo_tools.compile(module, "interpreter").run(args)
    for results in simulate(fused, args, {}):
        assert_same(results, expected)
    return [unit.phase.extent for unit in lower(fused, BACKEND, {}).units]


@pytest.mark.parametrize("text", [INDEPENDENT, DONATED], ids=["independent", "donated"])
def test_small_kernels_share_a_launch(text):
    module = hlo_tools.parse(text)
    assert len(check(module, random_arguments(module, 0))) == 1


def test_a_large_kernel_is_not_squeezed_into_one_block():
    module = hlo_tools.parse(DONATED.replace("300", "30000").replace("299", "29999"))
    assert len(check(module, random_arguments(module, 0))) == 2


@pytest.mark.parametrize(("turns", "between_pauses"), [(0, 2**22), (37, 2**22), (37, 40)])
def test_a_loop_of_tiny_kernels_is_one_block(turns, between_pauses, monkeypatch):
    for file in (emit, operations):
        monkeypatch.setattr(file, "PARTS_BETWEEN_PAUSES", between_pauses)
    rng = np.random.default_rng(0)
    args = [*(rng.normal(size=dims).astype(np.float32) for dims in (3, 3, (500, 3))), np.array(turns, np.int32)]
    _, loop = check(hlo_tools.parse(LOOP), args)
    assert loop.startswith("1 block of")


@pytest.mark.parametrize("seed", seeds(6))
def test_random_programs(seed):
    module = random_module(seed)
    check(module, random_arguments(module, seed))


@pytest.mark.parametrize("seed", seeds(3))
def test_random_loops_and_branches(seed):
    args = [np.int32([3, -1, 4]), np.int32([2, 7, 1]), np.array(seed % 4, np.int32)]
    check(hlo_tools.parse(random_loops(random.Random(seed))), args)


def test_small_kernels_that_are_needed_far_apart_are_scheduled_together():
    """Each layer has a scale of its own. A depth-first order would put a large kernel between every two."""
    lines = ["x0 = f32[300,1024] parameter(0)"]
    for n in range(3):
        lines += [
            f"p{n} = f32[1024] parameter({n + 1})  e{n} = exponential(p{n})  s{n} = tanh(e{n})",
            f"b{n} = f32[300,1024] broadcast(s{n}), dimensions={{1}}  m{n} = multiply(x{n}, b{n})",
            f"x{n + 1} = f32[300,1024] sort(m{n}), dimensions={{1}}, to_apply=less",
        ]
    less = "less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = compare(a, b), direction=LT }"
    fused = optimized(hlo_tools.parse(f"HloModule m\n{less}\nENTRY main {{ {'  '.join(lines)} }}"))
    (merged,) = lower(fused, BACKEND, {}).merged
    assert len(merged.members) == 3


def test_launches_are_counted_through_loops():
    module = hlo_tools.parse(LOOP)
    counted = {"add": 1, "compare": 10, "negate": 100, "reverse": 200, "while": None, "conditional": None}

    def own(instr):
        return counted.get(instr.op.opcode, 0)

    assert count_launches(module, own, lambda loop: None) == (311, 211)
    assert count_launches(module, own, lambda loop: 5) == (301, 1005)


@needs_ptxas
def test_ptxas_accepts():
    units = lower(optimized(hlo_tools.parse(LOOP)), BACKEND, {}).units
    assemble_exact(BACKEND.listing("ptx", units), "sm_80")
