"""The pass that puts plain HLO in the place of each library call.

A form with no expansion still goes through passes, and compiling it is an error that says why. A call that runs as an
identity gives the tuple of its operands or its first operand, whichever has its shape. The debugging tools treat a call
as one instruction.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from hlo_tools.analysis.call_graph import reached
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import TupleShape, compatible
from hlo_tools.ir.verifier import verify
from hlo_tools.options import Options
from hlo_tools.passes.inlining import drop_unused_computations, inline
from hlo_tools.passes.library.table import Expansion, expansions
from hlo_tools.passes.registry import Permit, module_pass

EXPANDER = "library-call-expander"


@module_pass(EXPANDER, required=True)
def expand_library_calls(
    module: Module, *, keep: str = "", strict: bool = True, options: Options, permit: Permit
) -> None:
    """Rewrite each call to a library such as cuBLAS, cuDNN or cuSOLVER as plain HLO.

    The targets of `--identity_custom_calls` give way to their operands. `keep` lists targets to leave, joined by `+`.
    Without `strict`, a call of a form that has no expansion stays too.
    """
    wrapped = {x.op.calls for x in module.instructions() if isinstance(x.op, ops.AsyncStart)}
    calls = library_calls(module, options.identity_custom_calls, keep.split("+"))
    for instr in calls:
        if (computation := instr.parent) is None or not permit("expand_library_call", instr):
            continue
        try:
            body = expanded(instr, options.identity_custom_calls)
        except UnsupportedError:
            if strict:
                raise
            continue
        if computation in wrapped:  # an async operation wraps just one instruction
            instr.backend_config = ""
            computation.update(instr, op=ops.Call(body))
        else:
            inline(instr, body, instr.operands)
    if calls:
        drop_unused_computations(module)


def library_calls(
    module: Module, identities: Collection[str] = (), keep: Collection[str] = ()
) -> list[Instruction[ops.CustomCall]]:
    """Those that may run."""
    return [
        instr
        for computation in reached([module.entry])
        for instr in computation
        if expansion_of(instr, identities, keep) and not computation.is_dead(instr)
    ]


def expansion_of(instr: Instruction, identities: Collection[str] = (), keep: Collection[str] = ()) -> Expansion | None:
    """A target that the runtime has, or that a plug-in has registered, is no library call."""
    if not isinstance(instr.op, ops.CustomCall):
        return None
    if (target := instr.op.custom_call_target) in identities:
        return _identity
    if target in ops.MARKER_TARGETS or target in keep:
        return None
    from hlo_tools.runtime.host.libraries import has_target

    return None if has_target(instr.op) else expansions().get(target)


def expanded(instr: Instruction[ops.CustomCall], identities: Collection[str] = ()) -> Computation:
    """A computation that takes the operands of a library call, and gives its result."""
    expansion, target = expansion_of(instr, identities), instr.op.custom_call_target
    assert expansion is not None
    b = Builder(Computation(instr.name, instr.parent.execution_thread if instr.parent else "main"), instr)
    parameters = [b.parameter(x.shape) for x in instr.operands]
    operands = [
        b.literal(x.op.literal) if isinstance(x.op, ops.Constant) and x.op.literal.is_known else parameter
        for x, parameter in zip(instr.operands, parameters, strict=True)
    ]
    try:
        body = b.finish(expansion(instr.copy(operands), b))
        if not compatible(body.root.shape, instr.shape):
            raise UnsupportedError(f"these operands give {body.root.shape.without_layout()}, not {instr.shape}")
        verify(Module(instr.name, body))  # nothing has checked that the call's shapes and attributes fit together
    except HloError as error:
        message = f"custom-call target {target!r}: {error.message}"
        raise UnsupportedError(message, place=instr.place, hint=error.hint) from None
    body.remove_dead(*body)
    body.root.name = instr.name  # so that a report finds the call's value under its name
    return body


class Expansions:
    """Gives the expansion of a library call, or None for any other instruction and for a form that has none.

    Calls that are alike share one, since a model repeats its layers.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, Computation | None] = {}

    def __call__(self, instr: Instruction) -> Computation | None:
        if not expansion_of(instr):
            return None
        operands = [(x.shape, x.op if isinstance(x.op, ops.Constant) else None) for x in instr.operands]
        if (key := (instr.op, instr.shape, instr.backend_config, *operands)) not in self._known:
            try:
                self._known[key] = expanded(instr)
            except UnsupportedError:
                self._known[key] = None
        return self._known[key]


def _identity(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """All the operands, or else the first. A marker that only has a side effect gives an empty tuple."""
    if instr.shape is TupleShape():
        return b.tuple_of(())
    if compatible(instr.shape, shapes := TupleShape([x.shape for x in instr.operands])):
        return b.tuple_of(instr.operands)
    if instr.operands and compatible(instr.shape, instr.operands[0].shape):
        return instr.operands[0]
    raise UnsupportedError(f"it cannot run as an identity, since it takes {shapes} and gives {instr.shape}")
