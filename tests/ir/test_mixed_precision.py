"""Implicit mixed precision is valid input, means its explicit converts, and is never valid output of a pass."""

import numpy as np
import pytest
from ml_dtypes import bfloat16 as bf16

import hlo_tools
from hlo_tools import HloError
from hlo_tools.errors import InternalError
from hlo_tools.interpreter.evaluator import evaluate_module
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.passes import registry
from hlo_tools.passes.driver import run_pipeline
from tests.support import needs_xla

CALLEES = """
sum { p = f32[] parameter(0)  q = f32[] parameter(1)  ROOT r = f32[] add(p, q) }
uneven_sum { p = f32[] parameter(0)  q = bf16[] parameter(1)  ROOT r = f32[] add(p, q) }
short_sum { p = bf16[] parameter(0)  q = bf16[] parameter(1)  ROOT r = bf16[] add(p, q) }
short_less { p = bf16[] parameter(0)  q = bf16[] parameter(1)  ROOT r = pred[] compare(p, q), direction=LT }
at_least { p = f32[] parameter(0)  q = f32[] parameter(1)  ROOT r = pred[] compare(p, q), direction=GE }
step { p = f32[] parameter(0)  q = f32[] parameter(1)  r = f32[] add(p, q)  ROOT t = (f32[], f32[]) tuple(r, r) }
"""
VALUES = """
  b = bf16[4] parameter(0)
  f = f32[4] parameter(1)
  h = f16[4] parameter(2)
  b0 = bf16[] constant(0)
  f1 = f32[] constant(1.001)
  i = s32[] constant(0)
  at = s32[4,1] constant({{9}, {9}, {2}, {9}})
  p = pred[4] constant({1, 0, 1, 0})
  z = c128[] constant((3, 4))
"""
B, F, H = np.array([256, 1, 1, -3], bf16), np.float32([1.002, 1.001, 7.25, -2.999]), np.float16([1.001, 2, 3, 4])
W, F1 = B.astype(np.float32), np.float32(1.001)  # W is B, widened


def short(x):
    return np.asarray(x).astype(bf16)


CASES = {
    "f32[4] add(b, f)": W + F,
    "bf16[4] subtract(f, b)": short(F - W),
    "f32[4] add(b, b)": W + W,
    "f32[4] multiply(b, h)": W * H.astype(np.float32),
    "f64[4] divide(f, b)": F.astype(np.float64) / W,
    "bf16[4] negate(f)": short(-F),
    "f32[] abs(z)": np.float32(5),
    "pred[4] compare(b, f), direction=LT": W < F,
    "f32[4] select(p, b, f)": np.where([1, 0, 1, 0], W, F),
    "bf16[4] clamp(b0, f, f1)": short(np.clip(F, 0, F1)),
    "f32[8] concatenate(b, f), dimensions={0}": np.concatenate([W, F]),
    "f32[5] pad(b, f1), padding=0_1": np.append(W, F1),
    "bf16[2,2] reshape(f)": short(F).reshape(2, 2),
    "bf16[2] broadcast(f1), dimensions={}": short([F1, F1]),
    "bf16[4] copy(f)": short(F),
    "bf16[4] dynamic-update-slice(b, f, i)": short(F),
    "f32[] reduce(b, b0), dimensions={0}, to_apply=sum": W.sum(),
    "bf16[] reduce(f, b0), dimensions={0}, to_apply=sum": short(F.sum()),
    "f32[] reduce(b, f1), dimensions={0}, to_apply=uneven_sum": W.sum() + F1,
    "f32[2] reduce-window(b, b0), window={size=2 stride=2}, to_apply=sum": W[::2] + W[1::2],
    "f32[4] map(b, h), dimensions={0}, to_apply=sum": W + H,
    "f32[4] sort(f), dimensions={0}, is_stable=true, to_apply=short_less": F[[3, 0, 1, 2]],
    "f32[4] all-reduce(b), to_apply=sum": W,
    "f32[4] select-and-scatter(f, b, b0), window={size=1}, select=at_least, scatter=sum": W,
    (
        "f32[4] scatter(f, at, b), update_window_dims={}, inserted_window_dims={0}, "
        "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=short_sum"
    ): np.float32([F[0], F[1], 8.25, F[3]]),
    "(f32[4], bf16[]) scan(b, b0), dimensions={0}, num_carries=1, to_apply=step": np.cumsum(W),
}


def module_of(*roots):
    lines = [f"  r{n} = {root}" for n, root in enumerate(roots)]
    result = f"  ROOT out = tuple({', '.join(f'r{n}' for n in range(len(roots)))})"
    return hlo_tools.parse("\n".join([CALLEES, "ENTRY main {", VALUES, *lines, result, "}"]))


def check(results):
    del results[-1]  # the carry of the scan
    for (case, expected), found in zip(CASES.items(), results, strict=True):
        assert found.dtype == expected.dtype, case
        np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), rtol=2e-7, err_msg=case)


@pytest.mark.parametrize("platform", ["interpreter", "cpu", "cuda-sim", pytest.param("xla", marks=needs_xla)])
def test_it_runs_as_its_explicit_converts(platform):
    check(list(hlo_tools.compile(module_of(*CASES), platform).run([B, F, H])))


def test_a_watcher_sees_only_the_instructions_of_the_module():
    module, seen = module_of(*list(CASES)[:-1]), set()
    evaluate_module(module, [B, F, H], watch=lambda instr, value: seen.add(instr))
    assert seen == set(module.entry)
    check(evaluate_module(module_of(*CASES), [B, F, H]))


def test_passes_keep_its_results():
    check(evaluate_module(hlo_tools.run_passes(module_of(*CASES), ["simplification"]), [B, F, H]))


def test_it_prints_as_it_came():
    module = module_of(*CASES)
    text = module.to_text()
    hlo_tools.verify(module)
    hlo_tools.compile(module, "interpreter")
    assert module.to_text() == text and "convert" not in hlo_tools.run_passes(module, []).to_text()


def test_a_shape_that_is_not_written_has_the_type_of_most_range():
    module = module_of("add(b, f)", "add(h, b)", "reduce(b, b0), dimensions={0}, to_apply=sum")
    assert str(module.entry.root.shape) == "(f32[4], bf16[4], f32[])"


@pytest.mark.parametrize(
    "root",
    [
        "s32[4] add(b, f)",
        "f32[3] add(b, f)",
        "f32[] add(f1, i)",
        "f32[4] dynamic-update-slice(b, f, i)",
        "f32[] call(b0, f1), to_apply=sum",
        "(f32[4]) tuple(b)",
        "c64[4] complex(b, f)",
        "c64[] negate(z)",
        "f32[] reduce(b, i), dimensions={0}, to_apply=sum",
        "f32[] reduce(b, b0), dimensions={0}, to_apply=at_least",
    ],
)
def test_only_precision_is_forgiven(root):
    with pytest.raises(HloError, match="%r0"):
        hlo_tools.verify(module_of(root))


def test_a_pass_that_mixes_types_is_caught(monkeypatch):
    def drop_converts(computation):
        for instr in [x for x in computation if isinstance(x.op, ops.Convert)]:
            computation.replace(instr, instr.operands[0])

    monkeypatch.setitem(registry._TABLE, "careless", registry.Pass("careless", drop_converts, True, False, False))
    with pytest.raises(InternalError, match="careless broke the module"):
        run_pipeline(module_of("f32[4] add(b, f)"), ["careless"], Options())
