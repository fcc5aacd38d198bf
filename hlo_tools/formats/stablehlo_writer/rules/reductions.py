"""The operations that apply a region to elements."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer.site import Site, Value, writes
from hlo_tools.formats.stablehlo_writer.syntax import (
    array,
    boolean,
    bracketed,
    fields,
    function_type,
    i64,
    if_set,
    matrix,
)
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Computation

_MAY_BE_NAMED = (ops.Add, ops.Multiply, ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor)  # after `applies`


def _is_one_operation(reducer: Computation) -> bool:
    root = reducer.root
    is_plain = isinstance(root.op, _MAY_BE_NAMED) and not (root.frontend_attributes or root.extras)
    return is_plain and list(root.operands) == reducer.parameters and len(reducer) == 3


@writes(ops.Reduce)
def reduce(op: ops.Reduce, site: Site) -> list[Value]:
    operands, count = site.operands, len(site.inputs) // 2
    pairs = ", ".join(f"({x.name} init: {y.name})" for x, y in zip(operands[:count], operands[count:], strict=True))
    across = f"across dimensions = {bracketed(op.dimensions)}"
    if _is_one_operation(op.to_apply):
        return site.custom(f"stablehlo.reduce{pairs} applies stablehlo.{op.to_apply.root.opcode} {across}", operands)
    arguments = site.arguments(op.to_apply)
    declared = (
        f"({x.declaration}, {y.declaration})" for x, y in zip(arguments[:count], arguments[count:], strict=True)
    )
    reducer = f"reducer{' '.join(declared)} {site.region(op.to_apply, arguments)}"
    type = function_type((x.shape for x in operands), site.shapes)
    return site.typed(f"stablehlo.reduce{pairs} {across}", f"{type}\n{site.block.margin}{reducer}")


def _unless_ones(values: list[int]) -> str | None:
    return array(values) if set(values) - {1} else None


def _window(window: Sequence[WindowDim]) -> dict[str, str | None]:
    """A reversed window holds the same elements, so that is left out."""
    padding = [(w.low, w.high) for w in window]
    return {
        "window_dimensions": array(w.size for w in window),
        "window_strides": _unless_ones([w.stride for w in window]),
        "padding": matrix(padding, 2) if any(map(any, padding)) else None,
        "base_dilations": _unless_ones([w.lhs_dilate for w in window]),
        "window_dilations": _unless_ones([w.rhs_dilate for w in window]),
    }


@writes(ops.ReduceWindow)
def reduce_window(op: ops.ReduceWindow, site: Site) -> list[Value]:
    return site.generic("reduce_window", _window(op.window), [site.applied(op.to_apply)])


@writes(ops.SelectAndScatter)
def select_and_scatter(op: ops.SelectAndScatter, site: Site) -> list[Value]:
    if any(w.lhs_dilate != 1 or w.rhs_dilate != 1 for w in op.window):
        raise UnsupportedError("StableHLO's select_and_scatter has no dilations")
    return site.generic("select_and_scatter", _window(op.window), [site.applied(op.select), site.applied(op.scatter)])


@writes(ops.Scatter)
def scatter(op: ops.Scatter, site: Site) -> list[Value]:
    numbers = fields(
        update_window_dims=op.update_window_dims,
        inserted_window_dims=op.inserted_window_dims,
        input_batching_dims=op.input_batching_dims,
        scatter_indices_batching_dims=op.scatter_indices_batching_dims,
        scatter_dims_to_operand_dims=op.scatter_dims_to_operand_dims,
        index_vector_dim=op.index_vector_dim,
    )
    properties = {
        "scatter_dimension_numbers": f"#stablehlo.scatter<{numbers}>",
        "indices_are_sorted": if_set(op.indices_are_sorted),
        "unique_indices": if_set(op.unique_indices),
    }
    return site.generic("scatter", properties, [site.applied(op.to_apply)])


@writes(ops.Map)
def map_elements(op: ops.Map, site: Site) -> list[Value]:
    return site.generic("map", {"dimensions": array(range(site.instr.array.rank))}, [site.applied(op.to_apply)])


@writes(ops.Sort)
def sort(op: ops.Sort, site: Site) -> list[Value]:
    properties = {"dimension": i64(op.dimensions[0]), "is_stable": boolean(op.is_stable)}
    return site.generic("sort", properties, [site.applied(op.to_apply)])
