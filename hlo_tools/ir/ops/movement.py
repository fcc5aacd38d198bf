"""Operations that rearrange elements by a fixed pattern."""

from __future__ import annotations

from hlo_tools.errors import ShapeError
from hlo_tools.ir.attributes import PadDim, ShuffleMode, SliceDim
from hlo_tools.ir.op import Op, Trait, always_printed, opcode
from hlo_tools.ir.ops.checks import (
    check_count,
    check_dimensions,
    check_extents,
    check_same_type,
    check_scalar,
    check_size,
    only_dimension,
    shape_from,
    size_of,
)
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, braces


@opcode("broadcast", traits=Trait.MOVES_DATA)
class Broadcast(Op):
    """Operand dimension i is result dimension dimensions[i]. The result repeats along the others."""

    dimensions: tuple[int, ...] = always_printed(default=())

    def check(self, result: ArrayShape, x: ArrayShape) -> None:
        check_same_type("the operand and the result", x, result)
        check_count("dimensions", self.dimensions, x)
        check_dimensions(result, result.rank, dimensions=self.dimensions)
        for source, target in enumerate(self.dimensions):
            check_size("the operand and the result", x, source, result, target, "dimensions")


@opcode("reshape", traits=Trait.MOVES_DATA)
class Reshape(Op):
    """The same elements in row-major order."""

    inferred_dimension: int | None = None

    def check(self, result: ArrayShape, x: ArrayShape) -> None:
        check_same_type("the operand and the result", x, result)
        if self.inferred_dimension not in (None, -1):
            check_dimensions(result, result.rank, inferred_dimension=[self.inferred_dimension])
        if x.size != result.size and UNBOUNDED not in x.dims + result.dims:
            raise ShapeError(f"{x} has {x.size} elements, but the result, {result}, has {result.size}")


@opcode("transpose", traits=Trait.MOVES_DATA)
class Transpose(Op):
    """Result dimension i is operand dimension dimensions[i]."""

    dimensions: tuple[int, ...]

    def infer(self, x: ArrayShape) -> ArrayShape:
        if sorted(self.dimensions) != list(range(x.rank)):
            raise ShapeError(
                f"{braces(self.dimensions)} does not permute the dimensions of {x}",
                attribute="dimensions",
                hint=f"list each of {braces(range(x.rank))} exactly once",
            )
        return x.permuted(self.dimensions)


@opcode("reverse", traits=Trait.MOVES_DATA)
class Reverse(Op):
    dimensions: tuple[int, ...]

    def infer(self, x: ArrayShape) -> ArrayShape:
        check_dimensions(x, x.rank, dimensions=self.dimensions)
        return x.without_layout()


@opcode("shuffle")
class Shuffle(Op):
    """A rotation to the left: along dimensions[k], element i of the result is element (i + shifts[k]) % size."""

    dimensions: tuple[int, ...]
    mode: ShuffleMode
    shifts: tuple[int, ...]

    def infer(self, x: ArrayShape) -> ArrayShape:
        check_dimensions(x, x.rank, dimensions=self.dimensions)
        if not self.dimensions or len(self.shifts) != len(self.dimensions):
            counts = f"{len(self.dimensions)} dimensions and {len(self.shifts)} shifts"
            raise ShapeError(
                f"it needs one or more dimensions, each with a shift, but has {counts}", attribute="shifts"
            )
        return x.without_layout()


@opcode("concatenate", traits=Trait.MOVES_DATA)
class Concatenate(Op):
    dimensions: tuple[int, ...]

    def infer(self, first: ArrayShape, *others: ArrayShape) -> ArrayShape:
        joined, parts = only_dimension(self.dimensions, first), (first, *others)
        check_same_type("the operands", *parts)
        for other in others:
            if other.rank != first.rank:
                raise ShapeError(f"the operands differ in rank: {first} and {other}")
            for d in range(first.rank):
                if d != joined:
                    check_size("the operands", first, d, other, d)
        sizes = [max(size_of(part, d) for part in parts) for d in range(first.rank)]
        lengths = [part.dims[joined] for part in parts]
        sizes[joined] = UNBOUNDED if UNBOUNDED in lengths else sum(lengths), any(x.is_dynamic(joined) for x in parts)
        return shape_from(first.type, sizes)


@opcode("slice", traits=Trait.MOVES_DATA)
class Slice(Op):
    slice: tuple[SliceDim, ...]

    def infer(self, x: ArrayShape) -> ArrayShape:
        check_count("slice", self.slice, x)
        sizes = []
        for d, (start, limit, stride) in enumerate(self.slice):
            if not 0 <= start <= limit or limit > x.dims[d] != UNBOUNDED:
                raise ShapeError(f"[{start}:{limit}] is not a range within dimension {d} of {x}", attribute="slice")
            if stride < 1:
                raise ShapeError(f"the stride is {stride} in dimension {d}, not positive", attribute="slice")
            check_extents("slice", limit, stride)
            size = -((start - limit) // stride)
            sizes.append((size, x.is_dynamic(d) and size != 1 and x.dims[d] != UNBOUNDED))
        return shape_from(x.type, sizes)


@opcode("pad", traits=Trait.MOVES_DATA)
class Pad(Op):
    """Puts a value around and between the elements. Negative padding at an edge cuts instead."""

    padding: tuple[PadDim, ...]

    def infer(self, x: ArrayShape, value: ArrayShape) -> ArrayShape:
        check_scalar("the padding value", value, x.type)
        check_count("padding", self.padding, x)
        dims = []
        for d, (size, (low, high, interior)) in enumerate(zip(x.dims, self.padding, strict=True)):
            if interior < 0:
                raise ShapeError(f"the interior padding is {interior} in dimension {d}", attribute="padding")
            spread = size + max(size - 1, 0) * interior
            check_extents("padding", abs(low) + spread + abs(high), interior)
            if low + spread + high < 0 and size != UNBOUNDED:
                problem = f"{low}_{high}_{interior} gives dimension {d} of {x} the size {low + spread + high}"
                raise ShapeError(problem, attribute="padding")
            dims.append(UNBOUNDED if size == UNBOUNDED else low + spread + high)
        return ArrayShape(x.type, dims, None, x.dynamic)
