"""One executable of the watched process, and how a call of it becomes something that can be run again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.watch import internals

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module
    from hlo_tools.ir.types import Array


class RecordedCallback:
    """A host callback that notes what it returns, so that it need never be called a second time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.is_muted = False
        self._has_token = False
        self.forget()

    def forget(self) -> None:
        self.returned: list[Array] | None = None  # in the first of its calls, without the token
        self.varies = False

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if self.is_muted:
            return args[: self._has_token]
        results = self._function(*args, **keywords)
        if results is None:  # it writes into buffers
            self.varies = True
            return None
        self._has_token = bool(args and results) and results[0] is args[0] and not _is_data(args[0])
        arrays = [np.array(x) for x in results[self._has_token :]]
        if self.returned is None:
            self.returned = arrays
        elif [x.tobytes() for x in arrays] != [x.tobytes() for x in self.returned]:
            self.varies = True
        return results


def _is_data(x: object) -> bool:
    """A token is None, or an empty array."""
    return getattr(x, "size", 0) > 0


class Compilation:
    def __init__(self, executable: internals.Executable) -> None:
        self.executable = executable
        self.function = executable.function
        self.calls = 0
        self.hlo: Any = None  # a deserialised executable has none
        self.callbacks = [x for x in executable.callbacks if isinstance(x, RecordedCallback)]

    @cached_property
    def donated(self) -> list[int]:
        """Positions among the arguments."""
        count = len(self.executable.argument_types)
        if self.hlo is None:
            return list(range(count))
        flags = internals.donated_parameters(self.hlo)
        return [i for i, is_donated in enumerate(flags[len(flags) - count :]) if is_donated]

    @property
    def can_replay(self) -> bool:
        """Whether running the latest call again, with its callbacks muted, gives its results and has no effect."""
        return self._is_plain and not any(x.returned or x.varies for x in self.callbacks)

    @cached_property
    def _is_plain(self) -> bool:
        executable = self.executable
        if executable.has_refs or executable.has_other_effects or len(self.callbacks) < len(executable.callbacks):
            return False
        has_tokens = any(x is None for x in (*executable.argument_types, *executable.result_types))
        return executable.is_local and not has_tokens

    def replay(self, arguments: Sequence[Any]) -> list[Any]:
        for callback in self.callbacks:
            callback.is_muted = True
        try:
            return [x.block_until_ready() for x in self.executable.run(arguments)]
        finally:
            for callback in self.callbacks:
                callback.is_muted = False

    def module(self) -> Module:
        """That of the latest call: what its callbacks returned is in it as constants."""
        if any(x.varies for x in self.callbacks):
            raise UnsupportedError("a host callback gave it several different results, and is never called twice")
        return self._module_with_callbacks() if any(x.returned for x in self.callbacks) else self._plain_module

    @cached_property
    def _plain_module(self) -> Module:
        return self._module_with_callbacks()

    def _module_with_callbacks(self) -> Module:
        from hlo_tools import verify
        from hlo_tools.debug.watch.standalone import make_standalone, without_caller
        from hlo_tools.formats.stablehlo import parse_modules

        if self.hlo is None:
            raise UnsupportedError("it was loaded already compiled, without its module")
        if len(self.callbacks) < len(self.executable.callbacks):
            raise UnsupportedError("the host callbacks of this backend cannot be recorded")
        module = next(parse_modules(internals.module_text(self.hlo), "<StableHLO from JAX>"))
        module = make_standalone(module, [x.returned for x in self.callbacks])
        verify(module)
        return without_caller(module) if self.function.is_builtin else module
