"""Which platform a watched call ran on, and which other one can judge its results in a reasonable time.

The interpreter judges a module that takes it under 1 s by an estimate, and under 5 s in fact. `cpu` judges a slower
one, with the random rounding compiled into a copy, unless that has a `shard_map` or eigenvectors. If the call ran on
`cpu` itself, XLA judges, and then the interpreter if the two differ beyond rounding.
"""

from __future__ import annotations

import os
import time
import weakref

from hlo_tools.analysis.cost import Costs, executions
from hlo_tools.debug.bisection.oracle import Oracle
from hlo_tools.debug.differential.compare import Bounds
from hlo_tools.debug.execution.case import Case
from hlo_tools.errors import HloError
from hlo_tools.formats.flag_text import from_environment, own_flags
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.registry import find

SECONDS = 120.0  # for any one compilation or run

_PLUGIN = "hlo"
_QUICK_SECONDS = 1.0  # a study of rounding takes up to a hundred times as long
_OVERRUN = 5  # of the estimate, after which the interpreter is given up
_STEP_SECONDS, _BYTE_SECONDS, _FLOP_SECONDS, _FUNCTION_SECONDS = 8e-6, 5e-10, 5e-11, 1e-8
_NOT_FOR_COMPILING = ("autotune_seconds", "plugin", "xla_force_host_platform_device_count")
_MOST_FLOPS = 5e12
_overran = weakref.WeakSet[Module]()


def watched_platform(backend: str) -> tuple[Platform, Options]:
    """What compiles as a backend of JAX does in this process."""
    flags = from_environment(os.environ.get("XLA_FLAGS", ""))
    name = f"xla:{backend}"
    if backend == _PLUGIN:
        flags |= own_flags(os.environ.get("HLO_TOOLS_FLAGS", ""))
        if "autotune_seconds" in flags and not os.path.exists(flags.get("autotune_results", "")):
            flags.pop("autotune_results", None)  # no module has been tuned yet
        name = os.environ.get("HLO_TOOLS_PLATFORM") or "cpu"
    options = Options.of({flag: value for flag, value in flags.items() if flag not in _NOT_FOR_COMPILING})
    return find(name), options.without_dumps()


def interpreter_seconds(module: Module) -> float:
    """An estimate. A loop of unknown length counts once."""
    cost = Costs().total(module.entry)
    steps = sum(len(computation) * count for computation, count in executions(module.entry).items())
    work = cost.bytes * _BYTE_SECONDS + cost.flops * _FLOP_SECONDS + cost.transcendentals * _FUNCTION_SECONDS
    return steps * _STEP_SECONDS + work


def quickest_oracle(case: Case, bounds: Bounds, watched: Platform) -> Oracle:
    """The interpreter if it is quick, or else a compiler. It is never the platform that is watched."""
    if (
        watched.name != "interpreter"
        and case.module not in _overran
        and interpreter_seconds(case.module) <= _QUICK_SECONDS
    ):
        start, limit = time.monotonic(), _OVERRUN * _QUICK_SECONDS
        try:
            oracle = Oracle(case, bounds, limit)
        except HloError:
            if time.monotonic() - start < limit:
                raise
            _overran.add(case.module)
        else:
            oracle.seconds = oracle.study_seconds = SECONDS
            return oracle
    if (flops := Costs().total(case.module.entry).flops) > _MOST_FLOPS:
        raise HloError(f"its {flops:.1e} operations are too many to run again on a CPU")
    return Oracle(case, bounds, SECONDS, judge=find("xla" if watched.name == "cpu" else "cpu"))


def exact_oracle(case: Case, bounds: Bounds, watched: Platform) -> Oracle:
    """One that can be trusted to blame a step. XLA cannot: where it differs from `cpu`, either may be wrong."""
    return Oracle(case, bounds, SECONDS) if watched.name == "cpu" else quickest_oracle(case, bounds, watched)
