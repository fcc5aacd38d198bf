"""Every shape of kernel runs on each narrower level, and is assembled for the processors that we may lack."""

import dataclasses
import re

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.cpu.kernels import HERO_KERNELS, choose_schedule, schedule_kinds
from hlo_tools.backend.llvm import machines
from hlo_tools.backend.llvm.host import _X86_LEVELS, host_target, target_for
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM, platform_for

CALLEES = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] maximum(a, b) }
at_least { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = pred[] compare(a, b), direction=GE }
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = pred[] compare(a, b), direction=LT }
cube_less {
  a = f32[] parameter(0)  b = f32[] parameter(1)  aa = f32[] multiply(a, a)  bb = f32[] multiply(b, b)
  aaa = f32[] multiply(aa, a)  bbb = f32[] multiply(bb, b)  ROOT r = pred[] compare(aaa, bbb), direction=LT
}
small { v = f32[5] parameter(0)  z = f32[] constant(0)  n = f32[] constant(1000)
  s = f32[] reduce(v, z), dimensions={0}, to_apply=add  ROOT r = pred[] compare(s, n), direction=LT }
grow { v = f32[5] parameter(0)  c = f32[5] constant({1, 2, 3, 4, 5})  ROOT r = f32[5] add(v, c) }
"""
OPERANDS = """
  x = f32[37,75] parameter(0)
  w = f32[75,53] parameter(1)
  image = f32[2,9,11,19] parameter(2)
  rows = s32[37,1] parameter(3)
  zero = f32[] constant(0)
