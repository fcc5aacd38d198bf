"""The attention kernel against the interpreter, and which pairs of dots get it."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.attention import attention_in
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM

BATCHED = "lhs_batch_dims={0}, rhs_batch_dims={0}"
SCORES = f"""q = T[2,37,12] parameter(0)  k = T[2,70,12] parameter(1)  v = T[2,70,20] parameter(2)
    s = T[2,37,70] dot(q, k), {BATCHED}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
"""
PRODUCT = f"o = T[2,37,20] dot(p, v), {BATCHED}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{1}}"


def softmax(x, dims, axis):
    kept = [d for d in range(len(dims)) if d != axis]
    whole, rows = f"T{dims}", f"T{[dims[d] for d in kept]}"
    spread = f"dimensions={{{','.join(map(str, kept))}}}"
    return f"""
    peak = {rows} reduce({x}, lowest), dimensions={{{axis}}}, to_apply=max  peaks = {whole} broadcast(peak), {spread}
    shifted = {whole} subtract({x}, peaks)  e = {whole} exponential(shifted)
    total = {rows} reduce(e, zero), dimensions={{{axis}}}, to_apply=add  totals = {whole} broadcast(total), {spread}
    p = {whole} divide(e, totals)
    """


def module_of(entry, type="f32"):
    return hlo_tools.parse(
        f"""HloModule m
        add {{ a = T[] parameter(0)  b = T[] parameter(1)  ROOT c = T[] add(a, b) }}
        max {{ a = T[] parameter(0)  b = T[] parameter(1)  ROOT c = T[] maximum(a, b) }}
        or {{ a = pred[] parameter(0)  b = pred[] parameter(1)  ROOT c = pred[] or(a, b) }}
        ENTRY main {{ zero = T[] constant(0)  lowest = T[] constant(-inf)  {entry} }}""".replace("T[", f"{type}[")
    )


# The first three rows are masked whole.
MASKED = """i = s32[2,37,70] iota(), iota_dimension=1  j = s32[2,37,70] iota(), iota_dimension=2
    three = s32[] constant(3)  threes = s32[2,37,70] broadcast(three), dimensions={}
    last = s32[2,37,70] subtract(i, threes)
    seen = pred[2,37,70] compare(j, last), direction=LE  lowests = T[2,37,70] broadcast(lowest), dimensions={}
    m = T[2,37,70] select(seen, s, lowests)"""
SOFTMAX = softmax("s", [2, 37, 70], 2)
FUSED = {
    "causal": f"{SCORES} {MASKED} {softmax('m', [2, 37, 70], 2)} ROOT {PRODUCT}",
    "safe softmax": f"""{SCORES} {MASKED} {softmax("m", [2, 37, 70], 2)}
        finite = pred[2,37,70] compare(m, lowests), direction=NE  no = pred[] constant(false)
        any = pred[2,37] reduce(finite, no), dimensions={{2}}, to_apply=or
        anys = pred[2,37,70] broadcast(any), dimensions={{0,1}}  zeros = T[2,37,70] broadcast(zero), dimensions={{}}
        safe = T[2,37,70] select(anys, p, zeros)  ROOT {PRODUCT.replace("(p,", "(safe,")}""",
    "grouped queries, bias, gate": f"""q = T[19,2,3,16] parameter(0)  k = T[40,2,16] parameter(1)
        v = T[40,2,33] parameter(2)  bias = T[19,40] parameter(3)  gate = T[19,2,3,33] parameter(4)
        s = T[2,40,19,3] dot(k, q), lhs_batch_dims={{1}}, rhs_batch_dims={{1}}, lhs_contracting_dims={{2}},
          rhs_contracting_dims={{3}}
        t = T[2,3,19,40] transpose(s), dimensions={{0,3,2,1}}  capped = T[2,3,19,40] tanh(t)
        biases = T[2,3,19,40] broadcast(bias), dimensions={{2,3}}  x = T[2,3,19,40] add(capped, biases)
        {softmax("x", [2, 3, 19, 40], 3)}
        o = T[2,33,3,19] dot(v, p), lhs_batch_dims={{1}}, rhs_batch_dims={{0}}, lhs_contracting_dims={{0}},
          rhs_contracting_dims={{3}}
        y = T[19,2,3,33] transpose(o), dimensions={{3,0,2,1}}  gated = T[19,2,3,33] multiply(y, gate)
        ROOT both = (T[19,2,3,33], T[19,2,3,33]) tuple(gated, y)""",
    "keys first": f"""q = T[12,37] parameter(0)  k = T[12,150] parameter(1)  v = T[20,150] parameter(2)
        s = T[150,37] dot(k, q), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}  {softmax("s", [150, 37], 0)}
        ROOT o = T[20,37] dot(v, p), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}""",
    "statistics": f"""{SCORES} {SOFTMAX.replace("p = ", "unused = ")} {PRODUCT.replace("(p,", "(e,")}
        squares = multiply(e, e)  norm = T[2,37] reduce(squares, zero), dimensions={{2}}, to_apply=add
        ROOT all = tuple(o, total, peak, norm)""",
    "sink": f"""{SCORES} sink = T[2,37,1] parameter(3)  x = T[2,37,71] concatenate(sink, s), dimensions={{2}}
        {softmax("x", [2, 37, 71], 2)}  kept = T[2,37,70] slice(p), slice={{[0:2], [0:37], [1:71]}}
        ROOT {PRODUCT.replace("(p,", "(kept,")}""",
}
APART = {
    "softmax across the queries": f"{SCORES} {softmax('s', [2, 37, 70], 1)} ROOT {PRODUCT}",
    "the weights are a result": f"{SCORES} {SOFTMAX} {PRODUCT} ROOT both = (T[2,37,20], T[2,37,70]) tuple(o, p)",
    "the values need a statistic": f"""{SCORES} {SOFTMAX} first = T[2,20] slice(total), slice={{[0:2], [0:20]}}
        scale = T[2,70,20] broadcast(first), dimensions={{0,2}}  scaled = multiply(v, scale)
        ROOT {PRODUCT.replace(" v)", " scaled)")}""",
    "a statistic of the columns": f"""{SCORES} {SOFTMAX} {PRODUCT}
        sums = T[2,70] reduce(p, zero), dimensions={{1}}, to_apply=add
        ROOT both = tuple(o, sums)""".replace("70", "37"),
    "a row needs two queries": f"""{SCORES} r = T[2,37,70] reverse(s), dimensions={{1}}  p = T[2,37,70] add(s, r)
        ROOT {PRODUCT}""",
    "rows need different keys": f"""{SCORES} t = T[37,2,70] transpose(s), dimensions={{1,0,2}}
        p = T[2,37,70] reshape(t)  ROOT {PRODUCT}""",
}


def kernels(module):
    return [x.op.calls for x in PLATFORM.optimize(module, Options()).entry if isinstance(x.op, ops.Fusion)]


@pytest.mark.parametrize(
    ("name", "type", "tolerance"),
    [
        *((name, "f32", 2e-5) for name in FUSED),
        ("causal", "bf16", 2e-2),
        ("grouped queries, bias, gate", "bf16", 2e-2),
        ("sink", "f64", 1e-13),
    ],
)
def test_one_kernel_gives_the_interpreters_numbers_nans_and_infinities(name, type, tolerance):
    module, rng = module_of(FUSED[name], type), np.random.default_rng(0)
    (body,) = kernels(module)
    assert attention_in(body)
    ours, judge = (hlo_tools.compile(module, platform=platform) for platform in ("cpu", "interpreter"))
    for spoiled, special in [(0, 0.0), (0, np.nan), (0, -np.inf), (1, np.inf), (2, np.inf), (2, np.nan)]:
        arguments = [rng.normal(size=x.array.dims).astype(x.array.type.dtype) for x in module.entry.parameters]
        arguments[spoiled].flat[rng.integers(arguments[spoiled].size)] = special
        for x, y in zip(ours.run(arguments), judge.run(arguments), strict=True):
            np.testing.assert_allclose(x.astype(float), y.astype(float), rtol=tolerance, atol=tolerance)


def test_a_masked_value_that_is_not_finite_still_spoils_every_row():
    module = module_of(FUSED["causal"].replace("37", "200").replace("70", "203"))
    assert '"skip_zeros": true' in PLATFORM.stages["schedules"](PLATFORM.optimize(module, Options()), Options())
    arguments = [np.random.default_rng(0).normal(size=x.array.dims).astype("f4") for x in module.entry.parameters]
    arguments[2][1, 190, 19] = np.inf
    (ours,), (judged,) = (hlo_tools.compile(module, platform=name).run(arguments) for name in ("cpu", "interpreter"))
    assert np.isnan(judged[1, :190, 19]).all()
    np.testing.assert_allclose(ours, judged, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", APART)
def test_dots_stay_apart_unless_the_work_between_them_goes_by_rows(name):
    assert not any(map(attention_in, kernels(module_of(APART[name]))))


def test_no_buffer_holds_the_scores():
    text = f"{SCORES} {SOFTMAX} ROOT {PRODUCT}".replace("37", "2000").replace("70", "3000")
    report = PLATFORM.stages["buffer-assignment"](PLATFORM.optimize(module_of(text), Options()), Options())
    assert sum(int(report.partition(f"{space}: ")[2].split()[0]) for space in ("arena", "scratch")) < 2000 * 3000
