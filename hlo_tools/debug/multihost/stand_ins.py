"""Local stand-ins for what a module exchanges with its host or its peers. The shapes are right; the values are not."""

from __future__ import annotations

from collections.abc import Callable

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import U32
from hlo_tools.options import Options
from hlo_tools.passes.driver import run_pipeline
from hlo_tools.passes.shorthands import blank


def remove_feeds(module: Module) -> None:
    """What comes from the host is zeros, and what goes there is dropped. The module is edited in place."""
    _replace(module, lambda op: isinstance(op, ops.Infeed | ops.Outfeed) or _is_with_host(op))


def mock_peers(module: Module) -> None:
    """Each collective of a per-device module gives back the device's own data. The module is edited in place."""
    run_pipeline(module, ["convert-async-to-sync"], Options())
    _replace(module, lambda op: isinstance(op, ops.Collective | ops.Transfer) and not _is_with_host(op))


def _is_with_host(op: Op) -> bool:
    return isinstance(op, ops.Transfer) and op.is_host_transfer


def _replace(module: Module, is_chosen: Callable[[Op], bool]) -> None:
    for instr in [instr for instr in module.instructions() if is_chosen(instr.op)]:
        assert instr.parent is not None
        instr.parent.replace(instr, _stand_in(Builder(instr.parent, instr), instr))


def _stand_in(b: Builder, instr: Instruction) -> Instruction:
    operands = instr.operands
    match instr.op:
        case ops.Infeed():
            return b.tuple_of([blank(b, instr.shape.at((0,))), operands[0]])
        case ops.Outfeed():
            return operands[1]
        case ops.Send():
            return b.tuple_of([operands[0], b.constant(U32, 0), operands[1]])
        case ops.Recv():
            return b.tuple_of([blank(b, instr.shape.at((0,))), b.constant(U32, 0), operands[0]])
        case ops.SendDone():
            return b.element(operands[0], 2)
        case ops.RecvDone():
            return b.tuple_of([b.element(operands[0], 0), b.element(operands[0], 2)])
        case ops.AllGather(dimensions=[along]) | ops.ReduceScatter(dimensions=[along]):
            sizes = [result.dims[along] for result in instr.shape.arrays()]
            return b.one_or_tuple([_resized(b, x, along, size) for x, size in zip(operands, sizes, strict=True)])
        case ops.RaggedAllToAll() | ops.CollectivePermute(slice_sizes=[_, *_]):
            return operands[1]
        case ops.AllToAll(dimensions=[]):
            return b.tuple_of(operands)
    return b.one_or_tuple(operands[: len(instr.shape.arrays())])


def _resized(b: Builder, x: Instruction, along: int, size: int) -> Instruction:
    """The start of `x`, or `x` over and over."""
    dims = x.array.dims
    if size <= dims[along]:
        return b.slice(x, along, 0, size)
    others = [d + (d >= along) for d in range(len(dims))]
    repeated = b.broadcast(x, (*dims[:along], size // dims[along], *dims[along:]), others)
    return b.reshape(repeated, (*dims[:along], size, *dims[along + 1 :]))
