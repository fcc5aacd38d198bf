"""Loop IR to LLVM text, already in SSA form. It knows no HLO opcode."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from hlo_tools.backend.loop_ir.nodes import BOOL, Block, For, Function, If, Simple, Type, Value, While

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}
_INSTRUCTIONS = {"add", "sub", "mul", "div", "sdiv", "udiv", "srem", "urem", "and", "or", "xor", "shl", "lshr", "ashr"}
_INTRINSIC_NAMES = {"popcount": "ctpop", "clz": "ctlz", "rotl": "fshl"}
ALWAYS_INLINE = ") nounwind alwaysinline {"


def module_text(functions: Mapping[str, Function], inlined: Mapping[str, Function] | None = None) -> str:
    """An LLVM module that defines these functions and declares whatever else they call. `inlined` are private to it."""
    declarations: dict[str, str] = {}
    defined = {**functions, **(inlined or {})}
    definitions = [Renderer(declarations).function(name, x, name not in functions) for name, x in defined.items()]
    return "\n".join([*definitions, *(text for name, text in declarations.items() if name not in defined), ""])


@cache
def type_text(type: Type) -> str:
    scalar = "ptr" if type.kind == "ptr" else _FLOAT_NAMES[type.bits] if type.is_float else f"i{type.bits}"
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


def _suffix(type: Type) -> str:
    return f"{'' if type.lanes == 1 else f'v{type.lanes}'}{type.kind}{type.bits}"


def _number(type: Type, value: float) -> str:
    if not type.is_float:
        return "null" if type.kind == "ptr" else str(value)
    # LLVM wants a float as the hexadecimal double that holds it exactly.
    with np.errstate(over="ignore"):
        rounded = float(np.dtype(f"f{type.bits // 8}").type(value))
    return "0x" + struct.pack(">d", rounded).hex()


def constant_text(type: Type, value: float | tuple[float, ...]) -> str:
    element = type_text(type.scalar)
    if isinstance(value, tuple):
        return f"<{', '.join(f'{element} {_number(type, lane)}' for lane in value)}>"
    return _number(type, value) if type.lanes == 1 else f"splat ({element} {_number(type, value)})"


class Renderer:
    """Renders one function. What it needs at module level goes into `declarations`, by name."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}  # of constants and globals; any other value is named by its number
        self.label = "entry"
        self.labels = 0

    def function(self, name: str, function: Function, is_inlined: bool) -> str:
        results = function.body.yields
        signature = f"{type_text(results[0].type) if results else 'void'} @{name}({self.typed(*function.parameters)}"
        head = f"define internal {signature}{ALWAYS_INLINE}" if is_inlined else f"define {signature}) nounwind {{"
        return self.definition(head, function)

    def definition(self, head: str, function: Function) -> str:
        self.block(function.body)
        tail = f"ret {self.typed(*function.body.yields) or 'void'}"
        return f"{head}\nentry:\n  " + "\n  ".join([*self.lines, tail]) + "\n}\n"

    def name(self, x: Value) -> str:
        if (name := self.names.get(x)) is None:
            name = self.names[x] = f"%v{x.number}" if x.constant is None else constant_text(x.type, x.constant)
        return name

    def typed(self, *values: Value) -> str:
        return ", ".join([f"{type_text(x.type)} {self.name(x)}" for x in values])

    # Control flow

    def block(self, block: Block) -> None:
        for statement in block.statements:
            if isinstance(statement, Simple):
                self.simple(statement)
            elif isinstance(statement, For):
                self.for_loop(statement)
            elif isinstance(statement, While):
                self.while_loop(statement)
            else:
                self.branch(statement)

    def new_labels(self, *words: str) -> list[str]:
        self.labels += 1
        return [f"{word}{self.labels}" for word in words]

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def phis(self, results: Sequence[Value], *edges: tuple[Sequence[Value], str]) -> list[str]:
        return [
            f"{self.name(result)} = phi {type_text(result.type)} "
            + ", ".join(f"[{self.name(values[i])}, %{label}]" for values, label in edges)
            for i, result in enumerate(results)
        ]

    def for_loop(self, loop: For) -> None:
        """The test comes at the bottom, as no pass will rotate the loop for us."""
        body, done = self.new_labels("loop", "done")
        index, start, stop, before = self.name(loop.counter), self.name(loop.start), self.name(loop.stop), self.label
        first, last = loop.start.constant, loop.stop.constant
        may_skip = not (isinstance(first, int) and isinstance(last, int) and first < last)
        if may_skip:
            self.lines.append(f"{index}.any = icmp slt i64 {start}, {stop}")
        self.lines.append(f"br i1 {index}.any, label %{body}, label %{done}" if may_skip else f"br label %{body}")
        self.start(body)
        top = len(self.lines)
        self.block(loop.body)
        back = (loop.body.yields, self.label)
        self.lines[top:top] = [
            f"{index} = phi i64 [{start}, %{before}], [{index}.next, %{self.label}]",
            *self.phis(loop.carried, (loop.initial, before), back),
        ]
        self.lines += [
            f"{index}.next = add nsw i64 {index}, {loop.step}",
            f"{index}.more = icmp slt i64 {index}.next, {stop}",
            f"br i1 {index}.more, label %{body}, label %{done}",
        ]
        self.start(done)
        self.lines += self.phis(loop.results, back, *([(loop.initial, before)] if may_skip else []))

    def while_loop(self, loop: While) -> None:
        (test, body, done), before = self.new_labels("while", "body", "done"), self.label
        self.lines.append(f"br label %{test}")
        self.start(test)
        top = len(self.lines)
        self.block(loop.test)
        tested = self.label
        self.lines.append(f"br {self.typed(*loop.test.yields)}, label %{body}, label %{done}")
        self.start(body)
        self.block(loop.body)
        self.lines.append(f"br label %{test}")
        self.lines[top:top] = self.phis(loop.carried, (loop.initial, before), (loop.body.yields, self.label))
        self.start(done)
        self.lines += self.phis(loop.results, (loop.carried, tested))

    def branch(self, branch: If) -> None:
        then, otherwise, done = self.new_labels("then", "else", "done")
        self.lines.append(f"br {self.typed(branch.condition)}, label %{then}, label %{otherwise}")
        edges = []
        for label, block in ((then, branch.then), (otherwise, branch.otherwise)):
            self.start(label)
            self.block(block)
            self.lines.append(f"br label %{done}")
            edges.append((block.yields, self.label))
        self.start(done)
        self.lines += self.phis(branch.results, *edges)

    # Operations

    def simple(self, statement: Simple) -> None:
        op, result, operands, detail = statement
        if result is None:
            self.lines.append(self.effect(op, operands, detail))
        elif op == "table":
            self.names[result] = self.table(detail)
        elif op in _INSTRUCTIONS:
            x, y = operands
            prefix = "f" if result.type.is_float else ""
            self.lines.append(f"%v{result.number} = {prefix}{op} {type_text(x.type)} {self.name(x)}, {self.name(y)}")
        else:
            text = self.expression(statement, result.type, f"%v{result.number}")
            self.lines.append(f"%v{result.number} = {text}")

    def expression(self, statement: Simple, type: Type, name: str) -> str:
        op, _, operands, detail = statement
        match op:
            case "offset":
                return f"getelementptr {type_text(detail)}, {self.typed(*operands)}"
            case "load" | "gather":
                return self.read(op, type, operands, name, detail)
            case "atomic":
                return f"atomicrmw {detail} {self.typed(*operands)} monotonic"
            case "cast":
                return f"{detail} {self.typed(*operands)} to {type_text(type)}"
            case "compare":
                x, y = operands
                return f"{'f' if x.type.is_float else 'i'}cmp {detail} {self.typed(x)}, {self.name(y)}"
            case "select" | "neg" | "extract" | "insert":
                word = {"neg": "fneg", "extract": "extractelement", "insert": "insertelement"}.get(op, op)
                return f"{word} {self.typed(*operands)}"
            case "splat":
                self.lines.append(
                    f"{name}.one = insertelement {type_text(type)} poison, {self.typed(*operands)}, i64 0"
                )
                vectors = f"{type_text(type)} {name}.one, {type_text(type)} poison"
                return f"shufflevector {vectors}, <{type.lanes} x i32> zeroinitializer"
            case "shuffle":
                pattern = Type("i", 32, type.lanes)
                return f"shufflevector {self.typed(*operands)}, {type_text(pattern)} {constant_text(pattern, detail)}"
            case "stack":
                return f"alloca [{detail} x i8], align 64"
            case "call":
                return self.call_statement(type_text(type), operands, detail)
        return self.intrinsic(op, type, operands)

    def effect(self, op: str, operands: tuple[Value, ...], detail: Any) -> str:
        match op:
            case "store" | "scatter":
                return self.write(op, operands, detail)
            case "copy":
                return self.call("void", "llvm.memcpy.p0.p0.i64", [*map(self.typed, operands), "i1 0"])
            case "prefetch":
                return self.call("void", "llvm.prefetch.p0", [self.typed(*operands), "i32 0", "i32 3", "i32 1"])
        assert op == "call", op
        return self.call_statement("void", operands, detail)

    def intrinsic(self, op: str, type: Type, operands: tuple[Value, ...]) -> str:
        arguments = [self.typed(x) for x in operands]
        if op == "rotl":
            arguments.insert(0, arguments[0])
        elif op in ("clz", "abs") and not type.is_float:
            arguments.append("i1 0")  # defined for 0 and for the least integer
        name = "fabs" if op == "abs" and type.is_float else _INTRINSIC_NAMES.get(op, op)
        return self.call(type_text(type), f"llvm.{name}.{_suffix(type)}", arguments)

    def read(self, op: str, type: Type, operands: tuple[Value, ...], name: str, alignment: int | None) -> str:
        if len(operands) == 1:
            return f"load {type_text(type)}, {self.typed(*operands)}, align {alignment or type.bits // 8}"
        if op == "gather":
            (address, suffix), mask = self.lane_addresses(type, operands, f"{name}.at"), operands[2:]
        else:
            (address, suffix), mask = self.first_address(type, operands[0]), operands[1:]
        arguments = [address, self.mask(type, mask), f"{type_text(type)} zeroinitializer"]
        return self.call(type_text(type), f"llvm.masked.{op}.{suffix}", arguments)

    def write(self, op: str, operands: tuple[Value, ...], alignment: int | None) -> str:
        x, *mask = operands[2 if op == "scatter" else 1 :]
        if op == "scatter":
            address, suffix = self.lane_addresses(x.type, operands, f"%{self.new_labels('at')[0]}")
        elif mask:
            address, suffix = self.first_address(x.type, operands[0])
        else:
            return f"store {self.typed(x, operands[0])}, align {alignment or x.type.bits // 8}"
        return self.call("void", f"llvm.masked.{op}.{suffix}", [self.typed(x), address, self.mask(x.type, mask)])

    def first_address(self, type: Type, pointer: Value) -> tuple[str, str]:
        """The address argument of a masked access, and the end of its intrinsic's name."""
        return f"ptr align {type.bits // 8} {self.name(pointer)}", f"{_suffix(type)}.p0"

    def lane_addresses(self, type: Type, operands: tuple[Value, ...], name: str) -> tuple[str, str]:
        """Likewise for a gather or a scatter, whose operands start with a pointer and its offsets."""
        self.lines.append(f"{name} = getelementptr {type_text(type.scalar)}, {self.typed(*operands[:2])}")
        return f"<{type.lanes} x ptr> align {type.bits // 8} {name}", f"{_suffix(type)}.v{type.lanes}p0"

    def mask(self, type: Type, given: Sequence[Value]) -> str:
        assert type.lanes > 1, "only vectors can be masked"
        every_lane = BOOL.vector(type.lanes)
        return self.typed(*given) or f"{type_text(every_lane)} {constant_text(every_lane, 1)}"

    def call_statement(self, returns: str, operands: tuple[Value, ...], callee: str | None) -> str:
        if callee is None:
            return f"call {returns} {self.name(operands[0])}({self.typed(*operands[1:])})"
        return self.call(returns, callee, [self.typed(x) for x in operands])

    def call(self, returns: str, callee: str, arguments: list[str]) -> str:
        if callee not in self.declarations:
            types = (x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments)
            self.declarations[callee] = f"declare {returns} @{callee}({', '.join(types)})"
        return f"call {returns} @{callee}({', '.join(arguments)})"

    def table(self, data: bytes) -> str:
        name = f"table.{hashlib.sha256(data).hexdigest()[:16]}"
        escaped = "\\" + data.hex("\\") if data else ""
        self.declarations[name] = f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'
        return f"@{name}"
