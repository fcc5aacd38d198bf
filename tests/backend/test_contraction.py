"""The tiled dot and convolution against the interpreter."""

import dataclasses
import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis import contractions
from hlo_tools.backend.cpu.contraction import blocking
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.options import Options
from hlo_tools.passes.expand import dilations
from hlo_tools.platforms.cpu import PLATFORM, platform_for
from tests.backend.contraction_cases import arguments, matmul, module_text, random_convolution, random_dot


def assert_agrees(text, args=None, platform=PLATFORM):
    module = hlo_tools.parse(text)
    args = args or arguments(module)
    expected = hlo_tools.compile(module, platform="interpreter").run(args)
    actual = platform.build(module, Options()).run(args)
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(x.astype(np.complex128), y.astype(np.complex128), err_msg=text)


def recurrence(rows, size, product, type="f32", turned=False):
    h = f"{type}[{size},{rows}]" if turned else f"{type}[{rows},{size}]"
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
    """Shrunken limits give small arrays many blocks, overlapping boxes and split sums."""
    rng = random.Random(seed)
    monkeypatch.setattr(contractions, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(contractions, "_LEAST_MATRIX_PRODUCTS", 1)
    monkeypatch.setattr(blocking, "_DEPTH_LIMITS", (rng.choice([5, 24, 600]),))
    monkeypatch.setattr(blocking, "_ROW_LIMITS", (rng.choice([5, 20, 256]),))
    monkeypatch.setattr(blocking, "_MOST_VIEWED_ROWS", blocking._ROW_LIMITS[0])
    monkeypatch.setattr(blocking, "_VECTOR_LIMITS", (rng.choice([1, 3, 32]),))
    monkeypatch.setattr(blocking, "_TASK", rng.choice([10, 12_000]))
    assert_agrees(generate(rng))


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
    contraction = contractions.contraction_of(hlo_tools.parse(matmul(*sizes)).entry.root)
    assert blocking.choose_blocking(host_target(), contraction, []).columns.size % host_target().lanes(4) == 0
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
    assert_agrees(recurrence(rows, size, product, type, turned=operands == "w, h"))


@pytest.mark.parametrize("narrow", ["s4", "s8", "u8", "s16", "u16"])
def test_narrow_integers_over_their_whole_range(narrow):
    text, rng = matmul(33, 67, 40, types=(narrow, "s32")), np.random.default_rng(0)
    arrays = [p.array for p in hlo_tools.parse(text).entry.parameters]
    x, y = (rng.integers(*array.type.limits, array.dims, endpoint=True).astype(array.type.dtype) for array in arrays)
    x[0], y[:, 0] = arrays[0].type.limits[0], arrays[0].type.limits[0]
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
    contraction = contractions.contraction_of(hlo_tools.parse(matmul(512, 100_000, 512)).entry.root)
    assert blocking.choose_blocking(host_target(), contraction, []).splits == 1


def test_a_long_sum_with_a_small_result_is_shared_among_tasks():
    contraction = contractions.contraction_of(hlo_tools.parse(matmul(24, 100_000, 32)).entry.root)
    plan = blocking.choose_blocking(host_target(), contraction, [])
    assert plan.splits > 1
    assert plan.tasks > 1
