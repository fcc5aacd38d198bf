"""The attention kernel: two dots and the work on the rows between them (see `analysis/attention.py`).

The keys and the values are packed as panels for the GEMM's microkernel. Then a block of queries at a time goes
through all three steps. A block holds whole rows of scores, so a softmax is computed as written, with no online
rescaling.

`schedule` lists the choices and makes them. `kernel` applies them, and multiplies by one of the two kinds of `gemms`.
"""

from hlo_tools.backend.cpu.attention.kernel import emit_attention
from hlo_tools.backend.cpu.attention.schedule import AttentionSchedule, choose_attention

__all__ = ["AttentionSchedule", "choose_attention", "emit_attention"]
