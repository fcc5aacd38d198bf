"""Passes and simplifier rules from plug-ins. Each is checked as it returns, so that an error names the right pass."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.plugins.blame import blaming, fault
from hlo_tools.plugins.loading import commit, registrant

if TYPE_CHECKING:
    from hlo_tools.building.builder import Builder
    from hlo_tools.ir import builder
    from hlo_tools.ir.graph import Instruction
    from hlo_tools.ir.module import Module

_Pass = TypeVar("_Pass", bound=Callable[..., object])
_Rule = TypeVar("_Rule", bound="Callable[[Instruction, Builder], Instruction | None]")


def register_pass(
    name: str,
    *,
    platforms: Iterable[str] = (),
    before: str | None = None,
    after: str | None = None,
    value_preserving: bool = False,
) -> Callable[[_Pass], _Pass]:
    """Register a function that edits a module in place. Its keyword arguments are options, and its docstring is help.

    It joins the pipeline of each of `platforms`: `before` or `after` the step of that name, or else at the start.
    `value_preserving` promises that it keeps any module's signature and results.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise HloError(f"{name!r} cannot name a pass", hint='write @register_pass("my-pass")')
    targets = [platforms] if isinstance(platforms, str) else list(platforms)
    if (before and after) or ((before or after) and not targets):
        raise HloError(f"the pass {name} may have one of `before` and `after`, and only together with `platforms`")
    plugin = registrant()

    def declare(function: _Pass) -> _Pass:
        from hlo_tools.passes import registry

        entry = registry.Pass(name, _checked_pass(name, function, plugin), False, value_preserving, False, plugin)

        def register() -> None:
            from hlo_tools.platforms.insertions import Insertion, insert

            registry.register(entry)
            insert(entry, [Insertion(target, before, after) for target in targets])

        commit(register)
        return function

    return declare


def _checked_pass(name: str, function: Callable[..., object], plugin: str) -> Callable[..., None]:
    from hlo_tools.ir.module import Module
    from hlo_tools.ir.verifier import verify_edits

    what = f"the pass {name}"

    def run(module: Module, **settings: Any) -> None:
        with blaming(what, plugin):
            returned = function(module, **settings)
        if isinstance(returned, Module) and returned is not module:
            raise fault(what, plugin, "returned a new module, but a pass must edit the one that it is given")
        try:
            verify_edits(module)
        except HloError as error:
            raise fault(what, plugin, f"broke the module: {error.message}") from error

    run.__doc__, run.__kwdefaults__ = function.__doc__ or f"From the plug-in {plugin}.", _options_of(function)
    return run


def _options_of(function: Callable[..., object]) -> dict[str, Any]:
    """The parameters whose default is of a type that a command line can give."""
    import inspect

    others = list(inspect.signature(function).parameters.values())[1:]
    return {x.name: x.default for x in others if type(x.default) in (bool, int, float, str)}


def register_rule(*opcodes: str, fast_math: bool = False) -> Callable[[_Rule], _Rule]:
    """Add a rule to `algsimp`. It gets an instruction with one of the opcodes, and gives a replacement or None.

    It must be exact. With `fast_math` it need not be, and fires on floats only under --xla_cpu_enable_fast_math.
    """
    from hlo_tools.ir import ops  # noqa: F401  (it fills the table)
    from hlo_tools.ir.op import OPCODES

    if not opcodes or not all(isinstance(opcode, str) for opcode in opcodes):
        raise HloError("a rule needs the opcodes that it is for", hint='write @register_rule("add")')
    for opcode in opcodes:
        if opcode not in OPCODES:
            raise HloError(f"unknown opcode {opcode!r}", hint=nearest_hint(opcode, OPCODES))
    plugin = registrant()

    def declare(function: _Rule) -> _Rule:
        from hlo_tools.passes.rewriting import Licence, Rule
        from hlo_tools.passes.simplify.algebraic.simplifier import RULES

        classes = tuple(OPCODES[opcode] for opcode in opcodes)
        rule = Rule(_checked_rule(function, plugin), classes, Licence.REROUND if fast_math else None, plugin)
        commit(lambda: RULES.add(rule))
        return function

    return declare


def _checked_rule(function: _Rule, plugin: str) -> Callable[[Instruction, builder.Builder], Instruction | None]:
    from hlo_tools.building.builder import front_for

    name = getattr(function, "__name__", "rule")

    @functools.wraps(function)
    def run(instr: Instruction, b: builder.Builder) -> Instruction | None:
        version = b.computation.version
        with blaming(f"the rule {name}", plugin):
            new = function(instr, front_for(b))
        if b.computation.version != version:
            raise fault(f"the rule {name}", plugin, "edited the computation, but a rule must return its replacement")
        if new is not None and new is not instr and (flaw := _flaw(instr, new)):
            raise fault(f"the rule {name}", plugin, f"replaces %{instr.name} with {flaw}")
        return new

    run.__name__ = name
    return run


def _flaw(old: Instruction, new: object) -> str | None:
    """Why `new` cannot stand for `old`, if it cannot."""
    from hlo_tools.ir.graph import Instruction, post_order

    if not isinstance(new, Instruction):
        return f"a {type(new).__name__}, which is not an instruction"
    if new.shape.without_layout() is not old.shape.without_layout():
        return f"{new.shape.without_layout()}, but its shape is {old.shape.without_layout()}"
    near = {*old.operands, *(x for operand in old.operands for x in operand.operands)}  # known to come before it
    used = post_order([new], lambda x: () if x in near else x.operands)
    if old in used:
        return "something that uses it"
    if any(x.parent not in (None, old.parent) for x in used):
        return "an instruction of another computation"
    return None
