"""GPU schedules as values: any that is handed in is either refused or right, and printing one loses nothing."""

import dataclasses
import json
import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.gpu import nest
from hlo_tools.backend.gpu.backend import GpuBackend
from hlo_tools.backend.gpu.contraction.schedule import TileAxis
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernels import SCHEDULE_KINDS
from hlo_tools.backend.gpu.nest import MapSchedule, ReductionSchedule, SplitReductionSchedule, TransposeSchedule
from hlo_tools.backend.gpu.sort import SortSchedule
from hlo_tools.backend.schedules import ScheduleError
from hlo_tools.options import Options
from hlo_tools.platforms.cuda import PLATFORM
from tests.backend.contraction_cases import matmul
from tests.backend.gpu import cases
from tests.backend.gpu.simulation import BACKEND, fusions_of, optimized, simulate
from tests.backend.indexed_cases import seeds
from tests.backend.scan_cases import COMPOSE, scan_module
from tests.backend.sort_cases import BY_DIFFERENCE, sort_module, top_k_module

NORMALISED = """
  x = T[11,70] parameter(0)
  squares = T[11,70] multiply(x, x)
  costly = T[11,70] divide(squares, x)
  zero = T[] constant(0)
  s = T[11] reduce(costly, zero), dimensions={1}, to_apply=add
  ss = T[11,70] broadcast(s), dimensions={0}
  ROOT y = T[11,70] subtract(costly, ss)"""
UPDATE = """
  x = T[70,60] parameter(0)
  u = T[50,45] parameter(1)
  i = s32[] parameter(2)
  t = T[45,50] transpose(u), dimensions={1,0}
  ROOT y = T[70,60] dynamic-update-slice(x, t, i, i)"""

# Each is one fusion, whose results are exact under any schedule.
MODULES = {
    "map": cases.module_of(cases.transpose((9, 3, 33), (2, 1, 0))),
    "reduction": cases.module_of(NORMALISED),
    "column": cases.module_of(cases.ordered_reduction((90, 13), [0])),
    "split-reduction": cases.module_of(cases.ordered_reduction((2, 16500), [1])),
    "transpose": cases.module_of(cases.transpose((2, 35, 40), (0, 2, 1))),
    "update": cases.module_of(UPDATE),
    "gemm": hlo_tools.parse(matmul(37, 45, 29, epilogue=True)),
    "scan": hlo_tools.parse(scan_module("u32", [2, 530, 3], 1, True, COMPOSE, "196613")),
    "scatter": hlo_tools.parse(cases.windows_module("f32", "subtract", 40)),
    "atomic": hlo_tools.parse(cases.windows_module("s32", "add", 40)),
    "select-and-scatter": hlo_tools.parse(cases.pooling_gradient("s32", [9, 30], [(3, 2, 0, 1, 1, 1)] * 2)[0]),
    "sort": hlo_tools.parse(sort_module(["s32", "f32"], [3, 150], 1, BY_DIFFERENCE)),
    "top-k": hlo_tools.parse(top_k_module("f32", [3, 150], 7, True)),
}
# Each is a start for mutations, and has to be refused where its kind does not suit.
OTHER_KINDS = [
    MapSchedule(64, 3),
    ReductionSchedule(1, 64, 4, "column", 1, 1),
    SplitReductionSchedule(2, 32, MapSchedule(32, 1)),
    TransposeSchedule(0, 1, 96),
    SortSchedule(2, 4, 2, 32),
]
NUMBERS = [-1, 0, 1, 1, 2, 2, 3, 4, 7, 8, 16, 32, 64, 96, 128, 1024, 2048, 2**70]
WORDS = [("row", "column"), ("atomic", "search", "partition", "sort"), ("fma", "wmma", "wgmma")]
WORDS += [("async", "prefetch", "loop")]


def lowered(name):
    """The optimised module, its last fusion, and the default schedule of that."""
    fused = optimized(MODULES[name])
    fusion = fusions_of(fused)[-1]
    return fused, fusion, BACKEND.choose_schedule(fusion)


