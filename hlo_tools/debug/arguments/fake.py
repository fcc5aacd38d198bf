"""Fake values for parameters, infeeds and elided constants, in the ranges that XLA's tools use.

With special values, about eight elements of each array, and on average at most half, are replaced. Loop bounds, sizes
and the initial values of sums and products stay as they are.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

import numpy as np

from hlo_tools.debug.arguments.constraints import Constraint, Leaf, find_constraints
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, ShapeIndex, TupleShape
from hlo_tools.ir.types import PRED, Array, ElementType
from hlo_tools.platforms.platform import elided_constants
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.runtime.memory import require_memory, total_bytes

_ARGUMENT_SEED, _CONSTANT_SEED, _INFEED_SEED = 1, 2, 3
_FLOAT_RANGE = (-0.1, 0.2)
_RARE_FLOATS = (0.0, -0.0, 1.0, -1.0, np.inf, -np.inf)
_RARE_CHANCE = 1e-6
_SPECIAL_FLOATS = (np.nan, np.inf, -np.inf, -0.0, 0.0)
_SPECIALS_PER_ARRAY = 8  # with many more, one product of matrices would turn every result into NaN
_DRAWN_AT_ONCE = 1 << 20  # values are drawn in 64 bits, which may be eight times the size of the array


class FakeData:
    """One seeded stream of values for a verified module. With `zeros`, all are 0 that their uses allow."""

    def __init__(
        self,
        module: Module,
        *,
        zeros: bool = False,
        large_float_range: bool = False,
        special_values: bool = False,
        seed: int = _ARGUMENT_SEED,
    ) -> None:
        self._module = module
        self._zeros = zeros
        self._large_float_range = large_float_range
        self._special_values = special_values
        self._constraints = find_constraints(module)
        self._random = np.random.default_rng(seed)

    def arguments(self) -> list[Array]:
        """The next set of arguments, as `Executable.run` takes them."""
        entry = self._module.entry
        require_memory(total_bytes(x.shape for x in (*entry.parameters, entry.root)), "the arguments and results")
        return [self._array(leaf, shape) for leaf, shape in self._argument_leaves()]

    def strictly_constrained(self) -> list[bool]:
        """For each argument, whether it must stay in its range."""
        return [self._constraint(leaf).is_strict for leaf, _ in self._argument_leaves()]

    def indices(self) -> list[bool]:
        """For each argument, whether it is only an index, and so has a meaning out of range too."""
        return [self._constraint(leaf).may_be_out_of_range for leaf, _ in self._argument_leaves()]

    def with_stray_indices(self) -> FakeData:
        """The same stream, in which an index may be out of range on either side, by up to the range's length."""
        own = copy.copy(self)
        own._constraints = {leaf: _widened(constraint, leaf) for leaf, constraint in self._constraints.items()}
        return own

    def feeds(self, iteration: int) -> Feeds:
        """Feeds whose infeed never runs out. Calls with the same iteration give the same entries."""
        own = copy.copy(self)
        own._random = np.random.default_rng((_INFEED_SEED, iteration))
        return _EndlessFeeds(lambda shape: own._array(None, shape))

    def fill(self, constant: Instruction[ops.Constant]) -> None:
        """Give values to an elided constant of the module, in place."""
        assert constant.parent is not None
        constant.parent.update(constant, op=ops.Constant(self._known(constant.op.literal, constant, ())))

    def _argument_leaves(self) -> list[tuple[Leaf, ArrayShape]]:
        leaves = (((x, index), shape) for x in self._module.entry.parameters for index, shape in x.shape.leaves())
        return [(leaf, shape) for leaf, shape in leaves if isinstance(shape, ArrayShape)]

    def _constraint(self, leaf: Leaf | None) -> Constraint:
        return self._constraints.get(leaf, Constraint()) if leaf else Constraint()

    def _known(self, literal: Literal, constant: Instruction, index: ShapeIndex) -> Literal:
        if literal.is_known:
            return literal
        if isinstance(literal.shape, TupleShape):
            unknown = [Literal(element, None) for element in literal.shape.elements]
            parts = literal.data if isinstance(literal.data, tuple) else unknown
            return Literal.tuple_of(tuple(self._known(x, constant, (*index, i)) for i, x in enumerate(parts)))
        assert isinstance(literal.shape, ArrayShape)
        return Literal(literal.shape, self._array((constant, index), literal.shape).tobytes())

    def _array(self, leaf: Leaf | None, shape: ArrayShape) -> Array:
        shape = shape.with_dims(1 if dim == UNBOUNDED else dim for dim in shape.dims)
        constraint = self._constraint(leaf)
        array = np.empty(shape.size, shape.type.dtype)
        step = max(shape.size, 1) if constraint.sorted or constraint.distinct else _DRAWN_AT_ONCE
        for start in range(0, shape.size, step):
            values = self._values(shape.type, min(step, shape.size - start), constraint)
            if self._special_values:
                values = self._with_specials(values, shape, constraint)
            with np.errstate(all="ignore"):
                array[start : start + step] = (np.sort(values) if constraint.sorted else values).astype(array.dtype)
        return array.reshape(shape.dims)

    def _with_specials(self, values: Array, shape: ArrayShape, constraint: Constraint) -> Array:
        """A few elements become NaN, infinite or -0, an integer's extreme, or an index that is just out of range."""
        type, allowed = shape.type, constraint.values
        if type is PRED or constraint.is_strict or (constraint.distinct and not type.is_inexact):
            return values
        specials: Sequence[complex] = _SPECIAL_FLOATS
        if type.is_integer:
            low, high = type.limits
            specials = [x for x in (low, high, -1, allowed[-1] + 1 if allowed else 0) if low <= x <= high]
        wide = np.result_type(values, np.float64) if type.is_inexact else np.int64 if type.is_signed else np.uint64
        values = values.astype(wide)
        chosen = self._random.random(len(values)) < min(0.5, _SPECIALS_PER_ARRAY / shape.size)
        values[chosen] = np.resize(self._random.permutation(np.array(specials, wide)), np.count_nonzero(chosen))
        return values

    def _values(self, type: ElementType, count: int, constraint: Constraint) -> Array:
        if allowed := constraint.values:
            if self._zeros:
                return np.full(count, allowed[0])
            highest = allowed[-1] if type.is_inexact else min(allowed[-1], type.limits[1])
            return self._random.integers(min(allowed[0], highest), highest, count, endpoint=True)
        if self._zeros:
            return np.zeros(count, np.int8)
        if type.is_complex:
            values = np.empty(count, np.complex128)
            values.real, values.imag = self._floats(type.real, count), self._floats(type.real, count)
            return values
        if type.is_float:
            return self._floats(type, count)
        low, high = type.limits
        if constraint.distinct and count < high:
            return self._random.permutation(count) - (count // 2 if type.is_signed else 0)
        return self._random.integers(low, high, count, np.int64 if type.is_signed else np.uint64, endpoint=True)

    def _floats(self, type: ElementType, count: int) -> Array:
        assert type.format is not None
        if type.bits < 8:  # so coarse that the usual range would round to zero
            return self._random.integers(1 << type.bits, size=count, dtype=np.uint8).view(type.dtype).astype(np.float64)
        if self._large_float_range:
            lowest, highest = 1 - type.format.bias, (1 << type.format.exponent_bits) - 2 - type.format.bias
            values = np.exp2(self._random.uniform(lowest, highest, count)) * self._random.choice([-1, 1], count)
            rare = self._random.random(count) < _RARE_CHANCE * len(_RARE_FLOATS)
            values[rare] = self._random.choice(_RARE_FLOATS, np.count_nonzero(rare))
        else:
            values = self._random.uniform(*_FLOAT_RANGE, count)
        return np.asarray(values if type.format.signed else np.abs(values))


def _widened(constraint: Constraint, leaf: Leaf) -> Constraint:
    shape, values = leaf[0].shape.at(leaf[1]), constraint.values
    if not (values and constraint.may_be_out_of_range and isinstance(shape, ArrayShape) and shape.type.is_integer):
        return constraint
    return constraint._replace(values=range(max(-len(values), shape.type.limits[0]), 2 * len(values)))


class _EndlessFeeds(Feeds):
    def __init__(self, make: Callable[[ArrayShape], Array]) -> None:
        super().__init__()
        self._make = make

    def take(self, shape: Shape) -> list[Array]:
        return [self._make(leaf) for leaf in shape.arrays()]


def fill_elided_constants(module: Module) -> list[str]:
    """Give seeded values to the constants written `{...}`, in place. If there are any, the user is to be warned."""
    constants = elided_constants(module)
    if not constants:
        return []
    require_memory(total_bytes(x.shape for x in constants), "the elided constants", constants[0].place)
    fake = FakeData(module, seed=_CONSTANT_SEED)
    for constant in constants:
        fake.fill(constant)
    others = f" and {len(constants) - 1} more" if len(constants) > 1 else ""
    return [f"elided constants get seeded values, the same on each platform: %{constants[0].name}{others}"]
