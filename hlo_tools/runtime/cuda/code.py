"""The code of a program for a GPU: PTX, or the simulator's object code, with the dimensions of each launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

MAX_STATIC_SHARED_BYTES = 49152  # PTX can declare no more; a kernel that needs more gets all of it at its launch


class LaunchConfig(NamedTuple):
    blocks: int
    threads: int  # of a block
    shared_bytes: int  # of a block
    arity: int  # the number of buffer addresses that the kernel takes
    takes_table: bool  # in PTX they are too many for parameters, so the kernel takes the address of an array of them

    @property
    def dynamic_shared_bytes(self) -> int:
        return self.shared_bytes if self.shared_bytes > MAX_STATIC_SHARED_BYTES else 0


class PtxCode(NamedTuple):
    arch: str  # such as sm_80
    text: str
    launches: Mapping[str, LaunchConfig]  # by the kernel's name in the text


class SimulatedKernel(NamedTuple):
    symbol: str
    launch: LaunchConfig
    stack_bytes: int  # of a thread
    accesses: Sequence[str]  # a description of each load and store, for the message of a fault
    is_counted: bool  # whether it records its accesses, so that its traffic can be counted
    fusions: Sequence[str]  # the names of those that it computes


class SimulatorCode(NamedTuple):
    """Object code for the host."""

    memory_bytes: int  # of the simulated device
    kernels: Mapping[str, SimulatedKernel]
    objects: Sequence[bytes]  # they define the kernels' symbols
    runtime: bytes  # it defines the thread scheduler `run_blocks`, and the `routines`
    routines: Sequence[str]  # the functions that kernels call