"""
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
CONVOLUTION = "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f"
POOL = "window={size=1x3x3x1 stride=1x2x2x1}"
SOLVE = "left_side=true, lower=true, unit_diagonal=true, transpose_a=NO_TRANSPOSE"
SHAPES = {
    "map": "e = f32[37,75] sine(x)  t = f32[37,75] tanh(e)  r = f32[37,75] exponential(t)",
    "narrow floats": "h = f16[37,75] convert(x)  s = f16[37,75] add(h, h)  r = bf16[37,75] convert(s)",
    "transpose": "r = f32[75,37] transpose(x), dimensions={1,0}",
    "pad": "p = f32[40,80] pad(x, zero), padding=1_2x2_3  r = f32[40,160] concatenate(p, p), dimensions={1}",
    "rows": """m = f32[37] reduce(x, zero), dimensions={1}, to_apply=max
        b = f32[37,75] broadcast(m), dimensions={0}  r = f32[37,75] subtract(x, b)""",
    "columns": "r = f32[75] reduce(x, zero), dimensions={0}, to_apply=add",
    "window": f"r = f32[2,4,5,19] reduce-window(image, zero), {POOL}, to_apply=max",
    "scan": "r = f32[37,75] reduce-window(x, zero), window={size=1x75 pad=0_0x74_0}, to_apply=add",
    "dot": f"d = f32[37,53] dot(x, w), {DOT}  r = f32[37,53] abs(d)",
    "dot of bf16": f"a = bf16[37,75] convert(x)  b = bf16[75,53] convert(w)  r = f32[37,53] dot(a, b), {DOT}",
    "dot of s8": f"a = s8[37,75] convert(x)  b = s8[75,53] convert(w)  r = s32[37,53] dot(a, b), {DOT}",
    "matrix by vector": f"v = f32[75] parameter(4)  r = f32[37] dot(x, v), {DOT}",
    "attention": f"""v = f32[53,22] parameter(4)  s = f32[37,53] dot(x, w), {DOT}
        m = f32[37] reduce(s, zero), dimensions={{1}}, to_apply=max  b = f32[37,53] broadcast(m), dimensions={{0}}
        p = f32[37,53] subtract(s, b)  r = f32[37,22] dot(p, v), {DOT}""",
    "thin dot": f"a = f32[3,259] parameter(4)  b = f32[259,263] parameter(5)  r = f32[3,263] dot(a, b), {DOT}",
    "wide concatenate": f"r = f32[{37 * 70},75] concatenate({', '.join('x' * 70)}), dimensions={{0}}",
    "convolution": f"k = f32[3,3,19,21] parameter(4)  r = f32[2,9,11,21] convolution(image, k), {CONVOLUTION}",
    "direct convolution": """p = f32[1,32,7,7] parameter(4)  k = f32[44,32,3,3] parameter(5)
        r = f32[1,44,7,7] convolution(p, k), window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01""",
    "depthwise": f"""k = f32[3,3,1,19] parameter(4)
        r = f32[2,9,11,19] convolution(image, k), {CONVOLUTION}, feature_group_count=19""",
    "update": """u = f32[3,35] parameter(4)  i = s32[] parameter(5)  r = f32[37,75] dynamic-update-slice(x, u, i, i)""",
    "gather": """r = f32[37,75] gather(x, rows), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
        index_vector_dim=1, slice_sizes={1,75}""",
    "scatter": """r = f32[37,75] scatter(x, rows, x), update_window_dims={1}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add""",
    "select and scatter": f"""s = f32[2,4,5,19] parameter(4)
        r = f32[2,9,11,19] select-and-scatter(image, s, zero), {POOL}, select=at_least, scatter=add""",
    "sort by keys": "r = f32[37,75] sort(x), dimensions={1}, is_stable=true, to_apply=less",
    "sort by comparator": "r = f32[37,75] sort(x), dimensions={1}, is_stable=true, to_apply=cube_less",
    "top k": "r = (f32[37,5], s32[37,5]) topk(x), k=5, largest=true",
    "fft": """s = c64[37,38] fft(x), fft_type=RFFT, fft_length={75}
        y = f32[37,75] fft(s), fft_type=IRFFT, fft_length={75}  r = f32[37,75] round-nearest-even(y)""",
    "small solve": f"a = f32[19,3,3] parameter(4)  r = f32[19,3,3] triangular-solve(a, a), {SOLVE}",
    "LAPACK": f"""one = f32[] constant(1)  a = f32[75,75] broadcast(one), dimensions={{}}
        r = f32[75,53] triangular-solve(a, w), {SOLVE}""",
    "tight loop": "v = f32[5] parameter(4)  r = f32[5] while(v), condition=small, body=grow",
}

NEON = target_for("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))
IS_X86 = host_target().triple.startswith("x86_64")

# Each with its number in an ELF header, and a mark that only its vector code has.
FOREIGN = {
    "AVX-512": (target_for("x86_64-unknown-linux-gnu", *_X86_LEVELS["AVX512"]), 62, "%zmm"),
    "AArch64": (NEON, 183, ".4s"),
}


def module_of(shape):
    return hlo_tools.parse(f"HloModule m {CALLEES} ENTRY main {{ {OPERANDS} {SHAPES[shape]} }}")


def assert_agrees(module, options=None, platform=PLATFORM):
    """Small integers make every sum exact, in whatever order it is taken."""
    rng = np.random.default_rng(0)
    args = [np.asarray(rng.integers(-5, 9, p.shape.dims), p.shape.type.dtype) for p in module.entry.parameters]
    expected = hlo_tools.compile(module, "interpreter").run(args)
    for ours, right in zip(platform.build(module, Options.of(options)).run(args), expected, strict=True):
        np.testing.assert_allclose(ours.astype(np.float64), right.astype(np.float64), rtol=1e-6)


def test_the_cases_reach_every_kernel_shape():
    optimized = (x for shape in SHAPES for x in PLATFORM.optimize(module_of(shape), Options()).instructions())
    fusions = [x for x in optimized if isinstance(x.op, ops.Fusion)]
    heroes = [hero_of(x.op.calls) for x in fusions]
    assert {hero and type(hero.op) for hero in heroes} == {None, *HERO_KERNELS}
    assert {choose_schedule(x, NEON).kind for x in fusions} == {x.kind for x in schedule_kinds()} - {"amx"}


@pytest.mark.parametrize("level", ["SSE4_2", "AVX", "AVX2"] if IS_X86 else ["NEON"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_narrower_level_runs(shape, level):
    assert_agrees(module_of(shape), {"xla_cpu_max_isa": level})


@pytest.mark.skipif(not IS_X86, reason="the levels are those of x86")
@pytest.mark.parametrize(("level", "beyond"), [("SSE4_2", "%ymm"), ("AVX", "vfmadd"), ("AVX2", "%zmm")])
def test_a_level_uses_nothing_beyond_it(level, beyond):
    options = Options(xla_cpu_max_isa=level)
    assert beyond not in PLATFORM.stage("asm")(PLATFORM.optimize(module_of("dot"), options), options)


@pytest.mark.parametrize("shape", SHAPES)
def test_loops_made_for_512_bits_are_right(shape):
    """LLVM splits vectors that this processor lacks."""
    target = dataclasses.replace(host_target(), vector_bits=512, vector_registers=32)
    assert_agrees(module_of(shape), platform=platform_for(target))


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_the_target_that_is_passed_decides_the_vectors(bits):
    platform = platform_for(dataclasses.replace(host_target(), vector_bits=bits))
    loops = platform.stage("loops")(platform.optimize(module_of("dot"), Options()), Options())
    assert {int(lanes) for lanes in re.findall(r"f32x(\d+) = fma", loops)} == {bits // 32}


@pytest.mark.parametrize(
    ("shape", "processor"), [*((x, "AVX-512") for x in SHAPES), ("map", "AArch64"), ("dot", "AArch64")]
)
def test_code_for_another_processor_assembles(shape, processor):
    """`test_mach_o.py` has every shape for AArch64."""
    target, machine, vector_mark = FOREIGN[processor]
    platform = platform_for(target)
    text = platform.stage("llvm-before-optimizations")(platform.optimize(module_of(shape), Options()), Options())
    code = machines.object_code(text, target)
    assert (code[:4], code[18]) == (b"\x7fELF", machine)
    if shape in ("map", "dot"):
        assert vector_mark in machines.assembly(text, target)
