"""All that a launch plan asks of a device. `gpu.py` answers with a GPU, and `simulator/` with the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from hlo_tools.errors import InternalError
from hlo_tools.runtime.memory import Memory

if TYPE_CHECKING:
    from hlo_tools.backend.gpu.kernel import Launch
    from hlo_tools.ir.types import Array


class KernelFault(InternalError):
    """A kernel or a launch plan did what a GPU does not allow."""


class Entry(Protocol):
    """A loaded kernel function, with its grid. Its code stays loaded for as long as it is referenced."""

    def launch(self, addresses: Sequence[int]) -> None:
        """Start it, with one device address for each parameter."""


class Driver(Memory, Protocol):
    def load(self, launches: Mapping[str, Launch]) -> dict[str, Entry]:
        """Compile kernel functions. Their names must be valid in PTX."""


def host_address(array: Array) -> int:
    assert array.flags.c_contiguous, "a driver copies plain bytes"
    return array.ctypes.data
