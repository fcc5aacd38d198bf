"""Adding instructions to a computation, with their shapes inferred."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy.typing as npt

from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, PadDim, SliceDim
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.ir.types import ElementType

_parameter_op = lru_cache(1024)(ops.Parameter)  # each fusion has a few, and a shared op is quicker to make and compare


class Builder:
    """New instructions take their metadata and source place from `origin`, the one that they stand in for.

    It trusts its caller; `hlo_tools.building` puts checks before it for users. The shorthands after `emit` return
    their operand if they would do nothing.
    """

    def __init__(self, computation: Computation, origin: Instruction | None = None) -> None:
        self.computation = computation
        self.origin = origin
        self._has_adopted = False

    def parameter(self, shape: Shape, name: str | None = None) -> Instruction:
        return self.emit(_parameter_op(self.computation.parameter_count), shape=shape, name=name)

    def constant(self, type: ElementType, values: npt.ArrayLike) -> Instruction:
        return self.literal(Literal.of(type, values))

    def adopt(self, draft: Instruction) -> Instruction:
        """Add a draft and the drafts under it. `emit` does this for its operands, and `finish` for the root."""
        if self.computation.adopt(draft, self.origin):
            self._has_adopted = True
        return draft

    def finish(self, root: Instruction) -> Computation:
        """A new computation lists its instructions in the order in which they were made, however late adopted."""
        is_new = not self.computation.has_root
        self.computation.root = self.adopt(root)
        if is_new and self._has_adopted:
            self.computation.reorder(sorted(self.computation, key=lambda instr: instr.serial))
        return self.computation

    def emit(self, op: Op, *operands: Instruction, shape: Shape | None = None, name: str | None = None) -> Instruction:
        """Add an instruction. `shape` is needed only where the op cannot infer it."""
        instr = Instruction(op, operands, shape or op.infer(*(operand.shape for operand in operands)), name)
        if self.origin is not None:
            instr.metadata, instr.place = self.origin.metadata, self.origin.place
        return self._add(instr)

    def _add(self, instr: Instruction) -> Instruction:
        for operand in instr.operands:
            if operand.parent is None:
                self.adopt(operand)
        return self.computation.add(instr)

    def literal(self, literal: Literal) -> Instruction:
        return self.emit(ops.Constant(literal), shape=literal.shape)

    def full(self, shape: ArrayShape, value: complex) -> Instruction:
        scalar = self.constant(shape.type, value)
        return self.emit(ops.Broadcast(), scalar, shape=shape.without_layout()) if shape.rank else scalar

    def zeros(self, shape: ArrayShape) -> Instruction:
        return self.full(shape, 0)

    def iota(self, shape: ArrayShape, dimension: int) -> Instruction:
        return self.emit(ops.Iota(dimension), shape=shape)

    def broadcast(self, x: Instruction, dims: Iterable[int], dimensions: Iterable[int] = ()) -> Instruction:
        """Dimension i of `x` becomes dimension `dimensions[i]` of a result whose sizes are `dims`."""
        shape, op = x.array.with_dims(dims), ops.Broadcast(tuple(dimensions))
        unchanged = shape.dims == x.array.dims and op.dimensions == tuple(range(shape.rank))
        return x if unchanged else self.emit(op, x, shape=shape)

    def reshape(self, x: Instruction, dims: Iterable[int]) -> Instruction:
        shape = x.array.with_dims(dims)
        return x if shape.dims == x.array.dims else self.emit(ops.Reshape(), x, shape=shape)

    def transpose(self, x: Instruction, dimensions: Iterable[int]) -> Instruction:
        order = tuple(dimensions)
        return x if order == tuple(range(x.array.rank)) else self.emit(ops.Transpose(order), x)

    def slice(self, x: Instruction, dimension: int, start: int, limit: int, stride: int = 1) -> Instruction:
        """Cut one dimension, and keep the others whole."""
        whole = tuple(SliceDim(0, size) for size in x.array.dims)
        cut = (*whole[:dimension], SliceDim(start, limit, stride), *whole[dimension + 1 :])
        return x if cut == whole else self.emit(ops.Slice(cut), x)

    def pad(self, x: Instruction, value: Instruction, padding: Sequence[PadDim]) -> Instruction:
        return self.emit(ops.Pad(tuple(padding)), x, value) if any(map(any, padding)) else x

    def concatenate(self, parts: Sequence[Instruction], dimension: int) -> Instruction:
        return parts[0] if len(parts) == 1 else self.emit(ops.Concatenate((dimension,)), *parts)

    def convert(self, x: Instruction, type: ElementType) -> Instruction:
        return x if x.array.type is type else self.emit(ops.Convert(), x, shape=x.array.with_type(type))

    def compare(self, direction: Direction, x: Instruction, y: Instruction) -> Instruction:
        return self.emit(ops.Compare(direction), x, y)

    def element(self, x: Instruction, index: int) -> Instruction:
        return self.emit(ops.GetTupleElement(index), x)

    def tuple_of(self, parts: Iterable[Instruction]) -> Instruction:
        return self.emit(ops.Tuple(), *parts)

    def one_or_tuple(self, parts: Sequence[Instruction]) -> Instruction:
        """How an op with any number of results gives them: one alone, several in a tuple."""
        return parts[0] if len(parts) == 1 else self.tuple_of(parts)


class DraftBuilder(Builder):
    """A builder whose instructions stay drafts, so that a rule which gives up, or is refused, leaves no trace."""

    def __init__(self, computation: Computation | None = None) -> None:
        super().__init__(Computation("drafts") if computation is None else computation)

    def adopt(self, draft: Instruction) -> Instruction:
        return draft

    def _add(self, instr: Instruction) -> Instruction:
        return instr


def scalar_computation(op: Op, type: ElementType) -> Computation:
    """`op(x, y)` on two scalars, as reductions and sorts take it."""
    b = Builder(Computation(f"{op.opcode}_{type.name}"))
    return b.finish(b.emit(op, b.parameter(ArrayShape(type), "x"), b.parameter(ArrayShape(type), "y")))
