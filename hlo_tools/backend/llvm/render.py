"""Loop IR to LLVM text, already in SSA form. It knows no HLO opcode."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from hlo_tools.backend.llvm import ALWAYS_INLINE
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.legalize import legalized
from hlo_tools.backend.loop_ir.nodes import (
    BOOL,
    Assign,
    Block,
    Effect,
    Expression,
    For,
    Function,
    If,
    Type,
    Value,
    While,
)
from hlo_tools.errors import InternalError

_FLOAT_NAMES = {("f", 16): "half", ("bf", 16): "bfloat", ("f", 32): "float", ("f", 64): "double"}
_INSTRUCTIONS = {"add", "sub", "mul", "div", "sdiv", "udiv", "srem", "urem", "and", "or", "xor", "shl", "lshr", "ashr"}
_INTRINSIC_NAMES = {"popcount": "ctpop", "clz": "ctlz", "rotl": "fshl"}
_LONGEST_BLOCK = 400  # lines; the code generator's time is quadratic in the length of a basic block
# A value of several registers hides the latency of a long formula only while its registers advance together. Short of
# registers, LLVM's scheduler finishes them one after another, which it cannot do across the end of a basic block.
_WIDE_REGISTERS, _LONG_FORMULA, _LONGEST_WIDE_BLOCK = 4, 100, 18


def module_text(functions: Mapping[str, Function], inlined: Mapping[str, Function] | None = None) -> str:
    """An LLVM module that defines these functions and declares whatever else they call. `inlined` are private to it."""
    declarations: dict[str, str] = {}
    defined = {**functions, **(inlined or {})}
    definitions = [
        Renderer(declarations, splits_blocks=not inlined).function(name, legalized(x), name not in functions)
        for name, x in defined.items()
    ]
    return "\n".join([*definitions, *(text for name, text in declarations.items() if name not in defined), ""])


@cache
def type_text(type: Type) -> str:
    scalar = "ptr" if type.kind == "ptr" else _FLOAT_NAMES[type[:2]] if type.is_float else f"i{type.bits}"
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
    if isinstance(value, tuple) and type.kind == "i":  # most are the patterns of shuffles
        return f"<{element} {f', {element} '.join(map(str, value))}>"
    if isinstance(value, tuple):
        return f"<{', '.join(f'{element} {_number(type, lane)}' for lane in value)}>"
    return _number(type, value) if type.lanes == 1 else f"splat ({element} {_number(type, value)})"


class Renderer:
    """Renders one legalised function. What it needs at module level goes into `declarations`, by name.

    `splits_blocks` is not for code that IR passes will see: they could neither inline it nor promote its stack.
    """

    def __init__(self, declarations: dict[str, str], *, splits_blocks: bool = False) -> None:
        self.declarations, self.splits_blocks = declarations, splits_blocks
        self.function_name = ""
        self.permuted_type: Type | None = None  # of which any shuffle of two vectors is one instruction
        self.wide_bits: int | None = None  # of a value whose registers are kept in step
        self.shuffled: set[str] = set()
        self.block_start = 0  # the line at which the current basic block began
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}  # of constants and globals; any other value is named by its number
        self.label = "entry"
        self.labels = 0

    def function(self, name: str, function: Function, is_inlined: bool) -> str:
        self.function_name, results = name, function.body.yields
        self.permuted_type = nodes.FLOAT.vector(16) if function.target.vector_bits == 512 else None
        if function.target.has_vectors and function.target.vector_registers <= 16:
            self.wide_bits = _WIDE_REGISTERS * function.target.vector_bits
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
        longest = _LONGEST_WIDE_BLOCK if self.is_long_wide_formula(block) else _LONGEST_BLOCK
        for statement in block.statements:
            if self.splits_blocks and len(self.lines) > self.block_start + longest:
                self.split_block()
            if isinstance(statement, Assign):
                self.assign(statement.result, statement.op)
            elif isinstance(statement, For):
                self.for_loop(statement)
            elif isinstance(statement, While):
                self.while_loop(statement)
            elif isinstance(statement, If):
                self.branch(statement)
            else:
                self.effect(statement)

    def is_long_wide_formula(self, block: Block) -> bool:
        if self.wide_bits is None or len(block.statements) < _LONG_FORMULA:
            return False
        steps = (s for s in block.statements if isinstance(s, Assign) and isinstance(s.op, nodes.Binary | nodes.Fma))
        return sum(s.result.type.bits * s.result.lanes == self.wide_bits for s in steps) >= _LONG_FORMULA

    def new_labels(self, *words: str) -> list[str]:
        self.labels += 1
        return [f"{word}{self.labels}" for word in words]

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label, self.block_start = label, len(self.lines)

    def split_block(self) -> None:
        """Go on in a new basic block. Its address is taken, or else the code generator would merge the two again."""
        (label,) = self.new_labels("more")
        self.lines.append(f"br label %{label}")
        self.start(label)
        name = f"{self.function_name}.{label}"
        self.declarations[name] = f"@{name} = private constant ptr blockaddress(@{self.function_name}, %{label})"

    def phis(self, results: Sequence[Value], *edges: tuple[Sequence[Value], str]) -> list[str]:
        return [
            f"{self.name(result)} = phi {type_text(result.type)} "
            + ", ".join(f"[{self.name(values[i])}, %{label}]" for values, label in edges)
            for i, result in enumerate(results)
        ]

    def for_loop(self, loop: For) -> None:
        """The test comes at the bottom, since no pass of LLVM will rotate the loop."""
        body, done = self.new_labels("loop", "done")
        index, start, stop, before = self.name(loop.counter), self.name(loop.start), self.name(loop.stop), self.label
        first, last = loop.start.constant, loop.stop.constant
        may_skip = loop.may_be_empty and not (isinstance(first, int) and isinstance(last, int) and first < last)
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

    def assign(self, result: Value, op: Expression) -> None:
        if isinstance(op, nodes.Table):
            self.names[result] = self.table(op.data)
        else:
            name = self.names[result] = f"%v{result.number}"
            text = self.expression(op, result.type, name)
            self.lines.append(f"{name} = {text}")

    def expression(self, op: Expression, type: Type, name: str) -> str:
        """The right side of the line that defines `name`. Any lines that must come before it are added here."""
        match op:  # the commonest first
            case nodes.Binary() if op.name in _INSTRUCTIONS:
                return f"{'f' * type.is_float}{op.name} {type_text(type)} {self.name(op.x)}, {self.name(op.y)}"
            case nodes.Offset():
                return f"getelementptr {type_text(op.element)}, {self.typed(op.pointer, op.distance)}"
            case nodes.Load() if op.mask is None:
                return f"load {type_text(type)}, {self.typed(op.pointer)}, align {op.alignment or type.bits // 8}"
            case nodes.Convert():
                return f"{op.name} {self.typed(op.x)} to {type_text(type)}"
            case nodes.Fma():
                return self.intrinsic("fma", type, op)
            case nodes.Compare():
                return f"{'f' if op.x.type.is_float else 'i'}cmp {op.predicate} {self.typed(op.x)}, {self.name(op.y)}"
            case nodes.Select():
                return f"select {self.typed(*op)}"
            case nodes.Binary():
                return self.intrinsic(op.name, type, (op.x, op.y))
            case nodes.Unary():
                return f"fneg {self.typed(op.x)}" if op.name == "neg" else self.intrinsic(op.name, type, (op.x,))
            case nodes.Shuffle(x, y, lanes):
                pattern = Type("i", 32, type.lanes)
                text = f"shufflevector {self.typed(x, y)}, {type_text(pattern)} {constant_text(pattern, lanes)}"
                return self.fenced(text, type, name) if type == self.permuted_type and self.is_stage(op, name) else text
            case nodes.Splat(x):
                vector = type_text(type)
                self.lines.append(f"{name}.one = insertelement {vector} poison, {self.typed(x)}, i64 0")
                return f"shufflevector {vector} {name}.one, {vector} poison, <{type.lanes} x i32> zeroinitializer"
            case nodes.Extract():
                return f"extractelement {self.typed(*op)}"
            case nodes.Insert():
                return f"insertelement {self.typed(*op)}"
            case nodes.Load(pointer, mask):
                return self.masked_read("load", type, *self.first_address(type, pointer), mask)
            case nodes.Gather(pointer, offsets, mask):
                return self.masked_read(
                    "gather", type, *self.lane_addresses(type, pointer, offsets, f"{name}.at"), mask
                )
            case nodes.Atomic():
                return f"atomicrmw {op.name} {self.typed(op.pointer, op.x)} monotonic"
            case nodes.Stack(nbytes):
                return f"alloca [{nbytes} x i8], align 64"
            case nodes.Call():
                return self.call_operation(type_text(type), op)
        raise InternalError(f"this target has no {op.__class__.__name__}")

    def is_stage(self, op: nodes.Shuffle, name: str) -> bool:
        """Whether it mixes the results of two other shuffles, as the later stages of a transpose do."""
        self.shuffled.add(name)
        return op.x is not op.y and self.shuffled.issuperset((self.name(op.x), self.name(op.y)))

    def fenced(self, text: str, type: Type, name: str) -> str:
        """A fence gives no code. It ends LLVM's long and vain search for a way to combine such shuffles."""
        self.lines.append(f"{name}.unfenced = {text}")
        return self.call(
            type_text(type), f"llvm.arithmetic.fence.{_suffix(type)}", [f"{type_text(type)} {name}.unfenced"]
        )

    def effect(self, op: Effect) -> None:
        match op:
            case nodes.Store() if op.mask is None:
                text = f"store {self.typed(op.x, op.pointer)}, align {op.alignment or op.x.type.bits // 8}"
                text += ", !nontemporal !{i32 1}" if op.hint else ""
            case nodes.Store(pointer, x, mask):
                text = self.masked_write("store", x, *self.first_address(x.type, pointer), mask)
            case nodes.Scatter(pointer, offsets, x, mask):
                addresses = self.lane_addresses(x.type, pointer, offsets, f"%{self.new_labels('at')[0]}")
                text = self.masked_write("scatter", x, *addresses, mask)
            case nodes.Copy():
                text = self.call("void", "llvm.memcpy.p0.p0.i64", [*map(self.typed, op), "i1 0"])
            case nodes.Prefetch(pointer, level, intent):
                text = self.call(
                    "void",
                    "llvm.prefetch.p0",
                    [self.typed(pointer), f"i32 {int(bool(intent))}", f"i32 {4 - level}", "i32 1"],
                )
            case nodes.Call():
                text = self.call_operation("void", op)
            case _:
                raise InternalError(f"this target has no {op.__class__.__name__}")
        self.lines.append(text)

    def intrinsic(self, op: nodes.ArithmeticName, type: Type, operands: tuple[Value, ...]) -> str:
        arguments = [self.typed(x) for x in operands]
        if op == "rotl":
            arguments.insert(0, arguments[0])
        elif op in ("clz", "abs") and not type.is_float:
            arguments.append("i1 0")  # defined for 0 and for the least integer
        name = "fabs" if op == "abs" and type.is_float else _INTRINSIC_NAMES.get(op, op)
        return self.call(type_text(type), f"llvm.{name}.{_suffix(type)}", arguments)

    def masked_read(self, kind: str, type: Type, address: str, suffix: str, mask: Value | None) -> str:
        arguments = [address, self.mask(type, mask), f"{type_text(type)} zeroinitializer"]
        return self.call(type_text(type), f"llvm.masked.{kind}.{suffix}", arguments)

    def masked_write(self, kind: str, x: Value, address: str, suffix: str, mask: Value | None) -> str:
        return self.call("void", f"llvm.masked.{kind}.{suffix}", [self.typed(x), address, self.mask(x.type, mask)])

    def first_address(self, type: Type, pointer: Value) -> tuple[str, str]:
        """The address argument of a masked access, and the end of its intrinsic's name."""
        return f"ptr align {type.bits // 8} {self.name(pointer)}", f"{_suffix(type)}.p0"

    def lane_addresses(self, type: Type, pointer: Value, offsets: Value, name: str) -> tuple[str, str]:
        """Likewise for a gather or a scatter."""
        self.lines.append(f"{name} = getelementptr {type_text(type.scalar)}, {self.typed(pointer, offsets)}")
        return f"<{type.lanes} x ptr> align {type.bits // 8} {name}", f"{_suffix(type)}.v{type.lanes}p0"

    def mask(self, type: Type, given: Value | None) -> str:
        every_lane = BOOL.vector(type.lanes)
        return self.typed(given) if given else f"{type_text(every_lane)} {constant_text(every_lane, 1)}"

    def call_operation(self, returns: str, op: nodes.Call) -> str:
        if isinstance(op.callee, Value):
            return f"call {returns} {self.name(op.callee)}({self.typed(*op.arguments)})"
        return self.call(returns, op.callee, [self.typed(x) for x in op.arguments])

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
