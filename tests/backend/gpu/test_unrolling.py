"""Unrolled nests: any unrolling is right, and the default ones move vectors and whole sectors."""

import dataclasses
import random
import re

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.compile import compile_module
from hlo_tools.backend.gpu.backend import SimulatorBackend
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.nest import MapSchedule, ReductionSchedule, SplitReductionSchedule, TransposeSchedule
from hlo_tools.backend.schedules import ScheduleError
from hlo_tools.runtime.cuda.executor import load_on
from hlo_tools.runtime.cuda.simulator import Simulator
from tests.backend.gpu import cases
from tests.backend.gpu.simulation import BACKEND, fusions_of, optimized, simulate_changed
from tests.backend.indexed_cases import seeds
from tests.generators.programs import assert_same, random_arguments
from tests.ptxas import ptx_of


def randomly_unrolled(rng, fusion, schedule):
    vector, unroll = rng.choice([1, 2, 4, 8]), rng.randint(1, 4)
    match schedule:
        case MapSchedule():
            per_thread = vector * rng.choice([unroll, unroll, 5])
            candidate = MapSchedule(32, per_thread, vector, unroll, rng.choice([0, 15]))
        case TransposeSchedule():
            changes = {"tile_size": rng.choice([32, 64]), "block_size": rng.choice([96, 256])}
            candidate = dataclasses.replace(schedule, vector_size=vector, **changes)
        case SplitReductionSchedule():
            splits, columns, threads = rng.randint(1, 9), rng.choice([1, 4, 32]), rng.choice([1, 2, 64])
            candidate = SplitReductionSchedule(splits, 64, MapSchedule(64, 1), columns, vector, unroll, threads)
        case ReductionSchedule():
            group = 128, rng.choice([1, 4, 32, 64, 128]), rng.choice(["row", "column"]), rng.choice([1, 1, 3])
            tile = tuple(rng.choice([1, 1, 2, 3]) for _ in range(schedule.outer_axes))
            unrolling = vector, unroll, rng.choice([0, 15]), tile, rng.random() < 0.7
            candidate = ReductionSchedule(schedule.outer_axes, *group, rng.choice([1, 16]), *unrolling)
        case _:
            return schedule
    try:
        BACKEND.emit_kernel(fusion, candidate)
    except ScheduleError:
        return randomly_unrolled(rng, fusion, schedule)
    return candidate


def random_ordered_reduction(seed):
    rng = random.Random(seed)
    dims = rng.sample([rng.choice([1, 2, 6, 9]), rng.choice([16, 100, 257, 1024, 1320, 16400])], 2)
    return cases.module_of(cases.ordered_reduction(dims, [dims.index(max(dims))]))


def random_transpose(seed):
    rng = random.Random(seed)
    dims = [rng.choice([1, 2]), *rng.choices([48, 50, 64, 67], k=2)]
    return cases.module_of(cases.transpose(dims, (0, 2, 1)), rng.choice(["u8", "u16", "u32", "u64"]))


GENERATORS = [cases.random_views, cases.random_rows, random_ordered_reduction, random_transpose]


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("generate", GENERATORS)
def test_any_unrolling_is_right(generate, seed):
    module, rng = generate(seed), random.Random(seed)
    args = random_arguments(module, seed)
    expected = hlo_tools.compile(module, "interpreter").run(args)
    for results in simulate_changed(module, args, lambda fusion, schedule: randomly_unrolled(rng, fusion, schedule)):
        np.testing.assert_equal(results, expected)


def dot(m, k, n, contracted=0):
    weights = f"{n},{k}" if contracted else f"{k},{n}"
    return f"""
      x = T[{m},{k}] parameter(0)
      w = T[{weights}] parameter(1)
      ROOT y = T[{m},{n}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{{contracted}}}"""


def depthwise(side):
    return f"""
      x = T[1,8,32,64] parameter(0)
      w = T[8,1,{side},{side}] parameter(1)
      ROOT y = T[1,8,32,64] convolution(x, w), dim_labels=bf01_oi01->bf01, feature_group_count=8,
        window={{size={side}x{side} pad={side // 2}_{side // 2}x{side // 2}_{side // 2}}}"""


