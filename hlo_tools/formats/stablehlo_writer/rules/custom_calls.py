"""Custom calls. Their targets see the operands' tuples and layouts, so those are kept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo.ffi_attributes import dictionary_text
from hlo_tools.formats.stablehlo_writer.constants import elements_text
from hlo_tools.formats.stablehlo_writer.site import Site, Value, names, writes
from hlo_tools.formats.stablehlo_writer.syntax import (
    bracketed,
    checked_dictionary,
    if_set,
    string,
    symbol,
    type_text,
)
from hlo_tools.ir import ops
from hlo_tools.ir.ops.control import MARKER_TARGETS
from hlo_tools.ir.shapes import ArrayShape, BufferShape, Shape, TupleShape

_USUAL_API, _TYPED_FFI = 1, 4
_API_VERSIONS = {
    "API_VERSION_UNSPECIFIED": 0,
    "API_VERSION_ORIGINAL": _USUAL_API,
    "API_VERSION_STATUS_RETURNING": 2,
    "API_VERSION_STATUS_RETURNING_UNIFIED": 3,
    "API_VERSION_TYPED_FFI": _TYPED_FFI,
}
# The attributes of a convolution, which XLA's own calls to cuDNN have.
_NOT_IN_STABLEHLO = ("window", "dim_labels", "feature_group_count", "batch_group_count", "padding_type")


@writes(ops.CustomCall)
def custom_call(op: ops.CustomCall, site: Site) -> list[Value]:
    instr, shape = site.instr, site.instr.shape.without_layout()
    for name in _NOT_IN_STABLEHLO:
        if getattr(op, name) != getattr(ops.CustomCall, name):
            raise UnsupportedError(f"a custom call has no {name} there")
    if op.schedule is not None or op.operand_precision:
        site.lose("the schedule and precision of custom calls")
    operands = [_packed(site, x.shape, iter(values)) for x, values in zip(instr.operands, site.inputs, strict=True)]
    head = f"stablehlo.custom_call {symbol(op.custom_call_target)}({names(operands)})"
    attributes = (
        _config(op, instr.backend_config)
        | _layouts(op, site)
        | {
            "called_computations": bracketed(map(site.writer.function, op.callees)) if op.callees else None,
            "has_side_effect": if_set(op.custom_call_has_side_effect),
            "mhlo.literal": _literal(op),
            "output_operand_aliases": _aliases(op, site),
        }
    )
    if not isinstance(shape, TupleShape) or (_is_flat(shape.elements) and len(shape.elements) != 1):
        return site.custom(head, operands, attributes)
    whole = site.step(
        head, operands, shape, site.annotations() | attributes
    )  # several results would mean another shape
    return list(_unpacked(site, whole))


def _is_flat(shapes: Sequence[Shape]) -> bool:
    return not any(isinstance(shape, TupleShape) for shape in shapes)


def _packed(site: Site, shape: Shape, values: Iterator[Value]) -> Value:
    if not isinstance(shape, TupleShape):
        return next(values)
    parts = [_packed(site, element, values) for element in shape.elements]
    whole = TupleShape(part.shape for part in parts)
    return site.define("stablehlo.tuple", names(parts), ":", type_text(whole), shapes=[whole])[0]


def _unpacked(site: Site, value: Value) -> Iterator[Value]:
    if not isinstance(value.shape, TupleShape):
        yield value
        return
    for n, element in enumerate(value.shape.elements):
        yield from _unpacked(site, site.step(f"stablehlo.get_tuple_element {value.name}[{n}]", [value], element))


def _config(op: ops.CustomCall, config: str) -> dict[str, str | None]:
    """A typed FFI call has a dictionary of attributes. Any other has an opaque string."""
    if (version := _API_VERSIONS.get(op.api_version or "API_VERSION_ORIGINAL")) is None:
        raise UnsupportedError(f"api_version={op.api_version} is unknown")
    if version == _TYPED_FFI and config:
        text = checked_dictionary("its backend_config", dictionary_text(config))
    else:
        text = config and string(config)
    return {"api_version": None if version == _USUAL_API else f"{version} : i32", "backend_config": text or None}


def _layouts(op: ops.CustomCall, site: Site) -> dict[str, str | None]:
    """Without constraints, the target of a compiled module relies on the layouts that its operands have been given."""
    shape, operands = site.instr.shape, op.operand_layout_constraints
    if operands is None:
        operands = tuple(x.shape for x in site.instr.operands)
        if _is_row_major(*operands, shape) or op.custom_call_target in MARKER_TARGETS:
            return {}
    results = shape.elements if isinstance(shape, TupleShape) else (shape,)
    if _is_flat([*operands, *results]):
        return {
            "operand_layouts": bracketed(map(_layout, operands)),
            "result_layouts": bracketed(map(_layout, results)),
        }
    if op.operand_layout_constraints is not None and not _is_row_major(*operands, shape):
        raise UnsupportedError("a custom call has no layouts inside tuples there")
    return {}


def _is_row_major(*shapes: Shape) -> bool:
    return all(x.minor_to_major == x.without_layout().minor_to_major for x in TupleShape(shapes).arrays())


def _layout(shape: Shape) -> str:
    array = shape.array if isinstance(shape, BufferShape) else shape
    order = array.minor_to_major if isinstance(array, ArrayShape) else ()
    return f"dense<{bracketed(order) if order else ''}> : tensor<{len(order)}xindex>"


def _literal(op: ops.CustomCall) -> str | None:
    if op.literal is not None and not isinstance(op.literal.shape, ArrayShape):
        raise UnsupportedError("the literal of a custom call must be an array there")
    return None if op.literal is None else elements_text(op.literal)


def _aliases(op: ops.CustomCall, site: Site) -> str | None:
    """Pin and Unpin go between an array and a buffer, and StableHLO implies their aliases."""
    instr = site.instr
    listed = [
        f"#stablehlo.output_operand_alias<output_tuple_indices = {bracketed(output)}, operand_index = {operand}, "
        f"operand_tuple_indices = {bracketed(inside)}>"
        for output, operand, inside in op.output_to_operand_aliasing
        if type(instr.shape.at(output)) is type(instr.operands[operand].shape.at(inside))
    ]
    return bracketed(listed) if listed else None
