"""Transformations that remove instructions from the entry.

A removed instruction's result becomes a parameter that carries its real value, and its operands become outputs. So
the instructions that stay compute just what they did before, and a wrong value still reaches the result.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hlo_tools.analysis.call_graph import instructions_under
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.editor import CaseEditor, Transformation, builder_at
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order, predecessors

_CONSTANT_OPS = (ops.Constant, ops.Iota, ops.Broadcast, ops.Reshape, ops.Convert)
_HEIGHTS = (0, 2, 6)  # levels of operands to keep around a suspect


def _support(entry: Computation) -> set[Instruction]:
    """What stays for as long as a user stays: parameters, tuples, and constant expressions.

    Compilers match on constants, so replacing them by parameters would lose most faults.
    """
    fixed: set[Instruction] = set()
    for instr in entry.post_order():
        if isinstance(instr.op, _CONSTANT_OPS) and fixed.issuperset(instr.operands):
            fixed.add(instr)
    return fixed | {instr for instr in entry if isinstance(instr.op, ops.Parameter | ops.Tuple)}


def _depth_first(entry: Computation) -> list[Instruction]:
    """An order in which the instructions of one expression are neighbours, so that few groups split it."""
    return post_order([entry.root, *entry], predecessors)


def _working(case: Case) -> list[str]:
    support = _support(case.module.entry)
    return [instr.name for instr in _depth_first(case.module.entry) if instr not in support]


def _computed(case: Case) -> list[str]:
    given = ops.Parameter | ops.Constant | ops.Tuple
    return [instr.name for instr in _depth_first(case.module.entry) if not isinstance(instr.op, given)]


def _remove(editor: CaseEditor, names: Collection[str], as_constants: bool = False) -> None:
    entry, removed = editor.entry, {editor.named[name] for name in names}
    order, unwanted = _depth_first(entry), removed | _support(entry)
    kept = [instr for instr in order if instr not in unwanted]
    needed = set(post_order(kept, lambda instr: () if instr in removed else instr.operands))
    staying, border = needed - removed, [instr for instr in order if instr in needed and instr in removed]
    values = editor.values(border)
    editor.set_outputs(editor.outputs([x for x in kept if x is entry.root or not staying.issuperset(x.users)]))
    for instr in border:
        value = values.get(instr)
        if as_constants:
            entry.replace_uses(instr, editor.constant(builder_at(instr), instr.shape, value))
        else:
            entry.replace_uses(instr, argument := editor.argument(instr.shape, value, instr.name))
            if instr.sharding and not instr.sharding.is_partly("manual") and not editor.case.devices.are_several:
                argument.sharding = instr.sharding
    for instr in reversed(order):
        if instr not in staying and not instr.users and not isinstance(instr.op, ops.Parameter):
            entry.drop_control_edges(instr)
            entry.remove(instr)  # even one with a side effect


def _drop_outputs(editor: CaseEditor, positions: Collection[int]) -> None:
    editor.set_outputs([output for position, output in enumerate(editor.outputs()) if position not in positions])


def around(suspects: Collection[str]) -> Transformation:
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

    def remove(editor: CaseEditor, sites: Sequence[list[str]]) -> None:
        _remove(editor, sites[0])

    return Transformation(outside_neighbourhoods, remove, in_groups=False)


def _holds(instr: Instruction, names: Collection[str]) -> bool:
    return any(x.name in names for x in (instr, *instructions_under(instr.op.callees)))


REMOVE = Transformation(_working, _remove)
REMOVE_SUPPORT_TOO = Transformation(_computed, _remove)
REPLACE_BY_CONSTANTS = Transformation(_computed, lambda editor, names: _remove(editor, names, as_constants=True))
DROP_OUTPUTS = Transformation(lambda case: range(len(case.module.entry.root.shape.arrays())), _drop_outputs)
