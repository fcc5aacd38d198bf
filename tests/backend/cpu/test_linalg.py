"""Generated factorisations and solves, beside the LAPACK that the interpreter calls."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.tight_loops import find_tight_loops
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import PLATFORM
from tests.backend.indexed_cases import seeds
from tests.backend.linalg_cases import (
    DTYPES,
    arguments_for,
    assert_close,
    lapack_module,
    library_calls,
    normal,
    random_call,
    runners,
)


@pytest.mark.parametrize("seed", seeds(36))
def test_a_random_call_agrees_with_lapack(seed):
    routine, text, batch_rank = random_call(seed)
    ours, lapack = runners(text, {"xla_cpu_max_isa": "AVX2"} if seed % 5 == 0 else None)
    arguments = arguments_for(routine, text, seed)
    assert_close(ours(arguments), lapack(arguments), batch_rank)


def awkward_matrices(type):
    """Singular, indefinite, badly scaled, and with ties for a pivot. Where one is singular, no step rounds."""
    limits, plain = np.finfo(DTYPES[type]), normal(np.random.default_rng(0), type, (3, 3)) + 4 * np.eye(3)
    exact = [np.zeros((3, 3)), np.eye(3), -np.eye(3), np.eye(3)[[2, 0, 1]], np.diag([1e12, 3, 1e-12])]
    factors = [float(limits.max) / 64, float(limits.tiny) * 16, [1e15, 1, 1e-15], [1, 0, 1], np.nan]
    ties = [[2, 1, 1], [-2, 3, 1], [2, -3, 4]]
    return np.array([*exact, ties, np.diag([4, -1, 2]) + 0.5, *(plain * x for x in factors)]).astype(DTYPES[type])


@pytest.mark.parametrize(
    ("routine", "type", "settings"),
    [
        ("potrf", "f32", {"uplo": "U"}),
        ("getrf", "f32", {}),
        ("trsm", "f64", {"side": "L", "uplo": "L", "trans_x": "N", "diag": "N"}),
        ("gtsv", "f64", {}),
        ("geqrf", "f32", {}),
        ("syevd", "f32", {"uplo": "L", "mode": "V"}),
        ("gesdd", "f64", {"mode": "N"}),
    ],
)
def test_awkward_matrices_agree_with_lapack_and_leave_their_neighbours_alone(routine, type, settings):
    a = awkward_matrices(type)
    text = lapack_module(routine, type, [len(a)], 3, 3, **settings)
    ours, lapack = runners(text)
    matrices = [a[:, range(3), columns] for columns in ([0, 0, 1], [0, 1, 2], [1, 2, 2])] if routine == "gtsv" else [a]
    arguments = matrices + arguments_for(routine, text, 0)[len(matrices) :]
    results = ours(arguments)
    assert_close(results, lapack(arguments))
    order = np.random.default_rng(1).permutation(len(a))
    for shuffled, result in zip(ours([x[order] for x in arguments]), results, strict=True):
        np.testing.assert_array_equal(shuffled, result[order])


def test_a_subnormal_pivot_divides_its_column():
    ours, _ = runners(lapack_module("getrf", "f32", [], 2, 2))
    factors, pivots, info = ours([np.array([[1, 1], [4, 8]], np.float32) * np.float32(2.0**-140)])
    assert (factors[1, 0], pivots.tolist(), info) == (0.25, [2, 2], 0)


def test_a_batch_is_shared_among_tasks():
    text = lapack_module("geqrf", "f32", [1003], 6, 5)
    (ours, lapack), arguments = runners(text), arguments_for("geqrf", text, 0)
    assert_close(ours(arguments), lapack(arguments), roundings=1000)


def test_vectors_and_large_matrices_are_left_to_lapack():
    assert library_calls(lapack_module("syevd", "f32", [100], 3, 3, used=(0, 1), uplo="L", mode="V"))
    assert library_calls(lapack_module("gesdd", "f32", [100], 3, 3, used=(1, 3), mode="S"))
    assert library_calls(lapack_module("getrf", "f32", [], 200, 200))


def test_a_large_decomposition_computes_no_unused_vectors():
    text = lapack_module("syevd", "f64", [], 40, 40, uplo="L", mode="V")
    module, arguments = hlo_tools.parse(text), arguments_for("syevd", text, 0)
    assert f"mode = {ord('N')} : ui8" in library_calls(text)[0].backend_config
    assert_close(*(hlo_tools.compile(module, platform=x).run(arguments) for x in ("cpu", "interpreter")), 0)


def test_a_call_with_wrong_sizes_is_refused():
    text = lapack_module("getrf", "f32", [], 3, 3).replace("s32[3]", "s32[4]")
    with pytest.raises(hlo_tools.HloError, match="sizes"):
        hlo_tools.compile(hlo_tools.parse(text)).run([np.eye(3, dtype=np.float32)])


OPCODES = """HloModule m
ENTRY main {
  a = T[5,3,3] parameter(0)
  b = T[5,2,3] parameter(1)
  u = T[5,3,3] cholesky(a), lower=false
  x = T[5,2,3] triangular-solve(u, b), left_side=false, lower=false, transpose_a=ADJOINT
  ROOT both = (T[5,3,3], T[5,2,3]) tuple(u, x)
}"""


@pytest.mark.parametrize(("type", "dtype"), [("f16", np.float16), ("c64", np.complex64)])
def test_the_opcodes_become_kernels(type, dtype):
    rng, (ours, lapack) = np.random.default_rng(0), runners(OPCODES.replace("T[", f"{type}["))
    a, b = (normal(rng, "c64" if type == "c64" else "f32", (5, rows, 3)) for rows in (3, 2))
    arguments = [(a + 9 * np.eye(3) * np.array([1, 1, -1, 1, 1])[:, None, None]).astype(dtype), b.astype(dtype)]
    for actual, expected in zip(ours(arguments), lapack(arguments), strict=True):
        assert np.isnan(actual[2]).any()
        np.testing.assert_allclose(actual, expected, atol=10 * np.finfo(dtype).eps)


LOOP = """HloModule m
test { s = (s32[], f64[3,3]) parameter(0)  i = s32[] get-tuple-element(s), index=0
  n = s32[] constant(20)  ROOT c = pred[] compare(i, n), direction=LT }
body { s = (s32[], f64[3,3]) parameter(0)  i = s32[] get-tuple-element(s), index=0
  one = s32[] constant(1)  j = s32[] add(i, one)
  a = f64[3,3] get-tuple-element(s), index=1
  l = f64[3,3] cholesky(a), lower=true
  next = f64[3,3] dot(l, l), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  ROOT t = (s32[], f64[3,3]) tuple(j, next) }
ENTRY main { a = f64[3,3] parameter(0)  z = s32[] constant(0)  s = (s32[], f64[3,3]) tuple(z, a)
  ROOT w = (s32[], f64[3,3]) while(s), condition=test, body=body }"""


def test_a_single_matrix_joins_a_tight_loop():
    assert find_tight_loops(PLATFORM.optimize(hlo_tools.parse(LOOP), Options()))
    (ours, lapack), a = runners(LOOP), np.diag([5.0, 3, 1]) + 0.5
    assert_close(ours([a]), lapack([a]), 0)


def test_a_gpu_runs_a_marked_call_on_the_host():
    text = lapack_module("getrf", "f32", [3], 2, 2)
    marked, arguments = PLATFORM.optimize(hlo_tools.parse(text), Options()), arguments_for("getrf", text, 0)
    assert_close(hlo_tools.compile(marked, platform="cuda-sim").run(arguments), runners(text)[0](arguments))
