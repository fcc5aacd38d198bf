"""Removing the instructions that only pass a value on, to tell a compiler something."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.passes.registry import Permit, computation_pass
from hlo_tools.passes.rewriting import Rules, rule_pass

SHARDING_RULES = Rules(forced=True)
BARRIER_RULES = Rules(forced=True)
DOMAIN_RULES = rule_pass("domain-remover", "Remove each `domain`, and keep the shardings.", forced=True)


@computation_pass("sharding-remover", value_preserving=False, required=True)
def remove_shardings(computation: Computation, *, permit: Permit) -> None:
    """For one device: drop shardings, domains, and the custom calls that mark a sharding, layout or memory space."""
    SHARDING_RULES.apply(computation, permit)
    for instr in computation:
        if instr.sharding is not None:
            instr.sharding = None
            computation.update(instr)


@DOMAIN_RULES.rule(ops.Domain)
@SHARDING_RULES.rule(ops.CustomCall, ops.Domain)
def remove_marker(instr: Instruction, b: Builder) -> Instruction | None:
    """marker(x) -> x"""
    if isinstance(instr.op, ops.CustomCall) and instr.op.custom_call_target not in ops.MARKER_TARGETS:
        return None
    if not instr.shape.arrays() and not isinstance(instr.op, ops.Domain):
        return b.tuple_of(())
    return b.one_or_tuple(instr.operands)


@computation_pass("cse_barrier_expander", "optimization-barrier-expander", required=True)
def remove_barriers(computation: Computation, *, permit: Permit) -> None:
    """Remove each `opt-barrier`."""
    BARRIER_RULES.apply(computation, permit)


@BARRIER_RULES.rule(ops.OptBarrier)
def remove_barrier(instr: Instruction[ops.OptBarrier], b: Builder) -> Instruction | None:
    """opt-barrier(x) -> x"""
    return instr.operands[0]
