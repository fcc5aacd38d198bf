"""`--module` chooses the same modules in every command."""

import json
import re

import pytest

NAMES = ["jit_f", "jit_f1", "jit_g"]


@pytest.fixture(autouse=True)
def modules(tmp_path):
    texts = [f"HloModule {x}\nENTRY main {{ ROOT x = f32[{n + 1}] parameter(0) }}\n" for n, x in enumerate(NAMES)]
    (tmp_path / "all.hlo").write_text("".join(texts))
    (tmp_path / "dump").mkdir()
    for number, (name, text) in enumerate(zip(NAMES, texts, strict=True)):
        for stage in ("before", "cpu_after"):
            (tmp_path / "dump" / f"module_{number:04}.{name}.{stage}_optimizations.txt").write_text(text)


def named_in(result):
    return sorted(set(re.findall(r"jit_\w+", result.stdout)))


@pytest.mark.parametrize(
    ("wanted", "names"),
    [("jit_f", ["jit_f"]), ("1", ["jit_f1"]), ("module_0002", ["jit_g"]), ("_f", NAMES[:2]), ("000", NAMES)],
)
def test_in_a_folder(shell, wanted, names):
    for line in ("hlo-dump --max_flops=9 dump", "hlo-diff dump dump", "hlo-bisect dump"):
        assert named_in(shell(f"{line} --json --module={wanted}")) == names


@pytest.mark.parametrize("wanted", ["2", "jit_g", "_g"])
def test_in_a_file(shell, wanted):
    assert named_in(shell(f"hlo-dump all.hlo --json --module={wanted}")) == ["jit_g"]
    assert named_in(shell(f"hlo-bisect all.hlo --platform=interpreter --json --module={wanted}")) == ["jit_g"]
    assert json.loads(shell(f"hlo-diff all.hlo all.hlo --json --module={wanted}").stdout)["same"]


@pytest.mark.parametrize("line", ["hlo-dump dump", "hlo-diff dump dump", "hlo-bisect dump", "hlo-bisect all.hlo"])
def test_no_match_is_an_error(shell, line):
    assert (
        "there is no module 'jit_gg'\nhint: did you mean 'jit_g'?" in shell(f"{line} --module=jit_gg", status=2).stderr
    )
