"""The instructions that Python runs between two kernels: feeds, exchanges, and calls to libraries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.ops.control import MARKER_TARGETS
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import Array
from hlo_tools.ir.unknowns import NEWER
from hlo_tools.runtime.distributed.collectives import MOVING_OPS, Mover, is_collect, mover
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.feeds import Feeds, host_transfer
from hlo_tools.runtime.host.callbacks import CallbackSite, is_callback
from hlo_tools.runtime.memory import bytes_at

if TYPE_CHECKING:
    from hlo_tools.runtime.ffi.sites import Site

HOST_OPS = (ops.CustomCall, ops.Fft, ops.Cholesky, ops.TriangularSolve, ops.Infeed, ops.Outfeed)
DEVICE_OPS = tuple(cls for cls in MOVING_OPS if not cls.opcode.endswith("-start"))
_EXPANDED_TARGETS = MARKER_TARGETS | {"TopK", "PadToStatic", "SliceToDynamic"}  # they stay only if their shapes are odd
_KEPT_VIEWS = 16  # a loop comes back to the same few addresses, and making views costs more than a small LAPACK call

_UNFINISHED = "its start and its done are not in one computation"

# Why an op cannot run if it is still there after the pipeline. A subclass has the reason of its base class.
REFUSALS: dict[type[Op], str] = {
    ops.Collective: "across devices, its arrays must have static sizes",
    ops.AsyncStart: _UNFINISHED,
    ops.AsyncUpdate: _UNFINISHED,
    ops.AsyncDone: _UNFINISHED,
    ops.CopyDone: _UNFINISHED,
    ops.AllReduceDone: _UNFINISHED,
    ops.AllGatherDone: _UNFINISHED,
    ops.CollectivePermuteDone: _UNFINISHED,
    ops.Bitcast: "it reads the padding of a tile, or elements that are packed across bytes",
    ops.Rng: "the module also draws random numbers inside a function on elements, such as a reducer",
    ops.RngGetAndUpdateState: "the module also draws random numbers inside a function on elements, such as a reducer",
    ops.RngBitGenerator: "its state is not two or more 64-bit words",
}

_Routine = Callable[[Sequence[Array], Feeds], Sequence[Array]]


class HostFunction:
    """Making one raises UnsupportedError if nothing can run the instruction."""

    def __init__(self, instr: Instruction) -> None:
        self.operands = [leaf for operand in instr.operands for leaf in operand.shape.arrays()]
        self.results = instr.shape.arrays()
        self._instr = instr
        self._leaves = len(self.operands) + len(self.results)
        self._views = lru_cache(_KEPT_VIEWS)(partial(_views, self.operands, self.results))
        self._move: Mover | None = None
        self.callback = CallbackSite(instr) if is_callback(instr) else None
        self.handler: Site | None = None  # of the typed FFI
        try:
            if transfer := host_transfer(instr):
                self._function: _Routine = transfer
            elif isinstance(instr.op, DEVICE_OPS) or is_collect(instr.op):
                self._move = mover(instr)
            elif callback := self.callback:  # without the program that made it, only those with a used result are left
                self._function = lambda operands, feeds: callback.values(feeds.context.callbacks, operands)
            elif handler := _handler(instr):
                self.handler = handler
            else:
                self._function = _function(instr)
        except HloError as error:
            raise _located(instr, error) from None

    def run(self, addresses: Array, feeds: Feeds, device: Device) -> None:
        """`addresses` starts with those of the leaves of the operands and of the result."""
        operands, results = self._views(addresses[: self._leaves].tobytes())
        if self.callback and self.callback.writes_results:
            return self.callback.write(feeds.context.callbacks, operands, results)
        for result, value in zip(results, self.values(operands, feeds, device), strict=True):
            result[...] = value

    def values(self, operands: Sequence[Array], feeds: Feeds, device: Device) -> Sequence[Array]:
        if self.handler:
            return self.handler.run(operands, feeds.context, device)
        if self._move is None:
            return self._function(operands, feeds)
        try:
            return self._move(device, [x.copy() for x in operands])  # the program goes on to reuse their memory
        except HloError as error:
            raise _located(self._instr, error) from None


def _located(instr: Instruction, error: HloError) -> HloError:
    return type(error)(f"{instr.op.opcode} %{instr.name}: {error.message}", place=instr.place, hint=error.hint)


def _handler(instr: Instruction) -> Site | None:
    from hlo_tools.runtime.host.libraries import handler_site

    return handler_site(instr)


def _function(instr: Instruction) -> _Routine:
    from hlo_tools.runtime.host.libraries import host_function

    shape = instr.shape
    if isinstance(instr.op, ops.DotGeneral):  # it is left only if its form has no known meaning, and this says why
        instr.op.compressions([x.array for x in instr.operands])
    if not isinstance(instr.op, HOST_OPS):
        raise UnsupportedError(_refusal(instr.op))
    if isinstance(instr.op, ops.CustomCall) and (target := instr.op.custom_call_target) in _EXPANDED_TARGETS:
        raise UnsupportedError(f"on one device, the target {target!r} cannot give {shape} from these operands")
    if isinstance(instr.op, ops.Infeed):
        return lambda operands, feeds: feeds.take(shape.at((0,)))
    if isinstance(instr.op, ops.Outfeed):
        return _outfeed
    call = host_function(instr.op, [operand.shape for operand in instr.operands], shape, instr.backend_config)
    return lambda operands, feeds: call(operands)


def _refusal(op: Op) -> str:
    if isinstance(op, ops.Unknown):
        return f"its opcode or an attribute is unknown; {NEWER}"
    return next((REFUSALS[cls] for cls in type(op).__mro__ if cls in REFUSALS), "no kernel takes this form of it")


def _outfeed(operands: Sequence[Array], feeds: Feeds) -> list[Array]:
    feeds.put(operands)
    return []


def _views(operands: list[ArrayShape], results: list[ArrayShape], addresses: bytes) -> tuple[list[Array], list[Array]]:
    """They own no memory, so they are good whenever the program gives these addresses."""
    arrays = list(map(_view, np.frombuffer(addresses, np.int64).tolist(), operands + results))
    return arrays[: len(operands)], arrays[len(operands) :]


def _view(address: int, shape: ArrayShape) -> Array:
    return np.ndarray(shape.dims, shape.type.dtype, bytes_at(address, shape.nbytes))
