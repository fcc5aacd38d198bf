"""Which dots use AMX, and in which blocks."""

from __future__ import annotations

from dataclasses import dataclass

from hlo_tools.analysis.contractions import gemm_sizes, narrow_type
from hlo_tools.analysis.dimensions import dot_dimensions
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.backend.cpu.amx.microkernel import PANEL, ROW_BYTES
from hlo_tools.backend.cpu.tasks import TASKS_PER_CORE
from hlo_tools.backend.schedules import Schedule
from hlo_tools.backend.target import Target
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div, round_up
from hlo_tools.ir.types import BF16, F32, ElementType

_LEAST_BF16_ROWS, _LEAST_INTEGER_ROWS = 16, 5  # of either operand; fewer do not repay packing the other
_LEAST_K = 64
_MOST_K_PER_COLUMN = 64  # a longer sum has few results, and needs split-K
_LEAST_PRODUCTS = 1 << 20
_BLOCKS = (256, 128, 64, 32)  # MC and NC
_K_STEPS = 16  # so that a panel of the lhs stays in the L1 cache
_PACKED_PANELS = 8


@dataclass(frozen=True)
class AmxSchedule(Schedule):
    """No field changes a bit of the result.

    It is for a dot of bf16 or of 8-bit integers, on Intel's matrix unit. That flushes subnormals, so a tile of 32 by 32
    whose exponents could give one is multiplied with FMAs.
    """

    kind = "amx"
    ordering = ()

    m_block: int  # a task's part of the result
    n_block: int
    k_steps: int  # in a cache block; each takes 64 bytes of a row
    # Whether a first phase packs the whole operand. Otherwise each task packs its own part, into scratch memory.
    shares_lhs: bool
    shares_rhs: bool
    packed_panels: int  # the most panels of 32 that one task of the first phase packs


def operand_types(dot: Instruction, target: Target) -> tuple[ElementType, ElementType] | None:
    """Those in which the target's matrix unit can multiply this dot, if any."""
    (x, y), sums = map(narrow_type, dot.operands), accumulator_type(dot.array.type)
    if x is None or y is None:
        return None
    is_bf16 = x is y is BF16 and sums is F32 and "amx-bf16" in target.features
    is_int8 = x.bits == y.bits == 8 and sums.is_integer and sums.bits == 32 and "amx-int8" in target.features
    return (x, y) if (is_bf16 or is_int8) and target.vector_bits == 8 * ROW_BYTES else None


def choose_amx(dot: Instruction, target: Target) -> AmxSchedule | None:
    if (types := operand_types(dot, target)) is None:
        return None
    m, n, k = gemm_sizes(dot)
    least_rows = _LEAST_BF16_ROWS if types[0] is BF16 else _LEAST_INTEGER_ROWS
    if min(m, n) < least_rows or k < _LEAST_K or dot.array.size * k < _LEAST_PRODUCTS:
        return None
    batch, wanted = dot.array.size // (m * n), TASKS_PER_CORE * target.cores
    if k > _MOST_K_PER_COLUMN * batch * max(m, n):
        return None
    limit = next((x for x in _BLOCKS if batch * ceil_div(m, x) * ceil_div(n, x) >= wanted), _BLOCKS[-1])
    steps = ceil_div(k * types[0].itemsize, ROW_BYTES)
    blocks = [
        size if size <= _BLOCKS[0] and size < other else _even_block(size, limit) for size, other in ((m, n), (n, m))
    ]
    # Where one block spans an operand, no two tasks read the same part of the other, which need never leave the cache.
    fitting = target.l2_bytes // 2 // (steps * ROW_BYTES) // PANEL * PANEL
    is_shared = blocks[1] < n or not fitting, blocks[0] < m or not fitting
    for side, size in enumerate((m, n)):
        if not is_shared[side] and blocks[side] < size:
            has_long_rows = dot.operands[side].array.rank - 1 in dot_dimensions(dot, side).summed
            is_streamed = has_long_rows and steps >= _K_STEPS and blocks[1 - side] <= 2 * PANEL
            blocks[side] = _even_block(size, PANEL if is_streamed else min(blocks[side], fitting))
    k_steps = ceil_div(steps, ceil_div(steps, _K_STEPS))
    return AmxSchedule(blocks[0], blocks[1], k_steps, *is_shared, _PACKED_PANELS)


def _even_block(size: int, limit: int) -> int:
    return min(size, round_up(ceil_div(size, ceil_div(size, limit)), PANEL))
