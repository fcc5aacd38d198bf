"""Finding the first pass of a pipeline that changes a result, by interpreting the module after each one."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hlo_tools.debug.arguments.fake import FakeData, fill_elided_constants
from hlo_tools.debug.differential.compare import Bounds, mismatching, shape_text
from hlo_tools.debug.differential.rounding import RoundingStudy
from hlo_tools.debug.execution.devices import Devices, global_signature, outfed, pin_partitioning
from hlo_tools.errors import HloError
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.types import Array, type_of
from hlo_tools.options import Options
from hlo_tools.passes.limit import Limit
from hlo_tools.passes.registry import Pass
from hlo_tools.platforms.interpreter import PLATFORM
from hlo_tools.platforms.platform import Platform

_SPECIAL_DRAWS = 3  # a scalar is special in half of the draws, and has five ways to be
_STUDY_SECONDS = 60.0


class Miscompilation(NamedTuple):
    """A pass after which the module gave something else."""

    pass_name: str
    difference: str
    rewrite: str | None = None  # the rule and the instruction, if the pass is made of rules

    def __str__(self) -> str:
        culprit = f"\n  by {self.rewrite}" if self.rewrite else ""
        return f"the pass {self.pass_name} changed a result{culprit}\n  {self.difference}"


def first_change(
    module: Module, platform: Platform, options: Options, warn: Callable[[str], None], accept_rounding: bool = False
) -> Miscompilation | None:
    """Run the platform's pipeline on a copy of a verified module, and stop at a pass that changes what it computes."""
    module, options = module.clone(), pin_partitioning(module, options.without_dumps())
    for warning in fill_elided_constants(module):
        warn(warning)
    checker = _Checker(_Reference(module, options, accept_rounding), warn)
    try:
        platform.optimize(module, options, [checker])
    except _Found as found:
        return Miscompilation(found.pass_.name, found.difference, _wrong_rewrite(module, platform, options, checker))
    return None


class _Reference:
    """What a module gives for a few sets of fake arguments. Fast math promises nothing about special values."""

    def __init__(self, module: Module, options: Options, accept_rounding: bool) -> None:
        self.options, self.accept_rounding = options, accept_rounding
        self.signature = _signature(module)
        self._exact = not options.xla_cpu_enable_fast_math
        ordinary, special = FakeData(module), FakeData(module, special_values=True)
        kinds = [("ordinary arguments", ordinary), *[("special values", special)] * _SPECIAL_DRAWS * self._exact]
        self._devices = Devices.of(module.clone() if accept_rounding else module, options)  # passes edit the module
        self._studies: dict[int, RoundingStudy | None] = {}
        self._argument_sets = [(kind, fake, self._devices.fake_arguments(fake)) for kind, fake in kinds]
        self._expected = self._outputs(module)

    def difference(self, module: Module) -> str | None:
        """How the module's outputs differ. If they are close, they become the ones to expect from now on."""
        outputs = self._outputs(module)
        for number, (actual, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            kind = self._argument_sets[number][0]
            if len(actual) != len(expected):
                return f"with {kind}, there were {len(expected)} results and outfeeds, and there are {len(actual)}"
            for name, array in actual.items():
                is_rounding = partial(self._is_rounding, number, name, array, expected[name])
                if found := _difference(array, expected[name], self._exact, is_rounding):
                    return f"with {kind}, {name} {found}"
        self._expected = outputs  # so that roundings of several passes do not add up
        return None

    def _is_rounding(self, number: int, name: str, actual: Array, expected: Array, bounds: Bounds) -> bool:
        if self.accept_rounding and number not in self._studies:
            _, fake, arguments = self._argument_sets[number]
            try:
                self._studies[number] = RoundingStudy(
                    self._devices, arguments, partial(fake.feeds, number), _STUDY_SECONDS
                )
            except HloError:
                self._studies[number] = None
        study, (kind, position) = self._studies.get(number), name.split()
        rounding = study.assess(f"{kind}s", int(position), actual, expected, bounds) if study else None
        return rounding is not None and not rounding.unexplained

    def _outputs(self, module: Module) -> list[dict[str, Array]]:
        interpreted, outputs = PLATFORM.build(module, self.options.without_schedules()), []
        for number, (_, fake, arguments) in enumerate(self._argument_sets):
            feeds = fake.feeds(number)
            named = {f"result {n}": x for n, x in enumerate(self._devices.run(interpreted, arguments, feeds))}
            outputs.append(named | {f"outfeed {n}": x for n, x in enumerate(outfed(feeds))})
        return outputs


class _Found(Exception):
    def __init__(self, pass_: Pass, difference: str) -> None:
        self.pass_, self.difference = pass_, difference


class _Checker(Limit):
    def __init__(self, reference: _Reference, warn: Callable[[str], None]) -> None:
        super().__init__(math.inf)
        self.reference = reference
        self.rewrites: list[str] = []  # those of the pass that has started last, which are the last steps counted
        self._warn = warn

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        self.rewrites = []
        return super().before_pass(pass_, module)

    def before_rewrite(self, rule: str, instr: Instruction) -> bool:
        self.rewrites.append(f"the rule {rule} on {instr!r}" + (f", at {instr.place}" if instr.place else ""))
        return super().before_rewrite(rule, instr)

    def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
        if not changed:
            return
        if _signature(module) != self.reference.signature:
            self._warn(f"the pass {pass_.name} changes the module's signature, so it is not checked")
            self.reference = _Reference(module, self.reference.options, self.reference.accept_rounding)
        elif difference := self.reference.difference(module):
            raise _Found(pass_, difference)


def _wrong_rewrite(module: Module, platform: Platform, options: Options, checker: _Checker) -> str | None:
    """Bisect the rewrites of the pass that the checker stopped at."""

    def is_wrong(count: int) -> bool:
        partly = platform.optimize(module, options, [Limit(checker.count - len(checker.rewrites) + count)])
        return checker.reference.difference(partly) is not None

    try:
        if not checker.rewrites or is_wrong(0):
            return None
        return checker.rewrites[bisect.bisect_left(range(1, len(checker.rewrites)), True, key=is_wrong)]
    except HloError:  # a pass that is cut short may leave what cannot be run
        return None


def _signature(module: Module) -> list[Shape]:
    parameters, result = global_signature(module)
    return [shape.without_layout() for shape in (*parameters, result)]


def _difference(actual: Array, expected: Array, exact: bool, is_rounding: Callable[[Bounds], bool]) -> str | None:
    if actual.shape != expected.shape:
        return f"was {shape_text(expected)} and is {shape_text(actual)}"
    type = type_of(expected.dtype)
    assert type is not None
    new, old = (Literal.from_array(x).values().reshape(-1) for x in (actual, expected))
    # Sums may be reordered, which moves an element by a small part of the array's scale, however small that is.
    scale = float(np.abs(old[np.isfinite(old)]).max(initial=0)) if type.is_inexact else 0
    bounds = Bounds(absolute=scale * Bounds().for_type(type)[0])
    wrong = mismatching(actual, expected, bounds)
    if wrong.size and is_rounding(bounds):
        wrong = wrong[:0]
    if exact and type.is_float:
        wrong = np.union1d(wrong, np.flatnonzero((new == 0) & (old == 0) & (np.signbit(new) != np.signbit(old))))
    if not wrong.size:
        return None
    index = ",".join(map(str, np.unravel_index(wrong[0], expected.shape)))
    example = f"[{index}] was {old[wrong[0]]} and is {new[wrong[0]]}"
    return f"differs in {wrong.size} of {expected.size} element(s): {example}"
