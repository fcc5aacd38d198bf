"""Splitting long reductions, so that threads can share them and sums stay accurate."""

from __future__ import annotations

import itertools
import math

from hlo_tools.analysis.dimensions import dot_dimensions, inverse
from hlo_tools.analysis.fusions import is_fusible, is_hero
from hlo_tools.analysis.index_maps import reduction_sizes
from hlo_tools.analysis.reducers import Monoid, accumulator_type, monoid_of
from hlo_tools.analysis.thin_dots import streamed_operand
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.passes.registry import Permit, computation_pass
from hlo_tools.passes.shorthands import total

_LONGEST_ROW = 32768  # elements that one task reduces across its lanes
_ROW_PIECE = 8192
_LONGEST_COLUMN = 512  # rows that one task reduces
_COLUMN_PIECE = 256
_THIN_DOT = 512  # results; with no more, a long dot has nothing else for threads to share
_SMALL = 16384  # elements; the first cache level holds this much, and one thread is quickest
_NARROW_BLOCK, _WIDE_BLOCK = 8, 128  # the columns of a GPU's block: a sector of them, or a vector for each lane
_SHORT_BLOCK = 2**15  # elements that a block reduces in less time than a launch takes
_FEW_BLOCKS, _BUSY_BLOCKS = 64, 512  # enough to use the memory's bandwidth, and to fill a large GPU


@computation_pass("tree_reduction_rewriter")
def split_reductions(computation: Computation, *, permit: Permit, for_gpu: bool = False) -> None:
    """Reduce pieces of a long dimension first, and then their results. The pieces depend on shapes alone.

    With `for_gpu`, a reduction is split only if it would otherwise keep too few thread blocks busy.
    """
    for instr in [instr for instr in computation if _is_long_and_thin_dot(instr)]:
        if (for_gpu or streamed_operand(instr) is None) and permit("dot_as_reduction", instr):
            result = _as_reduction(Builder(computation, instr), instr)
            result.sharding = instr.sharding
            computation.replace(instr, result)
    work = [instr for instr in computation if isinstance(instr.op, ops.Reduce)]
    while work:
        instr = work.pop()
        monoid = monoid_of(instr.op.to_apply)
        split = monoid and _split_for(instr, for_gpu)
        if monoid and split and not instr.has_control_edges and permit("split_reduction", instr):
            result, steps = _in_two_steps(Builder(computation, instr), instr, monoid, *split)
            result.sharding = instr.sharding
            computation.replace(instr, result)
            work += steps


def _is_long_and_thin_dot(instr: Instruction) -> bool:
    if not isinstance(instr.op, ops.Dot) or not is_fusible(instr) or is_hero(instr) or not instr.array.type.is_float:
        return False
    size, length = instr.array.size, math.prod(reduction_sizes(instr))
    return size <= _THIN_DOT and length > 4 * _LONGEST_COLUMN and size * length > 4 * _SMALL


def _as_reduction(b: Builder, dot: Instruction[ops.Dot]) -> Instruction:
    """The sum of an array of products whose dimensions lie as in the larger operand, followed by the other's own."""
    op, type = dot.op, accumulator_type(dot.array.type)
    sides = [dot_dimensions(dot, side) for side in (0, 1)]
    # A dimension is known by its place in the result, or by a negative number if it is contracted.
    free = itertools.count(len(op.lhs_batch_dims))
    labels = [
        [batch.index(d) if d in batch else ~summed.index(d) if d in summed else next(free) for d in range(x.array.rank)]
        for x, (batch, _, summed) in zip(dot.operands, sides, strict=True)
    ]
    by_size = sorted(zip(dot.operands, labels, strict=True), key=lambda pair: -pair[0].array.size)
    sizes = {label: size for x, own in by_size for label, size in zip(own, x.array.dims, strict=True)}
    order = list(sizes)
    operands = []
    for x, own in by_size:
        transposed = b.transpose(b.convert(x, type), (own.index(label) for label in order if label in own))
        operands.append(b.broadcast(transposed, sizes.values(), (n for n, label in enumerate(order) if label in own)))
    sums = total(b, b.emit(ops.Multiply(), *operands), (n for n, label in enumerate(order) if label < 0))
    kept = [label for label in order if label >= 0]
    return b.convert(b.transpose(sums, inverse(kept)), dot.array.type)


def _split_for(instr: Instruction[ops.Reduce], for_gpu: bool) -> tuple[int, int] | None:
    """The dimension to cut, and the size of its pieces. Reduced dimensions inside it join each piece."""
    x = instr.operands[0].array
    reduced = sorted(d for d in instr.op.dimensions if x.dims[d] > 1)
    if x.size <= _SMALL or not reduced or x.dynamic:
        return None
    minor_kept = math.prod(x.dims[reduced[-1] + 1 :])
    terms = math.prod(x.dims[d] for d in reduced)
    piece = _gpu_piece(terms, x.size // terms, minor_kept) if for_gpu else _cpu_piece(terms, minor_kept)
    inner = 1
    for d in reversed(reduced):
        if inner * x.dims[d] > piece:
            return d, _piece_size(x.dims[d], piece // inner)
        inner *= x.dims[d]
    return None


def _cpu_piece(terms: int, minor_kept: int) -> int:
    """How many terms one task reduces."""
    if minor_kept == 1:
        longest, piece = _LONGEST_ROW, _ROW_PIECE
    else:  # a task takes more rows if they are narrow
        longest, piece = (max(rows, rows * 32 // minor_kept) for rows in (_LONGEST_COLUMN, _COLUMN_PIECE))
    return terms if terms <= longest else piece


def _gpu_piece(terms: int, results: int, minor_kept: int) -> int:
    """How many terms one block reduces. Where the kernel is short, narrow blocks cost less than a second launch."""
    narrow, wide = min(minor_kept, _NARROW_BLOCK), min(minor_kept, _WIDE_BLOCK)
    is_short = terms * narrow <= _SHORT_BLOCK or (
        terms * narrow <= 4 * _SHORT_BLOCK and results >= _FEW_BLOCKS * narrow
    )
    pieces = min(_BUSY_BLOCKS * wide // results, terms * wide // _ROW_PIECE)
    return terms if is_short or pieces < 4 else ceil_div(terms, pieces)


def _piece_size(size: int, wanted: int) -> int:
    """A divisor spares the padding."""
    return next((n for n in range(wanted, wanted // 3, -1) if size % n == 0), wanted)


def _in_two_steps(
    b: Builder, instr: Instruction[ops.Reduce], monoid: Monoid, d: int, piece: int
) -> tuple[Instruction, list[Instruction]]:
    x, initial = (b.convert(operand, monoid.type) for operand in instr.operands)
    dims, identity = x.array.dims, b.constant(monoid.type, monoid.identity)
    pieces = ceil_div(dims[d], piece)
    x = b.pad(x, identity, [PadDim(0, (pieces * piece - dims[d]) * (n == d), 0) for n in range(len(dims))])
    x = b.reshape(x, (*dims[:d], pieces, piece, *dims[d + 1 :]))
    reducer, reduced = scalar_computation(monoid.op, monoid.type), sorted(instr.op.dimensions)
    first = b.emit(ops.Reduce(tuple(n + 1 for n in reduced if n >= d), reducer), x, identity)
    second = b.emit(ops.Reduce(tuple(n for n in reduced if n <= d), reducer), first, initial)
    return b.convert(second, instr.array.type), [second]
