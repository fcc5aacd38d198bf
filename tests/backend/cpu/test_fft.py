"""Generated FFTs, held against transforms in a wider type."""

import dataclasses
import random

import numpy as np
import pytest
import scipy.fft

import hlo_tools
from hlo_tools.backend.cpu.backend import CpuBackend
from hlo_tools.backend.cpu.fft.schedule import AxisSchedule, FftSchedule
from hlo_tools.backend.cpu.kernels import emit_kernel
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.schedules import ScheduleError
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cpu import PLATFORM
from hlo_tools.runtime.cpu.executor import CpuExecutor
from tests.backend.cpu.test_schedules import MutatingBackend, chosen, fusion_of, stage
from tests.backend.indexed_cases import seeds

KINDS = ["FFT", "IFFT", "RFFT", "IRFFT"]
# The dimensions, of the real side if there is one, and how many of them are transformed.
CASES = {
    "length 1": ([3, 1], 1),
    "length 2": ([2], 1),
    "lanes across the batch": ([300, 120], 1),
    "four steps in the cache": ([3, 1680], 1),
    "four steps in phases": ([2**14 * 9], 1),
    "primes with no pass of their own": ([9, 11 * 127], 1),
    "Bluestein": ([2, 2 * 4099], 1),
    "Bluestein down columns": ([131, 18], 2),
    "three dimensions": ([2, 12, 20, 33], 3),
    "one pass in place": ([5, 12], 2),
    "a last length of 1": ([600, 1], 2),
}


def fft_module(kind, bits, dims, rank):
    half = [*dims[:-1], dims[-1] // 2 + 1] if kind == "IRFFT" else dims
    type, lengths = f"f{bits}" if kind == "RFFT" else f"c{2 * bits}", ",".join(map(str, dims[-rank:]))
    root = f"ROOT y = fft(x), fft_type={kind}, fft_length={{{lengths}}}"
    return f"HloModule m ENTRY main {{ x = {type}{half} parameter(0)  {root} }}"


def operand_for(module, seed=0):
    """The imaginary parts that IRFFT ignores are not zero."""
    shape, rng = module.entry.parameters[0].array, np.random.default_rng(seed)
    x = rng.normal(size=shape.dims) + (1j * rng.normal(size=shape.dims) if shape.type.is_complex else 0)
    return x.astype(shape.type.dtype)


def run_with(backend, module, x):
    platform = dataclasses.replace(PLATFORM, compile=Compiler(lambda _: backend, CpuExecutor))
    return platform.build(module, Options()).run([x])[0]


def assert_accurate(kind, bits, dims, rank, backend=None):
    module = hlo_tools.parse(fft_module(kind, bits, dims, rank))
    x = operand_for(module)
    y = run_with(backend or CpuBackend(host_target()), module, x)
    wide = x.astype(np.promote_types(x.dtype, np.float64 if bits == 32 else np.longdouble))
    exact = getattr(scipy.fft, f"{kind.lower()}n")(wide, dims[-rank:])
    assert np.linalg.norm((y - exact).ravel()) <= 4 * np.finfo(y.dtype).eps * np.linalg.norm(exact.ravel())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_the_error_is_a_few_roundings(name, kind):
    assert_accurate(kind, 32, *CASES[name])


@pytest.mark.parametrize(("kind", "length"), [("FFT", 1680), ("IRFFT", 2 * 4099), ("RFFT", 11 * 13)])
def test_so_it_is_in_double_precision(kind, length):
    assert_accurate(kind, 64, [9, length], 1)


@pytest.mark.parametrize("seed", seeds(4))
def test_a_mutated_schedule_is_refused_or_right(seed):
    rng = random.Random(seed)
    backend = MutatingBackend(host_target(), rng)
    assert_accurate(KINDS[seed % 4], 32, [rng.choice([1, 5, 16, 24, 131]) for _ in range(3)], 2, backend)
    assert backend.changes


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"radices": (6, 2)}, "a radix must be 2, 4, 8 or an odd number from 3 to 127, but is 6"),
        ({"radices": (4, 4)}, "the product of the radices must be 12, or from 23 to 96"),
        ({"chunk": 6}, "chunk must be from 1 to 5, but is 6"),
    ],
)
def test_a_refusal_says_what_is_wrong(changes, problem):
    axis = dataclasses.replace(AxisSchedule((), (4, 3), 1, 1, 1, False, 1), **changes)
    with pytest.raises(ScheduleError, match=problem):
        emit_kernel(fusion_of(fft_module("FFT", 32, [5, 12], 1)), FftSchedule((axis,)), host_target())


@pytest.mark.parametrize("length", [16, 15])
def test_irfft_ignores_the_imaginary_parts_of_the_mean_and_of_nyquist(length):
    module = hlo_tools.parse(fft_module("IRFFT", 32, [9, length], 1))
    executable, x = hlo_tools.compile(module), operand_for(module)
    (expected,) = executable.run([x])
    x.imag[:, [0, -1] if length % 2 == 0 else 0] = np.nan
    np.testing.assert_array_equal(executable.run([x])[0], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_fills_its_own_transform_and_no_other(kind):
    module = hlo_tools.parse(fft_module(kind, 32, [11, 120], 1))
    x = operand_for(module)
    x[4, 7] = np.nan
    (y,) = hlo_tools.compile(module).run([x])
    assert np.isnan(y[4]).all() and np.isfinite(np.delete(y, 4, 0)).all()


@pytest.mark.parametrize("dims", [[2**13], [2**14 * 9], [300, 120]])
def test_the_result_does_not_depend_on_the_machine(dims):
    module = hlo_tools.parse(fft_module("RFFT", 32, dims, 1))
    machines = [{"cores": 1, "l1_bytes": 1 << 13, "l2_bytes": 1 << 16}, {"cores": 96, "l2_bytes": 1 << 24}]
    backends = [CpuBackend(dataclasses.replace(host_target(), **machine)) for machine in machines]
    assert len({run_with(backend, module, operand_for(module)).tobytes() for backend in backends}) == 1


def test_one_long_transform_is_shared_among_tasks():
    text = fft_module("FFT", 32, [2**20], 1)
    kernel = emit_kernel(fusion_of(text), chosen(text), host_target())
    assert min(phase.tasks for phase in kernel.phases) >= 16
    assert len(kernel.constant_bytes) < 2**21 and kernel.workspace_bytes == 0


def test_a_loop_of_small_transforms_is_one_function():
    module = hlo_tools.parse("""HloModule m
    more { s = (s32[], c64[64]) parameter(0)  i = get-tuple-element(s), index=0  n = s32[] constant(18)
      ROOT r = compare(i, n), direction=LT }
    step { s = (s32[], c64[64]) parameter(0)  i = get-tuple-element(s), index=0  x = get-tuple-element(s), index=1
      one = s32[] constant(1)  j = add(i, one)  y = fft(x), fft_type=FFT, fft_length={64}  ROOT r = tuple(j, y) }
    ENTRY main { x = c64[64] parameter(0)  zero = s32[] constant(0)  s = tuple(zero, x)
      w = while(s), condition=more, body=step  ROOT y = get-tuple-element(w), index=1 }""")
    assert "function loop0" in stage("loops", PLATFORM.optimize(module, Options()))
    x = operand_for(module)
    (y,) = hlo_tools.compile(module).run([x])
    np.testing.assert_allclose(y / 64.0**9, np.roll(x[::-1], 1), atol=1e-5)  # two transforms reverse it
