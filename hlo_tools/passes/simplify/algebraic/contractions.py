"""Rules for dot and convolution, whose dimension numbers can stand in for a transpose."""

from __future__ import annotations

from typing import Any

from hlo_tools.analysis.dimensions import dot_dimensions
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import DimLabels
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import F32, F64, PRED
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.shorthands import total

FOLDING_RULES = Rules()


@FOLDING_RULES.rule(ops.Dot)
def dot_of_transpose(instr: Instruction[ops.Dot], b: Builder) -> Instruction | None:
    """dot(transpose(x), y) -> dot(x, y), where the free dimensions of x keep their order"""
    for side, name in enumerate(("lhs", "rhs")):
        operands = list(instr.operands)
        match operands[side]:
            case Instruction(ops.Transpose(order), [x]):
                batch, free, summed = (tuple(order[d] for d in dims) for dims in dot_dimensions(instr, side))
                if list(free) == sorted(free):
                    operands[side] = x
                    op = instr.op.replace(**{f"{name}_batch_dims": batch, f"{name}_contracting_dims": summed})
                    return b.emit(op, *operands, shape=instr.shape)
    return None


@FOLDING_RULES.rule(ops.Transpose)
def transpose_of_dot(instr: Instruction[ops.Transpose], b: Builder) -> Instruction | None:
    """transpose(dot(x, y)) -> dot(y, x), where the transpose swaps the free dimensions of x and y"""
    dot = instr.operands[0]
    if not isinstance(dot.op, ops.Dot) or len(dot.users) > 1 or dot.op.algorithm:
        return None
    op, batch = dot.op, len(dot.op.lhs_batch_dims)
    middle = batch + len(dot_dimensions(dot, 0).free)
    if instr.op.dimensions != (*range(batch), *range(middle, dot.array.rank), *range(batch, middle)):
        return None
    swapped = ops.Dot(
        lhs_batch_dims=op.rhs_batch_dims,
        lhs_contracting_dims=op.rhs_contracting_dims,
        rhs_batch_dims=op.lhs_batch_dims,
        rhs_contracting_dims=op.lhs_contracting_dims,
        operand_precision=op.operand_precision[::-1],
    )
    return b.emit(swapped, *dot.operands[::-1], shape=instr.shape)


@FOLDING_RULES.rule(ops.Convolution)
def convolution_of_transpose(instr: Instruction[ops.Convolution], b: Builder) -> Instruction | None:
    """convolution(transpose(x), k) -> convolution(x, k), and likewise for the kernel"""
    for side, role in enumerate(("input", "kernel")):
        operands = list(instr.operands)
        match operands[side]:
            case Instruction(ops.Transpose(order), [x]) if not instr.op.is_compressed:
                operands[side] = x
                op = instr.op.replace(dim_labels=_relabelled(instr.op.dim_labels, role, order))
                return b.emit(op, *operands, shape=instr.shape)
    return None


def _relabelled(labels: DimLabels, role: str, order: tuple[int, ...]) -> DimLabels:
    changes: dict[str, Any] = {
        name: tuple(order[d] for d in value) if isinstance(value, tuple) else order[value]
        for name, value in labels._asdict().items()
        if name.startswith(role)
    }
    return labels._replace(**changes)


RULES = Rules(FOLDING_RULES)


@RULES.rule(ops.Dot)
def dot_of_shared_matrix(instr: Instruction[ops.Dot], b: Builder) -> Instruction | None:
    """dot(x, broadcast(w)) -> dot(x, w), where the broadcast gives each matrix of the batch the same w"""
    (batch, free, _), y = dot_dimensions(instr, 0), dot_dimensions(instr, 1)
    match instr.operands:
        case [x, Instruction(ops.Broadcast(kept), [w]) as repeated] if batch and not instr.array.dynamic:
            is_shared = list(kept) == sorted(y.free + y.summed) and repeated.array.permuted(kept).dims == w.array.dims
            if is_shared and list(batch + free) == sorted(batch + free):
                summed = tuple(map(kept.index, y.summed))
                op = instr.op.replace(lhs_batch_dims=(), rhs_batch_dims=(), rhs_contracting_dims=summed)
                return b.emit(op, x, w, shape=instr.shape)
    return None


@RULES.rule(ops.Dot)
def dot_of_one_product(instr: Instruction[ops.Dot], b: Builder) -> Instruction | None:
    """A dot that sums one product -> x * y + 0. The sum starts from 0, which turns -0 into 0."""
    result = instr.array
    if not _multiplies_in_own_type(instr) or any(
        instr.operands[0].array.dims[d] != 1 for d in instr.op.lhs_contracting_dims
    ):
        return None
    factors, first_free = [], len(instr.op.lhs_batch_dims)
    for side, x in enumerate(instr.operands):
        batch, free, _ = dot_dimensions(instr, side)
        goes_to = dict(zip(batch + free, [*range(len(batch)), *range(first_free, first_free + len(free))], strict=True))
        kept = sorted(goes_to)
        factors.append(
            b.broadcast(b.reshape(x, (x.array.dims[d] for d in kept)), result.dims, (goes_to[d] for d in kept))
        )
        first_free += len(free)
    return b.emit(ops.Add(), b.emit(ops.Multiply(), *factors), b.zeros(result))


@RULES.rule(ops.Dot)
def dot_to_reduce(instr: Instruction[ops.Dot], b: Builder) -> Instruction | None:
    """A dot that uses each element once -> reduce(x * y), which fuses"""
    (x, y), type = instr.operands, instr.array.type
    if not _multiplies_in_own_type(instr) or type is PRED:
        return None
    (batch, free, summed), (y_batch, y_free, y_summed) = dot_dimensions(instr, 0), dot_dimensions(instr, 1)
    if x.array.permuted(free).size * y.array.permuted(y_free).size != 1:
        return None
    partner = dict(zip(batch + summed, y_batch + y_summed, strict=True))
    aligned = b.reshape(b.transpose(y, (*(partner[d] for d in sorted(partner)), *y_free)), x.array.dims)
    sums = total(b, b.emit(ops.Multiply(), x, aligned), sorted(free + summed))
    return b.reshape(b.transpose(sums, map(sorted(batch).index, batch)), instr.array.dims)


def _multiplies_in_own_type(dot: Instruction[ops.Dot]) -> bool:
    """A dot of narrow floats does not: it rounds only its sum, so that a tiny negative product gives -0."""
    type = dot.array.type
    is_plain = not type.is_inexact or type in (F32, F64)
    return is_plain and not dot.op.algorithm and all(x.array.type is type for x in dot.operands)
