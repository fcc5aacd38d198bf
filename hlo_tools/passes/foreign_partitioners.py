"""The custom calls whose owner wants a say as they are partitioned. JAX's have a Python function behind them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation, Instruction
    from hlo_tools.sharding.sharding import Sharding


class PerDevice(NamedTuple):
    """What each device computes in the place of a call, and the shardings in which that takes and gives its values."""

    computation: Computation
    operands: Sequence[Sharding]
    result: Sharding


# Each gets the call, the shardings of its operands and that of its result. None means that the call only looks,
# and gives its operand. They apply only under `Options.in_jax`, since such a call names an object of the process.
FOREIGN_PARTITIONERS: dict[str, Callable[[Instruction, Sequence[Sharding], Sharding], PerDevice | None]] = {}
