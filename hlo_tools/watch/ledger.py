"""The folder through which the command and the program's processes talk.

Each process appends events to one file, and overwrites its counters in another. Nothing waits for the end of the
process, so a crash loses nothing, and nothing grows with the number of calls.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import os
import struct
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hlo_tools.debug.watch.findings import Finding
from hlo_tools.debug.watch.summary import Function, Summary, Totals, Variant
from hlo_tools.system import SYSTEM

VARIABLE = "HLO_WATCH_FOLDER"
_COUNTERS = struct.Struct("qdqqq")  # the first fields of Totals


@dataclass(frozen=True)
class Settings:
    nan: bool = False
    inf: bool = False
    checked_calls: int = 0
    ignored: tuple[str, ...] = ()  # patterns for the names of functions
    reproducers: str = ""  # an absolute path
    plugins: tuple[str, ...] = ()  # the files of --plugin

    def write(self, folder: Path) -> None:
        (folder / "settings").write_text(json.dumps(dataclasses.asdict(self)))

    @staticmethod
    def read(folder: Path) -> Settings:
        return Settings(**json.loads((folder / "settings").read_text()))


class Ledger:
    """What one process writes. A forked child counts from zero, in files of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._start()
        SYSTEM.at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._name = f"{os.getpid()}.{os.urandom(4).hex()}"  # a pid may be used again
        self._slots: dict[Function, tuple[int, Totals]] = {}
        self._counters: io.FileIO | None = None

    def add(self, function: Function, **amounts: float) -> Totals:
        """Add to the function's counters, and give a copy of them."""
        with self._lock:
            if function not in self._slots:
                self._slots[function] = len(self._slots), Totals()
                self._append("function", function)
            slot, totals = self._slots[function]
            for name, amount in amounts.items():
                setattr(totals, name, getattr(totals, name) + amount)
            counts = totals.calls, totals.run_seconds, totals.compared, totals.passed_on, totals.untraced
            try:
                if self._counters is None:
                    path = self.folder / f"{self._name}.counters"
                    self._counters = io.FileIO(os.open(path, os.O_WRONLY | os.O_CREAT), "w", closefd=False)
                self._counters.seek(slot * _COUNTERS.size)
                self._counters.write(_COUNTERS.pack(*counts))
            except OSError:  # the command has ended, or the disk is full: neither is a reason to end the program
                pass
            return Totals(*counts)

    def compiled(self, function: Function, seconds: float, variant: Variant) -> None:
        self.add(function)
        self._append("compiled", [function, seconds, variant])

    def found(self, finding: Finding) -> None:
        self._append("finding", dataclasses.asdict(finding))

    def remark(self, text: str) -> None:
        self._append("remark", text)

    def note_import(self) -> None:
        self._append("imported", None)

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "stop").touch()

    def claim(self, name: str) -> bool:
        """Whether this is the first claim of the name, among all processes."""
        try:
            (self.folder / f"{name}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _append(self, kind: str, content: object) -> None:
        with self._lock, contextlib.suppress(OSError), (self.folder / f"{self._name}.events").open("a") as file:
            file.write(json.dumps([kind, content]) + "\n")


def is_stopping(folder: Path) -> bool:
    return (folder / "stop").exists()


def has_started_python(folder: Path) -> bool:
    return (folder / "started").exists()


def refusal(folder: Path) -> str | None:
    """Why a process could not be watched."""
    return os.fsdecode((folder / "refused").read_bytes()) if (folder / "refused").exists() else None


def read_summary(folder: Path) -> Summary:
    summary = Summary()
    for path in sorted(folder.glob("*.events"), key=lambda x: int(x.name.partition(".")[0])):
        events = [json.loads(x) for x in path.read_text().splitlines(keepends=True) if x.endswith("\n")]
        _add_process(summary, events, path.with_suffix(".counters"))
    return summary


def _add_process(summary: Summary, events: list[Any], counters: Path) -> None:
    functions: list[Function] = []
    variants: dict[Function, list[Variant]] = {}
    for kind, content in events:
        match kind:
            case "imported":
                summary.processes += 1
            case "function":
                functions.append(Function(*content))
                summary.functions.setdefault(functions[-1], Totals())
            case "compiled":
                function, seconds, variant = content
                totals = summary.functions[Function(*function)]
                totals.compilations += 1
                totals.compile_seconds += seconds
                variants.setdefault(Function(*function), []).append(Variant.from_json(variant))
            case "finding":
                summary.findings.append(Finding(**content))
            case "remark":
                summary.remarks += [content] * (content not in summary.remarks)
    for function, own in variants.items():  # that two processes both compile it is no recompilation
        summary.variants[function] = max(own, summary.variants.get(function, []), key=len)
    rows = _COUNTERS.iter_unpack(counters.read_bytes() if counters.exists() else b"")
    for function, row in zip(functions, rows, strict=False):
        summary.functions[function] += Totals(*row)
