"""Array indices as quasi-affine expressions with known bounds, which simplify as they are built.

An `Index` is an affine combination of atoms. An atom is a loop variable, a floor division by a constant, or, for
gathers and dynamic slices, a value read from an array.

There is no remainder atom: `x % c` is held as `x - c * (x // c)`. Delinearising an offset and linearising it
again, as two reshapes do, then cancels by plain addition.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.reshapes import tight_regroupings


class Var:
    """A loop variable in `range(size)`. `runs` is how often its loop's body runs, over all the loops around it."""

    __slots__ = ("high", "runs", "size", "vars")
    low, length = 0, 1

    def __init__(self, size: int, runs: int = 1) -> None:
        self.size, self.high, self.runs = size, size - 1, runs
        self.vars = frozenset([self])

    def __repr__(self) -> str:
        return f"i{self.size}"


@dataclass(frozen=True, slots=True)
class FloorDiv:
    """`dividend // divisor`, for a positive divisor."""

    dividend: Index
    divisor: int

    @property
    def low(self) -> int:
        return self.dividend.low // self.divisor

    @property
    def high(self) -> int:
        return self.dividend.high // self.divisor

    @property
    def vars(self) -> frozenset[Var]:
        return self.dividend.vars

    @property
    def length(self) -> int:
        return 1 + self.dividend.length


@dataclass(frozen=True, slots=True)
class Lookup:
    """An element of an integer array, clamped to the bounds."""

    instr: Instruction
    point: Point
    low: int
    high: int

    @property
    def vars(self) -> frozenset[Var]:
        return vars_of(self.point)

    @property
    def length(self) -> int:
        return 1 + sum(index.length for index in self.point)


Atom = Var | FloorDiv | Lookup
_NO_VARS: frozenset[Var] = frozenset()


