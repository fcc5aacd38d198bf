"""The module after each of XLA's own passes, from the dumps that XLA writes as it compiles."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hlo_tools.errors import PlatformCrash, UnsupportedError
from hlo_tools.formats.text import parse_module
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.isolation.remote import isolated
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.xla.platform import XlaPlatform

_STEP = re.compile(r"\.(?P<number>\d{4,})\.(?P<pipeline>[^.]*)\.after_(?P<name>.*)\.before_.*\.txt$")


class PassStep(NamedTuple):
    """The first step, "import", is what XLA's passes start from. "optimizations" is what changed outside any pass."""

    name: str
    pipeline: str
    text: str

    def load(self) -> Module:
        return parse_module(self.text, f"<after {self.name}>")


def pass_steps(platform: Platform, module: Module, options: Options, timeout: float | None = None) -> list[PassStep]:
    """Each step that changed the module, in order. If XLA gives up or crashes, they are those that it got through."""
    with recorded_steps(options) as (dumping, steps), contextlib.suppress(PlatformCrash, UnsupportedError):
        if isinstance(platform, XlaPlatform) and platform.only_compiles(options):
            platform.compilation(platform.optimize(module, dumping), dumping, timeout)
        else:
            isolated(platform, timeout).build(module, dumping)
    return steps


@contextlib.contextmanager
def recorded_steps(options: Options) -> Iterator[tuple[Options, list[PassStep]]]:
    """The options for one compilation within the block, and a list that has its steps afterwards."""
    steps: list[PassStep] = []
    with tempfile.TemporaryDirectory(prefix="hlo_tools-") as folder:
        yield _dumping_to(folder, options), steps
        for step in _dumped_steps(Path(folder)):
            if not steps or step.text != steps[-1].text:
                steps.append(step)


def _dumping_to(folder: str, options: Options) -> Options:
    """The user's own choices about dumps could leave out steps or constants."""
    return dataclasses.replace(options.without_dumps(), xla_dump_to=folder, xla_dump_hlo_pass_re=".*")


def _dumped_steps(folder: Path) -> Iterator[PassStep]:
    for first in sorted(folder.glob("*.before_optimizations.txt"))[:1]:  # any later module is one that XLA made
        prefix = first.name.removesuffix(".before_optimizations.txt")
        ours = [path for path in folder.iterdir() if path.name.startswith(f"{prefix}.")]
        yield PassStep("import", "", _read(first))
        found = [(match, path) for path in ours if (match := _STEP.match(path.name, len(prefix)))]
        for match, path in sorted(found, key=lambda pair: int(pair[0]["number"])):
            yield PassStep(match["name"], match["pipeline"], _read(path))
        yield from (
            PassStep("optimizations", "", _read(x)) for x in ours if x.name.endswith("_after_optimizations.txt")
        )


def _read(path: Path) -> str:
    return path.read_text(errors="surrogateescape")
