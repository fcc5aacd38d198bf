"""How a program is declared, and how its gradient, its `vmap`, its types and its sizes follow from that."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tools.cliff_hunt import fields

SIZES = {"small": 1, "large": 10}
_BATCH = 8  # of a small `vmap`, whose members each do an eighth of the work. A large one has ten times as many.
_FLOAT_TYPES = {"f64": np.float64, "bf16": jnp.bfloat16}
_BF16_TOLERANCE = 0.05
_PROGRAMS: list[Program] = []


class Data:
    """Sizes that grow with `scale`, and seeded arguments."""

    def __init__(self, scale: float, seed: int = 0) -> None:
        self._scale, self.rng = scale, np.random.default_rng(seed)

    def size(self, base: int, dimensions: int = 1) -> int:
        """For work that is this size to the power of `dimensions`."""
        return round(base * self._scale ** (1 / dimensions))

    def normal(self, *shape: int, deviation: float = 1.0) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) * np.float32(deviation)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def integers(self, limit: int, *shape: int) -> np.ndarray:
        return self.rng.integers(0, limit, shape, np.int32)

    def key(self) -> np.ndarray:
        return self.rng.integers(0, 2**32, 2, np.uint32)


Instance = tuple[Any, ...]  # a function, and then its arguments
Maker = Callable[[Data], Instance]


@dataclass(frozen=True)
class Program:
    make: Maker
    variant: str  # "", "grad", "vmap", or a key of _FLOAT_TYPES
    tolerance: float | None

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.make.__module__.rpartition(".")[2], self.make.__name__, self.variant)))

    def instance(self, scale: int) -> Instance:
        if self.variant == "vmap":
            functions, *arguments = zip(*(self.make(Data(1 / _BATCH, i)) for i in range(_BATCH * scale)), strict=True)
            return jax.vmap(functions[0]), *map(np.stack, arguments)
        function, *arguments = self.make(Data(scale))
        if self.variant == "grad":
            floats = [i for i, x in enumerate(arguments) if x.dtype.kind == "f"]
            return jax.grad(lambda *args: _loss(function(*args)), floats), *arguments
        if type := _FLOAT_TYPES.get(self.variant):
            arguments = [x.astype(type) if x.dtype.kind == "f" else x for x in arguments]
        return function, *arguments


def _loss(results: Any) -> jax.Array:
    return sum(jnp.sum(jnp.abs(x) ** 2) for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.inexact))


def program(*variants: str, tolerance: float | None = None) -> Callable[[Maker], Maker]:
    """A `tolerance` is for a program that amplifies rounding, or branches on it. It holds for integer results too."""

    def register(make: Maker) -> Maker:
        for variant in ("", *variants):
            _PROGRAMS.append(Program(make, variant, _BF16_TOLERANCE if variant == "bf16" else tolerance))
        return make

    return register


def all_programs() -> Iterator[Program]:
    for field in pkgutil.iter_modules(fields.__path__):
        importlib.import_module(f"{fields.__name__}.{field.name}")
    yield from sorted(_PROGRAMS, key=lambda program: program.name)
