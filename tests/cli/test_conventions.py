"""What all commands have in common: help, the spelling of flags, errors, and streams that fail."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.commands import COMMANDS

MODEL = """HloModule jit_train_step
ENTRY main {
  x = f32[4,4] parameter(0)
  minus = f32[4,4] negate(x)
  plus = f32[4,4] negate(minus)
  ROOT dot.7 = f32[4,4] dot(plus, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
FILES = dict.fromkeys(["model.hlo", "before.hlo", "modules/a.hlo"], MODEL) | {
    "after.hlo": MODEL.replace("negate", "sine"),
    "kernel.ll": "define ptx_kernel void @nothing() {\n  ret void\n}",
    # Like a JAX program, it dumps as XLA_FLAGS says.
    "train.py": "from hlo_tools.cli.hlo_opt import main\nmain(['--passes=cse', 'model.hlo'])",
}
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")


@pytest.fixture(autouse=True)
def files(shell, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)
    Path("modules").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    np.savez("batch.npz", x=np.eye(4, dtype=np.float32))


def program(line):
    name, *args = line.split()
    return [sys.executable, "-c", f"from hlo_tools.cli.{name.replace('-', '_')} import main; main()", *args]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_in_the_help_run(shell, name):
    text = shell(f"{name} --help").stdout
    assert "Exit status: 0" in text and shell(f"{name} --version").stdout.startswith(f"{name}, version ")
    examples = text.partition("For example:\n")[2].splitlines()
    assert examples
    if name == "hlo-bisect":
        shell("hlo-opt --platform=cpu --xla_dump_to=dump --xla_dump_hlo_pass_re=.* model.hlo")
    for example in examples:
        example = example.replace("=xla", "=cpu")  # it takes seconds to start, and has tests of its own
        example = re.sub(r"#.*|mpiexec -n \d+", "", example).replace("-- python", f"-- {sys.executable}")
        piped = b""
        for line in example.replace("--benchmark", "--benchmark --benchmark_seconds=0.01").split("|"):
            piped = shell(line, piped, status=int("hlo-diff" in line)).stdout_bytes


def test_help_needs_no_numpy():
    script = """if True:
        import contextlib, pkgutil, sys
        for name in sys.argv[1:]:
            with contextlib.suppress(SystemExit):
                pkgutil.resolve_name(f"hlo_tools.cli.{name.replace('-', '_')}:main")(["--help"])
            assert "numpy" not in sys.modules, name"""
    assert subprocess.check_output([sys.executable, "-c", script, *COMMANDS]).count(b"Usage:") == len(COMMANDS)


def test_help_shows_a_switch_as_one_would_write_it(shell):
    text = shell("multihost-hlo-runner -h").stdout
    assert "--run=false " in text and "--compile_only " in text and "--is_spmd_partitioned_module " in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hlo-dump --view=cots", "not 'cots'\nhint: did you mean 'cost'?"),
        ("hlo-dump --json=maybe", "--json takes true or false, not 'maybe'"),
        ("hlo-dump --top=-1", "--top takes an integer from 0 up, not '-1'"),
        ("ptx-opt --arch=9.0 --opt-level=4", "--opt-level takes an integer from 0 to 3, not '4'"),
        ("hlo-bisect --timeout=nan", "--timeout takes a number, 0 or more, not 'nan'"),
        ("multihost-hlo-runner --num_replicas=two", "--num_replicas takes an integer, not 'two'"),
        ("isolate-hlo", "--instruction_name=NAME is required"),
        ("isolate-hlo --json", "unknown flag --json\nhint: isolate-hlo --help lists the flags"),
        ("isolate-hlo --name=x", "did you mean '--instruction_name'?"),
        ("hlo-opt -o --passes=cse", "the flag -o needs a value"),
        ("hlo-opt -o new/", "cannot write new/: Is a directory"),
        ("hlo-opt --output=", "the name of an output file is empty"),
        ("hlo-opt \N{EN DASH}passes=cse", "hint: write --passes=cse"),
        ("hlo-dump -o ./model.hlo", "./model.hlo is an input"),
        ("hlo-diff --html_output=after.hlo after.hlo", "after.hlo is an input"),
        ("hlo-diff --text_output=- --json after.hlo", "can have stdout"),
        ("run-hlo-module --platform=cpu --outputs=model.hlo", "model.hlo is an input"),
        ("hlo-dump --platform=cpuu --capture=dump --", "did you mean 'cpu'?"),
        ("hlo-opt --json", "--json is for --time_passes"),
        ("run-hlo-module --platform=cpu --junit=no/report.xml", "cannot write no/report.xml: No such file"),
        ("hlo-bisect --dump_path=model.hlo/bug", "cannot write model.hlo/bug: Not a directory"),
    ],
)
def test_bad_usage_is_refused_before_any_work(shell, line, message):
    result = shell(f"{line} model.hlo", status=2)
    assert result.stderr.startswith("error: ") and message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize("line", ["hlo-opt", "hlo-dump", "hlo-bisect", "hlo-diff model.hlo -", "ptx-opt --arch=9.0"])
