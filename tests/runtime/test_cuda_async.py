"""The simulator shows a missing wait, and a matrix operation that breaks the hardware's rules."""

import numpy as np
import pytest

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import FLOAT, I32
from hlo_tools.backend.loop_ir.verifier import MalformedLoopsError
from hlo_tools.runtime.cuda.executor import KernelFault
from hlo_tools.runtime.cuda.simulator import Simulator
from tests.backend.backends import simulator_code

THREADS = 128
NUMBERS = np.arange(1, THREADS + 1, dtype=np.int32)


def run(body):
    """Gives the word that `body(b, shared memory)` gives in each thread."""
    kernel, simulator = GridKernel(GpuModel(), 1, 1), Simulator(GpuModel.memory_bytes, races=True)
    b = GridBuilder(kernel, THREADS)
    word = body(b, b.shared(2**14))
    b.store(b.offset(b.result(0), b.thread, word.type), word)
    b.launch(1)
    source, target = (simulator.allocate(NUMBERS.nbytes) for _ in range(2))
    simulator.upload(source, NUMBERS)
    simulator.load(simulator_code({"k": kernel.launches[0]}, GpuModel()))["k"].launch([source, target, 0])
    simulator.download(result := np.empty_like(NUMBERS), target)
    return result


def copy_then_read(pending, neighbour):
    def body(b, shared):
        own = b.offset(shared, b.thread, I32)
        source = b.offset(b.operand(0), b.thread + 1, I32)  # the last is out of bounds, but absent
        b.perform(nodes.AsyncCopy(own, source, b.compare("slt", b.thread, THREADS - 1), 4))
        b.perform(nodes.AsyncCommit())
        b.barrier()
        b.perform(nodes.AsyncWait(pending))
        return b.load(b.offset(shared, b.thread ^ neighbour, I32), I32)

    return body


def test_a_copy_arrives_only_with_its_wait():
    assert run(copy_then_read(0, 0)).tolist() == [*NUMBERS[1:], 0]
    assert (run(copy_then_read(1, 0)) == -1).all()


def load_at(offset, stride=16):
    def body(b, shared):
        return b.extract(b.matrix_load(nodes.MatrixLoad(b.offset(shared, offset(b)), "a", "bf16", "row", stride)), 0)

    return body


def load_by_half_a_warp(b, shared):
    with b.when(b.compare("slt", b.lane, 16)):
        load_at(lambda b: 0)(b, shared)
    return b.constant(I32, 0)


def multiply(offset=0, waits=True, overwrites=False):
    def body(b, shared):
        for part in range(8):
            b.store_aligned(b.offset(shared, (b.thread * 8 + part) * 16), b.constant(I32.vector(4), 0x3F803F80))
        b.barrier()
        zeros = b.constant(FLOAT.vector(32), 0)
        sums = b.matrix_sums(nodes.WarpgroupMultiply(b.offset(shared, offset), shared, zeros, "bf16", "row", "col", 64))
        b.barrier()
        if overwrites:
            b.store(b.offset(shared, b.thread, I32), b.constant(I32, 0))
        return b.extract(b.matrix_sums(nodes.WarpgroupWait(sums)) if waits else sums, 0)

    return body


def test_a_warpgroups_sums_arrive_only_with_its_wait():
    assert (run(multiply()).view(np.float32) == 64).all()
    assert np.isnan(run(multiply(waits=False)).view(np.float32)).all()


FAULTS = {
    "async_copy of 4 bytes in shared memory.* races|load of i32 in shared memory.* races": copy_then_read(0, 1),
    "matrix_load in shared memory, at byte 16, is misaligned": load_at(lambda b: 16),
    "matrix_load in shared memory, .* is out of bounds": load_at(lambda b: 2**14 - 32),
    "is not at the same address as that of the warp's first thread": load_at(lambda b: b.lane * 32),
    "it has ended, but thread 0 waits at warp operation": load_by_half_a_warp,
    "warpgroup_multiply in shared memory, at byte 128, is misaligned": multiply(offset=128),
    "shared memory.* races with another thread": multiply(overwrites=True),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults(message):
    with pytest.raises(KernelFault, match=message):
        run(FAULTS[message])


def test_the_verifier_checks_strides():
    with pytest.raises(MalformedLoopsError, match=r"multiple of 16 bytes, in .*matrix_load<a, bf16, row, 20>"):
        run(load_at(lambda b: 0, stride=20))
