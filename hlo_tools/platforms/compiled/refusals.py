"""Why an instruction cannot run, if it comes through the pipeline and neither a kernel nor the host takes it."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.op import Op
from hlo_tools.ir.unknowns import NEWER

_UNFINISHED = "its start and its done are not in one computation"

# An op has the reason of its nearest listed class.
REFUSALS: dict[type[Op], str] = {
    ops.Collective: "across devices, its arrays must have static sizes",
    ops.AsyncStart: _UNFINISHED,
    ops.AsyncUpdate: _UNFINISHED,
    ops.AsyncDone: _UNFINISHED,
    ops.CopyDone: _UNFINISHED,
    ops.AllReduceDone: _UNFINISHED,
    ops.AllGatherDone: _UNFINISHED,
    ops.CollectivePermuteDone: _UNFINISHED,
    ops.DotGeneral: "a sparse or block-scaled operand is stored in a form that belongs to its device",
    ops.Bitcast: "it reads the padding of a tile, or elements that are packed across bytes",
    ops.Rng: "the module also draws random numbers inside a function on elements, such as a reducer",
    ops.RngGetAndUpdateState: "the module also draws random numbers inside a function on elements, such as a reducer",
    ops.RngBitGenerator: "its state is not two or more 64-bit words",
}


def refusal(op: Op) -> str:
    if isinstance(op, ops.Unknown):
        return f"its opcode or an attribute is unknown; {NEWER}"
    return next((REFUSALS[cls] for cls in type(op).__mro__ if cls in REFUSALS), "no kernel takes this form of it")
