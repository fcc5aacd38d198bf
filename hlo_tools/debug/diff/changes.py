"""What was added, removed or changed between two modules."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Literal, NamedTuple

from hlo_tools.debug.diff.hashes import Interner, StructuralHashes
from hlo_tools.debug.diff.matching import match
from hlo_tools.ir.attribute_text import shape_text
from hlo_tools.ir.general_attributes import HEADER_ATTRIBUTES
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal_text import literal_text
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Signature, braces

_Bodies = tuple[Computation, Computation]


class Detail(NamedTuple):
    what: str
    before: str
    after: str


class Change(NamedTuple):
    """One entry. A change to the header has neither a first nor a second."""

    kind: Literal["added", "removed", "changed"]
    first: Instruction | Computation | None
    second: Instruction | Computation | None
    details: tuple[Detail, ...] = ()


def differences(a: Module, b: Module, *, ignore_shape: bool = False) -> list[Change]:
    """Empty if the modules are the same but for names, order and metadata.

    An entry stands for all that follows from it: the users of a new instruction are not listed for using it, nor its
    callees for being new, nor a caller for a change in its callee.
    """
    interner = Interner()
    first = StructuralHashes(a, interner, ignore_shape=ignore_shape)
    second = StructuralHashes(b.clone() if b is a else b, interner, ignore_shape=ignore_shape)
    changes = [*_header_changes(first, second)]
    uncalled, unpaired = _pair_uncalled(first, second)
    work = deque([(a.entry, second.module.entry), *uncalled])
    seen = set[_Bodies]()
    while work:
        x, y = bodies = work.popleft()
        if bodies in seen or first.of_computation[x] == second.of_computation[y]:
            continue
        seen.add(bodies)
        pairs = match(first, x, second, y)
        changes += _body_changes(first, x, second, y, pairs)
        for p in first.order[x]:
            if p.op.callee_fields and p in pairs and p.op.opcode == pairs[p].op.opcode:
                work += zip(p.op.callees, pairs[p].op.callees, strict=False)
    return list(dict.fromkeys(changes + unpaired))  # a shared callee is compared with each of its counterparts


def _body_changes(
    first: StructuralHashes,
    a: Computation,
    second: StructuralHashes,
    b: Computation,
    pairs: dict[Instruction, Instruction],
) -> Iterator[Change]:
    back = {y: x for x, y in pairs.items()}
    ours, theirs = ({"execution_thread": x.execution_thread, **dict(x.extras)} for x in (a, b))
    if details := _details(ours, theirs):
        yield Change("changed", a, b, details)
    if a.root in pairs and b.root in back and pairs[a.root] is not b.root:
        yield Change("changed", a, b, (Detail("root", a.root.name, b.root.name),))
    yield from (Change("removed", x, None) for x in first.order[a] if x not in pairs)
    for y in second.order[b]:
        if (x := back.get(y)) is None:
            yield Change("added", None, y)
        elif details := (*_fact_details(first, x, second, y), *_edge_details(x, y, pairs, back)):
            yield Change("changed", x, y, details)


def _fact_details(
    first: StructuralHashes, x: Instruction, second: StructuralHashes, y: Instruction
) -> Iterator[Detail]:
    if first.label[x] == second.label[y] and x.op.opcode != "parameter":
        return
    ours, theirs = first.facts(x), second.facts(y)
    for name in _differing(ours, theirs):
        yield Detail(name, _fact_text(x, name, ours), _fact_text(y, name, theirs))


def _fact_text(instr: Instruction, name: str, facts: Mapping[str, Hashable]) -> str:
    if name not in facts:
        return ""
    if name == "value":
        return literal_text(instr.op.literal, large=False)
    return shape_text(instr.shape) if name == "shape" else str(facts[name])


def _edge_details(
    x: Instruction, y: Instruction, pairs: dict[Instruction, Instruction], back: dict[Instruction, Instruction]
) -> Iterator[Detail]:
    """Only edges between paired instructions count. One with an added or removed end belongs to that entry."""
    if len(x.operands) == len(y.operands):
        for position, (p, q) in enumerate(zip(x.operands, y.operands, strict=True)):
            if p in pairs and q in back and pairs[p] is not q:
                yield Detail(f"operand {position}", p.name, q.name)
    elif [pairs[p] for p in x.operands if p in pairs] != [q for q in y.operands if q in back]:
        yield Detail("operands", _names(x.operands), _names(y.operands))
    if {pairs[p] for p in x.control_predecessors if p in pairs} != {q for q in y.control_predecessors if q in back}:
        yield Detail("control-predecessors", _names(x.control_predecessors), _names(y.control_predecessors))


def _names(instrs: tuple[Instruction, ...]) -> str:
    return ", ".join(instr.name for instr in instrs)


def _pair_uncalled(first: StructuralHashes, second: StructuralHashes) -> tuple[list[_Bodies], list[Change]]:
    """Of the computations that nothing calls and that the other module lacks: those to compare, and the others."""
    ours, theirs = _uncalled(first), _uncalled(second)
    gone, new = _surplus(first, ours, second, theirs), _surplus(second, theirs, first, ours)
    if len(gone) == len(new) == 1:
        return [(gone[0], new[0])], []
    return [], [*(Change("removed", x, None) for x in gone), *(Change("added", None, y) for y in new)]


def _uncalled(side: StructuralHashes) -> list[Computation]:
    called = {side.module.entry, *(callee for computation in side.order for callee in computation.callees())}
    return [computation for computation in side.order if computation not in called]


def _surplus(
    side: StructuralHashes, ours: list[Computation], other: StructuralHashes, theirs: list[Computation]
) -> list[Computation]:
    left, surplus = Counter(other.of_computation[computation] for computation in theirs), []
    for computation in ours:
        left[side.of_computation[computation]] -= 1
        if left[side.of_computation[computation]] < 0:
            surplus.append(computation)
    return surplus


def _header_changes(first: StructuralHashes, second: StructuralHashes) -> Iterator[Change]:
    ours, theirs = _header(first), _header(second)
    for name in ours.keys() ^ theirs.keys():
        if name.startswith("allow_spmd"):  # XLA's protos do not hold these, so their absence is no difference
            (ours if name in ours else theirs).pop(name)
    # Where the parameters or the root differ, their own entries say so.
    if first.module.entry.signature == second.module.entry.signature and not first.ignore_shape:
        for facts, module in ((ours, first.module), (theirs, second.module)):
            facts["entry_computation_layout"] = _signature_text(module.entry_layout or module.entry.signature)
    if details := _details(ours, theirs):
        yield Change("changed", None, None, details)


def _details(ours: Mapping[str, str], theirs: Mapping[str, str]) -> tuple[Detail, ...]:
    return tuple(Detail(name, ours.get(name, ""), theirs.get(name, "")) for name in _differing(ours, theirs))


def _header(side: StructuralHashes) -> dict[str, str]:
    module = side.module
    extras = {name: text for name, text in module.extras if text not in ("false", "{false}", "{}")}
    aliases = (
        f"{braces(x.output)}: ({x.parameter}, {braces(x.parameter_index)}{', must' * x.must})"
        for x in sorted(module.aliases)
    )
    return {
        "is_scheduled": str(module.is_scheduled).lower(),
        "replica_count": str(module.replica_count),
        "num_partitions": str(module.num_partitions),
        "input_output_alias": ", ".join(aliases),
        "buffer_donor": ", ".join(f"({number}, {braces(index)})" for number, index in sorted(module.donors)),
        **side.frontend_facts(extras.get("frontend_attributes", "{}")[1:-1]),
        **{
            name: text
            for name, text in extras.items()
            if name.startswith(("allow_spmd", "alias_passthrough", "backend_"))
        },
        **{name: text for name, text in module.extras if name not in HEADER_ATTRIBUTES},
    }


def _signature_text(signature: Signature) -> str:
    return f"({', '.join(map(shape_text, signature.parameters))})->{shape_text(signature.result)}"


def _differing(ours: Mapping[str, Hashable], theirs: Mapping[str, Hashable]) -> list[str]:
    return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]
