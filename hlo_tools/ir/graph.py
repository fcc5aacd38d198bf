"""Graphs of instructions. Every edit goes through the computation, which keeps use lists and notes the edit."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from hlo_tools.errors import HloError
from hlo_tools.ir.general_attributes import COMPUTATION_ATTRIBUTES, INSTRUCTION_ATTRIBUTES
from hlo_tools.ir.instruction import Instruction, OpT, serials
from hlo_tools.ir.op import OPCODES, Op, Trait
from hlo_tools.ir.shapes import Shape, Signature

__all__ = ["Computation", "Instruction", "post_order", "predecessors"]

_Node = TypeVar("_Node")
_Fact = TypeVar("_Fact")
_MANY_OPERANDS = 32
_PARAMETER_NUMBER = operator.attrgetter("op.number")


def post_order(roots: Iterable[_Node], before: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """The roots and all that comes `before` them, each after its predecessors. Real graphs outrun Python's stack."""
    order: list[_Node] = []
    seen: set[_Node] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(before(root)))]
        while stack:
            for node in stack[-1][1]:
                if node not in seen:
                    seen.add(node)
                    stack.append((node, iter(before(node))))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def predecessors(instr: Instruction) -> tuple[Instruction, ...]:
    return instr.operands + instr.control_predecessors


def _op_classes(computation: Computation) -> set[type[Op]]:
    return {type(instr.op) for instr in computation}


class _WideOperands:
    """Those of an instruction that has very many, such as a loop's state, so that replacing one needs no search."""

    __slots__ = ("listed", "operands", "positions")

    def __init__(self, operands: tuple[Instruction, ...]) -> None:
        self.operands, self.listed = operands, list(operands)
        self.positions: dict[Instruction, list[int]] = {}
        for position, operand in enumerate(operands):
            self.positions.setdefault(operand, []).append(position)

    def replace(self, old: Instruction, new: Instruction) -> tuple[Instruction, ...]:
        for position in self.positions.pop(old):
            self.listed[position] = new
            self.positions.setdefault(new, []).append(position)
        self.operands = tuple(self.listed)
        return self.operands


def _has_own_side_effect(computation: Computation) -> bool:
    return any(instr.op.has_side_effect for instr in computation)


