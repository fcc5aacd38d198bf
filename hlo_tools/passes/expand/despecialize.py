"""Undoing the choices of an earlier compilation: fusions, layouts, the schedule and control edges."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.expand.bitcasts import decompose_bitcasts
from hlo_tools.passes.inlining import inline_all
from hlo_tools.passes.patterns import result_layout_matters
from hlo_tools.passes.registry import Permit, Pipeline, computation_pass, module_pass, register


@module_pass("defuser", required=True)
def defuse(module: Module, *, permit: Permit) -> None:
    """Replace each `fusion` by its instructions."""
    inline_all(module, ops.Fusion, permit)


@computation_pass("layout-remover", required=True)
def remove_layouts(computation: Computation, *, permit: Permit) -> None:
    """Make every instruction row-major. The entry signature and the constraints of custom calls keep their layouts."""
    decompose_bitcasts(computation, permit=permit)
    for instr in computation:
        plain = instr.shape.without_layout()
        if plain is not instr.shape and not _needs_layout(instr):
            computation.update(instr, shape=plain)


def _needs_layout(instr: Instruction) -> bool:
    """A plug-in's C function writes its result by the layout, where our own LAPACK calls give logical values."""
    op = instr.op
    if isinstance(op, ops.CustomCall) and op.operand_layout_constraints is not None:
        return not op.custom_call_target.startswith("lapack_") or _meets_bitcast(instr)
    return result_layout_matters(instr) or _meets_bitcast(instr)


def _meets_bitcast(instr: Instruction) -> bool:
    return any(isinstance(x.op, ops.Bitcast) for x in (instr, *instr.users))


@module_pass("hlo-descheduler", required=True)
def remove_schedule(module: Module) -> None:
    """Forget the schedule."""
    module.is_scheduled = False


@computation_pass("control-dep-remover")
def remove_control_edges(computation: Computation, *, keep_effects_ordered: bool = False) -> None:
    """Drop the control dependencies. `keep_effects_ordered` keeps them in computations that have side effects."""
    bound = [instr for instr in computation if instr.control_predecessors]
    if bound and not (keep_effects_ordered and computation.has_side_effect):
        computation.reorder(computation.post_order())  # so that side effects are still listed in their order
        for instr in bound:
            computation.drop_control_edges(instr)


register(
    Pipeline(
        "despecializer",
        ("hlo-descheduler", "control-dep-remover", "defuser"),
        "Undo the schedule, control dependencies and fusions of an optimised module.",
    )
)
