"""Holding a transformed module against the original, on the interpreter and with awkward arguments."""

from __future__ import annotations

import numpy as np

import hlo_tools
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import PRED, Array
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer
from hlo_tools.passes.expand.dynamic.boundary import pad_arguments, trim_results
from hlo_tools.passes.registry import Pass
from hlo_tools.runtime.feeds import Feeds

SPECIAL_FLOATS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 1e-40, 3e38]


def argument(shape: ArrayShape, rng: np.random.Generator, awkward: bool) -> Array:
    """Floats are multiples of 1/8, so that short sums are exact in any order."""
    dims = [int(rng.integers(0, n + 1)) if shape.is_dynamic(d) else n for d, n in enumerate(shape.dims)]
    type = shape.type

    def draw() -> Array:
        if type.is_inexact:
            plain, special = rng.integers(1, 33, dims) / 8 * rng.choice([-1, 1], dims), rng.choice(SPECIAL_FLOATS, dims)
        else:
            limits = np.array(type.limits, np.int64 if type.is_signed else np.uint64)
            plain = rng.integers(-3 * type.is_signed, 2 if type is PRED else 7, dims).astype(limits.dtype)
            special = rng.choice(limits, dims)
        return np.where(rng.random(dims) < 0.3 * awkward, special, plain)

    values = np.stack([draw(), draw()], -1).view(np.complex128)[..., 0] if type.is_complex else draw()
    return Literal.of(type, values).array()


def assert_same_results(before: Module, after: Module, *, tolerance: float = 0, seeds: int = 8) -> None:
    """With no tolerance the values must be equal, signs of zero included. With one, the arguments are ordinary."""
    parameters = [leaf for shape in before.entry.signature.parameters for leaf in shape.arrays()]
    original, transformed = (hlo_tools.compile(module, "interpreter") for module in (before, after))
    signatures = [
        [x.without_layout() for x in (*m.entry.signature.parameters, m.entry.root.shape)] for m in (before, after)
    ]
    devices = Devices.of(before, Options())
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        awkward = not tolerance and seed % 2 == 1
        args = devices.stacked([[argument(x, rng, awkward) for x in parameters] for _ in range(devices.grid.size)])
        if signatures[0] == signatures[1] or after.partitioning:
            results = devices.run(transformed, args, Feeds())
        else:
            results = trim_results(before.entry.root.shape.arrays(), transformed.run(pad_arguments(parameters, args)))
        for number, (actual, expected) in enumerate(zip(results, devices.run(original, args, Feeds()), strict=True)):
            _assert_same(actual, expected, tolerance, f"result {number} with seed {seed}")


def _assert_same(actual: Array, expected: Array, tolerance: float, what: str) -> None:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    actual, expected = (Literal.from_array(x).values() for x in (actual, expected))
    if tolerance:
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=what)
        return
    np.testing.assert_array_equal(actual, expected, err_msg=what)
    if expected.dtype.kind == "f":
        np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (actual, expected)), err_msg=what)


class Fired(Observer):
    def __init__(self) -> None:
        self.names: set[str] = set()

    def before_rewrite(self, rule: str, instr: Instruction) -> bool:
        self.names.add(rule)
        return True

    def after_pass(self, pass_: Pass, module: Module, changed: bool) -> None:
        if changed:
            self.names.add(pass_.name)
