"""XLA:GPU with no GPU. Targets, errors and the bisection's logic are tested without the xla-gpu extra too."""

import json
import os
import re
import shlex

import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.errors import HloError
from hlo_tools.formats.proto.schemaless import read_nested_fields
from hlo_tools.options import Options
from hlo_tools.platforms.xla import gpu_toolkit
from hlo_tools.platforms.xla.gpu_targets import target_of
from hlo_tools.platforms.xla.platform import XlaPlatform
from hlo_tools.platforms.xla.preparation import make_portable
from tests.commands import invoke
from tests.support import TESTDATA, needs_xla

needs_plugin = pytest.mark.skipif(not gpu_toolkit.has_plugin(), reason="needs the xla-gpu extra")

H100 = "--platform=xla:gpu --arch=9.0"
ARCHS = ["7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0"]
NESTED = TESTDATA / "faults" / "nested_dynamic_slice_clamps.hlo"


def module(body, header=""):
    return f"HloModule m{header}\nENTRY main {{\n{body}\n}}"


TANH = module("x = f32[64] parameter(0)  ROOT y = f32[64] tanh(x)")
ROUNDS = module("""x = f32[64] parameter(0)  narrow = f16[64] convert(x)  ROOT wide = f32[64] convert(narrow)""")


def run(line, stdin=None, status=0):
    result = invoke(shlex.split(line), stdin, status)
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XLA_FLAGS", raising=False)


def target_file(tmp_path, edit=lambda text: text):
    path = tmp_path / "card.txtpb"
    path.write_text(edit(target_of(Options(arch="8.0")).config))
    return str(path)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_built_in_target_is_a_valid_target_file(arch, tmp_path):
    built_in = target_of(Options(arch=arch))
    read = target_of(Options(xla_gpu_target_config_filename=target_file(tmp_path, lambda _: built_in.config)))
    assert read[:3] == built_in[:3]
    fields = read_nested_fields(built_in.config, arch)
    assert ".".join(fields[f"gpu_device_info.cuda_compute_capability.{x}"] for x in ("major", "minor")) == arch


def test_arch_has_several_spellings_and_overrides_a_file(tmp_path):
    assert len({target_of(Options(arch=arch)).config for arch in ("9.0", "sm_90", "9.0a")}) == 1
    target = target_of(Options(arch="8.7", xla_gpu_target_config_filename=target_file(tmp_path)))
    assert "major: 8 minor: 7" in target.config and "A100" in target.name


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-3], "card.txtpb:"),
        (lambda text: "", "describes no CUDA device"),
        (lambda text: text.replace("CUDA", "ROCM"), 'its platform_name is "ROCM"'),
        (lambda text: text.replace("core_count: 108", "core_count: 0"), "gpu_device_info for core_count"),
        (lambda text: re.sub("device_memory_size.*", "", text), "gpu_device_info for device_memory_size"),
    ],
)
def test_a_bad_target_file_is_one_error(edit, message, tmp_path):
    flags = f"--platform=xla:gpu --xla_gpu_target_config_filename={target_file(tmp_path, edit)}"
    assert message in run(f"hlo-opt {flags} -", TANH, status=2).stderr


def test_an_unknown_target_is_one_error():
    assert "those built in are 7.5, 8.0" in run("hlo-dump --platform=xla:gpu --arch=8.7 -", TANH, status=2).stderr
    assert "unknown GPU architecture" in run("hlo-bisect --platform=xla:gpu --arch=h100 -", TANH, status=2).stderr
    line = "hlo-opt --platform=xla:gpu --xla_gpu_target_config_filename=none.txtpb -"
    assert "cannot read none.txtpb" in run(line, TANH, status=2).stderr


@pytest.mark.parametrize("command", ["hlo-opt", "hlo-dump", "hlo-bisect"])
def test_the_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setattr(gpu_toolkit, "has_plugin", lambda: False)
    assert "pip install 'hlo_tools[xla-gpu]'" in run(f"{command} {H100} -", TANH, status=2).stderr


