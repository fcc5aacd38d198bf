"""The GEMM kernel against the interpreter, and the choice of its schedule."""

import contextlib
import dataclasses
import itertools
import math
import random
from functools import partial
from typing import get_args

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis import contractions
from hlo_tools.analysis.fusions import hero_of
from hlo_tools.backend.cpu.backend import CpuBackend
from hlo_tools.backend.cpu.contraction import GemmSchedule, choose_contraction, narrow_integers
from hlo_tools.backend.cpu.contraction.cost_model import OperandReads
from hlo_tools.backend.cpu.contraction.layouts import with_affine_k
from hlo_tools.backend.cpu.contraction.schedule import KeptOperand, LhsLayout, RegisterTile, RhsLayout
from hlo_tools.backend.cpu.kernels import emit_kernel
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.schedules import ScheduleError, read_schedules, schedules_text
from hlo_tools.ir.types import BF16, F32
from hlo_tools.options import Options
from hlo_tools.passes.expand import dilations
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cpu import PLATFORM, platform_for
from hlo_tools.runtime.cpu.executor import CpuExecutor
from tests.backend.contraction_cases import arguments, matmul, module_text, random_convolution, random_dot, shuffled
from tests.backend.cpu.test_nest import AVX2


def assert_agrees(text, args=None, platform=PLATFORM):
    module = hlo_tools.parse(text)
    args = args or arguments(module)
    expected = hlo_tools.compile(module, platform="interpreter").run(args)
    actual = platform.build(module, Options()).run(args)
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(x.astype(np.complex128), y.astype(np.complex128), err_msg=text)


def chosen(text, target=None):
    entry = hlo_tools.parse(text).entry
    return choose_contraction(entry, hero_of(entry) or entry.root, target or host_target())


def platform_trying(schedules):
    """It emits each GEMM by the first of `schedules(fusion, the default)` that is not refused."""

    class Trying(CpuBackend):
        def emit_kernel(self, fusion, schedule):
            for candidate in schedules(fusion, schedule) if isinstance(schedule, GemmSchedule) else [schedule]:
                with contextlib.suppress(ScheduleError):
                    return super().emit_kernel(fusion, candidate)
            pytest.fail("every schedule was refused")

    return dataclasses.replace(PLATFORM, compile=Compiler(lambda options: Trying(host_target()), CpuExecutor))


def random_schedules(rng, fusion, default):
    def block(loops):
        """Its size, and about how many there are."""
        inner = [loop.size for loop in loops[rng.randrange(len(loops) or 1) :]] or [1]
        size = rng.choice([inner[0], rng.randint(1, inner[0])]) * math.prod(inner[1:])
        return size, contractions.trip_count(loops) // size

    c, swap = with_affine_k(contractions.contraction_of(hero_of(fusion.op.calls))), rng.random() < 0.5
    if count := 2 * default.pmaddwd + 4 * default.vnni:
        c = narrow_integers.with_packed_words(c, narrow_integers.packable_loop(c, count), count)
    (m, rows), (n, columns), (k, most_splits) = map(block, (c.n, c.m, c.k) if swap else (c.m, c.n, c.k))
    split_k = rng.choice([1, rng.randint(1, most_splits)])
    tasks = rng.randint(1, rows * columns * split_k)
    tiles = (RegisterTile(6, 2, rng.choice([0, 4])), RegisterTile(8, 1, rng.choice([0, 4, 6])))
    layouts = itertools.product([True, False], get_args(RhsLayout), shuffled(rng, get_args(LhsLayout)))
    keep = rng.choice(get_args(KeptOperand)) if split_k == 1 else "neither"
    rest = split_k, tasks, rng.random() < 0.5, default.vnni, rng.random() < 0.5, keep
    for in_result, rhs, lhs in layouts:
        yield GemmSchedule(default.pmaddwd, swap, m, n, k, tiles, lhs, rhs, in_result, *rest)


