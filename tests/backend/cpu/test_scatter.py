import numpy as np
import pytest

from tests.backend.indexed_cases import ALL_TYPES, awkward_values, check, pick, seeds, shape, small_values
from tests.backend.scatter_cases import combiner, random_scatter, scatter_case


@pytest.mark.parametrize("seed", seeds(64))
def test_scatter(seed):
    check(*random_scatter(seed), seed)


@pytest.mark.parametrize(
    ("dims", "update_dims", "window", "indexed"),
    [
        ([101, 130], [3000, 130], 1, 0),
        ([130, 101], [130, 3000], 0, 1),
        ([3, 30_001], [40, 30_001], 1, 0),
        ([4001, 70], [5000, 70], 1, 0),
    ],
)
def test_scatter_shared_among_tasks(dims, update_dims, window, indexed):
    rng = np.random.default_rng(1)
    indices = rng.integers(-2, dims[indexed] + 9, update_dims[indexed]).astype(np.int32)
    attributes = f"inserted_window_dims={{{indexed}}}, scatter_dims_to_operand_dims={{{indexed}}}, index_vector_dim=1"
    check(*scatter_case(rng, ["f32"], dims, indices, update_dims, f"update_window_dims={{{window}}}, {attributes}"))


def check_pooling(rng, type, dims, windows, seed=0):
    """A window is its size, stride and two paddings."""
    places = [
        max((n + low + high - size) // stride + 1, 0)
        for n, (size, stride, low, high) in zip(dims, windows, strict=True)
    ]
    sizes, strides = ("x".join(str(window[field]) for window in windows) for field in range(2))
    pads = "x".join(f"{low}_{high}" for _, _, low, high in windows)
    text = f"""HloModule m
    {combiner([type], "subtract")}
    keep {{
      a = {type}[] parameter(0)
      b = {type}[] parameter(1)
      r = pred[] compare(a, b), direction={pick(rng, ["GE", "GE", "LT"])}
    }}
    ENTRY e {{
      x = {shape(type, dims)} parameter(0)
      source = {shape(type, places)} parameter(1)
      initial = {type}[] parameter(2)
      ROOT r = {shape(type, dims)} select-and-scatter(x, source, initial),
        window={{size={sizes} stride={strides} pad={pads}}}, select=keep, scatter=combine
    }}"""
    check(text, [awkward_values(rng, type, dims), small_values(rng, type, places), small_values(rng, type, [])], seed)


@pytest.mark.parametrize("seed", seeds(48))
def test_select_and_scatter(seed):
    rng = np.random.default_rng(seed)
    dims = [pick(rng, [1, 3, 4, 8, 11] * 6 + [0]) for _ in range(rng.integers(1, 5))]
    windows = [pick(rng, [(1, 1, 0, 0), (*rng.integers(1, 4, 2), *rng.integers(-(n > 2), 4, 2))]) for n in dims]
    check_pooling(rng, ALL_TYPES[seed % len(ALL_TYPES)], dims, windows, seed)


@pytest.mark.parametrize("spatial", [(1, 2), (2, 3)])
@pytest.mark.parametrize("window", [(2, 2, 0, 0), (3, 2, 0, 1)])
def test_max_pool_gradient(spatial, window):
    windows = [window if d in spatial else (1, 1, 0, 0) for d in range(4)]
    check_pooling(np.random.default_rng(2), "f32", [5, 20, 20, 20], windows)


def test_updates_come_from_the_array_as_it_was():
    text = f"""HloModule m
    {combiner(["f32"], "subtract")}
    ENTRY e {{
      p = f32[9,20] parameter(0)
      x = f32[9,20] negate(p)
      to = s32[30] parameter(1)
      from = s32[30] reverse(to), dimensions={{0}}
      rows = f32[30,20] gather(x, from), offset_dims={{1}}, collapsed_slice_dims={{0}}, start_index_map={{0}},
        index_vector_dim=1, slice_sizes={{1,20}}
      ROOT s = f32[9,20] scatter(x, to, rows), update_window_dims={{1}}, inserted_window_dims={{0}},
        scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=combine
    }}"""
    rng = np.random.default_rng(3)
    check(text, [small_values(rng, "f32", [9, 20]), rng.integers(-1, 10, 30).astype(np.int32)])
