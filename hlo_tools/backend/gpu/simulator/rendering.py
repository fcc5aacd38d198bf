"""A GPU kernel's loop IR as LLVM text for the host.

The function is `i64 (ptr thread)`. If it has barriers or shuffles it is one of LLVM's coroutines, which notes in the
thread where it waits and returns to the scheduler. Called with null, it gives the size of the coroutine's frame.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hlo_tools.backend.gpu.simulator.accesses import describe_access
from hlo_tools.backend.gpu.simulator.requests import HASH_FACTOR
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.llvm.render import Renderer, type_text
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.legalize import legalized
from hlo_tools.backend.loop_ir.nodes import (
    BFLOAT,
    FLOAT,
    HALF,
    PTR,
    Assign,
    Block,
    ControlFlow,
    Effect,
    Expression,
    Function,
    If,
    Operation,
    Type,
    Value,
    blocks_of,
    operands_of,
)
from hlo_tools.backend.loop_ir.printer import mnemonic
from hlo_tools.ir.sizes import round_up
from hlo_tools.runtime.cuda.simulator_state import GridState, ThreadState
from hlo_tools.runtime.program import ALIGNMENT

# On a GPU, these give one NaN in f32, with all bits set but the sign. The host's would keep an operand's payload.
_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "sqrt", "minimum", "maximum", "floor", "ceil", "trunc", "roundeven"}
)
_GPU_NAN = "0x7FFFFFFFE0000000"
_WIDEST_ACCESS = 16
_ROUTINE_SUFFIXES = {HALF: "f16", BFLOAT: "bf16"}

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


class _Provenance(NamedTuple):
    """The memory that a pointer was derived from, and how to check an access to it."""

    description: str
    check: str
    arguments: tuple[str, ...]


def _is_arithmetic(op: Operation) -> bool:
    return isinstance(op, nodes.Fma) or (isinstance(op, nodes.Unary | nodes.Binary) and op.name in _ARITHMETIC)


def _observed(block: Block) -> Iterator[Value]:
    """The values whose bits matter: those that are used by more than arithmetic and comparisons."""
    yield from block.yields
    for statement in block.statements:
        if isinstance(statement, ControlFlow):
            yield from () if isinstance(statement, If) else statement.initial
            for inner in blocks_of(statement):
                yield from _observed(inner)
        else:
            op = statement.op if isinstance(statement, Assign) else statement
            if not (_is_arithmetic(op) or isinstance(op, nodes.Compare)):
                yield from operands_of(op)


class HostRenderer(Renderer):
    def __init__(self, *, counted: bool) -> None:
        super().__init__({})
        self.stack_bytes = self.sites = 0
        self.accesses: list[str] = []
        self.origins: dict[Value, _Provenance] = {}
        self.observed: set[Value] = set()
        self.has_private = False
        self.counted, self.counted_sites = counted, 0
        self.iteration = "0"  # a hash of the iterations of the loops that are open
        self.loop_counters: dict[Block, str] = {}  # the address of each, by the block that starts an iteration

    def host_kernel(self, name: str, function: Function) -> HostKernel:
        text = "\n".join([self.kernel(name, legalized(function)), *self.declarations.values(), ""])
        return HostKernel(text, self.stack_bytes, self.accesses)

    def kernel(self, name: str, function: Function) -> str:
        self.observed = set(_observed(function.body))
        self.start("start")
        self.lines.append(f"%grid = {self.field('%thread', ThreadState, 'grid', 'ptr')}")
        self.lines.append(f"%arguments = {self.field('%grid', GridState, 'arguments', 'ptr')}")
        for number, parameter in enumerate(function.parameters):
            self.lines.append(f"{self.name(parameter)} = load ptr, ptr {self.at('%arguments', 8 * number)}")
            self.origins[parameter] = _Provenance(
                f"argument {number}'s allocation", "check_region", (f"i64 {number + 1}",)
            )
        self.prepare(function)
        self.block(function.body)
        form = _COROUTINE if self.sites else _FUNCTION
        return form.format(name=name, body="\n  ".join(self.lines), alignment=ALIGNMENT, frame=ThreadState.frame.offset)

    def prepare(self, function: Function) -> None:
        """What a thread does before the kernel's first statement."""

    # The shared state

    def at(self, base: str, offset: int) -> str:
        name = f"%{self.new_labels('field')[0]}"
        self.lines.append(f"{name} = getelementptr i8, ptr {base}, i64 {offset}")
        return name

    def field(self, base: str, layout: type[ctypes.Structure], name: str, type: str = "i64") -> str:
        return f"load {type}, ptr {self.at(base, getattr(layout, name).offset)}"

    def emit(self, type: Type, text: str, like: Value) -> Value:
        """A value of the simulator's own, with this text on the right side of its line."""
        value = self.temporary(type, like)
        self.lines.append(f"{self.name(value)} = {text}")
        return value

    def routine(self, build: Callable[..., Function], *arguments: int | str) -> str:
        """The name of a function that is private to this kernel, and that `build(target, *arguments)` makes."""
        name = ".".join(map(str, (build.__name__, *arguments)))
        if name not in self.declarations:
            function, renderer = legalized(build(host_target(), *arguments)), Renderer(self.declarations)
            returns = type_text(function.body.yields[0].type) if function.body.yields else "void"
            head = f"define internal {returns} @{name}({renderer.typed(*function.parameters)}) nounwind {{"
            self.declarations[name] = renderer.definition(head, function)
        return name

    def reserve(self, name: str, nbytes: int) -> None:
        """Give `name` to the address of a new part of the thread's stack."""
        self.lines.append(f"{name} = {self.expression(nodes.Stack(nbytes), PTR, name)}")

    def set_field(self, name: str, word: str) -> None:
        self.lines.append(f"store i64 {word}, ptr {self.at('%thread', getattr(ThreadState, name).offset)}")

    # Grid operations

    def expression(self, op: Expression, type: Type, name: str) -> str:
        match op:
            case nodes.BlockId():
                return self.field("%grid", GridState, "block")
            case nodes.ThreadId():
                return self.field("%thread", ThreadState, "number")
            case nodes.SharedMemory():
                return self.field("%grid", GridState, "shared", "ptr")
            case nodes.Stack(nbytes):
                self.lines.append(f"{name}.base = {self.field('%thread', ThreadState, 'stack', 'ptr')}")
                offset = self.stack_bytes
                self.stack_bytes += round_up(nbytes, ALIGNMENT)
                return f"getelementptr i8, ptr {name}.base, i64 {offset}"
            case nodes.Convert("fpext", x) if x.type == HALF:
                return self.widened(x, name)
            case nodes.Convert("fptrunc", x) if type in _ROUTINE_SUFFIXES:
                return self.narrowed(x, type, name)
            case nodes.Binary(operation, x, y) if type in _ROUTINE_SUFFIXES:
                left, right, result = (self.temporary(FLOAT, x) for _ in range(3))
                for wide, narrow in ((left, x), (right, y)):
                    self.lines.append(f"{self.name(wide)} = {self.widened(narrow, self.name(wide))}")
                text = super().expression(nodes.Binary(operation, left, right), FLOAT, self.name(result))
                self.lines.append(f"{self.name(result)} = {text}")
                return self.narrowed(result, type, name)
            case nodes.WarpShuffle():
                for field, operand in zip(("offered", "source"), op, strict=True):
                    self.lines.append(f"{name}.{field} = zext {self.typed(operand)} to i64")
                    self.set_field(field, f"{name}.{field}")
                self.wait(-1)
                self.lines.append(f"{name}.received = {self.field('%thread', ThreadState, 'received')}")
                return f"trunc i64 {name}.received to i32"
        return super().expression(op, type, name)

    def wait(self, sign: int) -> None:
        self.sites += 1
        self.set_field("site", str(sign * self.sites))
        (resumed,) = self.new_labels("resumed")
        self.lines.append(f"%{resumed}.how = call i8 @llvm.coro.suspend(token none, i1 false)")
        self.lines.append(f"switch i8 %{resumed}.how, label %leave [i8 0, label %{resumed}]")
        self.start(resumed)

    def effect(self, op: Effect) -> None:
        if isinstance(op, nodes.Barrier):
            self.wait(+1)
        elif isinstance(op, nodes.Store) and op.mask is None:
            super().effect(op._replace(pointer=self.checked(op, op.x.type, op.alignment)))
        else:
            super().effect(op)

    def assign(self, result: Value, op: Expression) -> None:
        if isinstance(op, nodes.Load) and op.mask is None:
            op = op._replace(pointer=self.checked(op, result.type, op.alignment))
        elif isinstance(op, nodes.Atomic):
            op = op._replace(pointer=self.checked(op, result.type, None))
        super().assign(result, op)
        if result.type == PTR:
            self.trace(result, op)
        elif result.type == FLOAT and _is_arithmetic(op) and result in self.observed:
            name = self.name(result)
            self.lines.append(f"{name}.nan = fcmp uno float {name}, {name}")
            self.lines.append(f"{name}.gpu = select i1 {name}.nan, float {_GPU_NAN}, float {name}")
            self.names[result] = f"{name}.gpu"

    def temporary(self, type: Type, beside: Value) -> Value:
        """A value that the loop IR does not have."""
        value = Value(type, beside.block, -1)
        self.names[value] = f"%{self.new_labels('temporary')[0]}"
        return value

    # 16-bit floats. Arithmetic in f32 rounds twice, but f32 has enough bits that the result is the same.

    def widened(self, x: Value, name: str) -> str:
        self.lines.append(f"{name}.bits = bitcast {self.typed(x)} to i16")
        return self.call("float", f"widen_{_ROUTINE_SUFFIXES[x.type]}", [f"i16 {name}.bits"])

    def narrowed(self, x: Value, type: Type, name: str) -> str:
        self.lines.append(f"{name}.bits = {self.call('i16', f'narrow_{_ROUTINE_SUFFIXES[type]}', [self.typed(x)])}")
        return f"bitcast i16 {name}.bits to {type_text(type)}"

    # Checked memory

    def trace(self, pointer: Value, op: Expression) -> None:
        if isinstance(op, nodes.Offset) and op.pointer in self.origins:
            self.origins[pointer] = self.origins[op.pointer]
        elif isinstance(op, nodes.SharedMemory):
            self.origins[pointer] = _Provenance("shared memory", "check_region", ("i64 0",))
        elif isinstance(op, nodes.Stack | nodes.Table):
            size = op.nbytes if isinstance(op, nodes.Stack) else len(op.data)
            self.origins[pointer] = _Provenance(
                f"a {mnemonic(op)}", "check_private", (self.typed(pointer), f"i64 {size}")
            )
            self.has_private = True

    def checked(self, op: nodes.Load | nodes.Store | nodes.Atomic, type: Type, alignment: int | None) -> Value:
        size = max(1, type.bits // 8)
        # Atomic operations do not race with one another, and neither do reads.
        writes, what = isinstance(op, nodes.Store), f"{mnemonic(op)} of {type}"
        self.count(op.pointer, size * type.lanes, alignment or size, writes=not isinstance(op, nodes.Load))
        return self.check(op.pointer, what, size * type.lanes, alignment or size, writes=writes)

    def check(self, pointer: Value, what: str, nbytes: int, alignment: int, *, writes: bool) -> Value:
        """Gives the address to use."""
        unknown = _Provenance("memory", "check_anywhere", (f"i64 {int(self.has_private)}",))
        origin = self.origins.get(pointer, unknown)
        access = self.access(f"{what} in {origin.description}", nbytes, alignment, writes=writes)
        call = self.call("ptr", origin.check, ["ptr %thread", self.typed(pointer), access, *origin.arguments])
        return self.emit(PTR, call, pointer)

    def access(self, what: str, nbytes: int, alignment: int, *, writes: bool) -> str:
        """The argument that tells a check about a new access."""
        self.accesses.append(what)
        return f"i64 {describe_access(len(self.accesses) - 1, nbytes, alignment, writes=writes)}"

    # Counted memory

    def count(self, pointer: Value, nbytes: int, alignment: int, *, writes: bool) -> None:
        """Record this thread's part in a request. An access takes several if it is wider than its alignment."""
        if not self.counted:
            return
        width = math.gcd(nbytes, alignment, _WIDEST_ACCESS)
        for offset in range(0, nbytes, width):
            self.counted_sites += 1
            words = [f"i64 {x}" for x in (self.counted_sites, self.iteration, width, int(writes))]
            address = f"ptr {self.at(self.name(pointer), offset)}"
            self.lines.append(self.call("void", "record_access", ["ptr %thread", address, *words]))

    def for_loop(self, loop: nodes.For) -> None:
        with self.counting_iterations(loop.body):
            super().for_loop(loop)

    def while_loop(self, loop: nodes.While) -> None:
        with self.counting_iterations(loop.test):
            super().while_loop(loop)

    @contextmanager
    def counting_iterations(self, first: Block) -> Iterator[None]:
        outer = self.iteration
        if self.counted:
            counter = self.loop_counters[first] = f"%{self.new_labels('counter')[0]}"
            self.reserve(counter, 8)
            self.lines += [
                f"{counter}.first = mul i64 {outer}, {HASH_FACTOR}",
                f"store i64 {counter}.first, ptr {counter}",
            ]
        yield
        self.iteration = outer

    def block(self, block: Block) -> None:
        if counter := self.loop_counters.get(block):
            self.iteration = f"{counter}.now"
            self.lines += [
                f"{counter}.last = load i64, ptr {counter}",
                f"{counter}.now = add i64 {counter}.last, 1",
                f"store i64 {counter}.now, ptr {counter}",
            ]
        super().block(block)
