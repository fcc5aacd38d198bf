"""Editing a copy of a case, and making a valid case of the result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import Devices
from hlo_tools.debug.reduction.stack_frames import drop_unused_frames
from hlo_tools.errors import HloError
from hlo_tools.interpreter.rules import Value, flatten, unflatten
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.verifier import verify

_LARGEST_CONSTANT = 4096  # elements


class Transformation(NamedTuple):
    """One kind of edit. A site is a place in a case where it could be made; it names instructions by their names."""

    sites: Callable[[Case], Sequence[Any]]
    edit: Callable[[CaseEditor, Sequence[Any]], None]
    in_groups: bool = True  # whether several sites can be edited at once


class CaseEditor:
    """An edit may leave dead code and tuples that are only taken apart, or raise HloError where it cannot be made."""

    def __init__(self, case: Case, seconds: float) -> None:
        self.case = case
        self.module = case.module.clone()
        self.named = {instr.name: instr for instr in self.module.instructions()}
        leaves = iter(case.arguments)
        self.arguments = {x: unflatten(x.shape, leaves) for x in self.module.entry.parameters}
        self._seconds = seconds

    @property
    def entry(self) -> Computation:
        return self.module.entry

    def values(self, wanted: Iterable[Instruction], execution: int = 1) -> dict[Instruction, Value]:
        """The values that instructions had before any edit, as far as the interpreter can tell."""
        names = {instr.name for instr in wanted}
        originals = [instr for instr in self.case.module.instructions() if instr.name in names]
        try:
            found = self.case.values(originals, execution, self._seconds)
        except HloError:
            return {}
        return {self.named[instr.name]: value for instr, value in found.items()}

    def on_first_device(self, value: Value) -> Value:
        """A value without its device axis, if it has one."""
        if value is None or not self.case.devices.are_several:
            return value
        return tuple(map(self.on_first_device, value)) if isinstance(value, tuple) else value[0, ...]

    def constant(self, b: Builder, shape: Shape, value: Value) -> Instruction:
        """A value written into the module, so the same on all devices. An array that is large, or None, is zeros."""

        def array(leaf: ArrayShape, values: Value) -> Instruction:
            if values is None or leaf.size > _LARGEST_CONSTANT:
                return b.zeros(leaf)
            return b.emit(ops.Constant(Literal.from_array(values)), shape=leaf)

        return _assemble(b, shape, self.on_first_device(value), array)

    def argument(self, shape: Shape, value: Value, name: str) -> Instruction:
        """A value that comes from new parameters of the entry, one for each array. None asks for fake values."""

        def parameter(leaf: ArrayShape, array: Value) -> Instruction:
            instr = Builder(self.entry).emit(ops.Parameter(len(self.arguments)), shape=leaf, name=name)
            self.arguments[instr] = array
            return instr

        return _assemble(Builder(self.entry), shape, value, parameter)

    def outputs(self, roots: Iterable[Instruction] | None = None) -> list[Instruction]:
        """An instruction for each array in the entry's result, or in other values of the entry."""
        work, found = list([self.entry.root] if roots is None else roots)[::-1], []
        while work:
            if isinstance((instr := work.pop()).shape, TupleShape):
                work += reversed(elements(instr))
            elif isinstance(instr.shape, ArrayShape):
                found.append(instr)
        return found

    def set_outputs(self, outputs: Sequence[Instruction]) -> None:
        self.entry.root = outputs[0] if len(outputs) == 1 else tuple_of(Builder(self.entry), outputs)

    def finish(self) -> Case:
        """Raises HloError if the edits have made the module invalid."""
        module = self.module
        module.listed = []
        for computation in module.computations():
            self._cancel_new_tuples(computation)
            computation.remove_dead(*computation)
        for parameter in self.entry.parameters:
            if not parameter.users and parameter is not self.entry.root:
                self.entry.remove(parameter)
        renumber_parameters(self.entry)
        if self.entry.signature != self.case.module.entry.signature:
            extras = tuple(extra for extra in module.extras if not extra[0].startswith("allow_spmd_sharding"))
            module = dataclasses.replace(
                module, entry_layout=None, aliases=(), donors=(), extras=extras, partitioning=None
            )
        module.name_uniquely()
        drop_unused_frames(module)
        verify(module)
        parameters = self.entry.parameters
        values = [self.arguments[x] for x in parameters]
        if any(value is None for value in values):
            leaves = iter(Devices(module, self.case.grid).fake_arguments(FakeData(module)))
            fakes = [unflatten(x.shape, leaves) for x in parameters]
            values = [fake if value is None else value for value, fake in zip(values, fakes, strict=True)]
        return self.case.with_module(module, flatten(tuple(values)))

    def _cancel_new_tuples(self, computation: Computation) -> None:
        """Those that the case had are left to a transformation of their own, since the fault may need them."""
        for instr in computation.post_order():
            match instr:
                case Instruction(ops.GetTupleElement(index), [Instruction(ops.Tuple(), parts) as whole]):
                    if instr.parent and any(self.named.get(x.name) is not x for x in (instr, whole)):
                        computation.replace_uses(instr, parts[index])


def builder_at(instr: Instruction) -> Builder:
    assert instr.parent is not None, instr
    return Builder(instr.parent, instr)


def elements(whole: Instruction) -> list[Instruction]:
    """An instruction for each element of a tuple."""
    assert isinstance(whole.shape, TupleShape)
    if isinstance(whole.op, ops.Tuple):
        return list(whole.operands)
    b, shapes = builder_at(whole), whole.shape.elements
    return [b.emit(ops.GetTupleElement(index), whole, shape=shape) for index, shape in enumerate(shapes)]


def tuple_of(b: Builder, parts: Sequence[Instruction]) -> Instruction:
    """A new tuple, unless the parts are just the elements of an old one."""
    shape = TupleShape(part.shape for part in parts)
    if parts and all(part.op == ops.GetTupleElement(index) for index, part in enumerate(parts)):
        whole = parts[0].operands[0]
        if whole.shape is shape and all(part.operands[0] is whole for part in parts):
            return whole
    return b.emit(ops.Tuple(), *parts, shape=shape)


def renumber_parameters(computation: Computation) -> None:
    for number, parameter in enumerate(computation.parameters):
        computation.update(parameter, op=ops.Parameter(number))


def _assemble(b: Builder, shape: Shape, value: Value, array: Callable[[ArrayShape, Value], Instruction]) -> Instruction:
    if isinstance(shape, TupleShape):
        parts = zip(shape.elements, [None] * len(shape.elements) if value is None else value, strict=True)
        return tuple_of(b, [_assemble(b, element, part, array) for element, part in parts])
    return array(shape, value) if isinstance(shape, ArrayShape) else b.emit(ops.AfterAll())
