"""The search, judged by a fake clock. Its programs are really built, run and compared."""

import dataclasses
import random

import pytest

import hlo_tools
from hlo_tools.backend.cpu import kernels
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.measuring.benchmark import Workload
from hlo_tools.debug.tuning.mutation import differences
from hlo_tools.debug.tuning.noise import Contest
from hlo_tools.debug.tuning.search import Search
from hlo_tools.debug.tuning.trials import Clock, Subject, Timing
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.registry import find

MAP = "ENTRY main { x = f32[4096] parameter(0)  ROOT y = f32[4096] negate(x) }"
SUM = """add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT s = f32[] add(a, b) }
ENTRY main { x = f32[256] parameter(0)  z = f32[] constant(0)
  ROOT y = f32[] reduce(x, z), dimensions={0}, to_apply=add }"""
TWO_DOTS = """ENTRY main {
  x = s32[4,4] parameter(0)  a = s32[4,4] parameter(1)  b = s32[4,4] parameter(2)
  p = s32[4,4] dot(x, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  q = s32[4,4] dot(x, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT both = tuple(p, q) }"""


class FakeClock(Clock):
    """`cost(schedule)` is a kernel's time. One sample in ten is disturbed, and the machine drifts."""

    def __init__(self, cost, overhead=lambda module: 0.0, interrupt_at=None):
        self.cost, self.overhead, self.interrupt_at = cost, overhead, interrupt_at
        self.time, self.rng = 0.0, random.Random(0)

    def now(self):
        self.time += 0.01
        return self.time

    def sample(self, trial):
        self.time += 0.1
        if self.interrupt_at and self.time > self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        noise = self.rng.gauss(1, 0.03) * self.rng.choice([1] * 9 + [2]) * (1 + self.time / 200)
        schedules = {key: trial.schedules.get(key, x.default) for key, x in trial.optimized.kernels.items()}
        times = {key: self.cost(schedule) * noise for key, schedule in schedules.items()}
        return Timing(sum(times.values()) + self.overhead(trial.optimized.module) * noise, times)


def search(text, clock, platform="cpu", seconds=40, **settings):
    module = hlo_tools.parse(text)
    subject = Subject(Workload(module, FakeData(module).arguments(), Options()), find(platform), Options())
    return Search(subject, seconds, clock=clock, **settings).run()


def lanes(schedule):
    return max(loop.step if loop.kind == "vector" else 1 for loop in schedule.loops)


@pytest.fixture
def slow_default(monkeypatch):
    """Two lanes, where each doubling up to eight would halve the time."""
    choose = kernels.choose_schedule

    def planted(fusion, target):
        schedule = choose(fusion, target)
        return dataclasses.replace(schedule, loops=(dataclasses.replace(schedule.loops[0], step=2),))

    monkeypatch.setattr(kernels, "choose_schedule", planted)
    return lambda schedule: 1 / min(lanes(schedule), 8)


def test_a_planted_slow_default_is_found_and_replaced(slow_default, tmp_path):
    outcome = search(MAP, FakeClock(slow_default))
    assert outcome.ratio == pytest.approx(0.25, rel=0.1)
    (tmp_path / "tuned.json").write_text(outcome.results.text())
    options = Options.of({"autotune_results": tmp_path / "tuned.json"})
    platform = find("cpu")
    (kernel,) = platform.compile.lower(platform.optimize(hlo_tools.parse(MAP), options), options).kernels.values()
    assert lanes(kernel.schedule) >= 8
    again = search(MAP, FakeClock(slow_default), seconds=0.001, known=outcome.results)
    assert again.results.kernels == outcome.results.kernels


def test_a_gpu_offers_its_schedules_to_the_same_search():
    outcome = search(MAP, FakeClock(lambda schedule: max(schedule.block_size, 64)), "cuda-sim", seconds=25)
    (entry,) = outcome.results.kernels.values()
    assert entry.processor.startswith("sm_") and entry.schedule["block_size"] < 128


def test_noise_alone_changes_nothing():
    outcome = search(MAP, FakeClock(lambda schedule: 1.0), seconds=25)
    assert outcome.candidates > 10
    assert (outcome.ratio, outcome.changes, outcome.results.kernels) == (1, [], {})


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.0, 0, 10), (0.85, 800, 1000)])
def test_a_contest_tells_a_gain_from_noise(ratio, least, most):
    rng, wins = random.Random(0), 0
    for _ in range(1000):
        contest, won = Contest(), None
        while won is None:
            for _ in range(4):
                contest.evidence.add(ratio * rng.lognormvariate(0, 0.06), rng.lognormvariate(0, 0.06))
            won = contest.verdict()
        wins += won
    assert least <= wins <= most


