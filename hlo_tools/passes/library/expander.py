"""The pass that puts plain HLO in the place of each library call."""

from __future__ import annotations

from collections.abc import Collection

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import compatible
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.passes.inlining import inline
from hlo_tools.passes.library.table import Expansion, expansions
from hlo_tools.passes.registry import Permit, module_pass

EXPANDER = "library-call-expander"


@module_pass(EXPANDER, required=True)
def expand_library_calls(module: Module, *, options: Options, permit: Permit) -> None:
    """Rewrite each call to a library such as cuBLAS, cuDNN or cuSOLVER as plain HLO."""
    wrapped = {x.op.callees[0] for x in module.instructions() if isinstance(x.op, ops.AsyncStart)}
    for instr in library_calls(module):
        if (computation := instr.parent) is None or not permit("expand_library_call", instr):
            continue
        body = expanded(instr)
        if computation in wrapped:  # an async operation wraps just one instruction
            instr.backend_config = ""
            computation.update(instr, op=ops.Call(body))
        else:
            _inline_in_order(computation, instr, body)


def library_calls(module: Module) -> list[Instruction[ops.CustomCall]]:
    return [instr for instr in module.instructions() if expansion_of(instr)]


def expansion_of(instr: Instruction, identities: Collection[str] = ()) -> Expansion | None:
    """A target that the runtime has, or that a plug-in has registered, is no library call."""
    if not isinstance(instr.op, ops.CustomCall) or (target := instr.op.custom_call_target) in ops.MARKER_TARGETS:
        return None
    from hlo_tools.runtime.host import FOREIGN_TARGETS, TARGETS

    return None if target in TARGETS or target in FOREIGN_TARGETS else expansions().get(target)


def expanded(instr: Instruction[ops.CustomCall]) -> Computation:
    """A computation that takes the operands of a library call, and gives its result."""
    expansion, target = expansion_of(instr), instr.op.custom_call_target
    assert expansion and instr.parent
    b = Builder(Computation(instr.name, instr.parent.execution_thread), instr)
    parameters = [b.parameter(x.shape) for x in instr.operands]
    operands = [
        b.literal(x.op.literal) if isinstance(x.op, ops.Constant) else parameter
        for x, parameter in zip(instr.operands, parameters, strict=True)
    ]
    try:
        body = b.finish(expansion(instr.copy(operands), b))
        if not compatible(body.root.shape, instr.shape):
            raise UnsupportedError(f"these operands give {body.root.shape.without_layout()}, not {instr.shape}")
        body.remove_dead(*body)
        verify(Module(instr.name, body))  # nothing has checked that the call's shapes and attributes fit together
    except HloError as error:
        message = f"custom-call target {target!r}: {error.message}"
        raise UnsupportedError(message, place=instr.place, hint=error.hint) from None
    return body


def _inline_in_order(computation: Computation, instr: Instruction, body: Computation) -> None:
    inline(instr, body, instr.operands)
