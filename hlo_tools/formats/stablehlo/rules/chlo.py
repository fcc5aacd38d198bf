"""The operations of CHLO that are short formulas, and those that broadcast their operands."""

from __future__ import annotations

import math
from functools import partial

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.inherent import BROADCASTING
from hlo_tools.formats.stablehlo.rules.plain import stretched
from hlo_tools.formats.stablehlo.site import RULES, Site, reads
from hlo_tools.formats.stablehlo.syntax import Elements
from hlo_tools.formats.stablehlo.terms import Term
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import integer_type


def _only(site: Site) -> Term:
    return Term(site, site.arrays(1)[0])


def _parts(z: Term) -> tuple[Term, Term]:
    return z.apply(ops.Real()), z.apply(ops.Imag())


@reads("chlo.square")
def square(site: Site) -> Instruction:
    x = _only(site)
    if not x.type.is_complex:
        return (x * x).instr
    re, im = _parts(x)  # factored, so that nothing cancels and large parts give no inf - inf
    difference = ((re - im) * (re + im)).unless(abs(re).equals(abs(im)) & re.apply(ops.IsFinite()), 0)
    return difference.apply(ops.Complex(), 2 * (re * im)).instr


@reads("chlo.conj")
def conj(site: Site) -> Instruction:
    if not (x := _only(site)).type.is_complex:
        return x.instr
    re, im = _parts(x)
    return re.apply(ops.Complex(), -im).instr


@reads("chlo.atan")
def atan(site: Site) -> Instruction:
    if not (x := _only(site)).type.is_complex:
        return x.apply(ops.Atan2(), 1).instr
    re, im = _parts(x)  # atan z = -i atanh(iz)
    re, im = _parts((-im).apply(ops.Complex(), re).apply(ops.Atanh()))
    return im.apply(ops.Complex(), -re).instr


@reads("chlo.is_inf", "chlo.is_pos_inf", "chlo.is_neg_inf")
def is_infinite(site: Site) -> Instruction:
    x, name = _only(site), site.operation.name
    return (x if "pos" in name else -x if "neg" in name else abs(x)).equals(math.inf).instr


@reads("chlo.constant_like")
def constant_like(site: Site) -> Instruction:
    site.take_sizes(site.arrays(1)[0].shape)
    value = site.attributes.raw("value")
    if not isinstance(value, Elements):
        return site.full(site.array, site.attributes.number("value"))
    try:  # #complex.number<:f32 1.0, 2.0>
        real, imaginary = map(float, value.values.content.replace(",", " ").split()[1:])
    except ValueError:
        raise HloError("value must be a number") from None
    return site.full(site.array, complex(real, imaginary) if site.array.type.is_complex else real)


@reads("chlo.next_after")
def next_after(site: Site) -> Instruction:
    """Floats of one sign are in the order of their bits, so the neighbour is one up or one down."""
    x, y = (Term(site, operand) for operand in site.arrays(2))
    if not x.type.is_float or x.type.bits not in (4, 8, 16, 32, 64):
        raise HloError(f"the operands must be floats that are as wide as an integer type, not {x.type}")
    unsigned, sign = x.instr.array.with_type(integer_type(x.type.bits, signed=False)), 1 << (x.type.bits - 1)
    start, goal = (Term(site, site.emit(ops.BitcastConvert(), term.instr, shape=unsigned)) for term in (x, y))
    size, goal_size = start & (sign - 1), goal & (sign - 1)
    bits = (start + 1).unless((size > goal_size) | (start & sign).differs(goal & sign), start - 1)
    bits = bits.unless(size.equals(0), (goal & sign) | 1).unless(
        start.equals(goal) | (size | goal_size).equals(0), goal
    )
    result = Term(site, site.emit(ops.BitcastConvert(), bits.instr, shape=x.instr.array.without_layout()))
    return result.unless(x.differs(x), x).unless(y.differs(y), y).instr


def _broadcasting(name: str, site: Site) -> Instruction | list[Instruction]:
    """Operands of lower rank go where broadcast_dimensions says, or else to the right as in NumPy."""
    rank, placed = site.array.rank, []
    for x in site.arrays():
        dimensions = tuple(range(rank - x.array.rank, rank))
        if 0 < x.array.rank < rank:
            dimensions = site.attributes.integers("broadcast_dimensions", dimensions)
        placed.append((x, dimensions))
    if not any(x.array.dynamic for x in site.operands):
        sizes = {d: n for x, dimensions in placed for d, n in zip(dimensions, x.array.dims, strict=False) if n != 1}
        site.take_sizes(site.array.with_dims(sizes.get(d, 1) for d in range(rank)))
    site.operands = [stretched(site, x, site.array, dimensions) for x, dimensions in placed]
    return (RULES.get(f"stablehlo.{name}") or RULES[f"chlo.{name}"])(site)


for _name in BROADCASTING:
    reads(f"chlo.broadcast_{_name}")(partial(_broadcasting, _name))
