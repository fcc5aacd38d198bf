"""From a function to a computation: its parameters, and what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.annotations import annotate
from hlo_tools.formats.stablehlo.attributes import Attributes, struct
from hlo_tools.formats.stablehlo.locations import read_location
from hlo_tools.formats.stablehlo.shardings import sharding_of
from hlo_tools.formats.stablehlo.site import Body, ModuleContext, Site, blaming, identifier
from hlo_tools.formats.stablehlo.size_arithmetic import size_constant
from hlo_tools.formats.stablehlo.syntax import Argument, FunctionType, Operation
from hlo_tools.formats.stablehlo.types import read_type
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import Shape, TupleShape, compatible


class Function:
    def __init__(self, context: ModuleContext, name: str) -> None:
        self.context, self.name, self.operation = context, name, context.symbol(name, "func.func")
        with blaming(self.operation.token):
            if len(self.operation.regions) != 1:
                raise HloError(f"@{name} has no body")
            type = Attributes(self.operation.attributes).of_kind("function_type", FunctionType, "a function's type")
            self.arguments = self.operation.regions[0].arguments
            self.shapes = [read_type(argument.type).shape for argument in self.arguments]
            self.result_shapes = [read_type(result).shape for result in type.results]
            self.attributes = _attributes_of(self.operation, "arg_attrs", len(self.arguments))
            self.result_attributes = _attributes_of(self.operation, "res_attrs", len(type.results))

    def parameter(self, b: Builder, position: int, shape: Shape) -> Instruction:
        argument = self.arguments[position]
        parameter = b.parameter(shape, argument_name(argument))
        parameter.metadata = self.context.frames.metadata(read_location(argument.location))
        parameter.place = argument.name.place
        with blaming(self.operation.token):
            annotate(self.context, parameter, self.attributes[position])
        return parameter

    def open(self, b: Builder, values: Sequence[Instruction], hidden_results: int = 0) -> Body:
        """Have the body read into the computation of `b`, with these values for the arguments."""
        finish = partial(self._returned, hidden_results)
        body = Body(self.operation.regions[0], b.computation, {}, self.operation.token, finish)
        body.bind(values)
        self.context.bodies.append(body)
        return body

    def _returned(self, hidden: int, b: Builder, results: list[Instruction]) -> Instruction:
        expected, found = TupleShape(self.result_shapes), TupleShape(x.shape for x in results)
        if not compatible(expected, found):
            raise HloError(f"it returns {found}, but the function is declared to give {expected}")
        root = b.one_or_tuple(results[hidden:])
        sharding = sharding_of(self.context, self.result_attributes[hidden:], root.shape)
        if sharding and len(results) - hidden == 1:  # the value may have a sharding of its own
            root = b.emit(ops.Copy(), root)
        root.sharding = sharding or root.sharding
        return root


def argument_name(argument: Argument) -> str:
    return identifier(read_location(argument.location).name or argument.name.text[1:])


def _attributes_of(function: Operation, key: str, count: int) -> list[Attributes]:
    """Those of each argument or of each result."""
    listed = Attributes(function.attributes).items(key) or [{}] * count
    if len(listed) != count:
        raise HloError(f"{key} must have {count} entries, but has {len(listed)}")
    return [struct(key, entry) for entry in listed]


def callee(site: Site, name: str, inputs: tuple[Shape | Literal, ...] | None = None) -> Body:
    """The function as it is declared, or specialised to `inputs`. It has no parameter for one that is a constant."""
    context = site.context
    if (name, inputs) not in context.functions:
        function, b = Function(context, name), Builder(Computation(identifier(name)))
        if inputs is not None and len(inputs) != len(function.shapes):
            raise HloError(f"@{name} takes {len(function.shapes)} arguments, but is given {len(inputs)}")
        values = [
            b.literal(given) if isinstance(given, Literal) else function.parameter(b, position, given)
            for position, given in enumerate(function.shapes if inputs is None else inputs)
        ]
        context.functions[name, inputs] = function.open(b, values)
    site.opened.append(body := context.functions[name, inputs])
    return body


def specialised_callee(site: Site, name: str) -> tuple[Body, list[Instruction]]:
    """The function that a call runs, and the operands that are still to be passed to it."""
    if not site.context.refines:
        return callee(site, name), site.operands
    # Any small constant may be a size, marked so or not: JAX divides sizes by calling @divmod.
    inputs = tuple(size_constant(x) or x.shape.without_layout() for x in site.operands)
    return callee(site, name, inputs), [x for x in site.operands if not size_constant(x)]
