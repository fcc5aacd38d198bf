"""Rewrites in a module that can tell NaNs apart. In a result all NaNs are equal, but a user may see their bits."""

from __future__ import annotations

from collections.abc import Iterator

from hlo_tools.debug.proof.signatures import leaves
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import integer_type

_ON_BITS = (ops.Abs, ops.Negate, ops.Select, ops.Real, ops.Imag, ops.Complex, ops.BitcastConvert, ops.Map, ops.Sort)
_COPYING = Trait.MOVES_DATA | Trait.NO_WORK | Trait.CONTROL_FLOW


def observes_nan_bits(module: Module) -> bool:
    return any(map(tells_nans_apart, module.instructions()))


def tells_nans_apart(instr: Instruction) -> bool:
    """Whether the sign or the payload of a NaN in an operand may change more than a NaN. Callees do not count."""
    from hlo_tools.debug.proof.operations import sees_nan_bits

    op = instr.op
    if not any(map(_may_be_nan, instr.operands)):
        return False
    if op.traits & Trait.ELEMENTWISE and instr.shape.is_array:  # a copy may take a tuple
        return sees_nan_bits(op, instr.array.type, instr.operands[0].array.type)
    if isinstance(op, ops.CustomCall):
        return not op.custom_call_target.startswith("lapack_")
    return isinstance(op, ops.TopK | ops.Unknown | ops.Bitcast | ops.BitcastConvert)


def _may_be_nan(instr: Instruction) -> bool:
    return any(array.type.is_inexact for array in instr.shape.arrays())


def defines_nan_bits(instr: Instruction) -> bool:
    """Whether it copies or sets them. Arithmetic leaves them open, so any NaN may replace one of its results."""
    return _may_be_nan(instr) and (isinstance(instr.op, _ON_BITS) or bool(instr.op.traits & _COPYING))


def with_bits_as_results(module: Module) -> Module:
    """A copy that gives each float as an integer."""
    module = Module(
        module.name, module.entry.clone(), replica_count=module.replica_count, num_partitions=module.num_partitions
    )
    b = Builder(module.entry)
    b.finish(b.tuple_of([bits for leaf in list(leaves(b, module.entry.root)) for bits in _bits(b, leaf)]))
    return module


def _bits(b: Builder, x: Instruction) -> Iterator[Instruction]:
    if not isinstance(x.shape, ArrayShape) or not x.shape.type.is_inexact:
        yield x
    elif x.shape.type.is_complex:
        yield from (bits for part in (ops.Real(), ops.Imag()) for bits in _bits(b, b.emit(part, x)))
    elif x.shape.type.bits.bit_count() > 1:  # no integer is as wide, and such floats have no NaN
        yield x
    else:
        yield b.emit(ops.BitcastConvert(), x, shape=x.shape.with_type(integer_type(x.shape.type.bits, signed=False)))
