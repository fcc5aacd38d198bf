"""Running grammars/hlo.lark, and putting its complaints into plain words."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from hlo_tools.errors import nearest_hint
from hlo_tools.formats import lalr
from hlo_tools.formats.limits import MAX_NESTING, MAX_RANK
from hlo_tools.formats.parse_tables import ParseTable
from hlo_tools.formats.text import lexer
from hlo_tools.formats.text.lexer import TextError, Token
from hlo_tools.ir.attributes import SliceDim
from hlo_tools.ir.shapes import OPAQUE, TOKEN, UNBOUNDED, ArrayShape, BufferShape, Layout, Shape, Signature, TupleShape
from hlo_tools.ir.types import ELEMENT_TYPES
from hlo_tools.sharding.device_order import DeviceOrder, IotaOrder
from hlo_tools.sharding.forms import TileAssignment

# What the rules of the second level read, as errors show it.
_EXAMPLES = {
    "shape": "f32[2,3]{1,0} or (f32[], s32[4])",
    "shapes": "{f32[2,3]{1,0}, s32[]}",
    "signature": "{(f32[2]{0}, s32[])->f32[2]{0}}",
    "integers": "{0,1}",
    "integer_lists": "{{0,1},{2,3}}",
    "words": "{default,highest}",
    "slices": "{[0:4], [1:9:2]}",
    "aliases": "{{0}: (1, {})}",
    "donors": "{(0, {}), (1, {2})}",
    "sharding": "{replicated} or {devices=[2,1]0,1}",
    "iota": "[2,2]<=[4]",
    "mesh_groups": "mesh['a'=2,'b'=2] {'b'}",
}
STARTS = ("module", "body", *_EXAMPLES)
# What was missing, by the last token that fitted.
_EXPECTED_AFTER = {
    "": ("'HloModule' or a computation", "HLO text starts like 'HloModule name' or 'ENTRY main {'"),
    "HEADER": ("a computation", "a computation looks like 'ENTRY main { ... }'; an attribute like ', name=value'"),
    "OPEN": ("an instruction", "an instruction looks like 'y = f32[4] negate(x)'"),
    "CLOSE": ("another computation", "a computation looks like 'name { ... }'"),
    "TARGET": ("a shape or an opcode", "an instruction looks like 'y = f32[4] negate(x)'"),
    "SHAPE": ("an opcode and its operands", "an instruction looks like 'y = f32[4] negate(x)'"),
    "CALL": ("an attribute, an instruction or '}'", "an attribute looks like ', name=value', with no space at the '='"),
}
_EXPECTED_AFTER["PLAIN"] = _EXPECTED_AFTER["CALL"]
_PLAIN_ARRAY = r"[a-z]\w*+\[[\d,]*+\](?:\{[\d,]*+\})?"
_SIZES = r"(?:[0-9]{1,9}(?:,[0-9]{1,9})*+)?"
_PLAIN_INTEGERS = re.compile(rf"\{{{_SIZES}\}}")
_PLAIN_ARRAY_PARTS = re.compile(rf"(\w++)\[({_SIZES})\](?:\{{({_SIZES})\}})?")
_ARRAY_TEXT = re.compile(_PLAIN_ARRAY, re.ASCII)
_FLAT_TUPLE = re.compile(rf"\((?:{_PLAIN_ARRAY}(?:, (?:/\*index=\d++\*/)?(?=[a-z])|(?=\))))*+\)", re.ASCII)
_LAYOUT = re.compile(r"\{((?:\d{1,9}(?:,\d{1,9})*)?)(?::((?:(?:D|T|L|#|\*|E|S|SC|P|M)\(.*\))?))?\}")


class _Lexeme(str):
    """A token of the second level."""

    start: int


class InstructionSyntax(NamedTuple):
    target: Token
    shape: Token | None
    call: Token
    attributes: list[Token]


class ComputationSyntax(NamedTuple):
    opening: Token
    body: list[InstructionSyntax]
    closing: Token
    attributes: list[Token]


class ModuleSyntax(NamedTuple):
    header: tuple[Token, list[Token]] | None
    tables: list[list[Token]]
    computations: list[ComputationSyntax]


def integer(text: str, start: int = 0) -> int:
    if not re.fullmatch(r"-?[0-9]+", text):
        raise TextError(f"expected an integer, but found {text[:40]!r}", start, start + len(text))
    if len(text) > 30 or not -(2**63) <= int(text) < 2**63:
        raise TextError("this integer does not fit in 64 bits", start, start + len(text))
    return int(text)


def _fault(token: _Lexeme, message: str, hint: str | None = None) -> TextError:
    return TextError(message, token.start, token.start + len(token), hint=hint)


def _size(token: _Lexeme) -> int:
    if token.startswith("-"):
        raise _fault(token, f"the size {token} is negative")
    return integer(token, token.start)


class _Actions:
    """What each rule gives."""

    module = staticmethod(ModuleSyntax._make)
    computation = staticmethod(ComputationSyntax._make)
    instruction = staticmethod(InstructionSyntax._make)
    tables = table = computations = body = attributes = staticmethod(list[Any])
    header = sizes = shapes = parameters = integers = integer_lists = words = slices = staticmethod(tuple)
    aliases = alias = donors = donor = iota = numbers = sharding = shard_group = staticmethod(tuple)
    mesh_groups = mesh_axes = mesh_axis = axes = axis = staticmethod(tuple)
    tuple_shape = staticmethod(TupleShape)

    def plain_instruction(self, parts: list[Any]) -> InstructionSyntax:
        head, attributes = parts
        return InstructionSyntax(head, head.shape, head.call, attributes)

    def integer(self, parts: list[_Lexeme]) -> int:
        return integer(parts[0], parts[0].start)

    def slice(self, parts: list[Any]) -> SliceDim:
        return SliceDim(*parts)

    def listed_devices(self, parts: list[Any]) -> DeviceOrder:
        return tuple(parts[0])

    def iota_devices(self, parts: list[Any]) -> DeviceOrder:
        return IotaOrder.of(*parts)

    def tiling(self, parts: list[Any]) -> TileAssignment:
        sizes, devices, last_tile_dims = parts
        return TileAssignment(sizes, devices, last_tile_dims or ())

    def replicated_axis(self, parts: list[Any]) -> tuple[str]:
        return ("replicated",)

    def signature(self, parts: list[Any]) -> Signature:
        return Signature(*parts)

    def static_size(self, parts: list[_Lexeme]) -> tuple[int, bool]:
        return _size(parts[0]), False

    def bounded_size(self, parts: list[_Lexeme]) -> tuple[int, bool]:
        return _size(parts[0]), True

    def unbounded_size(self, parts: list[_Lexeme]) -> tuple[int, bool]:
        return UNBOUNDED, True

    def array_shape(self, parts: list[Any]) -> Shape:
        name, sizes, layout = parts
        if name in ("token", "opaque") and not sizes:
            return TOKEN if name == "token" else OPAQUE
        if name not in ELEMENT_TYPES:
            raise _fault(name, f"'{name}' is not an element type", nearest_hint(name, ELEMENT_TYPES))
        if len(sizes) > MAX_RANK:
            raise _fault(name, f"this shape has {len(sizes)} dimensions, but the limit is {MAX_RANK}")
        dims, dynamic = [size for size, _ in sizes], tuple(dynamic for _, dynamic in sizes)
        return ArrayShape(ELEMENT_TYPES[name], dims, layout and _layout(layout, len(dims)), dynamic)

    def buffer_shape(self, parts: list[Any]) -> Shape:
        if parts[0] != "b" or not isinstance(parts[1], ArrayShape):
            raise _fault(parts[0], "this is not a shape", "a buffer looks like b(f32[4])")
        return BufferShape(parts[1])


def _layout(token: _Lexeme, rank: int) -> Layout:
    if not (found := _LAYOUT.fullmatch(re.sub(rf"\s|{lexer.COMMENT}", "", token))):
        raise _fault(token, "this is not a layout", "a layout looks like {1,0} or {1,0:T(8,128)}")
    order = tuple(map(int, found[1].split(","))) if found[1] else ()
    if len(order) != rank:
        raise _fault(token, f"the layout lists {len(order)} dimensions, but the shape has {rank}")
    return Layout(order, re.sub(r"[ESM]\(0\)|L\(1\)", "", found[2] or ""))  # defaults are not part of a layout


@cache
def _parser() -> lalr.Parser:
    return lalr.Parser("hlo", STARTS, _Actions())


class _PieceLexer:
    """The tokens of a shape or an attribute's value, by the grammar's own terminals."""

    def __init__(self, table: ParseTable) -> None:
        self._patterns = {name: re.escape(text) for text, name in table.marks.items()} | table.patterns
        self._gap = re.compile(f"(?:{'|'.join(table.ignored)})*").match
        self._choices: dict[int, list[tuple[str, re.Pattern[str]]]] = {}  # by the parser's state

    def tokens(self, text: str, parse: lalr.Parse) -> Iterator[tuple[str, _Lexeme]]:
        """Each is the longest that the parser could take next. Of two that are as long, a keyword wins."""
        position = 0
        while (position := self._gap(text, position).end()) < len(text):  # type: ignore[union-attr]
            if (choices := self._choices.get(parse.state)) is None:
                expected = filter(parse.expected.__contains__, self._patterns)
                choices = self._choices[parse.state] = [(name, re.compile(self._patterns[name])) for name in expected]
            best, end = "", position
            for name, pattern in choices:
                if (found := pattern.match(text, position)) and found.end() > end:
                    best, end = name, found.end()
            lexeme = _Lexeme(text[position:end])
            lexeme.start = position
            yield best, lexeme  # if nothing fits, the parser refuses the empty terminal
            position = end


@cache
def _piece_lexer() -> _PieceLexer:
    return _PieceLexer(_parser().table)


def parse_structure(rule: str, text: str, tokens: Iterable[Token]) -> Any:
    """The syntax of a `module` or a `body`, from coarse tokens."""
    feed = lalr.Parse(_parser(), rule).feed
    context = "OPEN" if rule == "body" else ""
    for token in tokens:
        try:
            result = feed(token.type, token)
        except lalr.UnexpectedTerminal:
            expected, hint = _EXPECTED_AFTER.get(context, _EXPECTED_AFTER["HEADER"])
            if token.type == lalr.END:
                start = max(len(text[: token.start].rstrip()) - 1, 0)
                raise TextError(f"expected {expected}, but the text ends", start, hint=hint) from None
            found = text[token.start : token.end][:40].partition("\n")[0]
            raise token.error(f"expected {expected}, but found {found!r}", hint) from None
        if token.type != "ATTRIBUTE":
            context = token.type
    return result


def parse_piece(rule: str, text: str) -> Any:
    """The value of a shape or an attribute. The commonest forms need no parser."""
    if rule == "integers" and _PLAIN_INTEGERS.fullmatch(text):
        return _integers(text[1:-1])
    if rule == "shape" and (shape := _plain_array(text)):
        return shape
    with suppress(TextError):  # the parser gives the same error, with its place
        if rule == "shape" and _FLAT_TUPLE.fullmatch(text):
            return TupleShape(_flat_shapes(text))
        if rule == "signature" and text.startswith("{") and text.endswith("}"):
            parameters, _, result = text[1:-1].partition("->")
            if _FLAT_TUPLE.fullmatch(parameters):
                return Signature(_flat_shapes(parameters), parse_piece("shape", result))
    return _parsed_piece(rule, text)


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(","))) if text else ()


def _plain_array(text: str) -> Shape | None:
    if not (found := _PLAIN_ARRAY_PARTS.fullmatch(text)) or found[1] not in ELEMENT_TYPES:
        return None
    dims, layout = _integers(found[2]), None if found[3] is None else Layout(_integers(found[3]))
    if len(dims) > MAX_RANK or (layout and len(layout.minor_to_major) != len(dims)):
        return None
    return ArrayShape(ELEMENT_TYPES[found[1]], dims, layout)


def _flat_shapes(text: str) -> tuple[Shape, ...]:
    """A loop's state or an entry's parameters repeat a few shapes hundreds of times. Each is parsed once."""
    written = _ARRAY_TEXT.findall(text)
    shapes = {shape: parse_piece("shape", shape) for shape in set(written)}
    return tuple(map(shapes.__getitem__, written))


def _parsed_piece(rule: str, text: str) -> Any:
    if text.count("(") > MAX_NESTING:
        _check_nesting(text, MAX_NESTING + (rule == "signature"))
    parse, hint = lalr.Parse(_parser(), rule), f"expected something like {_EXAMPLES[rule]}"
    for terminal, lexeme in _piece_lexer().tokens(text, parse):
        try:
            parse.feed(terminal, lexeme)
        except lalr.UnexpectedTerminal:
            raise TextError(f"unexpected {text[lexeme.start]!r}", lexeme.start, hint=hint) from None
    try:
        return parse.feed(lalr.END, None)
    except lalr.UnexpectedTerminal:
        raise TextError("this ends too early", len(text) - 1, hint=hint) from None


def _check_nesting(text: str, limit: int) -> None:
    depth = 0
    for found in re.finditer(r"[()]|\{[\d,]*:[^{}]*\}", text):  # a layout's parentheses open no tuple
        depth += (found[0] == "(") - (found[0] == ")")
        if depth > limit:
            raise lexer.too_deep("tuples", found.start())
