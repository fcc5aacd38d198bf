"""The frame of a compilation: the order of the passes, the `Program`, and the runtime's raw entry."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.cpu import kernels as cpu_kernels
from hlo_tools.backend.gpu import kernels as gpu_kernels
from hlo_tools.backend.kernel_shapes import KernelShapeTable
from hlo_tools.errors import InternalError
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.passes.pipelines import ORDER, PARTITIONER, PIPELINE, check_order, flattened
from hlo_tools.platforms.cpu import HOST, PLATFORM
from hlo_tools.platforms.cuda import PLATFORM as CUDA
from hlo_tools.platforms.registry import find
from hlo_tools.runtime.cpu.executor import CpuExecutor
from hlo_tools.runtime.cpu.serialization import program_bytes, read_program
from hlo_tools.runtime.program import Program

MODULE = """ENTRY main {
  x = f32[40,40] parameter(0)
  c = f32[40] iota(), iota_dimension=0
  square = f32[40,40] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT all = (f32[40,40], f32[40], f32[40,40]) tuple(square, c, x)
}"""
X = np.arange(1600, dtype=np.float32).reshape(40, 40) % 7


def program_for(platform):
    return platform.compile.program(hlo_tools.parse(MODULE), Options(), lambda x: platform.optimize(x, Options()))


def test_every_constraint_binds_in_the_real_pipeline():
    names = list(flattened((*PARTITIONER, *PIPELINE)))
    check_order(names)
    for earlier, later, reason in ORDER:
        assert {earlier, later} <= set(names)
        with pytest.raises(InternalError, match=reason):
            check_order([later, earlier])


def test_a_platform_with_its_passes_out_of_order_compiles_nothing():
    backwards = dataclasses.replace(PLATFORM, pipeline=(*PIPELINE[:-2], *PIPELINE[:-3:-1]))
    with pytest.raises(InternalError, match="hlo-memory-scheduler must run before copy-insertion"):
        backwards.build(hlo_tools.parse(MODULE), Options())


@pytest.mark.parametrize("name", ["cpu", "cuda-sim"])
def test_each_compiled_platform_gives_a_program(name):
    program = program_for(find(name))
    assert isinstance(program, Program) and list(program.argument_bytes) == [X.nbytes]
    np.testing.assert_array_equal(find(name).compile.load(program).run([X], False, None)[0], X @ X)


def test_the_runtime_takes_plain_addresses():
    memory = np.zeros(1600 * 3 + 40, np.float32)
    x, square, count, same = np.split(memory, [1600, 3200, 3240])
    x[:] = X.ravel()
    CpuExecutor(program_for(PLATFORM)).run_at([part.ctypes.data for part in (x, square, count, same)])
    np.testing.assert_array_equal([square, same], [(X @ X).ravel(), x])
    np.testing.assert_array_equal(count, range(40))


RUN_ALONE = """
import sys
import numpy as np
from hlo_tools.runtime.cpu.executor import CpuExecutor
from hlo_tools.runtime.cpu.serialization import read_program
results = CpuExecutor(read_program(sys.stdin.buffer.read())).run([np.eye(40, dtype=np.float32) * 3], False, None)
print(results[0][5, 5], {name.split(".")[1] for name in sys.modules if name.startswith("hlo_tools.")}
      & {"backend", "passes", "analysis", "interpreter", "platforms"})
"""


def test_another_process_runs_a_program_and_imports_no_compiler():
    data = program_bytes(HOST.program(hlo_tools.parse(MODULE), Options(), lambda x: PLATFORM.optimize(x, Options())))
    assert program_bytes(read_program(data)) == data
    done = subprocess.run([sys.executable, "-c", RUN_ALONE], input=data, capture_output=True, check=True)
    assert done.stdout.split() == [b"9.0", b"set()"]


RUN_SIMULATED = """
import pickle, sys
import numpy as np
from hlo_tools.runtime.cuda import gpu, simulator
for_gpu, simulated = pickle.load(sys.stdin.buffer)
results = simulator.load_on_simulator(simulated).run([np.eye(40, dtype=np.float32) * 3], False, None)
print(results[0][5, 5], {name.split(".")[1] for name in sys.modules if name.startswith("hlo_tools.")}
      & {"backend", "passes", "analysis", "interpreter", "platforms"})
"""


def test_a_program_for_a_gpu_is_finished_code_that_needs_no_compiler():
    for_gpu, simulated = program_for(CUDA), program_for(find("cuda-sim"))
    assert for_gpu.code.launches == {name: kernel.launch for name, kernel in simulated.code.kernels.items()} != {}
    assert all(f".entry {name}(" in for_gpu.code.text for name in for_gpu.code.launches)
    data = pickle.dumps((for_gpu, simulated))
    done = subprocess.run([sys.executable, "-c", RUN_SIMULATED], input=data, capture_output=True, check=True)
    assert done.stdout.split() == [b"9.0", b"set()"]


def test_a_hero_with_no_kernel_shape_is_named():
    module = hlo_tools.parse(
        "ENTRY main { x = f32[40] parameter(0)  ROOT best = (f32[2], s32[2]) topk(x), k=2, largest=true }"
    )
    with pytest.raises(InternalError, match="topk is a hero"):
        KernelShapeTable(None, {}).find(module.entry)


def test_every_target_has_a_kernel_shape_for_the_same_heroes():
    assert cpu_kernels.HERO_KERNELS.keys() - {ops.CustomCall, ops.Fft} == gpu_kernels.HERO_KERNELS.keys()