NEGATED = "x = T[8195] parameter(0)  ROOT y = T[8195] negate(x)"
# With the least share of the bytes of its sectors that it uses, and the most requests for each KiB of its operands.
STREAMS = {
    "odd size": (NEGATED, "s8", 0.95, 5),
    "rows": (cases.reduction((16, 1024), [1]), "bf16", 0.95, 4),
    "columns": (cases.reduction((512, 64), [0]), "f32", 0.9, 3),
    "ordered rows": (cases.ordered_reduction((16, 1024), [1]), "u32", 0.95, 2.5),
    "split ordered columns": (cases.ordered_reduction((1100, 16), [0]), "u32", 0.9, 10),
    "row in registers": (cases.softmax(16, 1024), "f32", 1, 4),
    "short rows": (cases.softmax(2**14, 8), "f32", 0.5, 4),
    "transpose": (cases.transpose((64, 96), (1, 0)), "f64", 1, 3),
    "thin dot": (dot(3, 64, 256), "s32", 0.2, 10),
    "thin transposed dot": (dot(3, 256, 64, 1), "s32", 0.9, 11),
    "sliding window": (depthwise(5), "f32", 0.2, 110),
}


@pytest.mark.parametrize("name", STREAMS)
def test_default_schedules_move_vectors_and_whole_sectors(name):
    body, type, share, requests = STREAMS[name]
    module = cases.module_of(body, type)
    args, simulator = cases.small_numbers(module), Simulator(GpuModel.memory_bytes, races=True)
    program = compile_module(optimized(module), SimulatorBackend(GpuModel(), counted=True), lambda module: module, {})
    results = load_on(simulator, program).run(args, False, None)
    for actual, expected in zip(results, hlo_tools.compile(module, "interpreter").run(args), strict=True):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-6 * (type == "f32"))
    counts = [x for traffic in simulator.traffic.values() for x in (traffic.global_loads, traffic.global_stores)]
    assert sum(x.bytes_used for x in counts) >= share * sum(x.bytes_fetched for x in counts)
    assert sum(x.requests for x in counts) <= requests * sum(x.nbytes for x in args) / 1024


@pytest.mark.parametrize(
    ("dims", "reduced", "kernels"), [((2048, 1024), [0], 1), ((2**22,), [0], 2), ((2**16, 64), [0], 2)]
)
def test_a_sum_is_split_only_if_too_few_blocks_would_share_it(dims, reduced, kernels):
    assert len(fusions_of(optimized(cases.module_of(cases.reduction(dims, reduced), "f32")))) == kernels


def test_only_operands_that_no_result_may_replace_are_loaded_as_read_only():
    (fusion,) = fusions_of(optimized(cases.module_of(cases.transpose((64, 64), (1, 0)), "f32")))
    kernel = BACKEND.emit_kernel(fusion, BACKEND.choose_schedule(fusion))
    assert [fusion.operands[number].name for number in kernel.read_only] == ["x"]
    assert sorted(re.findall(r"ld\.global(\.nc)?\.v[24]", ptx_of(kernel))) == ["", "", ".nc", ".nc"]


def test_division_by_a_shared_divisor_is_correctly_rounded():
    module = cases.module_of("""
      x = T[4096,4] parameter(0)
      y = T[4096] parameter(1)
      ys = T[4096,4] broadcast(y), dimensions={0}
      ROOT q = T[4096,4] divide(x, ys)""", "f32")  # fmt: skip
    rng = np.random.default_rng(0)
    y = np.ldexp(rng.choice([2 - 2**-23, 1 + 2**-23, *rng.uniform(1, 2, 30)], 4096), rng.integers(-40, 40, 4096))
    x = np.ldexp(rng.uniform(-2, 2, (4096, 4)), rng.integers(-140, 127, (4096, 1)))
    x[::7, 1] = rng.choice([0.0, -0.0, np.inf, np.nan, 2.0**-149], len(x[::7]))
    y[::11] *= rng.choice([-1, -1, 0, np.inf, np.nan, 2.0**-110], len(y[::11]))
    args = [x.astype(np.float32), y.astype(np.float32)]
    (fusion,) = fusions_of(optimized(module))
    assert "fma" in ptx_of(BACKEND.emit_kernel(fusion, BACKEND.choose_schedule(fusion)))
    assert_same(hlo_tools.compile(module, "cuda-sim").run(args), hlo_tools.compile(module, "interpreter").run(args))
