"""The real driver, through the real cuda-bindings, against a mock of NVIDIA's library; and on a GPU if there is one."""

import gc
import shutil
import subprocess
import sys

import numpy as np
import pytest

from hlo_tools.backend.gpu.backend import GpuBackend
from hlo_tools.errors import HloError, InternalError
from hlo_tools.runtime.cuda import gpu
from hlo_tools.runtime.cuda.driver_api import DriverApi
from hlo_tools.runtime.device_buffer import DeviceBuffer
from tests.backend.gpu.test_tensor_cores import check_first_use
from tests.runtime import cuda_checks as checks
from tests.runtime import mock_libcuda
from tests.support import ROOT


@pytest.mark.parametrize("merges", [True, False])
@pytest.mark.parametrize("check", [*checks.ALL, checks.check_many_operands])
def test_on_a_real_gpu(check, merges, monkeypatch):
    try:
        gpu.gpu_architecture()
    except HloError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(GpuBackend, "merges_launches", merges)
    check()


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(HloError, match=r"\A.*hlo_tools\[cuda\].*cuda-sim.*\Z"):
        DriverApi()


def test_the_loaders_message_is_kept(monkeypatch):
    driver = pytest.importorskip("cuda.bindings.driver", reason="needs the cuda extra")

    def refuse(flags):
        raise RuntimeError("libcuda.so.1: wrong\nELF class")

    monkeypatch.setattr(driver, "cuInit", refuse)
    with pytest.raises(HloError, match=r"\Athere is no CUDA GPU here .*libcuda.so.1: wrong ELF class.*cuda-sim.*\Z"):
        DriverApi()


def test_against_a_mock_library(tmp_path):
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    if not (shutil.which("cc") and sys.platform == "linux"):
        pytest.skip("the mock library needs Linux and a C compiler")
    command = [sys.executable, "-m", "tests.runtime.test_cuda_driver", mock_libcuda.build_stub(tmp_path)]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (child.returncode, child.stderr) == (0, "")


def check_starting(mock):
    for status, message in (
        (mock_libcuda.NO_DEVICE, r"there is no CUDA GPU here \(CUDA_ERROR_NO_DEVICE: the driver's text for 100\)"),
        (
            mock_libcuda.DRIVER_MISMATCH,
            r"the GPU cannot be used \(cuInit gave \w+_MISMATCH: the driver's text for 803\)",
        ),
    ):
        mock.failures = {"cuInit": status}
        with pytest.raises(HloError, match=rf"\A{message}.*cuda-sim.*\Z"):
            checks.compiled(checks.STEP)
    mock.failures, mock.version = {}, 11080
    with pytest.raises(HloError, match=r"cuda-bindings \d+ needs an NVIDIA driver .* is for CUDA 11\.8"):
        checks.compiled(checks.STEP)
    mock.version = 13000


def check_architectures(mock):
    for options, target in (({}, "sm_86"), ({"arch": "7.5"}, "sm_75")):
        checks.compiled(checks.STEP, options)
        assert f".target {target}" in mock.texts[-1]
    with pytest.raises(HloError, match="code for sm_90 cannot run on this GPU, which is sm_86"):
        checks.compiled(checks.STEP, {"arch": "9.0"})


def check_a_table_of_addresses(mock):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hlo_tools.backend.gpu.kernel.MAX_PARAMETERS", 4)  # the simulator is slow to compile 512
        checks.check_many_operands()
    assert "_param_1" not in mock.texts[-1]


def check_an_older_driver(mock):
    """It has no conditional nodes, so the host decides."""
    cuda, before = gpu.shared_gpu().cuda, mock.calls["cuGraphAddNode"]
    cuda.version = 12040
    checks.check_control_flow(0)
    assert mock.calls["cuGraphAddNode"] == before
    mock.capability = (12, 0)
    with pytest.raises(HloError, match=r"PTX 8\.7, which needs an NVIDIA driver for CUDA 12\.8 .* is for CUDA 12\.4"):
        checks.compiled(checks.STEP)
    mock.capability, cuda.version = (8, 6), mock.version


