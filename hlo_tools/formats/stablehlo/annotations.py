"""The attributes that any operation or argument may have."""

from __future__ import annotations

from collections.abc import Mapping

from hlo_tools.formats.stablehlo.attributes import Attributes
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.meshes import read_shardings
from hlo_tools.formats.stablehlo.shardings import sharding_of
from hlo_tools.formats.stablehlo.site import ModuleContext, identifier
from hlo_tools.ir.entries import frontend_text
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sharding_annotations import set_priorities

_ANNOTATIONS = frozenset({"mhlo.sharding", "mhlo.frontend_attributes", "sdy.sharding", "sdy.sharding_rule"})


def annotate(
    context: ModuleContext, instr: Instruction, attributes: Attributes, manual_axes: frozenset[str] = frozenset()
) -> None:
    if _ANNOTATIONS.isdisjoint(attributes.values):
        return
    instr.sharding = sharding_of(context, [attributes], instr.shape, manual_axes) or instr.sharding
    entries = dict(attributes.struct("mhlo.frontend_attributes").values)
    if isinstance(rule := attributes.values.get("sdy.sharding_rule"), Token):
        entries["xla.sdy.sharding_rule"] = rule.text
    instr.frontend_attributes = ",".join(filter(None, [instr.frontend_attributes, frontend_attributes_of(entries)]))
    if "sdy.sharding" in attributes:
        set_priorities(instr, [x.priorities for x in read_shardings(context.mesh, attributes.raw("sdy.sharding"))])


def frontend_attributes_of(entries: Mapping[str, object]) -> str:
    contents = {key: str(value).lower() if isinstance(value, bool) else value for key, value in entries.items()}
    texts = sorted((identifier(key), str(value)) for key, value in contents.items() if isinstance(value, str | int))
    return frontend_text(texts)
