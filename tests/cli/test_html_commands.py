"""The ways to ask for the HTML report."""

import json
from pathlib import Path
from unittest import mock

import pytest

from hlo_tools.passes import driver
from tests.support import needs_xla

MODULE = """HloModule m
ENTRY main {
  x = f32[8] parameter(0)
  a = f32[8] exponential(x)
  b = f32[8] exponential(x)
  ROOT y = f32[8] add(a, b)
}"""


def data_of(page):
    return json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])


def read(page):
    """The text that the page opens with, and the names of its steps."""
    data = data_of(page)
    text = "\n".join(line for start, length in data["runs"] for line in data["lines"][start : start + length])
    return text, [step["name"] for step in data["steps"]]


def test_hlo_dump_shows_the_module_as_given_with_the_cpu_passes(shell):
    shell("hlo-dump --view=html -o report.html", MODULE)
    text, steps = read(Path("report.html").read_text(encoding="utf-8"))
    assert " fusion(" not in text and "fusion" in steps


def test_the_stage_html_shows_the_compiled_module(shell):
    assert "html" in shell("hlo-opt --platform=cpu --list-stages").stdout.split()
    text, steps = read(shell("hlo-opt --platform=cpu --stage=html", MODULE).stdout)
    assert " fusion(" in text and "is_scheduled=true" in text and "fusion" in steps


def test_a_page_takes_one_run_of_the_pipeline(shell):
    with mock.patch.object(driver, "run_pipeline", wraps=driver.run_pipeline) as run_pipeline:
        shell("hlo-dump --view=html --platform=cpu -", MODULE)
    assert run_pipeline.call_count == 1


@pytest.mark.parametrize(
    ("line", "platform"),
    [
        ("hlo-opt --stage=html", "cpu"),
        ("hlo-dump --view=html", "cuda"),
        pytest.param("hlo-dump --view=html", "xla:cpu", marks=needs_xla),
    ],
)
def test_the_page_agrees_with_the_memory_view(shell, testdata, line, platform):
    page, view = (
        shell(f"{x} --platform={platform} greedy_decode.hlo").stdout for x in (line, "hlo-dump --view=memory --json")
    )
    assert data_of(page)["memory"] == json.loads(view)


@pytest.mark.parametrize(("flags", "steps", "count"), [("", ["input"], 2), ("--passes=cse", ["input", "cse"], 1)])
def test_the_stage_html_needs_no_platform(shell, flags, steps, count):
    text, found = read(shell(f"hlo-opt --stage=html {flags}", MODULE).stdout)
    assert (found, text.count(" exponential(")) == (steps, count)


def test_a_page_holds_one_module(shell):
    result = shell("hlo-opt --stage=html --split-input-file", f"{MODULE}\n// -----\n{MODULE}", status=2)
    assert "one module" in result.stderr


def test_a_dump_as_html_implies_no_text_and_ends_with_every_step(shell):
    shell("hlo-opt --platform=cpu --xla_dump_to=dump --xla_dump_hlo_as_html", MODULE)
    assert not list(Path("dump").glob("*.txt"))
    first, last = (read(path.read_text(encoding="utf-8")) for path in sorted(Path("dump").glob("*.html")))
    assert " fusion(" not in first[0] and first[1] == []
    assert " fusion(" in last[0] and "fusion" in last[1]
