"""Native code for the operations of tensor cores. `matrix_rendering.py` calls it.

Fragments are opaque, so the simulator has a layout of its own for a warp's operands: each thread holds one run of
adjacent bytes. The products of one operation are summed exactly enough, in f64, and then rounded once.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

from hlo_tools.backend.emit.arithmetic.narrow_floats import widen
from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.math.primitives import from_bits, is_nan, to_bits
from hlo_tools.backend.gpu.device import WARP, WARPGROUP
from hlo_tools.backend.gpu.simulator.accesses import unpacked_access
from hlo_tools.backend.gpu.simulator.async_copies import checked_shared
from hlo_tools.backend.gpu.simulator.state import StructView, report
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import (
    DOUBLE,
    FLOAT,
    I32,
    I64,
    MATRIX_FORMATS,
    MATRIX_SIZE,
    PTR,
    SWIZZLE_BYTES,
    Function,
    MatrixElement,
    MatrixLayout,
    Value,
)
from hlo_tools.backend.target import Target
from hlo_tools.ir.types import BF16, F16, F32, S8, U8
from hlo_tools.runtime.cuda.simulator_state import ADDRESS, Fault, GridState, ThreadState

_TYPES = {"f16": F16, "bf16": BF16, "tf32": F32, "s8": S8, "u8": U8}
_TF32_BITS, _GPU_NAN = -(1 << 13), 0x7FFFFFFF
_OPERAND_BYTES = MATRIX_SIZE * MATRIX_SIZE * 8  # as f64

# The number of the thread's next multiplication; then twice both operands, which only a warp's first thread uses. One
# thread may offer its next operands while another still reads the last ones.
EXCHANGE_BYTES = 8 + 4 * _OPERAND_BYTES


class WarpgroupState(ctypes.Structure):
    """A thread's part in the multiplication that is in flight. Like a copy, that ends as late as it may."""

    _fields_ = (
        ("finish", ADDRESS),  # the routine that computes it; null if there is none
        *(("a", ADDRESS), ("b", ADDRESS), ("a_access", ctypes.c_int64), ("b_access", ctypes.c_int64)),
        ("sums", ctypes.c_float * 128),
    )


def run_bytes(element: MatrixElement) -> int:
    """What each thread holds of a warp's operand."""
    return MATRIX_SIZE * MATRIX_FORMATS[element].k * MATRIX_FORMATS[element].itemsize // WARP


def _number(b: LoopBuilder, thread: Value, among: int) -> Value:
    return StructView(b, ThreadState, thread)["number"] & among - 1


def _run_place(b: LoopBuilder, thread: Value, element: MatrixElement, rows: int) -> tuple[Value, Value]:
    """The row in memory of a thread's run, and its first byte there. Banks are used as `ldmatrix` uses them."""
    byte = _number(b, thread, WARP) * run_bytes(element)
    piece = b.op("lshr", byte, 4)
    return piece & rows - 1, b.op("udiv", piece, rows) * 16 + (byte & 15)


def _sum_place(b: LoopBuilder, number: Value) -> tuple[Value, Value]:
    """The row and the column of the first sum of the thread with this number in its warp or warpgroup."""
    return b.op("udiv", number, WARP) * MATRIX_SIZE + b.op("lshr", number & WARP - 1, 2), (number & 3) * 2


SUM_PAIRS = ((0, 0), (8, 0), (0, 8), (8, 8))  # where a thread's pairs of sums are, from its first, in 16 by 16


def stored_rows(operand: str, element: MatrixElement, layout: MatrixLayout) -> int:
    return MATRIX_SIZE if (operand == "a") == (layout == "row") else MATRIX_FORMATS[element].k


def operand_address(target: Target, element: MatrixElement, rows: int) -> Function:
    """`(thread, matrix, stride)` gives the address of the thread's run."""
    b = LoopBuilder(target, (PTR, PTR, I64))
    thread, matrix, stride = b.parameters
    row, byte = _run_place(b, thread, element, rows)
    return b.finish(b.offset(matrix, row * stride * MATRIX_FORMATS[element].itemsize + byte))


def sums_address(target: Target) -> Function:
    """`(thread, matrix, stride)` gives the address of the thread's first sum."""
    b = LoopBuilder(target, (PTR, PTR, I64))
    thread, matrix, stride = b.parameters
    row, column = _sum_place(b, _number(b, thread, WARP))
    return b.finish(b.offset(matrix, row * stride + column, I32))


