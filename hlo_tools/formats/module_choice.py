"""What `--module` chooses among the modules of a file or of a dump folder, in every command."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from hlo_tools.errors import HloError, nearest_hint

if TYPE_CHECKING:
    from hlo_tools.formats.dump_folder import DumpedModule
    from hlo_tools.formats.loaded import Loaded


class _Label(NamedTuple):
    number: int
    name: str
    title: str

    def is_called(self, wanted: str) -> bool:
        return wanted in (self.name, self.title, str(self.number), f"{self.number:04}", f"module_{self.number:04}")


def choose_dumped(modules: Sequence[DumpedModule], wanted: str | None) -> list[DumpedModule]:
    return [modules[i] for i in _positions([_Label(x.id, x.name, x.title) for x in modules], wanted)]


def choose_loaded(modules: Sequence[Loaded], wanted: str | None) -> list[Loaded]:
    """In a file, numbers count from 0."""
    labels = [_Label(number, x.module.name, x.module.name) for number, x in enumerate(modules)]
    return [modules[i] for i in _positions(labels, wanted)]


def _positions(labels: Sequence[_Label], wanted: str | None) -> list[int]:
    """Of those with just that number or name, or else of those whose title contains it. At least one."""
    exact = [i for i, label in enumerate(labels) if not wanted or label.is_called(wanted)]
    if found := exact or [i for i, label in enumerate(labels) if wanted and wanted in label.title]:
        return found
    raise HloError(f"there is no module {wanted!r}", hint=nearest_hint(str(wanted), (x.name for x in labels)))
