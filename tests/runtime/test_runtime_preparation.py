"""What a host call prepares once: its library, and the views of a frame's memory."""

import subprocess
import sys

import numpy as np
import pytest

import hlo_tools

PROGRAM = """
import sys, numpy as np, hlo_tools
module = hlo_tools.parse("HloModule m ENTRY e { x = f32[2,2] parameter(0) ROOT y = " + sys.argv[1] + " }")
assert "scipy" not in sys.modules
executable = hlo_tools.compile(module, "interpreter")
before = set(sys.modules)
executable.run([np.eye(2, dtype=np.float32)])
print([name for name in set(sys.modules) - before if name.startswith("scipy")])
"""


@pytest.mark.parametrize(
    "line",
    [
        "c64[2,2] fft(x), fft_type=RFFT, fft_length={2}",
        "f32[2,2] cholesky(x), lower=true",
        '(f32[2,2], s32[2], s32[]) custom-call(x), custom_call_target="lapack_sgetrf_ffi"',
        "f32[2,2] erf(x)",
    ],
    ids=["fft", "cholesky", "lapack", "erf"],
)
def test_compiling_imports_scipy_and_neither_parsing_nor_running_does(line):
    done = subprocess.run([sys.executable, "-c", PROGRAM, line], capture_output=True, text=True, timeout=120)
    assert done.stdout == "[]\n", done.stderr


def test_each_run_reads_its_own_arguments_and_writes_its_own_results():
    text = "HloModule m ENTRY e { x = f32[2,2] parameter(0) ROOT y = f32[2,2] cholesky(x), lower=true }"
    in_python = {"xla_disable_hlo_passes": "small-linear-algebra-marker,lapack-call-marker"}
    executable = hlo_tools.compile(hlo_tools.parse(text), "cpu", options=in_python)
    identity = np.eye(2, dtype=np.float32)
    arguments = [identity * n * n for n in range(1, 41)]
    results = [executable.run([x])[0] for x in arguments * 2]
    np.testing.assert_array_equal(results, [identity * n for n in range(1, 41)] * 2)