def recurrence(rows, size, product, type="f32", transposed=False):
    h = f"{type}[{size},{rows}]" if transposed else f"{type}[{rows},{size}]"
    w = f"{type}[{size},{size}]"
    return f"""HloModule m
    step {{
      state = (s32[], {h}, {w}) parameter(0)
      i = get-tuple-element(state), index=0
      h = get-tuple-element(state), index=1
      w = get-tuple-element(state), index=2
      one = s32[] constant(1)
      next = add(i, one)
      product = {product}
      squashed = sign(product)
      ROOT out = tuple(next, squashed, w)
    }}
    more {{
      state = (s32[], {h}, {w}) parameter(0)
      i = get-tuple-element(state), index=0
      steps = s32[] constant(21)
      ROOT less = compare(i, steps), direction=LT
    }}
    ENTRY main {{
      h = {h} parameter(0)
      w = {w} parameter(1)
      zero = s32[] constant(0)
      start = tuple(zero, h, w)
      loop = while(start), condition=more, body=step
      ROOT last = get-tuple-element(loop), index=1
    }}"""


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("generate", [random_dot, random_convolution])
def test_random_contractions(generate, seed, monkeypatch):
    """Random schedules give small arrays many cache blocks, overlapping ones, and split-K."""
    rng = random.Random(seed)
    monkeypatch.setattr(contractions, "_LEAST_PRODUCTS", 1)  # which dots are GEMMs is settled before any schedule
    monkeypatch.setattr(contractions, "_LEAST_MATRIX_PRODUCTS", 1)
    assert_agrees(generate(rng), platform=platform_trying(partial(random_schedules, rng)))


