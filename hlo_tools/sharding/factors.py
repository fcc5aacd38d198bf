"""An instruction in einsum-like form: which dimensions of its operands and results are split together.

A dot of [i,k] and [k,j] has the factors i, j and k, of which k is reduced. A reshape of [8,4] to [2,16] has three
factors, [ij,k] to [i,jk]. Sharding propagation and the partitioner both read this; `analysis.factor_rules` has
the factors of each opcode. The term is Shardy's, whose op sharding rules say the same.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import NamedTuple


class Role(enum.Enum):
    """What it takes to divide the work along a factor.

    Shardy calls PARALLEL pass-through, REDUCED reduction, SHIFTED permutation, and WHOLE need-replication.
    """

    PARALLEL = "each device computes its part of the result from its parts of the operands"
    REDUCED = "each device computes a partial result, and those are combined"
    SHIFTED = "elements cross between shards, or depend on their position"
    INDEXED = "positions are known only at run time, so each device handles those that it holds"
    WHOLE = "the computation needs all of it"


class Factor(NamedTuple):
    size: int  # the dimensions of a SHIFTED or WHOLE factor may differ in size; this is that of the first
    role: Role


Dimensions = tuple[tuple[int, ...], ...]  # for each dimension of an array, the numbers of its factors, major first


class Factors(NamedTuple):
    """`operands` has an entry for each operand and `results` for each leaf. It is empty for all but arrays.

    A dimension with no factor cannot be split while the instruction runs.
    """

    factors: tuple[Factor, ...]
    operands: tuple[Dimensions, ...]
    results: tuple[Dimensions, ...]

    def kept_whole(self, numbers: Collection[int]) -> Factors:
        """With these factors made WHOLE."""
        changed = (x._replace(role=Role.WHOLE) if f in numbers else x for f, x in enumerate(self.factors))
        return self._replace(factors=tuple(changed))
