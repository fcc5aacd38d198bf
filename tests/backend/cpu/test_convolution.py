"""The direct convolution against the interpreter, and the choice of its schedule."""

import contextlib
import dataclasses
import math
import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.contractions import contraction_of, trip_count
from hlo_tools.analysis.convolutions import can_be_direct, mark_direct
from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.cpu.backend import CpuBackend
from hlo_tools.backend.cpu.convolution.choose import choose_convolution
from hlo_tools.backend.cpu.convolution.schedule import ConvolutionSchedule
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.schedules import ScheduleError
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cpu import PLATFORM
from hlo_tools.runtime.cpu.executor import CpuExecutor
from tests.backend.contraction_cases import arguments, module_text, random_convolution
from tests.backend.indexed_cases import seeds


def layer(image, features, taps, stride=1, groups=1, types=("f32", "f32")):
    """Channels-first, and padded to keep its size."""
    batch, channels, *sizes = image
    spatial, pad = "012"[: len(sizes)], taps // 2
    fields = {"size": taps, "stride": stride, "pad": f"{pad}_{pad}"}
    window = " ".join(f"{name}={'x'.join([str(value)] * len(sizes))}" for name, value in fields.items())
    labels = f"bf{spatial}_oi{spatial}->bf{spatial}"
    operation = f"convolution(x, y), window={{{window}}}, dim_labels={labels}, feature_group_count={groups}"
    result = [batch, features, *((size + 2 * pad - taps) // stride + 1 for size in sizes)]
    return module_text(types, image, [features, channels // groups, *[taps] * len(sizes)], result, operation, True)


def convolution_in(module):
    return next(filter(can_be_direct, module.entry), None)


@dataclasses.dataclass
class Recording(CpuBackend):
    """With `rng`, it tries random schedules until one is not refused."""

    rng: random.Random | None = None
    used: list = dataclasses.field(default_factory=list)

    def emit_kernel(self, fusion, schedule):
        if not isinstance(schedule, ConvolutionSchedule):
            return super().emit_kernel(fusion, schedule)
        while self.rng:
            with contextlib.suppress(ScheduleError):
                schedule = random_schedule(self.rng, contraction_of(hero_of(fusion.op.calls)))
                super().emit_kernel(fusion, schedule)
                break
        self.used.append(schedule)
        return super().emit_kernel(fusion, schedule)


def random_schedule(rng, c):
    inner = [loop.size for loop in c.m[rng.randrange(len(c.m) or 1) :]] or [1]
    block = rng.choice([inner[0], rng.randint(1, inner[0])]) * math.prod(inner[1:])
    k_block = rng.choice([trip_count(c.k), 16, rng.randint(1, trip_count(c.k))])
    halos, rows, tail = rng.randint(0, 2), rng.choice([1, 2, 4]), rng.random() < 0.5
    return ConvolutionSchedule(block, halos, k_block, rows, 2, tail, True, rng.randint(1, 3), rng.random() < 0.5, 2)


def schedules_that_agree(module, args=None, rng=None):
    backend, args = Recording(host_target(), rng), args or arguments(module)
    platform = dataclasses.replace(PLATFORM, compile=Compiler(lambda options: backend, CpuExecutor))
    expected = hlo_tools.compile(module, platform="interpreter").run(args)
    for x, y in zip(platform.build(module, Options()).run(args), expected, strict=True):
        np.testing.assert_array_equal(x.astype(np.float64), y.astype(np.float64))
    return backend.used


@pytest.mark.parametrize("seed", seeds(12))
def test_any_convolution_of_floats_can_be_direct(seed):
    rng = random.Random(seed)
    while not convolution_in(module := hlo_tools.parse(random_convolution(rng))):
        pass
    mark_direct(convolution_in(module))
    assert schedules_that_agree(module, rng=rng if seed % 4 else None)


LAYERS = {
    "small image": layer([1, 64, 7, 7], 92, 3),
    "pointwise": layer([1, 48, 14, 14], 24, 1),
    "strided stem": layer([2, 3, 30, 30], 8, 7, stride=2, types=("bf16", "bf16")),
    "filter": layer([2, 1, 5000], 1, 31),
    "stencil": layer([1, 1, 12, 14, 70], 1, 3, types=("f64", "f64")),
    "depthwise": layer([1, 24, 14, 14], 24, 7, groups=24),
}


@pytest.mark.parametrize("name", LAYERS)
def test_channels_first_layers_are_direct(name):
    assert schedules_that_agree(hlo_tools.parse(LAYERS[name]))


def test_a_padded_channels_last_image_is_transposed_in_tiles():
    operation = "convolution(x, y), window={size=3x3 pad=2_1x1_2}, dim_labels=b01f_01io->b01f"
    text = module_text(("f32", "f32"), [1, 9, 37, 40], [3, 3, 40, 3], [1, 10, 38, 3], operation)
    assert schedules_that_agree(hlo_tools.parse(text))


def test_an_infinity_meets_the_padding_and_no_dropped_sum():
    module = hlo_tools.parse(LAYERS["small image"])
    image, weights, bias = arguments(module)
    image[0, 0, 3, 6], weights[1, 2, 0, 0] = np.inf, np.inf
    (schedule,) = schedules_that_agree(module, [image, weights, bias])
    assert schedule.tail


def test_only_the_tasks_depend_on_cores_and_caches():
    instr = convolution_in(hlo_tools.parse(layer([1, 256, 14, 14], 256, 3)))
    small, large = (
        choose_convolution(instr, dataclasses.replace(host_target(), cores=cores, l2_bytes=cores << 18))
        for cores in (1, 16)
    )
    assert small.feature_parts == 1 < large.feature_parts
    assert dataclasses.replace(large, feature_parts=1, task_size=small.task_size) == small
