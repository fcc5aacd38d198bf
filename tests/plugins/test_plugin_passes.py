import copy
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools import plugins
from hlo_tools.passes.registry import find_pass

TANH = "HloModule m\nENTRY e {\n x = f32[8] parameter(0)\n t = f32[8] tanh(x)\n ROOT r = f32[8] multiply(t, x)\n}"
WRONG = """
@plugins.register_pass("wrong", platforms=["cpu", "cuda-sim"], after="simplification")
def wrong(module):
    for x in list(module.instructions()):
        if x.opcode == "tanh":
            x.replace_with(-x.operands[0])
"""
WRONG_RULE = """
@plugins.register_rule("tanh")
def wrong_rule(instr, b):
    return -instr.operands[0]
"""


def test_installed_packages_are_found_and_a_broken_one_only_warns(tmp_path, request):
    shutil.copy(request.config.rootpath / "examples/plugin_package/hlo_example_plugin.py", tmp_path)
    (tmp_path / "p-1.dist-info").mkdir()
    (tmp_path / "p-1.dist-info/METADATA").write_text("Name: p\nVersion: 1\n")
    listed = "[hlo_tools.plugins]\nabsent = no_such_module\nexample = hlo_example_plugin\n"
    (tmp_path / "p-1.dist-info/entry_points.txt").write_text(listed)
    code = "from hlo_tools.cli.hlo_opt import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "--passes=tanh-to-clamp{limit=0.5}", "-"],
        input=TANH,
        capture_output=True,
        text=True,
        cwd=request.config.rootpath,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}", "HLO_TOOLS_PLUGINS": ""},
    )
    assert done.returncode == 0, done.stderr
    assert "clamp(" in done.stdout and "constant(-0.5)" in done.stdout and "tanh(" not in done.stdout
    assert done.stderr.startswith("warning: the plug-in absent (no_such_module) failed to import")


@pytest.mark.parametrize("fault", ["1 / 0", "raise SystemExit(0)", "def", "plugins.register_rule('tahn')"])
def test_a_file_that_fails_to_import_adds_nothing(with_plugin, fault):
    result = with_plugin(f"{WRONG}\nprint('noise')\n{fault}", "hlo-opt --list-passes", TANH)
    assert "warning: the plug-in mine.py failed to import" in result.stderr
    assert "algsimp" in result.stdout and "wrong" not in result.stdout and "noise" not in result.stdout


def test_a_missing_file_is_bad_usage(with_plugin):
    assert "absent.py is not a file" in with_plugin("", "hlo-opt --plugin=absent.py", TANH, status=2).stderr


def test_a_pass_is_listed_and_joins_pipelines(with_plugin):
    assert "wrong" in with_plugin(WRONG, "hlo-opt --list-passes", TANH).stdout.strip().split(",")
    with_plugin(WRONG, "run-hlo-module --platform=cpu", TANH, status=1)
    with_plugin(WRONG, "run-hlo-module --platform=cpu --xla_disable_hlo_passes=wrong", TANH)
    assert "tanh(" not in with_plugin(WRONG, "hlo-opt --platform=cuda-sim", TANH).stdout
    assert "tanh(" in with_plugin(WRONG, "hlo-opt --platform=cuda", TANH).stdout


@pytest.mark.parametrize(("source", "culprit"), [(WRONG, "wrong"), (WRONG_RULE, "wrong_rule")], ids=["pass", "rule"])
def test_bisection_names_the_culprit(with_plugin, tmp_path, source, culprit):
    result = with_plugin(source, "hlo-bisect --dump_path=out --reduce_seconds=0 --timeout=0", TANH, status=1)
    assert culprit in result.stdout
    assert f"--plugin={tmp_path.resolve() / 'mine.py'}" in result.stdout


@pytest.mark.parametrize("source", [WRONG, WRONG_RULE], ids=["pass", "rule"])
def test_the_disk_cache_serves_nothing_stale(with_plugin, tmp_path, monkeypatch, source):
    monkeypatch.setenv("HLO_TOOLS_CACHE", str(tmp_path / "cache"))
    hlo_tools.compile(hlo_tools.parse(TANH))
    assert list((tmp_path / "cache/programs").iterdir())
    with_plugin(source, "run-hlo-module --platform=cpu", TANH, status=1)


