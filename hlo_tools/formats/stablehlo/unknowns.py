"""Operations and attributes from a newer producer. They are kept, so that views and passes work, and stop a run.

HLO holds each attribute as a string of its MLIR text. One on a known operation is named after that too, as in
`stablehlo.add.rounding`, since the instruction may be only a part of the operation.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from hlo_tools.errors import UnsupportedError, nearest_hint
from hlo_tools.formats.stablehlo.attributes import MAY_BE_NEWER
from hlo_tools.formats.stablehlo.inherent import is_inherent
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.site import RULES, Site, identifier
from hlo_tools.formats.stablehlo.syntax import Dictionary, Elements, Operation
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.strings import quote

_PIECE = re.compile(r'"(?:[^"\\]|\\.)*+"|->|[<({\[\]})>,]')


def unknown_operation(site: Site) -> Instruction:
    operation = site.operation
    nearest = nearest_hint(re.sub(r"^mhlo\.", "stablehlo.", operation.name), RULES)
    if not operation.name.startswith(("stablehlo.", "chlo.", "mhlo.", "sdy.")):
        raise UnsupportedError("this operation is of a dialect that is not read", hint=nearest)
    if operation.regions:  # there is no telling how it runs them, nor what they may capture
        raise UnsupportedError("this operation is not known", hint="; or ".join(filter(None, [MAY_BE_NEWER, nearest])))
    names = filter(is_inherent, operation.attributes)
    kept = tuple(ops.KeptAttribute(identifier(x), quote(_text(operation, x, operation.attributes[x]))) for x in names)
    site.context.has_unknowns = True
    return site.emit(ops.Unknown(identifier(operation.name), None, kept, nearest), *site.operands, shape=site.shape)


def keep_attributes(site: Site, unknown: Sequence[tuple[str, Any]], nearest: str | None) -> None:
    """Put them on the instruction that does the operation's work, once the rule has emitted it."""
    operation = site.operation
    working = [x for x in site.emitted if not isinstance(x.op, ops.GetTupleElement)]
    instr = working[-1] if working else site.emit(ops.Tuple(), *site.operands)
    kept = tuple(
        ops.KeptAttribute(identifier(f"{operation.name}.{name}"), quote(_text(operation, name, value)))
        for name, value in unknown
    )
    site.context.has_unknowns = True
    site.computation.update(instr, op=ops.Unknown(instr.op.opcode, instr.op, kept, nearest))


def _text(operation: Operation, name: str, value: Any) -> str:
    """As it is written in a dictionary. A pretty form's clause has no such text, so it gets the most likely one."""
    for dictionary in reversed(operation.dictionaries):
        for entry in _entries(dictionary):
            key, _, text = entry.partition("=")
            if key.strip().strip('"') == name:
                return text.strip() or "unit"
    return _printed(value)


def _entries(dictionary: Dictionary) -> list[str]:
    text, depth, cuts = dictionary.text[1:-1], 0, [-1]
    for piece in _PIECE.finditer(text):
        depth += (piece[0] in "<({[") - (piece[0] in "]})>")
        if piece[0] == "," and not depth:
            cuts.append(piece.start())
    return [text[start + 1 : end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]


def _printed(value: Any) -> str:
    match value:
        case Token() | Dictionary():
            return value.text
        case Elements(values, type):
            return f"{values.text} : {type.text}"
        case list() | tuple():
            return f"[{', '.join(map(_printed, value))}]"
        case str():
            return '"' + re.sub(r'[\\"\x00-\x1f]', lambda found: f"\\{ord(found[0]):02X}", value) + '"'
    return str(value).lower()
