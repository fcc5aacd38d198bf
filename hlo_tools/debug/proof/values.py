"""The values that the prover reasons about: arrays, with no tuples, calls, layouts or tokens among them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any, cast

from hlo_tools.debug.proof.nan_bits import tells_nans_apart
from hlo_tools.debug.proof.operations import encodes
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.op import Op, Trait, attributes
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.ir.types import U64

# The state of all that side effects read and change. Only opaque ops and `select` take it, so its width is no limit.
WORLD = ArrayShape(U64)
_KEEP_NAN_BITS = (ops.Abs, ops.Negate, ops.Select, ops.Real, ops.Imag, ops.Complex, ops.ReducePrecision, ops.Map)


class Value(Instruction[Any]):
    """An instruction of no computation, so that index maps apply. Its operands have lower serial numbers.

    An op with several results has a flat tuple shape, and only `get-tuple-element` uses it. Callees are `Function`s.
    """

    __slots__ = ("detail", "is_constant")
    operands: tuple[Value, ...]

    def __init__(self, op: Op, operands: tuple[Value, ...], shape: Shape, detail: Hashable, name: str | None) -> None:
        super().__init__(op, operands, shape, name)
        self.detail = detail  # None, unless the op is opaque: then all else that its meaning may depend on
        self.is_constant = False  # it depends on no variable, and is cheap to evaluate

    @property
    def functions(self) -> tuple[Function, ...]:
        return functions_of(self.op)

    @property
    def producer(self) -> Value:
        """The value with several results of which this is one, or else itself."""
        return self.operands[0] if type(self.op) is ops.GetTupleElement else self


@attributes
class Variable(Op):
    """Any array. Scope 0 holds the parameters of every function, and scope n the state of a loop at depth n."""

    opcode = "variable"
    scope: int
    position: int


@attributes
class Loop(Op):
    """A `while` with one operand and one result for each slot of its state."""

    opcode = "while"
    condition: Function
    body: Function


Loop.callee_fields = ("condition", "body")


class Function:
    """What a computation gives for its parameters. If it has side effects, the world is the last of both."""

    def __init__(self, parameters: tuple[Value, ...], results: tuple[Value, ...], has_effect: bool) -> None:
        self.parameters, self.results, self.has_effect = parameters, results, has_effect
        self.values = cone(results)
        self.sees_nan_bits: bool = any(map(observes_nan_bits, self.values))

    @cached_property
    def is_scalar(self) -> bool:
        """Whether it is only arithmetic on scalars."""
        return not any(x.array.rank for x in self.parameters) and all(
            (type(x.op) is Variable or (x.detail is None and (type(x.op) is ops.Constant or encodes(x.op))))
            and isinstance(x.shape, ArrayShape)
            and not x.shape.rank
            for x in self.values
        )

    @cached_property
    def computation(self) -> Computation:
        """A scalar function in the form that the interpreter takes."""
        b = Builder(Computation("scalar"))
        copies = {x: b.parameter(x.shape) for x in self.parameters}
        for x in self.values:
            if x not in copies:
                copies[x] = b.emit(x.op, *(copies[y] for y in x.operands), shape=x.shape)
        return b.finish(b.one_or_tuple([copies[x] for x in self.results]))

    def parameters_read(self, results: Iterable[Value]) -> set[int]:
        return {x.op.position for x in cone(results) if type(x.op) is Variable}


def functions_of(op: Op) -> tuple[Function, ...]:
    return cast(tuple[Function, ...], op.callees) if op.callee_fields else ()


def cone(roots: Iterable[Value]) -> list[Value]:
    """The roots and all that they depend on, operands first."""
    return post_order(roots, lambda x: x.operands)


def observes_nan_bits(x: Value) -> bool:
    """Whether the sign or the payload of a NaN in an operand may change anything but those of a NaN in the result."""
    if x.detail is not None and x.op.traits & Trait.ELEMENTWISE:
        return True
    return tells_nans_apart(x) or any(function.sees_nan_bits for function in x.functions)


def leaves_nan_bits_open(x: Value) -> bool:
    """Whether it is arithmetic, which may give any NaN where it gives one."""
    if isinstance(x.op, ops.Reduce | ops.ReduceWindow) and x.detail is None:
        return all(map(leaves_nan_bits_open, x.functions[0].results))
    is_arithmetic = x.op.traits & Trait.ELEMENTWISE or isinstance(x.op, ops.Dot | ops.Convolution)
    return bool(is_arithmetic) and x.detail is None and not isinstance(x.op, _KEEP_NAN_BITS)


def nan_bits_observed(values: list[Value], roots: Iterable[Value], *, through_arithmetic: bool) -> set[Value]:
    """Those of a cone whose NaNs may not be exchanged for others, if those of `roots` may not."""
    observed = set(roots)
    for x in reversed(values):
        passes_on = x in observed and any(array.type.is_inexact for array in x.shape.arrays())
        if (passes_on and (through_arithmetic or not leaves_nan_bits_open(x))) or observes_nan_bits(x):
            observed.update(x.operands)
    return observed
