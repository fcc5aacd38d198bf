"""Time short JAX programs on `cpu` beside XLA:CPU, at two sizes ten times apart. It needs the `xla` extra.

    python -m tools.cliff_hunt WORK [PATTERN...]

A case is named FIELD.PROGRAM[.VARIANT].SIZE, where a variant is grad, vmap, f64 or bf16.
A pattern is a regular expression that is sought in that name.
WORK keeps each case's module (.hlo), its arguments (.npz) and XLA's executable (.xla, a pickle, so use only a folder of
your own). Delete a case's .xla after changing its program. Ratios are ours / XLA, of median calls with the arguments in
place. Exits with 1 if a case fails, its results disagree, or its ratio is above the limit.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tools.cliff_hunt.cases import Case
from tools.cliff_hunt.programs import SIZES, all_programs

_MORE_ROUNDS = 4
_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9, 0.99)


def report_failure(case: Case, error: BaseException) -> None:
    print(f"{case.name:52} FAILED {type(error).__name__}: {error}"[:240], flush=True)


def prepared(cases: Sequence[Case], jobs: int) -> list[Case]:
    """Those that compile. All compiling ends before any timing starts."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {case: pool.submit(case.prepare) for case in cases}
        for case, future in futures.items():
            if error := future.exception():
                report_failure(case, error)
    return [case for case, future in futures.items() if not future.exception()]


def measured(cases: Sequence[Case], seconds: float, limit: float) -> dict[str, float]:
    """A ratio near the limit or above it gets more rounds, since one is noisy. Each side's best round counts."""
    ratios = {}
    print(f"{'case':52}{'ours ms':>10}{'XLA ms':>10}{'ratio':>8}")
    for case in cases:
        try:
            ours, theirs = case.measure(seconds)
            if ours > 0.9 * limit * theirs:
                ours, theirs = np.min([(ours, theirs), *(case.measure(seconds) for _ in range(_MORE_ROUNDS))], axis=0)
        except Exception as error:
            report_failure(case, error)
            continue
        ratios[case.name] = ours / theirs
        print(f"{case.name:52}{ours * 1e3:10.3f}{theirs * 1e3:10.3f}{ours / theirs:8.2f}", flush=True)
    return ratios


def distribution(ratios: Mapping[str, float], limit: float) -> str:
    values = list(ratios.values())
    worst_first = sorted(ratios, key=lambda name: -ratios[name])
    above = [name for name in worst_first if ratios[name] > limit]
    lines = [
        f"{len(values)} cases of {len({name.rpartition('.')[0] for name in ratios})} programs",
        f"geometric mean {statistics.geometric_mean(values):.2f}; worst {max(values):.2f}, {worst_first[0]}",
        "quantiles " + ", ".join(f"{q:.0%} {np.quantile(values, q):.2f}" for q in _QUANTILES),
        f"above {limit}: {len(above)} ({len(above) / len(values):.1%})",
    ]
    return "\n".join(lines + [f"  {name} {ratios[name]:.2f}" for name in above])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--only", choices=("compile", "time"), help="one stage; timing needs the other's files")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes that compile")
    parser.add_argument("--seconds", type=float, default=0.03, help="time spent calling each side")
    parser.add_argument("--limit", type=float, default=1.3)
    options = parser.parse_args()
    every = [Case(program, size, options.work) for program in all_programs() for size in SIZES]
    cases = [case for case in every if any(re.search(pattern, case.name) for pattern in options.patterns)]
    if not cases:
        parser.error("no case has such a name")
    options.work.mkdir(parents=True, exist_ok=True)
    ready = cases if options.only == "time" else prepared(cases, options.jobs)
    if options.only == "compile":
        return int(len(ready) < len(cases))
    if ratios := measured(ready, options.seconds, options.limit):
        print(distribution(ratios, options.limit))
    print(f"{len(cases) - len(ratios)} failed")
    return int(len(ratios) < len(cases) or max(ratios.values()) > options.limit)


if __name__ == "__main__":
    sys.exit(main())