def mutated(rng, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice(NUMBERS)
    if isinstance(value, str):
        return rng.choice(next(words for words in WORDS if value in words))
    if isinstance(value, tuple):
        return tuple(rng.choices(NUMBERS, k=rng.randint(0, 2)))
    if value is None or (isinstance(value, SortSchedule) and rng.random() < 0.1):
        return None if value else OTHER_KINDS[-1]
    name = rng.choice(dataclasses.fields(value)).name
    return dataclasses.replace(value, **{name: mutated(rng, getattr(value, name))})


def random_walk(rng, fusion, schedule, steps):
    """Mutate a field at a time, keeping what is not refused."""
    for _ in range(steps):
        candidate = rng.choice(OTHER_KINDS) if rng.random() < 0.1 else mutated(rng, schedule) or schedule
        try:
            BACKEND.emit_kernel(fusion, candidate)
            schedule = candidate
        except ScheduleError:
            pass
    return schedule


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("name", MODULES)
def test_a_mutated_schedule_is_refused_or_right(name, seed):
    fused, fusion, default = lowered(name)
    schedule, rng = default, random.Random(f"{name} {seed}")
    while schedule == default:
        schedule = random_walk(rng, fusion, default, 12)
    args = cases.small_numbers(MODULES[name])
    expected = hlo_tools.compile(MODULES[name], "interpreter").run(args)
    for results in simulate(fused, args, {fusion.name: schedule}):
        np.testing.assert_equal(results, expected, err_msg=str(schedule))


def test_printed_schedules_give_the_same_code(tmp_path):
    kinds, file = set(), tmp_path / "schedules.json"
    for module in MODULES.values():
        fused = optimized(module)
        file.write_text(PLATFORM.stage("schedules")(fused, Options()))
        kinds |= {fields["kind"] for fields in json.loads(file.read_text()).values()}
        loops = PLATFORM.stage("loops")
        assert loops(fused, Options.of({"schedules": file})) == loops(fused, Options())
    assert kinds == {kind.kind for kind in SCHEDULE_KINDS}


def test_a_file_of_schedules_changes_the_code(tmp_path):
    (fused, fusion, _), file = lowered("map"), tmp_path / "schedules.json"
    file.write_text(json.dumps({fusion.name: {"kind": "map", "block_size": 96, "elements_per_thread": 5}}))
    assert "2 blocks of 96 threads" in PLATFORM.stage("loops")(fused, Options.of({"schedules": file}))


def with_tiling(schedule, **changes):
    return dataclasses.replace(schedule, tiling=dataclasses.replace(schedule.tiling, **changes))


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("gemm", lambda x: OTHER_KINDS[-1], "its kind must be gemm or .*, not sort"),
        ("top-k", lambda x: OTHER_KINDS[-1], "its kind must be top-k, not sort"),
        ("map", lambda x: MapSchedule(48, 1), "multiple of 32 up to 1024, but is 48"),
        ("reduction", lambda x: OTHER_KINDS[2], "must keep its order"),
        ("column", lambda x: SplitReductionSchedule(3, 32, OTHER_KINDS[0]), "must not exceed the 90 terms"),
        ("gemm", lambda x: with_tiling(x, m=TileAxis(16, 8), n=TileAxis(16, 16), split_k=1), "bytes of shared memory"),
        ("gemm", lambda x: with_tiling(x, unit="wmma"), "cannot be wmma, for these types and this precision"),
        ("scatter", lambda x: dataclasses.replace(x, method="atomic", sort=None), "atomics are only for"),
    ],
)
def test_a_refusal_says_why(name, change, problem):
    _, fusion, schedule = lowered(name)
    with pytest.raises(ScheduleError, match=problem):
        BACKEND.emit_kernel(fusion, change(schedule))


def test_a_workspace_beyond_the_device_is_refused():
    _, fusion, schedule = lowered("gemm")
    with pytest.raises(ScheduleError, match="bytes of workspace"):
        GpuBackend(GpuModel(memory_bytes=4096)).emit_kernel(fusion, with_tiling(schedule, k=4, stages=2, split_k=12))


def test_choosing_and_applying_share_one_analysis():
    _, fusion, schedule = lowered("transpose")
    before = nest._nest_of.cache_info().misses
    BACKEND.emit_kernel(fusion, schedule)
    assert nest._nest_of.cache_info().misses == before
