"""Vectors of complex numbers, with real and imaginary parts interleaved as they are in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from hlo_tools.backend.emit.kernel import PhaseBuilder
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import Function, Type, Value
from hlo_tools.backend.target import Target
from hlo_tools.ir.sizes import power_below


class ComplexVector(NamedTuple):
    """The type that a routine is compiled for. No bit of a result depends on the number of lanes."""

    real: Type
    lanes: int

    @staticmethod
    def widest(target: Target, real: Type, count: int) -> ComplexVector:
        """For runs of at least `count` numbers."""
        return ComplexVector(real, min(target.lanes(real.bits // 4), power_below(count)))

    @property
    def itemsize(self) -> int:
        return self.real.bits // 4

    @property
    def nbytes(self) -> int:
        return self.lanes * self.itemsize

    @property
    def type(self) -> Type:
        return self.real.vector(2 * self.lanes)

    def repeated(self, b: LoopBuilder, first: float, second: float) -> Value:
        return b.constant(self.type, (first, second) * self.lanes)

    def broadcast(self, b: LoopBuilder, pointer: Value) -> Value:
        """One number of a table, in every lane."""
        pair = b.load(pointer, self.real.vector(2))
        return b.shuffle(pair, pair, (0, 1) * self.lanes) if self.lanes > 1 else pair


def swapped(b: LoopBuilder, x: Value) -> Value:
    """With real and imaginary parts exchanged."""
    return b.shuffle(x, x, (n ^ 1 for n in range(x.lanes)))


def product(b: LoopBuilder, x: Value, y: Value) -> Value:
    real, imaginary = (b.shuffle(y, y, (n & -2 | part for n in range(y.lanes))) for part in (0, 1))
    return b.fma(x, real, swapped(b, x) * (imaginary * b.constant(y.type, (-1, 1) * (y.lanes // 2))))


@contextmanager
def covering_loop(b: LoopBuilder, start: Value | int, stop: Value, step: int) -> Iterator[Value]:
    """The starts of whole vectors that cover a range of at least one.

    The last may overlap the one before it, so no routine works in place.
    """
    with b.loop(start, stop, step) as position:
        yield b.op("smin", position, stop - step) if step > 1 else position


def strided(b: LoopBuilder, pointer: Value, stride: Value, count: int) -> list[Value]:
    """Each address is made from the one before, which takes one register for all the distances."""
    pointers = [pointer]
    while len(pointers) < count:
        pointers.append(b.offset(pointers[-1], stride))
    return pointers


def routine(
    b: PhaseBuilder, build: Callable[..., Function], vector: ComplexVector, *variant: Any
) -> Callable[..., None]:
    """A function that emits a call of what `build(target, vector, *variant)` gives."""
    name = ".".join(map(str, ("fft", build.__name__, vector.type, *variant)))
    b.kernel.add_routine(name, partial(build, b.target, vector, *variant))

    def call(*arguments: Value | int) -> None:
        b.call(name, *map(b.index, arguments))

    return call
