"""Choosing the order of instructions: so that updates need no copy, and otherwise so that little memory is live."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable

from hlo_tools.analysis.dataflow import Dataflow, HloValue
from hlo_tools.analysis.liveness import ComputationRole, donations, roles
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import FusionKind
from hlo_tools.ir.graph import Computation, Instruction, post_order, predecessors
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.passes.registry import module_pass


@module_pass("hlo-memory-scheduler", required=True)
def schedule(module: Module, *, small_bytes: int = 0) -> None:
    """Order the instructions for a low peak of memory, with the readers of an array ahead of its update.

    Instructions that read and write at most `small_bytes` are put next to each other, so that they can share a launch.
    """
    flows: dict[Computation, Dataflow] = {}
    communicating: set[Instruction] = set()  # the collectives, and whatever calls one
    for computation, role in roles(module).items():
        communicating.update(x for x in computation if _communicates(x, communicating))
        flow = flows[computation] = Dataflow(computation, flows)
        if role is ComputationRole.BODY:
            replaced = {leaf: leaf for leaf in flow.changing_state()}
        else:
            replaced = donations(module, flow) if role is ComputationRole.ENTRY else {}
        computation.reorder(_Scheduler(flow, _overwritten(flow, replaced), communicating, small_bytes).run())
    module.is_scheduled = True


def _communicates(instr: Instruction, communicating: set[Instruction]) -> bool:
    """Such instructions keep their order, as side effects do: a device in another branch may count on it."""
    if instr.op.traits & Trait.CONTROL_FLOW and communicating:
        return not all(communicating.isdisjoint(callee) for callee in instr.op.callees)
    return bool(instr.op.traits & Trait.COLLECTIVE)


def _is_free(instr: Instruction) -> bool:
    return bool(instr.op.traits & Trait.NO_WORK) or isinstance(instr.op, ops.Bitcast)


def _overwritten(flow: Dataflow, replaced: dict[int, int]) -> dict[Instruction, set[HloValue]]:
    """What each instruction would like to write over. `replaced` maps results to the parameters that they replace."""
    found: dict[Instruction, set[HloValue]] = defaultdict(set)
    origin: dict[HloValue, HloValue] = {}
    for instr, updates in flow.updates.items():
        for update in updates:
            found[instr].add(update.old)
            origin[update.new] = origin.get(update.old, update.old)
    for result, parameter in replaced.items():
        first = origin.get(flow.results[result], flow.results[result])
        if first.is_computed:
            found[first.instr].add(flow.parameters[parameter])
    return found


class _Scheduler:
    """List scheduling. Of the instructions whose predecessors have run, it takes the first by these keys:

    1. the bytes that would have to be copied, because it overwrites values that others have yet to read;
    2. whether it adds to the live memory;
    3. its place in a depth-first walk, which finishes one subexpression before it starts another.

    A small instruction waits for its place in the walk, and is then followed by all other small ones that are ready.
    """

    def __init__(
        self,
        flow: Dataflow,
        overwritten: dict[Instruction, set[HloValue]],
        communicating: set[Instruction],
        small_bytes: int,
    ) -> None:
        self.flow = flow
        self.overwritten = overwritten
        self.results = set(flow.results)
        self.unread = {value: dict(value.readers) for value in flow.values()}
        self.before = {instr: dict.fromkeys(predecessors(instr)) for instr in flow.order}
        effects = [instr for instr in flow.order if instr in communicating or instr.has_side_effect]
        for earlier, later in itertools.pairwise(effects):
            self.before[later][earlier] = None
        starts = [*flow.computation.parameters, *effects, flow.computation.root, *flow.order]
        self.walk = post_order(starts, self.before.__getitem__)
        self.place = {instr: place for place, instr in enumerate(self.walk)}
        self.waiting = {instr: len(before) for instr, before in self.before.items()}
        self.writers: dict[HloValue, list[Instruction]] = defaultdict(list)
        for instr, values in overwritten.items():
            for value in values:
                self.writers[value].append(instr)
        self.ready: list[tuple[int, bool, int]] = []
        self.small = {x for x in flow.order if small_bytes and self._is_small(x, small_bytes)}
        self.ready_and_small: list[int] = []

    def run(self) -> list[Instruction]:
        after: dict[Instruction, list[Instruction]] = defaultdict(list)
        for instr, before in self.before.items():
            for earlier in before:
                after[earlier].append(instr)
        order: dict[Instruction, None] = {}
        self._offer(self.walk)
        follows_small = False
        while self.ready:
            if follows_small and self.ready_and_small:
                instr = self.walk[heapq.heappop(self.ready_and_small)]
            else:
                instr = self.walk[heapq.heappop(self.ready)[-1]]
            if instr in order:  # it was offered again when its keys improved
                continue
            if not _is_free(instr):
                follows_small = instr in self.small
            order[instr] = None
            self.waiting[instr] = -1
            for later in after[instr]:
                self.waiting[later] -= 1
            self._offer({*after[instr], *self._finish_reading(instr)})
        return list(order)

    def _finish_reading(self, instr: Instruction) -> list[Instruction]:
        """Note that an instruction has run, and give those whose keys this may improve."""
        affected: list[Instruction] = []
        for value in set(self.flow.inputs(instr)) if instr in self.flow.defined else ():
            unread = self.unread[value]
            del unread[instr]
            if len(unread) <= 1:
                affected += [*unread, *self.writers.get(value, ())]
        return affected

    def _offer(self, instructions: Iterable[Instruction]) -> None:
        for instr in instructions:
            if self.waiting[instr] == 0:
                copied, is_small = self._copied(instr), instr in self.small
                waits = not _is_free(instr) if is_small else self._growth(instr) > 0
                heapq.heappush(self.ready, (copied, waits, self.place[instr]))
                if is_small and not copied:
                    heapq.heappush(self.ready_and_small, self.place[instr])

    def _is_small(self, instr: Instruction, small_bytes: int) -> bool:
        if _is_free(instr):
            return True
        if not isinstance(instr.op, ops.Fusion) or instr.op.kind is FusionKind.OUTPUT:
            return False
        return sum(value.nbytes for value in {*self.flow.inputs(instr), *self.flow.defined[instr]}) <= small_bytes

    def _copied(self, instr: Instruction) -> int:
        values = self.overwritten.get(instr, ())
        return sum(value.nbytes for value in values if len(self.unread[value]) > (instr in self.unread[value]))

    def _growth(self, instr: Instruction) -> int:
        if instr not in self.flow.defined:
            return 0
        freed = [value for value in set(self.flow.inputs(instr)) if len(self.unread[value]) == 1]
        return self._temporary_bytes(self.flow.defined[instr]) - self._temporary_bytes(freed)

    def _temporary_bytes(self, values: Iterable[HloValue]) -> int:
        return sum(value.nbytes for value in values if value.is_computed and value not in self.results)
