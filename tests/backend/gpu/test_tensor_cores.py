"""Dots and convolutions on tensor cores, on the simulator and before `ptxas`."""

import random
import re
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.compile import compile_module
from hlo_tools.backend.gpu.backend import SimulatorBackend
from hlo_tools.backend.gpu.contraction import choose_gemm
from hlo_tools.backend.gpu.device import device_for
from hlo_tools.backend.gpu.simulator import matrix_routines
from hlo_tools.ir.types import F16
from hlo_tools.options import Options
from hlo_tools.passes.fuse import gemm_padding
from hlo_tools.platforms import cuda_check
from hlo_tools.platforms.cuda import PLATFORM
from hlo_tools.runtime.cuda.executor import load_on
from hlo_tools.runtime.cuda.simulator import Simulator, load_on_simulator
from tests.backend.contraction_cases import arguments, matmul, module_text
from tests.backend.gpu.simulation import BACKEND, any_gemm_schedule, fusions_of, optimized, simulate
from tests.ptxas import assemble, needs_ptxas

BF16 = ("bf16", "bf16")
HIGH = ", operand_precision={high,high}"


def product(types, m, k, n, transposed="", attributes="", epilogue=False):
    lhs, rhs = [k, m] if "a" in transposed else [m, k], [n, k] if "b" in transposed else [k, n]
    dims = f"lhs_contracting_dims={{{'a' not in transposed:d}}}, rhs_contracting_dims={{{'b' in transposed:d}}}"
    return module_text(types, lhs, rhs, [m, n], f"dot(x, y), {dims}{attributes}", epilogue)


def convolution(types, inputs, outputs):
    operation = "convolution(x, y), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f"
    return module_text(types, [2, 5, 7, inputs], [3, 3, inputs, outputs], [2, 5, 7, outputs], operation)


def schedule_of(text, arch):
    entry = hlo_tools.parse(text).entry
    return choose_gemm(entry, entry.root, device_for(arch))


CASES = [
    ("7.0", "wmma", product(("f16", "f32"), 33, 72, 40, "b")),
    ("8.0", "wmma", product(BF16, 35, 45, 27, "a", epilogue=True)),
    ("8.0", "wmma", product(("s8", "s8"), 40, 80, 48)),
    ("8.0", "wmma", product(("f32", "f32"), 36, 44, 28, "ab", HIGH)),
    ("8.0", "wmma", convolution(BF16, 8, 24)),
    ("9.0a", "wgmma", product(BF16, 72, 456, 40, epilogue=True)),
    ("9.0a", "wgmma", product(("f8e4m3fn", "f32"), 24, 136, 72, "ab")),
]


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_any_tiling_is_right(seed):
    arch, unit, text = CASES[seed]
    module, device = hlo_tools.parse(text), device_for(arch)
    args, fused = arguments(module), optimized(module)
    (fusion,) = fusions_of(fused)
    schedule = any_gemm_schedule(random.Random(seed), fusion, device, unit)
    for results in simulate(fused, args, {fusion.name: schedule}, SimulatorBackend(device)):
        for ours, right in zip(results, hlo_tools.compile(module, "interpreter").run(args), strict=True):
            np.testing.assert_array_equal(ours.astype(float), right.astype(float), err_msg=str(schedule))


@pytest.mark.parametrize(
    ("arch", "types", "attributes", "unit"),
    [
        ("7.0", ("f16", "f16"), "", "wmma"),
        ("7.0", ("s8", "s32"), "", "fma"),
        ("7.5", ("u8", "s32"), "", "wmma"),
        ("7.5", BF16, "", "fma"),
        ("9.0", BF16, "", "wmma"),
        ("9.0a", BF16, "", "wgmma"),
        ("9.0a", ("s16", "s32"), "", "fma"),
        ("9.0a", ("bf16", "f64"), "", "fma"),
        ("9.0a", ("f32", "f32"), "", "fma"),
        ("9.0a", ("f32", "bf16"), "", "fma"),
        ("9.0a", ("f32", "f32"), ", operand_precision={high,highest}", "fma"),
        ("9.0a", ("f32", "f32"), ", algorithm=dot_tf32_tf32_f32_x3", "fma"),
        ("9.0a", ("f32", "f32"), ", algorithm=dot_tf32_tf32_f32", "wmma"),
        ("8.0", ("f32", "f32"), HIGH, "wmma"),
        ("7.5", ("f32", "f32"), HIGH, "fma"),
    ],
)
def test_tensor_cores_take_only_what_they_hold_or_may_round(arch, types, attributes, unit):
    assert schedule_of(product(types, 2048, 2048, 2048, "", attributes), arch).tiling.unit == unit


