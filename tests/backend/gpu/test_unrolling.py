"""Unrolled nests: any unrolling is right, and the default ones move vectors and whole sectors."""

import dataclasses
import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.gpu.nest import MapSchedule, ReductionSchedule, SplitReductionSchedule, TransposeSchedule
from hlo_tools.backend.schedules import ScheduleError
from tests.backend.gpu import cases
from tests.backend.gpu.simulation import BACKEND, simulate_changed
from tests.backend.indexed_cases import seeds
from tests.generators.programs import random_arguments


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


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("generate", GENERATORS)
def test_any_unrolling_is_right(generate, seed):
    module, rng = generate(seed), random.Random(seed)
    args = random_arguments(module, seed)
    expected = hlo_tools.compile(module, "interpreter").run(args)
    for results in simulate_changed(module, args, lambda fusion, schedule: randomly_unrolled(rng, fusion, schedule)):
        np.testing.assert_equal(results, expected)
