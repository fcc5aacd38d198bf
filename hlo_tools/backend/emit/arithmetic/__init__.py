"""Every elementwise operation on every element type, as loop IR.

Operands may be scalars or vectors, mixed freely. A result is a scalar if all that it depends on is.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.backend.emit.arithmetic import complexes, floats, integers
from hlo_tools.backend.emit.arithmetic.conversions import bitcast, convert, stochastic_convert
from hlo_tools.backend.emit.elements import Element, select_element
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import ElementType

__all__ = ["apply", "convert"]


def apply(
    b: LoopBuilder,
    op: Op,
    result_type: ElementType,
    operand_types: Sequence[ElementType],
    operands: Sequence[Element],
) -> Element:
    """The result of an elementwise operation, rounded or wrapped to its type."""
    type = operand_types[0]
    match op:
        case ops.Copy():
            return operands[0]
        case ops.Select():
            return select_element(b, operands[0][0], operands[1], operands[2])
        case ops.Convert():
            return convert(b, operands[0], type, result_type)
        case ops.BitcastConvert():
            return bitcast(b, operands[0], type, result_type)
        case ops.StochasticConvert() if result_type.is_integer:
            return (stochastic_convert(b, operands[0][0], operands[1][0], type, result_type),)
        case ops.Complex():
            return (*operands[0], *operands[1])
        case ops.Clamp():
            low, x, high = operands
            raised = apply(b, ops.Maximum(), type, (type, type), (x, low))
            return apply(b, ops.Minimum(), type, (type, type), (raised, high))
    result: Element | None
    if type.is_complex:
        result = complexes.apply(b, op, operands)
    else:
        value = (floats if type.is_float else integers).apply(b, op, type, [x for (x,) in operands])
        result = (value,) if value else None
    if result is None:
        raise UnsupportedError(f"{op.opcode} from {type} to {result_type} is not supported")
    return result
