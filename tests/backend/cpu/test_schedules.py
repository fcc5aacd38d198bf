"""Schedules that are handed in. Whatever their values, the code is right or they are refused."""

import contextlib
import dataclasses
import json
import random
import types
import typing

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.cpu.amx import AmxSchedule
from hlo_tools.backend.cpu.backend import CpuBackend
from hlo_tools.backend.cpu.contraction import GemmSchedule
from hlo_tools.backend.cpu.fft import FftSchedule
from hlo_tools.backend.cpu.kernels import choose_schedule, emit_kernel, schedule_kinds
from hlo_tools.backend.cpu.nest.schedule import Loop, LoopNest
from hlo_tools.backend.emit.fusion.reduction_loops import ReductionLoops
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.schedules import ScheduleError
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.compiled import Compiler
from hlo_tools.platforms.cpu import PLATFORM
from hlo_tools.runtime.cpu.executor import CpuExecutor
from tests.backend.indexed_cases import seeds
from tests.backend.scan_cases import COMPOSE, scan_module
from tests.backend.sort_cases import sort_module, top_k_module
from tests.generators.programs import assert_same, random_arguments, random_module

REDUCERS = f"""HloModule m
add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
minus {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] subtract(b, a) }}
ge {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=GE }}
compose {{ a = u32[] parameter(0)  b = u32[] parameter(1)  {COMPOSE} }}
"""
ENTRIES = {
    "transpose": "x = f32[44,50] parameter(0)  ROOT y = f32[50,44] transpose(x), dimensions={1,0}",
    "interleave": "x = f32[3,50] parameter(0)  ROOT y = f32[50,3] transpose(x), dimensions={1,0}",
    "pad": "x = f32[5,70] parameter(0)  z = f32[] parameter(1)  ROOT y = f32[8,75] pad(x, z), padding=1_2x3_2",
    "columns": """x = f32[40,70] parameter(0)  z = f32[] constant(0)
        ROOT s = f32[70] reduce(x, z), dimensions={0}, to_apply=add""",
    "rows": """x = f32[12,40] parameter(0)  z = f32[] constant(0)
        three = f32[] constant(3)  threes = f32[12,40] broadcast(three), dimensions={}
        e = f32[12,40] remainder(x, threes)
        s = f32[12] reduce(e, z), dimensions={1}, to_apply=add
        sums = f32[12,40] broadcast(s), dimensions={0}  ROOT y = f32[12,40] subtract(e, sums)""",
    "sum": """x = f32[3,2,150] parameter(0)  z = f32[] parameter(1)
        ROOT s = f32[2] reduce(x, z), dimensions={0,2}, to_apply=add""",
    "in order": """x = u32[2,150] parameter(0)  z = u32[] constant(65536)
        ROOT s = u32[2] reduce(x, z), dimensions={1}, to_apply=compose""",
    "update": """x = f32[20,9] parameter(0)  u = f32[18,4] parameter(1)  i = s32[] parameter(2)
        ROOT y = f32[20,9] dynamic-update-slice(x, u, i, i)""",
    "attention": """q = f32[2,41,7] parameter(0)  k = f32[2,70,7] parameter(1)  v = f32[2,70,19] parameter(2)
        s = f32[2,41,70] dot(q, k), lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2},
          rhs_contracting_dims={2}
        z = f32[] constant(0)  zs = f32[2,41,70] broadcast(z), dimensions={}
        p = pred[2,41,70] compare(s, zs), direction=GT
        w = f32[2,41,70] convert(p)
        ROOT y = f32[2,41,19] dot(w, v), lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2},
          rhs_contracting_dims={1}""",
    "concatenate": f"""x = f32[2,3,16] parameter(0)  y = f32[2,1,16] parameter(1)
        ROOT z = f32[2,80,16] concatenate({", ".join("xyyx" * 10)}), dimensions={{1}}""",
    "thin along K": """x = s32[3,250] parameter(0)  w = s8[270,250] parameter(1)  v = s32[270,250] convert(w)
        ROOT y = s32[3,270] dot(x, v), lhs_contracting_dims={1}, rhs_contracting_dims={1}""",
    "thin along N": """x = s32[2,250] parameter(0)  w = s32[250,270] parameter(1)
        ROOT y = s32[2,270] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
    "scatter": """x = f32[2,9,20] parameter(0)  i = s32[30] parameter(1)  u = f32[2,30,20] parameter(2)
        ROOT y = f32[2,9,20] scatter(x, i, u), update_window_dims={0,2}, inserted_window_dims={1},
          scatter_dims_to_operand_dims={1}, index_vector_dim=1, to_apply=minus""",
    "solve": """x = f32[9,3,3] parameter(0)  b = f32[9,3,5] parameter(1)
        ROOT y = f32[9,3,5] triangular-solve(x, b), left_side=true, lower=true, unit_diagonal=true,
          transpose_a=NO_TRANSPOSE""",
    "direct convolution": """x = f32[2,16,9,11] parameter(0)  w = f32[10,16,3,3] parameter(1)
        ROOT y = f32[2,10,9,11] convolution(x, w), window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01""",
    "lapack": """x = f32[3,4,4] parameter(0)
        c = (f32[3,4,4], f32[3,3], s32[3]) custom-call(x), custom_call_target="lapack_sgehrd_ffi",
          backend_config={low = 1 : i32, high = 4 : i32}
        ROOT y = f32[3,3] get-tuple-element(c), index=1""",
    "pooling": """x = f32[3,8,10] parameter(0)  s = f32[3,4,10] parameter(1)  z = f32[] parameter(2)
        ROOT y = f32[3,8,10] select-and-scatter(x, s, z), window={size=1x3x1 stride=1x2x1 pad=0_0x0_1x0_0},
          select=ge, scatter=minus""",
}
if "amx-int8" in host_target().features:
    ENTRIES["amx"] = """x = s8[90,150] parameter(0)  w = s8[150,100] parameter(1)
        ROOT y = s32[90,100] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
LESS = ["r = pred[] compare(a0, b0), direction=LT"]
MODULES = {name: f"{REDUCERS}ENTRY main {{ {entry} }}" for name, entry in ENTRIES.items()} | {
    "scan of rows": scan_module("s32", [3, 70], 1, True, "add", "0"),
    "scan of columns": scan_module("s32", [40, 21], 0, False, "add", "0"),
    "sort": sort_module(["s32", "s16"], [2, 800], 1, LESS),
    "narrow sort": sort_module(["s16", "s32"], [2, 300], 1, LESS),
    "short top-k": top_k_module("s32", [3, 40], 5, True),
    "long top-k": top_k_module("s64", [3, 150], 5, False),
}


def mutated(rng, value, type):
    """Another value of the type, which differs in one place. A nest of loops may also be replaced whole."""
    origin, parts = typing.get_origin(type), typing.get_args(type)
    if origin is types.UnionType:
        return rng.choice([None, 0, 1, 2, 5, -1, 1 << 40])
    if origin is typing.Literal:
        return rng.choice(parts)
    if origin is tuple:
        items = list(value) or ([1] if parts[0] is int else [])
        if items:
            n = rng.randrange(len(items))
            items[n : n + 1] = rng.choice([[], [items[n]] * 2, *[[mutated(rng, items[n], parts[0])]] * 6])
        return tuple(items)
    if type is bool:
        return not value
    if type is int:
        return rng.choice([-1, 0, 1, 2, 3, 4, 7, 16, 64, value - 1, value + 1, value // 2, value * 2, 1 << 40])
    if isinstance(value, LoopNest) and rng.random() < 0.3:
        return dataclasses.replace(value, loops=random_loops(rng, [loop.extent for loop in value.loops]))
    if isinstance(value, ReductionLoops) and rng.random() < 0.5:
        axis, lanes, registers = rng.randrange(2), rng.choice([2, 3, 8]), rng.choice([1, 2, 4, 8])
        return ReductionLoops(tuple(reshaped(rng, value.extents)), axis, lanes, registers, False)
    name = rng.choice(dataclasses.fields(value)).name
    return dataclasses.replace(value, **{name: mutated(rng, getattr(value, name), typing.get_type_hints(type)[name])})


def reshaped(rng, extents):
    """Sometimes with one of them in two factors."""
    extents = list(extents)
    if extents and rng.random() < 0.3:
        n = rng.randrange(len(extents))
        factor = rng.choice([x for x in range(2, min(extents[n], 50)) if extents[n] % x == 0] or [1])
        extents[n : n + 1] = [x for x in (extents[n] // factor, factor) if x > 1]
    return extents


def random_loops(rng, extents):
    """Tiling, or a change of shape, takes changes to several fields at once."""
    extents = reshaped(rng, extents)
    kinds = ["vector", rng.choice(["serial", "tile"]), *["serial"] * len(extents)][: len(extents)]
    lanes, loops = rng.choice([2, 4, 5, 8, 16]), []
    for axis, (extent, kind) in enumerate(zip(extents, rng.sample(kinds, len(kinds)), strict=True)):
        step = min(extent, rng.choice([1, 1, 2, 3]) if kind == "serial" else lanes)
        splits = (rng.randrange(1, extent),) if extent > 1 and rng.random() < 0.2 else ()
        loops.append(Loop(axis, extent, kind, step, rng.choice([extent, step, rng.randint(step, extent)]), splits))
    return tuple(rng.sample(loops, len(loops)))


@dataclasses.dataclass
class MutatingBackend(CpuBackend):
    """It takes a random walk from each chosen schedule, through those that are not refused."""

    rng: random.Random
    changes: int = 0

    def emit_kernel(self, fusion, schedule):
        kernel, steps = super().emit_kernel(fusion, schedule), self.rng.randint(2, 4)
        for _ in range(0 if isinstance(schedule, GemmSchedule) else 100):  # GEMMs have a test of their own
            candidate = mutated(self.rng, schedule, type(schedule))
            if self.rng.random() < 0.3:
                candidate = mutated(self.rng, candidate, type(schedule))
            if steps and candidate != schedule:
                with contextlib.suppress(ScheduleError):
                    kernel, schedule, steps = super().emit_kernel(fusion, candidate), candidate, steps - 1
                    self.changes += 1
        return kernel


def changes_that_agree(module, seed):
    backend, arguments = MutatingBackend(host_target(), random.Random(seed)), random_arguments(module, seed)
    platform = dataclasses.replace(PLATFORM, compile=Compiler(lambda options: backend, CpuExecutor))
    expected = hlo_tools.compile(module, platform="interpreter").run(arguments)
    assert_same(platform.build(module, Options()).run(arguments), expected)
    return backend.changes


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("name", MODULES)
def test_a_mutated_schedule_is_refused_or_right(name, seed):
    assert changes_that_agree(hlo_tools.parse(MODULES[name]), seed) > 0


@pytest.mark.parametrize("seed", seeds(3))
def test_so_it_is_in_a_random_program(seed):
    changes_that_agree(random_module(seed), seed)


@pytest.mark.parametrize("vector_bits", [128, 256, 512])
def test_a_sorting_network_is_right_for_each_vector_width(vector_bits):
    module = hlo_tools.parse(MODULES["narrow sort"])
    backend = CpuBackend(dataclasses.replace(host_target(), vector_bits=vector_bits))
    platform = dataclasses.replace(PLATFORM, compile=Compiler(lambda options: backend, CpuExecutor))
    arguments = random_arguments(module, 0)
    expected = hlo_tools.compile(module, platform="interpreter").run(arguments)
    assert_same(platform.build(module, Options()).run(arguments), expected)


def optimized(text):
    return PLATFORM.optimize(hlo_tools.parse(text), Options())


def fusion_of(text):
    return [instr for instr in optimized(text).entry if isinstance(instr.op, ops.Fusion)][-1]


def chosen(text, **target):
    return choose_schedule(fusion_of(text), dataclasses.replace(host_target(), **target))


def stage(name, module, schedules=""):
    return PLATFORM.stages[name](module, Options.of({"schedules": schedules}))


@pytest.mark.parametrize("name", MODULES)
def test_printed_schedules_give_the_same_code_and_edited_ones_do_not(name, tmp_path):
    module, path = optimized(MODULES[name]), tmp_path / "schedules.json"
    path.write_text(stage("schedules", module))
    code = stage("loops", module)
    assert stage("loops", module, path) == code
    schedules = json.loads(path.read_text())
    *_, last = schedules.values()
    if "loops" in last:
        last["loops"][0]["splits"] = [1]
    elif "prefetch_bytes" in last:
        last["prefetch_bytes"] = 0
    elif "k_steps" in last:
        last["k_steps"] = 1
    elif "halos" in last:
        last["k_block"] = 16
    elif last.get("algorithm") == "network":
        last["lanes"] = 3
    elif "segments" in last:
        last["segments"] = 2
    elif "row_block" in last:
        last["term_block"] = 9
    else:
        last["task_size"] = 1
    path.write_text(json.dumps(schedules))
    assert stage("loops", module, path) != code


def test_the_modules_cover_each_kind_and_strategy():
    schedules = {name: chosen(text, vector_bits=256) for name, text in MODULES.items()}
    assert {AmxSchedule, FftSchedule, GemmSchedule, *map(type, schedules.values())} == set(schedule_kinds())
    assert [loop.kind for loop in schedules["transpose"].loops] == ["tile", "vector"]
    assert [(loop.kind, loop.step) for loop in schedules["interleave"].loops] == [("vector", 8), ("serial", 3)]
    assert schedules["pad"].loops[-1].splits == (3, 73)
    assert schedules["columns"].band and len(schedules["rows"].rows) == 1
    assert [schedules[name].reductions[0].registers for name in ("sum", "in order")] == [4, 2]
    assert (schedules["short top-k"].algorithm, schedules["long top-k"].algorithm) == ("selection", "filter")


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("pad", {"loops": ()}, "the extents must multiply to 600"),
        ("pad", {"band": 4}, "a band needs a commutative reduction"),
        ("rows", {"rows": ()}, "rows must have 1 items, but has 0"),
        ("in order", {"reductions": (ReductionLoops((10, 15), 0, 4, 1, False),)}, r"must be null or among \[1\]"),
        ("scatter", {"partitioned_dimension": 2, "partitions": 2}, r"must be null or among \[1\]"),
        ("pooling", {"vector_dimension": 1}, r"must be null or among \[0, 2\]"),
        ("scan of columns", {"row_lanes": 2}, "row_lanes must be 1, but is 2"),
        ("sort", {"segments": 2, "slice_sorts": ("rank",)}, "only a radix sort"),
        ("sort", {"algorithm": "network"}, "one key of up to 16 bits"),
        ("long top-k", {"candidates": 5}, "candidates must be from 6 to 300, but is 5"),
    ],
)
def test_a_refusal_says_what_is_wrong(name, changes, problem):
    with pytest.raises(ScheduleError, match=problem):
        emit_kernel(fusion_of(MODULES[name]), dataclasses.replace(chosen(MODULES[name]), **changes), host_target())


def test_a_schedule_of_another_kind_is_refused():
    with pytest.raises(ScheduleError, match="its kind must be nest or concatenate, not sort"):
        emit_kernel(fusion_of(MODULES["pad"]), chosen(MODULES["sort"]), host_target())


def test_more_cores_get_more_work_items():
    sort, scan = sort_module(["s32"], [16, 100_000], 1, LESS), scan_module("s32", [8, 200_000], 1, False, "add", "0")
    for text in (sort, scan):
        assert chosen(text, cores=2).segments == 1 < chosen(text, cores=64).segments


@pytest.mark.parametrize(
    "text",
    [
        scan_module("f64", [8, 140_000], 1, False, "add", "0"),
        MODULES["columns"].replace("[40,70]", "[6000,200]").replace("[70]", "[200]"),
    ],
    ids=["scan", "columns"],
)
def test_the_order_of_a_sum_does_not_depend_on_the_machine(text):
    module, results = hlo_tools.parse(text), set()
    shape = module.entry.parameters[0].array
    x = np.random.default_rng(0).normal(size=shape.dims).astype(shape.type.dtype)
    for cores, l2_bytes in ((1, 1 << 16), (96, 1 << 24)):
        backend = CpuBackend(dataclasses.replace(host_target(), cores=cores, l2_bytes=l2_bytes))
        platform = dataclasses.replace(PLATFORM, compile=Compiler(lambda _, backend=backend: backend, CpuExecutor))
        results.add(platform.build(module, Options()).run([x])[0].tobytes())
    assert len(results) == 1


def test_the_code_of_a_wide_concatenate_does_not_grow():
    def statements(count):
        parts = "".join(
            f"p{n} = s8[2,{n + 1}] parameter({n})  r{n} = s8[{2 * n + 2}] reshape(p{n})\n" for n in range(count)
        )
        root = f"ROOT all = concatenate({', '.join(f'r{n}' for n in range(count))}), dimensions={{0}}"
        text = f"HloModule m ENTRY main {{ {parts} {root} }}"
        changes_that_agree(hlo_tools.parse(text), count)
        return stage("loops", optimized(text)).count("\n")

    assert statements(40) == statements(120)
