"""LAPACK's unblocked algorithms for small matrices, with one matrix of the batch in each lane.

The loops are rolled, so the code is as short for any size. Lanes branch by selects, and none affects another.
"""

from hlo_tools.backend.cpu.linalg.kernel import LinalgSchedule, choose_linalg, emit_linalg

__all__ = ["LinalgSchedule", "choose_linalg", "emit_linalg"]
