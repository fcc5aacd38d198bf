"""Deciding, for every platform, which Python callbacks are skipped and which stop a run that reaches them."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import TOKEN, Shape, TupleShape
from hlo_tools.ir.sources import source_line
from hlo_tools.ir.strings import quote
from hlo_tools.runtime.host.callbacks import is_callback

_LISTED = 3


def settle_callbacks(module: Module) -> None:
    """Remove those that give no needed array, with a remark. The others get their source line, for their error."""
    if not any(map(is_callback, module.instructions())):
        return
    from hlo_tools.analysis.call_graph import instructions_under
    from hlo_tools.analysis.demand import with_needed_arrays

    needed = with_needed_arrays(module.entry, lambda instr: not is_callback(instr))
    skipped = []
    for instr in filter(is_callback, instructions_under([module.entry])):
        line = source_line(module, instr)
        if instr not in needed:
            skipped.append(str(line or f"%{instr.name}"))
            _skip(instr)
        elif line:  # a compiled program has no stack frames to look it up in
            instr.metadata = f"source_file={quote(line.file)} source_line={line.line}"
    if skipped:
        module.remarks += (_remark(list(dict.fromkeys(skipped))),)
        module.name_uniquely()


def _skip(instr: Instruction) -> None:
    assert instr.parent is not None
    tokens = [x for x in instr.operands if x.shape is TOKEN]
    instr.parent.replace_uses(instr, _placeholder(Builder(instr.parent, instr), instr.shape, tokens))
    instr.parent.remove(instr)


def _placeholder(b: Builder, shape: Shape, tokens: Sequence[Instruction]) -> Instruction:
    """Its tokens keep the effects before and after the callback in order. Nothing needs its arrays."""
    from hlo_tools.passes.shorthands import blank

    if isinstance(shape, TupleShape):
        return b.tuple_of([_placeholder(b, element, tokens) for element in shape.elements])
    return b.emit(ops.AfterAll(), *tokens) if shape is TOKEN else blank(b, shape)


def _remark(places: Sequence[str]) -> str:
    listed = ", ".join(places[:_LISTED]) + (f" and {len(places) - _LISTED} more" if len(places) > _LISTED else "")
    return f"Python callbacks with no used result, such as jax.debug.print, are skipped: {listed}"
