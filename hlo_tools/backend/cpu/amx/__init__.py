"""Dots of bf16 or 8-bit integers on Intel's matrix unit, AMX.

The unit is so quick that packing would dominate, so each operand is packed only once (`packing`): in a first
phase, if several tasks read the same part (`kernel`). AMX flushes subnormals to zero, so a tile in which one could
arise is multiplied with FMAs instead (`microkernel`).
"""

from hlo_tools.backend.cpu.amx.kernel import emit_amx
from hlo_tools.backend.cpu.amx.schedule import AmxSchedule, choose_amx

__all__ = ["AmxSchedule", "choose_amx", "emit_amx"]
