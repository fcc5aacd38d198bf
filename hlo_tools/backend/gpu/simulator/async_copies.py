"""Asynchronous copies in the simulator. Each is as slow as it may be, so that a missing wait or barrier shows.

A copy reads its source and poisons its target when it starts. It then stays in its thread's queue until a wait for
its group, which writes the bytes. Both moments count as stores in the search for races.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from hlo_tools.backend.gpu.simulator.rendering import HostRenderer
from hlo_tools.backend.gpu.simulator.state import StructView
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I8, I64, PTR, Effect, Function, Value
from hlo_tools.backend.target import Target
from hlo_tools.runtime.cuda.simulator_state import ADDRESS, POISON

_WORD = ctypes.c_int64


class _Queue(ctypes.Structure):
    """A ring of `_Copy` follows it."""

    _fields_ = (("first", _WORD), ("end", _WORD), ("group", _WORD))


class _Copy(ctypes.Structure):
    _fields_ = (("bytes", _WORD * 2), ("nbytes", _WORD), ("to", ADDRESS), ("access", _WORD), ("group", _WORD))


class AsyncCopyRenderer(HostRenderer):
    def prepare(self, function: Function) -> None:
        super().prepare(function)
        statements = nodes.walk(function.body)
        pending = max((x.pending for x in statements if isinstance(x, nodes.AsyncWait)), default=0)
        self._capacity = max(1, sum(isinstance(x, nodes.AsyncCopy) for x in statements)) * (pending + 2)
        if any(isinstance(x, nodes.AsyncCopy | nodes.AsyncCommit | nodes.AsyncWait) for x in statements):
            self.reserve("%copies", ctypes.sizeof(_Queue) + self._capacity * ctypes.sizeof(_Copy))
            self.lines.append(f"store [{ctypes.sizeof(_Queue)} x i8] zeroinitializer, ptr %copies")

    def effect(self, op: Effect) -> None:
        match op:
            case nodes.AsyncCopy():
                self._start(op)
            case nodes.AsyncCommit():
                self.lines.append(self.call("void", self.routine(_commit), ["ptr %copies"]))
            case nodes.AsyncWait(pending):
                wait = self.routine(_wait, self._capacity)
                self.lines.append(self.call("void", wait, ["ptr %thread", "ptr %copies", f"i64 {pending}"]))
            case _:
                super().effect(op)

    def _start(self, op: nodes.AsyncCopy) -> None:
        what, nbytes = f"async_copy of {op.nbytes} bytes", op.nbytes
        present, absent, done = self.new_labels("present", "absent", "done")
        self.lines.append(f"br {self.typed(op.is_present)}, label %{present}, label %{absent}")
        self.start(present)
        self.count(op.source, nbytes, nbytes, writes=False)
        source = self.check(op.source, what, nbytes, nbytes, writes=False)
        self.lines.append(f"br label %{done}")
        self.start(absent)
        self.lines.append(f"br label %{done}")
        self.start(done)
        zeros = self.table(bytes(nbytes))
        source = self.emit(PTR, f"phi ptr [{self.name(source)}, %{present}], [{zeros}, %{absent}]", source)
        self.count(op.to, nbytes, nbytes, writes=True)
        access = self.access(f"{what} in shared memory", nbytes, nbytes, writes=True)
        arguments = ["ptr %thread", "ptr %copies", self.typed(op.to), self.typed(source), access]
        self.lines.append(self.call("void", self.routine(_start, self._capacity, nbytes), arguments))


def checked_shared(b: LoopBuilder, thread: Value, address: Value, access: Value) -> Value:
    checked = b.call("check_region", thread, address, access, b.index(0), returns=PTR)
    assert checked is not None
    return checked


def _entry(b: LoopBuilder, queue: StructView, number: Value, capacity: int) -> StructView:
    return StructView(b, _Copy, b.offset(queue.address, ctypes.sizeof(_Queue)), b.op("urem", number, capacity))


def _complete_first(b: LoopBuilder, thread: Value, queue: StructView, capacity: int) -> Sequence[Value]:
    copy = _entry(b, queue, queue["first"], capacity)
    b.copy(checked_shared(b, thread, copy["to"], copy["access"]), copy.address, copy["nbytes"])
    queue["first"] += 1
    return []


def _start(target: Target, capacity: int, nbytes: int) -> Function:
    """`(thread, queue, to, source, access)`. If the queue is full, its first copy ends early, as any may."""
    b = LoopBuilder(target, (PTR, PTR, PTR, PTR, I64))
    (thread, _, to, source, access), queue = b.parameters, StructView(b, _Queue, b.parameters[1])
    with b.when(b.compare("eq", queue["end"] - queue["first"], capacity)):
        _complete_first(b, thread, queue, capacity)
    copy = _entry(b, queue, queue["end"], capacity)
    b.copy(copy.address, source, nbytes)
    copy["nbytes"], copy["to"], copy["access"], copy["group"] = nbytes, to, access, queue["group"]
    queue["end"] += 1
    b.store(checked_shared(b, thread, to, access), b.constant(I8.vector(nbytes), POISON))
    return b.finish()


def _commit(target: Target) -> Function:
    b = LoopBuilder(target, (PTR,))
    StructView(b, _Queue, b.parameters[0])["group"] += 1
    return b.finish()


def _wait(target: Target, capacity: int) -> Function:
    """`(thread, queue, pending)`"""
    b = LoopBuilder(target, (PTR, PTR, I64))
    (thread, _, pending), queue = b.parameters, StructView(b, _Queue, b.parameters[1])

    def is_due(_: Sequence[Value]) -> Value:
        is_old = b.compare("slt", _entry(b, queue, queue["first"], capacity)["group"], queue["group"] - pending)
        return b.compare("slt", queue["first"], queue["end"]) & is_old

    b.while_loop([], is_due, lambda _: _complete_first(b, thread, queue, capacity))
    return b.finish()
