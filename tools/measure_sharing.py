"""How much two processes that share the cores slow each other down, on the cpu platform and on XLA.

Each module runs in one process, and then in two at once. A fair share makes a call take twice as long. The exit status
is 1 if ours takes longer than the limit.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.measuring.benchmark import Workload
from hlo_tools.options import Options

_MODULES = [str(Path(__file__).parents[1] / "testdata" / f"{x}.hlo") for x in ("transformer_block", "convnet_step")]


def serve(parent: Connection, platform: str) -> None:
    """Compile each path that comes. For each number, run for so many seconds, and answer with the mean of a call."""
    while request := parent.recv():
        if isinstance(request, str):
            module = hlo_tools.load(request)
            timer = Workload(module, FakeData(module).arguments(), Options()).timer(hlo_tools.compile(module, platform))
            parent.send(timer())
            continue
        times, end = [], time.perf_counter() + request
        while time.perf_counter() < end:
            times.append(timer())
        parent.send(statistics.mean(times))


def ask(workers: list[Connection], request: str | float) -> float:
    for worker in workers:
        worker.send(request)
    return statistics.mean([float(worker.recv()) for worker in workers])


def slowdowns(platform: str, paths: list[str], processes: int, seconds: float, rounds: int) -> list[float]:
    context, workers, ratios = multiprocessing.get_context("spawn"), [], []
    for _ in range(processes):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, platform), daemon=True).start()
        workers.append(ours)
    for path in paths:
        ask(workers, path)
        pairs = [(ask(workers[:1], seconds), ask(workers, seconds)) for _ in range(rounds)]
        alone, shared = (statistics.median(times) for times in zip(*pairs, strict=True))
        ratios.append(shared / alone)
        times = f"{alone * 1e3:.3f} ms alone, {shared * 1e3:.3f} ms in each of {processes}"
        print(f"{platform}: {Path(path).name} takes {times}: {ratios[-1]:.2f} times", flush=True)
    for worker in workers:
        worker.send(None)
    return ratios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=_MODULES)
    parser.add_argument("--platforms", nargs="+", default=["cpu", "xla"])
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each timing")
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    parser.add_argument("--max-slowdown", type=float, default=1.25, help="over that of a fair share")
    flags = parser.parse_args()
    found = {x: slowdowns(x, flags.modules, flags.processes, flags.seconds, flags.rounds) for x in flags.platforms}
    return int(max(found.get("cpu", [0])) > flags.max_slowdown * flags.processes)


if __name__ == "__main__":
    sys.exit(main())