def test_ptxas_is_sought_in_order_and_named_if_missing(tmp_path, monkeypatch):
    for name in ("home", "path"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin" / "ptxas").touch(mode=0o755)
    monkeypatch.setattr(gpu_toolkit, "_WHEEL_FOLDERS", ())
    monkeypatch.setattr(gpu_toolkit, "_USUAL_FOLDERS", ())
    monkeypatch.delenv("CUDA_ROOT", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    assert gpu_toolkit.toolkit_folder() == str(tmp_path / "home")
    monkeypatch.delenv("CUDA_HOME")
    assert gpu_toolkit.toolkit_folder() == str(tmp_path.resolve() / "path")
    with pytest.raises(HloError, match="has no bin/ptxas"):
        gpu_toolkit.toolkit_folder(str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpu_toolkit, "has_plugin", lambda: True)
    assert "needs NVIDIA's ptxas" in run(f"hlo-opt {H100} -", TANH, status=2).stderr


IDENTITIES = module("""x = f32[4] parameter(0)  t = token[] after-all()  a = f32[4] add-dependency(x, t)
    b = f32[4] copy(a), sharding={replicated}  pair = (f32[4], f32[4]) tuple(a, b)
    ROOT c = (f32[4], f32[4]) copy(pair)""")


def test_identities_are_spelled_with_portable_ops():
    edited = hlo_tools.parse(IDENTITIES)
    make_portable(edited)
    hlo_tools.verify(edited)
    assert not {"copy", "add-dependency"} & {instr.op.opcode for instr in edited.instructions()}
    x = np.arange(4, dtype=np.float32)
    np.testing.assert_array_equal(hlo_tools.compile(edited, "interpreter").run([x]), [x, x])


def test_stray_indices_lie_on_both_sides_of_the_range():
    gather = "gather(x, i), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1"
    body = f"x = s32[4] parameter(0)  i = s32[200] parameter(1)  ROOT y = s32[200] {gather}, slice_sizes={{1}}"
    fake = FakeData(hlo_tools.parse(module(body)))
    assert fake.indices() == [False, True]
    assert set(fake.with_stray_indices().arguments()[1]) == set(range(-4, 8))
    assert set(fake.arguments()[1]) == set(range(4))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=needs_plugin)])
def compile_only(request, monkeypatch):
    """The flags of an XLA that only compiles. XLA:CPU can pose as one."""
    if request.param == "gpu":
        return H100
    monkeypatch.setattr(XlaPlatform, "only_compiles", lambda self, options: True)
    return "--platform=xla"


@needs_xla
def test_bisection_names_the_pass_and_its_reproducer_fails(compile_only):
    fault = TESTDATA / "faults" / "mask_times_nonfinite"
    line = f"hlo-bisect {compile_only} {fault}.hlo --inputs={fault}.npz --dump_path=bug --reduce_seconds=0 --json"
    found = json.loads(run(line, status=1).stdout)
    assert found["pass"] in ("algsimp", "gpu-algebraic-simplifier") and found["instruction"] == "out"
    assert found["pass"] in run(f"{found['command']} --dump_path=again", status=1).stdout


@needs_xla
def test_a_clean_verdict_says_that_no_kernel_ran(compile_only):
    result = run(f"hlo-bisect {compile_only} -", TANH)
    assert "no fault found" in result.stdout and "no kernel ran" in result.stderr
    assert "leave out" in run(f"hlo-bisect {compile_only} --reference_platform=cpu -", TANH, status=2).stderr


@needs_xla
def test_the_views_show_what_xla_compiles(compile_only):
    memory = json.loads(run(f"hlo-dump {compile_only} --view=memory --json -", TANH).stdout)
    assert (memory["basis"], memory["peak_bytes"]) == ("xla", 512)
    steps = json.loads(run(f"hlo-dump {compile_only} --view=passes --json -", TANH).stdout)["steps"]
    assert steps[0]["name"] == "import" and any("fusion" in step["opcodes"] for step in steps)


