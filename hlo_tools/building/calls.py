"""Turning one call of the public builder into a draft."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hlo_tools.building import values
from hlo_tools.building.results import result_shape
from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.formats.text.pieces import read_piece
from hlo_tools.ir import instruction, ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.op import OPCODES, Op, fields_of
from hlo_tools.ir.operators import matrix_product
from hlo_tools.ir.shapes import Shape

# XlaBuilder's words, where they are neither an opcode nor the start of the right one.
_XLA_BUILDER_WORDS = {
    "broadcast-in-dim": "broadcast",
    "clz": "count-leading-zeros",
    "concat-in-dim": "concatenate",
    "convert-element-type": "convert",
    "cos": "cosine",
    "dot-general": "dot",
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
    "mul": "multiply",
    "conv": "convolution",
    "population-count": "popcnt",
    "sin": "sine",
    "slice-in-dim": "slice",
    **{direction.value.lower(): "compare" for direction in Direction},
}


def class_of(opcode: str) -> type[Op]:
    if (op_class := OPCODES.get(_hyphenated(opcode))) is None:
        meant = opcode_meant(opcode)
        hint = f"did you mean {meant!r}?" if meant else nearest_hint(str(opcode), OPCODES)
        raise HloError(f"there is no opcode {opcode!r:.60}", hint=hint)
    return op_class


def opcode_meant(word: str) -> str | None:
    """The opcode that a word abbreviates, or that XlaBuilder calls so."""
    word = _hyphenated(word)
    return _XLA_BUILDER_WORDS.get(word) or min((x for x in OPCODES if x.startswith(word)), key=len, default=None)


def _hyphenated(word: object) -> str:
    return str(word).rstrip("_").replace("_", "-")


def usage(op_class: type[Op]) -> str:
    """The attributes, with brackets around the optional ones."""
    shape = ["shape="] if op_class.infer is Op.infer else []
    return ", ".join(shape + [f"{x.name}=" if x.required else f"[{x.name}=]" for x in fields_of(op_class).values()])


def operands_of(op_class: type[Op], given: Sequence[Any]) -> list[Instruction]:
    try:
        return instruction.operands_of(op_class, given)
    except HloError as error:
        if not any(isinstance(x, list | range | str | type | Shape | Computation) or callable(x) for x in given):
            raise
        hint = "give operands one by one, and data as NumPy arrays"
        if keywords := usage(op_class):
            hint += f"; the rest goes by keyword: {keywords}"
        raise HloError(f"{op_class.opcode}: {error.message}", hint=hint) from None


def draft(op_class: type[Op], operands: list[Instruction], keywords: Mapping[str, Any]) -> Instruction:
    """See `Builder.op`. Callees must be computations by now."""
    attributes = dict(keywords)
    shape, name, dimensions, sharding, config = (
        attributes.pop(key, None) for key in ("shape", "name", "broadcast_dimensions", "sharding", "backend_config")
    )
    with instruction.explaining(op_class.opcode, operands):
        op = values.op_of(op_class, _implied(op_class, operands, attributes) | attributes)
        spread = instruction.broadcast_operands(op, operands, _broadcast_dimensions(dimensions))
        instr = instruction.checked(op, spread, result_shape(op, [x.shape for x in spread], shape))
        instr.name = instr.name if name is None else values.checked_name(name)
        if not isinstance(config, str | None):
            raise HloError(f"backend_config must be a string, but is {config!r:.60}")
        instr.sharding = None if sharding is None else read_piece("Sharding", str(sharding))
        instr.backend_config = config or ""
    return instr


def _implied(op_class: type[Op], operands: Sequence[Instruction], given: Mapping[str, Any]) -> dict[str, Any]:
    """What XlaBuilder lets its caller leave out."""
    if op_class is ops.Outfeed and operands:
        return {"outfeed_shape": operands[0].shape}
    if op_class is ops.Dot and len(operands) == 2 and not any(name.endswith("_dims") for name in given):
        return matrix_product(*(x.array for x in operands))
    if op_class is ops.Convolution and len(operands) == 2 and "window" not in given and "dim_labels" in given:
        kernel, labels = operands[1].array, read_piece("DimLabels", str(given["dim_labels"]))
        return {"window": [kernel.dims[d] for d in labels.kernel_spatial if d < kernel.rank]}
    return {}


def _broadcast_dimensions(given: object) -> tuple[int, ...] | None:
    try:
        return None if given is None else values.integers(given)
    except TypeError:
        raise HloError(f"broadcast_dimensions must be a list of integers, but is {given!r:.60}") from None
