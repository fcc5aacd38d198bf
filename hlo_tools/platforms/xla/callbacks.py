"""Giving XLA a function of ours for each Python callback of a module, since it would abort on a dangling one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Verbatim
from hlo_tools.ir.module import Module
from hlo_tools.runtime.host.callbacks import is_callback, reached_error


class Callbacks:
    """The constructor edits the module. Each function raises an error that ends the run."""

    def __init__(self, module: Module, backend: str) -> None:
        self.functions: list[Callable[..., object]] = []
        self._reached: list[HloError] = []
        target = f"xla_ffi_python_{'cpu' if backend == 'cpu' else 'gpu'}_callback"
        for instr in filter(is_callback, module.instructions()):
            assert instr.parent is not None
            instr.backend_config = f"{{index = {len(self.functions)} : ui64}}"
            self.functions.append(partial(self._stop, reached_error(instr)))
            op = ops.CustomCall(target, api_version=Verbatim("API_VERSION_TYPED_FFI"))
            # XLA never speculates a side effect. Its partitioner refuses one that has no sharding.
            has_side_effect = instr.op.has_side_effect or module.num_partitions == 1
            instr.parent.update(instr, op=op.replace(custom_call_has_side_effect=has_side_effect))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """XLA's own error for a callback that raised is a traceback, so ours takes its place."""
        self._reached.clear()
        try:
            yield
        except HloError:
            if self._reached:
                raise self._reached[0] from None
            raise

    def _stop(self, error: HloError, *operands: object) -> NoReturn:
        self._reached.append(error)
        raise RuntimeError(error.message)
