"""The launch of a group: each block finds its chain, and runs that chain's kernels, which are inlined."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hlo_tools.backend.buffers.assignment import Buffer
from hlo_tools.backend.gpu.kernel import SHARED_ALIGNMENT, GridBuilder, GridKernel, Launch
from hlo_tools.backend.gpu.merging.groups import Chain, Group
from hlo_tools.backend.gpu.merging.operations import (
    PARTS_BETWEEN_PAUSES,
    Footprint,
    Operation,
    Operations,
    Part,
    copy_one_unit,
    copy_unit,
)
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.inlining import inline
from hlo_tools.backend.loop_ir.nodes import I8, I32, Value
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div, power_above, round_up
from hlo_tools.ir.types import PRED

_STAGED_BYTES = 28 * 1024  # of shared memory, for the buffers of a loop
_LEAST_STAGED_ITERATIONS = 4


def emit_group(group: Group, operations: Operations) -> Launch:
    """Its parameters are the group's buffers. The last one stands where a kernel has its workspace."""
    kernel = GridKernel(operations.device, len(group.buffers) - 1, 0)
    written = {buffer for chain in group.chains for buffer in chain.footprint.writes}
    kernel.read_only = frozenset(
        n for n, x in enumerate(group.buffers) if operations.memory_of([x]).isdisjoint(written)
    )
    b = GridBuilder(kernel, group.block_size)
    shared = b.shared(max((part.launch.shared_bytes for x in group.members for part in x.parts), default=0))
    addresses = dict(zip(group.buffers, b.parameters, strict=True))
    counts = [1 if x.is_one_block else ceil_div(x.operations[0].parts[0].threads, b.threads) for x in group.chains]
    starts, staging = [0, *itertools.accumulate(counts)], b.shared_bytes

    def dispatch(first: int, stop: int) -> list[Value]:
        """A binary search among the chains."""
        if stop - first > 1:
            middle = (first + stop) // 2
            is_early = b.compare("slt", b.block, starts[middle])
            b.choose(is_early, lambda: dispatch(first, middle), lambda: dispatch(middle, stop))
        else:
            block = b.block - starts[first] & power_above(counts[first]) - 1  # the mask tells LLVM its range
            _ChainEmitter(b, operations, dict(addresses), shared, staging).run(group.chains[first], block)
        return []

    dispatch(0, len(group.chains))
    b.launch(starts[-1])
    return kernel.launches[0]


