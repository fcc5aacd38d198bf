"""Bringing the instructions of calls, fusions, branches and loops into the entry, where they can be cut."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.editor import Draft, Step
from hlo_tools.errors import HloError
from hlo_tools.interpreter.control import branch_taken
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation
from hlo_tools.passes.inlining import inline

_WRAPPERS = (ops.Call, ops.Fusion, ops.Conditional, ops.While)


def _wrappers(case: Case) -> list[str]:
    return [instr.name for instr in case.module.entry if isinstance(instr.op, _WRAPPERS)]


def _unwrap(draft: Draft, names: Sequence[str]) -> None:
    """A conditional gives way to the branch that it takes, and a loop to its first iteration."""
    wrappers = [draft.named[name] for name in names]
    selectors = {instr: instr.operands[0] for instr in wrappers if isinstance(instr.op, ops.Conditional)}
    values = draft.values(selectors.values())
    for instr in wrappers:
        if instr.parent is None:  # only an argument that a callee ignored used it
            continue
        if isinstance(instr.op, ops.Conditional):
            branches, selector = instr.op.branch_computations, values.get(selectors[instr])
            taken = 0 if selector is None else branch_taken(draft.on_first_device(selector), len(branches))
            inline(instr, branches[taken], [instr.operands[1 + taken]])
        else:
            inline(instr, instr.op.body if isinstance(instr.op, ops.While) else instr.op.callees[0], instr.operands)


def loop_starts(seconds: float) -> Step:
    """Start a loop from the state that it has some iterations later, until the faulty iteration is its first."""

    def skips(case: Case) -> list[tuple[str, int]]:
        try:
            trips = case.trips(seconds=seconds)
        except HloError:
            return []
        loops = [(x.name, trips[x.op.body]) for x in case.module.entry if isinstance(x.op, ops.While)]
        return [(name, count >> shift) for name, count in loops for shift in range(1, count.bit_length())]

    def skip(draft: Draft, sites: Sequence[tuple[str, int]]) -> None:
        ((name, count),) = sites
        loop = draft.named[name]
        (state,) = loop.op.body.parameters
        value = draft.values([state], execution=count + 1).get(state)
        draft.entry.update(loop, operands=[draft.argument(state.shape, value, state.name)])

    return Step(skips, skip, in_groups=False)


def _callees(case: Case) -> list[str]:
    """The smallest first, each named by its root."""
    callees = [computation for computation in case.module.computations() if computation is not case.module.entry]
    return [computation.root.name for computation in sorted(callees, key=len)]


def _enter(draft: Draft, roots: Sequence[str]) -> None:
    """Make a computation the entry, on the arguments of its first call."""
    callee = draft.named[roots[0]].parent
    assert callee is not None
    values = draft.values(callee.parameters)
    entry = draft.module.entry = Computation(callee.name)
    arguments = [draft.argument(x.shape, values.get(x), x.name) for x in callee.parameters]
    entry.root = call = Builder(entry).emit(ops.Call(callee), *arguments)
    inline(call, callee, arguments)
    draft.set_outputs(draft.outputs())


UNWRAP = Step(_wrappers, _unwrap)
ENTER = Step(_callees, _enter, in_groups=False)
