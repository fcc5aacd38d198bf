"""What `hlo-tune` gains on some modules, measured afresh.

    python tools/measure_tuning.py RESULTS.json MODULE... [--seconds 60] [--baseline CHECKOUT]

Each module is tuned into RESULTS.json, unless --seconds is 0. Then the tuned module, the untuned one and another
checkout's run in turns, each in a process of its own. A ratio is the median over the turns of three sets of them.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_PROCESSES, _TURNS = 3, 6
_TUNE = "from hlo_tools.cli.hlo_tune import main; main()"
# It prints the median time of a turn for each line that it reads.
_WORKER = """
import statistics, sys
import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.measuring.benchmark import Workload, samples
from hlo_tools.options import Options

module = hlo_tools.load(sys.argv[1])
executable = hlo_tools.compile(module, options={"autotune_results": path for path in sys.argv[2:]})
timer = Workload(module, FakeData(module).arguments(), Options()).timer(executable)
for line in sys.stdin:
    timer()
    print(statistics.median(samples(timer, 0.05)), flush=True)
"""


def start(checkout: Path, program: str, *words: object, **pipes: int) -> subprocess.Popen[str]:
    line = [sys.executable, "-P", "-c", program, *map(str, words)]
    return subprocess.Popen(line, env=os.environ | {"PYTHONPATH": str(checkout)}, text=True, **pipes)


def turn(worker: subprocess.Popen[str]) -> float:
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def measured(module: Path, results: Path, baseline: Path | None) -> list[float]:
    """The tuned time over the untuned, and over the baseline's."""
    sides = [(_ROOT, module, results), (_ROOT, module), *[(baseline, module)] * bool(baseline)]
    turns = []
    for _ in range(_PROCESSES):
        with contextlib.ExitStack() as stack:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers = [stack.enter_context(start(checkout, _WORKER, *words, **pipes)) for checkout, *words in sides]
            list(map(turn, workers))  # all have then compiled
            for number in range(_TURNS):
                step = -1 if number % 2 else 1
                turns.append(list(map(turn, workers[::step]))[::step])
    return [statistics.median(times[0] / times[side] for times in turns) for side in range(1, len(sides))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("modules", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--baseline", type=Path, help="a checkout whose defaults are also timed")
    options = parser.parse_args()
    if options.seconds:
        tuning = start(_ROOT, _TUNE, *options.modules, f"--seconds={options.seconds}", "-o", options.results)
        if tuning.wait():
            sys.exit(tuning.returncode)
    print(f"{'tuned over':40}{'untuned':>9}{'baseline' if options.baseline else '':>9}")
    rows = []
    for module in options.modules:
        rows.append(measured(module, options.results, options.baseline))
        print(f"{module.stem:40}" + "".join(f"{x:9.2f}" for x in rows[-1]), flush=True)
    for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", max)):
        print(f"{name:40}" + "".join(f"{summary(column):9.3f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
