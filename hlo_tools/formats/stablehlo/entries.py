"""The entry: which function it is, which of its arguments the user passes, and what sizes those have."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.formats.selection import Selection, SizesNeeded, SymbolicArray, SymbolicSignature
from hlo_tools.formats.stablehlo.attributes import Attributes
from hlo_tools.formats.stablehlo.dimensions import size_of, specified_shapes, variables_of
from hlo_tools.formats.stablehlo.exported import AbstractValue, Export
from hlo_tools.formats.stablehlo.functions import Function, argument_name
from hlo_tools.formats.stablehlo.refinement import is_symbolic, refined
from hlo_tools.formats.stablehlo.site import ModuleContext, identifier
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module, ParameterAlias
from hlo_tools.ir.shapes import TOKEN, UNBOUNDED, ArrayShape, Layout, Shape, Signature, TupleShape, commas

_LISTED_FUNCTIONS = 20


def entry_name(context: ModuleContext, wanted: str | None) -> str:
    functions = {name: found for name, found in context.symbols.items() if found.name == "func.func" and found.regions}
    public = [name for name, found in functions.items() if found.attributes.get("sym_visibility") != "private"]
    if (wanted or "main") in functions:
        return wanted or "main"
    if not functions:
        raise HloError("there is no function with a body", hint="write func.func @main(...) {...}")
    choices = public or list(functions)
    if wanted is None and len(choices) == 1:
        return choices[0]
    listed = ", ".join(f"@{name}" for name in choices[:_LISTED_FUNCTIONS]) + ", ..." * (
        len(choices) > _LISTED_FUNCTIONS
    )
    hint = (wanted and nearest_hint(wanted, functions)) or f"choose one, as in --entry={choices[0]}"
    raise HloError(f"there is no function @{wanted or 'main'}; the module has {listed}", hint=hint)


class _Parameter(NamedTuple):
    name: str
    shape: Shape
    position: int | None  # among the function's arguments; None for one that JAX dropped, as it is unused


class Entry:
    def __init__(self, function: Function, selection: Selection, export: Export | None) -> None:
        self._function, self._export = function, export
        self._tokens = export.tokens if export else 0
        dimensions = dict(selection.dimensions)
        self._fixed = self._fixed_arguments(dimensions)
        passed = [n for n in range(len(function.arguments)) if n not in self._fixed]
        self._parameters = [_Parameter(argument_name(function.arguments[n]), function.shapes[n], n) for n in passed]
        if export:
            self._parameters = _with_dropped(self._parameters, export)
        self._arrays = [(x.name, array) for x in self._parameters for array in x.shape.arrays()]
        self._sizes = self._sizes_in_export() or self._sizes_in_assertions()
        self._variables = list(dict.fromkeys(x for sizes in self._sizes for size in sizes for x in variables_of(size)))
        self._dims = self._chosen_dims(dimensions, selection) if self._variables else None

    def open(self, module_name: str) -> Computation:
        """The computation, whose body waits to be read."""
        function, b = self._function, Builder(Computation(identifier(self._function.name)))
        function.context.has_sizes = self._dims is not None
        if self._variables and self._dims is None:
            function.context.sizes_needed = SizesNeeded(self._signature(module_name))
        values, dims = dict[int, Instruction](), iter(self._dims or ())
        for name, shape, position in self._parameters:
            if self._dims:
                shape = shape.map_arrays(lambda array: refined(array, array.with_dims(next(dims))))
            if position is None:
                b.parameter(shape, name)
            else:
                values[position] = function.parameter(b, position, shape)
        values.update((n, _constant(b, function.shapes[n], value)) for n, value in self._fixed.items())
        return function.open(b, [values[n] for n in sorted(values)], self._tokens).computation

    def _fixed_arguments(self, dimensions: dict[str, int]) -> dict[int, int]:
        """The value of each argument that the user does not pass. The names that it uses up leave `dimensions`."""
        fixed = {}
        if export := self._export:
            several = len(export.platforms) > 1
            if len(self._function.arguments) != several + export.tokens + len(export.kept):
                raise HloError("its arguments are not those that jax.export recorded")
            fixed = dict.fromkeys(range(several + export.tokens), 0)
            if several and "cpu" in export.platforms:
                fixed[0] = export.platforms.index("cpu")
        for position, attributes in enumerate(self._function.attributes):
            if (name := attributes.string("jax.global_constant", "")) in dimensions:
                fixed[position] = dimensions.pop(name)
        return fixed

    def _sizes_in_export(self) -> list[list[str]] | None:
        """The dimension expressions of each array among the parameters."""
        sizes = [value.sizes for value in self._export.arguments] if self._export else []
        return sizes if list(map(len, sizes)) == [array.rank for _, array in self._arrays] else None

    def _sizes_in_assertions(self) -> list[list[str]]:
        """As text, JAX keeps them only in its messages. Failing that, a size is named after its place: `arg0.1`."""
        ranks = [array.rank for _, array in self._arrays if is_symbolic(array)]
        messages = (x.attributes.get("error_message") for x in self._function.operation.regions[0].body)
        quoted = (specified_shapes(message) for message in messages if isinstance(message, str))
        specified = iter(next((shapes for shapes in quoted if list(map(len, shapes)) == ranks), []))
        sizes = []
        for name, shape, _ in self._parameters:
            for index, array in shape.leaves():
                if isinstance(array, ArrayShape):
                    stem = ".".join([name.replace("-", "_"), *map(str, index)])
                    own = [f"{stem}.{d}" if size == UNBOUNDED else str(size) for d, size in enumerate(array.dims)]
                    sizes.append(next(specified, own) if is_symbolic(array) else own)
        return sizes

    def _chosen_dims(self, dimensions: dict[str, int], selection: Selection) -> Sequence[tuple[int, ...]] | None:
        """The sizes of each array among the parameters, if the user has given them."""
        if unknown := [name for name in dimensions if name not in self._variables]:
            problem = f"it has no dimension {unknown[0]}, only {', '.join(self._variables)}"
            raise HloError(problem, hint=nearest_hint(unknown[0], self._variables))
        if missing := dimensions and [name for name in self._variables if name not in dimensions]:
            raise HloError(f"--dimensions gives no size for {', '.join(missing)}")
        if dimensions:
            return [tuple(size_of(size, dimensions) for size in sizes) for sizes in self._sizes]
        found = selection.argument_sizes([name for name, _ in self._arrays]) if selection.argument_sizes else None
        if found is not None and len(found) != len(self._arrays):
            raise HloError(f"it takes {len(self._arrays)} array(s), but the inputs hold {len(found)}")
        for (name, array), sizes, dims in zip(self._arrays, self._sizes, found or (), strict=False):
            if len(dims) != array.rank:
                raise HloError(f"{name} is {_text(array, sizes)}, but its input has the sizes [{commas(dims)}]")
        return found

    def _signature(self, name: str) -> SymbolicSignature:
        parameters = [
            SymbolicArray(name, _text(array, sizes))
            for (name, array), sizes in zip(self._arrays, self._sizes, strict=True)
        ]
        arrays = TupleShape(self._function.result_shapes[self._tokens :]).arrays()
        recorded = itertools.chain(
            (x.sizes for x in self._export.results) if self._export else (), itertools.repeat([])
        )
        results = [SymbolicArray(str(n), _text(array, next(recorded))) for n, array in enumerate(arrays)]
        return SymbolicSignature(name, parameters, results, self._variables)

    def read_interface(self, module: Module) -> None:
        """Donation, memory kinds and layouts, which only the entry has."""
        parameters, result = module.entry.signature
        arguments, results = list(self._parameter_attributes()), self._function.result_attributes[self._tokens :]
        aliases = []
        for number, attributes in enumerate(arguments):
            if "tf.aliasing_output" in attributes:
                output = attributes.integer("tf.aliasing_output") - self._tokens
                aliases.append(ParameterAlias((output,) * (len(results) != 1), number))
            elif attributes.flag("jax.buffer_donor"):
                module.donors += ((number, ()),)
        module.aliases = tuple(sorted(aliases))
        kinds = tuple(attributes.string("mhlo.memory_kind", "") for attributes in (*arguments, *results))
        module.memory_kinds = kinds if any(kinds) else ()
        if len(results) != 1 and isinstance(result, TupleShape):
            result = TupleShape(map(_laid_out, result.elements, results))
        else:
            result = _laid_out(result, results[0])
        module.entry_layout = Signature(tuple(map(_laid_out, parameters, arguments)), result)

    def _parameter_attributes(self) -> Iterator[Attributes]:
        for parameter in self._parameters:
            yield Attributes({}) if parameter.position is None else self._function.attributes[parameter.position]


def _with_dropped(parameters: list[_Parameter], export: Export) -> list[_Parameter]:
    kept = dict(zip(export.kept, parameters, strict=True))
    if len(kept) != len(parameters) or max(kept, default=-1) >= len(export.arguments):
        raise HloError("its arguments are not those that jax.export recorded")
    return [kept.get(n) or _Parameter(f"unused{n}", _shape(value), None) for n, value in enumerate(export.arguments)]


def _shape(value: AbstractValue) -> ArrayShape:
    if value.type is None:
        raise HloError("an unused argument has an unknown element type", hint="the file may be newer than hlo_tools")
    dims = [UNBOUNDED if variables_of(size) else size_of(size, {}) for size in value.sizes]
    return ArrayShape(value.type, dims, None, tuple(size == UNBOUNDED for size in dims))


def _constant(b: Builder, shape: Shape, value: int) -> Instruction:
    """Older exports have an empty array for a token."""
    if shape is TOKEN:
        return b.emit(ops.AfterAll(), shape=TOKEN)
    if not isinstance(shape, ArrayShape) or shape.type.is_inexact or value > shape.type.limits[1]:
        raise HloError(f"an argument of the type {shape} cannot be {value}")
    return b.full(shape, value)


def _text(array: ArrayShape, sizes: list[str]) -> str:
    return f"{array.type}[{commas(sizes)}]" if len(sizes) == array.rank and is_symbolic(array) else str(array)


def _laid_out(shape: Shape, attributes: Attributes) -> Shape:
    found = re.match(r"\{(\d{1,2}(?:,\d{1,2})*)(?::(.*))?\}", attributes.string("mhlo.layout_mode", "default"))
    if not found or not isinstance(shape, ArrayShape):
        return shape.without_layout()
    order = tuple(map(int, found[1].split(",")))
    if sorted(order) != list(range(shape.rank)):
        raise HloError(f"the layout {found[0]} does not suit {shape}")
    return ArrayShape(shape.type, shape.dims, Layout(order, found[2] or ""), shape.dynamic)
