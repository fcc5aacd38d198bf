"""Python imports this as it starts, since `hlo-watch` has put its folder first in PYTHONPATH.

It runs in every Python that the program starts, of any version and with or without hlo_tools. So it needs only the
standard library, and does nothing until JAX is imported.
"""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.environ.get("HLO_WATCH_FOLDER", "")
_HOOKED = "jax._src.api"  # once it has run, JAX can make jitted functions, and has made none yet


class _Finder:
    """It lets the other finders find JAX's modules, and adds a step to their loading."""

    started = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("jax", _HOOKED) or self.started:
            return None
        later = [x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")]
        spec: Any = next(filter(None, (x.find_spec(name, path, target) for x in later)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_start(module: Any) -> None:
                load(module)
                if module.__name__ == name and not self.started:
                    self.started = True
                    _start(name)

            spec.loader.exec_module = load_and_start
        return spec


def _start(loaded: str) -> None:
    if not os.path.isdir(_FOLDER):  # this process has outlived the command
        return
    if loaded != _HOOKED:
        _refuse(f"hlo-watch does not work with the jax of {sys.executable}: it has no {_HOOKED}")
    try:
        from hlo_tools.watch.watcher import start
    except (ImportError, SyntaxError) as error:
        hint = f"install it there: {sys.executable} -m pip install hlo_tools"
        _refuse(f"the program's Python, {sys.executable}, cannot import hlo_tools: {error}\nhint: {hint}")
    if problem := start(_FOLDER):
        _refuse(problem)


def _refuse(message: str) -> None:
    """A program that ran unwatched would seem to have no fault."""
    _leave("refused", message)
    raise SystemExit(2)


def _leave(name: str, text: str = "") -> None:
    with contextlib.suppress(OSError), open(os.path.join(_FOLDER, name), "wb") as file:
        file.write(os.fsencode(text))


def _import_the_hidden_one() -> None:
    """The `sitecustomize` that would have run without this one."""
    here, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [x for x in sys.path if x != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if _FOLDER:
        _leave("started")
        sys.meta_path.insert(0, _Finder())
    _import_the_hidden_one()