class Index:
    """An affine expression: `constant` plus each atom times its coefficient. Its value is in [`low`, `high`]."""

    __slots__ = ("_hash", "constant", "high", "length", "low", "terms", "vars")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0, bounds: tuple[int, int] | None = None) -> None:
        """`bounds` are for what the caller knows beyond the bounds of each atom."""
        self.terms, self.constant = terms, constant
        low = high = constant
        variables, length = _NO_VARS, 0
        for atom, coefficient in terms.items():
            low += coefficient * (atom.low if coefficient > 0 else atom.high)
            high += coefficient * (atom.high if coefficient > 0 else atom.low)
            variables = variables | atom.vars if variables else atom.vars
            length += atom.length
        if bounds:  # `max` and `min` are slower, and a compilation makes thousands of indices
            low, high = low if low > bounds[0] else bounds[0], high if high < bounds[1] else bounds[1]
        self.low, self.high = low, high
        self.vars: frozenset[Var] = variables
        self.length: int = length  # the number of its atoms, nested ones included
        self._hash = hash((frozenset(terms.items()), constant))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join([*(f"{coefficient}*{atom}" for atom, coefficient in self.terms.items()), str(self.constant)])

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return weighted_sum((self, other), (1, 1))
        return Index(self.terms, self.constant + other, (self.low + other, self.high + other)) if other else self

    def __sub__(self, other: Index | int) -> Index:
        return weighted_sum((self, other), (1, -1)) if isinstance(other, Index) else self + -other

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, coefficient: int) -> Index:
        return self if coefficient == 1 else weighted_sum((self,), (coefficient,))

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        low, high = self.low // divisor, self.high // divisor
        if low == high:
            return fixed(low)
        whole, rest = self._split(divisor)
        result = whole + _divided(rest, divisor)
        return Index(result.terms, result.constant, (low, high))

    def __mod__(self, divisor: int) -> Index:
        result = weighted_sum((self, self // divisor), (1, -divisor))
        return Index(result.terms, result.constant, (max(result.low, 0), min(result.high, divisor - 1)))

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest` such that this is `whole * divisor + rest`."""
        whole = {atom: coefficient // divisor for atom, coefficient in self.terms.items() if coefficient % divisor == 0}
        rest = {atom: coefficient for atom, coefficient in self.terms.items() if coefficient % divisor}
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    def within(self, size: int) -> bool:
        return self.low >= 0 and self.high < size

    def stride(self, var: Var) -> int | None:
        """The coefficient of `var`, or None if the index is not affine in it."""
        if var not in self.vars:
            return 0
        return None if any(atom is not var and var in atom.vars for atom in self.terms) else self.terms[var]

    def evaluate(self, values: Mapping[Var, int]) -> int | None:
        """None if it depends on more than these variables."""
        total = self.constant
        for atom, coefficient in self.terms.items():
            if isinstance(atom, FloorDiv):
                dividend = atom.dividend.evaluate(values)
                value = None if dividend is None else dividend // atom.divisor
            else:
                value = values.get(atom) if isinstance(atom, Var) else None
            if value is None:
                return None
            total += coefficient * value
        return total


Point = tuple[Index, ...]  # an index for each dimension of an array
ZERO = Index({})


def fixed(value: int) -> Index:
    """A constant index."""
    return Index({}, value) if value else ZERO


def index_of(atom: Atom) -> Index:
    return fixed(atom.low) if atom.low == atom.high else Index({atom: 1})


def fresh_point(dims: Sequence[int]) -> tuple[Point, tuple[Var, ...]]:
    """A point that runs over a whole array, and its variables, the outermost first."""
    variables = tuple(map(Var, dims, itertools.accumulate(dims, operator.mul)))
    return tuple(map(index_of, variables)), variables


def inner_point(dims: Sequence[int], outer: Point) -> tuple[Point, tuple[Var, ...]]:
    """Like `fresh_point`, for loops that run once for each value of `outer`."""
    runs = evaluations(outer) * math.prod(dims)
    variables = tuple(Var(size, runs) for size in dims)
    return tuple(map(index_of, variables)), variables


def evaluations(point: Point) -> int:
    """How often a value at this point is computed, once it is hoisted out of the loops that it does not need."""
    return max([var.runs for index in point for var in index.vars], default=1)


def vars_of(point: Point) -> frozenset[Var]:
    return _NO_VARS.union(*[index.vars for index in point])


def weighted_sum(indices: Iterable[Index], weights: Iterable[int]) -> Index:
    terms: dict[Atom, int] = {}
    constant = low = high = 0
    for index, weight in zip(indices, weights, strict=True):
        for atom, coefficient in index.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient * weight
        constant += index.constant * weight
        low += weight * (index.low if weight > 0 else index.high)
        high += weight * (index.high if weight > 0 else index.low)
    return Index({atom: coefficient for atom, coefficient in terms.items() if coefficient}, constant, (low, high))


def _divided(index: Index, divisor: int) -> Index:
    """`index // divisor`, where the divisor divides no coefficient."""
    if index.low // divisor == index.high // divisor:
        return fixed(index.low // divisor)
    # (8 * i + j) // 32 is i // 4 where j stays below 8.
    for common in sorted({math.gcd(coefficient, divisor) for coefficient in index.terms.values()} - {1}, reverse=True):
        whole, rest = index._split(common)
        if rest.low // common == rest.high // common:
            return (whole + rest.low // common) // (divisor // common)
    for atom, coefficient in index.terms.items():
        if isinstance(atom, FloorDiv) and coefficient == 1:
            others = Index({other: n for other, n in index.terms.items() if other is not atom}, index.constant)
            return (atom.dividend + others * atom.divisor) // (atom.divisor * divisor)
    return index_of(FloorDiv(index, divisor))


def strides_of(dims: Sequence[int]) -> list[int]:
    strides = [1] * len(dims)
    for d in range(len(dims) - 1, 0, -1):
        strides[d - 1] = strides[d] * dims[d]
    return strides


def flattened(point: Point, dims: Sequence[int]) -> Index:
    """Linearise: the offset in a row-major array."""
    if len(point) < 2:
        return point[0] if point else ZERO
    return weighted_sum(point, strides_of(dims))


def unflattened(offset: Index, dims: Sequence[int]) -> Point:
    """Delinearise: the inverse of `flattened`. An offset out of range puts only the first index out of range."""
    digits = []
    for size in reversed(dims[1:]):
        digits.append(offset % size)
        offset //= size
    return (offset, *reversed(digits)) if dims else ()


def reshaped(point: Point, dims: Sequence[int], new_dims: Sequence[int]) -> Point:
    """The same element after a reshape. Only the dimensions that the reshape splits or merges are linearised."""
    dims, new_dims = tuple(dims), tuple(new_dims)
    if dims == new_dims:
        return point
    result = [ZERO] * len(new_dims)
    for old, new in tight_regroupings(dims, new_dims):
        if len(old) == len(new) == 1:
            result[new.start] = point[old.start]
            continue
        kept = [d for d in old if dims[d] != 1]
        offset = flattened(tuple(point[d] for d in kept), [dims[d] for d in kept])
        result[new.start : new.stop] = unflattened(offset, new_dims[new.start : new.stop])
    return tuple(result)