@pytest.mark.parametrize(
    ("kind", "body", "status", "said"),
    [
        ("pass", "{}['key']", 3, "raised KeyError: 'key'\n  File \""),
        ("pass", "Builder(x.entry.root).op('add', x.entry.root)", 3, "raised"),
        ("pass", "x.entry.root.shape = x.entry.root.shape.with_dims([3]); x.entry.update(x.entry.root)", 3, "broke"),
        ("pass", "return x.clone()", 3, "returned a new module"),
        ("pass", "raise HloError('too small')", 2, "too small"),
        ("rule", "return 3", 3, "not an instruction"),
        ("rule", "return x[:2]", 3, "its shape is f32[8]"),
        ("rule", "return -x", 3, "something that uses it"),
        ("rule", "return next(iter(x.users))", 3, "something that uses it"),
        ("rule", "return b.op('tanh', x.operands[0])", 3, "fires for ever"),
        ("rule", "x.replace_with(x.operands[0])", 3, "edited the computation"),
    ],
)
def test_a_fault_is_blamed_on_the_plugin(with_plugin, kind, body, status, said):
    argument, passes = ("'bad'", "bad") if kind == "pass" else ("'tanh'", "algsimp")
    source = f"@plugins.register_{kind}({argument})\ndef bad(x, b=None):\n    {body}"
    message = with_plugin(source, f"hlo-opt --passes={passes}", TANH, status).stderr
    assert f"the {kind} bad of the plug-in mine.py" in message and said in message
    assert "internal" not in message and "our bug" not in message


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("register_pass('algsimp')(lambda m: 1 / 0)", "hlo_tools has one of that name"),
        ("register_pass('p', platforms=['cpu'], before='fuse')(lambda m: 1 / 0)", "has no step 'fuse'"),
        ("register_pass('p', platforms=['interpreter'])(lambda m: 1 / 0)", "not a platform that has a pipeline"),
        ("register_custom_call('TopK')(abs)", "is built in"),
        ("register_platform('CPU', abs)", "is built in"),
    ],
)
def test_what_cannot_be_added_is_left_out_with_one_warning(with_plugin, line, said):
    assert with_plugin(f"plugins.{line}", "hlo-opt --platform=cpu", TANH).stderr.count(said) == 1


def test_an_inexact_rule_waits_for_fast_math():
    plugins.register_rule("tanh", fast_math=True)(lambda instr, b: instr.operands[0])
    for fast in (False, True):
        module = hlo_tools.run_passes(hlo_tools.parse(TANH), ["algsimp"], options={"xla_cpu_enable_fast_math": fast})
        assert ("tanh(" in module.to_text()) is not fast


@pytest.mark.parametrize("flags", ["", "--timeout=60"])
def test_a_platform_runs_here_and_in_a_child(with_plugin, flags):
    source = "import numpy\nplugins.register_platform('mine', lambda module: lambda xs: [numpy.tanh(xs[0]) * xs[0]])"
    assert "close enough" in with_plugin(source, f"run-hlo-module --platform=mine {flags}", TANH).output


def test_a_platform_is_blamed_for_wrong_shapes():
    plugins.register_platform("short", lambda module: lambda xs: [xs[0][:2]])
    with pytest.raises(plugins.PluginError, match=r"the platform short .* f32\[8\]"):
        hlo_tools.compile(hlo_tools.parse(TANH), "short").run([np.zeros(8, np.float32)])


def test_the_examples_of_the_manual(request):
    text = (request.config.rootpath / "docs/plugins.md").read_text()
    exec("\n".join(block.partition("```")[0] for block in text.split("```python")[1:]), {})
    module = hlo_tools.parse("""HloModule m
    ENTRY e {
      x = f32[] parameter(0)
      b = f32[] opt-barrier(x)
      e = f32[] exponential(b)
      d = f32[] divide(x, e)
      ROOT s = f32[] custom-call(d), custom_call_target="scale", backend_config="3"
    }""")
    fast = {"xla_cpu_enable_fast_math": True}
    simpler = hlo_tools.run_passes(module, ["drop-barriers", "algsimp"], options=fast).to_text()
    assert "opt-barrier(" not in simpler and "divide(" not in simpler
    np.testing.assert_allclose(hlo_tools.compile(module, options=fast).run([np.float32(1)]), [3 / np.e], rtol=1e-6)


def test_a_registration_records_who_made_it_and_not_where_its_function_is_from():
    plugins.register_pass("borrowed")(copy.copy)
    assert find_pass("borrowed").plugin == __name__
