"""What it costs to compute a value again, and what it costs to keep it in memory instead."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from hlo_tools.analysis.accesses import element_cost
from hlo_tools.analysis.fusions import is_fusible, is_hero
from hlo_tools.analysis.index_maps import dims_of, reduction_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape, Shape

_REPEATED_CODE = 24  # instructions that may be compiled again to spare a kernel


class MachineModel(NamedTuple):
    """What the fusion pass knows of the hardware, by default a CPU's. Costs count simple operations on one element."""

    memory_cost: int = 3  # of loading or storing an element
    kernel_cost: int = 400  # of one more kernel in the program
    row_bytes: int = 128 * 1024  # the longest row that a kernel keeps in fast memory
    parallel_rows: int = 8  # so many rows keep the cores busy
    serial_work: int = 65536  # elements that are not worth sharing among cores
    copies_tiles: bool = False  # whether a GEMM is much quicker on operands that are in memory than on computed ones
    fills_scatters: bool = False  # whether a scatter's kernel can fill its result with a constant first
    copies_operands: bool = True  # whether a wide concatenate of arrays in memory has a kernel that only copies them
    fuses_attention: bool = True  # whether one kernel can hold two dots and the work on the rows between them
    factorises: bool = True  # whether the LAPACK calls that are marked as generated have kernels
    streams_weights: bool = True  # whether a thin dot has a kernel that reads and decodes each weight just once
    generates_ffts: bool = True  # whether an FFT has a kernel; otherwise it runs on the host
    rounds_to_bf16: bool = False  # whether that costs less than to keep the rounded value


CPU = MachineModel()


class Estimate(NamedTuple):
    """For one element, with the operands that would be fused into it."""

    cost: float
    code: int  # instructions that emit something
    loads: float  # the part of the cost that is memory traffic

    def is_free(self, machine: MachineModel) -> bool:
        """Whether computing it costs less than loading it, so that even a stored copy is no use."""
        return self.code == 0 and self.cost < machine.memory_cost

    def cached(self) -> Estimate:
        """For a second visit within one kernel, which finds the operands in the cache."""
        return Estimate(self.cost - self.loads / 2, self.code, self.loads / 2)


def is_scalar_constant(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.Constant) and instr.op.literal.is_known and _is_one_element(instr.shape)


def _is_one_element(shape: Shape) -> bool:
    return isinstance(shape, ArrayShape) and shape.size == 1


def estimates(order: Iterable[Instruction], machine: MachineModel) -> dict[Instruction, Estimate]:
    """Of the scalar constants, and of all that is fusible and no hero."""
    found: dict[Instruction, Estimate] = {}
    load = Estimate(machine.memory_cost, 0, machine.memory_cost)
    for instr in order:
        if is_scalar_constant(instr):
            found[instr] = Estimate(0, 0, 0)
        elif is_fusible(instr) and not is_hero(instr):
            found[instr] = _estimate(instr, found, load)
    return found


def _estimate(instr: Instruction, found: dict[Instruction, Estimate], load: Estimate) -> Estimate:
    size, steps = math.prod(dims_of(instr)), math.prod(reduction_sizes(instr))
    own = element_cost(instr)
    cost, code, loads = own * steps, int(own > 0 or isinstance(instr.op, ops.Gather)), 0.0
    for operand in set(instr.operands):
        known, operand_size = found.get(operand, load), math.prod(dims_of(operand))
        # One that is shared, or repeated by a broadcast, will be in memory unless it is nearly free.
        if (len(operand.users) > 1 or operand_size < size) and known.cost > load.cost + 2:
            known = load
        share = min(steps, operand_size / size)
        cost, code, loads = cost + known.cost * share, code + known.code, loads + known.loads * share
    return Estimate(cost, code, loads)


def is_repeatable(instr: Instruction) -> bool:
    """Whether every copy gives the same bits. Each kernel sums a long reduction in an order of its own."""
    return math.prod(reduction_sizes(instr)) < 4 or not any(leaf.type.is_inexact for leaf in instr.shape.arrays())


def is_worth_repeating(estimate: Estimate, size: int, evaluations: int, copies: int, machine: MachineModel) -> bool:
    """If it is fused, `evaluations` elements are computed, by `copies` places in the code."""
    if (copies - 1) * estimate.code > _REPEATED_CODE:
        return False
    return (evaluations - size) * estimate.cost <= machine.memory_cost * (size + evaluations) + machine.kernel_cost