def test_the_empty_output_of_a_failed_command_is_no_input(shell, line):
    assert "<stdin> is empty" in shell(line, "", status=2).stderr


def test_a_tilde_after_the_equals_sign_is_the_home_folder(shell, monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("modules"))
    shell("hlo-opt model.hlo --output=~/b.hlo")
    assert Path("modules/b.hlo").is_file()


def test_a_stage_that_is_overridden_earns_a_warning(shell):
    assert "overrides --stage=loops" in shell("hlo-opt --platform=cpu --passes=cse --stage=loops model.hlo").stderr


def test_files_as_powershell_saves_them(shell):
    Path("options").write_text('xla_disable_hlo_passes: "algsimp"\r\n', encoding="utf-16")
    assert "negate" in shell("hlo-opt --passes=algsimp --debug_options_file=options model.hlo").stdout
    Path("modules/a.hlo").unlink()
    Path("modules/a.txt").write_text(MODEL, encoding="utf-16")
    assert "0/1 runs failed" in shell("run-hlo-module --platform=interpreter modules").stderr


def test_a_count_may_follow_its_letter(shell):
    assert "measure without --jobs" in shell("run-hlo-module --platform=cpu --profile -j2 model.hlo", status=2).stderr


def test_zero_rows_are_all_rows(shell):
    chain = "".join(f"x{i + 1} = f32[4] sine(x{i})\n" for i in range(30))
    module = f"HloModule chain\nENTRY main {{\nx0 = f32[4] parameter(0)\n{chain}}}"
    assert " more" in shell("hlo-dump --view=cost", module).stdout
    assert " more" not in shell("hlo-dump --view=cost --top=0", module).stdout
    assert shell("hlo-dump --view=cost --top=0 --json", module).stdout.count('"name": "x') >= 30
    assert len(json.loads(shell("hlo-dump --top=0 --json", module).stdout)["largest"]) == 30


@pytest.mark.parametrize("line", ["hlo-opt", "isolate-hlo --instruction_name=dot.7"])
@pytest.mark.parametrize(("format", "start"), [("dot", "digraph"), ("html", "<!doctype html>")])
def test_a_module_can_be_written_to_be_looked_at(shell, line, format, start):
    text = shell(f"{line} --output_format={format} model.hlo").stdout
    assert text.lower().startswith(start) and "dot.7" in text


def test_the_reports_of_hlo_opt_as_json(shell):
    passes = {x["name"]: x for x in json.loads(shell("hlo-opt --list-passes --json").stdout)["passes"]}
    assert passes["cse"]["options"]["layout_sensitive"] is False
    assert json.loads(shell("hlo-opt --list-stages --json").stdout) == {"stages": ["hlo", "html"]}
    (timed,) = json.loads(shell("hlo-opt --passes=algsimp --time_passes --json model.hlo -o out.hlo").stdout)["modules"]
    assert [(x["name"], x["runs"], x["growth"]) for x in timed["passes"]] == [("algsimp", 1, -2)]
    assert "negate" not in Path("out.hlo").read_text()


def test_the_times_of_the_runner_as_json(shell):
    result = shell("multihost-hlo-runner --platform=interpreter --num_repeats=3 --profile_execution --json model.hlo")
    (run,) = json.loads(result.stdout)["runs"]
    assert run["file"] == "model.hlo" and len(run["run_seconds"]) == 3


def test_a_protected_file_is_not_replaced(shell, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # modes would not stop a test that runs as root
    assert "Permission denied" in shell("hlo-opt model.hlo -o after.hlo", status=2).stderr
    assert Path("after.hlo").read_text() == FILES["after.hlo"]


def test_a_log_behind_dev_stdout_keeps_its_lines():
    Path("log").write_text("earlier\n")
    with Path("log").open("a") as log:
        subprocess.run(program("hlo-opt model.hlo -o /dev/stdout"), stdout=log, check=True)
    assert Path("log").read_text().startswith("earlier\nHloModule")


@needs_full_device
@pytest.mark.parametrize(
    ("line", "stream", "status"),
    [
        ("hlo-opt --help", "stdout", 2),
        ("hlo-opt --mistake", "stderr", 2),
        ("run-hlo-module --platform=interpreter model.hlo", "stderr", 0),
    ],
)
def test_a_full_disk_gives_no_false_status(line, stream, status):
    with Path("/dev/full").open("w") as full:
        assert subprocess.run(program(line), **{stream: full}).returncode == status


def test_help_into_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run(program("hlo-diff --help"), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_an_interrupted_command_ends_quietly():
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    python, flag, code, *args = program("run-hlo-module --platform=interpreter")
    # A shell's background job starts with SIGINT ignored.
    listening = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    with subprocess.Popen([python, flag, listening + code, *args], **pipes) as process:
        assert b"Running" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read().strip()) == (130, b"")
