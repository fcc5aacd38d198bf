"""The real driver, through the real cuda-bindings, against a mock of NVIDIA's library; and on a GPU if there is one."""

import gc
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hlo_tools
from hlo_tools.errors import HloError, InternalError
from hlo_tools.runtime.cuda import gpu
from tests.backend.gpu.test_tensor_cores import check_first_use
from tests.runtime import mock_libcuda
from tests.support import ROOT

MODULE = """
add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }
again { x = s32[5,300] parameter(0)  zero = s32[] constant(0)  limit = s32[] constant(100000000)
  sum = s32[] reduce(x, zero), dimensions={0,1}, to_apply=add
  ROOT more = pred[] compare(sum, limit), direction=LT }
double { x = s32[5,300] parameter(0)  ROOT y = s32[5,300] add(x, x) }
ENTRY main { x = s32[5,300] parameter(0)  none = f32[0] parameter(1)
  y = s32[5,300] while(x), condition=again, body=double
  ROOT all = (s32[5,300], s32[5,300], f32[0]) tuple(y, x, none) }
"""
NUMBERS = np.arange(1500, dtype=np.int32).reshape(5, 300)


def check_module(options=None):
    executable = hlo_tools.compile(hlo_tools.parse(MODULE), "cuda", options=options)
    with ThreadPoolExecutor(2) as pool:
        for doubled, same, none in pool.map(executable.run, [[NUMBERS, np.empty(0, np.float32)]] * 3):
            assert (doubled == NUMBERS * 128).all() and (same == NUMBERS).all() and none.size == 0


def check_many_operands(count=520):
    lines = "".join(f"p{n} = s32[1] parameter({n})\n" for n in range(count))
    root = f"ROOT all = s32[{count}] concatenate({', '.join(f'p{n}' for n in range(count))}), dimensions={{0}}"
    executable = hlo_tools.compile(hlo_tools.parse(f"ENTRY main {{ {lines} {root} }}"), "cuda")
    (joined,) = executable.run([np.int32([n]) for n in range(count)])
    assert joined.tolist() == list(range(count))


def test_on_a_real_gpu():
    try:
        gpu.gpu_architecture()
    except HloError as error:
        pytest.skip(str(error))
    check_module()
    check_many_operands()


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    gpu._cuda.cache_clear()
    gpu.shared_gpu.cache_clear()
    with pytest.raises(HloError, match=r"\A.*hlo_tools\[cuda\].*cuda-sim.*\Z"):
        check_module()


def test_against_a_mock_library(tmp_path):
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    if not (shutil.which("cc") and sys.platform == "linux"):
        pytest.skip("the mock library needs Linux and a C compiler")
    stub = tmp_path / "libcuda.so.1"
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", stub, "-x", "c", "-"]
    subprocess.run(build, input=mock_libcuda.STUB, text=True, check=True)
    command = [sys.executable, "-m", "tests.runtime.test_cuda_driver", stub]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (child.returncode, child.stderr) == (0, "")


def use_mock(mock):
    mock.failures = {"cuInit": mock_libcuda.NO_DEVICE}
    with pytest.raises(HloError, match=r"\Athere is no CUDA GPU here \(CUDA_ERROR_NO_DEVICE\).*cuda-sim.*\Z"):
        check_module()
    mock.failures = {}
    for options, target in (({}, "sm_86"), ({"arch": "7.5"}, "sm_75")):
        check_module(options)
        assert f".target {target}" in mock.texts[-1]
    check_many_operands()
    assert "_param_1" not in mock.texts[-1]
    check_first_use(mock.texts)
    with pytest.raises(HloError, match="code for sm_90 cannot run on this GPU, which is sm_86"):
        check_module({"arch": "9.0"})
    for failures, kind, message in (
        ({"cuMemAlloc": mock_libcuda.OUT_OF_MEMORY}, HloError, "the GPU is out of memory"),
        ({"cuMemcpyDtoH": mock_libcuda.ILLEGAL_ADDRESS}, InternalError, "gave CUDA_ERROR_ILLEGAL_ADDRESS"),
        ({"compiler": True}, InternalError, "INVALID_PTX\nline 3: no such register$"),
    ):
        gc.collect()
        gpu.shared_gpu().trim()
        mock.failures = failures
        with pytest.raises(kind, match=message):
            check_module()
    gc.collect()
    gpu.shared_gpu().trim()
    assert not mock.allocations and not mock.modules and not any(mock.contexts.values())


if __name__ == "__main__":
    use_mock(mock_libcuda.MockCuda(sys.argv[1]))
