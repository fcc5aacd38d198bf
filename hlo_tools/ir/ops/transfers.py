"""Feeds, point-to-point transfers and asynchronous operations."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING

from hlo_tools.errors import ShapeError
from hlo_tools.ir.attributes import OperandAlias
from hlo_tools.ir.op import Op, Trait, attributes, opcode
from hlo_tools.ir.ops.checks import check_array, check_callee, check_same, one_or_tuple, split_result
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import U32

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation


@attributes
class Transfer(Op):
    traits = Trait.SIDE_EFFECT
    channel_id: int | None = None
    is_host_transfer: bool = False

    def check_finishes(self, start: Transfer) -> None:
        """This op, a send-done or recv-done, must be the other half of `start`."""
        if self.opcode != f"{start.opcode}-done":
            raise ShapeError(f"it cannot finish a {start.opcode}")
        for name in ("channel_id", "is_host_transfer"):
            if (own := getattr(self, name)) != (expected := getattr(start, name)):
                raise ShapeError(f"{name} is {own}, but that of its {start.opcode} is {expected}", attribute=name)


@opcode("send")
class Send(Transfer):
    """Gives (data, context, token)."""

    def infer(self, data: Shape, token: Shape) -> Shape:
        check_same("operand 1", token, TOKEN)
        return _in_flight(data)


@opcode("send-done")
class SendDone(Transfer):
    def infer(self, sending: Shape) -> Shape:
        _data_in_flight("the operand", sending)
        return TOKEN


@opcode("recv")
class Recv(Transfer):
    """Gives (data, context, token)."""

    def check(self, result: Shape, token: Shape) -> None:
        check_same("the operand", token, TOKEN)
        _check_received(_data_in_flight("the result", result))


@opcode("recv-done")
class RecvDone(Transfer):
    def infer(self, receiving: Shape) -> Shape:
        return one_or_tuple((_data_in_flight("the operand", receiving), TOKEN))


@opcode("infeed", traits=Trait.SIDE_EFFECT)
class Infeed(Op):
    """Gives (data, token)."""

    infeed_config: str = ""

    def check(self, result: Shape, token: Shape) -> None:
        check_same("the operand", token, TOKEN)
        data, last = split_result("the result", result, 2)
        check_same("the last part of the result", last, TOKEN)
        _check_received(data)


@opcode("outfeed", traits=Trait.SIDE_EFFECT)
class Outfeed(Op):
    outfeed_shape: Shape | None = None
    outfeed_config: str = ""

    def infer(self, data: Shape, token: Shape) -> Shape:
        check_same("operand 1", token, TOKEN)
        check_same("outfeed_shape", self.outfeed_shape or data, data, "outfeed_shape")
        return TOKEN


@opcode("copy-start")
class CopyStart(Op):
    """Gives (copy, operand, context)."""

    cross_program_prefetch_index: int | None = None

    def infer(self, operand: Shape) -> Shape:
        return one_or_tuple((operand, operand, ArrayShape(U32)))


@opcode("copy-done")
class CopyDone(Op):
    def infer(self, copying: Shape) -> Shape:
        copy, source, _ = split_result("the operand", copying, 3)
        check_same("the copy", copy, source)
        return copy.without_layout()


@opcode("async-start", traits=Trait.CONTROL_FLOW)
class AsyncStart(Op):
    """Begins a call. Gives ((operands), result, context...), where updates may bind more operands and the result."""

    _: KW_ONLY
    async_execution_thread: str = "main"
    calls: Computation
    output_to_operand_aliasing: tuple[OperandAlias, ...] = ()

    def check(self, result: Shape, *operands: Shape) -> None:
        bound, output = _async_state("the result", result)
        check_same("the first part of the result", TupleShape(bound), TupleShape(operands))
        check_callee(
            "calls",
            self.calls,
            operands + self.calls.signature.parameters[len(operands) :],
            None if output is TupleShape() else output,
        )

    def check_bound(self, state: Shape) -> None:
        """By its last step, the operation must have all its callee's operands and room for the result."""
        check_callee("calls", self.calls, *_async_state("the operand", state))


@opcode("async-update")
class AsyncUpdate(Op):
    output_to_operand_aliasing: tuple[OperandAlias, ...] = ()

    def check(self, result: Shape, state: Shape, *operands: Shape) -> None:
        bound, output = _async_state("operand 0", state)
        now_bound, new_output = _async_state("the result", result)
        check_same("the first part of the result", TupleShape(now_bound), TupleShape(bound + operands))
        if output is not TupleShape():
            check_same("the second part of the result", new_output, output)


@opcode("async-done")
class AsyncDone(Op):
    def infer(self, state: Shape) -> Shape:
        return _async_state("the operand", state)[1].without_layout()


def _check_received(data: Shape) -> None:
    for _, leaf in data.leaves():
        if leaf is not TOKEN:  # XLA feeds a token where the data itself is empty
            check_array("each part of the data", leaf)


def _in_flight(data: Shape) -> Shape:
    return one_or_tuple((data, ArrayShape(U32), TOKEN))


def _data_in_flight(what: str, transfer: Shape) -> Shape:
    data = split_result(what, transfer, 3)[0]
    check_same(what, transfer, _in_flight(data))
    return data


def _async_state(what: str, state: Shape) -> tuple[tuple[Shape, ...], Shape]:
    match state:
        case TupleShape([TupleShape(operands), output, *_]):
            return operands, output
    raise ShapeError(f"{what} must have the form ((operands), result, context...), but is {state}")
