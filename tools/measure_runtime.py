"""For the cpu platform: what the disk cache saves, what a second core gives, and whether calls leak memory.

Each figure comes from new processes. The exit status is 1 if one is past its limit. It needs Linux, which can confine a
process to some cores and tell its resident memory.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.measuring.benchmark import Workload, samples
from hlo_tools.options import Options

_TESTDATA = Path(__file__).parents[1] / "testdata"
_WARM_UP = "HloModule warm_up\nENTRY main {\n p = f32[4] parameter(0)\n ROOT sum = f32[4] add(p, p)\n}"
_DOT = """HloModule dot
ENTRY main {
  x = f32[N,N] parameter(0)
  y = f32[N,N] parameter(1)
  ROOT product = f32[N,N] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
_CALLS = 10_000


def in_new_process(function: Callable[..., float], *args: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def compile_seconds(path: str, cache: str) -> float:
    os.environ["HLO_TOOLS_CACHE"] = cache
    hlo_tools.compile(hlo_tools.parse(_WARM_UP))  # loading the compiler is no part of compiling
    module = hlo_tools.load(path)
    start = time.perf_counter()
    hlo_tools.compile(module)
    return time.perf_counter() - start


def dot_seconds(size: int, cores: list[int]) -> float:
    os.sched_setaffinity(0, cores)
    module = hlo_tools.parse(_DOT.replace("[N,N]", f"[{size},{size}]"))
    timer = Workload(module, FakeData(module).arguments(), Options()).timer(hlo_tools.compile(module))
    return statistics.median(samples(timer, 0.5))


def resident_growth(path: str) -> float:
    """In bytes, over `_CALLS` calls that follow some to settle the allocators."""
    module = hlo_tools.load(path)
    executable, arguments, resident = hlo_tools.compile(module), FakeData(module).arguments(), []
    for calls in (_CALLS // 10, _CALLS):
        for _ in range(calls):
            executable.run(arguments)
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    return resident[1] - resident[0]


def cache_ratio(path: str, rounds: int) -> float:
    pairs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append([in_new_process(compile_seconds, path, cache) for _ in range(2)])
    first, second = min(x[0] for x in pairs), min(x[1] for x in pairs)
    print(f"cache: {Path(path).name} compiles in {first:.3f} s, then in {second:.3f} s: {second / first:.2f} times")
    return second / first


def speedup(size: int, rounds: int) -> float:
    cores = sorted(os.sched_getaffinity(0))
    pairs = [[in_new_process(dot_seconds, size, cores[:count]) for count in (1, 2)] for _ in range(rounds)]
    one, two = min(x[0] for x in pairs), min(x[1] for x in pairs)
    rates = f"{2 * size**3 / one / 1e9:.0f} GFLOP/s on one core and {2 * size**3 / two / 1e9:.0f} on two"
    print(f"threads: a dot of size {size} reaches {rates}: {one / two:.2f} times")
    return one / two


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[str(_TESTDATA / "convnet_step.hlo")], help="for the cache")
    parser.add_argument("--called", default=str(_TESTDATA / "transformer_block.hlo"), help="the module for leaks")
    parser.add_argument("--dot-sizes", type=int, nargs="+", default=[1024, 2048])
    parser.add_argument("--rounds", type=int, default=3, help="the best counts")
    parser.add_argument("--max-cache-ratio", type=float, default=0.5)
    parser.add_argument("--min-speedup", type=float, default=1.7)
    parser.add_argument("--max-growth", type=int, default=16 * _CALLS, help="bytes; malloc gives no less than 16")
    flags = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("two cores are needed")
    met = [cache_ratio(path, flags.rounds) <= flags.max_cache_ratio for path in flags.models]
    met += [speedup(size, flags.rounds) >= flags.min_speedup for size in flags.dot_sizes]
    growth = in_new_process(resident_growth, flags.called)
    print(f"leaks: {_CALLS:,} calls of {Path(flags.called).name} add {growth:,} bytes of resident memory")
    return int(not all(met) or growth >= flags.max_growth)


if __name__ == "__main__":
    sys.exit(main())
