"""Whatever the search may choose gives the interpreter's results, and the default's bits where it says so."""

import contextlib
import dataclasses
import random

import pytest

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.measuring.benchmark import Workload
from hlo_tools.debug.tuning.checking import Agreement, Checker, reorders
from hlo_tools.debug.tuning.mutation import Proposer
from hlo_tools.debug.tuning.trials import Subject, Trial
from hlo_tools.errors import HloError
from hlo_tools.options import Options
from hlo_tools.passes.pipeline_edits import edited, possible_edits
from hlo_tools.passes.pipelines import PIPELINE
from hlo_tools.platforms.registry import find
from tests.backend.cpu.test_schedules import MODULES
from tests.backend.indexed_cases import seeds
from tests.generators.programs import assert_same, random_arguments, random_module


def random_schedules(optimized, rng, *, may_reorder):
    """For each kernel, a walk of a few valid moves from its default."""
    proposer, schedules = Proposer(rng), {}
    for key, kernel in optimized.kernels.items():
        fusion, tried, steps = kernel.fusions[0], set(), 3
        offered = list(optimized.subject.backend.alternative_schedules(fusion, kernel.default))
        while (
            steps and len(tried) < 30 and (move := proposer.propose(schedules.get(key, kernel.default), offered, tried))
        ):
            tried.add(move.schedule)
            if may_reorder or not reorders(kernel, move.schedule):
                with contextlib.suppress(HloError):
                    optimized.backend.emit_kernel(fusion, move.schedule)
                    schedules[key], steps = move.schedule, steps - 1
    return schedules


def random_edits(rng):
    edits = []
    for edit in rng.sample(list(possible_edits(PIPELINE)), 6):
        with contextlib.suppress(HloError):
            edited(PIPELINE, [*edits, edit])
            edits.append(edit)
    return edits


@pytest.mark.parametrize("seed", seeds(8))
def test_random_schedules_of_random_fusions_give_the_results_of_the_interpreter(seed):
    module, rng = random_module(seed), random.Random(seed)
    arguments, on_gpu = random_arguments(module, seed), seed % 4 == 3
    subject = Subject(Workload(module, arguments, Options()), find("cuda-sim" if on_gpu else "cpu"), Options())
    optimized = subject.optimized([] if on_gpu else random_edits(rng))
    assert not optimized.module.remarks
    schedules = random_schedules(optimized, rng, may_reorder=True)
    assert schedules
    actual = Trial(optimized, schedules, profiled=False).executable.run(arguments)
    assert_same(actual, hlo_tools.compile(module, "interpreter").run(arguments))


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("name", MODULES)
def test_a_schedule_with_the_same_summation_order_gives_the_same_bits(name, seed):
    module = hlo_tools.parse(MODULES[name])
    optimized = Subject(Workload(module, FakeData(module).arguments(), Options()), find("cpu"), Options()).optimized([])
    schedules = random_schedules(optimized, random.Random(f"{name} {seed}"), may_reorder=False)
    checker = Checker(Trial(optimized, {}, profiled=False))
    assert checker.agreement(Trial(optimized, schedules, profiled=False)) is Agreement.SAME_BITS, schedules


def test_the_block_size_of_a_column_reduction_on_a_gpu_is_part_of_its_order():
    module = hlo_tools.parse("""add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT s = f32[] add(a, b) }
    ENTRY main { x = f32[301,33] parameter(0)  z = f32[] constant(0)
      ROOT y = f32[33] reduce(x, z), dimensions={0}, to_apply=add }""")
    workload = Workload(module, FakeData(module).arguments(), Options())
    optimized = Subject(workload, find("cuda-sim"), Options()).optimized([])
    ((key, kernel),) = optimized.kernels.items()
    halved = dataclasses.replace(kernel.default, block_size=kernel.default.block_size // 2)
    checker = Checker(Trial(optimized, {}, profiled=False))
    assert checker.agreement(Trial(optimized, {key: halved}, profiled=False)) is Agreement.CLOSE
    assert reorders(kernel, halved)


@pytest.mark.parametrize(
    "edit",
    [
        "omit fusion",
        "omit contraction-type-expander",
        "add sharding-remover",
        "move simplification before fusion",
        "move while-loop-invariant-code-motion before cse",
        "set fusion factorises 0",
        "set fusion row_bytes 99999999999",
        "set fusion row_bytes 1,copies_tiles=true",
        "",
    ],
)
def test_no_edit_can_break_the_pipeline(edit):
    with pytest.raises(HloError):
        edited(PIPELINE, [edit])
