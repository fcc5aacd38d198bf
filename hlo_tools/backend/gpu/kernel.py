"""A kernel for a GPU: launches of blocks of threads, and the operations through which threads cooperate.

They add these operations to the loop IR: `block`, `thread`, `shared`, `barrier`, `warp_shuffle`, asynchronous copies
and those of tensor cores.

A kernel takes one pointer for each operand, one for each result, and one for its workspace. An operand that no result
may overwrite is loaded with `ld.global.nc`, unless its launch is merged with others.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hlo_tools.backend.emit.kernel import Kernel, Phase, PhaseBuilder
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.transforms.vectorize import vectorize_accesses
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, I64, PTR, Type, Value
from hlo_tools.backend.schedules import require
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.sizes import ceil_div, round_up
from hlo_tools.runtime.cuda.code import LaunchConfig

BLOCK_SIZE = 256  # threads; what default schedules use unless they have a reason for another size
SHARED_ALIGNMENT = 16  # the widest access
MAX_PARAMETERS = 512  # every driver allows 4,096 bytes of them
MAX_STACK_BYTES = 2**16  # the driver sets this much aside for every thread that the device can hold


@dataclass(frozen=True)
class Launch(Phase):
    """Each thread of each block calls `function(*operands, *results, workspace)`. A task is a block."""

    threads: int  # of a block: a whole number of warps
    shared_bytes: int  # of a block; it starts with any content
    read_only: frozenset[int] = frozenset()  # the parameters whose buffers nothing writes during the launch
    prefers_registers: bool = False  # to more resident blocks, for which `ptxas` may otherwise spill a few

    @property
    def blocks(self) -> int:
        return self.tasks

    @property
    def extent(self) -> str:
        return f"{self.blocks} block{'s' * (self.blocks != 1)} of {self.threads} threads"

    @property
    def takes_table(self) -> bool:
        """Whether the PTX kernel's one parameter points to the addresses, as they are too many to pass."""
        return len(self.function.parameters) > MAX_PARAMETERS

    @property
    def config(self) -> LaunchConfig:
        """All that the runtime needs besides the code."""
        arity = len(self.function.parameters)
        return LaunchConfig(self.blocks, self.threads, self.shared_bytes, arity, self.takes_table)


class GridKernel(Kernel):
    """Its phases are launches. Each sees all that the earlier ones wrote."""

    def __init__(self, device: GpuModel, operand_count: int, result_count: int) -> None:
        super().__init__(device.target, operand_count, result_count)
        self.device = device
        self.read_only: frozenset[int] = frozenset()  # operands that share no buffer with a result

    @property
    def launches(self) -> list[Launch]:
        return [phase for phase in self.phases if isinstance(phase, Launch)]


