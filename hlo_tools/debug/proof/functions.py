"""Operations as uninterpreted functions on bit patterns, with what the solver may learn about them when it must.

Most proofs need only that equal operands give equal results. Others need a few lemmas, and very few need the circuit
of an IEEE multiplier. So a formula holds only applications, and `solver` adds the rest step by step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property

import numpy as np
import z3

from hlo_tools.debug.proof.scalars import Term, array_of, has_nan, numeral, patterns_of
from hlo_tools.interpreter.numbers import convert, make_complex, widen
from hlo_tools.interpreter.rules import PreparedRule, step_for
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array, ElementType

TABLE_BITS = 8  # a function of so few bits is defined by listing the interpreter's results

Lemmas = Callable[..., Iterable[Term]]  # takes the result, then the operands
Definition = Callable[..., Term]  # takes the operands

_BY_DECLARATION: dict[int, Function] = {}


class Function:
    """What the interpreter gives for an op on some types. Any NaN is the default one, unless it `keeps_nan_bits`.

    Without a `definition` it is opaque, and known only by its `lemmas` and at single points.
    """

    def __init__(
        self,
        op: Op,
        type: ElementType,
        operand_types: Sequence[ElementType],
        lemmas: Lemmas = lambda *terms: (),
        definition: Definition | None = None,
        *,
        is_cheap: bool = False,
        keeps_nan_bits: bool = False,
    ) -> None:
        self.op, self.type, self.operand_types = op, type, tuple(operand_types)
        self.lemmas, self._definition = lemmas, definition
        self.is_cheap = is_cheap  # its definition costs the solver about as much as lemmas do
        self.keeps_nan_bits = keeps_nan_bits
        name = f"{op.opcode}.{type}#{len(_BY_DECLARATION)}"
        self.declaration = z3.Function(name, *(z3.BitVecSort(t.bits) for t in (*operand_types, type)))
        _BY_DECLARATION[self.declaration.get_id()] = self

    def __call__(self, *operands: Term) -> Term:
        """Constants are folded, so that the lemmas of a user see a constant."""
        return self.at(*operands) if all(map(z3.is_bv_value, operands)) else self.declaration(*operands)

    def at(self, *numerals: Term) -> Term:
        (result,) = self.evaluate(*([x.as_long()] for x in numerals))
        return numeral(result, self.type.bits)

    def define(self, *operands: Term) -> Term | None:
        """The exact result, in z3's own theories."""
        return None if self._definition is None else self._definition(*operands)

    def evaluate(self, *operands: Sequence[int]) -> list[int]:
        """The results at some points. There is one list of patterns for each operand."""
        with np.errstate(all="ignore"):
            results = np.asarray(self._step(None, *map(array_of, self.operand_types, operands)))
            return patterns_of(results if self.keeps_nan_bits else _with_default_nans(results, self.type))

    @cached_property
    def _step(self) -> PreparedRule:
        parameters = (Instruction(ops.Parameter(i), (), ArrayShape(t, ())) for i, t in enumerate(self.operand_types))
        return step_for(Instruction(self.op, tuple(parameters), ArrayShape(self.type, ())))


def function_of(declaration: z3.FuncDeclRef) -> Function | None:
    return _BY_DECLARATION.get(declaration.get_id())


class _Table(Function):
    def __init__(
        self, op: Op, type: ElementType, operand: ElementType, constants: Sequence[int | None], keeps_nan_bits: bool
    ) -> None:
        super().__init__(op, type, [operand], definition=self._look_up, is_cheap=True, keeps_nan_bits=keeps_nan_bits)
        self._constants = constants
        self._whole = Function(op, type, [operand] * len(constants), keeps_nan_bits=keeps_nan_bits)

    def evaluate(self, *operands: Sequence[int]) -> list[int]:
        (points,) = operands
        return self._whole.evaluate(*(points if x is None else [x] * len(points) for x in self._constants))

    def _look_up(self, x: Term) -> Term:
        return z3.substitute_vars(self._search, x)

    @cached_property
    def _search(self) -> Term:
        width = self.operand_types[0].bits
        points = range(1 << width)
        return step_function(z3.Var(0, z3.BitVecSort(width)), points, self.evaluate(points), self.type.bits)


@cache
def tabulated(
    op: Op,
    type: ElementType,
    operand: ElementType,
    constants: tuple[int | None, ...] = (None,),
    *,
    keeps_nan_bits: bool = False,
) -> Function:
    """An op as a function of one value of at most TABLE_BITS bits, which is each operand that `constants` lacks."""
    return _Table(op, type, operand, constants, keeps_nan_bits)


def step_function(x: Term, starts: Sequence[int], values: Sequence[int], width: int) -> Term:
    """values[i] where the unsigned `x` is from starts[i] up to the next start, as a binary search."""
    steps = [i for i in range(len(starts)) if not i or values[i] != values[i - 1]]
    size = x.size()

    def search(low: int, high: int) -> Term:
        if high - low == 1:
            return numeral(values[steps[low]], width)
        middle = (low + high) // 2
        return z3.If(z3.ULT(x, numeral(starts[steps[middle]], size)), search(low, middle), search(middle, high))

    return search(0, len(steps))


def _with_default_nans(x: Array, type: ElementType) -> Array:
    if type.is_complex:
        return make_complex(_with_default_nans(x.real, type.real), _with_default_nans(x.imag, type.real))
    return np.where(np.isnan(widen(x)), convert(np.asarray(np.nan), type), x) if has_nan(type) else x
