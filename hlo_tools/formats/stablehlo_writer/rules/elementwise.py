"""Operations that work element by element. Those that StableHLO lacks are written in its companion dialect, CHLO."""

from __future__ import annotations

import re

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer.constants import float_text
from hlo_tools.formats.stablehlo_writer.site import Site, Value, names, types, writes
from hlo_tools.formats.stablehlo_writer.syntax import Attributes, fields, function_type, type_text
from hlo_tools.ir import ops
from hlo_tools.ir.op import OPCODES, Op
from hlo_tools.ir.types import F64

# These have the same name in StableHLO, with underscores, and no attribute but perhaps an accuracy.
_NAMESAKES = """
    abs add and atan2 cbrt ceil clamp convert cosine count-leading-zeros divide exp2 exponential
    exponential-minus-one floor fma imag log log2 log-plus-one logistic maximum minimum multiply negate not or popcnt
    power real remainder round-nearest-afz round-nearest-even rsqrt shift-left shift-right-arithmetic
    shift-right-logical sign sine sqrt subtract tan tanh xor
"""
_IN_CHLO = "acos acosh asin asinh atanh cosh erf mulhi sinh"
_TOLERANCE = r"[0-9]+\.?[0-9]*([eE][-+]?[0-9]+)?"
_LIMITS = {"atol": _TOLERANCE, "rtol": _TOLERANCE, "ulps": r"[0-9]{1,18}"}


def _type(site: Site) -> str:
    """One type stands for all, if they are the same."""
    shapes = [x.shape for x in site.operands]
    return type_text(shapes[0]) if {*shapes} == {*site.shapes} else function_type(shapes, site.shapes)


def _accuracy(op: Op) -> Attributes:
    """From {mode=highest} or {tolerance={atol=1e-5,rtol=0,ulps=2}}."""
    written = getattr(op, "result_accuracy", None) or ""
    given = dict(re.findall(r"(\w+)\s*=\s*([\w.+-]+)", written))
    mode = "TOLERANCE" if "tolerance" in written else given.pop("mode", "default").upper()
    if mode not in ("DEFAULT", "HIGHEST", "TOLERANCE") or not all(
        re.fullmatch(_LIMITS.get(name, ""), number) for name, number in given.items()
    ):
        raise UnsupportedError(f"result_accuracy={written} is unknown")
    if mode == "DEFAULT":
        return {}
    limits = {name: number if name == "ulps" else float_text(F64, float(number)) for name, number in given.items()}
    inside = fields(**dict(sorted(limits.items())), mode=f"#stablehlo.result_accuracy_mode<{mode}>")
    return {"result_accuracy": f"#stablehlo.result_accuracy<{inside}>"}


@writes(*(OPCODES[opcode] for opcode in _NAMESAKES.split()))
def namesake(op: Op, site: Site) -> list[Value]:
    return site.typed(f"stablehlo.{op.opcode.replace('-', '_')} {names(site.operands)}", _type(site), _accuracy(op))


@writes(*(OPCODES[opcode] for opcode in _IN_CHLO.split()))
def in_chlo(op: Op, site: Site) -> list[Value]:
    type = f"{types(site.operands)} -> {type_text(site.shapes[0])}"
    return site.typed(f"chlo.{op.opcode} {names(site.operands)}", type, _accuracy(op))


@writes(ops.IsFinite, ops.BitcastConvert, ops.Complex, ops.Select)
def with_all_types(op: Op, site: Site) -> list[Value]:
    return site.pretty(op.opcode.replace("-", "_"))


@writes(ops.Compare)
def compare(op: ops.Compare, site: Site) -> list[Value]:
    operands = site.operands
    type = operands[0].shape.type
    ordering = op.type if op.type and type.is_float else op.usual_ordering(type)
    return site.custom(f"stablehlo.compare {op.direction.name}, {names(operands)}, {ordering.name}", operands)


@writes(ops.ReducePrecision)
def reduce_precision(op: ops.ReducePrecision, site: Site) -> list[Value]:
    format = f"e{op.exponent_bits}m{op.mantissa_bits}"
    return site.typed(f"stablehlo.reduce_precision {names(site.operands)}, format = {format}", _type(site))
