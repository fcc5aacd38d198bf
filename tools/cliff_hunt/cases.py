"""One program at one size: its files in the work folder, and its run on both sides."""

from __future__ import annotations

import pickle
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

import hlo_tools
from tools.cliff_hunt.programs import SIZES, Program

_FLOAT_TOLERANCE = 2e-3
_LEAST_CALLS = 3
_SETTLING_SECONDS = 0.002  # for the other side's threads to stop spinning


class Disagreement(Exception):
    pass


@dataclass(frozen=True)
class Case:
    program: Program
    size: str
    folder: Path

    @property
    def name(self) -> str:
        return f"{self.program.name}.{self.size}"

    def path(self, suffix: str) -> Path:
        return self.folder / f"{self.name}.{suffix}"

    def prepare(self) -> None:
        """Keep the module, its arguments and XLA's executable, and leave ours in the disk cache."""
        if not self.path("xla").exists():
            function, *arguments = self.program.instance(SIZES[self.size])
            with jax.enable_x64(self.program.variant == "f64"):
                lowered = jax.jit(lambda *args: jax.tree.leaves(function(*args)), keep_unused=True).lower(*arguments)
            self.path("hlo").write_text(hlo_tools.parse(lowered.as_text()).to_text())
            np.savez(self.path("npz"), *arguments)
            self.path("xla").write_bytes(pickle.dumps(serialize_executable.serialize(lowered.compile())))
        hlo_tools.compile(hlo_tools.load(self.path("hlo")))

    def measure(self, seconds: float) -> tuple[float, float]:
        """Our time for a call, and XLA's. Both read the same memory."""
        _load_lapack()
        with jax.enable_x64(self.program.variant == "f64"):
            return self._measure(seconds)

    def _measure(self, seconds: float) -> tuple[float, float]:
        with np.load(self.path("npz")) as saved:  # the file does not name a type that NumPy lacks
            on_device = [jnp.array(x.view(jnp.bfloat16) if x.dtype.kind == "V" else x) for x in saved.values()]
        arguments = list(map(np.asarray, on_device))
        ours = hlo_tools.compile(hlo_tools.load(self.path("hlo")))
        theirs = serialize_executable.deserialize_and_load(*pickle.loads(self.path("xla").read_bytes()))
        calls = (lambda: ours.run(arguments), lambda: jax.block_until_ready(theirs(*on_device)))
        check_agreement(calls[0](), list(map(np.asarray, calls[1]())), self.program.tolerance)
        return _median_time(calls[0], seconds), _median_time(calls[1], seconds)


@cache
def _load_lapack() -> None:
    """jaxlib looks LAPACK up as it lowers a call, which a stored executable has behind it."""
    jax.jit(jnp.linalg.cholesky).lower(np.eye(2, dtype=np.float32))


def _median_time(call: Callable[[], object], seconds: float) -> float:
    time.sleep(_SETTLING_SECONDS)
    times: list[float] = []
    while len(times) < _LEAST_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def check_agreement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], tolerance: float | None) -> None:
    """The error is taken over a whole result, so that rounding in another order passes and a wrong kernel does not."""
    for i, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            raise Disagreement(f"result {i} has another type")
        if np.array_equal(got, want):
            continue
        bound = tolerance or (0 if want.dtype.kind in "biu" else _FLOAT_TOLERANCE)
        got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64).ravel() for x in (got, want))
        finite = np.isfinite(want)
        if not np.array_equal(got[~finite], want[~finite]):  # a NaN in a result fails too: it would compare nothing
            raise Disagreement(f"result {i} has a NaN, or other infinities")
        error, norm = (np.sqrt(np.sum(np.abs(x) ** 2)) for x in (got[finite] - want[finite], want[finite]))
        if not error <= bound * norm:
            raise Disagreement(f"result {i} differs by {error:.2g} in a norm of {norm:.2g}")
