"""Checks the cuda platform on a real GPU, with no network, and writes one report.

It runs the corpora and every elementwise operation, and then times the benchmarks beside XLA:GPU, if JAX has a GPU. The
report is rewritten after each result, so a run that is cut short loses nothing. It exits with 1 if a check fails.

It needs the `cuda` extra and the corpora, and stops within 8 minutes. By both clocks of `gpu_timing`, a memory-bound
module may take 1.1 times XLA's time, and one with a bf16 dot 1.5 times. A module is memory-bound if it has no loop or
sort, and does fewer than 10 operations for each byte of its arguments and results.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

TOOLS = Path(__file__).resolve().parent
sys.path.insert(0, str(TOOLS.parent))  # a machine with no network may have only a copy of the repository

import hlo_tools  # noqa: E402
from hlo_tools.analysis.cost import Costs  # noqa: E402
from hlo_tools.ir import ops  # noqa: E402
from hlo_tools.ir.types import BF16  # noqa: E402

_CORPORA = ("programs", "reports", "gpu", "sharded", "ops", "xla")
_CORPUS_SHARE, _ELEMENTWISE_SHARE = 0.35, 0.15  # of the time
_GRACE_SECONDS = 10  # for a script that keeps to a time limit by itself
_CASES_PER_CORE_SECOND = 2  # a low estimate, from which the sample's size follows
_LIMITS = {"memory-bound": 1.1, "bf16 dot": 1.5}  # times XLA:GPU's time
# The limits hold for both. The first includes the gaps between kernels, which would hide a slow one.
_CLOCKS = {"seconds": "between events", "busy": "in kernels"}
_MACHINE_BALANCE = 10  # operations for each byte; the scalar units of a recent GPU do at least this many
_PACKAGES = ("llvmlite", "cuda-bindings", "jax", "numpy")
_TICK_SECONDS = 0.01


class Report:
    """Sections of lines, which are printed and saved as they come."""

    def __init__(self, path: Path) -> None:
        self.path, self.passed = path, True
        self._sections: dict[str, list[str]] = {}
        self._lock = threading.Lock()

    def add(self, section: str, line: str, *, passed: bool = True, show: bool = True) -> None:
        with self._lock:
            self.passed &= passed
            self._sections.setdefault(section, []).append(line)
            text = "\n".join(f"== {title}\n" + "\n".join(lines) + "\n" for title, lines in self._sections.items())
            draft = self.path.with_name(self.path.name + ".new")
            draft.write_text(text)
            draft.replace(self.path)
            if show:
                print(line, flush=True)


class Outcome(NamedTuple):
    status: int | None  # None if the time ran out
    output: str
    errors: str

    @property
    def reason(self) -> str:
        last = (self.errors.strip().splitlines() or ["no message"])[-1]
        return "out of time" if self.status is None else f"status {self.status}: {last}"


def run_script(arguments: Sequence[object], deadline: float) -> Outcome:
    """In a process of its own, since a fault on the device leaves CUDA unusable. Its children end with it."""
    if deadline - time.monotonic() < _TICK_SECONDS:
        return Outcome(None, "", "")
    path = os.pathsep.join([str(TOOLS.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "HLO_TOOLS_CACHE": "off", "OPENBLAS_NUM_THREADS": "1"}
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(
        command, stdout=pipe, stderr=pipe, text=True, env=environment, start_new_session=True
    ) as child:
        try:
            output, errors = child.communicate(timeout=deadline - time.monotonic())
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            os.killpg(child.pid, signal.SIGKILL)
            if isinstance(error, KeyboardInterrupt):
                raise
            return Outcome(None, *child.communicate())
    return Outcome(child.returncode, output, errors)


def describe_machine(report: Report) -> None:
    """It raises if there is no GPU."""
    from cuda.bindings import driver

    from hlo_tools.runtime.cuda.gpu import gpu_architecture

    major, minor = gpu_architecture()
    name = driver.cuDeviceGetName(256, driver.cuDeviceGet(0)[1])[1].partition(b"\0")[0].decode(errors="replace")
    version = driver.cuDriverGetVersion()[1]
    report.add("Machine", f"{name}, sm_{major}{minor}, driver for CUDA {version // 1000}.{version % 1000 // 10}")
    report.add("Machine", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES) + f"; {os.cpu_count()} cores")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def check_corpora(report: Report, shared: Path, jobs: int, every: int | None, deadline: float) -> None:
    folders = [shared / "corpus" / name for name in _CORPORA]
    if not every:
        cases = sum(len(list(folder.glob("*.npz"))) for folder in folders)
        affordable = (deadline - time.monotonic()) * jobs * _CASES_PER_CORE_SECOND
        every = int(cases // max(affordable, 1)) + 1 | 1  # odd, since the forms of one program lie side by side
    flags = ["--platform=cuda", f"--jobs={jobs}", f"--every={every}"]
    outcome = run_script([shared / "tools" / "check.py", "run", *folders, *flags], deadline)
    section = "Corpora" if every == 1 else f"Corpora, one case in {every}"
    for line in outcome.output.splitlines():
        report.add(section, line)
    if outcome.status != 0:
        report.add(section, f"FAILS ({outcome.reason})", passed=False)


def check_elementwise(report: Report, jobs: int, seconds: float) -> None:
    """As with the corpora, a machine with few cores takes a sample, which is no failure."""
    arguments = [TOOLS / "check_elementwise.py", f"--jobs={jobs}", f"--seconds={seconds}"]
    outcome = run_script(arguments, time.monotonic() + seconds + _GRACE_SECONDS)
    for line in outcome.output.splitlines():
        report.add("Elementwise operations", line)
    if not re.search(r"^[1-9]\d* results checked, 0 failures", outcome.output, re.MULTILINE):
        report.add("Elementwise operations", f"FAILS ({outcome.reason})", passed=False)


def kind_of(module: hlo_tools.Module) -> str:
    """Which limit applies. A module is memory-bound if it does little with each byte of its arguments and results."""
    instructions = list(module.instructions())
    if any(isinstance(x.op, ops.Dot) and x.operands[0].array.type is BF16 for x in instructions):
        return "bf16 dot"
    if any(isinstance(x.op, ops.While | ops.Sort | ops.TopK) for x in instructions):
        return "other"
    parameters, result = module.entry.signature
    moved = sum(leaf.nbytes for shape in (*parameters, result) for leaf in shape.arrays())
    costs = Costs()
    total = costs.total(module.entry)
    # The cost model counts each window of a cumulative sum in full, which no scan does.
    windows = sum(costs.of(x).flops for x in instructions if isinstance(x.op, ops.ReduceWindow))
    return "memory-bound" if total.flops + total.transcendentals - windows < _MACHINE_BALANCE * moved else "other"


def faults_of(text: str, kind: str, figures: dict[str, Any]) -> list[str]:
    own = figures["ours"]
    if "failure" in own:
        return [own["failure"]]
    faults = []
    if own["error"] > (5e-2 if "f16[" in text else 2e-3):
        faults.append("the results are not those of cpu")
    for key, clock in _CLOCKS.items():
        if (_ratio(figures, key) or 0) > _LIMITS.get(kind, float("inf")):
            faults.append(f"above {_LIMITS[kind]} {clock}")
    return faults


def _ratio(figures: dict[str, Any], key: str) -> float | None:
    own, peer = (figures[side].get(key) for side in ("ours", "xla"))
    return own / peer if own and peer else None


def _side_by_side(figures: dict[str, Any], key: str) -> str:
    times, ratio = (figures[side].get(key) for side in ("ours", "xla")), _ratio(figures, key)
    return " ".join(
        [*(f"{x * 1e6:10.1f}" if x else f"{'-':>10}" for x in times), f"{ratio:6.2f}" if ratio else "     -"]
    )


class Benchmarks:
    _SECTION = "Benchmarks: microseconds a run, first between CUDA events and then in kernels alone"

    def __init__(self, report: Report, deadline: float, lock: Path) -> None:
        self._report, self._deadline, self._lock = report, deadline, lock
        self._ratios: dict[tuple[str, str], dict[str, float]] = {}
        columns = f"{'ours':>10} {'XLA':>10} {'ratio':>6}"
        report.add(self._SECTION, f"{'module':47} {'kind':12} {columns} {columns} {'error':>8}")

    def measure(self, path: Path) -> None:
        name, text = path.stem, path.read_text()
        outcome = run_script([TOOLS / "gpu_benchmark.py", path, f"--lock={self._lock}"], self._deadline)
        if not (printed := re.search(r"^\{.*\}$", outcome.output, re.MULTILINE)):
            self._report.add(self._SECTION, f"{name:47} FAILS ({outcome.reason})", passed=False)
            return
        figures, kind = json.loads(printed[0]), kind_of(hlo_tools.parse(text))
        own, faults = figures["ours"], faults_of(text, kind, figures)
        times = " ".join(_side_by_side(figures, key) for key in _CLOCKS)
        line = f"{name:47} {kind:12} {times} {own.get('error', float('nan')):8.0e}"
        self._report.add(self._SECTION, line + "".join(f"  FAILS ({x})" for x in faults), passed=not faults)
        for key, clock in _CLOCKS.items():
            if ratio := _ratio(figures, key):
                for group in (kind, "all"):
                    self._ratios.setdefault((group, clock), {})[name] = ratio
        for side, found in figures.items():
            self._list_kernels(f"{name}, {side}", found)

    def _list_kernels(self, title: str, figures: dict[str, Any]) -> None:
        if "failure" in figures:
            self._report.add("Kernels", f"{title}: {figures['failure']}", show=False)
        if "kernels" in figures:
            lines = "".join(f"\n  {x * 1e6:10.1f}  {name[:100]}" for name, x in figures["kernels"].items())
            head = f"{title}: {figures['launches']:g} launches, error {figures['error']:.0e}"
            self._report.add("Kernels", head + lines, show=False)

    def summarize(self) -> None:
        if not self._ratios:
            self._report.add("Summary", "XLA:GPU ran no module, so no limit was checked")
        for (kind, clock), ratios in sorted(self._ratios.items()):
            mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
            figures = f"{len(ratios)} modules, geometric mean {mean:.2f}, worst {ratios[worst]:.2f} ({worst})"
            self._report.add("Summary", f"{kind}, {clock}: {figures}")


def time_benchmarks(report: Report, modules: Sequence[Path], jobs: int, deadline: float) -> None:
    """The small modules go first, since XLA may take a minute to tune a large one."""
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(jobs) as pool:
        benchmarks = Benchmarks(report, deadline, Path(lock.name))
        list(pool.map(benchmarks.measure, sorted(modules, key=lambda path: path.stat().st_size)))
    benchmarks.summarize()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=TOOLS.parents[1] / "shared", help="has corpus, bench and tools")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--minutes", type=float, default=7.5, help="after which whatever still runs is stopped")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--every", type=int, help="take every Nth case; by default, as many as there is time for")
    parser.add_argument("--only", default="", help="a regular expression that a benchmark's name must contain")
    parser.add_argument("--skip", action="append", choices=("corpora", "elementwise", "benchmarks"), default=[])
    options = parser.parse_args()
    if not (options.shared / "bench").is_dir():
        parser.error(f"{options.shared} has no folder bench; say where it is with --shared")
    return options


def main() -> int:
    options, start = _options(), time.monotonic()
    report, seconds = Report(options.report), 60 * options.minutes
    try:
        describe_machine(report)
    except (hlo_tools.HloError, ImportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if "corpora" not in options.skip:
        check_corpora(report, options.shared, options.jobs, options.every, start + _CORPUS_SHARE * seconds)
    if "elementwise" not in options.skip:
        check_elementwise(report, options.jobs, _ELEMENTWISE_SHARE * seconds)
    if "benchmarks" not in options.skip:
        modules = [x for x in (options.shared / "bench").rglob("*.hlo") if re.search(options.only, x.name)]
        time_benchmarks(report, modules, options.jobs, start + seconds)
    report.add("Summary", f"{'passed' if report.passed else 'FAILED'} in {time.monotonic() - start:.0f} s")
    return int(not report.passed)


if __name__ == "__main__":
    sys.exit(main())