def check_matrix(target: Target) -> Function:
    """`(thread, matrix, access)`, once the thread has received the address that its warp's first thread has."""
    b = LoopBuilder(target, (PTR, PTR, I64))
    thread, (_, matrix, access) = StructView(b, ThreadState, b.parameters[0]), b.parameters
    site, _, alignment, _ = unpacked_access(b, access)
    address, grid = b.cast("ptrtoint", matrix, I64), StructView(b, GridState, thread["grid"])
    offset = address - b.cast("ptrtoint", grid["shared"], I64)
    for fault, applies in (
        (Fault.NOT_UNIFORM, b.compare("ne", address, thread["received"])),
        (Fault.OUT_OF_BOUNDS, b.compare("uge", offset, grid["shared_bytes"])),
        (Fault.MISALIGNED, b.compare("ne", offset & alignment - 1, 0)),
    ):
        with b.when(applies):
            report(b, thread, fault, site, offset)
    return b.finish()


def _as_double(b: LoopBuilder, element: MatrixElement, x: Value) -> Value:
    type = _TYPES[element]
    if type.is_integer:
        return b.cast("sitofp" if type.is_signed else "uitofp", x, DOUBLE)
    return b.cast("fpext", from_bits(to_bits(x) & _TF32_BITS) if type is F32 else widen(b, type, x), DOUBLE)


Reader = Callable[[Value, Value], Value]  # an element of an operand, by its index of M or N, and of K


def _added_products(b: LoopBuilder, c: Value, row: Value, column: Value, k: int, lhs: Reader, rhs: Reader) -> Value:
    """A thread's 8 sums in a matrix of 16 by 16, the first of which is at `row` and `column`."""

    def add(index: Value, sums: Sequence[Value]) -> list[Value]:
        xs = {i: lhs(row + i, index) for i in (0, 8)}
        ys = {j: rhs(column + j, index) for j in (0, 1, 8, 9)}
        products = (xs[i] * ys[j + second] for i, j in SUM_PAIRS for second in (0, 1))
        return [total + product for total, product in zip(sums, products, strict=True)]

    wide = b.cast("fpext" if c.type.is_float else "sitofp", c, DOUBLE)
    for lane, total in enumerate(b.for_loop(0, k, 1, [b.extract(wide, n) for n in range(c.lanes)], add)):
        wide = b.insert(wide, lane, total)
    if not c.type.is_float:
        return b.cast("trunc", b.cast("fptosi", wide, I64), I32)
    rounded = b.cast("fptrunc", wide, FLOAT)
    return from_bits(b.select(is_nan(rounded), _GPU_NAN, to_bits(rounded)))


# A warp's multiplication


def _exchanged(b: LoopBuilder, thread: Value, exchange: Value) -> list[Value]:
    """Where the warp's next operands go. Each is indexed by M or N, and then by K."""
    grid = StructView(b, GridState, StructView(b, ThreadState, thread)["grid"])
    first = b.offset(exchange, 8 - _number(b, thread, WARP) * (grid["stack_bytes"] + grid["frame_bytes"]))
    return [b.offset(first, ((b.load(exchange, I64) & 1) * 2 + side) * _OPERAND_BYTES) for side in (0, 1)]


