import re
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from tests.support import ROOT, needs_xla

TEXT = """HloModule m
ENTRY main {
  x = f32[2,2] parameter(0)
  unused = f32[2,2] negate(x)
  ROOT t = (f32[2,2], f32[2,2]) tuple(x, x)
}"""
X = np.float32([[1, 2], [3, 4]])


@pytest.fixture(params=["cpu", "interpreter"])
def executable(request):
    return hlo_tools.compile(hlo_tools.parse(TEXT), platform=request.param)


def test_no_call_changes_the_module_that_it_is_given():
    module = hlo_tools.parse(TEXT)
    before = module.to_text()
    assert "unused" not in hlo_tools.run_passes(module, ["dce"]).to_text()
    hlo_tools.compile(module)
    assert module.to_text() == before


def test_results_belong_to_the_caller(executable):
    x = X.copy()
    first, second = executable.run([x])
    first[...] = 0
    assert x.tolist() == second.tolist() == X.tolist()


def test_arguments_are_taken_in_logical_order(executable):
    for x in (X.T, X[::-1], X.astype(">f4")):
        assert executable.run([x])[0].tolist() == x.tolist()


@pytest.mark.parametrize(
    ("args", "message"),
    [([], "but got 0"), (X, "type ndarray"), ([X[0]], "but is f32[2]"), ([X.tolist()], "never cast")],
)
def test_wrong_arguments_are_refused(executable, args, message):
    with pytest.raises(hlo_tools.HloError, match=re.escape(message)):
        executable.run(args)


def test_options_are_checked():
    with pytest.raises(hlo_tools.HloError, match="did you mean 'xla_cpu_enable_fast_math'"):
        hlo_tools.compile(hlo_tools.parse(TEXT), options={"cpu_enable_fast_math": True})


PAGE = (ROOT / "docs/python-api.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_docs_name_the_whole_api():
    assert [name for name in hlo_tools.__all__ if f"`{name}" not in PAGE or not getattr(hlo_tools, name)] == []


@pytest.mark.parametrize(
    "example", [pytest.param(x, marks=[needs_xla] * ("jax" in x), id=str(n)) for n, x in enumerate(EXAMPLES)]
)
def test_the_examples_in_the_docs_run(example, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    if re.search("plugin|register|install_passes", example):  # what it registers must not reach other tests
        subprocess.run([sys.executable, "-c", example], check=True, timeout=120)
    else:
        exec(example, {})


@pytest.mark.parametrize("entry", ["compile", "run_passes"])
def test_dumps_as_html(tmp_path, entry):
    module = hlo_tools.parse("ENTRY main { x = f32[4] parameter(0)  ROOT y = f32[4] negate(x) }")
    options = {"xla_dump_to": tmp_path, "xla_dump_hlo_as_html": True}
    getattr(hlo_tools, entry)(module, "interpreter" if entry == "compile" else ["dce"], options=options)
    assert ["negate" in page.read_text() for page in tmp_path.glob("*.html")] == [True, True]
