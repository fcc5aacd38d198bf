"""Values for the constants that XLA's text dumps elide as `{...}`.

A step can be guilty only if its constants come from its own proto, or by name from the last step that was right. With
values from `module.mlir` or from folding, it is right or it is skipped.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hlo_tools.debug.reduction.isolate import isolate
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.interpreter.evaluator import evaluate_module
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.platforms.platform import elided_constants


def copy_by_name(module: Module, known: Module) -> None:
    """Copy from the same step's proto, or from the step before: a pass that changes a constant makes a new one."""
    literals = {x.name: x.op.literal for x in known.instructions() if isinstance(x.op, ops.Constant)}
    for instr in elided_constants(module):
        if (literal := literals.get(instr.name)) and literal.shape is instr.op.literal.shape:
            _fill(instr, literal)


def guess_by_order(module: Module, source: Module) -> None:
    """Copy values from the source StableHLO, whose constants have other names but are used in the same order.

    A guess may be wrong, so it can show that a step is right but never that it is wrong.
    """
    spare = [x.op.literal for x in _constants_in_use(source) if x.op.literal.is_known]
    for instr in _constants_in_use(module):
        wanted = instr.op.literal
        if fitting := [x for x in spare if _form(x) == _form(wanted) and wanted.data in (None, x.data)]:
            spare.remove(fitting[0])
            _fill(instr, Literal(wanted.shape, fitting[0].data))


def guess_by_folding(module: Module, earlier: Module) -> None:
    """A new constant is most likely the folded value of an instruction that has gone since the earlier step."""
    present = {instr.name for instr in module.instructions()}
    gone = [x for x in reversed(_foldable(earlier)) if x.name not in present]  # users before their operands
    for instr in elided_constants(module):
        fitting = [x for x in gone if x.shape.without_layout() is instr.op.literal.shape]
        if (best := max(fitting, key=lambda x: x.metadata == instr.metadata, default=None)) is not None:
            gone.remove(best)
            with contextlib.suppress(HloError):
                _fill(instr, Literal.from_array(*evaluate_module(isolate(earlier, best, -1), [])))


def require_known(module: Module) -> None:
    if unknown := elided_constants(module):
        raise UnsupportedError(f"the values of the elided constant %{unknown[0].name} are unknown")


def _fill(instr: Instruction, literal: Literal) -> None:
    assert instr.parent is not None
    instr.parent.update(instr, op=ops.Constant(literal))


def _form(literal: Literal) -> list[object]:
    """XLA folds a reshape of a constant as it imports it."""
    return [(leaf.type, leaf.size) for leaf in literal.shape.arrays()]


def _constants_in_use(module: Module) -> list[Instruction[ops.Constant]]:
    def inputs(instr: Instruction) -> Iterator[Instruction]:
        yield from instr.operands
        yield from (callee.root for callee in instr.op.callees)

    order = post_order([module.entry.root, *module.instructions()], inputs)
    return [x for x in order if isinstance(x.op, ops.Constant) and isinstance(x.shape, ArrayShape)]


def _foldable(module: Module) -> list[Instruction]:
    found: dict[Instruction, None] = {}
    for computation in module.computations():
        for instr in computation.post_order():
            if not isinstance(instr.op, ops.Parameter) and all(x in found for x in instr.operands):
                found[instr] = None
    return [instr for instr in found if isinstance(instr.shape, ArrayShape)]
