"""Custom calls, and the ops that go to a library on the host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter import dynamic
from hlo_tools.interpreter.collectives import prepare_move
from hlo_tools.interpreter.rules import PreparedRule, Run, Value, flatten, prepares, unflatten
from hlo_tools.interpreter.sorting import top_k
from hlo_tools.ir import ops
from hlo_tools.ir.arrays import resized
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape, compatible
from hlo_tools.ir.types import S32, Array
from hlo_tools.runtime.distributed.collectives import is_collect
from hlo_tools.runtime.host.callbacks import CallbackSite, is_callback
from hlo_tools.runtime.host.libraries import handler_site, host_function

_Function = Callable[[list[Array]], list[Array]]


@prepares(ops.CustomCall, ops.Fft, ops.Cholesky, ops.TriangularSolve)
def prepare_call(instr: Instruction) -> PreparedRule:
    op, shapes = instr.op, [x.shape for x in instr.operands]
    if is_collect(op):
        return prepare_move(instr)
    if is_callback(instr):
        return partial(_callback, instr, CallbackSite(instr))
    if site := handler_site(instr):
        return lambda run, *operands: unflatten(
            instr.shape, iter(site.run(flatten(operands), run.feeds.context, run.device))
        )
    if isinstance(op, ops.CustomCall) and op.custom_call_target in BUILT_IN_TARGETS:
        found = BUILT_IN_TARGETS[op.custom_call_target](TupleShape(shapes).arrays(), instr.shape.arrays())
        if found is None:
            written = f"{TupleShape(shapes)} -> {instr.shape}"
            raise UnsupportedError(
                f"on one device, the target {op.custom_call_target!r} cannot have the form {written}"
            )
        function = found
    else:
        function = host_function(op, shapes, instr.shape, instr.backend_config)
    return lambda run, *operands: unflatten(instr.shape, iter(function(flatten(operands))))


def _callback(instr: Instruction, site: CallbackSite, run: Run, *operands: Value) -> Value:
    callbacks = run.feeds.context.callbacks
    if callbacks or _is_read(instr):
        return unflatten(instr.shape, iter(site.values(callbacks, flatten(operands))))
    return unflatten(instr.shape, (np.zeros(dynamic.bounded(x.dims), x.dtype) for x in instr.shape.arrays()))


def _is_read(x: Instruction) -> bool:
    """Whether any of its arrays goes further than a `get-tuple-element`."""
    is_root = x.parent is None or x is x.parent.root
    goes_on = is_root or any(not isinstance(user.op, ops.GetTupleElement) or _is_read(user) for user in x.users)
    return goes_on and bool(x.shape.arrays())


def _fit(shapes: list[ArrayShape], expected: list[Shape]) -> bool:
    return compatible(TupleShape(shapes), TupleShape(expected))


def _marker(operands: list[ArrayShape], results: list[ArrayShape]) -> _Function | None:
    """It tells a compiler of a sharding, a layout or a memory space, and passes its operands on."""
    return list if not results or _fit(results, [*operands]) else None


def _top_k(operands: list[ArrayShape], results: list[ArrayShape]) -> _Function | None:
    match operands, results:
        case [x], [ArrayShape(_, [*_, k]), _] if x.rank and k <= x.dims[-1] and not x.type.is_complex:
            if _fit(results, [ops.TopK(k).infer(x).at((0,)), results[0].with_type(S32)]):
                return lambda arrays: list(top_k(ops.TopK(k), arrays[0]))
    return None


def _pad_to_static(operands: list[ArrayShape], results: list[ArrayShape]) -> _Function | None:
    """The array at its bounds, then its run-time sizes."""
    if len(operands) != 1 or not _fit(results, [operands[0], *[ArrayShape(S32)] * operands[0].rank]):
        return None
    dims = dynamic.bounded(results[0].dims)
    return lambda arrays: [resized(arrays[0], dims), *(np.array(n, np.int32) for n in arrays[0].shape)]


def _slice_to_dynamic(operands: list[ArrayShape], results: list[ArrayShape]) -> _Function | None:
    if len(results) != 1 or not _fit(operands, [results[0], *[ArrayShape(S32)] * results[0].rank]):
        return None
    return lambda arrays: [resized(arrays[0], map(dynamic.within, arrays[1:], results[0].dims))]


# Each gives the function from operand leaves to result leaves, or None if the shapes do not suit the target.
BUILT_IN_TARGETS: dict[str, Callable[[list[ArrayShape], list[ArrayShape]], _Function | None]] = {
    **dict.fromkeys(ops.MARKER_TARGETS, _marker),
    "PadToStatic": _pad_to_static,
    "SliceToDynamic": _slice_to_dynamic,
    "TopK": _top_k,
}
