"""Thin dots: those that use each value of their larger operand so few times that memory limits them.

They are reductions, not GEMMs. A thread group computes all the few rows together, so it reads the large operand once.
"""

from __future__ import annotations

from hlo_tools.analysis.accesses import element_cost
from hlo_tools.analysis.contractions import gemm_sizes
from hlo_tools.ir.graph import Instruction, post_order

_PRODUCTS_PER_BYTE = 2  # of the larger operand; with more, arithmetic limits a loop nest
_THIN = 8
_BUSY_ROWS = 512  # of the larger operand; a nest does not split its sums, so fewer would leave most cores idle
_SHORT_SUM = 2048
_CHEAP = 4  # operations for an element of an operand, which the nest computes again for each row of the other


def is_thin(dot: Instruction) -> bool:
    m, n, k = gemm_sizes(dot)
    thin, itemsize = min(m, n), dot.operands[m < n].array.type.itemsize
    repeated = dot.operands if k < thin else [dot.operands[m >= n]]
    if sum(map(element_cost, post_order(repeated, lambda x: x.operands))) > _CHEAP:
        return False
    most = min(_THIN, itemsize * _PRODUCTS_PER_BYTE)
    return min(thin, k) <= most and (dot.array.size >= _BUSY_ROWS * thin or k <= _SHORT_SUM)
