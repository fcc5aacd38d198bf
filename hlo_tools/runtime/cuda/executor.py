"""What the real GPU and the simulator share, and loading a program onto a simulator."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Protocol, TypeVar

from hlo_tools.errors import HloError, InternalError
from hlo_tools.ir.types import Array
from hlo_tools.runtime.host_driven import HostDrivenExecutor, Launcher
from hlo_tools.runtime.memory import Memory
from hlo_tools.runtime.program import Code, Program

_Code = TypeVar("_Code", contravariant=True)


class KernelFault(InternalError):
    """A kernel, a launch or a copy did what a GPU does not allow."""


class LoadedKernel(Protocol):
    """Its code stays loaded for as long as it is referenced."""

    arity: int

    def launch(self, addresses: Sequence[int]) -> None:
        """Start it on `arity` device addresses."""


class CudaDriver(Memory, Protocol[_Code]):
    def load(self, code: _Code) -> dict[str, LoadedKernel]: ...


def load_on(driver: CudaDriver[Code], program: Program[Code]) -> HostDrivenExecutor:
    return HostDrivenExecutor(program, driver, {name: _launcher(x) for name, x in driver.load(program.code).items()})


def _launcher(kernel: LoadedKernel) -> Launcher:
    return lambda table, slot: kernel.launch(table[slot : slot + kernel.arity])


def host_address(array: Array) -> int:
    assert array.flags.c_contiguous, "a driver copies plain bytes"
    return array.ctypes.data


def environment_says(variable: str, default: str, other: str) -> bool:
    """Whether the variable has the `other` of its two values."""
    if (value := os.environ.get(variable) or default) not in (default, other):
        raise HloError(f"{variable} is {value!r}", hint=f"it can be {default} or {other}")
    return value == other
