"""Dots on the matrix unit against the interpreter. On a processor without one, they test the kernels that stand in."""

import dataclasses

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.cpu.amx import AmxSchedule, choose_amx
from hlo_tools.backend.llvm.host import host_target, target_for
from hlo_tools.ir.types import BF16
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import platform_for
from tests.backend.contraction_cases import matmul

WITH_AMX = target_for(
    "x86_64-unknown-linux-gnu",
    "sapphirerapids",
    frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl", "fma", "amx-tile", "amx-bf16", "amx-int8"}),
)


def results(module, args):
    return [hlo_tools.compile(module, platform=name).run(args)[0] for name in ("cpu", "interpreter")]


@pytest.mark.parametrize(
    ("x", "y", "result", "summed"),
    [
        ("bf16[2,70,131]", "bf16[2,131,301]", "f32[2,70,301]", (2, 1)),
        ("bf16[1,600,290]", "bf16[1,270,600]", "bf16[1,290,270]", (1, 2)),
        ("s8[1,7,1100]", "u8[1,200,1100]", "s32[1,7,200]", (2, 2)),
        ("u8[3,101,300]", "s8[3,101,40]", "s32[3,300,40]", (1, 1)),
    ],
)
def test_each_layout_and_type_with_ragged_edges_and_an_epilogue(x, y, result, summed):
    module = hlo_tools.parse(f"""HloModule m
    ENTRY main {{
      x = {x} parameter(0)
      y = {y} parameter(1)
      z = {result} parameter(2)
      product = {result} dot(x, y), lhs_batch_dims={{0}}, rhs_batch_dims={{0}},
        lhs_contracting_dims={{{summed[0]}}}, rhs_contracting_dims={{{summed[1]}}}
      ROOT sum = add(product, z)
    }}""")
    assert isinstance(choose_amx(module.entry.root.operands[0], WITH_AMX), AmxSchedule)
    rng = np.random.default_rng(0)
    args = [rng.integers(-128, 128, p.array.dims).astype(p.array.type.dtype) for p in module.entry.parameters]
    np.testing.assert_array_equal(*(x.astype(np.float64) for x in results(module, args)))


def test_subnormal_inputs_products_and_sums_are_kept():
    """Each case has a panel of rows and one of columns to itself."""
    x, y = np.zeros((160, 64)), np.zeros((64, 160))
    x[0, 0], y[0, 0] = 2.0**-130, 2.0**20
    x[32, 1], y[1, 32] = 2.0**20, 2.0**-130
    x[64, 2], y[2, 64] = 2.0**-70, 2.0**-70
    x[96, 3:5], y[3:5, 96] = np.array([129, 128]) * 2.0**-64, np.array([127, -128]) * 2.0**-63  # normal, but cancel
    x[128, 5], y[5, 128] = np.inf, -1
    args = [x.astype(BF16.dtype), y.astype(BF16.dtype)]
    actual, expected = results(hlo_tools.parse(matmul(160, 64, 160, types=("bf16", "f32"))), args)
    np.testing.assert_array_equal(actual, expected)
    assert list(np.diag(actual)[::32]) == [2.0**-110, 2.0**-110, 2.0**-140, -(2.0**-127), -np.inf]


def test_the_cores_change_no_bit_where_some_tiles_have_subnormals():
    module, rng = hlo_tools.parse(matmul(300, 200, 333, types=("bf16", "f32"))), np.random.default_rng(0)
    args = [rng.standard_normal(p.array.dims).astype(BF16.dtype) for p in module.entry.parameters]
    args[0][170, 3] = args[1][5, 250] = 2.0**-130
    targets = [dataclasses.replace(host_target(), cores=cores) for cores in (1, 32)]
    one, many = (platform_for(target).build(module, Options()).run(args)[0] for target in targets)
    assert one.tobytes() == many.tobytes()
    np.testing.assert_allclose(one, args[0].astype(np.float64) @ args[1].astype(np.float64), atol=1e-4)


@pytest.mark.parametrize("types", [("f32", "f32"), ("f16", "f32"), ("bf16", "f64"), ("s16", "s32"), ("s8", "f32")])
def test_other_types_stay_in_vector_registers(types):
    assert choose_amx(hlo_tools.parse(matmul(256, 256, 256, types=types)).entry.root, WITH_AMX) is None
