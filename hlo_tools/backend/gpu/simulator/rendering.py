"""A GPU kernel's loop IR as LLVM text for the host.

The function is `i64 (ptr thread)`. If it has barriers or shuffles it is one of LLVM's coroutines, which notes in the
thread where it waits and returns to the scheduler. Called with null, it gives the size of the coroutine's frame.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from hlo_tools.backend.gpu.simulator.accesses import describe_access
from hlo_tools.backend.llvm.render import Renderer
from hlo_tools.backend.loop_ir.nodes import FLOAT, HALF, PTR, Block, Function, If, Simple, Type, Value
from hlo_tools.ir.sizes import round_up
from hlo_tools.runtime.cuda.simulator_state import GridState, ThreadState
from hlo_tools.runtime.program import ALIGNMENT

# On a GPU, these give one NaN in f32, with all bits set but the sign. The host's would keep an operand's payload.
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "fma", "sqrt", "minimum", "maximum"})
_GPU_NAN = "0x7FFFFFFFE0000000"

_FUNCTION = """define i64 @{name}(ptr %thread) nounwind {{
entry:
  %asks = icmp eq ptr %thread, null
  br i1 %asks, label %leave, label %start
  {body}
  br label %leave
leave:
  ret i64 0
}}
"""
_COROUTINE = """define i64 @{name}(ptr %thread) nounwind presplitcoroutine {{
entry:
  %coroutine = call token @llvm.coro.id(i32 {alignment}, ptr null, ptr null, ptr null)
  %frame.bytes = call i64 @llvm.coro.size.i64()
  %asks = icmp eq ptr %thread, null
  br i1 %asks, label %answer, label %begin
answer:
  ret i64 %frame.bytes
begin:
  %frame.at = getelementptr i8, ptr %thread, i64 {frame}
  %frame = load ptr, ptr %frame.at
  %handle = call ptr @llvm.coro.begin(token %coroutine, ptr %frame)
  br label %start
  {body}
  br label %leave
leave:
  call void @llvm.coro.end(ptr %handle, i1 false, token none)
  ret i64 0
}}
"""


class HostKernel(NamedTuple):
    text: str
    stack_bytes: int
    accesses: list[str]  # what each is, for messages


class _Origin(NamedTuple):
    """The memory that a pointer was derived from, and how to check an access to it."""

    description: str
    check: str
    arguments: tuple[str, ...]


def host_kernel(name: str, function: Function) -> HostKernel:
    renderer = _HostRenderer({})
    text = "\n".join([renderer.kernel(name, function), *renderer.declarations.values(), ""])
    return HostKernel(text, renderer.stack_bytes, renderer.accesses)


def _observed(block: Block) -> Iterator[Value]:
    """The values whose bits matter: those that are used by more than arithmetic and comparisons."""
    yield from block.yields
    for statement in block.statements:
        if isinstance(statement, Simple):
            if statement.op not in _ARITHMETIC and statement.op != "compare":
                yield from statement.operands
        else:
            yield from () if isinstance(statement, If) else statement.initial
            for part in statement:
                if isinstance(part, Block):
                    yield from _observed(part)


class _HostRenderer(Renderer):
    def __init__(self, declarations: dict[str, str]) -> None:
        super().__init__(declarations)
        self.stack_bytes = self.sites = 0
        self.accesses: list[str] = []
        self.origins: dict[Value, _Origin] = {}
        self.observed: set[Value] = set()
        self.has_private = False

    def kernel(self, name: str, function: Function) -> str:
        self.observed = set(_observed(function.body))
        self.start("start")
        self.lines.append(f"%grid = {self.field('%thread', ThreadState, 'grid', 'ptr')}")
        self.lines.append(f"%arguments = {self.field('%grid', GridState, 'arguments', 'ptr')}")
        for number, parameter in enumerate(function.parameters):
            self.lines.append(f"{self.name(parameter)} = load ptr, ptr {self.at('%arguments', 8 * number)}")
            self.origins[parameter] = _Origin(f"argument {number}'s allocation", "check_region", (f"i64 {number + 1}",))
        self.block(function.body)
        form = _COROUTINE if self.sites else _FUNCTION
        return form.format(name=name, body="\n  ".join(self.lines), alignment=ALIGNMENT, frame=ThreadState.frame.offset)

    # The shared state

    def at(self, base: str, offset: int) -> str:
        name = f"%{self.new_labels('field')[0]}"
        self.lines.append(f"{name} = getelementptr i8, ptr {base}, i64 {offset}")
        return name

    def field(self, base: str, layout: type[ctypes.Structure], name: str, type: str = "i64") -> str:
        return f"load {type}, ptr {self.at(base, getattr(layout, name).offset)}"

    def set_field(self, name: str, word: str) -> None:
        self.lines.append(f"store i64 {word}, ptr {self.at('%thread', getattr(ThreadState, name).offset)}")

    # Grid operations

    def expression(self, statement: Simple, type: Type, name: str) -> str:
        match statement.op:
            case "block":
                return self.field("%grid", GridState, "block")
            case "thread":
                return self.field("%thread", ThreadState, "number")
            case "shared":
                return self.field("%grid", GridState, "shared", "ptr")
            case "stack":
                self.lines.append(f"{name}.base = {self.field('%thread', ThreadState, 'stack', 'ptr')}")
                offset = self.stack_bytes
                self.stack_bytes += round_up(statement.detail, ALIGNMENT)
                return f"getelementptr i8, ptr {name}.base, i64 {offset}"
            case "cast" if (statement.operands[0].type, type) == (HALF, FLOAT):
                self.lines.append(f"{name}.bits = bitcast {self.typed(*statement.operands)} to i16")
                return self.call("float", "widen_half", [f"i16 {name}.bits"])
            case "cast" if (statement.operands[0].type, type) == (FLOAT, HALF):
                self.lines.append(f"{name}.bits = {self.call('i16', 'narrow_half', [self.typed(*statement.operands)])}")
                return f"bitcast i16 {name}.bits to half"
            case "warp_shuffle":
                for field, operand in zip(("offered", "source"), statement.operands, strict=True):
                    self.lines.append(f"{name}.{field} = zext {self.typed(operand)} to i64")
                    self.set_field(field, f"{name}.{field}")
                self.wait(-1)
                self.lines.append(f"{name}.received = {self.field('%thread', ThreadState, 'received')}")
                return f"trunc i64 {name}.received to i32"
        return super().expression(statement, type, name)

    def wait(self, sign: int) -> None:
        self.sites += 1
        self.set_field("site", str(sign * self.sites))
        (resumed,) = self.new_labels("resumed")
        self.lines.append(f"%{resumed}.how = call i8 @llvm.coro.suspend(token none, i1 false)")
        self.lines.append(f"switch i8 %{resumed}.how, label %leave [i8 0, label %{resumed}]")
        self.start(resumed)

    def simple(self, statement: Simple) -> None:
        op, result, operands, detail = statement
        if op == "barrier":
            return self.wait(+1)
        if op in ("load", "store", "atomic") and len(operands) == (1 if op == "load" else 2):  # not masked
            type = (result or operands[1]).type
            address = self.checked(op, operands[0], type, detail if isinstance(detail, int) else None)
            statement = statement._replace(operands=(address, *operands[1:]))
        super().simple(statement)
        if result is not None and result.type == PTR:
            self.trace(op, result, operands, detail)
        elif result is not None and result.type == FLOAT and op in _ARITHMETIC and result in self.observed:
            name = self.name(result)
            self.lines.append(f"{name}.nan = fcmp uno float {name}, {name}")
            self.lines.append(f"{name}.gpu = select i1 {name}.nan, float {_GPU_NAN}, float {name}")
            self.names[result] = f"{name}.gpu"

    # Checked memory

    def trace(self, op: str, pointer: Value, operands: tuple[Value, ...], detail: Any) -> None:
        if op == "offset" and operands[0] in self.origins:
            self.origins[pointer] = self.origins[operands[0]]
        elif op == "shared":
            self.origins[pointer] = _Origin("shared memory", "check_region", ("i64 0",))
        elif op in ("stack", "table"):
            size = detail if op == "stack" else len(detail)
            self.origins[pointer] = _Origin(f"a {op}", "check_private", (self.typed(pointer), f"i64 {size}"))
            self.has_private = True

    def checked(self, op: str, pointer: Value, type: Type, alignment: int | None) -> Value:
        unknown = _Origin("memory", "check_anywhere", (f"i64 {int(self.has_private)}",))
        origin = self.origins.get(pointer, unknown)
        size = max(1, type.bits // 8)
        # Atomic operations do not race with one another, and neither do reads.
        access = describe_access(len(self.accesses), size * type.lanes, alignment or size, writes=op == "store")
        self.accesses.append(f"{op} of {type} in {origin.description}")
        call = self.call("ptr", origin.check, ["ptr %thread", self.typed(pointer), f"i64 {access}", *origin.arguments])
        address = Value(PTR, pointer.block, -1)
        self.names[address] = f"%{self.new_labels('checked')[0]}"
        self.lines.append(f"{self.name(address)} = {call}")
        return address