def test_only_aligned_runs_are_copied_asynchronously():
    def copies(text, arch="8.0"):
        schedule = schedule_of(text, arch)
        return [(x.method == "async", x.width) for x in (schedule.lhs, schedule.rhs)]

    assert copies(product(BF16, 99, 1002, 1001)) == [(True, 2), (False, 1)]
    assert copies(convolution(BF16, 4, 64)) == [(True, 4), (True, 8)]
    assert copies(product(("f16", "f16"), 512, 512, 512), "7.5") == [(False, 8), (False, 8)]


@pytest.mark.parametrize(("size", "kernels"), [(256, 1), (2048, 2)])
def test_a_large_product_has_its_operand_converted_beforehand(size, kernels):
    parameter = f"y = bf16[{size},{size}] parameter(1)"
    text = product(BF16, size, size, size).replace(
        parameter, f"w = f32[{size},{size}] parameter(1) y = bf16[{size},{size}] convert(w)"
    )
    assert len(fusions_of(optimized(hlo_tools.parse(text)))) == kernels


def test_the_kernel_that_normalises_rows_stores_them_for_a_product():
    fused = optimized(
        hlo_tools.parse("""
    add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
    ENTRY main {
      x = f32[256,64] parameter(0)  y = f32[64,64] parameter(1)  zero = f32[] constant(0)
      sums = f32[256] reduce(x, zero), dimensions={1}, to_apply=add
      spread = f32[256,64] broadcast(sums), dimensions={0}
      centred = f32[256,64] subtract(x, spread)
      ROOT z = f32[256,64] dot(centred, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }""")
    )
    assert [x.array.dims for x in fusions_of(fused)] == [(256, 64)] * 2


def test_an_activation_is_the_epilogue_of_the_earlier_product():
    dot = "dot({}, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}".format
    text = f"ENTRY main {{ x = f32[64,64] parameter(0) a = {dot('x')} b = tanh(a) ROOT c = {dot('b')} }}"
    assert [x.op.calls.root.op.opcode for x in fusions_of(optimized(hlo_tools.parse(text)))] == ["tanh", "dot"]


def test_the_padding_of_k_does_not_reach_into_another_operand_of_a_concatenate():
    module = hlo_tools.parse("""
    product { x = bf16[32,8] parameter(0)  y = bf16[32,56] parameter(1)  joined = concatenate(x, y), dimensions={1}
      part = slice(joined), slice={[0:32], [8:48]}
      ROOT z = f32[32,32] dot(part, part), lhs_contracting_dims={1}, rhs_contracting_dims={1} }
    ENTRY main { x = bf16[32,8] parameter(0)  y = bf16[32,56] parameter(1)
      ROOT z = f32[32,32] fusion(x, y), kind=kOutput, calls=product }""")
    args = arguments(module)
    part = args[1][:, :40].astype(np.float32)
    np.testing.assert_array_equal(simulate(module, args, {})[0][0], part @ part.T)


def test_tf32_rounds_to_nearest_and_keeps_nans():
    x, y = np.zeros((32, 32), np.float32), np.eye(32, dtype=np.float32)
    x[0, 0], x[1, 1], x[2, 2] = 1 + 3 * 2**-12, 1 + 2**-12, np.uint32(0x7F800001).view(np.float32)
    (z,) = hlo_tools.compile(hlo_tools.parse(product(("f32", "f32"), 32, 32, 32, "", HIGH)), "cuda-sim").run([x, y])
    assert (z[0, 0], z[1, 1]) == (1 + 2**-10, 1) and np.isnan(z[2]).all()