def check_a_driver_that_refuses_graphs(mock):
    mock.failures = {"cuGraphExecKernelNodeSetParams": mock_libcuda.INVALID_VALUE}
    checks.check_buffers_that_move()
    mock.failures = {"cuGraphAddNode": mock_libcuda.INVALID_VALUE}
    with pytest.warns(RuntimeWarning, match="without a CUDA graph.*cuGraphAddNode.* gave CUDA_ERROR_INVALID_VALUE"):
        checks.check_threads()
    mock.failures = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HLO_TOOLS_CUDA_GRAPHS", "off")
        assert calls_of_a_run(mock, checks.STEP, checks.STEP_ARGUMENTS).keys() == {"cuLaunchKernelEx"}


def calls_of_a_run(mock, text, args, feed_back=False):
    """Of the driver, once a few runs have gone before."""
    executor = checks.compiled(text).device_executor
    buffers = [DeviceBuffer.holding(executor.memory, np.asarray(x)) for x in args]
    gc.collect()  # an executable that is freed later would empty the pool
    for _ in range(6):
        before = mock.calls.copy()
        buffers = (buffers, executor.enqueue(buffers))[feed_back]
    return {name: count for name, count in (mock.calls - before).items() if not name.startswith("cuCtx")}


def check_driver_calls(mock):
    one_kernel = "ENTRY main { x = s32[5,300] parameter(0)  ROOT y = s32[5,300] negate(x) }"
    assert calls_of_a_run(mock, one_kernel, [checks.NUMBERS]) == {"cuLaunchKernelEx": 1}
    assert calls_of_a_run(mock, checks.STEP, checks.STEP_ARGUMENTS, feed_back=True) == {"cuGraphLaunch": 1}
    counted = calls_of_a_run(mock, checks.COUNTED, [checks.NUMBERS])
    assert counted.keys() == {"cuGraphLaunch"} and 2 < counted["cuGraphLaunch"] < 20  # and so no waiting
    unknown = calls_of_a_run(mock, checks.DOUBLING, [checks.NUMBERS, checks.NONE])
    assert (unknown["cuGraphLaunch"], unknown["cuEventRecord"], "cuMemcpyDtoHAsync" in unknown) == (1, 1, False)


def check_page_locked_source(mock):
    memory = gpu.shared_gpu()
    source = np.ctypeslib.as_array(memory.take_flag()).reshape(1)
    buffer = DeviceBuffer.holding(memory, source)
    source[0] = 1
    memory.download(source, buffer.address)
    assert source[0] == 0


def check_failures(mock):
    for failures, kind, message in (
        ({"cuMemAlloc": mock_libcuda.OUT_OF_MEMORY}, HloError, "the GPU is out of memory"),
        ({"cuEventQuery": mock_libcuda.ILLEGAL_ADDRESS}, InternalError, "_ILLEGAL_ADDRESS: the driver's text for 700"),
        ({"compiler": True}, InternalError, "INVALID_PTX.*\nline 3: no such register$"),
    ):
        release_all()
        mock.failures = failures
        with pytest.raises(kind, match=message):
            checks.compiled(checks.STEP).run(checks.STEP_ARGUMENTS)
        mock.failures = {}


def release_all():
    gpu.shared_gpu().synchronize()
    gc.collect()
    gpu.shared_gpu().unload_unused_modules()
    gpu.shared_gpu().pool.trim()


def use_mock(mock):
    GpuBackend.merges_launches = False  # or each of these small programs would be one kernel
    check_starting(mock)
    check_architectures(mock)
    check_first_use(mock.texts)
    gc.freeze()  # collections are then quick
    for check in checks.ALL:
        check()
    assert mock.calls["cuGraphExecKernelNodeSetParams"] and mock.calls["cuGraphAddNode"]
    assert {round(x.seconds * 1e6 / x.calls, 6) for x in checks.check_profile()} <= {1, 2}
    check_a_table_of_addresses(mock)
    check_a_driver_that_refuses_graphs(mock)
    for check in (check_an_older_driver, check_driver_calls, check_page_locked_source, check_failures):
        check(mock)
    mock.capability, GpuBackend.merges_launches = (9, 0), True
    checks.check_buffers_that_move()
    release_all()
    assert not mock.allocations and not any(mock.contexts.values())
    kept = [x for x in mock.objects.values() if isinstance(x, mock_libcuda.Module | mock_libcuda.Graph)]
    assert len(kept) == 2, "only the executor's own kernels stay loaded"


if __name__ == "__main__":
    use_mock(mock_libcuda.MockCuda(sys.argv[1]))
