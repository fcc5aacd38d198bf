"""The test oracle: whether a module, at some point of its compilation, still gives its original results."""

from __future__ import annotations

import copy
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TypeVar

from hlo_tools.analysis.devices import is_partitioned
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.differential.compare import Bounds, Mismatch, compare
from hlo_tools.debug.differential.liberties import EXACT
from hlo_tools.debug.differential.noisy_module import CompiledSampler
from hlo_tools.debug.differential.rounding import RoundingStudy
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import as_partitioned_from, global_signature, outfed, pin_partitioning
from hlo_tools.debug.execution.interpreting import deadline
from hlo_tools.errors import HloError, InternalError, PlatformCrash, UnsupportedError
from hlo_tools.interpreter.evaluator import Watcher
from hlo_tools.ir import ops
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.platforms.interpreter import PLATFORM, Interpreted
from hlo_tools.platforms.isolation.remote import guarded
from hlo_tools.platforms.platform import Platform
from hlo_tools.runtime.feeds import Feeds

_PATIENCE, _LEAST_PATIENCE = 100, 5.0  # a factor, and seconds; a pass may turn one scatter into a long loop
_Result = TypeVar("_Result")


class Oracle:
    """Compares modules with the interpreter's results for one case. It raises HloError if it cannot compare.

    `judge` is a compiled platform that stands in for the interpreter, where that is too slow.
    """

    def __init__(
        self, case: Case, bounds: Bounds, seconds: float, options: Options | None = None, judge: Platform | None = None
    ) -> None:
        self.case, self.bounds, self.seconds, self.judge = case, bounds, seconds, judge
        self.options = pin_partitioning(case.module, options or Options())
        self.devices = case.devices
        self.study_seconds = seconds  # for the further samples of a study of rounding
        self._fake = FakeData(case.module)
        start = time.monotonic()
        self.expected = self._interpret(case.module)
        self._elapsed = time.monotonic() - start

    def impatient(self) -> Oracle:
        """One that gives a step only some multiple of the time that the case took, to tell a loop that never ends."""
        other = copy.copy(self)
        other.seconds = min(self.seconds, max(_LEAST_PATIENCE, _PATIENCE * self._elapsed))
        return other

    def feeds(self) -> Feeds:
        return self._fake.feeds(1)

    def deadline(self) -> Watcher:
        return deadline(self.seconds, "--timeout gives it longer")

    def mismatches(self, outputs: list[Array]) -> list[Mismatch]:
        found = compare(outputs, self.expected, self.bounds)
        if found and self.bounds.rounding and (study := self.study):
            at = ((x, x.result) for x in found)
            return [x for x, i in at if not (x.count and study.explains(i, outputs[i], self.expected[i], self.bounds))]
        return found

    def outputs_of(self, module: Module) -> list[Array]:
        verify(module)
        if self._was_partitioned(module):
            module = as_partitioned_from(module, self.case.module)
        if _leaves(module) != _leaves(self.case.module):
            raise UnsupportedError("its parameters or results have other shapes than at the start")
        found = self._interpret(module)
        if draws_numbers(self.case.module) and not draws_numbers(module) and self.mismatches(found):
            raise UnsupportedError("its rng instructions have been expanded, and which numbers they draw is open")
        return found

    def has_same_devices(self, module: Module) -> bool:
        """Whether a step takes the arguments as they are. After the partitioner, it takes shards."""
        return is_partitioned(module, self.options) == is_partitioned(self.case.module, self.options)

    def _was_partitioned(self, module: Module) -> bool:
        is_global = module.num_partitions > 1 and not is_partitioned(self.case.module, self.options)
        return is_global and not module.partitioning and module.entry.name.endswith("_spmd")

    def is_rounding(self, outputs: list[Array]) -> bool:
        """Whether another way of rounding the same arithmetic accounts for every mismatch."""
        mismatches = self.mismatches(outputs)
        if any(math.isinf(x.abs_error) for mismatch in mismatches for x in mismatch.worst):
            return False  # wider precision would excuse an overflow that a rewrite has moved
        if len(outputs) != len(self.expected) or self.study is None:
            return False
        verdicts = (
            self.study.assess("results", x.result, outputs[x.result], self.expected[x.result], self.bounds)
            for x in mismatches
        )
        return all(verdict and not verdict.unexplained for verdict in verdicts)

    @cached_property
    def study(self) -> RoundingStudy | None:
        """None if the module cannot be run in other roundings."""
        liberties, sampler = self.bounds.rounding or EXACT, None
        try:
            if self.judge and CompiledSampler.can_run(self.case):
                sampler = CompiledSampler(self.case, self.expected, liberties, self._on_judge)
            study = RoundingStudy(
                self.devices, self.case.arguments, self.feeds, self.seconds, liberties, sampler=sampler
            )
        except HloError:
            return None
        study.seconds_left = self.study_seconds
        return study

    def _on_judge(self, module: Module) -> Callable[[Sequence[Array]], list[Array]]:
        """The judge's crash or hang says nothing of the platform under test."""
        assert self.judge is not None
        name = self.judge.name

        def attempt(work: Callable[..., _Result], *arguments: object) -> _Result:
            try:
                return work(*arguments)
            except (PlatformCrash, InternalError) as error:
                raise HloError(f"{name} gave no result to compare with: {error}") from None

        executable = attempt(guarded(self.judge, self.seconds).build, module, self.options)
        return lambda arguments: attempt(outputs, partial(self.devices.run, executable, arguments), self.feeds())

    def _interpret(self, module: Module) -> list[Array]:
        if self.judge:
            return self._on_judge(module)(self.case.arguments)
        platform = dataclasses.replace(PLATFORM, compile=partial(Interpreted, watch=self.deadline()))
        executable = platform.build(module, self.options)
        return outputs(partial(self.devices.run, executable, self.case.arguments), self.feeds())


def outputs(run: Callable[[Feeds], list[Array]], feeds: Feeds) -> list[Array]:
    """All that a run gives: its results, then its outfeeds."""
    return run(feeds) + outfed(feeds)


def draws_numbers(module: Module) -> bool:
    return any(isinstance(instr.op, ops.Rng) for instr in module.instructions())


def _leaves(module: Module) -> list[object]:
    """Compilers flatten tuples and choose layouts, neither of which changes the flat lists of arrays."""
    parameters, result = global_signature(module)
    arrays: list[ArrayShape] = [leaf for shape in (*parameters, result) for leaf in shape.arrays()]
    return [len(result.arrays()), *((leaf.type, leaf.dims) for leaf in arrays)]
