"""Local rewrites: tables of named rules, and the worklist that applies them until none fires."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeVar

from hlo_tools.errors import InternalError, PluginError
from hlo_tools.ir.builder import Builder, DraftBuilder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import Shape
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import Permit, Replacement, computation_pass

# Gives the instruction's replacement, built with the builder, or None where it does not apply.
RuleFunction = Callable[[Instruction, Builder], Instruction | None]

_Function = TypeVar("_Function", bound=RuleFunction)
_REWRITES_PER_INSTRUCTION = 200  # far more than any terminating set of rules needs


class Licence(enum.Enum):
    """What a rule must assume to be right for floats. Fast math grants them all."""

    FINITE = "no value is NaN or infinite, and the sign of a zero does not matter"
    REROUND = "intermediate results may be rounded, and may overflow, at other places"


class Rule(NamedTuple):
    function: RuleFunction
    op_classes: tuple[type[Op], ...]
    floats_need: Licence | None
    plugin: str | None = None  # where it comes from, if it is not ours
    static_only: bool = False  # it reasons from sizes, and a bound is no size

    @property
    def name(self) -> str:
        return self.function.__name__


class Rules:
    """The rules of one pass: those of its `parts`, then its own, tried in the order of their declaration.

    Optional rewrites leave alone an instruction that has control edges, or whose sharding would be lost. Those that
    are `forced` remove a feature which later passes do not know, so they always happen.
    """

    have_foreign = False  # whether a plug-in has added to any table

    def __init__(self, *parts: Rules, forced: bool = False) -> None:
        self.forced = forced
        self.rules: list[Rule] = [rule for part in parts for rule in part.rules]
        self._by_class: dict[type[Op], list[Rule]] = {}

    def rule(
        self, *op_classes: type[Op], floats_need: Licence | None = None, static_only: bool = False
    ) -> Callable[[_Function], _Function]:
        """Declare a rule for instructions of these ops. It must be exact, unless it names a licence.

        With `static_only` it never sees an instruction whose result or operands have a dynamic size.
        """

        def declare(function: _Function) -> _Function:
            self.add(Rule(function, op_classes, floats_need, static_only=static_only))
            return function

        return declare

    def add(self, rule: Rule) -> None:
        Rules.have_foreign |= bool(rule.plugin)
        self.rules.append(rule)
        self._by_class.clear()

    def apply(self, computation: Computation, permit: Permit, *, fast_math: bool = False) -> None:
        """Visit operands before their users, and what a rule builds before anything that uses it."""
        if not any(map(self._rules_for, computation.op_classes())):
            return
        stack = computation.post_order()[::-1]
        waiting, by_class = set(stack), self._by_class
        budget, recent = _REWRITES_PER_INSTRUCTION * len(stack), deque[str](maxlen=12)
        b = DraftBuilder(computation)
        while stack:
            instr = b.origin = stack.pop()
            waiting.discard(instr)
            if instr.parent is None or by_class.get(type(instr.op)) == []:
                continue
            if (found := self._first_match(instr, b, fast_math)) is None:
                continue
            name, new = found
            replacement, version = Replacement(new), computation.version
            if not permit(name, instr, replacement):
                continue
            affected = [x for x in reversed(_commit(computation, instr, new)) if x not in waiting]
            replacement.edits = computation.version - version
            waiting.update(affected)
            stack += affected
            recent.append(name)
            if (budget := budget - 1) < 0:
                raise self._endless(set(recent))

    def _endless(self, names: set[str]) -> InternalError:
        message = f"these rules find no fixed point: {', '.join(sorted(names))}"
        for rule in self.rules:
            if rule.plugin and rule.name in names:
                return PluginError(f"the rule {rule.name} of the plug-in {rule.plugin} fires for ever; {message}")
        return InternalError(message)

    def _rules_for(self, op_class: type[Op]) -> list[Rule]:
        if (found := self._by_class.get(op_class)) is None:
            found = self._by_class[op_class] = [rule for rule in self.rules if issubclass(op_class, rule.op_classes)]
        return found

    def _first_match(self, instr: Instruction, b: Builder, fast_math: bool) -> tuple[str, Instruction] | None:
        is_licensed: bool | None = fast_math or None  # worked out for the first rule that asks
        for function, _, floats_need, _, static_only in self._rules_for(type(instr.op)):
            if floats_need:
                if is_licensed is None:
                    is_licensed = not involves_floats(instr)
                if not is_licensed:
                    continue
            if static_only and not has_static_shapes(instr):
                continue
            if (new := function(instr, b)) is not None and self._may_replace(instr, new):
                return function.__name__, new
        return None

    def _may_replace(self, old: Instruction, new: Instruction) -> bool:
        # The shapes differ where a rule cannot know better, as for a marker that changes its operand's shape.
        if new is old or new.shape.without_layout() is not old.shape.without_layout():
            return False
        keeps_sharding = new.parent is None or old.sharding in (None, new.sharding)
        return self.forced or (keeps_sharding and not old.has_control_edges)


RULE_PASSES: dict[str, Rules] = {}  # the table of each pass that `rule_pass` has registered


def rule_pass(name: str, help: str, *, forced: bool = False, required: bool = False) -> Rules:
    """Register a pass that does nothing but apply the table which this gives to each computation."""
    rules = Rules(forced=forced)

    def apply(computation: Computation, *, permit: Permit) -> None:
        rules.apply(computation, permit)

    apply.__doc__ = help
    RULE_PASSES[name] = rules
    computation_pass(name, required=required)(apply)
    return rules


def involves_floats(instr: Instruction) -> bool:
    return _has_floats(instr.shape) or bool(instr.operands and _has_floats(instr.operands[0].shape))


@cache
def _has_floats(shape: Shape) -> bool:
    return any(array.type.is_inexact for array in shape.arrays())


def _commit(computation: Computation, old: Instruction, new: Instruction) -> list[Instruction]:
    """Replace `old`, and give the instructions at which a rule may now fire, in the order in which to visit them."""
    drafts = []
    if new.parent is None:
        drafts = computation.adopt(new, old)
        new.shape, new.sharding, new.frontend_attributes = old.shape, old.sharding, old.frontend_attributes
        if type(new.op) is type(old.op):
            new.name, new.backend_config, new.extras = old.name, old.backend_config, old.extras
    users = list(old.users)
    computation.replace(old, new)
    # Some rules wait until an instruction is the only user of its operand.
    sole_users = [user for x in old.operands if len(x.users) == 1 for user in x.users]
    return list(dict.fromkeys([*drafts, *sole_users, *users]))
