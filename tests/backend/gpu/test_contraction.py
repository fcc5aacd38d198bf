"""The grid kernels for dot, convolution and select-and-scatter, on the simulator and before `ptxas`."""

import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis import contractions
from hlo_tools.backend.gpu.contraction import kernel
from hlo_tools.backend.gpu.contraction import schedule as tiling
from hlo_tools.options import Options
from hlo_tools.platforms.cuda import SIMULATED
from tests.backend.contraction_cases import arguments, matmul, random_convolution, random_dot
from tests.backend.indexed_cases import ALL_TYPES, awkward_values, pick, seeds, small_values
from tests.backend.scatter_cases import combiner
from tests.ptxas import assemble, needs_ptxas


@pytest.fixture
def run(monkeypatch):
    """Gives the simulator's results and the interpreter's, in pairs. Threads run in both orders, so races show."""
    monkeypatch.setenv("HLO_TOOLS_SIM_RACES", "on")

    def pairs(text, args):
        module = hlo_tools.parse(text)
        expected = hlo_tools.compile(module, "interpreter").run(args)
        for order in ("forward", "reverse"):
            monkeypatch.setenv("HLO_TOOLS_SIM_ORDER", order)
            yield from zip(hlo_tools.compile(module, "cuda-sim").run(args), expected, strict=True)

    return pairs


def assert_agrees(run, text, args=None):
    for ours, right in run(text, args or arguments(hlo_tools.parse(text))):
        np.testing.assert_array_equal(ours.astype(np.complex128), right.astype(np.complex128), err_msg=text)


def tiling_of(text):
    return tiling.choose_tiling(contractions.contraction_of(hlo_tools.parse(text).entry.root))


def use_any_tile(rng, monkeypatch):
    """Small arrays would otherwise get only small tiles and whole sums."""

    def choose(contraction):
        return rng.choice(list(tiling.tilings_for(contraction)))

    monkeypatch.setattr(contractions, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(contractions, "_LEAST_MATRIX_PRODUCTS", 1)
    monkeypatch.setattr(tiling, "_LEAST_SPLIT", rng.choice([8, 256]))
    monkeypatch.setattr(tiling, "_DEEPEST_SLAB", rng.choice([4, 32]))
    monkeypatch.setattr(kernel, "choose_tiling", choose)


@pytest.mark.parametrize("seed", seeds(6))
@pytest.mark.parametrize("generate", [random_dot, random_convolution])
def test_random_contractions(generate, seed, run, monkeypatch):
    rng = random.Random(seed)
    use_any_tile(rng, monkeypatch)
    assert_agrees(run, generate(rng))


@pytest.mark.parametrize("sizes", [(131, 70, 277), (9, 20011, 7)])
def test_wide_and_long_products(sizes, run):
    assert_agrees(run, matmul(*sizes, epilogue=True))


def test_infinities_and_nans_reach_only_their_own_sums(run):
    """The last term and the last row are those that slabs repeat beyond the edge."""
    text = matmul(37, 45, 29)
    x, y = arguments(hlo_tools.parse(text))
    x[36, 44], y[0, 28], y[44, 3] = np.inf, np.nan, -np.inf
    assert_agrees(run, text, [x, y])


def test_a_sum_that_underflows_keeps_its_sign(run):
    x, y = np.full((37, 45), -1e-30, np.float32), np.full((45, 29), 1e-30, np.float32)
    for ours, right in run(matmul(37, 45, 29), [x, y]):
        assert ours.tobytes() == right.tobytes()


def test_operands_that_are_views_or_computed(run):
    text = """HloModule m
    ENTRY main {
      table = f32[50,48] parameter(0)
      picks = s32[70] parameter(1)
      u = f32[30,40] parameter(2)
      v = f32[40,40] parameter(3)
      rows = f32[70,48] gather(table, picks), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
        index_vector_dim=1, slice_sizes={1,48}
      turned = f32[40,30] transpose(u), dimensions={1,0}
      negated = f32[40,40] negate(v)
      joined = f32[40,70] concatenate(turned, negated), dimensions={1}
      ROOT product = f32[40,48] dot(joined, rows), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }"""
    assert_agrees(run, text)


def test_a_long_sum_is_split_only_where_tiles_are_few():
    assert tiling_of(matmul(24, 100_000, 32)).splits > 100
    assert tiling_of(matmul(4096, 100_000, 4096)).splits == 1


def test_large_products_get_large_tiles_and_thin_ones_thin_tiles():
    large, thin = tiling_of(matmul(4096, 4096, 4096)), tiling_of(matmul(3, 4096, 100_000))
    assert large.rows.each * large.columns.each == 32
    assert thin.rows.size == 4


def pooling_gradient(type, dims, windows, direction="GE"):
    """A window is its size, stride, two paddings and two dilations. Also gives the dimensions of the source."""
    places = [
        max(((n - 1) * spread + low + high - (size - 1) * gap) // stride + 1, 0)
        for n, (size, stride, low, high, spread, gap) in zip(dims, windows, strict=True)
    ]
    fields = [(size, stride, f"{low}_{high}", spread, gap) for size, stride, low, high, spread, gap in windows]
    names = ("size", "stride", "pad", "lhs_dilate", "rhs_dilate")
    window = " ".join(f"{name}={'x'.join(map(str, field))}" for name, *field in zip(names, *fields, strict=True))
    text = f"""HloModule m
    {combiner([type], "subtract")}
    keep {{
      a = {type}[] parameter(0)
      b = {type}[] parameter(1)
      r = pred[] compare(a, b), direction={direction}
    }}
    ENTRY e {{
      x = {type}{dims} parameter(0)
      source = {type}{places} parameter(1)
      initial = {type}[] parameter(2)
      ROOT r = {type}{dims} select-and-scatter(x, source, initial), window={{{window}}}, select=keep, scatter=combine
    }}"""
    return text, places


@pytest.mark.parametrize("seed", seeds(len(ALL_TYPES)))
def test_select_and_scatter(seed, run):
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
