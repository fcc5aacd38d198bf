"""Prefetches and non-temporal stores in loop nests, and the alternatives that an autotuner is offered."""

import dataclasses

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.cpu.backend import CpuBackend
from hlo_tools.backend.cpu.kernels import choose_schedule, emit_kernel
from hlo_tools.backend.cpu.nest.schedule import NestSchedule
from hlo_tools.backend.llvm import machines
from hlo_tools.backend.llvm.host import host_target, target_for
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cpu import PLATFORM
from hlo_tools.runtime.cpu.executor import CpuExecutor
from tests.backend.cpu.test_nest import AVX2, SOFTMAX, fusions_of, llvm_of, module_of
from tests.backend.indexed_cases import seeds
from tests.generators.programs import assert_same, random_arguments, random_module

NEON = target_for("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))


def transpose(rows, columns, type="f32"):
    return (
        f"x = {type}[{columns},{rows}] parameter(0)  ROOT y = {type}[{rows},{columns}] transpose(x), dimensions={{1,0}}"
    )


def biased(rows, columns, width):
    return f"""x = f32[{rows},{width}] parameter(0)  b = f32[{columns}] parameter(1)
        s = f32[{rows},{columns}] slice(x), slice={{[0:{rows}], [0:{columns}]}}
        bs = f32[{rows},{columns}] broadcast(b), dimensions={{1}}  ROOT y = f32[{rows},{columns}] add(s, bs)"""


def prefetches(body):
    return llvm_of(*fusions_of(body)).count("call void @llvm.prefetch")


def test_only_long_streams_that_leave_the_cache_are_prefetched():
    assert prefetches(biased(100, 256, 256)) == 0
    assert prefetches(biased(100_000, 256, 256)) == 2  # not the bias
    assert prefetches(biased(100_000, 256, 4096)) == 1  # nor a narrow slice


def test_a_staged_row_prefetches_the_operand_and_the_result():
    (fusion,) = fusions_of(SOFTMAX.replace("256", "8192").replace("200", "1024"))
    schedule = dataclasses.replace(choose_schedule(fusion, AVX2), prefetch_bytes=0)
    text = module_text({"kernel": emit_kernel(fusion, schedule, AVX2).phases[0].function})
    lines = schedule.rows[0].loops[0].step // 16
    assert text.count("call void @llvm.prefetch") == 2 * lines > 0


@pytest.mark.parametrize(("target", "store", "fences"), [(AVX2, "vmovnt", 1), (NEON, "stnp", 0)], ids=["avx2", "neon"])
def test_a_large_transpose_stores_whole_lines_past_the_caches(target, store, fences):
    (fusion,) = fusions_of(transpose(2048, 2048, "f64"))
    kernel = emit_kernel(fusion, choose_schedule(fusion, AVX2), target)
    assembly = machines.assembly(module_text({"kernel": kernel.phases[0].function}), target)
    assert store in assembly and assembly.count("sfence") == fences
    for other in (transpose(256, 256), transpose(2048, 2050), transpose(4096, 4096, "s8")):
        assert not choose_schedule(*fusions_of(other), target).nontemporal


def test_on_amd_a_large_transpose_is_blocked_instead():
    zen = dataclasses.replace(AVX2, cpu="znver3")
    schedule = choose_schedule(*fusions_of(transpose(2048, 2048)), zen)
    assert (schedule.nontemporal, schedule.prefetch_bytes) == (False, 0)
    assert [(loop.kind, loop.task_size) for loop in schedule.loops] == [("tile", 256), ("vector", 64)]
    assert choose_schedule(*fusions_of(transpose(1 << 16, 1 << 16)), zen).tasks <= 1024


@dataclasses.dataclass
class StreamingBackend(CpuBackend):
    def choose_schedule(self, fusion):
        schedule = super().choose_schedule(fusion)
        if not isinstance(schedule, NestSchedule):
            return schedule
        rows = tuple(dataclasses.replace(row, prefetch_bytes=1) for row in schedule.rows)
        return dataclasses.replace(schedule, prefetch_bytes=1, rows=rows, nontemporal=True)


def results_with(backend, module, arguments):
    platform = dataclasses.replace(PLATFORM, compile=Compiler(lambda options: backend, CpuExecutor))
    return platform.build(module, Options()).run(arguments)


def assert_streaming_agrees(module, target):
    arguments = random_arguments(module, 0)
    expected = hlo_tools.compile(module, platform="interpreter").run(arguments)
    assert_same(results_with(StreamingBackend(target), module, arguments), expected)


@pytest.mark.parametrize("body", [transpose(70, 96), transpose(50, 72, "f64"), biased(40, 100, 120)])
def test_aligned_and_unaligned_rows_are_right(body):
    assert_streaming_agrees(module_of(body), dataclasses.replace(host_target(), cores=2, l2_bytes=1024))


@pytest.mark.parametrize("seed", seeds(2))
def test_so_is_a_random_program(seed):
    assert_streaming_agrees(random_module(seed), host_target())


def test_the_alternatives_of_a_transpose_are_valid():
    (fusion,) = fusions_of(transpose(500, 304))
    backend = CpuBackend(AVX2)
    offered = set(backend.alternative_schedules(fusion, backend.choose_schedule(fusion)))
    for schedule in offered:
        backend.emit_kernel(fusion, schedule)
    assert {x.loops[0].step for x in offered} == {4, 8, 16}
    assert any(x.nontemporal and x.loops[0].kind == "vector" for x in offered)


def test_large_results_start_in_a_huge_page_and_apart_in_their_low_bits():
    module = module_of(
        "x = f32[524288] parameter(0)  n = f32[524288] negate(x)  a = f32[524288] abs(x)  ROOT t = tuple(n, a)"
    )
    first, second = (x.ctypes.data % 2**21 for x in hlo_tools.compile(module).run([np.ones(524288, np.float32)]))
    assert max(first, second) < 2**16 and abs(first - second) >= 4096


def test_a_cheap_nest_is_divided_by_its_bytes_and_evenly_among_the_cores():
    def tasks(rows):
        return choose_schedule(*fusions_of(biased(rows, 256, 256)), dataclasses.replace(AVX2, cores=4)).tasks

    assert tasks(32) == 1
    assert tasks(480) == 8
