"""A differential run: a module runs on one platform, and is compared with another platform or with saved results."""

from __future__ import annotations

import dataclasses
import enum
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from hlo_tools.debug.arguments import saved
from hlo_tools.debug.arguments.fake import FakeData, fill_elided_constants
from hlo_tools.debug.differential.compare import Bounds, Mismatch, blind_spot, compare
from hlo_tools.debug.differential.liberties import Liberties
from hlo_tools.debug.execution.devices import Devices, outfed
from hlo_tools.errors import HloError
from hlo_tools.formats.loaded import Loaded
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.platforms.registry import find
from hlo_tools.runtime.feeds import Feeds

if TYPE_CHECKING:
    from hlo_tools.debug.differential.rounding import Rounding
    from hlo_tools.debug.nans.findings import NanFinding

_LEAST_STUDY_SECONDS = 10.0
_DRAWS_PER_SEED = 1 << 44
_Pair = tuple[str, str, list[Array], list[Array]]  # what is compared, against whom, and the arrays of both sides


class Verdict(enum.IntEnum):
    """From good to bad, so that the verdict on several runs is the highest."""

    RAN = enum.auto()  # but nothing was compared
    MATCHED = enum.auto()
    ACCEPTED = enum.auto()  # the results differ, but no bug is suspected
    NOT_FINITE = enum.auto()  # and that was the fault sought
    MISMATCH = enum.auto()
    ERROR = enum.auto()  # the input is bad, or beyond a platform
    TIMEOUT = enum.auto()
    CRASH = enum.auto()

    @property
    def is_failure(self) -> bool:
        return self > Verdict.ACCEPTED


@dataclass(frozen=True)
class Side:
    """A platform, as the one under test or as the reference."""

    platform: str
    options: Options


@dataclass(frozen=True)
class DifferentialSettings:
    test: Side
    reference: Side | None
    bounds: Bounds = field(default_factory=Bounds)
    iterations: int = 1
    zeros: bool = False
    large_float_range: bool = False
    special_values: bool = False
    explain_mismatches: bool = True
    accept_rounding: bool = False
    trace_nan: bool = False
    different_random_seeds: bool = False
    inputs: tuple[str, ...] = ()  # NumPy's files of real arguments, for every iteration
    input_literals_file: str | None = None  # XLA's, with the arguments of the first iterations
    expected_outputs: tuple[str, ...] = ()

    @property
    def sides(self) -> list[Side]:
        return [self.test, self.reference] if self.reference else [self.test]


@dataclass(frozen=True)
class Execution:
    platform: str
    results: list[Array]
    outfeed: list[Array]  # the leaves of all entries, in order
    compile_seconds: float  # 0 after the first iteration
    run_seconds: float


@dataclass(frozen=True)
class Comparison:
    against: str  # a platform, or files
    elements: int
    mismatches: list[Mismatch]
    of: str = "results"  # or "outfeeds"
    rounding: dict[int, Rounding] = field(default_factory=dict)  # for each array that mismatches, by its position

    @property
    def is_explained(self) -> bool:
        """By rounding, or by fake arguments that blow up."""
        return all(x.result in self.rounding and not self.rounding[x.result].is_suspect for x in self.mismatches)


@dataclass(frozen=True)
class DifferentialRun:
    """One set of arguments, the results of each side, and their comparison."""

    iteration: int  # from 1
    arguments: list[Array]
    test: Execution
    reference: Execution | None
    comparisons: list[Comparison]
    warnings: list[str]
    nans: list[NanFinding] | None = None  # None unless they were traced
    accepts_rounding: bool = False

    @property
    def verdict(self) -> Verdict:
        differing = [comparison for comparison in self.comparisons if comparison.mismatches]
        if not all(self.accepts_rounding and comparison.is_explained for comparison in differing):
            return Verdict.MISMATCH
        if self.nans:
            return Verdict.NOT_FINITE
        if differing:
            return Verdict.ACCEPTED
        return Verdict.MATCHED if any(comparison.elements for comparison in self.comparisons) else Verdict.RAN


class _CompiledSide:
    def __init__(self, module: Module, side: Side) -> None:
        start = time.perf_counter()
        platform = find(side.platform)
        if platform.foreign:
            from hlo_tools.platforms.isolation.remote import guarded

            platform = guarded(platform)
        self._name, self._devices = platform.name, Devices.of(module, side.options)
        self._executable = platform.build(module, side.options)
        self.remarks = self._executable.remarks
        self._compile_seconds = time.perf_counter() - start

    def __call__(self, arguments: list[Array], feeds: Feeds) -> Execution:
        own = [argument.copy() for argument in arguments]  # a faulty platform must not change what the other sees
        start = time.perf_counter()
        results = self._devices.run(self._executable, own, feeds)
        run_seconds = time.perf_counter() - start
        compile_seconds, self._compile_seconds = self._compile_seconds, 0.0
        return Execution(self._name, results, outfed(feeds), compile_seconds, run_seconds)


