"""Solver, sort, FFT and elementwise library calls, held against NumPy and SciPy."""

import struct

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import hlo_tools
from hlo_tools.analysis.lapack_cost import lapack_flops
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.strings import quote
from hlo_tools.ir.types import type_of
from hlo_tools.report.views.cost import cost_data
from hlo_tools.runtime.host import lapack, libraries
from hlo_tools.runtime.host.c_calls import CTarget

COMPARATOR = """
greater {
  x = f32[] parameter(0)
  y = f32[] parameter(1)
  i = s32[] parameter(2)
  j = s32[] parameter(3)
  ROOT c = pred[] compare(x, y), direction=GT
}"""


def module_of(target, operands, result, config="", more=""):
    """An array among the operands becomes a parameter, an integer an s32 constant, and text a constant as written."""
    lines, count = [], 0
    for n, x in enumerate(operands):
        if isinstance(x, np.ndarray):
            lines.append(f"x{n} = {ArrayShape(type_of(x.dtype), x.shape)} parameter({count})")
            count += 1
        else:
            lines.append(f"x{n} = {x}" if isinstance(x, str) else f"x{n} = s32[] constant({x})")
    names = ", ".join(f"x{n}" for n in range(len(operands)))
    call = f'custom-call({names}), custom_call_target="{target}", backend_config={quote(config)}{more}'
    body = "\n".join([*lines, f"ROOT call = {result} {call}"])
    return hlo_tools.parse(f"HloModule m\n{COMPARATOR}\nENTRY main {{\n{body}\n}}")


def run(target, operands, result, config="", more="", platform="interpreter"):
    executable = hlo_tools.compile(module_of(target, operands, result, config, more), platform=platform)
    return executable.run([x for x in operands if isinstance(x, np.ndarray)])


def normal(*dims, dtype=np.float32):
    real, imaginary = np.random.default_rng(dims).normal(size=(2, *dims))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
def test_lu_decomposition_counts_pivots_from_0_and_gives_their_permutation(platform):
    a = normal(2, 5, 3)
    factors, pivots, rows = run("LuDecomposition", [a], "(f32[2,5,3], s32[2,3], s32[2,5])", platform=platform)
    lower, upper = np.tril(factors, -1) + np.eye(5, 3), np.triu(factors)[:, :3]
    close(lower @ upper, np.take_along_axis(a, rows[..., None], 1))
    assert pivots.tolist() == [scipy.linalg.lu_factor(x)[1].tolist() for x in a]


@pytest.mark.parametrize(
    ("target", "sizes", "workspace"),
    [("cusolver_getrf_ffi", [], ""), ("cublas_getrf_batched", [], ", s8[8]"), ("lapack_sgetrf", [1, 3, 3], "")],
)
def test_getrf_counts_pivots_from_1_and_reports_a_singular_matrix(target, sizes, workspace):
    a = np.float32([[1, 2, 0], [4, 1, 0], [2, 8, 0]])
    _, pivots, info, *_ = run(target, [*sizes, a], f"(f32[3,3], s32[3], s32[]{workspace})")
    assert (pivots.tolist(), info) == ([2, 3, 3], 3)


@pytest.mark.parametrize("lower", [True, False])
def test_cholesky_reads_and_writes_one_triangle(lower):
    a = normal(4, 4) + 5 * np.eye(4, dtype=np.float32)
    kept = np.tri(4, dtype=bool) if lower else np.tri(4, dtype=bool).T
    expected = np.where(kept, scipy.linalg.cholesky(a, lower=lower), a)
    forms = [
        ("cusolver_potrf_ffi", [], "s32[]", f"{{lower = {str(lower).lower()}}}"),
        ("__cusolver$cholesky", [], "f32[9], s32[]", '{"lower":true}' if lower else "{}"),
        ("cusolver_potrf", [], "s32[], s8[4]", struct.pack("<2i", 0, 0 if lower else 1).decode()),
        ("hipsolver_potrf", [], "s32[], s8[4]", struct.pack("<2i", 0, 122 if lower else 121).decode()),
        ("lapack_spotrf", [int(lower), 1, 4], "s32[]", ""),
    ]
    for target, flags, rest, config in forms:
        close(run(target, [*flags, a], f"(f32[4,4], {rest})", config)[0], expected)


