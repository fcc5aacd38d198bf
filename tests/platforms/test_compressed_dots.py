"""Dots of block-scaled and sparse operands, against matrices that are written out."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.options import Options
from hlo_tools.passes.stablehlo.export import stablehlo_text
from tests.support import needs_xla

PLATFORMS = ["interpreter", "cpu"]
DIMENSIONS = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def times_identity(size, configs, *constants, opcode="dot-general", type="f32"):
    """Its result is the row that the first constant stands for."""
    lines = [f"c{n} = {text.replace(' ', ' constant({{', 1)}}}}})" for n, text in enumerate(constants)]
    lines += [f"identity = f32[{size},{size}] parameter(0)", f"converted = {type}[{size},{size}] convert(identity)"]
    operands = ", ".join(["c0", "converted", *(f"c{n}" for n in range(1, len(constants)))])
    return hlo_tools.parse("\n".join([*lines, f"y = {type}[1,{size}] {opcode}({operands}), {DIMENSIONS}, {configs}"]))


def row_of(module, platform):
    identity = np.eye(module.entry.root.array.dims[1], dtype=np.float32)
    return hlo_tools.compile(module, platform=platform).run([identity])[0][0].tolist()


def scaled(fields=""):
    return f"block_scaling_config={{lhs={{scale_idx=2{fields}}}}}"


def sparse(fields="sparsity=1x3 dimension=1 stride=1 idx=2"):
    return f"sparsity_config={{lhs={{{fields}}}}}"


ONES = "s4[1,8] 1,1,1,1,1,1,1,1"
ROWS = {
    "blocks": ([2, 2, 2, 2, 0, 0, 0, 0], scaled(), ONES, "f8e5m3fnu[1,2] 2,0"),
    "zero points": ([-2, 0, 10, 20], scaled(" zero_idx=3"), "u8[1,4] 0,1,4,5", "bf16[1,2] 2,10", "u8[1,2] 1,3"),
    "strides": ([1, 2, 1, 2, 3, 4, 3, 4], scaled(" strides=0x2 steps=0x1"), ONES, "f32[1,4] 1,2,3,4"),
    "steps": ([1, 1, 2, 2, 1, 1, 2, 2], scaled(" strides=0x4 steps=0x2"), ONES, "f32[1,2] 1,2"),
    "padding": ([1, 1, 1, 2, 2, 2, 3, 3], scaled(" block_sizes=1x3"), ONES, "f32[1,4] 1,2,3,nan"),
    "one huge block": ([5] * 8, scaled(f" block_sizes=1x{10**15}"), ONES, "f32[1,1] 5"),
    "groups": ([0, 0, 5, 6, 0, 0], sparse(), "f32[1,2] 5,6", "u2[1,2] 2,0"),
    "strided groups": (
        [0, 6, 0, 0, 5, 0],
        sparse("sparsity=1x3 dimension=1 stride=2 idx=2"),
        "f32[1,2] 5,6",
        "s8[1,2] 2,0",
    ),
    "an index out of range": ([0] * 6, sparse(), "f32[1,2] nan,6", f"s64[1,2] -1,{2**32}"),
    "a type without zero": ([0, 2, 0], sparse(), "f8e8m0fnu[1,1] 2", "s8[1,1] 1"),
    "zeros stay": (
        [0, 0, 8, 10, 0, 0],
        f"{sparse()}, block_scaling_config={{lhs={{scale_idx=3 zero_idx=4}}}}",
        "f32[1,2] 5,6",
        "s8[1,2] 2,0",
        "f32[1,1] 2",
        "f32[1,1] 1",
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_what_an_operand_stands_for(name):
    row, *form = ROWS[name]
    module = times_identity(len(row), *form)
    assert [row_of(module, platform) for platform in PLATFORMS] == [row, row]
    assert row_of(hlo_tools.parse(stablehlo_text(module, Options(), print)), "interpreter") == row


@pytest.mark.parametrize("platform", [*PLATFORMS, "cuda-sim", pytest.param("xla", marks=needs_xla)])
@pytest.mark.filterwarnings("ignore:.*our expansion")
def test_integers_wrap_under_the_opcode_dot(platform):
    module = times_identity(2, scaled(), "s32[1,2] 65537,3", "s32[1,1] 65537", opcode="dot", type="s32")
    assert row_of(module, platform) == [131073, 196611]


@pytest.mark.parametrize(
    ("problem", "size", "form"),
    [
        ("equal blocks", 8, (scaled(), ONES, "f32[1,3] 1,2,3")),
        ("too few", 8, (scaled(" block_sizes=1x3"), ONES, "f32[1,2] 1,2")),
        ("positive size", 8, (scaled(" block_sizes=1x0"), ONES, "f32[1,2] 1,2")),
        ("zero_idx=1 must name", 8, (scaled(" zero_idx=1"), ONES, "f32[1,2] 1,2")),
        ("dimensions of the scales", 8, (scaled(" zero_idx=3"), ONES, "f32[1,2] 1,2", "f32[1,1] 0")),
        ("names operand 3", 8, (scaled(), ONES, "f32[1,2] 1,2", "f32[1,1] 0")),
        ("contracting", 2, (sparse(), "f32[1,2] 5,6", "s8[1,2] 2,0")),
    ],
)
def test_bad_operands(problem, size, form):
    with pytest.raises(HloError, match=problem):
        hlo_tools.verify(times_identity(size, *form))


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        ("scale_subdimensions", scaled(" scale_subdimensions={{1},{0}}")),
        ("newer=1 .* is unknown", scaled(" newer=1")),
        ("do not tile", scaled(" strides=1x3 steps=1x1")),
        ("1xN", sparse("sparsity=2x4 dimension=1 stride=1 idx=2")),
    ],
)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_form_with_no_known_meaning_is_valid_but_does_not_run(problem, config, platform):
    module = times_identity(8, config, ONES, "s8[1,2] 1,2")
    hlo_tools.verify(module)
    assert config in module.to_text()
    with pytest.raises(UnsupportedError, match=problem):
        row_of(module, platform)


def test_rows_are_split_among_devices_with_their_scales():
    text = f"""HloModule m, num_partitions=2
    ENTRY main {{
      x = f32[4,4] parameter(0), sharding={{devices=[2,1]<=[2]}}
      w = f32[4,3] parameter(1), sharding={{replicated}}
      s = f32[4,2] parameter(2), sharding={{devices=[2,1]<=[2]}}
      ROOT y = f32[4,3] dot-general(x, w, s), {DIMENSIONS}, {scaled()}, sharding={{devices=[2,1]<=[2]}}
    }}"""
    x, w, s = (np.arange(4 * n, dtype=np.float32).reshape(4, n) for n in (4, 3, 2))
    split = hlo_tools.run_passes(hlo_tools.parse(text), ["sharding-propagation", "spmd-partitioning"]).to_text()
    assert "f32[2,3]{1,0} dot-general" in split and "all-" not in split
    (y,) = hlo_tools.compile(hlo_tools.parse(text), platform="cpu").run([x, w, s])
    assert y.tolist() == (x * s.repeat(2, 1) @ w).tolist()