def differential_runs(loaded: Loaded, settings: DifferentialSettings) -> Iterator[DifferentialRun]:
    """Compile once, then run each iteration. Those that have no real arguments get new fake ones."""
    module = loaded.module
    verify(module)
    devices = Devices.of(module, settings.test.options)
    real, expected = _real_values(loaded, settings, devices)
    warnings = []
    if not real:
        module = module.clone()
        warnings += fill_elided_constants(module)
    if not expected and settings.reference == settings.test:
        warnings.append(f"{settings.test.platform} is its own reference, so only its repeatability is tested")
    fake = FakeData(
        module,
        zeros=settings.zeros,
        large_float_range=settings.large_float_range,
        special_values=settings.special_values,
    )
    compiled = None
    for iteration in range(1, settings.iterations + 1):
        # Before compiling, so that a module too large to run is refused at once.
        arguments = real[iteration - 1] if iteration <= len(real) else devices.fake_arguments(fake)
        seeded = _reseeded(module, iteration) if settings.different_random_seeds else module
        if seeded is not compiled:
            compiled, run_test = seeded, _CompiledSide(seeded, settings.test)
            run_reference = _CompiledSide(seeded, settings.reference) if settings.reference else None
            warnings += [remark for runner in filter(None, (run_test, run_reference)) for remark in runner.remarks]
        feeds = partial(fake.feeds, iteration)
        test = run_test(arguments, feeds())
        reference = run_reference(arguments, feeds()) if run_reference else None
        pairs = list(_pairs(test, reference, expected))
        comparisons = [
            Comparison(against, sum(x.size for x in right), compare(left, right, settings.bounds), of)
            for of, against, left, right in pairs
        ]
        run = DifferentialRun(
            iteration, arguments, test, reference, comparisons, warnings, accepts_rounding=settings.accept_rounding
        )
        on_devices = devices._replace(module=seeded)
        if run.verdict is Verdict.MATCHED:
            warnings += filter(None, [blind_spot(test.results + test.outfeed, settings.bounds)])
        elif run.verdict is Verdict.MISMATCH and settings.explain_mismatches:
            may_blow_up = iteration > len(real) and not settings.special_values  # special values are there to do so
            _assess_rounding(on_devices, run, pairs, feeds, settings, may_blow_up)
        yield _traced(on_devices, run, feeds()) if settings.trace_nan else run
        warnings = []


def _assess_rounding(
    devices: Devices,
    run: DifferentialRun,
    pairs: list[_Pair],
    feeds: Callable[[], Feeds],
    settings: DifferentialSettings,
    are_fake: bool,
) -> None:
    """Add to each comparison whether rounding explains its mismatches, or to the run why that is unknown."""
    from hlo_tools.debug.differential.rounding import RoundingStudy

    seconds = max(_LEAST_STUDY_SECONDS, 30 * (run.reference or run.test).run_seconds)
    names = [side.platform for side in settings.sides]
    is_saved = any(against not in names for _, against, _, _ in pairs)  # such results may well be XLA's
    liberties = Liberties.of(*names, *["xla"] * is_saved)
    try:
        study = RoundingStudy(devices, run.arguments, feeds, seconds, liberties, are_fake=are_fake)
    except (HloError, MemoryError) as error:
        reason = error.message if isinstance(error, HloError) else "there is not enough memory"
        run.warnings.append(f"rounding could not be told from a bug: {reason}")
        return
    for comparison, (of, _, left, right) in zip(run.comparisons, pairs, strict=True):
        for position in (x.result for x in comparison.mismatches if x.count):
            if rounding := study.assess(of, position, left[position], right[position], settings.bounds):
                comparison.rounding[position] = rounding


def _traced(devices: Devices, run: DifferentialRun, feeds: Feeds) -> DifferentialRun:
    from hlo_tools.debug.nans.trace import not_finite, trace_on_devices

    nans = trace_on_devices(devices, run.arguments, feeds)
    if not nans and any(not_finite(x).any() for x in (*run.test.results, *run.test.outfeed)):
        name = run.test.platform
        run.warnings.append(f"only {name} gives NaN or an infinity; hlo-bisect --platform={name} finds where")
    return dataclasses.replace(run, nans=nans)


def _real_values(
    loaded: Loaded, settings: DifferentialSettings, devices: Devices
) -> tuple[list[list[Array]], dict[str, list[Array]]]:
    """The arguments of the first iterations, and each set of results that is expected, under its name."""
    arguments, expected = [], {}
    if settings.inputs:
        arguments = [saved.load_arguments(settings.inputs, loaded.module)] * settings.iterations
    elif settings.input_literals_file:
        arguments = saved.load_literals(settings.input_literals_file)
    elif (recorded := devices.recorded_arguments(loaded)) is not None:
        arguments = [recorded] * settings.iterations
        if loaded.results is not None and not devices.are_several:  # with several, it does not say whose they are
            expected["the snapshot"] = loaded.results
    if settings.expected_outputs:
        expected[", ".join(settings.expected_outputs)] = saved.load_results(settings.expected_outputs, loaded.module)
    return list(map(devices.real_arguments, arguments)), expected


def _pairs(test: Execution, reference: Execution | None, expected: dict[str, list[Array]]) -> Iterator[_Pair]:
    rights = ({reference.platform: reference.results} if reference else {}) | expected
    for name, right in rights.items():
        yield "results", name, test.results, right
    if reference and (test.outfeed or reference.outfeed):
        yield "outfeeds", reference.platform, test.outfeed, reference.outfeed


def _reseeded(module: Module, seed: int) -> Module:
    """The module itself if it draws nothing, or else a copy that first skips ahead in the one random sequence.

    The seed is then a part of the module, so every platform draws the same numbers.
    """
    if not any(isinstance(x.op, ops.Rng | ops.RngGetAndUpdateState) for x in module.instructions()):
        return module
    module = module.clone()
    rest = list(module.entry)
    skip = Builder(module.entry).emit(ops.RngGetAndUpdateState(seed * _DRAWS_PER_SEED % 2**63))
    module.entry.reorder([skip, *rest])
    return module
