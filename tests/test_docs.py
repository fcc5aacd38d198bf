"""The manual is true: its commands run, its links lead somewhere, and the flags and files that it names exist.

Its Python examples, and the session in debugging.md, are run beside the tests of what they show.
"""

import importlib.util
import itertools
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hlo_tools.platforms.xla.gpu_toolkit import has_plugin
from tests.commands import SCRIPTS, invoke
from tests.support import HAS_XLA, ROOT, uses_xla_if_there
from tools import list_reference

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}

MODEL = """HloModule model
ENTRY main {
  x = f32[4,4] parameter(0)
  minus = f32[4,4] negate(x)
  plus = f32[4,4] negate(minus)
  dot.7 = f32[4,4] dot(plus, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT y = f32[4,4] tanh(dot.7)
}"""
# The reader's own files, as the examples name them.
FILES = dict.fromkeys(["model.hlo", "a.hlo", "b.hlo", "before.hlo", "modules/a.hlo"], MODEL) | {
    "after.hlo": MODEL.replace("tanh", "sine"),
    "train.py": "import jax\njax.jit(lambda x: x * x)(2.0)",
    "kernel.ll": "define ptx_kernel void @clear(ptr %p) {\n  store i32 0, ptr %p\n  ret void\n}",
}
# Lines that cannot run without a package or a program.
NEEDS_XLA = r"platform=xla|train\.py|hlo-dump dump"
NEEDS = {
    NEEDS_XLA: HAS_XLA,
    r"platform=xla:gpu --arch": has_plugin(),
    r"\.svg|\.png": importlib.util.find_spec("pygraphviz"),
    r"(?i)platform=example (?!--stage)": shutil.which(os.environ.get("CC", "cc")),
}
NOT_RUN = r"^(pip install|python3 -m venv|make) |# needs a GPU"
FINDS_SOMETHING = r"hlo-diff |hlo-bisect |--special_values"  # these exit with 1


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def run_program(words, stdin):
    """The exit status, the output and the messages of one program of a pipe."""
    variables = dict(word.split("=", 1) for word in itertools.takewhile(re.compile(r"[A-Z_]+=").match, words))
    name, *args = [sys.executable if word == "python" else word for word in words[len(variables) :]]
    if name.startswith("mpiexec"):  # the launcher has tests of its own
        _, _, name, *args = args
    if name in SCRIPTS and not any(arg.startswith("--plugin") for arg in args):
        result = invoke([name, *args], stdin, status=None)
        return result.exit_code, result.stdout_bytes, result.stderr
    if name in SCRIPTS:  # a plug-in cannot be unloaded, so it gets a process of its own
        name, *args = sys.executable, "-c", f"import pkgutil; pkgutil.resolve_name({SCRIPTS[name]!r})()", *args
    done = subprocess.run([name, *args], input=stdin, env=os.environ | variables, capture_output=True, timeout=120)
    return done.returncode, done.stdout, done.stderr.decode()


def run_line(line):
    """Do as a shell would, but in this process, which saves starting Python for each command."""
    words = shlex.split(line, comments=True)
    target = words[-1] if words[-2] == ">" else os.devnull
    words = words[:-2] if words[-2] == ">" else words
    words = [str(found) for word in words for found in (sorted(Path().glob(word)) if "/*" in word else [word])]
    statuses, data, messages = [], b"", ""
    for is_pipe, program in itertools.groupby(words, "|".__eq__):
        if not is_pipe:
            status, data, said = run_program(list(program), data)
            statuses.append(status)
            messages += said
    Path(target).write_bytes(data)
    assert statuses[-1] == bool(re.search(FINDS_SOMETHING, line)) and not any(statuses[:-1]), f"{line}\n{messages}"


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # where hlo-bisect puts its reproducer
    for folder in ("testdata", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    Path("modules").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    np.savez("batch.npz", x=np.eye(4, dtype=np.float32))


def pages_with_commands():
    scripts = {name: "".join(blocks(page, "sh")) for name, page in PAGES.items()}
    return [
        pytest.param(name, marks=uses_xla_if_there if re.search(NEEDS_XLA, x) else ())
        for name, x in scripts.items()
        if x
    ]


@pytest.mark.parametrize("name", pages_with_commands())
def test_the_commands_run(name, readers_folder):
    script = "".join(blocks(PAGES[name], "sh")).replace("|\n", "|")
    if ".snapshot." in script:
        run_line("run-hlo-module --platform=cpu --xla_dump_to=dump --xla_dump_hlo_snapshots model.hlo")
    script = re.sub("--ablate|--benchmark", r"\g<0> --benchmark_seconds=0.01", script)
    lines = [line for line in script.splitlines() if line and not re.search(NOT_RUN, line)]
    left_out = [line for line in lines if any(re.search(need, line) and not found for need, found in NEEDS.items())]
    for line in lines:
        if line not in left_out:
            run_line(line)
    if left_out:
        pytest.skip(f"these need what is not installed: {left_out}")


def test_the_python_of_the_readme_runs(readers_folder):
    (example,) = blocks(PAGES["README.md"], "python")
    exec(example, names := {})
    np.testing.assert_allclose(names["results"], np.full((1, 4, 4), np.tanh(4)), rtol=1e-6)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name}) |" not in PAGES["README.md"].read_text()] == ["README.md"]


def test_the_files_and_targets_that_are_named_exist():
    text = "".join(page.read_text() for page in PAGES.values())
    top = "|".join(["hlo_tools", "tests", "tools", "testdata", "examples", *os.listdir(ROOT / "hlo_tools")])
    paths = set(re.findall(rf"[` ]((?:{top})/[\w/.-]*\w)", text)) - {
        "tools/check.py",
        "tools/bench.py",
        "tools/rivals.py",
    }  # the corpora's
    modules = {name.replace(".", "/") for name in re.findall(r"python -m ((?:tests|tools)[\w.]+)", text)}
    paths |= {f"{path}/__main__.py" if (ROOT / path).is_dir() else f"{path}.py" for path in modules}
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "hlo_tools" / path).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) == set(targets)


def test_the_flags_and_the_fields_of_schedules_are_current():
    stale = [path.name for path, text in list_reference.pages().items() if path.read_text() != text]
    assert stale == [], "run: python -m tools.list_reference"


def flags(text):
    return {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--(?!xla)([a-z][\w-]*)", text)}


def test_the_manual_and_the_commands_have_the_same_flags():
    options = [option for script in SCRIPTS.values() for option in pkgutil.resolve_name(script).params]
    documented = flags("".join(page.read_text() for page in PAGES.values()))
    shown = [flags(" ".join(option.opts)) for option in options if not getattr(option, "hidden", False)]
    assert [names for names in shown if names and not names & documented] == []
    known = flags(" ".join(name for option in options for name in option.opts))
    # A placeholder, a flag of the plugin, flags of scripts in tools, and one of pip.
    assert documented - known == {"name", "autotune_seconds", "scaling", "chebyshev", "no_deps"}
