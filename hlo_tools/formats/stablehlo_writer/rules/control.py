"""Calls, loops and branches. A region sees the values around it, so a branch needs no operand."""

from __future__ import annotations

import re

from hlo_tools.formats.stablehlo_writer.annotations import frontend_attribute, leaves
from hlo_tools.formats.stablehlo_writer.site import Site, Value, names, types, writes
from hlo_tools.formats.stablehlo_writer.syntax import checked_dictionary, dictionary, spaced, string
from hlo_tools.ir import ops
from hlo_tools.ir.entries import frontend_values
from hlo_tools.ir.shapes import TupleShape
from hlo_tools.ir.types import PRED

_COMPOSITE = ("composite.name", "composite.attributes", "composite.version")
_COMPOSITE_NAME = re.compile(r"[A-Za-z]\w*(\.[\w$]+)+", re.ASCII)  # StableHLO demands a namespace


@writes(ops.Call)
def call(op: ops.Call, site: Site) -> list[Value]:
    parameters, result = op.to_apply.signature
    operands, callee = site.cast(site.operands, leaves(TupleShape(parameters))), site.writer.function(op.to_apply)
    site.shapes = leaves(result.without_layout())
    if op.is_composite and (results := _composite(site, callee, operands)) is not None:
        return results
    return site.custom(f"{'func.' * bool(site.block.depth)}call {callee}({names(operands)})", operands)


def _composite(site: Site, callee: str, operands: list[Value]) -> list[Value] | None:
    """HLO keeps what describes it in frontend attributes."""
    written = site.instr.frontend_attributes
    name, attributes, version = (frontend_values(written).get(key, "") for key in _COMPOSITE)
    if not _COMPOSITE_NAME.fullmatch(name) or not re.fullmatch(r"[0-9]{0,9}", version):
        site.lose("the mark of composites whose name or version StableHLO does not allow")
        return None
    described = {
        "composite_attributes": checked_dictionary("composite.attributes", attributes) if attributes else None,
        "decomposition": callee,
        "version": f"{int(version)} : i32" if int(version or 0) else None,
        "mhlo.frontend_attributes": None,
    } | frontend_attribute(written, leave_out=_COMPOSITE)
    return site.custom(spaced("stablehlo.composite", string(name), names(operands)), operands, described)


@writes(ops.While)
def while_loop(op: ops.While, site: Site) -> list[Value]:
    initial, state, margin = site.cast(site.operands, site.shapes), site.block.arguments(site.instr), site.block.margin
    carried = ", ".join(f"{x.name} = {first.name}" for x, first in zip(state, initial, strict=True))
    attributes = dictionary(site.annotations())
    head = spaced(
        f"stablehlo.while({carried})", f": {types(state)}" if state else "", attributes and f"attributes {attributes}"
    )
    condition, body = site.region(op.condition, state), site.region(op.body, state, site.shapes)
    return site.define(f"{head}\n{margin}cond {condition} do {body}")


@writes(ops.Conditional)
def conditional(op: ops.Conditional, site: Site) -> list[Value]:
    selector, *arguments = site.inputs
    branches = zip(op.branch_computations, arguments, strict=True)
    regions = [site.region(branch, values, site.shapes) for branch, values in branches]
    return site.generic("if" if selector[0].shape.type is PRED else "case", {}, regions, operands=selector)
