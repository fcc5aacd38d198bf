import io
import json
import os
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import hlo_tools
from hlo_tools.formats import proto
from hlo_tools.platforms import registry
from hlo_tools.platforms.interpreter import Interpreted
from hlo_tools.report.progress import ProgressBar

LOG = """HloModule NAME
ENTRY main {
  x = f32[2] parameter(0)
  ROOT y = f32[2] log(x), metadata={source_file="model.py" source_line=7}
}"""
NEGATIVE = "a = f32[] abs(x) n = f32[] negate(a) ROOT"
ENDLESS = """same { ROOT x = f32[] parameter(0) }
small { x = f32[] parameter(0) one = f32[] constant(1) ROOT go = pred[] compare(x, one), direction=LT }
ENTRY main { x = f32[] parameter(0) ROOT w = f32[] while(x), condition=small, body=same }"""


class Moody(Interpreted):
    """The module's name says how it fails."""

    def _execute(self, args, donate, feeds):
        if self._name == "fatal":
            os.kill(os.getpid(), signal.SIGKILL)
        results = super()._execute(args, donate, feeds)
        return [np.full_like(x, np.nan if self._name == "nan" else 9) for x in results]


@pytest.fixture(autouse=True)
def moody_platform(monkeypatch):
    monkeypatch.setattr(registry, "_PLATFORMS", dict(registry._PLATFORMS))
    registry.register(registry.Platform("moody", Moody))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def verdicts(result):
    return [(run["file"], run["verdict"]) for run in json.loads(result.stdout)["runs"]]


def test_a_killed_process_is_one_verdict_among_others(shell):
    write({"a.hlo": LOG.replace("NAME", "fatal"), "b.hlo": LOG})
    result = shell("run-hlo-module --platform=moody --json a.hlo b.hlo", status=3)
    assert verdicts(result) == [("a.hlo", "crash"), ("b.hlo", "mismatch")]
    assert "signal 9" in result.stderr and "Rounding does not explain" in result.stderr


def test_an_endless_loop_ends_at_the_timeout_while_others_run(shell):
    write({"m/a.hlo": ENDLESS, "m/b.hlo": LOG, "m/inner/c.txt": f"{LOG}\n{LOG}", "m/notes.txt": "no module"})
    result = shell("run-hlo-module --platform=interpreter --timeout=2 --jobs=2 --json m", status=3)
    assert verdicts(result) == [("m/a.hlo", "timeout"), ("m/b.hlo", "matched"), *[("m/inner/c.txt", "matched")] * 2]
    assert "** Running m/a.hlo **\nerror: the run timed out after 2 s" in result.stderr


def test_of_a_dump_folder_only_the_inputs_run(shell):
    write({f"dump/module_0001.f.{stage}_optimizations.txt": LOG for stage in ("before", "cpu_after")})
    write({"dump/module_0001.f/module.mlir": LOG})
    result = shell("run-hlo-module --platform=interpreter --json dump")
    assert verdicts(result) == [("dump/module_0001.f.before_optimizations.txt", "matched")]
    Path("empty").mkdir()
    assert "holds no module" in shell("run-hlo-module --platform=interpreter empty", status=2).stderr


@pytest.mark.parametrize("ids", [(8, 9, 10), (-11, -10, -9), (2**31 - 1, -(2**31), 1 - 2**31), (-1, 0, 1)])
def test_snapshots_run_in_the_order_of_their_calls_and_before_any_fake_arguments(shell, ids):
    module = hlo_tools.parse(LOG)
    write({f"d/module_000{n}.before_optimizations.txt": LOG.replace("log", "abs") for n in ("0.g", "1.f", "2.h")})
    calls = [(f"d/module_0001.f.snapshot.{id}.pb", number) for number, id in enumerate(ids, 1)]
    calls.insert(1, ("d/module_0002.h.snapshot.5.pb", 1))
    for second, ((path, _), x) in enumerate(zip(calls, np.float32([[1, 2], [1, 2], [1, -1], [-1, -1]]), strict=True)):
        results = hlo_tools.compile(module, platform="interpreter").run([x])
        Path(path).write_bytes(proto.snapshot_bytes(module, [x], results, platform="cpu"))
        os.utime(path, (second, second))

    def order(result):
        return [(run["file"], run["call"]) for run in json.loads(result.stdout)["runs"]]

    result = shell("run-hlo-module --trace_nan --json d", status=1)
    assert order(result) == [*calls, ("d/module_0000.g.before_optimizations.txt", None)]
    assert f"The first to fail is {calls[2][0]} (call 2): nan from %y" in result.stderr
    assert order(shell(f"run-hlo-module --trace_nan --json {calls[3][0]} {calls[2][0]}", status=1)) == calls[2:]


def test_fake_arguments_that_blow_up_are_no_suspected_bug(shell):
    write({"m.hlo": LOG.replace("f32[2]", "f32[]").replace("log(x)", "log(n)").replace("  ROOT", NEGATIVE)})
    said = shell("run-hlo-module --platform=moody m.hlo", status=1).stderr
    assert "the fake arguments blow up on the way, first at %y" in said and "Suspect" not in said
    assert verdicts(shell("run-hlo-module --platform=moody --accept_rounding --json m.hlo")) == [("m.hlo", "accepted")]
    np.save("x.npy", np.float32(1))
    assert "Suspect" in shell("run-hlo-module --platform=moody --accept_rounding --inputs=x.npy m.hlo", status=1).stderr


def test_junit_keeps_any_name_as_text(shell):
    write({"m/<a&\x1b>.hlo": "HloModule ]]>", "m/b.hlo": LOG})
    shell("run-hlo-module --platform=moody --junit=out.xml m", status=2)
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["2", "1", "1"]
    assert [(case.get("name"), case[0].tag) for case in suite] == [("m/<a&\\x1b>.hlo", "error"), ("m/b.hlo", "failure")]
    assert "]]>" in suite[0][0].text and "Mismatch count 2" in suite[1][0].text


def test_trace_nan_names_the_source_line(shell):
    np.save("x.npy", np.float32([1, -2]))
    result = shell("run-hlo-module --trace_nan --inputs=x.npy --json", LOG, status=1)
    assert "nan is made by %y = f32[2] log(x), at index {1}\n  operand %x = -2\n  source: model.py:7" in result.stderr
    (finding,) = json.loads(result.stdout)["runs"][0]["iterations"][0]["not_finite"]
    assert (finding["source"], finding["operands"]) == ("model.py:7", [{"name": "x", "value": -2}])


def test_trace_nan_says_when_the_platform_alone_makes_one(shell):
    np.save("x.npy", np.float32([1, 2]))
    assert "No NaN or infinity reaches" in shell("run-hlo-module --trace_nan --inputs=x.npy", LOG).stderr
    line = "run-hlo-module --platform=moody --trace_nan --inputs=x.npy"
    assert "only moody gives NaN" in shell(line, LOG.replace("NAME", "nan"), status=1).stderr


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_progress_bar_shows_only_on_a_terminal(monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with ProgressBar(3, stream) as bar:
        bar.advance(failed=True)
    assert "1 failed" in stream.getvalue() if is_terminal else not stream.getvalue()
