"""The GPU's kernels for sort, top-k, scatter and scans, on the simulator and before `ptxas`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.fusions import hero_of
from hlo_tools.analysis.scans import scan_of
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.scan import ScanSchedule
from hlo_tools.backend.gpu.scatter import ScatterSchedule, partitions
from hlo_tools.backend.gpu.sort import SortSchedule
from hlo_tools.ir import ops
from hlo_tools.ir.sizes import ceil_div
from tests.backend.backends import grid_kernel_for
from tests.backend.gpu.cases import pooling_gradient, windows_module
from tests.backend.gpu.simulation import simulate_changed
from tests.backend.indexed_cases import awkward_values, pick, seeds, small_values
from tests.backend.scan_cases import COMPOSE, random_scan, scan_module
from tests.backend.scatter_cases import random_scatter
from tests.backend.sort_cases import (
    BY_DIFFERENCE,
    lexicographic,
    random_sort,
    random_top_k,
    sort_module,
    top_k_module,
)
from tests.ptxas import assert_assembles, needs_ptxas


def simulate(text, args, *change):
    return simulate_changed(hlo_tools.parse(text), args, *change)


def check(text, args, *change):
    expected = hlo_tools.compile(hlo_tools.parse(text), "interpreter").run(args)
    for results in simulate(text, args, *change):
        for ours, right in zip(results, expected, strict=True):
            assert ours.tobytes() == right.tobytes(), f"{text}\n{ours}\n{right}"


def with_more_launches(rng, fusion, schedule):
    """Small arrays would otherwise never need a second launch."""
    match schedule:
        case SortSchedule(searched=0):
            threads = min(schedule.threads_per_tile, pick(rng, [4, 32, 512]))
            return replace(schedule, threads_per_tile=threads, network=schedule.network and bool(rng.integers(4)))
        case ScatterSchedule(method="search") if rng.integers(4):
            if rng.integers(2):
                return replace(schedule, method="partition", prefetch=pick(rng, [1, 3]), partitions=pick(rng, [1, 4]))
            sort = SortSchedule(4, pick(rng, [4, 32]), 1, 256, network=bool(rng.integers(2)))
            return replace(schedule, method="sort", sort=sort, prefetch=pick(rng, [1, 3]))
        case ScanSchedule():
            hero = hero_of(fusion.op.calls)
            run, warps = pick(rng, [1, 2, 4]), pick(rng, [1, 1, 2])
            schedule = replace(schedule, block_size=64, run_length=run, warps_per_column=warps)
            length = hero.array.dims[scan_of(hero).dimension]
            iterations = ceil_div(length * schedule.columns_per_warp, WARP * run * warps)
            splits = iterations // pick(rng, [1, 2, 3])
            return replace(schedule, splits=(splits,)) if splits > 1 else schedule
    return schedule


@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.parametrize("generate", [random_sort, random_top_k, random_scatter, random_scan])
def test_random_cases(generate, seed):
    check(*generate(5 * seed + 1), partial(with_more_launches, np.random.default_rng([seed, 1])))


@pytest.mark.parametrize("lines", [BY_DIFFERENCE, ["r = pred[] compare(a0, b0), direction=GE"]])
@pytest.mark.parametrize(("dims", "along"), [([37, 9], 0), ([5200], 0)])
def test_sort_by_any_comparator(lines, dims, along):
    rng = np.random.default_rng(2)
    check(sort_module(["s32", "c64"], dims, along, lines), [small_values(rng, type, dims) for type in ("s32", "c64")])


@pytest.mark.parametrize("test", ["compare(a0, b1), direction=LT", "compare(a0, b0), direction=NE"])
def test_a_comparator_that_is_no_order_still_permutes(test):
    x = np.random.default_rng(3).permutation(3001).astype(np.int32)
    for first, second in simulate(sort_module(["s32", "s32"], x.shape, 0, [f"r = pred[] {test}"]), [x, 3000 - x]):
        assert sorted(first) == list(range(3001))
        assert (second == 3000 - first).all()


def test_many_keys_fit_in_shared_memory():
    rng, types = np.random.default_rng(4), ["s64"] * 20
    check(sort_module(types, [2, 90], 1, lexicographic(rng, types)), [small_values(rng, t, [2, 90]) for t in types])


@pytest.mark.parametrize("k", [3, 2700])
def test_top_k_of_several_tiles(k):
    check(top_k_module("f32", [2, 5300], k, True), [awkward_values(np.random.default_rng(5), "f32", [2, 5300])])


@pytest.mark.parametrize(("type", "dims", "k"), [("bf16", [5, 1001], 5), ("s32", [1, 66000], 9), ("u8", [3, 256], 8)])
def test_top_k_among_the_best_threads(type, dims, k):
    """With many ties, and with a row whose first elements all belong to one thread."""
    x = small_values(np.random.default_rng(5), type, dims)
    x[0, :4] = 100

    def searching(fusion, schedule):
        assert schedule.searched
        return schedule

    check(top_k_module(type, dims, k, True), [x], searching)


@pytest.mark.parametrize("method", ["partition", "sort"])
def test_a_scatter_whose_updates_crowd_one_target(method, monkeypatch):
    """The list of a partition overflows, and most segments are longer than what is prefetched."""
    monkeypatch.setattr(partitions, "LIST_BYTES", 512)
    rng, count = np.random.default_rng(8), 400
    x, updates = (rng.standard_normal(dims, np.float32) for dims in ([9, 4], [count, 2, 4]))
    indices = np.where(rng.random(count) < 0.7, 3, rng.integers(-1, 10, count)).astype(np.int32)
    sort = SortSchedule(4, 32, 1, 256, network=True) if method == "sort" else None
    schedule = ScatterSchedule(method, 64, sort, width=2, prefetch=4, partitions=4, column_splits=2)
    text = windows_module("f32", "add", count).replace(",3]", ",4]")
    check(text, [x, indices, updates], lambda *_: schedule)


@pytest.mark.parametrize("fills", [False, True])
def test_a_scatter_fills_its_own_result(fills):
    """The last partitions have one key less than the others."""
    text = """HloModule m
    add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
    ENTRY e { i = s32[100,1] parameter(0)  u = f32[100,64] parameter(1)  c = f32[] constant(7)
      x = f32[301,64] broadcast(c), dimensions={}
      ROOT r = f32[301,64] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add }"""
    rng = np.random.default_rng(8)

    def filling(fusion, schedule):
        assert schedule.fills and not fusion.op.output_to_operand_aliasing
        return replace(schedule, fills=fills, partitions=4, column_splits=2)

    check(text, [rng.integers(-2, 303, (100, 1), np.int32), rng.standard_normal((100, 64), np.float32)], filling)


@pytest.mark.parametrize(
    ("type", "opcode", "count"),
    [
        ("f32", "add", 9),
        ("f32", "add", 1400),
        ("f32", "copy", 40),
        ("s32", "add", 40),
        ("s64", "minimum", 40),
        ("u32", "maximum", 40),
    ],
)
def test_updates_that_collide_are_applied_in_order(type, opcode, count):
    rng = np.random.default_rng(6)
    x, updates = (
        rng.standard_normal(dims, np.float32) if type == "f32" else awkward_values(rng, type, dims)
        for dims in ([9, 3], [count, 2, 3])
    )
    check(windows_module(type, opcode, count), [x, rng.integers(-1, 10, count, np.int32), updates])


@pytest.mark.parametrize(("size", "reselects"), [(2, True), (3, False)])
def test_select_and_scatter_in_vectors(size, reselects):
    rng, (text, places) = (
        np.random.default_rng(9),
        pooling_gradient("f32", [9, 8], [(size, 2, 1, 0, 1, 1), (1, 1, 0, 0, 1, 1)]),
    )

    def widened(fusion, schedule):
        assert schedule.reselects == reselects
        return replace(schedule, width=4)

    check(text, [small_values(rng, "f32", dims) for dims in ([9, 8], places, [])], widened)


@pytest.mark.parametrize(("dims", "along", "is_reverse"), [([2100], 0, False), ([2, 600, 3], 1, True)])
def test_a_split_scan_keeps_the_order_of_its_terms(dims, along, is_reverse):
    values = np.random.default_rng(7).integers(2**32, size=dims, dtype=np.uint32)
    split = {"block_size": 64, "splits": (5,), "padding_splits": (3,), "run_length": 2, "warps_per_column": 2}
    check(scan_module("u32", dims, along, is_reverse, COMPOSE, "196613"), [values], lambda _, x: replace(x, **split))


@needs_ptxas
@pytest.mark.parametrize(
    "text",
    [
        sort_module(["s32", "c64"], [3000], 0, BY_DIFFERENCE),
        top_k_module("bf16", [2, 3000], 4, True),
        windows_module("f16", "add", 40),
        windows_module("u64", "minimum", 40),
        scan_module("f32", [3000], 0, False, "add", "0"),
    ],
    ids=["sort", "top-k", "scatter", "atomics", "scan"],
)
def test_ptxas_accepts(text):
    fused = hlo_tools.run_passes(hlo_tools.parse(text), ["fusion"])
    (fusion,) = (x for x in fused.entry.post_order() if isinstance(x.op, ops.Fusion))
    assert_assembles(grid_kernel_for(fusion, GpuModel()))
