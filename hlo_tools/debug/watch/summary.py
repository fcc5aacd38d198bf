"""What is known of a program when it has ended."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlo_tools.debug.watch.findings import Finding


class Function(NamedTuple):
    name: str
    source: str | None  # file:line of its definition
    is_builtin: bool  # JAX's own, which the program ran eagerly

    @property
    def is_eager_control_flow(self) -> bool:
        return self.is_builtin and self.name in ("scan", "while", "cond")


class Leaf(NamedTuple):
    path: str  # within its argument, such as ['dense']['bias']
    shape: str
    dtype: str
    is_weak: bool
    placement: str


class Argument(NamedTuple):
    name: str
    structure: str  # its tree, or for a static one what tells its values apart
    leaves: list[Leaf]
    static_value: str | None = None
    compares_by_identity: bool = False


class Variant(NamedTuple):
    """What one compilation depended on."""

    arguments: list[Argument]
    function_object: int | None  # a serial number
    options: str  # of `jit`
    settings: str  # of JAX
    is_transformed: bool
    caller: str | None = None  # file:line, for eager control flow

    @staticmethod
    def from_json(data: list[Any]) -> Variant:
        arguments = [Argument(name, tree, [Leaf(*x) for x in leaves], *rest) for name, tree, leaves, *rest in data[0]]
        return Variant(arguments, *data[1:])


@dataclass
class Totals:
    calls: int = 0
    run_seconds: float = 0
    compared: int = 0  # calls
    passed_on: int = 0  # calls that returned NaNs, and made none of them
    untraced: int = 0  # calls that returned NaNs of unknown origin
    compilations: int = 0
    compile_seconds: float = 0

    def __add__(self, other: Totals) -> Totals:
        return Totals(*(x + y for x, y in zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))

    @property
    def seconds(self) -> float:
        return self.run_seconds + self.compile_seconds


@dataclass
class Summary:
    processes: int = 0  # that imported JAX
    functions: dict[Function, Totals] = field(default_factory=dict)
    variants: dict[Function, list[Variant]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
