"""The schedules of dots, convolutions and attention that the backend offers an autotuner."""

import contextlib
import dataclasses
import random

import pytest

import hlo_tools
from hlo_tools.backend.cpu.backend import CpuBackend
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.schedules import ScheduleError
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cpu import PLATFORM
from hlo_tools.runtime.cpu.executor import CpuExecutor
from tests.backend.cpu.test_schedules import MODULES, fusion_of
from tests.generators.programs import assert_same, random_arguments


def dot(m, n, k):
    return f"""HloModule m  ENTRY main {{ x = f32[{m},{k}] parameter(0)  w = f32[{k},{n}] parameter(1)
        ROOT y = f32[{m},{n}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}} }}"""


CASES = {name: MODULES[name] for name in ("attention", "thin along K", "thin along N", "direct convolution")}
CASES["gemm"] = dot(130, 200, 90)


def offered(text, **target):
    backend, fusion = CpuBackend(dataclasses.replace(host_target(), **target)), fusion_of(text)
    default = backend.choose_schedule(fusion)
    return default, set(backend.alternative_schedules(fusion, default))


@pytest.mark.parametrize(("bits", "registers"), [(512, 32), (256, 16)])
def test_a_gemm_gets_other_tiles_with_the_same_bits_and_other_sums(bits, registers):
    default, others = offered(dot(960, 960, 960), vector_bits=bits, vector_registers=registers)
    same = {x for x in others if x.summation_order() == default.summation_order()}
    assert len({(x.tiles[0].rows, x.tiles[0].vectors) for x in same}) > 1
    assert len({(x.m_block, x.n_block) for x in same}) > 4
    assert others - same


@pytest.mark.parametrize("name", ["thin along N", "direct convolution"])
def test_other_kinds_are_offered(name):
    default, others = offered(CASES[name])
    assert {x.kind for x in others} == {default.kind, "gemm"}


class WanderingBackend(CpuBackend):
    """It takes two steps from the default, each to one of the schedules that are offered."""

    def choose_schedule(self, fusion):
        schedule, rng = super().choose_schedule(fusion), random.Random(0)
        for _ in range(2):
            others = [x for x in self.alternative_schedules(fusion, schedule) if x != schedule]
            for other in rng.sample(others, len(others)):
                with contextlib.suppress(ScheduleError):
                    self.emit_kernel(fusion, other)
                    schedule, self.has_moved = other, True
                    break
        return schedule


@pytest.mark.parametrize("name", CASES)
def test_offered_schedules_are_right(name):
    module, backend = hlo_tools.parse(CASES[name]), WanderingBackend(host_target())
    platform = dataclasses.replace(PLATFORM, compile=Compiler(lambda options: backend, CpuExecutor))
    arguments = random_arguments(module, 0)
    expected = hlo_tools.compile(module, platform="interpreter").run(arguments)
    assert_same(platform.build(module, Options()).run(arguments), expected)
    assert backend.has_moved