@pytest.mark.parametrize("seed", range(20))
def test_images_with_holes_by_phases(seed, monkeypatch):
    monkeypatch.setattr(dilations, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(dilations, "_LEAST_GAIN", 0)
    assert_agrees(random_convolution(random.Random(seed), is_gradient=True))


@pytest.mark.parametrize("operand", [0, 1])
def test_an_infinity_meets_the_holes_and_no_other_zeros(operand, monkeypatch):
    monkeypatch.setattr(dilations, "_LEAST_PRODUCTS", 1)
    operation = "convolution(x, y), window={size=5 pad=3_2 lhs_dilate=2}, dim_labels=b0f_0io->b0f"
    text = module_text(("f32", "f32"), [1, 40, 3], [5, 3, 4], [1, 80, 4], operation)
    args = arguments(hlo_tools.parse(text))
    args[operand][0, 1, 1] = np.inf
    assert_agrees(text, args)


@pytest.mark.parametrize("epilogue", [False, True])
@pytest.mark.parametrize("sizes", [(301, 703, 277), (3, 500, 1000), (1000, 37, 5), (9, 20011, 7), (256, 1024, 128)])
def test_large_and_thin_products(sizes, epilogue):
    assert_agrees(matmul(*sizes, epilogue))


@pytest.mark.parametrize("epilogue", [False, True])
@pytest.mark.parametrize("sizes", [(4, 130, 1531), (8, 301, 517), (4, 900, 100), (2, 5000, 21)])
def test_few_rows_get_whole_vectors_of_columns_which_need_no_packing(sizes, epilogue):
    assert chosen(matmul(*sizes), AVX2).rhs == "in_place"  # with 4 lanes the rows fill vectors, and a swap is as good
    assert_agrees(matmul(*sizes, epilogue))


@pytest.mark.parametrize(("bits", "registers"), [(128, 16), (128, 32), (512, 32)])
def test_the_tiles_of_other_processors(bits, registers):
    """LLVM splits vectors that this processor lacks."""
    other = platform_for(dataclasses.replace(host_target(), vector_bits=bits, vector_registers=registers))
    assert_agrees(matmul(45, 70, 101, epilogue=True), platform=other)
    assert_agrees(matmul(45, 71, 101, types=("s8", "s32")), platform=other)
    assert_agrees(recurrence(7, 150, "dot(h, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}"), platform=other)


@pytest.mark.parametrize(
    ("rows", "size", "type", "operands", "summed"),
    [(8, 144, "f32", "h, w", (1, 0)), (3, 131, "f64", "h, w", (1, 1)), (20, 650, "f32", "w, h", (0, 0))],
)
def test_weights_that_are_packed_before_a_loop(rows, size, type, operands, summed):
    product = f"dot({operands}), lhs_contracting_dims={{{summed[0]}}}, rhs_contracting_dims={{{summed[1]}}}"
    assert_agrees(recurrence(rows, size, product, type, transposed=operands == "w, h"))


@pytest.mark.parametrize("types", ["s4 s4", "s8 s8", "u8 u8", "s8 u8", "u8 s8", "s16 s16", "u16 u16"])
def test_narrow_integers_over_their_whole_range(types):
    left, right = types.split()
    text, rng = matmul(33, 67, 40, types=(left, "s32")), np.random.default_rng(0)
    text = text.replace(f"{left}[67,40]", f"{right}[67,40]")
    arrays = [p.array for p in hlo_tools.parse(text).entry.parameters]
    assert [array.type.name for array in arrays] == [left, right]
    x, y = (rng.integers(*array.type.limits, array.dims, endpoint=True).astype(array.type.dtype) for array in arrays)
    x[0], y[:, 0] = arrays[0].type.limits[0], arrays[1].type.limits[0]
    assert_agrees(text, [x, y])


@pytest.mark.parametrize("sizes", [(2, 3, 2), (2, 1, 2), (33, 40, 35)])
@pytest.mark.parametrize("types", [("f32", "s32"), ("bf16", "s8"), ("c64", "f32")])
def test_operands_are_not_narrowed_before_they_are_multiplied(types, sizes):
    text = matmul(*sizes, types=types)
    assert_agrees(text, [(x * 0.75).astype(x.dtype) for x in arguments(hlo_tools.parse(text))])


def test_a_transposed_operand_is_read_through_its_transpose():
    assert_agrees("""HloModule m
    ENTRY main {
      heads = f32[2,4,24,200] parameter(0)
      weights = f32[96,72] parameter(1)
      turned = f32[2,200,4,24] transpose(heads), dimensions={0,3,1,2}
      x = f32[2,200,96] reshape(turned)
      ROOT product = f32[2,200,72] dot(x, weights), lhs_contracting_dims={2}, rhs_contracting_dims={0}
    }""")


def test_heads_that_are_joined_are_read_in_place_in_one_block():
    text = """HloModule m
    ENTRY main {
      heads = f32[5,900,64] parameter(0)
      weights = f32[320,512] parameter(1)
      turned = f32[900,5,64] transpose(heads), dimensions={1,0,2}
      x = f32[900,320] reshape(turned)
      ROOT product = f32[900,512] dot(x, weights), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }"""
    assert (chosen(text).lhs, chosen(text).k_block) == ("in_place", 320)
    assert_agrees(text)


def test_operands_that_are_views_or_computed():
    text = """HloModule m
    ENTRY main {
      stack = f32[3,64,48] parameter(0)
      i = s32[] parameter(1)
      u = f32[40,24] parameter(2)
      v = f32[40,40] parameter(3)
      zero = s32[] constant(0)
      layer = f32[1,64,48] dynamic-slice(stack, i, zero, zero), dynamic_slice_sizes={1,64,48}
      matrix = f32[64,48] reshape(layer)
      flipped = f32[64,48] reverse(matrix), dimensions={0}
      negated = f32[40,40] negate(v)
      joined = f32[40,64] concatenate(u, negated), dimensions={1}
      ROOT product = f32[40,48] dot(joined, flipped), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }"""
    stack, _, u, v = arguments(hlo_tools.parse(text))
    for i in (1, 7):
        assert_agrees(text, [stack, np.array(i, np.int32), u, v])


def test_infinities_and_nans_reach_only_their_own_sums():
    text = matmul(37, 45, 29)
    x, y = arguments(hlo_tools.parse(text))
    x[36, 44], y[0, 28], y[7, 3] = np.inf, np.nan, -np.inf
    assert_agrees(text, [x, y])


@pytest.mark.parametrize(("sizes", "tiled"), [((64, 64, 64), True), ((1, 2048, 2048), False), ((4, 4, 4), False)])
def test_only_products_that_reuse_their_operands_are_tiled(sizes, tiled):
    assert contractions.is_worth_tiling(hlo_tools.parse(matmul(*sizes)).entry.root) == tiled


def test_partial_sums_take_little_memory():
    assert chosen(matmul(512, 100_000, 512)).split_k == 1


def test_many_rows_share_a_packed_rhs_unless_each_core_gets_few():
    two, many = (dataclasses.replace(host_target(), l2_bytes=2 << 20, cores=cores) for cores in (2, 256))
    assert [chosen(matmul(4000, 192, 192), target).keep for target in (two, many)] == ["rhs", "neither"]


@pytest.mark.parametrize(("keep", "m_block", "n_block"), [("rhs", 12, 192), ("rhs", 12, 64), ("lhs", 384, 16)])
def test_an_operand_that_threads_keep_is_packed_again_in_each_run(keep, m_block, n_block):
    tasks, tiles = 384 // m_block * (192 // n_block), (RegisterTile(6, 1),)
    schedule = GemmSchedule(False, False, m_block, n_block, 50, tiles, "packed", "packed_panels", False, 1, tasks)
    module, rng = hlo_tools.parse(matmul(384, 140, 192)), np.random.default_rng(0)
    platform = platform_trying(lambda fusion, default: [dataclasses.replace(schedule, keep=keep)])
    executable = platform.build(module, Options())
    for _ in range(20):
        x, y = (rng.integers(-9, 9, p.array.dims).astype(np.float32) for p in module.entry.parameters)
        np.testing.assert_array_equal(executable.run([x, y])[0], x @ y)


def test_a_long_sum_with_a_small_result_is_shared_among_tasks():
    schedule = chosen(matmul(24, 100_000, 32))
    assert schedule.split_k > 1
    assert schedule.tasks > 1


def test_16_bit_operands_keep_their_type_for_the_choice():
    fusion = PLATFORM.optimize(hlo_tools.parse(matmul(64, 64, 64, types=("bf16", "f32"))), Options()).entry.root
    c = contractions.contraction_of(hero_of(fusion.op.calls))
    assert (OperandReads.of(c.lhs).type, OperandReads.of(c.rhs).type, c.accumulator) == (BF16, BF16, F32)


# Targets

MACHINES = [
    dataclasses.replace(host_target(), l1_bytes=l1 << 10, l2_bytes=l2 << 10, cores=cores)
    for l1, l2, cores in [(32, 512, 1), (32, 512, 64), (16, 64, 2), (128, 4096, 16)]
]


def test_the_order_of_a_sum_depends_on_neither_caches_nor_cores():
    rng, have_other_blocks = random.Random(0), 0
    for _ in range(25):
        text = matmul(*(round(2 ** rng.uniform(2, 13)) for _ in range(3)))
        schedules = [chosen(text, target) for target in MACHINES]
        assert len({(x.swap_operands, x.k_block, x.split_k) for x in schedules}) == 1, text
        have_other_blocks += len({(x.m_block, x.n_block) for x in schedules}) > 1
    assert have_other_blocks > 10


@pytest.mark.parametrize("sizes", [(200, 700, 300), (100, 6000, 100)])
def test_other_caches_and_cores_give_the_same_bits(sizes):
    text, rng = matmul(*sizes, epilogue=True), np.random.default_rng(0)
    module = hlo_tools.parse(text)
    args = [rng.standard_normal(x.array.dims, np.float32) for x in module.entry.parameters]
    targets = {chosen(text, target): target for target in MACHINES}.values()
    assert len(targets) > 1
    assert len({platform_for(target).build(module, Options()).run(args)[1].tobytes() for target in targets}) == 1


def test_blocks_and_tasks_follow_the_target():
    one, many, small_cache, _ = (chosen(matmul(1024, 1024, 1024), target) for target in MACHINES)
    assert one.tasks < 64 <= many.tasks
    assert small_cache.m_block * small_cache.n_block < one.m_block * one.n_block


# Schedules that are handed in

WEIGHTS_IN_A_LOOP = recurrence(8, 144, "dot(h, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}")
MUTATED = [matmul(37, 70, 48), matmul(20, 90, 27, True), matmul(33, 67, 40, types=("s8", "s32")), WEIGHTS_IN_A_LOOP]


def mutated(rng, schedule):
    """With any value of the right type in one field."""

    def number(old):
        return rng.choice([-1, 0, 1, 2, 3, 8, 16, old - 1, old + 1, old // 2, old * 2, 1 << 40])

    name = rng.choice(dataclasses.fields(schedule)).name
    match old := getattr(schedule, name):
        case bool():
            new = not old
        case int():
            new = number(old)
        case str():
            new = rng.choice(get_args({"lhs": LhsLayout, "rhs": RhsLayout, "keep": KeptOperand}[name]))
        case (first, *others):
            part = rng.choice(dataclasses.fields(first)).name
            changed = dataclasses.replace(first, **{part: number(getattr(first, part))})
            new = rng.choice([(changed, *others), (changed, *old), (changed, RegisterTile(4, 1)), tuple(others)])
    return dataclasses.replace(schedule, **{name: new})


@pytest.mark.parametrize("seed", range(12))
def test_a_mutated_schedule_is_refused_or_right(seed):
    rng, refused = random.Random(seed), []

    def walk(fusion, schedule):
        for _ in range(15):
            candidate = mutated(rng, schedule)
            try:
                emit_kernel(fusion, candidate, host_target())
                schedule = candidate
            except ScheduleError:
                refused.append(candidate)
        yield schedule

    assert_agrees(MUTATED[seed % len(MUTATED)], platform=platform_trying(walk))
    assert 0 < len(refused) < 15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"m_block": 38}, "m_block is 38"),
        ({"k_block": 0}, "k_block is 0"),
        ({"split_k": 2}, "split_k must be from 1 to 1"),
        ({"tasks": 2}, "tasks must be from 1 to 1"),
        ({"k_block": 35, "split_k": 2, "keep": "rhs"}, "split-K cannot keep"),
        ({"tiles": ()}, "there must be a tile"),
        ({"tiles": (RegisterTile(40, 1),)}, "accumulators"),
        ({"tiles": (RegisterTile(1, 13),)}, "the tiles cover only 0"),
        ({"pmaddwd": True}, "pmaddwd needs"),
        ({"swap_operands": True, "m_block": 48, "n_block": 37, "rhs": "in_place"}, "the rhs must be packed"),
        ({"n_block": 47, "rhs": "packed_panels"}, "whole panels"),
        ({"accumulate_in_result": True, "m_block": 20, "k_block": 35}, "disjoint blocks"),
    ],
)
def test_a_refusal_says_what_is_wrong(changes, message):
    fusion = PLATFORM.optimize(hlo_tools.parse(matmul(37, 70, 48)), Options()).entry.root
    plain = GemmSchedule(False, False, 37, 48, 70, (RegisterTile(4, 1),), "packed", "packed_matrix", False, 1, 1)
    with pytest.raises(ScheduleError, match=message):
        emit_kernel(fusion, dataclasses.replace(plain, **changes), host_target())


def test_a_schedule_is_read_back_from_its_text():
    schedules = {"dot": chosen(matmul(301, 703, 277))}
    assert read_schedules(schedules_text(schedules), "text", [GemmSchedule]) == schedules
