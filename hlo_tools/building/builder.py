"""`hlo_tools.Builder`: a checked front for the builder that the passes use, with a method for each opcode."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Sequence
from typing import Any

import numpy.typing as npt

from hlo_tools.building import calls, values
from hlo_tools.building.results import callee_parameters
from hlo_tools.errors import HloError, NoSuchMember, nearest_hint
from hlo_tools.ir import builder, ops, plain
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.instruction import operand_of
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import OPCODES, Op
from hlo_tools.ir.ops.checks import check_shape
from hlo_tools.ir.replacing import home_of
from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.types import ElementType
from hlo_tools.ir.verifier import verify


class Builder:
    """Builds a new computation, given a name, or adds to the computation of a given instruction, with its metadata.

    Each opcode is a method: `b.reduce_window(...)` is `b.op("reduce-window", ...)`. Python's keywords end in `_`.
    """

    def __init__(self, where: str | Instruction = "main", /) -> None:
        if isinstance(where, Instruction):
            self._inner = builder.Builder(home_of(where), where)
        else:
            self._inner = builder.Builder(Computation(values.checked_name(where)))

    def parameter(self, shape: Shape | str, name: str | None = None) -> Instruction:
        """The next parameter, with a shape such as "f32[2,3]"."""
        check_shape(shape := values.shape_of(shape))
        return self._inner.parameter(shape, None if name is None else values.checked_name(name))

    def constant(self, type: ElementType | npt.DTypeLike, values: npt.ArrayLike) -> Instruction:
        """Numbers or nested lists as an array of a type such as "f32"."""
        return self._inner.literal(plain.literal_of(values, plain.element_type_of(type)))

    def op(self, opcode: str, /, *operands: object, **attributes: Any) -> Instruction:
        """Add any operation. Attributes go by their names in HLO text, as plain data or in that text's spelling.

        An operand is an instruction, a number, a NumPy array or a tuple of operands. A callee is a computation, or a
        function that takes a builder and the parameters and gives the root. Every operation also takes `name`,
        `sharding`, `backend_config` and `shape`, which may be only the sizes or only the element type. Elementwise
        ones on two operands take `broadcast_dimensions`.
        """
        op_class = calls.class_of(opcode)
        inputs = calls.operands_of(op_class, operands)
        if op_class is ops.Conditional and "branch_computations" not in attributes:
            attributes["branch_computations"] = [attributes.pop(f"{x}_computation", None) for x in ("true", "false")]
        for field in op_class.callee_fields:
            given = attributes.get(field)
            listed = isinstance(given, list | tuple)
            callees = [
                self._callee(op_class, field, callee, inputs, attributes, i) if callable(callee) else callee
                for i, callee in enumerate(attributes[field] if listed else [given])
            ]
            attributes[field] = callees if listed else callees[0]
        return self._inner.adopt(calls.draft(op_class, inputs, attributes))

    def finish(self, root: object) -> Computation:
        """Make an operand the root, and give the computation, for other operations to call."""
        computation = self._inner.computation
        computation.root = self._inner.adopt(operand_of(root))
        return computation

    def build(self, root: object, *, replica_count: int = 1, num_partitions: int = 1) -> Module:
        """Finish the computation, and give a verified module with a copy of it as the entry."""
        if not isinstance(replica_count, int) or not isinstance(num_partitions, int):
            raise HloError(f"replica_count={replica_count!r} and num_partitions={num_partitions!r} must be integers")
        entry = self.finish(root)
        module = Module(entry.name, entry, replica_count=replica_count, num_partitions=num_partitions)
        verify(module)
        return module.clone()

    def _callee(
        self,
        op_class: type[Op],
        field: str,
        function: Callable[..., object],
        operands: list[Instruction],
        attributes: dict[str, Any],
        position: int,
    ) -> Computation:
        if inspect.ismethod(function) and isinstance(function.__self__, Builder):
            function = function.__func__  # `to_apply=b.add` means the callee's own builder
        callee = Computation(f"{op_class.opcode}_{field}", self._inner.computation.execution_thread)
        shapes = callee_parameters(op_class, [x.shape for x in operands], attributes | {field: callee}, position)
        _check_arity(f"{op_class.opcode}: {field}", function, shapes)
        b = front_for(builder.Builder(callee, self._inner.origin))
        return b.finish(function(b, *(b.parameter(shape.without_layout()) for shape in shapes)))

    def __getattr__(self, name: str) -> Callable[..., Instruction]:
        """Only unknown names come here. Its annotation is how a type checker sees the opcodes' methods."""
        if meant := calls.opcode_meant(name):
            hint: str | None = f"did you mean {_method_name(meant)!r}?"
        else:
            hint = nearest_hint(name, [known for known in dir(Builder) if not known.startswith("_")])
        raise NoSuchMember(f"the builder has no method {name!r}", hint=hint)


def front_for(inner: builder.Builder) -> Builder:
    front = Builder.__new__(Builder)
    front._inner = inner
    return front


def _check_arity(what: str, function: Callable[..., Any], shapes: Sequence[Shape]) -> None:
    try:
        inspect.signature(function).bind(None, *shapes)
    except (TypeError, ValueError):
        listed = ", ".join(map(str, shapes))
        raise HloError(f"{what} must take a builder and {len(shapes)} parameters: {listed}") from None


def _method_name(opcode: str) -> str:
    return opcode.replace("-", "_") + "_" * keyword.iskeyword(opcode)


def _add_method(op_class: type[Op]) -> None:
    def method(self: Builder, /, *operands: object, **attributes: Any) -> Instruction:
        return self.op(op_class.opcode, *operands, **attributes)

    method.__name__ = _method_name(op_class.opcode)
    method.__qualname__ = f"Builder.{method.__name__}"
    method.__doc__ = f"Add a `{op_class.opcode}`; see `op`. Attributes: {calls.usage(op_class) or 'none'}."
    if not hasattr(Builder, method.__name__):  # `parameter` and `constant` are written out
        setattr(Builder, method.__name__, method)


for _op_class in OPCODES.values():
    _add_method(_op_class)
