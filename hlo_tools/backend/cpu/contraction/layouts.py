"""How a GEMM's operands and result lie in memory, which decides whether a microkernel can use them in place.

These are facts, not choices: `choose` picks among the layouts that are possible, and `kernel` refuses any other.
"""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import FloorDiv, Index, Var, flattened, index_of, vars_of
from hlo_tools.analysis.contractions import VIEWS, Contraction, GemmOperand, substituted
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.backend.cpu.contraction.blocks import BlockedGemm, CacheBlock, LoopValues, Strides, advanced
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction


class RhsStrides(NamedTuple):
    """Element (k, n) of the tile that begins at column j lies at `j * column + k * row + n`."""

    row: int
    column: int


def with_affine_k(c: Contraction) -> Contraction:
    """Split each loop of K where a reshape joined dimensions that lie apart, such as attention's heads and features.

    The operand can then be read in place across the seam.
    """
    for side in ("lhs", "rhs"):
        operand = getattr(c, side)
        for access in Trace([(operand.instr, operand.point)], lambda instr, point: False).accesses:
            for atom in access.offset.terms:
                for loop in c.k:
                    if isinstance(atom, FloorDiv) and atom.dividend == index_of(loop) and loop.size % atom.divisor == 0:
                        c = _split_k_loop(c, loop, atom.divisor)
    return c


def _split_k_loop(c: Contraction, loop: Var, inner_size: int) -> Contraction:
    outer, inner = Var(loop.size // inner_size), Var(inner_size)
    values = {x: index_of(x) for x in vars_of(c.lhs.point + c.rhs.point)}
    values[loop] = index_of(outer) * inner_size + index_of(inner)
    lhs, rhs = (x._replace(point=substituted(x.point, values)) for x in (c.lhs, c.rhs))
    return c._replace(lhs=lhs, rhs=rhs, k=tuple(y for x in c.k for y in ((outer, inner) if x is loop else (x,))))


def before_conversion(operand: GemmOperand) -> GemmOperand:
    x = operand.instr
    while isinstance(x.op, ops.Convert):
        x = x.operands[0]
    return operand._replace(instr=x)


def viewed_parameter(operand: GemmOperand) -> Instruction | None:
    """The fusion's parameter, if the operand only rearranges one."""
    x = operand.instr
    while isinstance(x.op, VIEWS):
        x = x.operands[0]
    return x if isinstance(x.op, ops.Parameter) else None


def offsets_in(parameter: Instruction, operand: GemmOperand, at: LoopValues) -> list[Index]:
    """Where the operand's element reads the parameter."""
    trace = Trace([(operand.instr, substituted(operand.point, at))], lambda instr, point: False)
    return [access.offset for access in trace.accesses if access.instr is parameter]


def strides_in_place(gemm: BlockedGemm, operand: GemmOperand, *blocks: CacheBlock) -> Strides | None:
    """Of the operand's loops, if it is a view of a parameter whose offset is affine within every cache block."""
    if (parameter := viewed_parameter(operand)) is None:
        return None
    origin = {loop: index_of(loop) for loop in gemm.contraction.batch}
    for block in blocks:
        origin |= block.any_origin()
    steps = {loop: Var(extent) for block in blocks for loop, extent in block.extents.items()}
    offsets = offsets_in(parameter, operand, advanced(origin, {loop: index_of(x) for loop, x in steps.items()}))
    return _strides(offsets[0], steps) if len(offsets) == 1 else None


def rhs_as_matrix(gemm: BlockedGemm, strides: Strides, lanes: int) -> RhsStrides | None:
    """If the rows of a block are whole, contiguous vectors at a constant distance."""
    row = gemm.k.stride(strides)
    return RhsStrides(row, 1) if row is not None and gemm.n.stride(strides) == 1 and gemm.n.size % lanes == 0 else None


def rhs_as_panels(gemm: BlockedGemm, strides: Strides, lanes: int) -> RhsStrides | None:
    """If the innermost loop of N runs across a contiguous panel, and the outer ones from one panel to the next."""
    width = gemm.n.innermost_extent
    if not gemm.n.extents or gemm.k.stride(strides) != width or width % lanes:
        return None
    *outer, (innermost, _) = gemm.n.extents.items()
    panel = CacheBlock.of(dict(outer)).stride(strides)
    return RhsStrides(width, panel // width) if panel and panel % width == 0 and strides[innermost] == 1 else None


def can_accumulate_in_result(gemm: BlockedGemm, body: Computation, hero: Instruction, lanes: int) -> bool:
    """There must be no epilogue, and whole vectors must fit there."""
    c, m, n, k = gemm
    if outputs_of(body) != (hero,) or hero.array.type is not c.accumulator or n.size % lanes:
        return False
    if k.count > 1 and (m.overlaps or n.overlaps):  # two blocks may both store a finished sum, but not both add to it
        return False
    return stride_in_result(gemm, hero) is not None


def stride_in_result(gemm: BlockedGemm, hero: Instruction) -> int | None:
    """Of the rows of an output block, if they are contiguous and evenly spaced there."""
    c, m, n, _ = gemm
    strides = _strides(flattened(c.result, hero.array.dims), {loop: loop for loop in c.m + c.n})
    return m.stride(strides) if strides is not None and n.stride(strides) == 1 else None


def _strides(offset: Index, steps: dict[Var, Var]) -> Strides | None:
    """`steps` has the variable that stands for each loop in the offset."""
    strides = {loop: stride for loop, step in steps.items() if (stride := offset.stride(step)) is not None}
    return strides if len(strides) == len(steps) else None
