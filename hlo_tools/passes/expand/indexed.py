"""Gather and scatter as loops that move one window at a time, with `dynamic-slice` and `dynamic-update-slice`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlo_tools.analysis.call_graph import unfused_computations
from hlo_tools.analysis.dimensions import inverse
from hlo_tools.analysis.lookups import Indexing, indexing_of, scatter_operands
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import clamp, select
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.types import PRED
from hlo_tools.passes.patterns import has_static_shapes
from hlo_tools.passes.registry import Permit, module_pass
from hlo_tools.passes.rewriting import Rules
from hlo_tools.passes.shorthands import (
    LoopBody,
    blank,
    counted_loop,
    finish_inlined,
    index_type,
    nested,
    parts_of,
    put,
    scalars,
    take,
    within,
)

TRIVIAL_GATHER_RULES = Rules(forced=True)
TRIVIAL_SCATTER_RULES = Rules(forced=True)


@module_pass("gather_expander")
def expand_gathers(module: Module, *, permit: Permit, only_trivial: bool = True) -> None:
    """Rewrite a `gather` of one window, or of the whole operand, as a slice or a broadcast; or any as a loop."""
    for computation in unfused_computations(module):
        (TRIVIAL_GATHER_RULES if only_trivial else GATHER_RULES).apply(computation, permit)


@module_pass("scatter_expander")
def expand_scatters(module: Module, *, permit: Permit, only_trivial: bool = False) -> None:
    """Rewrite each `scatter` as a loop of `dynamic-update-slice`; or only those of one window, which need no loop."""
    for computation in unfused_computations(module):
        (TRIVIAL_SCATTER_RULES if only_trivial else SCATTER_RULES).apply(computation, permit)


def _table(b: Builder, indices: Instruction, windows: Indexing) -> Instruction:
    """The index vectors as the rows of a matrix. Windows are numbered as its rows."""
    return b.reshape(b.transpose(indices, windows.vectors_last()), (windows.total, len(windows.index_map)))


def _starts(b: Builder, windows: Indexing, table: Instruction, number: Instruction) -> list[Instruction]:
    """Where a window starts in each dimension. A start that is outside stays outside, whatever its type was."""
    longest, (least, greatest) = max(windows.operand.dims, default=0), table.array.type.limits
    type = index_type(longest)
    vector = clamp(max(least, -1), take(b, table, 0, number), min(greatest, longest))
    found = dict(zip(windows.index_map, scalars(b, b.convert(vector, type)), strict=True))
    for d, place in windows.batch_places().items():
        outer = number / math.prod(windows.batch[place + 1 :])
        found[d] = b.convert(outer % windows.batch[place], type)
    return [found.get(d) or b.constant(type, 0) for d in range(windows.operand.rank)]


def _repeat(
    b: Builder, name: str, trips: int, changing: Sequence[Instruction], fixed: Sequence[Instruction], step: LoopBody
) -> Sequence[Instruction]:
    """As `counted_loop`, but a single trip needs no loop."""
    if trips == 1:
        return step(b, b.constant(index_type(1), 0), list(changing), list(fixed))
    return counted_loop(b, name, trips, changing, fixed, step)


@TRIVIAL_GATHER_RULES.rule(ops.Gather, static_only=True)
def gather_of_nothing(instr: Instruction[ops.Gather], b: Builder) -> Instruction | None:
    """A dropped dimension may be empty, and then the result is zeros."""
    is_empty = not instr.array.size or not instr.operands[0].array.size
    return blank(b, instr.shape) if is_empty else None


@TRIVIAL_GATHER_RULES.rule(ops.Gather, static_only=True)
def gather_of_everything(instr: Instruction[ops.Gather], b: Builder) -> Instruction | None:
    """A window as large as the operand has one place to be, whatever the indices say."""
    op, x = instr.op, instr.operands[0]
    if op.slice_sizes != x.array.dims:
        return None
    return b.broadcast(b.reshape(x, (instr.array.dims[d] for d in op.offset_dims)), instr.array.dims, op.offset_dims)


@TRIVIAL_GATHER_RULES.rule(ops.Gather)
def gather_of_one(instr: Instruction[ops.Gather], b: Builder) -> Instruction | None:
    return gather_to_loop(instr, b) if indexing_of(instr).total == 1 else None


GATHER_RULES = Rules(TRIVIAL_GATHER_RULES, forced=True)


@GATHER_RULES.rule(ops.Gather)
def gather_to_loop(instr: Instruction[ops.Gather], b: Builder) -> Instruction | None:
    """result[n] = dynamic-slice(x, starts[n]), which clamps as gather does"""
    if not has_static_shapes(instr):
        return None
    op, (x, indices), windows = instr.op, instr.operands, indexing_of(instr)
    sizes, window = tuple(max(size, 1) for size in op.slice_sizes), [instr.array.dims[d] for d in op.offset_dims]

    def step(b: Builder, n: Instruction, changing: list[Instruction], fixed: list[Instruction]) -> list[Instruction]:
        piece = b.emit(ops.DynamicSlice(sizes), fixed[0], *_starts(b, windows, fixed[1], n))
        return [piece if windows.total == 1 else put(b, changing[0], 0, n, piece)]

    start = blank(b, instr.array.with_dims((windows.total, *window)))
    (rows,) = _repeat(b, "gather", windows.total, [start], [x, _table(b, indices, windows)], step)
    return b.transpose(b.reshape(rows, (*windows.batch, *window)), inverse(windows.windows_last()))


@TRIVIAL_SCATTER_RULES.rule(ops.Scatter)
def scatter_of_one(instr: Instruction[ops.Scatter], b: Builder) -> Instruction | None:
    return scatter_to_loop(instr, b) if indexing_of(instr).total <= 1 else None


SCATTER_RULES = Rules(forced=True)


@SCATTER_RULES.rule(ops.Scatter)
def scatter_to_loop(instr: Instruction[ops.Scatter], b: Builder) -> Instruction | None:
    """Each trip reads a window, combines it and writes it back. One that is partly outside goes back as it was."""
    if not has_static_shapes(instr):
        return None
    op, (inputs, indices, updates), windows = instr.op, scatter_operands(instr.operands), indexing_of(instr)
    if not inputs[0].array.size or not updates[0].array.size:
        return b.one_or_tuple(inputs)
    dims, sizes = windows.operand.dims, windows.sizes

    def step(b: Builder, n: Instruction, results: list[Instruction], fixed: list[Instruction]) -> list[Instruction]:
        starts, inside = _starts(b, windows, fixed[0], n), b.constant(PRED, True)
        for d in windows.index_map:
            inside = inside & within(b, starts[d], 0, dims[d] - sizes[d] + 1)
        old = [b.emit(ops.DynamicSlice(sizes), x, *starts) for x in results]
        new = _combined(b, op.to_apply, [*old, *(take(b, x, 0, n) for x in fixed[1:])])
        return [
            b.emit(ops.DynamicUpdateSlice(), x, select(inside, after, before), *starts)
            for x, before, after in zip(results, old, new, strict=True)
        ]

    rows = [b.reshape(b.transpose(x, windows.windows_last()), (windows.total, *sizes)) for x in updates]
    return b.one_or_tuple(_repeat(b, "scatter", windows.total, inputs, [_table(b, indices, windows), *rows], step))


def _combined(outer: Builder, combiner: Computation, arrays: Sequence[Instruction]) -> list[Instruction]:
    """A `map` has one result, so a combiner of several inputs takes one for each."""

    def part(number: int) -> Computation:
        b = nested(outer, f"{combiner.name}_{number}")
        results = b.emit(ops.Call(combiner), *(b.parameter(x.shape) for x in combiner.parameters))
        return finish_inlined(b, parts_of(b, results)[number])

    dimensions = tuple(range(arrays[0].array.rank))
    return [outer.emit(ops.Map(dimensions=dimensions, to_apply=part(i)), *arrays) for i in range(len(arrays) // 2)]
