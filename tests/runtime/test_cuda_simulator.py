"""The simulator runs cooperating threads as a GPU would, and catches kernels that a GPU might not."""

import dataclasses

import numpy as np
import pytest

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import FLOAT, I32, I64
from hlo_tools.errors import HloError
from hlo_tools.runtime.cuda.executor import KernelFault
from hlo_tools.runtime.cuda.simulator import Simulator
from tests.backend.backends import simulator_code

THREADS, BLOCKS = 64, 20
NUMBERS = np.arange(THREADS * BLOCKS) * 0x1_0000_0001


@pytest.fixture(autouse=True)
def no_modes(monkeypatch):
    monkeypatch.setenv("HLO_TOOLS_SIM_ORDER", "forward")
    monkeypatch.setenv("HLO_TOOLS_SIM_RACES", "off")


def launch_of(body):
    kernel = GridKernel(GpuModel(), 1, 1)
    b = GridBuilder(kernel, THREADS)
    body(b)
    b.launch(BLOCKS)
    return kernel.launches[0]


def run(body, times=1, **modes):
    simulator = Simulator(GpuModel.memory_bytes, **modes)
    entry = simulator.load(simulator_code({"k": launch_of(body)}, GpuModel()))["k"]
    source, target = (simulator.allocate(NUMBERS.nbytes) for _ in range(2))
    simulator.upload(source, NUMBERS)
    for _ in range(times):
        entry.launch([source, target, 0])
    result = np.empty_like(NUMBERS)
    simulator.download(result, target)
    return result.reshape(BLOCKS, THREADS)


def own(b):
    return b.load(b.offset(b.operand(0), b.global_thread, I64), I64)


def give(b, x):
    b.store(b.offset(b.result(0), b.global_thread, I64), x)


def rotations(barriers):
    """Each thread takes its neighbour's number, three times."""

    def body(b):
        tile = b.shared(8 * THREADS)

        def turn(_, carried):
            b.store(b.offset(tile, b.thread, I64), carried[0])
            if "written" in barriers:
                b.barrier()
            x = b.load(b.offset(tile, b.thread + 1 & THREADS - 1, I64), I64)
            if "read" in barriers:
                b.barrier()
            return [x]

        give(b, *b.for_loop(0, 3, 1, [own(b)], turn))

    return body


@pytest.mark.parametrize("reverse", [False, True])
def test_barriers_in_a_loop(reverse):
    result = run(rotations({"written", "read"}), times=2, reverse=reverse, races=True)
    np.testing.assert_array_equal(result, np.roll(NUMBERS.reshape(BLOCKS, THREADS), -3, axis=1))


@pytest.mark.parametrize("barrier", ["written", "read"])
def test_a_missing_barrier_shows(barrier):
    body = rotations({barrier})
    assert (run(body) != run(body, reverse=True)).any()
    with pytest.raises(KernelFault, match=r"k, block 0, thread \d+: its .* in shared memory, .* races"):
        run(body, races=True)


@pytest.mark.parametrize("reverse", [False, True])
def test_warps_shuffle_on_their_own_and_keep_their_stacks(reverse):
    def body(b):
        kept = b.stack(8)
        b.store(kept, own(b))
        (x,) = b.for_loop(0, b.warp + 1, 1, [own(b)], lambda _, x: [b.warp_shuffle(x[0], b.lane + 1)])
        give(b, x + b.load(kept, I64))

    warps = NUMBERS.reshape(BLOCKS, 2, 32)
    expected = warps + np.stack([np.roll(warps[:, warp], -1 - warp, axis=1) for warp in range(2)], axis=1)
    np.testing.assert_array_equal(run(body, reverse=reverse), expected.reshape(BLOCKS, THREADS))


def test_atomics_count_threads_in_either_order(monkeypatch):
    def body(b):
        first = b.atomic("add", b.operand(0), b.index(1))
        give(b, first)

    order = np.arange(NUMBERS.size)
    np.testing.assert_array_equal(run(body, races=True).ravel(), order)
    monkeypatch.setenv("HLO_TOOLS_SIM_ORDER", "reverse")
    np.testing.assert_array_equal(run(body).ravel(), order[::-1])
    monkeypatch.setenv("HLO_TOOLS_SIM_ORDER", "backwards")
    with pytest.raises(HloError, match="HLO_TOOLS_SIM_ORDER is 'backwards'"):
        Simulator(GpuModel.memory_bytes)


