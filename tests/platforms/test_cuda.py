"""The cuda platforms: control flow and host calls around kernels, and what travels between host and device."""

import dataclasses
import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.cpu.kernels import HERO_KERNELS as CPU_HERO_KERNELS
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernels import HERO_KERNELS
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.cuda import PLATFORM, SIMULATED
from hlo_tools.platforms.isolation.remote import guarded
from hlo_tools.runtime.cuda import gpu
from hlo_tools.runtime.cuda.simulator import Simulator
from hlo_tools.runtime.device_buffer import DeviceBuffer
from tests.backend.backends import on_driver
from tests.generators.loops import random_loops
from tests.runtime import cuda_checks as checks

LOOP = """HloModule loop, input_output_alias={ {}: (1, {}, may-alias) }
more { s = (s32[], f32[300]) parameter(0)  n = s32[] get-tuple-element(s), index=0  zero = s32[] constant(0)
  ROOT more = pred[] compare(n, zero), direction=GT }
step { s = (s32[], f32[300]) parameter(0)  n = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
  x = f32[300] get-tuple-element(s), index=1  r = f32[300] reverse(x), dimensions={0}  y = f32[300] add(r, r)
  m = s32[] subtract(n, one)  ROOT t = (s32[], f32[300]) tuple(m, y) }
ENTRY main { n = s32[] parameter(0)  x = f32[300] parameter(1)  s = (s32[], f32[300]) tuple(n, x)
  w = (s32[], f32[300]) while(s), condition=more, body=step  ROOT y = f32[300] get-tuple-element(w), index=1 }"""
SWITCH = """HloModule switch
a { x = f32[300] parameter(0)  ROOT y = f32[300] negate(x) }
b { ROOT x = f32[300] parameter(0) }
c { x = f32[300] parameter(0)  ROOT y = f32[300] multiply(x, x) }
ENTRY main { n = s32[] parameter(0)  x = f32[300] parameter(1)
  ROOT y = f32[300] conditional(n, x, x, x), branch_computations={a, b, c} }"""
X = np.arange(300, dtype=np.float32)
OTHERS = {
    "library": (
        """x = f32[2,2] parameter(0)  y = f32[2,2] add(x, x)  c = f32[2,2] cholesky(y), lower=true
        ROOT n = f32[2,2] negate(c)""",
        [np.float32([[2, 1], [1, 5]])],
    ),
    "fft": ("x = c64[4] parameter(0)  ROOT y = c64[4] fft(x), fft_type=FFT, fft_length={4}", [np.complex64(X[:4])]),
    "dynamic": ("x = f32[<=300] parameter(0)  ROOT y = f32[<=300] add(x, x)", [X[:7]]),
    "no kernel": (
        """x = f32[300] parameter(0)  e = f32[0] parameter(1)  c = s8[3] constant({1, 2, 3})
        ROOT t = (f32[300], s8[3], f32[0], f32[300]) tuple(x, c, e, x)""",
        [X, X[:0]],
    ),
}


class Counting:
    def __init__(self):
        self.calls, self._driver = Counter(), Simulator(GpuModel.memory_bytes)

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self._driver, name)


def simulated(text):
    return hlo_tools.compile(hlo_tools.parse(text), "cuda-sim")


@pytest.fixture(scope="module")
def loop():
    return simulated(LOOP)


def test_the_host_drives_a_loop_and_leaves_the_arguments_alone(loop):
    x = X.copy()
    for iterations in (0, 1, 4):
        np.testing.assert_array_equal(loop.run([np.int32(iterations), x])[0], X[:: (-1) ** iterations] * 2**iterations)
    np.testing.assert_array_equal(x, X)


def test_runs_on_several_threads_keep_apart(loop):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: loop.run([np.int32(6), X + n])[0], range(16)))
    np.testing.assert_array_equal(results, [(X + n) * 64 for n in range(16)])


def test_a_branch_out_of_range_is_the_last():
    executable = simulated(SWITCH)
    for n, expected in {0: -X, 1: X, 2: X * X, 3: X * X, -1: X * X}.items():
        np.testing.assert_array_equal(executable.run([np.int32(n), X])[0], expected)


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_kernel(name):
    body, args = OTHERS[name]
    module = hlo_tools.parse(f"HloModule m\nENTRY main {{ {body} }}")
    actual, expected = (hlo_tools.compile(module, platform).run(args) for platform in ("cuda-sim", "interpreter"))
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


def test_buffers_stay_on_the_device_from_one_program_to_the_next(loop):
    memory, shape = SIMULATED.device_memory(Options()), loop.device_executor.program.results[0]
    two, x = (DeviceBuffer.holding(memory, np.asarray(array)) for array in (np.int32(2), X))
    (y,) = loop.device_executor.enqueue([two, x])
    (z,) = simulated(SWITCH).device_executor.enqueue([two, y])
    np.testing.assert_array_equal([buffer.read(shape) for buffer in (x, y, z)], [X, X * 4, X * X * 16])
    assert loop.device_executor.enqueue([two, x], donated=[1]) == [x]
    np.testing.assert_array_equal(x.read(shape), X * 4)


