"""The GPU's kernels for dot, convolution and select-and-scatter, on the simulator and before `ptxas`."""

import random
from functools import partial

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis import contractions
from hlo_tools.backend.gpu.contraction import GemmSchedule, choose_gemm
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.options import Options
from hlo_tools.platforms.cuda import SIMULATED
from tests.backend.contraction_cases import arguments, matmul, random_convolution, random_dot
from tests.backend.gpu.cases import pooling_gradient
from tests.backend.gpu.simulation import any_gemm_schedule, simulate_changed
from tests.backend.indexed_cases import ALL_TYPES, awkward_values, pick, seeds, small_values
from tests.ptxas import assemble, needs_ptxas


def run(text, args, *change):
    """The simulator's results and the interpreter's, in pairs."""
    module = hlo_tools.parse(text)
    expected = hlo_tools.compile(module, "interpreter").run(args)
    return [pair for results in simulate_changed(module, args, *change) for pair in zip(results, expected, strict=True)]


def assert_agrees(text, args=None, *change):
    for ours, right in run(text, args or arguments(hlo_tools.parse(text)), *change):
        np.testing.assert_array_equal(ours.astype(np.complex128), right.astype(np.complex128), err_msg=text)


def tiling_of(text):
    entry = hlo_tools.parse(text).entry
    return choose_gemm(entry, entry.root, GpuModel()).tiling


def with_any_tiling(rng, fusion, schedule):
    """Small arrays would otherwise get only small tiles and no split-K."""
    return any_gemm_schedule(rng, fusion, GpuModel()) if isinstance(schedule, GemmSchedule) else schedule


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("generate", [random_dot, random_convolution])
def test_random_contractions(generate, seed, monkeypatch):
    monkeypatch.setattr(contractions, "_LEAST_PRODUCTS", 1)  # so that small ones are heroes too
    monkeypatch.setattr(contractions, "_LEAST_MATRIX_PRODUCTS", 1)
    rng = random.Random(seed)
    assert_agrees(generate(rng), None, partial(with_any_tiling, rng))


@pytest.mark.parametrize("sizes", [(131, 70, 277), (9, 20011, 7)])
def test_wide_and_long_products(sizes):
    assert_agrees(matmul(*sizes, epilogue=True))


def test_infinities_and_nans_reach_only_their_own_sums():
    """Shared-memory tiles read the last index of K and of M again beyond the edge."""
    text = matmul(37, 45, 29)
    x, y = arguments(hlo_tools.parse(text))
    x[36, 44], y[0, 28], y[44, 3] = np.inf, np.nan, -np.inf
    assert_agrees(text, [x, y])


def test_a_sum_that_underflows_keeps_its_sign():
    x, y = np.full((37, 45), -1e-30, np.float32), np.full((45, 29), 1e-30, np.float32)
    for ours, right in run(matmul(37, 45, 29), [x, y]):
        assert ours.tobytes() == right.tobytes()


def test_operands_that_are_views_or_computed():
    text = """HloModule m
    ENTRY main {
      table = f32[50,48] parameter(0)
      picks = s32[70] parameter(1)
      u = f32[30,40] parameter(2)
      v = f32[40,40] parameter(3)
      rows = f32[70,48] gather(table, picks), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
        index_vector_dim=1, slice_sizes={1,48}
      transposed = f32[40,30] transpose(u), dimensions={1,0}
      negated = f32[40,40] negate(v)
      joined = f32[40,70] concatenate(transposed, negated), dimensions={1}
      ROOT product = f32[40,48] dot(joined, rows), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }"""
    assert_agrees(text)


def test_a_long_sum_is_split_only_where_tiles_are_few():
    assert tiling_of(matmul(24, 100_000, 32)).split_k > 100
    assert tiling_of(matmul(4096, 100_000, 4096)).split_k == 1


def test_large_products_get_large_tiles_and_thin_ones_thin_tiles():
    large, thin = tiling_of(matmul(4096, 4096, 4096)), tiling_of(matmul(3, 4096, 100_000))
    assert large.m.per_worker * large.n.per_worker == 64
    assert thin.m.size <= 8


@pytest.mark.parametrize("seed", seeds(len(ALL_TYPES)))
def test_select_and_scatter(seed):
    """The combiner does not commute, so the order of overlapping windows shows."""
    rng, type = np.random.default_rng(seed), ALL_TYPES[seed % len(ALL_TYPES)]
    dims = [pick(rng, [1, 3, 4, 8, 11]) for _ in range(rng.integers(1, 4))]
    windows = [
        (rng.integers(1, 5), pick(rng, [1, 1, 2, 3]), *rng.integers(-(n > 2), 4, 2), *rng.choice([1, 1, 1, 2], 2))
        for n in dims
    ]
    text, places = pooling_gradient(type, dims, [tuple(map(int, w)) for w in windows], pick(rng, ["GE", "LT"]))
    args = [awkward_values(rng, type, dims), small_values(rng, type, places), small_values(rng, type, [])]
    for ours, right in run(text, args):
        assert ours.tobytes() == right.tobytes(), text


@needs_ptxas
@pytest.mark.parametrize(
    "text",
    [
        matmul(2000, 999, 3000, epilogue=True, types=("bf16", "bf16")),
        matmul(30, 9999, 20, types=("f64", "f64")),
        matmul(300, 99, 200, types=("s8", "s32")),
        pooling_gradient("f16", [9, 30], [(3, 2, 0, 1, 1, 1)] * 2)[0],
    ],
    ids=["large", "split", "integers", "pooling"],
)
def test_ptxas_accepts(text):
    options = Options()
    assemble(SIMULATED.stage("ptx")(SIMULATED.optimize(hlo_tools.parse(text), options), options))
