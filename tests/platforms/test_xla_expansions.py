"""The xla platform gives XLA all that the installed jaxlib has, and our expansion of the rest."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import hlo_tools
from hlo_tools.formats import jax_version
from hlo_tools.formats.jax_version import OLDEST_JAX
from hlo_tools.formats.stablehlo.bytecode import bytecode_text
from tests.passes.judging import argument
from tests.support import ROOT, needs_xla

WIDE = "a = f32[2,4] broadcast(x), dimensions={1}\n"
ONCE = """once { p = f32[4] parameter(0)\n ROOT q = f32[4] negate(p) }
add { p = f32[] parameter(0)\n q = f32[] parameter(1)\n ROOT r = f32[] add(p, q) }"""
BODIES = {
    "sinh": "ROOT y = sinh(x)",
    "complex": "z = complex(x, x)\nROOT y = tuple(asinh(z), acosh(z), atanh(z))",
    "exp2": "ROOT y = tuple(exp2(x), log2(abs(x)))",
    "fma": "h = bf16[4] convert(x)\nROOT y = tuple(fma(x, x, x), fma(h, h, h))",
    "mulhi": "i = s32[4] bitcast-convert(x)\nROOT y = mulhi(i, i)",
    "shuffle": "ROOT y = f32[4] shuffle(x), dimensions={0}, mode=rotate, shifts={1}",
    "weak": "n = sqrt(x)\nROOT y = compare(n, n), direction=EQ, order=WEAK",
    "domain": 'ROOT y = f32[4] domain(x), domain={kind="sharding", entry={replicated}, exit={replicated}}',
    "copy": "s = (f32[4], f32[4], u32[]) copy-start(x)\nROOT y = f32[4] copy-done(s)",
    "async": "s = ((f32[4]), f32[4]) async-start(x), calls=once\nROOT y = f32[4] async-done(s)",
    "broadcast": "ROOT y = f32[4] collective-broadcast(x), replica_groups={}",
    "reduce": "ROOT y = f32[4] collective-reduce(x), replica_groups={}, to_apply=add",
    "stochastic": "r = u32[4] bitcast-convert(x)\nROOT y = u8[4] stochastic-convert(abs(x), r)",
    "bitcast": "z = c64[2,2] reshape(complex(x, x))\nROOT y = c128[2] bitcast-convert(z)",
    "ragged": WIDE + "w = f32[2,4,3] broadcast(x), dimensions={1}\nn = s32[2] constant({1, 1})\n"
    "ROOT y = f32[2,3] ragged-dot(a, w, n), lhs_contracting_dims={1}, rhs_contracting_dims={1}, "
    "lhs_ragged_dims={0}, rhs_group_dims={0}",
    "scaled": WIDE + "s = f32[2,1] constant({{2}, {4}})\n"
    "ROOT y = f32[2,2] scaled-dot(a, a, s, s), lhs_contracting_dims={1}, rhs_contracting_dims={1}",
}
X = np.float32([0.5, -1.25, 3, -0.75])


def module_of(body, shape="f32[4]"):
    return hlo_tools.parse(f"HloModule m\n{ONCE}\nENTRY main {{\nx = {shape} parameter(0)\n{body}\n}}")


def agreeing(module, x=X):
    executable = hlo_tools.compile(module, "xla")
    for found, expected in zip(executable.run([x]), hlo_tools.compile(module, "interpreter").run([x]), strict=True):
        np.testing.assert_allclose(found.astype(np.complex128), expected.astype(np.complex128), rtol=1e-6)
    return executable


@needs_xla
@pytest.mark.parametrize("name", BODIES)
def test_what_some_jaxlib_lacks_runs(name):
    agreeing(module_of(BODIES[name]))


@needs_xla
def test_dynamic_sizes_are_kept():
    agreeing(module_of("ROOT y = tuple(sinh(x), atanh(complex(x, x)))", "f32[<=6]"))


@needs_xla
def test_only_what_is_lacking_is_expanded_and_named(monkeypatch):
    from hlo_tools.platforms.xla import probes

    monkeypatch.setattr(probes, "lacks", lambda backend, instr: instr.array.type.bits == 16)
    body = "h = f16[4] convert(x)\nROOT y = tuple(cosh(h), u8[4,4] bitcast-convert(x))"
    (remark,) = hlo_tools.compile(module_of(body), "xla").remarks
    assert remark.endswith("our expansion of each: cosh of f16")


@needs_xla
def test_the_probes_tell_what_xla_has_and_a_plain_module_needs_none(monkeypatch):
    from hlo_tools.platforms.xla import probes

    assert agreeing(module_of("ROOT y = u8[4,4] bitcast-convert(x)")).remarks == ()
    assert agreeing(module_of(BODIES["stochastic"].replace("u8", "s32"))).remarks == ()
    assert agreeing(module_of(BODIES["stochastic"])).remarks[0].endswith("stochastic-convert from f32 to u8")
    monkeypatch.delattr(probes, "lacks")
    agreeing(module_of("i = s32[4] bitcast-convert(x)\nROOT y = compare(i, i), direction=LT"))


@needs_xla
def test_a_probe_is_not_dumped(tmp_path):
    code = (
        "import hlo_tools as h; h.compile(h.parse('x = f32[4] parameter(0)\\ny = u8[4,4] bitcast-convert(x)'), 'xla')"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"XLA_FLAGS": f"--xla_dump_to={tmp_path}"}, check=True
    )
    assert len(list(tmp_path.glob("*before_optimizations.txt"))) == 1


@needs_xla
def test_collectives_with_a_root_run_on_several_devices():
    module, rng = hlo_tools.load(ROOT / "tests/passes/cases/rooted_collectives.hlo"), np.random.default_rng(0)
    args = [[argument(x.array, rng, False) for x in module.entry.parameters] for _ in range(3)]
    found, expected = (hlo_tools.compile(module, name).run_devices(args) for name in ("xla", "interpreter"))
    np.testing.assert_equal(found, expected)


@needs_xla
def test_what_would_crash_xla_and_has_no_expansion_is_refused():
    text = "HloModule m, replica_count=2\nENTRY e { x = f32[2] parameter(0)\n n = s64[2] constant({0, 0})\n"
    with pytest.raises(hlo_tools.HloError, match="ragged-all-to-all %y: XLA lacks it on cpu"):
        hlo_tools.compile(hlo_tools.parse(text + "ROOT y = f32[2] ragged-all-to-all(x, x, n, n, n, n) }"), "xla")


@needs_xla
@pytest.mark.parametrize(
    "use",
    [
        lambda: hlo_tools.compile(module_of("ROOT y = negate(x)"), "xla"),
        lambda: hlo_tools.jax.jit(abs),
        lambda: bytecode_text(b"ML\xefR", "f.mlirbc"),
    ],
    ids=["platform", "bridge", "bytecode"],
)
def test_an_older_jaxlib_is_refused(use, monkeypatch):
    monkeypatch.setattr(jax_version, "_installed_version", lambda package: "0.9.12")
    with pytest.raises(hlo_tools.HloError, match=r"(?s)needs jaxlib 0.10.2 or later, but 0.9.12 is installed.*upgrade"):
        use()


def test_the_oldest_jax_is_the_same_everywhere():
    extras = tomllib.loads(Path(ROOT, "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["xla"] == [f"jax>={OLDEST_JAX}", f"jaxlib>={OLDEST_JAX}"]
    assert f"jax=={OLDEST_JAX} jaxlib=={OLDEST_JAX}" in Path(ROOT, "Makefile").read_text()
