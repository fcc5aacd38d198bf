"""NEON's register tiles, and AArch64's levels. The tiles' loops run on any host, and their assembly is read."""

import dataclasses
import re

import pytest

import hlo_tools
from hlo_tools.backend.cpu.contraction.alternatives import full_tiles
from hlo_tools.backend.cpu.contraction.microkernel import Microkernel, _microkernel_function
from hlo_tools.backend.llvm import machines
from hlo_tools.backend.llvm.host import host_target, narrowed, target_for
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.backend.loop_ir.nodes import FLOAT
from hlo_tools.backend.target import Target
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import platform_for
from tests.backend.test_instruction_sets import DOT, NEON, assert_agrees, module_of

TILED = ["dot", "attention", "direct convolution"]


class WithNeonTiles(Target):
    has_fma_by_lane, fma_units = True, NEON.fma_units


ON_HOST = platform_for(WithNeonTiles(**vars(dataclasses.replace(host_target(), vector_bits=128, vector_registers=32))))


def loops_by_lane(assembly):
    """The innermost loops that multiply by a vector's last lane."""
    loops = re.finditer(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\tb\.\w+\t\1$", assembly, re.MULTILINE | re.DOTALL)
    return [loop[2] for loop in loops if re.search(r"fmla.*\.s\[3\]", loop[2])]


def assembly_of(module, target):
    platform = platform_for(target)
    return platform.stage("asm")(platform.optimize(module, Options()), Options())


@pytest.mark.parametrize("shape", TILED)
def test_tiles_multiply_by_lane_and_spill_nothing(shape):
    loops = loops_by_lane(assembly_of(module_of(shape), NEON))
    assert loops and not any(re.search(r"\b[qds]\d+, \[sp", loop) for loop in loops)


def test_the_tiles_of_the_autotuner_spill_nothing_either():
    tiles = full_tiles(NEON)
    assert {(5, 4), (7, 3)} <= {(x.rows, x.vectors) for x in tiles}
    for tile in tiles:
        function = _microkernel_function(
            NEON, Microkernel(FLOAT.vector(4), tile.rows, tile.vectors, is_contiguous=True)
        )
        (loop,) = loops_by_lane(machines.assembly(module_text({"f": function}), NEON))
        assert "[sp" not in loop and loop.count("fmla") == 4 * tile.rows * tile.vectors


@pytest.mark.parametrize("shape", TILED)
def test_the_tiles_are_right(shape):
    assert_agrees(module_of(shape), platform=ON_HOST)


@pytest.mark.parametrize(("type", "m", "k", "n"), [("f32", 41, 34, 20), ("f64", 33, 65, 39), ("s32", 40, 3, 40)])
def test_k_need_not_be_whole_vectors(type, m, k, n):
    operands = f"x = {type}[{m},{k}] parameter(0)  y = {type}[{k},{n}] parameter(1)"
    module = hlo_tools.parse(f"HloModule m ENTRY e {{ {operands}  r = {type}[{m},{n}] dot(x, y), {DOT} }}")
    assert_agrees(module, platform=ON_HOST)


WITH_SVE2 = "aarch64-unknown-linux-gnu", "neoverse-v2", frozenset({"neon", "lse", "sve", "sve2", "sve-aes", "f32mm"})


@pytest.mark.parametrize(("level", "has_sve"), [("", True), ("AVX2", True), ("SVE", True), ("NEON", False)])
def test_neon_leaves_sve_out(level, has_sve):
    module = hlo_tools.parse("HloModule m ENTRY e { x = s64[64] parameter(0)  r = s64[64] multiply(x, x) }")
    assembly = assembly_of(module, target_for(WITH_SVE2[0], *narrowed(*WITH_SVE2, level)))
    assert bool(re.search(r"\bz\d+\.d", assembly)) == has_sve


def test_sve_leaves_sve2_out():
    assert narrowed(*WITH_SVE2, "SVE") == ("generic", {"neon", "lse", "sve", "f32mm"})
