"""The FFT calls of JAX 0.4 and earlier on the CPU. Their first operand is a FlatBuffers table that describes them."""

from __future__ import annotations

import math
import struct

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FftType
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import F64
from hlo_tools.passes.library.forms import Call, constant_of, operands, result_shape, results
from hlo_tools.passes.library.table import library_call


class _Descriptor:
    """A table's fields go by their numbers in its schema. One that is zero may be left out."""

    def __init__(self, x: Instruction) -> None:
        self._data = constant_of(x, "the descriptor").tobytes()
        self._table = int(self._read("I", 0))
        self._offsets = self._table - int(self._read("i", self._table))

    def scalar(self, field: int, format: str) -> float:
        place = self._place(field)
        return self._read(format, place) if place else 0

    def words(self, field: int) -> list[int]:
        if not (place := self._place(field)):
            return []
        start = place + int(self._read("I", place))
        return [int(self._read("I", start + 4 + 4 * i)) for i in range(int(self._read("I", start)))]

    def _place(self, field: int) -> int | None:
        entry = 4 + 2 * field
        offset = int(self._read("H", self._offsets + entry)) if entry < self._read("H", self._offsets) else 0
        return self._table + offset if offset else None

    def _read(self, format: str, place: int) -> float:
        if not 0 <= place <= len(self._data) - struct.calcsize(format):
            raise UnsupportedError("the descriptor is damaged")
        value: float = struct.unpack_from(f"<{format}", self._data, place)[0]
        return value


@library_call("ducc_fft", "pocketfft")
def static_fft(instr: Call, b: Builder) -> Instruction:
    table, x = operands(instr, 2)
    descriptor = _Descriptor(table)
    scale = b.constant(F64, descriptor.scalar(7, "d"))
    return _transform(instr, b, x, descriptor.words(5), bool(descriptor.scalar(6, "B")), scale)


@library_call("dynamic_ducc_fft")
def dynamic_fft(instr: Call, b: Builder) -> Instruction:
    """The sizes and strides among the operands only repeat the shapes."""
    table, x, _, _, _, scale = operands(instr, 6)
    descriptor = _Descriptor(table)
    scale = b.convert(b.reshape(scale, ()), F64)
    return _transform(instr, b, x, descriptor.words(3), bool(descriptor.scalar(4, "B")), scale)


def _transform(
    instr: Call, b: Builder, x: Instruction, axes: list[int], is_forward: bool, scale: Instruction
) -> Instruction:
    """DUCC multiplies the plain sums by `scale`, where `fft` divides an inverse transform by its length."""
    result = result_shape(instr, 0)
    if not axes or axes != list(range(result.rank))[-len(axes) :]:
        raise UnsupportedError(f"the axes {axes} are not the last dimensions of {result}")
    if x.array.type.is_complex and result.type.is_complex:
        kind = FftType.FFT if is_forward else FftType.IFFT
    elif is_forward == result.type.is_complex:
        kind = FftType.RFFT if is_forward else FftType.IRFFT
    else:
        raise UnsupportedError("a transform must go forward from real numbers, or backward to them")
    lengths = (x.array if is_forward else result).dims[-len(axes) :]
    y = b.emit(ops.Fft(kind, lengths), x)
    applied = 1 if is_forward else 1 / max(math.prod(lengths), 1)
    return results(instr, b, [_scaled(b, y, b.convert(scale / applied, y.array.type.real))])


def _scaled(b: Builder, x: Instruction, factor: Instruction) -> Instruction:
    """Each part by itself, as a complex product would turn an infinity into NaN."""
    if not x.array.type.is_complex:
        return x * factor
    return b.emit(ops.Complex(), *(_scaled(b, b.emit(part, x), factor) for part in (ops.Real(), ops.Imag())))
