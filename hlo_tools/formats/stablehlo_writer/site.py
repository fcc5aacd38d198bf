"""What a rule works with: one instruction, its operands as values, and the block to which it adds operations."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from hlo_tools.formats.stablehlo_writer.annotations import (
    frontend_attribute,
    leaf_shardings,
    leaves,
    sharding_attribute,
)
from hlo_tools.formats.stablehlo_writer.constants import elements_text, zeros_text
from hlo_tools.formats.stablehlo_writer.syntax import Attributes, Names, dictionary, function_type, spaced, type_text
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import OpTable
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape, TupleShape
from hlo_tools.sharding.sharding import Sharding


class Value(NamedTuple):
    name: str
    shape: Shape  # without a layout
    sharding: Sharding | None = None  # as stated where it is defined

    @property
    def declaration(self) -> str:
        return f"{self.name}: {type_text(self.shape)}"


def names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Iterable[Value]) -> str:
    return ", ".join(type_text(value.shape) for value in values)


@dataclass
class Block:
    """The lines of a function or a region. A region shares the names of its function, since none may be shadowed."""

    names: Names = field(default_factory=Names)
    depth: int = 0  # of the regions around it
    lines: list[str] = field(default_factory=list)

    @property
    def margin(self) -> str:
        """That of its operations. The module and the function are one level each."""
        return "  " * (self.depth + 2)

    def add(self, *parts: str) -> None:
        self.lines.append(self.margin + spaced(*parts))

    def arguments(self, parameter: Instruction) -> list[Value]:
        """A new value for each leaf."""
        parts = zip(leaves(parameter.shape.without_layout()), leaf_shardings(parameter), strict=True)
        return [Value(f"%{self.names.fresh(parameter.name)}", shape, sharding) for shape, sharding in parts]


class Writer(Protocol):
    """What the rules need of the module as a whole."""

    module: Module
    losses: dict[str, None]  # an ordered set of what is left out

    def function(self, computation: Computation) -> str: ...

    def region(self, outer: Block, callee: Computation, arguments: list[Value], results: Sequence[Shape]) -> str: ...

    def channel(self, id: int) -> int: ...

    @property
    def receives(self) -> Mapping[int | None, Instruction]: ...


class Site:
    """The methods that add an operation give its results. By default it has the instruction's operands and results."""

    def __init__(self, writer: Writer, block: Block, instr: Instruction, inputs: list[list[Value]], loc: str) -> None:
        self.writer, self.block, self.instr, self.location = writer, block, instr, loc
        self.inputs = inputs  # the leaves of each operand
        self.shapes = leaves(instr.shape.without_layout())
        self.kept: dict[str, str] = {}  # unknown attributes still to write, named as in stablehlo.add.rounding

    @property
    def operands(self) -> list[Value]:
        return [value for values in self.inputs for value in values]

    def narrowed(self, positions: Sequence[int], frontend_attributes: str | None = None) -> Site:
        """For an operation that gives only these leaves of the instruction's result."""
        part, shardings = self.instr.copy(self.instr.operands), leaf_shardings(self.instr)
        part.shape = TupleShape(self.shapes[n] for n in positions)
        part.sharding = part.sharding and Sharding.tuple_of(filter(None, (shardings[n] for n in positions)))
        if frontend_attributes is not None:
            part.frontend_attributes = frontend_attributes
        return Site(self.writer, self.block, part, self.inputs, self.location)

    def annotations(self) -> dict[str, str]:
        """The instruction's sharding and frontend attributes."""
        instr = self.instr
        if not (instr.sharding or instr.frontend_attributes):
            return {}
        return sharding_attribute(leaf_shardings(instr)) | frontend_attribute(instr.frontend_attributes)

    def define(self, *parts: str, shapes: Sequence[Shape] | None = None) -> list[Value]:
        """Add an operation's text. With `shapes` it is only a step towards the instruction's value."""
        shardings = leaf_shardings(self.instr) if shapes is None else [None] * len(shapes)
        shapes = self.shapes if shapes is None else shapes
        name = f"%{self.block.names.fresh(self.instr.name)}"
        if len(shapes) == 1:
            self.block.add(name, "=", *parts, self.location)
            return [Value(name, shapes[0], shardings[0])]
        self.block.add(f"{name}:{len(shapes)} =" if shapes else "", *parts, self.location)
        return [Value(f"{name}#{n}", *pair) for n, pair in enumerate(zip(shapes, shardings, strict=True))]

    def pretty(
        self, name: str, *clauses: str, operands: Sequence[Value] | None = None, attributes: Attributes | None = None
    ) -> list[Value]:
        """stablehlo.NAME %x, %y, CLAUSES {ATTRIBUTES} : (types) -> types"""
        operands = self.operands if operands is None else operands
        head = spaced(f"stablehlo.{name}", ", ".join(filter(None, [names(operands), *clauses])))
        return self.custom(head, operands, attributes)

    def custom(self, head: str, operands: Sequence[Value], attributes: Attributes | None = None) -> list[Value]:
        """HEAD {ATTRIBUTES} : (types) -> types"""
        return self.typed(head, function_type((x.shape for x in operands), self.shapes), attributes)

    def typed(self, head: str, type: str, attributes: Attributes | None = None) -> list[Value]:
        """HEAD {ATTRIBUTES} : TYPE"""
        return self.define(
            head, dictionary({**self.annotations(), **(attributes or {}), **self._kept(head)}), ":", type
        )

    def _kept(self, head: str) -> dict[str, str]:
        """Take the unknown attributes that were read on the operation that `head` starts with."""
        own = [key for key in self.kept if re.match(rf'"?{re.escape(key.rpartition(".")[0])}\b(?![.\-])', head)]
        return {key.rpartition(".")[2]: self.kept.pop(key) for key in own}

    def generic(
        self,
        name: str,
        properties: Attributes,
        regions: Sequence[str] = (),
        *,
        operands: Sequence[Value] | None = None,
    ) -> list[Value]:
        """The form of an operation that has no pretty one."""
        operands, inherent = self.operands if operands is None else operands, dictionary(properties)
        head = f'"stablehlo.{name}"({names(operands)})'
        return self.custom(
            spaced(head, inherent and f"<{inherent}>", f"({', '.join(regions)})" if regions else ""), operands
        )

    def step(self, head: str, operands: Sequence[Value], shape: Shape, attributes: Attributes | None = None) -> Value:
        """An operation with one result, on the way to the instruction's value."""
        type = function_type((x.shape for x in operands), [shape])
        return self.define(head, dictionary(attributes or {}), ":", type, shapes=[shape])[0]

    def constant(self, literal: Literal) -> Value:
        return self.define("stablehlo.constant", elements_text(literal), shapes=[literal.shape])[0]

    def zeros(self, shape: Shape) -> Value:
        static = ArrayShape(shape.type, shape.dims)
        return self.define("stablehlo.constant", zeros_text(static), shapes=[static])[0]

    def token(self) -> Value:
        return self.define("stablehlo.create_token :", type_text(TOKEN), shapes=[TOKEN])[0]

    def identity(self, x: Value, shape: Shape, sharding: Sharding | None) -> Value:
        """The same value with a sharding of its own, or in a type that differs in which sizes are dynamic."""
        new = self.step(f"stablehlo.convert {x.name}", [x], shape, sharding_attribute([sharding]))
        return new._replace(sharding=sharding)

    def cast(self, values: Sequence[Value], shapes: Sequence[Shape]) -> list[Value]:
        """HLO lets a bounded size stand for a static one. Calls and returns in MLIR need the very type."""
        pairs = zip(values, (shape.without_layout() for shape in shapes), strict=True)
        return [x if x.shape is shape else self.identity(x, shape, x.sharding) for x, shape in pairs]

    def region(self, callee: Computation, arguments: list[Value], results: Sequence[Shape] | None = None) -> str:
        """{...}, on values that the operation declares or that are defined outside it."""
        return self.writer.region(
            self.block, callee, arguments, leaves(callee.root.shape) if results is None else results
        )

    def applied(self, callee: Computation) -> str:
        """A region that declares its own arguments, as reducers and comparators do."""
        arguments = self.arguments(callee)
        header = f"{self.block.margin}^bb0({', '.join(x.declaration for x in arguments)}):"
        return f"{{\n{header}{self.region(callee, arguments).removeprefix('{')}"

    def arguments(self, callee: Computation) -> list[Value]:
        return [value for parameter in callee.parameters for value in self.block.arguments(parameter)]

    def lose(self, what: str) -> None:
        """Note a hint to the compiler that StableHLO has no place for."""
        self.writer.losses[what] = None


# A rule takes the instruction's op, and gives a value for each leaf of its result.
RULES: OpTable[Callable[[Any, Site], list[Value]]] = OpTable()
writes = RULES.handles
