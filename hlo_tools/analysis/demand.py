"""Which arrays of a module are needed: backward liveness of each tuple leaf, across calls, branches and loops."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from hlo_tools.analysis.call_graph import instructions_under
from hlo_tools.analysis.leaves import array_starts, arrays_taken
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction

_Leaf = tuple[Instruction, int]  # an instruction, and the number of one of its arrays


def with_needed_arrays(entry: Computation, matters: Callable[[Instruction], bool]) -> set[Instruction]:
    """The instructions that give an array on which the result depends, or a side effect that `matters`."""
    callers: dict[Computation, list[Instruction]] = defaultdict(list)
    work = _leaves([entry.root])
    for instr in instructions_under([entry]):
        for callee in dict.fromkeys(instr.op.callees):
            callers[callee].append(instr)
        if instr.op.has_side_effect and matters(instr):
            work += _leaves(_inputs(instr))
        elif isinstance(instr.op, ops.While | ops.Conditional) and instr.has_side_effect:
            work.append(_decision(instr))
    needed: set[_Leaf] = set()
    while work:
        if (leaf := work.pop()) not in needed:
            needed.add(leaf)
            work += _sources(*leaf, callers)
    return {instr for instr, _ in needed}


def _sources(instr: Instruction, leaf: int, callers: dict[Computation, list[Instruction]]) -> Iterator[_Leaf]:
    op = instr.op
    if isinstance(op, ops.GetTupleElement):
        yield instr.operands[0], arrays_taken(instr).start + leaf
    elif isinstance(op, ops.Tuple):
        starts = array_starts(instr.shape)
        position = bisect_right(starts, leaf) - 1
        yield instr.operands[position], leaf - starts[position]
    elif isinstance(op, ops.OptBarrier | ops.AddDependency | ops.Copy):
        yield instr.operands[0], leaf
    elif isinstance(op, ops.Parameter):
        assert instr.parent is not None
        for caller in callers[instr.parent]:
            yield from ((x, leaf) for x in _arguments(caller, instr))
    elif isinstance(op, ops.Call):
        yield op.to_apply.root, leaf
    elif isinstance(op, ops.Conditional):
        yield from (_decision(instr), *((branch.root, leaf) for branch in op.callees))
    elif isinstance(op, ops.While):
        yield from (_decision(instr), (op.body.root, leaf), (instr.operands[0], leaf))
    else:
        yield from _leaves(_inputs(instr))


def _arguments(caller: Instruction, parameter: Instruction[ops.Parameter]) -> list[Instruction]:
    """What a caller may bind to a parameter. Other ops than these need all their operands in any case."""
    op = caller.op
    if isinstance(op, ops.Call):
        return [caller.operands[parameter.op.number]]
    if isinstance(op, ops.Conditional):
        return [x for x, branch in zip(caller.operands[1:], op.callees, strict=True) if branch is parameter.parent]
    return [caller.operands[0], op.body.root] if isinstance(op, ops.While) else []


def _decision(instr: Instruction) -> _Leaf:
    """The scalar that steers a loop or a conditional."""
    return instr.op.condition.root if isinstance(instr.op, ops.While) else instr.operands[0], 0


def _inputs(instr: Instruction) -> list[Instruction]:
    return [*instr.operands, *(callee.root for callee in instr.op.callees)]


def _leaves(instructions: Iterable[Instruction]) -> list[_Leaf]:
    return [(instr, leaf) for instr in instructions for leaf in range(len(instr.shape.arrays()))]
