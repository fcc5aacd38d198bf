"""FFTs: Stockham passes on cache blocks, the four-step algorithm within a row, and Bluestein's for large primes.

The arithmetic is in routines that know no shape (`passes`, `moves`), so a kernel is only calls and constant tables.
`schedule` chooses, `plan` turns a schedule into `steps`, and `kernel` puts those into phases.
"""

from hlo_tools.backend.cpu.fft.kernel import emit_fft
from hlo_tools.backend.cpu.fft.schedule import FftSchedule, choose_fft

__all__ = ["FftSchedule", "choose_fft", "emit_fft"]
