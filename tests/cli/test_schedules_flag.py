"""Where the file of --schedules goes. The backends' tests cover what is in it."""

import pickle
from pathlib import Path

import pytest

import hlo_tools
from hlo_tools.options import Options

MODULE = """HloModule m
ENTRY main { x = f32[40] parameter(0)  ROOT y = f32[40] tanh(x) }"""
RUN = "run-hlo-module m.hlo --platform="


@pytest.fixture(autouse=True)
def files(shell):
    Path("m.hlo").write_text(MODULE)
    shell("hlo-opt m.hlo --platform=cpu --stage=schedules -o s.json")


def test_piped_schedules_serve_every_compilation(shell):
    line = f"{RUN}cpu --reference_platform= --schedules=- --benchmark --profile --benchmark_seconds=0"
    shell(line, Path("s.json").read_text())


def test_options_carry_the_content():
    options = Options.of({"schedules": Path("s.json")})
    text = Path("s.json").read_text()
    Path("s.json").unlink()
    assert pickle.loads(pickle.dumps(options.without_dumps())).schedules.text == text
    assert options.as_flags() == ["--schedules=s.json"]


def test_the_reference_keeps_its_own_schedules(shell):
    shell(f"{RUN}cpu --reference_platform=cuda-sim --schedules=s.json --xla_dump_to=dump")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{RUN}interpreter", "platform interpreter has no schedules"),
        (f"{RUN}cpu --ablate", "--ablate makes other fusions"),
        (f"{RUN}cpu --isolate_instructions", "--isolate_instructions makes other fusions"),
        ("hlo-bisect m.hlo", "bisection makes other fusions"),
        ("isolate-hlo m.hlo --instruction_name=y", "isolate-hlo compiles nothing"),
        ("hlo-dump m.hlo --platform=interpreter", "platform interpreter has no schedules"),
        ("hlo-opt m.hlo", "platform transforms has no schedules"),
        ("multihost-hlo-runner m.hlo --platform=interpreter", "platform interpreter has no schedules"),
    ],
)
def test_schedules_are_refused_where_they_cannot_apply(shell, line, message):
    assert message in shell(f"{line} --schedules=s.json", status=2).stderr


@pytest.mark.parametrize("command", ["hlo-opt --verify_passes", "hlo-dump --view=cost"])
def test_output_that_does_not_depend_on_schedules_warns(shell, command):
    assert "no effect" in shell(f"{command} m.hlo --platform=cpu --schedules=s.json").stderr


def test_the_python_api_refuses_too():
    module = hlo_tools.parse(MODULE)
    for platform, file, message in [("interpreter", "s.json", "has no schedules"), ("cpu", "none", "cannot read none")]:
        with pytest.raises(hlo_tools.HloError, match=message):
            hlo_tools.compile(module, platform, options={"schedules": file})
