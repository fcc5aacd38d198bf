"""Show that reading text is linear: ten times the input may cost at most 13 times the time and memory.

    python tools/measure_reading.py [CASE...]

Each size is parsed, verified and printed in a process of its own. Time is CPU time, the best of five
rounds; memory is the growth of the peak resident set. Exits with 1 if a ratio is over the bound.
"""

import gc
import multiprocessing
import resource
import sys
import time

import hlo_tools

BOUND = 13


def chain(size: int) -> str:
    lines = (f"  x{n + 1} = f32[8]{{0}} add(x{n}, x0)\n" for n in range(size))
    return f"HloModule chain\nENTRY main {{\n  x0 = f32[8]{{0}} parameter(0)\n{''.join(lines)}}}\n"


def computations(size: int) -> str:
    callees = (f"f{n} {{\n  p = f32[] parameter(0)\n  ROOT r = f32[] negate(p)\n}}\n" for n in range(size))
    calls = (f"  x{n + 1} = f32[] call(x{n}), to_apply=f{n}\n" for n in range(size))
    return f"HloModule calls\n{''.join(callees)}ENTRY main {{\n  x0 = f32[] parameter(0)\n{''.join(calls)}}}\n"


def constant(size: int) -> str:
    elements = ", ".join(f"{n / 7:.6g}" for n in range(size))
    return f"HloModule constant\nENTRY main {{\n  c = f32[{size}]{{0}} constant({{{elements}}})\n}}\n"


def log(size: int) -> str:
    return "".join(f"I0105 10:00:00.{n:06} 12 a.cc:3] {line}\n" for n, line in enumerate(chain(size).splitlines()))


CASES = {
    "chain": (chain, 20_000),
    "computations": (computations, 3_000),
    "constant": (constant, 200_000),
    "log": (log, 10_000),
}


def round_trip(text: str) -> float:
    gc.collect()
    start = time.process_time()
    module = hlo_tools.parse(text)
    hlo_tools.verify(module)
    module.to_text()
    return time.process_time() - start


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(case: str, size: int) -> tuple[float, float]:
    make = CASES[case][0]
    round_trip(make(10))  # imports and the grammar are paid for once
    before = peak_megabytes()
    text = make(size)
    seconds = round_trip(text)
    return seconds, peak_megabytes() - before


def main() -> int:
    worst = 0.0
    for case in sys.argv[1:] or CASES:
        size = CASES[case][1]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            # The sizes alternate, so that a slow spell of the machine does not fall on one of them alone.
            rounds = [[pool.apply(measure, (case, n)) for n in (size, 10 * size)] for _ in range(5)]
        small, large = map(min, zip(*rounds, strict=True))
        times, memories = (b / a for a, b in zip(small, large, strict=True))
        print(f"{case} of {10 * size:,}: {large[0]:.2f} s ({times:.1f}x), {large[1]:.0f} MB ({memories:.1f}x)")
        worst = max(worst, times, memories)
    return int(worst > BOUND)


if __name__ == "__main__":
    sys.exit(main())
