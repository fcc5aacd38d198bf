"""Custom calls."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from hlo_tools.errors import HloError
from hlo_tools.formats.selection import SizesNeeded
from hlo_tools.formats.stablehlo.attributes import MAY_BE_NEWER, Attributes, integers, struct
from hlo_tools.formats.stablehlo.constants import read_elements
from hlo_tools.formats.stablehlo.rules.dynamic import UnknownSizes, sized
from hlo_tools.formats.stablehlo.rules.stand_ins import callees, stand_in
from hlo_tools.formats.stablehlo.site import Site, reads
from hlo_tools.formats.stablehlo.syntax import Dictionary, Elements
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import OperandAlias, Verbatim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape, Layout, Shape, TupleShape

_KEEP_SHAPE = ("Sharding", "LayoutConstraint", "annotate_device_placement")
_SCHEDULES = {when: Verbatim(f"SCHEDULE_{when}") for when in ("EARLIEST", "LATEST")}
_MAX_LITERAL_BYTES = 2**31  # one value may stand for any number of elements
_TYPED_FFI = 4
_API_VERSIONS = {
    0: "API_VERSION_UNSPECIFIED",
    2: "API_VERSION_STATUS_RETURNING",
    3: "API_VERSION_STATUS_RETURNING_UNIFIED",
    _TYPED_FFI: "API_VERSION_TYPED_FFI",
}


@reads("custom_call")
def custom_call(site: Site) -> Instruction | list[Instruction]:
    target = site.attributes.string("call_target_name")
    with suppress(SizesNeeded, UnknownSizes):  # where a size is not known, HLO can still hold the call as it is
        if "indices_of_shape_operands" in site.attributes:
            _take_result_sizes(site)
        if rule := stand_in(site, target):
            return rule(site)
    if target in _KEEP_SHAPE:
        site.take_sizes(*(x.shape for x in site.operands))
    return _plain_call(site, target)


def _plain_call(site: Site, target: str) -> Instruction:
    attributes = site.attributes
    config = attributes.values.get("mhlo.backend_config", attributes.raw("backend_config", ""))
    typed = isinstance(config, Dictionary)
    if (number := _TYPED_FFI if typed else attributes.integer("api_version", 1)) not in range(_TYPED_FFI + 1):
        raise HloError(f"api_version must be from 0 to {_TYPED_FFI}, not {number}", hint=MAY_BE_NEWER)
    version = _API_VERSIONS.get(number)
    constraints = None
    if "operand_layouts" in attributes:
        constraints = _laid_out(attributes, "operand_layouts", [x.shape for x in site.operands])
    op = ops.CustomCall(
        target,
        operand_layout_constraints=constraints,
        custom_call_has_side_effect=attributes.flag("has_side_effect"),
        literal=_literal(attributes) if "mhlo.literal" in attributes else None,
        output_to_operand_aliasing=tuple(map(_alias, attributes.items("output_operand_aliases"))),
        api_version=Verbatim(version) if version else None,
        called_computations=callees(site),
        schedule=_SCHEDULES.get(attributes.string("custom_call_schedule", "NONE")),
    )
    shape = site.shape
    if "result_layouts" in attributes and isinstance(shape, TupleShape):
        shape = TupleShape(_laid_out(attributes, "result_layouts", list(shape.elements)))
    elif "result_layouts" in attributes:
        (shape,) = _laid_out(attributes, "result_layouts", [shape])
    instr = site.emit(op, *site.operands, shape=shape)
    instr.backend_config = config.text if typed else attributes.string("backend_config", "")
    return instr


def _literal(attributes: Attributes) -> Literal:
    literal, shape = read_elements(attributes.of_kind("mhlo.literal", Elements, "like dense<1.0> : tensor<f32>"))
    if literal.shape is shape:
        return literal
    if shape.nbytes > _MAX_LITERAL_BYTES:
        raise HloError(f"mhlo.literal is {shape}, which takes more than 2 GiB")
    return Literal(shape, literal.tobytes() * shape.size)


def _take_result_sizes(site: Site) -> None:
    """With symbolic sizes, JAX passes the shape of each result as a further operand, which the target never sees."""
    positions, results = site.attributes.integers("indices_of_shape_operands"), site.shape.arrays()
    if len(positions) != len(results) or not set(positions) <= set(range(len(site.operands))):
        raise HloError("indices_of_shape_operands must name an operand for each result")
    sizes = iter([site.operands[n] for n in positions])
    site.shapes = [shape.map_arrays(lambda array: sized(site, array, next(sizes))) for shape in site.shapes]
    site.operands = [x for n, x in enumerate(site.operands) if n not in positions]
    if layouts := site.attributes.items("operand_layouts"):
        kept = [layout for n, layout in enumerate(layouts) if n not in positions]
        site.attributes = Attributes({**site.attributes.values, "operand_layouts": kept})


def _laid_out(attributes: Attributes, name: str, shapes: list[Shape]) -> tuple[Shape, ...]:
    orders = [integers(name, layout) for layout in attributes.items(name)]
    if len(orders) != len(shapes):
        raise HloError(f"{name} must list {len(shapes)} layouts, but lists {len(orders)}")
    for n, (shape, order) in enumerate(zip(shapes, orders, strict=True)):
        if isinstance(shape, ArrayShape):
            if sorted(order) != list(range(shape.rank)):
                raise HloError(f"{list(order)} in {name} is no layout of {shape}")
            shapes[n] = ArrayShape(shape.type, shape.dims, Layout(order), shape.dynamic)
    return tuple(shapes)


def _alias(value: Any) -> OperandAlias:
    alias = struct("output_operand_aliases", value)
    output, inside = (alias.integers(f"{whose}_tuple_indices", ()) for whose in ("output", "operand"))
    return OperandAlias(output, alias.integer("operand_index"), inside)