def test_a_buffer_that_is_given_twice_is_not_overwritten():
    executor = simulated(checks.STEP).device_executor
    x, _, b = (DeviceBuffer.holding(executor.memory, array) for array in checks.STEP_ARGUMENTS)
    assert x not in executor.enqueue([x, x, b], donated=[0])


def test_all_memory_is_freed():
    driver = Counting()
    on_driver(SIMULATED.optimize(hlo_tools.parse(LOOP), Options()), GpuModel(), driver).run([np.int32(9), X])
    gc.collect()
    assert driver.calls["allocate"] == driver.calls["free"] > 0
    assert (driver.calls["upload"], driver.calls["download"]) == (2, 2)  # the last predicate, and the result


def test_a_sharded_module_runs():
    module = hlo_tools.parse("""HloModule m, num_partitions=2
    add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
    ENTRY main { x = f32[300] parameter(0), sharding={devices=[2]<=[2]}  zero = f32[] constant(0)
      ROOT y = f32[] reduce(x, zero), dimensions={0}, to_apply=add }""")
    assert "f32[150]" in SIMULATED.optimize(module, Options()).to_text()
    assert hlo_tools.compile(module, "cuda-sim").run([X])[0] == X.sum()


def test_every_hero_has_a_kernel():
    assert HERO_KERNELS.keys() == CPU_HERO_KERNELS.keys() - {ops.CustomCall, ops.Fft}  # those run on the host


def test_what_no_launch_can_hold_is_named(monkeypatch):
    monkeypatch.setattr("hlo_tools.backend.gpu.kernel.MAX_STACK_BYTES", -1)
    with pytest.raises(hlo_tools.HloError, match=r"topk %best.* bytes of stack"):
        simulated("HloModule m\nENTRY main { x = f32[99] parameter(0)  ROOT best = (f32[3], s32[3]) topk(x), k=3 }")


def test_fusion_follows_the_device(tmp_path):
    """A sine that is read twice is worth computing twice only where memory is slow."""
    module = hlo_tools.parse("""HloModule m
    ENTRY main { x = f32[4000000] parameter(0)  s = f32[4000000] sine(x)
      ROOT y = f32[2,4000000] broadcast(s), dimensions={1} }""")

    def fusions(bandwidth):
        config = Path(tmp_path, "device.txtpb")
        config.write_text(f"gpu_device_info {{ cuda_compute_capability {{ major: 8 }} memory_bandwidth: {bandwidth} }}")
        optimized = PLATFORM.optimize(module, Options.of({"xla_gpu_target_config_filename": config}))
        return sum(isinstance(x.op, ops.Fusion) for x in optimized.entry)

    assert (fusions(10**11), fusions(10**14)) == (1, 2)


@pytest.mark.parametrize(("present", "arch"), [((8, 6), "sm_86"), ((9, 0), "sm_90a"), ((14, 0), "sm_121")])
def test_code_is_for_the_gpu_that_is_there(monkeypatch, present, arch):
    monkeypatch.setattr(gpu, "gpu_architecture", lambda: present)
    assert PLATFORM.for_running(Options()).arch == arch
    assert PLATFORM.for_running(Options(arch="8.0")).arch == "8.0"


def test_a_child_process_compiles_for_the_gpu_that_is_there(monkeypatch):
    def compile(module, options):
        raise HloError(f"asked for {options.arch}")

    monkeypatch.setattr(gpu, "gpu_architecture", lambda: (8, 6))
    platform = guarded(dataclasses.replace(PLATFORM, compile=compile), timeout=60)
    with pytest.raises(HloError, match="asked for sm_86"):
        platform.build(hlo_tools.parse(LOOP), Options())


def test_random_loops_and_branches():
    rng = random.Random(0)
    for _ in range(6):
        module = hlo_tools.parse(random_loops(rng))
        args = [np.int32([3, -1, 4]), np.int32([2, 7, 1]), np.int32(rng.randint(0, 3))]
        actual, expected = (hlo_tools.compile(module, platform).run(args) for platform in ("cuda-sim", "interpreter"))
        np.testing.assert_equal(actual, expected)


def test_f16_conversions_are_exact_and_keep_the_sign_of_a_nan():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    floats = (np.arange(2**16, dtype=np.uint32) << 16 | 0x1000).view(np.float32)  # ties, where f16 is normal
    wide, narrow = simulated("""ENTRY main { h = f16[65536] parameter(0)  f = f32[65536] parameter(1)
        w = f32[65536] convert(h)  n = f16[65536] convert(f)  ROOT t = (f32[65536], f16[65536]) tuple(w, n) }""").run(
        [halves, floats]
    )
    with np.errstate(all="ignore"):
        for actual, given in ((wide, halves), (narrow, floats)):
            np.testing.assert_array_equal(actual, given.astype(actual.dtype))
            np.testing.assert_array_equal(np.signbit(actual), np.signbit(given))
