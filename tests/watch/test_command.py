"""`hlo-watch` from outside: getting into a program, its report, and its exit statuses."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import invoke
from tests.support import ROOT

STEPS = """import os, sys, jax, jax.numpy as jnp, numpy as np
@jax.jit
def step(x):
    return 1 / x, jnp.log(x)
for i in range(4):
    step(np.full(i + 1, 2 - i, "f4"))
    print("done", i, flush=True)
    if i == 1 and "crash" in sys.argv: os.abort()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path("steps.py").write_text(STEPS)


def watch(*words, status):
    said = invoke(["hlo-watch", "--report=report.json", *words], status=status).stderr
    return said, json.loads(Path("report.json").read_text())


@pytest.mark.jax
def test_it_stops_a_script_at_the_first_infinity(capfd):
    said, report = watch("--inf", "--", "sh", "-c", f"{sys.executable} -m steps; echo status $?", status=1)
    module = Path("hlo_watch/step_call3/jit_step_trimmed.hlo").absolute()
    finding = {"kind": "nan", "function": "step", "call": 3, "instruction": "divide", "pass": None}
    assert report == {
        "findings": [finding | {"source": f"{Path.cwd()}/steps.py:4", "reproducer": str(module)}],
        "functions": [{"name": "step", "calls": 3, "compilations": 3}],
    }
    assert capfd.readouterr().out == "done 0\ndone 1\nstatus 1\n"
    assert "step, call 3, makes" in said and "argument 0 (x) had 3 shapes: [1], [2], [3]" in said
    assert module.exists() and said.count("\n") < 30
    inputs, again = f"--inputs={module.with_suffix('.npz')}", ["run-hlo-module", "--trace_nan", str(module)]
    assert f"give {inputs}" in invoke(again, status=1).output  # the logarithm of a fake argument
    assert "fake arguments" not in invoke([*again, inputs], status=1).output


@pytest.mark.jax
def test_a_crash_loses_no_count():
    said, report = watch(
        "--nan", "--check", "--", "sh", "-c", f"ulimit -c 0; exec {sys.executable} steps.py crash", status=3
    )
    assert report == {"findings": [], "functions": [{"name": "step", "calls": 2, "compilations": 2}]}
    assert "signal 6" in said and "No NaN was made in 2 calls" in said and "in the 2 calls compared" in said
    assert not Path("hlo_watch").exists()


@pytest.mark.jax
def test_a_plugin_reaches_the_program_and_its_reproducer():
    Path("mine.py").write_text("import sys; print('loaded by', sys.argv[0])")
    command = [sys.executable, "-m", "hlo_tools.cli.hlo_watch", "--inf", "--plugin=mine.py", sys.executable, "steps.py"]
    assert "loaded by steps.py" in subprocess.run(command, capture_output=True, text=True).stderr
    assert f"--plugin={Path('mine.py').resolve()}" in next(Path("hlo_watch").glob("*/*.sh")).read_text()


def test_the_flags_after_the_programs_name_are_its_own(capfd):
    watch("echo", "--report=its.json", "--lr", "", "-x", status=0)
    assert capfd.readouterr().out == "--report=its.json --lr  -x\n"


@pytest.mark.jax
def test_ctrl_c_in_a_check_is_told_and_in_a_trace_keeps_the_call():
    Path("tired.py").write_text(
        "import jax, hlo_tools.debug.watch.nans as nans, hlo_tools.report.watch_check as checks\n"
        "def interrupt(*args, **keywords): raise KeyboardInterrupt\n"
        "nans.trace_on_devices = checks.check_call = interrupt\n"
        "try: jax.lax.log(1.0)\n"
        "except KeyboardInterrupt: jax.lax.log(-1.0)"
    )
    said, report = watch("--nan", "--check", "--reproducers=a b", "--", sys.executable, "tired.py", status=1)
    assert "log was not checked: interrupted" in said and "the trace was interrupted" in said
    assert Path(report["findings"][0]["reproducer"]).exists() and f"again: '{Path.cwd()}/a b/" in said


def test_the_users_sitecustomize_runs_and_a_program_without_jax_is_told(monkeypatch):
    Path("sitecustomize.py").write_text("mine = True")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    said, report = watch("--", sys.executable, "-c", "import sys; assert sys.modules['sitecustomize'].mine", status=0)
    assert "never imported JAX" in said and report == {"findings": [], "functions": []}
    assert "must not get -E" in watch("--", sys.executable, "-I", "-c", "exit(7)", status=3)[0]


def test_a_python_that_cannot_be_watched_is_refused():
    Path("jax/_src").mkdir(parents=True)
    Path("jax/_src/api.py").touch()
    for source, problem in [("import jax._src.api", "cannot import hlo_tools"), ("", "does not work with the jax")]:
        Path("jax/__init__.py").write_text(source)
        program = "import sys; sys.modules['hlo_tools'] = None; import jax; open('ran', 'w')"
        assert problem in invoke(["hlo-watch", "--", sys.executable, "-B", "-c", program], status=2).stderr
        assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--nan", "name the program"),
        ("--calls=2 -- true", "needs --check"),
        ("-- steps.py", "-- python steps.py"),
        ("--report=steps.py -- python steps.py", "would be overwritten"),
        ("--nan --reproducers=steps.py/x -- true", "cannot write"),
    ],
)
def test_bad_usage(line, problem):
    assert problem in invoke(["hlo-watch", *line.split()], status=2).stderr


def test_ctrl_c_ends_the_program_and_leaves_a_report():
    program = [sys.executable, "-c", "import time; print(flush=True); time.sleep(60)"]
    command = [sys.executable, "-m", "hlo_tools.cli.hlo_watch", "--report=report.json", "--", *program]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a shell's background job ignores it)
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=restore) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
    assert json.loads(Path("report.json").read_text())["findings"] == []
