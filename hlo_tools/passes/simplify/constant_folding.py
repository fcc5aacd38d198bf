"""Evaluating, at compile time, what depends on constants alone. The interpreter does the arithmetic."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.passes.rewriting import rule_pass

RULES = rule_pass(
    "constant_folding", "Evaluate ops whose operands are constant, where that is cheap and adds no large constant."
)

_FREE_SIZE = 64  # a constant of this many elements may come from nothing; a larger one must replace as much data
_MAX_WORK = 1 << 22  # elements touched by one fold
_CALLEE_COST = 256  # a reducer may be interpreted element by element
_REMEMBERED_BYTES = 512

_FOLDED = (
    ops.BitcastConvert,
    ops.Convolution,
    ops.Dot,
    ops.Reduce,
    ops.ReduceWindow,
    ops.Scatter,
    ops.SelectAndScatter,
    ops.Sort,
    ops.TopK,
)


@RULES.rule(Op)
def fold_constant(instr: Instruction, b: Builder) -> Instruction | None:
    """op(constants) -> constant. A broadcast or an iota stays, since it is smaller than its value."""
    if not instr.operands or not all(map(_is_known, instr.operands)) or not _is_worth_folding(instr):
        return None
    term = _Term.of(instr)
    is_small = all(x.shape.nbytes <= _REMEMBERED_BYTES for x in (instr, *instr.operands))
    literals = _remembered(term) if is_small and not instr.op.callee_fields else _folded(term)
    if literals is None:
        return None
    return b.literal(*literals) if isinstance(instr.shape, ArrayShape) else b.tuple_of(map(b.literal, literals))


class _Term(NamedTuple):
    """An expression of constants, as a value that can be compared."""

    op: Op
    shape: Shape
    operands: tuple[_Term, ...]

    @staticmethod
    def of(instr: Instruction) -> _Term:
        return _Term(instr.op, instr.shape, tuple(map(_Term.of, instr.operands)))


def _folded(term: _Term) -> list[Literal] | None:
    try:
        value = _evaluate(term)
    except HloError:  # the interpreter lacks the op for this type; a platform may still have it
        return None
    return [Literal.from_array(np.asarray(part)) for part in ([value] if isinstance(term.shape, ArrayShape) else value)]


_remembered = lru_cache(4096)(_folded)  # programs fold the same few scalars over and over


def _is_known(x: Instruction) -> bool:
    op = x.operands[0].op if type(x.op) is ops.Broadcast else x.op
    return op.literal.stored_bytes is not None if type(op) is ops.Constant else type(op) is ops.Iota


def _is_worth_folding(instr: Instruction) -> bool:
    op = instr.op
    if not (op.traits & (Trait.ELEMENTWISE | Trait.MOVES_DATA) or isinstance(op, _FOLDED)):
        return False
    if isinstance(op, ops.Broadcast) or not all(map(_is_pure, op.callees)):
        return False
    if op.traits & Trait.ELEMENTWISE and type(instr.shape) is ArrayShape and not (instr.shape.rank or op.callee_fields):
        return True  # by far the commonest case
    results, operands = instr.shape.arrays(), [x.array for x in instr.operands]
    if any(array.dynamic for array in results + operands):
        return False
    stored = sum(x.array.size for x in instr.operands if isinstance(x.op, ops.Constant))
    largest = max(array.size for array in results + operands)
    return largest <= max(stored, _FREE_SIZE) and _work(instr, largest) <= _MAX_WORK


def _is_pure(callee: Computation) -> bool:
    """Whether it is plain arithmetic: no loop that may not end, and nothing that depends on where or when it runs."""
    return not callee.has_unknown_interface and all(
        x.op.literal.is_known
        if isinstance(x.op, ops.Constant)
        else isinstance(x.op, ops.Parameter | ops.Tuple) or (x.op.traits & Trait.ELEMENTWISE and not x.op.callees)
        for x in callee
    )


def _work(instr: Instruction, size: int) -> int:
    match instr.op:
        case ops.Dot(lhs_contracting_dims=contracting):
            return instr.array.size * math.prod(instr.operands[0].array.dims[d] for d in contracting)
        case ops.Convolution():
            return instr.array.size * instr.operands[1].array.size
        case ops.ReduceWindow(window=window) | ops.SelectAndScatter(window=window):
            size *= math.prod(dim.size for dim in window)
    return size * _CALLEE_COST if instr.op.callee_fields else size


def _evaluate(term: _Term) -> Any:
    from hlo_tools.interpreter.evaluator import evaluate_op  # most commands that run passes never need it

    if isinstance(term.op, ops.Constant):
        return term.op.literal.array()
    return evaluate_op(term.op, term.shape, [_evaluate(x) for x in term.operands])
