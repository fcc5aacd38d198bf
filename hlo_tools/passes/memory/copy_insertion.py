"""Adding the copies that let a scheduled module run with its updates and loop state in place."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from hlo_tools.analysis.dataflow import Update
from hlo_tools.analysis.leaves import array_starts
from hlo_tools.analysis.liveness import Chain, ComputationRole, Liveness, roles
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.passes.memory.scheduling import schedule
from hlo_tools.passes.registry import module_pass
from hlo_tools.passes.simplify.calls import flatten_call_graph


@module_pass("copy-insertion", required=True)
def insert_copies(module: Module) -> None:
    """Copy each array that would be overwritten while still needed, or that cannot be computed where it must end up.

    The order of instructions decides what is still needed, so a module with no schedule is given one.
    """
    flatten_call_graph(module)
    if not module.is_scheduled:
        schedule(module)
    known: dict[Computation, Liveness] = {}
    for computation, role in roles(module).items():
        live = Liveness(computation, known)
        for step in (_protect_updated_values, _deliver_results):
            editor = _Editor(live)
            step(live, role, editor)
            if editor.commit():
                live = Liveness(computation, known)
        known[computation] = live


def _protect_updated_values(live: Liveness, role: ComputationRole, editor: _Editor) -> None:
    """An update gets a copy to work on unless the value is ours to overwrite and nothing else will read it."""
    state = set(live.parameters) if role is ComputationRole.BODY else set()
    for instr, updates in live.updates.items():
        reads = Counter(live.inputs(instr))
        copied: dict[int, list[Update]] = defaultdict(list)
        for update in updates:
            old = update.old
            if not (old.is_computed or old in state) or live.last_use[old] > live.time[instr] or reads[old] > 1:
                copied[update.operand].append(update)
                reads[old] -= 1
        editor.ahead_of = instr
        operands = list(instr.operands)
        for number, group in copied.items():
            copies = {update.leaf: editor.copy(editor.leaf(operands[number], update.leaf)) for update in group}
            operands[number] = editor.with_leaves(operands[number], copies)
        if copied:
            live.computation.update(instr, operands=operands)


def _deliver_results(live: Liveness, role: ComputationRole, editor: _Editor) -> None:
    """A result is computed in the memory where it must end up if it can be, and is otherwise copied there last."""
    if role is ComputationRole.CONDITION:
        return
    placed: set[Chain] = set()
    moved: list[int] = []
    for leaf in live.changing_state() if role is ComputationRole.BODY else range(len(live.results)):
        chain = live.chain[live.results[leaf]]
        if role is ComputationRole.BODY:
            previous = live.chain[live.parameters[leaf]]
            fits = chain is previous or live.may_follow(previous, chain)
        else:
            fits = chain.head.is_computed
        if fits and chain not in placed:
            placed.add(chain)
        else:
            moved.append(leaf)
    if moved:
        root = live.computation.root
        homes = {live.chain[live.parameters[leaf]]: leaf for leaf in moved} if role is ComputationRole.BODY else {}
        blocks = {leaf: homes.get(live.chain[live.results[leaf]]) for leaf in moved}
        copies = _copy_in_parallel({leaf: editor.leaf(root, leaf) for leaf in moved}, blocks, editor.copy)
        live.computation.root = editor.with_leaves(root, copies)


def _copy_in_parallel(
    sources: dict[int, Instruction], blocks: Mapping[int, int | None], copy: Callable[[Instruction], Instruction]
) -> dict[int, Instruction]:
    """Copy each source to its leaf of the state as if all at once. `blocks` says in which leaf's place a source is.

    A leaf is written only when no source is left in its place. A cycle, such as a swap, goes through a temporary.
    """
    blocks = dict(blocks)
    readers = Counter(blocks.values())
    copies: dict[int, Instruction] = {}

    def drain(leaf: int | None) -> None:
        while leaf is not None and leaf not in copies and not readers[leaf]:
            copies[leaf] = copy(sources[leaf])
            leaf = blocks[leaf]
            readers[leaf] -= 1

    for leaf in sources:
        drain(leaf)
    for leaf in sources:
        if leaf not in copies:
            sources[leaf] = copy(sources[leaf])
            freed, blocks[leaf] = blocks[leaf], None
            readers[freed] -= 1
            drain(freed)
    return copies


class _Editor:
    """Adds instructions to a schedule: just ahead of one instruction, or at the end."""

    def __init__(self, live: Liveness) -> None:
        self.ahead_of: Instruction | None = None
        self._live = live
        self._added: dict[Instruction | None, list[Instruction]] = defaultdict(list)

    def commit(self) -> bool:
        """Put what was added in its place in the schedule. Says whether there was anything."""
        if not self._added:
            return False
        computation = self._live.computation
        order = [x for instr in self._live.order for x in (*self._added.get(instr, ()), instr)]
        order += self._added.get(None, ())
        computation.remove_dead(*[x for x in order if isinstance(x.op, ops.Tuple | ops.GetTupleElement)])
        computation.reorder([instr for instr in order if instr.parent])
        return True

    def copy(self, x: Instruction) -> Instruction:
        copy = self._emit(ops.Copy(), [x], x.shape)
        copy.sharding, copy.metadata = x.sharding, x.metadata
        return copy

    def leaf(self, x: Instruction, leaf: int) -> Instruction:
        """One array leaf of a value that may be a tuple."""
        while isinstance(x.shape, TupleShape):
            starts = array_starts(x.shape)
            index = bisect.bisect_right(starts, leaf) - 1
            x, leaf = self._element(x, index), leaf - starts[index]
        return x

    def with_leaves(self, x: Instruction, leaves: Mapping[int, Instruction], first: int = 0) -> Instruction:
        """`x`, whose array leaves are numbered from `first`, with some of them replaced."""
        if isinstance(x.shape, ArrayShape):
            return leaves.get(first, x)
        if not isinstance(x.shape, TupleShape):
            return x
        starts = array_starts(x.shape)
        if not any(first + leaf in leaves for leaf in range(starts[-1])):
            return x
        parts = [self.with_leaves(self._element(x, i), leaves, first + start) for i, start in enumerate(starts[:-1])]
        return self._emit(ops.Tuple(), parts, TupleShape(part.shape for part in parts))

    def _element(self, x: Instruction, index: int) -> Instruction:
        if isinstance(x.op, ops.Tuple):
            return x.operands[index]
        return self._emit(ops.GetTupleElement(index), [x], x.shape.at((index,)))

    def _emit(self, op: Op, operands: Iterable[Instruction], shape: Shape) -> Instruction:
        instr: Instruction = self._live.computation.add(Instruction(op, tuple(operands), shape))
        self._added[self.ahead_of].append(instr)
        return instr
