"""One call of a compiled function, and what can be wrong with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module
    from hlo_tools.ir.types import Array


@dataclass(frozen=True, eq=False)
class Call:
    """It can be run again: the module has no host callbacks, and no tokens among its parameters and results."""

    function: str
    number: int  # among the calls of the function, from 1
    module: Module  # verified, and as JAX lowered it: neither optimised nor partitioned
    arguments: Sequence[Array]  # global arrays, as they were before the call
    results: Sequence[Array]  # as the backend gave them
    backend: str  # JAX's name for it: "cpu", "cuda", "tpu", or that of our plugin


@dataclass(frozen=True)
class Finding:
    kind: Literal["nan", "mismatch"]
    function: str
    call: int
    text: str  # for the terminal, under a line that names the function and the call
    instruction: str | None = None
    source: str | None = None  # file:line
    pass_name: str | None = None
    reproducer: str | None = None  # the path of its module, which has its arguments and a script beside it
