"""Accumulating in place, where a loop adds an array that is zero but for a few windows.

The gradient of a loop that indexes an array does so in each iteration, which takes quadratic time as it is written.
Adding +0 changes no value but -0. So the zeros can be skipped where the accumulator is known to hold no -0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import islice
from typing import NamedTuple

from hlo_tools.analysis.reducers import is_sum
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import PRED, S64
from hlo_tools.passes.loops import state
from hlo_tools.passes.loops.callers import Claim, is_used_whole, new_tuple, parent_of, private_copy, set_root, visit
from hlo_tools.passes.loops.state import Loop
from hlo_tools.passes.patterns import has_static_shapes, uniform_value
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.shorthands import clamped_index, parts_of
from hlo_tools.passes.simplify.algebraic.facts import is_never_minus_zero

_MOST_TERMS = 8  # each window reads all the terms, so the code grows as their square
_SPARSITY = 4  # the array has at least so many times the elements of the windows


class _Window(NamedTuple):
    values: Instruction
    starts: list[Instruction]  # s64, and in range


@module_pass("while-loop-sparse-accumulation")
def accumulate_in_place(module: Module, *, permit: Permit, min_elements: int = 256) -> None:
    """Where a loop adds a `dynamic-update-slice`, `pad` or `scatter` of zeros to a sum, add to those elements alone."""

    def rewrite(loop: Loop, claim: Claim) -> None:
        if any(_sparse_sums(loop, min_elements)) and claim("accumulate_in_place"):
            # The claim may have copied the body. Users go first, so that no operand is replaced before it is read.
            for total, side in reversed(list(_sparse_sums(loop, min_elements))):
                if total.parent:
                    _hoist_windows(total.operands[side])
                    b, base, addend = Builder(total.parent, total), total.operands[1 - side], total.operands[side]
                    total.parent.replace(total, _accumulated(b, base, addend))

    visit(module, ops.While, permit, rewrite)


def _sparse_sums(loop: Loop, min_elements: int) -> Iterator[tuple[Instruction, int]]:
    """Each `add` of the body that can be done in place, with the position of its sparse operand."""
    sums = [
        (x, side)
        for x in loop.op.body.post_order()
        if type(x.op) is ops.Add and x.array.size >= min_elements and not x.array.type.is_complex and _may_change(x)
        for side in (1, 0)
        if _is_sparse(x.operands[side]) and not _terms(x.operands[1 - side])
    ]
    unsigned = _without_minus_zero(loop) if sums else set()
    return ((x, side) for x, side in sums if not x.array.type.is_float or x.operands[1 - side] in unsigned)


def _may_change(x: Instruction) -> bool:
    return has_static_shapes(x) and not x.has_control_edges and x.sharding is None


def _is_sparse(x: Instruction) -> bool:
    if isinstance(x.op, ops.Reshape):
        return len(x.users) == 1 and _may_change(x) and _is_sparse(x.operands[0])
    if isinstance(x.op, ops.Scatter):
        is_plain = len(x.users) == 1 and _may_change(x) and uniform_value(x.operands[0]) == 0 and is_sum(x.op.to_apply)
        return is_plain and _SPARSITY * x.operands[2].array.size <= x.array.size
    terms = _terms(x)
    return bool(terms) and _SPARSITY * sum(map(_window_size, terms)) <= x.array.size


def _terms(x: Instruction, most: int = _MOST_TERMS) -> list[Instruction]:
    """The windows on zeros that `x` is the sum of, if it is such a sum and serves nothing else."""
    if len(x.users) + (x is parent_of(x).root) != 1 or most < 1 or not _may_change(x):
        return []
    if conditional := _conditional_of(x):
        parts = [_branch_part(x, branch) for branch in conditional.op.callees]
        terms = [_terms(part, most) if part else [] for part in parts if not part or uniform_value(part) != 0]
        return [term for some in terms for term in some] if all(terms) and sum(map(len, terms)) <= most else []
    match x.op:
        case ops.Add():
            left = _terms(x.operands[0], most - 1)
            right = left and _terms(x.operands[1], most - len(left))
            return right and left + right
        case ops.Transpose():
            return [x] if [term.parent for term in _terms(x.operands[0], 1)] == [x.parent] else []
        case ops.DynamicUpdateSlice():
            return [x] if uniform_value(x.operands[0]) == 0 else []
        case ops.Pad():
            return [x] if uniform_value(x.operands[1]) == 0 and all(min(d) >= 0 for d in x.op.padding) else []
    return []


def _conditional_of(x: Instruction) -> Instruction[ops.Conditional] | None:
    """The conditional that gives `x` and nothing else that value, if its results may change."""
    source = x.operands[0] if isinstance(x.op, ops.GetTupleElement) else x
    if not isinstance(source.op, ops.Conditional) or not _may_change(source):
        return None
    if any(branch.has_unknown_interface or not _may_change(branch.root) for branch in source.op.callees):
        return None
    is_shared = source is not x and (is_used_whole(source) or sum(y.op == x.op for y in source.users) > 1)
    return None if is_shared else source


def _branch_part(x: Instruction, branch: Computation) -> Instruction | None:
    """What `x`, a result of a conditional, is in one branch."""
    if not isinstance(x.op, ops.GetTupleElement):
        return branch.root
    parts = branch.root.operands if isinstance(branch.root.op, ops.Tuple) else ()
    part = parts[x.op.index] if parts else None
    return part if part and (parts.count(part) == 1 or uniform_value(part) == 0) else None


def _hoist_windows(x: Instruction) -> None:
    """Make each conditional in a sparse sum give its windows, and put them on zeros outside it.

    A branch gives zeros for the windows of the others. That changes only the signs of zeros, which the sum loses.
    """
    if isinstance(x.op, ops.Add | ops.Reshape):
        for operand in dict.fromkeys(x.operands):
            _hoist_windows(operand)
    elif conditional := _conditional_of(x):
        computation = parent_of(x)
        computation.update(conditional, op=conditional.op.map_callees(private_copy))
        for branch in conditional.op.callees:
            if (part := _branch_part(x, branch)) and _terms(part):
                _hoist_windows(part)
        _return_windows(conditional, x)


def _return_windows(conditional: Instruction[ops.Conditional], x: Instruction) -> None:
    computation, shape = parent_of(x), x.array
    parts = [part for branch in conditional.op.callees if (part := _branch_part(x, branch)) and _terms(part)]
    windows = {term: _window(Builder(parent_of(part), term), term) for part in parts for term in _terms(part)}
    fields = [field for window in windows.values() for field in (window.values, *window.starts)]
    b = Builder(computation, x)
    old_value = b.emit(ops.Copy(), x)  # it holds the users while the conditional changes in place
    computation.replace_uses(x, old_value)
    for branch in conditional.op.callees:
        inner = Builder(branch, branch.root)
        root = inner.tuple_of([y if y.parent is branch else inner.zeros(y.array) for y in fields])
        if x is not conditional:
            root = new_tuple(root, [root if n == x.op.index else y for n, y in enumerate(branch.root.operands)])
        branch.root = root
    computation.update(conditional, shape=root.shape)
    if x is not conditional:
        computation.update(x, shape=root.shape.at((x.op.index,)))
    returned = iter(parts_of(b, x))
    placed = {
        term: b.emit(ops.DynamicUpdateSlice(), b.zeros(shape), *islice(returned, 1 + shape.rank)) for term in windows
    }

    def rebuilt(y: Instruction) -> Instruction:
        return placed[y] if y in placed else b.emit(ops.Add(), *map(rebuilt, y.operands))

    computation.replace(old_value, reduce(partial(b.emit, ops.Add()), map(rebuilt, parts)))
    for branch in conditional.op.callees:
        set_root(branch, branch.root)


def _window_size(term: Instruction) -> int:
    if isinstance(term.op, ops.Transpose):
        return _window_size(term.operands[0])
    if isinstance(term.op, ops.Pad):
        return math.prod(n - d.low - d.high for n, d in zip(term.array.dims, term.op.padding, strict=True))
    return term.operands[1].array.size


def _without_minus_zero(loop: Loop) -> set[Instruction]:
    """The float arrays of the body that never hold -0. A slot counts as one until an iteration may break that."""
    body, following = loop.op.body, state.written_parts(loop.op.body.root)
    initial = state.written_parts(loop.operands[0])
    floats = [x for x in body.post_order() if _is_float_array(x)]
    slots = {slot for slot, x in initial.items() if _is_float_array(x) and is_never_minus_zero(x)}
    while True:
        known: set[Instruction] = set()
        for x in floats:
            if state.slot_read(x) in slots or is_never_minus_zero(x, known=known):
                known.add(x)
        kept = {slot for slot in slots if following.get(slot) in known}
        if kept == slots:
            return known
        slots = kept


def _is_float_array(x: Instruction) -> bool:
    return x.shape.arrays() == [x.shape] and x.array.type.is_float


def _accumulated(b: Builder, base: Instruction, addend: Instruction) -> Instruction:
    """Windows may overlap. So each adds the whole sum where no earlier one has, and no addition changes its order."""
    if isinstance(addend.op, ops.Reshape):
        (source,) = addend.operands
        return b.reshape(_accumulated(b, b.reshape(base, source.array.dims), source), base.array.dims)
    if isinstance(addend.op, ops.Scatter):
        return b.emit(addend.op, base, *addend.operands[1:])
    windows = {term: _window(b, term) for term in _terms(addend)}
    done: list[_Window] = []
    for window in windows.values():
        values = _sum_in(b, addend, windows, window)
        for earlier in done:
            covered = earlier._replace(values=b.full(earlier.values.array.with_type(PRED), 1))
            values = b.emit(ops.Select(), _seen_from(b, covered, window), b.zeros(values.array), values)
        old = b.emit(ops.DynamicSlice(values.array.dims), base, *window.starts)
        base = b.emit(ops.DynamicUpdateSlice(), base, b.emit(ops.Add(), old, values), *window.starts)
        done.append(window)
    return base


def _window(b: Builder, term: Instruction) -> _Window:
    if isinstance(term.op, ops.Transpose):
        values, starts = _window(b, term.operands[0])
        return _Window(b.transpose(values, term.op.dimensions), [starts[d] for d in term.op.dimensions])
    if isinstance(term.op, ops.Pad):
        values = b.pad(term.operands[0], term.operands[1], [PadDim(0, 0, d.interior) for d in term.op.padding])
        return _Window(values, [b.constant(S64, d.low) for d in term.op.padding])
    _, values, *starts = term.operands
    limits = (whole - part for whole, part in zip(term.array.dims, values.array.dims, strict=True))
    return _Window(values, [clamped_index(b, x, limit) for x, limit in zip(starts, limits, strict=True)])


def _sum_in(b: Builder, x: Instruction, windows: dict[Instruction, _Window], frame: _Window) -> Instruction:
    if x not in windows:
        return b.emit(ops.Add(), *(_sum_in(b, term, windows, frame) for term in x.operands))
    return frame.values if windows[x] is frame else _seen_from(b, windows[x], frame)


def _seen_from(b: Builder, window: _Window, frame: _Window) -> Instruction:
    """The part of a window that lies in the frame, with zeros around it. A start that is clamped gives zeros alone."""
    sizes = frame.values.array.dims
    padded = b.pad(window.values, b.constant(window.values.array.type, 0), [PadDim(n, n, 0) for n in sizes])
    starts = [b.adopt(x - y + n) for x, y, n in zip(frame.starts, window.starts, sizes, strict=True)]
    return b.emit(ops.DynamicSlice(sizes), padded, *starts)
