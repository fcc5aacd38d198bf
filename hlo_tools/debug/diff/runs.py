"""Comparing two modules by running both on the interpreter, with the same arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.diff.departure import Departure, departure
from hlo_tools.debug.diff.value_log import log_values
from hlo_tools.debug.differential.compare import Bounds, Mismatch, blind_spot, compare
from hlo_tools.debug.differential.rounding import RoundingStudy
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.interpreting import deadline
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds

_EXACT = Bounds(0, 0)
_LONGER = "--timeout gives it longer"


@dataclass
class RunDifference:
    mismatches: list[Mismatch]  # of the second module's outputs, with the first's as the expected ones
    outputs: int
    is_rounding: bool = False
    departures: tuple[Departure, Departure] | None = None  # of the first run from the second, and the other way round
    remarks: list[str] = field(default_factory=list)


def require_same_signature(a: Module, b: Module) -> None:
    """Layouts, and how arrays are grouped into tuples, do not count."""
    for what, (ours, theirs) in {"argument": map(_arguments, (a, b)), "result": map(_results, (a, b))}.items():
        if len(ours) != len(theirs):
            raise HloError(f"the signatures differ: the first has {len(ours)} {what}(s), and the second {len(theirs)}")
        for position, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            if x != y:
                raise HloError(f"the signatures differ: {what} {position} is {x} in the first, and {y} in the second")


def _arguments(module: Module) -> list[str]:
    return [str(leaf.without_layout()) for x in module.entry.parameters for leaf in x.shape.arrays()]


def _results(module: Module) -> list[str]:
    return [str(leaf.without_layout()) for leaf in module.entry.root.shape.arrays()]


def run_difference(first: Case, second: Case, bounds: Bounds, seconds: float) -> RunDifference:
    """The two have the same signature and arguments. `seconds` is for each run."""
    if first.grid != second.grid:
        raise HloError(f"the first takes arguments on {first.grid.size} device(s), the second on {second.grid.size}")
    expected, actual = (_outputs(case, seconds) for case in (first, second))
    found = RunDifference(compare(actual, expected, bounds), len(expected))
    # Both ran on one platform, so a difference within the default bounds is real too, unless rounding explains it.
    suspects = found.mismatches or (compare(actual, expected, _EXACT) if bounds == Bounds() else [])
    try:
        if suspects and len(actual) == len(expected):
            beyond = [x.result for x in suspects]
            for case in (first, second):
                beyond = beyond and _beyond_rounding(case, beyond, actual, expected, seconds)
            found.is_rounding = not beyond
            found.mismatches = found.mismatches or [x for x in suspects if x.result in beyond]
    except HloError as error:
        found.remarks.append(f"it is unknown whether rounding explains the difference: {error.message}")
    if not found.mismatches:
        found.remarks += filter(None, [blind_spot(expected, _EXACT) if expected else "the modules have no outputs"])
    elif len(actual) == len(expected):
        try:
            found.departures = _departures(first, second, [x.result for x in found.mismatches], seconds)
        except HloError as error:
            found.remarks.append(f"the first difference was not found: {error.message}")
    return found


def _beyond_rounding(
    case: Case, outputs: list[int], actual: Sequence[Array], expected: Sequence[Array], seconds: float
) -> list[int]:
    """Those of the outputs whose difference the rounding of this module does not explain."""
    study = RoundingStudy(case.devices, case.arguments, partial(_feeds, case.module), seconds)
    return [i for i in outputs if not study.explains(i, actual[i], expected[i], _EXACT)]


def _feeds(module: Module) -> Feeds:
    return FakeData(module).feeds(1) if any(isinstance(x.op, ops.Infeed) for x in module.instructions()) else Feeds()


def _outputs(case: Case, seconds: float) -> list[Array]:
    """The results, and then what is fed out."""
    devices = case.devices
    program, check_time = devices.program(case.module.entry), deadline(seconds, _LONGER)

    def run(arguments: list[Array], feeds: Feeds, device: Device) -> list[Array]:
        return program.run(arguments, feeds, check_time, device) + [x for entry in feeds.outfeed for x in entry]

    return devices.stacked(devices.owners(devices.interpret(case.arguments, _feeds(case.module), run)))


def _departures(first: Case, second: Case, outputs: Sequence[int], seconds: float) -> tuple[Departure, Departure]:
    ours, theirs = (log_values(x.devices, x.arguments, _feeds(x.module), deadline(seconds)) for x in (first, second))
    pairs = list(zip(ours, theirs, strict=False))  # only one of the two may have manual regions
    found = [(departure(a, b, outputs), departure(b, a, outputs)) for a, b in pairs]
    return min(found, key=lambda pair: pair[1].rank)
