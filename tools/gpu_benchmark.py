"""Times one module on a GPU, with hlo_tools and with XLA:GPU, and prints the figures as JSON for `check_gpu.py`."""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gpu_timing import EventTimer, Tracer, busy_seconds

import hlo_tools
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.runtime.device_buffer import DeviceBuffer

_MOST_RUNS = 24  # between two events; JAX waits for the device once 32 are in flight
_BATCH_SECONDS = 0.01
_BATCHES = 7
_LONG_SECONDS = 0.1  # a longer run is timed only once, and not traced
_WARM_UP_RUNS = 4  # both sides build their CUDA graphs in the first few
_TRACED_RUNS = 5
_LISTED_KERNELS = 12


class Side(NamedTuple):
    """A compiled module."""

    results: list[Array]
    place: Callable[[], Any]  # puts the arguments on the device
    start: Callable[[Any], object]  # starts a run on such arguments, and does not wait


def arguments_for(module: Module) -> list[Array]:
    """Matrices are centred and scaled like trained weights. Vectors are positive, as variances are."""
    rng, arrays = np.random.default_rng(0), []
    for leaf in (leaf for parameter in module.entry.parameters for leaf in parameter.shape.arrays()):
        if _is_exact(leaf.type.dtype):
            values: Array = rng.integers(0, 2, leaf.dims)
        elif leaf.rank < 2:
            values = rng.uniform(0.1, 1, leaf.dims)
        else:
            values = rng.uniform(-1, 1, leaf.dims) / max(1, int(np.prod(leaf.dims[:-1]))) ** 0.5
        arrays.append(np.asarray(values).astype(leaf.type.dtype))
    return arrays


def _is_exact(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("bool", "int", "uint"))


def ours(text: str, args: list[Array]) -> Side:
    executable: Any = hlo_tools.compile(hlo_tools.parse(text), platform="cuda")
    executor = executable.device_executor
    donated = {number for number in executor.program.donations if number is not None}
    return Side(
        executable.run(args),
        lambda: [DeviceBuffer.holding(executor.memory, x) for x in args],
        lambda buffers: executor.enqueue(buffers, donated=donated),
    )


def xla(text: str, args: list[Array]) -> Side:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # other processes share the device
    from hlo_tools.platforms.xla.platform import XlaExecutable

    executable = XlaExecutable("gpu", hlo_tools.parse(text), Options())
    loaded = executable.loaded
    return Side(executable.run(args), lambda: loaded.put([args]), loaded.launch)


def relative_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The worst of the results, each taken whole, so that a sum in another order passes and a wrong kernel fails."""
    worst = 0.0
    for got, want in zip(actual, expected, strict=True):
        exact = _is_exact(want.dtype)
        got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want))
        finite = np.isfinite(want)
        if (np.isfinite(got) != finite).any() or (exact and (got != want).any()):
            return float("inf")
        worst = max(worst, float(np.linalg.norm((got - want)[finite]) / (np.linalg.norm(want[finite]) + 1e-12)))
    return worst


class _Runs:
    """Batches of back-to-back runs of one side."""

    def __init__(self, side: Side, donates: bool, timer: EventTimer) -> None:
        self._side, self._donates, self._timer = side, donates, timer
        self._placed = side.place()
        once = timer.seconds(self.batch(1))
        self._long_run = once if once > _LONG_SECONDS else None
        if not self._long_run:
            self.batch(_WARM_UP_RUNS)()
            once = timer.seconds(self.batch(1))
        self.count = min(max(round(_BATCH_SECONDS / max(once, 1e-9)), 1), _MOST_RUNS)

    def batch(self, count: int) -> Callable[[], None]:
        placed = [self._side.place() if self._donates else self._placed for _ in range(count)]

        def enqueue() -> None:
            for args in placed:
                self._side.start(args)

        return enqueue

    def seconds(self) -> float:
        return self._long_run or self._timer.seconds(self.batch(self.count)) / self.count

    def traced(self, tracer: Tracer) -> dict[str, Any]:
        """For one run: how long the device was busy, and with which kernels."""
        if self._long_run:
            return {}
        count = min(self.count, _TRACED_RUNS)
        enqueue = self.batch(count)
        self._timer.wait()
        activities = tracer.trace(lambda: (enqueue(), self._timer.wait()))  # type: ignore[func-returns-value]
        nanoseconds: Counter[str] = Counter()
        for activity in activities:
            nanoseconds[activity.name] += activity.end_ns - activity.start_ns
        kernels = {name: total / count / 1e9 for name, total in nanoseconds.most_common(_LISTED_KERNELS)}
        return {"busy": busy_seconds(activities) / count, "launches": len(activities) / count, "kernels": kernels}


@contextmanager
def _holding(lock: Path, mode: int) -> Iterator[None]:
    with lock.open("a") as file:
        fcntl.flock(file, mode)
        yield


def _compiled(text: str, args: list[Array], figures: dict[str, Any]) -> dict[str, Side]:
    sides = {}
    for name, build in (("ours", ours), ("xla", xla)):
        try:
            sides[name] = build(text, args)
        except hlo_tools.HloError as error:
            figures[name] = {"failure": error.message}
    return sides


def measure(text: str, lock: Path) -> dict[str, Any]:
    """Many processes may compile at once, but each has the device to itself while it times."""
    args, figures = arguments_for(hlo_tools.parse(text)), dict[str, Any]()
    expected = hlo_tools.compile(hlo_tools.parse(text), platform="cpu").run(args)
    with _holding(lock, fcntl.LOCK_SH):
        sides = _compiled(text, args, figures)
    figures |= {name: {"error": relative_error(side.results, expected)} for name, side in sides.items()}
    if not sides:
        return figures
    with _holding(lock, fcntl.LOCK_EX):
        timer, donates = EventTimer(), "input_output_alias" in text or "buffer_donor" in text
        runs = {name: _Runs(side, donates, timer) for name, side in sides.items()}
        batches = [{name: own.seconds() for name, own in runs.items()} for _ in range(_BATCHES)]
        for name in sides:
            figures[name]["seconds"] = statistics.median(batch[name] for batch in batches)
        try:
            tracer = Tracer()
            for name, own in runs.items():
                figures[name] |= own.traced(tracer)
        except OSError:  # no CUPTI here, or no permission to use it
            pass
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path)
    parser.add_argument("--lock", type=Path, required=True, help="a file that the processes that share the GPU lock")
    options = parser.parse_args()
    print(json.dumps(measure(options.module.read_text(), options.lock)), flush=True)


if __name__ == "__main__":
    main()
