"""Operations that introduce, group or order values."""

from __future__ import annotations

from hlo_tools.errors import ShapeError
from hlo_tools.ir.attributes import Verbatim
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op, Trait, opcode
from hlo_tools.ir.ops.checks import check_dimensions, check_kind, check_same
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import Kind


@opcode("parameter", traits=Trait.NO_WORK)
class Parameter(Op):
    number: int

    def check(self, result: Shape) -> None:
        if self.number < 0:
            raise ShapeError(f"the parameter number {self.number} is negative")


@opcode("constant", traits=Trait.NO_WORK)
class Constant(Op):
    literal: Literal

    def infer(self) -> Shape:
        return self.literal.shape

    def check(self, result: Shape) -> None:
        check_same("the literal", self.literal.shape, result)
        _check_literal(self.literal)


@opcode("iota")
class Iota(Op):
    """Each element is its own index along `iota_dimension`."""

    iota_dimension: int

    def check(self, result: ArrayShape) -> None:
        check_kind("the result", result, Kind.NUMBER)
        check_dimensions(result, result.rank, iota_dimension=[self.iota_dimension])


@opcode("tuple", traits=Trait.NO_WORK)
class Tuple(Op):
    def infer(self, *elements: Shape) -> Shape:
        return TupleShape(elements).without_layout()


@opcode("get-tuple-element", traits=Trait.NO_WORK)
class GetTupleElement(Op):
    index: int

    def infer(self, operand: Shape) -> Shape:
        if not isinstance(operand, TupleShape):
            raise ShapeError(f"the operand must be a tuple, but is {operand}")
        if not 0 <= self.index < len(operand.elements):
            raise ShapeError(f"{operand} has no element {self.index}", attribute="index")
        return operand.elements[self.index].without_layout()


@opcode("after-all", traits=Trait.NO_WORK)
class AfterAll(Op):
    """A token that is ready once all the operands are."""

    def infer(self, *tokens: Shape) -> Shape:
        for position, token in enumerate(tokens):
            check_same(f"operand {position}", token, TOKEN)
        return TOKEN


@opcode("add-dependency", traits=Trait.NO_WORK)
class AddDependency(Op):
    """The first operand, once the second is ready."""

    def infer(self, operand: Shape, token: Shape) -> Shape:
        check_same("operand 1", token, TOKEN)
        return operand.without_layout()


@opcode("opt-barrier", traits=Trait.NO_WORK)
class OptBarrier(Op):
    """The operand. No pass may move work across it."""

    def infer(self, operand: Shape) -> Shape:
        return operand.without_layout()


@opcode("domain")
class Domain(Op):
    """The operand, at the border between two shardings."""

    domain: Verbatim

    def infer(self, operand: Shape) -> Shape:
        return operand.without_layout()


def _check_literal(literal: Literal) -> None:
    if (stored := literal.stored_bytes) is None:
        for part in literal.data if isinstance(literal.data, tuple) else ():
            _check_literal(part)
    elif stored != literal.shape.nbytes:
        raise ShapeError(f"a literal of {literal.shape} has {stored} bytes, not {literal.shape.nbytes}")
