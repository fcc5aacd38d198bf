"""Describing a GPU by its architecture or by XLA's target config."""

import pytest

from hlo_tools.backend.gpu.device import GpuModel, device_for
from hlo_tools.errors import HloError

CAPABILITY = "cuda_compute_capability { major: 9 }"


def read(tmp_path, text, arch=""):
    (tmp_path / "gpu.txtpb").write_text(text)
    return device_for(arch, str(tmp_path / "gpu.txtpb"))


@pytest.mark.parametrize("written", ["9.0a", "90a", "sm_90a", "SM90A", "compute_90a"])
def test_spellings_of_an_architecture(written):
    assert device_for(written).arch == "sm_90a"


def test_a_config_gives_its_figures_and_may_hold_anything_else(tmp_path):
    text = f"""# a comment
        platform_name: "CUDA" device_description_str: "Big {{one}}"
        gpu_device_info {{
          {CAPABILITY} core_count: 132 shared_memory_per_block: 100000 clock_rate_ghz: 1.98
          units {{ rates {{ key: 1 value {{ core_count: -4 }} }} rates [{{ key: 2 }}, {{ key: 3 }}] }}
        }}
        dnn_version_info: < major: 8, minor: 3 >"""
    assert read(tmp_path, text) == GpuModel("sm_90", "Big {one}", core_count=132)
    assert read(tmp_path, text, "8.6").arch == "sm_86"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "gives no compute capability"),
        ("gpu_device_info {", "not valid protobuf text"),
        ("a { b: [1, ", "not valid protobuf text"),
        ("a {" * 5000, "nested too deeply"),
        ('platform_name: "ROCM"', "describes a 'ROCM' device"),
        ("gpu_device_info { cuda_compute_capability { major: 3 minor: 5 } }", "txtpb: unknown GPU architecture '3.5'"),
        (f"gpu_device_info {{ {CAPABILITY} core_count: 0 }}", "core_count is '0'"),
        (f"gpu_device_info {{ {CAPABILITY} core_count: many }}", "core_count is 'many'"),
        (f"gpu_device_info {{ {CAPABILITY} threads_per_warp: 64 }}", "threads_per_warp is 64"),
    ],
    ids=lambda x: x[:30],
)
def test_a_bad_config_is_an_error(tmp_path, text, said):
    with pytest.raises(HloError, match=said):
        read(tmp_path, text)


def test_a_missing_config_is_an_error(tmp_path):
    with pytest.raises(HloError, match="cannot read"):
        device_for(config_file=str(tmp_path / "none.txtpb"))


@pytest.mark.parametrize("capability", ["", "cuda_compute_capability { major: 6 }"])
def test_arch_stands_in_for_a_capability_that_is_missing_or_unknown(tmp_path, capability):
    assert read(tmp_path, f"gpu_device_info {{ {capability} core_count: 56 }}", "7.0") == GpuModel(
        "sm_70", core_count=56
    )
