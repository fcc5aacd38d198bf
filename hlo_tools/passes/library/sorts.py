"""Sorts, selections and scans: CUB's routines, and the kinds of top-k.

CUB's sorts are stable, and in them -0 equals 0. An approximate top-k gives the exact answer.
"""

from __future__ import annotations

import math

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.attributes import Direction, Ordering, WindowDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.passes.library.forms import Call, Settings, operands, result_shape, results
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import nested, parts_of


@library_call(
    "__cub$DeviceRadixSort",
    "__cub$DeviceRadixSortUnassignedScratchSize",
    "xla.gpu.ext.cub_sort_keys",
    "xla.gpu.ext.cub_sort_pairs",
    "xla.gpu.ext.cub_sort_unassigned_scratch_size",
)
def radix_sort(instr: Call, b: Builder) -> Instruction:
    """A stable sort of each row by the first operand. Floats are in their total order, except that -0 equals 0."""
    arrays = operands(instr, 1, 2)
    test = nested(b, "radix_order")
    keys = [test.parameter(ArrayShape(x.array.type)) for x in arrays for _ in range(2)][:2]
    if is_float := arrays[0].array.type.is_float:
        keys = [select(equal(key, 0), 0, key) for key in keys]
    direction = Direction.GT if Settings(instr).flag("descending", False) else Direction.LT
    test.finish(test.emit(ops.Compare(direction, Ordering.TOTALORDER if is_float else None), *keys))
    sort = ops.Sort(dimensions=(arrays[0].array.rank - 1,), is_stable=True, to_apply=test.computation)
    return results(instr, b, parts_of(b, b.emit(sort, *arrays)))


@library_call("xla.gpu.ext.cub_scan", "xla.gpu.ext.cub_scan_unassigned_scratch_size")
def prefix_sum(instr: Call, b: Builder) -> Instruction:
    """Inclusive sums. The settings split the array, as it lies in memory, in three; the sum is over the middle."""
    (x,), settings = operands(instr, 1), Settings(instr)
    settings.word("kind", "SUM", "1")
    dims = [settings.integer(f"{name}_length") for name in ("column", "row", "vector")]
    if min(dims) < 0 or math.prod(dims) != x.array.size:
        raise UnsupportedError(f"the lengths {dims} in backend_config do not split {x.shape}")
    if not x.array.size:
        return results(instr, b, [x])
    order, type = x.array.minor_to_major[::-1], x.array.type
    stored = b.transpose(x, order)
    low, high = (0, dims[1] - 1) if settings.flag("is_reverse", False) else (dims[1] - 1, 0)
    window = (WindowDim(1), WindowDim(dims[1], low=low, high=high), WindowDim(1))
    scan = ops.ReduceWindow(window=window, to_apply=scalar_computation(ops.Add(), type))
    sums = b.reshape(b.emit(scan, b.reshape(stored, dims), b.constant(type, 0)), stored.array.dims)
    return results(instr, b, [b.transpose(sums, map(order.index, range(len(order))))])


@library_call("__gpu$TopK", "mhlo.topk", "chlo.top_k")
def top_k(instr: Call, b: Builder) -> Instruction:
    op = ops.TopK(result_shape(instr, 0, least_rank=1).dims[-1], Settings(instr).flag("largest", True))
    return results(instr, b, parts_of(b, b.emit(op, *operands(instr, 1))))


@library_call("ApproxTopK", "PartialReduce")
def approximate_top_k(instr: Call, b: Builder) -> Instruction:
    """The exact answer is a fine approximation. `PartialReduce` leaves more than k candidates: here, the best ones."""
    count, spare = divmod(len(operands(instr)), 2)
    if not count or spare or len(instr.op.called_computations) != 1:
        raise UnsupportedError("it takes a comparator, and for each result an input and an initial value")
    along, kept = Settings(instr).integer("reduction_dim"), result_shape(instr, 0)
    if not 0 <= along < kept.rank:
        raise UnsupportedError(f"reduction_dim={along} is no dimension of {kept}")
    sort = ops.Sort(dimensions=(along,), is_stable=True, to_apply=instr.op.called_computations[0])
    ordered = parts_of(b, b.emit(sort, *instr.operands[:count]))
    return results(instr, b, [b.slice(x, along, 0, kept.dims[along]) for x in ordered])
