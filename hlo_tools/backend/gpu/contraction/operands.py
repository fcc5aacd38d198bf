"""What the operands of a GEMM allow: whether tensor cores can take them, and how they can be copied."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlo_tools.analysis.accesses import live_reads
from hlo_tools.analysis.affine import Index, Point, Var, flattened, index_of, unflattened, vars_of
from hlo_tools.analysis.contractions import Contraction, GemmOperand, Loops, contraction_of, substituted, trip_count
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.loop_ir.nodes import MatrixElement
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Precision
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import BF16, F16, F32, S8, U8, ElementType

ACCESS_BYTES = 16  # of the widest load or store

# For each type that tensor cores take: what memory holds, and the first compute capability that has it.
_MATRIX_TYPES: dict[MatrixElement, tuple[ElementType, int]] = {
    "f16": (F16, 70),
    "bf16": (BF16, 80),
    "tf32": (F32, 80),
    "s8": (S8, 72),
    "u8": (U8, 72),
}
_ASYNC_CAPABILITY = 80
_LEAST_ASYNC_BYTES = 4


def matrix_element(hero: Instruction, device: GpuModel) -> MatrixElement | None:
    """The type in which tensor cores would take the operands, if they may."""
    return next((x for x in _matrix_elements(hero) if device.capability >= _MATRIX_TYPES[x][1]), None)


def _matrix_elements(hero: Instruction) -> Iterator[MatrixElement]:
    """Those that hold every value of both operands, and then TF32 if the module asks for it."""
    sums, types = accumulator_type(hero.array.type), [x.array.type for x in hero.operands]
    for name, (type, _) in _MATRIX_TYPES.items():
        has_sums = sums is F32 if type.is_float else sums.is_integer and sums.bits == 32
        if has_sums and (_asks_for_tf32(hero.op) if name == "tf32" else all(_holds(type, x) for x in types)):
            yield name


def _holds(type: ElementType, source: ElementType) -> bool:
    if type.is_integer:
        return source.is_integer and type.limits[0] <= source.limits[0] and source.limits[1] <= type.limits[1]
    return source is type or (source.bits <= 8 and (source.format is None or source.format.signed))


def _asks_for_tf32(op: ops.Dot | ops.Convolution) -> bool:
    return str(op.algorithm) == "dot_tf32_tf32_f32" or set(op.operand_precision) == {Precision.HIGH}


def memory_type(element: MatrixElement) -> ElementType:
    return _MATRIX_TYPES[element][0]


def gemm_of(hero: Instruction, element: MatrixElement | None, *, swapped: bool) -> Contraction:
    """Its operands have the type that shared memory holds: that of the tensor cores, or else that of the sums."""
    c = contraction_of(hero, memory_type(element) if element else None)
    return c.swapped() if swapped else c


def loop_values(loops: Loops, number: Index) -> dict[Var, Index]:
    """The values of nested loops in the iteration with this number."""
    return dict(zip(loops, unflattened(number, [loop.size for loop in loops]), strict=True))


# Runs: adjacent iterations of some loops, which one thread takes


def point_in_run(point: Point, loops: Loops, lane: Var) -> Point:
    """The point in any run of `lane.size` iterations, a number that divides their count."""
    number = index_of(Var(trip_count(loops) // lane.size)) * lane.size + index_of(lane)
    return substituted(point, {loop: index_of(loop) for loop in vars_of(point)} | loop_values(loops, number))


def is_aligned_run(offset: Index, lane: Var) -> bool:
    """Whether the lanes are adjacent, and the first is at a multiple of their number."""
    first = offset - index_of(lane)
    return lane not in first.vars and all(n % lane.size == 0 for n in (first.constant, *first.terms.values()))


def run_widths(loops: Loops, most: int) -> list[int]:
    """The powers of two that divide the count of iterations, the largest first."""
    return [1 << n for n in reversed(range(most.bit_length())) if trip_count(loops) % (1 << n) == 0]


class PlainRead(NamedTuple):
    """An element of a parameter, or zero where a guard is negative."""

    parameter: Instruction[ops.Parameter]
    offset: Index
    guards: tuple[Index, ...]


def plain_read(instr: Instruction, point: Point) -> PlainRead | None:
    """None unless the element is only moved there, through views and through padding with zeros."""
    guards: tuple[Index, ...] = ()
    while not isinstance(instr.op, ops.Parameter):
        reads = live_reads(instr, point) if instr.op.traits & Trait.MOVES_DATA else []
        if not reads or isinstance(instr.op, ops.DynamicUpdateSlice):
            return None
        if reads[0].guards and not (isinstance(instr.op, ops.Pad) and _is_zero(instr.operands[1])):
            return None
        instr, point, guards = reads[0].operand, reads[0].point, guards + reads[0].guards
    return PlainRead(instr, flattened(point, instr.array.dims), guards)


def _is_zero(x: Instruction) -> bool:
    return isinstance(x.op, ops.Constant) and x.op.literal.data == bytes(x.array.type.itemsize)


def can_copy_async(operand: GemmOperand, loops: Loops, width: int, device: GpuModel) -> bool:
    """Whether `cp.async` can move each run of `width` iterations of these loops."""
    if device.capability < _ASYNC_CAPABILITY or width * operand.instr.array.type.itemsize < _LEAST_ASYNC_BYTES:
        return False
    lane = Var(width)
    read = plain_read(operand.instr, point_in_run(operand.point, loops, lane))
    return read is not None and is_aligned_run(read.offset, lane) and lane not in vars_of(read.guards)