@pytest.mark.parametrize(("arch", "unit"), [("8.0", "wmma"), ("9.0a", "wgmma")])
def test_copies_coalesce_and_meet_no_bank_conflict(arch, unit):
    module, device = hlo_tools.parse(matmul(64, 128, 64, types=BF16)), device_for(arch)
    fused, simulator = optimized(module), Simulator(device.memory_bytes)
    (fusion,) = fusions_of(fused)
    schedules = {fusion.name: any_gemm_schedule(random.Random(1), fusion, device, unit)}
    program = compile_module(fused, SimulatorBackend(device, counted=True), lambda x: x, schedules)
    load_on(simulator, program).run(arguments(module), False, None)
    traffic = next(iter(simulator.traffic.values()))
    assert traffic.global_loads.bytes_used == traffic.global_loads.bytes_fetched > 0
    assert traffic.shared_loads.bank_conflicts == traffic.shared_stores.bank_conflicts == 0


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize("types", [BF16, ("s8", "s32")], ids=["bf16", "s8"])
def test_odd_rows_of_a_large_dot_are_padded_for_asynchronous_copies(types, transposed):
    fusions = fusions_of(optimized(hlo_tools.parse(product(types, 701, 703, 705, transposed))))
    (gemm,) = (x for x in map(BACKEND.choose_schedule, fusions) if hasattr(x, "tiling"))
    assert (gemm.lhs.method, gemm.rhs.method) == ("async", "async")


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_padding_rows_changes_no_result(transposed, monkeypatch):
    monkeypatch.setattr(gemm_padding, "_is_large", lambda dot: True)
    module = hlo_tools.parse(product(("bf16", "f32"), 5, 7, 9, transposed))
    rng = np.random.default_rng(0)
    args = [rng.integers(-4, 5, x.array.dims).astype(ml_dtypes.bfloat16) for x in module.entry.parameters]
    args[0][1, 1] = args[1][2, 3] = np.inf
    padded = hlo_tools.run_passes(module, ["gemm-row-padder"])
    assert any(x.op.opcode == "pad" for x in padded.entry)
    np.testing.assert_array_equal(*(hlo_tools.compile(x, "interpreter").run(args)[0] for x in (padded, module)))


@needs_ptxas
@pytest.mark.parametrize(
    ("arch", "text", "wanted"),
    [
        ("80", product(("s8", "s32"), 64, 256, 64, "b"), r"cp\.async\.cg.*wmma\.mma\S*s8"),
        ("90a", product(BF16, 2048, 2048, 2048), r"\.extern \.shared.*fence\.proxy.*wgmma\.mma_async.*st\.global\.v4"),
    ],
    ids=["wmma", "wgmma"],
)
def test_ptxas_accepts(arch, text, wanted):
    ptx = PLATFORM.stage("ptx")(optimized(hlo_tools.parse(text)), Options.of({"arch": arch}))
    assert re.search(wanted, ptx, re.DOTALL)
    assemble(ptx, f"sm_{arch}")


@pytest.mark.parametrize(("arch", "element"), [("7.0", "f16"), ("7.5", "s8")])
def test_the_first_use_is_checked_where_shared_memory_is_small(arch, element, monkeypatch):
    monkeypatch.setattr(cuda_check, "GpuBackend", SimulatorBackend)
    monkeypatch.setattr(cuda_check, "load_on_gpu", load_on_simulator)
    assert cuda_check._works.__wrapped__(cuda_check._Form("wmma", element, True, False), device_for(arch))


def check_first_use(texts):
    """For `tests/runtime/test_cuda_driver.py`, under its mock driver. `texts` gets the PTX that is loaded."""

    def run(transposed):
        """Gives how many modules were loaded, and whether the last one uses tensor cores."""
        x, loaded = np.arange(1024).reshape(32, 32).astype(ml_dtypes.bfloat16), len(texts)
        executable = hlo_tools.compile(hlo_tools.parse(product(BF16, 32, 32, 32, transposed)), "cuda")
        assert (executable.run([x, np.eye(32, dtype=x.dtype)])[0] == x).all()
        return len(texts) - loaded, "wmma" in texts[-1]

    with warnings.catch_warnings(action="error"):
        assert [run(""), run("")] == [(3, True), (1, True)]
    misreading = mock.patch.dict(matrix_routines._TYPES, bf16=F16)
    with misreading, pytest.warns(RuntimeWarning, match="wmma on bf16 for sm_86 gives another result"):
        assert run("b") == (3, False)
