"""The module files that a folder on the command line stands for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.formats.snapshot_order import in_call_order, is_snapshot, module_of

_MODULE = re.compile(r"[^.].*\.(hlo|mlir|mlirbc|pb|pbtxt)(\.(gz|xz|bz2))?")
_DUMP_INPUT = re.compile(r"(.*)\.before_optimizations\.txt(\.gz)?")
_SNIFFED_BYTES = 4096


class ModuleFile(NamedTuple):
    path: str
    call: int | None = None  # of a snapshot, among those of its module in its folder, from 1


def module_files(paths: Sequence[str], *, replays: bool = True) -> list[ModuleFile]:
    """The paths, with each folder replaced by the modules in and under it, and snapshots in the order of their calls.

    With `replays`, snapshots run on their own arguments, so their modules need no run on fake ones.
    """
    files = []
    named = iter(in_call_order([path for path in paths if is_snapshot(path) and not Path(path).is_dir()]))
    for path in paths:
        if path != "-" and Path(path).is_dir():
            files += _in_folder(path, replays)
        else:
            files.append(ModuleFile(*next(named)) if is_snapshot(path) else ModuleFile(path))
    return files


def _in_folder(folder: str, replays: bool) -> list[ModuleFile]:
    found = sorted(_walk(folder, replays))
    if not found:
        raise HloError(f"{folder} holds no module", hint="a folder is searched for .hlo, .txt, .mlir, .pb and .pbtxt")
    calls = in_call_order(list(filter(is_snapshot, found)))
    return [ModuleFile(*call) for call in calls] + [ModuleFile(path) for path in found if not is_snapshot(path)]


def _walk(top: str, replays: bool) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    for folder, inner, names in os.walk(top, onerror=refuse):
        # Of XLA's dump only the inputs count: the rest are the same modules, as StableHLO or partly compiled.
        snapshots = list(filter(is_snapshot, names))
        texts = {match[1]: match[0] for match in map(_DUMP_INPUT.fullmatch, names) if match}
        recorded = set(map(module_of, snapshots))
        inputs = snapshots + [name for module, name in texts.items() if not (replays and module in recorded)]
        repeats = recorded | texts.keys()
        inner[:] = [name for name in inner if not name.startswith(".") and name not in repeats]
        paths = [Path(folder, name) for name in inputs or names]
        yield from (str(x) for x in paths if x.is_file() and (inputs or _MODULE.fullmatch(x.name) or _is_hlo_text(x)))


def _is_hlo_text(path: Path) -> bool:
    if path.suffix != ".txt":
        return False
    with path.open("rb") as stream:
        return b"HloModule" in stream.read(_SNIFFED_BYTES).replace(b"\0", b"")  # PowerShell saves UTF-16
