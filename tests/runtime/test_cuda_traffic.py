"""The simulator's counts of sectors and bank conflicts."""

import numpy as np
import pytest

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.gpu.simulator.assembler import simulator_assembler
from hlo_tools.backend.loop_ir.nodes import I32
from hlo_tools.errors import HloError
from hlo_tools.runtime.cuda import simulator_traffic
from hlo_tools.runtime.cuda.simulator import Simulator
from hlo_tools.runtime.cuda.simulator_traffic import GlobalTraffic, SharedTraffic

LANE = np.arange(32)
BASE = 1 << 20


def request(elements, nbytes, active=True):
    return np.where(active, BASE + elements * nbytes, 0)[None]


@pytest.mark.parametrize(
    ("elements", "nbytes", "active", "sectors", "used"),
    [
        (LANE, 4, True, 4, 128),
        (LANE + 1, 4, True, 5, 128),
        (LANE[::-1] * 2, 4, True, 8, 128),
        (LANE * 0, 2, True, 1, 2),
        (LANE, 16, LANE < 3, 2, 48),
    ],
)
def test_sectors(elements, nbytes, active, sectors, used):
    counts = GlobalTraffic()
    counts.count(request(elements, nbytes, active), nbytes)
    assert counts == GlobalTraffic(1, sectors, used)


@pytest.mark.parametrize(
    ("elements", "nbytes", "wavefronts", "conflicts"),
    [
        (LANE, 1, 1, 0),
        (LANE * 0, 4, 1, 0),
        (LANE * 2, 4, 2, 1),
        (LANE * 32, 4, 32, 31),
        (LANE * 33, 4, 1, 0),
        (LANE, 8, 2, 0),
        (LANE // 2, 8, 1, 0),
        (LANE % 16, 8, 2, 0),
        (LANE, 16, 4, 0),
        (LANE * 0, 16, 2, 0),
        (LANE * 2, 16, 8, 4),
    ],
)
def test_wavefronts(elements, nbytes, wavefronts, conflicts):
    counts = SharedTraffic()
    counts.count(request(elements, nbytes), nbytes, may_pair=True)
    assert counts == SharedTraffic(1, wavefronts, conflicts)


def traffic_of_divergent_loops(**modes):
    """In each of 3 by 4 iterations, a quarter of the lanes load. So no thread makes a warp's every request."""
    kernel = GridKernel(GpuModel(), 1, 1)
    b = GridBuilder(kernel, 64)
    tile, private = b.shared(64 * 8), b.stack(4)

    def iteration(carried):
        with b.loop(0, 4) as inner, b.when(b.compare("eq", b.op("lshr", b.lane, 3), inner)):
            b.store(private, b.load(b.offset(b.operand(0), b.global_thread, I32), I32))
        return [carried[0] + 1]

    b.while_loop([b.index(0)], lambda carried: b.compare("slt", carried[0], 3), iteration)
    b.barrier()
    b.store(b.offset(tile, b.thread * 2, I32), b.load(private, I32))
    b.launch(5)
    with simulator_assembler(GpuModel(), counted=True) as assembler:
        assembler.add_launch("k", kernel.launches[0])
        code = assembler.finish()
    simulator = Simulator(GpuModel.memory_bytes, **modes)
    simulator.load(code)["k"].launch([simulator.allocate(5 * 64 * 4), 0, 0])
    return simulator.traffic["k"]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_request_is_one_iteration_of_one_warp(reverse):
    traffic = traffic_of_divergent_loops(reverse=reverse)
    assert traffic.global_loads == GlobalTraffic(120, 120, 120 * 32)
    assert traffic.global_stores == GlobalTraffic()
    assert traffic.shared_stores == SharedTraffic(10, 20, 10)


def test_too_many_requests_are_an_error(monkeypatch):
    monkeypatch.setattr(simulator_traffic, "_CAPACITY", 16)
    with pytest.raises(HloError, match="too many to count"):
        traffic_of_divergent_loops()
