"""The commands on the platforms cuda and cuda-sim, with no GPU."""

import json
from pathlib import Path

import pytest

from hlo_tools.errors import HloError
from hlo_tools.runtime.cuda.gpu import gpu_architecture

MODULE = "HloModule m\nENTRY main { x = f32[999] parameter(0)  ROOT y = f32[999] exponential(x) }"
STAGES = {
    "buffer-assignment": "arguments: 3996 bytes",
    "hlo": "fusion(",
    "hlo-backend": "is_scheduled=true",
    "html": "<html",
    "llvm": "ptx_kernel",
    "llvm-after-optimizations": "ptx_kernel",
    "llvm-before-optimizations": "ptx_kernel",
    "loops": "threads for %exponential_fusion",
    "ptx": ".target sm_80",
    "schedules": '"kind": ',
}


def has_gpu():
    try:
        return bool(gpu_architecture())
    except HloError:
        return False


def test_every_stage(shell):
    assert shell("hlo-opt --platform=gpu --list-stages").stdout.split() == list(STAGES)
    for stage, mark in STAGES.items():
        assert mark in shell(f"hlo-opt --platform=CUDA --stage={stage} -", MODULE).stdout, stage


def test_the_device_comes_from_a_file_or_from_arch(shell):
    Path("h100.txtpb").write_text("gpu_device_info { cuda_compute_capability { major: 9 minor: 0 } }")
    line = "hlo-opt --platform=cuda --stage=ptx -"
    assert ".target sm_90" in shell(f"{line} --xla_gpu_target_config_filename h100.txtpb", MODULE).stdout
    assert ".target sm_86" in shell(f"{line} --xla_gpu_target_config_filename=h100.txtpb --arch=8.6", MODULE).stdout
    assert "unknown GPU architecture" in shell(f"{line} --arch=banana", MODULE, status=2).stderr
    assert "none.txtpb" in shell(f"{line} --xla_gpu_target_config_filename=none.txtpb", MODULE, status=2).stderr


def test_the_simulator_is_compared_and_dumped(shell):
    shell("run-hlo-module --platform=cuda-sim --arch=9.0 --xla_dump_to=dump -", MODULE)
    assert list(Path("dump").glob("*cuda-sim_after_optimizations-buffer-assignment.txt"))


def test_with_no_gpu_one_line_points_to_the_simulator(shell):
    if has_gpu():
        pytest.skip("there is a GPU")
    (line,) = shell("run-hlo-module --platform=CUDA -", MODULE, status=2).stderr.splitlines()
    assert "cuda-sim" in line


def test_a_gpu_agrees_with_the_interpreter(shell, testdata):
    if not has_gpu():
        pytest.skip("there is no GPU")
    shell("run-hlo-module --platform=CUDA transformer_block.hlo softmax_bf16.hlo")


def test_the_memory_view_shows_the_arena_of_the_gpu(shell, testdata):
    report = json.loads(shell("hlo-dump --platform=cuda --view=memory --json transformer_block.hlo").stdout)
    buffers = shell("hlo-opt --platform=cuda --stage=buffer-assignment transformer_block.hlo").stdout
    assert f"arena: {report['arena_bytes']} bytes" in buffers
    assert report["scratch_bytes"] == 0


def test_profile_shows_the_traffic(shell):
    module = (
        "HloModule m\nENTRY main { x = f32[64,64] parameter(0)  ROOT y = f32[64,1] slice(x), slice={[0:64], [3:4]} }"
    )
    line = "run-hlo-module --platform=cuda-sim --profile -"
    (kernel,) = json.loads(shell(f"{line} --json", module).stdout)["runs"][0]["profile"]["kernels"]
    assert (kernel["launches"], kernel["global_loads"]["sectors"], kernel["global_loads"]["bytes_used"]) == (1, 64, 256)
    assert "12.5%" in shell(line, module).stdout
