"""The memory that XLA has assigned to a compiled module."""

from typing import NamedTuple


class MemoryStats(NamedTuple):
    """XLA's own figures for one device."""

    argument_bytes: int
    result_bytes: int
    alias_bytes: int  # the results that overwrite arguments
    temp_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.result_bytes - self.alias_bytes + self.temp_bytes
