"""Calling the Python functions that JAX has put behind a module's callbacks, with the arguments that jaxlib gives."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from jaxlib import _jax

from hlo_tools.errors import HloError
from hlo_tools.ir.types import Array


class CallbackError(HloError):
    """A callback has raised an exception, which is the cause of this one."""


class JaxCallbacks:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._functions = functions

    def call(self, index: int, operands: Sequence[Array | None]) -> Sequence[object]:
        return self._call(index, [None if x is None else _read_only(x) for x in operands])

    def call_on_buffers(self, index: int, operands: Sequence[Array], results: Sequence[Array]) -> None:
        buffers = [_Buffer(x, writeable=False) for x in operands] + [_Buffer(x, writeable=True) for x in results]
        self._call(index, [_ExecutionContext(), *buffers])

    def _call(self, index: int, arguments: Sequence[object]) -> Sequence[object]:
        if index >= len(self._functions):
            raise HloError(f"the program calls Python callback {index}, but JAX has given {len(self._functions)}")
        with reporting("callback"):
            return tuple(self._functions[index](*arguments))


@contextmanager
def reporting(what: str) -> Iterator[None]:
    """The message has the traceback, since PJRT carries nothing else."""
    try:
        yield
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        raise CallbackError(f"error calling {what}: {text}") from error


class _ExecutionContext:
    """What `jax.experimental.buffer_callback` documents under that name. jaxlib's own has no constructor."""

    stage = _jax.ffi.ExecutionStage.EXECUTE

    @property
    def stream(self) -> NoReturn:
        raise _jax.JaxRuntimeError("XLA FFI GPU context is not available: callbacks run on the host")


class _Buffer:
    """Likewise. As in jaxlib, `writeable` binds only DLPack."""

    def __init__(self, array: Array, writeable: bool) -> None:
        self.shape, self.ndim, self.dtype, self.writeable = array.shape, array.ndim, array.dtype, writeable
        self._array = array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> object:
        can_say_so = (keywords.get("max_version") or (0,))[0] >= 1
        return (_read_only(self._array) if can_say_so and not self.writeable else self._array).__dlpack__(**keywords)

    def __dlpack_device__(self) -> object:
        return self._array.__dlpack_device__()


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
