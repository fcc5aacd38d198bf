"""Dots and convolutions in the forms that a plain matrix unit takes: matrices, and no groups."""

from __future__ import annotations

from hlo_tools.analysis.call_graph import unfused_computations
from hlo_tools.analysis.dimensions import dot_dimensions
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules, rule_pass
from hlo_tools.passes.shorthands import blank, counted_loop, joined, put, take

DOT_RULES = rule_pass(
    "dot_decomposer",
    "Give each `dot` leading batch dimensions, one contracting dimension, and at most one free one on each side.",
    forced=True,
)
GROUP_RULES = Rules(forced=True)


@module_pass("convolution-group-converter")
def convert_convolution_groups(module: Module, *, permit: Permit) -> None:
    """Rewrite each `convolution` that has feature or batch groups as a loop of plain ones."""
    for computation in unfused_computations(module):
        GROUP_RULES.apply(computation, permit)


@DOT_RULES.rule(ops.Dot, static_only=True)
def dot_to_matrices(instr: Instruction[ops.Dot], b: Builder) -> Instruction | None:
    """dot(x, y) -> reshape(dot(x as [batch..., m, k], y as [batch..., k, n]))"""
    op, (lhs, rhs) = instr.op, instr.operands
    batch = tuple(range(len(op.lhs_batch_dims)))
    rows, columns = (dot_dimensions(instr, side).free for side in (0, 1))
    is_plain = len(op.lhs_contracting_dims) == 1 and len(rows) <= 1 and len(columns) <= 1
    if is_plain and op.lhs_batch_dims == op.rhs_batch_dims == batch:
        return None
    m, n = ([free] if free else [] for free in (rows, columns))
    lhs = joined(b, lhs, [*([d] for d in op.lhs_batch_dims), *m, op.lhs_contracting_dims])
    rhs = joined(b, rhs, [*([d] for d in op.rhs_batch_dims), op.rhs_contracting_dims, *n])
    dot = op.replace(
        lhs_batch_dims=batch,
        lhs_contracting_dims=(lhs.array.rank - 1,),
        rhs_batch_dims=batch,
        rhs_contracting_dims=(len(batch),),
    )
    shape = instr.array.with_dims(lhs.array.dims[:-1] + rhs.array.dims[len(batch) + 1 :])
    return b.reshape(b.emit(dot, lhs, rhs, shape=shape), instr.array.dims)


@GROUP_RULES.rule(ops.Convolution, static_only=True)
def convolve_group_by_group(instr: Instruction[ops.Convolution], b: Builder) -> Instruction | None:
    """One convolution with a block-diagonal kernel would multiply by its zeros, and spread a NaN to every group."""
    op, labels = instr.op, instr.op.dim_labels
    groups = op.feature_group_count * op.batch_group_count
    if groups == 1 or op.is_compressed:
        return None
    cut = labels.input_batch if op.batch_group_count > 1 else labels.input_feature
    plain, along, dims = op.replace(feature_group_count=1, batch_group_count=1), labels.output_feature, instr.array.dims
    part = instr.array.with_dims((*dims[:along], dims[along] // groups, *dims[along + 1 :]))

    def split(x: Instruction, d: int) -> Instruction:
        sizes = x.array.dims
        return b.reshape(x, (*sizes[:d], groups, sizes[d] // groups, *sizes[d + 1 :]))

    def step(b: Builder, i: Instruction, changing: list[Instruction], fixed: list[Instruction]) -> list[Instruction]:
        x, kernel = take(b, fixed[0], cut, i), take(b, fixed[1], labels.kernel_output, i)
        return [put(b, changing[0], along, i, b.emit(plain, x, kernel, shape=part))]

    operands = [split(instr.operands[0], cut), split(instr.operands[1], labels.kernel_output)]
    (result,) = counted_loop(b, "groups", groups, [split(blank(b, instr.shape), along)], operands, step)
    return b.reshape(result, dims)
