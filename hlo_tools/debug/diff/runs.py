"""Comparing two modules by running both on the interpreter, with the same arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from hlo_tools.analysis.devices import is_partitioned
from hlo_tools.debug.bisection.oracle import Oracle, draws_numbers
from hlo_tools.debug.diff.departure import Departure, departure
from hlo_tools.debug.diff.value_log import log_values
from hlo_tools.debug.differential.compare import Bounds, Mismatch, blind_spot, compare
from hlo_tools.debug.differential.liberties import Liberties
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import as_partitioned_from, global_signature
from hlo_tools.debug.execution.interpreting import deadline
from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options

_EXACT = Bounds(0, 0)
_LIBERTIES = Liberties.of("xla")  # either module may have been through its passes


@dataclass
class RunDifference:
    mismatches: list[Mismatch]  # of the second module's outputs, with the first's as the expected ones
    outputs: int
    is_exact: bool
    is_rounding: bool = False
    departures: tuple[Departure, Departure] | None = None  # of the first run from the second, and the other way round
    remarks: list[str] = field(default_factory=list)


def with_global_signatures(a: Module, b: Module, options: Options) -> tuple[Module, Module]:
    """If just one is partitioned, it learns how the arrays of the other are split among its devices."""

    def beside(x: Module, other: Module) -> Module:
        is_local = is_partitioned(x, options) and not x.partitioning and not is_partitioned(other, options)
        return as_partitioned_from(x, other) if is_local and x.num_partitions == other.num_partitions else x

    return beside(a, b), beside(b, a)


def signature_difference(a: Module, b: Module) -> str | None:
    """Layouts, and how arrays are grouped into tuples, do not count."""
    for what, ours, theirs in zip(("argument", "result"), _signature(a), _signature(b), strict=True):
        if len(ours) != len(theirs):
            return f"the signatures differ: the first has {len(ours)} {what}(s), and the second {len(theirs)}"
        for position, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            if x != y:
                return f"the signatures differ: {what} {position} is {x} in the first, and {y} in the second"
    return None


def _signature(module: Module) -> list[list[str]]:
    parameters, result = global_signature(module)
    return [[str(x.without_layout()) for shape in side for x in shape.arrays()] for side in (parameters, [result])]


def run_difference(first: Case, second: Case, bounds: Bounds, seconds: float, options: Options) -> RunDifference:
    """The two have the same signature and arguments. `seconds` is for each run."""
    if first.grid != second.grid:
        raise HloError(f"the first takes arguments on {first.grid.size} device(s), the second on {second.grid.size}")
    # Both run on one platform, so a difference within the default bounds is real too, unless rounding explains it.
    strict = _EXACT if bounds == Bounds() else bounds
    oracles = [Oracle(case, strict._replace(rounding=_LIBERTIES), seconds, options) for case in (first, second)]
    expected, actual = (x.expected for x in oracles)
    found = RunDifference(compare(actual, expected, bounds), len(expected), not compare(actual, expected, _EXACT))
    if len(actual) != len(expected):
        return found
    if suspects := compare(actual, expected, strict):
        _weigh_rounding(found, suspects, oracles)
    if not found.mismatches:
        found.remarks += filter(None, [_blind_spot(expected, strict)])
        return found
    if draws_numbers(first.module) != draws_numbers(second.module):
        found.remarks.append("only one has rng instructions, and which numbers they draw is left to the platform")
    try:
        found.departures = _departures(oracles, [x.result for x in found.mismatches])
    except HloError as error:
        found.remarks.append(f"the first difference was not found: {error.message}")
    return found


def _weigh_rounding(found: RunDifference, suspects: list[Mismatch], oracles: list[Oracle]) -> None:
    """The rounding of either module may explain an output."""
    is_studied = False
    for oracle, other in zip(oracles, reversed(oracles), strict=True):
        if suspects and not _is_split(oracle.case) and oracle.study:
            unexplained = {x.result for x in oracle.mismatches(other.expected)}
            is_studied, suspects = True, [x for x in suspects if x.result in unexplained]
    if is_studied:
        found.is_rounding, found.mismatches = not suspects, found.mismatches or suspects
    else:
        found.remarks.append("it is unknown whether rounding explains the difference: neither module ran in f64")


def _is_split(case: Case) -> bool:
    """Whether the module works on shards of the case's arguments."""
    return bool(case.module.partitioning) and case.grid.partitions < case.module.num_partitions


def _blind_spot(outputs: list[Array], bounds: Bounds) -> str | None:
    if not any(x.any() for x in outputs):
        return "no result is other than zero, so the comparison shows little"
    return blind_spot(outputs, bounds)


def _departures(oracles: list[Oracle], outputs: Sequence[int]) -> tuple[Departure, Departure]:
    if any(_is_split(x.case) for x in oracles):
        raise HloError("the partitioned module computes shards of what the other computes whole")
    ours, theirs = (log_values(x.devices, x.case.arguments, x.feeds(), deadline(x.seconds)) for x in oracles)
    pairs = zip(ours, theirs, strict=False)  # only one of the two may have manual regions
    found = [(departure(a, b, outputs), departure(b, a, outputs)) for a, b in pairs]
    return min(found, key=lambda pair: pair[1].rank)
