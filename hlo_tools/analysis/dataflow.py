"""Which arrays each instruction holds, once tuples and other forwarding instructions are seen through."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo_tools.analysis.leaves import arrays_at, arrays_taken
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.shapes import ArrayShape, TupleShape

_FORWARDS_FIRST_OPERAND = (ops.Bitcast, ops.OptBarrier, ops.AddDependency)


@dataclass(eq=False, slots=True)
class HloValue:
    """An array in memory: array leaf number `leaf` of the instruction that defines it."""

    instr: Instruction
    leaf: int
    shape: ArrayShape
    nbytes: int
    readers: dict[Instruction, None] = field(default_factory=dict)  # an ordered set

    @property
    def is_computed(self) -> bool:
        """Whether its own computation writes it, and so may choose where it lives."""
        return not isinstance(self.instr.op, ops.Parameter | ops.Constant)

    def __repr__(self) -> str:
        return f"%{self.instr.name}" + (f"#{self.leaf}" if isinstance(self.instr.shape, TupleShape) else "")


class Update(NamedTuple):
    """`new` has to be written over `old`, which is array leaf `leaf` of operand number `operand`."""

    new: HloValue
    old: HloValue
    operand: int
    leaf: int


class Dataflow:
    """The values of one computation. `callees` must hold the dataflow of the bodies of its loops."""

    def __init__(self, computation: Computation, callees: Mapping[Computation, Dataflow]) -> None:
        self.computation = computation
        self.order = computation.post_order()
        self.held: dict[Instruction, tuple[HloValue, ...]] = {}  # one value for each array leaf
        self.defined: dict[Instruction, list[HloValue]] = {}  # no entry for an instruction that only forwards
        self.updates: dict[Instruction, list[Update]] = {}
        for instr in self.order:
            forwarded = self._forwarded(instr)
            self.held[instr] = self._define(instr, callees) if forwarded is None else forwarded
        self.parameters = [value for parameter in computation.parameters for value in self.held[parameter]]
        self.results = self.held[computation.root]

    def inputs(self, instr: Instruction) -> list[HloValue]:
        """The array leaves of all the operands, in order."""
        return [value for operand in instr.operands for value in self.held[operand]]

    def values(self) -> Iterator[HloValue]:
        return itertools.chain.from_iterable(self.defined.values())

    def changing_state(self) -> list[int]:
        """Of a loop body: the leaves of the state that it does not just hand on."""
        return [leaf for leaf, value in enumerate(self.parameters) if self.results[leaf] is not value]

    def _forwarded(self, instr: Instruction) -> tuple[HloValue, ...] | None:
        op = instr.op
        if isinstance(op, ops.GetTupleElement):
            return self.held[instr.operands[0]][arrays_taken(instr)]
        if isinstance(op, ops.Tuple):
            return tuple(self.inputs(instr))
        return self.held[instr.operands[0]] if isinstance(op, _FORWARDS_FIRST_OPERAND) else None

    def _define(self, instr: Instruction, callees: Mapping[Computation, Dataflow]) -> tuple[HloValue, ...]:
        for value in self.inputs(instr):
            value.readers[instr] = None
        op = instr.op
        held = self.defined[instr] = [HloValue(instr, i, x, x.nbytes) for i, x in enumerate(instr.shape.arrays())]
        if isinstance(op, ops.While):
            state = self.held[instr.operands[0]]
            changing = {leaf: held[leaf] for leaf in callees[op.body].changing_state()}
            self.defined[instr] = list(changing.values())
            self.updates[instr] = [Update(new, state[leaf], 0, leaf) for leaf, new in changing.items()]
            return tuple(changing.get(leaf, old) for leaf, old in enumerate(state))
        if isinstance(op, ops.Fusion | ops.CustomCall):
            for output, number, index in op.output_to_operand_aliasing:
                operand = instr.operands[number]
                # Pin and Unpin alias an array with a buffer, which is no array.
                for new, old in zip(arrays_at(instr.shape, output), arrays_at(operand.shape, index), strict=False):
                    self.updates.setdefault(instr, []).append(Update(held[new], self.held[operand][old], number, old))
        return tuple(held)