def offer_operands(target: Target, element: MatrixElement, a_layout: MatrixLayout, b_layout: MatrixLayout) -> Function:
    """`(thread, exchange, a, b)`"""
    format = MATRIX_FORMATS[element]
    b = LoopBuilder(target, (PTR, PTR, format.fragment, format.fragment))
    thread, exchange, *fragments = b.parameters
    type = stored_type(_TYPES[element]).vector(format.fragment.lanes * 4 // format.itemsize)
    operands = zip("ab", fragments, (a_layout, b_layout), _exchanged(b, thread, exchange), strict=True)
    for operand, fragment, layout, matrix in operands:
        row, byte = _run_place(b, thread, element, stored_rows(operand, element, layout))
        values = _as_double(b, element, b.reinterpret(fragment, type))
        for lane in range(run_bytes(element) // format.itemsize):
            column = b.op("udiv", byte, format.itemsize) + lane
            free, k = (row, column) if (operand == "a") == (layout == "row") else (column, row)
            b.store(b.offset(matrix, free * MATRIX_SIZE + k, DOUBLE), b.extract(values, lane))
    return b.finish()


def multiply_offered(target: Target, element: MatrixElement) -> Function:
    """`(thread, exchange, c)` gives the new sums, once all threads of the warp have offered their operands."""
    b = LoopBuilder(target, (PTR, PTR, MATRIX_FORMATS[element].sums))
    thread, exchange, c = b.parameters

    def reader(matrix: Value) -> Reader:
        return lambda free, k: b.load(b.offset(matrix, free * MATRIX_SIZE + k, DOUBLE), DOUBLE)

    lhs, rhs = map(reader, _exchanged(b, thread, exchange))
    b.store(exchange, b.load(exchange, I64) + 1)
    row, column = _sum_place(b, _number(b, thread, WARP))
    return b.finish(_added_products(b, c, row, column, MATRIX_FORMATS[element].k, lhs, rhs))


# A warpgroup's multiplication


def _sums_of(b: LoopBuilder, state: StructView) -> Value:
    return b.offset(state.address, WarpgroupState.sums.offset)


def _check_operands(b: LoopBuilder, thread: Value, state: StructView) -> None:
    """Each thread answers for an equal share of their bytes."""
    for name in "ab":
        access = state[f"{name}_access"]
        share = b.offset(state[name], _number(b, thread, WARPGROUP) * unpacked_access(b, access)[3])
        checked_shared(b, thread, share, access)


def _finish(b: LoopBuilder, thread: Value, state: StructView, c: Value) -> Value:
    """The result of the multiplication that is in flight, or `c` if there is none."""

    def compute() -> list[Value]:
        b.call(state["finish"], thread, state.address)
        return [b.load(_sums_of(b, state), c.type)]

    return b.choose(b.compare("ne", b.cast("ptrtoint", state["finish"], I64), 0), compute, lambda: [c])[0]


def start_warpgroup(target: Target, lanes: int) -> Function:
    """`(thread, state, c, finish, a, b, a_access, b_access)` gives NaNs, which show a use before the wait."""
    b = LoopBuilder(target, (PTR, PTR, FLOAT.vector(lanes), PTR, PTR, PTR, I64, I64))
    (thread, _, c, *fields), state = b.parameters, StructView(b, WarpgroupState, b.parameters[1])
    b.store(_sums_of(b, state), _finish(b, thread, state, c))
    for name, value in zip(("finish", "a", "b", "a_access", "b_access"), fields, strict=True):
        state[name] = value
    _check_operands(b, thread, state)
    return b.finish(b.constant(c.type, float("nan")))


def wait_for_warpgroup(target: Target, lanes: int) -> Function:
    """`(thread, state, c)` gives the sums."""
    b = LoopBuilder(target, (PTR, PTR, FLOAT.vector(lanes)))
    (thread, _, c), state = b.parameters, StructView(b, WarpgroupState, b.parameters[1])
    sums = _finish(b, thread, state, c)
    state["finish"] = 0
    return b.finish(sums)


def finish_warpgroup(
    target: Target, element: MatrixElement, a_layout: MatrixLayout, b_layout: MatrixLayout, n: int, k: int
) -> Function:
    """`(thread, state)` adds the products to the sums in the state."""
    b = LoopBuilder(target, (PTR, PTR))
    thread, state = b.parameters[0], StructView(b, WarpgroupState, b.parameters[1])
    _check_operands(b, thread, state)
    grid = StructView(b, GridState, StructView(b, ThreadState, thread)["grid"])
    lhs = _swizzled_reader(b, grid, state["a"], element, k, is_k_major=a_layout == "row")
    rhs = _swizzled_reader(b, grid, state["b"], element, k, is_k_major=b_layout == "col")
    row, column = _sum_place(b, _number(b, thread, WARPGROUP))
    with b.loop(0, n // MATRIX_SIZE) as number:
        at = b.offset(_sums_of(b, state), number * 8, FLOAT)
        b.store(at, _added_products(b, b.load(at, FLOAT.vector(8)), row, column + number * MATRIX_SIZE, k, lhs, rhs))
    return b.finish()


def _swizzled_reader(
    b: LoopBuilder, grid: StructView, matrix: Value, element: MatrixElement, k_size: int, *, is_k_major: bool
) -> Reader:
    """As in the hardware, the swizzle is a function of the address. A bad address has been reported, and is clamped."""
    shared, last, side = grid["shared"], grid["shared_bytes"] - 2, SWIZZLE_BYTES // 2
    start = b.cast("ptrtoint", matrix, I64) - b.cast("ptrtoint", shared, I64)

    def read(free: Value, k: Value) -> Value:
        if is_k_major:
            block = b.op("udiv", free, 8) * (k_size // side) + b.op("udiv", k, side)
            row, column = block * 8 + (free & 7), k & side - 1
        else:
            row, column = b.op("udiv", free, side) * k_size + k, free & side - 1
        offset = start + row * SWIZZLE_BYTES + column * 2
        swizzled = b.op("umin", offset ^ b.op("lshr", offset, 3) & 0x70, last)
        return _as_double(b, element, b.load(b.offset(shared, swizzled), stored_type(_TYPES[element])))

    return read
