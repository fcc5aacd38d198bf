"""The table of rules, keyed by op class, and what a rule may ask of the run that it is part of."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.mixed_precision import explicit_computation, is_mixed
from hlo_tools.ir.op import Op
from hlo_tools.ir.ops import Parameter
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.types import Array, Kind
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds

Value = Any  # an array, a tuple of values, or None for a token. No rule writes to an operand.


class Run(Protocol):
    """One execution of a module on one device."""

    device: Device
    feeds: Feeds
    random_state: int

    def call(self, computation: Computation, *args: Value) -> Value:
        """The value of a computation."""

    def apply(self, computation: Computation, *arrays: Array) -> list[Array]:
        """The results of a computation on scalars, at each position of arrays that broadcast together."""


PreparedRule = Callable[..., Value]  # takes the run, then the operands' values
Prepare = Callable[[Instruction], PreparedRule]
_Table = dict[type[Op], list[tuple[Kind, Prepare]]]
_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: _Table = {}

# Importing a file registers its rules. Constant folding needs few of them, so they are imported in turn, as needed.
_FILES = (
    *("elementwise", "conversions", "movement", "functions", "dynamic", "indexed", "reductions"),
    *("contractions", "sorting", "random", "control", "calls", "collectives", "normalisation", "fma"),
)


def prepares(*classes: type[Op], kinds: Kind = Kind.ANY) -> Callable[[_Rule], _Rule]:
    """Register `prepare(instr) -> step`, which is called at compile time and may refuse the instruction.

    `kinds` are the element types of the first operand that the rule is for.
    """

    def register(prepare: _Rule) -> _Rule:
        for cls in classes:
            RULES.setdefault(cls, []).append((kinds, prepare))
        return prepare

    return register


def executes(*classes: type[Op]) -> Callable[[_Rule], _Rule]:
    """Register `rule(instr, run, *operands)`, for ops that need their result's shape, a callee or the run's state."""

    def register(rule: _Rule) -> _Rule:
        prepares(*classes)(lambda instr: lambda run, *operands: rule(instr, run, *operands))
        return rule

    return register


def evaluates(*classes: type[Op], kinds: Kind = Kind.ANY) -> Callable[[_Rule], _Rule]:
    """Register `rule(op, *operands)`."""

    def register(rule: _Rule) -> _Rule:
        prepares(*classes, kinds=kinds)(lambda instr: lambda run, *operands: rule(instr.op, *operands))
        return rule

    return register


def step_for(instr: Instruction) -> PreparedRule:
    if is_mixed(instr):
        return _prepare_mixed(instr)
    first = instr.operands[0].shape if instr.operands else None
    for rules in _growing_rules():
        for kinds, prepare in rules.get(type(instr.op), ()):
            if not isinstance(first, ArrayShape) or first.type.kind in kinds:
                return prepare(instr)
    raise UnsupportedError(f"it has no meaning for {first}" if type(instr.op) in RULES else "it cannot be interpreted")


def _prepare_mixed(instr: Instruction) -> PreparedRule:
    """An instruction of implicit mixed precision runs as one step, so a watcher sees only the module's own values."""
    explicit = explicit_computation(instr)
    steps = [(x, step_for(x)) for x in explicit.post_order() if not isinstance(x.op, Parameter)]

    def run_steps(run: Run, *operands: Value) -> Value:
        values = dict(zip(explicit.parameters, operands, strict=True))
        for part, step in steps:
            values[part] = _as_arrays(step(run, *(values[x] for x in part.operands)))
        return values[explicit.root]

    return run_steps


def _as_arrays(value: Value) -> Value:
    """A rule may give NumPy's scalars, but takes only arrays."""
    if isinstance(value, tuple):
        return tuple(map(_as_arrays, value))
    return None if value is None else np.asarray(value)


def _growing_rules() -> Iterator[_Table]:
    """The table as it is, and again after importing each file."""
    yield RULES
    for name in _FILES:
        importlib.import_module(f"hlo_tools.interpreter.{name}")
        yield RULES


def all_rules() -> _Table:
    return list(_growing_rules())[-1]


def flatten(value: Value) -> list[Array]:
    """The array leaves, depth first."""
    if isinstance(value, tuple):
        return [leaf for part in value for leaf in flatten(part)]
    return [] if value is None else [value]


def unflatten(shape: Shape, leaves: Iterator[Array]) -> Value:
    if isinstance(shape, TupleShape):
        return tuple(unflatten(element, leaves) for element in shape.elements)
    return next(leaves) if isinstance(shape, ArrayShape) else None


def one_or_tuple(values: Sequence[Value]) -> Value:
    return values[0] if len(values) == 1 else tuple(values)
