"""Modules as text, in XLA's default form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from hlo_tools.ir import ops
from hlo_tools.ir.attribute_text import attribute_texts, counted, shape_text, spaced
from hlo_tools.ir.general_attributes import HEADER_ATTRIBUTES, INSTRUCTION_ATTRIBUTES
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.literal_text import literal_text
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.shapes import ArrayShape, braces
from hlo_tools.ir.strings import is_dictionary, quote
from hlo_tools.ir.types import PRED

if TYPE_CHECKING:
    from hlo_tools.ir.module import Module, StackFrames

_RANKS = {name: rank for rank, name in enumerate(INSTRUCTION_ATTRIBUTES)}
_UNSET = ("false", "{false}", "{}")


def module_text(module: Module, *, large_constants: bool = True) -> str:
    module.name_uniquely()
    computations = _callees_first(module)
    parts = [header_text(module) + "\n\n", _tables(module.stack_frames)]
    implied = _implied_callees(computations)
    fused = {instr.op.calls for body in computations for instr in body if isinstance(instr.op, ops.Fusion)}
    for computation in computations:
        if computation not in implied:
            scheduled = module.is_scheduled and computation not in fused  # a fusion is one step, with no order inside
            text = computation_text(computation, scheduled=scheduled, large_constants=large_constants)
            parts.append(f"{'ENTRY ' * (computation is module.entry)}{text}\n\n")
    return "".join(parts)


def computation_text(computation: Computation, *, scheduled: bool = False, large_constants: bool = True) -> str:
    root = computation.root
    parameters = ", ".join(f"{x.name}: {shape_text(x.shape, False)}" for x in computation.parameters)
    lines = [f"%{computation.name} ({parameters}) -> {shape_text(root.shape, False)} {{"]
    for instr in computation.post_order() if scheduled else _depth_first(computation):
        lines.append(("  ROOT " if instr is root else "  ") + instruction_text(instr, large_constants=large_constants))
    thread = [] if (name := computation.execution_thread) == "main" else [("execution_thread", quote(name))]
    lines.append("}" + _listed([*thread, *computation.extras]))
    return "\n".join(lines)


def instruction_text(instr: Instruction, *, large_constants: bool = True) -> str:
    op = ops.known_part(instr.op)
    opcode, attributes = op.opcode, dict[str, str]()
    if isinstance(op, ops.Parameter):
        inside = str(op.number)
    elif isinstance(op, ops.Constant):
        inside = literal_text(op.literal, large=large_constants)
        attributes = {x.name: x.current_text for x in instr.op.kept} if op is not instr.op else {}
    else:
        inside = counted(["%" + operand.name for operand in instr.operands])
        opcode, attributes = _spelling(instr)
    listed = _listed([*attributes.items(), *_annotations(instr)])
    return f"%{instr.name} = {shape_text(instr.shape)} {opcode}({inside}){listed}"


def _listed(attributes: Iterable[tuple[str, str]]) -> str:
    return "".join([f", {name}={text}" for name, text in attributes])


def _callees_first(module: Module) -> list[Computation]:
    """XLA's order: from each uncalled computation in turn, with a loop's body before its condition."""
    callees = {
        computation: [callee for instr in computation if instr.op.callee_fields for callee in instr.op.stored_callees]
        for computation in module.computations()
    }
    called = {callee for listed in callees.values() for callee in listed}
    return post_order([*(c for c in callees if c not in called), *callees], callees.__getitem__)


def _depth_first(computation: Computation) -> list[Instruction]:
    """XLA's order: from each unused instruction in turn, with control predecessors before operands."""
    unused = [instr for instr in computation if not instr.users]
    return post_order([*unused, *computation], lambda instr: instr.control_predecessors[::-1] + instr.operands)


def _spelling(instr: Instruction) -> tuple[str, dict[str, str]]:
    """The opcode and the attributes, in the short forms that XLA has for some ops."""
    op, attributes = ops.known_part(instr.op), attribute_texts(instr.op)
    first = instr.operands[0].shape if instr.operands else None
    type = first.type if isinstance(first, ArrayShape) else None
    if isinstance(op, ops.Conditional) and type is PRED and len(op.callees) == 2:
        del attributes["branch_computations"]
        attributes = (
            dict(zip(("true_computation", "false_computation"), map(str, op.callees), strict=True)) | attributes
        )
    elif isinstance(op, ops.Compare) and (op.order or (type and op.type is ops.Compare.usual_ordering(type))):
        attributes.pop("type", None)
    elif isinstance(op, ops.Map) and isinstance(first, ArrayShape) and not op.dimensions:
        attributes["dimensions"] = braces(range(first.rank))
    elif isinstance(op, ops.Outfeed) and first:
        attributes = {"outfeed_shape": shape_text(first)} | attributes
    elif isinstance(op, ops.AsyncStart | ops.AsyncUpdate | ops.AsyncDone) and (wrapped := _wrapped(instr)):
        if attributes.pop("calls", None):
            attributes |= _spelling(wrapped)[1]
            if wrapped.frontend_attributes and not instr.frontend_attributes:
                attributes["frontend_attributes"] = f"{{{wrapped.frontend_attributes}}}"
        return op.opcode.replace("async", wrapped.op.opcode), attributes
    return op.opcode, attributes


