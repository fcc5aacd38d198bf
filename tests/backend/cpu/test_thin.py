"""Dots of a few rows with a large matrix, which the kernel reads where it lies."""

import dataclasses
import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.cpu.backend import CpuBackend
from hlo_tools.backend.cpu.kernels import choose_schedule
from hlo_tools.backend.cpu.thin import ThinSchedule
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cpu import PLATFORM
from hlo_tools.runtime.cpu.executor import CpuExecutor
from tests.backend.indexed_cases import seeds


def module(entry):
    return hlo_tools.parse(f"HloModule m ENTRY main {{ {entry} }}")


def dot(m, n, k, layout="nk", weights="f32", sums="f32", right=False):
    """With a bias as its epilogue. `right` puts the thin operand on the right."""
    (dims, d), result = (f"{n},{k}", 1) if layout == "nk" else (f"{k},{n}", 0), f"{n},{m}" if right else f"{m},{n}"
    operands, left, other = ("v, x", d, 0) if right else ("x, v", 1, d)
    return f"""x = {sums}[{f"{k},{m}" if right else f"{m},{k}"}] parameter(0)
        w = {weights}[{dims}] parameter(1)  v = {sums}[{dims}] convert(w)
        d = {sums}[{result}] dot({operands}), lhs_contracting_dims={{{left}}}, rhs_contracting_dims={{{other}}}
        b = {sums}[{n}] parameter(2)  bias = {sums}[{result}] broadcast(b), dimensions={{{int(not right)}}}
        ROOT y = add(d, bias)"""


CASES = {
    "one row, [N,K]": dot(1, 263, 273),
    "one row, [K,N]": dot(1, 263, 531, "kn", "bf16"),
    "many rows, [N,K]": dot(19, 277, 262),
    "many rows, [K,N]": dot(37, 277, 262, "kn", "s8"),
    "on the right, [N,K]": dot(9, 70, 1093, "nk", "f16", right=True),
    "on the right, [K,N]": dot(3, 300, 301, "kn", "f64", "f64", right=True),
    "integers": dot(2, 256, 256, "nk", "s8", "s32"),
    "groups of int4 with zero points": """x = bf16[1,256] parameter(0)  w = s4[4,64,256] parameter(1)
        s = bf16[4,256] parameter(2)  scales = bf16[4,64,256] broadcast(s), dimensions={0,2}
        z = bf16[4,256] parameter(3)  zeros = bf16[4,64,256] broadcast(z), dimensions={0,2}
        v = bf16[4,64,256] convert(w)  c = subtract(v, zeros)  p = multiply(c, scales)  r = bf16[256,256] reshape(p)
        ROOT d = f32[1,256] dot(x, r), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
    "two weights in a byte": """x = f32[3,256] parameter(0)  w = u8[260,128] parameter(1)
        u = u4[260,128,2] bitcast-convert(w)  r = u4[260,256] reshape(u)  v = f32[260,256] convert(r)
        s = f32[260] parameter(2)  scales = f32[260,256] broadcast(s), dimensions={0}  p = multiply(v, scales)
        t = f32[256,260] transpose(p), dimensions={1,0}
        ROOT d = f32[3,260] dot(x, t), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
    "low halves of the bytes, then high ones": """x = f32[1,256] parameter(0)  w = u8[260,128] parameter(1)
        c = u8[] constant(4)  cs = u8[260,128] broadcast(c), dimensions={}  up = shift-left(w, cs)
        low = shift-right-logical(up, cs)  high = shift-right-logical(w, cs)
        u = concatenate(low, high), dimensions={1}  v = f32[260,256] convert(u)
        ROOT d = f32[1,260] dot(x, v), lhs_contracting_dims={1}, rhs_contracting_dims={1}""",
    "heads of one layer of a stack": """x = f32[2,1,200] parameter(0)  w = f32[3,7,200,48] parameter(1)
        i = s32[] parameter(2)  z = s32[] constant(0)
        l = f32[1,7,200,48] dynamic-slice(w, i, z, z, z), dynamic_slice_sizes={1,7,200,48}  r = f32[7,200,48] reshape(l)
        ROOT d = f32[2,1,7,48] dot(x, r), lhs_contracting_dims={2}, rhs_contracting_dims={1}""",
    "a batch of cached keys": """q = f32[5,2,40] parameter(0)  k = f32[333,5,40] parameter(1)
        ROOT d = f32[5,2,333] dot(q, k), lhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_batch_dims={1},
          rhs_contracting_dims={2}""",
}


def fusions(entry):
    return [x for x in PLATFORM.optimize(module(entry), Options()).entry if isinstance(x.op, ops.Fusion)]


