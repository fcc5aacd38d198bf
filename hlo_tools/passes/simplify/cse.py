"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable

from hlo_tools.analysis.fingerprint import op_key
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Trait
from hlo_tools.passes.registry import Permit, computation_pass

# Each of these marks a place, or begins something that its own partner ends.
_NEVER_MERGED = frozenset({ops.Parameter, ops.Domain, ops.CopyStart, ops.AsyncStart})


@computation_pass("cse")
def merge_duplicates(computation: Computation, *, permit: Permit, layout_sensitive: bool = False) -> None:
    """Keep only the first of several instructions that compute the same value."""
    seen: dict[Hashable, list[Instruction]] = {}
    known: dict[Computation, Hashable] = {}
    for instr in computation.post_order():
        if instr.parent is None or type(instr.op) in _NEVER_MERGED:
            continue
        alike = seen.setdefault(_outline(instr, layout_sensitive), [])
        first = next((x for x in alike if x.parent and _same(x, instr, known)), None) if alike else None
        if first is None:
            alike.append(instr)
        elif permit("merge_duplicate", instr):
            computation.replace(instr, first)


def _outline(instr: Instruction, layout_sensitive: bool) -> tuple[object, ...]:
    """What duplicates have in common and is cheap to find. Literals compare by bits, so 0.0 and -0.0 stay apart."""
    op, operands = instr.op, instr.operands
    if op.traits & Trait.COMMUTATIVE and operands[0].serial > operands[1].serial and op.commutes(instr.shape.type):
        operands = operands[::-1]
    shape = instr.shape if layout_sensitive or op.traits & Trait.OBSERVES_LAYOUT else instr.shape.without_layout()
    what = type(op) if op.callee_fields or not vars(op) else op if operands else op_key(instr, {})
    return what, operands, shape, instr.sharding, instr.backend_config, instr.frontend_attributes


def _same(first: Instruction, second: Instruction, known: dict[Computation, Hashable]) -> bool:
    if first.has_control_edges or second.has_control_edges or second.has_side_effect:
        return False
    return not first.op.callee_fields or first.op == second.op or op_key(first, known) == op_key(second, known)