def _wrapped(step: Instruction) -> Instruction | None:
    """The one instruction that an asynchronous operation runs, if `OP-start` can stand for its whole callee."""
    while isinstance(ops.known_part(step.op), ops.AsyncUpdate | ops.AsyncDone) and step.operands:
        step = step.operands[0]
    if not isinstance(step.op, ops.AsyncStart):
        return None
    callee = step.op.calls
    root = callee.root
    is_alone = list(root.operands) == callee.parameters and len(callee) == len(step.operands) + 1
    has_own_steps = f"{root.op.opcode}-done" in OPCODES or root.op.opcode == "constant" or root.op.opcode not in OPCODES
    loses_config = root.backend_config and not step.backend_config
    return root if is_alone and not (has_own_steps or loses_config or callee.extras) else None


def _implied_callees(computations: list[Computation]) -> set[Computation]:
    implied, named = set[Computation](), set[Computation]()
    for computation in computations:
        for instr in computation:
            if instr.op.callee_fields:
                (implied if _wrapped(instr) else named).update(instr.op.callees)
    return implied - named


def _annotations(instr: Instruction) -> list[tuple[str, str]]:
    """The attributes that any instruction may have."""
    found = list(instr.extras)
    if instr.sharding:
        found.append(("sharding", str(instr.sharding)))
    if instr.frontend_attributes:
        found.append(("frontend_attributes", f"{{{instr.frontend_attributes}}}"))
    if instr.control_predecessors:
        found.append(("control-predecessors", spaced("%" + x.name for x in instr.control_predecessors)))
    if instr.metadata:
        found.append(("metadata", f"{{{instr.metadata}}}"))
    if config := instr.backend_config:
        found.append(("backend_config", config if is_dictionary(config) else quote(config)))
    return sorted(found, key=lambda pair: _RANKS.get(pair[0], -1)) if instr.extras else found


def header_text(module: Module) -> str:
    parameters, result = module.entry_layout or module.entry.signature
    aliases = [
        f"{braces(output)}: ({parameter}, {braces(index)}, {'must' if must else 'may'}-alias)"
        for output, parameter, index, must in sorted(module.aliases)
    ]
    donors = [f"({parameter}, {braces(index)})" for parameter, index in sorted(module.donors)]
    texts = {
        "is_scheduled": "true" if module.is_scheduled else "",
        "input_output_alias": f"{{ {', '.join(aliases)} }}" if aliases else "",
        "buffer_donor": f"{{ {', '.join(donors)} }}" if donors else "",
        "entry_computation_layout": f"{{({counted(map(shape_text, parameters))})->{shape_text(result)}}}",
        "replica_count": str(module.replica_count) if module.replica_count != 1 else "",
        "num_partitions": str(module.num_partitions) if module.num_partitions != 1 else "",
    } | {name: text for name, text in module.extras if text not in _UNSET or name not in HEADER_ATTRIBUTES}
    ordered = dict.fromkeys(HEADER_ATTRIBUTES, "") | texts
    return f"HloModule {module.name}" + _listed((name, text) for name, text in ordered.items() if text)


def _tables(tables: StackFrames) -> str:
    if not tables.frames:
        return ""
    sections = {
        "FileNames": map(quote, tables.file_names),
        "FunctionNames": map(quote, tables.function_names),
        "FileLocations": (_row(location._asdict()) for location in tables.file_locations),
        "StackFrames": (_row({"file_location_id": at, "parent_frame_id": parent + 1}) for at, parent in tables.frames),
    }
    return "".join(f"{title}\n{''.join(_numbered(rows))}\n" for title, rows in sections.items()) + "\n"


def _row(numbers: dict[str, int]) -> str:
    return "{" + " ".join(f"{name}={number}" for name, number in numbers.items()) + "}"


def _numbered(rows: Iterator[str]) -> Iterator[str]:
    return (f"{number} {row}\n" for number, row in enumerate(rows, 1))
