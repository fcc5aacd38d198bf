"""Maps, reductions, row kernels and transposes on a GPU's grid, simulated with threads in both orders."""

import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.loop_ir.printer import function_text
from hlo_tools.ir import ops
from hlo_tools.runtime.cuda.simulator import Simulator
from tests.backend.backends import grid_kernel_for, on_driver
from tests.backend.gpu.cases import (
    listed,
    module_of,
    ordered_reduction,
    random_rows,
    reduction,
    small_numbers,
    softmax,
    transpose,
)
from tests.backend.gpu.simulation import BACKEND, fusions_of
from tests.generators.programs import assert_same, random_arguments, random_module
from tests.ptxas import assert_assembles, needs_ptxas


def kernels_of(module):
    fused = hlo_tools.run_passes(module, ["fusion"])
    return [grid_kernel_for(x, GpuModel()) for x in fused.entry.post_order() if isinstance(x.op, ops.Fusion)]


def simulated(module, options):
    return hlo_tools.compile(module, "cuda-sim", options=options)


def fused_as_for_cpu(module, options):
    """With these figures, fusion stages more rows and longer ones. The kernels must take any fusion."""
    fused = hlo_tools.run_passes(module, ["prepare-for-codegen", "fusion", "hlo-memory-scheduler", "copy-insertion"])
    return on_driver(fused, GpuModel(), Simulator(GpuModel.memory_bytes))


@pytest.fixture
def assert_agrees(monkeypatch):
    monkeypatch.setenv("HLO_TOOLS_SIM_RACES", "on")

    def check(module, arguments=None, options=None, same=assert_same, compile=simulated):
        arguments = arguments or small_numbers(module)
        expected = hlo_tools.compile(module, "interpreter").run(arguments)
        for order in ("forward", "reverse"):
            monkeypatch.setenv("HLO_TOOLS_SIM_ORDER", order)
            same(compile(module, options).run(arguments), expected)

    return check


def random_reduction(seed):
    rng = random.Random(seed)
    dims = [rng.choice([1, 2, 3, 7, 17, 33]) for _ in range(rng.randint(0, 2))]
    dims.insert(rng.randint(0, len(dims)), rng.choice([15, 16, 31, 64, 100, 257, 1000]))
    return dims, sorted(rng.sample(range(len(dims)), rng.randint(1, len(dims))))


REDUCTIONS = [((9, 5000), [1]), ((3000, 5), [0]), ((300, 70), [0]), ((0, 40), [0]), *map(random_reduction, range(4))]


@pytest.mark.parametrize(("dims", "reduced"), REDUCTIONS)
def test_a_sum_counts_each_term_and_the_initial_value_once(assert_agrees, dims, reduced):
    assert_agrees(module_of(reduction(dims, reduced)))


@pytest.mark.parametrize(("dims", "reduced"), REDUCTIONS)
def test_a_reducer_that_does_not_commute_sees_its_terms_in_order(assert_agrees, dims, reduced):
    assert_agrees(module_of(ordered_reduction(dims, reduced)))


@pytest.mark.parametrize(("dims", "reduced"), [((70001,), [0]), ((130, 3, 131), [0, 2])])
def test_a_long_ordered_reduction_is_shared_among_blocks(assert_agrees, dims, reduced):
    module = module_of(ordered_reduction(dims, reduced))
    assert max(launch.blocks for kernel in kernels_of(module) for launch in kernel.launches) >= 12
    assert_agrees(module, random_arguments(module, 0))


@pytest.mark.parametrize("type", ["s4", "bf16", "s64", "c128"])
def test_every_width_crosses_lanes_and_warps(assert_agrees, type):
    for body in (reduction((3, 600), [1]), transpose((40, 70), (1, 0))):
        module = module_of(body, type)
        arguments = [x + 1j * np.flip(x) if type == "c128" else x for x in small_numbers(module)]
        assert_agrees(module, arguments, same=lambda actual, expected: np.testing.assert_array_equal(actual, expected))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)


@pytest.mark.parametrize(("rows", "length"), [(1, 100), (37, 10), (130, 200), (9, 3000)])
def test_softmax(assert_agrees, rows, length):
    assert_agrees(module_of(softmax(rows, length), "f32"), same=assert_close)


def test_a_row_too_long_for_shared_memory_is_kept_in_the_workspace(assert_agrees):
    module = module_of(softmax(9, 20001), "f32")
    (kernel,) = kernels_of(module)
    assert kernel.workspace_bytes >= 9 * 20001 * 4
    assert_agrees(module, same=assert_close, compile=fused_as_for_cpu)


def test_a_few_long_rows_are_cut_into_segments(assert_agrees):
    module = module_of("""
      x = T[9,50] parameter(0)
      y = T[9,5001] parameter(1)
      zero = T[] constant(0)
      s = T[9] reduce(x, zero), dimensions={1}, to_apply=add
      ss = T[9,5001] broadcast(s), dimensions={0}
      ROOT z = T[9,5001] add(y, ss)""")
    ((launch,),) = (kernel.launches for kernel in kernels_of(module))
    assert launch.blocks > 9
    assert_agrees(module, compile=fused_as_for_cpu)


@pytest.mark.parametrize(
    ("dims", "order"), [((64, 96), (1, 0)), ((3, 45, 50), (0, 2, 1)), ((9, 7, 33), (2, 1, 0)), ((40, 30, 3), (1, 0, 2))]
)
def test_transposes(assert_agrees, dims, order):
    module = module_of(transpose(dims, order))
    assert_agrees(module, random_arguments(module, 0))


