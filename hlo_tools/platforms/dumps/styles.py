"""A module as text, in the style that the `--xla_dump_*` options ask for."""

from __future__ import annotations

import re

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module, StackFrames
from hlo_tools.options import Options

# Each style is the printer's text with something taken out. A quoted string is matched so that it is passed over.
_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|%(?P<name>[^\s,(){}]+)')
_SIGNATURE = re.compile(r"^((?:ENTRY )?%\S+) \(.*\) -> .* \{$", re.MULTILINE)
_ELEMENT_LINE = re.compile(r"^  %\S+#\d+ = .*\n", re.MULTILINE)


def styled_text(module: Module, options: Options) -> str:
    short = not options.xla_dump_hlo_as_long_text
    if short or options.xla_dump_disable_metadata:
        module = _without_metadata(module)
    text = module.to_text(large_constants=options.xla_dump_large_constants)
    if options.xla_dump_compact_gte:
        paths = _element_paths(module)
        text = _NAME.sub(lambda x: f"%{paths[x['name']]}" if x["name"] in paths else x[0], text)
        text = _ELEMENT_LINE.sub("", text)
    if short:
        text = _NAME.sub(lambda x: x["name"] or x[0], _SIGNATURE.sub(r"\1 {", text))
    return text


def _without_metadata(module: Module) -> Module:
    module = module.clone()
    module.stack_frames = StackFrames()
    for instr in module.instructions():
        instr.metadata = ""
    return module


def _element_paths(module: Module) -> dict[str, str]:
    """The spelling `t#0` of each `get-tuple-element` that needs no line of its own."""
    paths: dict[str, str] = {}
    for computation in module.computations():
        bound = {x for instr in computation if instr.control_predecessors for x in (instr, *instr.control_predecessors)}
        for instr in computation.post_order():
            if isinstance(instr.op, ops.GetTupleElement) and instr not in bound and _is_plain_operand(instr):
                source = instr.operands[0].name
                paths[instr.name] = f"{paths.get(source, source)}#{instr.op.index}"
    return paths


def _is_plain_operand(instr: Instruction) -> bool:
    is_root = instr.parent is not None and instr is instr.parent.root
    return bool(instr.users) and not (is_root or instr.sharding or instr.frontend_attributes or instr.backend_config)
