"""A rewrite as two small modules: the cone of operands below the old instruction, and that below the new one.

What lies outside the cones becomes a parameter, and so may have any value. A proof therefore holds in the whole module,
but a counterexample may need values that the module never computes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hlo_tools.analysis.devices import communicates
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait

_PATTERN_DEPTH = 2
_FACT_DEPTH = 16  # further than any rule looks for a fact about an operand
_MOST_INSTRUCTIONS = 300  # a level of operands is not begun once a cone has as many
_CONSTANT_DEPTH = 3
_OPAQUE = (ops.Parameter, ops.CustomCall, ops.Unknown, ops.ReplicaId, ops.PartitionId)


def narrow_cones(module: Module, old: Instruction, new: Instruction) -> tuple[Module, Module]:
    """Just the pattern that was matched. Most firings of a rule on the same shapes give the same pair."""
    drafts, reused = _parts_of(new)
    near = _below([old], _PATTERN_DEPTH, lambda x: x not in reused and _is_transparent(x))
    return _pair(module, old, new, drafts | near | _paths(old, reused))


def wide_cones(module: Module, old: Instruction, new: Instruction) -> tuple[Module, Module]:
    """Also where the operands come from, for a rule that relies on their bounds or signs."""
    drafts, reused = _parts_of(new)
    near = _below([old, *filter(_is_transparent, reused)], _FACT_DEPTH, _is_transparent)
    return _pair(module, old, new, drafts | near | _paths(old, reused))


def _parts_of(new: Instruction) -> tuple[set[Instruction], dict[Instruction, None]]:
    """The drafts of a replacement, and the existing instructions that they use."""
    order = post_order([new], lambda x: () if x.parent else _operands(x))
    return {x for x in order if not x.parent}, dict.fromkeys(x for x in order if x.parent)


def _below(roots: list[Instruction], depth: int, admits: Callable[[Instruction], bool]) -> set[Instruction]:
    found, level = set(roots), set(roots)
    while level and depth and len(found) < _MOST_INSTRUCTIONS:
        level = {x for user in level for x in _operands(user) if x not in found and admits(x)}
        found |= level
        depth -= 1
    return found


def _paths(old: Instruction, reused: Iterable[Instruction]) -> set[Instruction]:
    """The instructions through which `old` depends on those that its replacement uses."""
    ends = set(reused)
    near = _below([old], _FACT_DEPTH, lambda x: x not in ends and _is_transparent(x))
    between: set[Instruction] = set()
    for instr in post_order([old], lambda x: [y for y in _operands(x) if y in near]):
        if any(x in ends or x in between for x in _operands(instr)):
            between.add(instr)
    return between


def _reads_built_tuple(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.GetTupleElement) and isinstance(instr.operands[0].op, ops.Tuple)


def _operands(instr: Instruction) -> tuple[Instruction, ...]:
    """Of a tuple, only the element that is read: a loop's state may have thousands, each with a reader."""
    return (instr.operands[0].operands[instr.op.index],) if _reads_built_tuple(instr) else instr.operands


def _copy(b: Builder, instr: Instruction, operands: list[Instruction]) -> Instruction:
    if _reads_built_tuple(instr):
        return b.emit(ops.GetTupleElement(0), b.tuple_of(operands), shape=instr.shape)
    copy = b.computation.add(instr.copy(operands))
    copy.sharding = None
    return copy


def _is_transparent(instr: Instruction) -> bool:
    """Whether it is a cheap function of its operands alone."""
    if isinstance(instr.op, ops.Constant):
        return instr.op.literal.is_known
    is_opaque = isinstance(instr.op, _OPAQUE) or instr.op.traits & (Trait.CONTROL_FLOW | Trait.COLLECTIVE)
    return not is_opaque and not instr.has_side_effect


def _is_constant(instr: Instruction, depth: int = _CONSTANT_DEPTH) -> bool:
    if isinstance(instr.op, ops.Broadcast | ops.Reshape):
        return depth > 0 and _is_constant(instr.operands[0], depth - 1)
    return isinstance(instr.op, ops.Constant | ops.Iota) and _is_transparent(instr)


def _pair(module: Module, old: Instruction, new: Instruction, kept: set[Instruction]) -> tuple[Module, Module]:
    def inside(instr: Instruction) -> bool:
        return instr in kept or _is_constant(instr)

    def cone(*roots: Instruction) -> list[Instruction]:
        return post_order(roots, lambda x: _operands(x) if inside(x) else ())

    inputs = [x for x in cone(old, new) if not inside(x)]

    def extracted(root: Instruction) -> Module:
        b = Builder(Computation(module.entry.name))  # the name tells if it is a program for each partition
        copies = {x: b.parameter(x.shape, x.name) for x in inputs}
        for instr in filter(inside, cone(root)):
            copies[instr] = _copy(b, instr, [copies[x] for x in _operands(instr)])
        if not root.parent:
            copies[root].shape = old.shape  # a draft takes the layout too, and a `bitcast` observes that
        b.computation.root = copies[root]
        return Module(old.name, b.computation)

    first, second = extracted(old), extracted(new)
    if communicates(first) or communicates(second):
        for part in (first, second):
            part.replica_count, part.num_partitions = module.replica_count, module.num_partitions
    return first, second
