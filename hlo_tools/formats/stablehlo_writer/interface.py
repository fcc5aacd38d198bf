"""The attributes of a module, and of its functions' arguments and results. Tuples are flattened, as XLA does."""

from __future__ import annotations

from hlo_tools.formats.stablehlo_writer.annotations import frontend_attribute, leaf_shardings, sharding_attribute
from hlo_tools.formats.stablehlo_writer.syntax import Attributes, string
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape, ShapeIndex, TupleShape

Leaves = list[dict[str, str]]  # the attributes of each argument, or of each result


def module_attributes(module: Module) -> Attributes:
    return {
        "mhlo.num_partitions": f"{module.num_partitions} : i32",
        "mhlo.num_replicas": f"{module.replica_count} : i32",
    } | frontend_attribute(module.frontend_attributes)


def function_attributes(module: Module, computation: Computation) -> tuple[Leaves, Leaves]:
    arguments = [
        sharding_attribute([sharding]) | frontend_attribute(parameter.frontend_attributes)
        for parameter in computation.parameters
        for sharding in leaf_shardings(parameter)
    ]
    results = [sharding_attribute([sharding]) for sharding in leaf_shardings(computation.root)]
    if computation is module.entry:
        parameters, result = module.entry_layout or computation.signature
        _add_layouts(arguments, TupleShape(parameters))
        _add_layouts(results, result)
        _add_donations(arguments, module)
    return arguments, results


def _add_layouts(attributes: Leaves, shape: Shape) -> None:
    for own, (_, leaf) in zip(attributes, shape.leaves(), strict=True):
        if isinstance(leaf, ArrayShape) and leaf.layout:
            own["mhlo.layout_mode"] = string(str(leaf.layout))


def _add_donations(arguments: Leaves, module: Module) -> None:
    parameters, result = module.entry.signature
    argument_numbers, result_numbers = _leaves_under(TupleShape(parameters)), _leaves_under(result)
    for alias in module.aliases:
        given = argument_numbers.get((alias.parameter, *alias.parameter_index), [])
        for argument, output in zip(given, result_numbers.get(alias.output, []), strict=False):
            arguments[argument]["tf.aliasing_output"] = f"{output} : i32"
    for parameter, index in module.donors:
        for argument in argument_numbers.get((parameter, *index), []):
            arguments[argument]["jax.buffer_donor"] = "true"


def _leaves_under(shape: Shape) -> dict[ShapeIndex, list[int]]:
    """For each part of a shape, the numbers that its leaves have once the shape is flattened."""
    numbers: dict[ShapeIndex, list[int]] = {}
    for number, (index, _) in enumerate(shape.leaves()):
        for length in range(len(index) + 1):
            numbers.setdefault(index[:length], []).append(number)
    return numbers
