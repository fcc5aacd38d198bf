"""One node of a graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from hlo_tools.errors import HloError, Place
from hlo_tools.ir.op import Op
from hlo_tools.ir.operators import Operators
from hlo_tools.ir.shapes import ArrayShape, Shape

if TYPE_CHECKING:
    import typing_extensions

    from hlo_tools.ir.graph import Computation
    from hlo_tools.sharding.sharding import Sharding

    OpT = typing_extensions.TypeVar("OpT", bound=Op, covariant=True, default=Any)
else:
    OpT = TypeVar("OpT")

serials = itertools.count()


class Instruction(Operators, Generic[OpT]):
    """An op applied to operands. Its name is a wish until `Module.name_uniquely` has run."""

    __slots__ = (
        "backend_config",
        "control_predecessors",
        "control_successors",
        "extras",
        "frontend_attributes",
        "metadata",
        "name",
        "op",
        "operands",
        "parent",
        "place",
        "serial",
        "shape",
        "sharding",
        "users",
    )
    __match_args__ = ("op", "operands")

    def __init__(self, op: OpT, operands: tuple[Instruction, ...], shape: Shape, name: str | None = None) -> None:
        self.op = op
        self.operands = operands
        self.shape = shape
        self.name = name or op.opcode
        self.serial = next(serials)  # older instructions keep their names when two collide
        self.parent: Computation | None = None  # None before it is added and after it is removed
        self.users: dict[Instruction, None] = {}  # an ordered set
        self.control_predecessors: tuple[Instruction, ...] = ()
        self.control_successors: tuple[Instruction, ...] = ()
        self.sharding: Sharding | None = None
        self.metadata = ""  # as written between the braces
        self.frontend_attributes = ""  # as written between the braces
        self.backend_config = ""  # the content, without quotes or escapes
        self.extras: tuple[tuple[str, str], ...] = ()  # rare attributes that any op may have: name and text
        self.place: Place | None = None

    @property
    def array(self) -> ArrayShape:
        """The shape, for an instruction known to give an array."""
        if not isinstance(self.shape, ArrayShape):
            raise HloError(f"%{self.name} must be an array, but is {self.shape}", place=self.place)
        return self.shape

    @property
    def opcode(self) -> str:
        return self.op.opcode

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of each attribute as plain data, under its name in HLO text. The builder takes the same."""
        from hlo_tools.ir.plain import attributes_of

        return attributes_of(self)

    def replace_with(self, new: Instruction) -> None:
        """Give all users, and the root, `new` instead. It must have the same shape, and may be built on this one."""
        from hlo_tools.ir.replacing import replace_checked

        replace_checked(self, new)

    @property
    def has_side_effect(self) -> bool:
        op = self.op
        return op.has_side_effect or (bool(op.callee_fields) and any(c.has_side_effect for c in op.callees))

    @property
    def has_control_edges(self) -> bool:
        return bool(self.control_predecessors or self.control_successors)

    def copy(self, operands: Iterable[Instruction], op: Op | None = None) -> Instruction:
        """The same instruction on other operands, in no computation and with no control edges."""
        new: Instruction = Instruction(op or self.op, tuple(operands), self.shape, self.name)
        new.sharding, new.metadata, new.place, new.extras = self.sharding, self.metadata, self.place, self.extras
        new.frontend_attributes, new.backend_config = self.frontend_attributes, self.backend_config
        return new

    def __repr__(self) -> str:
        return f"%{self.name} = {self.shape} {self.op.opcode}({', '.join(x.name for x in self.operands)})"


class Condition(Instruction):
    """The draft of `x < y`. It has no truth value, or else Python's `if` and `max` would silently pick one side."""

    __slots__ = ()

    def __bool__(self) -> bool:
        hint = "use the builder's select, maximum, minimum or conditional"
        raise HloError("a comparison has no value while the graph is being built", hint=hint)
