"""Arguments that are likely to show a difference: the solver's, special values, and random ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from hlo_tools.debug.proof.questions import Hint
from hlo_tools.debug.proof.values import Variable
from hlo_tools.interpreter.numbers import convert, element_type, from_bits, make_complex, widest
from hlo_tools.ir import ops
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, TupleShape
from hlo_tools.ir.types import PRED, Array, ElementType

_MAX_LANDMARKS = 64
_SPRINKLED = 4  # special values in an array of ordinary ones; with many, one dot would make every result NaN
_KINDS = ("whole", "sprinkled", "special", "ordinary", "uniform", "bits", "positive")


class TrialArguments:
    """One seeded stream for two modules with one signature."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self._shapes = TupleShape(modules[0].entry.signature.parameters).arrays()
        self._random = np.random.default_rng(0)
        self._landmarks = _landmarks(modules)
        self._longest = max(
            (n for module in modules for x in module.entry for a in x.shape.arrays() for n in a.dims), default=1
        )

    def __iter__(self) -> Iterator[list[Array]]:
        """In turn, all arguments of one kind, and each of its own."""
        for kind in itertools.cycle(_KINDS):
            yield [self._array(shape, kind) for shape in self._shapes]
            yield [self._array(shape, str(self._random.choice(_KINDS))) for shape in self._shapes]

    def following(self, hints: list[Hint]) -> Iterator[list[Array]]:
        """Arguments with the solver's elements. Those that it chose at a cut are tried as any argument's."""
        own = [hint for hint in hints if self._argument(hint) is not None]
        for background in ("hinted", "whole", "ordinary"):
            arguments = [self._array(shape, background) for shape in self._shapes]
            for position, x in enumerate(arguments if background == "hinted" else ()):
                choices = [hint for hint in own if self._argument(hint) == position] or hints
                if choices := [hint for hint in choices if hint.element.dtype == x.dtype]:
                    x[...] = choices[self._random.integers(len(choices))].element
            for hint in own:
                arguments[hint.value.op.position][hint.position] = hint.element
            yield arguments

    def _argument(self, hint: Hint) -> int | None:
        op = hint.value.op
        is_argument = type(op) is Variable and not op.scope and op.position < len(self._shapes)
        return op.position if is_argument and self._shapes[op.position].without_layout() is hint.value.shape else None

    def _array(self, shape: ArrayShape, kind: str) -> Array:
        with np.errstate(all="ignore"):
            return np.array(self._flat(shape.type, shape.size, kind)).reshape(shape.dims)

    def _flat(self, type: ElementType, count: int, kind: str) -> Array:
        random = self._random
        if type.is_complex:
            return make_complex(self._flat(type.real, count, kind), self._flat(type.real, count, kind))
        if kind == "uniform":
            return np.repeat(self._flat(type, 1, "special"), count)
        if type is PRED:
            return random.random(count) < 0.5
        if kind == "bits":
            return from_bits(random.integers(0, 1 << type.bits, count, np.uint64), type)
        if kind == "special":
            return random.choice(self._specials(type), count)
        if kind == "sprinkled":
            flat = self._flat(type, count, "whole").copy()
            places = random.integers(0, max(count, 1), min(_SPRINKLED, count))
            flat[places] = self._flat(type, len(places), "special")
            return flat
        if kind in ("ordinary", "positive") and type.is_float:
            return convert(random.uniform(-2 if kind == "ordinary" else 0, 2, count), type)
        high = self._longest + 2 if kind == "ordinary" else 8
        return convert(random.integers(0 if kind == "positive" else -3, high, count), type)

    def _specials(self, type: ElementType) -> Array:
        """The ends of the type and of its parts, and the modules' own constants and sizes with their neighbours."""
        landmarks = self._random.choice(self._landmarks, 4)
        if type.format is None:
            low, high = type.limits
            near = convert(np.concatenate([landmarks - 1, landmarks, landmarks + 1]), type)
            ends = np.array([low, high, low + 1, high - 1, high // 2 + 1], np.int64 if low else np.uint64)
            return np.concatenate([convert(np.array([0, 1, -1, 2]), type), convert(ends, type), near])
        top, digits = (1 << type.format.exponent_bits) - 2 - type.format.bias, type.format.mantissa_bits
        exponents = [
            top,
            top // 2 + 1,
            1 - type.format.bias,
            1 - type.format.bias - digits,
            -(top // 2) - digits,
            digits + 1,
        ]
        sizes = [*[0, np.inf, np.nan] * 4, 1, 0.5, 2.5, 1 + 2.0**-digits, 0.6 * top, *np.exp2(exponents), *landmarks]
        return convert(np.concatenate([sizes, np.negative(sizes)]), type)


def _landmarks(modules: Sequence[Module]) -> Array:
    found = {3.0}
    for instr in itertools.chain.from_iterable(module.instructions() for module in modules):
        found.update(size for array in instr.shape.arrays() for size in array.dims)
        if isinstance(instr.op, ops.Constant) and instr.op.literal.stored_bytes and instr.array.size <= _MAX_LANDMARKS:
            elements = instr.op.literal.array()
            with np.errstate(all="ignore"):
                found.update(() if element_type(elements).is_complex else widest(elements).ravel().tolist())
    return np.array(sorted(x for x in found if x == x))
