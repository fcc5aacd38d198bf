"""What fusion groups, and which loads the nest picks. Results alone would not show a slow choice."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.cpu.kernels import choose_schedule
from hlo_tools.backend.llvm.host import target_for
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.ir import ops
from tests.backend.backends import kernel_for
from tests.generators.programs import assert_same, random_arguments

AVX2 = target_for("x86_64-unknown-linux-gnu", "x86-64-v3", frozenset({"avx", "avx2", "fma"}))
REDUCERS = """HloModule m
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] maximum(a, b) }
"""
SOFTMAX = """
  x = f32[256,200] parameter(0)
  zero = f32[] constant(0)
  m = f32[256] reduce(x, zero), dimensions={1}, to_apply=max
  ms = f32[256,200] broadcast(m), dimensions={0}
  d = f32[256,200] subtract(x, ms)
  e = f32[256,200] exponential(d)
  s = f32[256] reduce(e, zero), dimensions={1}, to_apply=add
  ss = f32[256,200] broadcast(s), dimensions={0}
  ROOT y = f32[256,200] divide(e, ss)"""


def module_of(body):
    return hlo_tools.parse(f"{REDUCERS}ENTRY main {{{body}\n}}")


def fusions_of(body):
    module = hlo_tools.run_passes(module_of(body), ["tree_reduction_rewriter", "fusion"])
    return [instr for instr in module.entry.post_order() if isinstance(instr.op, ops.Fusion)]


def llvm_of(fusion):
    return module_text({"kernel": kernel_for(fusion, AVX2).phases[0].function})


def assert_agrees(body):
    module = module_of(body)
    arguments = random_arguments(module, 1)
    assert_same(*(hlo_tools.compile(module, platform=name).run(arguments) for name in ("cpu", "interpreter")))


def test_softmax_is_one_kernel_that_keeps_a_row_and_sums_it_in_vectors():
    (fusion,) = fusions_of(SOFTMAX)
    kernel = kernel_for(fusion, AVX2)
    assert 800 <= kernel.scratch_bytes < 1600
    assert kernel.phases[0].tasks > 1
    assert "load float" not in llvm_of(fusion)
    x = np.random.default_rng(0).normal(size=(256, 200)).astype(np.float32)
    (y,) = hlo_tools.compile(module_of(SOFTMAX)).run([x])
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_a_value_that_is_also_a_result_is_stored_by_its_user():
    (fusion,) = fusions_of("""
      x = f32[4096] parameter(0)
      e = f32[4096] exponential(x)
      y = f32[4096] add(e, x)
      ROOT t = (f32[4096], f32[4096]) tuple(y, e)""")
    assert len(fusion.shape.arrays()) == 2


def test_a_costly_value_is_not_computed_again_for_each_row():
    fusions = fusions_of("""
      x = f32[512] parameter(0)
      e = f32[512] exponential(x)
      ROOT y = f32[512,512] broadcast(e), dimensions={1}""")
    assert [fusion.array.dims for fusion in fusions] == [(512,), (512, 512)]


def test_a_long_sum_is_split_by_its_shape():
    body = """
      x = f32[100003] parameter(0)
      zero = f32[] constant(0)
      ROOT s = f32[] reduce(x, zero), dimensions={0}, to_apply=add"""
    assert [fusion.array.dims for fusion in fusions_of(body)] == [(13,), ()]
    assert_agrees(body)


@pytest.mark.parametrize(
    "body",
    [
        "x = f32[70,90] parameter(0)  ROOT y = f32[90,70] transpose(x), dimensions={1,0}",
        "x = f32[64,96] parameter(0)  ROOT y = f32[64,48] slice(x), slice={[0:64], [1:96:2]}",
        "x = f32[64,96] parameter(0)  ROOT y = f32[64,96] reverse(x), dimensions={1}",
        "x = f32[40] parameter(0)  b = f32[50,40] broadcast(x), dimensions={1}  ROOT y = f32[2000] reshape(b)",
        "x = f32[9,40] parameter(0)  ROOT y = f32[9,120] concatenate(x, x, x), dimensions={1}",
    ],
)
def test_data_movement_loads_whole_vectors(body):
    (fusion,) = fusions_of(body)
    assert "load <8 x float>" in llvm_of(fusion)
    assert "masked.gather.v8f32" not in llvm_of(fusion) or "transpose" in body  # a tile's edges are gathered
    assert_agrees(body)


def test_indices_stay_short_along_a_chain_of_shuffles():
    body = "x0 = f32[6,35] parameter(0)" + "".join(
        f"\n t{n} = f32[35,6] transpose(x{n}), dimensions={{1,0}}  x{n + 1} = f32[6,35] reshape(t{n})"
        for n in range(30)
    )
    assert len(fusions_of(body)) > 1
    assert_agrees(body)


def test_gathers_that_follow_their_own_pointers_are_not_repeated_without_end():
    rules = "offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1}"
    body = "x0 = s32[50] parameter(0)" + "".join(
        f"\n x{n + 1} = s32[50] gather(x{n}, x{n}), {rules}" for n in range(30)
    )
    expected = pointers = np.random.default_rng(0).permutation(50).astype(np.int32)
    for _ in range(30):
        expected = expected[expected]
    np.testing.assert_array_equal(hlo_tools.compile(module_of(body)).run([pointers])[0], expected)


def test_a_reshape_and_its_copy_are_both_results():
    module = module_of("""
      x = f32[6,35] parameter(0)
      r = f32[210] reshape(x)
      c = f32[210] copy(r)
      ROOT t = (f32[210], f32[210]) tuple(c, r)""")
    x = np.arange(210, dtype=np.float32)
    results = hlo_tools.compile(module, options={"xla_disable_all_hlo_passes": True}).run([x.reshape(6, 35)])
    np.testing.assert_array_equal(results, [x, x])


def test_results_that_share_a_costly_value_share_a_kernel():
    body = """
      x = f32[4096] parameter(0)
      e = f32[4096] sqrt(x)
      a = f32[4096] add(e, x)
      b = f32[4096] multiply(e, x)
      ROOT t = (f32[4096], f32[4096]) tuple(a, b)"""
    (fusion,) = fusions_of(body)
    assert len(fusion.shape.arrays()) == 2
    assert_agrees(body)


def test_a_sum_of_floats_is_never_computed_twice():
    fusions = fusions_of("""
      x = f32[2,8] parameter(0)
      zero = f32[] constant(0)
      s = f32[2] reduce(x, zero), dimensions={1}, to_apply=add
      a = f32[3,2] broadcast(s), dimensions={1}
      b = f32[2,8] broadcast(s), dimensions={0}
      ROOT t = (f32[3,2], f32[2,8]) tuple(a, b)""")
    assert sum(isinstance(instr.op, ops.Reduce) for fusion in fusions for instr in fusion.op.calls) == 1


@pytest.mark.parametrize(
    "body",
    [
        "x = f32[700,300] parameter(0)  z = f32[] parameter(1)\n"
        "ROOT s = f32[300] reduce(x, z), dimensions={0}, to_apply=add",
        "x = f32[3,5,9,1100] parameter(0)  z = f32[] parameter(1)\n"
        "ROOT s = f32[3,1100] reduce(x, z), dimensions={1,2}, to_apply=max",
        "x = bf16[75] parameter(0)  y = bf16[75,1301] parameter(1)\n"
        "d = bf16[1301] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}\n"
        "ROOT c = bf16[1376] concatenate(x, d), dimensions={0}",
    ],
)
def test_columns_are_reduced_in_bands(body):
    assert kernel_for(fusions_of(body)[0], AVX2).scratch_bytes >= 1200
    assert_agrees(body)


def test_a_long_thin_dot_is_shared_among_tasks():
    body = """
      x = f32[3,20000] parameter(0)
      y = f32[20000,2,3] parameter(1)
      ROOT d = f32[3,2] dot(x, y), lhs_batch_dims={0}, lhs_contracting_dims={1}, rhs_batch_dims={2},
        rhs_contracting_dims={0}"""
    assert kernel_for(fusions_of(body)[0], AVX2).phases[0].tasks > 1
    assert_agrees(body)


def test_a_short_last_axis_is_stored_in_whole_vectors():
    body = "x = f32[3,1001] parameter(0)  ROOT y = f32[1001,3] transpose(x), dimensions={1,0}"
    (fusion,) = fusions_of(body)
    assert "store <24 x float>" in llvm_of(fusion)
    assert_agrees(body)


def test_a_stencil_in_place_sets_aside_only_its_result():
    body = """
      x = f32[1000] parameter(0)
      left = f32[998] slice(x), slice={[0:998]}
      right = f32[998] slice(x), slice={[2:1000]}
      sum = f32[998] add(left, right)
      one = s32[] constant(1)
      ROOT y = f32[1000] dynamic-update-slice(x, sum, one)"""
    assert [fusion.array.dims for fusion in fusions_of(body)] == [(998,), (1000,)]
    assert_agrees(body)


@pytest.mark.parametrize("size", [4, 7, 16, 33, 64, 100, 259])
def test_a_reducer_that_does_not_commute_gets_its_terms_in_order(size):
    """Composing the maps `t -> a * t + b` is associative, and with odd `a` no term is ever forgotten."""
    module = hlo_tools.parse(f"""HloModule m
    compose {{
      a = u32[] parameter(0)  b = u32[] parameter(1)  c = u32[] parameter(2)  d = u32[] parameter(3)
      ac = multiply(a, c)  bc = multiply(b, c)  sum = add(bc, d)  ROOT both = tuple(ac, sum)
    }}
    ENTRY main {{
      a = u32[3,2,{size}] parameter(0)  b = u32[3,2,{size}] parameter(1)
      one = u32[] constant(1)  zero = u32[] constant(0)
      ROOT r = (u32[2], u32[2]) reduce(a, b, one, zero), dimensions={{0,2}}, to_apply=compose
    }}""")
    a, b = np.random.default_rng(0).integers(0, 1 << 32, (2, 3, 2, size), np.uint32) | 1
    expected = np.zeros(2, np.uint32)
    for i, k in np.ndindex(3, size):
        expected = expected * a[i, :, k] + b[i, :, k]
    np.testing.assert_array_equal(hlo_tools.compile(module, platform="cpu").run([a, b])[1], expected)


def test_a_window_over_a_staged_row_needs_no_gather():
    body = """
  x = f32[16,21,21] parameter(0)
  d = f32[16,21,21] parameter(1)
  q = f32[16,21,21] divide(x, d)
  zero = f32[] constant(0)
  ROOT y = f32[16,19,19] reduce-window(q, zero), window={size=1x3x3}, to_apply=max"""
    (fusion,) = fusions_of(body)
    assert [loop.extent for loop in choose_schedule(fusion, AVX2).loops] == [16, 19, 19]
    assert "gather" not in llvm_of(fusion)
    assert_agrees(body)


def test_the_lanes_do_not_lie_across_stacked_columns():
    columns = [f"c{n} = f32[300,1] parameter({n})" for n in range(8)]
    stacked = f"s = f32[300,8] concatenate({', '.join(f'c{n}' for n in range(8))}), dimensions={{1}}"
    body = "\n".join([*columns, stacked, "ROOT y = f32[300,8] sqrt(s)"])
    (fusion,) = fusions_of(body)
    assert [loop.kind for loop in choose_schedule(fusion, AVX2).loops] == ["vector", "serial"]
    assert_agrees(body)


def test_tasks_do_not_each_repeat_a_row_of_reductions():
    body = """
  x = f32[150,150] parameter(0)
  zero = f32[] constant(0)
  rows = f32[150] reduce(x, zero), dimensions={1}, to_apply=max
  roots = f32[150] sqrt(rows)
  spread = f32[150,150] broadcast(roots), dimensions={0}
  q = f32[150,150] power(x, spread)
  ROOT y = f32[150] reduce(q, zero), dimensions={0}, to_apply=max"""
    (fusion,) = fusions_of(body)
    schedule = choose_schedule(fusion, AVX2)
    assert (len(schedule.rows), schedule.tasks) == (1, 1)


@pytest.mark.parametrize(("width", "kernels"), [(64, 1), (2, 2)])
def test_a_scatter_computes_only_long_rows_of_updates_itself(width, kernels):
    body = f"""
  x = f32[50,{width}] parameter(0)
  i = s32[300,1] parameter(1)
  u = f32[300,{width}] parameter(2)
  r = f32[300,{width}] sqrt(u)
  ROOT y = f32[50,{width}] scatter(x, i, r), update_window_dims={{1}}, inserted_window_dims={{0}},
    scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=max"""
    assert len(fusions_of(body)) == kernels
    assert_agrees(body)


@pytest.mark.parametrize("op", ["maximum", "minimum"])
def test_the_extreme_of_two_scalars_keeps_nans_and_signed_zeros(op):
    module = module_of(f"x = f32[] parameter(0)  y = f32[] parameter(1)  ROOT z = f32[] {op}(x, y)")
    ours, judge = (hlo_tools.compile(module, platform=name) for name in ("cpu", "interpreter"))
    values = np.float32([0.0, -0.0, 1, -2, 1e-45, np.inf, -np.inf, np.nan])
    for pair in ([np.array(x), np.array(y)] for x in values for y in values):
        assert ours.run(pair)[0].tobytes() == judge.run(pair)[0].tobytes()


@pytest.mark.parametrize(("type", "dtype"), [("f32", np.float32), ("f64", np.float64)])
@pytest.mark.parametrize("op", ["log", "sine", "cosine"])
def test_a_function_of_a_scalar_has_the_bits_of_a_lane(type, dtype, op):
    x = dtype([np.finfo(dtype).smallest_subnormal, np.finfo(dtype).tiny, 0, 0.779, 0.79, 3e9, 1e38])
    scalar, vector = (
        hlo_tools.compile(module_of(f"x = {type}[{size}] parameter(0)  ROOT y = {type}[{size}] {op}(x)"))
        for size in (1, 7)
    )
    assert b"".join(scalar.run([x[n : n + 1]])[0].tobytes() for n in range(7)) == vector.run([x])[0].tobytes()