@pytest.mark.parametrize("rows", [1, 5])
def test_a_result_replaces_an_operand_that_its_whole_thread_group_reads(assert_agrees, rows):
    module = module_of(f"""
      x = T[{rows},40] parameter(0)
      y = T[{rows}] parameter(1)
      ys = T[{rows},40] broadcast(y), dimensions={{0}}
      p = T[{rows},40] multiply(x, ys)
      zero = T[] constant(0)
      ROOT s = T[{rows}] reduce(p, zero), dimensions={{1}}, to_apply=add""")
    module = hlo_tools.parse(module.to_text().replace("HloModule m", "HloModule m, input_output_alias={{}: (1, {})}"))
    assert_agrees(module, [x + 1 for x in small_numbers(module)])


def test_a_large_slice_is_updated_in_place_at_a_clamped_start(assert_agrees):
    module = module_of("""
      x = T[700,600] parameter(0)
      i = s32[] parameter(1)
      old = T[699,401] dynamic-slice(x, i, i), dynamic_slice_sizes={699,401}
      new = T[699,401] add(old, old)
      ROOT y = T[700,600] dynamic-update-slice(x, new, i, i)""")
    assert_agrees(module, [small_numbers(module)[0], np.int32(5)])


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(assert_agrees, seed):
    module = random_module(seed)
    assert_agrees(module, random_arguments(module, seed), {"xla_disable_hlo_passes": "algsimp"} if seed % 2 else None)


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_of_reductions(assert_agrees, seed):
    module = random_rows(seed)
    assert_agrees(module, random_arguments(module, seed), compile=fused_as_for_cpu if seed % 2 else simulated)


SCHEDULES = [  # with the shuffles and barriers that each takes
    (softmax(256, 200), 10, 0),
    (reduction((64, 4096), [1]), 5, 1),
    (reduction((512, 2**19), [0]), 0, 0),
    (reduction((512, 2**15), [0]), 0, 2),
    (reduction((512, 4), [0]), 3, 1),
    (ordered_reduction((64, 100), [1]), 12, 0),
    (transpose((100, 100), (1, 0)), 0, 1),
    (transpose((100, 100, 32), (1, 0, 2)), 0, 0),
]


@pytest.mark.parametrize(("body", "shuffles", "barriers"), SCHEDULES, ids=range(len(SCHEDULES)))
def test_threads_cooperate_only_where_it_pays(body, shuffles, barriers):
    ((launch,),) = (kernel.launches for kernel in kernels_of(module_of(body, "f32")))
    text = function_text("kernel", launch.function)
    assert (text.count("warp_shuffle"), text.count("barrier")) == (shuffles, barriers)


@needs_ptxas
@pytest.mark.parametrize("body", [body for body, _, _ in SCHEDULES], ids=range(len(SCHEDULES)))
def test_ptxas_accepts_each_schedule(body):
    (kernel,) = kernels_of(module_of(body, "f32"))
    assert_assembles(kernel)


def concatenation(widths, rows=3):
    parts = "".join(
        f"p{n} = T[{rows},{width}] parameter({n})  q{n} = T[{rows},{width}] negate(p{n})\n"
        for n, width in enumerate(widths)
    )
    operands = listed(f"q{n}" for n in range(len(widths)))
    return f"{parts} ROOT all = T[{rows},{sum(widths)}] concatenate({operands}), dimensions={{1}}"


def test_a_thread_reads_only_its_own_operand_of_a_wide_concatenate(assert_agrees):
    module = module_of(concatenation([3, 1, 0, 40, 1, 1, 7, 2, 33]))
    assert_agrees(module, random_arguments(module, 0))
    ((launch,),) = (kernel.launches for kernel in kernels_of(module))
    text = function_text("kernel", launch.function)
    assert text.count("else:") == 7 and "select" not in text


@pytest.mark.parametrize(("granule", "vector_size"), [(1, 1), (2, 2), (8, 4)])
def test_a_chunk_shares_one_search_of_a_wide_concatenate(assert_agrees, granule, vector_size):
    module = module_of(concatenation([granule * n for n in (3, 1, 0, 40, 1, 1, 7, 2, 33)], rows=1024 // granule), "f32")
    assert_agrees(module, random_arguments(module, 0))
    (fusion,) = fusions_of(hlo_tools.run_passes(module, ["fusion"]))
    assert BACKEND.choose_schedule(fusion).vector_size == vector_size
    ((launch,),) = (kernel.launches for kernel in kernels_of(module))
    assert function_text("kernel", launch.function).count("else:") == 7


def test_a_staged_row_that_all_columns_share_leaves_their_loads_coalesced(assert_agrees):
    module = module_of("""
      x = T[4,40,128] parameter(0)
      y = T[4,40] parameter(1)
      squares = T[4,40] multiply(y, y)
      costly = T[4,40] divide(squares, y)
      spread = T[4,40,128] broadcast(costly), dimensions={0,1}
      p = T[4,40,128] multiply(x, spread)
      zero = T[] constant(0)
      ROOT s = T[4,128] reduce(p, zero), dimensions={1}, to_apply=add""")
    (fusion,) = fusions_of(hlo_tools.run_passes(module, ["fusion"]))
    assert any(map(staged_row_dims, fusion.op.calls)) and BACKEND.choose_schedule(fusion).layout == "column"
    assert_agrees(module, compile=fused_as_for_cpu)
