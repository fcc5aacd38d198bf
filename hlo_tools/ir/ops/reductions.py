"""Operations that apply a computation across elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

from hlo_tools.errors import ShapeError
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.op import Op, Trait, always_printed, opcode
from hlo_tools.ir.ops.checks import (
    check_array,
    check_callee,
    check_count,
    check_dimensions,
    check_kind,
    check_rank,
    check_reducer,
    check_same,
    check_same_dims,
    check_scalar,
    check_size,
    one_or_tuple,
    only_dimension,
    scalar_of,
    shape_from,
    size_of,
    windowed_sizes,
)
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, TupleShape, braces
from hlo_tools.ir.types import PRED, S32, Kind

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation


@opcode("reduce")
class Reduce(Op):
    """The operands are the inputs, then an initial value for each."""

    dimensions: tuple[int, ...]
    to_apply: Computation

    def infer(self, *operands: ArrayShape) -> Shape:
        inputs = _reduced_inputs(operands, self.to_apply)
        check_dimensions(inputs[0], inputs[0].rank, dimensions=self.dimensions)
        kept = [d for d in range(inputs[0].rank) if d not in self.dimensions]
        return one_or_tuple([x.permuted(kept) for x in inputs])


@opcode("reduce-window")
class ReduceWindow(Op):
    """A reduction at each place of a sliding window. The operands are as for reduce."""

    _: KW_ONLY
    window: tuple[WindowDim, ...] = ()
    to_apply: Computation

    def infer(self, *operands: ArrayShape) -> Shape:
        inputs = _reduced_inputs(operands, self.to_apply)
        return one_or_tuple([_window_places(self.window, x) for x in inputs])


@opcode("select-and-scatter")
class SelectAndScatter(Op):
    """Each window selects one element, and its source value is combined into that place."""

    _: KW_ONLY
    window: tuple[WindowDim, ...] = ()
    select: Computation
    scatter: Computation

    def infer(self, x: ArrayShape, source: ArrayShape, initial: ArrayShape) -> ArrayShape:
        check_same("the source, with one element for each window,", source, _window_places(self.window, x))
        check_scalar("the initial value", initial, x.type)
        check_callee("select", self.select, [scalar_of(x)] * 2, ArrayShape(PRED))
        check_reducer("scatter", self.scatter, [x])
        return x.without_layout()


@opcode("map", traits=Trait.ELEMENTWISE)
class Map(Op):
    """Applies a computation on scalars at each position."""

    _: KW_ONLY
    dimensions: tuple[int, ...] = always_printed(default=(), kw_only=True)
    to_apply: Computation

    def infer(self, first: ArrayShape, *others: ArrayShape) -> ArrayShape:
        check_same_dims("the operands", first, *others)
        if self.dimensions not in ((), tuple(range(first.rank))):
            problem = f"dimensions={braces(self.dimensions)} must list all dimensions of {first} in order"
            raise ShapeError(problem, attribute="dimensions")
        element = check_array(f"the result of {self.to_apply}", self.to_apply.root.shape)
        check_callee("to_apply", self.to_apply, [scalar_of(x) for x in (first, *others)], scalar_of(element))
        return first.with_type(element.type)


@opcode("scan", traits=Trait.CONTROL_FLOW)
class Scan(Op):
    """A loop along one dimension. Its body maps (input slices, carries) to (output slices, carries)."""

    _: KW_ONLY
    dimensions: tuple[int, ...]
    num_carries: int
    is_reverse: bool = False
    is_associative: bool = always_printed(default=False, kw_only=True)
    to_apply: Computation

    def infer(self, *operands: ArrayShape) -> Shape:
        count = len(operands) - self.num_carries
        if not 0 < count <= len(operands):
            problem = f"num_carries={self.num_carries} must leave some of the {len(operands)} operands as inputs"
            raise ShapeError(problem, attribute="num_carries")
        inputs, carries = operands[:count], operands[count:]
        for x in inputs:
            along = only_dimension(self.dimensions, x)
            check_size("the inputs", inputs[0], along, x, along, "dimensions")
        slices = [x.permuted(d for d in range(x.rank) if d != along) for x in inputs]
        step = self.to_apply.root.shape
        parts = step.elements if isinstance(step, TupleShape) else (step,)
        outputs = parts[: max(len(parts) - len(carries), 0)]
        expected = (
            TupleShape((*outputs, *carries)) if isinstance(step, TupleShape) else one_or_tuple((*outputs, *carries))
        )
        check_callee("to_apply", self.to_apply, [*slices, *carries], expected)
        return one_or_tuple([*(self._stacked(output, inputs[0]) for output in outputs), *carries])

    def _stacked(self, output: Shape, x: ArrayShape) -> ArrayShape:
        part, along = check_array(f"each output of {self.to_apply}", output), self.dimensions[0]
        check_rank(f"each output of {self.to_apply}", part, least=along)
        sizes = [size_of(part, d) for d in range(part.rank)]
        return shape_from(part.type, [*sizes[:along], size_of(x, along), *sizes[along:]])


@opcode("sort")
class Sort(Op):
    """Sorts the operands together. The comparator takes two elements of each operand in turn."""

    _: KW_ONLY
    dimensions: tuple[int, ...]
    is_stable: bool = False
    to_apply: Computation

    def infer(self, first: ArrayShape, *others: ArrayShape) -> Shape:
        operands = (first, *others)
        check_same_dims("the operands", *operands)
        only_dimension(self.dimensions, first)
        check_callee("to_apply", self.to_apply, [scalar_of(x) for x in operands for _ in range(2)], ArrayShape(PRED))
        return one_or_tuple(operands)


@opcode("topk")
class TopK(Op):
    """The k largest or smallest elements along the last dimension, and their indices."""

    k: int
    largest: bool = always_printed(default=True)
    is_stable: bool = True

    def infer(self, x: ArrayShape) -> Shape:
        check_rank("the operand", x, least=1)
        check_kind("the operand", x, Kind.PRED | Kind.INTEGER | Kind.FLOAT)
        if self.k < 0 or self.k > x.dims[-1] != UNBOUNDED:
            raise ShapeError(f"k={self.k} is outside 0 to the last size of {x}", attribute="k")
        values = shape_from(x.type, [*(size_of(x, d) for d in range(x.rank - 1)), (self.k, False)])
        return TupleShape((values, values.with_type(S32)))


def _reduced_inputs(operands: Sequence[ArrayShape], reducer: Computation) -> Sequence[ArrayShape]:
    count, odd = divmod(len(operands), 2)
    if odd or not count:
        raise ShapeError(f"it takes inputs and as many initial values, but has {len(operands)} operands")
    inputs = operands[:count]
    check_same_dims("the inputs", *inputs)
    for x, initial in zip(inputs, operands[count:], strict=True):
        check_scalar(f"the initial value for {x}", initial, x.type)
    check_reducer("to_apply", reducer, inputs)
    return inputs


def _window_places(window: Sequence[WindowDim], x: ArrayShape) -> ArrayShape:
    check_count("window", window, x)
    return shape_from(x.type, windowed_sizes(window, (size_of(x, d) for d in range(x.rank))))