class Computation:
    """A graph of instructions with one root. Iterating gives them as listed, which may not be a valid order."""

    __slots__ = (
        "_callees",
        "_derived",
        "_instructions",
        "_order",
        "_parameters",
        "_root",
        "_wide",
        "edited",
        "execution_thread",
        "extras",
        "name",
        "serial",
        "verified",
        "version",
    )

    def __init__(self, name: str, execution_thread: str = "main") -> None:
        self.name = name
        self.execution_thread = execution_thread
        self.extras: tuple[tuple[str, str], ...] = ()  # its other attributes: name and text
        self.serial = next(serials)
        self.version = 0  # rises with every edit
        self.edited: set[Instruction] = set()  # what the verifier has yet to see
        self.verified: tuple[int, Signature] | None = None  # the version and signature that it last saw
        self._instructions: dict[Instruction, None] = {}
        self._parameters: list[Instruction] = []
        self._root: Instruction | None = None
        self._wide: dict[Instruction, _WideOperands] = {}
        # Most passes ask for these and change nothing, so each is kept with the version that it holds for.
        self._callees: tuple[int, list[Computation]] = -1, []
        self._order: tuple[int, list[Instruction]] = -1, []
        self._derived: dict[object, tuple[int, Any]] = {}

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self._instructions)

    def __len__(self) -> int:
        return len(self._instructions)

    def __repr__(self) -> str:
        return f"%{self.name}"

    @property
    def root(self) -> Instruction:
        assert self._root is not None, f"{self} has no root"
        return self._root

    @root.setter
    def root(self, instr: Instruction) -> None:
        self._root = instr
        self._note(instr)

    @property
    def has_root(self) -> bool:
        return self._root is not None and self._root.parent is self

    @property
    def parameters(self) -> list[Instruction]:
        return sorted(self._parameters, key=_PARAMETER_NUMBER)

    @property
    def parameter_count(self) -> int:
        return len(self._parameters)

    @property
    def signature(self) -> Signature:
        return Signature(tuple([parameter.shape for parameter in self.parameters]), self.root.shape)

    @property
    def has_side_effect(self) -> bool:
        """What is unknown counts as one, so that no caller is folded, merged or dropped."""
        bodies = post_order([self], Computation.callees) if self.callees() else [self]
        return any(body.has_unknown_interface or body.derived(_has_own_side_effect) for body in bodies)

    @property
    def has_unknown_interface(self) -> bool:
        """Whether it or a parameter has an unknown attribute, which would be lost with them."""
        return any(name not in COMPUTATION_ATTRIBUTES for name, _ in self.extras) or any(
            name not in INSTRUCTION_ATTRIBUTES for parameter in self._parameters for name, _ in parameter.extras
        )

    def callees(self) -> list[Computation]:
        if self._callees[0] != self.version:
            callers = [instr.op for instr in self._instructions if instr.op.callee_fields]
            self._callees = self.version, [callee for op in callers for callee in op.callees]
        return self._callees[1].copy()

    def post_order(self) -> list[Instruction]:
        """All instructions, each after its predecessors and otherwise as listed: the schedule, if there is one."""
        if self._order[0] != self.version:
            self._order = self.version, self._sorted()
        return self._order[1].copy()

    def op_classes(self) -> set[type[Op]]:
        """Those of its instructions, by which a pass can tell that it has nothing to do. Do not edit the set."""
        return self.derived(_op_classes)

    def derived(self, analysis: Callable[[Computation], _Fact]) -> _Fact:
        """What a function of this computation alone gives. It runs again only after an edit."""
        version, fact = self._derived.get(analysis, (-1, None))
        if version != self.version:
            self._derived[analysis] = self.version, (fact := analysis(self))
        return cast(_Fact, fact)

    def _sorted(self) -> list[Instruction]:
        """Most instructions are listed after their predecessors already, and need no search."""
        done: dict[Instruction, None] = {}

        def missing(instr: Instruction) -> list[Instruction]:
            return [x for x in instr.operands + instr.control_predecessors if x not in done]

        for instr in self._instructions:
            for before in instr.operands + instr.control_predecessors:
                if before not in done:
                    done.update(dict.fromkeys(post_order([instr], missing)))
                    break
            else:
                done[instr] = None
        return list(done)

    def add(self, instr: Instruction[OpT]) -> Instruction[OpT]:
        instr.parent = self
        self._instructions[instr] = None
        for operand in instr.operands:
            operand.users[instr] = None
        if instr.op.opcode == "parameter":
            self._parameters.append(instr)
        self.edited.add(instr)
        self.version += 1
        return instr

    def adopt(self, draft: Instruction, origin: Instruction | None = None) -> list[Instruction]:
        """Add an instruction and the drafts that it rests on, and list those. They take the source of `origin`."""
        if draft.parent is self:
            return []
        drafts = (
            post_order([draft], lambda y: [x for x in y.operands if x.parent is None]) if draft.operands else [draft]
        )
        for used in (draft, *(x for instr in drafts for x in instr.operands)):
            if used.parent is not None and used.parent is not self:
                hint = "a computation sees only its own values: pass this one in as a parameter"
                raise HloError(f"%{used.name} belongs to {used.parent}, and cannot be used in {self}", hint=hint)
        for instr in drafts:
            instr.__class__ = Instruction  # no longer a Condition
            if origin is not None and not instr.metadata:
                instr.metadata, instr.place = origin.metadata, origin.place
            self.add(instr)
        return drafts

    def remove(self, instr: Instruction) -> None:
        """Take out an unused instruction. What it kept in order stays in order."""
        assert not instr.users and instr is not self._root, instr
        if instr.has_control_edges:
            for before, after in itertools.product(instr.control_predecessors, instr.control_successors):
                self.add_control_edge(before, after)
            self.drop_control_edges(instr)
        for operand in instr.operands:
            operand.users.pop(instr, None)
        if instr.op.opcode == "parameter":
            self._parameters.remove(instr)
        del self._instructions[instr]
        instr.parent = None
        self.edited.discard(instr)
        self.version += 1

    def is_dead(self, instr: Instruction) -> bool:
        if instr.users or instr is self._root or instr.op.opcode == "parameter":
            return False
        return not instr.has_control_edges and not instr.has_side_effect

    def remove_dead(self, *candidates: Instruction) -> None:
        """Remove those candidates that nothing needs, and then what only they needed."""
        work = list(candidates)
        while work:
            if (instr := work.pop()).parent is self and self.is_dead(instr):
                self.remove(instr)
                work += instr.operands

    def update(
        self,
        instr: Instruction,
        *,
        op: Op | None = None,
        operands: Iterable[Instruction] | None = None,
        shape: Shape | None = None,
    ) -> None:
        """Change an instruction in place."""
        if op is not None:
            instr.op = op
        if operands is not None:
            previous, instr.operands = instr.operands, tuple(operands)
            for operand in set(previous).difference(instr.operands):
                del operand.users[instr]
            for operand in instr.operands:
                operand.users[instr] = None
        if shape is not None:
            instr.shape = shape
            self.edited.update(instr.users)
        self._note(instr)

    def replace_uses(self, old: Instruction, new: Instruction) -> None:
        """Point the users of `old`, and the root, at `new`. A user that observes layouts still sees the old one."""
        relaid = new if new.shape is old.shape else None
        for user in [user for user in old.users if user is not new]:
            seen = new
            if user.op.traits & Trait.OBSERVES_LAYOUT:
                if relaid is None:
                    relaid = self.add(Instruction(OPCODES["copy"](), (new,), old.shape))
                    relaid.metadata, relaid.place = old.metadata, old.place
                seen = relaid
            user.operands = self._operands_with(user, old, seen)
            seen.users[user] = None
            del old.users[user]
            self._note(user)
        if old is self._root:
            self.root = new

    def _operands_with(self, user: Instruction, old: Instruction, new: Instruction) -> tuple[Instruction, ...]:
        if len(user.operands) < _MANY_OPERANDS:
            return tuple([new if operand is old else operand for operand in user.operands])
        if user not in self._wide or self._wide[user].operands is not user.operands:
            self._wide[user] = _WideOperands(user.operands)
        return self._wide[user].replace(old, new)

    def replace_all_uses(self, replacements: Mapping[Instruction, Instruction]) -> None:
        """`replace_uses` for each pair, with one edit of each user. No new value may be an old one, or use its own."""
        alike = {old: new for old, new in replacements.items() if new.shape is old.shape}
        for old, new in replacements.items():
            if old not in alike:
                self.replace_uses(old, new)
        users: dict[Instruction, None] = {}
        for old, new in alike.items():
            users |= old.users
            new.users |= old.users
            old.users = {}
        for user in users:
            user.operands = tuple([alike.get(operand, operand) for operand in user.operands])
            self._note(user)
        if self._root in alike:
            self.root = alike[self.root]

    def replace(self, old: Instruction, new: Instruction) -> None:
        """Put `new` in the place of `old`, which goes, along with whatever only it used."""
        self.replace_uses(old, new)
        if old.users or old.op.opcode == "parameter":
            return
        if new.serial > old.serial:  # an older instruction may already precede what `old` had to follow
            for before in old.control_predecessors:
                self.add_control_edge(before, new)
            for after in old.control_successors:
                self.add_control_edge(new, after)
        self.remove(old)
        self.remove_dead(*old.operands)

    def add_control_edge(self, before: Instruction, after: Instruction) -> None:
        if before is not after and before not in after.control_predecessors:
            after.control_predecessors += (before,)
            before.control_successors += (after,)
            self._note(after)

    def drop_control_edges(self, instr: Instruction) -> None:
        for before in instr.control_predecessors:
            before.control_successors = tuple(x for x in before.control_successors if x is not instr)
        for after in instr.control_successors:
            after.control_predecessors = tuple(x for x in after.control_predecessors if x is not instr)
        self.version += instr.has_control_edges
        instr.control_predecessors = instr.control_successors = ()

    def reorder(self, order: Sequence[Instruction]) -> None:
        """List the instructions in this order, which is how a schedule is stored."""
        assert len(order) == len(self._instructions)
        if list(order) != list(self._instructions):
            self._instructions = dict.fromkeys(order)
            self.version += 1

    def clone(self, callees: Mapping[Computation, Computation] | None = None) -> Computation:
        """A copy that shares its callees, except for those that `callees` replaces."""
        new, copies = Computation(self.name, self.execution_thread), dict[Instruction, Instruction]()
        for instr in self.post_order():
            op = instr.op
            if callees and op.callee_fields:
                op = op.map_callees(lambda callee: callees.get(callee, callee))
            copies[instr] = new.add(instr.copy([copies[operand] for operand in instr.operands], op))
            for before in instr.control_predecessors:
                new.add_control_edge(copies[before], copies[instr])
        new.root, new.extras = copies[self.root], self.extras
        return new

    def _note(self, instr: Instruction) -> None:
        self.edited.add(instr)
        self.version += 1
