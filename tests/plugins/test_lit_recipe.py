"""The example's lit suite passes, and fails where the pass does not do what a case expects."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


def test_lit_runs_the_examples_cases(tmp_path):
    pytest.importorskip("lit")
    cases = shutil.copytree(ROOT / "examples/plugin_package", tmp_path / "a plug-in") / "tests"
    text = (cases / "tanh_to_clamp.hlo").read_text()
    (cases / "other_limit.hlo").write_text(text.replace("limit=0.5", "limit=0.25"))
    before = sorted(cases.iterdir())
    command = [sys.executable, "-B", "-c", "from lit.main import main; main()", "-v", str(cases)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    verdicts = {name: verdict for verdict, name in re.findall(r"^(\w+): \w+ :: (\S+)", done.stdout, re.MULTILINE)}
    assert verdicts == {"tanh_to_clamp.hlo": "PASS", "other_limit.hlo": "FAIL"}, done.stdout + done.stderr
    assert done.returncode == 1 and "constant(-0.25)" in done.stdout
    assert sorted(cases.iterdir()) == before
