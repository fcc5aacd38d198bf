"""The listings in docs/architecture.md are what the compiler gives."""

import re

import pytest

import hlo_tools
from hlo_tools.backend.llvm.host import _X86_LEVELS, target_for
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import platform_for
from hlo_tools.runtime.program import Action
from tests.commands import invoke
from tests.support import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
SOFTMAX = ROOT / "examples" / "softmax.hlo"
AVX2 = platform_for(target_for("x86_64-unknown-linux-gnu", *_X86_LEVELS["AVX2"]))
LISTINGS = re.findall(r"^\$ hlo-opt (.*?) ?examples/softmax.hlo\n((?:[^$`].*\n)+)", PAGE, re.MULTILINE)


def output(flags):
    if stage := re.fullmatch("--platform=cpu --stage=(.*)", flags):  # the page's processor, whatever the host is
        return AVX2.stage(stage[1])(AVX2.optimize(hlo_tools.load(SOFTMAX), Options()), Options())
    return invoke(["hlo-opt", *flags.split(), str(SOFTMAX)]).stdout


def is_excerpt(listing, text):
    pattern = "".join(r"(?:.*\n)+?" if line == "...\n" else re.escape(line) for line in listing.splitlines(True))
    return re.fullmatch(pattern, text.rstrip("\n") + "\n") is not None


def test_an_excerpt_may_only_leave_lines_out():
    assert is_excerpt("a\n...\nd\n", "a\nb\nc\nd\n")
    assert not any(is_excerpt(x, "a\nb\nc\n") for x in ["a\nc\n", "a\nb\n", "...\nc\n...\n", "...\nb\n...\na\n"])


@pytest.mark.parametrize(("flags", "listing"), LISTINGS, ids=[flags for flags, _ in LISTINGS])
def test_a_listing_is_real(flags, listing):
    text = output(flags)
    assert [line for line in listing.splitlines() if line not in ("...", *text.splitlines())] == [], text
    assert is_excerpt(listing, text), text


def test_every_stage_is_shown():
    shown = set(re.findall(r"--stage=([\w-]+)", " ".join(flags for flags, _ in LISTINGS)))
    assert set(AVX2.stage_names) - shown == {"hlo", "llvm-before-optimizations"}  # each nearly repeats the next


def test_the_steps_are_real():
    program = AVX2.compile.program(hlo_tools.load(SOFTMAX), Options(), lambda x: AVX2.optimize(x, Options()))
    details = {Action.LAUNCH: " {0.target}, {0.amount} tasks, from slot {0.slot}", Action.RETURN: ""}
    lines = [f"step {n}: {x.action.name}{details[x.action].format(x)}" for n, x in enumerate(program.steps)]
    lines += [f"slot {n}: {x.space.name} {x.position}" for n, x in enumerate(program.table)]
    assert "```steps\n" + "\n".join(lines) + "\n```" in PAGE
