"""What surrounds the kernels: threads, the memory of results, donation, interrupts, host steps and the cache."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.llvm import cache, machines
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.options import Options
from hlo_tools.platforms import registry

SIZE = 300_007
DOUBLE = f"ENTRY main {{\nx = s32[{SIZE}] parameter(0)\nROOT y = s32[{SIZE}] add(x, x)\n}}"
X = np.arange(SIZE, dtype=np.int32)
COUNT = """
test {
  i = s32[] parameter(0)
  limit = s32[] constant(5000001)
  ROOT more = pred[] compare(i, limit), direction=NE
}
step {
  i = s32[] parameter(0)
  two = s32[] constant(2)
  ROOT next = s32[] add(i, two)
}
ENTRY main {
  first = s32[] parameter(0)
  ROOT last = s32[] while(first), condition=test, body=step
}
"""


def compiled(text, header=""):
    return hlo_tools.compile(hlo_tools.parse(f"HloModule m{header}\n{text}"))


def test_a_result_is_recycled_only_when_no_view_of_it_is_left():
    executable = compiled(DOUBLE)
    view = executable.run([X])[0][5:].view(np.uint32)
    addresses = {executable.run([X + 1])[0].ctypes.data for _ in range(5)}
    assert len(addresses) == 1
    np.testing.assert_array_equal(view, 2 * X[5:])


def test_a_large_argument_that_is_returned_is_copied():
    (result,) = compiled(f"ENTRY main {{\nROOT x = s32[{SIZE}] parameter(0)\n}}").run([X])
    assert not np.shares_memory(result, X)
    np.testing.assert_array_equal(result, X)


@pytest.mark.parametrize("view", [lambda x: x, np.ravel, lambda x: x[:], lambda x: np.asarray(memoryview(x))])
def test_donated_arguments_may_share_memory(view):
    text = """HloModule m, input_output_alias={ {0}: (0, {}, may-alias), {1}: (1, {}, may-alias) }
    ENTRY main { x = s32[4] parameter(0)  y = s32[4] parameter(1)
      a = s32[4] negate(x)  b = s32[4] add(y, y)  ROOT both = (s32[4], s32[4]) tuple(a, b) }"""
    x = np.int32([1, 2, 3, 4])
    results = hlo_tools.compile(hlo_tools.parse(text)).run([x, view(x)], donate=True)
    assert [result.tolist() for result in results] == [[-1, -2, -3, -4], [2, 4, 6, 8]]


def test_an_argument_is_overwritten_only_if_donated():
    executable, x = compiled(DOUBLE, ", input_output_alias={ {}: (0, {}, may-alias) }"), X.copy()
    assert not np.shares_memory(executable.run([x])[0], x)
    (result,) = executable.run([x], donate=True)
    assert np.shares_memory(result, x)
    np.testing.assert_array_equal(result, 2 * X)


def test_runs_from_several_threads():
    executable = compiled(DOUBLE)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda i: np.array_equal(executable.run([X + i])[0], 2 * (X + i)), range(200)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_runs_in_a_forked_child():
    executable = compiled(DOUBLE)
    executable.run([X])
    if not (child := os.fork()):
        status = 2
        try:
            status = int(not np.array_equal(executable.run([X + 1])[0], 2 * X + 2))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_an_endless_loop_can_be_interrupted_and_a_long_one_resumes():
    executable = compiled(COUNT)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    started = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            executable.run([np.int32(0)])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - started < 5
    assert executable.run([np.int32(1)]) == [5000001]


@pytest.mark.parametrize(("index", "expected"), [(0, 10), (1, 11), (2, 12), (3, 12), (-1, 12)])
def test_an_index_out_of_range_takes_the_last_branch(index, expected):
    branches = "".join(f"b{i} {{\nx = () parameter(0)\nROOT y = s32[] constant({10 + i})\n}}\n" for i in range(3))
    root = "ROOT y = s32[] conditional(i, t, t, t), branch_computations={b0, b1, b2}"
    executable = compiled(f"{branches}ENTRY main {{\ni = s32[] parameter(0)\nt = () tuple()\n{root}\n}}")
    assert executable.run([np.int32(index)]) == [expected]


def test_a_host_step_between_kernels():
    lines = "x = f32[2,2] parameter(0)\ny = f32[2,2] add(x, x)\nz = f32[2,2] cholesky(y), lower=true"
    module = hlo_tools.parse(f"ENTRY main {{\n{lines}\nROOT r = f32[2,2] negate(z)\n}}")
    options = {"xla_disable_hlo_passes": "small-linear-algebra-marker,lapack-call-marker"}
    (result,) = hlo_tools.compile(module, options=options).run([np.float32([[2, 1], [1, 5]])])
    np.testing.assert_allclose(result, [[-2, 0], [-1, -3]], rtol=1e-6)


def test_an_error_in_a_host_step_ends_the_run():
    executable = compiled("ENTRY main {\nt = token[] after-all()\nROOT x = (f32[2], token[]) infeed(t)\n}")
    for _ in range(2):
        with pytest.raises(hlo_tools.HloError, match="queue is empty"):
            executable.run([])


def test_an_unknown_target_is_named_when_compiling():
    with pytest.raises(hlo_tools.HloError, match="'mystery'"):
        compiled('ENTRY main {\nROOT x = f32[2] custom-call(), custom_call_target="mystery"\n}')


def test_a_module_too_large_for_the_machine_is_an_error():
    executable = compiled(
        "ENTRY main {\nx = s8[] parameter(0)\nROOT y = s8[1000000000,1000000] broadcast(x), dimensions={}\n}"
    )
    with pytest.raises(hlo_tools.HloError, match="GiB"):
        executable.run([np.int8(1)])


def test_the_cache_is_used_and_a_damaged_entry_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("HLO_TOOLS_CACHE", str(tmp_path))
    compilations, compile_text = [], machines.object_code
    monkeypatch.setattr(machines, "object_code", lambda *args: compilations.append(args) or compile_text(*args))
    text = "define i32 @one() { ret i32 1 }"
    code = cache.object_code(text, host_target())
    assert (cache.object_code(text, host_target()), len(compilations)) == (code, 1)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert (cache.object_code(text, host_target()), len(compilations)) == (code, 2)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("hlo-backend", "is_scheduled=true"),
        ("buffer-assignment", f"result 0, size {4 * SIZE}"),
        ("loops", "function kernel0_phase0"),
        ("llvm-before-optimizations", "define void @kernel0_phase0"),
        ("llvm", "target triple"),
        ("asm", "kernel0_phase0:"),
    ],
)
def test_stages(stage, expected):
    platform = registry.find("cpu")
    module = platform.optimize(hlo_tools.parse(f"HloModule m\n{DOUBLE}"), Options())
    assert expected in platform.stage(stage)(module, Options())


def test_a_dynamic_result_has_its_run_time_size():
    executable = compiled("ENTRY main {\nx = s32[<=8] parameter(0)\nROOT y = s32[<=8] add(x, x)\n}")
    assert executable.run([X[:3]])[0].tolist() == [0, 2, 4]


def test_later_runs_check_their_arguments_as_the_first_does():
    b = hlo_tools.Builder()
    executable = hlo_tools.compile(b.build(b.parameter("f32[]") * b.parameter("f32[2,3]")))
    two, x = np.array(2, np.float32), np.arange(6, dtype=np.float32).reshape(2, 3)
    unaligned = np.frombuffer(b"0" + x.tobytes(), np.float32, offset=1).reshape(2, 3)
    for same in (x, x, np.asfortranarray(x), unaligned, np.repeat(x, 2, 1)[:, ::2], np.ma.array(x), x):
        assert executable.run([two, same])[0].tolist() == [[0, 2, 4], [6, 8, 10]]
    wrong = (x.reshape(3, 2), x.reshape(6), x[None], x[:1], x.view(np.int32), None, "text")
    for args in ([], [two], [two, x, x], [x, two], *([two, other] for other in wrong)):
        with pytest.raises(hlo_tools.HloError, match=r"must be|takes a list"):
            executable.run(args)
