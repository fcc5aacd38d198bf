"""The table of library calls: for each custom-call target, the function that builds the same in plain HLO."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction

# Gives a value of the call's shape, with zeros for scratch memory. Raises UnsupportedError for a form it cannot take.
Expansion = Callable[[Instruction[ops.CustomCall], Builder], Instruction]

_Function = TypeVar("_Function", bound=Expansion)
_TABLE: dict[str, Expansion] = {}


def library_call(*targets: str) -> Callable[[_Function], _Function]:
    """Declare the expansion of these targets. Any file of this package may, and is found by itself.

    The function gets a copy of the call in a computation of its own, where each operand is a parameter or a constant.
    The caller adds the target and the place to its errors, and checks the shapes of what it builds.
    """

    def declare(function: _Function) -> _Function:
        for target in targets:
            assert target not in _TABLE, f"two expansions are declared for {target}"
            _TABLE[target] = function
        return function

    return declare


@cache
def expansions() -> dict[str, Expansion]:
    """The whole table. The first call imports the files that fill it."""
    package = importlib.import_module(__name__.rpartition(".")[0])
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(found.name)
    return _TABLE
