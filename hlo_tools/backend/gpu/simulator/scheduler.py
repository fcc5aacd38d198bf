"""Native code that runs blocks, one thread at a time.

A warp runs as far as the next barrier before another starts, and a thread as far as the next shuffle. A GPU may do the
same, and this order is the most likely to expose a missing barrier.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.simulator.state import StructView, report
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import BOOL, I32, I64, PTR, Function, Value
from hlo_tools.backend.target import Target
from hlo_tools.runtime.cuda.simulator_state import ENDED, POISON, Fault, GridState, MemoryRegion, ThreadState


def run_blocks(target: Target) -> Function:
    """`(grid, first, last)` runs those of the grid's blocks, or fewer if there is a fault."""
    return _ThreadScheduler(target).build()


class _ThreadScheduler:
    def __init__(self, target: Target) -> None:
        self.b = b = LoopBuilder(target, (PTR, I64, I64))
        self.grid = grid = StructView(b, GridState, b.parameters[0])
        self.threads, self.count = grid["threads"], grid["thread_count"]
        self.is_reversed = b.compare("ne", grid["reverse"], 0)

    def build(self) -> Function:
        b, grid = self.b, self.grid
        _, first, last = b.parameters
        with b.loop(0, self.count) as number:
            thread = self.thread(number)
            thread["grid"], thread["number"], thread["site"] = grid.address, number, ENDED
            thread["stack"] = b.offset(grid["private"], number * (grid["stack_bytes"] + grid["frame_bytes"]))
            thread["frame"] = b.offset(thread["stack"], grid["stack_bytes"])
        with b.loop(first, last) as position, b.when(self.has_no_fault()):
            self.block(self.in_order(position, grid["block_count"]))
        return b.finish()

    def block(self, number: Value) -> None:
        b, grid = self.b, self.grid
        grid["block"] = number
        grid["block_time"] = StructView(b, MemoryRegion, grid["regions"])["since"] = grid["time"]
        self.poison(grid["shared"], grid["shared_bytes"])
        with b.when(b.compare("ne", grid["stack_bytes"], 0)), b.loop(0, self.count) as thread:
            self.poison(self.thread(thread)["stack"], grid["stack_bytes"])
        b.while_loop([b.constant(BOOL, 1)], lambda going: going[0], lambda _: self.run_to_barrier())

    def run_to_barrier(self) -> Sequence[Value]:
        """Gives whether there is more to do."""
        b, grid = self.b, self.grid
        with b.loop(0, self.count, WARP) as position:
            first = self.in_order(position, self.count) & -WARP
            b.while_loop([self.has_no_fault()], lambda going: going[0], lambda _: self.run_to_shuffle(first))
        with b.loop(0, self.count, WARP) as leader:
            self.require_same_site(leader, b.index(0))
        grid["time"] += 1
        return [self.has_no_fault() & b.compare("ne", self.thread(0)["site"], ENDED)]

    def run_to_shuffle(self, first: Value) -> Sequence[Value]:
        """Gives whether the warp that starts at thread `first` stopped at a shuffle, and can go on."""
        b = self.b
        with b.loop(0, WARP) as position:
            self.advance(self.thread(first + self.in_order(position, b.index(WARP))))
        with b.loop(1, WARP) as lane:
            self.require_same_site(first + lane, first)
        shuffles = self.has_no_fault() & b.compare("slt", self.thread(first)["site"], ENDED)
        with b.when(shuffles), b.loop(0, WARP) as lane:
            thread = self.thread(first + lane)
            thread["received"] = self.thread(first + thread["source"])["offered"]
        return [shuffles]

    def advance(self, thread: StructView) -> None:
        b = self.b
        waits = b.compare("ne", thread["site"], ENDED)
        thread["site"] = ENDED
        with b.when(waits):
            b.call("llvm.coro.resume", thread["frame"])
        with b.when(~waits):
            b.call(self.grid["kernel"], thread.address, returns=I64)

    def require_same_site(self, number: Value, other: Value) -> None:
        thread = self.thread(number)
        with self.b.when(self.b.compare("ne", thread["site"], self.thread(other)["site"])):
            report(self.b, thread, Fault.DIVERGENCE, thread["site"], other)

    def poison(self, start: Value, nbytes: Value) -> None:
        self.b.call("memset", start, self.b.constant(I32, POISON), nbytes, returns=PTR)

    def thread(self, number: Value | int) -> StructView:
        return StructView(self.b, ThreadState, self.threads, number)

    def in_order(self, position: Value, count: Value) -> Value:
        return self.b.select(self.is_reversed, count - 1 - position, position)

    def has_no_fault(self) -> Value:
        return self.b.compare("eq", self.grid["fault"], Fault.NONE)