def test_qr_and_its_reflectors_take_narrow_floats():
    a = normal(4, 3, dtype=np.float16)
    packed, taus = run("Qr", [a], "(f16[4,3], f16[3])")
    (q,) = run("ProductOfElementaryHouseholderReflectors", [packed, taus], "f16[4,3]")
    np.testing.assert_allclose(q @ np.triu(packed[:3]), a, atol=1e-2)


@pytest.mark.parametrize(("type", "dtype"), [("f32", np.float32), ("c64", np.complex64)])
@pytest.mark.parametrize(("n", "lower"), [(1, 1), (2, 0), (5, 1), (6, 0)])
def test_eigh_reads_one_triangle_and_sorts(type, dtype, n, lower):
    a = normal(2, n, n, dtype=dtype)
    vectors, values = run("Eigh", [a], f"({type}[2,{n},{n}], f32[2,{n}])", f"{lower},1,100,1e-6")
    expected, basis = np.linalg.eigh(a, "L" if lower else "U")
    close(values, expected)
    close(abs(adjoint(basis) @ vectors), np.broadcast_to(np.eye(n), a.shape))


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
def test_unsorted_eigh_leaves_a_padded_block_in_its_place(platform):
    block = normal(3, 3) + normal(3, 3).T
    vectors, values = run("Eigh", [np.pad(block, (0, 4))], "(f32[7,7], f32[7])", "1,0,100,1e-6", platform=platform)
    close(vectors[:3, :3] * values[:3] @ vectors[:3, :3].T, block)
    assert not values[3:].any()


def test_eigh_neither_overflows_nor_hides_a_nan():
    close(run("Eigh", [np.float32([[0, 1e30], [1e30, 0]])], "(f32[2,2], f32[2])", "1,1,9,1e-6")[1], [-1e30, 1e30])
    assert np.isnan(run("Eigh", [np.float32([[1, 0], [np.nan, 2]])], "(f32[2,2], f32[2])", "1,1,9,1e-6")[1]).all()


def test_each_form_of_svd_orders_its_vectors_in_its_own_way():
    a, thin = normal(2, 4, dtype=np.complex64), "compute_uv = true, full_matrices = false"

    def svd(target, first, second, rest="", config="", flags=()):
        return run(target, [*flags, a], f"(c64[2,4], f32[2], c64{first}, c64{second}, s32[]{rest})", config)[1:4]

    s, vt, u = svd("cusolver_gesvd_ffi", [2, 4], [2, 2], config=f"{{{thin}, transposed = true}}")
    close(u * s @ vt, a)
    s, vt, u = svd("cusolver_gesvd", [4, 4], [2, 2], ", c64[9]")
    close(u * s @ vt[:2], a)
    s, u, v = svd("cusolver_gesvdj_ffi", [2, 2], [4, 2], config=f"{{{thin}}}")
    close(u * s @ adjoint(v), a)
    s, u, vt = svd("lapack_cgesdd", [2, 2], [2, 4], ", s32[16], f32[9], c64[9]", flags=[0, 1, 1, 2, 4, 9])
    close(u * s @ vt, a)


def test_geev_of_a_real_matrix():
    a = np.float32([[0, -2, 1], [1, 0, 0], [0, 0, 3]])
    config, result = "{left = false, right = true}", "(f32[3,3], c64[3], f32[3,3], f32[3,3], s32[])"
    _, values, _, packed, _ = run("cusolver_geev_ffi", [a], result, config)
    first = int(np.argmax(values.imag))
    vector = packed[:, first] + 1j * packed[:, first + 1]
    close(a @ vector, values[first] * vector)
    close(np.linalg.norm(vector), 1)
    result = "(f32[3,3], f32[3,3], f32[3,3], f32[3], f32[3], c64[3,3], c64[3,3], s32[])"
    *_, real, imaginary, _, right, _ = run("lapack_sgeev", [1, 3, "u8[] constant(78)", "u8[] constant(86)", a], result)
    close(a @ right, right * (real + 1j * imaginary))
    close(np.linalg.norm(right, axis=0), np.ones(3))