def test_a_quick_kernel_with_wrong_results_does_not_win(slow_default, monkeypatch):
    wrong = find("cpu").optimize(hlo_tools.parse(MAP.replace("negate", "abs")), Options()).entry.root
    emit = kernels.emit_kernel
    monkeypatch.setattr(kernels, "emit_kernel", lambda x, y, *rest: emit(wrong if lanes(y) > 2 else x, y, *rest))
    assert search(MAP, FakeClock(slow_default), seconds=25).changes == []


@pytest.mark.parametrize("may_reorder", [False, True])
def test_a_sum_is_split_otherwise_only_if_that_is_allowed(may_reorder):
    clock = FakeClock(lambda schedule: schedule.reductions[0].lanes * schedule.reductions[0].registers)
    outcome = search(SUM, clock, seconds=15, may_reorder=may_reorder)
    assert [entry.reorders for entry in outcome.results.kernels.values()] == [True] * may_reorder


def test_an_interrupt_keeps_the_best_so_far(slow_default):
    outcome = search(MAP, FakeClock(slow_default, interrupt_at=20), seconds=1000)
    assert outcome.interrupted and outcome.ratio < 0.7 and outcome.results.kernels


def test_an_early_interrupt_leaves_the_earlier_entry_of_the_module(monkeypatch):
    def interrupt(*unused):
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, "_resume", interrupt)
    outcome = search(MAP, FakeClock(lambda schedule: 1.0))
    assert outcome.interrupted and not outcome.results.entries and not outcome.dropped


@pytest.mark.parametrize(("cost", "is_dropped"), [(lanes, True), (lambda schedule: 1.0, False)])
def test_a_known_entry_is_dropped_only_if_it_is_slower(slow_default, cost, is_dropped):
    known = search(MAP, FakeClock(slow_default), seconds=12).results
    outcome = search(MAP, FakeClock(cost), seconds=0.001, known=known)
    assert known.kernels and outcome.dropped == (set(known.kernels) if is_dropped else set())


def test_a_schedule_that_gives_the_same_code_does_not_win():
    scalar = MAP.replace("4096", "")
    assert search(scalar, FakeClock(lambda schedule: 0.5 if schedule.prefetch_bytes else 1.0), seconds=10).changes == []


@pytest.mark.parametrize("may_reorder", [False, True])
def test_a_pass_that_reorders_a_sum_is_known_even_if_no_result_shows_it(may_reorder):
    def reductions(module):
        return sum(isinstance(x.op, ops.Reduce) for x in module.instructions())

    text = SUM.replace("256", "1048576").replace("ROOT y", "y").rstrip("} ")
    text += " ROOT finite = pred[] is-finite(y) }"
    outcome = search(text, FakeClock(lambda schedule: 0.0, reductions), may_reorder=may_reorder)
    (entry,) = outcome.results.modules.values()
    assert (entry.edits, entry.reorders) == (["omit tree_reduction_rewriter"] * may_reorder, may_reorder)


def test_an_interchange_of_loops_is_reported_as_one_change():
    outer, inner = {"axis": 0, "extent": 5, "step": 1}, {"axis": 1, "extent": 9, "step": 8}
    found = differences({"loops": (outer, inner)}, {"loops": (inner | {"step": 4}, outer)})
    assert list(found) == ["order of loops [0 1] -> [1 0]", "loops[0].step 8 -> 4"]


def test_a_pass_that_helps_is_added(tmp_path):
    def narrowest(module):
        return min(x.array.size for x in module.instructions() if isinstance(x.op, ops.Dot))

    outcome = search(TWO_DOTS, FakeClock(lambda schedule: 0.0, lambda module: 1 / narrowest(module)))
    (entry,) = outcome.results.modules.values()
    assert entry.edits == ["add dot-merger"]
    (tmp_path / "tuned.json").write_text(outcome.results.text())
    options = Options.of({"autotune_results": tmp_path / "tuned.json"})
    assert narrowest(find("cpu").optimize(hlo_tools.parse(TWO_DOTS), options)) == 32