class _ChainEmitter:
    """`shared` is the block's shared memory. The kernels use its start, and a loop's buffers lie from `staging` on."""

    def __init__(
        self, b: GridBuilder, operations: Operations, addresses: dict[Buffer, Value], shared: Value, staging: int
    ) -> None:
        self.b, self.operations, self.addresses, self.shared, self.staging = b, operations, addresses, shared, staging
        self.unordered = Footprint()  # of what has run since the last barrier
        self.busy_threads = 0  # those that have had work since then
        self.is_staged = False

    def run(self, chain: Chain, block: Value) -> None:
        if chain.is_one_block:
            for operation in chain.operations:
                self._operation(operation)
            return
        (part,) = chain.operations[0].parts
        if part.launch.threads == self.b.threads:
            self._inline(part, block, self.b.thread)
        else:
            self._inline_for_thread(part, block * self.b.threads + self.b.thread)

    # Kernels

    def _inline(self, part: Part, block: Value, thread: Value) -> None:
        arguments = [self.addresses[x] if x else self.b.parameters[0] for x in part.arguments]
        given: dict[type, Value] = {nodes.BlockId: block, nodes.ThreadId: thread, nodes.SharedMemory: self.shared}
        inline(self.b, part.launch.function, arguments, given)

    def _inline_for_thread(self, part: Part, number: Value) -> None:
        """Act as the part's thread with this global number, if it has one. Warps stay whole, so shuffles work."""
        b, size = self.b, part.launch.threads
        with b.when(b.compare("ult", number, part.threads)):
            number &= power_above(part.threads) - 1
            block = b.op("udiv", number, size) if part.launch.blocks > 1 else b.index(0)
            self._inline(part, block, number - block * size)

    def _in_one_block(self, part: Part) -> None:
        b = self.b
        if self.unordered.conflicts_with(part):
            self._barrier()
        self.unordered.add(part)
        if part.is_cooperative:
            with b.loop(0, part.launch.blocks) as block:
                self._inline(part, block, b.thread)
                self._barrier()  # the next block or kernel reuses the shared memory
        elif part.threads > b.threads:
            with b.loop(0, part.threads, b.threads) as first:
                self._inline_for_thread(part, first + b.thread)
        else:  # independent parts take different warps, which run at the same time
            first_thread = self.busy_threads if self.busy_threads + part.threads <= b.threads else 0
            self._inline_for_thread(part, b.thread - first_thread)
            self.busy_threads = first_thread + part.threads

    def _barrier(self) -> None:
        self.b.barrier()
        self.unordered, self.busy_threads = Footprint(), 0

    # Control flow

    def _operation(self, operation: Operation) -> None:
        if isinstance(operation.instr.op, ops.While):
            self._barrier()
            with self._staged(operation):
                self._loop(operation)
        elif isinstance(operation.instr.op, ops.Conditional):
            self._conditional(operation.instr)
        else:
            for part in operation.parts:
                self._in_one_block(part)

    def _computation(self, computation: Computation) -> None:
        """It ends with a barrier."""
        for instr in self.operations.working(computation):
            operation = self.operations.get(instr)
            assert operation is not None
            self._operation(operation)
        self._barrier()

    def _selector(self, instr: Instruction, type: nodes.Type) -> Value:
        """Every thread reads it, so all take the same branch and reach the same barriers."""
        buffer = self.operations.selector(instr)
        self.unordered.reads |= self.operations.memory_of([buffer])
        return self.b.load(self.addresses[buffer], type)

    def _loop(self, loop: Operation) -> None:
        b, op = self.b, loop.instr.op

        def test(count: Sequence[Value]) -> Value:
            self._computation(op.condition)
            goes_on = b.compare("ne", self._selector(loop.instr, I8), 0)
            most = int(PARTS_BETWEEN_PAUSES // loop.per_iteration)
            return goes_on & b.compare("slt", count[0], most) if loop.may_pause else goes_on

        def iterate(count: Sequence[Value]) -> list[Value]:
            self._computation(op.body)
            return [count[0] + 1]

        b.while_loop([b.index(0)], test, iterate)
        self._barrier()

    def _conditional(self, instr: Instruction[ops.Conditional]) -> None:
        b, branches = self.b, instr.op.branch_computations
        self._barrier()
        if instr.operands[0].array.type is PRED:
            chosen = b.cast("zext", b.compare("eq", self._selector(instr, I8), 0), I32)
        else:
            chosen = b.op("umin", self._selector(instr, I32), len(branches) - 1)
        self._barrier()
        for number, branch in enumerate(branches):
            with b.when(b.compare("eq", chosen, number)):
                self._computation(branch)

    @contextmanager
    def _staged(self, loop: Operation) -> Iterator[None]:
        """Keep the smallest buffers of an outermost loop in shared memory, where a load takes a tenth of the time."""
        if self.is_staged or loop.executed <= _LEAST_STAGED_ITERATIONS * loop.per_iteration:
            yield
            return
        homes, end = {}, self.staging
        for buffer in sorted(loop.buffers, key=lambda buffer: buffer.nbytes):
            if buffer.nbytes and end + buffer.nbytes <= self.staging + _STAGED_BYTES:
                homes[buffer], self.addresses[buffer] = self.addresses[buffer], self.b.offset(self.shared, end)
                end += round_up(buffer.nbytes, SHARED_ALIGNMENT)
        self.b.shared_bytes = max(self.b.shared_bytes, end)
        # Any other buffer is a temporary of one iteration, or a constant.
        state = {*self.operations.held(loop.instr), self.operations.selector(loop.instr)}
        is_written = {x: self.operations.memory_of([x]) <= loop.footprint.writes for x in homes}
        for buffer, home in homes.items():
            if buffer in state or not is_written[buffer]:
                self._copy(self.addresses[buffer], home, buffer.nbytes)
        self._barrier()
        self.is_staged = True
        yield
        self.is_staged = False
        for buffer, home in homes.items():
            if buffer in state and is_written[buffer]:
                self._copy(home, self.addresses[buffer], buffer.nbytes)
        self._barrier()
        self.addresses |= homes

    def _copy(self, to: Value, source: Value, nbytes: int) -> None:
        b, unit = self.b, copy_unit(nbytes)
        with b.loop(b.thread, nbytes * 8 // (unit.bits * unit.lanes), b.threads) as number:
            copy_one_unit(b, to, source, number, unit)