def test_old_schur_and_reductions():
    a = normal(4, 4, dtype=np.complex64)
    flags = [1, 4, "u8[] constant(86)", "u8[] constant(78)"]
    form, _, values, z, _, _ = run("lapack_cgees", [*flags, a], "(c64[4,4], f32[4], c64[4], c64[4,4], s32[], s32[])")
    close(z @ form @ adjoint(z), a)
    close(values, np.diag(form))
    packed = run("lapack_cgehrd", [4, 1, 4, 4, 1, 9, a], "(c64[4,4], c64[3], s32[], c64[9])")[0]
    close(np.triu(packed, -1), scipy.linalg.hessenberg(a))
    _, d, e, *_ = run("lapack_chetrd", [4, 0, 4, 1, 9, a], "(c64[4,4], f32[4], f32[3], c64[3], s32[], c64[9])")
    close(scipy.linalg.eigvalsh_tridiagonal(d, e), np.linalg.eigvalsh(a, "U"))


def test_trsm_applies_alpha():
    a, y = normal(3, 3, dtype=np.complex64) + np.complex64(3), normal(2, 3, dtype=np.complex64)
    (x,) = run("blas_ctrsm", [0, 1, 2, 0, 2, 3, 1, "c64[] constant((2, 0))", a, y], "c64[2,3]")
    close(x @ adjoint(np.tril(a)), 2 * y)
    config = "{diag = 78 : ui8, side = 82 : ui8, trans_x = 67 : ui8, uplo = 76 : ui8}"
    close(run("lapack_ctrsm_ffi", [a, y, "c64[] constant((2, 0))"], "c64[2,3]", config)[0], x)


def test_syrk_writes_the_lower_triangle_and_ignores_c_where_beta_is_0():
    a, c = normal(3, 2), np.full((3, 3), np.nan, np.float32)
    operands = [a, c, "f32[] constant(2)", "f32[] constant(0)"]
    close(run("cusolver_syrk_ffi", operands, "f32[3,3]", "{transpose = false}")[0], 2 * a @ a.T + np.triu(c, 1))


def test_cholesky_update():
    r, w = np.triu(abs(normal(4, 4))), normal(4)
    updated, _ = run("cu_cholesky_update_ffi", [r, w], "(f32[4,4], f32[4])")
    close(updated, np.linalg.cholesky(r.T @ r + np.outer(w, w)).T)


def test_sparse_matrices_with_an_empty_row_and_padding():
    a = np.float32([[0, 2, 1], [0, 0, 0], [3, 0, 0]])
    csr = run("cusparse_csr_fromdense_ffi_v2", [a], "(f32[4], s32[4], s32[4])")
    assert [x.tolist() for x in csr] == [[2, 1, 3, 0], [1, 2, 0, 0], [0, 2, 2, 3]]
    csr[0] = np.float32([2, 1, 3, 99])
    close(run("cusparse_csr_todense_ffi_v2", csr, "f32[3,3]")[0], a)
    x = normal(3, 2)
    close(run("cusparse_csr_matmat_ffi_v2", [*csr, x], "f32[3,2]", "{transpose = true}")[0], a.T @ x)
    descriptor = struct.pack("<12i", 0, 2, 3, 3, 4, 1, 0, 0, 3, 0, 3, 1)
    config = '{opaque = "' + "".join(f"\\{byte:02X}" for byte in descriptor) + '"}'
    close(run("cusparse_csr_matvec_ffi", [*csr, x[:, 0]], "(f32[3], s8[8])", config)[0], a.T @ x[:, 0])


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    ("target", "config", "order"),
    [
        ("__cub$DeviceRadixSort", "{}", [5, 4, 0, 2, 3, 1]),
        ("xla.gpu.ext.cub_sort_pairs", "{descending = true, batch_size = 1 : i64}", [1, 3, 0, 2, 4, 5]),
    ],
)
def test_radix_sort_is_stable_and_takes_zeros_as_equal(target, config, order, platform):
    operands = [np.float32([0, np.nan, -0.0, 2, -1, -np.nan]), np.arange(6, dtype=np.int32)]
    assert run(target, operands, "(f32[6], s32[6], u8[9])", config, platform=platform)[1].tolist() == order


