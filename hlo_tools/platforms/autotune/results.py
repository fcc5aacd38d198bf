"""The stored form of autotuning results: JSON, with a version. `docs/tuning.md` describes it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from hlo_tools.errors import HloError
from hlo_tools.formats.output_files import replace_file
from hlo_tools.options import TextFile
from hlo_tools.platforms.autotune.keys import edits_key
from hlo_tools.system import SYSTEM

FORMAT, VERSION = "hlo-tune", 1
_LARGEST_RATIO = 1e6


@dataclass(frozen=True)
class Entry:
    processor: str
    key: str
    label: str  # for people
    reorders: bool  # whether it adds in another order than the default, and so changes the rounding
    ratio: float  # of the time that the default took


@dataclass(frozen=True)
class KernelEntry(Entry):
    default: str  # the key of the schedule that it beat. Against any other, it is stale.
    schedule: dict[str, Any]


@dataclass(frozen=True)
class ModuleEntry(Entry):
    """Each module that was tuned has one, even if nothing was gained."""

    edits: list[str]  # of the pipeline
    checked: str  # their key, as the search left them. With any other, they are stale.

    @staticmethod
    def of(
        processor: str, key: str, label: str, edits: Sequence[str] = (), ratio: float = 1.0, *, reorders: bool = False
    ) -> ModuleEntry:
        return ModuleEntry(processor, key, label, reorders, ratio, list(edits), edits_key(edits, reorders=reorders))

    @property
    def is_stale(self) -> bool:
        return self.checked != edits_key(self.edits, reorders=self.reorders)


_Entry = TypeVar("_Entry", bound=Entry)


@dataclass(frozen=True)
class Results:
    """By processor and key."""

    kernels: Mapping[tuple[str, str], KernelEntry] = field(default_factory=dict)
    modules: Mapping[tuple[str, str], ModuleEntry] = field(default_factory=dict)

    @staticmethod
    def of(kernels: Iterable[KernelEntry] = (), modules: Iterable[ModuleEntry] = ()) -> Results:
        return Results({(x.processor, x.key): x for x in kernels}, {(x.processor, x.key): x for x in modules})

    @property
    def entries(self) -> list[Entry]:
        return [*self.kernels.values(), *self.modules.values()]

    def __or__(self, later: Results) -> Results:
        return Results({**self.kernels, **later.kernels}, {**self.modules, **later.modules})

    def text(self) -> str:
        """Sorted, with a line for each entry, so that version control can merge two files."""

        def lines(entries: Mapping[tuple[str, str], Entry]) -> str:
            return ",".join(f"\n  {json.dumps(dataclasses.asdict(entries[key]))}" for key in sorted(entries))

        header = f'"format": "{FORMAT}", "version": {VERSION}'
        return f'{{{header},\n"kernels": [{lines(self.kernels)}\n],\n"modules": [{lines(self.modules)}\n]}}\n'


def holds_results(text: str) -> bool:
    """From its start: no form of HLO is a JSON object."""
    return bool(re.match(r'\s*\{\s*"', text))


@lru_cache(maxsize=4)
def read_results(file: TextFile) -> Results:
    """An empty file has no entries."""
    if not file.text.strip():
        return Results()
    try:
        data = json.loads(file.text)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"it is not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise HloError(f"{file} holds no autotuning results", hint="hlo-tune MODULE -o FILE writes them")
    if data.get("version") != VERSION:
        problem = (
            f"{file} has version {json.dumps(data.get('version'))[:20]} of the format, and this release reads {VERSION}"
        )
        raise HloError(problem, hint="upgrade hlo_tools, or tune again")
    return Results.of(_entries(file, data, "kernels", KernelEntry), _entries(file, data, "modules", ModuleEntry))


def _entries(file: TextFile, data: dict[str, Any], name: str, kind: type[_Entry]) -> Iterator[_Entry]:
    if not isinstance(data.get(name), list):
        raise _damaged(file, f"it has no list of {name}")
    types = {key: typing.get_origin(hint) or hint for key, hint in typing.get_type_hints(kind).items()}
    for number, item in enumerate(data[name]):
        for key, wanted in types.items():
            if not isinstance(item, dict) or not isinstance(item.get(key), (int, float) if wanted is float else wanted):
                raise _damaged(file, f"{name}[{number}] needs a {key} of type {wanted.__name__}")
        if not 0 <= item["ratio"] < _LARGEST_RATIO:
            raise _damaged(file, f"the ratio of {name}[{number}] is out of range")
        if kind is ModuleEntry and not all(isinstance(edit, str) for edit in item["edits"]):
            raise _damaged(file, f"the edits of {name}[{number}] must be strings")
        yield kind(**{key: item[key] for key in types})


def _damaged(file: TextFile, problem: str) -> HloError:
    return HloError(f"the autotuning results in {file} are damaged: {problem}", hint="restore the file, or remove it")


def stored_results(path: str) -> Results:
    """A file that is not there yet has none."""
    return read_results(TextFile.read(path)) if os.path.isfile(path) else Results()


def add_to_file(path: str, results: Results, dropped: Collection[tuple[str, str]] = ()) -> Results:
    """Keep all but the `dropped` kernels, also if another process adds at the same time. Gives all that it then has."""
    with SYSTEM.folder_lock(os.path.dirname(os.path.realpath(path))):  # the file is replaced, so it can hold no lock
        stored = stored_results(path)
        merged = Results({key: x for key, x in stored.kernels.items() if key not in dropped}, stored.modules) | results
        replace_file(path, merged.text().encode())
    return merged
