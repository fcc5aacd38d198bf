"""LAPACK called from native code, beside the interpreter, which calls it through SciPy's Python wrappers."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.lapack_calls import calls_library
from hlo_tools.backend.cpu.lapack import choose_lapack
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM
from tests.backend.linalg_cases import DTYPES, arguments_for, assert_close, lapack_module, random_call

NO_SMALL = {"xla_disable_hlo_passes": "small-linear-algebra-marker"}
SOLVE = {"side": "L", "uplo": "L", "trans_x": "N", "diag": "N"}


def check(text, arguments, batch_rank):
    module = hlo_tools.parse(text)
    optimised = PLATFORM.optimize(module, Options.of(NO_SMALL))
    assert sum(isinstance(x.op, ops.Fusion) and any(map(calls_library, x.op.calls)) for x in optimised.entry) == 1
    expected, kept = hlo_tools.compile(module, "interpreter").run(arguments), [x.copy() for x in arguments]
    for ours in (hlo_tools.compile(module, options=NO_SMALL), hlo_tools.compile(optimised, "interpreter")):
        assert_close(ours.run(arguments), expected, batch_rank)
    assert [x.tobytes() for x in arguments] == [x.tobytes() for x in kept]
    return expected


@pytest.mark.parametrize("seed", range(18))
def test_a_random_call(seed):
    routine, text, batch_rank = random_call(seed)
    check(text, arguments_for(routine, text, seed), batch_rank)


@pytest.mark.parametrize("type", ["f64", "c64"])
@pytest.mark.parametrize(
    ("routine", "m", "n", "settings"),
    [
        ("syevd", 40, 40, {"mode": "V", "uplo": "U"}),
        ("gesdd", 9, 4, {"mode": "S"}),
        ("gesdd", 3, 7, {"mode": "A"}),
        ("gesvd", 4, 6, {"mode": "S"}),
        ("geqp3", 6, 4, {}),
        ("geev", 5, 5, {"compute_left": "V", "compute_right": "V"}),
        ("geev", 4, 4, {"compute_left": "N", "compute_right": "V"}),
        ("gees", 5, 5, {"mode": "V", "sort": "N"}),
        ("gehrd", 6, 6, {"low": "2 : i32", "high": "5 : i32"}),
        ("sytrd", 5, 5, {"uplo": "L"}),
    ],
)
def test_a_decomposition_with_its_vectors(routine, type, m, n, settings):
    text = lapack_module(routine, type, [3], m, n, used=(), **settings)
    arguments = arguments_for(routine, text, 0)
    if routine == "geqp3":
        arguments[1] = np.eye(3, 4, 1, np.int32)
    check(text, arguments, 1)


@pytest.mark.parametrize(("routine", "settings"), [("gesdd", {"mode": "S"}), ("gees", {"mode": "V", "sort": "N"})])
def test_a_matrix_that_is_not_finite_is_refused_and_the_others_are_not(routine, settings):
    text = lapack_module(routine, "f32", [200], 3, 3, used=(), **settings)
    (a,) = arguments_for(routine, text, 0)
    a[7, 2, 2], a[150, 0, 1] = np.nan, -np.inf
    assert np.flatnonzero(check(text, [a], 1)[-1]).tolist() == [7, 150]


def test_a_large_cholesky_has_zeros_in_the_other_triangle_and_nan_where_it_fails():
    text = "ENTRY main { x = f32[2,130,130] parameter(0)  ROOT y = f32[2,130,130] cholesky(x), lower=false }"
    a = np.array([np.eye(130) * 4 + 0.01, -np.eye(130)], DTYPES["f32"])
    (factors,) = check(text, [a], 1)
    assert np.isnan(factors[1, 0]).all() and not np.tril(factors, -1).any()


@pytest.mark.parametrize(
    ("routine", "type", "m", "n", "settings", "is_split"),
    [
        ("trsm", "f32", 64, 64, SOLVE, False),
        ("trsm", "f32", 200, 1, SOLVE, True),
        ("potrf", "f32", 128, 128, {"uplo": "L"}, True),
        ("potrf", "f64", 128, 128, {"uplo": "L"}, False),
        ("syevd", "c64", 30, 30, {"mode": "V", "uplo": "L"}, False),
        ("gtsv", "f32", 20000, 1, {}, True),
    ],
)
def test_a_batch_is_split_unless_the_library_uses_its_own_threads(routine, type, m, n, settings, is_split):
    module = hlo_tools.parse(lapack_module(routine, type, [64], m, n, used=(), **settings))
    (call,) = filter(calls_library, PLATFORM.optimize(module, Options.of(NO_SMALL)).instructions())
    assert (choose_lapack(call.parent, call, host_target()).task_size < 64) == is_split


def test_a_tridiagonal_form_of_one_complex_element_is_real():
    module = hlo_tools.parse(lapack_module("sytrd", "c64", [], 1, 1, used=(), uplo="L"))
    assert hlo_tools.compile(module, "interpreter").run([np.complex64([[2 + 3j]])])[0].tolist() == [[2]]


@pytest.mark.parametrize(
    ("shape", "setting"), [("((f32[30,30]), s32[])", ""), ("(f32[30,30], s32[])", "column_major = true, ")]
)
def test_a_call_in_an_unusual_form_keeps_its_meaning(shape, setting):
    call = f'custom-call(x), custom_call_target="lapack_spotrf_ffi", backend_config={{{setting}uplo = 76 : ui8}}'
    module = hlo_tools.parse(f"ENTRY main {{ x = f32[30,30] parameter(0)  ROOT y = {shape} {call} }}")
    a = np.float32(9 * np.eye(30) + np.tri(30) / 4)
    assert_close(hlo_tools.compile(module).run([a]), hlo_tools.compile(module, "interpreter").run([a]), 0)


def test_a_loop_of_solves_transposes_its_matrix_once():
    module = hlo_tools.parse("""
    more { s = (s32[], f32[40,40], f32[40,1]) parameter(0)  i = s32[] get-tuple-element(s), index=0
      n = s32[] constant(20)  ROOT c = pred[] compare(i, n), direction=LT }
    step { s = (s32[], f32[40,40], f32[40,1]) parameter(0)  i = s32[] get-tuple-element(s), index=0
      a = f32[40,40] get-tuple-element(s), index=1  b = f32[40,1] get-tuple-element(s), index=2
      x = f32[40,1] triangular-solve(a, b), left_side=true, lower=true, transpose_a=NO_TRANSPOSE
      one = s32[] constant(1)  j = s32[] add(i, one)  ROOT t = (s32[], f32[40,40], f32[40,1]) tuple(j, a, x) }
    ENTRY main { s = (s32[], f32[40,40], f32[40,1]) parameter(0)
      ROOT w = (s32[], f32[40,40], f32[40,1]) while(s), condition=more, body=step }""")
    optimised = PLATFORM.optimize(module, Options())
    (transpose,) = (x for x in optimised.instructions() if isinstance(x.op, ops.Fusion) and x.array.dims == (40, 40))
    assert transpose.parent is optimised.entry
    arguments = [np.int32(0), np.float32(np.eye(40) + np.tri(40) / 99), np.ones((40, 1), np.float32)]
    ours, expected = (hlo_tools.compile(module, name).run(arguments)[2] for name in ("cpu", "interpreter"))
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_sizes_that_would_overrun_are_not_given_to_native_code():
    text = lapack_module("getrf", "f32", [], 4, 4).replace("s32[4]", "s32[2]")
    with pytest.raises(hlo_tools.HloError, match=r"has the sizes \[4\], not \[2\]"):
        hlo_tools.compile(hlo_tools.parse(text)).run([np.eye(4, dtype=np.float32)])