def test_a_scan_follows_the_layout():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    config = (
        "{vector_length = 1 : i64, row_length = %d : i64, column_length = %d : i64, kind = 1 : i32, is_reverse = %s}"
    )
    found = run("xla.gpu.ext.cub_scan", [x], "(s32[2,3]{1,0}, u8[1])", config % (3, 2, "false"))[0]
    assert found.tolist() == x.cumsum(1).tolist()
    text = module_of("xla.gpu.ext.cub_scan", [x], "(s32[2,3]{0,1}, u8[1])", config % (2, 3, "true")).to_text()
    found = hlo_tools.compile(hlo_tools.parse(text.replace("{1,0}", "{0,1}")), platform="interpreter").run([x])[0]
    assert found.tolist() == [[3, 5, 7], [3, 4, 5]]


@pytest.mark.parametrize(
    ("target", "config"), [("ApproxTopK", "{reduction_dim = 0 : i64}"), ("PartialReduce", '{"reduction_dim": 0}')]
)
def test_approximate_top_k_is_exact(target, config):
    x = normal(9, 2)
    operands = [x, np.indices(x.shape, np.int32)[0], "f32[] constant(-inf)", -1]
    _, places = run(target, operands, "(f32[3,2], s32[3,2])", config, ", called_computations={greater}")
    assert places.tolist() == np.argsort(-x, 0)[:3].tolist()


def test_operations_that_travel_as_calls():
    x = normal(5)
    close(run("mhlo.asinh", [x], "f32[5]")[0], np.arcsinh(x))
    close(run("mhlo.topk", [x], "(f32[2], s32[2])", "{k = 2 : i64, largest = false}")[0], np.sort(x)[:2])
    config = "{scale=[0.5,2.0],zero_point=[1,0],quantization_dimension=1,storage_min=-8,storage_max=7}"
    (stored,) = run("mhlo.uniform_quantize", [np.float32([[1.25, 5], [9, -40]])], "s8[2,2]", config)
    assert stored.tolist() == [[4, 2], [7, -8]]
    assert run("mhlo.uniform_dequantize", [stored], "f32[2,2]", config)[0].tolist() == [[1.5, 4], [3, -16]]
    assert run("dce_sink", [x], "()", more=", custom_call_has_side_effect=true") == []


def test_a_typed_handler_leaves_older_calls_to_their_expansion(monkeypatch):
    monkeypatch.setitem(libraries.FOREIGN_TARGETS, "dce_sink", CTarget({"execute": 0}, True, None))
    assert run("dce_sink", [normal(5)], "()", more=", custom_call_has_side_effect=true") == []


def test_three_fry_gives_the_known_answer_of_random123():
    words = [np.uint32([word]) for word in (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3)]
    assert np.ravel(run("cu_threefry2x32_ffi", words, "(u32[1], u32[1])")).tolist() == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
def test_gamma_functions_are_accurate_near_their_roots(platform):
    x = np.float32([1.4616321, -2.457, 1.0001, 2, 0.5, 1e-30, 1e30, -7.5, np.inf, np.nan, 0, -0.0, -3])
    for name, exact in (("lgamma", scipy.special.gammaln), ("digamma", scipy.special.digamma)):
        (found,) = run(f"cpu_{name}_ffi", [x], "f32[13]", platform=platform)
        np.testing.assert_allclose(found, exact(x.astype(np.float64)), rtol=2e-7)


