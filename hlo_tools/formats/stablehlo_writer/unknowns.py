"""Writing back the unknown operations and attributes that were read from MLIR: see `formats.stablehlo.unknowns`."""

from __future__ import annotations

import re

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer.site import RULES, Site, Value, names
from hlo_tools.formats.stablehlo_writer.syntax import dictionary, spaced
from hlo_tools.ir import ops
from hlo_tools.ir.strings import unquote
from hlo_tools.ir.unknowns import NEWER

_NAME = re.compile(r"(?:stablehlo|chlo|mhlo|sdy)\.[\w.\-]+", re.ASCII)
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
_INNERMOST = re.compile(r"<[^<>(){}\[\]]*>|\([^<>(){}\[\]]*\)|\{[^<>(){}\[\]]*\}|\[[^<>(){}\[\]]*\]")


def came_from_mlir(op: ops.Unknown) -> bool:
    marked = [attribute.name for attribute in op.kept] if op.known else [op.name]
    return all(map(_NAME.fullmatch, marked)) and all(_is_one_attribute(attribute.text) for attribute in op.kept)


def _is_one_attribute(quoted: str) -> bool:
    """It may have been edited as HLO text, and must not reach beyond its place in the dictionary."""
    if not _STRING.fullmatch(quoted) or re.search(r'"|//', text := _STRING.sub("s", unquote(quoted)).replace("->", "")):
        return False
    while (shorter := _INNERMOST.sub("b", text)) != text:
        text = shorter
    return bool(re.fullmatch(r"[^<>(){}\[\],]+", text))


def write_unknown(op: ops.Unknown, site: Site) -> list[Value]:
    texts = {attribute.name: unquote(attribute.text) for attribute in op.kept}
    if op.known is None:
        properties = dictionary(texts)
        head = spaced(f'"{op.name}"({names(site.operands)})', properties and f"<{properties}>")
        return site.custom(head, site.operands)
    site.instr, site.kept = site.instr.copy(site.instr.operands), texts
    site.instr.op = op.known
    values = RULES[type(op.known)](op.known, site) if type(op.known) in RULES else []
    for name in site.kept:
        raise UnsupportedError(f"the attribute {name!r} is unknown, and its operation is not written", hint=NEWER)
    return values
