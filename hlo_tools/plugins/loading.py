"""Finding and importing plug-ins. One that fails to import registers nothing, and gives a warning."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial

from hlo_tools._tuning import has_process_to_itself
from hlo_tools.errors import HloError, PluginWarning
from hlo_tools.plugins.blame import described
from hlo_tools.plugins.targets import load_library

GROUP = "hlo_tools.plugins"

_LIBRARY = re.compile(r"\.(so[.0-9]*|dylib)$")
_lock = threading.RLock()
_discovered = False
_files: list[str] = []
_importing: list[tuple[str, list[Callable[[], None]]]] = []  # each plug-in being imported, with what it has registered


def discover() -> None:
    """Load the installed plug-ins, once."""
    global _discovered
    with _lock:
        if _discovered:
            return
        _discovered = True
        if os.environ.get("HLO_TOOLS_PLUGINS") == "off" or not any(map(_may_hold_plugins, sys.path)):
            return
        from importlib.metadata import entry_points

        try:
            found = sorted(entry_points(group=GROUP), key=lambda entry: entry.name)
        except Exception as error:  # any package's broken metadata does this
            _warn(f"the installed plug-ins cannot be listed: {described(error)}")
            return
        for entry in found:
            _load(entry.name, entry.load, f"{entry.name} ({entry.value})")


def load_file(path: str) -> None:
    """Load a Python file or a shared library, once. It comes after the installed plug-ins, and may override one."""
    discover()
    whole = os.path.realpath(path)
    if not os.path.isfile(whole):
        raise HloError(f"the plug-in {path} is not a file", hint="--plugin takes a Python file or a shared library")
    with _lock:
        if whole not in _files:
            _files.append(whole)
            run = partial(_import_file, whole, f"_hlo_tools_plugin_{len(_files)}")
            _load(os.path.basename(path), partial(_load_library, whole) if _LIBRARY.search(whole) else run, path)


def plugin_files() -> tuple[str, ...]:
    return tuple(_files)


def plugin_flags() -> list[str]:
    """What another command needs to load the same files."""
    return [f"--plugin={path}" for path in _files]


def registrant() -> str:
    """Who is calling the `register_*` function that calls this: the plug-in being loaded, or else the calling module.

    Each registration records the name, for messages.
    """
    return _importing[-1][0] if _importing else str(sys._getframe(2).f_globals.get("__name__", "__main__"))


def commit(register: Callable[[], None]) -> None:
    """Register something: at once, or when the plug-in that is being imported has been imported without error."""
    if _importing:
        _importing[-1][1].append(register)
    else:
        discover()
        register()


def _load(name: str, run: Callable[[], object], title: str) -> None:
    from hlo_tools.platforms.isolation import child

    child.PREPARATIONS[GROUP] = partial(_load_in_child, tuple(_files))
    registrations: list[Callable[[], None]] = []
    _importing.append((name, registrations))
    try:
        # Stdout is for data. But where other threads print, it is not ours to redirect.
        with contextlib.redirect_stdout(sys.stderr) if has_process_to_itself() else contextlib.nullcontext():
            run()
    except (Exception, SystemExit) as error:
        _warn(f"the plug-in {title} failed to import, and is left out: {described(error)}")
        return
    finally:
        _importing.pop()
    for register in registrations:
        try:
            register()
        except HloError as error:
            _warn(f"a part of the plug-in {title} is left out: {error}")


def _import_file(path: str, name: str) -> None:
    """The module's name hides no other, and is the same in a child process, so that its functions pickle."""
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(path))  # for its neighbours
    # Not through Python's bytecode cache, which misses an edit that keeps the size within one second.
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def _load_library(path: str) -> None:
    load_library(path, commit)
    if not _importing[-1][1]:
        raise HloError("it registers no handler for the platform Host; name its symbols in a Python file instead")


def _load_in_child(files: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore", PluginWarning)  # the parent has given them
    discover()
    for path in files:
        load_file(path)


def _warn(message: str) -> None:
    warnings.warn(message, PluginWarning, stacklevel=2)


def _may_hold_plugins(folder: str) -> bool:
    """A quick look that spares most commands the import of `importlib.metadata`."""
    if os.path.isfile(folder):  # an archive
        return True
    return any(GROUP.encode() in text for text in _entry_point_lists(folder or "."))


def _entry_point_lists(folder: str) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith((".dist-info", ".egg-info")):
                with contextlib.suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                    yield file.read()
