"""Turning a client's MLIR bytecode into text, with jaxlib's MLIR in this process. Only bytecode needs jaxlib."""

from __future__ import annotations

import importlib.util
import threading
from typing import Any

from hlo_tools.errors import HloError
from hlo_tools.formats.jax_version import require_jax

_CONTEXT_BYTES = 1 << 22  # a context keeps every constant that it has read, so it is replaced after so much


def versions() -> dict[str, list[int]]:
    """The plugin's attributes that say which StableHLO it reads."""
    if not importlib.util.find_spec("jaxlib"):
        return {}
    from jaxlib.mlir.dialects import stablehlo

    found = {"current": stablehlo.get_current_version(), "minimum": stablehlo.get_minimum_version()}
    return {f"stablehlo_{which}_version": list(map(int, text.split("."))) for which, text in found.items()}


class _Reader:
    """Making a context takes longer than reading a small module, so one is shared by all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._context: Any = None
        self._bytes_read = 0

    def text(self, data: bytes, with_locations: bool) -> str:
        if self._context is None and not self._bytes_read:
            require_jax("reading MLIR bytecode", alternative="give the program as text")
        from jax.interpreters import mlir
        from jaxlib.mlir.dialects import stablehlo

        with self._lock:
            context = self._context or mlir.make_ir_context()  # type: ignore[attr-defined, unused-ignore]
            self._bytes_read = len(data) + (self._bytes_read if self._context else 0)
            self._context = context if self._bytes_read < _CONTEXT_BYTES else None
            try:
                module = stablehlo.deserialize_portable_artifact(context, data)
            except ValueError as error:
                raise HloError(f"jaxlib cannot read the program's MLIR bytecode: {error}") from None
            text: Any = module.operation.get_asm(binary=True, enable_debug_info=with_locations)
            del module, context
        return str(text, "utf-8", "surrogateescape")


bytecode_text = _Reader().text
