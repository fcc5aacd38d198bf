"""All-reduces that need no communication."""

from __future__ import annotations

from hlo_tools.analysis.reducers import is_idempotent, monoid_of
from hlo_tools.analysis.replication import Replication
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import PRED, U64
from hlo_tools.passes.patterns import is_static
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.runtime.distributed.groups import device_groups


@module_pass("all-reduce-simplifier")
def simplify_all_reduces(module: Module, *, permit: Permit) -> None:
    """Work out an `all-reduce` locally where its group is one device, or where all members give the same value."""
    if not any(isinstance(instr.op, ops.AllReduce) for instr in module.instructions()):
        return
    replication = Replication(module)
    counts: dict[Instruction, int] = {}  # all are found first, since the analysis knows no new instruction
    for instr in module.instructions():
        if isinstance(instr.op, ops.AllReduce) and not instr.op.constrain_layout:
            groups = device_groups(instr.op, replication.grid)
            sizes = set(map(len, groups))
            if len(sizes) == 1 and all(replication.agree(x, groups) for x in instr.operands):
                counts[instr] = sizes.pop()
    rules = Rules()

    @rules.rule(ops.AllReduce)
    def reduce_equal_values(instr: Instruction[ops.AllReduce], b: Builder) -> Instruction | None:
        """all-reduce(x) -> x * n for a sum, and x for a maximum or the like"""
        parts = [_repeated(b, instr.op, x, counts[instr]) for x in instr.operands] if instr in counts else [None]
        return None if None in parts else b.one_or_tuple(list(filter(None, parts)))

    for computation in dict.fromkeys(instr.parent for instr in counts):
        assert computation is not None
        rules.apply(computation, permit)


def _repeated(b: Builder, op: ops.AllReduce, x: Instruction, count: int) -> Instruction | None:
    """What reducing `count` copies of x gives. A product rounds once, as a sum with excess precision does."""
    if count == 1:
        return x
    monoid, type = monoid_of(op.to_apply), x.array.type
    if monoid is None or not is_static(x.shape):
        return None
    if is_idempotent(monoid.op):
        return x
    if isinstance(monoid.op, ops.Xor):
        return x if count % 2 else b.zeros(x.array)
    if not isinstance(monoid.op, ops.Add) or type is PRED or type.is_complex:  # inf * (n + 0i) has a NaN part
        return None
    if type.is_integer:
        return b.convert(b.constant(U64, count), type) * x
    return b.convert(b.convert(x, monoid.type) * count, type)  # a narrow float may lack n
