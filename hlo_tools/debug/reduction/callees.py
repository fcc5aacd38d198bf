"""Transformations that simplify any computation, above all the loops and calls that the fault needs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from hlo_tools.analysis.call_graph import owns_callees
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.editor import (
    CaseEditor,
    Transformation,
    builder_at,
    elements,
    renumber_parameters,
    tuple_of,
)
from hlo_tools.interpreter.rules import Value
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.shapes import TupleShape, compatible

_Part = tuple[str, int]  # an instruction's name, and a position among its operands or in its tuple


def _instructions(case: Case) -> Iterator[Instruction]:
    """Those of the entry and of its callees on whole values, callers first. Reducers and the like are small already."""
    whole = {case.module.entry}
    for computation in reversed(case.module.computations()):
        for instr in computation.post_order() if computation in whole else ():
            if owns_callees(instr.op):
                whole.update(instr.op.callees)
            yield instr


def _by_name(editor: CaseEditor, parts: Sequence[_Part]) -> Iterator[tuple[Instruction, set[int]]]:
    for name, group in itertools.groupby(parts, lambda part: part[0]):
        yield editor.named[name], {position for _, position in group}


def _replace(old: Instruction, new: Instruction) -> None:
    """`old` goes even if it has a side effect. Its operands stay for now, since they may be sites as well."""
    computation = builder_at(old).computation
    computation.replace_uses(old, new)
    computation.drop_control_edges(old)
    computation.remove(old)


def _replacements(instr: Instruction) -> list[Instruction | None]:
    match instr:
        case Instruction(ops.GetTupleElement(index), [Instruction(ops.Tuple(), parts)]):
            return [parts[index]]
    return [operand if compatible(operand.shape, instr.shape) else None for operand in instr.operands]


def _bypasses(case: Case) -> list[_Part]:
    sites = [(x.name, position) for x in _instructions(case) for position, new in enumerate(_replacements(x)) if new]
    return sorted(sites, key=lambda site: site[1])


def _bypass(editor: CaseEditor, sites: Sequence[_Part]) -> None:
    """Put an operand of the same shape in the place of an instruction."""
    for name, position in sites:
        instr = editor.named[name]
        if instr.parent and (new := _replacements(instr)[position]):
            _replace(instr, new)


def _computed_in_callees(case: Case) -> list[str]:
    inner = (instr for instr in _instructions(case) if instr.parent is not case.module.entry)
    return [instr.name for instr in inner if instr.operands and not isinstance(instr.op, ops.Tuple)]


def _freeze(editor: CaseEditor, names: Sequence[str]) -> None:
    """Replace instructions by the values that they have the first time."""
    frozen = [editor.named[name] for name in names]
    values = editor.values(frozen)
    for instr in frozen:
        _replace(instr, editor.constant(builder_at(instr), instr.shape, values.get(instr)))


def _tuple_parts(case: Case, *op_classes: type) -> list[_Part]:
    chosen = [instr for instr in _instructions(case) if isinstance(instr.op, op_classes)]
    return [(x.name, i) for x in chosen if isinstance(x.shape, TupleShape) for i in range(len(x.shape.elements))]


def _without(whole: Instruction, dropped: Collection[int]) -> Instruction:
    return tuple_of(builder_at(whole), [part for index, part in enumerate(elements(whole)) if index not in dropped])


def _refilled(narrow: Instruction, fillers: dict[int, Instruction]) -> Instruction:
    """The tuple that `narrow` is a part of, with fillers where it lost elements."""
    parts = elements(narrow)
    for index in sorted(fillers):
        parts.insert(index, fillers[index])
    return tuple_of(builder_at(narrow), parts)


def _narrow_parameter(editor: CaseEditor, callee: Computation, dropped: Collection[int], value: Value) -> None:
    (old,) = callee.parameters
    assert isinstance(old.shape, TupleShape)
    b, shapes = Builder(callee), old.shape.elements
    shape = TupleShape(element for index, element in enumerate(shapes) if index not in dropped)
    fillers = {index: editor.constant(b, shapes[index], value and value[index]) for index in dropped}
    _replace(old, _refilled(b.emit(old.op, shape=shape, name=old.name), fillers))


def _callers_last(editor: CaseEditor, parts: Sequence[_Part]) -> list[tuple[Instruction, set[int]]]:
    """An edit copies the callees, which others may share, so it must come after the edits within them."""
    return list(_by_name(editor, parts))[::-1]


def _drop_state(editor: CaseEditor, parts: Sequence[_Part]) -> None:
    """Take elements out of the states of loops. They keep their initial values."""
    loops = _callers_last(editor, parts)
    states = {loop: loop.op.condition.parameters[0] for loop, _ in loops}
    values = editor.values(states.values())
    for loop, dropped in loops:
        op = loop.op.map_callees(Computation.clone)
        for callee in op.callees:
            _narrow_parameter(editor, callee, dropped, values.get(states[loop]))
        op.body.root = _without(op.body.root, dropped)
        initial, start = elements(loop.operands[0]), _without(loop.operands[0], dropped)
        narrow = builder_at(loop).emit(op, start, shape=start.shape, name=loop.name)
        fillers = {index: initial[index] for index in dropped}
        _replace(loop, narrow if loop is editor.entry.root else _refilled(narrow, fillers))


def _drop_results(editor: CaseEditor, parts: Sequence[_Part]) -> None:
    """Take elements out of the results of calls and conditionals. Any user gets zeros."""
    for caller, dropped in _callers_last(editor, parts):
        b, op = builder_at(caller), caller.op.map_callees(Computation.clone)
        for callee in op.callees:
            callee.root = _without(callee.root, dropped)
        narrow = b.emit(op, *caller.operands, shape=op.callees[0].root.shape, name=caller.name)
        narrow.backend_config = caller.backend_config
        fillers = {index: editor.constant(b, caller.shape.at((index,)), None) for index in dropped}
        _replace(caller, narrow if caller is editor.entry.root else _refilled(narrow, fillers))


def _unused_operands(case: Case) -> list[_Part]:
    callers = [instr for instr in _instructions(case) if isinstance(instr.op, ops.Call | ops.Fusion)]
    parameters = ((caller, x) for caller in callers for x in caller.op.callees[0].parameters)
    return [
        (caller.name, x.op.number) for caller, x in parameters if not x.users and x is not caller.op.callees[0].root
    ]


def _drop_operands(editor: CaseEditor, parts: Sequence[_Part]) -> None:
    for caller, dropped in _callers_last(editor, parts):
        op = caller.op.map_callees(Computation.clone)
        (callee,) = op.callees
        for parameter in callee.parameters:
            if parameter.op.number in dropped:
                callee.remove(parameter)
        renumber_parameters(callee)
        operands = [operand for position, operand in enumerate(caller.operands) if position not in dropped]
        builder_at(caller).computation.update(caller, op=op, operands=operands)


BYPASS = Transformation(_bypasses, _bypass)
FREEZE = Transformation(_computed_in_callees, _freeze)
DROP_STATE = Transformation(lambda case: _tuple_parts(case, ops.While), _drop_state)
DROP_RESULTS = Transformation(lambda case: _tuple_parts(case, ops.Call, ops.Fusion, ops.Conditional), _drop_results)
DROP_OPERANDS = Transformation(_unused_operands, _drop_operands)
