"""A rehearsal of `tools/check_gpu.py`, in which every process gets the mock of NVIDIA's library."""

import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from tests.runtime import mock_libcuda
from tests.support import ROOT

SQUARE = "ENTRY main { x = f32[64] parameter(0)  ROOT y = f32[64] multiply(x, x) }"
PRODUCT = """ENTRY main { x = TYPE[256,256] parameter(0)
  ROOT y = TYPE[256,256] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0} }"""


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")


def test_the_report_has_each_result_and_each_failure(tmp_path):
    pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
    if not (shutil.which("cc") and sys.platform == "linux"):
        pytest.skip("the mock library needs Linux and a C compiler")
    files = {
        "bench/square.hlo": SQUARE,
        "bench/broken.hlo": "ENTRY main {",
        "tools/check.py": "print('run: 1 of 2 pass'); raise SystemExit(1)",
        "site/sitecustomize.py": "from tests.runtime.mock_libcuda import MockCuda\n"
        f"mock = MockCuda({mock_libcuda.build_stub(tmp_path)!r})",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    command = [sys.executable, ROOT / "tools/check_gpu.py", f"--shared={tmp_path}", "--skip=elementwise"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT}", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (1, "")
    lines = {line.split()[0]: line for line in (tmp_path / "gpu-report.txt").read_text().splitlines() if line}
    assert lines["run:"] == "run: 1 of 2 pass" and "FAILS" in lines["broken"] and "FAILED" in lines
    _, kind, ours, xla, *_, error = lines["square"].split()
    assert (kind, xla, float(error)) == ("memory-bound", "-", 0) and float(ours) > 0
    assert "no limit was checked" in lines["XLA:GPU"]


def test_a_limit_holds_for_both_clocks(tools):
    from check_gpu import faults_of, kind_of

    texts = (SQUARE, PRODUCT.replace("TYPE", "bf16"), PRODUCT.replace("TYPE", "f32"))
    assert [kind_of(hlo_tools.parse(text)) for text in texts] == ["memory-bound", "bf16 dot", "other"]
    figures = {"ours": {"error": 0, "seconds": 5, "busy": 4.8}, "xla": {"seconds": 9, "busy": 4}}
    assert faults_of(SQUARE, "memory-bound", figures) == ["above 1.1 in kernels"]
    assert faults_of(SQUARE, "bf16 dot", figures) == []
    figures["ours"]["error"] = 0.01
    assert faults_of(SQUARE, "other", figures) == ["the results are not those of cpu"]


def test_the_figures(tools):
    from gpu_benchmark import relative_error
    from gpu_timing import Activity, busy_seconds

    assert (
        busy_seconds([Activity("a", 0, 10), Activity("b", 2, 5), Activity("c", 8, 12), Activity("d", 20, 21)]) == 13e-9
    )
    assert relative_error([np.float32([3, 4.5])], [np.float32([3, 4])]) == pytest.approx(0.1)
    assert relative_error([np.float32([np.nan])], [np.float32([1])]) == math.inf
    assert relative_error([np.int32([1000, 1])], [np.int32([1000, 2])]) == math.inf
