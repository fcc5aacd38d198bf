"""The two ways in for a backend: a list of operations, and the loop IR, which examples/c_backend.py renders."""

import json
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError, plugins
from hlo_tools.backend.target import Target
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.types import F32, S32, U64
from hlo_tools.options import Options
from hlo_tools.platforms import registry
from hlo_tools.platforms.custom.operations import EXPANDERS
from hlo_tools.platforms.isolation.remote import isolated
from tests.generators.instructions import random_instruction
from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "c_backend.py"
EXPANDED = sorted({opcode for opcodes in EXPANDERS.values() for opcode in opcodes})
DOT = """
x = f32[2,3] parameter(0)
ROOT d = dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)

needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def own_platforms(monkeypatch):
    monkeypatch.setattr(registry, "_PLATFORMS", dict(registry._PLATFORMS))


def interpreted(module):
    return hlo_tools.compile(module, "interpreter").run


def random_module(opcode):
    """Its arrays are not empty, or there would be nothing left to compute."""
    made = filter(None, (random_instruction(opcode, type, seed) for seed in range(20) for type in (F32, S32, U64)))
    return next(m for m, _ in made if all(leaf.size for x in m.instructions() for leaf in x.shape.arrays()))


def opcodes_after(module, operations):
    plugins.register_platform("few", interpreted, operations=operations)
    return {x.opcode for x in registry.find("few").optimize(module, Options()).instructions()}


@pytest.mark.parametrize("opcode", EXPANDED)
def test_an_operation_is_lowered_only_if_the_platform_lacks_it(opcode):
    module = random_module(opcode)
    plain = OPCODES.keys() - EXPANDED
    assert opcode not in opcodes_after(module, plain)
    assert opcode in opcodes_after(module, {*plain, *EXPANDED})


def test_an_expander_leaves_those_of_its_operations_that_the_platform_has():
    module = random_module("batch-norm-inference")
    assert "batch-norm-inference" in opcodes_after(module, ["batch-norm-inference"])


@pytest.mark.parametrize("size", [3, 170])  # the larger takes a loop
def test_a_platform_without_dot_multiplies_matrices(size):
    plugins.register_platform("few", interpreted, operations=OPCODES.keys() - {"dot"})
    x = np.random.default_rng(0).integers(-9, 9, (size, size)).astype(np.float32)
    (product,) = hlo_tools.compile(hlo_tools.parse(DOT.replace("2,3", f"{size},{size}")), "few").run([x])
    np.testing.assert_array_equal(product, x @ x.T)


def test_what_cannot_be_lowered_is_refused_by_name():
    plugins.register_platform("few", interpreted, operations=["add", "broadcast", "multiply", "reshape"])
    with pytest.raises(HloError, match=r"(?s):3:.*few has no reduce, which the expansion of this instruction needs"):
        hlo_tools.compile(hlo_tools.parse(DOT), "few")


@pytest.mark.parametrize(
    ("compile", "message"),
    [
        (lambda module: None, "not to a function"),
        (lambda module: 1 / 0, "raised ZeroDivisionError"),
        (lambda module: lambda args: args, r"results that do not fit f32\[2,2\]"),
        (lambda module: lambda args: args[0].fill(0), "read-only"),
    ],
)
def test_a_fault_of_a_platform_is_blamed_on_it(compile, message):
    plugins.register_platform("odd", compile)
    with pytest.raises(plugins.PluginError, match=f"the platform odd of the plug-in .*{message}"):
        hlo_tools.compile(hlo_tools.parse(DOT), "odd").run([X])


def test_bad_declarations_are_refused():
    with pytest.raises(HloError, match="built in"):
        plugins.register_platform("CPU", interpreted)
    plugins.register_platform("typo", interpreted, operations=["multipy"])
    with pytest.raises(HloError, match="did you mean 'multiply'"):
        registry.find("typo")
    plugins.register_loop_platform("future", print, version=2)
    with pytest.raises(HloError, match="reads version 2"):
        registry.find("future")


def statements(block):
    for statement in block["statements"]:
        yield statement
        for key in statement.keys() & {"body", "test", "then", "else"}:
            yield from statements(statement[key])


def test_the_loop_ir_is_plain_data_that_its_page_describes():
    programs, described = [], set(re.findall(r"`(\w+)`", (ROOT / "docs" / "loop-ir.md").read_text()))
    plugins.register_loop_platform("spy", lambda x: programs.append(x) or print, version=1)
    hlo_tools.compile(hlo_tools.load(ROOT / "testdata" / "transformer_block.hlo"), "spy")
    (program,) = programs
    assert json.loads(json.dumps(program, allow_nan=False)) == program
    found = [x for function in program["functions"] for x in statements(function["body"])]
    assert {word for x in found for word in (*x, x["op"], x.get("predicate", "op"))} <= described
    assert {value["type"] for x in found for value in x["results"]} <= described


def test_the_walk_through_has_a_platform_that_works():
    page = (ROOT / "docs" / "new-backend.md").read_text()
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "register_platform(" in block]
    exec(code, {})
    np.testing.assert_array_equal(hlo_tools.compile(hlo_tools.parse(DOT), "tiny").run([X])[0], X @ X.T)


def test_a_platform_from_outside_runs_in_a_child_process():
    plugins.register_platform("few", interpreted, operations=["dot"])
    executable = isolated(registry.find("few"), 60).build(hlo_tools.parse(DOT), Options())
    np.testing.assert_array_equal(executable.run([X])[0], X @ X.T)


@needs_c
def test_the_command_checks_the_example_against_the_interpreter():
    modules = [ROOT / "testdata" / name for name in ("convnet_step.hlo", "greedy_decode.hlo")]
    main = "from hlo_tools.cli.run_hlo_module import main; main()"
    command = [sys.executable, "-c", main, f"--plugin={EXAMPLE}", "--platform=example", *modules]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("example and interpreter are close enough") == 2


@needs_c
@pytest.mark.parametrize("type", ["f32", "f64"])
def test_wide_integers_become_limbs(type):
    """The sine of a huge number is worked out in integers of 128 or 256 bits."""
    runpy.run_path(str(EXAMPLE))
    limits = np.finfo(dtype := f"float{type[1:]}")
    x = (np.geomspace(1, float(limits.max) / 2, 200) * np.resize([1, -1], 200)).astype(dtype)
    module = hlo_tools.parse(f"x = {type}[200] parameter(0)\nROOT y = sine(x)")
    np.testing.assert_allclose(hlo_tools.compile(module, "example").run([x])[0], np.sin(x), rtol=4 * limits.eps)


@needs_c
@pytest.mark.parametrize("name", ["convnet_step.hlo", "greedy_decode.hlo"])
def test_vectors_become_scalars(name, monkeypatch):
    """Kernels for one lane have few vectors, so these are made for four."""
    runpy.run_path(str(EXAMPLE))
    monkeypatch.setattr(Target, "lanes", lambda target, itemsize: max(1, 16 // itemsize))
    module = hlo_tools.load(ROOT / "testdata" / name)
    rng, leaves = np.random.default_rng(0), [leaf for x in module.entry.parameters for leaf in x.shape.arrays()]
    args = [rng.uniform(-1, 1, leaf.dims).astype(leaf.type.dtype) for leaf in leaves]
    for pair in zip(hlo_tools.compile(module, "example").run(args), interpreted(module)(args), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-3)