def small_integers(parsed, seed):
    """Their sums are exact in any order."""
    rng, shapes = np.random.default_rng(seed), [x.array for x in parsed.entry.parameters]
    limits = [(0, 256) if x.type.dtype == np.uint8 else (-3, 4) for x in shapes]
    return [
        np.asarray(rng.integers(*limit, x.dims)).astype(x.type.dtype) for x, limit in zip(shapes, limits, strict=True)
    ]


def run(parsed, arguments, backend):
    platform = dataclasses.replace(PLATFORM, compile=Compiler(lambda _: backend, CpuExecutor))
    return platform.build(parsed, Options()).run(arguments)[0]


def check(entry, backend, seed=0):
    parsed = module(entry)
    arguments = small_integers(parsed, seed)
    if arguments[1].dtype.kind == "f":  # it must reach only the sums that it belongs to
        arguments[1].flat[-1] = np.inf
    (expected,) = hlo_tools.compile(parsed, platform="interpreter").run(arguments)
    np.testing.assert_array_equal(run(parsed, arguments, backend), expected)


@pytest.mark.parametrize("name", CASES)
def test_one_kernel_reads_the_weights_where_they_lie(name):
    (fusion,) = fusions(CASES[name])
    assert isinstance(choose_schedule(fusion, host_target()), ThinSchedule)
    check(CASES[name], CpuBackend(host_target()))


@pytest.mark.parametrize("seed", seeds(4))
def test_any_sizes_on_any_vectors(seed):
    rng = random.Random(seed)
    m, weights = rng.choice([1, 2, 3, 5, 8, 13, 16, 33, 64]), rng.choice(["f32", "f32", "bf16", "s8", "u4"])
    n = rng.randint(max(4 * m, 40), 900)
    entry = dot(m, n, 70_000 // n + rng.randrange(600), rng.choice(["nk", "kn"]), weights, right=rng.random() < 0.3)
    bits, registers = rng.choice([(512, 32), (256, 16), (128, 32), (128, 16)])
    target = dataclasses.replace(host_target(), vector_bits=bits, vector_registers=registers, cores=rng.randint(1, 9))
    check(entry, CpuBackend(target), seed)


@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_the_order_of_a_sum_does_not_depend_on_the_machine(layout):
    parsed, rng = module(dot(2, 1000, 700, layout)), np.random.default_rng(0)
    arguments = [rng.normal(size=x.array.dims).astype("f4") for x in parsed.entry.parameters]
    targets = [
        dataclasses.replace(host_target(), cores=cores, l2_bytes=l2) for cores, l2 in ((1, 1 << 16), (96, 1 << 24))
    ]
    assert len({run(parsed, arguments, CpuBackend(target)).tobytes() for target in targets}) == 1


def test_a_matrix_that_is_never_in_memory_stays_in_a_loop_nest():
    (fusion,) = fusions("""p = f32[400] parameter(0)  v = f32[400] parameter(1)
        a = f32[400,400] broadcast(p), dimensions={0}  b = f32[400,400] broadcast(p), dimensions={1}  k = subtract(a, b)
        ROOT y = f32[400] dot(k, v), lhs_contracting_dims={1}, rhs_contracting_dims={0}""")
    assert choose_schedule(fusion, host_target()).kind == "nest"


@pytest.mark.parametrize(("weights", "n"), [("s8", 512), ("f32", 2048)])
def test_a_loop_keeps_no_copy_of_narrow_or_large_weights(weights, n):
    state = f"(s32[], f32[4,512], {weights}[512,{n}])"
    parsed = hlo_tools.parse(f"""HloModule m
    more {{ p = {state} parameter(0)  i = get-tuple-element(p), index=0  n = s32[] constant(9)
        ROOT less = compare(i, n), direction=LT }}
    step {{ p = {state} parameter(0)  i = get-tuple-element(p), index=0  one = s32[] constant(1)  j = add(i, one)
        x = get-tuple-element(p), index=1  w = get-tuple-element(p), index=2  v = f32[512,{n}] convert(w)
        d = f32[4,{n}] dot(x, v), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        y = slice(d), slice={{[0:4], [0:{n}:{n // 512}]}}  ROOT next = tuple(j, y, w) }}
    ENTRY main {{ p = {state} parameter(0)  l = while(p), condition=more, body=step
        ROOT y = get-tuple-element(l), index=1 }}""")
    assert hlo_tools.compile(parsed, platform="cpu").executor.program.arena_bytes < 512 * n


@pytest.mark.parametrize("rows", [1, 5])
def test_constant_weights_are_stored_with_their_terms_innermost(rows):
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-3, 4, dims).astype("f4") for dims in ((rows, 301), (301, 450)))
    b = hlo_tools.Builder("m")
    parsed = b.build(b.parameter(f"f32[{rows},301]") @ b.constant("f32", weights))
    np.testing.assert_array_equal(hlo_tools.compile(parsed).run([x])[0], x @ weights)
    assert choose_schedule(PLATFORM.optimize(parsed, Options()).entry.root, host_target()).along == "k"