@needs_plugin
@needs_xla
class TestWithTheExtra:
    @pytest.mark.parametrize("arch", ARCHS)
    def test_each_built_in_target_gives_its_ptx(self, arch):
        ptx = run(f"hlo-opt --platform=xla:gpu --arch={arch} --stage=ptx -", TANH).stdout
        assert re.search(rf"^\.target sm_{arch.replace('.', '')}a?$", ptx, re.MULTILINE)

    def test_nested_slices_are_blamed_on_algsimp_even_with_fake_arguments(self):
        if gpu_toolkit._plugin_version() != "0.10.2":
            pytest.skip("the fault is known in 0.10.2, and mended by 0.12.1")
        found = json.loads(run(f"hlo-bisect {H100} {NESTED} --dump_path=bug --json", status=1).stdout)
        assert found["pass"] == "algsimp" and found["reduced_instructions"] <= 5

    def test_excess_precision_is_no_fault_but_its_pass_is_named(self):
        np.save("x.npy", np.full(64, 1e6, np.float32))  # infinite in f16
        line = f"hlo-bisect {H100} --inputs=x.npy --dump_path=bug --reduce_seconds=0 -"
        assert "simplify-fp-conversions" in run(line, ROUNDS).stderr

    def test_library_calls_and_triton_fusions_are_not_blamed(self):
        assert "no fault found" in run(f"hlo-bisect {H100} {TESTDATA / 'transformer_block.hlo'}").stdout
        assert "no fault found" in run(f"hlo-bisect {H100} {TESTDATA / 'gpu' / 'conv_gradients.hlo'}").stdout

    def test_the_memory_view_says_whether_it_fits(self):
        large = TANH.replace("64", f"{1 << 20},{1 << 12}")
        donated = large.replace("HloModule m", "HloModule m, input_output_alias={ {}: (0, {}, may-alias) }")
        for text, arch, gib, fits in [(large, "9.0", 32, True), (large, "8.9", 32, False), (donated, "8.9", 16, True)]:
            data = json.loads(run(f"hlo-dump --platform=xla:gpu --arch={arch} --view=memory --json -", text).stdout)
            assert (data["peak_bytes"], data["device"]["fits"]) == (gib << 30, fits)
        assert "does not fit" in run("hlo-dump --platform=xla:gpu --arch=8.9 --view=memory -", large).stdout

    def test_several_devices_and_ops_that_are_not_portable_compile(self):
        sharded = TESTDATA / "sharded" / "tensor_parallel_step_shardy.hlo"
        assert "all-reduce" in run(f"hlo-opt {H100} {sharded}").stdout
        assert "is_scheduled=true" in run(f"hlo-opt {H100} -", IDENTITIES).stdout
        exchange = "x = s32[3] parameter(0)  y = s32[3] parameter(1)  ROOT z = (s32[3], s32[3]) all-to-all(x, y)"
        assert "no fault found" in run(f"hlo-bisect {H100} -", module(exchange, ", replica_count=2")).stdout

    def test_a_dot_keeps_its_algorithm(self):
        dot = "dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}, algorithm=dot_tf32_tf32_f32"
        text = module(f"x = f32[64,64] parameter(0)  ROOT y = f32[64,64] {dot}")
        assert "dot_tf32_tf32_f32" in run(f"hlo-opt {H100} -", text).stdout.lower()

    def test_calls_that_jax_lowered_for_cuda_stay_or_are_remarked_on(self):
        result = run(f"hlo-opt {H100} {TESTDATA / 'gpu' / 'attention_bias.mlir'}")
        assert ("__cudnn$fmha" in result.stdout) != ("cuDNN's attention" in result.stderr)

    def test_a_dump_has_a_target_file_and_an_unknown_field_is_an_error(self, tmp_path):
        run(f"hlo-opt {H100} --xla_dump_to={tmp_path}/dump -", TANH)
        (config,) = (tmp_path / "dump").glob("*.gpu_target_config.pbtxt")
        line = f"hlo-dump --platform=xla:gpu --xla_gpu_target_config_filename={config} --view=memory -"
        assert "fits on the H100" in run(line, TANH).stdout
        config.write_text(config.read_text() + "unheard_of: 1")
        assert "cannot read it as a GpuTargetConfigProto" in run(line, TANH, status=2).stderr

    @pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="a real GPU would run it")
    def test_running_is_refused(self):
        assert "to run it needs a real one" in run(f"run-hlo-module {H100} -", TANH, status=2).stderr
