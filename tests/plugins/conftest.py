import copy
import sys
import textwrap

import pytest

from hlo_tools.passes import registry as passes
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.simplify.algebraic.simplifier import RULES
from hlo_tools.platforms import insertions
from hlo_tools.platforms import registry as platforms
from hlo_tools.platforms.isolation import child
from hlo_tools.plugins import loading
from hlo_tools.runtime.host import libraries
from tests.commands import invoke


@pytest.fixture(autouse=True)
def forget_plugins(monkeypatch):
    """What a test registers ends with it."""
    passes.all_passes()
    for owner, name in [
        (passes, "_TABLE"),
        (platforms, "_PLATFORMS"),
        (insertions, "_INSERTIONS"),
        (libraries, "FOREIGN_TARGETS"),
        (child, "PREPARATIONS"),
        (loading, "_files"),
        (RULES, "rules"),
        (RULES, "_by_class"),
        (Rules, "have_foreign"),
        (sys, "path"),
    ]:
        monkeypatch.setattr(owner, name, copy.copy(getattr(owner, name)))


@pytest.fixture
def with_plugin(tmp_path, monkeypatch):
    """Runs a command in this process, with a plug-in of the given source, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XLA_FLAGS", raising=False)

    def run(source, line, module, status=0):
        (tmp_path / "mine.py").write_text(
            "from hlo_tools import Builder, HloError, plugins\n" + textwrap.dedent(source)
        )
        (tmp_path / "m.hlo").write_text(module)
        return invoke([*line.split(), "--plugin=mine.py", "m.hlo"], status=status)

    return run
