"""Adding to the runtime's table of custom-call targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from hlo_tools.errors import HloError

if TYPE_CHECKING:
    import ctypes

    from hlo_tools.runtime.host.c_buffers import CustomCallSite
    from hlo_tools.runtime.host.libraries import Routine


def add_target(target: str, prepare: Callable[[CustomCallSite], Routine]) -> None:
    from hlo_tools.interpreter.calls import BUILT_IN_TARGETS
    from hlo_tools.runtime.host import libraries

    if target in libraries.TARGETS or target in BUILT_IN_TARGETS:
        raise HloError(f"the custom-call target {target!r} is built in", hint="choose another name")
    libraries.FOREIGN_TARGETS[target] = prepare


def load_library(path: str, commit: Callable[[Callable[[], None]], None]) -> ctypes.CDLL:
    """Load a shared library, and take the handlers that it registers itself, by `XLA_FFI_REGISTER_HANDLER`."""
    from hlo_tools.runtime.host import c_libraries
    from hlo_tools.runtime.host.c_calls import CTarget

    found: dict[str, Mapping[str, int]] = {}
    library = c_libraries.load(path, found.__setitem__)
    for target, stages in found.items():
        commit(partial(add_target, target, CTarget(stages, is_typed=True)))
    return library