def test_fresh_memory_is_poisoned_for_each_block():
    def body(b):
        places = b.offset(b.shared(8 * THREADS), b.thread, I64), b.stack(8), b.offset(b.result(0), b.global_thread, I64)
        found = [b.load(place, I64) for place in places]
        for place in places:
            b.store(place, b.index(0))
        give(b, found[0] + found[1] + found[2])

    assert (run(body) == -3).all()


def test_arithmetic_gives_the_nan_of_a_gpu_and_moves_keep_theirs():
    def body(b):
        x = b.cast("bitcast", b.cast("trunc", b.thread | 0xFFC00000, I32), FLOAT)
        (y,) = b.choose(b.compare("eq", b.warp, 0), lambda: [x * 2 + 1], lambda: [x])
        give(b, b.cast("zext", b.cast("bitcast", y, I32), I64))

    assert run(body)[0].tolist() == [0x7FFFFFFF] * 32 + [0xFFC00000 + thread for thread in range(32, 64)]


def only_below(limit, action):
    def body(b):
        with b.when(b.compare("slt", b.thread, limit)):
            action(b)

    return body


def two_barriers(b):
    for warp in range(2):
        with b.when(b.compare("eq", b.warp, warp)):
            b.barrier()


def chosen_pointer(b):
    pointer = b.select(b.compare("eq", b.lane, 0), b.operand(0), b.result(0))
    b.load(b.offset(pointer, b.global_thread + 1, I64), I64)


def read_by_all_then_written(b):
    x = b.warp_shuffle(b.load(b.result(0), I64), 0)
    with b.when(b.compare("eq", b.global_thread, 0)):
        b.store(b.result(0), x)


def one_thread_of_each_block(b):
    b.barrier()
    only_below(1, lambda b: b.store(b.result(0), b.block))(b)


FAULTS = {
    "thread 32: it has ended, but thread 0 waits at barrier 1": only_below(32, GridBuilder.barrier),
    "thread 32: it waits at barrier 2, but thread 0 waits at barrier 1": two_barriers,
    "thread 5: it has ended, but thread 0 waits at warp operation 1": only_below(
        5, lambda b: b.warp_shuffle(b.thread, 0)
    ),
    "block 19, thread 63: its store of i64 in argument 1's allocation, at byte 10,240, is out of bounds": lambda b: (
        b.store(b.offset(b.result(0), b.global_thread + 1, I64), b.thread)
    ),
    "at byte -8, is out of bounds": lambda b: b.load(b.offset(b.operand(0), -1, I64), I64),
    "argument 2's allocation, at byte 0, is out of bounds": lambda b: b.store(b.workspace(0), b.thread),
    "thread 4: its load of i32 in shared memory": lambda b: b.load(b.offset(b.shared(16), b.thread, I32), I32),
    "thread 1: its store of i64 in a stack": lambda b: b.store(b.offset(b.stack(12), b.thread, I64), b.thread),
    "thread 2: its load of i32 in a table": lambda b: b.load(b.offset(b.table(bytes(8)), b.thread, I32), I32),
    "block 19, thread 63: its load of i64 in memory": chosen_pointer,
    "at byte 8, is misaligned": lambda b: b.load_aligned(b.offset(b.operand(0), b.thread, I64), I32.vector(4)),
    "block 0, thread 0: its store .* races": read_by_all_then_written,
    "block 1, thread 0: its store .* races": one_thread_of_each_block,
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults(message):
    with pytest.raises(KernelFault, match=message):
        run(FAULTS[message], races=True)


@pytest.mark.parametrize("change", [{"tasks": 0}, {"threads": 33}, {"threads": 2048}, {"shared_bytes": 2**17}])
def test_launches_beyond_the_device(change):
    with pytest.raises(KernelFault, match="it may have"):
        simulator_code({"k": dataclasses.replace(launch_of(own), **change)}, GpuModel())


def test_a_device_larger_than_the_host():
    with pytest.raises(HloError, match="simulated GPU"):
        Simulator(2**60).allocate(2**50)


def test_memory_is_accounted_for():
    simulator = Simulator(100)
    address = simulator.allocate(64)
    with pytest.raises(HloError, match="64 bytes are needed, 36 are free"):
        simulator.allocate(64)
    with pytest.raises(KernelFault, match="not within an allocation"):
        simulator.upload(address + 8, np.zeros(8))
    with pytest.raises(KernelFault, match="overlaps"):
        simulator.copy(address, address + 8, 16)
    simulator.free(address)
    with pytest.raises(KernelFault, match="not within an allocation"):
        simulator.load(simulator_code({"k": launch_of(own)}, GpuModel()))["k"].launch([address, 0, 0])
    assert simulator.allocate(100) % 256 == 0