# As jaxlib 0.4.23 builds them: an inverse transform over axis 1, and a forward one from real numbers over axis 0.
INVERSE = "10000000 0c001000 08000700 00000c00 0c000000 00000001 02000000 04000000 01000000 01000000"
REAL = "14000000 00000e00 10000800 00000600 0c000700 0e000000 00000201 01000000 04000000 01000000 00000000"


def fft_operands(descriptor, x, scale):
    data = bytes.fromhex(descriptor)
    table = f"u8[{len(data)}] constant({{{', '.join(map(str, data))}}})"
    return [table, x, *[np.zeros(x.ndim, np.int32)] * 3, np.float64([scale])]


def test_ducc_fft_reads_its_descriptor_and_applies_its_scale():
    z, x = normal(2, 5, dtype=np.complex128), normal(6)
    close(run("dynamic_ducc_fft", fft_operands(INVERSE, z, 0.4), "c128[2,5]")[0], 2 * np.fft.ifft(z))
    close(run("dynamic_ducc_fft", fft_operands(REAL, x, 1), "c64[4]")[0], np.fft.rfft(x))


A = normal(3, 3)


@pytest.mark.parametrize(
    ("target", "operands", "result", "config", "message"),
    [
        ("Qr", [A, A], "(f32[3,3], f32[3])", "", "number of operands must be 1, not 2"),
        ("Qr", [A[0]], "(f32[3], f32[3])", "", "is no matrix"),
        ("Qr", [A], "f32[3,3]", "", "it gives 2 results"),
        ("Eigh", [A[:2]], "(f32[2,3], f32[3])", "1,1,9,1e-6", "is not square"),
        ("Eigh", [A], "(f32[3,3], f32[3])", "1,1", "LOWER,SORT,SWEEPS,TOLERANCE"),
        ("cusolver_potrf_ffi", [A], "(f32[3,3], s32[])", "{}", "must set lower to true or false"),
        ("cusolver_syevd", [A], "(f32[3,3], f32[3], s32[])", "abc", "names a triangle"),
        ("cusolver_getrf_ffi", [np.float16(A)], "(f16[3,3], s32[3], s32[])", "", "but not f16"),
        ("lapack_sgetrf", [1, 2, 3, A], "(f32[3,3], s32[3], s32[])", "", "gives m=2"),
        ("lapack_dgetrf", [1, 3, 3, A], "(f32[3,3], s32[3], s32[])", "", "it takes f64"),
        ("lapack_spotrf", [np.array(1, np.int32), 1, 3, A], "(f32[3,3], s32[])", "", "lower must be a constant"),
        ("dynamic_ducc_fft", fft_operands(REAL[:60], A[0], 1), "c64[2]", "", "descriptor is damaged"),
        ("cpu_lgamma_ffi", [np.int32(A)], "s32[3,3]", "", "must be real floats"),
    ],
)
def test_a_malformed_call_is_refused_with_its_target(target, operands, result, config, message):
    with pytest.raises(hlo_tools.HloError, match=f"{target}.*{message}"):
        run(target, operands, result, config)


def test_a_module_without_its_metadata_still_runs():
    module = hlo_tools.run_passes(module_of("Eigh", [A], "(f32[3,3], f32[3])", "1,1,9,1e-6"), ["strip-metadata"])
    close(hlo_tools.compile(module, platform="interpreter").run([A])[1], np.linalg.eigvalsh(A))


@pytest.mark.parametrize("target", ["cusolver_getrf_ffi", "lapack_sgetrf_ffi"])
def test_the_cost_view_counts_a_factorisation(target):
    data = cost_data(module_of(target, [normal(2, 30, 30)], "(f32[2,30,30], s32[2,30], s32[2])"))
    assert (data["flops"], data["unknown_calls"]) == (2 * (2 * 30**3 // 3), 0)


def test_each_lapack_routine_has_a_cost():
    assert all(lapack_flops(module_of(target, [A], "()").entry.root) for target in lapack.TARGETS)
