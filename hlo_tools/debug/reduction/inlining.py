"""Transformations that inline calls, fusions, branches and loops into the entry, where their parts can be removed."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.editor import CaseEditor, Transformation
from hlo_tools.errors import HloError
from hlo_tools.interpreter.control import branch_taken
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation
from hlo_tools.passes.inlining import inline

_CALLERS = (ops.Call, ops.Fusion, ops.Conditional, ops.While)


def _callers(case: Case) -> list[str]:
    return [instr.name for instr in case.module.entry if isinstance(instr.op, _CALLERS)]


def _inline(editor: CaseEditor, names: Sequence[str]) -> None:
    """A conditional is replaced by the branch that it takes, and a loop by its first iteration."""
    callers = [editor.named[name] for name in names]
    selectors = {instr: instr.operands[0] for instr in callers if isinstance(instr.op, ops.Conditional)}
    values = editor.values(selectors.values())
    for instr in callers:
        if instr.parent is None:  # only an argument that a callee ignored used it
            continue
        if isinstance(instr.op, ops.Conditional):
            branches, selector = instr.op.branch_computations, values.get(selectors[instr])
            taken = 0 if selector is None else branch_taken(editor.on_first_device(selector), len(branches))
            inline(instr, branches[taken], [instr.operands[1 + taken]])
        else:
            inline(instr, instr.op.body if isinstance(instr.op, ops.While) else instr.op.callees[0], instr.operands)


def loop_starts(seconds: float) -> Transformation:
    """Start a loop from the state that it has some iterations later, until the faulty iteration is its first."""

    def skips(case: Case) -> list[tuple[str, int]]:
        try:
            trips = case.trips(seconds=seconds)
        except HloError:
            return []
        loops = [(x.name, trips[x.op.body]) for x in case.module.entry if isinstance(x.op, ops.While)]
        return [(name, count >> shift) for name, count in loops for shift in range(1, count.bit_length())]

    def skip(editor: CaseEditor, sites: Sequence[tuple[str, int]]) -> None:
        ((name, count),) = sites
        loop = editor.named[name]
        (state,) = loop.op.body.parameters
        value = editor.values([state], execution=count + 1).get(state)
        editor.entry.update(loop, operands=[editor.argument(state.shape, value, state.name)])

    return Transformation(skips, skip, in_groups=False)


def _callees(case: Case) -> list[str]:
    """The smallest first, each named by its root."""
    callees = [computation for computation in case.module.computations() if computation is not case.module.entry]
    return [computation.root.name for computation in sorted(callees, key=len)]


def _enter(editor: CaseEditor, roots: Sequence[str]) -> None:
    """Make a computation the entry, on the arguments of its first call."""
    callee = editor.named[roots[0]].parent
    assert callee is not None
    values = editor.values(callee.parameters)
    entry = editor.module.entry = Computation(callee.name)
    arguments = [editor.argument(x.shape, values.get(x), x.name) for x in callee.parameters]
    entry.root = call = Builder(entry).emit(ops.Call(callee), *arguments)
    inline(call, callee, arguments)
    editor.set_outputs(editor.outputs())


INLINE = Transformation(_callers, _inline)
ENTER = Transformation(_callees, _enter, in_groups=False)
