"""The table of passes. A pass registers itself under XLA's name, and its file is found without a hand-kept list."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Protocol, TypeVar

from hlo_tools.errors import HloError, PluginWarning, nearest_hint
from hlo_tools.ir.graph import Instruction

_Function = TypeVar("_Function", bound=Callable[..., None])
_SUPPLIED = ("options", "permit")
_DECLARATION = re.compile(rb'_pass\(\s*"([\w-]+)"')


@dataclass(slots=True)
class Replacement:
    """What a rule of a table puts in an instruction's place."""

    new: Instruction  # it may still be a draft
    edits: int = 0  # by how much it has raised the computation's version, once it is made


class Permit(Protocol):
    """Asked with a rule's name and the instruction that it is about to replace. False leaves that as it is."""

    def __call__(self, rule: str, instr: Instruction, replacement: Replacement | None = None, /) -> bool: ...


@dataclass(frozen=True, eq=False)
class Pass:
    """A function that edits a module, or each of its computations, in place.

    Its keyword arguments are its options, except for two that the driver supplies: `options`, the Options of the
    compilation, and `permit`, a Permit.
    """

    name: str
    function: Callable[..., None]
    per_computation: bool
    value_preserving: bool  # run alone, it keeps any module's signature and results
    required: bool  # a backend cannot do without it, so the flags that disable passes leave it on
    plugin: str | None = None  # where it comes from, if it is not ours

    @property
    def help(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def defaults(self) -> dict[str, Any]:
        """Each option with its default value, whose type is the option's type."""
        return {name: value for name, value in (self.function.__kwdefaults__ or {}).items() if name not in _SUPPLIED}

    def takes(self, keyword: str) -> bool:
        return keyword in self._keywords

    @cached_property
    def _keywords(self) -> tuple[str, ...]:
        code = self.function.__code__
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Passes that run in order. Disabling a pipeline disables its passes, except for those that are `required`."""

    name: str
    specs: tuple[str, ...]
    help: str
    repeats: bool = True  # until none of its passes changes anything

    @property
    def value_preserving(self) -> bool:
        return all(find_pass(spec.partition("{")[0]).value_preserving for spec in self.specs)


_TABLE: dict[str, Pass | Pipeline] = {}


@lru_cache(maxsize=1024)
def canonical(name: str) -> str:
    """`-` and `_` are alike in the names of passes and of their options."""
    return name.strip().replace("-", "_")


def register(entry: Pass | Pipeline, *aliases: str) -> None:
    for name in (entry.name, *aliases):
        known = _TABLE.get(canonical(name))
        _TABLE[canonical(name)] = entry if known is None else _keeper(name, known, entry)


def _keeper(name: str, first: Pass | Pipeline, second: Pass | Pipeline) -> Pass | Pipeline:
    """Of two passes with one name: ours, whenever it is imported, or else the later."""
    kept, lost = (second, first) if _plugin_of(first) else (first, second)
    assert _plugin_of(lost), f"two passes are named {name}"
    if _plugin_of(kept) != _plugin_of(lost):
        owner = _plugin_of(kept) or "hlo_tools"
        message = f"the pass {name} of the plug-in {_plugin_of(lost)} is left out, since {owner} has one of that name"
        warnings.warn(message, PluginWarning, stacklevel=1)
    return kept


def _plugin_of(entry: Pass | Pipeline) -> str | None:
    return entry.plugin if isinstance(entry, Pass) else None


def computation_pass(
    name: str, *aliases: str, value_preserving: bool = True, required: bool = False
) -> Callable[[_Function], _Function]:
    """Register a function of one computation. The driver calls it on each, callees first."""
    return _declaration(name, aliases, True, value_preserving, required)


def module_pass(
    name: str, *aliases: str, value_preserving: bool = True, required: bool = False
) -> Callable[[_Function], _Function]:
    """Register a function of the whole module."""
    return _declaration(name, aliases, False, value_preserving, required)


def _declaration(
    name: str, aliases: tuple[str, ...], per_computation: bool, value_preserving: bool, required: bool
) -> Callable[[_Function], _Function]:
    def declare(function: _Function) -> _Function:
        register(Pass(name, function, per_computation, value_preserving, required), *aliases)
        return function

    return declare


def all_passes() -> list[Pass | Pipeline]:
    """Every pass and named pipeline, sorted by name."""
    _import_passes()
    return sorted(set(_TABLE.values()), key=lambda entry: entry.name)


def pass_names(value_preserving: bool = False) -> list[str]:
    """The names of the passes; or only of those that, run alone, keep any module's signature and results."""
    return [entry.name for entry in all_passes() if entry.value_preserving or not value_preserving]


def find_pass(name: str) -> Pass | Pipeline:
    """Importing every pass takes longer than most runs do, so the file that seems to declare it is tried first."""
    key = canonical(name)
    if _is_ours(key):
        return _TABLE[key]
    importlib.import_module("hlo_tools.passes.pipelines")
    if not _is_ours(key) and key in _declaring_files():
        importlib.import_module(_declaring_files()[key])
    if not _is_ours(key):
        _import_passes()
    if (entry := _TABLE.get(key)) is None:
        names = [known.name if canonical(known.name) == x else x for x, known in _TABLE.items()]
        raise HloError(f"unknown pass {name!r}", hint=nearest_hint(name, names))
    return entry


def _is_ours(key: str) -> bool:
    return key in _TABLE and not _plugin_of(_TABLE[key])


@cache
def _declaring_files() -> dict[str, str]:
    """The module of each pass, by its canonical name, as far as a search of the source text tells."""
    found, root = {}, os.path.dirname(__file__)
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        package = "hlo_tools.passes" + folder.removeprefix(root).replace(os.sep, ".")
        for name in (x for x in names if x.endswith(".py")):
            with contextlib.suppress(OSError), open(folder + os.sep + name, "rb", buffering=0) as source:
                for declared in _DECLARATION.findall(source.read()):
                    found[canonical(declared.decode())] = f"{package}.{name.removesuffix('.py')}"
    return found


def spellings(entry: Pass | Pipeline) -> list[str]:
    """The canonical form of each name that a pass goes by."""
    return [key for key, known in _TABLE.items() if known is entry]


@cache
def _import_passes(package: str = "hlo_tools.passes") -> None:
    """Import each file of a package, or those that its `PASS_FILES` names."""
    import pkgutil

    parent = importlib.import_module(package)
    if hasattr(parent, "__path__"):
        for name in getattr(parent, "PASS_FILES", (x.name for x in pkgutil.iter_modules(parent.__path__))):
            _import_passes(f"{package}.{name}")
