"""An unreduced value stays in terms, one for each device, until something needs the sum."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import S32
from tests.generators.instructions import random_instruction
from tests.generators.shardings import array_tilings, with_shardings

TERMS, SPLIT = "sharding={unreduced}", "sharding={devices=[2]<=[2]}"
DOT = "lhs_contracting_dims={0}, rhs_contracting_dims={0}"
AS_TERMS = f'custom_call_target="Sharding", {TERMS}'
CALLEES = f"""add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
more {{ s = (s32[], f32[2]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(3)
  ROOT go = pred[] compare(i, n), direction=LT }}
double {{ s = (s32[], f32[2]) parameter(0)  i = s32[] get-tuple-element(s), index=0  one = s32[] constant(1)
  j = s32[] add(i, one)  x = f32[2] get-tuple-element(s), index=1  y = f32[2] add(x, x)
  z = f32[2] custom-call(y), {AS_TERMS}  ROOT t = (s32[], f32[2]) tuple(j, z) }}"""
LINEAR = ["add", "subtract", "multiply", "divide", "select", "convert", "reshape", "transpose", "broadcast", "slice"]
LINEAR += ["reverse", "concatenate", "pad", "dynamic-slice", "dynamic-update-slice", "gather", "scatter", "reduce"]
LINEAR += ["dot", "convolution"]


def partitioned(module):
    return hlo_tools.run_passes(module, ["sharding-propagation", "spmd-partitioning"])


@pytest.mark.parametrize(
    ("stated", "body", "expected"),
    [
        (TERMS, "y = f32[2] copy(x)", [[1, 2], [3, 4]]),
        (TERMS, "r = f32[2] reverse(x), dimensions={0}  y = f32[2] subtract(x, r)", [[-1, 1], [-1, 1]]),
        (TERMS, "c = f32[2] constant({2, 3})  y = f32[2] multiply(c, x)", [[2, 6], [6, 12]]),
        (TERMS, "c = f32[2] constant({2, 3})  y = f32[2] add(c, x)", [[3, 5], [3, 4]]),
        (
            TERMS,
            """i = s32[] constant(0)  s = (s32[], f32[2]) tuple(i, x)
            w = (s32[], f32[2]) while(s), condition=more, body=double  y = f32[2] get-tuple-element(w), index=1""",
            [[8, 16], [24, 32]],
        ),
        (
            SPLIT,
            """z = f32[2] constant({10, 20})  i = s32[4] constant({0, 1, 1, 1})
            y = f32[2] scatter(z, i, x), update_window_dims={}, inserted_window_dims={0},
              scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add""",
            [[11, 22], [0, 7]],
        ),
        (SPLIT, "y = f32[4] copy(x)", [[1, 2, 0, 0], [0, 0, 3, 4]]),
        (SPLIT, "c = f32[] constant(10)  y = f32[] reduce(x, c), dimensions={0}, to_apply=add", [13, 7]),
        (SPLIT, f"d = f32[] dot(x, x), {DOT}  y = f32[] negate(d)", [-5, -25]),
    ],
    ids=["copy", "moved", "scaled", "shifted", "loop", "scatter", "shards", "reduce", "dot"],
)
def test_each_device_keeps_its_term(stated, body, expected):
    shape = f"f32{list(np.shape(expected)[1:])}"
    text = f"""HloModule m, num_partitions=2\n{CALLEES}\nENTRY main {{
        x = f32[{2 if stated == TERMS else 4}] parameter(0), {stated}
        {body}
        ROOT out = {shape} custom-call(y), {AS_TERMS} }}"""
    local = partitioned(hlo_tools.parse(text))
    assert not [x for x in local.instructions() if x.op.traits & Trait.COLLECTIVE]
    shards = [[np.float32([1, 2])], [np.float32([3, 4])]]
    results = hlo_tools.compile(local, "interpreter", partitioned=True).run_devices(shards)
    assert [x.tolist() for (x,) in results] == expected


def random_terms(x, tiling, rng):
    """A shard for each device. Integers add up exactly, in any order."""
    terms = [rng.integers(-3, 4, x.shape).astype(x.dtype) for _ in range(1, tiling.unreduced.count)]
    terms.insert(0, np.asarray(np.subtract(x, np.sum(terms, 0, x.dtype), dtype=x.dtype)) if terms else x)
    plain = type(tiling)(tiling.splits, tiling.manual)
    return [plain.shard_of(terms[n], device) for device, n in enumerate(tiling.unreduced.positions)]


def check_sums(opcode, seed):
    module, arguments = random_instruction(opcode, S32, seed)
    if not all(x.type.is_integer for instr in module.entry for x in instr.shape.arrays()):
        return
    module, devices = with_shardings(module, f"{opcode} {seed}", leaves_unreduced=True)
    inputs, rng = [t for x in module.entry.parameters for t in array_tilings(x, devices)], np.random.default_rng(seed)
    shards = [random_terms(x, tiling, rng) for x, tiling in zip(arguments, inputs, strict=True)]
    executable = hlo_tools.compile(partitioned(module), "interpreter", partitioned=True)
    results = executable.run_devices([[x[device] for x in shards] for device in range(devices)])
    for x, y in zip(executable.assemble(results), hlo_tools.compile(module, "interpreter").run(arguments), strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("opcode", LINEAR)
def test_the_terms_add_up_whatever_the_shardings(opcode):
    for seed in range(4):
        check_sums(opcode, seed)
