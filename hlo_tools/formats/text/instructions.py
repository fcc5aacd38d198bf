"""Building computations from their syntax: names are looked up, and attributes become ops."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from hlo_tools.errors import Place, nearest_hint
from hlo_tools.formats.text import lexer, spellings
from hlo_tools.formats.text.annotations import ANNOTATIONS, EXTRAS
from hlo_tools.formats.text.attributes import READERS
from hlo_tools.formats.text.context import Context
from hlo_tools.formats.text.grammar import InstructionSyntax, integer, parse_piece, parse_structure
from hlo_tools.formats.text.lexer import TextError, Token
from hlo_tools.formats.text.literals import read_literal
from hlo_tools.ir import ops
from hlo_tools.ir.general_attributes import INSTRUCTION_ATTRIBUTES
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import OPCODES, Op, fields_of
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape, compatible

_COMMENT = lexer.pattern(lexer.COMMENT)
_NAME = lexer.pattern(rf"%?({lexer.NAME})((?:#\d{{1,9}})*+){lexer.SPACE}")
_GENERAL = frozenset(INSTRUCTION_ATTRIBUTES)
_read_shape = partial(parse_piece, "shape")


class BodyReader:
    """Builds one computation. If it is `open_ended`, an undefined operand that has a shape becomes a parameter."""

    def __init__(self, context: Context, name: str, *, open_ended: bool = False) -> None:
        self.context, self.text, self.open_ended = context, context.source.text, open_ended
        self.computation = Computation(name)
        self.defined: dict[str, Instruction] = {}
        self.laid_out_constants: list[Instruction] = []

    def read(self, body: list[InstructionSyntax]) -> Computation:
        root = None
        for target, shape, call, attributes in body:
            written = self.context.read(_read_shape, shape.value, shape.start) if shape else None
            instr = self._instruction(target.name, written, call, attributes, target.start)
            if self.defined.setdefault(instr.name, instr) is not instr:
                raise target.error(f"%{instr.name} is already defined in this computation")
            if target.value:
                if root:
                    raise target.error(f"the computation already has a ROOT, %{root.name}")
                root = instr
        self.computation.root = root or instr
        for constant in self.laid_out_constants:
            spellings.unpack_constant(constant)
        self.context.computations.append(self.computation)
        return self.computation

    def _instruction(
        self, name: str, shape: Shape | None, call: Token, attributes: list[Token], start: int
    ) -> Instruction:
        own = attributes and [attribute for attribute in attributes if attribute.name not in _GENERAL]
        if len(attributes) > 1 and len({attribute.name for attribute in attributes}) < len(attributes):
            first = {attribute.name: attribute for attribute in reversed(attributes)}
            again = next(attribute for attribute in attributes if first[attribute.name] is not attribute)
            raise again.error(f"{again.name} is given twice")
        place = Place(self.context.source, start, call.end)
        operands: tuple[Instruction, ...] = ()
        if call.name in ("parameter", "constant"):
            op = self._leaf(shape, call)
            if own and call.name == "constant":
                op = self._unknown(call, op, own)
        else:
            operands = self._operands(call.value, call.value_start)
            op = self._op(call, own) if call.name in OPCODES else self._respelled(call, own, shape, operands, place)
            if isinstance(op, ops.Compare) and op.order and operands and isinstance(operands[0].shape, ArrayShape):
                op = op.for_type(operands[0].shape.type)
        if shape is None:
            op, shape = spellings.shapeless(op, operands, call)
            self.context.check_inferred(shape, call)
        elif isinstance(op, ops.RecvDone):
            shape = spellings.received_shape(shape, operands)
        instr = Instruction(op, operands, shape, name)
        instr.place = place
        self.computation.add(instr)
        if len(own) < len(attributes):
            self._annotate(instr, attributes)
            if call.name != op.opcode and isinstance(op, ops.AsyncStart):
                spellings.annotate_wrapped(instr)
        if own and call.name == "parameter":
            instr.extras += tuple((attribute.name, attribute.value) for attribute in own)
            self.context.has_unknowns = True
        elif call.name == "constant" and shape is not shape.without_layout():
            self.laid_out_constants.append(instr)
        return instr

    def _leaf(self, shape: Shape | None, call: Token) -> Op:
        """A parameter or a constant, whose parentheses hold a value instead of operands."""
        if shape is None:
            raise call.error(f"a {call.name} needs its shape written before the opcode")
        if call.name == "parameter":
            op: Op = self.context.read(_parameter, call.value, call.value_start)
            return op
        key = (shape, call.value)
        if key not in self.context.ops:
            try:
                self.context.ops[key] = ops.Constant(read_literal(call.value, shape))
            except TextError as error:
                raise error.shifted(call.value_start) from None
        return self.context.ops[key]

    def _op(self, call: Token, attributes: list[Token]) -> Op:
        key = (call.name, *[(x.name, x.value) for x in attributes]) if attributes else (call.name,)
        op = self.context.ops.get(key)
        if op is None:
            op = self.context.ops[key] = self._new_op(OPCODES[call.name], call, attributes)
        return op

    def _new_op(self, op_class: type[Op], call: Token, attributes: list[Token]) -> Op:
        op_class = spellings.class_with(op_class, [attribute.name for attribute in attributes])
        names = {*fields_of(op_class), *spellings.ALTERNATIVE_ATTRIBUTES.get(op_class, ())}
        if not (unknown := [attribute for attribute in attributes if attribute.name not in names]):
            return self._known_op(op_class, call, attributes)
        try:
            known = self._known_op(op_class, call, [x for x in attributes if x.name in names])
        except TextError:  # a newer XLA may have renamed or widened the other attributes too
            return self._unknown(call, None, attributes, op_class.opcode)
        return self._unknown(call, known, unknown)

    def _unknown(self, call: Token, known: Op | None, attributes: list[Token], opcode: str | None = None) -> Op:
        self.context.has_unknowns = True
        kept = tuple(ops.KeptAttribute.read(x.name, x.value, self.context.named) for x in attributes)
        return ops.Unknown(known.opcode if known else opcode or call.name, known, kept)

    def _known_op(self, op_class: type[Op], call: Token, attributes: list[Token]) -> Op:
        fields, values = fields_of(op_class), dict[str, Any]()
        alternatives = spellings.ALTERNATIVE_ATTRIBUTES.get(op_class, {})
        for attribute in attributes:
            field = fields.get(attribute.name)
            values[attribute.name] = self._value(field.type if field else alternatives[attribute.name], attribute)
        if alternatives:
            spellings.merge_alternatives(op_class, values, call)
        for field in fields.values():
            if field.name not in values and field.required:
                raise call.error(f"{call.name} needs the attribute {field.name}", f"add ', {field.name}=...'")
        return op_class(**values)

    def _respelled(
        self, call: Token, own: list[Token], shape: Shape | None, operands: tuple[Instruction, ...], place: Place
    ) -> Op:
        """An opcode that is not in the table: an old one, a step of any op run asynchronously, or an unknown one."""
        if old := spellings.OLD_OPCODES.get(call.name):
            implied = [Token("ATTRIBUTE", call.start, call.end, *pair, call.start) for pair in old[1].items()]
            return self._new_op(OPCODES[old[0]], call, implied + own)
        stem, _, step = call.name.rpartition("-")
        if stem not in OPCODES or step not in ("start", "update", "done") or stem in ("parameter", "constant"):
            if shape is None or not spellings.OPCODE.fullmatch(call.name):
                end, hint = call.start + len(call.name), nearest_hint(call.name, OPCODES)
                raise TextError(f"{call.name!r} is not an opcode", call.start, end, hint=hint)
            return self._unknown(call, None, own)
        if step != "start":
            return self._new_op(OPCODES[f"async-{step}"], call, own)
        outer = [a for a in own if a.name in ("async_execution_thread", "output_to_operand_aliasing")]
        if "output_to_operand_aliasing" in fields_of(OPCODES[stem]):
            outer = [a for a in outer if a.name == "async_execution_thread"]
        wrapped = self._new_op(OPCODES[stem], call, [a for a in own if a not in outer])
        values = {a.name: self._value(fields_of(ops.AsyncStart)[a.name].type, a) for a in outer}
        callee = spellings.async_callee(wrapped, shape, operands, call, place)
        callee.execution_thread = values.get("async_execution_thread", "main")
        self.context.computations.append(callee)
        return ops.AsyncStart(calls=callee, **values)

    def _value(self, type: str, attribute: Token) -> Any:
        if type == "Computation":
            return self._callee(attribute.value, attribute.value_start)
        if type == "tuple[Computation, ...]":
            return tuple(self._callee(*item) for item in _items(attribute))
        return self.context.read(READERS[type], attribute.value, attribute.value_start)

    def _callee(self, text: str, start: int) -> Computation:
        end = start + len(text)
        if text.startswith("{"):
            body = parse_structure("body", self.text, lexer.tokens(self.text, start + 1, end - 1, inside=True))
            return self.context.nested("computations", start, lambda: BodyReader(self.context, "_").read(body))
        callee = self.context.named.get(name := text.removeprefix("%"))
        if callee is None:
            hint = nearest_hint(name, self.context.named) or "a computation must come before its callers"
            raise TextError(f"there is no computation %{name}", start, end, hint=hint)
        return callee

    def _annotate(self, instr: Instruction, attributes: list[Token]) -> None:
        for attribute in attributes:
            if reader := ANNOTATIONS.get(attribute.name):
                setattr(instr, attribute.name, self.context.read(reader, attribute.value, attribute.value_start))
            elif attribute.name in EXTRAS:
                instr.extras += ((attribute.name, attribute.value),)
            elif attribute.name == "control-predecessors":
                for name, start in _items(attribute):
                    self.computation.add_control_edge(self._named(name.removeprefix("%"), None, start), instr)

    def _operands(self, text: str, start: int) -> tuple[Instruction, ...]:
        """Nearly all lists are of plain names, and need no scanning."""
        plain = _COMMENT.sub("", text) if "/" in text else text
        try:
            return tuple([self.defined[name.strip().removeprefix("%")] for name in plain.split(",")])
        except KeyError:
            return self._scanned_operands(start, start + len(text))

    def _scanned_operands(self, position: int, end: int) -> tuple[Instruction, ...]:
        operands: list[Instruction] = []
        position = lexer.after_space(self.text, position)
        while position < end:
            if operands:
                if self.text[position] != ",":
                    raise TextError("expected ',' or ')' after an operand", position)
                position = lexer.after_space(self.text, position + 1)
            operand, position = self._operand(position)
            operands.append(operand)
        return tuple(operands)

    def _operand(self, start: int) -> tuple[Instruction, int]:
        """An optional shape, then a name, a path into a named tuple or a nested instruction. Also gives its end."""
        text, shape, position = self.text, None, lexer.shape_end(self.text, start)
        if position > start:
            shape = self.context.read(_read_shape, text[start:position], start)
            position = lexer.after_space(text, position)
        if not (found := _NAME.match(text, position)):
            if shape and self.open_ended:
                return self._named(f"_{len(self.defined)}", shape, start), position
            raise TextError("expected the name of an operand", position)
        end = found.end()
        if text[end] == "(":
            close = lexer.group_end(text, end)
            call = Token("CALL", position, close, found[1], text[end + 1 : close - 1], end + 1)
            read = partial(self._instruction, f"{found[1]}.anon", shape, call, [], start)
            return self.context.nested("instructions", start, read), lexer.after_space(text, close)
        operand = self._named(found[1], shape, found.start(1))
        for index in found[2].split("#")[1:]:
            operand = self._element(operand, int(index), found)
        if shape and not compatible(shape, operand.shape):
            raise TextError(f"%{operand.name} is {operand.shape}, but is written here as {shape}", start, found.end(2))
        return operand, end

    def _named(self, name: str, shape: Shape | None, start: int) -> Instruction:
        if name not in self.defined:
            if not (shape and self.open_ended):
                hint = nearest_hint(name, self.defined) or "an instruction must come before its users"
                raise TextError(f"%{name} is not defined in this computation", start, start + len(name), hint=hint)
            parameter = Instruction(ops.Parameter(len(self.computation.parameters)), (), shape, name)
            parameter.place = Place(self.context.source, start, start + len(name))
            self.defined[name] = self.computation.add(parameter)
        return self.defined[name]

    def _element(self, whole: Instruction, index: int, found: re.Match[str]) -> Instruction:
        """`%t#1` is a get-tuple-element, made once for each path."""
        key = f"{whole.name}#{index}"
        if key not in self.defined:
            if not isinstance(whole.shape, TupleShape) or index >= len(whole.shape.elements):
                raise TextError(f"{whole.shape} has no element {index}", found.start(), found.end(2))
            part = Instruction(ops.GetTupleElement(index), (whole,), whole.shape.elements[index], key.replace("#", "_"))
            part.place = Place(self.context.source, found.start(), found.end(2))
            self.defined[key] = self.computation.add(part)
        return self.defined[key]


def _parameter(text: str) -> Op:
    return ops.Parameter(integer(_COMMENT.sub("", text).strip()))


def _items(attribute: Token) -> list[tuple[str, int]]:
    """The text and the position of each value in `{a, b}`."""
    text, items = attribute.value, list[tuple[str, int]]()
    position = lexer.after_space(text, 1)
    while text[0] == "{" and (end := lexer.value_end(text, position)) > position:
        items.append((text[position:end], attribute.value_start + position))
        position = lexer.after_space(text, end)
        position = lexer.after_space(text, position + (text[position] == ","))
    if text[0] != "{" or position != len(text) - 1:
        raise attribute.error(f"{attribute.name} must be a list of names", "write it like {a, b}")
    return items