class GridBuilder(PhaseBuilder):
    """Builds what one thread of a launch does. A block is the counterpart of a CPU's task."""

    kernel: GridKernel

    def __init__(self, kernel: GridKernel, threads: int = BLOCK_SIZE) -> None:
        most = kernel.device.threads_per_block
        problem = f"the size of a block must be a multiple of {WARP} up to {most}, but is {threads}"
        require(threads in range(WARP, most + 1, WARP), problem)
        buffers = kernel.operand_count + kernel.result_count + 1
        LoopBuilder.__init__(self, kernel.target, [PTR] * buffers)
        self.kernel, self.device, self.threads = kernel, kernel.device, threads
        self.block = self.task = self._pure(nodes.BlockId(), I64)
        self.thread = self._pure(nodes.ThreadId(), I64)
        self.shared_bytes = self._stack_bytes = 0

    @property
    def lane(self) -> Value:
        """This thread's number in its warp."""
        return self.thread & WARP - 1

    @property
    def warp(self) -> Value:
        """This warp's number in its block."""
        return self.op("lshr", self.thread, WARP.bit_length() - 1)

    @property
    def global_thread(self) -> Value:
        return self.block * self.threads + self.thread

    # Memory

    def operand(self, number: int) -> Value:
        return self.parameters[number]

    def shared(self, nbytes: int) -> Value:
        """The address of that many new bytes of shared memory."""
        offset = self.shared_bytes
        self.shared_bytes += round_up(nbytes, SHARED_ALIGNMENT)
        return self.offset(self._pure(nodes.SharedMemory(), PTR), offset)

    def stack(self, nbytes: int) -> Value:
        self._stack_bytes += nbytes
        return super().stack(nbytes)

    def scratch(self, nbytes: int) -> Value:
        return self.stack(nbytes)

    def load_aligned(self, pointer: Value, type: Type) -> Value:
        """A vector of up to 16 bytes in one access. The address must be a multiple of its size."""
        return self._impure(nodes.Load(pointer, alignment=_vector_bytes(type)), type)

    def store_aligned(self, pointer: Value, x: Value) -> None:
        self._effect(nodes.Store(pointer, x, alignment=_vector_bytes(x.type)))

    def atomic(self, name: nodes.AtomicName, pointer: Value, x: Value) -> Value:
        """add, and, or, xor, min, max, umin, umax or xchg on an I32 or I64 in memory. Returns what was there."""
        assert x.type in (I32, I64), x.type
        return self._impure(nodes.Atomic(name, pointer, x), x.type)

    # Cooperation

    def barrier(self) -> None:
        """Wait for every thread of the block, and see what they wrote. All must reach this same barrier."""
        self._effect(nodes.Barrier())

    def warp_shuffle(self, x: Value, lane: Value | int) -> Value:
        """The scalar `x` of another thread of this warp, `lane` modulo 32. All 32 must reach this same shuffle."""
        assert x.lanes == 1 and x.type != PTR, x.type
        if x.constant is not None:
            return x
        bits = self.cast("bitcast", x, x.type.as_integer)
        if x.type.bits <= 32:
            moved = self.resize(self._shuffle_word(bits, lane), bits.type, signed=False)
        else:
            low, high = (self._shuffle_word(half, lane) for half in (bits, self.op("lshr", bits, 32)))
            moved = self.cast("zext", low, I64) | self.cast("zext", high, I64) << 32
        return self.cast("bitcast", moved, x.type)

    def _shuffle_word(self, x: Value, lane: Value | int) -> Value:
        word, source = (self.resize(value, I32, signed=False) for value in (x, self.index(lane)))
        return self._impure(nodes.WarpShuffle(word, source & WARP - 1), I32)

    # Asynchronous copies and tensor cores

    def perform(self, op: nodes.AsyncCopy | nodes.AsyncCommit | nodes.AsyncWait | nodes.MatrixStore) -> None:
        self._effect(op)

    def matrix_load(self, op: nodes.MatrixLoad) -> Value:
        return self._impure(op, nodes.MATRIX_FORMATS[op.element].fragment)

    def matrix_sums(self, op: nodes.MatrixMultiply | nodes.WarpgroupMultiply | nodes.WarpgroupWait) -> Value:
        return self._impure(op, op.c.type)

    # Launching

    @contextmanager
    def each_thread(self, count: int) -> Iterator[Value]:
        """Run the body once for each number below `count`, on a thread of its own; then launch.

        The last block may be partly idle, so the body can have no barrier or shuffle.
        """
        if count % self.threads:
            with self.when(self.compare("slt", self.global_thread, count)):
                yield self.global_thread
        else:
            yield self.global_thread
        self.launch(ceil_div(count, self.threads))

    def launch(self, blocks: int, *, prefers_registers: bool = False) -> None:
        """Finish the function and append it to the kernel. A launch of no blocks is left out."""
        _check_limit(blocks, self.device.max_blocks, "blocks")
        _check_limit(self.shared_bytes, self.device.max_shared_bytes, "bytes of shared memory")
        _check_limit(self._stack_bytes, MAX_STACK_BYTES, "bytes of stack")
        if blocks:
            self.optimize(blocks)
            self.kernel.phases.append(
                Launch(self.finish(), blocks, self.threads, self.shared_bytes, self.kernel.read_only, prefers_registers)
            )

    def optimize(self, blocks: int) -> None:
        """Run the passes of `transforms` on the function, which is complete."""
        vectorize_accesses(self)

    def add_phase(self, tasks: int) -> None:
        self.launch(tasks)


def _vector_bytes(type: Type) -> int:
    size = type.bits // 8 * type.lanes
    assert size in (1, 2, 4, 8, 16), type
    return size


def _check_limit(needed: int, limit: int, what: str) -> None:
    if needed > limit:
        raise UnsupportedError(f"its kernel needs {needed:,} {what}, and a launch can have {limit:,}")
