"""The routines around an FFT's passes: copying, multiplying and transposing blocks, and untangling real transforms.

Each takes a source and a destination, which are rows of adjacent elements with strides in bytes, and which are apart.
"""

from __future__ import annotations

from typing import Literal

from hlo_tools.backend.cpu.fft.vectors import ComplexVector, covering_loop, product, strided
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Function, Value
from hlo_tools.backend.target import Target

_BLOCKS = (PTR, I64, PTR, I64, I64, I64)  # the source and its stride, the destination and its stride, rows, columns

Conversion = Literal["complex", "from_real", "to_real"]
Factors = Literal["columns", "rows", "both"]


def copy(target: Target, vector: ComplexVector, conversion: Conversion) -> Function:
    """It also multiplies by a real number."""
    b = LoopBuilder(target, (*_BLOCKS, vector.real))
    source, source_stride, to, stride, rows, columns, scale = b.parameters
    source_parts, parts = 1 if conversion == "from_real" else 2, 1 if conversion == "to_real" else 2
    with b.loop(0, rows) as row, covering_loop(b, 0, columns, vector.lanes) as column:
        address = b.offset(b.offset(source, row * source_stride), column * source_parts, vector.real)
        x = b.load(address, vector.real.vector(vector.lanes * source_parts)) * scale
        if conversion == "from_real":
            x = _with_zero_imaginary_parts(b, vector, x)
        elif conversion == "to_real":
            x = b.shuffle(x, x, range(0, x.lanes, 2))
        b.store(b.offset(b.offset(to, row * stride), column * parts, vector.real), x)
    return b.finish()


def _with_zero_imaginary_parts(b: LoopBuilder, vector: ComplexVector, x: Value) -> Value:
    if x.lanes == 1:
        return b.insert(b.constant(vector.type, 0), 0, x)
    return b.shuffle(x, b.constant(x.type, 0), (n // 2 + n % 2 * x.lanes for n in range(2 * x.lanes)))


def clear(target: Target, vector: ComplexVector) -> Function:
    b = LoopBuilder(target, _BLOCKS[2:])
    to, stride, rows, columns = b.parameters
    with b.loop(0, rows) as row, covering_loop(b, 0, columns * vector.itemsize, vector.nbytes) as at:
        b.store(b.offset(b.offset(to, row * stride), at), b.constant(vector.type, 0))
    return b.finish()


def multiply(target: Target, vector: ComplexVector, factors: Factors) -> Function:
    """By a block of factors, whose stride may be 0; by one factor for each row; or by both."""
    b = LoopBuilder(target, (*_BLOCKS, PTR, I64, PTR))
    source, source_stride, to, stride, rows, columns, table, table_stride, row_factors = b.parameters
    with b.loop(0, rows) as row:
        shared = vector.broadcast(b, b.offset(row_factors, row * vector.itemsize)) if factors != "columns" else None
        with covering_loop(b, 0, columns * vector.itemsize, vector.nbytes) as at:
            x = b.load(b.offset(b.offset(source, row * source_stride), at), vector.type)
            if factors != "rows":
                x = product(b, x, b.load(b.offset(b.offset(table, row * table_stride), at), vector.type))
            b.store(b.offset(b.offset(to, row * stride), at), product(b, x, shared) if shared else x)
    return b.finish()


def transpose(target: Target, vector: ComplexVector) -> Function:
    """In square tiles, each by exchanging blocks of half the size, then of a quarter, and so on."""
    b, size = LoopBuilder(target, _BLOCKS), vector.lanes
    source, source_stride, to, stride, rows, columns = b.parameters
    with covering_loop(b, 0, rows, size) as row, covering_loop(b, 0, columns, size) as column:
        corner = b.offset(b.offset(source, row * source_stride), column * vector.itemsize)
        tile = [b.load(pointer, vector.type) for pointer in strided(b, corner, source_stride, size)]
        for distance in (1 << n for n in range(size.bit_length() - 1)):
            low = [n + 2 * (size - distance) * bool(n // 2 & distance) for n in range(2 * size)]
            tile = [
                b.shuffle(tile[n & ~distance], tile[n | distance], (lane + 2 * (n & distance) for lane in low))
                for n in range(size)
            ]
        corner = b.offset(b.offset(to, row * vector.itemsize), column * stride)
        for pointer, x in zip(strided(b, corner, stride, size), tile, strict=True):
            b.store(pointer, x)
    return b.finish()


def untangle(target: Target, vector: ComplexVector) -> Function:
    """Between the spectrum of 2n real numbers and that of the n complex ones that lie in the same memory.

    With s and d the sum and the difference of x[k] and conj x[n - k], y[k] = scale s + table[k] d and
    y[n - k] = conj(scale s - table[k] d). It does so for a range of k, which lies between 1 and n / 2.
    """
    b = LoopBuilder(target, (*_BLOCKS, I64, I64, PTR, vector.real))
    source, source_stride, to, stride, rows, n, start, stop, table, scale = b.parameters
    conjugating = vector.repeated(b, 1, -1)

    def mirrored(x: Value) -> Value:
        return b.shuffle(x, x, (lane ^ x.lanes - 2 for lane in range(x.lanes))) * conjugating

    with b.loop(0, rows) as row, covering_loop(b, start, stop, vector.lanes) as k:
        front, back = k * vector.itemsize, (n - (vector.lanes - 1) - k) * vector.itemsize
        inputs, outputs = b.offset(source, row * source_stride), b.offset(to, row * stride)
        x, y = b.load(b.offset(inputs, front), vector.type), mirrored(b.load(b.offset(inputs, back), vector.type))
        even, odd = (x + y) * scale, product(b, x - y, b.load(b.offset(table, front), vector.type))
        b.store(b.offset(outputs, back), mirrored(even - odd))
        b.store(b.offset(outputs, front), even + odd)
    return b.finish()
