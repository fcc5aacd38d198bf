"""hlo-opt, isolate-hlo and hlo-dump, and the flags and streams that all commands share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hlo_tools
from hlo_tools.cli import xla_flags

MODULE = """HloModule twice
ENTRY main {
  x = s32[4] parameter(0)
  zero = s32[] constant(0)
  zeros = s32[4] broadcast(zero), dimensions={}
  same = s32[4] add(x, zeros)
  a = s32[4] negate(same), metadata={op_name="first"}
  b = s32[4] negate(same)
  ROOT y = s32[4] multiply(a, b)
}"""


@pytest.mark.parametrize("flag", ["--passes=algsimp", "--passes algebraic-simplifier", "--passes=algebraic_simplifier"])
def test_passes_run_under_any_spelling(shell, flag):
    assert " add(" not in shell(f"hlo-opt {flag}", MODULE).stdout


def test_with_no_passes_the_text_is_a_fixed_point(shell):
    printed = shell("hlo-opt -", MODULE).stdout
    assert " add(" in printed
    assert shell("hlo-opt --format=hlo", printed).stdout == printed


def test_lists_need_no_file(shell):
    assert shell("hlo-opt --list_passes").stdout == ",".join(hlo_tools.pass_names()) + "\n"
    assert "cse{layout_sensitive=false" in shell("hlo-opt --describe-passes").stdout
    assert "loops" in shell("hlo-opt --platform=CPU --list-stages").stdout.split()


@pytest.mark.parametrize(
    ("stage", "sign"),
    [
        ("hlo", " fusion("),
        ("hlo-backend", "is_scheduled=true"),
        ("buffer-assignment", "arguments: 16 bytes"),
        ("loops", "store"),
        ("llvm-before-optimizations", "define "),
        ("llvm", "define "),
        ("asm", "ret"),
    ],
)
def test_cpu_stages(shell, stage, sign):
    assert sign in shell(f"hlo-opt --platform=cpu --stage={stage}", MODULE).stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hlo-opt --pases=cse", "did you mean '--passes'?"),
        ("hlo-opt --passes=algsimpl", "did you mean 'algsimp'?"),
        ("hlo-opt --passes", "needs a value"),
        ("hlo-opt --platform=cpuu", "did you mean 'cpu'?"),
        ("hlo-opt --platform=cpu --stage=loop", "did you mean 'loops'?"),
        ("hlo-opt --xla_dump_hlo_pass_re=(", "regular expression"),
        ("hlo-opt --xla_cpu_enable_fast_math=maybe", "true or false"),
        ("hlo-opt -o nowhere/out.hlo", "cannot write nowhere/out.hlo"),
        ("hlo-dump missing.hlo", "cannot read missing.hlo"),
        ("isolate-hlo --instruction_name=sane", "did you mean 'same'?"),
        ("isolate-hlo", "--instruction_name"),
        ("run-hlo-module", "--platform"),
        ("run-hlo-module --platform=transforms", "only runs passes"),
        ("run-hlo-module --platform=cpu --json --print_literals", "only one of"),
    ],
)
def test_bad_usage_exits_2_with_advice(shell, line, message):
    result = shell(line, MODULE, status=2)
    assert message in result.stderr and result.stdout == ""


def test_an_invalid_module_is_located_and_leaves_the_output_alone(shell):
    Path("out.hlo").write_text("before")
    said = shell("hlo-opt -o out.hlo", MODULE.replace("b = s32[4]", "b = s32[5]"), status=2).stderr
    assert said.startswith("<stdin>:8:") and "^" in said
    assert Path("out.hlo").read_text() == "before"
    shell("hlo-opt --o=out.hlo", MODULE)
    assert Path("out.hlo").read_text().startswith("HloModule twice")
    assert os.listdir() == ["out.hlo"]


def test_split_input_keeps_line_numbers(shell):
    two = f"{MODULE}\n// -----\n{MODULE}"
    assert shell("hlo-opt --split-input-file", two).stdout.count("HloModule") == 2
    assert shell("hlo-opt --split-input-file", two + " ?", status=2).stderr.startswith("<stdin>:21:")


def test_the_command_line_overrides_xla_flags_which_override_the_file(shell, monkeypatch):
    def negations(flags=""):
        return shell(f"hlo-opt --passes=cse --debug_options_file=options {flags}", MODULE).stdout.count(" negate(")

    Path("options").write_text('xla_disable_hlo_passes: "cse"\nxla_disable_hlo_passes: "dce"\n')
    assert negations() == 2
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_disable_hlo_passes=only-in-xla")
    assert negations() == 1
    assert negations("--xla_disable_hlo_passes cse") == 2


def test_xla_flags_may_be_quoted_or_in_a_file(tmp_path):
    text = r"""--xla_a='x y' --xla_b="p\"q" --xla_c --xla_d="""
    (tmp_path / "flags").write_text(text)
    for source in (text, str(tmp_path / "flags")):
        assert xla_flags.from_environment(source) == {"xla_a": "x y", "xla_b": 'p"q', "xla_c": "true", "xla_d": ""}
    with pytest.raises(hlo_tools.HloError, match="unknown flag in XLA_FLAGS: --passes"):
        xla_flags.from_environment("--passes=cse")


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("--xla_a=false intra_op_parallelism_threads=1 --xla_b --unknown", {"xla_a": "false"}),
        ("--xla_a 4 --xla_b", {"xla_a": "true"}),
        ("--xla_a='x'--xla_b='y'z --xla_c", {"xla_a": "x", "xla_b": "y"}),
        ("--xla_a='x --xla_b", {"xla_a": "x --xla_b"}),
    ],
)
def test_xla_flags_end_at_the_first_word_without_a_dash(text, flags):
    assert xla_flags.from_environment(text) == flags


@pytest.mark.parametrize(
    ("flag", "adds", "negations"),
    [
        ("--xla_enable_hlo_passes_only=algsimp", 0, 2),
        ("--xla_run_hlo_passes_starting_from=cse", 1, 1),
        ("--xla_disable_all_hlo_passes", 1, 2),
    ],
)
def test_flags_choose_among_the_passes(shell, flag, adds, negations):
    text = shell(f"hlo-opt --passes=algsimp,cse {flag}", MODULE.replace("multiply", "and")).stdout
    assert (text.count(" add("), text.count(" negate(")) == (adds, negations)


def test_dumps_have_xlas_names_and_skip_passes_that_changed_nothing(shell):
    shell("hlo-opt --passes=call-inliner,cse --xla_dump_to=dump --xla_dump_hlo_pass_re=.*", MODULE)
    assert sorted(name.split(".", 2)[2] for name in os.listdir("dump")) == [
        "0000.transforms_pipeline.after_pipeline-start.before_call-inliner.txt",
        "0001.transforms_pipeline.after_cse.before_pipeline-end.txt",
        "after_optimization.txt",
        "before_optimization.txt",
        "debug_options",
    ]


def test_an_isolated_instruction_runs(shell, testdata):
    alone = shell("isolate-hlo --input=transformer_block.hlo --instruction_name=%dot_general.8 --output=-").stdout
    assert json.loads(shell("hlo-dump --json", alone).stdout)["opcodes"] == {"parameter": 2, "dot": 1}
    assert "close enough" in shell("run-hlo-module --platform=cpu -", alone).stderr


def test_short_text_has_no_metadata(shell):
    assert "op_name" in shell("isolate-hlo --instruction_name=a", MODULE).stdout
    assert "op_name" not in shell("isolate-hlo --instruction_name=a --output_format=short_txt", MODULE).stdout


def test_the_summary_is_plain_text_in_a_pipe(shell):
    text = shell("hlo-dump", MODULE).stdout
    assert text.startswith("HloModule twice\n7 instruction(s) in 1 computation(s); parameters 16 B, results 16 B")
    assert ["negate", "2", "28.6%"] in map(str.split, text.splitlines())
    assert "\x1b" not in text


def test_a_closed_pipe_ends_a_command_quietly(request):
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-c", "from hlo_tools.cli.hlo_opt import main; main()"]
    ended = subprocess.run(
        line, input=MODULE.encode(), stdout=writer, stderr=subprocess.PIPE, cwd=request.config.rootpath
    )
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_simplifying_a_module_imports_no_heavy_library(request):
    script = """if True:
        import atexit, sys
        from hlo_tools.cli.hlo_opt import main
        heavy = {"llvmlite", "ml_dtypes", "scipy", "rich", "jax", "google.protobuf", "hlo_tools.passes.fuse"}
        atexit.register(lambda: print(*heavy & set(sys.modules), file=sys.stderr))
        main(["--passes=algsimp", "testdata/softmax_bf16.hlo"])"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=request.config.rootpath)
    assert (ended.returncode, ended.stderr.split()) == (0, [])
