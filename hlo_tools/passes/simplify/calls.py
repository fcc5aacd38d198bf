"""Passes over the call graph."""

from __future__ import annotations

from collections.abc import Hashable

from hlo_tools.analysis.call_graph import owns_callees
from hlo_tools.analysis.fingerprint import fingerprint
from hlo_tools.analysis.shardy import states_manual_axes
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.module import Module
from hlo_tools.passes.inlining import inline_all
from hlo_tools.passes.registry import Permit, module_pass


@module_pass("call-inliner", required=True)
def inline_calls(module: Module, *, permit: Permit) -> None:
    """Replace each `call` by the body of its callee."""
    inline_all(module, ops.Call, lambda rule, call, _=None: not states_manual_axes(call) and permit(rule, call))


@module_pass("flatten-call-graph", required=True)
def flatten_call_graph(module: Module) -> None:
    """Give each call, loop, branch and fusion a callee of its own. Reducers and comparators stay shared."""
    taken: set[Computation] = set()

    def own(callee: Computation) -> Computation:
        callee = callee.clone() if callee in taken else callee
        taken.add(callee)
        work.append(callee)
        return callee

    # What is applied element by element counts as taken, so that a loop which shares it gets the copy.
    work = [module.entry]
    for instr in module.instructions():
        if instr.op.callee_fields and not owns_callees(instr.op):
            work += [callee for callee in instr.op.callees if callee not in taken]
            taken.update(instr.op.callees)
    while work:
        computation = work.pop()
        for instr in computation:
            if instr.op.callee_fields and owns_callees(instr.op):
                op = instr.op.map_callees(own)
                if op != instr.op:
                    computation.update(instr, op=op)


@module_pass("computation-deduplicator")
def merge_computations(module: Module) -> None:
    """Keep only the first of several computations that are the same but for their names."""
    known: dict[Computation, Hashable] = {}
    first: dict[Hashable, Computation] = {}
    kept: dict[Computation, Computation] = {}
    for computation in module.computations():
        for instr in computation:
            # XLA wants a fusion or an asynchronous op to be the only caller of its computation.
            shares = instr.op.callee_fields and not isinstance(instr.op, ops.Fusion | ops.AsyncStart)
            if shares and (op := instr.op.map_callees(kept.__getitem__)) != instr.op:
                computation.update(instr, op=op)
        kept[computation] = first.setdefault(fingerprint(computation, known), computation)
    module.listed = [c for c in module.listed if kept[c] is c or c is module.entry]
