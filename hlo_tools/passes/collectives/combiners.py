"""Merging small collectives that do not depend on one another, since each costs a round of messages."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from hlo_tools.analysis.fingerprint import fingerprint
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.passes.patterns import is_static
from hlo_tools.passes.registry import Permit, computation_pass
from hlo_tools.sharding.sharding import Sharding

_Group = list[Instruction]


def _declare(kind: type[Op]) -> None:
    def combine(
        computation: Computation, *, threshold_bytes: int = 1024, threshold_count: int = 1024, permit: Permit
    ) -> None:
        _combine(computation, kind, threshold_bytes, threshold_count, permit)

    combine.__doc__ = f"Merge independent `{kind.opcode}`s over the same devices, up to a size and count of results."
    computation_pass(f"{kind.opcode}-combiner")(combine)


for _kind in (ops.AllReduce, ops.AllGather, ops.ReduceScatter):
    _declare(_kind)


def _combine(computation: Computation, kind: type[Op], most_bytes: int, most_arrays: int, permit: Permit) -> None:
    known: dict[Computation, Hashable] = {}
    keys = {x: _key(x, known) for x in computation if type(x.op) is kind and _may_merge(x, most_bytes, most_arrays)}
    if len(set(keys.values())) == len(keys):
        return
    order: list[Instruction] = []
    version = computation.version
    for step in list(_steps(computation, keys)):
        for group in _within_limits(step, most_bytes, most_arrays):
            order += _merge(computation, group) if len(group) > 1 and permit("merge_collectives", group[0]) else group
    if computation.version != version:
        computation.reorder(order)


def _may_merge(instr: Instruction, most_bytes: int, most_arrays: int) -> bool:
    is_free = not (instr.has_control_edges or instr.op.constrain_layout) and is_static(instr.shape)
    return is_free and instr.shape.nbytes <= most_bytes and len(instr.operands) < most_arrays


def _key(instr: Instruction, known: dict[Computation, Hashable]) -> Hashable:
    """Equal for collectives that one instruction can stand for. Of a channel, it only matters that there is one."""
    op = instr.op
    return (
        op.replica_groups.groups,
        op.channel_id is None,
        op.use_global_device_ids,
        getattr(op, "dimensions", ()),
        getattr(op, "mode", None),
        tuple(fingerprint(reducer, known) for reducer in op.callees),
        instr.operands[0].array.type,
        instr.sharding is None,
        instr.frontend_attributes,
        instr.backend_config,
    )


def _steps(computation: Computation, keys: Mapping[Instruction, Hashable]) -> Iterator[_Group]:
    """A schedule in which like collectives that are ready at once share a step, so merging them makes no cycle.

    A collective waits until nothing else can run. Then the one with the longest chain of others behind it goes first,
    which lets those that nothing urgent needs, such as the sums of gradients, pile up.
    """
    order = computation.post_order()
    position = {instr: index for index, instr in enumerate(order)}
    successors = _successors(order)
    waits, chain = dict.fromkeys(order, 0), dict[Instruction, int]()
    for instr in reversed(order):
        chain[instr] = (instr in keys) + max((chain[x] for x in successors[instr]), default=0)
        for successor in successors[instr]:
            waits[successor] += 1
    queue: list[tuple[bool, int, int]] = []
    ready: dict[Hashable, _Group] = {}

    def release(instr: Instruction) -> None:
        heapq.heappush(queue, (instr in keys, -chain[instr] if instr in keys else 0, position[instr]))
        if instr in keys:
            ready.setdefault(keys[instr], []).append(instr)

    for instr in [x for x in order if not waits[x]]:
        release(instr)
    while queue:
        if (first := order[heapq.heappop(queue)[2]]) not in waits:
            continue  # it went along with another
        step = sorted(ready.pop(keys[first]), key=position.__getitem__) if first in keys else [first]
        yield step
        for instr in step:
            del waits[instr]
            for successor in successors[instr]:
                waits[successor] -= 1
                if not waits[successor]:
                    release(successor)


def _successors(order: Sequence[Instruction]) -> dict[Instruction, list[Instruction]]:
    """Side effects, such as drawing random numbers, keep their order too."""
    successors = {instr: [*instr.users, *instr.control_successors] for instr in order}
    effects = [x for x in order if not x.op.traits & Trait.COLLECTIVE and x.has_side_effect]
    for before, after in itertools.pairwise(effects):
        successors[before].append(after)
    return successors


def _within_limits(step: _Group, most_bytes: int, most_arrays: int) -> Iterator[_Group]:
    group: _Group = []
    nbytes = arrays = 0
    for instr in step:
        nbytes, arrays = nbytes + instr.shape.nbytes, arrays + len(instr.operands)
        if group and (nbytes > most_bytes or arrays > most_arrays):
            yield group
            group, nbytes, arrays = [], instr.shape.nbytes, len(instr.operands)
        group.append(instr)
    yield group


def _merge(computation: Computation, group: _Group) -> list[Instruction]:
    """Gives the new instructions, in order."""
    merged = group[0].copy(operand for instr in group for operand in instr.operands)
    merged.shape = TupleShape(tuple(leaf for instr in group for leaf in instr.shape.arrays()))
    shardings = [leaf for instr in group for leaf in _leaf_shardings(instr)]
    merged.sharding = Sharding.tuple_of(shardings) if shardings else None
    new, index = [computation.add(merged)], 0
    for instr in group:
        b, parts = Builder(computation, instr), []
        for _ in instr.operands:
            parts.append(b.emit(ops.GetTupleElement(index), merged, shape=merged.shape.at((index,))))
            parts[-1].sharding = shardings[index] if shardings else None
            index += 1
        whole = parts[0] if len(parts) == 1 else b.emit(ops.Tuple(), *parts, shape=instr.shape)
        whole.sharding = instr.sharding
        new += dict.fromkeys([*parts, whole])
        computation.replace_uses(instr, whole)
        computation.remove(instr)
    return new


def _leaf_shardings(instr: Instruction) -> list[Sharding]:
    parts = list(instr.sharding.parts()) if instr.sharding else []
    return parts * len(instr.operands) if len(parts) == 1 else parts
