"""The grid kernels for sort, top-k, scatter and scans, on the simulator and before `ptxas`."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.gpu import scan, scatter
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.sort import merge_sort
from hlo_tools.ir import ops
from tests.backend.backends import grid_kernel_for
from tests.backend.indexed_cases import awkward_values, pick, seeds, small_values
from tests.backend.scan_cases import COMPOSE, random_scan, scan_module
from tests.backend.scatter_cases import combiner, random_scatter
from tests.backend.sort_cases import (
    BY_DIFFERENCE,
    lexicographic,
    random_sort,
    random_top_k,
    sort_module,
    top_k_module,
)
from tests.ptxas import assert_assembles, needs_ptxas


@pytest.fixture
def simulate(monkeypatch):
    """Gives the results with threads in each order, so that races show."""

    monkeypatch.setenv("HLO_TOOLS_SIM_RACES", "on")

    def both_orders(text, args):
        for order in ("forward", "reverse"):
            monkeypatch.setenv("HLO_TOOLS_SIM_ORDER", order)
            yield hlo_tools.compile(hlo_tools.parse(text), "cuda-sim").run(args)

    return both_orders


@pytest.fixture
def check(simulate):
    def same_bits(text, args):
        expected = hlo_tools.compile(hlo_tools.parse(text), "interpreter").run(args)
        for results in simulate(text, args):
            for ours, right in zip(results, expected, strict=True):
                assert ours.tobytes() == right.tobytes(), f"{text}\n{ours}\n{right}"

    return same_bits


def lower_limits(monkeypatch, seed):
    """Small arrays would otherwise never need a second launch."""
    rng = np.random.default_rng([seed, 1])
    monkeypatch.setattr(merge_sort, "_MAX_TILE_THREADS", pick(rng, [4, 32, 512]))
    monkeypatch.setattr(scan, "_LEAST_STEPS", pick(rng, [2, 3, 32]))
    monkeypatch.setattr(scatter, "_FEW_VECTORS", pick(rng, [0, 0, 100]))


@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.parametrize("generate", [random_sort, random_top_k, random_scatter, random_scan])
def test_random_cases(generate, seed, check, monkeypatch):
    lower_limits(monkeypatch, seed)
    check(*generate(5 * seed + 1))


@pytest.mark.parametrize("lines", [BY_DIFFERENCE, ["r = pred[] compare(a0, b0), direction=GE"]])
@pytest.mark.parametrize(("dims", "along"), [([37, 9], 0), ([5200], 0)])
def test_sort_by_any_comparator(lines, dims, along, check):
    rng = np.random.default_rng(2)
    check(sort_module(["s32", "c64"], dims, along, lines), [small_values(rng, type, dims) for type in ("s32", "c64")])


@pytest.mark.parametrize("test", ["compare(a0, b1), direction=LT", "compare(a0, b0), direction=NE"])
def test_a_comparator_that_is_no_order_still_permutes(test, simulate):
    x = np.random.default_rng(3).permutation(3001).astype(np.int32)
    for first, second in simulate(sort_module(["s32", "s32"], x.shape, 0, [f"r = pred[] {test}"]), [x, 3000 - x]):
        assert sorted(first) == list(range(3001))
        assert (second == 3000 - first).all()


def test_many_keys_fit_in_shared_memory(check):
    rng, types = np.random.default_rng(4), ["s64"] * 20
    check(sort_module(types, [2, 90], 1, lexicographic(rng, types)), [small_values(rng, t, [2, 90]) for t in types])


@pytest.mark.parametrize("k", [3, 2700])
def test_top_k_of_several_tiles(k, check):
    check(top_k_module("f32", [2, 5300], k, True), [awkward_values(np.random.default_rng(5), "f32", [2, 5300])])


def windows_module(type, opcode, count):
    """The windows overlap."""
    return f"""HloModule m
    {combiner([type], opcode)}
    ENTRY e {{
      x = {type}[9,3] parameter(0)
      starts = s32[{count}] parameter(1)
      updates = {type}[{count},2,3] parameter(2)
      ROOT s = {type}[9,3] scatter(x, starts, updates), update_window_dims={{1,2}}, inserted_window_dims={{}},
        scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=combine
    }}"""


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
def test_updates_that_meet_are_applied_in_order(type, opcode, count, check):
    rng = np.random.default_rng(6)
    x, updates = (
        rng.standard_normal(dims, np.float32) if type == "f32" else awkward_values(rng, type, dims)
        for dims in ([9, 3], [count, 2, 3])
    )
    check(windows_module(type, opcode, count), [x, rng.integers(-1, 10, count, np.int32), updates])


@pytest.mark.parametrize(("dims", "along", "is_reverse"), [([2100], 0, False), ([2, 600, 3], 1, True)])
def test_a_scan_in_parts_keeps_the_order_of_its_terms(dims, along, is_reverse, check):
    values = np.random.default_rng(7).integers(2**32, size=dims, dtype=np.uint32)
    check(scan_module("u32", dims, along, is_reverse, COMPOSE, "196613"), [values])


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
