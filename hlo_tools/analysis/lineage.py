"""Following an array back to what made it, and finding the neighbours of an instruction, across computations."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from hlo_tools.analysis.leaves import array_starts, arrays_taken
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module

_MOST_STEPS = 200  # of one search, so that a module with little metadata still takes linear time
# Each array of their result holds the elements of the same array of their operands.
_COPYING = (
    *(ops.Copy, ops.Bitcast, ops.Reshape, ops.Transpose, ops.Convert, ops.AllGather),
    *(ops.OptBarrier, ops.AddDependency, ops.Domain),
)
_MOVING_LATER = (ops.CopyStart, ops.CopyDone, ops.AllGatherStart, ops.AllGatherDone)


class Array(NamedTuple):
    """Array number `leaf` of an instruction's result."""

    instr: Instruction
    leaf: int = 0
    calls: tuple[Instruction, ...] = ()  # those that were entered on the way to it, outermost first


class Lineage:
    def __init__(self, module: Module) -> None:
        self._module = module

    @cached_property
    def callers(self) -> dict[Computation | None, list[Instruction]]:
        found: dict[Computation | None, list[Instruction]] = {}
        for instr in self._module.instructions():
            for callee in instr.op.callees if instr.op.callee_fields else ():
                found.setdefault(callee, []).append(instr)
        return found

    def maker(self, array: Array, is_known: Callable[[Instruction], object]) -> Array:
        """Back through copies, tuples, loop state and calls, to the first that is known or that computes something."""
        work, seen = [array], set[Array]()
        while work and len(seen) < _MOST_STEPS:
            if (found := work.pop()) not in seen:
                seen.add(found)
                if is_known(found.instr) or not (earlier := self._earlier(found)):
                    return found
                work += reversed(earlier)
        return array

    def nearest(self, instr: Instruction, is_known: Callable[[Instruction], object]) -> Instruction | None:
        """Among what it feeds, since a rewrite leaves the metadata on its last instruction; or else what feeds it."""
        searches = (_breadth_first(instr, step) for step in (self._readers, self._inputs))
        return next((x for search in searches for x in search if is_known(x)), None)

    def _earlier(self, array: Array) -> list[Array]:
        """The arrays that it may be a copy of, the most telling first."""
        instr, leaf, calls = array
        match instr.op:
            case ops.GetTupleElement():
                return [Array(instr.operands[0], arrays_taken(instr).start + leaf, calls)]
            case ops.While(body=body):  # state that the body only hands on leads back here, and so on to the operand
                return [Array(body.root, leaf, calls), Array(instr.operands[0], leaf, calls)]
            case ops.Call():
                return [Array(instr.op.callees[0].root, leaf, (*calls, instr))]
            case ops.Fusion() | ops.Conditional():
                return [Array(callee.root, leaf, calls) for callee in instr.op.callees]
            case ops.Parameter():
                return self._passed(array)
            case op if isinstance(op, _MOVING_LATER):
                return [Array(instr.operands[0], 0, calls)]
            case op if isinstance(op, (ops.Tuple, *_COPYING)) and leaf < len(instr.shape.arrays()):
                if isinstance(op, ops.Tuple | ops.AllGather) and len(instr.operands) > 1:
                    starts = array_starts(instr.shape)
                    position = bisect.bisect_right(starts, leaf) - 1
                    return [Array(instr.operands[position], leaf - starts[position], calls)]
                return [Array(instr.operands[0], leaf, calls)]
        return []

    def _passed(self, array: Array) -> list[Array]:
        """What a parameter stands for, unless that depends on which of several callers runs."""
        parameter, leaf, calls = array
        callers = self.callers.get(parameter.parent, [])
        if calls and parameter.parent in calls[-1].op.callees:
            callers, calls = [calls[-1]], calls[:-1]
        if len(callers) != 1:
            return []
        match (caller := callers[0]).op:
            case ops.While():
                return [Array(caller, leaf, calls)]
            case ops.Call() | ops.Fusion():
                return [Array(caller.operands[parameter.op.number], leaf, calls)]
            case ops.Conditional():
                return [Array(caller.operands[1 + caller.op.callees.index(parameter.parent)], leaf, calls)]
        return []

    def _readers(self, instr: Instruction) -> Iterator[Instruction]:
        """A fusion is seen through, since most of its parts have nothing to do with any one operand."""
        if instr.parent and instr is instr.parent.root:
            fusions = [x for x in self.callers.get(instr.parent, ()) if isinstance(x.op, ops.Fusion)]
            yield from (user for fusion in fusions[:1] for user in self._readers(fusion))
        for user in instr.users:
            if isinstance(user.op, ops.Fusion):
                yield user.op.calls.parameters[user.operands.index(instr)]
            else:
                yield user

    def _inputs(self, instr: Instruction) -> Iterable[Instruction]:
        """Constants are shared by a whole program, and the elements of a tuple are unrelated."""
        if isinstance(instr.op, ops.Fusion):
            return [instr.op.calls.root]
        if isinstance(instr.op, ops.GetTupleElement | ops.Parameter):
            made = self.maker(Array(instr), lambda x: isinstance(x.op, _COPYING))
            return [] if made.calls else [made.instr]
        return [x for x in instr.operands if not isinstance(x.op, ops.Constant)]


def _breadth_first(start: Instruction, step: Callable[[Instruction], Iterable[Instruction]]) -> Iterator[Instruction]:
    work, seen = deque([start]), {start}
    while work:
        for found in step(work.popleft()):
            if len(seen) > _MOST_STEPS:
                return
            if found not in seen:
                seen.add(found)
                work.append(found)
                yield found
