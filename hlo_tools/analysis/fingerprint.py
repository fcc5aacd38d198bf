"""Telling whether two computations are the same but for their names."""

from __future__ import annotations

from collections.abc import Hashable

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order, predecessors
from hlo_tools.ir.op import Op


class _Fingerprint:
    """A structure whose hash is taken once, since callers' fingerprints contain those of their callees."""

    __slots__ = ("hash", "structure")

    def __init__(self, structure: Hashable) -> None:
        self.structure = structure
        self.hash = hash(structure)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fingerprint) and self.hash == other.hash and self.structure == other.structure


def fingerprint(computation: Computation, known: dict[Computation, Hashable] | None = None) -> Hashable:
    """A value that is equal for computations with the same graph, ops, shapes, layouts and backend configs.

    Names, metadata and the listed order do not count. `known` keeps fingerprints between calls, for as long as the
    caller edits none of their computations.
    """
    found = {} if known is None else known
    if computation not in found:
        for body in post_order([computation], lambda caller: [c for c in caller.callees() if c not in found]):
            found[body] = _Fingerprint(_structure(body, found))
    return found[computation]


def op_key(instr: Instruction, known: dict[Computation, Hashable]) -> Hashable:
    """What an instruction does to its operands: its op, with each callee standing for all that equal it."""
    op: Op = instr.op
    if isinstance(op, ops.Unknown) or (isinstance(op, ops.Constant) and not op.literal.is_known):
        return instr  # it may mean or hold anything, so it equals only itself
    if op.callee_fields:
        attributes = tuple(value for name, value in vars(op).items() if name not in op.callee_fields)
        return op.opcode, attributes, tuple(fingerprint(callee, known) for callee in op.callees)
    return op


def _structure(computation: Computation, known: dict[Computation, Hashable]) -> Hashable:
    if computation.has_unknown_interface:
        return computation
    order = post_order([*computation.parameters, computation.root, *computation], predecessors)
    position = {instr: index for index, instr in enumerate(order)}
    rows = [
        (
            op_key(instr, known),
            instr.shape,
            len(instr.operands),
            tuple([position[before] for before in predecessors(instr)]),
            instr.sharding,
            instr.backend_config,
            instr.frontend_attributes,
        )
        for instr in order
    ]
    return position[computation.root], computation.execution_thread, computation.extras, *rows
