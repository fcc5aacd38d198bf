"""Cutting instructions out of the entry.

What a removed instruction gave becomes a parameter that carries its real value, and what it took becomes an output. So
the instructions that stay compute just what they did before, and a wrong value still reaches the result.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hlo_tools.analysis.call_graph import instructions_under
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.editor import Draft, Step, builder_at
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order, predecessors

_DISGUISES = (ops.Constant, ops.Iota, ops.Broadcast, ops.Reshape, ops.Convert)
_HEIGHTS = (0, 2, 6)  # levels of operands to keep around a suspect


def _glue(entry: Computation) -> set[Instruction]:
    """What stays for as long as a user stays: parameters, tuples, and constants under any disguise.

    Compilers match on constants, so a cut that turned them into parameters would lose most faults.
    """
    fixed: set[Instruction] = set()
    for instr in entry.post_order():
        if isinstance(instr.op, _DISGUISES) and fixed.issuperset(instr.operands):
            fixed.add(instr)
    return fixed | {instr for instr in entry if isinstance(instr.op, ops.Parameter | ops.Tuple)}


def _depth_first(entry: Computation) -> list[Instruction]:
    """An order in which the instructions of one expression are neighbours, so that few groups split it."""
    return post_order([entry.root, *entry], predecessors)


def _working(case: Case) -> list[str]:
    glue = _glue(case.module.entry)
    return [instr.name for instr in _depth_first(case.module.entry) if instr not in glue]


def _computed(case: Case) -> list[str]:
    given = ops.Parameter | ops.Constant | ops.Tuple
    return [instr.name for instr in _depth_first(case.module.entry) if not isinstance(instr.op, given)]


def _cut(draft: Draft, names: Collection[str], as_constants: bool = False) -> None:
    entry, removed = draft.entry, {draft.named[name] for name in names}
    order, unwanted = _depth_first(entry), removed | _glue(entry)
    kept = [instr for instr in order if instr not in unwanted]
    needed = set(post_order(kept, lambda instr: () if instr in removed else instr.operands))
    staying, border = needed - removed, [instr for instr in order if instr in needed and instr in removed]
    values = draft.values(border)
    draft.set_outputs(draft.outputs([x for x in kept if x is entry.root or not staying.issuperset(x.users)]))
    for instr in border:
        value = values.get(instr)
        if as_constants:
            entry.replace_uses(instr, draft.constant(builder_at(instr), instr.shape, value))
        else:
            entry.replace_uses(instr, draft.argument(instr.shape, value, instr.name))
    for instr in reversed(order):
        if instr not in staying and not instr.users and not isinstance(instr.op, ops.Parameter):
            entry.drop_control_edges(instr)
            entry.remove(instr)  # even one with a side effect


def _drop_outputs(draft: Draft, positions: Collection[int]) -> None:
    draft.set_outputs([output for position, output in enumerate(draft.outputs()) if position not in positions])


def around(suspects: Collection[str]) -> Step:
    """Keep only the suspects, or the instructions of the entry that call them, and a few levels of their operands."""

    def outside_neighbourhoods(case: Case) -> list[list[str]]:
        near = {instr for instr in case.module.entry if _holds(instr, suspects)}
        working, sites = _working(case), []
        for height in range(_HEIGHTS[-1] + 1 if near else 0):
            if height in _HEIGHTS:
                names = {instr.name for instr in near}
                sites.append([name for name in working if name not in names])
            near |= {operand for instr in near for operand in instr.operands}
        return sites

    def cut(draft: Draft, sites: Sequence[list[str]]) -> None:
        _cut(draft, sites[0])

    return Step(outside_neighbourhoods, cut, in_groups=False)


def _holds(instr: Instruction, names: Collection[str]) -> bool:
    return any(x.name in names for x in (instr, *instructions_under(instr.op.callees)))


CUT = Step(_working, _cut)
CUT_GLUE_TOO = Step(_computed, _cut)
CUT_TO_CONSTANTS = Step(_computed, lambda draft, names: _cut(draft, names, as_constants=True))
DROP_OUTPUTS = Step(lambda case: range(len(case.module.entry.root.shape.arrays())), _drop_outputs)
